//! Memory for data in transit, and who may hold how much of it.

mod budget;
mod fault;
mod lease;
mod pool;
mod region;
mod rotation;
mod span;

pub(crate) use budget::{Budget, Holder};
pub(crate) use fault::losses;
pub(crate) use lease::{Lease, PATTERN_BYTES};
pub(crate) use pool::{Buffer, Pool};
pub(crate) use region::{Region, foreign_bytes};
pub(crate) use rotation::Rotation;
pub(crate) use span::{Atomic, Span};

/// The unit of allocation, and the largest alignment that `O_DIRECT` may need.
pub(crate) const PAGE: usize = 4096;
