//! Whether a group has lately had what it is promised.

use alloc::boxed::Box;

use crate::control::Share;
use crate::tuning::{KEPT, PRESENT, RECENT};
use crate::units::{Time, blend};
use crate::{GaveWay, GroupStatus};

/// A latency target holds for 99% of the requests in this many seconds.
const TARGET_SECONDS: usize = 10;

/// What the tenants at and below a group got between two reviews.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Outcome {
    /// Their work and their pauses.
    pub progress: Time,
    /// The same, but a pause is worth no more than the share of the one who paused, and a binding cap as much.
    pub got: Time,
    /// That rests on a solo speed that has not been measured.
    pub is_guess: bool,
    pub waited: bool,
    /// The longest of their usual requests. Promises hold give or take one.
    pub request: Time,
}

/// The requests of one second.
#[derive(Clone, Copy, Debug, Default)]
struct Second {
    number: u64,
    requests: u64,
    late: u64,
}

#[derive(Debug, Default)]
pub(crate) struct TrackRecord {
    /// When it was last active, and when one of its requests last waited.
    reviewed: Option<Time>,
    waited: Option<Time>,
    share: Share,
    /// The time that the means below rest on, so that the first moments count in full.
    span: Time,
    progress: f64,
    got: f64,
    nominal: f64,
    due: f64,
    pace: f64,
    is_guess: bool,
    request: Time,
    seconds: Option<Box<[Second; TARGET_SECONDS]>>,
    late: u64,
}

impl TrackRecord {
    /// `pace` is the part of the disk that other groups' latency targets have left in use.
    pub fn review(&mut self, now: Time, elapsed: Time, share: Share, outcome: Outcome, pace: f64) {
        if self.reviewed.is_none_or(|reviewed| now > reviewed + RECENT) {
            self.span = Time::ZERO;
        }
        let news = elapsed.weight_in(self.span);
        self.span = (self.span + elapsed / 2.0).min(RECENT);
        blend(&mut self.progress, outcome.progress / elapsed, news);
        blend(&mut self.got, outcome.got / elapsed, news);
        blend(&mut self.nominal, share.nominal, news);
        blend(&mut self.due, share.due, news);
        blend(&mut self.pace, pace, news);
        (self.reviewed, self.share, self.is_guess) = (Some(now), share, outcome.is_guess);
        self.request = outcome.request;
        self.waited = if outcome.waited { Some(now) } else { self.waited };
    }

    pub fn on_reply(&mut self, now: Time, requests: u64, is_late: bool) {
        let number = now.in_seconds() as u64;
        let second = &mut self.seconds.get_or_insert_default()[number as usize % TARGET_SECONDS];
        if second.number != number {
            *second = Second { number, ..Second::default() };
        }
        let late = if is_late { requests } else { 0 };
        (second.requests, second.late, self.late) =
            (second.requests + requests, second.late + late, self.late + late);
    }

    pub fn has_waited(&self, now: Time) -> bool {
        self.waited.is_some_and(|waited| now < waited + PRESENT)
    }

    pub fn is_reviewed_since(&self, moment: Time) -> bool {
        self.reviewed.is_some_and(|reviewed| reviewed >= moment)
    }

    /// The part of a status that it knows. `is_alone` says that it has had the disk to itself.
    pub fn report(&self, now: Time, is_active: bool, is_alone: bool) -> GroupStatus {
        let got = self.got + self.request / self.span;
        let is_kept = is_alone || got >= KEPT * self.nominal;
        let gave_way = match is_active && !is_kept {
            true if self.due < self.nominal && got >= KEPT * self.due * self.pace => {
                Some(if self.due < self.pace * self.nominal { GaveWay::Floor } else { GaveWay::Latency })
            }
            true if self.pace < 1.0 && got >= KEPT * self.nominal * self.pace => Some(GaveWay::Latency),
            _ => None,
        };
        let seconds = self.seconds.iter().flat_map(|seconds| seconds.iter());
        let recent = seconds.filter(|second| second.number + TARGET_SECONDS as u64 > now.in_seconds() as u64);
        let (requests, late) =
            recent.fold((0, 0), |sums, second| (sums.0 + second.requests, sums.1 + second.late));
        GroupStatus {
            share: is_active.then_some(self.share.nominal),
            progress: is_active.then_some(if is_alone { 1.0 } else { self.progress.clamp(0.0, 1.0) }),
            share_kept: (is_active && (is_alone || !is_kept || !self.is_guess)).then_some(is_kept),
            gave_way,
            latency_met: (requests > 0).then_some(late * 100 <= requests),
            late_requests: self.late,
            ..GroupStatus::default()
        }
    }
}
