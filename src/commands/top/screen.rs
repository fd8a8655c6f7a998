//! Lays out one screen as lines of text. At 80 columns everything fits, and further room goes to names
//! and history.

use std::collections::VecDeque;

use iofair::policy::{Mode, lineage};
use iofair::status::{Disk, Group, Rate, explain_hold};
use iofair::table::or_dash;
use iofair::text::printable;
use iofair::units::{rough_bytes, rough_count, rough_time};
use iofair_names::Kind;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::figures::{Figures, Sort, iops, rate};
use super::view::View;
use crate::machine::{TOP_CGROUP, Task};

const BAR_CELLS: usize = 10;
const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    Plain,
    Strong,
    Chosen,
}

pub struct Line {
    /// Printable, and exactly as wide as the screen.
    pub text: String,
    pub style: Style,
}

/// Headings, and the width of each column. One that starts with `>` aligns to the right.
type Columns = Vec<(&'static str, usize)>;
type Row = (Vec<String>, Style);

/// With no `height` it has every row, and nothing that only a keyboard needs.
pub fn draw(figures: &Figures, view: &View, width: usize, height: Option<usize>) -> Vec<Line> {
    let mut lines = vec![(title(figures, view), Style::Strong)];
    let most_disks = height.map_or(usize::MAX, |height| (height / 6).max(1));
    lines.extend(disk_lines(figures, most_disks).into_iter().map(|line| (line, Style::Plain)));
    let chosen = view.row(figures);
    let (columns, rows, details) = table(figures, view, chosen, width);
    let headings = columns.iter().map(|(heading, _)| heading.trim_start_matches('>').to_owned());
    lines.extend([(String::new(), Style::Plain), (row_text(&columns, headings.collect()), Style::Strong)]);
    let rows = rows.into_iter().map(|(cells, style)| (row_text(&columns, cells), style));
    if let Some(height) = height {
        let footer = footer(view, details, width);
        let room = height.saturating_sub(lines.len() + footer.len()).max(1);
        let rows = rows
            .enumerate()
            .map(|(row, (text, style))| (text, if row == chosen { Style::Chosen } else { style }));
        let rows = rows.skip(chosen / room * room).chain(std::iter::repeat((String::new(), Style::Plain)));
        lines.extend(rows.take(room).chain(footer));
        lines.truncate(height);
    } else {
        lines.extend(rows);
    }
    lines.into_iter().map(|(text, style)| Line { text: fit(&text, width, false), style }).collect()
}

fn title(figures: &Figures, view: &View) -> String {
    let (count, what) = match (view.shows_tasks, &figures.no_daemon) {
        (true, _) => (figures.tasks.len(), "task"),
        (false, Some(_)) => (figures.status.groups.len(), "cgroup"),
        (false, None) => (figures.status.groups.len(), "group"),
    };
    let order = match (view.sort(), view.shows_tasks) {
        (Sort::Name, _) => "name",
        (Sort::Rate, _) => "rate",
        (Sort::Iops, false) => "IOPS",
        (Sort::Iops, true) => "total",
        (Sort::P99, false) => "p99",
        (Sort::P99, true) => "time held",
        (Sort::Stall, _) => "time stalled",
    };
    let broken = figures.status.groups.values().filter(|group| group.treatment.has_broken_promise());
    let state = match (&figures.no_daemon, broken.count()) {
        (Some(_), _) => "; no daemon, so these are the kernel's figures".to_owned(),
        (None, 0) => String::new(),
        (None, broken) => format!("; {broken} with a broken promise"),
    };
    let state = match figures.status.groups.values().filter(|it| it.mode == Some(Mode::Watch)).count() {
        0 => state,
        watched => format!("; {watched} only watched{state}"),
    };
    format!("iofair top: {count} {what}{} by {order}{state}", if count == 1 { "" } else { "s" })
}

/// The busiest first, where not all fit.
fn disk_lines(figures: &Figures, most: usize) -> Vec<String> {
    let mut disks: Vec<_> = figures.status.disks.iter().collect();
    let mut hidden = 0;
    if disks.len() > most {
        disks.sort_by(|a, b| b.1.busy.total_cmp(&a.1.busy));
        hidden = disks.split_off(most).len();
    }
    let name_width = disks.iter().map(|(name, _)| printable(name).width()).max().unwrap_or(0).min(14);
    let line = |(name, disk): (&String, &Disk)| {
        let bar = "#".repeat((disk.busy.clamp(0.0, 1.0) * BAR_CELLS as f64).round() as usize);
        format!(
            "{} [{bar:BAR_CELLS$}] {:3.0}% busy  r {:>6}/s  w {:>6}/s {:>5} IOPS{}",
            fit(name, name_width, false),
            disk.busy * 100.0,
            rough_bytes(disk.traffic.read_bytes_per_second),
            rough_bytes(disk.traffic.write_bytes_per_second),
            rough_count(iops(&disk.traffic)),
            if disk.taking_turns { " turns" } else { "" },
        )
    };
    disks.into_iter().map(line).chain((hidden > 0).then(|| format!("and {hidden} less busy"))).collect()
}

/// The columns, the rows, and two lines on the chosen row.
fn table(figures: &Figures, view: &View, chosen: usize, width: usize) -> (Columns, Vec<Row>, [String; 2]) {
    let spare = width.saturating_sub(80) / 2;
    let mut details = [figures.no_daemon.clone().unwrap_or_default(), String::new()];
    if view.shows_tasks {
        let figures_columns = [(">READ/s", 7), (">WRITE/s", 7), (">TOTAL", 7), (">HELD", 6)];
        let columns =
            [&[(">PID", 7), ("COMMAND", 15)], &figures_columns[..], &[("GROUP", 25 + 2 * spare)]].concat();
        let tasks = figures.tasks(view.sort());
        if let Some(folder) = tasks.get(chosen).and_then(|task| task.folder.as_ref()) {
            details[0] = format!("cgroup {}", folder.display());
        }
        if !rustix::process::geteuid().is_root() {
            details[1] = "only your own processes can be seen; run as root for all".to_owned();
        }
        return (columns, tasks.into_iter().map(|task| (task_cells(task), Style::Plain)).collect(), details);
    }
    let is_machine = figures.no_daemon.is_some();
    let (mut columns, mut history_cells) = if is_machine {
        (vec![("CGROUP", 43 + spare), (">READ/s", 7), (">WRITE/s", 7), (">IOPS", 5)], 14 + spare)
    } else {
        let promise = [("PROMISE", 14), (">P99", 6), ("HELD BY", 10), ("KEPT", 4)];
        ([&[("GROUP", 18 + spare), (">BYTES/s", 7), (">IOPS", 5)], &promise[..]].concat(), 9 + spare)
    };
    let has_stalls = figures.has_stalls();
    if has_stalls {
        // With its gap, it takes two cells from the names and four from the history.
        columns.push((">STALL", 5));
        (columns[0].1, history_cells) = (columns[0].1 - 2, history_cells - 4);
    }
    columns.push((if history_cells < "HISTORY".len() { "HIST" } else { "HISTORY" }, history_cells));
    let groups = figures.groups(view.sort());
    match groups.get(chosen) {
        Some((TOP_CGROUP, _)) if is_machine => details[0] = "processes in no cgroup; t shows them".to_owned(),
        Some((name, group)) if is_machine => {
            let (key, name) =
                group.kind.map(Kind::name).zip(group.name.as_deref()).unwrap_or(("cgroup", name));
            details = [format!("in a policy: {key} = {name:?}"), "t shows the processes".to_owned()]
        }
        Some((name, group)) => details = group_details(name, group),
        None => {}
    }
    let row = |(name, group): (&str, &Group)| {
        let depth = lineage(name).skip(1).filter(|above| figures.status.groups.contains_key(*above)).count();
        let owner = group.name.as_deref().filter(|_| group.kind.is_some());
        let mut cells = vec!["  ".repeat(depth) + owner.or(name.rsplit('/').next()).unwrap_or(name)];
        cells.extend(if is_machine { cgroup_cells(group) } else { group_cells(group) });
        let stalled = group.treatment.stalled.map(|part| format!("{:.0}%", part * 100.0));
        cells.extend(has_stalls.then(|| or_dash(stalled)));
        cells.extend(figures.history.get(name).map(|history| sparkline(history, history_cells)));
        (cells, if group.treatment.has_broken_promise() { Style::Strong } else { Style::Plain })
    };
    (columns, groups.into_iter().map(row).collect(), details)
}

fn task_cells(task: &Task) -> Vec<String> {
    let [read, written, ..] = task.speed.0.map(rough_bytes);
    let total = rough_bytes((task.read_bytes + task.write_bytes) as f64);
    let (held, group) = (or_dash(task.held_seconds.map(rough_time)), or_dash(task.group.clone()));
    vec![task.pid.to_string(), task.name.clone(), read, written, total, held, group]
}

fn cgroup_cells(Group { traffic, .. }: &Group) -> Vec<String> {
    let [read, written] = [traffic.read_bytes_per_second, traffic.write_bytes_per_second].map(rough_bytes);
    // Where only its processes' bytes are counted, its requests are not known.
    let is_known = iops(traffic) > 0.0 || rate(traffic) == 0.0;
    vec![read, written, or_dash(is_known.then(|| rough_count(iops(traffic))))]
}

fn group_cells(group: &Group) -> Vec<String> {
    let Group { traffic, treatment, .. } = group;
    let held_by = match treatment.share_gave_way_to.as_deref() {
        Some("floor") => Some("a floor".to_owned()),
        Some("latency") => Some("a target".to_owned()),
        _ if group.ended => Some("(ended)".to_owned()),
        _ => treatment.held_by.as_ref().map(|hold| hold.replace("other-promise", "a promise")),
    };
    let foreseen =
        treatment.would_slow_to.as_ref().map(|it| format!("({}/s)", rough_bytes(it.bytes_per_second)));
    vec![
        rough_bytes(rate(traffic)),
        rough_count(iops(traffic)),
        promise(group),
        or_dash(traffic.p99_seconds.map(rough_time)),
        or_dash(held_by.or(foreseen)),
        treatment.verdict(&group.settings).to_owned(),
    ]
}

/// The setting that matters most at the moment, to read the rate or the latency against.
fn promise(Group { settings, traffic, treatment, disks, .. }: &Group) -> String {
    // Of a rate in bytes and one in requests, the one that the traffic has come nearer to.
    let show = |key: &str, rates: [Rate; 3]| {
        let bytes = [rate(traffic), traffic.read_bytes_per_second, traffic.write_bytes_per_second];
        let requests = [iops(traffic), traffic.read_iops, traffic.write_iops];
        let each = rates.into_iter().enumerate().flat_map(|(side, rate)| {
            let [in_bytes, in_requests] =
                [rate.bytes_per_second, rate.iops].map(|part| Some(part?.get() as f64));
            let key = ["", "r-", "w-"][side].to_owned() + key;
            [
                in_bytes.map(|set| (bytes[side] / set, format!("{key} {}/s", rough_bytes(set)))),
                in_requests.map(|set| (requests[side] / set, format!("{key} {}iops", rough_count(set)))),
            ]
        });
        each.flatten().max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, text)| text)
    };
    let cap = show("max", [settings.max, settings.read_max, settings.write_max]);
    let floor = show("min", [settings.min, settings.read_min, settings.write_min]);
    let latency = settings.latency_target_seconds.map(|target| format!("p99 {}", rough_time(target)));
    let share = disks.values().filter_map(|here| here.share).reduce(f64::min);
    let in_order = [
        latency.clone().filter(|_| treatment.latency_met == Some(false)),
        cap.clone().filter(|_| treatment.held_by.as_deref() == Some("cap")),
        floor,
        latency,
        share.map(|share| format!("share {:.0}%", share * 100.0)),
        cap,
    ];
    in_order.into_iter().flatten().next().unwrap_or_else(|| format!("weight {}", settings.weight))
}

