//! The four quantities that the kernel counts and limits.

use std::ops::{AddAssign, Index, IndexMut};

use iofair_sched::{Rate, Rates};
use serde::{Deserialize, Serialize};

/// One direction in one unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    ReadBytes,
    WriteBytes,
    Reads,
    Writes,
}

impl Flow {
    pub const ALL: [Flow; 4] = [Flow::ReadBytes, Flow::WriteBytes, Flow::Reads, Flow::Writes];
    pub const BYTES: [Flow; 2] = [Flow::ReadBytes, Flow::WriteBytes];
    pub const REQUESTS: [Flow; 2] = [Flow::Reads, Flow::Writes];
    /// The bytes and the requests of each direction.
    pub const SIDES: [(Flow, Flow); 2] = [(Flow::ReadBytes, Flow::Reads), (Flow::WriteBytes, Flow::Writes)];

    /// 0 for reads and 1 for writes.
    pub fn side(self) -> usize {
        self as usize % 2
    }

    pub fn is_bytes(self) -> bool {
        Flow::BYTES.contains(&self)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PerFlow<T>(pub [T; 4]);

/// Amounts of I/O.
pub type Traffic = PerFlow<u64>;
/// Estimated amounts, which are negative where they take an earlier one back.
pub type Amount = PerFlow<f64>;
/// Amounts of I/O a second.
pub type Speed = PerFlow<f64>;
/// Limits a second, as the kernel takes them. `None` is no limit.
pub type Limits = PerFlow<Option<u64>>;

impl<T> PerFlow<T> {
    pub fn from_fn(value: impl FnMut(Flow) -> T) -> Self {
        Self(Flow::ALL.map(value))
    }
}

impl<T> Index<Flow> for PerFlow<T> {
    type Output = T;

    fn index(&self, flow: Flow) -> &T {
        &self.0[flow as usize]
    }
}

impl<T> IndexMut<Flow> for PerFlow<T> {
    fn index_mut(&mut self, flow: Flow) -> &mut T {
        &mut self.0[flow as usize]
    }
}

impl<T: AddAssign + Copy> AddAssign for PerFlow<T> {
    fn add_assign(&mut self, other: Self) {
        Flow::ALL.into_iter().for_each(|flow| self[flow] += other[flow]);
    }
}

impl std::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Amount>>(all: I) -> Amount {
        all.fold(Amount::default(), |sum, it| Amount::from_fn(|flow| sum[flow] + it[flow]))
    }
}

impl Traffic {
    /// The growth of a counter. One that was reset has not grown.
    pub fn since(&self, earlier: &Traffic) -> Traffic {
        Traffic::from_fn(|flow| self[flow].saturating_sub(earlier[flow]))
    }

    pub fn amount(&self) -> Amount {
        self.per(1.0)
    }

    pub fn per(&self, seconds: f64) -> Speed {
        Speed::from_fn(|flow| self[flow] as f64 / seconds.max(1e-6))
    }

    pub fn bytes(&self) -> u64 {
        self[Flow::ReadBytes] + self[Flow::WriteBytes]
    }

    pub fn requests(&self) -> u64 {
        self[Flow::Reads] + self[Flow::Writes]
    }

    pub fn is_empty(&self) -> bool {
        self.0 == [0; 4]
    }
}

/// What a request costs a disk beyond its data. SATA, NVMe and cloud volumes lie between 5 and 45 kB.
pub const REQUEST_BYTES: f64 = 16384.0;

impl Speed {
    pub fn sum(&self, flows: &[Flow]) -> f64 {
        flows.iter().map(|&flow| self[flow]).sum()
    }

    pub fn bytes(&self) -> f64 {
        self.sum(&Flow::BYTES)
    }

    pub fn requests(&self) -> f64 {
        self.sum(&Flow::REQUESTS)
    }

    /// A rough common measure of large and small requests, for each direction.
    pub fn work(&self) -> [f64; 2] {
        Flow::SIDES.map(|(bytes, requests)| self[bytes] + REQUEST_BYTES * self[requests])
    }

    pub fn total_work(&self) -> f64 {
        self.work().iter().sum()
    }

    pub fn times(&self, factor: f64) -> Speed {
        Speed::from_fn(|flow| self[flow] * factor)
    }

