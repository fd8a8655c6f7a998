//! Commands to `/dev/ublk-control`.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, Instant};

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode, squeue};
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::abi::{self, ControlCommand, DeviceInfo, Params};
use super::{BUFFER_BYTES, DEPTH};
use crate::front::SECTOR_BYTES;

const PATH: &str = "/dev/ublk-control";
/// Starting and removing a device wait for its I/O, which a dead disk never finishes.
const PATIENCE: Duration = Duration::from_secs(30);
const LOCK_PAUSE: Duration = Duration::from_millis(10);
const CLEARED_SECTORS: u32 = (1 << 30) / SECTOR_BYTES as u32;

/// What this machine lacks for ublk, if that shows without trying.
pub fn ublk_obstacle() -> Option<String> {
    (!Path::new(PATH).exists()).then(|| {
        format!(
            "{PATH} is missing; run `modprobe ublk_drv`, which needs Linux 6.4 or later built with \
             CONFIG_BLK_DEV_UBLK, or remove the ublk key"
        )
    })
}

/// While it exists, no iofair takes a device for an orphan.
pub(super) struct Control {
    ring: IoUring<squeue::Entry128>,
    file: File,
    sequence: u64,
}

impl Control {
    /// The error says what is missing.
    pub(super) fn open() -> Result<Self, String> {
        if let Some(obstacle) = ublk_obstacle() {
            return Err(obstacle);
        }
        let file = File::options().read(true).write(true).open(PATH);
        let file =
            file.map_err(|error| format!("{PATH} cannot be opened: {error}; run the daemon as root"))?;
        let deadline = Instant::now() + PATIENCE;
        while flock(&file, FlockOperation::NonBlockingLockShared).is_err() {
            if Instant::now() > deadline {
                return Err(format!("another process keeps {PATH} locked"));
            }
            std::thread::sleep(LOCK_PAUSE);
        }
        let ring = IoUring::builder().build(4);
        let ring = ring
            .map_err(|error| format!("io_uring is not available ({error}); allow it, or remove the key"))?;
        Ok(Self { ring, file, sequence: 0 })
    }

    /// Returns whether no other iofair is changing a device, and keeps it so.
    pub(super) fn lock_out_others(&self) -> bool {
        flock(&self.file, FlockOperation::NonBlockingLockExclusive).is_ok()
    }

