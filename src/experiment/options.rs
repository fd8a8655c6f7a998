//! What `bench` and `sim` have in common: from the command line to a plan, and from a plan to a report.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::builder::PossibleValuesParser;
use iofair::Usage;
use iofair::policy::{GroupKey, Policy};
use iofair::text::{composed, keyword, print, print_json, suggest};
use iofair::units::parse_time;
use iofair_bench::{Declared, Error, Experiment, Plan, Rig, Scheduler, builtin};
use iofair_sched::GroupSettings;

use super::verdict::{Next, Verdict};
use super::{CommandLine, Status, html, terminal};

const RUNTIMES: std::ops::RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(86_400);

#[derive(clap::Args)]
pub struct Options {
    /// A fio job file, or a trace to replay: a fio iolog, blkparse's text, MSR or Alibaba CSV, or `iofair trace --json`
    #[arg(value_name = "JOBS.fio")]
    jobs: Option<PathBuf>,
    /// A built-in workload, in place of a file [default: noisy-neighbour]
    #[arg(long, value_name = "NAME", conflicts_with = "jobs", value_parser = PossibleValuesParser::new(builtin::NAMES))]
    workload: Option<String>,
    /// A policy with settings for the jobs' groups; its volumes are not touched
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// fair, none, deadline, anticipatory, cfq, kyber, bfq, bfq-2018 or low-limit [default: none,fair]
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = parse_scheduler)]
    scheduler: Vec<Scheduler>,
    /// Stop each run after this long [default: 30s; less for a built-in workload on a real disk]
    #[arg(long, value_name = "TIME", value_parser = parse_runtime)]
    runtime: Option<Duration>,
    /// How many times to do each run [default: 3 on a real disk; in virtual time 1, or 10 on a rotating disk]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=100))]
    repeat: Option<u32>,
    /// Also write the report as one page, with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print one JSON value
    #[arg(long)]
    pub json: bool,
}

fn parse_scheduler(typed: &str) -> Result<Scheduler, String> {
    Scheduler::all().find(|scheduler| scheduler.name() == keyword(typed)).ok_or_else(|| {
        let names: Vec<&str> = Scheduler::all().map(Scheduler::name).collect();
        format!("there is no such scheduler; {}", suggest(typed, &names))
    })
}

/// A bare number is seconds, as it is for fio's option of this name.
fn parse_runtime(typed: &str) -> Result<Duration, String> {
    let unit = if typed.trim().ends_with(|c: char| c.is_ascii_digit()) { "s" } else { "" };
    let time = parse_time(&format!("{typed}{unit}")).map_err(|error| error.0)?;
    RUNTIMES.contains(&time).then_some(time).ok_or_else(|| "it must be from 1ms to 24h".to_owned())
}

/// Bad input is wrong usage; anything else is a failure.
pub fn blame(error: Error) -> anyhow::Error {
    match error {
        Error::Input(error) => Usage(error.to_string()).into(),
        Error::Run(_) | Error::Interrupted => error.into(),
    }
}

/// Finds out before a long measurement, and without touching the file, that it could not be saved.
pub fn check_writable(flag: &str, file: &Path) -> Result<(), Usage> {
    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let allowed = match file.metadata() {
        Ok(metadata) if metadata.is_dir() => Err(rustix::io::Errno::ISDIR),
        Ok(_) => rustix::fs::access(file, rustix::fs::Access::WRITE_OK),
        Err(_) => rustix::fs::access(folder.join("."), rustix::fs::Access::WRITE_OK),
    };
    allowed.map_err(|errno| Usage(format!("{flag}: cannot write {}: {errno}", file.display())))
}

/// So that a report never replaces what it was made from.
fn check_distinct(files: [Option<&Path>; 4]) -> Result<(), Usage> {
    let mut seen = BTreeSet::new();
    for file in files.into_iter().flatten() {
        if file.metadata().is_ok_and(|status| status.is_file() && !seen.insert((status.dev(), status.ino())))
        {
            return Err(Usage(format!(
                "{} is named twice; give each purpose a file of its own",
                file.display()
            )));
        }
    }
    Ok(())
}

