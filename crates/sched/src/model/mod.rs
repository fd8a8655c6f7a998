//! What is known of the disk: observations in, costs and solo speeds out.

mod costs;
mod load;
mod meter;
mod profile;
mod run;
mod samples;
mod shape;
mod visits;

use alloc::vec::Vec;

pub(crate) use self::costs::{Class, Costs, PAGE};
pub(crate) use self::load::{Load, Price};
pub(crate) use self::meter::{Access, Command, Marks, Meter};
use self::profile::Profiles;
pub(crate) use self::shape::{Shape, units};
use crate::tuning::RECENT;
use crate::units::Time;
use crate::{Learned, Op};

/// The saved form is this, then numbers of 64 bits, least significant byte first.
const VERSION: f64 = 1.0;
/// No saved number of seconds, units or samples is this large.
const ABSURD: f64 = 1e12;

#[derive(Debug, Default)]
pub(crate) struct Model {
    pub costs: Costs,
    pub profiles: Profiles,
    pub meter: Meter,
}

impl Model {
    pub fn save(&self) -> Vec<u8> {
        let numbers = [VERSION].into_iter().chain(self.costs.save()).chain(self.profiles.save());
        numbers.flat_map(f64::to_le_bytes).collect()
    }

    /// `None` for another version, or numbers that no measurement gives.
    pub fn load(now: Time, bytes: &[u8]) -> Option<Self> {
        let (words, []) = bytes.as_chunks() else { return None };
        let numbers: Vec<f64> = words.iter().copied().map(f64::from_le_bytes).collect();
        let is_sane = numbers.iter().all(|number| (0.0..ABSURD).contains(number));
        let (costs, rest) = Costs::load(numbers.strip_prefix(&[VERSION]).filter(|_| is_sane)?)?;
        Some(Self { costs, profiles: Profiles::load(rest, now - RECENT)?, ..Self::default() })
    }

    /// A tenant measured alone says more than the table of costs, which mixed traffic blurs.
    pub fn learned(&self, now: Time, op: Op) -> Learned {
        let [bytes_per_second, iops] = self.profiles.best_speeds(now - RECENT, f64::from(op == Op::Read));
        let table = self.costs.learned(op);
        Learned {
            bytes_per_second: bytes_per_second.or(table.bytes_per_second),
            iops: iops.or(table.iops),
            ..table
        }
    }
}
