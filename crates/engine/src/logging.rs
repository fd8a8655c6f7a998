//! Keeps what a client or a broken disk can repeat without end from flooding the log.

/// Whether to log the `count`th event of a kind: each of the `first` ones, and then each that doubles their number.
pub(crate) fn is_logged(count: u64, first: u64) -> bool {
    count <= first || count.is_power_of_two()
}
