//! The timing of a modelled disk.
//!
//! The link and each lane serve first come, first served, so a command's end is known when it arrives.
//! A read goes lanes then link. A write goes link then lanes and is answered early, and later reads
//! queue behind that hidden work. Only a disk that reorders, or favours some, keeps commands waiting unbooked.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use iofair_sched::Op;

use crate::model::STRIPE_BYTES;
use crate::noise::Noise;
use crate::{DeviceModel, Favour};

/// How many waiting reads a reordering disk chooses among, as for SATA.
const REORDER_DEPTH: usize = 32;
/// A reordering disk passes over no read for longer.
const REORDER_PATIENCE_NS: f64 = 500e6;
const FAVOUR_PATIENCE_NS: f64 = 100e6;

#[derive(Clone, Copy)]
pub(crate) struct Command {
    pub id: usize,
    pub op: Op,
    pub offset: u64,
    pub len: u64,
}

/// Times are nanoseconds.
pub(crate) struct Device {
    model: DeviceModel,
    noise: Noise,
    link_free: f64,
    lane_free: Vec<f64>,
    head: u64,
    bytes_until_stall: f64,
    /// When the balance of burst credits will be full again.
    credits_full: f64,
    next_freeze: f64,
    unbooked: Vec<(f64, Command)>,
    /// The end, the order of booking and the id of each booked command.
    booked: BinaryHeap<Reverse<(u64, u64, usize)>>,
    bookings: u64,
}

impl Device {
    pub fn new(model: DeviceModel, noise: Noise) -> Self {
        Self {
            model,
            noise,
            link_free: 0.0,
            lane_free: vec![0.0; model.lanes.max(1)],
            head: 0,
            bytes_until_stall: model.stalls.map_or(0.0, |stalls| stalls.every_mib * 1048576.0),
            credits_full: 0.0,
            next_freeze: 0.0,
            unbooked: Vec::new(),
            booked: BinaryHeap::new(),
            bookings: 0,
        }
    }

    pub fn set_model(&mut self, model: DeviceModel) {
        self.model = model;
        self.lane_free.resize(model.lanes.max(1), 0.0);
    }

    pub fn submit(&mut self, now: u64, command: Command) {
        if self.model.reorders && command.op == Op::Read || self.model.favours.is_some() {
            self.unbooked.push((now as f64, command));
            self.book_nearest(now as f64);
        } else {
            self.book(now as f64, command, 0.5);
        }
    }

    /// When [`finished`](Self::finished) must next be called.
    pub fn next_event(&self) -> Option<u64> {
        let end = self.booked.peek().map(|Reverse((end, ..))| *end);
        let head_free = (!self.unbooked.is_empty()).then(|| self.free().ceil() as u64);
        end.into_iter().chain(head_free).min()
    }

    /// The id of a command that has ended by `now`.
    pub fn finished(&mut self, now: u64) -> Option<usize> {
        self.book_nearest(now as f64);
        self.booked.peek().filter(|Reverse((end, ..))| *end <= now)?;
        self.booked.pop().map(|Reverse((.., id))| id)
    }

    /// When the next waiting command is chosen.
    fn free(&self) -> f64 {
        if self.model.favours.is_some() { self.link_free } else { self.lane_free[0] }
    }

    fn book_nearest(&mut self, now: f64) {
        let patience = self.model.favours.map_or(REORDER_PATIENCE_NS, |_| FAVOUR_PATIENCE_NS);
        while let Some(overdue) = self.unbooked.first().map(|(arrived, _)| now - arrived > patience)
            && (overdue || self.free() <= now)
        {
            let mut best = (f64::INFINITY, 0, 0.0);
            for index in 0..self.unbooked.len().min(if overdue { 1 } else { REORDER_DEPTH }) {
                let (rotation, command) = (self.noise.unit(), self.unbooked[index].1);
                let rank = match self.model.favours {
                    None => self.access_us(command.offset, rotation),
                    Some(Favour::Reads) => f64::from(command.op != Op::Read),
                    Some(Favour::Large) => -(command.len as f64),
                    Some(Favour::LowOffsets) => command.offset as f64,
                };
                if rank < best.0 {
                    best = (rank, index, rotation);
                }
            }
            let (_, command) = self.unbooked.remove(best.1);
            self.book(now, command, best.2);
        }
    }

