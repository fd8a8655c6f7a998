//! From the engine's figures for each disk to one [`Status`].

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use iofair_cgroup::{PerFlow, Speed};
use iofair_engine::{Activity, DiskStats};
use iofair_sched::{GaveWay, GroupStatus, Hold};

use super::forecast::Use;
use super::{Disk, Group, GroupOnDisk, JSON_VERSION, Learned, Promise, Status, Traffic, Treatment, Volume};
use crate::policy::{Mode, Policy, lineage};

impl Status {
    /// Leaves `uptime_seconds` and the addresses to the caller.
    pub fn gather(policy: &Policy, disks: &[DiskStats]) -> Self {
        let mut status = Self { version: JSON_VERSION, ..Self::default() };
        for (name, group) in &policy.groups {
            let mode = Some(policy.mode_of(name));
            let mut summed = Group { settings: (&group.settings).into(), mode, ..Group::default() };
            let (mut activity, mut dirty_bytes) = (Activity::default(), 0);
            for (disk, here) in disks.iter().filter_map(|disk| Some((disk, disk.groups.get(name)?))) {
                let (share, progress) = (here.status.share, here.status.progress);
                let (traffic, treatment) =
                    (traffic(&here.activity, here.dirty_bytes), treatment(&here.status));
                activity.add(&here.activity);
                dirty_bytes += here.dirty_bytes;
                summed.treatment.add(&treatment);
                summed.disks.insert(disk.name.clone(), GroupOnDisk { traffic, treatment, share, progress });
            }
            summed.traffic = traffic(&activity, dirty_bytes);
            status.groups.insert(name.clone(), summed);
        }
        let declared: BTreeMap<_, _> =
            policy.volumes.iter().map(|volume| (&volume.image.name, volume)).collect();
        for disk in disks {
            status.disks.insert(disk.name.clone(), describe(disk));
            status.forecast_volumes(policy, disk);
            for (name, volume) in &disk.volumes {
                let described = Volume {
                    group: declared.get(name).map(|declared| declared.group.clone()).unwrap_or_default(),
                    disk: disk.name.clone(),
                    connections: volume.connections,
                    errors: volume.errors,
                    cache: declared.get(name).map_or("direct", |declared| declared.cache()).to_owned(),
                    dirty_bytes: volume.dirty_bytes,
                    failed_bytes: volume.failed_bytes,
                    ..Volume::default()
                };
                status.volumes.insert(name.clone(), described);
            }
        }
        status
    }

    fn forecast_volumes(&mut self, policy: &Policy, disk: &DiskStats) {
        let serving = policy.exports().filter(|(name, _)| disk.volumes.contains_key(*name));
        let serving: BTreeSet<_> = serving.map(|(_, group)| group).collect();
        if serving.iter().all(|name| policy.mode_of(name) == Mode::Enforce) {
            return;
        }
        let mut own = BTreeMap::<&str, (Speed, f64)>::new();
        for (name, group) in &disk.groups {
            let it = &group.activity.last_second;
            let speed = PerFlow([it.disk_read_bytes, it.disk_write_bytes, it.reads, it.writes]).amount();
            // A group's counters include its children's.
            for (name, sign) in lineage(name).zip([1.0, -1.0]) {
                let sum = own.entry(name).or_default();
                sum.0 += speed.times(sign);
                sum.1 += (it.wait_time + it.disk_time).as_secs_f64() * sign;
            }
        }
        own.retain(|name, _| serving.contains(name));
        let occupied = own.values().map(|(_, waiting)| waiting).sum::<f64>().min(1.0);
        let used = |(name, (speed, waiting)): (&str, (_, f64))| {
            (name.to_owned(), Use { speed, waiting: waiting.min(1.0), is_outsider: false })
        };
        let uses: BTreeMap<_, _> = own.into_iter().map(used).collect();
        for (name, used) in &uses {
            let Some(group) = self.groups.get_mut(name).filter(|it| it.mode == Some(Mode::Watch)) else {
                continue;
            };
            let stalled = Treatment { stalled: Some(used.waiting), ..Treatment::default() };
            group.treatment.add(&stalled);
            group.disks.entry(disk.name.clone()).and_modify(|here| here.treatment.add(&stalled));
        }
        // The scheduler does not see what goes round it.
        self.disks.entry(disk.name.clone()).and_modify(|disk| disk.busy = disk.busy.max(occupied));
        self.forecast(&disk.name, occupied, &uses);
    }
}

fn describe(disk: &DiskStats) -> Disk {
    let mut activity = Activity::default();
    let top_groups = disk.groups.iter().filter(|(name, _)| !name.contains('/'));
    top_groups.for_each(|(_, group)| activity.add(&group.activity));
    let learned = |learned: iofair_sched::Learned| Learned {
        bytes_per_second: learned.bytes_per_second,
        iops: learned.iops,
        latency_seconds: seconds(learned.latency),
    };
    Disk {
        driver: disk.driver.clone(),
        hung: false,
        busy: disk.status.busy,
        in_flight: disk.status.in_flight,
        taking_turns: disk.status.taking_turns,
        learned_read: learned(disk.status.read),
        learned_write: learned(disk.status.write),
        traffic: traffic(&activity, disk.volumes.values().map(|volume| volume.dirty_bytes).sum()),
    }
}

