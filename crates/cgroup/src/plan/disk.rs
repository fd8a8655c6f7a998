//! The plan for one disk: from what its cgroups did, the limits that they get.

use std::collections::BTreeMap;

use iofair_sched::{GaveWay, GroupStatus, Hold};

use super::caps::Caps;
use super::member::Due;
use super::sharing::{STEP_SECONDS, Sharing};
use super::{Claim, Id, Load, Member, Role, Tree};
use crate::traffic::{Bound, DiskSample, Flow, Limits, Speed, Traffic};

/// A promise is judged once a member has been active for this long.
const JUDGE_AFTER_SECONDS: f64 = 3.0;
/// A disk stays guarded this long after a member with a floor or a latency target was active.
const GUARD_SECONDS: f64 = 3.0;

#[derive(Default)]
pub struct DiskPlan {
    pub load: Load,
    tree: Tree,
    members: BTreeMap<Id, Member>,
    /// The deepest groups first.
    caps: Vec<(Id, Caps)>,
    sharing: Sharing,
    /// Those that take part in sharing.
    active: Vec<Id>,
    shares: BTreeMap<Id, f64>,
    guarded_seconds: f64,
}

impl DiskPlan {
    pub fn set_tree(&mut self, tree: Tree) {
        let mut earlier: BTreeMap<_, _> = std::mem::take(&mut self.caps).into_iter().collect();
        let capped =
            tree.0.iter().filter_map(|(&id, node)| Some((id, Caps::new(node, earlier.remove(&id))?)));
        let mut caps: BTreeMap<_, _> = capped.collect();
        self.members.retain(|id, _| tree.0.contains_key(id));
        self.active.retain(|id| tree.0.contains_key(id));
        for (&id, _) in tree.0.iter().filter(|(_, node)| node.role != Role::Group) {
            self.members.entry(id).or_default();
            tree.lineage(id)
                .for_each(|(above, _)| caps.get_mut(&above).into_iter().for_each(|it| it.members.push(id)));
        }
        self.caps = caps.into_iter().collect();
        self.caps.sort_by_cached_key(|(id, _)| std::cmp::Reverse(tree.lineage(*id).count()));
        self.tree = tree;
    }

    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    /// Takes in what the disk and its members did in the last `seconds`, and how long test reads took.
    pub fn step(&mut self, seconds: f64, disk: &DiskSample, traffic: &BTreeMap<Id, Traffic>, reads: &[f64]) {
        let is_probing = self.sharing.is_probing();
        self.load.update(seconds, disk);
        self.load.update_backlog(seconds, disk, traffic.values().map(|it| it[Flow::WriteBytes]).sum());
        self.sharing.latency.observe(seconds, if is_probing { &[] } else { reads });
        for (id, member) in &mut self.members {
            let (was_waiting, idle_seconds) = (self.sharing.makes_wait(*id, member), member.idle_seconds);
            member.observe(seconds, traffic.get(id).copied().unwrap_or_default(), &self.load, is_probing);
            if was_waiting {
                member.idle_seconds = member.idle_seconds.min(idle_seconds);
            }
        }
        Caps::clear(&mut self.members);
        for (id, caps) in &mut self.caps {
            caps.apply(seconds, *id, &self.tree, &self.load, &mut self.members);
        }
        self.find_active(seconds);
        self.assign_dues();
        let active = self.members.iter_mut().filter(|(id, _)| self.active.binary_search(id).is_ok());
        let mut active: Vec<_> = active.map(|(id, member)| (*id, member)).collect();
        self.sharing.step(seconds, disk, &self.load, &mut active);
        // Writeback would otherwise fill the disk's queue for seconds, before any limit could follow.
        let ceiling = self.load.write_ceiling();
        let is_engaged = self.sharing.is_switching() || self.sharing.level().is_some();
        let is_guarded = self.guarded_seconds > 0.0;
        if log::log_enabled!(log::Level::Trace) && !active.is_empty() {
            let show = |(id, it): &(Id, &mut Member)| {
                let [did, allowed] =
                    [it.fresh.per(1.0).total_work(), it.allowed_work.unwrap_or(f64::INFINITY)];
                let behind = it.share_debt.seconds() + it.floor_debt.seconds();
                format!("{id}: {:.2} at {:.2} behind {behind:.2}", did / 1e6, allowed / 1e6)
            };
            log::trace!(
                "{seconds:.3} s, level {:.2?}, {:?}",
                self.sharing.level(),
                active.iter().map(show).collect::<Vec<_>>()
            );
        }
        for (id, member) in &mut self.members {
            let is_guard = is_guarded && self.tree.is_guard(*id);
            let applies = !is_guard && (is_guarded || is_engaged && member.is_active());
            // A limit for the sake of a turn may have to admit a whole lump at once.
            member.write_ceiling = applies.then(|| ceiling.max(member.allowed_work.unwrap_or(0.0)));
        }
    }

