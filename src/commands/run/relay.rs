//! Makes iofair and the command one job to whoever sends signals or owns the terminal.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use iofair::os::signals::{self, Signal};
use iofair_cgroup::{ProcessStat, SignalState};
use rustix::process::{Pid, getpgid, getpgrp};

/// A stopped process seems to run for a moment when a tracer lets it go, so one look is not enough.
const WAKING_LOOKS: u32 = 5;

pub struct SignalRelay {
    pub command: i32,
    /// The signal that the command is said to have stopped by.
    pub stop: Option<i32>,
    /// The kernel does not say whether a signal was sent to one process or to its whole group. So an idle
    /// process in the group, with all signals blocked, shows which were. It is another program, lest
    /// `killall iofair` reach it. It ends with its input.
    detector: Option<Child>,
    /// The signals that the last detector had, so that they were for the whole group, and that we have yet to take.
    sent_to_group: u64,
    /// It had a signal at the last check.
    was_signalled: bool,
}

impl SignalRelay {
    pub fn new(command: i32) -> SignalRelay {
        SignalRelay {
            command,
            stop: None,
            detector: start_detector(),
            sent_to_group: 0,
            was_signalled: false,
        }
    }

    fn detector(&self) -> Option<i32> {
        self.detector.as_ref().map(|child| child.id() as i32)
    }

    /// Without a detector, a signal for the group reaches the command twice.
    fn replace_detector(&mut self) {
        self.stop_detector();
        (self.detector, self.was_signalled) = (start_detector(), false);
    }

    fn stop_detector(&mut self) {
        if let Some(mut detector) = self.detector.take() {
            let _ = detector.kill().and_then(|()| detector.wait());
        }
    }

    /// A signal that was sent to the detector alone must not make a later one look like the whole group's.
    pub fn check_detector(&mut self) {
        let is_signalled = self.detector().is_some_and(|pid| pending_signals(pid) != 0);
        if std::mem::replace(&mut self.was_signalled, is_signalled) && is_signalled {
            self.replace_detector();
        }
        self.sent_to_group &= pending_signals(std::process::id() as i32);
    }

    /// Sees to it that the command gets a signal exactly once.
    pub fn pass_on(&mut self, signal: &Signal) {
        let (seen, bit) = (self.detector().map_or(0, pending_signals), 1 << (signal.number - 1));
        let is_for_group = (seen | self.sent_to_group) & bit != 0;
        self.sent_to_group = (seen | self.sent_to_group) & !bit & pending_signals(std::process::id() as i32);
        match self.own_group() {
            _ if !is_for_group && !signal.is_from_terminal => {
                drop(signals::send(self.command, signal.number))
            }
            // Without iofair it would have led this group, and so stayed in it.
            Some(group) if leads_group() => {
                let _ = signals::send(-group.as_raw_pid(), signal.number);
            }
            _ => {}
        }
        if seen & bit != 0 {
            self.replace_detector();
        }
    }

    /// The process group that the command has made for itself, as shells and `timeout` do.
    fn own_group(&self) -> Option<Pid> {
        getpgid(Pid::from_raw(self.command)).ok().filter(|group| *group != getpgrp())
    }

    /// If the command has stopped, stops too, so that the shell gets the terminal back, until either goes on.
    pub fn follow_stop(&mut self) {
        // The pacer's message may have waited while we were stopped ourselves. But a stopped process also looks held
        // or running while a tracer takes it and lets it go.
        let state = self.stop.and_then(|_| ProcessStat::of(self.command)).map(|command| command.state);
        let settled = self.stop.take_if(|_| !matches!(state, Some('t' | 'R')));
        let Some(signal) = settled.filter(|_| state == Some('T')) else { return };
        let terminal = File::open("/dev/tty").ok();
        // SAFETY: these calls take no memory, and `terminal` owns the descriptor.
        let foreground = || Pid::from_raw(unsafe { libc::tcgetpgrp(terminal.as_ref()?.as_raw_fd()) }.max(0));
        let hand_over = |group: Option<Pid>| {
            let (Some(terminal), Some(group)) = (&terminal, group) else { return false };
            // SAFETY: the call takes no memory, and `terminal` owns the descriptor until this function returns.
            foreground() == Some(getpgrp())
                && unsafe { libc::tcsetpgrp(terminal.as_raw_fd(), group.as_raw_pid()) } == 0
        };
        if matches!(signal, libc::SIGTTIN | libc::SIGTTOU) && leads_group() && hand_over(self.own_group()) {
            return drop(signals::send(-self.command, libc::SIGCONT));
        }
        let had_terminal = self.own_group().filter(|group| foreground() == Some(*group));
        // With no shell waiting, stopping would only leave its descendants without limits.
        if signal == libc::SIGSTOP && had_terminal.is_none() && foreground() != Some(getpgrp()) {
            return;
        }
        let waker = start_waker(self.command);
        signals::mirror(signal);
        if let Some(waker) = waker {
            let _ = signals::send(waker, libc::SIGKILL);
            let _ = rustix::process::waitpid(Pid::from_raw(waker), rustix::process::WaitOptions::empty());
        }
        hand_over(had_terminal);
    }
}

impl Drop for SignalRelay {
    fn drop(&mut self) {
        self.stop_detector();
    }
}

/// The signals that wait for a process, blocked or not, with signal 1 as the lowest bit.
fn pending_signals(pid: i32) -> u64 {
    SignalState::of(pid).map_or(0, |signals| signals.shared)
}

fn start_detector() -> Option<Child> {
    let mut cat = Command::new("/bin/cat");
    cat.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).current_dir("/");
    // SAFETY: between fork and exec the closure only makes a system call, on a set of its own.
    unsafe {
        cat.pre_exec(|| {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &all, std::ptr::null_mut());
            Ok(())
        });
    }
    cat.spawn().ok()
}

fn leads_group() -> bool {
    getpgrp() == rustix::process::getpid()
}

/// Starts a process that continues iofair if somebody continues or kills the command alone.
fn start_waker(command: i32) -> Option<i32> {
    let (path, parent) = (CString::new(format!("/proc/{command}/stat")).ok()?, rustix::process::getpid());
    // SAFETY: the child only makes system calls, on its copies of `path` and a stack buffer, and never returns.
    match unsafe { libc::fork() } {
        0 => {
            let mut looks = 0;
            while rustix::process::getppid() == Some(parent) {
                std::thread::sleep(std::time::Duration::from_millis(20));
                looks = if is_stopped(&path) { 0 } else { looks + 1 };
                if looks >= WAKING_LOOKS {
                    let _ = rustix::process::kill_process(parent, rustix::process::Signal::CONT);
                }
            }
            // SAFETY: the call takes no memory.
            unsafe { libc::_exit(0) }
        }
        pid => (pid > 0).then_some(pid),
    }
}

/// Allocates nothing.
fn is_stopped(stat: &CStr) -> bool {
    let mut text = [0; 128];
    let file = rustix::fs::open(stat, rustix::fs::OFlags::RDONLY, rustix::fs::Mode::empty());
    let length = file.and_then(|file| rustix::io::read(file, &mut text)).unwrap_or(0);
    let name_end = text[..length].iter().rposition(|&byte| byte == b')');
    name_end.is_some_and(|end| matches!(text.get(end + 2), Some(b'T' | b't')))
}
