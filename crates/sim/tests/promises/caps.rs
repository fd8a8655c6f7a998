use std::num::NonZeroU64;
use std::time::Duration;

use iofair_sched::Fair;
use iofair_sim::{Client, DeviceModel, Group, Scenario};

use crate::{MEASURED, SSD, among, assert_in, mbps, run, seconds};

#[test]
fn caps_hold_within_two_percent_at_any_size_and_depth() {
    let sizes = [512, 4096, 128 << 10, 1 << 20, 32 << 20];
    for (request_bytes, depth) in sizes.into_iter().flat_map(|size| [(size, 1), (size, 128)]) {
        let client = Client { request_bytes, sequential: true, ..Client::RAND.at_depth(depth) };
        for iops in [10.0, (100e6 / request_bytes as f64).min(3000.0)] {
            for in_bytes in [false, true] {
                let mut scenario = Scenario::flat(DeviceModel::NVME, [(100, client.clone())]);
                let (iops, max) = (iops.round(), &mut scenario.groups[0].settings.max.total);
                if in_bytes {
                    *max = mbps(iops * request_bytes as f64 / 1e6);
                } else {
                    max.iops = NonZeroU64::new(iops as u64);
                }
                let measured = 1.0..1.0 + (300.0 / iops).max(2.0);
                let outcome = scenario.run(Box::<Fair>::default(), measured.end).unwrap();
                let what = format!("{iops} a second of {request_bytes} at depth {depth}, {in_bytes}");
                assert_in(&what, outcome.served[0].iops(&measured) / iops, 0.98..1.02);
            }
        }
    }
}

#[test]
fn a_cap_below_its_share_is_reached_among_bulk_neighbours() {
    for (device, target, neighbour, cap) in [
        (SSD, Client::RAND, Client::WRITE, 0.5),
        (SSD, Client::RAND, Client::SEQ, 0.5),
        (SSD, Client::WRITE, Client::DEEP, 4.0),
        (DeviceModel::HDD, Client::SEQ, Client::SEQ, 20.0),
    ] {
        let mut scenario = among(device, 300, target, neighbour);
        scenario.groups[0].settings.max.total = mbps(cap);
        let outcome = scenario.run(Box::<Fair>::default(), 60.0).unwrap();
        assert_in(&format!("part of {cap} MB/s"), outcome.served[0].mbps(&(3.0..60.0)) / cap, 0.95..1.02);
    }
}

#[test]
fn weights_hold_inside_a_parents_cap() {
    let mut scenario = Scenario::flat(SSD, [(300, Client::DEEP), (100, Client::DEEP), (100, Client::RAND)]);
    scenario.groups.iter_mut().for_each(|group| group.parent = Some(0));
    scenario.groups.insert(0, Group::default());
    scenario.groups[0].settings.max.total = mbps(4.0);
    let outcome = run(&scenario);
    let speed = |group: usize| outcome.served[group].mbps(&MEASURED);
    assert_in("total", outcome.total_mbps(&MEASURED), 3.92..4.08);
    assert_in("ratio", speed(1) / speed(2), 2.85..3.15);
    assert_in("the synchronous reader", speed(3), 0.1..);
}

fn two_writers(watermark: f64) -> Scenario {
    let mut scenario = Scenario::flat(SSD, [(100, Client::WRITE), (100, Client::WRITE)]);
    for (group, cap) in scenario.groups.iter_mut().zip([4.0, 2.0]) {
        (group.settings.max.total, group.settings.watermark) = (mbps(cap), watermark);
    }
    scenario
}

#[test]
fn a_watermark_shares_spare_capacity_in_the_ratio_of_the_caps() {
    for (watermark, busy) in [(0.0, 0.145..0.152), (0.5, 0.45..0.55), (0.9, 0.85..0.94), (1.0, 0.93..1.01)] {
        let outcome = run(&two_writers(watermark));
        assert_in("part of the disk", outcome.total_mbps(&MEASURED) / 40.3, busy);
        assert_in("ratio", outcome.served[0].mbps(&MEASURED) / outcome.served[1].mbps(&MEASURED), 1.8..2.2);
    }
}

#[test]
fn soft_caps_return_within_a_second_when_a_neighbour_fills_the_disk() {
    for (watermark, neighbour) in [(0.9, Client::WRITE), (1.0, Client::SEQ), (0.5, Client::DEEP)] {
        let mut scenario = two_writers(watermark);
        scenario
            .groups
            .push(Group { client: Some(Client { present: 5.0..10.0, ..neighbour }), ..Group::default() });
        let outcome = run(&scenario);
        assert_in("beside it", outcome.served[0].mbps(&(6.0..10.0)), 3.7..4.3);
        assert_in("after it", outcome.served[0].mbps(&(12.0..15.0)), 0.8 * watermark * 26.9..);
    }
}

#[test]
fn a_smooth_cap_holds_in_every_second() {
    let mut scenario = among(SSD, 100, Client::DEEP, Client::SEQ);
    scenario.groups[0].settings.max.read = mbps(1.0);
    let outcome = run(&scenario);
    assert_in("best second", seconds().map(|s| outcome.served[0].mbps(&s)).fold(0.0, f64::max), ..1.04);
}

#[test]
fn a_burst_is_no_faster_than_burst_max() {
    let mut scenario = Scenario::flat(SSD, [(100, Client::SEQ)]);
    let settings = &mut scenario.groups[0].settings;
    (settings.max.total, settings.burst_max, settings.burst) =
        (mbps(5.0), mbps(15.0), Duration::from_secs(8));
    let served = &run(&scenario).served[0];
    assert_in("the burst", served.mbps(&(0.0..3.9)), 14.7..15.3);
    assert_in("after it", served.mbps(&(4.2..15.0)), 4.9..5.1);
}
