//! Keeps the governed cgroups, their processes and each disk's plan in line with the cgroup tree and the rules.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use iofair_disk::DeviceNumber;
use iofair_names::{Directory, Names, Owner};
use iofair_sched::GroupSettings;

use super::cgroup_tree::CgroupTree;
use super::disks::Disks;
use super::governed_cgroup::GovernedCgroup;
use super::governed_cgroups::GovernedCgroups;
use super::groups::Groups;
use super::limiter::{ProcessLimiter, Scope};
use super::new_cgroups::NewCgroups;
use super::report::{Details, Report};
use super::tree_events::TreeEvents;
use super::{
    MUCH_DIRTY_BYTES, MatchSettings, NAME_PATIENCE, OUTSIDERS, REST_PER_WORK, Rules, Selection, health,
};
use crate::kernel::{Version, processes};
use crate::tasks::{Throttle, write_rate};
use crate::traffic::{Bound, Limits};
use crate::tree::{Id, guards};

/// However fast cgroups come and go, the plans know of a new one within this long and a step.
const LONGEST_SELECTION_GAP: Duration = Duration::from_millis(700);
/// Disks have no inotify.
const DISK_SEARCH: Duration = Duration::from_secs(2);
/// Limits are read back at most this often, since our own writes look like anybody's.
const VERIFY: Duration = Duration::from_millis(800);

pub struct Layout {
    pub tree: CgroupTree,
    pub disks: Disks,
    pub groups: Groups,
    pub new_cgroups: NewCgroups,
    pub names: Names,
    // Before the cgroups, so that tasks are released before the settings are restored.
    pub limiter: ProcessLimiter,
    pub cgroups: GovernedCgroups,
    /// Those on v1 that have gone since the last step, which has yet to charge them.
    pub removed: Vec<Id>,
    /// Those on v2 whose buffered writes are slowed where they are made.
    slowed: BTreeSet<Id>,
    /// Those on v2 that may still have write-back queued from before they were slowed. Behind a limit that would keep
    /// them from writing, and so from being caught, for many seconds. This goes by `memory.stat`; on v1, which does
    /// not tell, the plan guesses it as `is_flooding`.
    draining: BTreeSet<(Id, DeviceNumber)>,
    /// The inodes that are new since the last selection.
    born: BTreeSet<u64>,
    rewritten: BTreeSet<u64>,
    is_reshaped: bool,
    select_not_before: Instant,
    searched_disks_at: Instant,
    verified_at: Instant,
}

impl Layout {
    /// It is empty until [`apply`](Self::apply).
    pub fn new(
        rules: Arc<Rules>,
        cgroups: GovernedCgroups,
        limiter: ProcessLimiter,
        match_settings: MatchSettings,
    ) -> Layout {
        let (now, (disks, groups, new_cgroups, removed, born, rewritten)) =
            (Instant::now(), Default::default());
        Layout {
            names: Names::start(rules.sources(), &Directory::default()),
            tree: CgroupTree::new(rules, TreeEvents::new(), match_settings),
            disks,
            groups,
            new_cgroups,
            limiter,
            cgroups,
            removed,
            slowed: BTreeSet::new(),
            draining: BTreeSet::new(),
            born,
            rewritten,
            is_reshaped: false,
            select_not_before: now,
            searched_disks_at: now,
            verified_at: now,
        }
    }

    /// A step must follow.
    pub fn apply(&mut self, rules: Arc<Rules>) {
        self.disks.find(&rules);
        if self.names.sources != rules.sources() {
            self.names = Names::start(rules.sources(), &self.names.directory());
        }
        (self.tree.rules, self.tree.needs_scan) = (rules, true);
        self.removed.clear();
        self.select();
        if self.tree.rules.needs_names() {
            self.names.settled(NAME_PATIENCE);
        }
        if self.has_new_names() {
            self.select();
        }
        self.cgroups.start_afresh();
    }

