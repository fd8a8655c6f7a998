//! Adds the governor's figures to a [`Status`].

use std::collections::BTreeSet;

use iofair_cgroup::Flow;
use iofair_cgroup::govern::{Account, Details, GroupReport, Report};
use iofair_sched::GroupSettings;

use super::forecast::Use;
use super::gather::treatment;
use super::{Disk, NameSource, Status, Traffic, Treatment};
use crate::policy::{Mode, lineage};

impl Status {
    pub fn add_cgroups(&mut self, mut report: Report, mechanism: &str) {
        self.held_tasks = report.held_tasks;
        self.name_sources =
            report.sources.into_iter().map(|(name, failure)| (name, NameSource { failure })).collect();
        for (name, (path, settings)) in &report.cgroups {
            let group = self.groups.entry(name.clone()).or_default();
            (group.settings, group.cgroup) = (settings.into(), Some(path.clone()));
            let Details { owner, is_watched, is_spared, has_ended, faults } =
                report.details.remove(name).unwrap_or_default();
            let (kind, owner) = owner.unzip();
            (group.kind, group.name) = (kind, owner.or_else(|| path.rsplit('/').next().map(Into::into)));
            group.mode = is_watched.map(|it| if it { Mode::Watch } else { Mode::Enforce });
            (group.spared, group.ended, group.faults) = (is_spared, has_ended, faults);
        }
        for disk in report.disks {
            let entry = self.disks.entry(disk.name.clone()).or_insert_with(|| Disk {
                in_flight: disk.in_flight as usize,
                taking_turns: disk.taking_turns,
                ..Disk::default()
            });
            entry.busy = entry.busy.max(disk.busy);
            // The kernel's count for a whole disk includes its volumes.
            add(&mut entry.traffic, &disk.account, f64::max);
            entry.driver = if entry.driver.is_empty() {
                mechanism.into()
            } else {
                format!("{}, {mechanism}", entry.driver)
            };
            let members = disk.groups.keys().filter(|name| report.cgroups.contains_key(*name));
            let with_members: BTreeSet<_> = members.flat_map(|name| lineage(name)).collect();
            for (name, here) in &disk.groups {
                let treated = treated(here, with_members.contains(name.as_str()));
                let defaults =
                    || super::Group { settings: (&GroupSettings::default()).into(), ..Default::default() };
                let group = self.groups.entry(name.clone()).or_insert_with(defaults);
                let on_disk = group.disks.entry(disk.name.clone()).or_default();
                on_disk.share = on_disk.share.or(here.status.share);
                on_disk.progress = on_disk.progress.or(here.status.progress);
                for (traffic, treatment) in [
                    (&mut group.traffic, &mut group.treatment),
                    (&mut on_disk.traffic, &mut on_disk.treatment),
                ] {
                    add(traffic, &here.account, |a, b| a + b);
                    traffic.p99_seconds =
                        traffic.p99_seconds.into_iter().chain(here.p99_seconds).reduce(f64::max);
                    treatment.add(&treated);
                }
            }
            let used = |(name, here): (&String, &GroupReport)| {
                let (Account { served, waiting, .. }, group) = (here.account, &self.groups[name]);
                let used = Use { speed: served, waiting, is_outsider: group.mode.is_none() };
                (group.cgroup.is_some() && !group.ended).then(|| (name.clone(), used))
            };
            self.forecast(&disk.name, disk.occupied, &disk.groups.iter().filter_map(used).collect());
        }
    }
}

fn treated(here: &GroupReport, has_members: bool) -> Treatment {
    let Account { throttled_requests, throttled_seconds, passed_bytes, stalled_seconds, stalled, .. } =
        here.account;
    let judged = treatment(&here.status);
    // A group without members keeps its counters, and has no promise to keep.
    let judged =
        if has_members { judged } else { Treatment { held_by: judged.held_by, ..Treatment::default() } };
    let is_watched = has_members || stalled_seconds > 0.0;
    Treatment {
        throttled_requests,
        throttled_seconds,
        passed_bytes,
        stalled_seconds: is_watched.then_some(stalled_seconds),
        stalled: is_watched.then_some(stalled),
        ..judged
    }
}

fn add(traffic: &mut Traffic, account: &Account, join: fn(f64, f64) -> f64) {
    for (flow, total, speed) in [
        (Flow::ReadBytes, &mut traffic.read_bytes, &mut traffic.read_bytes_per_second),
        (Flow::WriteBytes, &mut traffic.write_bytes, &mut traffic.write_bytes_per_second),
        (Flow::Reads, &mut traffic.reads, &mut traffic.read_iops),
        (Flow::Writes, &mut traffic.writes, &mut traffic.write_iops),
    ] {
        *total = join(*total as f64, account.total[flow] as f64) as u64;
        *speed = join(*speed, account.speed[flow]);
    }
}
