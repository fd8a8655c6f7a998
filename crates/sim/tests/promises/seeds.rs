use iofair_sim::{Scenario, Verdict};

use crate::{assert_in, judge};

fn verdict(seed: u64) -> Verdict {
    judge(&Scenario::random(seed).unwrap())
}

/// Each fails without the mechanism whose comment names it.
#[test]
fn the_seeds_that_need_a_mechanism() {
    for seed in [36, 187, 230, 239, 310, 416] {
        let verdict = verdict(seed);
        assert_in(&format!("kept with seed {seed}"), verdict.least_kept(), 0.9..);
        assert_in(&format!("the worst wait with seed {seed}"), verdict.worst_wait(), ..=1.0);
    }
}

/// All seeds have one bar, which some still miss. Their count may only fall.
#[test]
fn on_random_disks_trees_and_workloads() {
    let verdicts: Vec<Verdict> = (1..=40).map(verdict).collect();
    let count = |misses: fn(&&Verdict) -> bool| verdicts.iter().filter(misses).count() as f64;
    assert_in("seeds with a tenant under 0.90", count(|it| it.least_kept() < 0.9), ..=7.0);
    assert_in("seeds with a tenant under 0.80", count(|it| it.least_kept() < 0.8), ..=5.0);
    assert_in("seeds with a stall", count(|it| it.worst_wait() > 1.0), ..=7.0);
}
