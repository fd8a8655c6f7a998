//! A real disk as a rig: each job is a volume of the engine, and one scratch file holds all their data.

use std::fs;
use std::path::Path;

use iofair_disk::Image;
use iofair_engine::Group;

use crate::engine_disk::EngineDisk;
use crate::record::Record;
use crate::rig::{DEEP_QUEUE_DEPTH, RigKind, Setup};
use crate::scratch::{
    BUILTIN_FILE_BYTES, BUILTIN_FILL_TIME, Hurry, Scratch, builtin_file_bytes, bytes_in_flight,
};
use crate::{Error, Plan, Progress, Rig};

pub struct Volumes {
    image: Image,
}

impl Volumes {
    /// Makes and fills the file. It may shrink the files of a built-in workload or a trace.
    pub fn prepare(folder: &Path, plan: &mut Plan, progress: Progress) -> Result<Self, Error> {
        let scratch = Scratch::new(folder, plan, |plan| plan.disk_bytes)?;
        let least_bytes = plan.bytes_if_shrunk(*BUILTIN_FILE_BYTES.start());
        let hurry = plan.workload.builtin.then_some(Hurry { time: BUILTIN_FILL_TIME, least_bytes });
        let (image, written) = scratch.make_file(plan.disk_bytes, hurry, progress)?;
        if written < plan.disk_bytes {
            plan.shrink(builtin_file_bytes(plan, written));
        }
        scratch.add_notes(&image, plan);
        Ok(Self { image })
    }

    fn open(&self, Setup { scheduler, plan, .. }: &Setup) -> Result<EngineDisk, Error> {
        let groups = plan.groups.iter().map(|group| Group::new(&group.name, group.settings)).collect();
        let members = plan.group_of_job.iter().map(|&group| plan.groups[group].name.as_str());
        let depth = fs::read_to_string(format!("/sys/block/{}/device/queue_depth", self.image.disk));
        let depth = depth.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(DEEP_QUEUE_DEPTH);
        EngineDisk::new(&self.image, scheduler.build(depth, plan), (groups, members), bytes_in_flight(plan))
    }
}

impl Rig for Volumes {
    const KIND: RigKind = RigKind::Volumes;

    fn name(&self) -> String {
        self.image.disk.clone()
    }

    fn run(&self, setup: &Setup) -> Result<Record, Error> {
        setup.run_on(|| self.open(setup))
    }
}
