//! A report's tables and sentences, for the terminal and the page alike.

use iofair::policy::GroupKey;
use iofair::table::Table;
use iofair::units::{grouped, rough_bytes, rough_time};
use iofair_bench::Report;
use iofair_bench::report::{Figures, Promise, Run, Unit};
use iofair_sched::GroupSettings;

/// A heading that starts with `>` aligns its column to the right.
pub struct Grid {
    pub headings: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

impl Grid {
    /// Leaves out the columns that have nothing in them.
    fn new(headings: &[&'static str], rows: impl Iterator<Item = Vec<String>>) -> Self {
        let rows: Vec<Vec<String>> = rows.collect();
        let used = || (0..headings.len()).filter(|&column| rows.iter().any(|row| !row[column].is_empty()));
        Self {
            headings: used().map(|column| headings[column]).collect(),
            rows: rows.iter().map(|row| used().map(|column| row[column].clone()).collect()).collect(),
        }
    }

    pub fn text(self) -> String {
        let headings: Vec<String> = self.headings.iter().map(|heading| heading.to_uppercase()).collect();
        let mut table = Table::new(&headings.iter().map(String::as_str).collect::<Vec<_>>());
        self.rows.into_iter().for_each(|row| table.row(row));
        table.to_string()
    }
}

pub fn speed(bytes_per_second: f64) -> String {
    rough_bytes(bytes_per_second) + "/s"
}

pub fn percent(part: f64) -> String {
    format!(
        "{:.*}%",
        usize::from(part < 0.0995) + usize::from((1e-9..0.000995).contains(&part)),
        part * 100.0
    )
}

fn spread(report: &Report, figures: &Figures) -> String {
    if report.repeats > 1 { format!("±{}", percent(figures.spread())) } else { String::new() }
}

pub fn title(report: &Report) -> String {
    let kind = if report.simulated { "simulated" } else { "measured" };
    let repeats =
        if report.repeats > 1 { format!(", mean of {} repeats", report.repeats) } else { String::new() };
    let place = if report.cgroups { " in cgroups" } else { "" };
    format!("{}{place} on {} ({kind}{repeats})", report.workload, report.device)
}

pub fn heading(run: &Run) -> String {
    let meaning = match run.scheduler {
        "none" => " (without iofair)",
        "fair" => " (with iofair)",
        _ => "",
    };
    format!("Under {}{meaning}", run.scheduler)
}

pub fn settings(settings: &GroupSettings) -> String {
    let set = GroupKey::ALL.into_iter().filter_map(|key| {
        let values = key.show(settings);
        (!values.is_empty()).then(|| format!("{} {}", key.name(), values.join(" and ")))
    });
    set.collect::<Vec<_>>().join(", ")
}

fn uncontrolled(report: &Report) -> Option<f64> {
    report.run("none").map(|run| run.total.bytes_per_second).filter(|total| *total > 0.0)
}

fn kept(run: &Run) -> String {
    format!("{} of {}", run.promises_kept(), run.promises.len())
}

/// One row for each scheduler.
pub fn summary(report: &Report) -> Grid {
    let rows = report.runs.iter().map(|run| {
        let total = run.total.bytes_per_second;
        vec![
            run.scheduler.to_owned(),
            speed(total),
            spread(report, &run.total),
            uncontrolled(report).map(|none| percent(total / none)).unwrap_or_default(),
            kept(run),
            run.not_honoured.join(", "),
        ]
    });
    Grid::new(&["Scheduler", ">Total", ">Spread", ">Of none", ">Promises kept", "Not honoured"], rows)
}

/// One row for each job.
pub fn jobs(report: &Report, run: &Run) -> Grid {
    let rows = run.jobs.iter().zip(&report.alone).map(|((name, job), (_, alone))| {
        let figures = &job.figures;
        let latency = |seconds| if figures.seconds > 0.0 { rough_time(seconds) } else { "-".to_owned() };
        vec![
            name.clone(),
            if job.group == *name { String::new() } else { job.group.clone() },
            speed(figures.bytes_per_second),
            spread(report, figures),
            speed(job.promised_bytes_per_second),
            speed(alone.bytes_per_second),
            job.slowdown.map_or_else(|| "-".to_owned(), |factor| format!("{factor:.1}x")),
            grouped(figures.iops.round() as u64),
            latency(figures.p50_seconds),
            latency(figures.p99_seconds),
            latency(figures.p999_seconds),
            rough_time(figures.seconds),
        ]
    });
    let headings = [
        "Job",
        "Group",
        ">Speed",
        ">Spread",
        ">Promised",
        ">Alone",
        ">Slowdown",
        ">IOPS",
        ">p50",
        ">p99",
        ">p99.9",
        ">Time",
    ];
    Grid::new(&headings, rows)
}

pub fn broken_promises(run: &Run) -> Vec<String> {
    let sentence = |Promise { group, key, unit, promised, got, .. }: &Promise| {
        let [promised, got] = [*promised, *got].map(|value| match unit {
            Unit::PartOfAlone => percent(value),
            Unit::BytesPerSecond => speed(value),
            Unit::Iops => format!("{value:.0} IOPS"),
            Unit::Seconds => rough_time(value),
        });
        match unit {
            Unit::PartOfAlone => {
                format!("{group} got {got} of its speed alone, and its weight promises {promised}")
            }
            Unit::Seconds => format!("{group} had a p99 of {got}, and its latency target is {promised}"),
            _ if key.ends_with("min") => format!("{group} got {got}, and its {key} promises {promised}"),
            _ => format!("{group} got {got}, and its {key} is {promised}"),
        }
    };
    run.promises.iter().filter(|promise| !promise.kept).map(sentence).collect()
}

/// The notes, then the ignored options by reason.
pub fn remarks(report: &Report) -> Vec<String> {
    let mut ignored: Vec<_> = report.ignored.iter().collect();
    ignored.sort_by_key(|ignored| ignored.reason);
    let by_reason = ignored.chunk_by(|one, next| one.reason == next.reason).map(|alike| {
        let options: Vec<&str> = alike.iter().map(|ignored| ignored.option.as_str()).collect();
        format!("Ignored {}: {}", options.join(", "), alike[0].reason)
    });
    report.notes.iter().cloned().chain(by_reason).collect()
}
