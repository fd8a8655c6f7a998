//! Finds the volumes that may share bytes with another, without comparing every pair.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::footprint::{Footprint, Identity, Route};

/// Ranges are kept apart by the bit length of their size, so that those which reach a point start near it.
type Ranges = BTreeMap<u32, BTreeSet<(u64, u64, usize)>>;

/// By file or device, by whether they are read-only, and by the way there.
#[derive(Default)]
pub(crate) struct OverlapIndex(BTreeMap<Identity, BTreeMap<(bool, Route), Ranges>>);

impl OverlapIndex {
    /// Adds a volume, and returns the earlier ones that it overlaps, unless both only read.
    pub fn add(&mut self, volume: usize, read_only: bool, footprint: &Footprint) -> BTreeSet<usize> {
        let mut others = BTreeSet::new();
        for named in &footprint.0 {
            let (kinds, Range { start, end }) =
                (self.0.entry(named.identity.clone()).or_default(), &named.range);
            let rivals = kinds
                .iter()
                .filter(|((reads, route), _)| !(read_only && *reads) && named.route.can_meet(*route));
            for (bits, ranges) in rivals.flat_map(|(_, ranges)| ranges) {
                let longest = u64::MAX >> (u64::BITS - 1 - bits);
                let near = ranges.range((start.saturating_sub(longest), 0, 0)..(*end.max(start), 0, 0));
                others.extend(near.filter(|(_, its_end, _)| its_end > start).map(|(.., other)| *other));
            }
            let bits = end.saturating_sub(*start).max(1).ilog2();
            kinds
                .entry((read_only, named.route))
                .or_default()
                .entry(bits)
                .or_default()
                .insert((*start, *end, volume));
        }
        others.remove(&volume);
        others
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::footprint::NamedRange;

    #[test]
    fn it_finds_what_comparing_every_pair_would() {
        let (mut overlaps, mut earlier, mut seed) =
            (OverlapIndex::default(), Vec::<(bool, Footprint)>::new(), 1_u64);
        let mut below = |limit: u64| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 33) % limit
        };
        for volume in 0..500 {
            let (start, scale, read_only) = (below(5000), below(11), below(2) == 0);
            let footprint = Footprint(vec![NamedRange {
                identity: Identity::File { filesystem: 1, inode: below(2) },
                path: "image".into(),
                range: start..start + 1 + below(1 << scale),
                route: [Route::Alias, Route::Table, Route::Opaque][below(3) as usize],
            }]);
            let meets = |other: &usize| {
                !(read_only && earlier[*other].0) && earlier[*other].1.overlap(&footprint).is_some()
            };
            assert_eq!(overlaps.add(volume, read_only, &footprint), (0..volume).filter(meets).collect());
            earlier.push((read_only, footprint));
        }
    }
}
