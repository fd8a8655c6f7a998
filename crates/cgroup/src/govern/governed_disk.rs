//! One governed disk: its plan, its accounts, and when the plan's limits are worth writing.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use iofair_disk::Device;

use super::governed_cgroup::Applied;
use super::rewrites::rewrites;
use super::test_reader::TestReader;
use super::{Account, DiskReport, GroupReport, verdict};
use crate::kernel::Disk;
use crate::plan::{DiskPlan, Observed};
use crate::traffic::{DiskSample, Flow, Speed, Traffic};
use crate::tree::{Id, Tree};

/// A plan has settled this long after the last request, and needs a step only now and then.
const SETTLED: Duration = Duration::from_secs(4);
const SETTLED_STEP_SECONDS: f64 = 1.0;
const LONGEST_STEP_SECONDS: f64 = 5.0;
const MERGED_BYTES: u64 = 256 << 10;
/// Members count requests as they are made and the disk when they are done, so members run ahead.
const MAX_LEAD_BYTES: f64 = (4 << 20) as f64;

pub struct GovernedDisk {
    pub device: Device,
    pub plan: DiskPlan,
    /// What each member did since the last step.
    pub fresh: BTreeMap<Id, Traffic>,
    /// What else has been seen of each meanwhile.
    pub seen: BTreeMap<Id, Observed>,
    /// The disk's bytes that no member accounts for. Negative while members are ahead.
    pub unexplained_bytes: f64,
    /// Its kernel counters have been switched on.
    pub is_counting: bool,
    /// The groups that have a latency target, enforced or not.
    pub timed: BTreeSet<Id>,
    merged_away: BTreeMap<Id, u64>,
    disk: Disk,
    whole: Account,
    in_flight: u64,
    accounts: BTreeMap<Id, Account>,
    /// The accounts whose averages have yet to fall to zero.
    moving: BTreeSet<Id>,
    test_reader: Option<io::Result<TestReader>>,
    busy_at: Instant,
    skipped_seconds: f64,
    /// The time in which the disk has had requests and finished none.
    unfinished: (f64, DiskSample),
    is_rotating: bool,
    is_new_tree: bool,
    /// The member that the policy puts first, of those that have processes.
    first: Option<Id>,
}

impl GovernedDisk {
    pub fn open(device: Device) -> io::Result<GovernedDisk> {
        Ok(GovernedDisk {
            disk: Disk::open(&device)?,
            is_rotating: device.attribute("queue/rotational").is_some_and(|it| it == "1"),
            device,
            unfinished: Default::default(),
            plan: DiskPlan::default(),
            fresh: BTreeMap::new(),
            seen: BTreeMap::new(),
            unexplained_bytes: 0.0,
            is_counting: false,
            timed: BTreeSet::new(),
            whole: Account::default(),
            in_flight: 0,
            accounts: BTreeMap::new(),
            merged_away: BTreeMap::new(),
            moving: BTreeSet::new(),
            test_reader: None,
            busy_at: Instant::now(),
            skipped_seconds: 0.0,
            is_new_tree: true,
            first: None,
        })
    }

    pub fn set_tree(&mut self, tree: Tree) {
        self.accounts.retain(|id, _| tree.0.contains_key(id));
        self.moving.retain(|id| tree.0.contains_key(id));
        self.plan.set_tree(tree);
        (self.busy_at, self.is_new_tree) = (Instant::now(), true);
    }

    pub fn is_busy(&self) -> bool {
        self.busy_at.elapsed() < SETTLED
    }

    /// One that rests counts too: in a moment's rest, another could dirty what takes the disk minutes to write.
    pub fn find_first(&mut self, has_processes: impl Fn(Id) -> bool) {
        let tree = self.plan.tree();
        let is_present = |id: &Id| self.plan.members.contains_key(id) || has_processes(*id);
        let present = tree.members().filter(|id| tree.is_member(*id)).filter(is_present);
        self.first = present.reduce(|first, id| if tree.outranks(id, first) { id } else { first });
    }