    fn find_active(&mut self, seconds: f64) {
        self.active = self.members.iter().filter(|(_, it)| it.is_active()).map(|(id, _)| *id).collect();
        let has_guard = self.active.iter().any(|&id| self.tree.is_guard(id));
        self.guarded_seconds = if has_guard { GUARD_SECONDS } else { self.guarded_seconds - seconds };
        if !has_guard {
            self.active.retain(|id| self.tree.0[id].role != Role::Outsider);
        }
        for (_, member) in self.members.iter_mut().filter(|(id, _)| self.active.binary_search(id).is_err()) {
            member.release();
            member.due = Due::default();
        }
    }

    fn assign_dues(&mut self) {
        let claims = |most: &dyn Fn(&Member) -> f64, among: &[Id]| -> Vec<_> {
            among.iter().map(|id| (*id, Claim::up_to(most(&self.members[id])))).collect()
        };
        self.shares = self.tree.apportion(None, 1.0, &claims(&|_| 1.0, &self.active));
        let need = |member: &Member| match &member.solo {
            Some(solo) => solo.usage * (member.cap_work() / solo.work).min(1.0),
            None => (member.cap_work() / self.load.best_work()).min(1.0),
        };
        let portions = self.tree.apportion(None, 1.0, &claims(&need, &self.active));
        let mut floors = BTreeMap::<Id, f64>::new();
        for (&group, bound) in self
            .shares
            .keys()
            .flat_map(|id| Bound::all(&self.tree.0[id].settings.min).into_iter().map(move |it| (id, it)))
        {
            let below: Vec<_> =
                self.below(group).filter(|id| self.members[id].per_work(bound.flows) > 0.0).collect();
            let most = |it: &Member| {
                it.solo.as_ref().map_or(f64::INFINITY, |solo| 1.2 * solo.work) * it.per_work(bound.flows)
            };
            let amounts = self.tree.apportion(Some(group), bound.per_second, &claims(&most, &below));
            for id in below {
                let floor = floors.entry(id).or_default();
                *floor = floor.max(amounts[&id] / self.members[&id].per_work(bound.flows));
            }
        }
        for id in &self.active {
            let targets = self.tree.lineage(*id).filter_map(|(_, node)| node.settings.latency);
            let due = Due {
                share: self.shares[id],
                portion: portions[id],
                floor_work: floors.get(id).copied().unwrap_or(0.0),
                latency_seconds: targets.min().map(|target| target.as_secs_f64()),
                is_outsider: self.tree.0[id].role == Role::Outsider,
            };
            self.members.entry(*id).or_default().due = due;
        }
    }

    /// The active members of a group.
    fn below(&self, group: Id) -> impl Iterator<Item = Id> {
        self.active.iter().copied().filter(move |&id| self.tree.lineage(id).any(|(above, _)| above == group))
    }

    /// Whether a member with a floor or a latency target has lately been active.
    pub fn is_guarded(&self) -> bool {
        self.guarded_seconds > 0.0
    }

    pub fn wants_test_reads(&self) -> bool {
        self.active.iter().any(|id| self.members[id].due.latency_seconds.is_some())
    }

    pub fn test_read_p99_seconds(&self) -> Option<f64> {
        self.sharing.latency.p99_seconds()
    }

    /// How soon it wants its next step.
    #[allow(dead_code)]
    pub fn step_seconds(&self) -> f64 {
        self.sharing.step_seconds.unwrap_or(STEP_SECONDS.1)
    }

    pub(super) fn is_switching(&self) -> bool {
        self.sharing.is_switching()
    }

    pub fn is_taking_turns(&self) -> bool {
        self.sharing.is_taking_turns()
    }

    pub fn members(&self) -> &BTreeMap<Id, Member> {
        &self.members
    }

    pub fn limits(&self, id: Id) -> Limits {
        self.members.get(&id).map(Member::limits).unwrap_or_default()
    }

