//! What iofair would do on a disk if it enforced its watched groups.
//!
//! It reckons as the cgroup planner does before its first limit: each tenant takes the part of the disk's time that its
//! work is of the whole, and others cannot cost it more than they take, nor more than the time that it waits.

use std::collections::BTreeMap;

use iofair_cgroup::{Bound, Speed};
use iofair_sched::GroupSettings;
use iofair_sched::internal::{Claim, Divider, Share};

use super::{GroupOnDisk, Slowing, Status, Treatment};
use crate::policy::{Mode, lineage};

/// The figures are too coarse to call a nearer miss.
const KEPT: f64 = 0.85;
/// A tenant that waits for less of its time asks for no more than it gets.
const HUNGRY: f64 = 0.5;
/// One that takes and waits for less than this part of the time is not active.
const SLIGHT: f64 = 0.005;

/// What a tenant has lately had of a disk.
#[derive(Clone, Copy)]
pub struct Use {
    pub speed: Speed,
    /// The most of its time that it can have waited.
    pub waiting: f64,
    /// It is in no group, and so slowed only for a floor or a latency target.
    pub is_outsider: bool,
}

struct Tenant<'a> {
    name: &'a str,
    used: Use,
    /// Its own settings first, and then its groups'.
    line: Vec<(&'a str, GroupSettings)>,
    is_watched: bool,
    is_spared: bool,
    /// Its part of the disk's time, and the least of its speed alone that it has.
    time: f64,
    progress: f64,
    /// The part of its speed that its caps would leave it.
    capped: f64,
}

/// A group, or a tenant as a group of one.
#[derive(Default)]
struct Sum {
    speed: Speed,
    progress: f64,
    time: f64,
    is_hungry: bool,
}

impl Status {
    /// `uses` are by the names of the groups that do the I/O themselves.
    pub(super) fn forecast(&mut self, disk: &str, occupied: f64, uses: &BTreeMap<String, Use>) {
        let (mut tenants, busy) =
            (self.tenants(occupied, uses), self.disks.get(disk).map_or(0.0, |it| it.busy));
        if !tenants.iter().any(|it| it.is_watched) {
            return;
        }
        let sums = sums(&tenants);
        for tenant in &mut tenants {
            let parts = tenant.line.iter().map(|(name, settings)| left_by_caps(settings, &sums[name], busy));
            tenant.capped = parts.fold(1.0, f64::min);
        }
        let is_guarded =
            tenants.iter().flat_map(|it| &it.line).any(|(_, it)| has_floor(it) || it.latency.is_some());
        let shares =
            divide(tenants.iter().filter(|it| !it.used.is_outsider || is_guarded && !it.is_spared), &sums);
        let mut outlooks = BTreeMap::<&str, GroupOnDisk>::new();
        for tenant in tenants.iter().filter(|it| !it.used.is_outsider) {
            for (name, settings) in &tenant.line {
                let (outlook, sum) = (outlooks.entry(name).or_default(), &sums[name]);
                let p99_seconds = self.groups[*name].disks.get(disk).and_then(|it| it.traffic.p99_seconds);
                (outlook.share, outlook.progress) = (Some(shares[name].nominal), Some(sum.progress.min(1.0)));
                outlook.treatment.add(&Treatment {
                    share_kept: Some(
                        tenant.capped < 1.0 || tenant.progress >= KEPT * shares[tenant.name].nominal,
                    ),
                    floor_scale: has_floor(settings).then(|| part_of_floor(settings, sum).min(1.0)),
                    latency_met: settings
                        .latency
                        .zip(p99_seconds)
                        .map(|(target, p99)| p99 <= target.as_secs_f64()),
                    ..Treatment::default()
                });
            }
        }
        let suffers = |tenant: &Tenant| {
            let is_broken = |(level, (name, _)): (usize, &(&str, _))| {
                let promises = outlooks.get(name).into_iter().flat_map(|it| it.treatment.promises());
                // A group's share is broken by any one of its tenants'.
                promises.take(if level == 0 { 3 } else { 2 }).any(|(_, kept)| kept == Some(false))
            };
            tenant.capped == 1.0 && tenant.line.iter().enumerate().any(is_broken)
        };
        let (victims, others): (Vec<_>, Vec<_>) = tenants.iter().partition(|it| suffers(it));
        let cause = others.iter().max_by(|a, b| a.time.total_cmp(&b.time)).filter(|it| it.time > SLIGHT);
        let mut slowings = BTreeMap::<&str, (Speed, Option<&str>)>::new();
        for tenant in &tenants {
            let is_over = !suffers(tenant) && victims.iter().any(|it| it.is_watched || tenant.is_watched);
            let shared =
                shares.get(tenant.name).filter(|_| is_over).map_or(1.0, |it| it.offered / tenant.time);
            let capped = if tenant.is_watched { tenant.capped } else { 1.0 };
            let (part, reason) = if capped <= shared { (capped, "cap") } else { (shared, "share") };
            let reason = (part < KEPT && !tenant.is_spared).then_some(reason);
            for (name, _) in &tenant.line {
                let slowing = slowings.entry(name).or_default();
                slowing.0 += tenant.used.speed.times(reason.map_or(1.0, |_| part));
                slowing.1 = slowing.1.or(reason);
            }
        }
        for (name, (speed, reason)) in slowings {
            let mut outlook = outlooks.remove(name).filter(|_| self.groups[name].mode == Some(Mode::Watch));
            let Some(group) = self.groups.get_mut(name) else { continue };
            let here = group.disks.entry(disk.to_owned()).or_default();
            let mut news = outlook.as_mut().map(|it| std::mem::take(&mut it.treatment)).unwrap_or_default();
            news.waits_for = cause.filter(|_| news.has_broken_promise()).map(|it| it.name.to_owned());
            news.would_slow_to = reason.map(|reason| Slowing {
                bytes_per_second: speed.bytes(),
                iops: speed.requests(),
                reason: reason.to_owned(),
            });
            if let Some(outlook) = outlook {
                (here.share, here.progress) = (outlook.share, outlook.progress);
                (here.treatment.is_share_unknown, group.treatment.is_share_unknown) = (false, false);
            }
            here.treatment.add(&news);
            group.treatment.add(&news);
        }
    }

