//! What a reader must know before the tables: what the jobs do, and what is compared.

use iofair::units::show_size;
use iofair_bench::job::{Job, Mix, Pattern, READ, Source, TRIM, WRITE};
use iofair_bench::{Plan, Report};
use iofair_sched::GroupSettings;

use super::tables::settings;

const MOST_KINDS: usize = 6;

pub fn sentences(report: &Report, plan: &Plan) -> [String; 2] {
    [jobs(plan), schedulers(report)]
}

/// Jobs that follow each other and are described alike are named together.
fn jobs(plan: &Plan) -> String {
    let described = plan.workload.jobs.iter().enumerate().map(|(index, job)| {
        let group = &plan.group_of(index).settings;
        let has_settings = settings(group) != settings(&GroupSettings::default());
        let group = if has_settings { format!(" ({})", settings(group)) } else { String::new() };
        (job.name.as_str(), group, activity(job))
    });
    let described: Vec<_> = described.collect();
    let mut kinds = described.chunk_by(|one, next| (&one.1, &one.2) == (&next.1, &next.2));
    let phrase = |alike: &[(&str, String, String)]| match alike {
        [(first, group, activity), .., (last, ..)] => {
            format!("{first} {} {last}{group} make {activity}", if alike.len() == 2 { "and" } else { "to" })
        }
        _ => alike.iter().map(|(name, group, activity)| format!("{name}{group} makes {activity}")).collect(),
    };
    let mut phrases: Vec<String> = kinds.by_ref().take(MOST_KINDS).map(phrase).collect();
    phrases.extend(
        Some(kinds.flatten().count())
            .filter(|rest| *rest > 0)
            .map(|rest| format!("and there are {rest} more")),
    );
    format!("The jobs: {}.", phrases.join("; "))
}

fn activity(job: &Job) -> String {
    let Source::Pattern(pattern) = &job.source else { return "recorded requests".to_owned() };
    let at_once = match job.requests_at_once() {
        1 => "one".to_owned(),
        count => count.to_string(),
    };
    let is_paced = !job.longest_gap().is_zero() || !job.pace.think_time.is_zero();
    format!("{}, {at_once} at a time{}", requests(pattern), if is_paced { ", with pauses" } else { "" })
}

fn requests(pattern: &Pattern) -> String {
    let (directions, kind) = match pattern.mix {
        Mix::Only(READ) | Mix::ReadWrite { read_percent: 100 } => ([READ; 2], "reads"),
        Mix::Only(WRITE) | Mix::ReadWrite { read_percent: 0 } => ([WRITE; 2], "writes"),
        Mix::Only(_) => ([TRIM; 2], "trims"),
        Mix::ReadWrite { .. } => ([READ, WRITE], "reads and writes"),
        Mix::TrimWrite => ([TRIM; 2], "trims and writes"),
    };
    let order = match directions.map(|direction| pattern.random_percent[direction]) {
        [0, 0] => "sequential",
        [100, 100] => "random",
        _ => "partly random",
    };
    let [one, other] = directions.map(|direction| pattern.sizes[direction].bounds());
    let size = match (one.0.min(other.0), one.1.max(other.1)) {
        (least, most) if least == most => show_size(least),
        (least, most) => format!("{} to {}", show_size(least), show_size(most)),
    };
    let flushes = if pattern.flush_every > 0 || pattern.durable_writes { " with flushes" } else { "" };
    format!("{order} {kind} of {size}{flushes}")
}

fn schedulers(report: &Report) -> String {
    let fair = if report.cgroups { "governs a cgroup for each group" } else { "orders each request" };
    let mut meanings = Vec::new();
    meanings.extend(report.run("none").map(|_| "\"none\" is no control.".to_owned()));
    meanings.extend(report.run("fair").map(|_| format!("\"fair\" is iofair, which {fair}.")));
    if meanings.len() < report.runs.len() {
        meanings.push("Other names are models of published schedulers, not the kernel's code.".to_owned());
    }
    meanings.push("A weight promises a part of the speed that a job has alone.".to_owned());
    meanings.join(" ")
}
