//! Tells the governor how mixing and turns are doing.

use super::Fair;
use super::flow::{CROWD, Limits};
use super::probes::Backlog;
use super::turns::switching;
use crate::governor::Mixed;
use crate::tenant::{ACTIVE_NS, Tenant};
use crate::time::SECOND;

/// A stated target may cost mixing this much of its pace. An implied one leaves the others this part of their shares.
const PACED_YIELD: f64 = 0.7;
const GUARDED_YIELD: f64 = 0.85;

impl Fair {
    /// Chooses between mixing, measuring and turns.
    pub(super) fn review_mixing(&mut self, now: u64, elapsed_ns: f64) {
        let paced = core::mem::take(&mut self.pacer.held);
        // Turns end with a round, unless none ends.
        let overdue = now.saturating_sub(2 * self.governor.rounds.length_ns() as u64);
        if self
            .governor
            .is_spell_over(if self.governor.contested { overdue } else { now }, self.profiles.changed)
        {
            self.resume_mixing(now);
        }
        let active = || self.listed.iter().map(|&group| &self.tenants[group]).filter(|tenant| tenant.active);
        let hungry = || active().filter(|tenant| tenant.hungry);
        if self.governor.takes_turns() && hungry().count() > 0 {
            let (mut count, mut lacking_ns) = (0, elapsed_ns * if paced { self.pacer.pace() } else { 1.0 });
            for &group in &self.listed {
                let (usage, is_express) = (self.tenants[group].usage, self.is_express(group));
                count += if is_express { usage.bursts } else { 0 };
                lacking_ns -= usage.solo_ns + if is_express { 0.0 } else { usage.paused_ns as f64 };
            }
            self.governor.rounds.on_break_ins(count, elapsed_ns, lacking_ns);
        }
        if self.turn.is_some() || self.governor.takes_turns() || active().count() < 2 || hungry().count() == 0
        {
            return self.governor.skip();
        }
        // Light tenants are not probed, and newcomers only count as light.
        let is_known =
            |tenant: &Tenant| tenant.ns_per_unit.is_some() || tenant.light && now > tenant.activated + SECOND;
        if hungry().all(is_known) && now >= self.disturbed_until {
            self.judge_mixing(now, elapsed_ns, paced);
        }
        self.governor.skip();
        if self.governor.takes_turns() {
            self.backlog = Backlog::Unknown;
            self.listed.iter().for_each(|&group| self.tenants[group].lag_ns = 0.0);
        } else {
            self.start_due_probe(now);
        }
    }

    fn judge_mixing(&mut self, now: u64, elapsed_ns: f64, paced: bool) {
        let Limits { hungry_share, guarded, stated, floored, .. } = self.limits;
        let (mut yielded_ns, mut request_ns) = (0.0, 0.0f64);
        let paced_part =
            (PACED_YIELD * self.pacer.pace()).max(if stated { 0.0 } else { GUARDED_YIELD * hungry_share });
        let expected_ns = elapsed_ns * if paced || stated { paced_part } else { 1.0 };
        for tenant in self.listed.iter().map(|&group| &self.tenants[group]).filter(|tenant| tenant.active) {
            // A turn would wait out a tenant's pauses, but only within its share.
            yielded_ns +=
                tenant.usage.solo_ns + tenant.counted_pause_ns() * (tenant.share / hungry_share).min(1.0);
            if tenant.hungry {
                request_ns = request_ns.max(tenant.command_ns);
            }
        }
        let is_stall = yielded_ns == 0.0 && elapsed_ns > request_ns && !self.costs.is_shadowed(now);
        if is_stall || elapsed_ns >= ACTIVE_NS as f64 {
            // The disk or the host has stopped, as it would have in turns.
            return;
        }
        // In a crowd, each tenant's progress is too uneven to judge by.
        let (mut is_unfair, is_crowded) = (false, self.listed.len() > CROWD);
        for &group in &self.listed {
            let tenant = &mut self.tenants[group];
            let is_repaying = || self.tree.lead_ns(tenant.node) as f64 * tenant.share > tenant.command_ns;
            let is_new = now < tenant.activated + SECOND;
            if !tenant.active || tenant.throttled || stated || floored || is_new || is_crowded {
                tenant.lag_ns = 0.0;
            } else if tenant.queue.len() == 0 || !is_repaying() {
                is_unfair |= tenant.count_lag(if guarded { GUARDED_YIELD * elapsed_ns } else { elapsed_ns });
            }
        }
        let mixed =
            Mixed { expected_ns, yielded_ns, request_ns, is_unfair, load_changed: self.profiles.changed };
        self.governor.judge(now, mixed, || switching(&self.listed, &self.tenants));
    }
}
