//! A disk, a tree of groups and their clients, and what each of them got.

use std::ops::Range;

use iofair_sched::{DiskStatus, Error, GroupId, GroupSettings, GroupStatus, Instant, Schedule};

use crate::client::Clients;
use crate::{Client, DeviceModel, Host, Simulation};

/// Each client has this much of the disk, as in the lab, or less if there are many.
const REGION_MIB: u64 = 768;

#[derive(Clone, Debug, Default)]
pub struct Group {
    /// An earlier group's index.
    pub parent: Option<usize>,
    pub settings: GroupSettings,
    pub client: Option<Client>,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub device: DeviceModel,
    pub host: Host,
    pub groups: Vec<Group>,
    /// From this second on, the disk is this one.
    pub change: Option<(f64, DeviceModel)>,
    pub seed: u64,
}

/// The requests that one client has had answered.
#[derive(Clone, Debug, Default)]
pub struct Served {
    /// The end of each in nanoseconds, its latency in milliseconds, and its bytes.
    requests: Vec<(u64, f32, f32)>,
}

impl Served {
    pub(crate) fn record(&mut self, now: u64, latency_ns: u64, bytes: u64) {
        self.requests.push((now, latency_ns as f32 / 1e6, bytes as f32));
    }

    fn within(&self, seconds: &Range<f64>) -> &[(u64, f32, f32)] {
        let place = |second: f64| self.requests.partition_point(|&(end, ..)| (end as f64) < second * 1e9);
        &self.requests[place(seconds.start)..place(seconds.end)]
    }

    pub fn iops(&self, seconds: &Range<f64>) -> f64 {
        self.within(seconds).len() as f64 / (seconds.end - seconds.start)
    }

    pub fn mbps(&self, seconds: &Range<f64>) -> f64 {
        let bytes: f64 = self.within(seconds).iter().map(|&(.., bytes)| f64::from(bytes)).sum();
        bytes / 1e6 / (seconds.end - seconds.start)
    }

    /// Infinite if nothing was answered.
    pub fn p99_ms(&self, seconds: &Range<f64>) -> f64 {
        let mut latencies: Vec<f32> = self.within(seconds).iter().map(|&(_, latency, _)| latency).collect();
        match latencies.len() {
            0 => f64::INFINITY,
            count => f64::from(*latencies.select_nth_unstable_by(count * 99 / 100, f32::total_cmp).1),
        }
    }

    /// Of the requests that began and ended within these seconds.
    pub fn worst_ms(&self, seconds: &Range<f64>) -> f64 {
        let all =
            self.within(seconds).iter().map(|&(end, latency, _)| (end as f64 / 1e6, f64::from(latency)));
        all.filter(|(end, latency)| end - latency >= seconds.start * 1e3).map(|it| it.1).fold(0.0, f64::max)
    }
}

/// A run's results, by the index of the group.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub served: Vec<Served>,
    /// As at the end of the run.
    pub groups: Vec<GroupStatus>,
    pub disk: DiskStatus,
    pub saved: Vec<u8>,
}

impl Outcome {
    pub fn total_mbps(&self, seconds: &Range<f64>) -> f64 {
        self.served.iter().map(|served| served.mbps(seconds)).sum()
    }
}

impl Scenario {
    /// Siblings with these weights and clients, on a busy host.
    pub fn flat(device: DeviceModel, tenants: impl IntoIterator<Item = (u32, Client)>) -> Self {
        let group = |(weight, client)| {
            let mut group = Group { client: Some(client), ..Group::default() };
            group.settings.weight = weight;
            group
        };
        Self {
            device,
            host: Host::BUSY,
            groups: tenants.into_iter().map(group).collect(),
            change: None,
            seed: 0,
        }
    }

    pub fn run(&self, scheduler: Box<dyn Schedule>, seconds: f64) -> Result<Outcome, Error> {
        let mut simulation = Simulation::new(scheduler, self.device, self.host, self.seed);
        let (mut clients, mut ids) = (Clients::new(self.host, self.seed), Vec::<GroupId>::new());
        let region_bytes =
            (self.device.size_mib as u64 / self.groups.len().max(1) as u64).clamp(1, REGION_MIB) << 20;
        for (index, group) in (0..).zip(&self.groups) {
            let parent = group.parent.map(|parent| ids[parent]);
            let id = simulation.scheduler().add_group(Instant::default(), parent, &group.settings)?;
            ids.push(id);
            if let Some(client) = &group.client {
                clients.add(client, id, index * region_bytes..(index + 1) * region_bytes);
            }
        }
        let moment = |second: f64| Instant::from_nanos((second * 1e9) as u64);
        if let Some((second, device)) = self.change {
            simulation.run(&mut clients, moment(second.min(seconds)))?;
            simulation.set_device(device);
        }
        simulation.run(&mut clients, moment(seconds))?;
        let (scheduler, mut records) = (simulation.scheduler(), clients.served.into_iter());
        let served = |group: &Group| group.client.as_ref().and_then(|_| records.next()).unwrap_or_default();
        Ok(Outcome {
            served: self.groups.iter().map(served).collect(),
            groups: ids.iter().filter_map(|&id| scheduler.group_status(moment(seconds), id)).collect(),
            disk: scheduler.disk_status(moment(seconds)),
            saved: scheduler.save(),
        })
    }
}
