//! Planning: samples in, settings out. Nothing here reads a clock or a file.

mod boost;
mod bucket;
mod company;
mod load;
mod pace;

use boost::Boost;
pub use bucket::Bucket;
pub use company::Company;
pub use load::Load;
pub use pace::Pace;
