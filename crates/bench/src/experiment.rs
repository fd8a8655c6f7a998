//! The runs that make up a report: each job alone, then all together under each scheduler.

use std::collections::BTreeMap;
use std::time::Duration;

use iofair_classic::Classic;

use crate::job::{Claims, Job, Source};
use crate::load::Limit;
use crate::promise::{Alone, Judge, Tenant};
use crate::record::{Record, latencies};
use crate::report::{self, Figures, JobResult, Run};
use crate::rig::{RigKind, Setup};
use crate::{Error, Plan, Progress, Report, Rig, Scheduler};

/// A steady job alone shows its speed in this time and this many requests, or in a part of the limit.
const ALONE_ENOUGH: (Duration, u64) = (Duration::from_secs(1), 2000);
const ALONE_PARTS: u32 = 4;
const ALONE_RAMP: Duration = Duration::from_millis(200);
/// A job that thinks or has a rate is watched for this many times its pause.
const ALONE_PAUSES: u32 = 50;

pub struct Experiment {
    pub schedulers: Vec<Scheduler>,
    pub repeats: u32,
    /// For each run.
    pub limit: Duration,
}

/// Some jobs with the disk to themselves.
struct Solo {
    jobs: Vec<(usize, Job)>,
    indexes: Vec<usize>,
    records: Vec<Record>,
}

/// Finds or adds the solo run that stands for these jobs. Jobs that differ only in name share one.
fn solo_for(solos: &mut Vec<Solo>, plan: &Plan, indexes: &[usize]) -> usize {
    let stripped = |&index: &usize| {
        let (name, group, place) = Default::default();
        let mut job =
            Job { name, group, place, claims: Claims::default(), ..plan.workload.jobs[index].clone() };
        job.span.stage = 0;
        job.span.ramp = job.span.ramp.min(ALONE_RAMP);
        if indexes.len() == 1 {
            (job.span.delay, job.span.waits_for) = Default::default();
        }
        (index, job)
    };
    let jobs: Vec<(usize, Job)> = indexes.iter().map(stripped).collect();
    let is_alike = |solo: &Solo| solo.jobs.iter().map(|(_, job)| job).eq(jobs.iter().map(|(_, job)| job));
    solos.iter().position(is_alike).unwrap_or_else(|| {
        solos.push(Solo { jobs, indexes: indexes.to_vec(), records: Vec::new() });
        solos.len() - 1
    })
}

impl Experiment {
    pub fn run<R: Rig>(&self, rig: &R, plan: &Plan, progress: Progress) -> Result<Report, Error> {
        let jobs: Vec<(usize, Job)> = plan.workload.jobs.iter().cloned().enumerate().collect();
        let mut members: BTreeMap<(usize, usize), Vec<usize>> = BTreeMap::new();
        for (index, job) in &jobs {
            members.entry((job.span.stage, plan.group_of_job[*index])).or_default().push(*index);
        }
        let mut solos = Vec::new();
        let of_jobs: Vec<usize> = (0..jobs.len()).map(|job| solo_for(&mut solos, plan, &[job])).collect();
        let of_tenants: Vec<usize> = members.values().map(|jobs| solo_for(&mut solos, plan, jobs)).collect();

        let steps = (solos.len() + self.schedulers.len()) * self.repeats as usize;
        let mut step = 0;
        let mut run = |what: String, scheduler, jobs: &[(usize, Job)], limit, seed| {
            step += 1;
            progress(&format!("run {step} of {steps}: {what}"));
            rig.run(&Setup { scheduler, plan, jobs, limit, seed })
        };
        // Each repeat goes through every run, so that a disk whose speed drifts favours no scheduler.
        let mut together: Vec<Vec<Record>> = self.schedulers.iter().map(|_| Vec::new()).collect();
        for seed in 0..u64::from(self.repeats) {
            for solo in &mut solos {
                let first = &plan.workload.jobs[solo.indexes[0]];
                let what = format!("{} alone", if solo.jobs.len() == 1 { &first.name } else { &first.group });
                solo.records.push(run(
                    what,
                    Scheduler::NONE,
                    &solo.jobs,
                    self.limit_alone(&solo.jobs),
                    seed,
                )?);
            }
            for (&scheduler, records) in self.schedulers.iter().zip(&mut together) {
                let limit = Limit { time: self.limit, enough: None };
                records.push(run(
                    format!("all jobs under {}", scheduler.name()),
                    scheduler,
                    &jobs,
                    limit,
                    seed,
                )?);
            }
        }

        let alone = |&solo: &usize| Alone { records: &solos[solo].records, jobs: &solos[solo].indexes };
        let tenant = |(((_, group), jobs), solo)| Tenant { group, jobs, alone: alone(solo) };
        let tenants: Vec<Tenant> =
            members.iter().map(|(key, jobs)| (*key, &jobs[..])).zip(&of_tenants).map(tenant).collect();
        let alone: Vec<Alone> = of_jobs.iter().map(alone).collect();
        let runs = self.schedulers.iter().zip(&together).map(|(&scheduler, records)| {
            summarise(scheduler, &Judge { plan, tenants: &tenants, alone: &alone, records })
        });
        let named = |((_, job), alone): (&(usize, Job), &Alone)| {
            (job.name.clone(), Figures::of(alone.records, alone.jobs))
        };
        Ok(Report {
            version: report::VERSION,
            simulated: R::KIND == RigKind::Simulated,
            cgroups: R::KIND == RigKind::Cgroups,
            workload: plan.workload.name.clone(),
            device: rig.name(),
            repeats: self.repeats,
            limit_seconds: self.limit.as_secs_f64(),
            alone: jobs.iter().zip(&alone).map(named).collect(),
            runs: runs.collect(),
            ignored: plan.workload.ignored.clone(),
            notes: plan.workload.notes.iter().cloned().chain(self.notes(plan, R::KIND, &together)).collect(),
        })
    }

