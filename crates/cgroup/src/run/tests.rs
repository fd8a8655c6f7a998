//! One command that is held whenever its allowance says so, on a disk whose counters everybody moves.

use std::time::Duration;

use iofair_sched::{GroupSettings, Priority};

use super::neighbours::Neighbours;
use super::pace::Pace;
use crate::plan::tests::{assert_near, capped, free, rate};
use crate::tasks::{Allowance, Ledger, Reading, TaskUse};
use crate::traffic::{Amount, DiskSample, Flow, PerFlow, Traffic};

const POLL_SECONDS: f64 = 0.002;
const PAGE: Traffic = PerFlow([0, 4096, 0, 1]);
const COMMIT: Traffic = PerFlow([0, 32768, 0, 2]);
const NOTHING: Traffic = PerFlow([0; 4]);

struct Command {
    pace: Pace,
    allowance: Allowance,
    ledger: Ledger,
    neighbours: Neighbours,
    /// What the disk does at each poll: for it unseen, while it runs, and for others.
    journal: Traffic,
    neighbour: Traffic,
}

impl Command {
    fn new(settings: GroupSettings) -> Command {
        let (pace, ledger) = (Pace::new(settings), Ledger::new(false));
        let (allowance, neighbours) = Default::default();
        let mut command =
            Command { pace, allowance, ledger, neighbours, journal: NOTHING, neighbour: NOTHING };
        command.pace.apply(&mut command.allowance, false);
        command
    }

    fn poll(&mut self, tasks: TaskUse, traffic: Traffic, has_run: bool) {
        let disk = Some(DiskSample { traffic, ..DiskSample::default() });
        let reading = Reading { seconds: POLL_SECONDS, tasks, disk, has_run, ..Reading::default() };
        let entry = self.ledger.enter(&reading);
        self.allowance.spend(POLL_SECONDS, &entry.charged, &entry.deleted);
        self.pace.observe(POLL_SECONDS, &entry.charged);
        self.neighbours.update(POLL_SECONDS, &entry);
        self.pace.apply(&mut self.allowance, self.neighbours.is_present());
    }

    /// The bytes a second that it causes, if it does `each_poll` directly while it is not held.
    fn speed(&mut self, each_poll: Traffic, seconds: f64) -> f64 {
        let mut bytes = 0;
        for _ in 0..(seconds / POLL_SECONDS) as u64 {
            let is_paused = self.pace.is_idle() && self.neighbours.is_in_doubt();
            let runs = !is_paused && self.allowance.wait_seconds() == [0.0; 2];
            let [own, journal] = [each_poll, self.journal].map(|it| if runs { it } else { NOTHING });
            let traffic = Traffic::from_fn(|flow| own[flow] + journal[flow] + self.neighbour[flow]);
            self.poll(TaskUse { direct: own.amount(), ..TaskUse::default() }, traffic, runs);
            bytes += own.bytes() + journal.bytes();
        }
        bytes as f64 / seconds
    }
}

fn idle() -> GroupSettings {
    let mut settings = free();
    settings.priority = Priority::Idle;
    settings
}

fn written(bytes: f64) -> Amount {
    PerFlow([0.0, bytes, 0.0, 0.0])
}

#[test]
fn holding_keeps_a_cap_at_any_request_size() {
    for bytes in [16 << 10, 1 << 20, 8 << 20] {
        assert_near(Command::new(capped(4e6)).speed(PerFlow([bytes, bytes, 1, 1]), 400.0), 4e6, 0.02);
    }
}

#[test]
fn the_tighter_of_bytes_and_requests_holds() {
    let mut settings = capped(4e6);
    settings.max.read.iops = rate(10.0);
    assert_near(Command::new(settings).speed(PerFlow([4096, 0, 1, 0]), 60.0), 40960.0, 0.02);
    assert_near(Command::new(settings).speed(PerFlow([0, 65536, 0, 1]), 60.0), 4e6, 0.02);
}

