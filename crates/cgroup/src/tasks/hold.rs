//! Holds processes still, in ways that end by themselves if iofair is killed.
//!
//! The first choice is `ptrace`: the kernel lets go when the tracer dies, and unlike `SIGSTOP` it is not
//! reported to the process's parent, so shells do not take it for job control. Where that is forbidden,
//! a process is stopped behind a [`DeadManSwitch`].

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::marker::PhantomData;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::process::{has_pending, threads};

/// A held process is let go for a moment when one of these waits for it.
const URGENT_SIGNALS: [i32; 5] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGTSTP];
const SIGNAL_CHECK: Duration = Duration::from_millis(100);

struct Thread {
    process: i32,
    /// Once it has stopped: the signal that it was about to take, or 0.
    stopped_with: Option<i32>,
}

/// Must be used from one thread, which the kernel knows as the tracer.
pub struct Holder {
    held: BTreeSet<i32>,
    /// Those of released processes stay here until they have stopped: only then can they be let go.
    traced: BTreeMap<i32, Thread>,
    stopped: BTreeMap<i32, DeadManSwitch>,
    checked_signals: Instant,
    _one_thread: PhantomData<*const ()>,
}

impl Default for Holder {
    fn default() -> Holder {
        Holder {
            held: BTreeSet::new(),
            traced: BTreeMap::new(),
            stopped: BTreeMap::new(),
            checked_signals: Instant::now(),
            _one_thread: PhantomData,
        }
    }
}

impl Holder {
    /// Holds exactly these processes. Returns those that cannot be held, and why.
    pub fn hold(&mut self, mut wanted: BTreeSet<i32>) -> Vec<(i32, io::Error)> {
        if self.checked_signals.elapsed() > SIGNAL_CHECK {
            self.checked_signals = Instant::now();
            wanted.retain(|&pid| !has_pending(pid, &URGENT_SIGNALS));
        }
        self.stopped.retain(|pid, _| wanted.contains(pid));
        let new: Vec<_> = wanted.difference(&self.held).copied().collect();
        self.held = wanted;
        self.let_go();
        new.into_iter().filter_map(|pid| Some((pid, self.seize(pid).err()?))).collect()
    }

    pub fn held(&self) -> &BTreeSet<i32> {
        &self.held
    }

    /// Whether a stop of this process is our own doing.
    pub fn has_stopped(&self, pid: i32) -> bool {
        self.stopped.contains_key(&pid)
    }

    /// Whether a thread is on its way to a stop that it must be released from.
    pub fn is_releasing(&self) -> bool {
        self.traced.values().any(|thread| !self.held.contains(&thread.process))
    }

    /// Collects what happened to the threads we trace, and returns the wait statuses that are about this
    /// thread's own children.
    pub fn reap(&mut self) -> Vec<(i32, i32)> {
        let mut others = Vec::new();
        loop {
            let mut status = 0;
            let flags = libc::WNOHANG | libc::WUNTRACED | libc::__WALL | libc::__WNOTHREAD;
            // SAFETY: `status` is ours and outlives the call.
            let id = unsafe { libc::waitpid(-1, &mut status, flags) };
            if id <= 0 {
                break;
            }
            if !libc::WIFSTOPPED(status) {
                self.traced.remove(&id);
                others.push((id, status));
                continue;
            }
            let is_event = status >> 16 != 0;
            let signal = if is_event { 0 } else { libc::WSTOPSIG(status) };
            match self.traced.get_mut(&id) {
                Some(thread) => {
                    finish_cut_read(id);
                    thread.stopped_with = Some(signal);
                }
                // A thread that calls exec takes over the number of its process.
                None if trace(libc::PTRACE_DETACH as _, id, 0, signal as usize).is_ok() => {}
                None => others.push((id, status)),
            }
        }
        self.let_go();
        others
    }

    fn seize(&mut self, process: i32) -> io::Result<()> {
        let mut refused = false;
        for id in threads(process) {
            if self.traced.contains_key(&id) {
                continue;
            }
            match trace(libc::PTRACE_SEIZE as _, id, 0, 0) {
                Ok(_) => {
                    self.traced.insert(id, Thread { process, stopped_with: None });
                    let _ = trace(libc::PTRACE_INTERRUPT as _, id, 0, 0);
                }
                Err(error) => refused |= error.raw_os_error() != Some(libc::ESRCH),
            }
        }
        // A thread that has exited refuses too, so one success shows that tracing is allowed.
        let is_traced = self.traced.values().any(|thread| thread.process == process);
        if refused && !is_traced && super::Identity::of(process).is_some_and(|it| !it.is_zombie) {
            static WARNING: std::sync::Once = std::sync::Once::new();
            WARNING.call_once(|| {
                log::warn!("ptrace is refused, so tasks are held with SIGSTOP; give dd iflag=fullblock, as a stop can cut a read short");
            });
            self.stopped.insert(process, DeadManSwitch::stop(process)?);
        }
        Ok(())
    }

