//! The device time and the unloaded latency of each class of command.
//!
//! A table has no formula to get wrong, so it fits disks that add a command's cost to its bytes', take
//! the larger, or seek. It is corrected from two facts. The commands that end in a period cannot have
//! cost more than the period; and if they queued inside the disk all along, they cost no less.

use alloc::vec::Vec;

use crate::tuning::{
    FIRST_GUESS, HIDDEN_WRITES_LAST, PERIOD, PERIOD_COMMANDS, QUEUEING, REQUEST_UNITS, SEEK, SMOOTHING,
    THRIFT,
};
use crate::units::{DeviceTime, Time, blend};
use crate::{Dispatch, Learned, Op};

pub(crate) const PAGE: u64 = 4096;
/// Sizes are classed by powers of two, from a page to the largest command.
const SIZES: usize = (Dispatch::MAX_BYTES / PAGE).ilog2() as usize + 1;
const CLASSES: usize = 7 * SIZES;

/// The bits from one size to the next. Trims reach gigabytes, so their classes are further apart.
fn size_step(moves_data: bool) -> usize {
    if moves_data { 1 } else { 2 }
}

/// The largest piece of this operation that the table tells apart.
pub(crate) fn largest_piece(op: Op) -> u64 {
    PAGE << ((SIZES - 1) * size_step(op.moves_data()))
}

/// A kind of command, and its size against that of its class.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Class {
    index: u8,
    scale: f32,
}

impl Class {
    pub fn of(op: Op, len: u64, sequential: bool) -> Self {
        let row = match op {
            Op::Read => usize::from(sequential),
            Op::Write => 2 + usize::from(sequential),
            Op::Flush => 4,
            Op::Trim => 5,
            Op::Zero => 6,
        };
        let (len, step) = (len.clamp(PAGE, largest_piece(op)), size_step(op.moves_data()));
        let size = (len / PAGE).ilog2() as usize >> (step - 1);
        // Between two classes, half of the cost is taken to grow with the size.
        let scale = (1.0 + (len >> (size * step)) as i32 as f32 / PAGE as f32) / 2.0;
        Self { index: (row * SIZES) as u8 + size as u8, scale }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    /// Both are zero until a command has ended.
    device: DeviceTime,
    latency: Time,
    /// It has been seen on an empty disk, so `latency` holds no wait for others.
    is_trusted: bool,
    /// It has been seen with no seek and hardly a wait.
    has_followed: bool,
    /// Scaled commands in this period.
    count: f64,
}

#[derive(Debug, Default)]
struct Period {
    began: Time,
    commands: f64,
    latency: Time,
    unloaded: Time,
    /// Time for which the disk had no command.
    empty: Time,
    is_paced: bool,
}

/// A command that the disk has finished.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub class: Class,
    pub latency: Time,
    /// The commands that were in the disk before it.
    pub ahead: u32,
    /// No other command's work was, not even in the cache.
    pub was_alone: bool,
    /// It began where the disk's command before it ended.
    pub follows: bool,
}

#[derive(Debug)]
pub(crate) struct Costs {
    entries: Vec<Entry>,
    period: Period,
    /// The mean unloaded latency of recent commands.
    typical_latency: Time,
    /// The most that it can cost a read to begin somewhere else.
    seek: Option<Time>,
}

impl Default for Costs {
    fn default() -> Self {
        let entries = alloc::vec![Entry::default(); CLASSES];
        Self { entries, period: Period::default(), typical_latency: Time::ZERO, seek: None }
    }
}

impl Costs {
    pub fn save(&self) -> impl Iterator<Item = f64> {
        self.entries.iter().flat_map(|it| [it.device.in_seconds(), it.latency.in_seconds()])
    }

    /// Also returns the numbers after its own. Nothing is trusted yet, since the disk may have changed.
    pub fn load(numbers: &[f64]) -> Option<(Self, &[f64])> {
        let (own, rest) = numbers.split_at_checked(2 * CLASSES)?;
        let entries = own.as_chunks().0.iter().map(|&[device, latency]| Entry {
            device: DeviceTime::seconds(device).min(PERIOD.full()),
            latency: Time::seconds(latency).min(PERIOD),
            ..Entry::default()
        });
        Some((Self { entries: entries.collect(), ..Self::default() }, rest))
    }

    pub fn device_time(&self, class: Class) -> DeviceTime {
        let known = self.entries[usize::from(class.index)].device;
        (if known > DeviceTime::ZERO { known } else { self.guess(class.index.into()) }) * class.scale.into()
    }

    /// The least latency that has lately been seen, or zero, and whether the disk was empty then.
    pub fn latency(&self, class: Class) -> (Time, bool) {
        let entry = &self.entries[usize::from(class.index)];
        (entry.latency * class.scale.into(), entry.is_trusted)
    }

    pub fn seek(&self) -> Option<Time> {
        self.seek
    }

    pub fn may_seek(&self) -> bool {
        self.seek.is_some_and(|seek| seek > SEEK / 2.0)
    }

    pub fn typical_latency(&self) -> Time {
        self.typical_latency
    }

    /// Scales from the nearest known size of the same kind.
    #[cold]
    fn guess(&self, index: usize) -> DeviceTime {
        let row = index / SIZES * SIZES;
        let units =
            |index: usize| REQUEST_UNITS + (PAGE << ((index - row) * size_step(row < 4 * SIZES))) as f64;
        let known = (row..row + SIZES).filter(|&other| self.entries[other].device > DeviceTime::ZERO);
        match known.min_by_key(|other| other.abs_diff(index)) {
            Some(other) => self.entries[other].device * (units(index) / units(other)),
            None => FIRST_GUESS * (units(index) / units(row)),
        }
    }

