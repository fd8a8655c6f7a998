//! Makes threads wait, and changes nothing else about them.
//!
//! A thread is held with `ptrace` at the entry of a call that does file I/O, where it has no lock that a slow
//! disk would not also leave it with. To get there it has to be interrupted once, which can cut a blocking
//! call short. So `calls` says where an interrupt is safe, and `remainder` finishes a call that was cut all
//! the same. A hold ends by itself at the time in its [`Order`], whatever becomes of the sender.

mod alarm;
mod calls;
mod remainder;
mod remote;
mod thread;
mod tracee;
mod tracer;

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::calls::{Places, is_waiting_at};
pub use self::remote::{Remote, serve};
use self::tracer::Tracer;

/// Each takes a thread of ours. Further processes are refused.
const MAX_HELD_PROCESSES: usize = 4096;
const UNREAD_REFUSALS: usize = 256;

/// How much is known of what a thread does, which decides when it may be interrupted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Evidence {
    /// Only while it waits in one of the calls that it is to be held at.
    Suspected,
    /// It has done I/O, so also while it waits in a call that can be started again.
    Counted,
    /// It did that I/O by ordinary calls, so it is not inside a long `ioctl`: also while it runs.
    Ordinary,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub thread: i32,
    pub places: Places,
    pub evidence: Evidence,
}

/// Adds threads to the hold on a process, and sets its end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub process: i32,
    pub targets: Vec<Target>,
    /// On the [`clock`].
    pub until: Duration,
    /// So much its threads may write meanwhile, and the call that passes that. It replaces the last grant.
    pub grant_bytes: u64,
}

impl Order {
    pub fn release(process: i32) -> Order {
        Order { process, targets: Vec::new(), until: Duration::ZERO, grant_bytes: 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub process: i32,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Cause {
    Traced,
    Forbidden,
    FragileCall,
    BriefChildren,
    Architecture,
    NoRoom,
}

impl Cause {
    pub fn explain(self) -> &'static str {
        match self {
            Cause::Traced => "a debugger or tracer has it",
            Cause::Forbidden => "ptrace is refused",
            Cause::FragileCall => "it is inside a call that an interrupt could spoil",
            Cause::BriefChildren => "the end of a child would interrupt its other threads",
            Cause::Architecture => "only x86-64 programs can be held safely",
            Cause::NoRoom => "iofair cannot start another thread",
        }
    }
}

/// The same in every process.
pub fn clock() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}

/// Neither method waits for a tenant.
pub trait Hold {
    fn order(&mut self, orders: Vec<Order>);
    fn refusals(&mut self) -> Vec<Refusal>;
}

/// Holds from this process, which `SIGSTOP` then cannot keep stopped. It takes over `SIGCONT`.
///
/// Dropping it lets every thread go, and waits for the calls that are being finished.
pub struct Holder {
    tracers: BTreeMap<i32, Tracer>,
    refusals: (SyncSender<Refusal>, Receiver<Refusal>),
}

impl Default for Holder {
    fn default() -> Holder {
        Holder { tracers: BTreeMap::new(), refusals: mpsc::sync_channel(UNREAD_REFUSALS) }
    }
}

impl Hold for Holder {
    fn order(&mut self, orders: Vec<Order>) {
        self.tracers.retain(|_, tracer| !tracer.has_ended());
        for order in orders {
            let process = order.process;
            let is_taken = self.tracers.get(&process).is_some_and(|tracer| tracer.take(&order));
            if is_taken || order.targets.is_empty() {
                continue;
            }
            let earlier = self.tracers.remove(&process);
            let has_room = self.tracers.len() < MAX_HELD_PROCESSES;
            match has_room.then(|| Tracer::start(order, earlier, self.refusals.0.clone())) {
                Some(Ok(tracer)) => drop(self.tracers.insert(process, tracer)),
                _ => drop(self.refusals.0.try_send(Refusal { process, cause: Cause::NoRoom })),
            }
        }
    }

    fn refusals(&mut self) -> Vec<Refusal> {
        self.refusals.1.try_iter().collect()
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        for (&process, tracer) in &self.tracers {
            tracer.take(&Order::release(process));
        }
        // Leaving in the middle of a call would change its result. The call is the only thing waited for.
        std::mem::take(&mut self.tracers).into_values().for_each(Tracer::join);
    }
}
