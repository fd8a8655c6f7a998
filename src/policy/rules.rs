//! Settings that are each valid, but not together.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU64;

use iofair_sched::{Fair, GroupSettings, Instant, Rate, Rates, Schedule};

use super::{GroupKey, Line, Policy, lineage};
use crate::text::composed;
use crate::units::show_size;

impl Policy {
    /// The line and reason of two groups that look like one, so that half of its settings would be lost.
    pub(super) fn twin_names(&self) -> Option<(Line, String)> {
        let mut seen = BTreeMap::new();
        self.groups.iter().find_map(|(name, group)| {
            let other = seen.insert(composed(name), &group.lines.table)?;
            let (first, second) = (other.min(&group.lines.table), other.max(&group.lines.table));
            let (name, first) = (composed(name), self.refer(first, second));
            Some((
                second.clone(),
                format!("the accents of {name:?} are encoded otherwise on {first}; copy it from there"),
            ))
        })
    }

    /// The line and reason of the first volume with a path that is also a socket's.
    pub(super) fn shared_socket(&self) -> Option<(Line, String)> {
        // Hashed, as paths are slow to put in order.
        let mut paths = HashMap::new();
        self.socket_paths().into_iter().for_each(|path| *paths.entry(path).or_insert(0) += 1);
        self.volumes.iter().rev().find_map(|volume| {
            if paths.contains_key(&volume.image.path) {
                let (name, path) = (&volume.image.name, &volume.image.path);
                let reason =
                    format!("volume {name:?}: {path:?} is also named as a socket; give each its own path");
                return Some((volume.lines.of("path"), reason));
            }
            let (name, path) =
                (&volume.image.name, volume.vhost_user.as_ref().filter(|&path| paths[path] > 1)?);
            let reason =
                format!("volume {name:?}: vhost-user {path:?} is named twice; give each socket its own path");
            Some((volume.lines.of("vhost-user"), reason))
        })
    }

    /// The line and reason of the first setting that the scheduler would not enforce.
    pub(super) fn refused_setting(&self) -> Option<(Line, String)> {
        let (mut scheduler, now) = (Fair::new(), Instant::from_nanos(0));
        let mut ids = BTreeMap::new();
        for (name, group) in &self.groups {
            let parent = lineage(name).nth(1).and_then(|parent| ids.get(parent).copied());
            let error = match scheduler.add_group(now, parent, &group.settings) {
                Ok(id) => {
                    ids.insert(name.as_str(), id);
                    continue;
                }
                Err(error) => error,
            };
            let blamed = GroupKey::ALL.into_iter().find(|key| {
                let mut without = group.settings;
                key.clear(&mut without);
                scheduler.add_group(now, parent, &without).err() != Some(error)
            });
            let line = blamed.map_or(group.lines.table.clone(), |key| group.lines.of(key.name()));
            return Some((line, format!("group {name:?}: {error}")));
        }
        None
    }
}

pub fn has_cap(settings: &GroupSettings) -> bool {
    settings.max != Rates::default()
}

