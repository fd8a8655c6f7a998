//! Random combinations of disk, tree, policy and workload.

use std::num::NonZeroU64;
use std::time::Duration;

use iofair_sched::{Error, GroupSettings, Priority, Rate};

use crate::noise::Noise;
use crate::verdict::{Solo, Solos};
use crate::{Arrivals, Client, Credits, DeviceModel, Favour, Freezes, Group, Host, Scenario, Stalls, lab};

fn device(noise: &mut Noise) -> DeviceModel {
    let (ssd, cloud, hdd) = (DeviceModel::SLOW_SSD, DeviceModel::CLOUD, DeviceModel::HDD);
    let (sata, slow_nvme) =
        (DeviceModel { slow: 3.0, ..ssd }, DeviceModel { slow: 10.0, ..DeviceModel::NVME });
    let reordering = DeviceModel { reorders: true, ..hdd };
    let base = noise.one_of(&[
        ssd,
        ssd,
        ssd,
        sata,
        slow_nvme,
        DeviceModel::NVME,
        cloud,
        cloud,
        cloud,
        hdd,
        hdd,
        reordering,
    ]);
    let rotates = base.seek_us > 0.0;
    let stalls = Stalls { every_mib: 32.0 * noise.scale(2.0), length_us: 1000.0 * noise.scale(2.0) };
    let mut device = DeviceModel {
        slow: base.slow * noise.scale(1.5),
        lanes: if rotates { 1 } else { ((base.lanes as f64 * noise.scale(3.0)) as usize).min(256) },
        read_us: base.read_us * noise.scale(2.0),
        write_us: base.write_us * noise.scale(2.0),
        command_us: base.command_us * noise.scale(2.0),
        link_mbps: base.link_mbps * noise.scale(2.0),
        cache_us: base.cache_us * noise.scale(3.0),
        seek_us: base.seek_us * noise.scale(1.5),
        noise: noise.one_of(&[0.0, 0.1, 0.3]),
        stalls: (!rotates && noise.unit() < 0.25).then_some(stalls),
        ..base
    };
    match noise.one_of(&[0, 0, 0, 0, 0, 1, 2, 3]) {
        1 if !rotates => {
            device.favours = Some(noise.one_of(&[Favour::Reads, Favour::Large, Favour::LowOffsets]))
        }
        2 => {
            device.freezes = Some(Freezes {
                every_seconds: 2.0 * noise.scale(2.0),
                length_seconds: 0.04 * noise.scale(2.0),
            })
        }
        3 if !rotates => {
            let (seconds, baseline) = (0.05 * noise.scale(2.0), 0.5 * noise.scale(1.5));
            device.credits = Some(Credits { seconds, baseline, refill_seconds: noise.one_of(&[0.0, 0.01]) });
        }
        _ => {}
    }
    device
}

fn client(noise: &mut Noise) -> Client {
    let depth = noise.one_of(&[1, 1, 2, 4, 8, 16, 64]);
    let writes = noise.one_of(&[0.0, 0.0, 0.3, 1.0]);
    let any = Client {
        arrivals: Arrivals::Closed { depth, think_us: noise.one_of(&[0.0, 0.0, 0.0, 300.0, 3000.0]) },
        request_bytes: noise.one_of(&[4, 4, 16, 64, 256, 1024]) << 10,
        sequential: noise.unit() < 0.4,
        writes,
        flushes: depth == 1 && writes == 1.0,
        ..Client::RAND
    };
    let light = Client { arrivals: Arrivals::Paced { per_second: 10.0 * noise.scale(3.0) }, ..Client::RAND };
    let commits = Client { writes: 1.0, flushes: true, sequential: true, ..Client::RAND };
    let mut client = match noise.one_of(&[0, 0, 1, 1, 2, 2, 3]) {
        0 => noise.one_of(&[Client::RAND, Client::DEEP, Client::SEQ, Client::WRITE]),
        1 => noise.one_of(&[lab::OLTP, lab::WEB, lab::SCAN, lab::INGEST, lab::COMPACT, lab::BURSTY]),
        2 => any,
        _ => noise.one_of(&[light, commits]),
    };
    if noise.unit() < 0.1 && !client.flushes && matches!(client.arrivals, Arrivals::Closed { .. }) {
        let next = noise.one_of(&[&Client::RAND, &Client::SEQ, &Client::WRITE, &lab::OLTP]);
        client.becomes = Some((4.0 + 2.0 * noise.unit(), next));
    }
    client
}

/// This part of a client's speed alone, in bytes or in requests.
fn rate(noise: &mut Noise, solo: Solo, part: f64) -> Rate {
    let mut rate = Rate::default();
    rate.iops =
        NonZeroU64::new((part * solo.iops) as u64).filter(|iops| iops.get() >= 10 && noise.unit() < 0.3);
    rate.bytes_per_second = NonZeroU64::new((part * solo.mbps * 1e6) as u64).filter(|_| rate.iops.is_none());
    rate
}

/// Gives a tenant, one of `count`, one more promise.
fn promise(noise: &mut Noise, settings: &mut GroupSettings, client: &Client, solo: Solo, count: f64) {
    let part = noise.scale(2.0) / count;
    let is_light = matches!(client.arrivals, Arrivals::Paced { .. });
    match noise.one_of(&[0, 1, 2]) {
        _ if is_light => {
            settings.latency = Some(Duration::from_secs_f64(solo.p99_ms * 8e-3 * noise.scale(2.0)))
        }
        0 => {
            settings.max.total = rate(noise, solo, part / 2.0);
            (settings.watermark, settings.burst) =
                noise.one_of(&[(0.0, Duration::ZERO), (0.8, Duration::ZERO), (0.0, Duration::from_secs(2))]);
        }
        1 if client.becomes.is_none() && client.bursts.is_none() => {
            settings.min.total = rate(noise, solo, part.min(0.3))
        }
        _ => settings.priority = noise.one_of(&[Priority::Idle, Priority::Idle, Priority::Realtime]),
    }
}

impl Scenario {
    /// From 2 to 200 tenants with every kind of promise, in a tree of up to four levels, on a disk whose every
    /// setting is varied.
    pub fn random(seed: u64) -> Result<Self, Error> {
        let mut noise = Noise::new(seed, 3);
        let device = device(&mut noise);
        let (parents, tenants) =
            (noise.one_of(&[0, 0, 1, 3]), noise.one_of(&[2, 2, 3, 3, 4, 4, 5, 6, 8, 12, 40, 200]));
        let kinds: Vec<Client> = (0..tenants.min(8)).map(|_| client(&mut noise)).collect();
        let groups = vec![Group::default(); parents + tenants];
        let empty = Self { device, host: Host::BUSY, groups, change: None, seed };
        let (mut scenario, mut solos) =
            (empty.clone(), Solos { scenario: &empty, seconds: 0.5..1.5, known: Vec::new() });
        let promises = noise.one_of(&[0.0, 0.3, 0.6]);
        for (index, group) in scenario.groups.iter_mut().enumerate() {
            group.parent = ((noise.unit() * (index.min(parents) + 1) as f64) as usize).checked_sub(1);
            group.settings.weight = noise.one_of(&[50, 100, 100, 200, 300, 500]);
            let Some(tenant) = index.checked_sub(parents) else { continue };
            let client = group.client.insert(kinds[tenant % kinds.len()].clone());
            if noise.unit() < promises && tenant < 2 * kinds.len() {
                promise(&mut noise, &mut group.settings, client, solos.of(client)?, tenants as f64);
            }
            if noise.unit() < 0.05 {
                client.present.start = 4.0;
            }
        }
        Ok(scenario)
    }
}
