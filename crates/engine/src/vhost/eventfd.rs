//! Signals a VM's eventfds without ever waiting.
//!
//! A write to a full eventfd blocks, and the VM can fill it or clear its `O_NONBLOCK` at any moment. The
//! kernel's own signalling never blocks, and Linux AIO offers it: an operation can signal an eventfd as it ends.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{fs, io, ptr};

use iofair_disk::descriptor_path;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

const POLL: u16 = 5;
const SIGNAL_AT_END: u32 = 1;
/// The ends of operations are cleared away this many at a time.
const BATCH: usize = 128;

thread_local! {
    static SIGNALLER: Option<Signaller> = Signaller::new()
        .inspect_err(|cause| {
            log::warn!(
                "Linux AIO is not available ({cause}), so a VM's process could stall its disk on purpose; allow \
                 io_setup, or raise fs.aio-max-nr"
            )
        })
        .ok();
}

pub(super) struct EventFd(OwnedFd);

impl EventFd {
    /// Gives anything else back. Unlike `fstat`, reading the link never waits for the file's own filesystem.
    pub(super) fn new(file: OwnedFd) -> Result<Self, OwnedFd> {
        match fs::read_link(descriptor_path(&file)) {
            Ok(name) if name.as_os_str() == "anon_inode:[eventfd]" => Ok(Self(file)),
            _ => Err(file),
        }
    }

    pub(super) fn signal(&self) {
        if SIGNALLER.with(|signaller| signaller.as_ref().is_some_and(|signaller| signaller.signal(self))) {
            return;
        }
        let mut polled = [PollFd::new(self, PollFlags::OUT)];
        let _ = rustix::io::retry_on_intr(|| poll(&mut polled, Some(&Timespec::default())));
        if polled[0].revents() == PollFlags::OUT {
            let _ = rustix::io::write(self, &1u64.to_ne_bytes());
        }
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The kernel's `struct iocb`.
#[derive(Default)]
#[repr(C)]
struct Iocb {
    unused_head: [u64; 2],
    code: u16,
    priority: i16,
    file: u32,
    events: u64,
    unused_tail: [u64; 3],
    flags: u32,
    eventfd: u32,
}

const _: () = assert!(size_of::<Iocb>() == 64);

struct Signaller {
    context: libc::c_ulong,
    /// Always writable, so that polling it ends at once.
    ready: OwnedFd,
}

impl Signaller {
    fn new() -> io::Result<Self> {
        let (ready, mut context) = (eventfd(0, EventfdFlags::CLOEXEC)?, 0);
        // SAFETY: this function owns `context` for the call.
        match unsafe { libc::syscall(libc::SYS_io_setup, BATCH, &raw mut context) } {
            0 => Ok(Self { context, ready }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn signal(&self, target: &EventFd) -> bool {
        let mut operation = Iocb {
            code: POLL,
            file: self.ready.as_raw_fd() as u32,
            events: PollFlags::OUT.bits().into(),
            flags: SIGNAL_AT_END,
            eventfd: target.0.as_raw_fd() as u32,
            ..Iocb::default()
        };
        let list = [&raw mut operation];
        // SAFETY: the kernel uses the operation only during the call.
        let submit = || unsafe { libc::syscall(libc::SYS_io_submit, self.context, list.len(), &list) } == 1;
        submit() || {
            self.make_room();
            submit()
        }
    }

    fn make_room(&self) {
        let mut ends = [[0u64; 4]; BATCH];
        let no_timeout = ptr::null::<libc::timespec>();
        // SAFETY: this function owns `ends` for the call, which waits for none of them.
        while unsafe {
            libc::syscall(libc::SYS_io_getevents, self.context, 0usize, BATCH, &raw mut ends, no_timeout)
        } > 0
        {}
    }
}

impl Drop for Signaller {
    fn drop(&mut self) {
        // SAFETY: this value owns the context, and no operation holds any memory.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.context) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(file: &EventFd) -> u64 {
        let mut bytes = [0; 8];
        rustix::io::read(file, &mut bytes).unwrap();
        u64::from_ne_bytes(bytes)
    }

    #[test]
    fn every_signal_arrives_without_a_write_even_at_a_full_eventfd() {
        let (signaller, file) = (Signaller::new().unwrap(), eventfd(0, EventfdFlags::empty()).unwrap());
        let file = EventFd::new(file).unwrap();
        assert!((0..100_000).all(|_| signaller.signal(&file)));
        assert_eq!(count(&file), 100_000);
        rustix::io::write(&file, &(u64::MAX - 1).to_ne_bytes()).unwrap();
        file.signal();
        // Only the kernel's own signalling reaches this count.
        assert_eq!(count(&file), u64::MAX);
    }
}
