mod bench;

use std::num::NonZeroU64;
use std::time::Duration;

use iofair_sched::{GaveWay, GroupSettings, Hold, Priority};
use iofair_sim::DeviceModel;

use self::bench::{Outcome, PARENT, Tenant, alone, run};
use crate::govern::verdict;
use crate::tree::Role;

const SSD: DeviceModel = DeviceModel::SLOW_SSD;

pub fn rate(per_second: f64) -> Option<NonZeroU64> {
    NonZeroU64::new(per_second as u64)
}

pub fn free() -> GroupSettings {
    GroupSettings::default()
}

pub fn capped(bytes_per_second: f64) -> GroupSettings {
    let mut settings = free();
    settings.max.total.bytes_per_second = rate(bytes_per_second);
    settings
}

fn crowd(first: Tenant, others: Tenant) -> [Tenant; 5] {
    [first, others, others, others, others]
}

#[track_caller]
pub fn assert_near(value: f64, wanted: f64, tolerance: f64) {
    assert!((value / wanted - 1.0).abs() <= tolerance, "{value} is not within {tolerance} of {wanted}");
}

/// `share` is what each tenant but the first is promised, in bytes a second.
#[track_caller]
fn assert_nobody_is_parked(outcome: &Outcome, share: f64) {
    let lowest = &outcome.lowest_limits[1..];
    assert!(lowest.iter().all(|limit| *limit >= share / 4.0), "{lowest:?} for a share of {share}");
}

/// The worst tenant's speed over its promise, and the solo time done in a second, for each of the lab's mixes.
fn weights(model: DeviceModel) -> Vec<(f64, f64)> {
    let mixes = "rand-seq rand-write seq-seq seq-write rand-rand seq-rand rand-deep deep-deep".split(' ');
    let judge = |mix: &str| {
        let (first, others) = mix.split_once('-').unwrap();
        let tenants = crowd(Tenant::new(first, 300), Tenant::new(others, 100));
        let solo = [0, 1].map(|index| alone(model, tenants[index]));
        let outcome = run(model, free(), &tenants, 15.0);
        assert_nobody_is_parked(&outcome, solo[1] / 7.0);
        let speeds = outcome.speeds(3.0, 15.0);
        let parts: Vec<_> = (0..5).map(|index| speeds[index] / solo[index.min(1)]).collect();
        let kept = parts[1..].iter().fold(parts[0] * 7.0 / 3.0, |worst, part| worst.min(part * 7.0));
        println!("{mix}: kept {kept:.2}, {:.1} MB/s, {parts:.2?}", speeds.iter().sum::<f64>() / 1e6);
        (kept, parts.iter().sum())
    };
    mixes.map(judge).collect()
}

#[test]
fn weights_hold_on_flash_without_wasting_it() {
    let results = [SSD, DeviceModel::CLOUD].map(weights).concat();
    assert!(results.iter().all(|&(kept, done)| kept >= 0.9 && done >= 0.93));
}

#[test]
fn on_a_disk_that_seeks_no_share_is_shown_as_kept() {
    let tenants = crowd(Tenant::new("seq", 300), Tenant::new("seq", 100));
    let plan = run(DeviceModel::HDD, free(), &tenants, 15.0).plan;
    assert!((0..5).all(|group| verdict::status(&plan, group, plan.load.is_slow()).share_kept != Some(true)));
}

#[test]
fn those_who_have_their_shares_anyway_are_left_alone() {
    let thinking = Tenant::new("rand", 100).with(|it| it.think_seconds = 0.05);
    let mixes = [
        ("rand", 100, "rand"),
        ("seq", 100, "seq"),
        ("write", 100, "write"),
        ("rand", 300, "rand"),
        ("seq", 300, "rand"),
    ];
    let mixes =
        mixes.map(|(first, weight, others)| crowd(Tenant::new(first, weight), Tenant::new(others, 100)));
    for tenants in mixes.into_iter().chain([crowd(thinking, Tenant::new("seq", 100))]) {
        let total = |outcome: &Outcome| outcome.speeds(0.0, 60.0).iter().sum::<f64>();
        let uncontrolled = run(SSD, free(), &tenants.map(|it| it.with(|it| it.role = Role::Outsider)), 60.0);
        let outcome = run(SSD, free(), &tenants, 60.0);
        assert!(total(&outcome) > 0.97 * total(&uncontrolled), "{:?}", outcome.speeds(0.0, 60.0));
        assert!(outcome.longest_holds.iter().all(|wait| *wait < 0.09), "{:?}", outcome.longest_holds);
    }
}

#[test]
fn a_group_that_a_cgroup_in_no_rule_starves_is_not_kept_and_an_idle_one_has_no_verdict() {
    let outsider = Tenant::new("write", 100).with(|it| (it.role, it.depth) = (Role::Outsider, 32));
    let gone = Tenant::new("rand", 100).with(|it| it.seconds.1 = 0.1);
    let outcome = run(SSD, free(), &[Tenant::new("rand", 100), outsider, gone], 20.0);
    assert_eq!([0, 2].map(|group| outcome.status(group).share_kept), [Some(false), None]);
}

