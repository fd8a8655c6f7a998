//! Random overlapping requests, ended by a power cut or a kill at a seeded point.
//!
//! `IOFAIR_SEEDS` sets the number of runs of each kind.

use std::time::Duration;

use iofair_disk::Format;
use rand::Rng;

use super::chains::VOLUME_BYTES;
use super::disk::{FILE_SPACING, SECTOR};
use super::ledger::{CELL, Owed};
use super::rig::Rig;
use crate::memory::PAGE;
use crate::request::Kind;

const FORMATS: [Format; 2] = [Format::Raw, Format::Qcow2];

#[derive(Clone, Copy, Debug)]
struct Case {
    seed: u64,
    format: Format,
    writeback: bool,
    ignores_flushes: bool,
    /// No write fails or is cut short, so no cluster may leak.
    is_smooth: bool,
}

fn cases() -> impl Iterator<Item = Case> {
    FORMATS.into_iter().flat_map(|format| {
        let usual = if format == Format::Raw { 120 } else { 60 };
        let seeds = 0..std::env::var("IOFAIR_SEEDS").map_or(usual, |count| count.parse().unwrap());
        seeds.map(move |seed| Case {
            seed,
            format,
            writeback: true,
            ignores_flushes: false,
            is_smooth: false,
        })
    })
}

/// Every read and query is checked on the way.
fn shake(Case { seed, format, writeback, ignores_flushes, is_smooth }: Case) -> Result<Rig, String> {
    let mut rig =
        Rig::in_format(format, seed, VOLUME_BYTES, [140_000, 200_000, 1 << 20][seed as usize % 3], writeback);
    rig.disk.ignores_flushes = ignores_flushes;
    let (depth, mut next_read) = (rig.random.random_range(1..12), [0; 2]);
    // A small area makes requests collide.
    let area = [2 * PAGE, 6 * PAGE, VOLUME_BYTES][rig.random.random_range(0..3)];
    // A request to qcow2 takes more steps.
    for _ in 0..rig.random.random_range(0..if format == Format::Raw { 500 } else { 1500 }) {
        match rig.random.random_range(0..300) {
            0 if writeback => {
                let modes = rig.random.random();
                rig.reload(modes);
            }
            1 | 299 if is_smooth => {}
            1 if format == Format::Qcow2 => {
                let sectors = rig.layout.volumes[0].image.file.metadata().unwrap().len() as usize / SECTOR;
                rig.disk.bad_sector = Some(FILE_SPACING / SECTOR + rig.random.random_range(0..sectors + 8));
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

pub fn submit_any(rig: &mut Rig, area: usize, next_read: &mut [usize; 2]) {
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

fn cut_power(case: Case) -> Result<(), String> {
    let mut rig = shake(case)?;
    rig.disk.orphan(&mut rig.random);
    rig.disk.cut_power(&mut rig.random);
    rig.disk.save();
    rig.ledger.check(0, &rig.contents(true)?, Owed::Durable)
}

#[test]
fn flushed_writes_survive_a_power_cut_in_both_modes() {
    for case in cases().flat_map(|case| [case, Case { writeback: false, ..case }]) {
        assert_eq!(cut_power(case), Ok(()), "{case:?}");
    }
}

#[test]
fn the_check_fails_without_the_flush() {
    for (format, writeback) in FORMATS.into_iter().flat_map(|format| [(format, false), (format, true)]) {
        let cut = |seed| cut_power(Case { seed, format, writeback, ignores_flushes: true, is_smooth: false });
        let caught = (0..20).filter(|&seed| cut(seed).is_err()).count();
        println!("{format:?}, writeback {writeback}: {caught} of 20 runs lost data");
        assert!(caught >= 12, "{caught}");
    }
}

#[test]
fn answered_writes_survive_a_kill() {
    for case in cases() {
        let case = Case { writeback: case.format == Format::Raw || case.seed % 2 == 0, ..case };
        let result = shake(case).and_then(|mut rig| {
            rig.kill_and_recover();
            rig.ledger.check(0, &rig.contents(true)?, Owed::AnsweredBefore(u64::MAX))
        });
        assert_eq!(result, Ok(()), "{case:?}");
    }
}

#[test]
fn every_request_is_answered_and_the_cache_empties_and_sleeps() {
    for case in cases() {
        let case = Case { is_smooth: case.format == Format::Qcow2 && case.seed % 2 == 0, ..case };
        let mut rig = shake(case).unwrap();
        rig.finish();
        rig.disk.bad_sector = None;
        rig.wait(Duration::from_secs(8));
        assert_eq!(rig.path.next_deadline(), None, "{case:?}");
        assert!(!case.is_smooth || rig.failures.is_empty(), "{case:?}: {:?}", rig.failures);
        rig.disk.save();
        let checked = rig
            .contents(!case.is_smooth)
            .and_then(|it| rig.ledger.check(0, &it, Owed::AnsweredBefore(u64::MAX)));
        assert_eq!(checked, Ok(()), "{case:?}");
    }
}