    fn let_go(&mut self) {
        self.traced.retain(|&id, thread| match thread.stopped_with {
            _ if self.held.contains(&thread.process) => true,
            Some(signal) => {
                // This fails only if it was killed meanwhile, which `reap` will hear of.
                let _ = trace(libc::PTRACE_DETACH as _, id, 0, signal as usize);
                false
            }
            None => std::path::Path::new(&format!("/proc/{}/task/{id}", thread.process)).exists(),
        });
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.hold(BTreeSet::new());
    }
}

fn trace(request: libc::c_long, id: i32, address: usize, data: usize) -> io::Result<()> {
    // SAFETY: every caller passes plain numbers, or the address of its own value of the size that the
    // request fills or reads, which outlives the call.
    match unsafe { libc::syscall(libc::SYS_ptrace, request, id as libc::c_long, address, data) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Any stop cuts a read of `/dev/zero` or `/dev/urandom` short, and `dd count=N` would then write less
/// than it was asked to. Such a read consumes nothing, so the thread is made to repeat it.
#[cfg(target_arch = "x86_64")]
fn finish_cut_read(id: i32) {
    use std::os::unix::fs::{FileTypeExt, MetadataExt};
    /// The kernel's own code for "make this call again".
    const RESTART: i64 = -513;
    const CODE_SEGMENT_64: u64 = 0x33;
    /// One read never returns more than this.
    const MAX_READ_BYTES: u64 = 0x7fff_f000;

    // SAFETY: the struct is plain integers, for which zero is valid.
    let mut registers: libc::user_regs_struct = unsafe { std::mem::zeroed() };
    if trace(libc::PTRACE_GETREGS as _, id, 0, &raw mut registers as usize).is_err() {
        return;
    }
    let is_read = registers.cs == CODE_SEGMENT_64 && registers.orig_rax == libc::SYS_read as u64;
    let is_endless = |file: std::fs::Metadata| {
        let device = (libc::major(file.rdev()), libc::minor(file.rdev()));
        file.file_type().is_char_device() && matches!(device, (1, 5 | 8 | 9))
    };
    if is_read
        && (1..registers.rdx.min(MAX_READ_BYTES)).contains(&registers.rax)
        && std::fs::metadata(format!("/proc/{id}/fd/{}", registers.rdi as u32)).is_ok_and(is_endless)
    {
        registers.rax = RESTART as u64;
        let _ = trace(libc::PTRACE_SETREGS as _, id, 0, &raw const registers as usize);
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn finish_cut_read(_: i32) {}

/// A stopped process, which gets `SIGCONT` from the kernel when this is dropped or iofair dies.
///
/// Each end of a socket pair is set to signal the process when its peer closes.
struct DeadManSwitch {
    _ends: [UnixStream; 2],
}

impl DeadManSwitch {
    fn stop(pid: i32) -> io::Result<DeadManSwitch> {
        const F_SETSIG: i32 = 10;
        let ends: [UnixStream; 2] = UnixStream::pair()?.into();
        for end in &ends {
            for (command, value) in
                [(libc::F_SETOWN, pid), (F_SETSIG, libc::SIGCONT), (libc::F_SETFL, libc::O_ASYNC)]
            {
                // SAFETY: these commands take a number, and `end` owns the descriptor.
                if unsafe { libc::fcntl(end.as_raw_fd(), command, value) } != 0 {
                    return Err(io::Error::last_os_error());
                }
            }
        }
        let pid = rustix::process::Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidInput)?;
        rustix::process::kill_process(pid, rustix::process::Signal::STOP)?;
        Ok(DeadManSwitch { _ends: ends })
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Child, Command};

    use super::*;

    fn reaches(child: &Child, states: &str) -> bool {
        (0..5000).any(|_| {
            std::thread::sleep(Duration::from_millis(2));
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", child.id())).unwrap();
            stat.rsplit_once(") ").unwrap().1.starts_with(|state| states.contains(state))
        })
    }

    #[test]
    fn the_kernel_resumes_a_stopped_process_when_the_switch_closes() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let switch = DeadManSwitch::stop(child.id() as i32).unwrap();
        let stopped = reaches(&child, "T");
        drop(switch);
        let resumed = reaches(&child, "S");
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(stopped && resumed);
    }

    #[test]
    fn a_held_process_goes_on_when_released() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let mut holder = Holder::default();
        assert!(holder.hold([child.id() as i32].into()).is_empty());
        let stopped = reaches(&child, "tT");
        holder.hold(BTreeSet::new());
        holder.reap();
        let resumed = reaches(&child, "S");
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(stopped && resumed && !holder.is_releasing());
    }
}
