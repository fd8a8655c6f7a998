//! The policy: what it can say, and how its file is read.

mod keys;
mod rules;

pub use keys::{GroupKey, show_rate};
pub use rules::{contradiction, has_cap};
