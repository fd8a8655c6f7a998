//! The slow loop: it draws conclusions from what each tenant did, and has `control` plan the next moments.

use alloc::vec::Vec;

use crate::admit::Caps;
use crate::control::{
    Claim, Divider, Guard, Limits, Pressure, Quantum, Rivals, Usage, Want, Watermarks, Yield,
};
use crate::groups::Groups;
use crate::model::{Costs, Model};
use crate::order::Terms;
use crate::tenant::{Tenant, Tenants};
use crate::track_record::Outcome;
use crate::tuning::{DEMAND_SPAN, FREE_PACE, KEPT, PATIENCE, PERIOD, RECENT, SMOOTHING};
use crate::units::{SoloTime, Time, blend};
use crate::{GroupSettings, Op};

/// What the tenants at and below a claim did.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    /// The group, or the group whose own requests the claim stands for.
    group: usize,
    is_tenant: bool,
    usage: Usage,
    want: Want,
    outcome: Outcome,
    /// Their recent solo time a second.
    work: f64,
    /// One of them is hungry, with enough to fill the disk.
    fills_disk: bool,
}

/// What applies to the whole disk.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Plan {
    pub limits: Limits,
    pub quantum: Time,
    /// What a change of tenant costs.
    pub switch: Time,
    pub seeks: bool,
    /// The part of the disk's capacity in use of late.
    pub busy: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Planner {
    claims: Vec<Claim>,
    tallies: Vec<Tally>,
    divider: Divider,
    quantum: Quantum,
    watermarks: Watermarks,
    pub plan: Plan,
    /// While there are light tenants and writers.
    pub implied: Option<Guard>,
    /// When the last review was, and how long after the one before.
    pub reviewed: Time,
    elapsed: Time,
    /// Changes of tenant since then, unless a probe has disturbed them.
    pub switches: Option<f64>,
    /// By what part rounds take longer than planned.
    pub overrun: f64,
}

impl Planner {
    pub fn review(
        &mut self,
        now: Time,
        groups: &mut Groups,
        tenants: &mut Tenants,
        caps: &mut Caps,
        model: &mut Model,
    ) {
        let elapsed = (now - core::mem::replace(&mut self.reviewed, now)).max(Time::TICK);
        self.elapsed = elapsed;
        model.costs.review(now);
        self.claims.clear();
        self.tallies.clear();
        for &index in &tenants.active {
            let tenant = &mut tenants.all[index];
            let cap = caps.holder_since(index, now - PERIOD);
            tenant.review((now, elapsed), self.plan.quantum, groups.target(index), cap.is_some(), model);
            self.claim(index, tenant, cap, groups);
        }
        self.review_groups(now, elapsed, groups, caps);
        self.review_quantum(now, elapsed, tenants, model);
        self.divide(groups, tenants, &model.costs);
        self.limit(tenants, &model.costs);
        caps.least_credit = self.plan.quantum;
    }

    /// Adds a tenant's claim, after those of the groups above it. `cap` is the nearest group whose cap binds.
    fn claim(&mut self, index: usize, tenant: &Tenant, cap: Option<usize>, groups: &mut Groups) {
        let (elapsed, is_capped) = (self.elapsed, cap.is_some());
        let (usage, plan, is_light) = (tenant.usage, &tenant.plan, tenant.plan.is_light && !is_capped);
        let parent = Some(self.claim_group(index, groups));
        let appetite = if is_light { tenant.account.work() } else { f64::INFINITY };
        self.claims.push(claim(parent, &GroupSettings::default(), appetite));
        let (work, owed) = (usage.work.wall(), elapsed * plan.share.nominal);
        let progress = work + usage.paused;
        let excused = if cap == Some(index) { owed } else { elapsed * plan.share.due };
        let got = if is_capped { work.max(excused) } else { work + usage.paused.min(owed * 2.0) };
        let is_guess =
            !tenant.load.is_measured() && !is_capped && tenant.account.progress().1 < plan.share.due;
        let outcome = Outcome { progress, got, is_guess, waited: usage.waited, request: plan.request };
        let want = (!is_light).then(|| Want { progress, waits: tenant.waiting_sides(self.reviewed) });
        self.tallies.push(Tally {
            group: index,
            is_tenant: true,
            usage,
            want: want.unwrap_or_default(),
            outcome,
            work: tenant.account.work(),
            fills_disk: plan.is_hungry && tenant.shape().is_bulk(),
        });
    }

    fn claim_group(&mut self, index: usize, groups: &mut Groups) -> usize {
        let first = self.claims.len();
        let new = groups.path(index).take_while(|&group| groups.all[group].claim.is_none());
        self.tallies.extend(new.map(|group| Tally { group, ..Tally::default() }));
        self.tallies[first..].reverse();
        for tally in &self.tallies[first..] {
            let parent = groups.all[tally.group].parent.and_then(|parent| groups.all[parent].claim);
            groups.all[tally.group].claim = Some(self.claims.len());
            self.claims.push(claim(parent, &groups.all[tally.group].settings, f64::INFINITY));
        }
        groups.all[index].claim.unwrap_or(first)
    }

