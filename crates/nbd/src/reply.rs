//! Replies of the transmission phase.

use serde::{Deserialize, Serialize};

use crate::{ALLOCATION_CONTEXT_ID, Session};

const SIMPLE_MAGIC: u32 = 0x6744_6698;
const CHUNK_MAGIC: u32 = 0x668e_33ef;
const CHUNK_HEADER_BYTES: usize = 20;

const NONE: u16 = 0;
const OFFSET_DATA: u16 = 1;
const BLOCK_STATUS: u16 = 5;
const ERROR: u16 = (1 << 15) + 1;

/// The errors that a reply can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(u32)]
pub enum ErrorCode {
    Permission = 1,
    Io = 5,
    Invalid = 22,
    NoSpace = 28,
    Overflow = 75,
    Unsupported = 95,
}

/// The fixed part of a reply; data or extent descriptors may follow it. The default is empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reply {
    bytes: [u8; CHUNK_HEADER_BYTES + 8],
    len: u8,
}

impl Reply {
    /// Ends a request. Without structured replies, a successful read's data follows it.
    pub fn done(session: &Session, cookie: u64, result: Result<(), ErrorCode>) -> Self {
        let code = result.err().map_or(0, |code| code as u32).to_be_bytes();
        match (session.structured_replies, result) {
            (false, _) => {
                Self::default().with(SIMPLE_MAGIC.to_be_bytes()).with(code).with(cookie.to_be_bytes())
            }
            (true, Ok(())) => Self::chunk(NONE, true, cookie, 0),
            (true, Err(_)) => Self::chunk(ERROR, true, cookie, 6).with(code).with(0u16.to_be_bytes()),
        }
    }

    /// Goes before `len` bytes of a structured read. The `last` chunk ends the request.
    pub fn data(cookie: u64, offset: u64, len: u32, last: bool) -> Self {
        Self::chunk(OFFSET_DATA, last, cookie, 8 + len).with(offset.to_be_bytes())
    }

    /// Goes before `len` bytes of [`extent_descriptor`]s, and ends the request.
    pub fn block_status(cookie: u64, len: u32) -> Self {
        Self::chunk(BLOCK_STATUS, true, cookie, 4 + len).with(ALLOCATION_CONTEXT_ID.to_be_bytes())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }

    fn chunk(kind: u16, last: bool, cookie: u64, payload_len: u32) -> Self {
        Self::default()
            .with(CHUNK_MAGIC.to_be_bytes())
            .with(u16::from(last).to_be_bytes())
            .with(kind.to_be_bytes())
            .with(cookie.to_be_bytes())
            .with(payload_len.to_be_bytes())
    }

    fn with<const N: usize>(mut self, field: [u8; N]) -> Self {
        self.bytes[usize::from(self.len)..][..N].copy_from_slice(&field);
        self.len += N as u8;
        self
    }
}

/// Describes the next `len` bytes of an export in a block status reply. A hole reads as zeroes.
pub fn extent_descriptor(len: u32, hole: bool) -> [u8; 8] {
    const HOLE_AND_ZERO: u64 = 0b11;
    (u64::from(len) << 32 | if hole { HOLE_AND_ZERO } else { 0 }).to_be_bytes()
}
