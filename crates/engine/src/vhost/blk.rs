//! The virtio block device: what it offers, and what a chain asks of it.

use super::chain::DescriptorChain;
use crate::Failure;
use crate::front::{SECTOR_BYTES, Terms, stable_hash};
use crate::request::Kind;

const SIZE_MAX: u64 = 1 << 1;
const SEG_MAX: u64 = 1 << 2;
const READ_ONLY: u64 = 1 << 5;
const BLOCK_SIZE: u64 = 1 << 6;
/// A driver that does not accept this expects every write to be durable at once.
pub(super) const FLUSH: u64 = 1 << 9;
const TOPOLOGY: u64 = 1 << 10;
const MULTIQUEUE: u64 = 1 << 12;
const DISCARD: u64 = 1 << 13;
const WRITE_ZEROES: u64 = 1 << 14;
/// The VM is migrating, and must hear of each page that we change.
pub(super) const LOG_ALL: u64 = 1 << 26;
const INDIRECT: u64 = 1 << 28;
pub(super) const EVENT_INDEX: u64 = 1 << 29;
const PROTOCOL_FEATURES: u64 = 1 << 30;
const VERSION_1: u64 = 1 << 32;

/// The types of request.
const TYPE_READ: u32 = 0;
const TYPE_WRITE: u32 = 1;
const TYPE_FLUSH: u32 = 4;
const TYPE_GET_ID: u32 = 8;
const TYPE_DISCARD: u32 = 11;
const TYPE_WRITE_ZEROES: u32 = 13;

/// The protocol names a queue in eight bits.
pub(super) const MAX_QUEUES: usize = 256;
/// With the header and the status, a request fits QEMU's default queue even without an indirect table.
const SEGMENTS: u32 = 126;
/// A larger request fails. Segments of the size that guests are told never add up to it.
const MAX_DATA_BYTES: u64 = 32 << 20;
const SEGMENT_BYTES: u32 = 256 << 10;
const CLEARED_SECTORS: u32 = (1 << 30) / SECTOR_BYTES as u32;
pub(super) const CONFIG_BYTES: usize = 256;
const HEADER_BYTES: u64 = 16;
const RANGE_BYTES: u64 = 16;
const SERIAL_BYTES: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Ok = 0,
    IoError = 1,
    Unsupported = 2,
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        if failure == Failure::Unsupported { Self::Unsupported } else { Self::IoError }
    }
}

/// Work for the disk. For a read or write, the chain is left with the data alone.
pub(super) struct DiskRequest {
    pub kind: Kind,
    pub offset: u64,
    pub len: u64,
}

pub(super) fn features(terms: &Terms) -> u64 {
    let changes = if terms.read_only { READ_ONLY } else { DISCARD | WRITE_ZEROES };
    let transport = LOG_ALL | INDIRECT | EVENT_INDEX | PROTOCOL_FEATURES | VERSION_1;
    SIZE_MAX | SEG_MAX | BLOCK_SIZE | FLUSH | TOPOLOGY | MULTIQUEUE | changes | transport
}

pub(super) fn config(terms: &Terms) -> [u8; CONFIG_BYTES] {
    let sectors_per_page = 4096 / SECTOR_BYTES as u32;
    let fields: [(usize, &[u8]); 14] = [
        (0, &(terms.size / SECTOR_BYTES).to_le_bytes()),
        (8, &SEGMENT_BYTES.to_le_bytes()),
        (12, &SEGMENTS.to_le_bytes()),
        (20, &(SECTOR_BYTES as u32).to_le_bytes()),
        (24, &[sectors_per_page.ilog2() as u8]), // physical_block_exp
        (26, &(sectors_per_page as u16).to_le_bytes()), // min_io_size
        (32, &[1]),                              // writeback
        (34, &(MAX_QUEUES as u16).to_le_bytes()),
        (36, &CLEARED_SECTORS.to_le_bytes()),  // max_discard_sectors
        (40, &[1]),                            // max_discard_seg
        (44, &sectors_per_page.to_le_bytes()), // discard_sector_alignment
        (48, &CLEARED_SECTORS.to_le_bytes()),  // max_write_zeroes_sectors
        (52, &[1]),                            // max_write_zeroes_seg
        (56, &[1]),                            // write_zeroes_may_unmap
    ];
    let mut config = [0; CONFIG_BYTES];
    for (offset, bytes) in fields {
        config[offset..][..bytes.len()].copy_from_slice(bytes);
    }
    config
}

/// The name, or if that is too long its start and a hash, so that a VM's disks stay apart.
fn serial(name: &str) -> [u8; SERIAL_BYTES] {
    let mut serial = [0; SERIAL_BYTES];
    serial.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte);
    if name.len() > SERIAL_BYTES {
        serial[11..].copy_from_slice(format!("-{:08x}", stable_hash(name.as_bytes()) >> 32).as_bytes());
    }
    serial
}

/// Fails with the answer, and the number of bytes filled in, if the request needs nothing of the disk.
/// Neither means anything if memory has been lost, which the caller checks afterwards.
pub(super) fn decode(chain: &mut DescriptorChain, terms: &Terms) -> Result<DiskRequest, (Status, u32)> {
    let (refused, unsupported) = (Err((Status::IoError, 0)), Err((Status::Unsupported, 0)));
    let (sent, room) = (chain.readable_bytes.checked_sub(HEADER_BYTES), chain.writable_bytes - 1);
    let Some(sent) = sent.filter(|&sent| !chain.is_outside_memory && sent.max(room) <= MAX_DATA_BYTES) else {
        return refused;
    };
    let fetch = |skip: u64| {
        let mut bytes = [0; 16];
        chain.for_parts(skip as usize, 16, |part, done| part.read(0, &mut bytes[done..][..part.len()]));
        u128::from_le_bytes(bytes)
    };
    let header = fetch(0);
    let (code, sector) = (header as u32, (header >> 64) as u64);
    let (kind, sector, len) = match code {
        TYPE_READ if sent == 0 => (Kind::Read, sector, room),
        TYPE_WRITE if room == 0 => (Kind::Write, sector, sent),
        TYPE_FLUSH => return Ok(DiskRequest { kind: Kind::Flush, offset: 0, len: 0 }),
        TYPE_GET_ID => {
            let (len, serial) = (SERIAL_BYTES.min(room as usize), serial(&terms.name));
            chain.for_parts(chain.readable_bytes as usize, len, |part, done| {
                part.write(0, &serial[done..][..part.len()])
            });
            return Err((Status::Ok, len as u32));
        }
        TYPE_DISCARD | TYPE_WRITE_ZEROES if sent == RANGE_BYTES => {
            let range = fetch(HEADER_BYTES);
            let kind = match (code, range >> 96) {
                (TYPE_DISCARD, 0) => Kind::Trim,
                (TYPE_WRITE_ZEROES, unmap @ (0 | 1)) => {
                    Kind::Zero { keep_allocated: unmap == 0, fast: false }
                }
                _ => return unsupported,
            };
            (kind, range as u64, u64::from((range >> 64) as u32) * SECTOR_BYTES)
        }
        TYPE_READ | TYPE_WRITE => return refused,
        _ => return unsupported,
    };
    let offset = sector.checked_mul(SECTOR_BYTES).filter(|&offset| terms.allow(kind, offset, len));
    let Some(offset) = offset.filter(|_| len % SECTOR_BYTES == 0) else { return refused };
    if len == 0 {
        return Err((Status::Ok, 0));
    }
    chain.narrow(HEADER_BYTES, len);
    Ok(DiskRequest { kind, offset, len })
}
