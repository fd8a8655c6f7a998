/// Names a group. Ids are small, so they can index a table, and are reused after removal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub u32);

/// What a request asks of the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Op {
    /// Reads data.
    Read,
    /// Writes data.
    Write,
    /// Makes finished writes durable. Its length is zero.
    Flush,
    /// Discards a range. It counts as a write request, but not as bytes.
    Trim,
    /// Zeroes a range without sending data. It counts as a write request, but not as bytes.
    Zero,
}

/// The two directions that caps and floors tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Read,
    Write,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Read, Self::Write];
}

impl Op {
    pub(crate) fn side(self) -> Side {
        if self == Self::Read { Side::Read } else { Side::Write }
    }

    /// Whether its reply waits for the writes that the disk has answered but not yet stored.
    pub(crate) fn reveals(self) -> bool {
        matches!(self, Self::Read | Self::Flush)
    }

    pub(crate) fn moves_data(self) -> bool {
        matches!(self, Self::Read | Self::Write)
    }
}

/// Work for the disk, on behalf of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// The caller's name for it, handed back in each [`Part`].
    pub tag: u64,
    /// Who pays.
    pub group: GroupId,
    /// What to do.
    pub op: Op,
    /// Where, in bytes. Give each file on a disk a range of its own, so that distance means seeking.
    pub offset: u64,
    /// How many bytes.
    pub len: u64,
    /// Adjacent reads or writes of one group with the same key may go out as one [`Dispatch`].
    pub merge_key: Option<u32>,
    /// It carries on a client's request that was counted already, so IOPS limits pass over it.
    pub continues: bool,
}

impl Request {
    /// A request that counts as one and is never merged.
    pub const fn new(tag: u64, group: GroupId, op: Op, offset: u64, len: u64) -> Self {
        Self { tag, group, op, offset, len, merge_key: None, continues: false }
    }
}

/// Names a [`Dispatch`] until it is complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub u64);

/// All of a request, or the next stretch of it. Requests are cut only at multiples of 4096 bytes from their start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// The request's tag.
    pub tag: u64,
    /// Where the stretch starts, on the same scale as [`Request::offset`].
    pub offset: u64,
    /// Its length. The request is done when parts of its whole length are complete.
    pub len: u64,
}

impl Part {
    /// A stretch of the request with this tag.
    pub const fn new(tag: u64, offset: u64, len: u64) -> Self {
        Self { tag, offset, len }
    }
}

/// One command for the disk.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Dispatch<'a> {
    /// To hand back to [`Schedule::complete`](crate::Schedule::complete).
    pub ticket: Ticket,
    /// What to do.
    pub op: Op,
    /// At least one part; each starts where the one before it ends.
    pub parts: &'a [Part],
}

impl<'a> Dispatch<'a> {
    /// No dispatch has more parts.
    pub const MAX_PARTS: usize = 32;
    /// No dispatch reads or writes more bytes.
    pub const MAX_BYTES: u64 = 1 << 20;

    /// A command made of these parts.
    pub const fn new(ticket: Ticket, op: Op, parts: &'a [Part]) -> Self {
        Self { ticket, op, parts }
    }
}
