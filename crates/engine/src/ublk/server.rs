//! Serves the requests of one disk's block devices.
//!
//! Each tag is with the kernel, which fills its buffer when a write comes, or with us. One command both
//! answers a tag's request and waits for its next.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use iofair_sched::Instant;
use rustix::io::Errno;
use slab::Slab;

use super::abi::{self, IoCommand, IoDescriptor};
use super::{BUFFER_BYTES, DEPTH};
use crate::Layout;
use crate::client::{Client, Connection, TicketGuard};
use crate::driver::{Driver, Outcome, Queues, Token};
use crate::front::{Chosen, FrontEnd, SECTOR_BYTES, Terms, Turn};
use crate::memory::{Lease, Region, Span};
use crate::request::{Failure, Finished, Front, Kind, Request};

struct ServedDevice {
    terms: Terms,
    file: File,
    descriptors: Span,
    buffers: Span,
    /// By tag: how much its request moves.
    moved: [i32; DEPTH],
    with_kernel: usize,
    under_way: usize,
    /// Its volume is going. Further requests are left for our successor.
    parked: bool,
    /// Its buffers may be taking up memory.
    touched: bool,
}

#[derive(Default)]
pub(crate) struct Server {
    devices: Slab<ServedDevice>,
    /// Owners whose requests have come.
    arrived: Vec<usize>,
    touched: bool,
}

impl Queues for Server {}

impl FrontEnd for Server {
    /// Takes on the sizes before the kernel does.
    fn configure(&mut self, _: &Layout, turn: &mut Turn) {
        for (_, ServedDevice { terms, .. }) in self.devices.iter_mut().filter(|(_, device)| !device.parked) {
            terms.size = turn.path.volumes.keys.get(&terms.name).map_or(0, |&key| turn.path.image(key).size);
        }
    }

    fn adopt(
        &mut self,
        connection: Connection,
        volume: usize,
        ticket_guard: TicketGuard,
        turn: &mut Turn,
    ) -> io::Result<()> {
        let Connection::Ublk(file) = connection else { unreachable!("it is of another kind") };
        if !turn.driver.takes_commands() {
            return Err(io::Error::other("its disk runs without io_uring"));
        }
        // The kernel insists on exactly this length.
        let descriptor_bytes =
            (DEPTH * size_of::<IoDescriptor>()).next_multiple_of(rustix::param::page_size());
        let key = self.devices.insert(ServedDevice {
            terms: Terms::new(&ticket_guard.ticket.volume, volume, turn.path),
            descriptors: Region::of_file(&file, descriptor_bytes, false)?,
            file,
            buffers: Region::anonymous(DEPTH * BUFFER_BYTES)?,
            moved: [0; DEPTH],
            with_kernel: 0,
            under_way: 0,
            parked: false,
            touched: false,
        });
        for tag in 0..DEPTH {
            self.devices[key].give_back(abi::FETCH, key * DEPTH + tag, 0, turn.driver);
        }
        Ok(())
    }