    fn tenants<'a>(&self, occupied: f64, uses: &'a BTreeMap<String, Use>) -> Vec<Tenant<'a>> {
        let work: f64 = uses.values().map(|it| it.speed.total_work()).sum();
        let tenant = |(name, &used): (&'a String, &Use)| {
            let (group, time) = (self.groups.get(name)?, occupied * used.speed.total_work() / work.max(1.0));
            let levels = lineage(name).take(if used.is_outsider { 1 } else { usize::MAX });
            (time > SLIGHT || used.waiting > HUNGRY).then(|| Tenant {
                name,
                used,
                line: levels
                    .filter_map(|name| Some((name, (&self.groups.get(name)?.settings).into())))
                    .collect(),
                is_watched: group.mode == Some(Mode::Watch),
                is_spared: group.spared,
                time,
                progress: time.max(1.0 - used.waiting.min(occupied - time)),
                capped: 1.0,
            })
        };
        uses.iter().filter_map(tenant).collect()
    }
}

fn sums<'a>(tenants: &[Tenant<'a>]) -> BTreeMap<&'a str, Sum> {
    let mut sums = BTreeMap::<_, Sum>::new();
    for (tenant, (name, _)) in
        tenants.iter().flat_map(|tenant| tenant.line.iter().map(move |it| (tenant, it)))
    {
        let sum = sums.entry(*name).or_default();
        sum.speed += tenant.used.speed;
        (sum.progress, sum.time) = (sum.progress + tenant.progress, sum.time + tenant.time);
        sum.is_hungry |= tenant.used.waiting > HUNGRY;
    }
    sums
}

fn has_floor(settings: &GroupSettings) -> bool {
    settings.min != Default::default()
}

/// A group that asks for no more than it gets has all of its floor. So has one in a direction that it does not use.
fn part_of_floor(settings: &GroupSettings, sum: &Sum) -> f64 {
    let parts =
        Bound::all(&settings.min).into_iter().map(|floor| sum.speed.sum(floor.flows) / floor.per_second);
    parts.filter(|part| sum.is_hungry && *part > 0.0).fold(f64::INFINITY, f64::min)
}

