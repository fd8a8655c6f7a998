//! The slow loop: from what each tenant did, it sets shares, leeway, limits and the way of sharing.

use super::Fair;
use super::flow::{EXPRESS_BURST_NS, Limits};
use super::probes::Backlog;
use super::turns::switching;
use crate::Op;
use crate::costs::{Class, Costs};
use crate::floor::RESPONSE_NS;
use crate::governor::Mixed;
use crate::latency::Demand;
use crate::request::Side;
use crate::shares::Activity;
use crate::tenant::{ACTIVE_NS, Tenant, Usage};
use crate::time::{MICROSECOND, MILLISECOND, SECOND, blend, nanos, weight};
use crate::tree::{ROOT, group_of, node_of};

/// Reviews come this often, and less often with many tenants, so that they take under 1% of a CPU.
const PERIOD_NS: u64 = 10 * MILLISECOND;
const PERIOD_PER_TENANT_NS: u64 = 30 * MICROSECOND;
/// With more active nodes than this, a newcomer's share waits for the next review.
const FEW_NODES: usize = 64;
/// The gates keep the shares, so the usual window only bounds a newcomer's wait, and can be wide.
const WINDOW_NS: f64 = 20.0 * MILLISECOND as f64;
const WINDOW_LATENCIES: f64 = 4.0;
const WINDOW_COMMANDS: u32 = 4;
/// A guard's window is half of its target, but enough to keep the disk's pipeline full.
const GUARDED_WINDOW_LATENCIES: f64 = 1.5;
/// Smaller pieces cost most disks more than they save; a stated target may still ask for them.
const SMALLEST_PIECE_BYTES: u64 = 128 << 10;
const SMALLEST_GUARDED_PIECE_BYTES: u64 = 32 << 10;
/// Solo speeds that differ by less may differ only by noise.
const FASTER: f64 = 1.5;
/// The span of the means that status shows.
const STATUS_SPAN_NS: u64 = SECOND;
pub(super) const BUSY_SPAN_NS: u64 = 300 * MILLISECOND;

impl Fair {
    #[cold]
    pub(super) fn activate(&mut self, now: u64, group: usize) {
        let node = self.tenants[group].node;
        self.shares.activate(&mut self.tree, node);
        self.tenants[group].guard.stated_ns = self.stated_target_ns(node);
        let tenant = &mut self.tenants[group];
        tenant.share = self.shares.standings[node].share;
        tenant.throttled_ns = self.tree.nodes[node_of(group)].throttling.total_ns(now);
        tenant.activate(now);
        // Its profile may have gone to another kind of load meanwhile.
        tenant.profile = tenant.observer.shape.map(|shape| self.profiles.choose(now, tenant.profile, shape));
        tenant.ns_per_unit = tenant.profile.and_then(|profile| self.profiles.all[profile].ns_per_unit);
        if !core::mem::replace(&mut tenant.listed, true) {
            self.listed.push(group);
        }
        self.stale = true;
    }

    fn stated_target_ns(&self, leaf: usize) -> Option<u64> {
        self.tree.path(leaf).filter_map(|node| self.shares.standings[node].settings.latency).min().map(nanos)
    }

    pub(super) fn drop_inactive_nodes(&mut self) {
        let active = self.listed.iter().map(|&group| &self.tenants[group]).filter(|tenant| tenant.active);
        self.shares.keep(&self.tree, active.map(|tenant| tenant.node));
    }

    #[cold]
    pub(super) fn divide_if_cheap(&mut self, now: u64) {
        self.stale = false;
        if self.shares.active.len() <= FEW_NODES {
            self.divide(now);
        }
    }

    #[cold]
    pub(super) fn review(&mut self, now: u64) {
        let elapsed_ns = now.saturating_sub(self.last_review).max(1) as f64;
        self.last_review = now;
        self.next_review = now + PERIOD_NS + PERIOD_PER_TENANT_NS * self.listed.len() as u64;
        self.costs.review(now);
        self.review_tenants(now, elapsed_ns);
        self.review_generosity();
        self.forgive_express(now);
        self.renew_express(elapsed_ns);
        self.review_nodes(now, elapsed_ns);
        self.review_mixing(now, elapsed_ns);
        self.listed.retain(|&group| {
            let tenant = &mut self.tenants[group];
            tenant.usage = Usage::default();
            let lingers =
                is_guarded(tenant) && now < tenant.last_event + tenant.guard.linger_ns(tenant.last_gap_ns);
            tenant.listed = tenant.active || lingers;
            tenant.listed
        });
        self.drop_inactive_nodes();
        self.tree.wind_back(now, self.shares.active.iter().copied());
        self.divide(now);
    }

