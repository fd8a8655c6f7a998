//! `iofair top`: a live view of the daemon, or of the machine where none runs.

mod figures;
mod screen;
mod terminal;
#[cfg(test)]
mod tests;
mod view;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use crossterm::event::KeyEvent;
use iofair::control::{Control, NoDaemon, Request};
use iofair::text::{print, print_json};

use crate::machine::{Machine, StatusWithTasks, Tasks};
use figures::Figures;
use terminal::Terminal;
use view::{Action, View};

const INTERVAL: Duration = Duration::from_secs(1);
/// Speeds need two samples, and the first screen should not wait long for the second.
const FIRST_INTERVAL: Duration = Duration::from_millis(300);
/// With no daemon, the machine's cgroups are looked at this often between samples, to see whether they wait.
const LOOKS_PER_SAMPLE: u32 = 10;
const STALE: &str = "these figures are old";
const PIPE_COLUMNS: usize = 120;

#[derive(clap::Args)]
#[command(after_help = "\
Keys: Up and Down choose, s sorts, t shows tasks, w sets a weight, m a cap, e any key, q quits.
With no daemon it shows the machine's cgroups and processes. Into a pipe it prints one screen.")]
pub struct Args {
    /// Print one sample as one JSON value, like `stat --tasks --json`
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

pub fn run(Args { json, control }: Args) -> anyhow::Result<ExitCode> {
    let mut sampler = Sampler { control, machine: Machine::new(), tasks: Tasks::new() };
    let mut figures = Figures::default();
    sampler.sample(&mut figures)?;
    let missed = figures.no_daemon.clone().filter(|_| sampler.control.is_named());
    // A script that names a daemon must not take the kernel's figures for that daemon's.
    if let Some(reason) = missed.as_ref().filter(|_| json || !io::stdout().is_terminal()) {
        bail!("{reason}");
    }
    if figures.no_daemon.is_some() {
        for _ in 0..LOOKS_PER_SAMPLE {
            std::thread::sleep(FIRST_INTERVAL / LOOKS_PER_SAMPLE);
            sampler.machine.look();
        }
        sampler.machine.owners.await_names(FIRST_INTERVAL);
        figures = Figures::default();
        sampler.sample(&mut figures)?;
    }
    let mut view = View::new(&figures);
    view.message = missed;
    if json {
        print_json(&StatusWithTasks { status: &figures.status, tasks: Some(&figures.tasks[..]) })?;
    } else if io::stdout().is_terminal() {
        interact(&mut sampler, &mut figures, &mut view).context("cannot use the terminal")?;
    } else {
        let lines = screen::draw(&figures, &view, PIPE_COLUMNS, None);
        print(&lines.iter().map(|line| line.text.trim_end().to_owned() + "\n").collect::<String>())?;
    }
    Ok(ExitCode::SUCCESS)
}

fn interact(sampler: &mut Sampler, figures: &mut Figures, view: &mut View) -> io::Result<()> {
    let mut terminal = Terminal::take()?;
    let mut next_sample = Instant::now() + INTERVAL;
    while !terminal.is_told_to_stop() {
        if Instant::now() >= next_sample {
            match sampler.sample(figures) {
                Ok(()) => _ = view.message.take_if(|message| message.starts_with(STALE)),
                Err(error) => view.message = Some(format!("{STALE}: {error:#}")),
            }
            next_sample = Instant::now() + INTERVAL;
        }
        let (columns, rows) = terminal.size();
        terminal.show(&screen::draw(figures, view, columns, Some(rows)))?;
        let machine = figures.no_daemon.is_some().then_some(&mut sampler.machine);
        let Some(key) = await_key(&mut terminal, next_sample, machine)? else { continue };
        match view.on_key(key, figures) {
            None => {}
            Some(Action::Quit) => break,
            Some(Action::Set { group, assignments }) => {
                let done = format!(
                    "set {} until the next reload; iofair set --save keeps it",
                    assignments.join(" ")
                );
                view.message = Some(
                    match sampler.control.try_change(&Request::Set { group, assignments, save: false }) {
                        Ok(warnings) => {
                            warnings.into_iter().next().map_or(done, |warning| format!("set, but {warning}"))
                        }
                        Err(error) => format!("not changed: {error:#}"),
                    },
                );
                next_sample = Instant::now();
            }
        }
    }
    Ok(())
}

/// Looks at the machine meanwhile. `None` also if the screen has to be drawn again.
fn await_key(
    terminal: &mut Terminal,
    until: Instant,
    machine: Option<&mut Machine>,
) -> io::Result<Option<KeyEvent>> {
    let left = || until.saturating_duration_since(Instant::now());
    if let Some(machine) = machine {
        let (gap, size) = (INTERVAL / LOOKS_PER_SAMPLE, terminal.size());
        while left() > gap {
            let key = terminal.key(gap)?;
            if key.is_some() || terminal.size() != size || terminal.is_told_to_stop() {
                return Ok(key);
            }
            machine.look();
        }
    }
    terminal.key(left())
}

struct Sampler {
    control: Control,
    machine: Machine,
    tasks: Tasks,
}

impl Sampler {
    /// Asks for the daemon each time, so the view follows one that comes or goes.
    fn sample(&mut self, figures: &mut Figures) -> anyhow::Result<()> {
        figures.tasks = self.tasks.sample();
        match self.control.status() {
            Ok(mut status) => {
                Tasks::place(&mut figures.tasks, &mut status);
                figures.update(status, None);
            }
            Err(error) if !error.is::<NoDaemon>() => return Err(error),
            Err(error) => {
                let status = self.machine.sample(&mut figures.tasks);
                figures.update(status, Some(format!("{error:#}")));
            }
        }
        Ok(())
    }
}
