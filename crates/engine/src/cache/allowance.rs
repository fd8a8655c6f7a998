//! Divides the cache's memory, and the caps that bound dirty data, among the volumes.

use std::collections::BTreeMap;

use iofair_link::group::lineage;
use iofair_sched::{GroupSettings, Rate, Rates};

use crate::memory::PAGE;
use crate::{Layout, Volume};

/// A slot costs its page, its entry in the file, and its place in the index.
const SLOT_BYTES: u64 = PAGE as u64 + 128;
const FEWEST_SLOTS: u64 = 16;
/// Slots are numbered in 32 bits.
const MOST_SLOTS: u64 = 1 << 31;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Allowance {
    pub slots: usize,
    /// Its part of the tightest caps on its group and those above.
    pub read_bytes_per_second: Option<f64>,
    pub write_bytes_per_second: Option<f64>,
    pub writes_per_second: Option<f64>,
}

/// Each write-back volume's bytes, given their groups. Groups get equal parts, and so do a group's volumes. Fails
/// with the index of one whose part is too small, and the way out.
pub fn divide_cache(total_bytes: u64, groups: &[&str]) -> Result<Vec<u64>, (usize, String)> {
    let mut members = BTreeMap::new();
    groups.iter().for_each(|group| *members.entry(group).or_insert(0) += 1);
    let part = |(index, group)| {
        let parts = members.len() as u64 * members[group];
        let needed = parts * SLOT_BYTES * FEWEST_SLOTS;
        let advice = || format!("set cache-size to {}MiB or more", needed.div_ceil(1 << 20));
        let problem = || (index, format!("its part of the write-back cache is under 64 KiB; {}", advice()));
        (total_bytes >= needed).then_some(total_bytes / parts).ok_or_else(problem)
    };
    groups.iter().enumerate().map(part).collect()
}

/// For each write-back volume, by name.
pub(crate) fn allowances(layout: &Layout) -> BTreeMap<String, Allowance> {
    let volumes = || layout.volumes.iter().filter_map(|volume| Some((volume, volume.cache_bytes?)));
    let caps: BTreeMap<_, _> =
        layout.groups.iter().map(|group| (group.name.as_str(), &group.settings)).collect();
    let mut sharers = BTreeMap::new();
    for (volume, _) in volumes() {
        for group in lineage(&volume.group) {
            *sharers.entry((group, volume.image.disk.as_str())).or_insert(0.0) += 1.0;
        }
    }
    let allowance = |volume: &Volume, bytes: u64| {
        let tightest = |side: fn(&Rates) -> Rate, unit: fn(Rate) -> Option<u64>| {
            let parts = lineage(&volume.group).filter_map(|group| {
                let GroupSettings { max, burst_max, .. } = caps.get(group)?;
                let cap = [max.total, side(max), *burst_max].into_iter().filter_map(unit).min()?;
                Some(cap as f64 / sharers[&(group, volume.image.disk.as_str())])
            });
            parts.min_by(f64::total_cmp)
        };
        let speed = |rate: Rate| rate.bytes_per_second.map(u64::from);
        Allowance {
            slots: (bytes / SLOT_BYTES).min(MOST_SLOTS) as usize,
            read_bytes_per_second: tightest(|rates| rates.read, speed),
            write_bytes_per_second: tightest(|rates| rates.write, speed),
            writes_per_second: tightest(|rates| rates.write, |rate| rate.iops.map(u64::from)),
        }
    };
    volumes().map(|(volume, bytes)| (volume.name.clone(), allowance(volume, bytes))).collect()
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU64;

    use iofair_disk::Image;

    use super::*;
    use crate::Group;

    #[test]
    fn burst_max_counts_only_where_no_cap_is_tighter() {
        let mut settings = GroupSettings::default();
        settings.max.read.bytes_per_second = NonZeroU64::new(1000);
        settings.burst_max.bytes_per_second = NonZeroU64::new(5000);
        let image = Image::scratch(tempfile::tempfile().unwrap(), 0, 0).unwrap();
        let volumes = vec![Volume { cache_bytes: Some(1 << 20), ..Volume::new("v", "g", image) }];
        let groups = vec![Group::new("g", settings)];
        let found = allowances(&Layout { groups, volumes, ..Layout::default() })["v"];
        assert_eq!([found.read_bytes_per_second, found.write_bytes_per_second], [Some(1000.0), Some(5000.0)]);
    }
}
