//! A modelled disk as a rig.

use std::path::Path;

use iofair_sched::{GroupId, Instant, Op, Request};
use iofair_sim::{DeviceModel, Finished, Host, Simulation};

use crate::load::Disk;
use crate::record::Record;
use crate::rig::{DEEP_QUEUE_DEPTH, RigKind, SATA_QUEUE_DEPTH, Setup};
use crate::{Error, InputError, Profile, Rig};

/// `sata-ssd` slowed tenfold, as it is in the lab.
const LAB_SSD: &str = "lab-ssd";

pub struct Simulator {
    name: String,
    model: DeviceModel,
}

impl Simulator {
    pub fn devices() -> Vec<&'static str> {
        DeviceModel::NAMES.into_iter().chain([LAB_SSD]).collect()
    }

    pub fn new(name: &str, model: DeviceModel) -> Self {
        Self { name: name.to_owned(), model }
    }

    /// One of [`devices`](Self::devices).
    pub fn named(name: &str) -> Option<Self> {
        let model = if name == LAB_SSD { Some(DeviceModel::SLOW_SSD) } else { DeviceModel::named(name) };
        model.map(|model| Self::new(name, model))
    }

    /// On a disk that seeks, the order in which the jobs happen to start changes a whole run.
    pub fn repeats(&self) -> u32 {
        if self.model.seek_us > 0.0 { 10 } else { 1 }
    }

    pub fn from_profile(path: &Path) -> Result<Self, InputError> {
        let profile = Profile::read(path)?;
        let unfit = || InputError::new(path.display(), "no model fits these figures; measure the disk again");
        Ok(Self::new(
            &format!("{} (profile {})", profile.disk, path.display()),
            profile.model().ok_or_else(unfit)?,
        ))
    }

    fn open(&self, &Setup { scheduler, plan, seed, .. }: &Setup) -> Result<SimulatedDisk, Error> {
        let mut model = self.model;
        // The disk grows to hold the files, or most seeks would cross all of it.
        model.size_mib = model.size_mib.max((plan.disk_bytes >> 20) as f64);
        let depth = if model.lanes <= SATA_QUEUE_DEPTH { SATA_QUEUE_DEPTH } else { DEEP_QUEUE_DEPTH };
        let mut simulation = Simulation::new(scheduler.build(depth, plan), model, Host::default(), seed);
        let mut ids = Vec::new();
        for group in &plan.groups {
            let parent = group.parent.map(|parent| ids[parent]);
            let added = simulation.scheduler().add_group(Instant::default(), parent, &group.settings);
            ids.push(added.map_err(|cause| Error::Run(format!("group {:?}: {cause}", group.name)))?);
        }
        let groups = plan.group_of_job.iter().map(|&group| ids[group]).collect();
        Ok(SimulatedDisk { simulation, groups, finished: Vec::new() })
    }
}

impl Rig for Simulator {
    const KIND: RigKind = RigKind::Simulated;

    fn name(&self) -> String {
        self.name.clone()
    }

    fn run(&self, setup: &Setup) -> Result<Record, Error> {
        setup.run_on(|| self.open(setup))
    }
}

struct SimulatedDisk {
    simulation: Simulation,
    /// By job.
    groups: Vec<GroupId>,
    finished: Vec<Finished>,
}

impl Disk for SimulatedDisk {
    const TURNAROUND_NS: u64 = 4000;

    fn now(&self) -> Instant {
        self.simulation.now()
    }

    fn submit(&mut self, job: usize, op: Op, offset: u64, len: u64, tag: u64) -> Result<(), Error> {
        let mut request = Request::new(tag, self.groups[job], op, offset, len);
        request.merge_key = matches!(op, Op::Read | Op::Write).then_some(job as u32);
        self.simulation.submit(request).map_err(|cause| Error::Run(format!("{cause}; lower iodepth or bs")))
    }

    fn wait(&mut self, until: Instant, done: &mut Vec<u64>) -> Result<(), Error> {
        self.simulation.wait(Some(until), &mut self.finished);
        done.extend(self.finished.drain(..).map(|finished| finished.request.tag));
        Ok(())
    }
}
