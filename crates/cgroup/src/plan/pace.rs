//! The pace of one command: when to hold its tasks, and what limits to give the kernel.
//!
//! Holding enforces every cap, on all I/O. Kernel limits, where there are any, do the same more smoothly
//! for the I/O that they see, so a command that does only such I/O is seldom held.

use iofair_sched::{GroupSettings, Priority};

use super::{Boost, Bucket, Load};
use crate::traffic::{Bound, Flow, Limits, Speed, Traffic, recency};

/// An idle command's part of the disk while others use it: a hundredth of an even share between two.
const IDLE_PART: f64 = 0.005;
const IDLE_MIN_BYTES_PER_SECOND: f64 = 32768.0;

struct Cap {
    bound: Bound,
    bucket: Bucket,
    /// Its burst is being spent, so the kernel must not limit it.
    is_lifted: bool,
}

pub struct Pace {
    settings: GroupSettings,
    caps: Vec<Cap>,
    boost: Boost,
    has_kernel_limits: bool,
    /// While an idle command has company.
    yielding: Option<Bucket>,
    speed: Speed,
    best_work: f64,
}

impl Pace {
    pub fn new(settings: &GroupSettings, has_cgroup: bool) -> Pace {
        // A limit that moved with the watermark would start a large request's wait afresh at every move.
        let has_kernel_limits = has_cgroup && settings.watermark == 0.0;
        let cap = |bound: Bound| {
            let bucket = Bucket::new(bound.per_second, settings.burst.as_secs_f64(), has_kernel_limits);
            Cap { bound, bucket, is_lifted: false }
        };
        let mut pace = Pace {
            settings: *settings,
            caps: Bound::all(&settings.max).into_iter().map(cap).collect(),
            boost: Boost::default(),
            has_kernel_limits,
            yielding: None,
            speed: Speed::default(),
            best_work: 0.0,
        };
        pace.charge(0.0, &Traffic::default());
        pace
    }

    /// Accounts for the command's I/O in the last `seconds`.
    pub fn charge(&mut self, seconds: f64, traffic: &Traffic) {
        self.speed.blend(&traffic.per(seconds), recency(seconds.max(1e-6), 0.4));
        for Cap { bound, bucket, is_lifted } in &mut self.caps {
            bucket.spend(seconds, traffic.per(1.0).sum(bound.flows));
            let saved = if *is_lifted { 0.0 } else { (0.9 * bucket.burst_seconds).min(0.5) };
            *is_lifted = bucket.burst_seconds > 0.1 && bucket.credit_seconds() > saved;
        }
        if let Some(bucket) = &mut self.yielding {
            bucket.spend(seconds, traffic.bytes() as f64);
        }
    }

    /// Says whether the command has been making writes that the kernel's limits do not see.
    pub fn set_buffering(&mut self, is_buffering: bool) {
        self.caps.iter_mut().for_each(|cap| cap.bucket.backed = self.has_kernel_limits && !is_buffering);
    }

    /// Follows the busiest disk that the command uses, some twenty times a second.
    pub fn steer(&mut self, seconds: f64, load: &Load, has_company: bool) {
        let usages = self.caps.iter().map(|cap| self.speed.sum(cap.bound.flows) / cap.bound.per_second);
        let work = self.speed.total_work();
        self.boost.update(seconds, self.settings.watermark, load, usages.fold(0.0, f64::max), work);
        let factor = self.boost.factor();
        self.caps.iter_mut().for_each(|cap| cap.bucket.per_second = cap.bound.per_second * factor);
        self.best_work = self.best_work.max(load.speed.total_work());
        let per_second = (IDLE_PART * self.best_work).max(IDLE_MIN_BYTES_PER_SECOND);
        self.yielding = (self.settings.priority == Priority::Idle && has_company).then(|| {
            let mut bucket = self.yielding.take().unwrap_or(Bucket::new(per_second, 0.0, false));
            bucket.per_second = per_second;
            bucket
        });
    }

    /// Whether the tasks would not have to be held for writing so much.
    pub fn can_write(&self, bytes: u64) -> bool {
        let caps = self.caps.iter().filter(|cap| cap.bound.flows.contains(&Flow::WriteBytes));
        caps.map(|cap| &cap.bucket).chain(&self.yielding).all(|bucket| bucket.can_pay(bytes as f64))
    }

    /// How long the tasks have yet to be held.
    pub fn wait_seconds(&self) -> f64 {
        let buckets = self.caps.iter().map(|cap| &cap.bucket).chain(&self.yielding);
        buckets.map(Bucket::wait_seconds).fold(0.0, f64::max)
    }

    /// How far the command is ahead of its caps.
    pub fn debt_seconds(&self) -> f64 {
        self.caps.iter().map(|cap| -cap.bucket.credit_seconds()).fold(0.0, f64::max)
    }

    pub fn limits(&self) -> Limits {
        let mut rates = Speed::from_fn(|_| f64::INFINITY);
        for Cap { bound, .. } in self.caps.iter().filter(|cap| self.has_kernel_limits && !cap.is_lifted) {
            // The kernel limits each direction alone, and a task that alternates would wait for both in
            // turn. Holding keeps their sum.
            let is_used = |&flow: &Flow| self.speed[flow] > 0.02 * bound.per_second;
            let ways = bound.flows.iter().filter(|flow| is_used(flow)).count().max(1);
            let mut rate = bound.per_second * ways as f64;
            if !bound.is_bytes() {
                // It hands out whole requests in slices of 100 ms, and drops the fractions.
                rate = (rate / 10.0).ceil() * 10.0;
            }
            bound.flows.iter().for_each(|&flow| rates[flow] = rates[flow].min(rate));
        }
        Limits::of(&rates)
    }
}
