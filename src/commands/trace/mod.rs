//! `iofair trace`: a record for each request that the daemon answers.

mod decision;
mod histogram;

use std::io::{self, BufRead, BufWriter, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use iofair::control::Control;
use iofair::control::trace::{DecisionLoss, Filter, Loss, OPS, Record};
use iofair::text::{print, print_json, printable, printable_json};
use iofair::units::{parse_time, rough_time};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use histogram::Histograms;

/// The first line of `--json`, by which `sim` and `bench` know the format and its version.
const JSON_HEADER: &str = r#"{"iofair_trace":1}"#;
/// An earlier release would take a decision for a damaged record.
const JSON_HEADER_WITH_DECISIONS: &str = r#"{"iofair_trace":2}"#;
const HEADINGS: [&str; 9] = ["TIME", "GROUP", "VOLUME", "OP", "OFFSET", "SIZE", "WAIT", "DISK", "HELD BY"];
/// After a signal, how long a reader of our output has to take the rest.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iofair trace --group db --slower-than 5ms
  iofair trace --decisions --slower-than 50ms
  iofair trace --histogram --duration 10s
  iofair trace --json --duration 30s > load.trace && iofair sim load.trace")]
pub struct Args {
    /// Only this group and its children; may be repeated
    #[arg(long, value_name = "NAME")]
    group: Vec<String>,
    /// Only this volume; may be repeated
    #[arg(long, value_name = "NAME")]
    volume: Vec<String>,
    /// Only these operations
    #[arg(long, value_delimiter = ',', value_parser = OPS)]
    op: Vec<String>,
    /// Only requests that took at least this long from arrival to reply, such as 5ms
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    slower_than: Option<Duration>,
    /// Stop after this long [default: at Ctrl-C]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    duration: Option<Duration>,
    /// Stop after this many records
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Print a histogram of each group's latencies at the end, and no records
    #[arg(long)]
    histogram: bool,
    /// Also show the scheduler's decisions: why requests waited, and when a group had the disk to itself
    #[arg(long, conflicts_with = "histogram")]
    decisions: bool,
    /// Print JSON lines, which sim and bench can replay; with --histogram, one JSON value
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

#[derive(Default)]
struct Tally {
    records: u64,
    lost: u64,
    lost_decisions: u64,
    histograms: Histograms,
}

enum Line {
    Request,
    Decision,
    Lost(u64, &'static str),
}

impl Tally {
    /// A line is known by its first field, as JSON output needs nothing more of it.
    fn count(&mut self, line: &[u8]) -> io::Result<Line> {
        if line.starts_with(br#"{"lost""#) {
            let Loss { lost } = serde_json::from_slice(line)?;
            self.lost += lost;
            Ok(Line::Lost(lost, "records"))
        } else if line.starts_with(br#"{"lost_decisions""#) {
            let DecisionLoss { lost_decisions } = serde_json::from_slice(line)?;
            self.lost_decisions += lost_decisions;
            Ok(Line::Lost(lost_decisions, "decisions"))
        } else if line.starts_with(br#"{"decision""#) {
            Ok(Line::Decision)
        } else {
            self.records += 1;
            Ok(Line::Request)
        }
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let filter = Filter {
        groups: args.group.clone(),
        volumes: args.volume.clone(),
        ops: args.op.clone(),
        slower_than: args.slower_than.unwrap_or_default(),
    };
    let mut lines = args.control.trace(filter, args.decisions)?;
    let asked_to_end = end_in_time(lines.get_ref(), args.duration).context("cannot catch signals")?;
    let mut tally = Tally::default();
    match follow(&args, &mut lines, &mut tally) {
        // Such as `head`, which has had enough.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(ExitCode::SUCCESS),
        followed => followed.context("the trace broke off")?,
    }
    match (args.histogram, args.json) {
        (true, true) => print_json(&tally.histograms.as_json(tally.lost))?,
        (true, false) => print(&tally.histograms.as_text())?,
        (false, _) => {}
    }
    ensure!(
        asked_to_end.load(Ordering::Relaxed) || Some(tally.records) == args.count,
        "the daemon stopped after {} records, so the trace is cut short",
        tally.records
    );
    match tally.lost {
        0 => log::info!("{} records, none lost", tally.records),
        lost => log::warn!("{} records, {lost} lost; filter more, or read faster", tally.records),
    }
    if tally.lost_decisions > 0 {
        log::warn!("{} decisions lost", tally.lost_decisions);
    }
    Ok(ExitCode::SUCCESS)
}

/// Has the daemon end the trace at a signal, or after `duration`. The flag is then set.
fn end_in_time(stream: &UnixStream, duration: Option<Duration>) -> io::Result<Arc<AtomicBool>> {
    let asked = Arc::new(AtomicBool::new(false));
    let ending = || {
        let (asked, stream) = (Arc::clone(&asked), stream.try_clone()?);
        io::Result::Ok(move || {
            asked.store(true, Ordering::Relaxed);
            let _ = stream.shutdown(Shutdown::Write);
        })
    };
    let (mut signals, end) = (Signals::new([SIGINT, SIGTERM])?, ending()?);
    std::thread::Builder::new().spawn(move || {
        signals.forever().next();
        end();
        std::thread::sleep(EXIT_PATIENCE);
        signal_hook::low_level::exit(1)
    })?;
    if let Some(duration) = duration {
        let end = ending()?;
        std::thread::Builder::new().spawn(move || {
            std::thread::sleep(duration);
            end();
        })?;
    }
    Ok(asked)
}

fn follow(args: &Args, lines: &mut io::BufReader<UnixStream>, tally: &mut Tally) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    match (args.histogram, args.json) {
        (true, _) => log::info!("tracing; Ctrl-C ends it and shows the histogram"),
        (false, true) if args.decisions => writeln!(out, "{JSON_HEADER_WITH_DECISIONS}")?,
        (false, true) => writeln!(out, "{JSON_HEADER}")?,
        (false, false) => write_row(&mut out, HEADINGS)?,
    }
    let mut line = Vec::new();
    while Some(tally.records) != args.count {
        if lines.buffer().is_empty() {
            out.flush()?;
        }
        line.clear();
        lines.read_until(b'\n', &mut line)?;
        // A daemon that stops may leave half a line.
        if !line.ends_with(b"\n") {
            break;
        }
        match tally.count(&line)? {
            Line::Request if args.histogram => tally.histograms.add(&serde_json::from_slice(&line)?),
            _ if args.histogram => {}
            _ if args.json => out.write_all(printable_json(&String::from_utf8_lossy(&line)).as_bytes())?,
            Line::Request => write_record(&mut out, &serde_json::from_slice(&line)?)?,
            Line::Decision => writeln!(out, "{}", decision::as_text(&serde_json::from_slice(&line)?))?,
            Line::Lost(count, what) => writeln!(out, "({count} {what} lost)")?,
        }
    }
    out.flush()
}

fn write_record(out: &mut impl Write, record: &Record) -> io::Result<()> {
    let held_by = printable(record.held_by.as_deref().unwrap_or("-"));
    write_row(
        out,
        [
            &format!("{:.6}", record.time_seconds),
            &printable(&record.group),
            &printable(&record.volume),
            &printable(&record.op),
            &record.offset_bytes.to_string(),
            &record.size_bytes.to_string(),
            &rough_time(record.wait_seconds),
            &rough_time(record.disk_seconds),
            &(held_by + if record.failed { " FAILED" } else { "" }),
        ],
    )
}

fn write_row(out: &mut impl Write, cells: [&str; 9]) -> io::Result<()> {
    let [time, group, volume, op, offset, size, wait, disk, held_by] = cells;
    writeln!(
        out,
        "{time:>10} {group:<12} {volume:<8} {op:<5} {offset:>12} {size:>8} {wait:>6} {disk:>6} {held_by}"
    )
}
