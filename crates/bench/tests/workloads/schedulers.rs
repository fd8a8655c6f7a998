//! Each classic scheduler does what it is known for. The first three tests are Valente's results.

use iofair_bench::{Plan, Report, builtin};

use crate::{assert_near, job, jobs, simulate_on};

fn built_in(name: &str, schedulers: &str) -> Report {
    simulate_on("sata-ssd", &Plan::new(builtin::named(name).unwrap(), None).unwrap(), schedulers, 12.0)
}

/// In MB/s, for each run: what one job got, and all of them.
fn speeds<const RUNS: usize>(report: &Report, name: &str) -> [(f64, f64); RUNS] {
    std::array::from_fn(|index| {
        let run = &report.runs[index];
        (job(run, name).figures.bytes_per_second / 1e6, run.total.bytes_per_second / 1e6)
    })
}

#[test]
fn protecting_a_random_reader_costs_throughput() {
    let [none, low, bfq] = speeds(&built_in("rand-seq", "none,low-limit,bfq-2018"), "target");
    assert!(none.0 < 3.0 && low.0 >= 10.0 && low.1 < 0.15 * none.1, "{none:?} {low:?}");
    assert_near(bfq.0, 23.0 * 3.0 / 7.0, 0.1);
    assert!((230.0..330.0).contains(&bfq.1), "{bfq:?}");
}

#[test]
fn buffered_writers_break_a_low_limit_and_direct_ones_do_not() {
    let report = built_in("rand-write", "none,low-limit,bfq-2018");
    let [none, low, bfq] = speeds(&report, "target");
    assert!(low.0 < 1.0 && low.1 > 0.95 * none.1 && bfq.0 > 5.0 * low.0, "{none:?} {low:?} {bfq:?}");
    assert!(report.notes.iter().any(|note| note.starts_with("Buffered writes escape")));

    let direct = jobs(
        "[global] direct=1 time_based rw=write bs=512k iodepth=4 [target] rw=randread bs=4k iodepth=1 \
         [neighbour1] [neighbour2] [neighbour3] [neighbour4]",
    );
    let plan = Plan::new(direct, Some(builtin::named("rand-write").unwrap().groups)).unwrap();
    let [low] = speeds(&simulate_on("sata-ssd", &plan, "low-limit", 12.0), "target");
    assert!(low.0 > 9.5, "{low:?}");
}

#[test]
fn injection_wins_back_the_throughput_of_random_readers() {
    let [none, old, new] = speeds(&built_in("rand-rand", "none,bfq-2018,bfq"), "target");
    assert_near(old.1, none.1 / 4.0, 0.1);
    assert!(new.1 > 0.8 * none.1 && new.0 > old.0, "{new:?}");
}

#[test]
fn cfq_and_bfq_share_by_weight() {
    for (target, total) in speeds::<2>(&built_in("seq-seq", "cfq,bfq"), "target") {
        assert_near(target / total, 3.0 / 7.0, 0.1);
    }
}

#[test]
fn weight_raising_starts_an_application_sooner() {
    let [cfq, bfq] = speeds(&built_in("app-start", "cfq,bfq"), "app");
    assert!(bfq.0 > 2.0 * cfq.0, "{cfq:?} {bfq:?}");
}

#[test]
fn anticipation_saves_seeks_between_synchronous_readers() {
    let plan = Plan::new(jobs("[global] bs=64k time_based [a] [b]"), None).unwrap();
    let [deadline, anticipatory] = speeds(&simulate_on("hdd", &plan, "deadline,anticipatory", 5.0), "a");
    assert!(anticipatory.1 > 5.0 * deadline.1, "{deadline:?} {anticipatory:?}");
    assert_near(anticipatory.0, anticipatory.1 / 2.0, 0.2);
}

#[test]
fn deadline_sorts_a_deep_queue_and_serves_classes_in_order() {
    let plan =
        Plan::new(jobs("[global] rw=randread iodepth=128 time_based [a] [b] prioclass=3"), None).unwrap();
    let [none, deadline] = speeds(&simulate_on("hdd", &plan, "none,deadline", 8.0), "b");
    assert!(deadline.1 > 1.1 * none.1 && deadline.0 < none.0 / 10.0, "{none:?} {deadline:?}");
}

#[test]
fn kyber_holds_back_writes_that_delay_reads() {
    let plan = Plan::new(
        jobs("[global] time_based ramp_time=3 [a] rw=randread [b] rw=write bs=64k iodepth=16"),
        None,
    );
    let [none, kyber] = speeds(&simulate_on("sata-ssd", &plan.unwrap(), "none,kyber", 30.0), "a");
    assert!(kyber.0 > 1.2 * none.0, "{none:?} {kyber:?}");
}
