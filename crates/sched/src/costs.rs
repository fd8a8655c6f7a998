//! Device time: how much of the disk's capacity each class of command takes.
//!
//! A table has no formula to get wrong, so it fits disks that add a command's cost to its bytes', take
//! the larger, or seek. It is corrected from two facts. The commands that end in a window cannot have
//! cost more than the window; and if they queued inside the disk all along, they cost no less.

use alloc::vec::Vec;
use core::time::Duration;

use crate::time::{MICROSECOND, MILLISECOND, blend};
use crate::{Learned, Op};

/// Sizes are classed by powers of two, from 4 KiB to 1 MiB.
const SIZES: usize = 9;
const SMALLEST_BYTES: u64 = 4096;
const CLASSES: usize = 7 * SIZES;
/// A window ends when it has both this length and this many commands, or at four times the length.
const WINDOW_NS: u64 = 100 * MILLISECOND;
const WINDOW_COMMANDS: u32 = 32;
/// Commands that take this many times their unloaded latency are queueing.
const QUEUEING: f64 = 1.5;
/// A window in which the load fell away can look full, so it raises a cost by no more than this.
const MOST_RISE: f64 = 1.2;
/// For a class that has never ended a command. It serves only to order the first few.
const FIRST_GUESS_NS: f64 = 100.0 * MICROSECOND as f64;
/// A class's first commands may all have waited behind others, so its latency counts only after this many.
const TRUSTED_COMMANDS: u8 = 8;
/// A write may slow reads down for this long after it was answered.
const WRITE_SHADOW_NS: u64 = 500 * MILLISECOND;

/// A kind of command, and its size against that of its class.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Class {
    index: u8,
    scale: f32,
}

impl Class {
    #[inline]
    pub fn of(op: Op, len: u64, sequential: bool) -> Self {
        let (row, len) = match op {
            Op::Read => (usize::from(sequential), len),
            Op::Write => (2 + usize::from(sequential), len),
            Op::Flush => (4, 0),
            // These reach gigabytes, and their cost grows slowly.
            Op::Trim => (5, len >> 10),
            Op::Zero => (6, len >> 10),
        };
        let len = len.clamp(SMALLEST_BYTES, SMALLEST_BYTES << (SIZES - 1)) as u32;
        let size = (len / SMALLEST_BYTES as u32).ilog2();
        // Between two classes, half of the cost is taken to grow with the size.
        let scale = 0.5 + (len >> size) as f32 / (2 * SMALLEST_BYTES) as f32;
        Self { index: (row * SIZES) as u8 + size as u8, scale }
    }

    fn is_read(self) -> bool {
        usize::from(self.index) < 2 * SIZES
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    /// Zero until a command has ended.
    device_ns: f64,
    unloaded_ns: f64,
    /// How many commands have ended, up to `TRUSTED_COMMANDS`.
    seen: u8,
    /// Its device time rests on more than a guess from one command.
    settled: bool,
    /// Scaled commands in this window.
    count: f64,
}

#[derive(Debug, Default)]
struct Window {
    began: u64,
    commands: u32,
    latency_ns: f64,
    unloaded_ns: f64,
    idle_ns: u64,
}

#[derive(Debug)]
pub(crate) struct Costs {
    entries: Vec<Entry>,
    window: Window,
    idle_since: Option<u64>,
    shadow_until: u64,
    /// The mean unloaded latency of recent commands.
    pub typical_latency_ns: f64,
}

impl Costs {
    pub fn new() -> Self {
        Self {
            entries: alloc::vec![Entry::default(); CLASSES],
            window: Window::default(),
            idle_since: Some(0),
            shadow_until: 0,
            typical_latency_ns: 0.0,
        }
    }

    pub fn save(&self) -> impl Iterator<Item = f64> {
        let entry = |it: &Entry| [it.device_ns, it.unloaded_ns, it.seen.into(), it.settled.into()];
        [self.typical_latency_ns].into_iter().chain(self.entries.iter().flat_map(entry))
    }

