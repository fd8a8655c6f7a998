//! Divides the cache's memory, and the caps that bound dirty data, among the volumes.

use std::collections::BTreeMap;
use std::iter::successors;

use iofair_sched::{Rate, Rates};

use crate::layout::parent_name;
use crate::memory::PAGE;
use crate::{Error, Layout, Volume};

/// A slot costs its page, its entry in the file, and its place in the index.
const SLOT_BYTES: u64 = PAGE as u64 + 128;
const FEWEST_SLOTS: usize = 16;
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

/// For each write-back volume, by name. Groups get equal parts of the memory, and so do a group's volumes.
pub(crate) fn allowances(layout: &Layout) -> Result<BTreeMap<String, Allowance>, Error> {
    let volumes = || layout.volumes.iter().filter(|volume| volume.writeback);
    let caps: BTreeMap<_, _> =
        layout.groups.iter().map(|group| (group.name.as_str(), group.settings.max)).collect();
    let (mut members, mut sharers) = (BTreeMap::new(), BTreeMap::new());
    for volume in volumes() {
        *members.entry(volume.group.as_str()).or_insert(0) += 1;
        for group in lineage(volume) {
            *sharers.entry((group, volume.image.disk.as_str())).or_insert(0.0) += 1.0;
        }
    }
    let allowance = |volume: &Volume| {
        let parts = members.len() as u64 * members[volume.group.as_str()];
        let slots = (layout.cache_bytes / parts / SLOT_BYTES).min(MOST_SLOTS) as usize;
        if slots < FEWEST_SLOTS {
            let needed_mib = (parts * SLOT_BYTES * FEWEST_SLOTS as u64).div_ceil(1 << 20);
            let problem = format!(
                "its part of the write-back cache is under 64 KiB; set cache-size to {needed_mib}MiB or more"
            );
            return Err(Error::Cache { volume: volume.name.clone(), problem });
        }
        let tightest = |side: fn(&Rates) -> Rate, unit: fn(Rate) -> Option<u64>| {
            let parts = lineage(volume).filter_map(|group| {
                let rates = caps.get(group)?;
                let cap = [rates.total, side(rates)].into_iter().filter_map(unit).min()?;
                Some(cap as f64 / sharers[&(group, volume.image.disk.as_str())])
            });
            parts.min_by(f64::total_cmp)
        };
        let bytes = |rate: Rate| rate.bytes_per_second.map(u64::from);
        Ok(Allowance {
            slots,
            read_bytes_per_second: tightest(|rates| rates.read, bytes),
            write_bytes_per_second: tightest(|rates| rates.write, bytes),
            writes_per_second: tightest(|rates| rates.write, |rate| rate.iops.map(u64::from)),
        })
    };
    volumes().map(|volume| Ok((volume.name.clone(), allowance(volume)?))).collect()
}

fn lineage(volume: &Volume) -> impl Iterator<Item = &str> {
    successors(Some(volume.group.as_str()), |group| parent_name(group))
}
