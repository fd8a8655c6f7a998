//! One queue of a vhost-user-blk device, through libblkio. Each slot has a buffer and at most one request.

use std::mem::MaybeUninit;
use std::time::Duration;

use anyhow::{Context, ensure};
use blkio::{Blkio, Blkioq, Completion, ReqFlags};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Read,
    Write,
    Zero,
    Flush,
}

pub struct Client {
    queue: Blkioq,
    _device: Blkio,
    pub size: u64,
    buffers: *mut u8,
    slot_bytes: usize,
    busy: Vec<bool>,
    completions: Vec<MaybeUninit<Completion>>,
}

impl Client {
    pub fn connect(socket: &str, slots: usize, slot_bytes: usize, read_only: bool) -> anyhow::Result<Self> {
        let mut device = Blkio::new("virtio-blk-vhost-user")?;
        device.set_str("path", socket)?;
        device.set_bool("read-only", read_only)?;
        device.connect().with_context(|| format!("cannot connect to {socket}"))?;
        device.set_i32("queue-size", (4 * slots).next_power_of_two().try_into()?)?;
        let queue = device.start()?.queues.pop().context("no queue")?;
        let region = device.alloc_mem_region((slots * slot_bytes).next_multiple_of(4096))?;
        device.map_mem_region(&region)?;
        Ok(Self {
            queue,
            size: device.get_u64("capacity")?,
            _device: device,
            buffers: region.addr as *mut u8,
            slot_bytes,
            busy: vec![false; slots],
            completions: (0..slots).map(|_| MaybeUninit::uninit()).collect(),
        })
    }

    pub fn buffer(&mut self, slot: usize) -> &mut [u8] {
        assert!(!self.busy[slot]);
        // SAFETY: the device owns the region for as long as this value lives, and the slot has no request.
        unsafe { std::slice::from_raw_parts_mut(self.buffers.add(slot * self.slot_bytes), self.slot_bytes) }
    }

    pub fn start(&mut self, slot: usize, op: Op, offset: u64, len: usize) {
        let (buffer, flags) = (self.buffer(slot)[..len].as_mut_ptr(), ReqFlags::empty());
        self.busy[slot] = true;
        match op {
            Op::Read => self.queue.read(offset, buffer, len, slot, flags),
            Op::Write => self.queue.write(offset, buffer, len, slot, flags),
            Op::Zero => self.queue.write_zeroes(offset, len as u64, slot, flags),
            Op::Flush => self.queue.flush(slot, flags),
        }
    }

    /// Lists the slots whose requests have finished: none, if that takes longer than `patience`.
    pub fn wait(&mut self, mut patience: Duration, finished: &mut Vec<usize>) -> anyhow::Result<()> {
        finished.clear();
        let count = match self.queue.do_io(&mut self.completions, 1, Some(&mut patience), None) {
            Err(error) if error.errno() == blkio::Errno::TIME => 0,
            count => count?,
        };
        for completion in &self.completions[..count] {
            // SAFETY: libblkio has filled in this many.
            let Completion { user_data, ret, .. } = unsafe { completion.assume_init_ref() };
            ensure!(*ret == 0, "a request failed: {}", std::io::Error::from_raw_os_error(-ret));
            self.busy[*user_data] = false;
            finished.push(*user_data);
        }
        Ok(())
    }
}
