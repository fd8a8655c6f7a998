//! `iofair worker`: the daemon's process that serves one disk. It is not for users.
//!
//! This thread never waits for the disk. Another makes the changes that may (`changes`), and a third watches
//! them all (`watchdog`).

mod changes;
pub mod messages;
mod watchdog;

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::process::ExitCode;
use std::sync::mpsc::{Receiver, channel, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use iofair_engine::{Disks, Host};

use self::changes::Changes;
use self::messages::{News, Order};
use self::watchdog::Watchdog;
use crate::daemon::process::Outbox;
use crate::daemon::{privileges, process};

const STATS_PATIENCE: Duration = Duration::from_secs(1);
const SUPERVISOR_PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Args {
    /// Keep the privilege to serve block devices
    #[arg(long)]
    ublk: bool,
    /// For the list of processes
    #[arg(allow_hyphen_values = true)]
    disk: String,
}

struct Supervisor {
    outbox: Outbox<News>,
    opened_devices: Mutex<Receiver<BTreeSet<u32>>>,
}

impl Host for Supervisor {
    fn on_closed(&self, id: u64) {
        self.outbox.send(News::Closed(id));
    }

    fn opened_devices(&self) -> BTreeSet<u32> {
        self.outbox.send(News::AskOpenedDevices);
        let answer = self.opened_devices.lock().ok().and_then(|it| it.recv_timeout(SUPERVISOR_PATIENCE).ok());
        // In doubt, every device is in use.
        answer.unwrap_or_else(|| (0..u16::MAX.into()).collect())
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let link = process::begin(
        c"iofair-worker",
        if args.ublk { privileges::UBLK_WORKER } else { privileges::WORKER },
        true,
    )?;
    let (outbox, (answers, opened_devices)) = (Outbox::new(&link)?, sync_channel(1));
    let disks =
        Disks::new(Arc::new(Supervisor { outbox: outbox.clone(), opened_devices: opened_devices.into() }))?;
    let watchdog = Watchdog::start(Arc::clone(&disks), outbox.clone())?;
    // The supervisor waits for the end of one change before it sends the next.
    let (changes, queue) = channel();
    let parts = (Arc::clone(&disks), Arc::clone(&watchdog), outbox.clone());
    thread::Builder::new()
        .name("iofair-change".into())
        .spawn(move || Changes::new(parts.0, parts.1, parts.2).run(&queue))?;
    let mut trace = None;
    loop {
        match link.receive() {
            Ok(Order::Adopt(since, client)) => disks.adopt(since, client),
            Ok(Order::Evict(ids)) => disks.evict(ids),
            Ok(Order::Stats) => {
                let stats = disks.stats(STATS_PATIENCE);
                watchdog.judge_soon();
                outbox.send(News::Stats(stats));
            }
            Ok(Order::Learned) => outbox.send(News::Learned(disks.learned(STATS_PATIENCE))),
            Ok(Order::AwaitDisk) => {
                let outbox = outbox.clone();
                disks.await_commands(move || outbox.send(News::DiskAnswered));
            }
            Ok(Order::Trace) => {
                let trace = trace.get_or_insert_with(|| disks.start_trace());
                // In this order, so that no request is sent on before the decision about it.
                let ((records, lost), decisions) = (trace.requests.drain(), trace.decisions.drain());
                if !decisions.0.is_empty() || decisions.1 > 0 {
                    outbox.send(News::Decisions(decisions.0, decisions.1));
                }
                outbox.send(News::Records(records, lost));
            }
            Ok(Order::KeepDecisions(keep)) => {
                trace.get_or_insert_with(|| disks.start_trace()).keep_decisions(keep)
            }
            Ok(Order::EndTrace) => trace = None,
            Ok(Order::OpenedDevices(ids)) => drop(answers.try_send(ids)),
            Ok(Order::Change(change)) => drop(changes.send(change)),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                log::error!("disk {}: {error}", args.disk)
            }
            Err(_) => return Ok(ExitCode::FAILURE),
        }
    }
}
