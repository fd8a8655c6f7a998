//! The machine's cgroups and the rules that each comes under, kept up to date one change at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use iofair_names::{Directory, Key, Names};

use super::branch::Branch;
use super::matching::{MatchSettings, Matcher};
use super::pattern::{Pattern, Positions};
use super::ruling::Ruling;
use super::tree_events::{Event, TreeEvents};
use super::{Rule, Rules, health};
use crate::kernel::{Folder, Hierarchy, is_gone, is_root};

/// What has happened, by inodes.
#[derive(Default)]
pub struct News {
    /// Parents come first.
    pub born: Vec<u64>,
    /// One that was never seen is given as its parent.
    pub removed: Vec<u64>,
    pub entered: Vec<u64>,
    pub rewritten: Vec<u64>,
    pub is_reshaped: bool,
}

pub struct CgroupTree {
    pub rules: Arc<Rules>,
    pub events: TreeEvents,
    /// By inode.
    pub branches: BTreeMap<u64, Branch>,
    pub top: Option<u64>,
    /// The top, if it is the kernel's own root.
    pub kernel_root: Option<u64>,
    /// The daemon's own cgroup, if that must not be limited.
    pub spared: Option<u64>,
    /// Only a scan can tell what has happened: events were lost, or a cgroup was renamed or could not be opened.
    pub needs_scan: bool,
    pub matcher: Matcher,
}

impl CgroupTree {
    /// Empty until it is scanned.
    pub fn new(rules: Arc<Rules>, events: TreeEvents, match_settings: MatchSettings) -> CgroupTree {
        let (branches, [top, kernel_root, spared]) = Default::default();
        CgroupTree {
            rules,
            events,
            branches,
            top,
            kernel_root,
            spared,
            needs_scan: true,
            matcher: Matcher::new(match_settings),
        }
    }

    /// Walks the whole tree anew. Returns the cgroups that have been made since the newest that was known.
    pub fn scan(&mut self) -> Vec<u64> {
        let earlier = std::mem::take(&mut self.branches);
        let ruling = self.matcher.start(&self.rules);
        self.needs_scan = false;
        let root = &self.rules.hierarchy.root;
        // It is followed if it is renamed.
        let known = self.top.and_then(|top| earlier.get(&top)).map(|top| top.folder.clone());
        let top = known.filter(|it| it.path == *root && it.is_there()).or_else(|| Folder::open(root).ok());
        let is_same_top = std::mem::replace(&mut self.top, top.as_ref().map(|top| top.inode)) == self.top;
        let newest = earlier.keys().last().filter(|_| is_same_top);
        self.kernel_root = top.as_ref().filter(|top| is_root(top.handle())).map(|top| top.inode);
        let mut found = Vec::new();
        if let Some(folder) = top {
            let starts = |patterns: &[Pattern]| patterns.iter().map(Pattern::start).collect();
            let positions = self.rules.rules.iter().map(|rule| starts(&rule.patterns)).collect();
            let (children, place) = Default::default();
            found = self
                .add_subtree(Branch { folder, parent: None, children, ruling, place, positions }, &earlier);
        }
        let gone = earlier.keys().filter(|inode| !self.branches.contains_key(inode));
        gone.for_each(|inode| self.events.forget(*inode));
        let own = self.rules.spares_own_cgroup.then(Hierarchy::own).and_then(Result::ok);
        let own = own.and_then(|own| Folder::open(&own.root).ok()).map(|own| own.inode);
        self.spared = own.filter(|own| Some(*own) != self.kernel_root);
        found.retain(|inode| newest.is_some_and(|newest| inode > newest));
        found
    }

    /// Whether the top has gone, and another cgroup has taken its path.
    pub fn has_new_top(&self) -> bool {
        !self.top.is_some_and(|top| self.branches[&top].folder.is_there())
            && self.rules.hierarchy.root.exists()
    }

    pub fn news(&mut self) -> News {
        let mut news = News::default();
        for event in self.events.read() {
            match event {
                Event::Child(parent, name) => self.look_at(parent, &name, &mut news),
                Event::Entered(inode) => news.entered.push(inode),
                Event::LimitsWritten(inode) => news.rewritten.push(inode),
                Event::ControllersWritten => news.is_reshaped = true,
                Event::Overflow => {
                    self.needs_scan = true;
                    news.entered.extend(self.branches.keys());
                    news.rewritten.extend(self.branches.keys());
                }
            }
        }
        news
    }