    fn on_event(&mut self, owner: usize, outcome: Outcome) {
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

    fn advance(&mut self, turn: &mut Turn) {
        while let Some(Finished { owner, result, .. }) = turn.path.pop_finished(Front::Ublk) {
            let answer = match result {
                Ok(_) => Some(self.devices[owner / DEPTH].moved[owner % DEPTH]),
                Err(Failure::Cancelled) => None,
                Err(Failure::NoSpace) => Some(-libc::ENOSPC),
                Err(Failure::Unsupported) => Some(-libc::EOPNOTSUPP),
                Err(Failure::Io) => Some(-libc::EIO),
            };
            self.finish(owner, answer, turn.driver);
        }
        for index in 0..self.arrived.len() {
            let owner = self.arrived[index];
            match self.devices[owner / DEPTH].decode(owner, turn.now) {
                Ok(request) => turn.path.submit(turn.now, request),
                Err(answer) => self.finish(owner, answer, turn.driver),
            }
        }
        self.arrived.clear();
    }

    /// A device counts as one, until it is parked and has nothing under way.
    fn connections(&self, volume: usize) -> usize {
        let counts =
            |device: &ServedDevice| device.terms.volume == volume && (!device.parked || device.under_way > 0);
        self.devices.iter().filter(|(_, device)| counts(device)).count()
    }

    fn wind_down(&mut self, chosen: &Chosen) {
        self.devices
            .iter_mut()
            .for_each(|(_, device)| device.parked |= chosen.has(device.terms.volume, None));
    }

    /// Leaves the queued requests to our successor too.
    fn disconnect(&mut self, chosen: &Chosen, turn: &mut Turn) {
        turn.path
            .cancel(turn.now, |request| request.front == Front::Ublk && chosen.has(request.volume, None));
    }

    fn suspend(&mut self) {
        self.devices.iter_mut().for_each(|(_, device)| device.parked = true);
    }

    /// A device is tied to its thread. When that has ended, the kernel keeps its requests for the next one.
    fn hand_over(&mut self) -> Vec<Client> {
        Vec::new()
    }

    fn can_shrink(&self) -> bool {
        self.touched
    }

    fn shrink(&mut self, driver: &mut Driver) {
        // Then no idle device's buffer holds anything. The kernel has copied out every read, and it copies in a
        // write only while the driver waits, which then reports it.
        if !driver.is_settled() {
            return;
        }
        for (_, device) in
            self.devices.iter_mut().filter(|(_, device)| device.touched && device.under_way == 0)
        {
            device.buffers.release();
            device.touched = false;
        }
        self.touched = self.devices.iter().any(|(_, device)| device.touched);
    }
}

impl Server {
    /// Without an answer, the kernel gives the request to our successor.
    fn finish(&mut self, owner: usize, answer: Option<i32>, driver: &mut Driver) {
        let device = &mut self.devices[owner / DEPTH];
        device.under_way -= 1;
        if let Some(result) = answer {
            device.give_back(abi::COMMIT_AND_FETCH, owner, result, driver);
        }
        self.drop_if_over(owner / DEPTH);
    }

    fn drop_if_over(&mut self, key: usize) {
        if self.devices[key].with_kernel + self.devices[key].under_way == 0 {
            self.devices.remove(key);
        }
    }
}

impl ServedDevice {
    /// Fails with the answer, if the request gets one.
    fn decode(&mut self, owner: usize, now: Instant) -> Result<Request, Option<i32>> {
        if self.parked {
            return Err(None);
        }
        let IoDescriptor { op_and_flags, sectors, start_sector, .. } =
            self.descriptors.load(owner % DEPTH * size_of::<IoDescriptor>());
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
        self.moved[owner % DEPTH] = moved as i32;
        let memory = Lease::Whole(self.buffer(owner).part(0, moved as usize));
        let request =
            Request::new((Front::Ublk, owner), self.terms.volume, kind, offset..offset + len, memory, now);
        Ok(Request { fua: op_and_flags & abi::FLAG_FUA != 0, ..request })
    }

    fn buffer(&self, owner: usize) -> Span {
        self.buffers.part(owner % DEPTH * BUFFER_BYTES, BUFFER_BYTES)
    }

    fn give_back(&mut self, op: u32, owner: usize, result: i32, driver: &mut Driver) {
        let (token, buffer) = (Token::Front(Front::Ublk, owner), self.buffer(owner));
        let command =
            IoCommand { queue: 0, tag: (owner % DEPTH) as u16, result, address: buffer.address() as u64 };
        self.with_kernel += 1;
        // SAFETY: the command names only the buffer, which is as large as the device's largest request. The driver keeps it
        // until the command ends.
        unsafe { driver.start_command(token, self.file.as_fd(), op, zerocopy::transmute!(command), buffer) };
    }
}