#[test]
fn a_realtime_group_leaves_the_others_a_quarter_of_their_shares() {
    let first = Tenant::new("seq", 100).with(|it| it.settings.priority = Priority::Realtime);
    let outcome = run(SSD, free(), &crowd(first, Tenant::new("seq", 100)), 15.0);
    let solo = alone(SSD, first);
    assert_nobody_is_parked(&outcome, solo / 5.0);
    assert!(outcome.speeds(3.0, 15.0)[0] > 0.7 * solo);
}

#[test]
fn a_floor_holds_against_readers_writers_and_cgroups_in_no_rule() {
    let outsider = |pattern| Tenant::new(pattern, 100).with(|it| it.role = Role::Outsider);
    let huge = Tenant::new("write", 100).with(|it| it.bytes = 8 << 20);
    let mut is_kept = true;
    for (model, others, least_total) in [
        (SSD, Tenant::new("seq", 100), 0.7),
        (SSD, outsider("seq"), 0.7),
        (SSD, Tenant::new("write", 100).with(|it| it.depth = 32), 0.5),
        (SSD, huge, 0.4),
        (SSD, Tenant::new("writeback", 100), 0.5),
        (SSD, outsider("writeback"), 0.5),
        (DeviceModel::CLOUD, Tenant::new("seq", 100), 0.7),
        (DeviceModel::CLOUD, Tenant::new("writeback", 100), 0.5),
        // Streams that seek between each other get no more than this with no control.
        (DeviceModel::HDD, Tenant::new("seq", 100), 0.07),
        (DeviceModel::HDD, Tenant::new("writeback", 100), 0.4),
    ] {
        for weight in [1, 100] {
            let reader = Tenant::new("rand", weight);
            let floor = 0.4 * alone(model, reader);
            let reader = reader.with(|it| it.settings.min.total.bytes_per_second = rate(floor));
            let speeds = run(model, free(), &crowd(reader, others), 65.0).speeds(5.0, 65.0);
            let total = speeds.iter().sum::<f64>() / alone(model, others.with(|it| it.depth = 32));
            println!("{:.2} of the floor, {total:.2} of the disk, {speeds:.0?}", speeds[0] / floor);
            is_kept &= speeds[0] >= 0.93 * floor && total >= least_total;
        }
    }
    assert!(is_kept);
}

#[test]
fn a_group_that_deepens_its_queue_gets_its_share_of_the_greater_speed() {
    let changing = Tenant::new("rand", 300).with(|it| it.deepens = (8.0, 31));
    let deep = Tenant::new("deep", 100);
    let speeds = run(SSD, free(), &crowd(changing, deep), 22.0).speeds(12.0, 22.0);
    assert!(speeds[0] > 0.9 * alone(SSD, deep) * 3.0 / 7.0, "{speeds:?}");
}

#[test]
fn a_floor_that_is_not_used_is_lent_out() {
    let light = Tenant::new("rand", 100).with(|it| {
        it.think_seconds = 0.2;
        it.settings.min.total.bytes_per_second = rate(20e6);
    });
    let speeds = run(SSD, free(), &crowd(light, Tenant::new("seq", 100)), 15.0).speeds(3.0, 15.0);
    assert!(speeds.iter().sum::<f64>() > 44e6, "{speeds:?}");
}

#[test]
fn floors_that_the_disk_cannot_meet_shrink_in_proportion() {
    let floored =
        |floor| Tenant::new("seq", 100).with(|it| it.settings.min.total.bytes_per_second = rate(floor));
    let outcome = run(SSD, free(), &[floored(45e6), floored(22.5e6), Tenant::new("seq", 100)], 25.0);
    let speeds = outcome.speeds(15.0, 25.0);
    assert_near(speeds[0] / speeds[1], 2.0, 0.2);
    assert!(speeds[0] + speeds[1] > 44e6, "{speeds:?}");
    assert!(outcome.lowest_limits[2] > 49e6 / 3.0 / 4.0);
    assert!(outcome.status(0).floor_scale.unwrap() < 0.85);
    let third = outcome.status(2);
    assert_eq!((third.share_kept, third.gave_way), (Some(false), Some(GaveWay::Floor)));
}

#[test]
fn limits_go_when_the_protected_group_stops() {
    let reader = Tenant::new("rand", 1000).with(|it| it.seconds.1 = 8.0);
    for others in ["seq", "write"].map(|pattern| Tenant::new(pattern, 100)) {
        let speeds = run(SSD, free(), &crowd(reader, others), 14.0).speeds(10.0, 14.0);
        assert!(speeds.iter().sum::<f64>() > 0.92 * alone(SSD, others), "{speeds:?}");
    }
}

#[test]
fn outsiders_are_left_alone_for_mere_weights() {
    let outsider = Tenant::new("seq", 100).with(|it| it.role = Role::Outsider);
    let speeds = run(SSD, free(), &crowd(Tenant::new("rand", 1000), outsider), 6.0).speeds(1.0, 6.0);
    assert!(speeds[1..].iter().sum::<f64>() > 47e6, "{speeds:?}");
}

