//! The report's charts. Those of different schedulers share their axes, so they can be compared by eye.

use iofair::units::rough_time;
use iofair_bench::Report;
use iofair_bench::report::{JobResult, Run};

use super::svg::{Axis, INK, Picture, colour};
use super::tables::{kept, speed, title, uncontrolled};

const WIDE: f64 = 960.0;
const ROW_HEIGHT: f64 = 40.0;
const BAR_HEIGHT: f64 = 26.0;
const SMALL: (f64, f64) = (470.0, 250.0);
/// The edges of a small chart's plot: left and right, bottom and top.
const ACROSS: (f64, f64) = (72.0, 446.0);
const UP: (f64, f64) = (222.0, 34.0);
const MOST_IN_LEGEND: usize = 24;

fn short(name: &str) -> String {
    name.char_indices().nth(24).map_or_else(|| name.to_owned(), |(end, _)| format!("{}…", &name[..end]))
}

/// `2.00MB/s` as `2MB/s`.
fn round(label: String) -> String {
    let (number, unit) = label.split_at(label.find(char::is_alphabetic).unwrap_or(label.len()));
    let number =
        if number.contains('.') { number.trim_end_matches('0').trim_end_matches('.') } else { number };
    if number == "0" { number.to_owned() } else { format!("{number}{unit}") }
}

fn all_jobs(report: &Report) -> impl Iterator<Item = &JobResult> {
    report.runs.iter().flat_map(|run| &run.jobs).map(|(_, job)| job)
}

/// A bar for each scheduler: all the jobs stacked on the left, and the first against its promise on the right.
pub fn headline(report: &Report) -> String {
    let mut picture = Picture::default();
    let (top, first_name) = (44.0, short(&report.alone[0].0));
    let bottom = top + ROW_HEIGHT * report.runs.len() as f64;
    let most_total = report.runs.iter().map(|run| run.total.bytes_per_second).fold(0.0, f64::max);
    let firsts = || report.runs.iter().map(|run| &run.jobs[0].1);
    let most_first = firsts().map(|job| job.figures.bytes_per_second.max(job.promised_bytes_per_second));
    let totals = Axis::linear(most_total, (104.0, 470.0));
    let targets = Axis::linear(most_first.fold(0.0, f64::max), (580.0, 790.0));
    picture.heading((totals.places.0, 22.0), "start", "All jobs");
    picture.heading((targets.places.0, 22.0), "start", &format!("{first_name}, enlarged"));
    picture.heading((WIDE - 4.0, 22.0), "end", "Promises kept");
    for (axis, stride) in [(&totals, 1), (&targets, targets.ticks.len().div_ceil(3))] {
        for &tick in axis.ticks.iter().step_by(stride) {
            picture.rule((axis.place(tick), top - 6.0), (axis.place(tick), bottom));
            picture.text((axis.place(tick), bottom + 16.0), "middle", &round(speed(tick)));
        }
    }
    for (row, (run, first)) in report.runs.iter().zip(firsts()).enumerate() {
        let y = top + ROW_HEIGHT * row as f64;
        let baseline = y + BAR_HEIGHT / 2.0 + 4.5;
        picture.heading((totals.places.0 - 10.0, baseline), "end", run.scheduler);
        stack(&mut picture, run, &totals, y);
        picture.text((totals.places.1 + 8.0, baseline), "start", &speed(run.total.bytes_per_second));
        let (got, promise) = (first.figures.bytes_per_second, targets.place(first.promised_bytes_per_second));
        let size = (targets.place(got) - targets.places.0, BAR_HEIGHT);
        picture.block((targets.places.0, y), size, colour(0), &speed(got));
        picture.curve([(promise, y - 4.0), (promise, y + BAR_HEIGHT + 4.0)], INK);
        picture.text((targets.places.1 + 8.0, baseline), "start", &speed(got));
        picture.text((WIDE - 4.0, baseline), "end", &kept(run));
    }
    if let Some(x) = uncontrolled(report).map(|total| totals.place(total)) {
        picture.dashes((x, top - 12.0), (x, bottom));
    }
    let below = legend(&mut picture, report, bottom + 44.0);
    picture.text((totals.places.0, below + 24.0), "start", &title(report));
    picture.finish((WIDE, below + 36.0), &format!("Throughput under each scheduler: {}", title(report)))
}

