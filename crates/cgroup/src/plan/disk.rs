//! The plan for one disk: from what its cgroups did, the limits that they get.

use std::collections::{BTreeMap, BTreeSet};

use iofair_sched::internal::{Time, Watermarks};
use iofair_sched::{GaveWay, GroupStatus, Hold, Rates};

use super::caps::Caps;
use super::latency::Latency;
use super::member::{UNLIMITED, observe};
use super::promises::Promises;
use super::sharing::Sharing;
use super::{Id, Load, Member, Members, Observed, Role, Tree};
use crate::traffic::{DiskSample, Limits, Speed, recency};

/// A promise is judged over this long, and is kept with this part. The figures are too coarse for more.
const JUDGE_SECONDS: f64 = 3.0;
const KEPT: f64 = 0.85;
/// A disk stays guarded this long after a member with a floor or a latency target was active.
const GUARD_SECONDS: f64 = 3.0;
/// Soft caps are stretched this often, so that the last change has shown.
const WATERMARK_SECONDS: f64 = 0.45;
/// Each write of a limit restarts the kernel's slice, which leaks allowance and starts a large request's wait
/// afresh. As logarithms: a change that is written at once, and one that is written after a pause.
const STEEP_CHANGE: f64 = 0.5;
const NOTABLE_CHANGE: f64 = 0.025;
const LEAST_PAUSE_SECONDS: f64 = 0.25;

const LONGEST_STEP_SECONDS: f64 = 5.0;

#[derive(Default)]
struct Step {
    seconds: f64,
    disk: DiskSample,
    seen: BTreeMap<Id, Observed>,
    reads: Vec<f64>,
}

impl Step {
    fn add(&mut self, seconds: f64, disk: &DiskSample, seen: &BTreeMap<Id, Observed>, reads: &[f64]) {
        self.seconds += seconds;
        self.disk += *disk;
        self.reads.extend(reads);
        for (id, it) in seen {
            let sum = self.seen.entry(*id).or_default();
            sum.traffic += it.traffic;
            sum.stalled_seconds += it.stalled_seconds;
            sum.is_held |= it.is_held;
        }
    }
}

#[derive(Default)]
pub struct DiskPlan {
    pub load: Load,
    unfinished: Option<Step>,
    tree: Tree,
    /// The active ones only, so that the others cost nothing.
    members: Members,
    caps: BTreeMap<Id, Caps>,
    /// The groups whose caps need steps.
    restless: BTreeSet<Id>,
    watermarks: Watermarks,
    promises: Promises,
    sharing: Sharing,
    latency: Latency,
    /// Each member's progress, over long enough to judge it.
    progress: BTreeMap<Id, f64>,
    /// Those whose limits may not be as they were last written.
    changed: BTreeSet<Id>,
    is_paced: bool,
    now_seconds: f64,
    stretched_at_seconds: f64,
    guarded_until_seconds: f64,
}

impl DiskPlan {
    pub fn set_tree(&mut self, tree: Tree) {
        let mut earlier = std::mem::take(&mut self.caps);
        let capped =
            |(&id, node): (&Id, &super::Node)| Some((id, Caps::new(node.settings, earlier.remove(&id))?));
        self.caps = tree.0.iter().filter_map(capped).collect();
        self.members.retain(|id, _| tree.0.contains_key(id));
        self.sharing.standings.retain(|id, _| tree.0.contains_key(id));
        self.restless = self.caps.keys().copied().collect();
        self.changed =
            tree.0.iter().filter(|(_, node)| node.role != Role::Group).map(|(id, _)| *id).collect();
        self.tree = tree;
    }

    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    /// Takes in what the disk and its members did in the last `seconds`, and how long test reads took.
    pub fn step(&mut self, seconds: f64, disk: &DiskSample, seen: &BTreeMap<Id, Observed>, reads: &[f64]) {
        let mut step = self.unfinished.take().unwrap_or_default();
        step.add(seconds, disk, seen, reads);
        // A disk that finishes its requests in batches shows its speed only when one ends.
        if disk.in_flight > 0 && disk.traffic.is_empty() && step.seconds < LONGEST_STEP_SECONDS {
            self.unfinished = Some(step);
            return;
        }
        let Step { seconds, ref disk, ref seen, ref reads } = step;
        self.now_seconds += seconds;
        self.load.update(seconds, disk);
        self.latency.observe(seconds, disk, reads);
        for (id, _) in seen.iter().filter(|(id, it)| !it.traffic.is_empty() && self.tree.0.contains_key(id)) {
            self.members.entry(*id).or_default();
        }
        self.changed.extend(self.members.keys().chain(self.sharing.standings.keys()));
        observe(&mut self.members, seconds, disk, &self.load, seen);
        self.members.retain(|_, member| member.is_active());
        self.apply_caps(seconds);
        self.share(seconds, disk);
    }