    /// Whether the policy puts another member before this one: `first`, or an active one with a floor or a target.
    pub fn is_outranked(&self, id: Id) -> bool {
        let tree = self.plan.tree();
        let is_below = |first: Id| tree.is_member(id) && tree.is_member(first) && tree.outranks(first, id);
        tree.may_be_slowed(id)
            && (self.plan.is_guarded() && !tree.is_guard(id) || self.first.is_some_and(is_below))
    }

    /// Returns whether the plan may have changed. An error means that the disk has gone.
    pub fn step(&mut self, seconds: f64) -> io::Result<bool> {
        let (mut sample, seconds) = (self.disk.sample()?, seconds + self.unfinished.0);
        sample += std::mem::take(&mut self.unfinished).1;
        // A disk that finishes its requests in batches shows its speed only when one ends.
        if sample.in_flight > 0
            && sample.traffic.is_empty()
            && seconds < LONGEST_STEP_SECONDS
            && !self.is_new_tree
        {
            self.unfinished = (seconds, DiskSample { in_flight: 0, ..sample });
            return Ok(false);
        }
        let (fresh, mut seen) = (std::mem::take(&mut self.fresh), std::mem::take(&mut self.seen));
        if !sample.traffic.is_empty() || sample.in_flight > 0 || !fresh.is_empty() {
            self.busy_at = Instant::now();
        }
        if !self.is_busy() && self.skipped_seconds < SETTLED_STEP_SECONDS {
            self.skipped_seconds += seconds;
            return Ok(false);
        }
        if let skipped @ 0.01.. = std::mem::take(&mut self.skipped_seconds) {
            self.plan.step(skipped, &DiskSample::default(), &BTreeMap::new(), &[]);
        }
        let reads = self.test_reads();
        fresh.iter().for_each(|(id, traffic)| seen.entry(*id).or_default().traffic = *traffic);
        self.keep_accounts(seconds, &seen);
        for (id, writes) in std::mem::take(&mut self.merged_away) {
            seen.entry(id).and_modify(|it| it.traffic[Flow::Writes] -= writes);
        }
        self.plan.step(seconds, &sample, &seen, &reads);
        let explained: u64 = fresh.values().map(Traffic::bytes).sum();
        self.unexplained_bytes += sample.traffic.bytes() as f64 - explained as f64;
        self.unexplained_bytes = self.unexplained_bytes.max(-MAX_LEAD_BYTES);
        self.in_flight = sample.in_flight;
        self.whole.add(seconds, &sample.traffic, false);
        Ok(true)
    }

    fn test_reads(&mut self) -> Vec<f64> {
        let is_timed = |id: &Id| self.plan.tree().lineage(*id).any(|(group, _)| self.timed.contains(&group));
        if !self.plan.members.keys().any(is_timed) {
            self.test_reader.take_if(|test_reader| test_reader.is_ok());
            return Vec::new();
        }
        let warn =
            |error: &io::Error| log::warn!("latency targets are not kept on {}: {error}", self.device.name);
        let test_reader =
            self.test_reader.get_or_insert_with(|| TestReader::start(&self.device).inspect_err(warn));
        test_reader.as_ref().map(TestReader::samples).unwrap_or_default()
    }

    /// Takes in what only a cgroup's processes have shown, and the bytes that passed a limit.
    pub fn note_tasks(&mut self, id: Id, traffic: Traffic, bytes: u64) {
        *self.fresh.entry(id).or_default() += traffic;
        // Its writes are a guess from its calls. Only a cap on them needs that: the disk gets them merged.
        if self.plan.caps(id)[Flow::Writes].is_none() {
            let merged = traffic[Flow::WriteBytes].div_ceil(MERGED_BYTES);
            *self.merged_away.entry(id).or_default() += traffic[Flow::Writes].saturating_sub(merged);
        }
        for (above, _) in self.plan.tree().lineage(id) {
            self.accounts.entry(above).or_default().passed_bytes += bytes;
        }
    }

