//! Internal to iofair: governs processes and cgroups whose I/O the kernel carries.
//!
//! `plan` decides and touches nothing. `kernel`, `tasks` and [`hold`] read and apply. [`run`] puts them together
//! for one command, and [`govern`] for the daemon.

mod budget;
pub mod govern;
pub mod hold;
mod kernel;
mod load;
mod plan;
mod price;
pub mod run;
mod tasks;
mod traffic;
mod tree;

pub use kernel::record::{Restored, restore, restore_killed};
pub use kernel::{Cgroup, Disk, Hierarchy, Stall, Version, children, covered_disks, has_word, processes};
pub use load::Load;
pub use tasks::{Escape, FINAL_SIGNALS, Identity, PageCounts, SignalState, TaskIo, number_after};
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
            let wish = libc::sched_attr {
                size,
                sched_flags: RESET_ON_FORK,
                sched_nice,
                sched_runtime: 100_000,
                ..std::mem::zeroed()
            };
            libc::syscall(libc::SYS_sched_setattr, thread, &raw const wish, 0)
        };
        if status == 0 {
            return;
        }
    }
}
