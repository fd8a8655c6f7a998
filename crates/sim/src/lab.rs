//! The workloads of `lab/compare` and `lab/mixes`.

use crate::{Arrivals, Client, DeviceModel, Scenario};

/// A target of weight 300, and its four neighbours.
pub const WORKLOADS: [(&str, Client, Client); 8] = [
    ("rand-seq", Client::RAND, Client::SEQ),
    ("rand-write", Client::RAND, Client::WRITE),
    ("seq-seq", Client::SEQ, Client::SEQ),
    ("seq-write", Client::SEQ, Client::WRITE),
    ("rand-rand", Client::RAND, Client::RAND),
    ("seq-rand", Client::SEQ, Client::RAND),
    ("rand-deep", Client::RAND, Client::DEEP),
    ("deep-deep", Client::DEEP, Client::DEEP),
];

/// Each with the total MB/s that an idealised scheduler reaches on each workload.
pub const DISKS: [(&str, DeviceModel, [f64; 8]); 3] = [
    ("ssd", DeviceModel::SLOW_SSD, [47.7, 24.1, 49.6, 47.6, 9.0, 44.4, 16.4, 16.6]),
    ("cloud", DeviceModel::CLOUD, [54.3, 54.3, 62.5, 62.5, 6.15, 45.0, 6.15, 6.15]),
    ("hdd", DeviceModel::HDD, [82.5, 83.7, 143.4, 143.2, 0.69, 62.8, 0.8, 0.88]),
];

pub const OLTP: Client = Client { request_bytes: 8 << 10, writes: 0.3, ..Client::RAND.at_depth(4) };
pub const WEB: Client = Client {
    arrivals: Arrivals::Closed { depth: 1, think_us: 2000.0 },
    size_factors: &[1, 1, 1, 1, 1, 1, 8, 8, 8, 32],
    ..Client::RAND
};
pub const SCAN: Client = Client { request_bytes: 1 << 20, ..Client::SEQ.at_depth(1) };
pub const INGEST: Client = Client { request_bytes: 1 << 20, ..Client::WRITE.at_depth(2) };
pub const COMPACT: Client = Client { request_bytes: 256 << 10, writes: 0.5, ..Client::SEQ.at_depth(4) };
pub const BURSTY: Client =
    Client { request_bytes: 64 << 10, writes: 1.0, bursts: Some((200, 0.7)), ..Client::RAND.at_depth(16) };

/// Tenants of equal weight.
pub const MIXES: [(&str, &[Client]); 4] = [
    ("databases", &[OLTP, OLTP, OLTP, WEB]),
    ("night", &[OLTP, WEB, SCAN, INGEST]),
    ("bursts", &[OLTP, WEB, BURSTY, BURSTY]),
    ("crowd", &[OLTP, OLTP, WEB, WEB, WEB, SCAN, COMPACT, BURSTY]),
];

/// A target, which is group 0, and four neighbours of weight 100.
pub fn among(device: DeviceModel, weight: u32, target: Client, neighbour: Client) -> Scenario {
    Scenario::flat(device, [(weight, target)].into_iter().chain(std::iter::repeat_n((100, neighbour), 4)))
}

pub fn mix(device: DeviceModel, clients: &[Client]) -> Scenario {
    Scenario::flat(device, clients.iter().map(|client| (100, client.clone())))
}
