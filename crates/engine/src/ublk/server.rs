//! Serves the requests of one disk's block devices.
//!
//! Each tag is with the kernel, which fills its buffer when a write comes, or with us. One command both
//! answers a tag's request and waits for its next.

use std::collections::BTreeMap;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::{io, ptr};

use iofair_sched::Instant;
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use slab::Slab;

use super::abi::{self, IoCommand, IoDescriptor};
use super::{BUFFER_BYTES, DEPTH};
use crate::driver::{Driver, Outcome, Token};
use crate::export::{SECTOR_BYTES, Terms};
use crate::memory::Region;
use crate::path::{DataPath, Finished, Front, Kind, Memory, Request};
use crate::{Failure, Layout, Volume};

/// A device that waits for its server.
pub(crate) struct Attachment {
    pub volume: Volume,
    pub(super) file: File,
}

struct Device {
    terms: Terms,
    file: File,
    descriptors: *const IoDescriptor,
    buffers: ManuallyDrop<Region>,
    /// By tag: its buffer as the data path sees it, and how much of that its request moves.
    segments: Box<[libc::iovec; DEPTH]>,
    with_kernel: usize,
    under_way: usize,
    /// Its volume is going. Further requests are left for our successor.
    parked: bool,
    /// Its buffers may be taking up memory.
    touched: bool,
}

#[derive(Default)]
pub(crate) struct Server {
    devices: Slab<Device>,
    /// Owners whose requests have come.
    arrived: Vec<usize>,
    touched: bool,
}

impl Server {
    pub(crate) fn attach(
        &mut self,
        attachment: Attachment,
        path: &DataPath,
        driver: &mut Driver,
    ) -> io::Result<()> {
        let Attachment { volume, file } = attachment;
        let key = path.volume_keys().get(&volume.name).filter(|_| driver.takes_commands());
        let terms = Terms::new(&volume, *key.ok_or(io::Error::other("its disk runs without io_uring"))?);
        let buffers = Region::new(DEPTH * BUFFER_BYTES)?;
        // SAFETY: a new mapping, which the device owns until it is dropped.
        let descriptors = unsafe {
            mmap(ptr::null_mut(), descriptor_bytes(), ProtFlags::READ, MapFlags::SHARED, &file, 0)
        }?;
        let segment = |tag| libc::iovec { iov_base: buffers.at(tag * BUFFER_BYTES).cast(), iov_len: 0 };
        let key = self.devices.insert(Device {
            terms,
            file,
            descriptors: descriptors.cast(),
            segments: Box::new(std::array::from_fn(segment)),
            buffers: ManuallyDrop::new(buffers),
            with_kernel: 0,
            under_way: 0,
            parked: false,
            touched: false,
        });
        for tag in 0..DEPTH {
            self.devices[key].hand_over(abi::FETCH, key * DEPTH + tag, 0, driver);
        }
        Ok(())
    }

    /// Takes on the layout's sizes, before the kernel does.
    pub(crate) fn configure(&mut self, layout: &Layout) {
        let sizes: BTreeMap<_, _> =
            layout.volumes.iter().map(|volume| (&volume.name, volume.image.size)).collect();
        for (_, Device { terms, .. }) in &mut self.devices {
            terms.size = sizes.get(&terms.name).copied().unwrap_or(terms.size);
        }
    }

    pub(crate) fn has_devices(&self) -> bool {
        !self.devices.is_empty()
    }

    /// A device counts as one, until it is parked and has nothing under way.
    pub(crate) fn connections(&self, volume: usize) -> usize {
        self.devices
            .iter()
            .filter(|(_, device)| device.terms.volume == volume && (!device.parked || device.under_way > 0))
            .count()
    }

    /// Lets the chosen volumes' devices answer what they have taken, and take no more.
    pub(crate) fn wind_down(&mut self, chosen: impl Fn(usize) -> bool) {
        for (_, device) in self.devices.iter_mut().filter(|(_, device)| chosen(device.terms.volume)) {
            device.parked = true;
        }
    }

    /// Leaves the queued requests of the chosen volumes to our successor too.
    pub(crate) fn disconnect(&mut self, now: Instant, chosen: impl Fn(usize) -> bool, path: &mut DataPath) {
        for (_, device) in
            self.devices.iter().filter(|(_, device)| device.under_way > 0 && chosen(device.terms.volume))
        {
            path.cancel(now, Front::Ublk, device.terms.volume, |_| true);
        }
    }

    pub(crate) fn on_tag(&mut self, owner: usize, outcome: Outcome) {
        let device = &mut self.devices[owner / DEPTH];
        device.with_kernel -= 1;
        match outcome {
            Ok(_) => {
                device.under_way += 1;
                (device.touched, self.touched) = (true, true);
                self.arrived.push(owner);
            }
            // The device is being removed.
            Err(Errno::NODEV) => {}
            Err(errno) => {
                log::error!("volume {:?}: its block device refused a command: {errno}", device.terms.name)
            }
        }
        self.drop_if_over(owner / DEPTH);
    }

