//! A workload made ready to run: its tree of groups, and where each process's data lies on the disk.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use iofair_sched::{GroupId, GroupSettings};

use crate::input::InputError;
use crate::job::{Declared, Job, MAX_IN_FLIGHT, Source, Workload};

const DEEPEST_GROUP: usize = 32;
const MOST_LISTED: usize = 10;
const FILE_ALIGNMENT: u64 = 1 << 20;

pub struct PlannedGroup {
    pub name: String,
    /// An earlier group's index.
    pub parent: Option<usize>,
    pub settings: GroupSettings,
    /// The policy or a job has stated it.
    has_weight: bool,
    has_priority: bool,
}

pub struct Plan {
    pub workload: Workload,
    /// Only those with a job in or under them: an idle group changes nobody's share.
    pub groups: Vec<PlannedGroup>,
    pub(crate) group_of_job: Vec<usize>,
    /// For each job, where each of its processes' region starts.
    pub(crate) starts: Vec<Vec<u64>>,
    pub disk_bytes: u64,
}

impl Plan {
    /// A `policy` replaces the groups that a built-in workload brings along.
    pub fn new(
        mut workload: Workload,
        policy: Option<BTreeMap<String, Declared>>,
    ) -> Result<Self, InputError> {
        let in_flight = workload.most_in_a_stage(Job::requests_at_once);
        if in_flight > MAX_IN_FLIGHT {
            let cause =
                format!("numjobs times iodepth adds up to {in_flight}, past the limit of {MAX_IN_FLIGHT}");
            return Err(InputError::new(&workload.name, cause));
        }
        let has_policy = policy.is_some();
        let declared = policy.unwrap_or_else(|| std::mem::take(&mut workload.groups));
        let (starts, disk_bytes) = lay_out(&workload.jobs, u64::MAX);
        let mut plan = Self { workload, groups: Vec::new(), group_of_job: Vec::new(), starts, disk_bytes };
        for job in plan.workload.jobs.clone() {
            let group = plan.add_groups(&job, &declared)?;
            plan.group_of_job.push(group);
            if has_policy && plan.lineage(group).all(|group| !declared.contains_key(&plan.groups[group].name))
            {
                plan.workload.note(format!("The policy has no group {:?}", plan.groups[group].name));
            }
            plan.apply_claims(&job, group, &declared);
        }
        let is_idle = |name: &&String| has_policy && plan.groups.iter().all(|group| group.name != **name);
        let idle: Vec<&String> = declared.keys().filter(is_idle).collect();
        if !idle.is_empty() {
            let more = if idle.len() > MOST_LISTED { " and more" } else { "" };
            plan.workload.note(format!(
                "No job is in the policy's groups {:?}{more}",
                &idle[..idle.len().min(MOST_LISTED)]
            ));
        }
        Ok(plan)
    }

    /// Finds or adds the job's group and those above it.
    fn add_groups(&mut self, job: &Job, declared: &BTreeMap<String, Declared>) -> Result<usize, InputError> {
        let parts: Vec<&str> = job.group.split('/').filter(|part| !part.is_empty()).collect();
        let mut parent = None;
        for depth in 1..=parts.len().min(DEEPEST_GROUP) {
            let name = parts[..depth].join("/");
            let known = self.groups.iter().position(|group| group.name == name);
            parent = Some(known.unwrap_or_else(|| {
                let each = || declared.get(&parts[..depth - 1].join("/"))?.each;
                let settings =
                    declared.get(&name).map(|group| group.settings).or_else(each).unwrap_or_default();
                let (own, default) =
                    (declared.get(&name).copied().unwrap_or_default(), GroupSettings::default());
                let has_weight = own.states_weight || settings.weight != default.weight;
                let has_priority = own.states_priority || settings.priority != default.priority;
                self.groups.push(PlannedGroup { name, parent, settings, has_weight, has_priority });
                self.groups.len() - 1
            }));
        }
        parent.filter(|_| parts.len() <= DEEPEST_GROUP).ok_or_else(|| {
            let rule =
                format!("its group must be 1 to {DEEPEST_GROUP} names joined by /; set another with cgroup=");
            InputError::new(&job.place, format!("job {:?}: {rule}", job.name))
        })
    }

