//! What the supervisor and a worker say to each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use iofair_disk::Plan;
use iofair_engine::{Client, DecisionRecord, DiskStats, Group, Learned, Snapshot, TraceRecord};
use iofair_link::Link;
use serde::{Deserialize, Serialize};

/// What a worker is to serve.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Setup {
    /// It rises from setup to setup.
    pub number: u64,
    pub groups: Arc<Vec<Group>>,
    pub volumes: Arc<Vec<Volume>>,
    #[serde(default)]
    pub snapshots: Vec<Snapshot>,
    pub volumes_elsewhere: usize,
    /// For the disks that it does not serve yet.
    #[serde(default)]
    pub learned: Arc<Learned>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Volume {
    pub plan: Plan,
    pub group: String,
    pub cache_bytes: Option<u64>,
    pub ublk: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// With the number of the first setup that may serve it.
    Adopt(u64, Client),
    Evict(BTreeSet<u64>),
    #[serde(rename = "Snapshot")]
    Stats,
    Learned,
    /// Asks to hear when the disk has finished the commands that it holds now.
    AwaitDisk,
    /// Starts a trace if there is none, and asks for its records.
    Trace,
    /// Starts a trace if there is none, and says whether it is to have the scheduler's decisions.
    KeepDecisions(bool),
    EndTrace,
    OpenedDevices(BTreeSet<u32>),
    Change(Change),
}

/// These are carried out in turn, and may wait for the disk.
#[derive(Serialize, Deserialize)]
pub enum Change {
    /// Does all that can be undone, and waits to be told whether to go on.
    Prepare(Setup),
    Decide(bool),
    Apply(Setup),
    Regroup(u64, Arc<Vec<Group>>),
    /// Sends all that it has to its successor, and ends if that takes it.
    HandOver(Link),
    TakeOver(Link),
    Stop,
}

#[derive(Serialize, Deserialize)]
pub enum News {
    Closed(u64),
    /// `None` if a disk's thread is stuck. It follows the news of whether the disk is hung.
    #[serde(rename = "Snapshot")]
    Stats(Option<Vec<DiskStats>>),
    /// When it is asked, and before it stops.
    Learned(Learned),
    /// With the number that were lost.
    Records(Vec<TraceRecord>, u64),
    /// The same. They come before the records of the requests that they are about.
    Decisions(Vec<DecisionRecord>, u64),
    AskOpenedDevices,
    DiskAnswered,
    /// The disk is in use. It comes about twice a second for as long as that lasts.
    Busy,
    Hung(bool),
    /// All the volumes whose images have been deleted.
    Deleted(BTreeSet<String>),
    /// Why each of these volumes cannot be opened, or else why nothing can be changed.
    Prepared(Result<BTreeMap<String, String>, String>),
    /// The setup with this number is dealt with. There is no outcome if its volumes are as they were.
    Done(u64, Option<Outcome>),
    /// With its clients' tickets, and its predecessor's last counters.
    TookOver(BTreeSet<u64>, Vec<DiskStats>),
    /// Its predecessor carries on, as the disk has not finished its commands.
    Declined,
    Stopped(Result<(), String>),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    /// The size of each volume that is served.
    pub served: BTreeMap<String, u64>,
    pub failures: BTreeMap<String, String>,
    pub warnings: Vec<String>,
    /// Of the images that were created or grown, as they are now.
    pub plans: Vec<Plan>,
    /// The last counters of groups that no longer count on their disks.
    pub gone: Vec<DiskStats>,
}
