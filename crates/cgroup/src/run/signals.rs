//! Takes signals in turn with the rest of the work, so that they can be passed on to the command.

use std::io;
use std::time::Duration;

const TAKEN: [i32; 16] = [
    libc::SIGABRT,
    libc::SIGPWR,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGIO,
    libc::SIGCHLD,
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGWINCH,
    libc::SIGTSTP,
    libc::SIGCONT,
];

/// Those that ask a program to end.
pub const FINAL: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

pub struct Signal {
    pub number: i32,
    /// The terminal sends to the whole process group.
    pub is_from_terminal: bool,
}

#[derive(Clone, Copy)]
pub struct Signals {
    taken: libc::sigset_t,
    mask_before: libc::sigset_t,
    on_child_before: libc::sighandler_t,
}

impl Signals {
    /// Call it before any thread is started.
    pub fn take() -> Signals {
        // SAFETY: both sets are ours and outlive the calls, and zero is a valid set.
        unsafe {
            let (mut taken, mut mask_before) = (std::mem::zeroed(), std::mem::zeroed());
            for signal in TAKEN.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
                libc::sigaddset(&mut taken, signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &taken, &mut mask_before);
            // If SIGCHLD were ignored, the kernel would throw the exit status away.
            Signals { taken, mask_before, on_child_before: libc::signal(libc::SIGCHLD, libc::SIG_DFL) }
        }
    }

    /// Puts things back as they were. Safe between fork and exec.
    pub fn give_back(&self) {
        // SAFETY: the set is ours and outlives the call; the action is "default" or "ignore".
        unsafe {
            libc::signal(libc::SIGCHLD, self.on_child_before);
            libc::pthread_sigmask(libc::SIG_SETMASK, &self.mask_before, std::ptr::null_mut());
        }
    }

    pub fn wait(&self, timeout: Duration) -> Option<Signal> {
        let timeout = libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos() as _ };
        // SAFETY: all three values are ours and outlive the call, and zero is a valid siginfo.
        let (number, info) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            (libc::sigtimedwait(&self.taken, &mut info, &timeout), info)
        };
        // A hangup goes to the session's leader alone.
        let leads = || rustix::process::getsid(None) == Ok(rustix::process::getpid());
        let is_from_terminal = info.si_code == libc::SI_KERNEL
            && number != libc::SIGALRM
            && !(matches!(number, libc::SIGHUP | libc::SIGCONT) && leads());
        (number > 0).then_some(Signal { number, is_from_terminal })
    }
}

impl Signal {
    /// Whether it asks a program to end, and was not being ignored when iofair started.
    pub fn is_final(&self) -> bool {
        // SAFETY: the action is ours and outlives the call, which only reads the present one into it.
        let handler = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(self.number, std::ptr::null(), &mut action);
            action.sa_sigaction
        };
        FINAL.contains(&self.number) && handler != libc::SIG_IGN
    }
}

pub fn send(pid: i32, signal: i32) -> io::Result<()> {
    // SAFETY: the call takes no memory.
    if unsafe { libc::kill(pid, signal) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Has `signal`'s default effect on this process, as it had on the command: a stop, or death.
pub fn mirror(signal: i32) {
    // SAFETY: the sets are ours and outlive the calls, and zero is a valid set.
    unsafe {
        let (mut only, mut mask_before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigaddset(&mut only, signal);
        libc::signal(signal, libc::SIG_DFL);
        // In this order it merges with one that is waiting already, which would stop us twice.
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, &mut mask_before);
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask_before, std::ptr::null_mut());
    }
}