    /// Moves `part` of the way to `newer`.
    pub fn blend(&mut self, newer: &Speed, part: f64) {
        Flow::ALL.into_iter().for_each(|flow| self[flow] += (newer[flow] - self[flow]) * part);
    }
}

impl Limits {
    /// From rates, of which an infinite one is no limit.
    pub fn of(rates: &Speed) -> Limits {
        // `io.max` refuses values under 2.
        Limits::from_fn(|flow| rates[flow].is_finite().then(|| (rates[flow].round() as u64).max(2)))
    }

    /// The largest change of any limit, as the logarithm of a factor.
    pub fn change_from(&self, old: &Limits) -> f64 {
        let change = |flow| match (old[flow], self[flow]) {
            (Some(old), Some(new)) => (old as f64 / new as f64).ln().abs(),
            (None, None) => 0.0,
            _ => f64::INFINITY,
        };
        Flow::ALL.map(change).into_iter().fold(0.0, f64::max)
    }

    pub fn tightest(&self, other: &Limits) -> Limits {
        Limits::from_fn(|flow| self[flow].into_iter().chain(other[flow]).min())
    }
}

/// One cap or floor: a rate for the sum of some flows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bound {
    pub flows: &'static [Flow],
    pub per_second: f64,
}

impl Bound {
    pub fn all(rates: &Rates) -> Vec<Bound> {
        let kinds: [(&'static [Flow], _); 6] = [
            (&Flow::BYTES, rates.total.bytes_per_second),
            (&Flow::REQUESTS, rates.total.iops),
            (&[Flow::ReadBytes], rates.read.bytes_per_second),
            (&[Flow::Reads], rates.read.iops),
            (&[Flow::WriteBytes], rates.write.bytes_per_second),
            (&[Flow::Writes], rates.write.iops),
        ];
        let set = kinds.into_iter().filter_map(|(flows, rate)| Some((flows, rate?.get() as f64)));
        set.map(|(flows, per_second)| Bound { flows, per_second }).collect()
    }

    /// Of a rate for reads and writes together.
    pub fn of_total(rate: Rate) -> Vec<Bound> {
        let mut rates = Rates::default();
        rates.total = rate;
        Bound::all(&rates)
    }

    /// The kernel's limits, each of which is on one flow.
    pub fn of_limits(limits: &Limits) -> Vec<Bound> {
        let bound = |flow: &'static Flow| {
            Some(Bound { flows: std::slice::from_ref(flow), per_second: limits[*flow]? as f64 })
        };
        const FLOWS: &[Flow] = &Flow::ALL;
        FLOWS.iter().filter_map(bound).collect()
    }

    pub fn is_bytes(&self) -> bool {
        self.flows[0].is_bytes()
    }

    /// Whether it covers reads, and writes.
    pub fn sides(&self) -> [bool; 2] {
        Flow::SIDES.map(|(bytes, requests)| self.flows.contains(&bytes) || self.flows.contains(&requests))
    }
}

/// The weight of a sample that covers `seconds` in an average that remembers `memory_seconds`.
pub fn recency(seconds: f64, memory_seconds: f64) -> f64 {
    1.0 - (-seconds / memory_seconds).exp()
}

/// What a whole disk did, since boot or between two samples.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskSample {
    /// Completed requests.
    pub traffic: Traffic,
    /// Time with at least one request in flight.
    pub occupied_seconds: f64,
    /// The sum of the latencies of reads, and of writes.
    pub request_seconds: [f64; 2],
    pub in_flight: u64,
    pub flushes: u64,
    pub flush_seconds: f64,
}

impl AddAssign for DiskSample {
    fn add_assign(&mut self, other: DiskSample) {
        self.traffic += other.traffic;
        self.occupied_seconds += other.occupied_seconds;
        self.request_seconds = [0, 1].map(|side| self.request_seconds[side] + other.request_seconds[side]);
        self.in_flight += other.in_flight;
        self.flushes += other.flushes;
        self.flush_seconds += other.flush_seconds;
    }
}

impl DiskSample {
    pub fn since(&self, earlier: &DiskSample) -> DiskSample {
        DiskSample {
            traffic: self.traffic.since(&earlier.traffic),
            occupied_seconds: (self.occupied_seconds - earlier.occupied_seconds).max(0.0),
            request_seconds: [0, 1]
                .map(|side| (self.request_seconds[side] - earlier.request_seconds[side]).max(0.0)),
            in_flight: self.in_flight,
            flushes: self.flushes.saturating_sub(earlier.flushes),
            flush_seconds: (self.flush_seconds - earlier.flush_seconds).max(0.0),
        }
    }
}
