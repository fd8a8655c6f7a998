//! The options that make up a [`Pattern`], while they are being read.

use super::list;
use super::value::{MAX_COUNT, Numbers, Parsed, flag, required};
use crate::input::{MAX_BLOCK_BYTES, MAX_FILE_BYTES};
use crate::job::{BlockSizes, Mix, Pattern, READ, TRIM, WRITE};

#[derive(Clone, Default)]
pub struct PatternDraft {
    mix: Option<Mix>,
    read_percent: Option<u32>,
    random: bool,
    /// What follows the colon in `rw=`.
    modifier: i64,
    random_percent: [Option<u32>; 3],
    block: [Option<BlockSizes>; 3],
    /// `bsrange` and `bssplit` win over `bs`, whatever the order.
    varied: [Option<BlockSizes>; 3],
    alignment: [Option<u64>; 3],
    flush_every: [u64; 2],
    durable_writes: bool,
    flush_at_end: bool,
}

impl PatternDraft {
    pub fn finish(&self, direct: bool) -> Pattern {
        let sizes = |index: usize| self.varied[index].clone().or_else(|| self.block[index].clone());
        let mix = match self.mix {
            Some(Mix::ReadWrite { .. }) => Mix::ReadWrite { read_percent: self.read_percent.unwrap_or(50) },
            mix => mix.unwrap_or(Mix::Only(READ)),
        };
        let writes = !matches!(mix, Mix::Only(READ | TRIM) | Mix::ReadWrite { read_percent: 100 });
        Pattern {
            mix,
            sizes: [READ, WRITE, TRIM].map(|index| sizes(index).unwrap_or(BlockSizes::Range(4096, 4096))),
            random_percent: self
                .random_percent
                .map(|percent| if self.random { percent.unwrap_or(100) } else { 0 }),
            alignment: self.alignment,
            run_length: if self.random { self.modifier.max(1).unsigned_abs() } else { 1 },
            gap: if self.random { 0 } else { self.modifier },
            flush_every: self.flush_every.into_iter().filter(|writes| *writes > 0).min().unwrap_or(0),
            flush_at_end: self.flush_at_end,
            writes_back: writes && !direct && !self.durable_writes,
            durable_writes: self.durable_writes,
        }
    }

    fn set_kind(&mut self, numbers: &mut Numbers, text: &str) -> Parsed<()> {
        let (kind, modifier) = text.split_once(':').unwrap_or((text, "0"));
        let kind = kind.trim().to_lowercase();
        self.random = kind.starts_with("rand");
        self.mix = Some(match kind.strip_prefix("rand").unwrap_or(&kind) {
            "read" => Mix::Only(READ),
            "write" => Mix::Only(WRITE),
            "trim" => Mix::Only(TRIM),
            "rw" | "readwrite" => Mix::ReadWrite { read_percent: 50 },
            "trimwrite" => Mix::TrimWrite,
            _ => {
                return Err(
                    "use read, write, rw, trim, trimwrite, randread, randwrite, randrw or randtrim".into()
                );
            }
        });
        let limit = MAX_FILE_BYTES as f64;
        self.modifier = numbers.signed(modifier)?.clamp(-limit, limit) as i64;
        Ok(())
    }

    /// Whether the option is one of these.
    pub fn apply(&mut self, numbers: &mut Numbers, key: &str, value: Option<&str>) -> Parsed<bool> {
        let text = || required(value);
        let percent = |numbers: &mut Numbers, text: &str| {
            numbers.amount(text.trim_end_matches('%'), 0..=100).map(|percent| Some(percent as u32))
        };
        match key {
            "rw" | "readwrite" => self.set_kind(numbers, text()?)?,
            "rwmixread" | "rwmixwrite" => {
                let stated = list::first(numbers, text()?).and_then(|text| percent(numbers, text))?;
                self.read_percent = stated.map(|part| if key == "rwmixread" { part } else { 100 - part });
            }
            "percentage_random" => list::by_direction(numbers, text()?, &mut self.random_percent, percent)?,
            "bs" | "blocksize" => list::by_direction(numbers, text()?, &mut self.block, |numbers, text| {
                block(numbers, text).map(|size| Some(BlockSizes::Range(size, size)))
            })?,
            "bsrange" | "blocksize_range" => {
                if text()?.contains('/') {
                    numbers
                        .remarks
                        .push("is read with a comma for the /; fio itself stops at the /".to_owned());
                }
                list::by_direction_at_commas(
                    numbers,
                    &text()?.replace('/', ","),
                    &mut self.varied,
                    |numbers, text| {
                        list::range(numbers, text, block)
                            .map(|(least, most)| Some(BlockSizes::Range(least, most)))
                    },
                )?;
            }
            "bssplit" => list::by_direction_at_commas(numbers, text()?, &mut self.varied, split)?,
            "ba" | "blockalign" => {
                list::by_direction(numbers, text()?, &mut self.alignment, |numbers, text| {
                    block(numbers, text).map(Some)
                })?;
            }
            "fsync" => self.flush_every[0] = list::amount(numbers, text()?, 0..=MAX_COUNT)?,
            "fdatasync" => self.flush_every[1] = list::amount(numbers, text()?, 0..=MAX_COUNT)?,
            "sync" => {
                let named =
                    value.and_then(|text| ["none", "sync", "dsync"].iter().position(|name| *name == text));
                self.durable_writes = named.map_or_else(|| flag(value), |index| Ok(index > 0))?;
            }
            "end_fsync" | "fsync_on_close" => self.flush_at_end = flag(value)?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}

fn block(numbers: &mut Numbers, text: &str) -> Parsed<u64> {
    numbers.amount(text, 1..=MAX_BLOCK_BYTES)
}

/// `SIZE/PERCENT:SIZE/PERCENT...`. Sizes with no percentage, or with 0, share what is left.
fn split(numbers: &mut Numbers, text: &str) -> Parsed<Option<BlockSizes>> {
    let mut sizes = Vec::new();
    for entry in text.split(':').filter(|entry| !entry.trim().is_empty()) {
        let (size, percent) = entry.split_once('/').unwrap_or((entry, ""));
        let percent = Some(percent.trim().trim_end_matches('%')).filter(|percent| !percent.is_empty());
        let percent = percent.map(|text| numbers.amount(text, 0..=100)).transpose()?;
        let size = list::first(numbers, size).and_then(|size| block(numbers, size))?;
        sizes.push((size, percent.filter(|percent| *percent > 0)));
    }
    let stated: u64 = sizes.iter().filter_map(|(_, percent)| *percent).sum();
    let blanks = sizes.iter().filter(|(_, percent)| percent.is_none()).count();
    if stated > 100 || (stated == 0 && blanks == 0) {
        return Err(format!("the percentages add up to {stated}; make that 100"));
    }
    if stated < 100 && blanks == 0 {
        numbers.remarks.push(format!("adds up to {stated}%, and is scaled to 100%"));
    }
    let weight = |percent: Option<u64>| {
        percent.map_or((100 - stated) as f64 / blanks as f64, |percent| percent as f64)
    };
    Ok(Some(BlockSizes::Split(sizes.into_iter().map(|(size, percent)| (size, weight(percent))).collect())))
}