    /// Also returns the numbers after its own.
    pub fn load(numbers: &[f64]) -> Option<(Self, &[f64])> {
        let (&typical_latency_ns, rest) = numbers.split_first()?;
        let (own, rest) = rest.split_at_checked(4 * CLASSES)?;
        let entries = own.as_chunks().0.iter().map(|&[device_ns, unloaded_ns, seen, settled]| {
            let seen = TRUSTED_COMMANDS.min(seen as u8);
            Entry { device_ns, unloaded_ns, seen, settled: settled > 0.0, count: 0.0 }
        });
        Some((Self { entries: entries.collect(), typical_latency_ns, ..Self::new() }, rest))
    }

    #[inline]
    pub fn device_ns(&self, class: Class) -> f64 {
        let known = self.entries[usize::from(class.index)].device_ns;
        f64::from(class.scale) * if known > 0.0 { known } else { self.guess_ns(usize::from(class.index)) }
    }

    /// Zero if unknown.
    #[inline]
    pub fn unloaded_ns(&self, class: Class) -> f64 {
        let entry = &self.entries[usize::from(class.index)];
        if entry.seen == TRUSTED_COMMANDS { entry.unloaded_ns * f64::from(class.scale) } else { 0.0 }
    }

    /// The unloaded latency of the smallest random read that has been seen, or zero.
    pub fn random_latency_ns(&self) -> f64 {
        self.entries[..SIZES].iter().map(|entry| entry.unloaded_ns).find(|&ns| ns > 0.0).unwrap_or(0.0)
    }

    /// Scales from the nearest known size of the same kind.
    #[cold]
    fn guess_ns(&self, index: usize) -> f64 {
        let row = index / SIZES * SIZES;
        let known = (row..row + SIZES).filter(|&other| self.entries[other].device_ns > 0.0);
        let weight = |index: usize| f64::from(4 + (1 << (index - row)));
        known
            .min_by_key(|other| other.abs_diff(index))
            .map_or(FIRST_GUESS_NS * weight(index) / 5.0, |other| {
                self.entries[other].device_ns * weight(index) / weight(other)
            })
    }

    #[inline]
    pub fn on_dispatch(&mut self, now: u64) {
        if let Some(since) = self.idle_since.take() {
            self.window.idle_ns += now.saturating_sub(since.max(self.window.began));
        }
    }

    /// Whether the disk may still be working on writes that it has answered.
    pub fn is_shadowed(&self, now: u64) -> bool {
        now < self.shadow_until
    }

    pub fn on_idle(&mut self, now: u64) {
        self.idle_since = Some(now);
    }

    /// Learns from a command that went to the disk behind `ahead` others.
    #[inline]
    pub fn on_complete(&mut self, now: u64, class: Class, latency_ns: u64, ahead: u32) {
        let (entry, scale) = (&mut self.entries[usize::from(class.index)], f64::from(class.scale));
        let latency_ns = latency_ns.max(1) as i64 as f64;
        let unloaded_ns = entry.unloaded_ns * scale;
        if unloaded_ns == 0.0 {
            entry.unloaded_ns = latency_ns / scale;
            entry.device_ns = entry.unloaded_ns / f64::from(ahead + 1);
        } else if latency_ns < unloaded_ns {
            let weight =
                if latency_ns < unloaded_ns / 2.0 || entry.seen < TRUSTED_COMMANDS { 0.75 } else { 0.125 };
            blend(&mut entry.unloaded_ns, latency_ns / scale, weight);
            entry.device_ns = entry.device_ns.min(entry.unloaded_ns * 2.0);
        } else if ahead == 0 && (now >= self.shadow_until || !class.is_read()) {
            let weight = if now >= self.shadow_until { 0.125 } else { 0.002 };
            blend(&mut entry.unloaded_ns, latency_ns.min(2.0 * unloaded_ns) / scale, weight);
        }
        if !entry.settled && ahead == 0 {
            (entry.device_ns, entry.settled) = (entry.unloaded_ns, true);
        }
        entry.seen = TRUSTED_COMMANDS.min(entry.seen + 1);
        if !class.is_read() {
            self.shadow_until = now + WRITE_SHADOW_NS;
        }
        entry.count += scale;
        self.window.commands += 1;
        self.window.latency_ns += latency_ns;
        self.window.unloaded_ns += entry.unloaded_ns * scale;
    }

