//! The one request type that every front end speaks.

use std::ops::Range;

use iofair_sched::{Instant, Op};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::memory::{Lease, Span};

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
    /// Fills the memory with as many [`Extent`]s as it has room for, or fewer.
    Extents,
}

impl Kind {
    /// `None` for a query, which moves no data and is not scheduled.
    pub(crate) fn op(self) -> Option<Op> {
        Some(match self {
            Self::Read => Op::Read,
            Self::Write => Op::Write,
            Self::Flush => Op::Flush,
            Self::Trim => Op::Trim,
            Self::Zero { .. } => Op::Zero,
            Self::Extents => return None,
        })
    }

    pub(crate) fn keeps_room(self) -> bool {
        matches!(self, Self::Zero { keep_allocated: true, .. })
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
    /// A backing store, whose request is to one of its files and is only charged to the volume.
    Backing,
}

impl Front {
    /// The front ends that have clients.
    pub(crate) const WITH_CLIENTS: [Self; 4] = [Self::Nbd, Self::Vhost, Self::Ublk, Self::Local];

    pub(crate) fn has_clients(self) -> bool {
        !matches!(self, Self::Cache | Self::Backing)
    }
}

/// Its range lies inside the volume, and it does not change a read-only one: front ends check that.
pub(crate) struct Request {
    pub front: Front,
    /// The front end's name for it.
    pub owner: usize,
    pub volume: usize,
    pub kind: Kind,
    pub offset: u64,
    pub len: u64,
    pub memory: Lease,
    /// What it changes must be durable before it finishes.
    pub fua: bool,
    /// When the client's request arrived. A front end may pass that on in several pieces.
    pub arrived: Instant,
    /// The length of the pieces before this one.
    pub earlier_bytes: u64,
    pub last_piece: bool,
}

impl Request {
    /// One that comes in one piece, and need not be durable.
    pub(crate) fn new(
        (front, owner): (Front, usize),
        volume: usize,
        kind: Kind,
        Range { start, end }: Range<u64>,
        memory: Lease,
        arrived: Instant,
    ) -> Self {
        let (offset, len, fua, earlier_bytes, last_piece) = (start, end - start, false, 0, true);
        Self { front, owner, volume, kind, offset, len, memory, fua, arrived, earlier_bytes, last_piece }
    }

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

pub(crate) struct Finished {
    pub owner: usize,
    pub memory: Lease,
    /// The number of extents, for a query; otherwise zero.
    pub result: Result<usize, Failure>,
}

/// A run of data, or a hole, that follows the extent before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Extent {
    pub len: u32,
    /// Not a `bool`, so that any bytes are an extent.
    hole: u32,
}

impl Extent {
    pub(crate) fn new(len: u32, hole: bool) -> Self {
        Self { len, hole: hole.into() }
    }

    pub(crate) fn is_hole(self) -> bool {
        self.hole != 0
    }

    pub(crate) fn load_all(room: &Span, count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(|index| room.load(index * size_of::<Self>()))
    }

    /// Stores as many as fit, and returns their number.
    pub(crate) fn store_all(room: &Span, extents: impl IntoIterator<Item = Self>) -> usize {
        let places = (0..room.len() / size_of::<Self>()).map(|index| index * size_of::<Self>());
        places.zip(extents).map(|(place, extent)| room.store(place, &extent)).count()
    }
}
