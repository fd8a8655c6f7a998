//! A real disk as a rig, where the kernel carries the I/O: each process of a job is a real one, in its group's
//! cgroup. Under `fair`, the daemon's governor steers those cgroups and no others.

mod buffered;
mod child;
mod files;
mod team;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use iofair_cgroup::ScratchCgroups;
use iofair_cgroup::govern::{Claims, Governor, MatchSettings};
use iofair_disk::Device;

pub use self::child::run_job;
use self::files::Files;
use self::team::Team;
use crate::load::{Limit, Stage, Stages};
use crate::record::Record;
use crate::rig::{RigKind, Setup};
use crate::scratch::bytes_in_flight;
use crate::{Error, InputError, Plan, Progress, Rig, Scheduler};

const MAX_PROCESSES: u64 = 256;

/// What the rig needs from the program.
pub struct Host {
    /// Must call [`run_job`].
    pub job: fn() -> Command,
    /// These two are for [`Governor::start`].
    pub holder: fn() -> Command,
    pub match_settings: MatchSettings,
    /// Where changes to cgroups are recorded.
    pub records: PathBuf,
    /// The devices that take the limits for the folder.
    pub disks: Vec<Device>,
    /// Once it is not 0, a run cleans up and fails.
    pub signal: Arc<AtomicUsize>,
}

pub struct Processes {
    host: Host,
    files: Files,
}

impl Processes {
    /// Refuses jobs that cannot run as processes.
    pub fn check(plan: &Plan) -> Result<(), InputError> {
        if let Some(job) = plan.workload.jobs.iter().find(|job| job.pace.flow.is_some()) {
            let cause = "processes cannot keep a flow; remove it, or leave out --cgroups";
            return Err(InputError::new(&job.place, format!("job {:?}: with --cgroups, {cause}", job.name)));
        }
        let count = plan.workload.most_in_a_stage(|job| job.processes.into());
        if count > MAX_PROCESSES {
            let cause =
                format!("its jobs make {count} processes, and --cgroups runs {MAX_PROCESSES}; lower numjobs");
            return Err(InputError::new(&plan.workload.name, cause));
        }
        Ok(())
    }

    /// Makes and fills the files. It may shrink those of a built-in workload or a trace.
    pub fn prepare(folder: &Path, plan: &mut Plan, host: Host, progress: Progress) -> Result<Self, Error> {
        if plan.workload.jobs.iter().any(|job| job.writes_back()) {
            plan.workload.note(
                "Each buffered writer makes one call at a time, to a new file of its own, with no ramp. It flushes \
                 about once a second"
                    .to_owned(),
            );
        }
        Ok(Self { files: Files::prepare(folder, plan, progress)?, host })
    }

    fn run_stage(
        &self,
        setup: &Setup,
        stage: &Stage,
        limit: Limit,
        record: &mut Record,
    ) -> Result<(), Error> {
        // Dropped in the opposite order: the limits go, the processes can then end, and their cgroups are empty.
        let cgroups = ScratchCgroups::make(&self.host.records, setup.plan.groups.len())
            .map_err(Error::system("make cgroups"))?;
        let mut team = Team::new(&self.host.signal);
        // Alone, a job reads into as much memory as all do together, or it would have more of the CPU's cache.
        let count: u64 = stage.iter().map(|(_, job)| u64::from(job.processes)).sum();
        let round_bytes = bytes_in_flight(setup.plan) / count;
        for &(index, job) in stage {
            for &start in &setup.plan.starts[index] {
                let (data, output) = self.files.for_process(job, start)?;
                let seed = setup.seed * MAX_PROCESSES + team.len() as u64;
                let brief = child::Brief { job: job.clone(), data, round_bytes, seed };
                let enter = |pid| cgroups.add(setup.plan.group_of_job[index], pid);
                team.add((self.host.job)(), enter, (index, job), &brief, output)?;
            }
        }
        let is_governed = setup.scheduler == Scheduler::Fair;
        let _governor = is_governed.then(|| self.govern(&cgroups, setup.plan)).transpose()?;
        team.run(limit, record)
    }

    fn govern(&self, cgroups: &ScratchCgroups, plan: &Plan) -> Result<Governor, Error> {
        let Host { holder, match_settings, records, disks, .. } = &self.host;
        let groups = plan.groups.iter().map(|group| (group.name.clone(), group.settings));
        let governor = Claims::open(records)
            .and_then(|claims| Governor::start(records, claims, holder(), Arc::default(), *match_settings))
            .map_err(Error::system("govern cgroups"))?;
        governor.apply(cgroups.rules(groups.collect(), disks));
        Ok(governor)
    }
}

impl Rig for Processes {
    const KIND: RigKind = RigKind::Cgroups;

    fn name(&self) -> String {
        self.host.disks.iter().map(|disk| disk.name.as_str()).collect::<Vec<_>>().join("+")
    }

    fn run(&self, setup: &Setup) -> Result<Record, Error> {
        let mut record = Record::new(setup.plan.workload.jobs.len());
        let mut stages = Stages::new(setup.jobs, setup.limit.time);
        while let Some((stage, time)) = stages.next(record.length_ns) {
            self.run_stage(
                setup,
                &stage,
                Limit { time: Duration::from_nanos(time), ..setup.limit },
                &mut record,
            )?;
        }
        Ok(record)
    }
}
