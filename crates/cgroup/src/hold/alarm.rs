//! Wakes a tracer from `waitid`, which has no timeout.
//!
//! The signal is `SIGCONT`, since that also wakes a process that somebody has stopped. A stopped tracer would
//! leave its threads frozen, and deaf to every signal but `SIGKILL`.

use std::io;
use std::time::Duration;

/// An alarm that rings just before the wait begins is missed, so it rings again until it is set anew.
const REPEAT: Duration = Duration::from_millis(1);

/// A timer of the kernel's, by its number. Any thread may set it.
pub struct Alarm(libc::c_int);

impl Alarm {
    pub fn for_this_thread() -> io::Result<Alarm> {
        extern "C" fn wake(_: i32) {}
        let mut timer = 0;
        // SAFETY: the structs are ours, valid when zeroed, and outlive the calls. The handler does nothing.
        let status = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = wake as extern "C" fn(i32) as usize;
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