    /// Adds up the tallies from the leaves, and steers floors and soft caps by them.
    fn review_groups(&mut self, now: Time, elapsed: Time, groups: &mut Groups, caps: &mut Caps) {
        let mut whole = Tally::default();
        for index in (0..self.claims.len()).rev() {
            let (mut tally, claim) = (self.tallies[index], &mut self.claims[index]);
            let group = &mut groups.all[tally.group];
            if !tally.is_tenant {
                group.claim = None;
                if caps.has_held_since(tally.group, now - PERIOD) {
                    (claim.appetite, tally.want) = (tally.work, Want::default());
                }
                if let Some(floor) = &mut group.floor {
                    floor.review(elapsed, self.plan.quantum, &group.settings.min, &tally.usage, tally.want);
                    claim.floor = floor.need();
                }
                if group.settings.watermark > 0.0 {
                    let (binds, used) = (caps.has_held_since(tally.group, now - elapsed), tally.usage.device);
                    let is_slack = core::mem::take(&mut tally.fills_disk);
                    let stretch = self.watermarks.note(group.settings.watermark, used, binds, is_slack);
                    caps.stretch(tally.group, stretch);
                }
            }
            claim.parent.map_or(&mut whole, |parent| &mut self.tallies[parent]).add(&tally);
        }
        self.watermarks.review(now, whole.usage.device, if whole.fills_disk { elapsed } else { Time::ZERO });
        blend(&mut self.plan.busy, whole.usage.device.wall() / elapsed, elapsed.weight_in(DEMAND_SPAN));
    }

    fn review_quantum(&mut self, now: Time, elapsed: Time, tenants: &Tenants, model: &Model) {
        let costs = &model.costs;
        let switches = self.switches.replace(0.0);
        let mut latest = Yield { elapsed, switches: switches.unwrap_or(0.0), ..Yield::default() };
        let (overrun, has_floor, seek) = (self.overrun, self.plan.limits.has_floor, costs.seek());
        let mut rivals =
            Rivals { least_share: 1.0, is_sure: true, overrun, has_floor, seek, ..Rivals::default() };
        let (mut is_known, mut hungry) = (true, 0);
        for (_, tenant) in tenants.iter().filter(|(_, tenant)| !tenant.plan.is_light) {
            let (usage, present) = (&tenant.usage, (elapsed - tenant.usage.rested).alone());
            rivals.count += 1.0;
            rivals.least_share = rivals.least_share.min(tenant.plan.share.offered);
            // Trims are cut so that nobody has to wait for them.
            let requests = f64::from(tenant.presence.outstanding) * (1.0 - tenant.shape().trims);
            rivals.backlog += tenant.load.request_time(costs) * requests + self.plan.switch.alone();
            if tenant.plan.is_hungry {
                (hungry, rivals.is_sure) = (hungry + 1, rivals.is_sure && tenant.load.is_sure());
                rivals.hides_work |= tenant.shape().hides_work();
                // With more than a turn's worth queued, it also waits for itself.
                let backlog = tenant.load.request_time(costs).wall() * tenant.shape().depth;
                if backlog < self.plan.quantum * tenant.plan.share.offered {
                    latest.slowest = latest.slowest.max(usage.slowest);
                }
                // A turn would wait out its pauses, but only within its share.
                let pauses = tenant.account.progress().0 - tenant.account.work();
                let counted = pauses.min(tenant.plan.share.offered - tenant.account.work()).max(0.0);
                latest.got += usage.work + present * counted;
                latest.offered += present * tenant.plan.share.offered;
                is_known &= tenant.load.is_measured()
                    || now > tenant.presence.joined + RECENT
                    || tenant.account.progress().1 >= tenant.plan.share.due;
            }
        }
        latest.offered = latest.offered * self.plan.limits.room.pace.map_or(1.0, |pace| pace.min(1.0));
        if switches.is_some()
            && is_known
            && latest.offered > SoloTime::ZERO
            && (hungry > 1 || self.plan.quantum > Time::ZERO)
        {
            self.quantum.review(now, latest, rivals);
        }
        self.plan.quantum = if rivals.count > 1.0 { self.quantum.length() } else { Time::ZERO };
        (self.plan.switch, self.plan.seeks) = (self.quantum.switch(), self.quantum.seeks());
    }