#[test]
fn an_idle_group_gets_little_but_never_nothing() {
    let idle = Tenant::new("seq", 1000).with(|it| it.settings.priority = Priority::Idle);
    let busy = Tenant::new("seq", 100).with(|it| it.seconds.1 = 12.0);
    let outcome = run(SSD, free(), &[busy, idle], 17.0);
    let speeds = outcome.speeds(4.0, 12.0);
    assert!(speeds[0] > 40e6 && speeds[1] > 0.3e6, "{speeds:?}");
    assert!(outcome.speeds(14.0, 17.0)[1] > 45e6);
}

#[test]
fn a_latency_target_is_approached_and_one_out_of_reach_is_reported() {
    let aiming = |millis| {
        Tenant::new("rand", 100).with(|it| it.settings.latency = Some(Duration::from_millis(millis)))
    };
    let outcome = run(SSD, free(), &crowd(aiming(12), Tenant::new("seq", 100)), 25.0);
    assert!(outcome.p99_seconds(0, 10.0) < 0.013, "{}", outcome.p99_seconds(0, 10.0));
    let outcome = run(SSD, free(), &crowd(aiming(4), Tenant::new("seq", 100)), 25.0);
    assert_eq!(outcome.status(0).latency_met, Some(false));
    let neighbour = outcome.status(1);
    assert_eq!((neighbour.share_kept, neighbour.gave_way), (Some(false), Some(GaveWay::Latency)));
    assert_nobody_is_parked(&outcome, 49e6 / 5.0);
    // Nobody is slowed for one that the empty disk would miss.
    let outcome = run(SSD, free(), &crowd(aiming(1), Tenant::new("seq", 100)), 25.0);
    assert_eq!((outcome.status(0).latency_met, outcome.status(1).share_kept), (Some(false), Some(true)));
}

#[test]
fn a_cap_covers_reads_and_writes_together() {
    let copier = Tenant::new("copy", 100).with(|it| it.settings = capped(4e6));
    let outcome = run(SSD, free(), &[copier], 20.0);
    assert_near(outcome.speeds(2.0, 20.0)[0], 4e6, 0.05);
    assert_eq!(outcome.status(0).hold, Hold::Cap);
}

#[test]
fn a_parents_cap_is_divided_by_weight_and_demand() {
    let child = |pattern, weight| Tenant::new(pattern, weight).with(|it| it.has_parent = true);
    let light = child("seq", 1000).with(|it| it.think_seconds = 0.26);
    let outcome = run(SSD, capped(13e6), &[child("seq", 200), child("write", 100), light], 20.0);
    let speeds = outcome.speeds(3.0, 20.0);
    assert_near(speeds.iter().sum(), 13e6, 0.04);
    assert_near(speeds[0] / speeds[1], 2.0, 0.15);
    assert!(speeds[2] > 0.85e6, "{speeds:?}");
    assert_eq!([0, PARENT].map(|group| outcome.status(group).hold), [Hold::ParentCap, Hold::Cap]);
}

#[test]
fn a_burst_is_spent_once() {
    let mut settings = capped(4e6);
    settings.burst = Duration::from_secs(5);
    let outcome = run(SSD, free(), &[Tenant::new("seq", 100).with(|it| it.settings = settings)], 10.0);
    assert!(outcome.speeds(0.0, 1.0)[0] > 18e6);
    assert_near(outcome.speeds(0.0, 10.0)[0], 6e6, 0.05);
}

#[test]
fn a_burst_goes_no_faster_than_burst_max_and_lasts_longer_for_it() {
    let mut settings = capped(4e6);
    (settings.burst, settings.burst_max.bytes_per_second) = (Duration::from_secs(5), rate(8e6));
    let child = |pattern| Tenant::new(pattern, 100).with(|it| it.has_parent = true);
    for tenants in [&[child("seq")][..], &[child("copy")], &[child("seq"), child("write")]] {
        let outcome = run(SSD, settings, tenants, 15.0);
        assert_near(outcome.speeds(1.0, 4.0).iter().sum(), 8e6, 0.1);
        assert_near(outcome.speeds(8.0, 15.0).iter().sum(), 4e6, 0.1);
    }
}

#[test]
fn a_watermark_lends_spare_capacity_until_a_neighbour_wants_it() {
    let soft = |cap| {
        let mut settings = capped(cap);
        settings.watermark = 0.9;
        Tenant::new("seq", 1).with(|it| it.settings = settings)
    };
    let hog =
        Tenant::new("seq", 100).with(|it| (it.role, it.depth, it.seconds.0) = (Role::Outsider, 16, 12.0));
    let outcome = run(SSD, free(), &[soft(4e6), soft(2e6), hog], 18.0);
    let (lent, returned) = (outcome.speeds(5.0, 12.0), outcome.speeds(14.0, 18.0));
    assert!(lent[0] + lent[1] > 35e6, "{lent:?}");
    assert!(returned[0] <= 4.2e6 && returned[1] <= 2.1e6 && returned[0] + returned[1] > 4e6, "{returned:?}");
}