pub(super) fn traffic(activity: &Activity, dirty_bytes: u64) -> Traffic {
    let Activity { total, last_second, latency } = activity;
    Traffic {
        read_bytes: total.read_bytes,
        write_bytes: total.write_bytes,
        disk_read_bytes: total.disk_read_bytes,
        disk_write_bytes: total.disk_write_bytes,
        dirty_bytes,
        reads: total.reads,
        writes: total.writes,
        flushes: total.flushes,
        trims: total.trims,
        zeroes: total.zeroes,
        errors: total.errors,
        wait_seconds: total.wait_time.as_secs_f64(),
        disk_seconds: total.disk_time.as_secs_f64(),
        read_bytes_per_second: last_second.read_bytes as f64,
        write_bytes_per_second: last_second.write_bytes as f64,
        disk_read_bytes_per_second: last_second.disk_read_bytes as f64,
        disk_write_bytes_per_second: last_second.disk_write_bytes as f64,
        read_iops: last_second.reads as f64,
        write_iops: last_second.writes as f64,
        p50_seconds: seconds(latency.quantile(0.5)),
        p99_seconds: seconds(latency.quantile(0.99)),
        mean_wait_seconds: seconds(latency.mean_wait()),
        mean_disk_seconds: seconds(latency.mean_disk()),
    }
}

/// As in `held_by`.
pub fn hold_name(hold: Hold) -> Option<&'static str> {
    match hold {
        Hold::Nothing => None,
        Hold::Cap => Some("cap"),
        Hold::ParentCap => Some("parent-cap"),
        Hold::Share => Some("share"),
        Hold::OtherPromise => Some("other-promise"),
        _ => Some("scheduler"),
    }
}

/// A `held_by` in words.
pub fn explain_hold(name: &str) -> &str {
    match name {
        "cap" => "held by its cap",
        "parent-cap" => "held by the cap of a group above it",
        "share" => "the disk is full",
        "other-promise" => "held for another's promise",
        other => other,
    }
}

fn promise_name(promise: GaveWay) -> &'static str {
    match promise {
        GaveWay::Floor => Promise::Floor.name(),
        GaveWay::Latency => Promise::Latency.name(),
        _ => "promise",
    }
}

pub(super) fn treatment(status: &GroupStatus) -> Treatment {
    Treatment {
        held_by: hold_name(status.hold).map(str::to_owned),
        throttled_requests: status.throttled_requests,
        throttled_seconds: status.throttled_time.as_secs_f64(),
        passed_bytes: 0,
        stalled_seconds: None,
        stalled: None,
        share_kept: status.share_kept,
        share_gave_way_to: status.gave_way.map(|promise| promise_name(promise).to_owned()),
        is_share_unknown: status.share.is_some() && status.share_kept.is_none(),
        floor_scale: status.floor_scale,
        latency_met: status.latency_met,
        late_requests: status.late_requests,
        waits_for: None,
        would_slow_to: None,
    }
}

impl Treatment {
    /// Adds another disk's, keeping the worst.
    pub fn add(&mut self, other: &Self) {
        let both = |ours: Option<bool>, theirs| ours.into_iter().chain(theirs).min();
        self.held_by = self.held_by.take().or_else(|| other.held_by.clone());
        self.throttled_requests += other.throttled_requests;
        self.throttled_seconds += other.throttled_seconds;
        self.passed_bytes += other.passed_bytes;
        // The kernel does not tell which disk a task waits for, so a sum could count a wait twice.
        self.stalled_seconds = self.stalled_seconds.into_iter().chain(other.stalled_seconds).reduce(f64::max);
        self.stalled = self.stalled.into_iter().chain(other.stalled).reduce(f64::max);
        self.is_share_unknown |= other.is_share_unknown;
        self.share_kept =
            both(self.share_kept, other.share_kept).filter(|kept| !(*kept && self.is_share_unknown));
        self.share_gave_way_to = self.share_gave_way_to.take().or_else(|| other.share_gave_way_to.clone());
        self.floor_scale = self.floor_scale.into_iter().chain(other.floor_scale).reduce(f64::min);
        self.latency_met = both(self.latency_met, other.latency_met);
        self.late_requests += other.late_requests;
        self.waits_for = self.waits_for.take().or_else(|| other.waits_for.clone());
        self.would_slow_to = self.would_slow_to.take().or_else(|| other.would_slow_to.clone());
    }
}

fn seconds(time: Option<Duration>) -> Option<f64> {
    time.map(|time| time.as_secs_f64())
}
