//! Judges the scheduler in virtual time.
//!
//! `sweep` runs the lab's cases and mixes, `sweep FIRST LAST` random scenarios, and `sweep SEED` one in detail.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};

use iofair_sched::{Error, Fair};
use iofair_sim::{Outcome, Scenario, Verdict, lab};

fn judge(scenario: &Scenario) -> Result<(Verdict, Outcome), Error> {
    let outcome = scenario.run(Box::<Fair>::default(), scenario.measured().end)?;
    Ok((scenario.judge(&outcome, &scenario.measured())?, outcome))
}

fn line(verdict: &Verdict, outcome: &Outcome) -> String {
    let kept: Vec<f64> = verdict.tenants.iter().take(8).map(|tenant| tenant.kept).collect();
    let way = if outcome.disk.taking_turns { "turns" } else { "mixed" };
    let (least, wait) = (verdict.least_kept(), verdict.worst_wait());
    let unharmed = verdict.unharmed().map(|part| format!(", unharmed {part:.2}")).unwrap_or_default();
    format!("{way}, kept {least:.2} {kept:.2?}, wait {wait:.2} of bearable{unharmed}")
}

fn lab() -> Result<(), Error> {
    for (disk, device, reach) in lab::DISKS {
        for ((name, target, neighbour), reach) in lab::WORKLOADS.into_iter().zip(reach) {
            let (verdict, outcome) = judge(&lab::among(device, 300, target, neighbour))?;
            println!(
                "{disk:6}{name:11}{:4.0}% of reach, {}",
                100.0 * verdict.total_mbps / reach,
                line(&verdict, &outcome)
            );
        }
        for (name, clients) in lab::MIXES {
            let (verdict, outcome) = judge(&lab::mix(device, clients))?;
            println!("{disk:6}{name:11}{}", line(&verdict, &outcome));
        }
    }
    Ok(())
}

fn one(seed: u64) -> Result<(), Error> {
    let scenario = Scenario::random(seed)?;
    let (verdict, outcome) = judge(&scenario)?;
    println!("{:?}\n{}", scenario.device, line(&verdict, &outcome));
    for (index, group) in scenario.groups.iter().enumerate() {
        let judged = verdict.tenants.iter().find(|tenant| tenant.group == index);
        println!("{group:?}\n  {:.3?}\n  {judged:.3?}", outcome.groups[index]);
    }
    Ok(())
}

fn random(seeds: RangeInclusive<u64>) -> Result<(), Error> {
    let next = AtomicU64::new(*seeds.start());
    let work = || {
        let own = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let judged = own.take_while(|seed| seeds.contains(seed)).map(|seed| {
            let (verdict, outcome) = judge(&Scenario::random(seed)?)?;
            if verdict.least_kept() < 0.9
                || verdict.worst_wait() > 1.0
                || verdict.unharmed().is_some_and(|part| part < 0.95)
            {
                println!("seed {seed}: {} tenants, {}", verdict.tenants.len(), line(&verdict, &outcome));
            }
            Ok(verdict)
        });
        judged.collect::<Result<Vec<_>, Error>>()
    };
    let mut verdicts = Vec::new();
    std::thread::scope(|scope| {
        let count = std::thread::available_parallelism().map_or(1, usize::from);
        let threads: Vec<_> = (0..count).map(|_| scope.spawn(work)).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("no panic").map(|own| verdicts.extend(own)))
    })?;
    let count = |is_so: &dyn Fn(&Verdict) -> bool| verdicts.iter().filter(|verdict| is_so(verdict)).count();
    let least = verdicts.iter().map(Verdict::least_kept).fold(f64::INFINITY, f64::min);
    let [short, far] = [0.9, 0.8].map(|bar| count(&|verdict| verdict.least_kept() < bar));
    println!("{} runs: kept under 0.90 in {short}, under 0.80 in {far}, least {least:.2}", verdicts.len());
    let [slow, stalled] = [1.0, 2.0].map(|bar| count(&|verdict| verdict.worst_wait() > bar));
    println!("a wait beyond what is bearable in {slow}, beyond twice that in {stalled}");
    let [needless, harmed] =
        [f64::INFINITY, 0.95].map(|bar| count(&|it| it.unharmed().is_some_and(|part| part < bar)));
    println!("under 95% of the throughput in {harmed} of the {needless} that need no control");
    let reports: Vec<bool> =
        verdicts.iter().flat_map(|it| &it.tenants).filter_map(|it| it.is_reported).collect();
    let agreed = reports.iter().filter(|agrees| **agrees).count() as f64 / reports.len() as f64;
    println!("share_kept agrees for {:.1}% of {} tenants", 100.0 * agreed, reports.len());
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let seeds: Vec<u64> = std::env::args().skip(1).map(|seed| seed.parse()).collect::<Result<_, _>>()?;
    match seeds[..] {
        [] => Ok(lab()?),
        [seed] => Ok(one(seed)?),
        [first, last] if first <= last => Ok(random(first..=last)?),
        _ => Err("usage: sweep [SEED | FIRST_SEED LAST_SEED]".into()),
    }
}
