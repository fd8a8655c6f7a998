//! When a limit is worth writing. Each write restarts the kernel's 100 ms slice, which leaks allowance and
//! starts a large request's wait afresh.

use super::{DiskPlan, Id};
use crate::traffic::Limits;

/// Changes as logarithms: one that is written at once, and one that is written after a pause.
const STEEP_CHANGE: f64 = 0.5;
const NOTABLE_CHANGE: f64 = 0.025;
const LEAST_PAUSE_SECONDS: f64 = 0.25;

impl DiskPlan {
    /// `written` gives a member's limits as last written, and their age in seconds. Returns the members to
    /// rewrite. Paced ones come with a phase in the slice, from 0 to 1: otherwise all would burst at once.
    pub fn rewrites(&self, written: impl Fn(Id) -> Option<(Limits, f64)>) -> Vec<(Id, Option<f64>)> {
        let members = self.members();
        let is_due = |id: &&Id| {
            let (wanted, (old, age_seconds)) = (self.limits(**id), written(**id).unwrap_or_default());
            let pause_seconds = (2.0 / members[id].mix.requests().max(1.0)).max(LEAST_PAUSE_SECONDS);
            match wanted.change_from(&old) {
                0.0 => false,
                STEEP_CHANGE.. => true,
                NOTABLE_CHANGE.. => age_seconds > pause_seconds,
                _ => age_seconds > 8.0 * pause_seconds,
            }
        };
        let paced =
            members.iter().filter(|(_, member)| member.allowed_work.is_some() && !self.is_switching());
        let paced: Vec<_> = paced.map(|(id, _)| *id).collect();
        let phase = |id| Some(paced.binary_search(id).ok()? as f64 / paced.len() as f64);
        members.keys().filter(is_due).map(|id| (*id, phase(id))).collect()
    }
}