    /// Notes that the disk has had no command from `since` until `now`.
    pub fn on_empty(&mut self, since: Time, now: Time) {
        self.period.empty += now - since.max(self.period.began);
    }

    /// A pace that rests on the table must not be taken for the disk's limit.
    pub fn on_paced(&mut self) {
        self.period.is_paced = true;
    }

    #[inline(always)]
    pub fn on_complete(&mut self, Timing { class, latency, ahead, was_alone, follows }: Timing) {
        let (entry, scale) = (&mut self.entries[usize::from(class.index)], f64::from(class.scale));
        let seen = latency.max(Time::TICK) / scale;
        let row = usize::from(class.index) / SIZES;
        let is_moved_stream = row % 2 == 1 && row < 4 && !follows;
        // The latency of a large random read is mostly its bytes.
        let shows_seek =
            if is_moved_stream { entry.has_followed } else { usize::from(class.index) < SIZES / 2 };
        if was_alone && row < 2 && !follows && shows_seek {
            let seek =
                (latency - if is_moved_stream { entry.latency * scale } else { Time::ZERO }).max(Time::ZERO);
            // Hidden writes only ever make it look longer.
            let known = self.seek.get_or_insert(seek);
            let weight = if seek * 3.0 < *known { 1.0 / 2.0 } else { SMOOTHING };
            blend(known, seek.min(*known * 2.0 + SEEK), weight);
        }
        entry.has_followed |= follows && ahead < 2;
        let was_alone = was_alone && !is_moved_stream;
        if entry.latency == Time::ZERO {
            (entry.latency, entry.device) = (seen, seen.full() / f64::from(ahead + 1));
        } else if was_alone && entry.is_trusted {
            let bounded = seen.min(entry.latency * 2.0);
            blend(&mut entry.latency, bounded, SMOOTHING);
        } else if was_alone || seen * 2.0 < entry.latency || seen < entry.latency && !entry.is_trusted {
            (entry.latency, entry.device) = (seen, entry.device.min(seen.full()));
        }
        entry.is_trusted |= was_alone;
        entry.count += scale;
        self.period.commands += 1.0;
        self.period.latency += latency;
        self.period.unloaded += entry.latency * scale;
    }

    /// Corrects the table, if the period has been long enough.
    pub fn review(&mut self, now: Time) {
        let Period { began, commands, latency, unloaded, empty, is_paced } = self.period;
        let length = now - began;
        if length < PERIOD || commands < PERIOD_COMMANDS && length < HIDDEN_WRITES_LAST {
            return;
        }
        let predicted: DeviceTime = self.entries.iter().map(|entry| entry.device * entry.count).sum();
        let was_full = latency > unloaded * QUEUEING * if is_paced { QUEUEING * 2.0 } else { 1.0 }
            && empty < self.typical_latency;
        if commands > 0.0 {
            let error = length.full() / predicted;
            // A period in which the load fell away can look full, so costs rise slowly.
            let rise = if was_full { SMOOTHING * (latency / unloaded / QUEUEING).min(8.0) } else { 0.0 };
            let factor = error.min(1.0 + rise);
            for entry in self.entries.iter_mut().filter(|entry| entry.count > 0.0) {
                (entry.device, entry.count) = ((entry.device * factor).max(Time::TICK.full()), 0.0);
            }
            self.typical_latency = unloaded / commands;
        }
        self.period = Period { began: now, ..Period::default() };
    }

    /// The largest piece from `smallest` up that takes no longer than `budget`.
    pub fn fitting_bytes(&self, op: Op, smallest: u64, budget: DeviceTime) -> u64 {
        self.grow(op, smallest, |_, doubled| doubled <= budget)
    }

    /// Doubles a piece for as long as that is known to cost hardly more, as on a metered volume.
    pub fn thrifty_bytes(&self, op: Op, bytes: u64) -> u64 {
        self.grow(op, bytes, |cost, doubled| doubled < cost * THRIFT)
    }

    fn grow(&self, op: Op, bytes: u64, is_worth: impl Fn(DeviceTime, DeviceTime) -> bool) -> u64 {
        let cost = |bytes: u64| self.device_time(Class::of(op, bytes, true));
        let mut bytes = bytes.clamp(PAGE, largest_piece(op));
        while bytes < largest_piece(op) && is_worth(cost(bytes), cost(2 * bytes)) {
            bytes *= 2;
        }
        bytes
    }

    pub fn learned(&self, op: Op) -> Learned {
        let entry = |len, sequential| {
            let entry = self.entries[usize::from(Class::of(op, len, sequential).index)];
            (entry.device > DeviceTime::ZERO).then_some(entry)
        };
        let speed = |len: u64| Some(len as f64 / entry(len, true).or(entry(len, false))?.device.in_seconds());
        Learned {
            bytes_per_second: (SIZES / 2..SIZES).filter_map(|size| speed(PAGE << size)).reduce(f64::max),
            iops: entry(PAGE, false).map(|entry| 1.0 / entry.device.in_seconds()),
            latency: entry(PAGE, false).map(|entry| entry.latency.into()),
        }
    }
}