    pub fn is_v1(&self) -> bool {
        self.tree.rules.hierarchy.version == Version::V1
    }

    /// Takes in the kernel's events. Returns the cgroups that no plan knows yet, and that need limits at once, each
    /// with its parent if it is under the same matches.
    pub fn hear(&mut self, now: Instant) -> Vec<(Id, Option<Id>)> {
        let (news, mut urgent) = (self.tree.news(), Vec::new());
        self.is_reshaped |= news.is_reshaped;
        self.rewritten.extend(news.rewritten);
        self.born.extend(&news.born);
        let keys = news.born.iter().filter_map(|inode| self.tree.branches.get(inode)?.place.key.clone());
        self.names.want_too(keys.collect());
        if !self.is_v1() {
            return urgent;
        }
        self.removed.extend(news.removed.iter().filter_map(|inode| self.cgroups.id_of(*inode)));
        for branch in news.born.iter().filter_map(|inode| self.tree.branches.get(inode)) {
            let Some(best) = branch.ruling.matches.first() else { continue };
            let Some(id) = self.cgroups.add(&self.tree, branch, true) else { continue };
            self.cgroups.note_active(id, now);
            let is_match = best.inode == branch.folder.inode;
            let parent = branch.parent.filter(|_| !is_match).and_then(|inode| self.cgroups.id_of(inode));
            self.limiter.follow(id, &branch.folder, Scope::Writes, parent);
            if !is_match {
                self.new_cgroups.add(id, best.inode, now);
            }
            // A runtime gives a new container limits of its own just now, and a write of ours could cross them.
            if !is_match || !processes(branch.folder.handle()).is_empty() {
                urgent.push((id, parent));
            }
        }
        for inode in news.entered {
            let Some(id) = self.cgroups.id_of(inode) else { continue };
            self.limiter.note_entry(id);
            if self.cgroups.get(id).is_some_and(|cgroup| !cgroup.ruling.matches.is_empty()) {
                self.cgroups.note_active(id, now);
                let is_waiting = self.born.contains(&inode) && !self.new_cgroups.is_young(id);
                urgent.extend(is_waiting.then_some((id, None)));
            }
        }
        urgent
    }

    /// Does what is due. A step must follow. `is_urgent` says that a cgroup which no plan knows has done I/O.
    pub fn catch_up(&mut self, now: Instant, is_urgent: bool) {
        if now - self.searched_disks_at >= DISK_SEARCH {
            self.searched_disks_at = now;
            self.is_reshaped |= self.disks.may_have_changed() && self.disks.find(&self.tree.rules);
            self.tree.needs_scan |= self.tree.has_new_top();
        }
        let is_blind = self.tree.events.is_blind();
        self.limiter.hears_of_entries = !is_blind;
        self.tree.needs_scan |= is_blind;
        self.is_reshaped |= self.new_cgroups.age(now) | self.groups.has_expired(now) | self.has_new_names();
        if is_urgent || (self.is_reshaped || self.tree.needs_scan) && now >= self.select_not_before {
            self.select();
        }
        if now - self.verified_at >= VERIFY {
            self.verified_at = now;
            if is_blind {
                self.rewritten.extend(self.tree.branches.keys());
            }
            std::mem::take(&mut self.rewritten).into_iter().for_each(|inode| self.cgroups.verify(inode));
        }
    }