    fn keep_accounts(&mut self, seconds: f64, seen: &BTreeMap<Id, Observed>) {
        let (mut sums, mut throttled) = (BTreeMap::<Id, Observed>::new(), BTreeSet::new());
        for (id, it) in seen {
            for (above, _) in self.plan.tree().lineage(*id) {
                let sum = sums.entry(above).or_default();
                sum.traffic += it.traffic;
                sum.stalled_seconds = sum.stalled_seconds.max(it.stalled_seconds);
            }
        }
        let mut served = BTreeMap::<Id, (Speed, f64)>::new();
        for (id, member) in &self.plan.members {
            for (above, _) in self.plan.tree().lineage(*id) {
                throttled.extend(member.is_at_cap().then_some(above));
                let sum = served.entry(above).or_default();
                sum.0 += member.served;
                sum.1 = member.waiting().max(sum.1);
            }
        }
        self.moving.extend(sums.keys());
        self.moving.retain(|id| {
            let (account, sum) =
                (self.accounts.entry(*id).or_default(), sums.get(id).copied().unwrap_or_default());
            account.add(seconds, &sum.traffic, throttled.contains(id));
            account.stall(seconds, sum.stalled_seconds);
            let (served, waiting) = served.get(id).copied().unwrap_or_default();
            account.serve(seconds, &served, waiting);
            account.speed.bytes() + account.stalled + account.served.bytes() + account.waiting > 0.0
        });
    }

    /// The members whose limits should be written, each with its phase in the kernel's slice.
    pub fn changes<'a>(&mut self, applied: impl Fn(Id) -> Option<&'a Applied>) -> Vec<(Id, Option<f64>)> {
        let is_new_tree = std::mem::take(&mut self.is_new_tree);
        let age =
            |it: &Applied| if is_new_tree { f64::INFINITY } else { it.written_at.elapsed().as_secs_f64() };
        rewrites(&mut self.plan, |id| applied(id).map(|applied| (applied.planned, age(applied))))
    }

    /// `names` are those of the nodes to report. An outsider is reported once it has done any I/O.
    pub fn report(&self, names: &BTreeMap<Id, String>, outsiders: &BTreeMap<Id, String>) -> DiskReport {
        let tree = &self.plan.tree().0;
        let group = |id: &Id| GroupReport {
            account: self.accounts.get(id).copied().unwrap_or_default(),
            status: verdict::status(&self.plan, *id, self.is_rotating && self.plan.load.is_slow()),
            p99_seconds: self.timed.get(id).and_then(|id| verdict::p99_seconds(&self.plan, *id)),
        };
        let named = names.iter().filter(|(id, _)| tree.contains_key(id));
        let mut groups: BTreeMap<_, _> = named.map(|(id, name)| (name.clone(), group(id))).collect();
        let is_seen =
            |id: &Id| self.accounts.contains_key(id) && tree.get(id).is_some_and(|it| it.parent.is_none());
        for (id, name) in outsiders.iter().filter(|(id, _)| is_seen(id)) {
            let mut report = group(id);
            report.status.share_kept = None;
            let empty =
                || GroupReport { account: Account::default(), status: Default::default(), p99_seconds: None };
            let all = &mut groups.entry(super::OUTSIDERS.into()).or_insert_with(empty).account;
            all.total += report.account.total;
            all.speed += report.account.speed;
            all.stalled_seconds = all.stalled_seconds.max(report.account.stalled_seconds);
            all.stalled = all.stalled.max(report.account.stalled);
            groups.insert(name.clone(), report);
        }
        DiskReport {
            name: self.device.name.clone(),
            busy: self.plan.load.busy(),
            occupied: self.plan.load.occupied.min(1.0),
            in_flight: self.in_flight,
            taking_turns: false,
            account: self.whole,
            groups,
        }
    }
}
