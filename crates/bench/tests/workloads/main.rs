//! Workloads from their files to their reports, in virtual time.
#![allow(clippy::unwrap_used)]

mod jobs;
mod promises;
mod refusals;
mod schedulers;
mod traces;

use std::collections::BTreeMap;
use std::time::Duration;

use iofair_bench::report::{JobResult, Run};
use iofair_bench::{Declared, Experiment, InputError, Plan, Report, Scheduler, Simulator, Workload};
use iofair_sched::GroupSettings;
use tempfile::TempDir;

/// The first file is read as the workload. The folder lasts as long as the second result.
fn read_files(files: &[(&str, &[u8])]) -> (Result<Workload, InputError>, TempDir) {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
    let variables = |name: &str| (name == "DEPTH").then(|| "8".to_owned());
    (iofair_bench::read(&folder.path().join(files[0].0), &variables), folder)
}

/// A job file, written with spaces for its line ends.
fn jobs(words: &str) -> Workload {
    read_files(&[("jobs.fio", words.replace(' ', "\n").as_bytes())]).0.unwrap()
}

type Change = fn(&mut GroupSettings);

fn policy(groups: &[(&str, Change)]) -> BTreeMap<String, Declared> {
    let declared = |(name, change): &(&str, Change)| {
        let mut settings = GroupSettings::default();
        change(&mut settings);
        (name.to_string(), Declared { settings, ..Declared::default() })
    };
    groups.iter().map(declared).collect()
}

fn simulate_on(device: &str, plan: &Plan, schedulers: &str, seconds: f64) -> Report {
    let find = |name| Scheduler::all().find(|scheduler| scheduler.name() == name).unwrap();
    let schedulers = schedulers.split(',').map(find).collect();
    let experiment = Experiment { schedulers, repeats: 1, limit: Duration::from_secs_f64(seconds) };
    experiment.run(&Simulator::named(device).unwrap(), plan, &mut |_| {}).unwrap()
}

/// With no scheduler, on the default device, for 30 s at most.
fn simulate(workload: Workload) -> Report {
    simulate_on("sata-ssd", &Plan::new(workload, None).unwrap(), "none", 30.0)
}

fn job<'a>(run: &'a Run, name: &str) -> &'a JobResult {
    &run.jobs.iter().find(|(known, _)| known == name).unwrap().1
}

/// The bytes and the requests that a job was counted with.
fn totals(report: &Report, name: &str) -> (u64, u64) {
    let figures = &job(&report.runs[0], name).figures;
    let total = |rate: f64| (rate * figures.seconds).round() as u64;
    (total(figures.bytes_per_second), total(figures.iops))
}

#[track_caller]
fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!((value / expected - 1.0).abs() <= tolerance, "{value} is not within {tolerance} of {expected}");
}