/// What a key that is set needs beside it, and lacks.
pub(super) fn lack(key: GroupKey, settings: &GroupSettings) -> Option<Lack> {
    let lack = match key {
        GroupKey::Burst | GroupKey::BurstMax | GroupKey::Watermark if !has_cap(settings) => {
            Lack { what: "cap", remedy: "max, read-max or write-max" }
        }
        GroupKey::BurstMax if settings.burst.is_zero() => {
            Lack { what: "burst", remedy: r#"one such as burst = "5s""# }
        }
        _ => return None,
    };
    (!key.show(settings).is_empty()).then_some(lack)
}

pub(super) struct Lack {
    pub what: &'static str,
    remedy: &'static str,
}

/// The key to blame and the reason, if a group's settings cannot all take effect.
pub fn contradiction(settings: &GroupSettings) -> Option<(GroupKey, String)> {
    let stranded = GroupKey::ALL.into_iter().find_map(|key| {
        let (Lack { what, remedy }, name) = (lack(key, settings)?, key.name());
        let value = key.show(settings).join(" and ");
        Some((key, format!("{name} ({value}) does nothing without a {what}; add {remedy}, or remove it")))
    });
    stranded
        .or_else(|| RATE_KINDS.iter().find_map(|kind| kind.low_burst_max(settings)))
        .or_else(|| floor_above_cap(&settings.min, settings))
}

pub(super) fn floor_above_cap(floors: &Rates, caps: &GroupSettings) -> Option<(GroupKey, String)> {
    RATE_KINDS.iter().find_map(|kind| kind.floor_above_cap(floors, caps))
}

/// Bytes or requests. Rates are compared only within one.
struct RateKind {
    part: fn(Rate) -> Option<NonZeroU64>,
    show: fn(u64) -> String,
}

const RATE_KINDS: [RateKind; 2] = [
    RateKind { part: |rate| rate.bytes_per_second, show: |bytes| show_size(bytes) + "/s" },
    RateKind { part: |rate| rate.iops, show: |iops| format!("{iops}iops") },
];

impl RateKind {
    fn parts(&self, rates: &Rates, unset: u64) -> [u64; 3] {
        [rates.total, rates.read, rates.write].map(|rate| (self.part)(rate).map_or(unset, NonZeroU64::get))
    }

    fn floor_above_cap(&self, floors: &Rates, caps: &GroupSettings) -> Option<(GroupKey, String)> {
        let [min, read_min, write_min] = self.parts(floors, 0);
        let [max, read_max, write_max] = self.parts(&caps.max, u64::MAX);
        let burst_max = (self.part)(caps.burst_max).map_or(u64::MAX, NonZeroU64::get);
        let pairs = [
            (GroupKey::Min, "min", min, "max", max),
            (GroupKey::Min, "min", min, "read-max plus write-max", read_max.saturating_add(write_max)),
            (GroupKey::ReadMin, "read-min", read_min, "read-max", read_max),
            (GroupKey::ReadMin, "read-min", read_min, "max", max),
            (GroupKey::WriteMin, "write-min", write_min, "write-max", write_max),
            (GroupKey::WriteMin, "write-min", write_min, "max", max),
            (GroupKey::WriteMin, "read-min plus write-min", read_min.saturating_add(write_min), "max", max),
            (GroupKey::Min, "min", min, "burst-max", burst_max),
            (GroupKey::ReadMin, "read-min", read_min, "burst-max", burst_max),
            (GroupKey::WriteMin, "write-min", write_min, "burst-max", burst_max),
        ];
        let (key, floor_name, floor, cap_name, cap) =
            pairs.into_iter().find(|&(_, _, floor, _, cap)| floor > cap)?;
        let (floor, cap) = ((self.show)(floor), (self.show)(cap));
        Some((
            key,
            format!("{floor_name} ({floor}) is above {cap_name} ({cap}); lower the floor or raise the cap"),
        ))
    }

    /// At or below the caps it would leave no room for a burst, and below a floor it would break that.
    fn low_burst_max(&self, settings: &GroupSettings) -> Option<(GroupKey, String)> {
        let most = (self.part)(settings.burst_max)?.get();
        let in_all = |rates, key: &str| match self.parts(rates, 0) {
            [0, read, 0] => (format!("read-{key}"), read),
            [0, 0, write] => (format!("write-{key}"), write),
            [0, read, write] => (format!("read-{key} plus write-{key}"), read.saturating_add(write)),
            [total, ..] => (key.to_owned(), total),
        };
        let others = [in_all(&settings.max, "max"), in_all(&settings.min, "min")];
        let (name, rate) = others.into_iter().find(|(_, rate)| most <= *rate)?;
        let (most, rate) = ((self.show)(most), (self.show)(rate));
        Some((
            GroupKey::BurstMax,
            format!("burst-max ({most}) is not above {name} ({rate}); raise it, or remove it"),
        ))
    }
}
