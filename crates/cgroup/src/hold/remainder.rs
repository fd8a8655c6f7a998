//! Finishes a call that was cut short by our interrupt, or by a signal that only a traced thread is woken for.
//!
//! The thread makes the missing calls itself, by the same instruction, and then gets back its registers with
//! the whole result. Its memory is never written. Nothing tells a cut call from one that is short by nature,
//! so only those calls are continued for which that does no harm.

use std::io;

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use super::calls::number::*;
use super::calls::{Call, descriptor_name, descriptor_path};
use super::tracee::{Registers, Tracee};

const INTERRUPTED: i64 = -libc::EINTR as i64;
/// The kernel's own results for "make this call again".
const RESTARTS: std::ops::RangeInclusive<i64> = -516..=-512;
/// One call never moves more than this.
const MAX_CALL_BYTES: u64 = 0x7fff_f000;
const IO_EVENT_BYTES: u64 = 32;
const MMSGHDR_BYTES: u64 = 64;

pub struct Remainder {
    tracee: Tracee,
    /// At the exit of the program's own call, with the result so far.
    saved: Registers,
    /// The program's own call is made again, so the thread needs nothing more from us once it has entered it.
    pub is_repeat: bool,
}

impl Remainder {
    /// Sets a stopped thread up to finish its call, if that may have been cut.
    pub fn begin(tracee: Tracee) -> io::Result<Option<Remainder>> {
        let saved = tracee.registers()?;
        let Some(call) = saved.call() else { return Ok(None) };
        let next = match saved.result() {
            // The descriptor has gone, whatever the result.
            INTERRUPTED => (call.number != CLOSE).then_some(call),
            done @ 0.. => rest(tracee, call, done as u64),
            _ => None,
        };
        let Some(next) = next else { return Ok(None) };
        // If we died now, the program would take a part's result for the whole, and send data twice.
        tracee.set_dies_with_us(next != call)?;
        tracee.set_registers(&saved.before(&next))?;
        Ok(Some(Remainder { tracee, saved, is_repeat: next == call }))
    }

    /// At the exit of a call that was made for it. Returns itself if another has been set up.
    pub fn go_on(mut self) -> io::Result<Option<Remainder>> {
        let (result, done) = (self.tracee.registers()?.result(), self.saved.result());
        self.saved = self.saved.with_result(done + result.max(0));
        let is_cut = result > 0 || result == INTERRUPTED || RESTARTS.contains(&result);
        let call = self.saved.call().filter(|_| is_cut);
        match call.and_then(|call| rest(self.tracee, call, self.saved.result() as u64)) {
            Some(next) => self.tracee.set_registers(&self.saved.before(&next)).map(|()| Some(self)),
            None => self.end().map(|()| None),
        }
    }

    /// Returns from the program's call with what has been done, as a real signal must make it.
    pub fn end(self) -> io::Result<()> {
        self.tracee.set_registers(&self.saved)?;
        self.tracee.set_dies_with_us(false)
    }
}

