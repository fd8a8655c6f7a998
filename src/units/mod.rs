//! Rates, sizes, times and percentages, as people type and read them.

mod number;
mod parse;
mod show;
#[cfg(test)]
mod tests;

pub use parse::{Speed, parse_percent, parse_size, parse_speed, parse_time};
pub use show::{grouped, rough_bytes, rough_count, rough_time, show_percent, show_size, show_time};

/// Why a value was refused. It quotes the value and shows a form that works.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ValueError(pub String);

impl ValueError {
    /// `complaint` continues a sentence that starts with the quoted value.
    pub fn new(typed: &str, complaint: impl std::fmt::Display) -> Self {
        Self(format!("{typed:?} {complaint}"))
    }
}
