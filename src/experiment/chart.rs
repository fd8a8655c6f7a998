//! The report's charts. Those of different schedulers share their axes, so they can be compared by eye.

use iofair::units::rough_time;
use iofair_bench::Report;
use iofair_bench::report::{JobResult, Run};

use super::svg::{Axis, INK, Picture, colour};
use super::tables::speed;
use super::verdict::victim;

const WIDE: f64 = 960.0;
/// Where the bars start, and where the longest ends.
const BARS: (f64, f64) = (104.0, 870.0);
const ROW_HEIGHT: f64 = 36.0;
const BAR_HEIGHT: f64 = 24.0;
/// Of the text beside a bar, from its top.
const BASELINE: f64 = 16.5;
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

/// Two bar charts, one above the other: the job that suffers most against its promise, and then all the jobs.
pub fn headline(report: &Report) -> String {
    let mut picture = Picture::default();
    let victim = report.run("none").and_then(victim).unwrap_or(0);
    let below = victim_bars(&mut picture, report, victim);
    let below = total_bars(&mut picture, report, below + 44.0);
    let below = legend(&mut picture, report, below + 30.0);
    picture.finish((WIDE, below + 12.0), "Speeds under each scheduler")
}

/// Draws a heading, an axis and the schedulers' names. Returns the top of each row, and the last baseline.
fn rows(picture: &mut Picture, report: &Report, heading: (&str, f64), axis: &Axis) -> (Vec<f64>, f64) {
    picture.heading((BARS.0, heading.1), "start", heading.0);
    let top = heading.1 + 18.0;
    let tops: Vec<f64> = (0..report.runs.len()).map(|row| top + ROW_HEIGHT * row as f64).collect();
    let bottom = top + ROW_HEIGHT * tops.len() as f64 - 4.0;
    for &tick in &axis.ticks {
        picture.rule((axis.place(tick), top - 6.0), (axis.place(tick), bottom));
        picture.text((axis.place(tick), bottom + 16.0), "middle", &round(speed(tick)));
    }
    for (run, y) in report.runs.iter().zip(&tops) {
        let name = if run.scheduler == "fair" { "fair (iofair)" } else { run.scheduler };
        picture.text((BARS.0 - 10.0, y + BASELINE), "end", name);
    }
    (tops, bottom + 16.0)
}

fn victim_bars(picture: &mut Picture, report: &Report, victim: usize) -> f64 {
    let jobs = || report.runs.iter().map(|run| &run.jobs[victim].1);
    let most = jobs().map(|job| job.figures.bytes_per_second.max(job.promised_bytes_per_second));
    let axis = Axis::linear(most.fold(0.0, f64::max), BARS);
    let heading = format!("What {} got", short(&report.alone[victim].0));
    let (tops, below) = rows(picture, report, (&heading, 20.0), &axis);
    for (job, y) in jobs().zip(tops) {
        let (got, promise) = (job.figures.bytes_per_second, axis.place(job.promised_bytes_per_second));
        picture.block((BARS.0, y), (axis.place(got) - BARS.0, BAR_HEIGHT), colour(victim), &speed(got));
        picture.curve([(promise, y - 4.0), (promise, y + BAR_HEIGHT + 4.0)], INK);
        picture.text((BARS.1 + 10.0, y + BASELINE), "start", &speed(got));
    }
    below
}

fn total_bars(picture: &mut Picture, report: &Report, top: f64) -> f64 {
    let axis =
        Axis::linear(report.runs.iter().map(|run| run.total.bytes_per_second).fold(0.0, f64::max), BARS);
    let (tops, below) = rows(picture, report, ("What all jobs got together", top), &axis);
    for (run, y) in report.runs.iter().zip(tops) {
        stack(picture, run, &axis, y);
        picture.text((BARS.1 + 10.0, y + BASELINE), "start", &speed(run.total.bytes_per_second));
    }
    below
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
    let mut x = BARS.0;
    let mut entry = |picture: &mut Picture, label: &str| {
        let width = 34.0 + 7.6 * label.chars().count() as f64;
        if x + width > WIDE {
            (x, y) = (BARS.0, y + 22.0);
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
