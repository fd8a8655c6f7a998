//! The processes' files. Only those whose regions overlap share one, since a flush covers a whole file.

use std::ops::Range;
use std::path::{Path, PathBuf};

use iofair_disk::Image;
use serde::{Deserialize, Serialize};
use tempfile::TempPath;

use crate::job::Job;
use crate::scratch::{BUILTIN_FILE_BYTES, BUILTIN_FILL_TIME, Hurry, MIB, Scratch};
use crate::{Error, Plan, Progress};

/// Where one process reads and writes.
#[derive(Serialize, Deserialize)]
pub struct Data {
    /// With the start of its region there. A process that only makes buffered writes has none.
    pub scratch: Option<(Image, u64)>,
    /// For buffered writes. It is new and has a name, since iofair takes a file with none for a temporary one.
    pub output: Option<Output>,
}

#[derive(Serialize, Deserialize)]
pub struct Output(#[serde(with = "iofair_link::path")] pub PathBuf);

pub struct Files {
    scratch: Scratch,
    /// Each with the part of the plan's disk that it holds, in order.
    images: Vec<(Range<u64>, Image)>,
}

impl Files {
    pub fn prepare(folder: &Path, plan: &mut Plan, progress: Progress) -> Result<Self, Error> {
        let scratch = Scratch::new(folder, plan, bytes_needed)?;
        if let all @ [first, ..] = &parts(plan)[..]
            && plan.workload.builtin
        {
            let hurry = Hurry {
                time: BUILTIN_FILL_TIME / all.len() as u32,
                least_bytes: *BUILTIN_FILE_BYTES.start(),
            };
            plan.shrink(scratch.make_file(first.end - first.start, Some(hurry), progress)?.1);
        }
        let (parts, mut images) = (parts(plan), Vec::new());
        for (number, part) in (1..).zip(&parts) {
            let progress = &mut |text: &str| progress(&format!("{text} (file {number} of {})", parts.len()));
            images.push((part.clone(), scratch.make_file(part.end - part.start, None, progress)?.0));
        }
        images.iter().take(1).for_each(|(_, image)| scratch.add_notes(image, plan));
        Ok(Self { scratch, images })
    }

    /// The output is removed when the second result is dropped.
    pub fn for_process(&self, job: &Job, start: u64) -> Result<(Data, Option<TempPath>), Error> {
        let holder = self.images.iter().find(|(part, _)| uses_scratch(job) && part.contains(&start));
        let make = || tempfile::Builder::new().prefix("iofair-bench-").tempfile_in(&self.scratch.folder);
        let output = job.writes_back().then(make).transpose().map_err(|error| self.scratch.failed(error))?;
        let data = Data {
            scratch: holder.map(|(part, image)| (image.clone(), start - part.start)),
            output: output.as_ref().map(|file| Output(file.path().to_owned())),
        };
        Ok((data, output.map(|file| file.into_temp_path())))
    }
}

fn uses_scratch(job: &Job) -> bool {
    !job.writes_back() || job.largest_read() > 0
}

/// The parts of the plan's disk that need a scratch file.
fn parts(plan: &Plan) -> Vec<Range<u64>> {
    let jobs = plan.workload.jobs.iter().zip(&plan.starts).filter(|(job, _)| uses_scratch(job));
    let regions = jobs.flat_map(|(job, starts)| starts.iter().map(|start| (*start, start + job.region.size)));
    let mut regions: Vec<_> =
        regions.map(|(start, end)| start / MIB * MIB..end.next_multiple_of(MIB)).collect();
    regions.sort_by_key(|region| region.start);
    regions.dedup_by(|next, kept| {
        let overlaps = next.start < kept.end;
        kept.end = if overlaps { kept.end.max(next.end) } else { kept.end };
        overlaps
    });
    regions
}

fn bytes_needed(plan: &Plan) -> u64 {
    let output = |job: &Job| if job.writes_back() { u64::from(job.processes) * job.region.size } else { 0 };
    parts(plan).iter().map(|part| part.end - part.start).sum::<u64>() + plan.workload.most_in_a_stage(output)
}
