//! Shares, and the leeway, windows and piece sizes that follow from them.

use super::Fair;
use super::flow::Limits;
use super::review::is_guarded;
use crate::Op;
use crate::costs::{Class, Costs};
use crate::latency::Demand;
use crate::request::Side;
use crate::tenant::{ACTIVE_NS, Tenant};
use crate::time::MILLISECOND;
use crate::tree::{ROOT, group_of};

/// The gates keep the shares, so the usual window only bounds a newcomer's wait, and can be wide.
const WINDOW_NS: f64 = 20.0 * MILLISECOND as f64;
const WINDOW_LATENCIES: f64 = 4.0;
const WINDOW_COMMANDS: u32 = 4;
/// A guard's window is half of its target, but enough to keep the disk's pipeline full.
const GUARDED_WINDOW_LATENCIES: f64 = 1.5;
/// Smaller pieces cost most disks more than they save; a stated target may still ask for them.
const SMALLEST_PIECE_BYTES: u64 = 128 << 10;
const SMALLEST_GUARDED_PIECE_BYTES: u64 = 32 << 10;

impl Fair {
    /// Divides the disk among those who are active, and sets what follows from their shares.
    pub(super) fn divide(&mut self, now: u64) {
        self.stale = false;
        self.shares.divide(now, &mut self.tree);
        self.governor.contested =
            self.listed.iter().filter(|&&group| self.tenants[group].active).nth(1).is_some();
        let floors = self.shares.active.iter().filter_map(|&node| self.shares.standings[node].floor.as_ref());
        let floors_need: f64 = floors.map(|floor| floor.need).sum();
        for &node in self.shares.active.iter().filter(|&&node| !self.tree.nodes[node].has_children) {
            let stated_ns = self.stated_target_ns(node);
            let tenant = &mut self.tenants[group_of(node)];
            (tenant.share, tenant.guard.stated_ns) = (self.shares.standings[node].share, stated_ns);
            (tenant.leeway, tenant.queue.prefers_writes) = (tenant.earned_leeway(), false);
            for above in self.tree.path(node) {
                let standing = &self.shares.standings[above];
                if let Some(floor) = &standing.floor {
                    // Under a cap that binds, the floor competes for what the cap lets through, not for the disk.
                    let is_binding = |&parent: &usize| {
                        let throttling = &self.tree.nodes[parent].throttling;
                        Side::BOTH
                            .into_iter()
                            .any(|side| throttling.happened_since(side, now.saturating_sub(ACTIVE_NS)))
                    };
                    let capped = self
                        .tree
                        .path(above)
                        .skip(1)
                        .filter(is_binding)
                        .map(|parent| &self.shares.standings[parent]);
                    let scarcity =
                        capped.map(|parent| parent.share / parent.use_part.max(1e-6)).fold(1.0, f64::max);
                    let claim = floor.claim(floors_need) * scarcity;
                    tenant.leeway = tenant.leeway.min(standing.share / claim.max(1e-12));
                    tenant.queue.prefers_writes |= floor.lacks_writes;
                }
            }
        }
        self.find_pressed();
        self.set_limits(now, floors_need.min(1.0));
    }

    /// A parent's gate must not open on behalf of one child while another is behind.
    fn find_pressed(&mut self) {
        self.shares.active.iter().for_each(|&node| self.tree.nodes[node].pressed = ROOT);
        let need = |leaf: usize| {
            let tenant = &self.tenants[group_of(leaf)];
            (tenant.hungry, -tenant.leeway, tenant.share)
        };
        for &node in self.shares.active.iter().rev() {
            let leaf = if self.tree.nodes[node].has_children { self.tree.nodes[node].pressed } else { node };
            let parent = self.tree.nodes[node].parent;
            let pressed = &mut self.tree.nodes[parent].pressed;
            if parent != ROOT && leaf != ROOT && (*pressed == ROOT || need(leaf) > need(*pressed)) {
                *pressed = leaf;
            }
        }
    }

    fn set_limits(&mut self, now: u64, floors_need: f64) {
        let listed = || self.listed.iter().map(|&group| &self.tenants[group]);
        let heavy = || listed().filter(|tenant| tenant.active && !tenant.content);
        if self.listed.len() < 2 {
            self.limits = Limits::NONE;
            self.listed.iter().for_each(|&group| self.tenants[group].piece_bytes = u64::MAX);
            return self.pacer.set(None);
        }
        let demands = listed().filter(|tenant| is_guarded(tenant)).filter_map(|tenant| {
            tenant.guard.demand(
                now,
                tenant.observer.shape.is_some_and(|shape| shape.dataless > 0.1),
                tenant.is_bulk(),
            )
        });
        let demand = demands.reduce(Demand::and);
        // Floors come before latency targets.
        self.pacer.set(demand.map(|demand| Demand { pace: demand.pace.max(0.25 + floors_need), ..demand }));

        // The round trip that the most pressed tenant can afford and still get its share.
        let round_trip = |tenant: &Tenant| {
            let solo_ns = tenant.request_ns() * tenant.observer.depth() + tenant.pause_ns;
            solo_ns * tenant.leeway.min(1.0) / tenant.share
        };
        let affordable_ns = heavy().map(round_trip).fold(f64::INFINITY, f64::min);
        let latency_ns = self.costs.typical_latency_ns;
        let (window_ns, window_commands) = match demand {
            Some(demand) => ((demand.target_ns / 2.0).max(GUARDED_WINDOW_LATENCIES * latency_ns), 1),
            None => (WINDOW_NS.max(WINDOW_LATENCIES * latency_ns), WINDOW_COMMANDS),
        };
        self.limits = Limits {
            window_ns,
            window_commands,
            guarded: demand.is_some(),
            stated: demand.is_some_and(|demand| demand.stated),
            floored: floors_need > 0.0,
            floors_need,
            hungry_share: heavy().map(|tenant| tenant.share).sum::<f64>().clamp(1e-6, 1.0),
        };
        for &group in &self.listed {
            let piece_bytes = piece_bytes(&self.tenants[group], &self.costs, affordable_ns, demand);
            self.tenants[group].piece_bytes = piece_bytes;
        }
    }
}

/// The size to cut a tenant's requests to: half of the round trip that others can afford, or a third of
/// their latency target.
fn piece_bytes(tenant: &Tenant, costs: &Costs, affordable_ns: f64, demand: Option<Demand>) -> u64 {
    let op = if tenant.observer.shape.is_some_and(|shape| shape.writes > 0.5) { Op::Write } else { Op::Read };
    let guess = || costs.device_ns(Class::of(op, SMALLEST_PIECE_BYTES, true)) / SMALLEST_PIECE_BYTES as f64;
    let ns_per_byte = tenant.ns_per_unit.unwrap_or_else(guess);
    let fitting =
        |budget_ns: f64, smallest: u64| 1 << ((budget_ns / ns_per_byte) as u64).max(smallest).ilog2();
    let thrifty = |budget_ns: f64| costs.thrifty_bytes(op, fitting(budget_ns, SMALLEST_PIECE_BYTES));
    match demand {
        None => thrifty(affordable_ns / 2.0),
        Some(Demand { target_ns, stated: false, .. }) => thrifty((affordable_ns / 2.0).min(target_ns / 3.0)),
        Some(Demand { target_ns, .. }) => {
            thrifty(affordable_ns / 2.0).min(fitting(target_ns / 3.0, SMALLEST_GUARDED_PIECE_BYTES))
        }
    }
}
