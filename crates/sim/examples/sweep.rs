//! Judges the scheduler in virtual time: `sweep` on the lab's 24 cases, `sweep FIRST LAST` on random ones.

use iofair_sched::{Error, Fair};
use iofair_sim::{Client, DeviceModel, Scenario, Verdict};

const WORKLOADS: [&str; 8] =
    ["rand-seq", "rand-write", "seq-seq", "seq-write", "rand-rand", "seq-rand", "rand-deep", "deep-deep"];

fn pattern(name: &str) -> Client {
    match name {
        "rand" => Client::RAND,
        "seq" => Client::SEQ,
        "write" => Client::WRITE,
        _ => Client::DEEP,
    }
}

fn judge(scenario: &Scenario) -> Result<(Verdict, bool), Error> {
    let end = if scenario.device.seek_us > 0.0 { 27.0 } else { 15.0 };
    let outcome = scenario.run(Box::<Fair>::default(), end)?;
    Ok((scenario.judge(&outcome, &(3.0..end))?, outcome.disk.taking_turns))
}

fn lab() -> Result<(), Error> {
    for (name, device, reach) in [
        ("ssd", DeviceModel::SLOW_SSD, [47.7, 24.1, 49.6, 47.6, 9.0, 44.4, 16.4, 16.6]),
        ("cloud", DeviceModel::CLOUD, [54.3, 54.3, 62.5, 62.5, 6.15, 45.0, 6.15, 6.15]),
        ("hdd", DeviceModel::HDD, [82.5, 83.7, 143.4, 143.2, 0.69, 62.8, 0.8, 0.88]),
    ] {
        for (workload, reach) in WORKLOADS.into_iter().zip(reach) {
            let (target, others) = workload.split_once('-').unwrap_or_default();
            let neighbours = std::iter::repeat_n((100, pattern(others)), 4);
            let scenario = Scenario::flat(device, [(300, pattern(target))].into_iter().chain(neighbours));
            let (verdict, turns) = judge(&scenario)?;
            let (total, way) = (verdict.total_mbps, if turns { "turns" } else { "mixed" });
            let percent = 100.0 * total / reach;
            println!(
                "{name:6}{workload:11}{total:7.2} MB/s {percent:4.0}% of reach, {way}, kept {:.2?}",
                verdict.kept
            );
        }
    }
    Ok(())
}

fn random(seeds: std::ops::RangeInclusive<u64>) -> Result<(), Error> {
    let (mut worst, mut slow) = (Vec::new(), 0);
    for seed in seeds.clone() {
        let scenario = Scenario::random(seed);
        let (verdict, turns) = judge(&scenario)?;
        let speed = verdict.total_mbps / verdict.turns_mbps;
        if verdict.worst() < 0.9 || speed < 0.9 || seeds.start() == seeds.end() {
            let (seeks, way) = (scenario.device.seek_us > 0.0, if turns { "turns" } else { "mixed" });
            println!(
                "seed {seed}: seeks {seeks}, {way}, total {speed:.2} of turns', kept {:.2?}",
                verdict.kept
            );
        }
        if seeds.start() == seeds.end() {
            println!("{:?}", scenario.device);
            for group in &scenario.groups {
                println!("under {:?}, weight {}: {:?}", group.parent, group.settings.weight, group.client);
            }
        }
        worst.push(verdict.worst());
        slow += usize::from(speed < 0.9);
    }
    worst.sort_by(f64::total_cmp);
    let (runs, short) = (worst.len(), worst.partition_point(|&kept| kept < 0.9));
    println!("{runs} runs: kept under 0.90 in {short}, least {:.2}, median {:.2}", worst[0], worst[runs / 2]);
    println!("total under 90% of turns' in {slow}");
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let seeds: Vec<u64> = std::env::args().skip(1).map(|seed| seed.parse()).collect::<Result<_, _>>()?;
    match seeds[..] {
        [] => Ok(lab()?),
        [first, last] if first <= last => Ok(random(first..=last)?),
        _ => Err("usage: sweep [FIRST_SEED LAST_SEED]".into()),
    }
}
