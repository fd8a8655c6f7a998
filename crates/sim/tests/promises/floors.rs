use iofair_sched::Priority;
use iofair_sim::{Client, DeviceModel, Group, Scenario};

use crate::{MEASURED, SSD, among, assert_in, mbps, run, seconds};

fn floor_holds_in_every_second(mut scenario: Scenario, least_total: f64) {
    scenario.groups[0].settings.min.total = mbps(1.0);
    let outcome = run(&scenario);
    assert_in("total", outcome.total_mbps(&MEASURED), least_total..);
    assert_in("worst second", seconds().map(|s| outcome.served[0].mbps(&s)).fold(9.0, f64::min), 0.95..);
    assert_eq!(outcome.groups[0].floor_scale, Some(1.0));
}

#[test]
fn against_sequential_readers() {
    floor_holds_in_every_second(among(SSD, 100, Client::RAND, Client::SEQ), 42.0);
}

#[test]
fn against_bulk_writers() {
    for seed in 0..10 {
        floor_holds_in_every_second(Scenario { seed, ..among(SSD, 100, Client::RAND, Client::WRITE) }, 19.0);
    }
}

#[test]
fn against_twenty_mixed_neighbours() {
    let kinds = [Client::RAND, Client::SEQ, Client::WRITE, Client::DEEP];
    floor_holds_in_every_second(Scenario::flat(SSD, (0..21).map(|n| (100, kinds[n % 4].clone()))), 10.0);
}

#[test]
fn in_an_idle_class_under_a_light_parent() {
    let mut scenario = among(SSD, 100, Client::RAND, Client::DEEP);
    scenario.groups.insert(0, Group::default());
    scenario.groups[0].settings.priority = Priority::Idle;
    (scenario.groups[1].parent, scenario.groups[1].settings.min.read) = (Some(0), mbps(1.0));
    assert_in("speed", run(&scenario).served[1].mbps(&MEASURED), 1.0..1.2);
}

#[test]
fn on_a_disk_that_needs_turns() {
    let mut scenario = among(DeviceModel::HDD, 100, Client::SEQ, Client::RAND);
    scenario.groups[0].settings.min.total = mbps(90.0);
    let outcome = run(&scenario);
    assert_in("speed", outcome.served[0].mbps(&MEASURED), 90.0..120.0);
    assert_in("a neighbour", outcome.served[1].mbps(&MEASURED), 0.035..);
}

#[test]
fn too_many_floors_shrink_in_proportion_and_nobody_starves() {
    let mut scenario = Scenario::flat(SSD, [100, 1000, 100].map(|weight| (weight, Client::SEQ)));
    scenario.groups[0].settings.min.total = mbps(60.0);
    scenario.groups[1].settings.min.total = mbps(20.0);
    let outcome = run(&scenario);
    let speed = |group: usize| outcome.served[group].mbps(&MEASURED);
    assert_in("ratio", speed(0) / speed(1), 2.8..3.2);
    assert_in("the third", speed(2), 0.01 * 49.6 / 12.0..2.0);
    assert_in("scale", outcome.groups[1].floor_scale.unwrap(), 0.55..0.65);
}

#[test]
fn inside_a_parents_cap() {
    let mut scenario = Scenario::flat(DeviceModel::SATA_SSD, [(100, Client::SEQ), (100, Client::SEQ)]);
    scenario.groups.iter_mut().for_each(|group| group.parent = Some(0));
    scenario.groups.insert(0, Group::default());
    (scenario.groups[0].settings.max.total, scenario.groups[1].settings.min.total) = (mbps(50.0), mbps(40.0));
    let outcome = run(&scenario);
    assert_in("speed", outcome.served[1].mbps(&MEASURED), 40.0..46.0);
    assert_in("total", outcome.total_mbps(&MEASURED), 49.0..51.0);
}

#[test]
fn a_floor_on_reads_that_are_hardly_asked_for_gives_the_groups_writes_nothing() {
    let reader = Client { arrivals: iofair_sim::Arrivals::Paced { per_second: 5.0 }, ..Client::RAND };
    let mut scenario = Scenario::flat(SSD, [(100, reader), (100, Client::WRITE), (100, Client::WRITE)]);
    scenario.groups[..2].iter_mut().for_each(|group| group.parent = Some(0));
    scenario.groups.insert(0, Group::default());
    scenario.groups[0].settings.min.read = mbps(10.0);
    assert_in("the neighbour", run(&scenario).served[3].mbps(&MEASURED), 0.8 * 40.3 / 2.0..);
}

#[test]
fn a_client_that_pauses_between_bursts_is_told_that_its_floor_has_shrunk() {
    let arrivals = iofair_sim::Arrivals::Closed { depth: 4, think_us: 1000.0 };
    let mut scenario = Scenario::flat(DeviceModel::NVME, [(100, Client { arrivals, ..Client::RAND })]);
    scenario.groups[0].settings.min.read = mbps(1e6);
    assert_in("scale", run(&scenario).groups[0].floor_scale.unwrap(), ..0.1);
}

#[test]
fn an_unused_floor_is_lent_out() {
    let slow = Client { arrivals: iofair_sim::Arrivals::Paced { per_second: 10.0 }, ..Client::SEQ };
    let mut scenario = among(SSD, 100, slow, Client::SEQ);
    scenario.groups[0].settings.min.total = mbps(40.0);
    assert_in("total", run(&scenario).total_mbps(&MEASURED), 47.0..);
}
