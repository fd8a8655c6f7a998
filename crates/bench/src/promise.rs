//! Judges a run against what the groups' settings promise.
//!
//! Progress is counted in time alone: a job at half its speed alone makes half a second of progress each
//! second. A tenant is the jobs of one group in one stage, and is owed its share of the progress that it
//! makes with the disk to itself.

use std::collections::BTreeMap;

use iofair_sched::{GroupSettings, Rate, Rates};

use crate::Plan;
use crate::job::{READ, WRITE};
use crate::record::{Record, Tally, latencies, mean};
use crate::report::{Promise, Unit};

/// Results within these parts of a promise count as keeping it.
const SHARE_TOLERANCE: f64 = 0.10;
const RATE_TOLERANCE: f64 = 0.05;
/// What is left of a share under a sibling of higher priority, and beside another's latency target.
const LEFT_BY_PRIORITY: f64 = 0.01;
const LEFT_BY_LATENCY: f64 = 0.25;

/// The repeats of a run of some jobs with the disk to themselves. It may be that of others just like them.
#[derive(Clone, Copy)]
pub struct Alone<'a> {
    pub records: &'a [Record],
    pub jobs: &'a [usize],
}

impl Alone<'_> {
    pub fn rate(&self, count: impl Fn(&Tally) -> u64 + Copy) -> f64 {
        mean(self.records, |record| record.rate(self.jobs, count))
    }

    /// The speed of `job` in a run, as a part of this one.
    pub fn progress(&self, records: &[Record], job: usize) -> Option<f64> {
        [Tally::all_bytes, Tally::all_requests].into_iter().find_map(|count| {
            let alone = self.rate(count);
            (alone > 0.0).then(|| mean(records, |record| record.rate(&[job], count)) / alone)
        })
    }
}

pub struct Tenant<'a> {
    pub group: usize,
    pub jobs: &'a [usize],
    pub alone: Alone<'a>,
}

/// One of the rates that caps or floors can set.
struct Bound {
    /// What goes before `max` or `min` in its key.
    prefix: &'static str,
    unit: Unit,
    directions: &'static [usize],
    per_second: f64,
}

impl Bound {
    fn all(rates: &Rates) -> Vec<Self> {
        let scopes: [(_, Rate, &[usize]); 3] = [
            ("", rates.total, &[READ, WRITE]),
            ("read-", rates.read, &[READ]),
            ("write-", rates.write, &[WRITE]),
        ];
        let bounds = scopes.into_iter().flat_map(|(prefix, rate, directions)| {
            [(Unit::BytesPerSecond, rate.bytes_per_second), (Unit::Iops, rate.iops)].map(|(unit, value)| {
                value.map(|value| Self { prefix, unit, directions, per_second: value.get() as f64 })
            })
        });
        bounds.flatten().collect()
    }

    fn of_burst_max(settings: &GroupSettings) -> Vec<Self> {
        let mut rates = Rates::default();
        rates.total = settings.burst_max;
        Self::all(&rates).into_iter().map(|bound| Self { prefix: "burst-", ..bound }).collect()
    }

    fn count(&self, tally: &Tally) -> u64 {
        let counts = if self.unit == Unit::Iops { &tally.requests } else { &tally.bytes };
        self.directions.iter().map(|&direction| counts[direction]).sum()
    }

    /// The part of its speed alone at which a tenant reaches this. `None` if it does nothing of the kind.
    fn part_of(&self, tenant: &Tenant) -> Option<f64> {
        let alone = tenant.alone.rate(|tally| self.count(tally));
        (alone > 0.0).then(|| self.per_second / alone)
    }
}

/// Parts of a tenant's speed alone.
#[derive(Clone, Copy, Default)]
struct Owed {
    by_weight: f64,
    /// With its floors.
    in_all: f64,
}

