use core::time::Duration;

/// What keeps a group's requests waiting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

/// How a group is doing.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct GroupStatus {
    /// What has mostly held it back in the last moments.
    pub hold: Hold,
    /// Requests that waited for a cap, since the group was added.
    pub throttled_requests: u64,
    /// Time during which a cap held requests back, since the group was added.
    pub throttled_time: Duration,
}

/// What the scheduler knows of the disk.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct DiskStatus {
    /// Dispatches that are not complete.
    pub in_flight: usize,
}
