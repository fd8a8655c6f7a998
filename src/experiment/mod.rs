//! What `bench` and `sim` share: their options, and their report.

mod chart;
mod html;
mod options;
mod status;
mod svg;
mod tables;

use std::time::Duration;

pub use self::options::{Options, blame, check_writable};
pub use self::status::Status;

/// The default limit for a run.
pub const LONGEST_RUN: Duration = Duration::from_secs(30);
