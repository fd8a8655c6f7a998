use core::time::Duration;

/// What keeps a group's requests waiting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Hold {
    /// Nothing waits.
    #[default]
    Nothing,
    /// A cap of its own.
    Cap,
    /// A cap of a group above it.
    ParentCap,
    /// The disk is full, and the group is getting its share of it.
    Share,
    /// It is held back so that another group's promise is kept.
    OtherPromise,
}

/// The stronger promise, of another group, for which a share was not kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum GaveWay {
    /// A floor.
    Floor,
    /// A latency target.
    Latency,
}

/// How a group is doing.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct GroupStatus {
    /// What has mostly held it back in the last moments.
    pub hold: Hold,
    /// Requests that waited for a cap, since the group was added.
    pub throttled_requests: u64,
    /// Time during which a cap held requests back, since the group was added.
    pub throttled_time: Duration,
    /// The part of the disk that its weight and priority entitle it to, from 0 to 1. `None` while it is not
    /// active. A higher class that wants little takes nothing from the others, so shares can add up to more than 1.
    pub share: Option<f64>,
    /// Its speed of late, as a part of what it would get with the disk to itself. `None` while it is not
    /// active.
    pub progress: Option<f64>,
    /// Whether it has lately had its share, or all that it asked for, or all that a cap allows. `None` while
    /// it is not active, or too little is known of its speed alone.
    pub share_kept: Option<bool>,
    /// Why its share is not kept, if the policy asks for that.
    pub gave_way: Option<GaveWay>,
    /// The part of its floors that the disk can meet: 1, or less when they have shrunk. `None` without a
    /// floor.
    pub floor_scale: Option<f64>,
    /// Whether 99% of its recent requests met its latency target. `None` without a target or requests.
    pub latency_met: Option<bool>,
    /// Requests that took longer than its latency target, since the group was added.
    pub late_requests: u64,
}

/// What the scheduler knows of the disk.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct DiskStatus {
    /// Dispatches that are not complete.
    pub in_flight: usize,
    /// The part of the disk's capacity in use of late, from 0 to 1.
    pub busy: f64,
    /// Groups have the disk in turns, because that is faster than mixing them.
    pub taking_turns: bool,
    /// What was learned from reads.
    pub read: Learned,
    /// What was learned from writes.
    pub write: Learned,
}

/// Estimates of what the disk can do in one direction. `None` until such traffic has been seen.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Learned {
    /// With large requests.
    pub bytes_per_second: Option<f64>,
    /// With many small random requests at once.
    pub iops: Option<f64>,
    /// Of one small random request on an otherwise idle disk.
    pub latency: Option<Duration>,
}
