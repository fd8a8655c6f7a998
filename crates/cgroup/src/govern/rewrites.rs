//! When a limit is worth writing. Each write restarts the kernel's 100 ms slice, which leaks allowance and
//! starts a large request's wait afresh.

use crate::plan::{DiskPlan, Member};
use crate::traffic::Limits;
use crate::tree::Id;

/// Changes as logarithms: one that is written at once, and one that is written after a pause.
const STEEP_CHANGE: f64 = 0.5;
const NOTABLE_CHANGE: f64 = 0.025;
const LEAST_PAUSE_SECONDS: f64 = 0.25;

/// `written` gives a member's limits as last written, and their age in seconds. Returns the members to rewrite.
/// Those that are slowed for another's sake come with a phase in the slice, from 0 to 1.
pub fn rewrites(
    plan: &mut DiskPlan,
    written: impl Fn(Id) -> Option<(Limits, f64)>,
) -> Vec<(Id, Option<f64>)> {
    // Readers take turns, so that the queue stays short. Large writes go together: reads wait for each batch to
    // be stored.
    let is_spread =
        |it: &Member| it.ration.is_some() && (!it.is_bulk_writer() || plan.latency.paced.is_some());
    let spread: Vec<_> = plan.members.iter().filter(|(_, it)| is_spread(it)).map(|(id, _)| *id).collect();
    let (mut due, mut changed) = (Vec::new(), std::mem::take(&mut plan.changed));
    changed.retain(|&id| {
        let (old, age_seconds) = written(id).unwrap_or_default();
        let requests = plan.members.get(&id).map_or(0.0, |it| it.mix.requests());
        let pause_seconds = (2.0 / requests.max(1.0)).max(LEAST_PAUSE_SECONDS);
        let change = plan.limits(id).change_from(&old);
        let pauses = if change >= NOTABLE_CHANGE { 1.0 } else { 8.0 };
        if change >= STEEP_CHANGE || change > 0.0 && age_seconds > pauses * pause_seconds {
            due.push((id, spread.binary_search(&id).ok().map(|place| place as f64 / spread.len() as f64)));
        }
        change > 0.0
    });
    plan.changed = changed;
    due
}
