//! Takes signals in turn with the rest of the work, so that none is lost.

use std::fs::File;
use std::io::{self, Read};
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};

use iofair_cgroup::FINAL_SIGNALS;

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

pub struct Signal {
    pub number: i32,
    /// The terminal sends to the whole process group.
    pub is_from_terminal: bool,
}

fn set_of(signals: impl IntoIterator<Item = i32>) -> libc::sigset_t {
    // SAFETY: the set is ours and outlives the calls, and zero is a valid set.
    unsafe {
        let mut set = std::mem::zeroed();
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        set
    }
}

/// Its descriptor is readable while a signal waits.
pub struct Signals {
    queue: File,
}

impl Signals {
    /// Takes every signal that is meant for a command. Call it before any thread is started.
    pub fn take() -> io::Result<Signals> {
        let taken = || TAKEN.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
        Signals::start(&set_of(taken()), &set_of(taken()), 0)
    }

    /// Takes those that stop or reload the daemon. A service manager and a terminal send them to all of its
    /// processes, and only the supervisor listens.
    pub fn take_for_daemon() -> io::Result<Signals> {
        let heard = [libc::SIGHUP, libc::SIGINT, libc::SIGTERM];
        // A write past `ulimit -f` must fail for its client, not kill the process.
        Signals::start(&set_of(heard.into_iter().chain([libc::SIGXFSZ])), &set_of(heard), 0)
    }

    /// Hears only of children's ends, and is deaf to whatever else is sent to the job.
    pub fn take_children() -> io::Result<Signals> {
        // Each stop of a traced thread would be a signal too.
        Signals::start(&set_of(1..=libc::SIGRTMAX()), &set_of([libc::SIGCHLD]), libc::SA_NOCLDSTOP)
    }

    fn start(blocked: &libc::sigset_t, heard: &libc::sigset_t, child_flags: i32) -> io::Result<Signals> {
        // SAFETY: the sets and actions are ours, valid when zeroed, and outlive the calls. The new descriptor
        // is nobody else's.
        unsafe {
            libc::pthread_sigmask(libc::SIG_BLOCK, blocked, std::ptr::null_mut());
            // If SIGCHLD were ignored, the kernel would throw the exit status away.
            let action = libc::sigaction { sa_flags: child_flags, ..std::mem::zeroed() };
            libc::sigaction(libc::SIGCHLD, &action, std::ptr::null_mut());
            match libc::signalfd(-1, heard, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(Signals { queue: File::from_raw_fd(descriptor) }),
            }
        }
    }

    /// Does not wait.
    pub fn next(&self) -> Option<Signal> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        (&self.queue).read_exact(&mut info).ok()?;
        let field = |at: usize| info[at..].first_chunk().map_or(0, |bytes| i32::from_ne_bytes(*bytes));
        let number = field(offset_of!(libc::signalfd_siginfo, ssi_signo));
        // A hangup goes to the session's leader alone.
        let leads = || rustix::process::getsid(None) == Ok(rustix::process::getpid());
        let is_from_terminal = field(offset_of!(libc::signalfd_siginfo, ssi_code)) == libc::SI_KERNEL
            && number != libc::SIGALRM
            && !(matches!(number, libc::SIGHUP | libc::SIGCONT) && leads());
        Some(Signal { number, is_from_terminal })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: the action is ours and outlives the call, which only reads the present one into it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

impl Signal {
    /// Whether it asks a program to end, and was not being ignored when iofair started.
    pub fn is_final(&self) -> bool {
        FINAL_SIGNALS.contains(&self.number) && !is_ignored(self.number)
    }
}

pub fn send(pid: i32, signal: i32) -> io::Result<()> {
    // SAFETY: the call takes no memory.
    if unsafe { libc::kill(pid, signal) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Has `signal`'s default effect on this process, as it had on the command: a stop, or death.
pub fn mirror(signal: i32) {
    let (only, mut mask_before) = (set_of([signal]), set_of([]));
    // SAFETY: the sets are ours and outlive the calls.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        // In this order it merges with one that is waiting already, which would stop us twice.
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, &mut mask_before);
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask_before, std::ptr::null_mut());
    }
}