    /// Tells the plans of buffered writers. On v2, follows the processes of just those cgroups that write much and
    /// are slowed for another's sake.
    pub fn follow_slowed_writers(&mut self, is_much_dirty: bool) {
        let (mut slowed, was_draining) = (BTreeSet::new(), std::mem::take(&mut self.draining));
        for (&disk, governed) in &mut self.disks.by_number {
            for (&id, member) in &governed.plan.members {
                let (throttle, seen) =
                    (self.limiter.throttle(id, disk), governed.seen.entry(id).or_default());
                let (is_bound, rate) =
                    (throttle.is_some_and(Throttle::is_bound), governed.plan.dirtying_rate(id));
                let cap = is_bound.then(|| write_rate(&Bound::of_limits(&governed.plan.caps(id)))).flatten();
                seen.is_capped =
                    cap.is_some_and(|cap| cap < rate.unwrap_or(governed.plan.load.write_ceiling()));
                seen.may_buffer = is_bound || is_much_dirty;
                let has_queue =
                    || self.cgroups.get(id).is_some_and(|it| it.writeback_bytes() > MUCH_DIRTY_BYTES);
                let is_draining = is_much_dirty
                    && member.is_bulk_writer()
                    && (rate.is_none() || was_draining.contains(&(id, disk)) && has_queue());
                self.draining.extend(is_draining.then_some((id, disk)));
                if rate.is_none() {
                    continue;
                }
                let is_held = is_draining || throttle.is_some_and(Throttle::is_writing_out_eagerly);
                seen.is_held = is_held;
                let is_reached = self.limiter.is_following(id) && !self.slowed.contains(&id);
                slowed.extend(
                    (!is_reached && (is_held || is_much_dirty && member.is_bulk_writer())).then_some(id),
                );
            }
        }
        self.slowed.difference(&slowed).for_each(|id| self.limiter.forget(*id));
        for (id, cgroup) in slowed.iter().filter_map(|id| Some((*id, self.cgroups.get(*id)?))) {
            self.limiter.follow(id, &cgroup.folder, Scope::Dirtying, None);
            self.limiter.look_soon(id);
        }
        for &(id, disk) in self.draining.iter().filter(|(id, _)| slowed.contains(id)) {
            self.limiter.expect_writes(id, disk);
        }
        self.slowed = slowed;
    }

    pub fn report(&self) -> Report {
        let Layout { tree, cgroups, groups, disks, limiter, .. } = self;
        let name = |folder| match tree.rules.inside(folder) {
            path if path.is_empty() => format!("{OUTSIDERS}/(root)"),
            path => format!("{OUTSIDERS}/{}", path.replace('/', ":")),
        };
        let outsiders: BTreeMap<_, _> =
            cgroups.iter().map(|(id, cgroup)| (id, name(&cgroup.folder))).collect();
        let names = groups.ids.iter().map(|(name, id)| (*id, name.clone())).collect();
        let disks = disks.by_number.values().inspect(|_| health::note_progress());
        let mut report = Report {
            disks: disks.map(|governed| governed.report(&names, &outsiders)).collect(),
            held_tasks: limiter.held_seconds(),
            sources: tree.matcher.directory.sources.clone(),
            ..Report::default()
        };
        let describe = |owner: &Option<Arc<Owner>>| owner.as_ref().map(|it| (it.kind, it.name.clone()));
        for (name, found) in &groups.matches {
            let details = Details {
                owner: describe(&found.owner),
                is_watched: Some(found.is_watched),
                is_spared: found.is_spared,
                has_ended: groups.ended.contains_key(name),
                faults: found.faults.clone(),
            };
            report.add_cgroup(name, &found.path, found.settings, details);
        }
        for (id, GovernedCgroup { folder, ruling, .. }) in cgroups.iter() {
            if report.disks.iter().any(|disk| disk.groups.contains_key(&outsiders[&id])) {
                let details = Details {
                    owner: describe(&ruling.owner),
                    is_spared: ruling.is_spared,
                    ..Details::default()
                };
                report.add_cgroup(&outsiders[&id], &folder.path, GroupSettings::default(), details);
            }
        }
        report
    }

    fn has_new_names(&self) -> bool {
        !Arc::ptr_eq(&self.names.directory(), &self.tree.matcher.directory)
    }

