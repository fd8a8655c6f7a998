use iofair_sched::Fair;
use iofair_sim::{Arrivals, Bare, Client, Credits, DeviceModel, Group, Scenario};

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
fn deep_readers_go_on_mixing_on_a_host_that_stalls() {
    let mut scenario = Scenario::flat(DeviceModel::NVME, vec![(100, Client::RAND.at_depth(16)); 4]);
    (scenario.host.hiccup_chance, scenario.host.hiccup_us) = (0.003, 20_000.0);
    assert!(!scenario.run(Box::<Fair>::default(), 4.0).unwrap().disk.taking_turns);
}

#[test]
fn adjacent_small_requests_are_merged() {
    let small = Client { sequential: true, ..Client::DEEP };
    let outcome = run(&among(DeviceModel::CLOUD, 100, small.clone(), small));
    assert_in("total", outcome.total_mbps(&MEASURED), 3.0 * 6.15..);
}

#[test]
fn a_request_whose_pieces_end_out_of_order_keeps_its_share() {
    let large = Client { request_bytes: 256 << 10, ..Client::RAND };
    let device = DeviceModel { slow: 10.0, ..DeviceModel::NVME };
    let scenario = among(device, 300, large, Client { request_bytes: 16 << 10, ..Client::DEEP.at_depth(64) });
    assert_in("kept", scenario.judge(&run(&scenario), &MEASURED).unwrap().worst(), 0.93..);
}

#[test]
fn one_childs_surplus_does_not_give_away_its_siblings_share() {
    let thinker = Client { arrivals: Arrivals::Closed { depth: 1, think_us: 3000.0 }, ..Client::RAND };
    let writer = Client { writes: 1.0, ..Client::RAND.at_depth(2) };
    let mut scenario =
        Scenario::flat(DeviceModel::CLOUD, [(100, thinker), (100, writer), (50, Client::WRITE)]);
    scenario.groups.insert(0, Group::default());
    scenario.groups[1..3].iter_mut().for_each(|group| group.parent = Some(0));
    assert_in("kept", scenario.judge(&run(&scenario), &MEASURED).unwrap().worst(), 0.93..);
}

#[test]
fn turns_keep_the_weights_over_any_five_seconds() {
    let scenario = among(DeviceModel::HDD, 300, Client::SEQ, Client::SEQ);
    let outcome = scenario.run(Box::<Fair>::default(), 10.0).unwrap();
    for start in (30..50).map(|tenths| f64::from(tenths) / 10.0) {
        assert_in("kept", scenario.judge(&outcome, &(start..start + 5.0)).unwrap().worst(), 0.9..);
    }
}

#[test]
fn a_group_that_had_the_disk_before_a_crowd_came_goes_on() {
    let crowd = Client { present: 3.0..9.0, ..Client::RAND };
    let early = [(100, Client::RAND), (100, Client::WRITE)];
    let scenario = Scenario::flat(DeviceModel::SATA_SSD, early.into_iter().chain(vec![(100, crowd); 1000]));
    let outcome = scenario.run(Box::<Fair>::default(), 8.0).unwrap();
    let slowest = outcome.served.iter().map(|served| served.iops(&(4.0..8.0))).fold(f64::INFINITY, f64::min);
    assert_in("the slowest group's requests a second", slowest, 0.5..);
}

/// `cargo run -p iofair-sim --example sweep 1 500` runs more of them.
#[test]
fn on_random_disks_trees_and_workloads() {
    /// The seeds in the sample that are known to fall short, for the reasons in docs/algorithm.md.
    const SHORT: [u64; 2] = [9, 18];
    for seed in 1..=30 {
        let scenario = Scenario::random(seed);
        let end = if scenario.device.seek_us > 0.0 { 27.0 } else { MEASURED.end };
        let verdict =
            scenario.judge(&scenario.run(Box::<Fair>::default(), end).unwrap(), &(3.0..end)).unwrap();
        let least = if SHORT.contains(&seed) { 0.7 } else { 0.9 };
        assert_in(&format!("kept with seed {seed}"), verdict.worst(), least..);
        assert_in(&format!("total with seed {seed}"), verdict.total_mbps / verdict.turns_mbps, least..);
    }
}
