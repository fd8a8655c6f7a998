//! Internal to iofair: governs processes and cgroups whose I/O the kernel carries.
//!
//! `plan` decides and touches nothing. `kernel`, `tasks` and [`hold`] read and apply. [`run`] puts them together
//! for one command, and [`govern`] for the daemon.
//!
//! iofair cannot reorder or split these requests. It moves the kernel's throttle limits by feedback, ten times a
//! second, on the topmost device of a stack, where the kernel still knows whose request it carries.
//!
//! # Shares
//!
//! A share is a part of what a group would get alone, which the kernel does not tell. It is found in three steps:
//!
//! 1. Others cannot cost a group more than the disk's time that they take, nor more than the time that it waits.
//!    While that leaves every group its share, nothing is limited.
//! 2. Once a group may be behind, the others are limited to their shares of what the full disk just did. If the
//!    group gains little or gets worse, the limits go, and are not tried again for a while.
//! 3. If it gains much, the limits are halved for a moment, which shows how much it has left to gain. They then rise
//!    as far as its share allows. Disks and loads change, so they are also lifted for a moment now and then: never
//!    for a latency target, and for a floor only if the load has changed. A limit on buffered writes takes longer to
//!    show, so it is never halved, and is lifted only to the disk's speed.
//!
//! A group that gets its usual work done, but waits much longer for it, counts as behind too. For a latency target,
//! a group that writes is taken to commit: two test reads and two flushes.
//!
//! # Buffered writes
//!
//! Write-back that waits for a limit holds up the filesystem's journal, and write-back that has none floods the disk.
//! So a writer that is slowed for another's sake is held where it dirties, and its data is sent on in small steps.
//! Only files that are seen open and written in sequence are sent on. The kernel writes the rest when it chooses.
//!
//! | Kernel | For a cap | For another group's sake |
//! |---|---|---|
//! | v2 | The kernel charges write-back to the cgroup that dirtied the data, if the `memory` controller is on. No process is touched. | Writers of large files are held. The rest is left to a kernel limit. |
//! | v1 | The kernel charges write-back to nobody, so each process is counted and held. | All writers are held. Beside a group with more claim, none may dirty much faster than the disk writes. |
//!
//! Processes in the root cgroup are held too, if they have a file open on a disk where a floor or a latency target is
//! at stake. A daemon that serves volumes never limits its own cgroup.
//!
//! # Choices and their reasons
//!
//! | Choice | Reason |
//! |---|---|
//! | Throttle limits alone, never iocost | One planner serves v1 and v2, and no setting of the device changes. |
//! | Watch mode reckons its forecast from a snapshot | A planner that ran with no effect would learn that its limits do nothing. |
//! | A thread is held with `ptrace`, at the entry of a file call | A signal or the freezer stops every thread, in the middle of any call. A seccomp notifier fails the program's calls once iofair is dead. |
//! | The daemon holds through a second process, and each hold has an end | A thread that a stopped tracer holds is deaf to signals. |
//! | Write-back is started, and never waited for | A wait takes the error that the file's owner must get. |
//! | A controller that iofair enabled may stay on afterwards | Somebody may have set limits with it since. |

mod budget;
pub mod govern;
pub mod hold;
mod kernel;
mod load;
mod plan;
mod price;
pub mod run;
mod scratch;
mod tasks;
mod traffic;
mod tree;

pub use kernel::process::{FINAL_SIGNALS, ProcessStat, SignalState, TaskIo};
pub use kernel::record::{Restored, restore, restore_killed};
pub use kernel::{
    Cgroup, Disk, Hierarchy, Stall, Version, covered_disks, every_disk, has_word, processes, subtree,
};
pub use load::Load;
pub use scratch::ScratchCgroups;
pub use tasks::{Escape, PageCounts};
pub use traffic::{Bound, DiskSample, Flow, PerFlow, Speed, Traffic};

/// The CPU time that this thread has used.
fn cpu_time() -> std::time::Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// A writer gets megabytes ahead in each millisecond that its watcher waits for a CPU. So the watcher asks
/// for a short time slice, which Linux 6.12 and later serve first, and for priority where that is allowed.
/// `thread` is 0 for this one. Safe between fork and exec.
pub fn wake_promptly(thread: i32) {
    const RESET_ON_FORK: u64 = 1;
    let nice = rustix::process::getpriority_process(None).unwrap_or(0);
    for sched_nice in [nice.min(-15), nice] {
        // SAFETY: the struct is plain integers, ours, and outlives the call, which only reads it.
        let status = unsafe {
            let size = size_of::<libc::sched_attr>() as u32;
            let attributes = libc::sched_attr {
                size,
                sched_flags: RESET_ON_FORK,
                sched_nice,
                sched_runtime: 100_000,
                ..std::mem::zeroed()
            };
            libc::syscall(libc::SYS_sched_setattr, thread, &raw const attributes, 0)
        };
        if status == 0 {
            return;
        }
    }
}