fn group_details(name: &str, group: &Group) -> [String; 2] {
    let broken = group.disks.values().flat_map(|here| here.broken_promises(group)).next();
    let progress =
        group.disks.values().find_map(|here| here.progress.zip(here.share)).map(|(got, share)| {
            format!("at {:.0}% of its speed alone, owed {:.0}%", got * 100.0, share * 100.0)
        });
    let hold = group.treatment.held_by.as_deref().map(|hold| explain_hold(hold).to_owned());
    let cause = group.treatment.waits_for.as_ref().map(|name| format!("waits for {name}"));
    let slowing = group.treatment.would_slow_to.as_ref().map(ToString::to_string);
    let facts =
        [group.faults.first().cloned(), broken.map(|(_, words)| words), cause, slowing, hold, progress];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    [format!("{name}: {}", group.settings), facts.join("; ")]
}

/// Scaled to its own peak, with the latest at the right.
fn sparkline(history: &VecDeque<f64>, cells: usize) -> String {
    let shown = || history.iter().skip(history.len().saturating_sub(cells));
    let peak = shown().fold(0.0, |peak, rate| rate.max(peak));
    let level = |rate: &f64| if *rate > 0.0 { LEVELS[(rate / peak * 7.0).round() as usize] } else { ' ' };
    format!("{:>cells$}", shown().map(level).collect::<String>())
}

