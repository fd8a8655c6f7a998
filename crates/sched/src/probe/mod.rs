//! Decides when one tenant gets the disk for a few requests, so that the model sees its solo speed. Test: nearly all.

mod course;

pub(crate) use self::course::Step;
use self::course::{Probe, Stage};
use crate::model::{Access, Model};
use crate::planner::Plan;
use crate::tenant::{Tenant, Tenants};
use crate::tuning::{
    ACCURACY, FIRST_DOUBT, LONGEST_PROBE, PERIOD, PROBE_COMMANDS, PROBE_CREDIT, PROBE_PART, SEEK,
};
use crate::units::{SoloTime, Time};

#[derive(Debug, Default)]
pub(crate) struct Prober {
    probe: Option<Probe>,
    /// When the last ended, and for how long none follows, so that the others catch up.
    ended: Time,
    rest: Time,
    /// It runs ahead by the time that probes took, over their part of the time.
    clock: Time,
    /// The writer whose long visit still lacks its short one. Another would be a different seek away.
    /// Test: the lab's seq-write.
    paired: Option<usize>,
}

/// The error in a tenant's solo speed that decides nothing, among this many. `None` if no error would.
fn tolerance(tenant: &Tenant, tenants: f64) -> Option<f64> {
    let ((progress, least), due) = (tenant.account.progress(), tenant.plan.share.due);
    // Errors in a share that is far below the usual cost the others little. Test: seed 187.
    let harmless = (ACCURACY / (due * tenants).min(1.0)).min(FIRST_DOUBT * 2.0);
    (least < due).then_some((1.0 - due / progress).max(harmless))
}

impl Prober {
    /// Whose probe is on.
    pub fn tenant(&self) -> Option<usize> {
        self.probe.as_ref().filter(|probe| probe.stage != Stage::Planned).map(|probe| probe.tenant)
    }

    /// Starts the probe that is planned for a tenant that is next. Returns whether one of it is on.
    pub fn begin(&mut self, now: Time, tenant: usize) -> bool {
        self.probe.as_mut().filter(|probe| probe.tenant == tenant).map(|probe| probe.begin(now)).is_some()
    }

    /// The same, but also true for a witness that is needed now.
    pub fn claims(&mut self, now: Time, tenant: usize) -> bool {
        let needs =
            |probe: Probe| probe.stage != Stage::Planned && probe.is_visit && probe.witness == Some(tenant);
        self.begin(now, tenant) || self.probe.is_some_and(needs)
    }

    pub fn cancel(&mut self, tenant: usize) {
        self.probe.take_if(|probe| probe.tenant == tenant || probe.witness == Some(tenant));
    }

    /// Plans the probe that is needed most, if any is.
    pub fn consider(&mut self, now: Time, tenants: &Tenants, model: &mut Model, plan: &Plan) {
        self.probe.iter_mut().filter(|probe| now >= probe.deadline).for_each(|probe| probe.begin(now));
        let is_resting = now < self.ended + self.rest || self.clock >= now + PROBE_CREDIT / PROBE_PART;
        if self.probe.is_some() || is_resting {
            return;
        }
        let witnesses = tenants.iter().filter(|(_, it)| it.plan.is_hungry && !it.shape().hides_work());
        let cost = |it: &Tenant| it.shape().units * (2.0 - it.shape().reads);
        let witness = witnesses.min_by(|a, b| cost(a.1).total_cmp(&cost(b.1))).map(|(index, _)| index);
        // With no witness, those who go first would break into every probe of a writer.
        if plan.limits.is_guarded && witness.is_none() {
            return;
        }
        // The better a speed is known, the more of the time is left to the others, and to floors above all.
        // Test: a floor against bulk writers.
        let haste = (self.rest / (now - self.ended)).max(if plan.limits.has_floor { 1.5 } else { 0.0 });
        let known = FIRST_DOUBT * FIRST_DOUBT * haste / 2.0;
        let seek = model.costs.seek().unwrap_or(plan.switch).min(SEEK * 2.0);
        let longest = LONGEST_PROBE.max(seek * PROBE_COMMANDS.into());
        let need = |(index, tenant): (usize, &Tenant)| {
            let (key, tolerance) =
                (tenant.load.profile(now)?, tolerance(tenant, tenants.active.len() as f64)?);
            let profile = &model.profiles.all[key];
            let may = now > tenant.presence.joined + PERIOD && profile.may_probe(now);
            let (doubt, lead) =
                (profile.doubt(now, witness.is_some()), tenant.account.progress().0 / tenant.plan.share.due);
            // Where turns are short, each is as good as a probe. Test: huge trims.
            let is_seen = plan.quantum > Time::ZERO && !plan.seeks && doubt < FIRST_DOUBT * FIRST_DOUBT;
            let rank = (doubt, tenant.plan.is_hungry, Some(index) == self.paired, -lead);
            (may && !is_seen && doubt > known.max(tolerance * tolerance)).then_some((rank, index, key))
        };
        let neediest = tenants.iter().filter_map(need).reduce(|a, b| if b.0 > a.0 { b } else { a });
        if let Some((_, index, profile)) = neediest {
            let (visit, tenant) =
                (model.profiles.all[profile].on_probe(now, witness.is_some()), &tenants.all[index]);
            self.paired = visit.map_or(self.paired, |part| (part == 1.0).then_some(index));
            self.probe =
                Some(Probe::plan((index, tenant), witness, visit, (longest, now + plan.quantum), model));
        }
    }

    /// `None` if no probe is on.
    pub fn step(&mut self, now: Time, tenants: &Tenants, hides_writes: bool, in_disk: u32) -> Option<Step> {
        self.probe.as_mut()?.step(now, tenants, hides_writes, in_disk).or_else(|| {
            let (took, own) = self.probe.take()?.took(now);
            (self.ended, self.rest, self.clock) =
                (now, own + took.max(own), self.clock.max(now) + took / PROBE_PART);
            Some(Step::Done(took))
        })
    }

    /// Notes a dispatch that the probe asked for.
    pub fn on_dispatch(&mut self, work: SoloTime) {
        self.probe.iter_mut().for_each(|probe| probe.on_dispatch(work));
    }

    pub fn access(&self) -> Access {
        self.probe.as_ref().map_or(Access::Shared, Probe::access)
    }

    /// Whether the disk has been free of probes, and of their aftermath, since this moment.
    pub fn is_over_since(&self, moment: Time) -> bool {
        self.tenant().is_none() && moment >= self.ended + self.rest
    }
}
