use std::time::Duration;

use iofair_sched::Fair;
use iofair_sim::{Arrivals, Bare, Client, DeviceModel, Group, Outcome, Scenario};

use crate::{MEASURED, SSD, among, assert_in, run};

const LIGHT: Client = Client { arrivals: Arrivals::Paced { per_second: 50.0 }, ..Client::RAND };
const COMMITS: Client = Client { writes: 1.0, flushes: true, sequential: true, ..LIGHT };

fn with_target(target: Client, neighbour: Client, target_ms: u64, seed: u64) -> Outcome {
    let mut scenario = Scenario { seed, ..among(SSD, 100, target, neighbour) };
    scenario.groups[0].settings.latency = Some(Duration::from_millis(target_ms));
    run(&scenario)
}

fn target_is_met(target: Client, neighbour: Client, target_ms: u64, least_total: f64) {
    for seed in 0..10 {
        let outcome = with_target(target.clone(), neighbour.clone(), target_ms, seed);
        assert_in("total", outcome.total_mbps(&MEASURED), least_total..);
        assert_in("p99", outcome.served[0].p99_ms(&MEASURED), ..target_ms as f64);
        assert_eq!(outcome.groups[0].latency_met, Some(true));
    }
}

#[test]
fn a_reader_among_sequential_readers() {
    target_is_met(LIGHT, Client::SEQ, 12, 40.0);
}

#[test]
fn a_reader_among_bulk_writers() {
    target_is_met(LIGHT, Client::WRITE, 12, 16.0);
}

#[test]
fn a_reader_among_deep_queues() {
    target_is_met(LIGHT, Client::DEEP, 8, 10.0);
}

#[test]
fn a_write_with_its_flush_among_sequential_readers() {
    target_is_met(COMMITS, Client::SEQ, 25, 40.0);
}

#[test]
fn a_write_with_its_flush_among_bulk_writers() {
    target_is_met(COMMITS, Client::WRITE, 25, 16.0);
}

#[test]
fn a_target_that_the_disk_cannot_meet_is_reported_and_costs_little() {
    let outcome = with_target(LIGHT, Client::SEQ, 1, 0);
    assert_eq!(outcome.groups[0].latency_met, Some(false));
    assert!(outcome.groups[0].late_requests > 700);
    assert_in("total", outcome.total_mbps(&MEASURED), 35.0..);
}

#[test]
fn a_target_gives_a_busy_group_no_more_than_its_share() {
    let outcome = with_target(Client::DEEP, Client::DEEP, 3, 0);
    assert_in("a neighbour", outcome.served[1].mbps(&MEASURED), 0.9 * 16.6 / 5.0..);
}

#[test]
fn a_light_reader_needs_no_settings() {
    let rare = Client { arrivals: Arrivals::Open { per_second: 20.0 }, ..LIGHT };
    // With some seeds, the paced reader has to catch up in turns at first.
    let paced = (0..20).map(|seed| (SSD, LIGHT, seed));
    for (device, reader, seed) in paced.chain([(SSD, rare.clone(), 0), (DeviceModel::CLOUD, rare, 0)]) {
        let mut scenario = Scenario { seed, ..among(device, 100, reader, Client::WRITE) };
        scenario.host.turnaround_us = 110.0;
        let (fair, bare) = (run(&scenario), scenario.run(Box::<Bare>::default(), MEASURED.end).unwrap());
        // The writers are promised four fifths of the disk.
        assert_in("kept", fair.total_mbps(&MEASURED) / bare.total_mbps(&MEASURED) / 0.8, 0.95..);
        assert_in("p99", fair.served[0].p99_ms(&MEASURED) / bare.served[0].p99_ms(&MEASURED), ..0.25);
    }
}

#[test]
fn a_busy_group_with_a_target_waits_for_its_turn_on_a_disk_that_seeks() {
    let mut scenario = among(DeviceModel::HDD, 900, Client::RAND, Client::SEQ);
    scenario.groups[0].settings.latency = Some(Duration::from_millis(30));
    // This is short of its share. Breaking into the others' turns leaves it 0.6.
    assert_in("kept", crate::judge(&scenario).tenants[0].kept, 0.85..);
}

#[test]
fn a_light_reader_runs_up_no_debt_for_its_parent() {
    let late = |from: f64| Client { present: from..1e9, ..Client::SEQ };
    let mut scenario = Scenario::flat(SSD, [(100, LIGHT), (100, late(301.0)), (100, late(300.0))]);
    scenario.groups[..2].iter_mut().for_each(|group| group.parent = Some(0));
    scenario.groups.insert(0, Group::default());
    let outcome = scenario.run(Box::<Fair>::default(), 308.0).unwrap();
    assert_in("its sibling", outcome.served[2].mbps(&(303.0..308.0)), 0.9 * 49.6 / 4.0..);
}

#[test]
fn short_bursts_earn_no_more_than_a_share() {
    let bursts = Client { on_off: Some((0.02, 0.11)), ..Client::DEEP.at_depth(128) };
    let outcome = run(&among(SSD, 100, bursts, Client::DEEP));
    assert_in("a neighbour", outcome.served[1].mbps(&MEASURED), 0.95 * 16.6 / 5.0..);
}