#[test]
fn the_kernel_takes_over_once_a_burst_is_spent() {
    let mut settings = capped(4e6);
    settings.burst = Duration::from_secs(5);
    let mut command = Command::new(settings);
    let limit = |it: &mut Command| it.pace.limits(&mut it.allowance, 1, [true; 2])[Flow::ReadBytes];
    assert!(limit(&mut command) > Some(100_000_000));
    assert!(command.speed(PerFlow([100_000, 0, 1, 0]), 1.0) > 20e6);
    assert_eq!(limit(&mut command), Some(4_000_000));
}

#[test]
fn burst_max_bounds_both_the_kernels_limit_and_the_holding() {
    let mut settings = capped(4e6);
    (settings.burst, settings.burst_max.bytes_per_second) = (Duration::from_secs(5), rate(8e6));
    let (mut command, reads) = (Command::new(settings), PerFlow([100_000, 0, 1, 0]));
    assert_eq!(command.pace.limits(&mut command.allowance, 1, [true; 2])[Flow::ReadBytes], Some(8_000_000));
    assert_near(command.speed(reads, 4.0), 8e6, 0.05);
    command.speed(reads, 2.0);
    assert_near(command.speed(reads, 10.0), 4e6, 0.05);
}

#[test]
fn its_journal_counts_against_its_cap() {
    let mut command = Command { journal: COMMIT, ..Command::new(capped(4e6)) };
    assert_near(command.speed(PAGE, 60.0), 4e6, 0.05);
}

#[test]
fn a_neighbours_writes_do_not() {
    let mut command = Command { neighbour: PerFlow([0, 1 << 20, 0, 8]), ..Command::new(capped(1e6)) };
    assert_near(command.speed(PAGE, 60.0), 1e6, 0.05);
}

#[test]
fn nor_do_its_short_bursts() {
    let mut command = Command::new(capped(1e6));
    for _ in 0..20 {
        command.neighbour = PerFlow([0, 16 << 20, 0, 16]);
        command.speed(PerFlow([0, 512, 0, 1]), POLL_SECONDS);
        assert!(command.allowance.debt_seconds() < 0.1);
        command.neighbour = NOTHING;
        command.speed(PerFlow([0, 512, 0, 1]), 0.3);
    }
}

#[test]
fn an_idle_command_yields_to_others_and_not_to_its_own_journal() {
    let mut command = Command { journal: COMMIT, ..Command::new(idle()) };
    let full = (PAGE.bytes() + COMMIT.bytes()) as f64 / POLL_SECONDS;
    assert!(command.speed(PAGE, 10.0) > 0.95 * full);
    for neighbour in [PerFlow([409_600, 0, 100, 0]), PerFlow([0, 409_600, 0, 100])] {
        let mut command = Command { neighbour, ..Command::new(idle()) };
        assert!((2e4..5e4).contains(&command.speed(PAGE, 10.0)));
    }
}

#[test]
fn a_deleted_file_pays_for_the_next() {
    let mut command = Command::new(capped(1e6));
    for _ in 0..100 {
        command.poll(TaskUse { buffered: written(2e6), ..TaskUse::default() }, NOTHING, true);
        command.poll(TaskUse { cancelled_bytes: 2e6, ..TaskUse::default() }, NOTHING, true);
    }
    assert_eq!((command.allowance.wait_seconds(), command.ledger.total.bytes()), ([0.0; 2], 0.0));
}

#[test]
fn flushed_data_is_charged_once_however_long_it_waits_for_a_limit() {
    let mut command = Command { ledger: Ledger::new(true), ..Command::new(capped(1e6)) };
    command.poll(TaskUse { buffered: written(8e6), ..TaskUse::default() }, NOTHING, true);
    command.ledger.count_kernel(&written(8e6));
    (0..5000).for_each(|_| command.poll(TaskUse::default(), NOTHING, false));
    assert_eq!((command.ledger.dirty.bytes(), command.ledger.buffered().bytes()), (0.0, 8e6));
    command.poll(TaskUse::default(), PerFlow([0, 8_000_000, 0, 0]), true);
    (0..100).for_each(|_| command.poll(TaskUse::default(), NOTHING, false));
    assert_eq!((command.ledger.total.bytes(), command.ledger.buffered().bytes()), (8e6, 0.0));
}
