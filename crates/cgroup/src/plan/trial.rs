//! Puts limits to the test: compares the members with their usual ones, higher ones (a *lift*) and lower (a *dip*).

use super::window::{Point, Window};
use super::{Member, Members};
use crate::price::Price;
use crate::traffic::{DiskSample, Speed};
use crate::tree::Id;

/// A dip or a lift takes this long.
const TEST_SECONDS: f64 = 0.6;
/// Lifts may cost a member this part of its time, and are at least this far apart.
const LIFT_PART: f64 = 0.01;
const SHORTEST_SPELL_SECONDS: f64 = 4.0;
/// A load that has changed is measured anew at once, but on average only this often.
const CHANGE_SECONDS: f64 = 15.0;
const LARGE_WORK: f64 = (128 << 10) as f64;
const MEMORY_SECONDS: f64 = 3.0;
/// A smaller gain may be chance, as may a smaller change in the others' work.
const LEAST_GAIN: f64 = 0.25;
const LEAST_CHANGE: f64 = 0.2;

/// How a member answered when the others did less.
#[derive(Clone, Copy, Debug)]
pub struct Response {
    /// The part of its speed alone that it would lose if others had all the disk's time.
    pub sensitivity: f64,
    /// The part of the time that it would lose if their limits went.
    pub benefit: f64,
    /// Its work in a second with the disk to itself.
    pub alone: f64,
}

#[derive(Debug, Default)]
pub struct Trial {
    pub free: Window,
    held: Window,
    low: Window,
    /// Since limits took effect. Negative during a lift.
    spell_seconds: f64,
    age_seconds: f64,
    is_dipping: bool,
    /// The load is no longer the one that was measured.
    pub is_stale: bool,
    /// How long it would take to earn the lifts that were made for that.
    spent_seconds: f64,
    /// The most that the limits were last found to do for a member.
    benefit: Option<f64>,
}

impl Trial {
    /// Takes in a step under limits. Returns a new price if it shows one.
    pub fn note(
        &mut self,
        seconds: f64,
        disk: &DiskSample,
        members: &Members,
        is_limited: impl Fn(&Id) -> bool,
    ) -> Option<Price> {
        if self.is_dipping {
            self.low.note(seconds, disk, members, f64::INFINITY);
            return None;
        }
        self.held.note(seconds, disk, members, MEMORY_SECONDS);
        let mix = members.iter().filter(|(id, _)| is_limited(id)).map(|(_, it)| it.mix).sum();
        self.is_stale |= self.spell_seconds > 0.0 && are_unlike(&mix, &self.free.speed(&is_limited));
        // What was queued before a limit came, or passes in a lift, shows more of the disk's speed.
        let [held, free] = [&self.held, &self.free].map(|it| it.speed(&is_limited).total_work());
        // A lift of buffered writes can be over before any of them reach the disk.
        let is_lifted =
            self.spell_seconds < 0.0 && (held > free / 2.0 || !members.values().any(Member::lags));
        if is_lifted || held > (1.0 - LEAST_CHANGE / 4.0) * free {
            self.free.add(&std::mem::take(&mut self.held), 1.0);
            self.spell_seconds = self.spell_seconds.min(0.0);
            // A lift that finds them resting shows nothing.
            return Some(self.free.price()).filter(|it| it.of(&self.free.speed(&is_limited)) > LEAST_CHANGE);
        }
        None
    }

    /// A member's speed alone is where the line through its two best points would be if the others did nothing.
    /// One that only keeps up with its clients gains in stalls instead.
    pub fn response(&self, id: Id, price: &Price) -> Option<Response> {
        let point = |window: &Window| window.point(id, price).filter(|it| it.seconds > 0.9 * TEST_SECONDS);
        let (free, held) = (self.free.point(id, price)?, point(&self.held).filter(|_| !self.is_stale)?);
        let are_apart = |high: Point, low: Point| low.others < (1.0 - LEAST_CHANGE) * high.others;
        let dip = point(&self.low).filter(|low| are_apart(held, *low));
        let (high, low) = dip.map(|low| (held, low)).or(are_apart(free, held).then_some((free, held)))?;
        let line =
            (low.work + (low.work - high.work).max(0.0) * low.others / (high.others - low.others)).max(1.0);
        // A dip is too brief to show that an unsteady member could do no better.
        let doubt = dip
            .filter(|low| low.work - free.work > LEAST_GAIN * line)
            .map_or(0.0, |low| low.deviation.max(held.deviation) / 2.0);
        let alone = (line.max(held.work) + doubt).min(line.max(held.work / (1.0 - held.others).max(1e-3)));
        let change = free.others - held.others;
        let by_stalls =
            ((free.stalled - held.stalled - LEAST_GAIN) / change.max(LEAST_CHANGE)).clamp(0.0, 1.0);
        let sensitivity = ((1.0 - held.work / alone) / held.others.max(1e-3)).max(by_stalls);
        let benefit = ((held.work - free.work) / alone).max(sensitivity * change).clamp(0.0, 1.0);
        Some(Response { sensitivity, benefit, alone: line })
    }

    pub fn has_dipped(&self) -> bool {
        self.low.seconds > 0.0 && !self.is_dipping
    }

    /// Returns a factor on the limits. Unless they are known not to help, they dip, which shows what is left to gain.
    /// Disks and loads change, so they are also lifted now and then: the less they help, the sooner.
    /// A limit on buffered writes `lags` by longer than either: a dip would show nothing, and one lift proves little.
    pub fn factor(&mut self, seconds: f64, benefit: Option<f64>, may_lift: bool, lags: bool) -> f64 {
        self.benefit = benefit.or(self.benefit);
        (self.spell_seconds, self.age_seconds) = (self.spell_seconds + seconds, self.age_seconds + seconds);
        let spell_seconds = TEST_SECONDS / LIFT_PART * self.benefit.unwrap_or(1.0);
        self.spent_seconds = (self.spent_seconds - seconds).max(0.0);
        let is_changed = self.is_stale && self.spent_seconds < CHANGE_SECONDS;
        let is_due = self.spell_seconds > spell_seconds.max(SHORTEST_SPELL_SECONDS);
        if may_lift && (is_changed || is_due || self.age_seconds > TEST_SECONDS / LIFT_PART) {
            let spent_seconds = self.spent_seconds + if is_changed { CHANGE_SECONDS } else { 0.0 };
            let earlier = std::mem::take(self);
            (self.spell_seconds, self.spent_seconds) = (-TEST_SECONDS, spent_seconds);
            self.free.add(&earlier.free, if lags { 0.5 } else { 0.0 });
        }
        let is_wanted =
            self.low.seconds > 0.0 || benefit.map_or(self.held.seconds > TEST_SECONDS, |it| it > LEAST_GAIN);
        self.is_dipping = is_wanted && !lags && self.low.seconds < TEST_SECONDS && self.spell_seconds >= 0.0;
        match self.is_dipping {
            true => 0.5,
            false if self.spell_seconds < 0.0 => f64::INFINITY,
            false => 1.0,
        }
    }
}

/// Whether two speeds are made of very different requests.
fn are_unlike(one: &Speed, other: &Speed) -> bool {
    let [size, written] =
        [|it: &Speed| it.total_work() / it.requests(), |it: &Speed| it.work()[1] / it.total_work()];
    // Larger requests are all alike: the kernel splits them, and write-back sizes them by chance.
    let [size, other_size] = [one, other].map(|it| size(it).min(LARGE_WORK));
    one.requests().min(other.requests()) > 0.0
        && ((size / other_size).ln().abs() > 1.0 || (written(one) - written(other)).abs() > 0.5)
}
