use iofair_sched::{GaveWay, Hold};
use iofair_sim::{Arrivals, Client, DeviceModel, Group, Scenario};

use crate::{SSD, among, assert_in, mbps, run};

#[test]
fn the_disks_figures_are_learned() {
    let disk =
        run(&Scenario::flat(SSD, [Client::RAND, Client::DEEP, Client::SEQ, Client::WRITE].map(|c| (100, c))))
            .disk;
    assert_in("read MB/s", disk.read.bytes_per_second.unwrap() / 1e6, 40.0..62.0);
    assert_in("write MB/s", disk.write.bytes_per_second.unwrap() / 1e6, 32.0..54.0);
    assert_in("IOPS", disk.read.iops.unwrap(), 3000.0..5500.0);
    assert_in("latency", disk.read.latency.unwrap().as_secs_f64() * 1e3, 1.6..2.0);
    assert_in("busy", disk.busy, 0.85..=1.0);
    assert_eq!(disk.write.iops, None);
}

#[test]
fn busy_is_capacity_in_use_and_not_time_in_use() {
    let first = Client { present: 0.0..2.0, ..Client::DEEP };
    let outcome = run(&Scenario::flat(SSD, [(100, first), (100, Client::RAND)]));
    assert_in("busy", outcome.disk.busy, 0.1..0.2);
    assert_eq!((outcome.groups[0].share, outcome.groups[1].share), (None, Some(1.0)));
    assert_eq!((outcome.groups[1].hold, outcome.groups[1].progress), (Hold::Nothing, Some(1.0)));
}

#[test]
fn it_says_what_holds_a_group_back() {
    let mut scenario = Scenario::flat(SSD, std::iter::repeat_n((100, Client::DEEP.at_depth(128)), 3));
    scenario.groups.insert(0, Group::default());
    (scenario.groups[0].settings.max.total, scenario.groups[1].parent) = (mbps(1.0), Some(0));
    let groups = run(&scenario).groups;
    assert_eq!([0, 1, 2].map(|group| groups[group].hold), [Hold::Cap, Hold::ParentCap, Hold::Share]);
    assert_in("throttled", groups[0].throttled_time.as_secs_f64(), 12.0..15.0);
    assert!(groups[0].throttled_requests > 3000 && groups[2].throttled_requests == 0);
    assert!(groups.iter().all(|group| group.share_kept == Some(true)));

    let groups = run(&among(SSD, 300, Client::RAND, Client::SEQ)).groups;
    assert_eq!(groups[1].hold, Hold::OtherPromise);
    assert_in("share", groups[0].share.unwrap(), 0.428..0.429);
    assert_in("progress", groups[0].progress.unwrap(), 0.41..0.5);
}

#[test]
fn a_request_counts_as_throttled_once_even_if_its_first_piece_went_at_once() {
    let arrivals = Arrivals::Closed { depth: 1, think_us: 4e6 };
    let mut scenario =
        Scenario::flat(SSD, [(100, Client { arrivals, request_bytes: 16 << 20, ..Client::WRITE })]);
    scenario.groups[0].settings.max.total = mbps(10.0);
    assert_eq!(run(&scenario).groups[0].throttled_requests, 3);
}

#[test]
fn turns_are_taken_only_where_they_pay() {
    assert!(run(&among(DeviceModel::HDD, 300, Client::SEQ, Client::SEQ)).disk.taking_turns);
    assert!(!run(&among(SSD, 300, Client::SEQ, Client::SEQ)).disk.taking_turns);
}

#[test]
fn a_parents_cap_does_not_hide_that_a_share_gives_way() {
    let mut scenario = Scenario::flat(SSD, [(100, Client::SEQ), (100, Client::SEQ)]);
    scenario.groups.iter_mut().for_each(|group| group.parent = Some(0));
    scenario.groups.insert(0, Group::default());
    (scenario.groups[0].settings.max.total, scenario.groups[1].settings.min.total) = (mbps(10.0), mbps(8.0));
    let groups = run(&scenario).groups;
    assert_eq!([0, 1, 2].map(|group| groups[group].share_kept), [Some(true), Some(true), Some(false)]);
    assert_eq!(groups[2].gave_way, Some(GaveWay::Floor));
}

#[test]
fn a_share_is_not_kept_where_it_gives_way_to_a_floor() {
    for (floor, kept, gave_way) in [(1.0, true, None), (45.0, false, Some(GaveWay::Floor))] {
        let mut scenario = Scenario::flat(SSD, [(100, Client::SEQ), (100, Client::SEQ)]);
        scenario.groups[0].settings.min.total = mbps(floor);
        let other = run(&scenario).groups[1];
        assert_eq!((other.share_kept, other.gave_way), (Some(kept), gave_way));
    }
}