/// The next call towards what `call` would have done, now that its result is `done`.
fn rest(tracee: Tracee, call: Call, done: u64) -> Option<Call> {
    let Call { number, arguments: [a, b, c, d, e, f] } = call;
    let make = |number, arguments| Some(Call { number, arguments });
    if number == IO_URING_ENTER {
        // It reports what it has submitted, and not that its wait was cut.
        let has_waited = done == u64::from(b as u32) && c as u32 > 0 && d & 1 == 1;
        return make(number, [a, 0, c, d, e, f]).filter(|_| has_waited);
    }
    if done == 0 {
        return None;
    }
    let left = |length: u64| length.min(MAX_CALL_BYTES).checked_sub(done).filter(|left| *left > 0);
    let has = |flags: u64, wanted: i32| flags & wanted as u64 != 0;
    let buffer = || match number {
        READ | PREAD | WRITE | PWRITE | SENDTO | RECVFROM => Some((b.wrapping_add(done), left(c)?)),
        SENDMSG | RECVMSG => message_part(tracee, b, done),
        _ => vector_part(tracee, b, c, done),
    };
    let position = match number {
        PREADV2 | PWRITEV2 if f as u32 != 0 => return None,
        PREAD | PWRITE | PREADV | PWRITEV | PREADV2 | PWRITEV2 => (d as i64 >= 0).then(|| d + done),
        _ => None,
    };
    let transfer = |plain, placed, (address, length)| {
        make(position.map_or(plain, |_| placed), [a, address, length, position.unwrap_or(0), 0, 0])
    };
    let flags = if matches!(number, SENDMSG | RECVMSG) { c } else { d };
    match number {
        GETRANDOM => left(b).map(|_| call),
        READ | PREAD | READV | PREADV | PREADV2 => {
            let buffer = buffer()?;
            let fields = StatxFlags::TYPE | StatxFlags::SIZE;
            let file = statx(CWD, descriptor_path(tracee.0, a), AtFlags::STATX_DONT_SYNC, fields).ok()?;
            match (FileType::from_raw_mode(file.stx_mode.into()), file.stx_rdev_major, file.stx_rdev_minor) {
                // zero, full, random and urandom: reading them uses nothing up.
                (FileType::CharacterDevice, 1, 5 | 7 | 8 | 9) => Some(call),
                // Only a file server cuts these, and its filesystem has no device.
                (FileType::RegularFile, ..) if file.stx_dev_major == 0 && file.stx_size > done => {
                    transfer(READ, PREAD, buffer)
                }
                _ => None,
            }
        }
        WRITE | PWRITE | WRITEV | PWRITEV | PWRITEV2 => transfer(WRITE, PWRITE, buffer()?),
        SENDTO | SENDMSG if !has(flags, libc::MSG_ZEROCOPY | libc::MSG_FASTOPEN) => {
            let (address, length) = buffer()?;
            make(SENDTO, [a, address, length, flags | libc::MSG_NOSIGNAL as u64, 0, 0])
        }
        RECVFROM | RECVMSG if has(flags, libc::MSG_WAITALL) && is_stream(tracee, a) => {
            let (address, length) = buffer()?;
            // A plain receive would drop the descriptors that come with later data.
            let wants_control = number == RECVMSG && tracee.peek(b.wrapping_add(32))? != 0;
            let next = make(RECVFROM, [a, address, length, flags, 0, 0]).filter(|_| !wants_control);
            if has(flags, libc::MSG_PEEK) { Some(call) } else { next }
        }
        SENDMMSG | RECVMMSG => {
            let (count, next) = (left((c as u32).min(1024).into())?, b.wrapping_add(done * MMSGHDR_BYTES));
            let last = next.wrapping_sub(MMSGHDR_BYTES);
            let last_bytes = tracee.peek(last.wrapping_add(56))? as u32;
            let is_safe = if number == SENDMMSG {
                message_part(tracee, last, last_bytes.into()).is_none()
            } else {
                e == 0
            };
            let no_wait = if has(flags, libc::MSG_WAITFORONE) { libc::MSG_DONTWAIT } else { 0 };
            make(number, [a, next, count, flags | no_wait as u64, e, f]).filter(|_| is_safe)
        }
        // Into a pipe it ends when the pipe is full, and the thread itself may be the reader.
        SENDFILE if !is_pipe(tracee, a) => make(number, [a, b, c, left(d)?, e, f]),
        SPLICE if !is_pipe(tracee, c) => {
            make(number, [a, b, c, d, left(e)?, f | u64::from(libc::SPLICE_F_NONBLOCK)])
        }
        COPY_FILE_RANGE => make(number, [a, b, c, d, left(e)?, f]),
        IO_GETEVENTS | IO_PGETEVENTS => {
            make(number, [a, left(b)?, left(c)?, d.wrapping_add(done * IO_EVENT_BYTES), e, f])
        }
        _ => None,
    }
}

/// The address and length of the first piece of a vector of buffers that lies after `done` bytes.
fn vector_part(tracee: Tracee, vector: u64, count: u64, done: u64) -> Option<(u64, u64)> {
    let mut skipped = done;
    for entry in (0..count.min(1024)).map(|index| vector.wrapping_add(16 * index)) {
        let length = tracee.peek(entry.wrapping_add(8))?;
        if skipped < length {
            let part = (tracee.peek(entry)?.wrapping_add(skipped), length - skipped);
            return Some(part).filter(|_| done < MAX_CALL_BYTES);
        }
        skipped -= length;
    }
    None
}

fn message_part(tracee: Tracee, header: u64, done: u64) -> Option<(u64, u64)> {
    vector_part(tracee, tracee.peek(header.wrapping_add(16))?, tracee.peek(header.wrapping_add(24))?, done)
}

fn is_pipe(tracee: Tracee, descriptor: u64) -> bool {
    let file = statx(CWD, descriptor_path(tracee.0, descriptor), AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE);
    file.map_or(true, |file| FileType::from_raw_mode(file.stx_mode.into()) == FileType::Fifo)
}

/// On any other socket, a second receive would join two messages.
fn is_stream(tracee: Tracee, descriptor: u64) -> bool {
    let mut name = [0_u8; 32];
    descriptor_name(tracee.0, descriptor).starts_with("socket:")
        && rustix::fs::getxattr(descriptor_path(tracee.0, descriptor), "system.sockprotoname", &mut name)
            .is_ok()
        && [&b"TCP"[..], b"MPTCP", b"UNIX-STREAM"].iter().any(|kind| name.starts_with(kind))
}