    /// Its limits without those for the sake of sharing.
    pub fn caps(&self, id: Id) -> Limits {
        self.members.get(&id).map(|member| Limits::of(&member.cap)).unwrap_or_default()
    }

    /// What holds a member back, as seen from the group `from`.
    pub fn hold(&self, id: Id, from: Id) -> Hold {
        let member = &self.members[&id];
        if member.is_at_cap() {
            let reached = |(group, caps): &&(Id, Caps)| {
                self.tree.lineage(id).any(|(above, _)| above == *group) && caps.is_reached(&self.members)
            };
            let capped = self.caps.iter().find(reached).map(|(group, _)| *group);
            let is_above =
                capped.is_some_and(|group| self.tree.lineage(from).skip(1).any(|(above, _)| above == group));
            return if is_above { Hold::ParentCap } else { Hold::Cap };
        }
        match self.sharing.level() {
            _ if self.is_taking_turns() && self.active.contains(&id) => Hold::Share,
            Some(level) if member.allowed_work.is_some() && (level < 0.85 || member.due.is_outsider) => {
                Hold::OtherPromise
            }
            _ if member.allowed_work.is_some() => Hold::Share,
            _ => Hold::Nothing,
        }
    }

    /// The promise for which these members are held below their shares, if they are.
    fn stronger_promise(&self, own: &[Id]) -> Option<GaveWay> {
        self.sharing.level().filter(|level| *level < 0.85)?;
        let active = || self.active.iter().filter(|id| !own.contains(id)).map(|id| &self.members[id]);
        let has_high_floor = active().any(|it| it.floor_goal_work > it.due.part() * it.solo_work());
        let has_target = active().any(|it| it.due.latency_seconds.is_some());
        has_high_floor.then_some(GaveWay::Floor).or(has_target.then_some(GaveWay::Latency))
    }

    /// How a group's promises stand. Its counters are left at zero.
    pub fn status(&self, group: Id) -> GroupStatus {
        let mut status = GroupStatus::default();
        let Some(settings) = self.tree.0.get(&group).map(|node| node.settings) else { return status };
        let ids: Vec<_> =
            if self.shares.contains_key(&group) { self.below(group).collect() } else { Vec::new() };
        let members = || ids.iter().map(|id| &self.members[id]);
        let is_settled = members().any(|member| member.active_seconds > JUDGE_AFTER_SECONDS);
        status.hold = ids
            .iter()
            .map(|&id| self.hold(id, group))
            .find(|hold| *hold != Hold::Nothing)
            .unwrap_or_default();
        status.share = self.shares.get(&group).copied();
        let progress = members().map(|it| Some(it.steady_work / it.solo.as_ref()?.work)).sum::<Option<f64>>();
        status.progress = progress.filter(|_| !ids.is_empty()).map(|progress| progress.min(1.0));
        let has = |part: f64| {
            members().all(|it| it.promised_work(1.0).is_none_or(|due| it.steady_work >= part * due))
        };
        // Its figures are too coarse to call a near miss either way.
        let is_kept = has(if self.is_taking_turns() { 0.65 } else { 0.8 });
        let is_known =
            !is_kept || self.active.len() == 1 || has(0.9) && members().all(|it| it.solo.is_some());
        status.share_kept = (is_settled && is_known).then_some(is_kept);
        status.gave_way = self.stronger_promise(&ids).filter(|_| status.share_kept == Some(false));
        let mut speed = Speed::default();
        members().for_each(|member| speed += member.mix);
        // Between two rescues its speed says little.
        let is_short = |it: &Member| it.floor_goal_work < it.due.floor_work || it.floor_debt.seconds() > 1.5;
        let wants_more = members().any(|it| {
            is_short(it) && !it.is_at_cap() && it.solo.as_ref().is_some_and(|solo| solo.usage > 0.7)
        });
        let attained =
            Bound::all(&settings.min).into_iter().map(|bound| speed.sum(bound.flows) / bound.per_second);
        let scale =
            |part: f64| if is_settled && wants_more && part > 0.0 && part < 0.85 { part } else { 1.0 };
        status.floor_scale = attained.map(scale).reduce(f64::min);
        let p99 = self.test_read_p99_seconds().filter(|_| is_settled);
        status.latency_met = settings.latency.zip(p99).map(|(target, p99)| p99 <= target.as_secs_f64());
        status
    }
}
