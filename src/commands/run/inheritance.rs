//! What a command must find as it was when iofair was started, though Rust's runtime and iofair change it.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

/// In the sets of signals, 1 is the lowest bit.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Inheritance {
    blocked: u64,
    ignored: u64,
    closed_streams: [bool; 3],
}

/// The kernel's `sigaction`, which starts with the handler. The C library hides its own signals.
type Action = [usize; 4];
const SET_BYTES: usize = size_of::<u64>();

static AT_START: OnceLock<Inheritance> = OnceLock::new();

// SAFETY: the loader calls each function in this section before `main`, and this one needs no runtime.
#[unsafe(link_section = ".init_array")]
#[used]
static NOTE: extern "C" fn() = note;

extern "C" fn note() {
    let (mut found, mut action) = (Inheritance::default(), Action::default());
    // SAFETY: `found` and `action` are ours, and outlive the calls that fill them.
    unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, 0_usize, &raw mut found.blocked, SET_BYTES);
        for signal in 1..=64 {
            libc::syscall(libc::SYS_rt_sigaction, signal, 0_usize, &raw mut action, SET_BYTES);
            found.ignored |= u64::from(action[0] == libc::SIG_IGN) << (signal - 1);
        }
        found.closed_streams = [0, 1, 2].map(|stream| libc::fcntl(stream, libc::F_GETFD) == -1);
    }
    let _ = AT_START.set(found);
}

impl Inheritance {
    pub fn of_this_process() -> Inheritance {
        AT_START.get().copied().unwrap_or_default()
    }

    /// Only between fork and exec.
    pub fn restore(self) {
        // SAFETY: the action and the set are ours and outlive the calls. Nothing uses the streams before the exec.
        unsafe {
            for signal in 1..=64 {
                let is_ignored = self.ignored >> (signal - 1) & 1 == 1;
                let action: Action = [if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }, 0, 0, 0];
                libc::syscall(libc::SYS_rt_sigaction, signal, &raw const action, 0_usize, SET_BYTES);
            }
            libc::syscall(
                libc::SYS_rt_sigprocmask,
                libc::SIG_SETMASK,
                &raw const self.blocked,
                0_usize,
                SET_BYTES,
            );
            for (stream, _) in (0..).zip(self.closed_streams).filter(|(_, is_closed)| *is_closed) {
                libc::close(stream);
            }
        }
    }
}
