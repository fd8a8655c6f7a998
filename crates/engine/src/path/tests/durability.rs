//! Random overlapping requests, ended by a power cut or a kill at a seeded point.
//!
//! `IOFAIR_SEEDS` sets the number of runs of each kind.

use std::time::Duration;

use rand::Rng;

use super::disk::SECTOR;
use super::ledger::{CELL, Owed};
use super::rig::Rig;
use crate::memory::PAGE;
use crate::request::Kind;

const VOLUME_BYTES: usize = 24 * PAGE;

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("IOFAIR_SEEDS").map_or(120, |count| count.parse().unwrap())
}

/// Every read and query is checked on the way.
fn shake(seed: u64, writeback: bool, ignores_flushes: bool) -> Result<Rig, String> {
    let mut rig = Rig::new(seed, VOLUME_BYTES, [140_000, 200_000, 1 << 20][seed as usize % 3], writeback);
    rig.disk.ignores_flushes = ignores_flushes;
    let (depth, mut next_read) = (rig.random.random_range(1..12), [0; 2]);
    // A small area makes requests collide.
    let area = [2 * PAGE, 6 * PAGE, VOLUME_BYTES][rig.random.random_range(0..3)];
    for _ in 0..rig.random.random_range(0..500) {
        match rig.random.random_range(0..300) {
            0 if writeback => {
                let modes = rig.random.random();
                rig.reload(modes);
            }
            1 => rig.disk.bad_sector = Some(rig.random.random_range(0..area / SECTOR)),
            299 => rig.hand_over()?,
            2..5 => rig.disk.bad_sector = None,
            5..120 if rig.under_way() < depth => submit_any(&mut rig, area, &mut next_read),
            roll => {
                let pause = Duration::from_millis(if roll % 40 == 0 { 1500 } else { 1 });
                rig.step(Some(rig.now + pause))?;
            }
        }
    }
    Ok(rig)
}

fn submit_any(rig: &mut Rig, area: usize, next_read: &mut [usize; 2]) {
    let random = &mut rig.random;
    let (volume, grain) = (random.random_range(0..2), [CELL, SECTOR, PAGE][random.random_range(0..3)]);
    let start = random.random_range(0..area / grain) * grain;
    let range = start..(start + random.random_range(1..=6) * grain).min(VOLUME_BYTES);
    let fua = random.random_ratio(1, 8);
    match random.random_range(0..20) {
        0..8 => rig.submit(volume, Kind::Write, range, fua),
        8..11 => rig.submit(volume, Kind::Read, range, false),
        11..15 => {
            let start = next_read[volume] % VOLUME_BYTES;
            next_read[volume] = (start + grain).min(VOLUME_BYTES);
            rig.submit(volume, Kind::Read, start..next_read[volume], false);
        }
        15..17 => rig.submit(volume, Kind::Flush, 0..0, false),
        17 => rig.submit(volume, Kind::Trim, range, fua),
        18 => rig.submit(volume, Kind::Zero { keep_allocated: false, fast: false }, range, fua),
        _ => rig.submit(volume, Kind::Extents, range, false),
    }
}

fn cut_power(seed: u64, writeback: bool, ignores_flushes: bool) -> Result<(), String> {
    let mut rig = shake(seed, writeback, ignores_flushes)?;
    rig.disk.orphan(&mut rig.random);
    rig.disk.cut_power(&mut rig.random);
    rig.ledger.check(0, &rig.disk.contents(), Owed::Durable)
}

#[test]
fn flushed_writes_survive_a_power_cut_in_both_modes() {
    for (seed, writeback) in seeds().flat_map(|seed| [(seed, false), (seed, true)]) {
        assert_eq!(cut_power(seed, writeback, false), Ok(()), "seed {seed}, writeback {writeback}");
    }
}

#[test]
fn the_check_fails_without_the_flush() {
    for writeback in [false, true] {
        let caught = (0..20).filter(|&seed| cut_power(seed, writeback, true).is_err()).count();
        println!("writeback {writeback}: {caught} of 20 runs lost data");
        assert!(caught >= 12, "{caught}");
    }
}

#[test]
fn answered_writes_survive_a_kill() {
    for seed in seeds() {
        let result = shake(seed, true, false).and_then(|mut rig| {
            rig.kill_and_recover();
            rig.ledger.check(0, &rig.disk.contents(), Owed::AnsweredBefore(u64::MAX))
        });
        assert_eq!(result, Ok(()), "seed {seed}");
    }
}

#[test]
fn every_request_is_answered_and_the_cache_empties_and_sleeps() {
    for seed in seeds() {
        let mut rig = shake(seed, true, false).unwrap();
        rig.finish();
        rig.disk.bad_sector = None;
        rig.wait(Duration::from_secs(8));
        assert_eq!(rig.path.next_deadline(), None, "seed {seed}");
        assert_eq!(
            rig.ledger.check(0, &rig.disk.contents(), Owed::AnsweredBefore(u64::MAX)),
            Ok(()),
            "seed {seed}"
        );
    }
}
