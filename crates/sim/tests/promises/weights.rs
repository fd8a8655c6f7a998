use iofair_sched::Fair;
use iofair_sim::{Bare, Client, Credits, DeviceModel, Scenario};

use crate::{MEASURED, SSD, among, assert_in, run};

const PATTERNS: [Client; 4] = [Client::RAND, Client::SEQ, Client::WRITE, Client::DEEP];
/// The lab's workloads, as indices of patterns.
const WORKLOADS: [(usize, usize); 8] = [(0, 1), (0, 2), (1, 1), (1, 2), (0, 0), (1, 0), (0, 3), (3, 3)];

fn lab_workloads_reach(device: DeviceModel, end: f64, reach: [f64; 8]) {
    for ((target, neighbour), reach) in WORKLOADS.into_iter().zip(reach) {
        let scenario = among(device, 300, PATTERNS[target].clone(), PATTERNS[neighbour].clone());
        let verdict =
            scenario.judge(&scenario.run(Box::<Fair>::default(), end).unwrap(), &(3.0..end)).unwrap();
        assert_in(&format!("kept in {target}-{neighbour}"), verdict.worst(), 0.9..);
        assert_in(&format!("total in {target}-{neighbour}"), verdict.total_mbps / reach, 0.9..);
    }
}

#[test]
fn on_the_labs_ssd() {
    lab_workloads_reach(SSD, 15.0, [47.7, 24.1, 49.6, 47.6, 9.0, 44.4, 16.4, 16.6]);
}

#[test]
fn on_the_labs_cloud_volume() {
    lab_workloads_reach(DeviceModel::CLOUD, 15.0, [54.3, 54.3, 62.5, 62.5, 6.15, 45.0, 6.15, 6.15]);
}

#[test]
fn on_the_labs_rotating_disk() {
    lab_workloads_reach(DeviceModel::HDD, 27.0, [82.5, 83.7, 143.4, 143.2, 0.69, 62.8, 0.8, 0.88]);
}

#[test]
fn a_tenant_alone_has_the_bare_disks_speed_within_a_second_of_its_neighbours_leaving() {
    for device in [SSD, DeviceModel::CLOUD, DeviceModel::HDD, DeviceModel::named("hdd-ncq").unwrap()] {
        for pattern in PATTERNS {
            let scenario = among(device, 100, pattern, Client { present: 0.0..5.0, ..Client::WRITE });
            let part =
                run(&scenario).served[0].mbps(&(6.0..15.0)) / scenario.solo_mbps(0, &(1.0..9.0)).unwrap();
            assert_in("part of the bare disk", part, 0.97..);
        }
    }
}

#[test]
fn neighbours_that_come_and_go() {
    for (neighbour, least_total) in [(Client::SEQ, 0.8), (Client::DEEP, 0.8), (Client::WRITE, 0.4)] {
        let scenario = among(SSD, 300, Client::RAND, Client { on_off: Some((0.2, 0.3)), ..neighbour });
        let (fair, bare) = (run(&scenario), scenario.run(Box::<Bare>::default(), MEASURED.end).unwrap());
        assert_in("kept", scenario.judge(&fair, &MEASURED).unwrap().kept[0], 0.95..);
        assert_in("total", fair.total_mbps(&MEASURED) / bare.total_mbps(&MEASURED), least_total..);
    }
}

#[test]
fn a_disk_that_changes_is_followed() {
    let credits = Some(Credits { seconds: 0.5, baseline: 0.3 });
    let draining = DeviceModel { credits, ..DeviceModel::CLOUD };
    for (before, after) in [(SSD, DeviceModel::HDD), (DeviceModel::HDD, SSD), (draining, draining)] {
        let mut scenario = among(before, 300, Client::RAND, Client::SEQ);
        scenario.change = Some((5.0, after));
        let outcome = scenario.run(Box::<Fair>::default(), 45.0).unwrap();
        let verdict =
            Scenario { device: after, change: None, ..scenario }.judge(&outcome, &(15.0..45.0)).unwrap();
        assert_in("kept", verdict.worst(), 0.9..);
    }
}

#[test]
fn against_a_write_back_caches_large_writes() {
    let commits = Client { writes: 1.0, flushes: true, ..Client::RAND };
    for device in [SSD, DeviceModel::HDD] {
        for target in [Client::RAND, commits.clone()] {
            let scenario =
                among(device, 300, target, Client { request_bytes: 1 << 20, ..Client::WRITE.at_depth(3) });
            let outcome = scenario.run(Box::<Fair>::default(), 51.0).unwrap();
            assert_in("kept", scenario.judge(&outcome, &(3.0..51.0)).unwrap().worst(), 0.9..);
        }
    }
}

#[test]
fn adjacent_small_requests_are_merged() {
    let small = Client { sequential: true, ..Client::DEEP };
    let outcome = run(&among(DeviceModel::CLOUD, 100, small.clone(), small));
    assert_in("total", outcome.total_mbps(&MEASURED), 3.0 * 6.15..);
}

/// `cargo run -p iofair-sim --example sweep 1 500` runs more of them.
#[test]
fn on_random_disks_trees_and_workloads() {
    for seed in 2..=7 {
        let scenario = Scenario::random(seed);
        let verdict = scenario.judge(&run(&scenario), &MEASURED).unwrap();
        assert_in(&format!("kept with seed {seed}"), verdict.worst(), 0.9..);
        assert_in(&format!("total with seed {seed}"), verdict.total_mbps / verdict.turns_mbps, 0.9..);
    }
}