/// What a tenant's groups say about it, before the other tenants' floors are taken into account.
struct Claim {
    share: f64,
    /// The part of the share that others' priorities and latency targets leave.
    left: f64,
    cap: f64,
    floor: f64,
}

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
        let shares: Vec<Vec<Owed>> = self.records.iter().map(|record| self.mean_shares(record)).collect();
        for (index, tenant) in self.tenants.iter().enumerate() {
            let over_repeats = |part: fn(&Owed) -> f64| {
                shares.iter().map(|owed| part(&owed[index])).sum::<f64>() / shares.len() as f64
            };
            let (share, in_all) = (over_repeats(|owed| owed.by_weight), over_repeats(|owed| owed.in_all));
            let (mut got, mut alone) = (0.0, 0.0);
            for (&job, &stand_in) in tenant.jobs.iter().zip(tenant.alone.jobs) {
                got += self.alone[job].progress(self.records, job).unwrap_or(0.0);
                alone += self.alone[job].progress(tenant.alone.records, stand_in).unwrap_or(0.0);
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

    fn promise(&self, group: usize, key: String, unit: Unit, promised: f64, got: f64, kept: bool) -> Promise {
        Promise { group: self.plan.groups[group].name.clone(), key, unit, promised, got, kept }
    }

    fn settings(&self, group: usize) -> &GroupSettings {
        &self.plan.groups[group].settings
    }

    /// Caps, floors and latency targets cover all the jobs under a group.
    fn judge_keys(&self, group: usize, promises: &mut Vec<Promise>) {
        let is_under = |tenant: &&Tenant| self.plan.lineage(tenant.group).any(|above| above == group);
        let tenants: Vec<&Tenant> = self.tenants.iter().filter(is_under).collect();
        let jobs: Vec<usize> = tenants.iter().flat_map(|tenant| tenant.jobs).copied().collect();
        let (settings, seconds) = (self.settings(group), mean(self.records, |record| record.seconds(&jobs)));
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
            let demand = tenants.iter().map(|tenant| tenant.alone.rate(|tally| floor.count(tally))).sum();
            let (key, owed) = (format!("{}min", floor.prefix), floor.per_second.min(demand));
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

    /// Each tenant's share, averaged over the time in which it was counted, as others come and go.
    fn mean_shares(&self, record: &Record) -> Vec<Owed> {
        let tallies =
            |tenant: &Tenant| tenant.jobs.iter().filter_map(|&job| record.tally(job)).collect::<Vec<_>>();
        let tallies: Vec<Vec<&Tally>> = self.tenants.iter().map(tallies).collect();
        let edges = |tally: &&Tally| [tally.began.unwrap_or(0), tally.window.start, tally.window.end];
        let mut moments: Vec<u64> = tallies.iter().flatten().flat_map(edges).collect();
        moments.sort_unstable();
        moments.dedup();
        let mut means = vec![Owed::default(); self.tenants.len()];
        let counted: Vec<f64> = self.tenants.iter().map(|tenant| record.seconds(tenant.jobs)).collect();
        for pair in moments.windows(2) {
            let is_active =
                |tally: &&Tally| tally.began.is_some_and(|at| (at..tally.window.end).contains(&pair[0]));
            let active: Vec<usize> =
                (0..tallies.len()).filter(|&at| tallies[at].iter().any(is_active)).collect();
            let seconds = (pair[1] - pair[0]) as f64 / 1e9;
            for (&tenant, owed) in active.iter().zip(self.shares(&active)) {
                if tallies[tenant].iter().any(|tally| tally.window.contains(&pair[0])) {
                    means[tenant].by_weight += owed.by_weight * seconds / counted[tenant];
                    means[tenant].in_all += owed.in_all * seconds / counted[tenant];
                }
            }
        }
        means
    }

    /// What each of these tenants is owed while just they are active.
    fn shares(&self, active: &[usize]) -> Vec<Owed> {
        // A node is a group, or `None` under a group for that group's own requests.
        let default = GroupSettings::default();
        let settings = |node: Option<usize>| node.map_or(&default, |group| self.settings(group));
        let path = |tenant: &Tenant| {
            let above =
                self.plan.lineage(tenant.group).map(|group| (self.plan.groups[group].parent, Some(group)));
            [(Some(tenant.group), None)].into_iter().chain(above).collect::<Vec<_>>()
        };
        let tenants = || active.iter().map(|&index| &self.tenants[index]);
        let mut nodes: Vec<_> = tenants().flat_map(path).collect();
        nodes.sort_unstable();
        nodes.dedup();
        let mut families = BTreeMap::new();
        for &(parent, node) in &nodes {
            let (weights, first) = families.entry(parent).or_insert((0.0, settings(node).priority));
            (*weights, *first) =
                (*weights + f64::from(settings(node).weight), settings(node).priority.min(*first));
        }
        let targets = nodes.iter().filter(|(_, node)| settings(*node).latency.is_some()).count();

        let claims = tenants().map(|tenant| {
            let (mut share, mut cap, mut floor, mut outranked, mut own_targets) =
                (1.0, f64::MAX, 0.0, false, 0);
            for (parent, node) in path(tenant) {
                let (settings, (weights, first)) = (settings(node), families[&parent]);
                // So far `share` is the tenant's part of this node, and so of its caps and floors.
                let parts = |bounds: Vec<Bound>| {
                    bounds.into_iter().filter_map(|bound| Some(bound.part_of(tenant)? * share))
                };
                cap = parts(Bound::all(&settings.max))
                    .chain(parts(Bound::of_burst_max(settings)))
                    .fold(cap, f64::min);
                floor = parts(Bound::all(&settings.min)).fold(floor, f64::max);
                outranked |= first < settings.priority;
                own_targets += usize::from(settings.latency.is_some());
                share *= f64::from(settings.weight) / weights;
            }
            let yields = if targets > own_targets { LEFT_BY_LATENCY } else { 1.0 };
            let left = if outranked { LEFT_BY_PRIORITY } else { yields };
            Claim { share, left, cap, floor: floor.min(cap).min(1.0) }
        });
        divide(&claims.collect::<Vec<_>>())
    }
}

/// Floors that exceed their owners' shares come out of the others'.
fn divide(claims: &[Claim]) -> Vec<Owed> {
    let large = || claims.iter().filter(|claim| claim.floor > claim.share);
    let (floors, shares): (f64, f64) =
        (large().map(|claim| claim.floor).sum(), large().map(|claim| claim.share).sum());
    let left = ((1.0 - floors) / (1.0 - shares).max(f64::EPSILON)).min(1.0);
    let owed = |claim: &Claim| {
        let unfloored = claim.share * (left * claim.left).max(LEFT_BY_PRIORITY);
        let in_all = unfloored.min(claim.cap).max(claim.floor);
        Owed { by_weight: in_all.min(claim.share), in_all }
    };
    claims.iter().map(owed).collect()
}
