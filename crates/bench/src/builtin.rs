//! The workloads that come with iofair. Each is a job file, with settings for its groups.

use std::num::NonZeroU64;
use std::path::Path;

use iofair_sched::GroupSettings;

use crate::{Declared, InputError, Workload, fio};

pub const DEFAULT: &str = "noisy-neighbour";

/// Those named TARGET-NEIGHBOURS are Paolo Valente's bandwidth suite.
pub const NAMES: [&str; 16] = [
    DEFAULT,
    "rand-seq",
    "seq-seq",
    "rand-write",
    "seq-write",
    "rand-rand",
    "seq-rand",
    "rand-varied",
    "seq-varied",
    "rand-varied-write",
    "seq-varied-write",
    "rand-dynamic",
    "seq-dynamic",
    "two-writers",
    "app-start",
    "copy-pipeline",
];

const GLOBAL: &str = "[global] \n ioengine=libaio \n direct=1 \n size=768m \n time_based \n ramp_time=3 \n";

const RAND: &str = "rw=randread bs=4k";
/// What read-ahead makes of a program that reads a file from end to end.
const SEQ: &str = "rw=read bs=128k iodepth=2";
const WRITE: &str = "rw=write bs=512k iodepth=4";
/// Busy now and then: ten large requests in a row, and a pause that brings the mean to about 50 MB/s.
const VISITOR: &str = "rw=read bs=1m thinktime_blocks=10 thinktime=180ms";

/// A start reads many small files and a few large ones, and computes in between.
const APP: &str = "rw=randread percentage_random=60 bssplit=4k/50:16k/20:64k/20:128k/10 thinktime=100 \
    time_based=0 io_size=20m startdelay=3 exitall";
/// Three readers take turns through one file, and keep in step with the writer that they feed.
const COPY_READERS: &str =
    "cgroup=copy filename=source rw=read:256k bs=128k numjobs=3 offset_increment=128k flow=1";
const COPY_WRITER: &str = "cgroup=copy rw=write bs=128k iodepth=4 flow=3";

const MEGABYTE: u64 = 1_000_000;

#[derive(Default)]
struct Recipe {
    text: String,
    groups: Vec<(String, GroupSettings)>,
}

impl Recipe {
    fn job(&mut self, name: &str, options: &str) -> &mut GroupSettings {
        self.text += &format!("[{name}]\n{}\n", options.split_whitespace().collect::<Vec<_>>().join("\n"));
        let index = self.groups.len();
        self.groups.push((name.to_owned(), GroupSettings::default()));
        &mut self.groups[index].1
    }

    fn neighbours(&mut self, all_options: &[&str]) {
        for (number, options) in (1..).zip(all_options) {
            self.job(&format!("neighbour{number}"), options);
        }
    }

    /// A target of weight 300 and four neighbours of weight 100, each with a floor of 10 MB/s. The five
    /// further groups, of weight 200 and 20 MB/s, are idle except in the dynamic workloads. All are buffered.
    fn valente(&mut self, target: &str, neighbours: &str) {
        self.text += "direct=0\n";
        self.job("target", if target == "rand" { RAND } else { SEQ }).weight = 300;
        self.neighbours(&match neighbours {
            "seq" => [SEQ; 4],
            "write" => [WRITE; 4],
            "rand" => [RAND; 4],
            "varied" => [RAND, "rw=randread bs=128k", "rw=randread bs=1m", SEQ],
            "varied-write" => ["rw=randwrite bs=4k", "rw=randwrite bs=128k", "rw=randwrite bs=1m", WRITE],
            _ => [RAND, SEQ, "rw=randwrite bs=4k", WRITE],
        });
        for number in (1..=5).filter(|_| neighbours == "dynamic") {
            self.job(&format!("visitor{number}"), &format!("{VISITOR} startdelay=0-200ms")).weight = 200;
        }
        for (_, settings) in &mut self.groups {
            let floor = if settings.weight == 200 { 20 * MEGABYTE } else { 10 * MEGABYTE };
            settings.min.total.bytes_per_second = NonZeroU64::new(floor);
        }
    }
}

pub fn named(name: &str) -> Result<Workload, InputError> {
    let mut recipe = Recipe::default();
    match name {
        DEFAULT => {
            recipe.job("target", RAND).weight = 300;
            recipe.neighbours(&["rw=read bs=512k iodepth=4"; 4]);
        }
        "two-writers" => {
            for (name, cap) in [("faster", 4 * MEGABYTE), ("slower", 2 * MEGABYTE)] {
                recipe.job(name, "rw=write bs=64k").max.write.bytes_per_second = NonZeroU64::new(cap);
            }
        }
        "app-start" => {
            recipe.text += "ramp_time=0\n";
            recipe.job("app", APP);
            recipe.neighbours(&[SEQ, SEQ, WRITE, WRITE]);
        }
        "copy-pipeline" => {
            recipe.job("readers", COPY_READERS);
            recipe.job("writer", COPY_WRITER);
            recipe.neighbours(&[SEQ, WRITE]);
        }
        _ => match name.split_once('-').filter(|_| NAMES.contains(&name)) {
            Some((target, neighbours)) => recipe.valente(target, neighbours),
            None => return Err(InputError::new(name, "there is no such built-in workload")),
        },
    }
    let groups = recipe
        .groups
        .into_iter()
        .map(|(name, settings)| (name, Declared { settings, ..Declared::default() }));
    Ok(Workload { groups: groups.collect(), ..parse(name, &recipe.text)? })
}

pub(crate) fn parse(name: &str, jobs: &str) -> Result<Workload, InputError> {
    let workload = fio::parse(Path::new(name), (GLOBAL.to_owned() + jobs).as_bytes(), &|_| None)?;
    Ok(Workload { builtin: true, ignored: Vec::new(), notes: Vec::new(), ..workload })
}
