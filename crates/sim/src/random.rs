//! Random combinations of disk, tree and workload.

use crate::noise::Noise;
use crate::{Arrivals, Client, DeviceModel, Group, Host, Scenario, Stalls};

impl Noise {
    fn one_of<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[(self.unit() * choices.len() as f64) as usize].clone()
    }

    /// From `1 / most` to `most`, evenly in its logarithm.
    fn scale(&mut self, most: f64) -> f64 {
        most.powf(2.0 * self.unit() - 1.0)
    }
}

fn device(noise: &mut Noise) -> DeviceModel {
    let reordering = DeviceModel { reorders: true, ..DeviceModel::HDD };
    let (sata, nvme) =
        (DeviceModel { slow: 3.0, ..DeviceModel::SATA_SSD }, DeviceModel { slow: 10.0, ..DeviceModel::NVME });
    let kinds = [
        DeviceModel::SLOW_SSD,
        DeviceModel::SLOW_SSD,
        sata,
        nvme,
        DeviceModel::CLOUD,
        DeviceModel::CLOUD,
        DeviceModel::HDD,
        reordering,
    ];
    let base = noise.one_of(&kinds);
    let rotates = base.seek_us > 0.0;
    let stalls = Stalls { every_mib: 32.0 * noise.scale(2.0), length_us: 1000.0 * noise.scale(2.0) };
    DeviceModel {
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
    }
}

fn client(noise: &mut Noise) -> Client {
    if noise.unit() < 0.6 {
        return noise.one_of(&[Client::RAND, Client::DEEP, Client::SEQ, Client::WRITE]);
    }
    let depth = noise.one_of(&[1, 1, 2, 4, 8, 16, 64]);
    let writes = noise.one_of(&[0.0, 0.0, 0.3, 1.0]);
    Client {
        arrivals: Arrivals::Closed { depth, think_us: noise.one_of(&[0.0, 0.0, 0.0, 300.0, 3000.0]) },
        request_bytes: noise.one_of(&[4, 4, 16, 64, 256, 1024]) << 10,
        sequential: noise.unit() < 0.4,
        writes,
        flushes: depth == 1 && writes == 1.0 && noise.unit() < 0.5,
        ..Client::RAND
    }
}

impl Scenario {
    /// Two to six busy tenants with weights only, in a tree of up to three levels, on a disk whose every
    /// setting is varied.
    pub fn random(seed: u64) -> Self {
        let mut noise = Noise::new(seed, 3);
        let (device, mut groups) = (device(&mut noise), Vec::new());
        let (parents, tenants) = (noise.one_of(&[0, 0, 1, 2]), noise.one_of(&[2, 3, 4, 5, 6]));
        for index in 0..parents + tenants {
            let parent = ((noise.unit() * (index.min(parents) + 1) as f64) as usize).checked_sub(1);
            let mut group =
                Group { parent, client: (index >= parents).then(|| client(&mut noise)), ..Group::default() };
            group.settings.weight = noise.one_of(&[50, 100, 100, 200, 300, 500]);
            groups.push(group);
        }
        Self { device, host: Host::BUSY, groups, change: None, seed }
    }
}
