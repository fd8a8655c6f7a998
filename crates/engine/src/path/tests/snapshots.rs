//! A snapshot that is read while its volume changes.

use iofair_disk::Format;
use rand::Rng;

use super::chains::VOLUME_BYTES;
use super::durability::submit_any;
use super::ledger::{CELL, Owed};
use super::rig::{Rig, SNAPSHOT};
use crate::request::Kind;

fn churn(rig: &mut Rig, steps: usize, reads_snapshot: bool) -> Result<(), String> {
    for _ in 0..steps {
        match rig.random.random_range(0..200) {
            0 => rig.hand_over()?,
            1..40 if rig.under_way() < 8 => submit_any(rig, VOLUME_BYTES, &mut [0; 2]),
            40..80 if rig.under_way() < 12 && reads_snapshot => {
                let start = rig.random.random_range(0..VOLUME_BYTES / CELL);
                let end = rig.random.random_range(start + 1..=VOLUME_BYTES / CELL);
                let kind = if rig.random.random_ratio(1, 4) { Kind::Extents } else { Kind::Read };
                rig.submit(SNAPSHOT, kind, start * CELL..end * CELL, false);
            }
            _ => _ = rig.step(Some(rig.now))?,
        }
    }
    Ok(())
}

#[test]
fn a_snapshot_has_every_answered_write_and_never_changes() {
    for seed in 0..60 {
        let format = if seed % 3 == 0 { Format::Qcow2 } else { Format::Raw };
        let mut rig = Rig::in_format(format, seed, VOLUME_BYTES, 1 << 20, seed % 2 == 0);
        churn(&mut rig, 300, false).unwrap();
        let asked_at = rig.ledger.tick();
        let held = rig.take_snapshot().unwrap();
        assert_eq!(rig.ledger.check(0, &held, Owed::AnsweredBefore(asked_at)), Ok(()), "seed {seed}");
        assert_eq!(churn(&mut rig, 600, true), Ok(()), "seed {seed}");
        rig.submit(SNAPSHOT, Kind::Read, 0..VOLUME_BYTES, false);
        rig.finish();
        assert_eq!(rig.failures, [], "seed {seed}");
    }
}