fn footer(view: &View, details: [String; 2], width: usize) -> [(String, Style); 3] {
    // A message takes both lines, since its way out comes at its end.
    let [first, second] = view.message.as_deref().map_or(details, |message| {
        let room = message.char_indices().nth(width).map_or(message.len(), |(at, _)| at);
        let cut = if room < message.len() { message[..room].rfind(' ').unwrap_or(room) } else { room };
        [&message[..cut], message[cut..].trim_start()].map(str::to_owned)
    });
    let last = match &view.input {
        Some((_, typed)) => format!("set {typed}_   (Enter applies, Esc cancels)"),
        None => {
            let other = if view.shows_tasks { "groups" } else { "tasks" };
            format!("↑↓ choose  s sort  t {other}  w weight  m max  e edit any key  q quit")
        }
    };
    [(first, Style::Plain), (second, Style::Plain), (last, Style::Chosen)]
}

fn row_text(columns: &Columns, cells: Vec<String>) -> String {
    let fitted = columns
        .iter()
        .zip(cells)
        .map(|((heading, width), cell)| fit(&cell, *width, heading.starts_with('>')));
    fitted.collect::<Vec<_>>().join(" ")
}

/// Printable, and cut or padded to exactly this width.
fn fit(text: &str, width: usize, to_the_right: bool) -> String {
    let mut text = printable(text);
    let cells = |c: char| c.width().unwrap_or(0);
    if text.chars().map(cells).sum::<usize>() > width {
        let mut used = 0;
        let fits = |c: &char| {
            used += cells(*c);
            used < width
        };
        text = text.chars().take_while(fits).chain((width > 0).then_some('…')).collect();
    }
    let padding = " ".repeat(width.saturating_sub(text.chars().map(cells).sum()));
    if to_the_right { padding + &text } else { text + &padding }
}
