use core::num::NonZeroU64;
use core::time::Duration;

/// A speed in bytes, in requests, or both. `None` is not set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Rate {
    /// Bytes a second.
    pub bytes_per_second: Option<NonZeroU64>,
    /// The client's requests a second, before splitting or merging.
    pub iops: Option<NonZeroU64>,
}

/// A rate for each direction, and one for both together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Rates {
    /// Reads and writes together.
    pub total: Rate,
    /// Reads.
    pub read: Rate,
    /// Writes, flushes, trims and zeroing.
    pub write: Rate,
}

/// A class among siblings, as for `ionice`. The class that goes first sorts first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Priority {
    /// Goes before the others.
    Realtime,
    /// Shares by weight.
    #[default]
    BestEffort,
    /// Gets what the others leave.
    Idle,
}

/// What a group is promised and allowed.
///
/// Where promises conflict, the order is caps, floors, latency targets, priorities, weights.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct GroupSettings {
    /// Its share among active siblings, from 1 to 10000.
    pub weight: u32,
    /// Caps. They cover the group's children too.
    pub max: Rates,
    /// How much unused cap is saved up. Zero makes the caps smooth.
    pub burst: Duration,
    /// The most that it may reach while it spends its `burst`, in both directions together.
    #[cfg_attr(feature = "serde", serde(default))]
    pub burst_max: Rate,
    /// The caps may be exceeded while the disk is less busy than this, from 0 to 1.
    pub watermark: f64,
    /// Floors.
    pub min: Rates,
    /// A target for the 99th percentile of latency.
    pub latency: Option<Duration>,
    /// Its class among its siblings.
    pub priority: Priority,
}

impl Default for GroupSettings {
    fn default() -> Self {
        Self {
            weight: 100,
            max: Rates::default(),
            burst: Duration::ZERO,
            burst_max: Rate::default(),
            watermark: 0.0,
            min: Rates::default(),
            latency: None,
            priority: Priority::default(),
        }
    }
}