    fn renew_names(&mut self) {
        self.names.want(self.tree.keys());
        self.tree.matcher.keep_names(&self.tree.branches);
        if !self.has_new_names() {
            return;
        }
        let directory = self.names.directory();
        for (source, fault) in &directory.sources {
            match (self.tree.matcher.directory.sources.get(source).and_then(Option::as_ref), fault) {
                (None, Some(fault)) => log::warn!("cannot get names from {source}: {fault}"),
                (Some(_), None) => log::info!("{source} gives names again"),
                _ => {}
            }
        }
        self.tree.rename(directory);
    }

    fn select(&mut self) {
        let (cpu_before, rules) = (crate::cpu_time(), Arc::clone(&self.tree.rules));
        if self.tree.needs_scan {
            self.born.extend(self.tree.scan());
        }
        self.renew_names();
        let mut selection = Selection::of(&self.tree);
        self.cgroups.renew(&self.tree, &selection, &std::mem::take(&mut self.born), &self.removed);
        // A match that has gone is charged under its name once more.
        let lingering =
            self.removed.iter().filter_map(|id| self.cgroups.get(*id)).flat_map(|it| &it.ruling.matches);
        selection.matches.splice(..0, lingering.map(|found| (**found).clone()));
        self.groups.renew(&self.tree, selection.matches, || self.cgroups.new_id());
        self.renew_plans(&rules);
        self.renew_limiter(&rules);
        let rest = ((crate::cpu_time() - cpu_before) * REST_PER_WORK).min(LONGEST_SELECTION_GAP);
        (self.is_reshaped, self.select_not_before) = (!self.removed.is_empty(), Instant::now() + rest);
    }

    fn renew_plans(&mut self, rules: &Rules) {
        let applied =
            self.cgroups.iter().flat_map(|(id, cgroup)| cgroup.applied.keys().map(move |disk| (id, *disk)));
        for (id, disk) in
            applied.filter(|(_, disk)| !self.disks.by_number.contains_key(disk)).collect::<Vec<_>>()
        {
            self.cgroups.limit(id, disk, Limits::default(), Limits::default());
        }
        for (&disk, governed) in &mut self.disks.by_number {
            health::note_progress();
            let tree = self.groups.tree(rules, &self.cgroups, disk);
            governed.timed = self.groups.timed(rules);
            if !governed.is_counting && rules.hierarchy.version == Version::V1 {
                let mut members = tree.members().filter(|id| tree.is_member(*id));
                governed.is_counting =
                    members.any(|id| self.cgroups.get_mut(id).is_some_and(|it| it.start_counting(disk)));
            }
            if *governed.plan.tree() != tree {
                governed.set_tree(tree);
            }
        }
    }

    fn renew_limiter(&mut self, rules: &Rules) {
        let own_settings = self.groups.matches.values().map(|found| &found.settings);
        let has_guards = rules.groups.values().chain(own_settings).any(guards);
        let counts_outsiders = has_guards || rules.has_watched();
        let followed = self.cgroups.iter().filter(|(_, cgroup)| {
            (cgroup.is_root || cgroup.lacks_counters() || rules.hierarchy.version == Version::V1)
                && (counts_outsiders || !cgroup.ruling.matches.is_empty())
        });
        let followed: Vec<_> = followed.collect();
        let may_hold = rules.rules.iter().any(|rule| !rules.watched.contains(&rule.group))
            || self.groups.matches.values().any(|found| !found.is_watched);
        if may_hold && (self.is_v1() || has_guards || self.groups.matches.len() > 1) {
            self.limiter.prepare();
        }
        self.limiter.retain(|id| {
            self.slowed.contains(&id) || followed.binary_search_by_key(&id, |(id, _)| *id).is_ok()
        });
        for (id, cgroup) in followed {
            if !self.new_cgroups.is_young(id) || !self.limiter.is_following(id) {
                let scope = match cgroup.is_root {
                    true => Scope::All,
                    false if cgroup.lacks_counters() => Scope::Uncounted,
                    false => Scope::Writes,
                };
                self.limiter.follow(id, &cgroup.folder, scope, None);
            }
        }
    }
}
