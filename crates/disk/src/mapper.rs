//! Asks device-mapper which sectors a device maps. sysfs names only the devices below it.

use std::fs::File;
use std::os::fd::AsRawFd;

use crate::{DeviceNumber, SECTOR_BYTES};

// Sizes and offsets in `struct dm_ioctl` and `struct dm_target_spec`, from <linux/dm-ioctl.h>.
const HEADER_BYTES: usize = 312;
const DATA_SIZE: usize = 12;
const DATA_START: usize = 16;
const TARGET_COUNT: usize = 20;
const FLAGS: usize = 28;
const DEVICE: usize = 40;
const TARGET_LENGTH: usize = 8;
const TARGET_NEXT: usize = 20;
const TARGET_TYPE: usize = 24;
const TARGET_PARAMETERS: usize = 40;

const INTERFACE_VERSION: u32 = 4;
const TABLE_STATUS: rustix::ioctl::Opcode = rustix::ioctl::opcode::read_write::<[u8; HEADER_BYTES]>(0xfd, 12);
const WANT_TABLE: u32 = 1 << 4;
const BUFFER_FULL: u32 = 1 << 8;
/// Room for a thousand segments.
const BUFFER_BYTES: usize = 64 << 10;

/// `length` bytes from `start` of the mapped device are those from `target_start` of `target`.
pub(crate) struct Segment {
    pub start: u64,
    pub length: u64,
    pub target: DeviceNumber,
    pub target_start: u64,
}

/// The device's table, if every segment is linear and this process may read it.
pub(crate) fn linear_table(device: DeviceNumber) -> Option<Vec<Segment>> {
    let control = File::open("/dev/mapper/control").ok()?;
    let mut buffer = vec![0u8; BUFFER_BYTES];
    let header = [
        (0, INTERFACE_VERSION),
        (DATA_SIZE, BUFFER_BYTES as u32),
        (DATA_START, HEADER_BYTES as u32),
        (FLAGS, WANT_TABLE),
    ];
    for (at, value) in header {
        buffer[at..at + 4].copy_from_slice(&value.to_ne_bytes());
    }
    buffer[DEVICE..DEVICE + 8]
        .copy_from_slice(&rustix::fs::makedev(device.major, device.minor).to_ne_bytes());
    // SAFETY: `buffer` is ours and outlives the call, and the kernel stays within the size in its header.
    let status = unsafe { libc::ioctl(control.as_raw_fd(), TABLE_STATUS as _, buffer.as_mut_ptr()) };
    if status != 0 || word(&buffer, FLAGS)? & BUFFER_FULL != 0 {
        return None;
    }
    let targets = buffer.get(word(&buffer, DATA_START)? as usize..)?;
    let mut at = 0;
    (0..word(&buffer, TARGET_COUNT)?)
        .map(|_| {
            let target = targets.get(at..)?;
            at = word(target, TARGET_NEXT)? as usize;
            linear_segment(target)
        })
        .collect()
}

fn linear_segment(target: &[u8]) -> Option<Segment> {
    let text = |at: usize| str::from_utf8(target.get(at..)?.split(|&byte| byte == 0).next()?).ok();
    let bytes = |at: usize| u64::from_ne_bytes(*target.get(at..)?.first_chunk()?).checked_mul(SECTOR_BYTES);
    if text(TARGET_TYPE)? != "linear" {
        return None;
    }
    let (device, sector) = text(TARGET_PARAMETERS)?.split_once(' ')?;
    Some(Segment {
        start: bytes(0)?,
        length: bytes(TARGET_LENGTH)?,
        target: device.parse().ok()?,
        target_start: sector.parse::<u64>().ok()?.checked_mul(SECTOR_BYTES)?,
    })
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}