    fn access_us(&self, offset: u64, rotation: f64) -> f64 {
        if self.model.seek_us == 0.0 || offset == self.head {
            return 0.0;
        }
        let distance = offset.abs_diff(self.head) as f64 / (self.model.size_mib * 1048576.0);
        self.model.seek_us * (rotation + 0.94 * distance.min(1.0).sqrt())
    }

    fn book(&mut self, now: f64, command: Command, rotation: f64) {
        self.freeze(now);
        let end = match command.op {
            Op::Read => {
                let found = self.use_lanes(now, command, rotation);
                let cost = self.use_link(now, command.len);
                self.link_free.max(found + cost)
            }
            Op::Flush => {
                self.use_link(now, 0);
                self.lane_free.iter().copied().fold(self.link_free, f64::max)
            }
            op => {
                // Trimming and zeroing change only the disk's map, which has a byte for each 256.
                let len = if op == Op::Write { command.len } else { (command.len / 256).max(4096) };
                self.use_link(now, len);
                let stored = self.use_lanes(self.link_free, Command { len, ..command }, rotation);
                self.collect_garbage(now, len);
                self.link_free.max(stored - self.ns(self.model.cache_us))
            }
        };
        self.bookings += 1;
        self.booked.push(Reverse(((end as u64).max(now as u64 + 1), self.bookings, command.id)));
    }

    fn ns(&self, us: f64) -> f64 {
        us * self.model.slow * 1e3
    }

    /// Books the link and returns the time that the command takes on it.
    fn use_link(&mut self, now: f64, len: u64) -> f64 {
        let (command_us, transfer_us) = (self.model.command_us, len as f64 / self.model.link_mbps);
        let cost =
            self.ns(if self.model.metered { command_us.max(transfer_us) } else { command_us + transfer_us });
        self.link_free = self.link_free.max(now) + cost;
        if let Some(credits) = self.model.credits {
            self.credits_full = self.credits_full.max(now) + cost / credits.baseline;
            let (paid, tick) =
                (self.credits_full - credits.seconds * 1e9 / credits.baseline, credits.refill_seconds * 1e9);
            if paid > self.link_free {
                self.link_free = if tick > 0.0 { (paid / tick).ceil() * tick } else { paid };
            }
        }
        cost
    }

    /// Books the lanes and returns when the last is done.
    fn use_lanes(&mut self, ready: f64, Command { op, mut offset, len, .. }: Command, rotation: f64) -> f64 {
        let model = &self.model;
        let stripe_us = if op == Op::Read { model.read_us } else { model.write_us };
        // What is paid even for part of a stripe.
        let fixed = if model.seek_us > 0.0 {
            0.0
        } else if stripe_us == model.read_us {
            1.0
        } else {
            0.3
        };
        let scale = self.ns(1.0) * self.noise.factor(self.model.noise);
        let (mut access_us, mut done, end) =
            (self.access_us(offset, rotation), ready, offset.saturating_add(len));
        let mut lane = (offset / STRIPE_BYTES % self.lane_free.len() as u64) as usize;
        self.head = end;
        while offset < end {
            let bytes = (STRIPE_BYTES - offset % STRIPE_BYTES).min(end - offset);
            let part = fixed + (1.0 - fixed) * bytes as f64 / STRIPE_BYTES as f64;
            self.lane_free[lane] = self.lane_free[lane].max(ready) + scale * (access_us + stripe_us * part);
            done = done.max(self.lane_free[lane]);
            lane = if lane + 1 == self.lane_free.len() { 0 } else { lane + 1 };
            (offset, access_us) = (offset + bytes, 0.0);
        }
        done
    }

    fn freeze(&mut self, now: f64) {
        let Some(freezes) = self.model.freezes.filter(|_| now >= self.next_freeze) else { return };
        let length = if self.next_freeze > 0.0 { freezes.length_seconds * 1e9 } else { 0.0 };
        self.next_freeze = now + freezes.every_seconds * 1e9 * self.noise.factor(0.5);
        for free in self.lane_free.iter_mut().chain([&mut self.link_free]) {
            *free = free.max(now) + length;
        }
    }

    fn collect_garbage(&mut self, now: f64, written: u64) {
        let Some(stalls) = self.model.stalls else { return };
        self.bytes_until_stall -= written as f64;
        if self.bytes_until_stall < 0.0 {
            self.bytes_until_stall = stalls.every_mib * 1048576.0 * self.noise.factor(0.5);
            let length = self.ns(stalls.length_us);
            self.lane_free.iter_mut().for_each(|free| *free = free.max(now) + length);
        }
    }
}