/// Jobs that ran at different times each count for their part of the total.
fn stack(picture: &mut Picture, run: &Run, axis: &Axis, y: f64) {
    let mut sum = 0.0;
    for (index, (name, JobResult { figures, .. })) in
        run.jobs.iter().enumerate().filter(|_| run.total.seconds > 0.0)
    {
        let left = axis.place(sum);
        sum += figures.bytes_per_second * figures.seconds / run.total.seconds;
        let tip = format!("{name}: {}", speed(figures.bytes_per_second));
        picture.block((left, y), (axis.place(sum) - left, BAR_HEIGHT), colour(index), &tip);
    }
}

/// Returns the baseline of its last line.
fn legend(picture: &mut Picture, report: &Report, mut y: f64) -> f64 {
    let mut x = 104.0;
    let mut entry = |picture: &mut Picture, label: &str| {
        let width = 34.0 + 7.6 * label.chars().count() as f64;
        if x + width > WIDE {
            (x, y) = (104.0, y + 22.0);
        }
        picture.text((x + 18.0, y), "start", label);
        x += width;
        (x - width, y)
    };
    for (index, (name, _)) in report.alone.iter().enumerate().take(MOST_IN_LEGEND) {
        let (x, y) = entry(picture, &short(name));
        picture.block((x, y - 11.0), (13.0, 13.0), colour(index), name);
    }
    if report.alone.len() > MOST_IN_LEGEND {
        entry(picture, &format!("and {} more", report.alone.len() - MOST_IN_LEGEND));
    }
    if uncontrolled(report).is_some() {
        let (x, y) = entry(picture, "uncontrolled total");
        picture.dashes((x + 9.0, y - 12.0), (x + 9.0, y + 3.0));
    }
    let (x, y) = entry(picture, "promise");
    picture.curve([(x + 9.0, y - 12.0), (x + 9.0, y + 3.0)], INK);
    y
}

fn frame(heading: &str, across: (&Axis, fn(f64) -> String), up: (&Axis, fn(f64) -> String)) -> Picture {
    let mut picture = Picture::default();
    picture.heading((ACROSS.0, 18.0), "start", heading);
    for &tick in &across.0.ticks {
        let x = across.0.place(tick);
        picture.rule((x, UP.0), (x, UP.1));
        picture.text((x, UP.0 + 18.0), "middle", &round(across.1(tick)));
    }
    for &tick in &up.0.ticks {
        let y = up.0.place(tick);
        picture.rule((ACROSS.0, y), (ACROSS.1, y));
        picture.text((ACROSS.0 - 6.0, y + 4.5), "end", &round(up.1(tick)));
    }
    picture
}

pub fn latencies(report: &Report, run: &Run) -> String {
    let all = || all_jobs(report).flat_map(|job| &job.distribution).map(|(seconds, _)| seconds.max(1e-7));
    let across =
        Axis::logarithmic(all().reduce(f64::min).unwrap_or(1e-3), all().fold(1e-7, f64::max), ACROSS);
    let (up, heading) = (Axis::linear(100.0, UP), "Requests answered within each time");
    let mut picture = frame(heading, (&across, rough_time), (&up, |percent| format!("{percent}%")));
    // Backwards, so that the first job's line lies on top.
    for (index, (_, job)) in run.jobs.iter().enumerate().rev() {
        let points =
            job.distribution.iter().map(|(seconds, part)| (across.place(*seconds), up.place(part * 100.0)));
        let foot = points.clone().next().map(|(x, _)| (x, UP.0));
        picture.curve(foot.into_iter().chain(points), colour(index));
    }
    picture.finish(SMALL, heading)
}

pub fn timeline(report: &Report, run: &Run) -> String {
    let length = |run: &Run| {
        run.jobs.iter().map(|(_, job)| job.timeline.len()).max().unwrap_or(0) as f64
            * run.timeline_step_seconds
    };
    let across = Axis::linear(report.runs.iter().map(length).fold(0.0, f64::max), ACROSS);
    // Speeds can lie far apart, and the slowest job is often the one that matters.
    let all = || all_jobs(report).flat_map(|job| &job.timeline).copied().filter(|speed| *speed > 0.0);
    let most = all().fold(1.0, f64::max);
    let up = Axis::logarithmic(all().fold(most, f64::min).max(most / 1e5), most, UP);
    let heading = "Throughput over time";
    let mut picture = frame(heading, (&across, rough_time), (&up, speed));
    for (index, (_, job)) in run.jobs.iter().enumerate().rev() {
        let time = |step: usize| across.place((step as f64 + 0.5) * run.timeline_step_seconds);
        let points = job.timeline.iter().enumerate().map(|(step, speed)| (time(step), up.place(*speed)));
        picture.curve(points, colour(index));
    }
    picture.finish(SMALL, heading)
}
