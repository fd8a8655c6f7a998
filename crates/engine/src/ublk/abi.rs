//! The kernel's structures and numbers for ublk.

use rustix::ioctl::opcode;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) const GET_DEV_INFO: u32 = opcode::read::<ControlCommand>(b'u', 0x02) as _;
pub(super) const ADD_DEV: u32 = opcode::read_write::<ControlCommand>(b'u', 0x04) as _;
pub(super) const DEL_DEV: u32 = opcode::read_write::<ControlCommand>(b'u', 0x05) as _;
pub(super) const START_DEV: u32 = opcode::read_write::<ControlCommand>(b'u', 0x06) as _;
pub(super) const SET_PARAMS: u32 = opcode::read_write::<ControlCommand>(b'u', 0x08) as _;
pub(super) const GET_PARAMS: u32 = opcode::read::<ControlCommand>(b'u', 0x09) as _;
pub(super) const START_USER_RECOVERY: u32 = opcode::read_write::<ControlCommand>(b'u', 0x10) as _;
pub(super) const END_USER_RECOVERY: u32 = opcode::read_write::<ControlCommand>(b'u', 0x11) as _;
pub(super) const DEL_DEV_ASYNC: u32 = opcode::read::<ControlCommand>(b'u', 0x14) as _;
pub(super) const UPDATE_SIZE: u32 = opcode::read_write::<ControlCommand>(b'u', 0x15) as _;
pub(super) const FETCH: u32 = opcode::read_write::<IoCommand>(b'u', 0x20) as _;
pub(super) const COMMIT_AND_FETCH: u32 = opcode::read_write::<IoCommand>(b'u', 0x21) as _;

/// The device outlives its server, and the next one gets the requests that were not answered.
pub(super) const RECOVERY_WITH_REISSUE: u64 = 1 << 3 | 1 << 4;
/// A kernel that does not know it clears it.
pub(super) const RESIZABLE: u64 = 1 << 10;

pub(super) const STATE_DEAD: u16 = 0;
pub(super) const STATE_LIVE: u16 = 1;

pub(super) const PARAMS_BASIC: u32 = 1;
pub(super) const PARAMS_DISCARD: u32 = 1 << 1;
pub(super) const ATTRIBUTE_READ_ONLY: u32 = 1;
pub(super) const ATTRIBUTE_VOLATILE_CACHE: u32 = 1 << 2;
pub(super) const ATTRIBUTE_FUA: u32 = 1 << 3;

pub(super) const OP_READ: u8 = 0;
pub(super) const OP_WRITE: u8 = 1;
pub(super) const OP_FLUSH: u8 = 2;
pub(super) const OP_DISCARD: u8 = 3;
pub(super) const OP_WRITE_ZEROES: u8 = 5;
pub(super) const FLAG_FUA: u32 = 1 << 13;
pub(super) const FLAG_NO_UNMAP: u32 = 1 << 15;

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct ControlCommand {
    pub device: u32,
    pub queue: u16,
    pub len: u16,
    pub address: u64,
    pub data: u64,
    pub unused: u64,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct DeviceInfo {
    pub queues: u16,
    pub depth: u16,
    pub state: u16,
    pub padding: u16,
    pub buffer_bytes: u32,
    pub id: u32,
    pub server_pid: i32,
    pub more_padding: u32,
    pub flags: u64,
    /// The kernel keeps this for the server, and does not look at it.
    pub label: u64,
    pub unused: [u64; 3],
}

/// The basic and discard parameters. The kernel takes a structure that ends early.
#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Params {
    pub len: u32,
    pub types: u32,
    pub attributes: u32,
    pub logical_shift: u8,
    pub physical_shift: u8,
    pub optimal_shift: u8,
    pub minimum_shift: u8,
    pub max_sectors: u32,
    pub chunk_sectors: u32,
    pub sectors: u64,
    pub boundary_mask: u64,
    pub discard_alignment: u32,
    pub discard_granularity: u32,
    pub max_discard_sectors: u32,
    pub max_zeroed_sectors: u32,
    pub max_discard_segments: u16,
    pub unused: [u16; 3],
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct IoDescriptor {
    /// The operation in the low byte, and flags above it.
    pub op_and_flags: u32,
    pub sectors: u32,
    pub start_sector: u64,
    pub address: u64,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct IoCommand {
    pub queue: u16,
    pub tag: u16,
    pub result: i32,
    pub address: u64,
}

const _: () = {
    assert!(size_of::<ControlCommand>() == 32 && size_of::<DeviceInfo>() == 64 && size_of::<Params>() == 64);
    assert!(size_of::<IoDescriptor>() == 24 && size_of::<IoCommand>() == 16);
};
