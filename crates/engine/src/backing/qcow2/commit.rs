//! The writes that take a file's tables to their new state, in an order that a power cut cannot make corrupt.
//!
//! Each stage must be durable before the next begins:
//!
//! 1. New tables, and raised refcounts. Nothing points at their clusters yet, so they may go with the data.
//! 2. What points at new refcount blocks, a sector at a time, as one block may hold the count of the next.
//! 3. What points at data and at other tables.
//! 4. Lowered refcounts.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use iofair_disk::{Outline, Role};

use super::file::Draft;
use crate::backing::Work;
use crate::memory::{PAGE, Region};
use crate::request::Kind;

const SECTOR: usize = 512;

pub(super) struct Commit(pub Vec<Vec<Work>>);

impl Commit {
    pub(super) fn plan(drafts: &BTreeMap<u64, Draft>) -> io::Result<Self> {
        let (mut first, mut counting, mut pointing, mut last) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (&at, Draft { old, new }) in drafts {
            let Some((role, old)) = old else {
                first.push(write(at, new)?);
                continue;
            };
            match role {
                Role::RefcountBlock => {
                    // That is at least the higher of the two counts, however wide they are.
                    let raised: Vec<_> = old.iter().zip(new).map(|(old, new)| old | new).collect();
                    first.extend(differences(at, old, &raised, PAGE)?);
                    last.extend(differences(at, &raised, new, PAGE)?);
                }
                Role::RefcountTable => {
                    for sector in changed(old, new, SECTOR) {
                        counting.push(vec![write(at + sector.start as u64, &new[sector])?]);
                    }
                }
                Role::Header => {
                    let (mut counted, fields) = (old.clone(), Outline::REFCOUNT_TABLE_FIELDS);
                    counted[fields.clone()].copy_from_slice(&new[fields]);
                    counting.push(differences(at, old, &counted, SECTOR)?);
                    pointing.extend(differences(at, &counted, new, SECTOR)?);
                }
                Role::L1Table | Role::L2Table => pointing.extend(differences(at, old, new, PAGE)?),
            }
        }
        Ok(Self([first].into_iter().chain(counting).chain([pointing, last]).collect()))
    }
}

/// The units in which two versions of a cluster differ.
pub(super) fn changed(old: &[u8], new: &[u8], unit: usize) -> impl Iterator<Item = Range<usize>> {
    let units = (0..new.len()).step_by(unit).map(move |start| start..new.len().min(start + unit));
    units.filter(|range| old[range.clone()] != new[range.clone()])
}

fn differences(at: u64, old: &[u8], new: &[u8], unit: usize) -> io::Result<Vec<Work>> {
    let units: Vec<_> = changed(old, new, unit).collect();
    let runs =
        units.chunk_by(|one, next| one.end == next.start).map(|run| run[0].start..run[run.len() - 1].end);
    runs.map(|run| write(at + run.start as u64, &new[run])).collect()
}

fn write(offset: u64, bytes: &[u8]) -> io::Result<Work> {
    let memory = Region::anonymous(bytes.len())?;
    memory.write(0, bytes);
    Ok(Work::transfer(Kind::Write, offset, memory))
}
