//! Each group's latencies, in buckets that double.

use std::collections::BTreeMap;

use iofair::control::trace::Record;
use iofair::status::JSON_VERSION;
use iofair::table::Table;
use iofair::text::printable;
use iofair::units::rough_time;
use serde_json::{Value, json};

const BAR_CELLS: u64 = 40;

/// Bucket `n` counts latencies from 2^(n-1) to below 2^n microseconds.
#[derive(Default)]
pub struct Histograms(BTreeMap<String, BTreeMap<u32, u64>>);

impl Histograms {
    pub fn add(&mut self, record: &Record) {
        let micros = (record.latency_seconds() * 1e6) as u64;
        let bucket = u64::BITS - micros.leading_zeros();
        *self.0.entry(record.group.to_string()).or_default().entry(bucket).or_default() += 1;
    }

    pub fn as_text(&self) -> String {
        let section = |(group, counts): (&String, &BTreeMap<u32, u64>)| {
            let (all, most) = (counts.values().sum::<u64>(), counts.values().copied().max().unwrap_or(1));
            let (mut table, mut so_far) = (Table::new(&[">BELOW", ">REQUESTS", ">SO FAR", ""]), 0);
            for (below_seconds, count) in buckets(counts) {
                so_far += count;
                let part = format!("{:.1}%", (so_far * 1000 / all) as f64 / 10.0);
                let bar = "#".repeat((count * BAR_CELLS).div_ceil(most) as usize);
                table.row(vec![rough_time(below_seconds), count.to_string(), part, bar]);
            }
            format!("{}\n{table}", printable(&format!("group {group:?}: {all} requests")))
        };
        self.0.iter().map(section).collect::<Vec<_>>().join("\n")
    }

    pub fn as_json(&self, lost: u64) -> Value {
        let groups = self.0.iter().map(|(group, counts)| {
            let buckets =
                buckets(counts).map(|(below, count)| json!({"below_seconds": below, "requests": count}));
            (group, json!({"buckets": buckets.collect::<Vec<_>>()}))
        });
        json!({"version": JSON_VERSION, "lost": lost, "groups": groups.collect::<BTreeMap<_, _>>()})
    }
}

/// The upper bound in seconds and the count of each, from the first in use to the last.
fn buckets(counts: &BTreeMap<u32, u64>) -> impl Iterator<Item = (f64, u64)> {
    let used = counts.keys().next().zip(counts.keys().next_back());
    let all = used.into_iter().flat_map(|(first, last)| *first..=*last);
    all.map(|bucket| (f64::from(bucket).exp2() / 1e6, counts.get(&bucket).copied().unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_counts_too_and_empty_buckets_between_are_shown() {
        let mut histograms = Histograms::default();
        for (wait, disk) in [(0.0, 100e-6), (0.0, 127e-6), (200e-6, 100e-6)] {
            let record = json!({
                "time_seconds": 0, "disk": "d", "group": "g", "volume": "v", "op": "read", "offset_bytes": 0,
                "size_bytes": 512, "wait_seconds": wait, "disk_seconds": disk, "failed": false,
            });
            histograms.add(&serde_json::from_value(record).unwrap());
        }
        assert_eq!(buckets(&histograms.0["g"]).collect::<Vec<_>>(), [(128e-6, 2), (256e-6, 0), (512e-6, 1)]);
        assert!(histograms.as_text().contains("\n256us         0   66.6%\n"));
    }
}
