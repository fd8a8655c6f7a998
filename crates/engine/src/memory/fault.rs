//! Survives a VM whose memory disappears.
//!
//! Touching a mapping past the end of its file, or a huge page that the system cannot supply, raises
//! SIGBUS, which would end every other client's service too. Here the mapping turns into zeroes instead,
//! and is marked as lost. The disk must never take those zeroes for data, so the kernel is given another
//! mapping of the same memory, and whoever copies from this one looks at the mark afterwards.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{mem, ptr};

/// Each has a second mapping for the kernel, so this is half of what Linux allows a process by default. More are refused.
const MAX_MAPPINGS: usize = 16_384;

struct GuardSlot {
    start: AtomicUsize,
    end: AtomicUsize,
    lost: AtomicBool,
}

static SLOTS: [GuardSlot; MAX_MAPPINGS] = [const {
    GuardSlot { start: AtomicUsize::new(0), end: AtomicUsize::new(0), lost: AtomicBool::new(false) }
}; MAX_MAPPINGS];
static LOSSES: AtomicUsize = AtomicUsize::new(0);
static EARLIER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

/// Covers a mapping until it is dropped, which must happen before the mapping goes.
pub(super) struct FaultGuard(&'static GuardSlot);

impl FaultGuard {
    pub(super) fn new(addresses: Range<usize>) -> Option<Self> {
        EARLIER_HANDLER.get_or_init(install);
        let slot = SLOTS
            .iter()
            .find(|slot| slot.start.compare_exchange(0, addresses.start, SeqCst, SeqCst).is_ok())?;
        slot.lost.store(false, SeqCst);
        slot.end.store(addresses.end, SeqCst);
        Some(Self(slot))
    }

    pub(super) fn is_lost(&self) -> bool {
        self.0.lost.load(SeqCst)
    }
}

impl Drop for FaultGuard {
    fn drop(&mut self) {
        self.0.end.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

/// How many mappings have been lost so far.
pub(crate) fn losses() -> usize {
    LOSSES.load(SeqCst)
}

fn install() -> libc::sigaction {
    // SAFETY: zeroes are a valid `sigaction`, and this function owns both for the call.
    unsafe {
        let (mut ours, mut earlier): (libc::sigaction, libc::sigaction) = mem::zeroed();
        ours.sa_sigaction = on_bus_error as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &ours, &mut earlier);
        earlier
    }
}

/// On return the access is tried again: on zeroes, or under the earlier handler if the fault is not a VM's.
extern "C" fn on_bus_error(_: libc::c_int, details: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the kernel lends the details for the call.
    let address = unsafe { (*details).si_addr() }.addr();
    for slot in &SLOTS {
        let (start, end) = (slot.start.load(SeqCst), slot.end.load(SeqCst));
        // Another thread may have given the slot to another mapping between the two loads.
        if start == 0 || !(start..end).contains(&address) || slot.start.load(SeqCst) != start {
            continue;
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the interrupted code keeps the mapping alive, and expects any contents in it.
        if unsafe { libc::mmap(start as *mut _, end - start, access, flags, -1, 0) } != libc::MAP_FAILED {
            slot.lost.store(true, SeqCst);
            LOSSES.fetch_add(1, SeqCst);
            return;
        }
    }
    if let Some(earlier) = EARLIER_HANDLER.get() {
        // SAFETY: the static owns the action for good.
        unsafe { libc::sigaction(libc::SIGBUS, earlier, ptr::null_mut()) };
    }
}
