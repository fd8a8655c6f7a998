//! The machine's cgroups and the rules that each comes under, kept up to date one change at a time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::pattern::{Pattern, Positions};
use super::watcher::{Event, Watcher};
use super::{Rules, health};
use crate::kernel::{Folder, Hierarchy, is_gone, is_root};

/// A cgroup that a rule names.
#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    /// An index into [`Rules::rules`].
    pub rule: usize,
    pub path: PathBuf,
    /// As a child of the rule's group.
    pub name: String,
    pub(super) inode: u64,
}

pub struct Branch {
    pub folder: Folder,
    pub parent: Option<u64>,
    pub children: BTreeMap<OsString, u64>,
    /// The nearest match of each rule, at or above it. The best comes first.
    pub matches: Vec<Arc<Match>>,
    /// For each pattern of each rule.
    positions: Vec<Vec<Positions>>,
}

impl Branch {
    pub fn own_matches(&self) -> impl Iterator<Item = &Arc<Match>> {
        self.matches.iter().filter(|found| found.inode == self.folder.inode)
    }
}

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
    pub watcher: Watcher,
    /// By inode.
    pub branches: BTreeMap<u64, Branch>,
    pub top: Option<u64>,
    /// The top, if it is the kernel's own root.
    pub kernel_root: Option<u64>,
    /// The daemon's own cgroup, if that must not be limited.
    pub spared: Option<u64>,
    /// Only a scan can tell what has happened: events were lost, or a cgroup was renamed or could not be opened.
    pub needs_scan: bool,
    /// Those of the groups and the matches.
    names: BTreeSet<String>,
}

impl CgroupTree {
    /// Empty until it is scanned.
    pub fn new(rules: Arc<Rules>, watcher: Watcher) -> CgroupTree {
        let (branches, names, [top, kernel_root, spared]) = Default::default();
        CgroupTree { rules, watcher, branches, top, kernel_root, spared, needs_scan: true, names }
    }

    /// Walks the whole tree anew. Returns the cgroups that have been made since the newest that was known.
    pub fn scan(&mut self) -> Vec<u64> {
        let earlier = std::mem::take(&mut self.branches);
        (self.names, self.needs_scan) = (self.rules.groups.keys().cloned().collect(), false);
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
            let (children, matches) = Default::default();
            found = self.graft(Branch { folder, parent: None, children, matches, positions }, &earlier);
        }
        let gone = earlier.keys().filter(|inode| !self.branches.contains_key(inode));
        gone.for_each(|inode| self.watcher.forget(*inode));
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
        for event in self.watcher.events() {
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
            self.prune(known, &mut news.removed);
        }
        self.needs_scan |= is_renamed;
        if let Some(folder) = found.filter(|found| !self.branches.contains_key(&found.inode)) {
            let branch = self.sprout(parent, name, folder);
            news.born.extend(self.graft(branch, &BTreeMap::new()));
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
    fn graft(&mut self, branch: Branch, earlier: &BTreeMap<u64, Branch>) -> Vec<u64> {
        let (mut added, mut waiting) = (Vec::new(), vec![branch]);
        while let Some(branch) = waiting.pop() {
            self.watcher.watch(&branch.folder);
            let (inode, names, siblings) = (branch.folder.inode, branch.folder.names(), waiting.len());
            self.branches.insert(inode, branch);
            added.push(inode);
            for name in names {
                let Some(mut folder) = self.open(inode, &name) else { continue };
                if let Some(earlier) = earlier.get(&folder.inode) {
                    folder = folder.or_earlier(&earlier.folder);
                }
                waiting.push(self.sprout(inode, &name, folder));
            }
            waiting[siblings..].reverse();
        }
        added
    }

    fn prune(&mut self, inode: u64, removed: &mut Vec<u64>) {
        let mut waiting = vec![inode];
        while let Some(inode) = waiting.pop() {
            let Some(branch) = self.branches.remove(&inode) else { continue };
            branch.own_matches().for_each(|found| _ = self.names.remove(&found.name));
            self.watcher.forget(inode);
            waiting.extend(branch.children.values());
            removed.push(inode);
        }
    }

    /// Names a child in its parent, and finds its rules.
    fn sprout(&mut self, parent: u64, name: &OsStr, folder: Folder) -> Branch {
        let inode = folder.inode;
        self.branches.entry(parent).and_modify(|parent| _ = parent.children.insert(name.into(), inode));
        let (above, name) = (&self.branches[&parent], name.to_string_lossy());
        let (mut positions, mut own) = (Vec::new(), Vec::new());
        for (index, (rule, before)) in self.rules.rules.iter().zip(&above.positions).enumerate() {
            let after: Vec<_> =
                rule.patterns.iter().zip(before).map(|(it, at)| it.descend(at, &name)).collect();
            let matching = rule.patterns.iter().zip(&after).filter(|(pattern, at)| pattern.is_complete(at));
            if let Some((pattern, _)) = matching.max_by_key(|(pattern, _)| pattern.exactness()) {
                let inside = self.inside(&folder);
                let whole = format!(":{}", inside.replace('/', ":"));
                let labels = [pattern.label(&inside), whole.clone()].into_iter();
                let labels = labels.chain((inode..).map(|number| format!("{whole}:{number}")));
                let mut names = labels.map(|label| format!("{}/{label}", rule.group));
                let name = names.find(|name| self.names.insert(name.clone())).unwrap_or_default();
                own.push((
                    pattern.exactness(),
                    Match { rule: index, path: folder.path.clone(), name, inode },
                ));
            }
            positions.push(after);
        }
        own.sort_by_key(|(exactness, _)| Reverse(*exactness));
        let inherited = above.matches.iter().filter(|it| own.iter().all(|(_, own)| own.rule != it.rule));
        let inherited: Vec<_> = inherited.cloned().collect();
        let matches = own.into_iter().map(|(_, found)| Arc::new(found)).chain(inherited).collect();
        Branch { folder, parent: Some(parent), children: BTreeMap::new(), matches, positions }
    }

    /// A cgroup's path from the top. Bytes that are not UTF-8 are spelled out, so that names stay apart.
    pub fn inside(&self, folder: &Folder) -> String {
        let path = folder.path.strip_prefix(&self.rules.hierarchy.root).unwrap_or(&folder.path);
        let chunks = path.as_os_str().as_bytes().utf8_chunks();
        chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
    }
}