    fn divide(&mut self, groups: &mut Groups, tenants: &mut Tenants, costs: &Costs) {
        let pace = self.plan.limits.room.pace.map_or(1.0, |pace| pace.min(1.0));
        // Probes, seeks and those who go first cost some tenants more than others. The loss is spread evenly.
        // Test: a floor against bulk writers.
        let hungry = tenants
            .iter()
            .map(|(_, it)| (if it.plan.is_hungry { it.account.lack() } else { 0.0 }, it.plan.share.due));
        let (lack, offered) =
            hungry.fold((0.0, f64::EPSILON), |sums, (lack, share)| (sums.0 + lack * share, sums.1 + share));
        for (tally, &share) in self.tallies.iter().zip(self.divider.divide(&self.claims, pace)) {
            if !tally.is_tenant {
                let yields = self.plan.limits.target.is_some() && groups.target(tally.group).is_none();
                let pace = if yields { pace } else { 1.0 };
                groups.all[tally.group].track_record.review(
                    self.reviewed,
                    self.elapsed,
                    share,
                    tally.outcome,
                    pace,
                );
                continue;
            }
            let tenant = &mut tenants.all[tally.group];
            let request = tenant.load.request_time(costs).wall();
            let behind = if tenant.plan.is_hungry { tenant.account.lack() - lack / offered } else { 0.0 };
            let boost = 1.0 + behind * 2.0;
            let terms = Terms {
                share: share.offered * boost,
                defended: share.due * boost / tenant.account.leeway(),
                own_part: if tenant.usage.rested > Time::ZERO {
                    1.0
                } else {
                    tenant.account.own_part().max(SMOOTHING)
                },
                patience: PATIENCE + self.plan.switch * 2.0 + request,
                last: tenant.charged.map_or(request.alone(), |last| tenant.load.price(costs, &last).work),
            };
            (tenant.plan.share, tenant.plan.terms, tenant.plan.request) = (share, terms, request);
            tenant.usage = Usage::default();
            let mut floors = groups.path(tally.group).filter_map(|group| groups.all[group].floor.as_ref());
            tenant.queue.prefers_writes = floors.any(|floor| floor.lacks_writes());
        }
    }

    /// Sets the window, the pace and the size of pieces. Test for pieces: targets among bulk writers.
    fn limit(&mut self, tenants: &mut Tenants, costs: &Costs) {
        let (mut all, is_alone) = (Pressure::NONE, tenants.active.len() < 2);
        let has_writer =
            tenants.iter().any(|(_, it)| it.plan.is_hungry && it.shape().usual_op() == Op::Write);
        let owed: f64 =
            tenants.iter().filter(|(_, it)| !it.plan.is_light).map(|(_, it)| it.plan.share.due).sum();
        // That pace may use up only what the light leave of their shares.
        let light =
            self.implied.filter(|_| has_writer).map_or(FREE_PACE, |it| it.pace().max(owed + 1.0 - KEPT));
        for (_, tenant @ Tenant { account, plan, .. }) in tenants.iter() {
            // Only requests that wait can be merged.
            all.leeway =
                all.leeway.min(if is_alone || tenant.shape().merges() { 1.0 } else { account.leeway() });
            if plan.is_hungry {
                let round_trip = plan.request * tenant.shape().depth;
                all.affordable = all.affordable.min(round_trip / plan.terms.defended);
            }
            all.light =
                all.light.or((!is_alone && plan.is_light && !tenant.shape().is_bulk()).then_some(light));
            let holds = !is_alone && (account.is_modest() || account.work() < plan.share.due * KEPT);
            if let Some((time, pace)) = tenant.guard.filter(|_| holds).and_then(|guard| guard.demand()) {
                all.target =
                    Some(all.target.map_or((time, pace), |other| (time.min(other.0), pace.min(other.1))));
            }
        }
        self.implied.take_if(|_| all.light.is_none() || !has_writer);
        all.floors = self.claims.iter().map(|claim| claim.floor).sum();
        self.plan.limits = all.limits(costs.typical_latency());
        let Plan { limits: Limits { piece, target, .. }, quantum, .. } = self.plan;
        for &index in &tenants.active {
            let tenant = &mut tenants.all[index];
            // Nobody waits for a read in its turn. Test: a disk with one queue.
            let is_free = all.light.is_none() && tenant.shape().usual_op() == Op::Read;
            let budget =
                if is_free { piece.max(quantum.full() * tenant.plan.share.offered / 2.0) } else { piece };
            tenant.plan.piece = (!is_alone).then(|| tenant.load.piece(costs, budget, target));
        }
    }
}

fn claim(parent: Option<usize>, settings: &GroupSettings, appetite: f64) -> Claim {
    Claim { parent, weight: settings.weight.into(), priority: settings.priority, floor: 0.0, appetite }
}

impl Tally {
    fn add(&mut self, other: &Self) {
        self.usage += &other.usage;
        self.want.progress += other.want.progress;
        self.want.waits = [0, 1].map(|side| self.want.waits[side] || other.want.waits[side]);
        self.outcome.progress += other.outcome.progress;
        self.outcome.got += other.outcome.got;
        self.outcome.is_guess |= other.outcome.is_guess;
        self.outcome.waited |= other.outcome.waited;
        self.outcome.request = self.outcome.request.max(other.outcome.request);
        self.work += other.work;
        self.fills_disk |= other.fills_disk;
    }
}
