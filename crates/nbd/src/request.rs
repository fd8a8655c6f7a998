//! Requests of the transmission phase, checked once.

use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32, U64};

use crate::{ErrorCode, MAX_PAYLOAD, Session};

/// The length of a request, without a write's payload.
pub const REQUEST_BYTES: usize = 28;

const MAGIC: u32 = 0x2560_9513;

const READ: u16 = 0;
const WRITE: u16 = 1;
const DISCONNECT: u16 = 2;
const FLUSH: u16 = 3;
const TRIM: u16 = 4;
const CACHE: u16 = 5;
const WRITE_ZEROES: u16 = 6;
const BLOCK_STATUS: u16 = 7;

const FUA: u16 = 1 << 0;
const NO_HOLE: u16 = 1 << 1;
const REQ_ONE: u16 = 1 << 3;
const FAST_ZERO: u16 = 1 << 4;

#[derive(FromBytes)]
#[repr(C)]
struct Header {
    magic: U32,
    flags: U16,
    kind: U16,
    cookie: U64,
    offset: U64,
    len: U32,
}

/// What to do about a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Read,
    /// The payload follows.
    Write,
    Flush,
    Trim,
    Zero {
        no_hole: bool,
        fast: bool,
    },
    BlockStatus {
        only_one: bool,
    },
    /// Finish the earlier requests and close. It has no reply.
    Disconnect,
    /// Read and drop `payload` bytes, then reply with `result`: there is nothing else to do.
    Answer {
        result: Result<(), ErrorCode>,
        payload: u32,
    },
}

/// A request. Where the action has a range, it is not empty and lies inside the export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Command {
    pub cookie: u64,
    pub action: Action,
    pub offset: u64,
    pub len: u32,
    /// What it writes must be durable before the reply.
    pub fua: bool,
}

/// A request after which the connection cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("a request starts with {0:#010x}, not with the NBD request magic")]
    Magic(u32),
    #[error("a write carries {0} bytes, and the limit is {MAX_PAYLOAD}")]
    Oversized(u32),
}

impl Command {
    pub fn parse(bytes: &[u8; REQUEST_BYTES], session: &Session) -> Result<Self, Violation> {
        let header: Header = zerocopy::transmute!(*bytes);
        if header.magic != MAGIC {
            return Err(Violation::Magic(header.magic.get()));
        }
        let len = header.len.get();
        let payload = if header.kind == WRITE { len } else { 0 };
        if payload > MAX_PAYLOAD {
            return Err(Violation::Oversized(len));
        }
        let action =
            header.action(session).unwrap_or_else(|code| Action::Answer { result: Err(code), payload });
        let fua = header.flags.get() & FUA != 0;
        Ok(Self { cookie: header.cookie.get(), action, offset: header.offset.get(), len, fua })
    }
}

/// Whether these bytes are a request to disconnect.
pub fn is_disconnect(bytes: &[u8; REQUEST_BYTES]) -> bool {
    let header: Header = zerocopy::transmute!(*bytes);
    header.magic == MAGIC && header.kind == DISCONNECT
}

impl Header {
    fn action(&self, session: &Session) -> Result<Action, ErrorCode> {
        const DONE: Action = Action::Answer { result: Ok(()), payload: 0 };
        let (kind, len) = (self.kind.get(), self.len.get());
        let has = |flag| self.flags.get() & flag != 0;
        let (action, own_flags) = match kind {
            READ => (Action::Read, 0),
            WRITE => (Action::Write, 0),
            DISCONNECT => return Ok(Action::Disconnect),
            FLUSH => (Action::Flush, 0),
            TRIM => (Action::Trim, 0),
            // A hint, which the protocol lets a server pass over.
            CACHE => (DONE, 0),
            WRITE_ZEROES => {
                (Action::Zero { no_hole: has(NO_HOLE), fast: has(FAST_ZERO) }, NO_HOLE | FAST_ZERO)
            }
            BLOCK_STATUS if session.block_status && len > 0 => {
                (Action::BlockStatus { only_one: has(REQ_ONE) }, REQ_ONE)
            }
            _ => return Err(ErrorCode::Invalid),
        };
        if has(!(own_flags | FUA)) {
            return Err(ErrorCode::Invalid);
        }
        if kind == FLUSH {
            return if self.offset == 0 && len == 0 { Ok(action) } else { Err(ErrorCode::Invalid) };
        }
        if session.export.read_only && matches!(kind, WRITE | TRIM | WRITE_ZEROES) {
            return Err(ErrorCode::Permission);
        }
        if self.offset.get().checked_add(len.into()).is_none_or(|end| end > session.export.size) {
            return Err(if matches!(kind, WRITE | WRITE_ZEROES) {
                ErrorCode::NoSpace
            } else {
                ErrorCode::Invalid
            });
        }
        if kind == READ && len > MAX_PAYLOAD {
            // Only clients that know structured replies are sure to know this code.
            return Err(if session.structured_replies { ErrorCode::Overflow } else { ErrorCode::Invalid });
        }
        Ok(if len == 0 { DONE } else { action })
    }
}
