//! What `bench` and `sim` share: their options, and their report.

mod chart;
mod command_line;
mod html;
mod introduction;
mod options;
mod status;
mod svg;
mod tables;
mod terminal;
mod verdict;

use std::time::Duration;

pub use self::command_line::CommandLine;
pub use self::options::{Options, blame, check_writable};
pub use self::status::Status;
pub use self::verdict::Next;

/// The default limit for a run.
pub const LONGEST_RUN: Duration = Duration::from_secs(30);
