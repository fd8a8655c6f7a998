//! Memory for data in transit, and who may hold how much of it.

mod budget;
mod pool;
mod region;

pub(crate) use budget::{Budget, Holder};
pub(crate) use pool::{Buffer, Pool};
pub(crate) use region::Region;

/// The unit of allocation, and the largest alignment that `O_DIRECT` may need.
pub(crate) const PAGE: usize = 4096;
