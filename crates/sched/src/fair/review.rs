//! The slow loop: it draws conclusions from what each tenant did, and steers floors and soft caps.

use super::Fair;
use super::flow::EXPRESS_BURST_NS;
use crate::floor::RESPONSE_NS;
use crate::request::Side;
use crate::shares::Activity;
use crate::tenant::{ACTIVE_NS, Tenant, Usage};
use crate::time::{MICROSECOND, MILLISECOND, SECOND, blend, nanos, weight};
use crate::tree::{ROOT, node_of};

/// Reviews come this often, and less often with many tenants, so that they take under 1% of a CPU.
const PERIOD_NS: u64 = 10 * MILLISECOND;
const PERIOD_PER_TENANT_NS: u64 = 30 * MICROSECOND;
/// With more active nodes than this, a newcomer's share waits for the next review.
const FEW_NODES: usize = 64;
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

    pub(super) fn stated_target_ns(&self, leaf: usize) -> Option<u64> {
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
}

/// Bursts of bulk work go ahead while they are light, but nobody is slowed down in case they come.
pub(super) fn is_guarded(tenant: &Tenant) -> bool {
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
