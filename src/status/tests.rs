use iofair_cgroup::govern::{Account, DiskReport, GroupReport, Report};
use iofair_sched::{GaveWay, GroupStatus};

use super::gather::treatment;
use super::{Group, GroupOnDisk, Settings, Status, Treatment};

fn active(share_kept: Option<bool>) -> GroupStatus {
    let mut status = GroupStatus::default();
    (status.share, status.share_kept, status.floor_scale) = (Some(0.5), share_kept, Some(1.0));
    status
}

fn over_disks(disks: &[GroupStatus]) -> Treatment {
    let mut all = Treatment::default();
    disks.iter().for_each(|status| all.add(&treatment(status)));
    all
}

#[test]
fn what_is_unknown_is_never_shown_as_kept() {
    let ([kept, unknown, broken], idle) =
        ([Some(true), None, Some(false)].map(active), GroupStatus::default());
    for (disks, share_kept, verdict) in [
        ([kept, idle], Some(true), "yes"),
        ([unknown, idle], None, "-"),
        ([kept, unknown], None, "-"),
        ([unknown, kept], None, "-"),
        ([broken, unknown], Some(false), "NO"),
    ] {
        let all = over_disks(&disks);
        assert_eq!((all.share_kept, all.verdict(&Settings::default())), (share_kept, verdict));
    }
    let with_target = Settings { latency_target_seconds: Some(0.005), ..Settings::default() };
    assert_eq!(treatment(&kept).verdict(&with_target), "-");
}

#[test]
fn a_share_that_gave_way_says_to_what() {
    for (promise, name, ending) in
        [(GaveWay::Floor, "floor", "floor"), (GaveWay::Latency, "latency", "target")]
    {
        let mut status = active(Some(false));
        status.gave_way = Some(promise);
        let here =
            GroupOnDisk { treatment: over_disks(&[active(Some(true)), status]), ..GroupOnDisk::default() };
        let json = serde_json::to_value(&here).unwrap();
        assert_eq!((&json["share_kept"], &json["share_gave_way_to"]), (&false.into(), &name.into()));
        assert!(here.broken_promises(&Group::default())[0].1.ends_with(ending));
    }
}

#[test]
fn only_a_group_with_members_has_a_verdict_and_a_wait_counts_once_over_disks() {
    let group = |name: &str, stalled_seconds| {
        let account = Account { stalled_seconds, ..Account::default() };
        (name.to_owned(), GroupReport { account, status: active(Some(true)), p99_seconds: None })
    };
    let disk = |name: &str, stalled_seconds| DiskReport {
        name: name.into(),
        busy: 0.0,
        occupied: 0.0,
        in_flight: 0,
        taking_turns: false,
        account: Account::default(),
        groups: [group("db", stalled_seconds), group("db/main", stalled_seconds), group("empty", 0.0)].into(),
    };
    let (disks, cgroups) =
        (vec![disk("sda", 3.0), disk("sdb", 2.0)], [("db/main".into(), Default::default())]);
    let mut status = Status::default();
    status.add_cgroups(Report { disks, cgroups: cgroups.into(), ..Report::default() }, "cgroups");
    let (db, empty) = (&status.groups["db"], &status.groups["empty"]);
    assert_eq!((db.treatment.verdict(&db.settings), db.treatment.stalled_seconds), ("yes", Some(3.0)));
    for treatment in [&empty.treatment, &empty.disks["sda"].treatment] {
        assert_eq!(treatment.promises().map(|(_, kept)| kept), [None; 3]);
    }
}