    /// Answers finished requests, and passes new ones to the data path.
    pub(crate) fn advance(&mut self, now: Instant, path: &mut DataPath, driver: &mut Driver) {
        while let Some(Finished { owner, result }) = path.pop_finished(Front::Ublk) {
            let answer = match result {
                Ok(_) => Some(self.devices[owner / DEPTH].segments[owner % DEPTH].iov_len as i32),
                Err(Failure::Cancelled) => None,
                Err(Failure::NoSpace) => Some(-libc::ENOSPC),
                Err(Failure::Unsupported) => Some(-libc::EOPNOTSUPP),
                Err(Failure::Io) => Some(-libc::EIO),
            };
            self.finish(owner, answer, driver);
        }
        for index in 0..self.arrived.len() {
            let owner = self.arrived[index];
            match self.devices[owner / DEPTH].decode(owner, now) {
                // SAFETY: the device keeps the tag's segment and buffer until the request has finished.
                Ok(request) => unsafe { path.submit(now, request) },
                Err(answer) => self.finish(owner, answer, driver),
            }
        }
        self.arrived.clear();
    }

    pub(crate) fn can_shrink(&self) -> bool {
        self.touched
    }

    /// Returns the memory of idle devices' buffers to the kernel.
    pub(crate) fn shrink(&mut self, driver: &mut Driver) {
        if !driver.is_settled() {
            return;
        }
        for (_, device) in
            self.devices.iter_mut().filter(|(_, device)| device.touched && device.under_way == 0)
        {
            // SAFETY: no buffer holds anything. The kernel has copied out every read, and it copies in a write
            // only while the driver waits, which then reports it.
            unsafe { device.buffers.release(0..DEPTH * BUFFER_BYTES) };
            device.touched = false;
        }
        self.touched = self.devices.iter().any(|(_, device)| device.touched);
    }

    /// Without an answer, the kernel gives the request to our successor.
    fn finish(&mut self, owner: usize, answer: Option<i32>, driver: &mut Driver) {
        let device = &mut self.devices[owner / DEPTH];
        device.under_way -= 1;
        if let Some(result) = answer {
            device.hand_over(abi::COMMIT_AND_FETCH, owner, result, driver);
        }
        self.drop_if_over(owner / DEPTH);
    }

    fn drop_if_over(&mut self, key: usize) {
        if self.devices[key].with_kernel + self.devices[key].under_way == 0 {
            self.devices.remove(key);
        }
    }
}

impl Device {
    /// Fails with the answer, if the request gets one.
    fn decode(&mut self, owner: usize, now: Instant) -> Result<Request, Option<i32>> {
        if self.parked {
            return Err(None);
        }
        // SAFETY: the device owns the mapping, and the kernel leaves the entry alone while we have its tag.
        let IoDescriptor { op_and_flags, sectors, start_sector, .. } =
            unsafe { self.descriptors.add(owner % DEPTH).read_volatile() };
        let (offset, len) = (start_sector.saturating_mul(SECTOR_BYTES), u64::from(sectors) * SECTOR_BYTES);
        let keep_allocated = op_and_flags & abi::FLAG_NO_UNMAP != 0;
        let (kind, offset, len, moved) = match op_and_flags as u8 {
            abi::OP_READ => (Kind::Read, offset, len, len),
            abi::OP_WRITE => (Kind::Write, offset, len, len),
            abi::OP_FLUSH => (Kind::Flush, 0, 0, 0),
            abi::OP_DISCARD => (Kind::Trim, offset, len, 0),
            abi::OP_WRITE_ZEROES => (Kind::Zero { keep_allocated, fast: false }, offset, len, 0),
            _ => return Err(Some(-libc::EOPNOTSUPP)),
        };
        if !self.terms.allow(kind, offset, len)
            || moved > BUFFER_BYTES as u64
            || len == 0 && kind != Kind::Flush
        {
            return Err(Some(-libc::EIO));
        }
        let segment = &mut self.segments[owner % DEPTH];
        segment.iov_len = moved as usize;
        Ok(Request {
            front: Front::Ublk,
            owner,
            volume: self.terms.volume,
            kind,
            offset,
            len,
            memory: Memory::Scattered(std::slice::from_ref(segment)),
            fua: op_and_flags & abi::FLAG_FUA != 0,
            arrived: now,
            earlier_bytes: 0,
            last_piece: true,
        })
    }

    fn hand_over(&mut self, op: u32, owner: usize, result: i32, driver: &mut Driver) {
        let address = self.segments[owner % DEPTH].iov_base.expose_provenance() as u64;
        let command = IoCommand { queue: 0, tag: (owner % DEPTH) as u16, result, address };
        self.with_kernel += 1;
        // SAFETY: the device keeps its file and buffers for as long as the kernel has any of its tags.
        unsafe {
            driver.start_command(Token::Ublk(owner), self.file.as_raw_fd(), op, zerocopy::transmute!(command))
        };
    }
}

impl Drop for Device {
    /// A parked device's tags stay with the kernel until the process ends, so its buffers stay too.
    fn drop(&mut self) {
        // SAFETY: the device owns both mappings, and the kernel uses the buffers only for tags that it has.
        unsafe {
            let _ = munmap(self.descriptors.cast_mut().cast(), descriptor_bytes());
            if self.with_kernel == 0 {
                ManuallyDrop::drop(&mut self.buffers);
            }
        }
    }
}

/// The kernel insists on exactly this length.
fn descriptor_bytes() -> usize {
    (DEPTH * size_of::<IoDescriptor>()).next_multiple_of(rustix::param::page_size())
}
