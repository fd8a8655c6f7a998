//! `kyber`: no sorting and no groups, only a limit on how many reads, writes and trims are on the disk.
//!
//! When the disk misses the latency target of any kind, the kinds that are doing well get lower limits.

use std::collections::VecDeque;
use std::time::Duration;

use iofair_sched::{Instant, Op};

use crate::discipline::{Discipline, Queued};

const REVIEW: Duration = Duration::from_millis(100);
/// A percentile needs this many samples, or this much time.
const ENOUGH_SAMPLES: u32 = 500;
const ENOUGH_TIME: Duration = Duration::from_secs(1);
/// Latencies are counted in quarters of the target, up to twice the target.
const GOOD_QUARTERS: usize = 4;

#[derive(Default)]
struct Quarters {
    counts: [u32; 2 * GOOD_QUARTERS],
    first_sample: Option<Instant>,
}

impl Quarters {
    fn add(&mut self, now: Instant, latency: Duration, target: Duration) {
        let quarter = (latency.div_duration_f64(target) * GOOD_QUARTERS as f64) as usize;
        self.counts[quarter.min(self.counts.len() - 1)] += 1;
        self.first_sample.get_or_insert(now);
    }

    /// How many quarters of the target cover this percentile. An answer uses the samples up.
    fn take(&mut self, now: Instant, percentile: u32) -> Option<usize> {
        let samples: u32 = self.counts.iter().sum();
        if samples < ENOUGH_SAMPLES && now.since(self.first_sample?) < ENOUGH_TIME {
            return None;
        }
        let mut seen = 0;
        let quarter = std::mem::take(self).counts.iter().position(|count| {
            seen += u64::from(*count);
            seen * 100 >= u64::from(samples) * u64::from(percentile)
        });
        quarter.map(|quarter| quarter + 1)
    }
}

#[derive(Default)]
struct Domain {
    target: Duration,
    batch: u32,
    most_tokens: usize,
    tokens: usize,
    in_flight: usize,
    queue: VecDeque<Queued>,
    on_disk: Quarters,
    overall: Quarters,
    /// The last 99th percentile of `overall`, kept until it has been acted on.
    p99: Option<usize>,
}

pub struct Kyber {
    domains: [Domain; 3],
    current: usize,
    batched: u32,
    reviewed: Instant,
}

impl Default for Kyber {
    fn default() -> Self {
        let domain = |target_ms, batch, tokens| Domain {
            target: Duration::from_millis(target_ms),
            batch,
            most_tokens: tokens,
            tokens,
            ..Domain::default()
        };
        let domains = [domain(2, 16, 256), domain(10, 8, 128), domain(5000, 1, 64)];
        Self { domains, current: 0, batched: 0, reviewed: Instant::default() }
    }
}

impl Kyber {
    fn domain(&mut self, queued: &Queued) -> &mut Domain {
        &mut self.domains[match queued.request.op {
            Op::Read => 0,
            Op::Write => 1,
            _ => 2,
        }]
    }

    fn review(&mut self, now: Instant) {
        self.reviewed = now;
        let p90s = self.domains.each_mut().map(|domain| domain.on_disk.take(now, 90));
        let congested = p90s.iter().flatten().any(|quarters| *quarters > GOOD_QUARTERS);
        for domain in &mut self.domains {
            domain.p99 = domain.overall.take(now, 99).or(domain.p99);
            if let Some(quarters) = domain.p99.take_if(|quarters| congested || *quarters > GOOD_QUARTERS) {
                domain.tokens = (domain.tokens * quarters / GOOD_QUARTERS).clamp(1, domain.most_tokens);
            }
        }
    }
}

impl Discipline for Kyber {
    fn push(&mut self, _: Instant, queued: Queued) {
        self.domain(&queued).queue.push_back(queued);
    }

    fn pop(&mut self, _: Instant, _: usize) -> Option<Queued> {
        for _ in 0..=self.domains.len() {
            let domain = &mut self.domains[self.current];
            if self.batched < domain.batch && domain.in_flight < domain.tokens && !domain.queue.is_empty() {
                self.batched += 1;
                domain.in_flight += 1;
                return domain.queue.pop_front();
            }
            (self.current, self.batched) = ((self.current + 1) % self.domains.len(), 0);
        }
        None
    }

    fn finish(&mut self, now: Instant, queued: &Queued, sent: Instant) {
        let domain = self.domain(queued);
        domain.in_flight -= 1;
        domain.on_disk.add(now, now.since(sent), domain.target);
        domain.overall.add(now, now.since(queued.arrived), domain.target);
        if now.since(self.reviewed) >= REVIEW {
            self.review(now);
        }
    }

    fn retain(&mut self, keep: &mut dyn FnMut(&Queued) -> bool) {
        self.domains.iter_mut().for_each(|domain| domain.queue.retain(&mut *keep));
    }
}