    fn limit_alone(&self, jobs: &[(usize, Job)]) -> Limit {
        let is_steady = |job: &Job| {
            matches!(job.source, Source::Pattern(_))
                && job.span.delay.1.is_zero()
                && job.span.waits_for.is_none()
        };
        if !jobs.iter().all(|(_, job)| is_steady(job)) {
            return Limit { time: self.limit, enough: None };
        }
        let pauses = jobs
            .iter()
            .map(|(_, job)| job.pace.think_time.max(job.longest_gap()) * ALONE_PAUSES)
            .max()
            .unwrap_or_default();
        let time = (self.limit / ALONE_PARTS).max(ALONE_ENOUGH.0).max(pauses).min(self.limit);
        Limit { time, enough: Some((ALONE_ENOUGH.0.max(pauses), ALONE_ENOUGH.1)) }
    }

    fn notes(&self, plan: &Plan, kind: RigKind, together: &[Vec<Record>]) -> Vec<String> {
        let is_simulated = kind == RigKind::Simulated;
        let tallies = |job| together.iter().flatten().filter_map(move |record| record.tally(job));
        let jobs = || plan.workload.jobs.iter().enumerate();
        // On a real disk, built-in jobs without an end of their own are meant to run until the limit.
        let has_end = |job: &Job| is_simulated || !plan.workload.builtin || job.span.bytes.is_some();
        let mut notes = Vec::new();
        if jobs().any(|(index, job)| has_end(job) && tallies(index).any(|tally| tally.cut)) {
            let (seconds, kind) = (self.limit.as_secs_f64(), if is_simulated { "simulated " } else { "" });
            notes.push(format!(
                "Jobs were stopped to end each run at {seconds} {kind}seconds; --runtime changes that"
            ));
        }
        if self.schedulers.contains(&Scheduler::Classic(Classic::LowLimit))
            && jobs().any(|(_, job)| job.writes_back())
        {
            notes.push(
                "Buffered writes escape low-limit, as they do in Linux without cgroup writeback; with direct=1 it \
                 holds them"
                    .to_owned(),
            );
        }
        let unstarted = jobs().filter(|(index, _)| tallies(*index).any(|tally| tally.began.is_none()));
        notes.extend(unstarted.map(|(_, job)| format!("A run ended before job {:?} began", job.name)));
        notes
    }
}

fn summarise(scheduler: Scheduler, judge: &Judge) -> Run {
    let Judge { plan, records, alone, .. } = *judge;
    let ((promises, owed), first) = (judge.verdicts(), &records[0]);
    let step_seconds = first.step_ns() as f64 / 1e9;
    let result = |(index, job): (usize, &Job)| {
        let timeline = first.tally(index).into_iter().flat_map(|tally| &tally.timeline);
        let whole_steps = timeline.take((first.length_ns / first.step_ns()) as usize);
        let latency = latencies(records, &[index]);
        let quantiles =
            latency.iter_quantiles(4).map(|at| (at.value_iterated_to() as f64 / 1e9, at.quantile()));
        let result = JobResult {
            group: plan.group_of(index).name.clone(),
            figures: Figures::of(records, &[index]),
            slowdown: alone[index].progress(records, index).filter(|part| *part > 0.0).map(f64::recip),
            promised_bytes_per_second: owed[index],
            timeline: whole_steps.map(|&bytes| bytes as f64 / step_seconds).collect(),
            distribution: quantiles.collect(),
        };
        (job.name.clone(), result)
    };
    Run {
        scheduler: scheduler.name(),
        total: Figures::of(records, &(0..alone.len()).collect::<Vec<_>>()),
        requests: records.iter().map(|record| record.requests).sum(),
        jobs: plan.workload.jobs.iter().enumerate().map(result).collect(),
        promises,
        not_honoured: Vec::new(),
        timeline_step_seconds: step_seconds,
    }
}