    /// Reviews each active tenant, and adds up what it did in the nodes above it.
    fn review_tenants(&mut self, now: u64, elapsed_ns: f64) {
        for &node in self.shares.active.iter().chain(&[ROOT]) {
            self.shares.standings[node].activity = Activity::default();
        }

        for &group in &self.listed {
            let tenant = &mut self.tenants[group];
            if !tenant.active {
                continue;
            }
            let waits = tenant.queue.waits();
            let wants =
                [0, 1].map(|side| waits[side] || tenant.usage.requests[side] + tenant.usage.bytes[side] > 0);
            let lately = now.saturating_sub(ACTIVE_NS);
            let is_throttled = |node: usize| {
                let throttling = &self.tree.nodes[node].throttling;
                let uses = |side: Side| wants[side as usize] || wants == [false; 2];
                Side::BOTH.into_iter().any(|side| uses(side) && throttling.happened_since(side, lately))
            };
            tenant.throttled = self.tree.path(tenant.node).any(is_throttled);
            tenant.review(now, elapsed_ns, self.governor.takes_turns().then_some(&self.governor.rounds));
            let throttled_ns = self.tree.nodes[node_of(group)].throttling.total_ns(now);
            let capped_ns = throttled_ns - core::mem::replace(&mut tenant.throttled_ns, throttled_ns);
            tenant.count_surplus(elapsed_ns, capped_ns, self.governor.takes_turns());
            if let Some(shape) =
                tenant.observer.digest(now > tenant.activated + ACTIVE_NS && tenant.outstanding > 0)
            {
                tenant.profile = Some(self.profiles.choose(now, tenant.profile, shape));
            }
            if let Some(profile) = tenant.profile.map(|profile| &mut self.profiles.all[profile]) {
                (profile.used, tenant.ns_per_unit) = (now, profile.ns_per_unit);
            }
            let mut is_short = tenant.wanting;
            for node in self.tree.path(tenant.node).chain([ROOT]) {
                is_short &= !tenant.throttled || !is_throttled(node);
                self.shares.standings[node].activity.add(tenant, wants, is_short);
            }
            if !tenant.holds(now) && waits == [false; 2] {
                self.tree.update(now, tenant.node, waits, false);
            }
        }
    }

    /// Floors, classes and pacing each leave the others a little, but together they might not. A tenant may also
    /// have become light, or come back within its share, while its request waited.
    fn renew_express(&mut self, elapsed_ns: f64) {
        for index in 0..self.listed.len() {
            let (group, tenant) = (self.listed[index], &mut self.tenants[self.listed[index]]);
            tenant.count_starvation(elapsed_ns, self.shares.standings[tenant.node].weight_share);
            if tenant.starved_ns > 0.0 || tenant.queue.len() > 0 && !tenant.is_bulk() {
                self.offer_express(group);
            }
        }
    }

    /// The order's clock is slow while the others are paced, and stands still while there are none. A tenant that
    /// goes ahead of the order would then run up a debt for itself and the groups above it.
    fn forgive_express(&mut self, now: u64) {
        for &group in &self.listed {
            let tenant = &self.tenants[group];
            if !self.is_express(group) || tenant.starved_ns > 0.0 {
                continue;
            }
            let most_ns = EXPRESS_BURST_NS + self.tree.round_ns;
            if tenant.express_clock <= now && tenant.queue.len() == 0 {
                self.tree.limit_lead(now, tenant.node, most_ns);
            }
            // What they have lately used on behalf of its siblings stays charged.
            let mut node = tenant.node;
            while node != ROOT {
                self.tree.limit_lead(now, node, most_ns + SECOND);
                node = self.tree.nodes[node].parent;
            }
        }
    }

    /// A surplus goes where it moves the most data. Bulk tenants of about one speed all keep theirs, and so
    /// stay in the ratio of their weights.
    fn review_generosity(&mut self) {
        let hungry = self.listed.iter().map(|&group| &self.tenants[group]).filter(|tenant| tenant.hungry);
        let fastest = hungry.filter_map(Tenant::solo_speed).fold(0.0, f64::max);
        for &group in &self.listed {
            let tenant = &mut self.tenants[group];
            tenant.generous =
                !tenant.is_bulk() || tenant.solo_speed().is_some_and(|speed| speed * FASTER < fastest);
        }
    }

