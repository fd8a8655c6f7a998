use iofair_sched::{Fair, Instant, Schedule};
use iofair_sim::{Client, DeviceModel, Scenario};

use crate::{MEASURED, SSD, among, assert_in, run};

fn loaded(saved: &[u8]) -> Box<Fair> {
    let mut fair = Box::<Fair>::default();
    assert!(fair.load(Instant::default(), saved));
    fair
}

fn scenario(device: DeviceModel) -> Scenario {
    among(device, 300, Client::RAND, Client::SEQ)
}

#[test]
fn what_was_saved_is_known_at_once() {
    let before = run(&scenario(SSD));
    let after = loaded(&before.saved).disk_status(Instant::default());
    assert_eq!(after.read.latency, before.disk.read.latency);
    assert_in("read MB/s", after.read.bytes_per_second.unwrap() / 1e6, 47.0..53.0);
}

#[test]
fn what_was_saved_of_another_disk_is_outvoted() {
    for (before, after) in [(DeviceModel::HDD, SSD), (DeviceModel::SATA_SSD, SSD), (SSD, DeviceModel::CLOUD)]
    {
        let outcome = scenario(after).run(loaded(&run(&scenario(before)).saved), MEASURED.end).unwrap();
        assert_in("kept", scenario(after).judge(&outcome, &MEASURED).unwrap().least_kept(), 0.9..);
    }
}

#[test]
fn damaged_bytes_are_refused_or_harmless() {
    let saved = run(&among(SSD, 300, Client::RAND, Client::WRITE)).saved;
    assert!(!Fair::new().load(Instant::default(), &saved[..saved.len() - 8]));
    for place in (0..saved.len()).step_by(8) {
        for number in [0.0, f64::MIN_POSITIVE, 1e11, f64::NAN] {
            let (mut damaged, mut fair) = (saved.clone(), Box::<Fair>::default());
            damaged[place..place + 8].copy_from_slice(&number.to_le_bytes());
            if fair.load(Instant::default(), &damaged) {
                let outcome = among(SSD, 300, Client::RAND, Client::WRITE).run(fair, 3.0).unwrap();
                assert!(outcome.served.iter().all(|it| it.iops(&(2.0..3.0)) > 0.0), "{number} at {place}");
            }
        }
    }
}