fn left_by_caps(settings: &GroupSettings, sum: &Sum, busy: f64) -> f64 {
    let parts = Bound::all(&settings.max).into_iter().map(|cap| cap.per_second / sum.speed.sum(cap.flows));
    let by_watermark =
        if settings.watermark > 0.0 { 1.0 - (busy - settings.watermark) / sum.time } else { 0.0 };
    parts.fold(1.0, f64::min).max(by_watermark).min(1.0)
}

fn divide<'a: 'b, 'b>(
    tenants: impl Iterator<Item = &'b Tenant<'a>>,
    sums: &BTreeMap<&str, Sum>,
) -> BTreeMap<&'a str, Share> {
    let (mut places, mut claims) = (BTreeMap::new(), Vec::new());
    for tenant in tenants {
        let mut parent = None;
        for (name, settings) in tenant.line.iter().rev() {
            let (sum, &Tenant { used, time, capped, .. }) = (&sums[name], tenant);
            let appetite = match *name == tenant.name {
                true if capped < 1.0 => time * capped,
                true if used.waiting <= HUNGRY => used.waiting.max(time),
                _ => f64::INFINITY,
            };
            let floor = (sum.progress / part_of_floor(settings, sum)).min(1.0);
            parent = Some(*places.entry(*name).or_insert_with(|| {
                claims.push(Claim {
                    parent,
                    weight: settings.weight.into(),
                    priority: settings.priority,
                    floor,
                    appetite,
                });
                claims.len() - 1
            }));
        }
    }
    let mut divider = Divider::default();
    let shares = divider.divide(&claims, 1.0);
    places.into_iter().map(|(name, place)| (name, shares[place])).collect()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use iofair_cgroup::PerFlow;

    use super::*;
    use crate::policy::{Policy, Source};

    /// Each tenant has its MB/s and its part of the time waiting, on a full disk.
    fn forecast_for(policy: &str, uses: [(&str, f64, f64); 2]) -> [Treatment; 2] {
        let policy = Policy::parse(&Source::new(Path::new("p"), policy.into()).unwrap()).unwrap();
        let mut status = Status::gather(&policy, &[]);
        let used = |(name, mbps, waiting): (&str, f64, f64)| {
            (name.into(), Use { speed: PerFlow([mbps * 1e6, 0.0, 0.0, 0.0]), waiting, is_outsider: false })
        };
        status.forecast("sda", 1.0, &uses.map(used).into());
        uses.map(|(name, ..)| status.groups[name].treatment.clone())
    }

    fn slowed(treatment: &Treatment) -> Option<(f64, &str)> {
        treatment.would_slow_to.as_ref().map(|it| ((it.bytes_per_second / 1e6).round(), it.reason.as_str()))
    }

    const STARVED: [(&str, f64, f64); 2] = [("db", 4.0, 1.0), ("job", 96.0, 1.0)];

    #[test]
    fn the_one_who_suffers_is_named_with_its_cause_which_would_get_its_share() {
        let [db, job] = forecast_for("mode = 'watch'\ngroup = { db = { weight = 300 }, job = {} }", STARVED);
        assert_eq!((db.share_kept, db.waits_for.as_deref(), slowed(&db)), (Some(false), Some("job"), None));
        assert_eq!((job.share_kept, slowed(&job)), (Some(true), Some((25.0, "share"))));
    }

    #[test]
    fn nobody_would_be_slowed_for_a_tenant_that_hardly_waits() {
        let [db, job] = forecast_for(
            "mode = 'watch'\ngroup = { db = {}, job = {} }",
            [("db", 4.0, 0.1), ("job", 96.0, 1.0)],
        );
        assert_eq!((db.share_kept, slowed(&job)), (Some(true), None));
    }

    #[test]
    fn caps_and_floors_are_foreseen() {
        let policy = "mode = 'watch'\ngroup = { db = { min = '8MB/s' }, job = { max = '10MB/s' } }";
        let [db, job] = forecast_for(policy, STARVED);
        assert_eq!((db.floor_scale, slowed(&job)), (Some(0.5), Some((10.0, "cap"))));
    }

    #[test]
    fn an_enforced_group_gets_no_verdict_from_it_and_may_be_slowed_for_a_watched_one() {
        let [db, job] = forecast_for("group = { db = { mode = 'watch' }, job = {} }", STARVED);
        assert_eq!((db.share_kept, job.share_kept, slowed(&job)), (Some(false), None, Some((50.0, "share"))));
    }
}