    /// Events may be old, so this goes by what has the name now.
    fn look_at(&mut self, parent: u64, name: &OsStr, news: &mut News) {
        let Some(known) = self.branches.get(&parent).map(|it| it.children.get(name).copied()) else { return };
        let found = self.open(parent, name);
        if known == found.as_ref().map(|found| found.inode) {
            news.removed.extend(known.is_none().then_some(parent));
            return;
        }
        news.is_reshaped = true;
        let is_renamed = found.as_ref().is_some_and(|found| self.branches.contains_key(&found.inode))
            || known.is_some_and(|known| self.branches[&known].folder.is_there());
        if let Some(known) = known.filter(|_| !is_renamed) {
            self.branches.entry(parent).and_modify(|parent| _ = parent.children.remove(name));
            self.remove_subtree(known, &mut news.removed);
        }
        self.needs_scan |= is_renamed;
        if let Some(folder) = found.filter(|found| !self.branches.contains_key(&found.inode)) {
            let branch = self.new_branch(parent, name, folder);
            news.born.extend(self.add_subtree(branch, &BTreeMap::new()));
        }
    }

    fn open(&mut self, parent: u64, name: &OsStr) -> Option<Folder> {
        health::note_progress();
        let parent = &self.branches[&parent].folder;
        let opened = parent.child(name);
        self.needs_scan |= opened.as_ref().is_err_and(|error| !is_gone(error) || !parent.is_in_reach());
        opened.ok()
    }

    /// Adds a cgroup and all below it, and returns them. Each is watched before it is listed.
    fn add_subtree(&mut self, branch: Branch, earlier: &BTreeMap<u64, Branch>) -> Vec<u64> {
        let (mut added, mut waiting) = (Vec::new(), vec![branch]);
        while let Some(branch) = waiting.pop() {
            self.events.watch(&branch.folder);
            let (inode, names, siblings) = (branch.folder.inode, branch.folder.names(), waiting.len());
            self.branches.insert(inode, branch);
            added.push(inode);
            for name in names {
                let Some(mut folder) = self.open(inode, &name) else { continue };
                if let Some(earlier) = earlier.get(&folder.inode) {
                    folder = folder.or_earlier(&earlier.folder);
                }
                waiting.push(self.new_branch(inode, &name, folder));
            }
            waiting[siblings..].reverse();
        }
        added
    }

    fn remove_subtree(&mut self, inode: u64, removed: &mut Vec<u64>) {
        let mut waiting = vec![inode];
        while let Some(inode) = waiting.pop() {
            let Some(branch) = self.branches.remove(&inode) else { continue };
            branch.own_matches().for_each(|found| self.matcher.forget(found));
            self.events.forget(inode);
            waiting.extend(branch.children.values());
            removed.push(inode);
        }
    }

    /// Names a child in its parent, and finds its rules.
    fn new_branch(&mut self, parent: u64, name: &OsStr, folder: Folder) -> Branch {
        self.branches
            .entry(parent)
            .and_modify(|parent| _ = parent.children.insert(name.into(), folder.inode));
        let (above, name) = (&self.branches[&parent], name.to_string_lossy());
        let descend = |(rule, before): (&Rule, &Vec<Positions>)| {
            rule.patterns.iter().zip(before).map(|(it, at)| it.descend(at, &name)).collect()
        };
        let branch = Branch {
            place: above.place.child(&folder.path),
            positions: self.rules.rules.iter().zip(&above.positions).map(descend).collect(),
            parent: Some(parent),
            children: BTreeMap::new(),
            ruling: Ruling::default(),
            folder,
        };
        Branch { ruling: self.matcher.judge(&self.rules, &branch, &above.ruling), ..branch }
    }

    /// What its cgroups' names are looked up by.
    pub fn keys(&self) -> BTreeSet<Key> {
        self.branches.values().filter_map(|branch| branch.place.key.clone()).collect()
    }

    /// Matches every cgroup anew, under these names.
    pub fn rename(&mut self, directory: Arc<Directory>) {
        self.matcher.directory = directory;
        let (top_ruling, mut waiting) = (self.matcher.start(&self.rules), Vec::from_iter(self.top));
        while let Some((inode, branch)) = waiting.pop().and_then(|it| Some((it, self.branches.get(&it)?))) {
            health::note_progress();
            waiting.extend(branch.children.values().rev().filter(|it| self.branches.contains_key(it)));
            let ruling = match branch.parent.and_then(|parent| self.branches.get(&parent)) {
                Some(above) => self.matcher.judge(&self.rules, branch, &above.ruling),
                None => top_ruling.clone(),
            };
            self.branches.entry(inode).and_modify(|branch| branch.ruling = ruling);
        }
    }

    /// A tree that is scanned once. It waits so long for names, and with no time at all asks for none.
    pub fn once(rules: &Rules, match_settings: MatchSettings, patience: Duration) -> CgroupTree {
        let mut tree = CgroupTree::new(Arc::new(rules.clone()), TreeEvents::default(), match_settings);
        tree.scan();
        if !patience.is_zero() {
            let names = Names::start(rules.sources(), &Directory::default());
            names.want(tree.keys());
            tree.rename(names.settled(patience));
        }
        tree
    }
}