impl Options {
    pub fn asks_for_a_report(&self) -> bool {
        let files = [&self.jobs, &self.policy, &self.html].into_iter().any(Option::is_some);
        files
            || self.workload.is_some()
            || !self.scheduler.is_empty()
            || self.runtime.is_some()
            || self.repeat.is_some()
    }

    /// `profile` is the one that is read or saved.
    pub fn plan(&self, profile: Option<&Path>) -> Result<Plan, Usage> {
        check_distinct([self.jobs.as_deref(), self.policy.as_deref(), self.html.as_deref(), profile])?;
        self.html.iter().try_for_each(|file| check_writable("--html", file))?;
        // Each trace, and each process of `--cgroups`, keeps a file open.
        iofair::os::descriptors::raise_limit();
        let workload = match &self.jobs {
            Some(file) if !file.exists() && builtin::NAMES.iter().any(|name| file == Path::new(name)) => {
                let name = file.display();
                return Err(Usage(format!(
                    "there is no file {name}; for the built-in workload, use --workload {name}"
                )));
            }
            Some(file) => {
                let file = if file == Path::new("-") { Path::new("/dev/stdin") } else { file };
                iofair_bench::read(file, &|name| std::env::var(name).ok())
            }
            None => builtin::named(self.workload.as_deref().unwrap_or(builtin::DEFAULT)),
        };
        let mut workload = workload.map_err(|error| Usage(error.to_string()))?;
        workload.jobs.iter_mut().for_each(|job| job.group = composed(&job.group));
        let policy = self.policy.as_deref().map(Policy::read).transpose()?.map(declared_groups);
        Plan::new(workload, policy).map_err(|error| Usage(error.to_string()))
    }

    pub fn schedulers(&self) -> Vec<Scheduler> {
        let mut schedulers = Vec::new();
        let chosen =
            if self.scheduler.is_empty() { &[Scheduler::NONE, Scheduler::Fair] } else { &self.scheduler[..] };
        for scheduler in chosen {
            schedulers.extend((!schedulers.contains(scheduler)).then_some(*scheduler));
        }
        schedulers
    }

    /// `iofair bench` for the same jobs and policy.
    pub fn bench_command(&self) -> CommandLine {
        let line = self.jobs.iter().fold(CommandLine::new("bench"), CommandLine::word);
        line.option("--workload", self.workload.as_ref()).option("--policy", self.policy.as_ref())
    }

    /// Runs the plan and gives out the report. The defaults are for `--runtime` and `--repeat`.
    pub fn report(
        &self,
        rig: &impl Rig,
        plan: &Plan,
        defaults: (Duration, u32),
        mut status: Status,
        next: Next,
    ) -> anyhow::Result<()> {
        let (limit, repeats) = (self.runtime.unwrap_or(defaults.0), self.repeat.unwrap_or(defaults.1));
        let experiment = Experiment { schedulers: self.schedulers(), repeats, limit };
        let mut report = experiment.run(rig, plan, &mut |text| status.show(text)).map_err(blame)?;
        drop(status);

        let is_set = |key: &GroupKey| {
            plan.groups.iter().any(|group| key.show(&group.settings) != key.show(&GroupSettings::default()))
        };
        for (run, scheduler) in report.runs.iter_mut().zip(&experiment.schedulers) {
            let set = GroupKey::ALL.into_iter().filter(is_set).map(GroupKey::name);
            run.not_honoured = set.filter(|key| !scheduler.honours(key)).collect();
        }
        let verdict = Verdict::new(&report, next);
        if self.json { print_json(&report) } else { print(&terminal::text(&report, plan, &verdict)) }?;
        self.html.iter().try_for_each(|file| {
            std::fs::write(file, html::page(&report, plan, &verdict))
                .with_context(|| format!("cannot write {}", file.display()))
        })
    }
}

fn declared_groups(policy: Policy) -> BTreeMap<String, Declared> {
    let groups = policy.groups.into_iter().map(|(name, group)| {
        let [states_weight, states_priority] =
            ["weight", "priority"].map(|key| group.lines.of(key) != group.lines.table);
        let each = group.cgroups.map(|cgroups| cgroups.each);
        (composed(&name), Declared { settings: group.settings, each, states_weight, states_priority })
    });
    groups.collect()
}