    /// What the policy or an earlier job has set for the group stays.
    fn apply_claims(&mut self, job: &Job, group: usize, declared: &BTreeMap<String, Declared>) {
        fn claim<T: PartialEq>(setting: &mut T, is_set: &mut bool, claimed: Option<T>) -> bool {
            let Some(claimed) = claimed else { return true };
            if std::mem::replace(is_set, true) {
                return *setting == claimed;
            }
            *setting = claimed;
            true
        }
        let PlannedGroup { name, settings, has_weight, has_priority, .. } = &mut self.groups[group];
        let default = GroupSettings::default();
        let has_floor = declared.get(name).is_some_and(|group| group.settings.min != default.min);
        let heeded = [
            ("weight", claim(&mut settings.weight, has_weight, job.claims.weight)),
            ("priority", claim(&mut settings.priority, has_priority, job.claims.priority)),
            ("floor", !has_floor || job.claims.min == default.min),
        ];
        let floors =
            [(&mut settings.min.read, job.claims.min.read), (&mut settings.min.write, job.claims.min.write)];
        for (floor, each) in floors.into_iter().filter(|_| !has_floor) {
            for (sum, each) in
                [(&mut floor.bytes_per_second, each.bytes_per_second), (&mut floor.iops, each.iops)]
            {
                let added = each.map_or(0, NonZeroU64::get).saturating_mul(job.processes.into());
                *sum = NonZeroU64::new(sum.map_or(0, NonZeroU64::get).saturating_add(added));
            }
        }
        for (what, _) in heeded.into_iter().filter(|(_, heeded)| !heeded) {
            let note =
                format!("{}: group {name:?} has a {what} already, so this job's is ignored", job.place);
            self.workload.note(note);
        }
    }

    /// The groups in which a job leaves its writes to the page cache. Schedulers number groups in our order.
    pub(crate) fn groups_that_write_back(&self) -> Vec<GroupId> {
        let jobs = self.workload.jobs.iter().zip(&self.group_of_job);
        jobs.filter(|(job, _)| job.writes_back()).map(|(_, &group)| GroupId(group as u32)).collect()
    }

    /// Whether a job of another group runs beside this one, and in step with it.
    pub(crate) fn shares_flow_with_other_group(&self, job: usize) -> bool {
        let flow_of = |job: &Job| job.pace.flow.map(|flow| (job.span.stage, flow.id));
        let (flow, group) = (flow_of(&self.workload.jobs[job]), self.group_of_job[job]);
        let mut jobs = self.workload.jobs.iter().zip(&self.group_of_job);
        flow.is_some() && jobs.any(|(other, its_group)| flow_of(other) == flow && *its_group != group)
    }

    pub fn group_of(&self, job: usize) -> &PlannedGroup {
        &self.groups[self.group_of_job[job]]
    }

    /// A group and those above it.
    pub(crate) fn lineage(&self, group: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(group), |&group| self.groups[group].parent)
    }

    pub(crate) fn bytes_if_shrunk(&self, region_bytes: u64) -> u64 {
        lay_out(&self.workload.jobs, region_bytes).1
    }

    pub(crate) fn shrink(&mut self, region_bytes: u64) {
        self.shrink_where(region_bytes, |_| true);
    }

    /// Returns whether any was larger.
    pub(crate) fn shrink_traces(&mut self, region_bytes: u64) -> bool {
        self.shrink_where(region_bytes, |job| matches!(job.source, Source::Trace(_)))
    }

    fn shrink_where(&mut self, region_bytes: u64, chosen: fn(&Job) -> bool) -> bool {
        let larger =
            self.workload.jobs.iter_mut().filter(|job| chosen(job) && job.region.size > region_bytes);
        let shrunk = larger.map(|job| job.region.size = region_bytes).count();
        (self.starts, self.disk_bytes) = lay_out(&self.workload.jobs, u64::MAX);
        shrunk > 0
    }
}

/// Lays the files end to end, without the parts that no job touches. Returns the starts and the total.
fn lay_out(jobs: &[Job], most_region_bytes: u64) -> (Vec<Vec<u64>>, u64) {
    #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
    enum File<'a> {
        Own(usize, usize),
        Named(&'a str),
    }
    let mut regions = Vec::new();
    for (index, Job { region, processes, .. }) in jobs.iter().enumerate() {
        for process in 0..*processes as usize {
            let file = region.file.as_deref().map_or(File::Own(index, process), File::Named);
            let offset = region.offset + region.offset_increment * process as u64;
            regions.push((file, offset, offset + region.size.min(most_region_bytes), index, process));
        }
    }
    regions.sort_unstable();
    let mut starts: Vec<Vec<u64>> = jobs.iter().map(|job| vec![0; job.processes as usize]).collect();
    // The file being placed, and the offset in it that the end of the disk so far stands for.
    let (mut current, mut reached, mut disk_bytes) = (None, 0, 0);
    for (file, offset, end, job, process) in regions {
        if current.replace(file) != Some(file) || offset > reached {
            reached = offset / FILE_ALIGNMENT * FILE_ALIGNMENT;
        }
        starts[job][process] = disk_bytes + offset - reached;
        let growth = end.next_multiple_of(FILE_ALIGNMENT).saturating_sub(reached);
        (reached, disk_bytes) = (reached + growth, disk_bytes + growth);
    }
    (starts, disk_bytes)
}
