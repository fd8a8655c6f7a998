//! What a disk's thread knows of its front ends, and what they have in common.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::UNIX_EPOCH;

use iofair_sched::Instant;

use crate::Layout;
use crate::client::{Client, Connection, TicketGuard};
use crate::driver::{Driver, Outcome, Queues};
use crate::path::DataPath;
use crate::request::Kind;

/// What a front end works with during one turn of the disk's thread.
pub(crate) struct Turn<'a> {
    pub now: Instant,
    pub path: &'a mut DataPath,
    pub driver: &'a mut Driver,
}

/// Which connections are meant.
pub(crate) enum Chosen {
    /// By the data path's keys.
    OfVolumes(BTreeSet<usize>),
    Clients(BTreeSet<u64>),
}

impl Chosen {
    pub(crate) fn has(&self, volume: usize, ticket_guard: Option<&TicketGuard>) -> bool {
        match self {
            Self::OfVolumes(volumes) => volumes.contains(&volume),
            Self::Clients(ids) => {
                ticket_guard.is_some_and(|ticket_guard| ids.contains(&ticket_guard.ticket.id))
            }
        }
    }
}

/// One way for clients to reach the volumes of a disk.
pub(crate) trait FrontEnd: Queues {
    /// Takes on a layout, after the data path has.
    fn configure(&mut self, layout: &Layout, turn: &mut Turn);

    /// Takes a connection of its own kind: a new one, or one that another process has handed over.
    fn adopt(
        &mut self,
        connection: Connection,
        volume: usize,
        ticket_guard: TicketGuard,
        turn: &mut Turn,
    ) -> io::Result<()>;

    /// Takes the end of an operation that it has started.
    fn on_event(&mut self, key: usize, outcome: Outcome);

    /// Answers finished requests, and passes new ones to the data path.
    fn advance(&mut self, turn: &mut Turn);

    /// Called once the disk has been given its commands.
    fn start_io(&mut self, _driver: &mut Driver) {}

    fn next_deadline(&self) -> Option<Instant> {
        None
    }

    fn connections(&self, volume: usize) -> usize;

    /// Lets the connections answer what they have been sent, and close.
    fn wind_down(&mut self, chosen: &Chosen);

    /// Closes the connections, and drops their queued requests.
    fn disconnect(&mut self, chosen: &Chosen, turn: &mut Turn);

    /// Takes no more requests and starts no more I/O. Requests that are cancelled from now on are kept.
    fn suspend(&mut self);

    /// After [`suspend`](Self::suspend): whether the driver has let go of all that is to be handed over.
    fn is_suspended(&self) -> bool {
        true
    }

    /// Once the data path is idle too: gives up its connections, with their unanswered requests.
    fn hand_over(&mut self) -> Vec<Client>;

    /// Whether it has memory that an idle disk can give back.
    fn can_shrink(&self) -> bool {
        false
    }

    fn shrink(&mut self, _driver: &mut Driver) {}
}

/// The unit in which vhost-user and ublk count, and the logical block size that they show.
pub(crate) const SECTOR_BYTES: u64 = 512;

/// What a volume's clients may ask for.
#[derive(Clone)]
pub(crate) struct Terms {
    pub name: String,
    /// The data path's key.
    pub volume: usize,
    pub size: u64,
    pub read_only: bool,
}

impl Terms {
    pub(crate) fn new(name: &str, volume: usize, path: &DataPath) -> Self {
        let image = path.image(volume);
        Self { name: name.to_owned(), volume, size: image.size, read_only: image.read_only }
    }

    pub(crate) fn allow(&self, kind: Kind, offset: u64, len: u64) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.size)
            && !(self.read_only && kind.changes_data())
    }
}

/// Names an image's bytes until the machine restarts, so that a mounted filesystem never wakes up on others.
pub(crate) fn fingerprint(file: &File, offset: u64) -> io::Result<u64> {
    let status = file.metadata()?;
    let born = status.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let numbers = match status.file_type().is_block_device() {
        true => [status.rdev(), 0, 0, offset],
        false => [status.dev(), status.ino(), born.map_or(0, |born| born.as_nanos() as u64), offset],
    };
    Ok(stable_hash(numbers.map(u64::to_le_bytes).as_flattened()))
}

/// FNV-1a. Guests and the kernel remember the results across upgrades, so it must never change.
pub(crate) fn stable_hash(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