    /// Ends the window if it is long enough.
    pub fn review(&mut self, now: u64) {
        let length = now.saturating_sub(self.window.began);
        if length >= WINDOW_NS && self.window.commands >= WINDOW_COMMANDS || length >= 4 * WINDOW_NS {
            self.learn(now, false);
        }
    }

    /// Corrects the table from the window so far, and starts another. `full` says that the load was
    /// enough to fill the disk.
    pub fn learn(&mut self, now: u64, full: bool) {
        self.on_dispatch_if_idle(now);
        let Window { began, commands, latency_ns, unloaded_ns, idle_ns } = self.window;
        let length_ns = now.saturating_sub(began).max(1) as f64;
        let predicted_ns: f64 = self.entries.iter().map(|entry| entry.count * entry.device_ns).sum();
        let saturated = (full || latency_ns > QUEUEING * unloaded_ns) && (idle_ns as f64) < 0.02 * length_ns;
        let error_ns = length_ns - predicted_ns;
        if commands >= WINDOW_COMMANDS / 8 && (error_ns < 0.0 || saturated) {
            // Small commands are the ones that overlap unseen, so an excess is most likely theirs.
            let blame = |index: usize, entry: &Entry| {
                let size = if error_ns < 0.0 { f64::from(4 + (1 << (index % SIZES))) } else { 1.0 };
                entry.count * entry.device_ns / size
            };
            let parts = self.entries.iter().enumerate().map(|(i, e)| blame(i, e) * e.count * e.device_ns);
            let step = if full { 1.0 } else { 0.7 } * error_ns / parts.sum::<f64>();
            for (index, entry) in self.entries.iter_mut().enumerate().filter(|(_, e)| e.count > 0.0) {
                let factor =
                    (1.0 + step * blame(index, entry)).clamp(0.25, if full { 4.0 } else { MOST_RISE });
                entry.device_ns = (entry.device_ns * factor).min(entry.unloaded_ns * 16.0).max(1.0);
                entry.settled |= saturated;
            }
        }
        if commands > 0 {
            self.typical_latency_ns = unloaded_ns / f64::from(commands);
        }
        self.restart(now);
    }

    /// Forgets the window so far.
    pub fn restart(&mut self, now: u64) {
        self.entries.iter_mut().for_each(|entry| entry.count = 0.0);
        self.window = Window { began: now, ..Window::default() };
    }

    fn on_dispatch_if_idle(&mut self, now: u64) {
        if self.idle_since.is_some() {
            self.on_dispatch(now);
            self.on_idle(now);
        }
    }

    /// Doubles a piece for as long as that is known to cost hardly more, as on a metered volume.
    pub fn thrifty_bytes(&self, op: Op, mut bytes: u64) -> u64 {
        let cost = |bytes: u64| self.device_ns(Class::of(op, bytes, true));
        while bytes < SMALLEST_BYTES << (SIZES - 1) && cost(2 * bytes) < 1.25 * cost(bytes) {
            bytes *= 2;
        }
        bytes
    }

    pub fn learned(&self, op: Op) -> Learned {
        let entry = |len, sequential| self.entries[usize::from(Class::of(op, len, sequential).index)];
        let known = |entry: Entry| (entry.device_ns > 0.0).then_some(entry);
        let speed = |len: u64| {
            let entry = known(entry(len, true)).or(known(entry(len, false)))?;
            Some(len as f64 * 1e9 / entry.device_ns)
        };
        let small = known(entry(SMALLEST_BYTES, false));
        Learned {
            bytes_per_second: (4..SIZES).filter_map(|size| speed(SMALLEST_BYTES << size)).reduce(f64::max),
            iops: small.map(|entry| 1e9 / entry.device_ns),
            latency: small.map(|entry| Duration::from_nanos(entry.unloaded_ns as u64)),
        }
    }
}
