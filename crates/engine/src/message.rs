//! What other threads ask of a disk's thread, and what it answers.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::backing::OrderQueue;
use crate::cache::{CachePlans, Edit, FileNumbers, ParkedCache};
use crate::client::{Client, Connection, TicketGuard};
use crate::mailbox::Mailbox;
use crate::path::{EngineTask, Held, VolumeKnowledge};
use crate::trace::Tracer;
use crate::wait_timer::WaitTimer;
use crate::{DiskStats, Error, Layout};

/// How long the clients of a volume that goes away have to get their answers. Then they are cut off.
pub(crate) const RELOAD_GRACE: Duration = Duration::from_millis(800);
/// For a volume's cache to be written out and its writes to end, before a snapshot or a move; and for its growth.
pub(crate) const HOLD_PATIENCE: Duration = Duration::from_secs(60);

/// How other threads reach one disk's thread, and see how long it has waited.
#[derive(Clone)]
pub(crate) struct DiskContact {
    pub mailbox: Mailbox<Message>,
    pub wait_timer: Arc<WaitTimer>,
}

pub(crate) enum Message {
    /// The layout has only the volumes with a part on this disk, and all that it still serves.
    Configure {
        layout: Layout,
        caches: CachePlans,
        other_queues: BTreeMap<String, Arc<OrderQueue>>,
        inherited: Option<Knowledge>,
        done: SyncSender<Result<(), Error>>,
    },
    /// Serves a client. A failure is logged, unless there is a way to answer.
    Adopt(Connection, TicketGuard, Option<SyncSender<io::Result<()>>>),
    /// Winds down the clients with these tickets.
    Evict(BTreeSet<u64>),
    /// Answered, once the volumes are gone, with those that are known to have lost writes.
    Retire {
        volumes: Vec<String>,
        grace: Duration,
        done: SyncSender<Vec<String>>,
    },
    /// For the way out: drops all caps, and drains the caches.
    LiftLimits,
    /// Answered once the volume's cache is written out and none of these requests is under way. They wait until
    /// `Release`.
    Hold {
        volume: String,
        held: Held,
        done: SyncSender<()>,
    },
    /// Answered with whether a `Hold` keeps any of the volume's requests waiting.
    IsWaiting {
        volume: String,
        answer: SyncSender<bool>,
    },
    Release(String),
    /// Runs a task on the volume of this name.
    Run(String, EngineTask),
    /// The engine's own thread begins or ends a change to an image.
    Edit {
        file: FileNumbers,
        edit: Edit,
        has_ended: bool,
        done: SyncSender<()>,
    },
    Stats(SyncSender<DiskStats>),
    /// Answered with the disk's name and what the scheduler saves.
    Learned(SyncSender<(String, Vec<u8>)>),
    Trace(Tracer),
    /// Released once the disk has finished the commands that it holds now. Later ones go on meanwhile.
    AwaitCommands(Callback),
    /// Gives the disk no more commands until `Resume`. Answered once it has finished those that it holds.
    Pause(SyncSender<()>),
    Resume,
    /// Only when it has paused. Its clients get no more answers, as another disk may now cancel their requests.
    Suspend(SyncSender<()>),
    /// Only after `Suspend`. Answered as the thread's last act.
    HandOver(SyncSender<ParkedDisk>),
    /// Only when it has no volumes.
    Stop,
}

/// What a thread has found out about its disk.
#[derive(Serialize, Deserialize)]
pub(crate) struct Knowledge {
    #[serde(with = "serde_bytes")]
    pub learned: Vec<u8>,
    #[serde(alias = "faults")]
    pub volumes: BTreeMap<String, VolumeKnowledge>,
}

/// All that a thread has, for another to carry on with.
#[derive(Serialize, Deserialize)]
pub(crate) struct ParkedDisk {
    #[serde(rename = "last_snapshot")]
    pub last_stats: DiskStats,
    pub knowledge: Knowledge,
    pub caches: BTreeMap<String, ParkedCache>,
    pub clients: Vec<Client>,
}

/// A function that is called when the last of its clones is released. Dropping that one does not call it.
#[derive(Clone)]
pub(crate) struct Callback(Arc<Box<dyn FnOnce() + Send + Sync>>);

impl Callback {
    pub(crate) fn new(call: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self(Arc::new(Box::new(call)))
    }

    pub(crate) fn release(self) {
        Arc::into_inner(self.0).into_iter().for_each(|call| call());
    }
}
