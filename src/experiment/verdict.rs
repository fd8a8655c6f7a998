//! What a report comes to, in plain words: who gained what, and at what cost.

use iofair::units::rough_time;
use iofair_bench::Report;
use iofair_bench::report::{Figures, JobResult, Promise, Run, Unit};

use super::CommandLine;
use super::tables::{percent, speed};

/// A job with less than this part of its speed has paid for another.
const NOTABLY_SLOWED: f64 = 0.95;
const MOST_MISSES_NAMED: usize = 3;

/// The command to type next, and what it is for.
pub struct Next {
    pub purpose: &'static str,
    pub command: CommandLine,
}

pub struct Verdict {
    pub heading: &'static str,
    pub sentences: Vec<String>,
    pub next: Next,
}

impl Verdict {
    pub fn new(report: &Report, next: Next) -> Self {
        let sentences = match report.run("none").zip(report.run("fair")) {
            Some((none, _)) if none.promises.is_empty() => {
                vec!["No job ran for long enough to be judged; raise --runtime.".to_owned()]
            }
            Some((none, fair)) => {
                let promises = format!("{} Without it, {} held.", promises(fair), none.promises_kept());
                [gain(none, fair), vec![cost(none, fair), promises]].concat()
            }
            None => {
                let under = |run: &Run| format!("Under {}, {}.", run.scheduler, count_kept(run));
                let advice = "To see what iofair gains and costs, give --scheduler both none and fair.";
                report.runs.iter().map(under).chain([advice.to_owned()]).collect()
            }
        };
        Self { heading: if report.simulated { "Verdict (simulated)" } else { "Verdict" }, sentences, next }
    }
}

fn is_cap(promise: &Promise) -> bool {
    promise.key.ends_with("max")
}

/// The promise that suffers most with no control. A cap that is passed makes no victim, so those come last.
fn worst_broken(run: &Run) -> Option<&Promise> {
    let distance = |promise: &Promise| (promise.got / promise.promised).ln().abs();
    let broken = run.promises.iter().filter(|promise| !promise.kept);
    broken
        .max_by(|one, other| is_cap(other).cmp(&is_cap(one)).then(distance(one).total_cmp(&distance(other))))
}

/// The index of the job that is slowed most, in a group or below it.
pub fn victim(none: &Run) -> Option<usize> {
    let group = &worst_broken(none)?.group;
    let is_in = |job: &JobResult| {
        job.group.strip_prefix(group).is_some_and(|it| it.is_empty() || it.starts_with('/'))
    };
    let slowdown = |index: &usize| none.jobs[*index].1.slowdown.unwrap_or(f64::INFINITY);
    let members = (0..none.jobs.len()).filter(|&index| is_in(&none.jobs[index].1));
    members.max_by(|one, other| slowdown(one).total_cmp(&slowdown(other)))
}

fn gain(none: &Run, fair: &Run) -> Vec<String> {
    let Some((promise, index)) = worst_broken(none).zip(victim(none)) else {
        return vec!["No job needed iofair here: each had what it is promised with no control.".to_owned()];
    };
    let ((name, before), (_, after)) = (&none.jobs[index], &fair.jobs[index]);
    let change = change(&before.figures, &after.figures);
    if is_cap(promise) {
        return vec![format!("{name} has a cap. With iofair it got {change}.")];
    }
    let mut speed = format!("With iofair, {name} got {change}.");
    if promise.unit != Unit::Seconds && after.promised_bytes_per_second > 0.0 {
        let part = percent(after.figures.bytes_per_second / after.promised_bytes_per_second);
        speed += &format!(" That is {part} of its promise.");
    }
    let [before, after] = [before, after].map(|job| rough_time(job.figures.p99_seconds));
    vec![speed, format!("It had 99% of its answers within {after} instead of {before}.")]
}

/// A total can hide the cost, as when it is the same bytes over the longest job's time.
fn cost(none: &Run, fair: &Run) -> String {
    let total = format!("all jobs together got {}.", change(&none.total, &fair.total));
    let pairs = none.jobs.iter().zip(&fair.jobs);
    let slowed = pairs
        .map(|((name, before), (_, after))| (after.figures.iops / before.figures.iops, name, before, after));
    match slowed.filter(|(part, ..)| *part < NOTABLY_SLOWED).min_by(|one, other| one.0.total_cmp(&other.0)) {
        _ if fair.total.bytes_per_second < none.total.bytes_per_second => format!("The cost: {total}"),
        Some((_, name, before, after)) => {
            format!("The cost: {name} got {}; {total}", change(&before.figures, &after.figures))
        }
        None => format!("No cost: {total}"),
    }
}

/// `2MB/s instead of 4MB/s, 50% less`
fn change(before: &Figures, after: &Figures) -> String {
    let (old, new) = (before.bytes_per_second, after.bytes_per_second);
    if old == 0.0 && new == 0.0 {
        return format!("{:.0} IOPS instead of {:.0}", after.iops, before.iops);
    }
    let size = match new / old {
        ratio if !ratio.is_finite() => String::new(),
        ratio @ 2.0.. => format!(", {ratio:.*} times as much", usize::from(ratio < 9.95)),
        ratio @ 1.0.. => format!(", {} more", percent(ratio - 1.0)),
        ratio => format!(", {} less", percent(1.0 - ratio)),
    };
    let ranges_meet = before.least_bytes_per_second < after.most_bytes_per_second
        && after.least_bytes_per_second < before.most_bytes_per_second;
    let doubt = if ranges_meet { ", which is within the spread of the repeats" } else { "" };
    format!("{} instead of {}{size}{doubt}", speed(new), speed(old))
}

fn count_kept(run: &Run) -> String {
    format!("{} of {} promises held", run.promises_kept(), run.promises.len())
}

fn promises(fair: &Run) -> String {
    let missed = || fair.promises.iter().filter(|promise| !promise.kept);
    let mut named: Vec<_> =
        missed().map(|promise| format!("the {} of {}", promise.key, promise.group)).collect();
    if named.len() > MOST_MISSES_NAMED {
        named.truncate(MOST_MISSES_NAMED);
        named.push("more".to_owned());
    }
    match named.is_empty() {
        true => format!("With iofair, {}.", count_kept(fair)),
        false => format!("With iofair, {}: it missed {}.", count_kept(fair), listed(&named)),
    }
}

/// `a, b and c`
fn listed(items: &[String]) -> String {
    match items {
        [most @ .., last] if !most.is_empty() => format!("{} and {last}", most.join(", ")),
        _ => items.concat(),
    }
}
