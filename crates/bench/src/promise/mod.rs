//! Judges a run against what the groups' settings promise.
//!
//! Progress is counted in time alone: a job at half its speed alone makes half a second of progress each
//! second. A tenant is the jobs of one group in one stage, and is owed its share of the progress that it
//! makes with the disk to itself. What it goes without by its own choice, for a rate or a flow, is not owed.

mod bound;
mod shares;
mod tenant;

use self::bound::Bound;
use self::shares::{Owed, mean_shares};
pub use self::tenant::{Alone, Tenant};
use crate::plan::Plan;
use crate::record::{Record, Tally, latencies, mean};
use crate::report::{Promise, Unit};

/// Results within these parts of a promise count as keeping it.
const SHARE_TOLERANCE: f64 = 0.10;
const RATE_TOLERANCE: f64 = 0.05;

pub struct Judge<'a> {
    pub plan: &'a Plan,
    pub tenants: &'a [Tenant<'a>],
    /// By job.
    pub alone: &'a [Alone<'a>],
    pub records: &'a [Record],
}

impl Judge<'_> {
    /// Every promise, and the bytes a second that each job is owed.
    pub fn verdicts(&self) -> (Vec<Promise>, Vec<f64>) {
        let (mut promises, mut owed) = (Vec::new(), vec![0.0; self.alone.len()]);
        let shares: Vec<Vec<Owed>> =
            self.records.iter().map(|record| mean_shares(self.plan, self.tenants, record)).collect();
        for (index, tenant) in self.tenants.iter().enumerate() {
            let over_repeats = |part: fn(&Owed) -> f64| {
                shares.iter().map(|owed| part(&owed[index])).sum::<f64>() / shares.len() as f64
            };
            let (share, in_all) = (over_repeats(|owed| owed.by_weight), over_repeats(|owed| owed.in_all));
            let (mut got, mut alone) = (0.0, 0.0);
            for (&job, &stand_in) in tenant.jobs.iter().zip(tenant.alone.jobs) {
                got += self.alone[job].progress(self.records, job).unwrap_or(0.0);
                alone += self.alone[job].progress(tenant.alone.records, stand_in).unwrap_or(0.0);
            }
            let declined = self.declined(tenant.jobs);
            let [share, in_all] = [share, in_all].map(|offered| owed_of(offered, declined, got / alone));
            for (&job, &stand_in) in tenant.jobs.iter().zip(tenant.alone.jobs) {
                owed[job] =
                    in_all * mean(tenant.alone.records, |record| record.rate(&[stand_in], Tally::all_bytes));
            }
            if share > 0.0 && alone > 0.0 {
                let kept = got / alone >= share * (1.0 - SHARE_TOLERANCE);
                promises.push(self.promise(
                    tenant.group,
                    "weight".into(),
                    Unit::PartOfAlone,
                    share,
                    got / alone,
                    kept,
                ));
            }
        }
        (0..self.plan.groups.len()).for_each(|group| self.judge_keys(group, &mut promises));
        (promises, owed)
    }

    /// The part of their speed alone that these jobs went without by their own choice. The greediest counts.
    fn declined(&self, jobs: &[usize]) -> f64 {
        let declined = |&job: &usize| {
            // A flow within one group has already slowed it alone.
            let yields = self.plan.shares_flow_with_other_group(job);
            mean(self.records, |record| match record.tally(job) {
                Some(tally) if tally.on_time == self.plan.workload.jobs[job].processes => 1.0,
                Some(tally) if yields => tally.yielded,
                _ => 0.0,
            })
        };
        jobs.iter().map(declined).fold(1.0, f64::min)
    }

    fn promise(&self, group: usize, key: String, unit: Unit, promised: f64, got: f64, kept: bool) -> Promise {
        Promise { group: self.plan.groups[group].name.clone(), key, unit, promised, got, kept }
    }

    /// Caps, floors and latency targets cover all the jobs under a group.
    fn judge_keys(&self, group: usize, promises: &mut Vec<Promise>) {
        let is_under = |tenant: &&Tenant| self.plan.lineage(tenant.group).any(|above| above == group);
        let tenants: Vec<&Tenant> = self.tenants.iter().filter(is_under).collect();
        let jobs: Vec<usize> = tenants.iter().flat_map(|tenant| tenant.jobs).copied().collect();
        let (settings, seconds) =
            (&self.plan.groups[group].settings, mean(self.records, |record| record.seconds(&jobs)));
        if seconds == 0.0 {
            return;
        }
        let got = |bound: &Bound| mean(self.records, |record| record.rate(&jobs, |tally| bound.count(tally)));
        // A cap with a watermark may be exceeded, by an amount that only the scheduler knows.
        let caps = Bound::all(&settings.max).into_iter().map(|cap| (cap, settings.burst.as_secs_f64()));
        let ceilings = Bound::of_burst_max(settings).into_iter().map(|ceiling| (ceiling, 0.0));
        for (cap, burst_seconds) in caps.chain(ceilings).filter(|_| settings.watermark == 0.0) {
            let allowed = cap.per_second * (1.0 + RATE_TOLERANCE + burst_seconds / seconds);
            let (key, got) = (format!("{}max", cap.prefix), got(&cap));
            promises.push(self.promise(group, key, cap.unit, cap.per_second, got, got <= allowed));
        }
        for floor in Bound::all(&settings.min) {
            let demand: f64 =
                tenants.iter().map(|tenant| tenant.alone.rate(|tally| floor.count(tally))).sum();
            let key = format!("{}min", floor.prefix);
            let owed = owed_of(floor.per_second.min(demand), self.declined(&jobs) * demand, got(&floor));
            let kept = got(&floor) >= owed * (1.0 - RATE_TOLERANCE);
            promises
                .extend((owed > 0.0).then(|| self.promise(group, key, floor.unit, owed, got(&floor), kept)));
        }
        if let Some(target) = settings.latency.map(|target| target.as_secs_f64()) {
            let p99 = latencies(self.records, &jobs).value_at_quantile(0.99) as f64 / 1e9;
            let kept = p99 <= target * (1.0 + RATE_TOLERANCE);
            promises.push(self.promise(group, "latency".into(), Unit::Seconds, target, p99, kept));
        }
    }
}

/// What was offered less what was declined, though whatever a tenant got it has not declined.
fn owed_of(offered: f64, declined: f64, got: f64) -> f64 {
    got.max(offered - declined).max(0.0).min(offered)
}
