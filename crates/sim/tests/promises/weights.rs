use iofair_sched::Fair;
use iofair_sim::{Arrivals, Bare, Client, Credits, DeviceModel, Group, Scenario, lab};

use crate::{MEASURED, SSD, among, assert_in, judge, run};

const PATTERNS: [Client; 4] = [Client::RAND, Client::SEQ, Client::WRITE, Client::DEEP];

#[test]
fn the_labs_workloads_on_the_labs_disks() {
    for (disk, device, reach) in lab::DISKS {
        for ((name, target, neighbour), reach) in lab::WORKLOADS.into_iter().zip(reach) {
            let verdict = judge(&among(device, 300, target, neighbour));
            let (kept, total) = if disk == "hdd" { (0.9, 0.9) } else { (0.95, 0.93) };
            assert_in(&format!("kept in {name} on {disk}"), verdict.least_kept(), kept..);
            assert_in(&format!("total in {name} on {disk}"), verdict.total_mbps / reach, total..);
        }
    }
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
        assert_in("kept", scenario.judge(&fair, &MEASURED).unwrap().tenants[0].kept, 0.95..);
        assert_in("total", fair.total_mbps(&MEASURED) / bare.total_mbps(&MEASURED), least_total..);
    }
}

#[test]
fn a_disk_that_changes_is_followed() {
    let credits = Some(Credits { seconds: 0.5, baseline: 0.3, refill_seconds: 0.0 });
    let draining = DeviceModel { credits, ..DeviceModel::CLOUD };
    for (before, after) in [(SSD, DeviceModel::HDD), (DeviceModel::HDD, SSD), (draining, draining)] {
        let mut scenario = among(before, 300, Client::RAND, Client::SEQ);
        scenario.change = Some((5.0, after));
        let outcome = scenario.run(Box::<Fair>::default(), 45.0).unwrap();
        let verdict =
            Scenario { device: after, change: None, ..scenario }.judge(&outcome, &(15.0..45.0)).unwrap();
        assert_in("kept", verdict.least_kept(), 0.9..);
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
            assert_in("kept", scenario.judge(&outcome, &(3.0..51.0)).unwrap().least_kept(), 0.9..);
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
fn a_host_that_is_short_of_cpu_time() {
    let mut scenario = among(SSD, 300, Client::RAND, Client::SEQ);
    scenario.host.reply_us = 500.0;
    assert_in("kept", judge(&scenario).least_kept(), 0.95..);
}

#[test]
fn quick_seeks() {
    let device = DeviceModel { seek_us: 3500.0, cache_us: 10_000.0, ..DeviceModel::HDD };
    for (target, neighbour) in [(Client::RAND, Client::SEQ), (Client::SEQ, Client::RAND)] {
        assert_in("kept", judge(&among(device, 300, target, neighbour)).least_kept(), 0.93..);
    }
}

#[test]
fn a_reader_that_turns_to_writing() {
    for (device, reader) in [
        (DeviceModel::CLOUD, Client::RAND),
        (DeviceModel::CLOUD, Client::DEEP),
        (SSD, Client::RAND.at_depth(4)),
    ] {
        let job = Client { becomes: Some((4.0, &Client::WRITE)), ..reader };
        let scenario = among(device, 300, Client::SEQ, job);
        assert_in("kept", scenario.judge(&run(&scenario), &(7.0..15.0)).unwrap().least_kept(), 0.9..);
    }
}

#[test]
fn a_volume_that_charges_small_pieces_in_full_is_sent_large_ones() {
    let device = DeviceModel { command_us: 4000.0, ..DeviceModel::CLOUD };
    let large = Client { request_bytes: 512 << 10, ..Client::SEQ.at_depth(4) };
    let light = Client { arrivals: Arrivals::Paced { per_second: 10.0 }, ..Client::RAND };
    assert_in("kept", judge(&among(device, 100, light, large)).least_kept(), 0.9..);
}

#[test]
fn large_reads_are_not_cut_in_their_turn_on_a_disk_with_one_queue() {
    let device = DeviceModel { command_us: 60.0, read_us: 1.0, link_mbps: 1500.0, ..DeviceModel::SATA_SSD };
    let large = Client { request_bytes: 512 << 10, ..Client::SEQ.at_depth(4) };
    assert_in("kept", judge(&among(device, 300, Client::RAND, large)).least_kept(), 0.95..);
}

#[test]
fn turns_stay_within_the_longest_wait() {
    for seed in 0..4 {
        let scenario = Scenario { seed, ..lab::mix(DeviceModel::HDD, lab::MIXES[0].1) };
        let verdict = judge(&scenario);
        assert_in("kept", verdict.least_kept(), 0.9..);
        assert_in("the worst wait", verdict.worst_wait(), ..=1.0);
    }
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
    assert_in("kept", scenario.judge(&run(&scenario), &MEASURED).unwrap().least_kept(), 0.93..);
}

#[test]
fn one_childs_surplus_does_not_give_away_its_siblings_share() {
    let thinker = Client { arrivals: Arrivals::Closed { depth: 1, think_us: 3000.0 }, ..Client::RAND };
    let writer = Client { writes: 1.0, ..Client::RAND.at_depth(2) };
    let mut scenario =
        Scenario::flat(DeviceModel::CLOUD, [(100, thinker), (100, writer), (50, Client::WRITE)]);
    scenario.groups.insert(0, Group::default());
    scenario.groups[1..3].iter_mut().for_each(|group| group.parent = Some(0));
    assert_in("kept", scenario.judge(&run(&scenario), &MEASURED).unwrap().least_kept(), 0.93..);
}

#[test]
fn turns_keep_the_weights_over_any_five_seconds() {
    let scenario = among(DeviceModel::HDD, 300, Client::SEQ, Client::SEQ);
    let outcome = scenario.run(Box::<Fair>::default(), 10.0).unwrap();
    for start in (30..50).map(|tenths| f64::from(tenths) / 10.0) {
        assert_in("kept", scenario.judge(&outcome, &(start..start + 5.0)).unwrap().least_kept(), 0.9..);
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