    /// Steers floors and soft caps, and keeps the means that status shows.
    fn review_nodes(&mut self, now: u64, elapsed_ns: f64) {
        let in_turns = self.governor.takes_turns();
        let round_ns = if in_turns { self.governor.rounds.length_ns() } else { 0.0 };
        self.tree.round_ns = round_ns as u64;
        let news = weight(elapsed_ns, STATUS_SPAN_NS + 2 * round_ns as u64);
        for &index in &self.shares.active {
            let (standing, node) = (&mut self.shares.standings[index], &mut self.tree.nodes[index]);
            let Activity { usage, hungry, .. } = standing.activity;
            let idle_ns = if node.has_children { 0 } else { usage.paused_ns + usage.absent_ns };
            blend(&mut standing.progress, (usage.solo_ns + idle_ns as f64) / elapsed_ns, news);
            blend(&mut standing.use_part, usage.solo_ns / elapsed_ns, weight(elapsed_ns, BUSY_SPAN_NS));
            blend(&mut standing.hunger, f64::from(u8::from(hungry)), news);
            standing.last_waited = if usage.waited { Some(now) } else { standing.last_waited };
            if let Some(floor) = &mut standing.floor {
                floor.review(
                    &standing.settings.min,
                    &standing.activity,
                    elapsed_ns,
                    RESPONSE_NS.max(round_ns),
                );
            }
            if let Some(caps) = node.caps.as_mut().filter(|_| standing.settings.watermark > 0.0) {
                let since = now - (elapsed_ns as u64).min(now);
                let throttled =
                    Side::BOTH.into_iter().any(|side| node.throttling.happened_since(side, since));
                caps.stretch = self.watermarks.note(
                    standing.settings.watermark,
                    usage.device_ns,
                    throttled,
                    standing.activity.fills_disk,
                );
            }
        }
        let is_soft = |node: usize| {
            self.tree.nodes[node].caps.is_some() && self.shares.standings[node].settings.watermark > 0.0
        };
        let fills_disk = |tenant: &Tenant| {
            tenant.active && tenant.hungry && tenant.is_bulk() && !self.tree.path(tenant.node).any(is_soft)
        };
        let claimed = self.listed.iter().any(|&group| fills_disk(&self.tenants[group]));
        let device_ns = self.shares.standings[ROOT].activity.usage.device_ns;
        self.watermarks.review(now, device_ns, if claimed { elapsed_ns } else { 0.0 }, self.profiles.changed);
        blend(&mut self.busy, device_ns / elapsed_ns, weight(elapsed_ns, BUSY_SPAN_NS));
    }

    /// Chooses between mixing, measuring and turns.
    fn review_mixing(&mut self, now: u64, elapsed_ns: f64) {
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
        // A stated target comes before the weights, and an implied one costs them little.
        let paced_part = (0.7 * self.pacer.pace()).max(if stated { 0.0 } else { 0.85 * hungry_share });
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
        let mut is_unfair = false;
        for &group in &self.listed {
            let tenant = &mut self.tenants[group];
            let is_repaying = || self.tree.lead_ns(tenant.node) as f64 * tenant.share > tenant.command_ns;
            if !tenant.active || tenant.throttled || stated || floored {
                tenant.lag_ns = 0.0;
            } else if tenant.queue.len() == 0 || !is_repaying() {
                is_unfair |= tenant.count_lag(if guarded { 0.85 * elapsed_ns } else { elapsed_ns });
            }
        }
        let mixed =
            Mixed { expected_ns, yielded_ns, request_ns, is_unfair, load_changed: self.profiles.changed };
        self.governor.judge(now, mixed, || switching(&self.listed, &self.tenants));
    }

    /// Divides the disk among those who are active, and sets what follows from their shares.
    fn divide(&mut self, now: u64) {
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

/// Bursts of bulk work go ahead while they are light, but nobody is slowed down in case they come.
fn is_guarded(tenant: &Tenant) -> bool {
    tenant.light && !tenant.is_bulk() || tenant.guard.stated_ns.is_some()
}

impl Activity {
    fn add(&mut self, tenant: &Tenant, wants: [bool; 2], is_short: bool) {
        let waiting = tenant.waiting_sides();
        let (sum, usage) = (&mut self.usage, &tenant.usage);
        sum.solo_ns += usage.solo_ns;
        sum.device_ns += usage.device_ns;
        sum.paused_ns += tenant.counted_pause_ns() as u64;
        sum.absent_ns += usage.absent_ns;
        sum.waited |= usage.waited;
        for (side, wanted) in wants.into_iter().enumerate() {
            sum.bytes[side] += usage.bytes[side];
            sum.requests[side] += usage.requests[side];
            self.wants[side] |= wanted;
            self.waiting[side] |= waiting[side];
        }
        self.hungry |= tenant.hungry;
        self.short |= is_short;
        self.fills_disk |= tenant.hungry && tenant.is_bulk();
        self.heavy |= !tenant.content;
    }
}
