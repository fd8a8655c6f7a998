//! How a group's promises stand on one disk.

use iofair_sched::{GaveWay, GroupStatus, Hold};

use crate::plan::{DiskPlan, JUDGE_SECONDS, Member};
use crate::tree::Id;

/// The figures are too coarse to call a nearer miss.
const KEPT: f64 = 0.85;

/// Its counters are left at zero. A group that does nothing has no verdict. Nor has a share that seems kept on a disk
/// that `seeks` between its users, since that hides how fast each would be alone.
pub fn status(plan: &DiskPlan, group: Id, seeks: bool) -> GroupStatus {
    let (mut status, shares) = (GroupStatus::default(), &plan.promises.shares);
    let Some((node, share)) = plan.tree().0.get(&group).zip(shares.get(&group)) else { return status };
    let members = plan.below(group).filter(|(id, _)| shares.contains_key(id));
    let progress = |id| plan.sharing.states.get(&id).map_or(0.0, |it| it.mean_progress);
    let mut holds = members.clone().map(|(id, member)| hold(plan, id, member, group));
    status.hold = holds.find(|hold| *hold != Hold::Nothing).unwrap_or_default();
    status.share = Some(share.nominal);
    status.progress = Some(members.clone().map(|(id, _)| progress(id)).sum::<f64>().min(1.0));
    if members.clone().all(|(_, member)| member.active_seconds < JUDGE_SECONDS) {
        return status;
    }
    let mut uncapped = members.filter(|(_, member)| !member.is_at_cap());
    let is_sure = !seeks || plan.members.len() < 2 || uncapped.clone().next().is_none();
    let is_kept = uncapped.all(|(id, _)| progress(id) >= KEPT * shares[&id].nominal);
    let cause = if plan.latency.paced.is_some() { GaveWay::Latency } else { GaveWay::Floor };
    status.share_kept = (is_sure || !is_kept).then_some(is_kept);
    status.gave_way = (!is_kept && status.hold == Hold::OtherPromise).then_some(cause);
    status.floor_scale = plan.promises.floors.get(&group).map(|floor| floor.scale());
    status.latency_met =
        node.settings.latency.and_then(|it| Some(p99_seconds(plan, group)? <= it.as_secs_f64()));
    status
}

/// What the test reads say of a group's requests.
pub fn p99_seconds(plan: &DiskPlan, group: Id) -> Option<f64> {
    plan.below(group).filter_map(|(_, member)| plan.latency.p99_seconds(member)).reduce(f64::max)
}

/// What holds a member back, as seen from the group `from`.
fn hold(plan: &DiskPlan, id: Id, member: &Member, from: Id) -> Hold {
    let tree = plan.tree();
    if member.is_at_cap() {
        let is_reached =
            |group: &Id| plan.caps.of_group.get(group).is_some_and(|it| it.is_reached(plan.below(*group)));
        let capped = tree.lineage(id).map(|(group, _)| group).find(is_reached);
        return if capped.is_some_and(|it| it != from && tree.is_below(from, it)) {
            Hold::ParentCap
        } else {
            Hold::Cap
        };
    }
    let has_share = |allowed| allowed >= KEPT * plan.promises.shares[&id].nominal && tree.is_member(id);
    match plan.sharing.states.get(&id).and_then(|it| it.allowed) {
        None => Hold::Nothing,
        Some(allowed) if has_share(allowed) => Hold::Share,
        Some(_) => Hold::OtherPromise,
    }
}
