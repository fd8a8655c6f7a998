//! What the targets share.

use std::fs::{self, File};
use std::time::Duration;

use iofair_bench::{Experiment, Plan, Scheduler, Simulator};

pub fn file_in_memory(bytes: usize) -> File {
    let file = tempfile::tempfile_in("/dev/shm").expect("/dev/shm is writable");
    file.set_len(bytes as u64).expect("holes take no room");
    file
}

/// Reads a job file or trace, and simulates the start of a small one: values that pass must also run.
pub fn read_and_simulate(name: &str, data: &[u8]) {
    // scripts/fuzz gives each run an empty working folder, which a job file must not lead out of.
    let text = String::from_utf8_lossy(data).replace('\0', "").to_lowercase();
    let opens_a_file = |line: &&str| line.contains("include") || line.contains("iolog=");
    if text.lines().filter(opens_a_file).any(|line| line.contains(['/', '$'])) {
        return;
    }
    fs::write(name, data).expect("the working folder is writable");
    let variables = |name: &str| (name == "SIZE").then(|| "64m".to_owned());
    let plan = iofair_bench::read(name.as_ref(), &variables).and_then(|workload| Plan::new(workload, None));
    // Simulating takes far longer than reading, so only a sample of the inputs get that far.
    let is_sampled = data.iter().fold(0, |sum: u8, byte| sum.wrapping_add(*byte)) % 64 == 0;
    match plan {
        Ok(plan) if is_sampled && plan.workload.jobs.len() <= 4 => {
            let limit = Duration::from_millis(1);
            let experiment = Experiment { schedulers: vec![Scheduler::NONE], repeats: 1, limit };
            let disk = Simulator::named("sata-ssd").expect("the default device");
            let _ = experiment.run(&disk, &plan, &mut |_| {});
        }
        Ok(_) => {}
        Err(error) => assert!(error.to_string().contains(':'), "no place in: {error}"),
    }
}
