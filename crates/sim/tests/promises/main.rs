//! The scheduler's promises, on modelled disks in virtual time.
#![cfg(test)]

mod caps;
mod floors;
mod latency;
mod learning;
mod priorities;
mod seeds;
mod stalls;
mod status;
mod weights;

use std::num::NonZeroU64;
use std::ops::{Range, RangeBounds};

use iofair_sched::{Fair, Rate};
use iofair_sim::lab::among;
use iofair_sim::{DeviceModel, Outcome, Scenario, Verdict};

const SSD: DeviceModel = DeviceModel::SLOW_SSD;
/// Results count after 3 s of learning.
const MEASURED: Range<f64> = 3.0..15.0;

fn run(scenario: &Scenario) -> Outcome {
    scenario.run(Box::<Fair>::default(), MEASURED.end).unwrap()
}

fn judge(scenario: &Scenario) -> Verdict {
    let seconds = scenario.measured();
    scenario.judge(&scenario.run(Box::<Fair>::default(), seconds.end).unwrap(), &seconds).unwrap()
}

fn mbps(megabytes: f64) -> Rate {
    let mut rate = Rate::default();
    rate.bytes_per_second = NonZeroU64::new((megabytes * 1e6) as u64);
    rate
}

/// Windows of a second, a tenth of a second apart.
fn seconds() -> impl Iterator<Item = Range<f64>> {
    (30..=140).map(|tenths| f64::from(tenths) / 10.0).map(|start| start..start + 1.0)
}

#[track_caller]
fn assert_in(what: &str, value: f64, range: impl RangeBounds<f64> + std::fmt::Debug) {
    println!("{what}: {value:.3}, to be in {range:?}");
    assert!(range.contains(&value), "{what} is {value:.3}, not in {range:?}");
}
