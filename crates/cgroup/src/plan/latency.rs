//! Judges latency targets by the daemon's own test reads, since the kernel times no cgroup's requests.

use std::collections::VecDeque;

use iofair_sched::Op;
use iofair_sched::internal::{Guard, Time};

use super::{Member, Members};
use crate::traffic::{DiskSample, Flow, recency};
use crate::tree::{Id, Tree};

const WINDOW_SECONDS: f64 = 10.0;
/// A new limit takes this long to show, so what is late meanwhile is no news.
const LAG_SECONDS: f64 = 0.25;
const NEAR: f64 = 0.75;
/// A commit waits behind others' work for its data and again for its journal, and flushes after each.
const COMMIT_TRIPS: f64 = 2.0;

#[derive(Debug, Default)]
pub struct Latency {
    /// The member with the tightest target, and the pace for the others, while it needs one.
    pub paced: Option<(Id, f64)>,
    now_seconds: f64,
    /// When each read ended, and how long it took.
    samples: VecDeque<(f64, f64)>,
    /// Recent sums of the disk's flushes, and of their times.
    flushes: (f64, f64),
    guard: Option<Guard>,
    late_at_seconds: f64,
}

impl Latency {
    pub fn step(&mut self, seconds: f64, disk: &DiskSample, reads: &[f64], tree: &Tree, members: &Members) {
        self.now_seconds += seconds;
        self.samples.extend(reads.iter().map(|&latency| (self.now_seconds, latency)));
        while self.samples.front().is_some_and(|(at, _)| self.now_seconds - at > WINDOW_SECONDS) {
            self.samples.pop_front();
        }
        let kept = 1.0 - recency(seconds, WINDOW_SECONDS / 4.0);
        self.flushes =
            (self.flushes.0 * kept + disk.flushes as f64, self.flushes.1 * kept + disk.flush_seconds);
        let tightest = members.keys().filter_map(|&id| Some((tree.latency_target(id)?, id))).min();
        self.guard = tightest.map(|(target, id)| self.steer(target.into(), &members[&id], reads));
        let pace = self.guard.and_then(|it| it.demand()).map(|(_, pace)| pace).filter(|pace| *pace < 1.0);
        self.paced = tightest.map(|(_, id)| id).zip(pace);
    }

    /// What a member's request takes when a test read takes `read`. One that writes is taken to commit.
    fn of(&self, member: &Member, read: f64) -> f64 {
        let commits = member.mix[Flow::Writes] > 0.01 * member.mix.requests() && self.flushes.0 > 1.0;
        if commits { COMMIT_TRIPS * (read + self.flushes.1 / self.flushes.0) } else { read }
    }

    pub fn p99_seconds(&self, member: &Member) -> Option<f64> {
        let mut latencies: Vec<f64> = self.samples.iter().map(|(_, latency)| *latency).collect();
        latencies.sort_by(|a, b| b.total_cmp(a));
        latencies.get(latencies.len() / 100).map(|read| self.of(member, *read))
    }

    fn steer(&mut self, target: Time, member: &Member, reads: &[f64]) -> Guard {
        let now = Time::seconds(self.now_seconds);
        let mut guard = self.guard.filter(|it| it.target() == target).unwrap_or(Guard::stated(target));
        let fastest = self.samples.iter().map(|(_, latency)| *latency).fold(f64::INFINITY, f64::min);
        for &read in reads {
            // The guard hurries up when it is far from the target, which limits that lag would overshoot.
            let took = Time::seconds(self.of(member, read)).max(target * NEAR);
            let (mut next, is_news) = (guard, self.now_seconds > self.late_at_seconds + LAG_SECONDS);
            next.on_reply(now, Op::Read, now - took, Time::seconds(fastest));
            if next.pace() < guard.pace() && is_news {
                self.late_at_seconds = self.now_seconds;
            }
            guard = if next.pace() >= guard.pace() || is_news { next } else { guard };
        }
        guard
    }
}