    /// Every server's devices.
    pub(super) fn list(&mut self) -> Vec<DeviceInfo> {
        let entries = fs::read_dir("/sys/class/ublk-char").into_iter().flatten().flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok());
        ids.filter_map(|id| self.info(id).ok()).collect()
    }

    pub(super) fn info(&mut self, id: u32) -> io::Result<DeviceInfo> {
        self.command_with_buffer(abi::GET_DEV_INFO, id, DeviceInfo::default())
    }

    pub(super) fn size(&mut self, id: u32) -> io::Result<u64> {
        let asked = Params { len: size_of::<Params>() as u32, ..Params::default() };
        Ok(self.command_with_buffer(abi::GET_PARAMS, id, asked)?.sectors * SECTOR_BYTES)
    }

    /// Returns the id of a new device, which has no block device until it starts.
    pub(super) fn add(&mut self, label: u64) -> io::Result<u32> {
        let (depth, buffer_bytes) = (DEPTH as u16, BUFFER_BYTES as u32);
        let flags = abi::RECOVERY_WITH_REISSUE | abi::RESIZABLE;
        let wanted = DeviceInfo {
            queues: 1,
            depth,
            buffer_bytes,
            id: u32::MAX,
            flags,
            label,
            ..DeviceInfo::default()
        };
        Ok(self.command_with_buffer(abi::ADD_DEV, wanted.id, wanted)?.id)
    }

    pub(super) fn describe(&mut self, id: u32, size: u64, read_only: bool) -> io::Result<()> {
        let (types, attributes) = match read_only {
            true => (abi::PARAMS_BASIC, abi::ATTRIBUTE_READ_ONLY),
            false => {
                (abi::PARAMS_BASIC | abi::PARAMS_DISCARD, abi::ATTRIBUTE_VOLATILE_CACHE | abi::ATTRIBUTE_FUA)
            }
        };
        let params = Params {
            len: size_of::<Params>() as u32,
            types,
            attributes,
            logical_shift: SECTOR_BYTES.ilog2() as u8,
            physical_shift: 12,
            optimal_shift: 12,
            minimum_shift: 12,
            max_sectors: (BUFFER_BYTES as u64 / SECTOR_BYTES) as u32,
            sectors: size / SECTOR_BYTES,
            discard_granularity: 4096,
            max_discard_sectors: CLEARED_SECTORS,
            max_zeroed_sectors: CLEARED_SECTORS,
            max_discard_segments: 1,
            ..Params::default()
        };
        self.command_with_buffer(abi::SET_PARAMS, id, params).map(drop)
    }

    /// Fails the requests of whoever has it open.
    pub(super) fn remove(&mut self, id: u32) -> io::Result<()> {
        // The older command also waits until everyone has closed the device.
        match self.command(abi::DEL_DEV_ASYNC, id).or_else(|_| self.command(abi::DEL_DEV, id)) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NODEV) => Ok(()),
            removed => removed,
        }
    }

    /// Only for a device that has started. It fails before Linux 6.16.
    pub(super) fn resize(&mut self, id: u32, size: u64) -> io::Result<()> {
        self.command_with_data(abi::UPDATE_SIZE, id, size / SECTOR_BYTES)
    }

    /// A command with no buffer. Those that name the device's server name this process.
    pub(super) fn command(&mut self, op: u32, device: u32) -> io::Result<()> {
        self.command_with_data(op, device, std::process::id().into())
    }

    fn command_with_data(&mut self, op: u32, device: u32, data: u64) -> io::Result<()> {
        let command = ControlCommand { device, data, ..ControlCommand::default() };
        // SAFETY: no memory is lent.
        unsafe { self.call(op, command, Some(Instant::now() + PATIENCE)) }
    }

    fn command_with_buffer<T: FromBytes + IntoBytes>(
        &mut self,
        op: u32,
        device: u32,
        mut buffer: T,
    ) -> io::Result<T> {
        let (address, len) =
            (buffer.as_mut_bytes().as_mut_ptr().expose_provenance() as u64, size_of::<T>() as u16);
        // SAFETY: this function owns the buffer, which may take any bytes, and waits without a deadline.
        unsafe { self.call(op, ControlCommand { device, address, len, ..ControlCommand::default() }, None) }?;
        Ok(buffer)
    }

    /// # Safety
    /// The command's buffer belongs to the kernel until it answers, which may be after the deadline.
    unsafe fn call(&mut self, op: u32, command: ControlCommand, deadline: Option<Instant>) -> io::Result<()> {
        let mut bytes = [0; 80];
        bytes[..size_of::<ControlCommand>()]
            .copy_from_slice(ControlCommand { queue: u16::MAX, ..command }.as_bytes());
        self.sequence += 1;
        let entry = opcode::UringCmd80::new(Fd(self.file.as_raw_fd()), op)
            .cmd(bytes)
            .build()
            .user_data(self.sequence);
        // SAFETY: the entry names only the command's buffer, which the caller keeps until the kernel has answered.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)?;
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            let pause = Timespec::from(Duration::from_secs(1));
            // An interruption or a lack of memory passes, and the command stays queued.
            let _ = self.ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&pause));
            match self
                .ring
                .completion()
                .find(|entry| entry.user_data() == self.sequence)
                .map(|entry| entry.result())
            {
                Some(0..) => return Ok(()),
                Some(negated) => return Err(io::Error::from_raw_os_error(-negated)),
                None => {}
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}

impl Drop for Control {
    /// A command that has timed out keeps the file open.
    fn drop(&mut self) {
        let _ = flock(&self.file, FlockOperation::Unlock);
    }
}
