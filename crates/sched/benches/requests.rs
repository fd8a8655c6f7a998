//! Requests a second through `enqueue`, `poll` and `complete`, on one core.

use std::collections::VecDeque;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use iofair_sched::{Fair, GroupId, GroupSettings, Instant, Op, Request, Schedule, Ticket};

/// Requests that each group keeps out.
const DEPTH: usize = 8;
/// The disk ends a command this often, in the order in which they came.
const COMMAND_NS: u64 = 2_000;

/// Busy groups of different weights, which read at random.
struct Load {
    fair: Fair,
    now_ns: u64,
    random: u64,
    in_flight: VecDeque<(Ticket, GroupId)>,
}

impl Load {
    fn new(groups: u32) -> Self {
        let mut load = Self { fair: Fair::new(), now_ns: 0, random: 1, in_flight: VecDeque::new() };
        for index in 0..groups {
            let mut settings = GroupSettings::default();
            settings.weight = 100 + index % 7 * 50;
            let group = load.fair.add_group(Instant::default(), None, &settings).expect("valid settings");
            (0..DEPTH).for_each(|_| load.send(group));
        }
        load
    }

    fn send(&mut self, group: GroupId) {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let request = Request::new(group.0.into(), group, Op::Read, self.random >> 40 << 12, 4096);
        self.fair.enqueue(Instant::from_nanos(self.now_ns), request).expect("room");
    }

    fn serve_one(&mut self) {
        loop {
            while let Some(dispatch) = self.fair.poll(Instant::from_nanos(self.now_ns)) {
                self.in_flight.push_back((dispatch.ticket, GroupId(dispatch.parts[0].tag as u32)));
            }
            self.now_ns += COMMAND_NS;
            if let Some((ticket, group)) = self.in_flight.pop_front() {
                self.fair.complete(Instant::from_nanos(self.now_ns), ticket);
                return self.send(group);
            }
        }
    }
}

fn requests(criterion: &mut Criterion) {
    let mut benchmarks = criterion.benchmark_group("requests");
    benchmarks.throughput(Throughput::Elements(1));
    for groups in [10, 1000] {
        let mut load = Load::new(groups);
        benchmarks
            .bench_function(BenchmarkId::new("groups", groups), |bencher| bencher.iter(|| load.serve_one()));
    }
}

criterion_group!(benches, requests);
criterion_main!(benches);