    fn below(&self, group: Id) -> impl Iterator<Item = (Id, &Member)> + Clone {
        self.members.iter().map(|(id, it)| (*id, it)).filter(move |(id, _)| self.tree.is_below(*id, group))
    }

    fn apply_caps(&mut self, seconds: f64) {
        let mut groups: BTreeMap<_, _> = self.restless.iter().map(|group| (*group, Vec::new())).collect();
        for (&id, member) in &mut self.members {
            member.cap = None;
            for (group, _) in self.tree.lineage(id).filter(|(group, _)| self.caps.contains_key(group)) {
                groups.entry(group).or_default().push(id);
            }
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_by_cached_key(|(group, _)| std::cmp::Reverse(self.tree.lineage(*group).count()));
        let stretched_seconds = self.now_seconds - self.stretched_at_seconds;
        let (is_stretch, elapsed) = (stretched_seconds > WATERMARK_SECONDS, Time::seconds(stretched_seconds));
        let (used, mut soft) = (elapsed.full() * self.load.busy(), 0.0);
        self.restless.clear();
        for (group, ids) in groups {
            let Some(caps) = self.caps.get_mut(&group) else { continue };
            let active: Vec<_> = ids.iter().map(|id| (*id, &self.members[id])).collect();
            let open = |caps: &Caps| lowered([caps].into_iter());
            let open_before = open(caps);
            if is_stretch && caps.settings.watermark > 0.0 {
                let members = || active.iter().map(|(_, member)| *member);
                let part = members().map(|it| it.served.total_work()).sum::<f64>()
                    / self.load.speed.total_work().max(1.0);
                let stretch = self.watermarks.note(
                    caps.settings.watermark,
                    used * part,
                    caps.is_reached(members()),
                    false,
                );
                (caps.stretch, soft) = (if ids.is_empty() { 1.0 } else { stretch }, soft + part);
            }
            caps.step(seconds, group, &self.tree, &active);
            for id in ids {
                let cap = self.members.get_mut(&id).map(|member| member.cap.get_or_insert(UNLIMITED));
                cap.into_iter().for_each(|cap| caps.lower(Some(id), cap));
            }
            if open(caps) != open_before {
                let members = self.tree.0.iter().filter(|(_, node)| node.role != Role::Group);
                self.changed.extend(members.map(|(id, _)| *id).filter(|id| self.tree.is_below(*id, group)));
            }
            self.restless.extend((!caps.is_at_rest()).then_some(group));
        }
        if is_stretch {
            let is_claimed = self.load.busy() > 0.95 && soft < 0.5;
            self.watermarks.review(Time::seconds(self.now_seconds), used, elapsed * f64::from(is_claimed));
            self.stretched_at_seconds = self.now_seconds;
        }
    }

    fn share(&mut self, seconds: f64, disk: &DiskSample) {
        if self.members.keys().any(|id| self.tree.is_guard(*id)) {
            self.guarded_until_seconds = self.now_seconds + GUARD_SECONDS;
        }
        self.sharing.measure(seconds, disk, &self.load, &self.members);
        let progress = |id: &Id| self.sharing.standings[id].progress;
        let sharers =
            self.members.iter().filter(|(id, _)| self.is_guarded() || self.tree.0[id].role == Role::Member);
        let sharers: Vec<_> = sharers.map(|(id, member)| (*id, member, progress(id))).collect();
        self.promises.review(seconds, &self.tree, &sharers);
        self.progress.retain(|id, _| self.members.contains_key(id));
        for (id, member, now) in sharers {
            let mean = self.progress.entry(id).or_default();
            *mean += (now - *mean) * recency(seconds, JUDGE_SECONDS).max(seconds / member.active_seconds);
        }
        let tightest = self
            .members
            .keys()
            .filter_map(|&id| Some((id, self.target_seconds(id)?)))
            .min_by(|a, b| a.1.total_cmp(&b.1));
        let pace = self.latency.steer(tightest.map(|(id, target)| (target, &self.members[&id])));
        self.is_paced = pace.is_some();
        self.sharing.steer(
            seconds,
            &self.tree,
            &self.promises,
            tightest.map(|(id, _)| id).zip(pace),
            &mut self.members,
        );
        log::trace!("{:.2} s, pace {pace:.2?}, {}", self.now_seconds, self.sharing);
    }

    fn target_seconds(&self, id: Id) -> Option<f64> {
        self.tree.lineage(id).filter_map(|(_, node)| node.settings.latency).min().map(|it| it.as_secs_f64())
    }

    /// Whether a member with a floor or a latency target has lately been active.
    pub fn is_guarded(&self) -> bool {
        self.now_seconds < self.guarded_until_seconds
    }

    pub fn wants_test_reads(&self) -> bool {
        self.members.keys().any(|id| self.target_seconds(*id).is_some())
    }

    /// What the test reads say of a group's requests.
    pub fn p99_seconds(&self, group: Id) -> Option<f64> {
        self.below(group).filter_map(|(_, member)| self.latency.p99_seconds(member)).reduce(f64::max)
    }

    pub fn active(&self) -> impl Iterator<Item = (Id, &Member)> {
        self.members.iter().map(|(id, member)| (*id, member))
    }

    pub fn limits(&self, id: Id) -> Limits {
        let ration = self.sharing.standings.get(&id).and_then(|it| it.ration);
        self.caps(id).tightest(&ration.map(|it| Limits::of(&it)).unwrap_or_default())
    }

    /// Its limits without those for the sake of sharing.
    pub fn caps(&self, id: Id) -> Limits {
        let idle = || lowered(self.tree.lineage(id).filter_map(|(group, _)| self.caps.get(&group)));
        Limits::of(&self.members.get(&id).and_then(|it| it.cap).unwrap_or_else(idle))
    }

    /// The bytes a second that it may dirty, while that is slowed for another's sake.
    pub fn dirtying_rate(&self, id: Id) -> Option<f64> {
        self.sharing.standings.get(&id)?.dirtying_rate
    }

    pub fn is_sharing(&self) -> bool {
        self.sharing.standings.values().any(|it| it.ration.is_some())
    }

    /// `written` gives a member's limits as last written, and their age in seconds. Returns the members to
    /// rewrite. Rationed ones come with a phase in the slice, from 0 to 1: otherwise all would burst at once.
    pub fn rewrites(&mut self, written: impl Fn(Id) -> Option<(Limits, f64)>) -> Vec<(Id, Option<f64>)> {
        let rationed = self.active().filter(|(_, it)| it.ration.is_some());
        let (writers, readers): (Vec<_>, Vec<_>) =
            rationed.partition(|(_, it)| it.is_bulk_writer() && !self.is_paced);
        let [writers, readers] =
            [writers, readers].map(|it| it.into_iter().map(|(id, _)| id).collect::<Vec<_>>());
        let places = (readers.len() + writers.len().min(1)) as f64;
        let phase = |id| {
            let place =
                readers.binary_search(&id).ok().or(writers.binary_search(&id).ok().map(|_| readers.len()));
            place.map(|place| place as f64 / places)
        };
        let (mut due, mut changed) = (Vec::new(), std::mem::take(&mut self.changed));
        changed.retain(|&id| {
            let (old, age_seconds) = written(id).unwrap_or_default();
            let requests = self.members.get(&id).map_or(0.0, |it| it.mix.requests());
            let pause_seconds = (2.0 / requests.max(1.0)).max(LEAST_PAUSE_SECONDS);
            let change = self.limits(id).change_from(&old);
            let pauses = if change >= NOTABLE_CHANGE { 1.0 } else { 8.0 };
            if change >= STEEP_CHANGE || change > 0.0 && age_seconds > pauses * pause_seconds {
                due.push((id, phase(id)));
            }
            change > 0.0
        });
        self.changed = changed;
        due
    }

    /// What holds a member back, as seen from the group `from`.
    fn hold(&self, id: Id, member: &Member, from: Id) -> Hold {
        if member.is_at_cap() {
            let is_reached = |group: &Id| {
                self.caps.get(group).is_some_and(|it| it.is_reached(self.below(*group).map(|it| it.1)))
            };
            let capped = self.tree.lineage(id).map(|(group, _)| group).find(is_reached);
            return if capped.is_some_and(|it| it != from && self.tree.is_below(from, it)) {
                Hold::ParentCap
            } else {
                Hold::Cap
            };
        }
        let allowed = self.sharing.standings.get(&id).and_then(|it| it.allowed);
        match allowed.zip(self.promises.shares.get(&id)) {
            None => Hold::Nothing,
            Some((allowed, share))
                if allowed >= KEPT * share.nominal && self.tree.0[&id].role == Role::Member =>
            {
                Hold::Share
            }
            Some(_) => Hold::OtherPromise,
        }
    }

    /// How a group's promises stand. Its counters are left at zero. One that does nothing has no verdict.
    pub fn status(&self, group: Id) -> GroupStatus {
        let mut status = GroupStatus::default();
        let Some((node, share)) = self.tree.0.get(&group).zip(self.promises.shares.get(&group)) else {
            return status;
        };
        let members = self.below(group).filter(|(id, _)| self.promises.shares.contains_key(id));
        let progress = |id| self.progress.get(&id).copied().unwrap_or(0.0);
        let mut holds = members.clone().map(|(id, member)| self.hold(id, member, group));
        status.hold = holds.find(|hold| *hold != Hold::Nothing).unwrap_or_default();
        status.share = Some(share.nominal);
        status.progress = Some(members.clone().map(|(id, _)| progress(id)).sum::<f64>().min(1.0));
        if members.clone().all(|(_, member)| member.active_seconds < JUDGE_SECONDS) {
            return status;
        }
        let is_kept = members
            .clone()
            .all(|(id, it)| it.is_at_cap() || progress(id) >= KEPT * self.promises.shares[&id].nominal);
        let cause = if self.is_paced { GaveWay::Latency } else { GaveWay::Floor };
        status.share_kept = Some(is_kept);
        status.gave_way = (!is_kept && status.hold == Hold::OtherPromise).then_some(cause);
        if node.settings.min != Rates::default() {
            status.floor_scale = self.promises.floors.get(&group).map(|floor| floor.scale());
        }
        status.latency_met =
            node.settings.latency.and_then(|it| Some(self.p99_seconds(group)? <= it.as_secs_f64()));
        status
    }
}

fn lowered<'a>(caps: impl Iterator<Item = &'a Caps>) -> Speed {
    let mut rates = UNLIMITED;
    caps.for_each(|caps| caps.lower(None, &mut rates));
    rates
}
