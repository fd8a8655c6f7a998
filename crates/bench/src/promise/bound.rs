//! The rates that caps and floors set, one at a time.

use iofair_sched::{GroupSettings, Rate, Rates};

use crate::job::{READ, WRITE};
use crate::record::Tally;
use crate::report::Unit;

pub struct Bound {
    /// What goes before `max` or `min` in its key.
    pub prefix: &'static str,
    pub unit: Unit,
    directions: &'static [usize],
    pub per_second: f64,
}

impl Bound {
    pub fn all(rates: &Rates) -> Vec<Self> {
        let scopes: [(_, Rate, &[usize]); 3] = [
            ("", rates.total, &[READ, WRITE]),
            ("read-", rates.read, &[READ]),
            ("write-", rates.write, &[WRITE]),
        ];
        let bounds = scopes.into_iter().flat_map(|(prefix, rate, directions)| {
            [(Unit::BytesPerSecond, rate.bytes_per_second), (Unit::Iops, rate.iops)].map(|(unit, value)| {
                value.map(|value| Self { prefix, unit, directions, per_second: value.get() as f64 })
            })
        });
        bounds.flatten().collect()
    }

    pub fn of_burst_max(settings: &GroupSettings) -> Vec<Self> {
        let mut rates = Rates::default();
        rates.total = settings.burst_max;
        Self::all(&rates).into_iter().map(|bound| Self { prefix: "burst-", ..bound }).collect()
    }

    pub fn count(&self, tally: &Tally) -> u64 {
        let counts = if self.unit == Unit::Iops { &tally.requests } else { &tally.bytes };
        self.directions.iter().map(|&direction| counts[direction]).sum()
    }
}
