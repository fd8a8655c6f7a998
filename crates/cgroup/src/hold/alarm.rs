//! Wakes a tracer from `waitid`, which has no timeout.
//!
//! The signal is `SIGCONT`, since that also wakes a process that somebody has stopped. A stopped tracer would
//! leave its threads frozen, and deaf to every signal but `SIGKILL`.

use std::cell::Cell;
use std::io;
use std::time::Duration;

/// An alarm that rings just before the wait begins is missed, so it rings again until it is set anew.
const REPEAT: Duration = Duration::from_millis(1);

thread_local! {
    /// The process that this thread traces.
    static PROCESS: Cell<i32> = const { Cell::new(0) };
}

/// Collects the traced threads that have ended, but for the first, whose end is its parent's to hear. An `exec`
/// waits for that with a lock that the tracer may be waiting for, so only a signal's handler is sure to get to it.
extern "C" fn on_ring(_: i32) {
    let flags = libc::WEXITED | libc::WNOHANG | libc::__WALL | libc::__WNOTHREAD;
    // SAFETY: `info` is ours, valid when zeroed, and outlives the calls that fill it. `errno` is this thread's.
    unsafe {
        let errno = *libc::__errno_location();
        while PROCESS.get() != 0 {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_ALL, 0, &mut info, flags | libc::WNOWAIT);
            let thread = info.si_pid();
            let is_ours = ![0, PROCESS.get()].contains(&thread) && info.si_code != libc::CLD_TRAPPED;
            if !is_ours || libc::waitid(libc::P_PID, thread as _, &mut info, flags) != 0 {
                break;
            }
        }
        *libc::__errno_location() = errno;
    }
}

/// A timer of the kernel's, by its number. Any thread may set it.
pub struct Alarm(libc::c_int);

impl Alarm {
    pub fn for_tracer_of(process: i32) -> io::Result<Alarm> {
        PROCESS.set(process);
        let mut timer = 0;
        // SAFETY: the structs are ours, valid when zeroed, and outlive the calls. The handler only makes system calls.
        let status = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_ring as extern "C" fn(i32) as usize;
            libc::sigaction(libc::SIGCONT, &action, std::ptr::null_mut());
            libc::sigaddset(&mut action.sa_mask, libc::SIGCONT);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &action.sa_mask, std::ptr::null_mut());
            let mut event: libc::sigevent = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, libc::SIGCONT);
            event.sigev_notify_thread_id = rustix::thread::gettid().as_raw_pid();
            libc::syscall(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, &raw const event, &raw mut timer)
        };
        if status == 0 { Ok(Alarm(timer)) } else { Err(io::Error::last_os_error()) }
    }

    pub fn ring_in(&self, delay: Duration) {
        let spec = |time: Duration| libc::timespec {
            tv_sec: time.as_secs() as _,
            tv_nsec: time.subsec_nanos() as _,
        };
        // Zero would switch it off.
        let times =
            libc::itimerspec { it_value: spec(delay + Duration::from_nanos(1)), it_interval: spec(REPEAT) };
        // SAFETY: `times` is ours and outlives the call, which only reads it.
        unsafe { libc::syscall(libc::SYS_timer_settime, self.0, 0, &raw const times, 0_usize) };
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: the call takes no memory, and the timer is this value's alone.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}
