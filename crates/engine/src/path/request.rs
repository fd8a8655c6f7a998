//! The one request type that every front end speaks.

use std::ops::Range;

use iofair_sched::{Instant, Op};
use rustix::io::Errno;

use super::Memory;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Read,
    Write,
    Flush,
    Trim,
    /// `fast` fails rather than writes.
    Zero {
        keep_allocated: bool,
        fast: bool,
    },
    /// Fills the memory with up to `capacity` [`Extent`](crate::driver::Extent)s.
    Extents {
        capacity: usize,
    },
}

impl Kind {
    /// `None` for a query, which moves no data and is not scheduled.
    pub(super) fn op(self) -> Option<Op> {
        Some(match self {
            Self::Read => Op::Read,
            Self::Write => Op::Write,
            Self::Flush => Op::Flush,
            Self::Trim => Op::Trim,
            Self::Zero { .. } => Op::Zero,
            Self::Extents { .. } => return None,
        })
    }

    pub(crate) fn changes_data(self) -> bool {
        matches!(self, Self::Write | Self::Trim | Self::Zero { .. })
    }
}

/// Where a request comes from, and goes back to when it has finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Front {
    Nbd,
    Vhost,
    Ublk,
    Local,
    /// A volume's cache, writing out or reading ahead.
    Cache,
}

impl Front {
    /// Those that have clients.
    pub(super) const ALL: [Self; 4] = [Self::Nbd, Self::Vhost, Self::Ublk, Self::Local];
}

/// Its range lies inside the volume, and it does not change a read-only one: front ends check that.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub front: Front,
    /// The front end's name for it.
    pub owner: usize,
    pub volume: usize,
    pub kind: Kind,
    pub offset: u64,
    pub len: u64,
    pub memory: Memory,
    /// What it changes must be durable before it finishes.
    pub fua: bool,
    /// When the client's request arrived. A front end may pass that on in several pieces.
    pub arrived: Instant,
    /// The length of the pieces before this one.
    pub earlier_bytes: u64,
    pub last_piece: bool,
}

impl Request {
    pub(crate) fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.len
    }
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the disk reported an error")]
    Io,
    #[error("the disk is full")]
    NoSpace,
    #[error("the disk cannot do that")]
    Unsupported,
    #[error("its client has gone")]
    Cancelled,
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::NOSPC | Errno::DQUOT | Errno::FBIG => Self::NoSpace,
            _ => Self::Io,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Finished {
    pub owner: usize,
    /// The number of extents, for a query; otherwise zero.
    pub result: Result<usize, Failure>,
}
