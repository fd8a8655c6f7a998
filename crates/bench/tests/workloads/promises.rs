//! What a report says that each group is owed.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::time::Duration;

use iofair_bench::{Declared, Plan, Report};
use iofair_sched::Priority;

use crate::{assert_near, job, jobs, policy, simulate_on};

/// Each job alone reads this many bytes a second.
const ALONE: f64 = 49.6e6;

fn run(words: &str, policy: BTreeMap<String, Declared>, scheduler: &str) -> Report {
    let workload = jobs(&format!("[global] bs=128k iodepth=4 time_based runtime=4 {words}"));
    simulate_on("lab-ssd", &Plan::new(workload, Some(policy)).unwrap(), scheduler, 30.0)
}

fn owed(report: &Report, name: &str) -> f64 {
    job(&report.runs[0], name).promised_bytes_per_second / ALONE
}

fn verdict(report: &Report, group: &str, key: &str) -> bool {
    report.runs[0].promises.iter().find(|promise| promise.group == group && promise.key == key).unwrap().kept
}

#[test]
fn shares_follow_the_tree_and_pass_over_idle_groups() {
    let groups = policy(&[("vm", |group| group.weight = 300), ("idle", |group| group.weight = 9000)]);
    let report = run("[a] cgroup=vm/a cgroup_weight=200 [b] cgroup=/vm/b [c]", groups, "none");
    [("a", 0.5), ("b", 0.25), ("c", 0.25)]
        .into_iter()
        .for_each(|(name, part)| assert_near(owed(&report, name), part, 0.01));
    assert!(!verdict(&report, "vm/a", "weight") && verdict(&report, "c", "weight"));
}

#[test]
fn jobs_of_one_group_divide_its_share() {
    let report = run("[a] cgroup=g [b] cgroup=g [c]", policy(&[]), "none");
    assert_near(owed(&report, "a") + owed(&report, "b"), 0.5, 0.01);
    assert!(verdict(&report, "g", "weight") && !verdict(&report, "c", "weight"));
}

#[test]
fn a_share_grows_when_another_job_ends() {
    assert_near(owed(&run("[a] [b] runtime=2", policy(&[]), "none"), "a"), 0.75, 0.01);
}

#[test]
fn a_cap_lowers_the_promise_and_is_judged_itself() {
    for (scheduler, kept) in [("none", false), ("fair", true)] {
        let groups = policy(&[("a", |group| group.max.read.bytes_per_second = NonZeroU64::new(4_960_000))]);
        let report = run("[a] [b]", groups, scheduler);
        assert_near(owed(&report, "a"), 0.1, 0.01);
        assert_eq!(verdict(&report, "a", "read-max"), kept);
    }
}

#[test]
fn burst_max_is_judged_apart_from_the_cap_that_a_burst_may_pass() {
    for (scheduler, kept) in [("none", false), ("fair", true)] {
        let groups = policy(&[("a", |group| {
            (group.max.total.bytes_per_second, group.burst) =
                (NonZeroU64::new(4_960_000), Duration::from_secs(60));
            group.burst_max.iops = NonZeroU64::new(19);
        })]);
        let report = run("[a] [b]", groups, scheduler);
        assert_near(owed(&report, "a"), 0.05, 0.01);
        assert_eq!([verdict(&report, "a", "max"), verdict(&report, "a", "burst-max")], [true, kept]);
    }
}

#[test]
fn stronger_promises_come_out_of_the_weights() {
    let floor = policy(&[("a", |group| group.min.total.bytes_per_second = NonZeroU64::new(39_680_000))]);
    let latency = policy(&[("a", |group| group.latency = Some(Duration::from_millis(5)))]);
    let priority = policy(&[("a", |group| group.priority = Priority::Realtime)]);
    for (groups, a, b, broken) in
        [(floor, 0.8, 0.2, Some("min")), (latency, 0.5, 0.125, Some("latency")), (priority, 0.5, 0.005, None)]
    {
        let report = run("[a] [b]", groups, "none");
        assert_near(owed(&report, "a"), a, 0.02);
        assert_near(owed(&report, "b"), b, 0.02);
        assert!(broken.is_none_or(|key| !verdict(&report, "a", key)));
    }
}

#[test]
fn the_policy_wins_over_the_job_file_and_a_note_says_so() {
    let report = run("[a] cgroup_weight=900 [b]", policy(&[("a", |group| group.weight = 300)]), "none");
    assert_near(owed(&report, "a"), 0.75, 0.01);
    assert!(report.notes.iter().any(|note| note.contains("has a weight already")));
    assert!(report.notes.iter().any(|note| note.contains("no group \"b\"")));
}

#[test]
fn a_default_weight_that_is_stated_wins_too_and_idle_groups_are_named() {
    let mut groups = policy(&[("a", |_| {}), ("typo", |_| {})]);
    groups.get_mut("a").unwrap().states_weight = true;
    let report =
        run("[a] cgroup_weight=900 [b] cgroup_weight=100 [c] cgroup=b cgroup_weight=500", groups, "none");
    assert_near(owed(&report, "a"), 0.5, 0.01);
    assert!(report.notes.iter().any(|note| note.contains("[\"typo\"]")));
}

#[test]
fn a_job_that_holds_itself_back_breaks_no_promise() {
    for words in [
        "[a] flow=1 [b] flow=10",
        "[a] flow=1 rate_min=20m [b] flow=10 [c]",
        "[a] flow=1 [b] flow=1 rate_iops=20",
        "[global] iodepth=1 [a] flow=1 bs=1m [b] flow=4 bs=4k",
        "[a] flow=1 [b] flow=1 thinktime=100ms",
        "[a] rate_iops=3 rate_iops_min=3 rate_process=poisson",
        "[a] rate=100k bssplit=4k/90:1m/10 cgroup_weight=9000 [b]",
    ] {
        let report = run(words, policy(&[]), "fair");
        let promises = &report.runs[0].promises;
        assert!(!promises.is_empty() && promises.iter().all(|promise| promise.kept), "{words}: {promises:?}");
    }
}

#[test]
fn a_job_with_a_flow_or_a_rate_can_still_be_drowned() {
    for words in [
        "[a] flow=1 [b] flow=1 [c] iodepth=64",
        "[a] rate=30m [c] iodepth=64",
        "[a] rate=45m [c] iodepth=64 startdelay=2",
    ] {
        assert!(!verdict(&run(words, policy(&[]), "none"), "a", "weight"), "{words}");
    }
}

#[test]
fn jobs_that_are_nearly_always_idle_hardly_lower_a_promise() {
    let quiet: String = (0..8).map(|number| format!(" [quiet{number}] bs=4k thinktime=1h")).collect();
    let report = run(&format!("[a] iodepth=1 [b]{quiet}"), policy(&[]), "none");
    // Each is busy for a twentieth of the time, after its one request.
    assert_near(owed(&report, "b"), 1.0 / 2.4, 0.05);
    assert!(!verdict(&report, "a", "weight"));
}

#[test]
fn a_request_that_is_still_out_at_the_end_counts_against_a_latency_target() {
    for end in ["runtime=2", "runtime=1h"] {
        let groups = policy(&[("a", |group| group.latency = Some(Duration::from_millis(50)))]);
        let workload =
            jobs(&format!("[global] time_based {end} [a] rate_iops=1 [b] bs=32m iodepth=8 startdelay=100ms"));
        let limit = if end == "runtime=2" { 30.0 } else { 2.0 };
        let report = simulate_on("lab-ssd", &Plan::new(workload, Some(groups)).unwrap(), "none", limit);
        assert!(!verdict(&report, "a", "latency"), "{end}");
    }
}
