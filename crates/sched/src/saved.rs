//! What was learned of a disk, as bytes: a version, then numbers of 64 bits, least significant byte first.

use alloc::vec::Vec;

const VERSION: f64 = 1.0;

pub(crate) fn encode(numbers: impl Iterator<Item = f64>) -> Vec<u8> {
    [VERSION].into_iter().chain(numbers).flat_map(f64::to_le_bytes).collect()
}

/// `None` for another version, or numbers that no measurement gives.
pub(crate) fn decode(bytes: &[u8]) -> Option<Vec<f64>> {
    let (words, []) = bytes.as_chunks() else { return None };
    let mut numbers = words.iter().copied().map(f64::from_le_bytes);
    numbers.next().filter(|version| *version == VERSION)?;
    numbers.map(|number| (0.0..1e18).contains(&number).then_some(number)).collect()
}
