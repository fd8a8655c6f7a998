//! A modelled disk behind a model of the kernel's throttle, steered by a plan in virtual time.

use std::collections::{BTreeMap, VecDeque};

use iofair_sched::{GroupSettings, GroupStatus, Instant, Op, Request};
use iofair_sim::{Bare, DeviceModel, Host, Simulation};

use crate::govern::rewrites::rewrites;
use crate::govern::verdict;
use crate::plan::{DiskPlan, Observed};
use crate::traffic::{DiskSample, Flow, Limits, Traffic};
use crate::tree::{Id, Node, Role, Tree};

const SLICE_SECONDS: f64 = 0.1;
const TEST_READ: u64 = u64::MAX;
/// Tenant `n` is the only member of group `n`, which may be a child of this group.
pub const PARENT: Id = 1000;
const FIRST_MEMBER: Id = 2000;

#[derive(Clone, Copy)]
pub struct Tenant {
    pub settings: GroupSettings,
    pub role: Role,
    pub has_parent: bool,
    /// It takes these in turn.
    pub ops: &'static [Op],
    pub bytes: u64,
    pub depth: usize,
    /// This many requests pass the throttle as one, as the parts of a `bio` do.
    pub lump: usize,
    /// From this time on, it keeps this many more requests in flight.
    pub deepens: (f64, usize),
    pub think_seconds: f64,
    pub seconds: (f64, f64),
}

impl Tenant {
    /// The patterns of `lab/compare`. Small requests are random.
    pub fn new(pattern: &str, weight: u32) -> Tenant {
        let (ops, kib, depth): (&[Op], u64, _) = match pattern {
            "rand" => (&[Op::Read], 4, 1),
            "deep" => (&[Op::Read], 4, 32),
            "seq" => (&[Op::Read], 128, 2),
            "write" => (&[Op::Write], 512, 4),
            "writeback" => (&[Op::Write], 1024, 32),
            "copy" => (&[Op::Read, Op::Write], 128, 1),
            _ => panic!("no pattern {pattern}"),
        };
        let mut settings = GroupSettings::default();
        settings.weight = weight;
        let (role, seconds) = (Role::Member, (0.0, f64::INFINITY));
        Tenant {
            settings,
            role,
            has_parent: false,
            ops,
            bytes: kib << 10,
            depth,
            lump: if pattern == "writeback" { 8 } else { 1 },
            deepens: (0.0, 0),
            think_seconds: 3e-4,
            seconds,
        }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Tenant)) -> Tenant {
        change(&mut self);
        self
    }
}

/// As in blk-throttle: the allowance of a whole slice is there at its start.
#[derive(Default)]
struct Cgroup {
    limits: Limits,
    written_at: f64,
    slice_start: f64,
    spent: [f64; 4],
    issued: u64,
    has_deepened: bool,
    /// When each waiting request is ready.
    ready: VecDeque<f64>,
    fresh: Traffic,
    /// Those of a lump that has been admitted.
    admitted: usize,
}

impl Cgroup {
    fn admit(&mut self, now: f64, side: usize, bytes: u64, requests: u64) -> bool {
        let (by_bytes, by_requests) = Flow::SIDES[side];
        let costs = [(by_bytes, bytes * requests), (by_requests, requests)];
        let slices = ((now - self.slice_start) / SLICE_SECONDS).floor();
        for flow in Flow::ALL {
            let (spent, limit) = (&mut self.spent[flow as usize], self.limits[flow].unwrap_or(0) as f64);
            // Only a request that waits saves allowance up.
            let least = costs.iter().find(|(used, _)| *used == flow).map_or(0.0, |(_, cost)| -(*cost as f64));
            *spent = (*spent - slices * SLICE_SECONDS * limit).max(least);
        }
        self.slice_start += slices * SLICE_SECONDS;
        let fits = |&(flow, cost): &(Flow, u64)| {
            self.limits[flow]
                .is_none_or(|it| self.spent[flow as usize] + cost as f64 <= it as f64 * SLICE_SECONDS)
        };
        let is_admitted = costs.iter().all(fits);
        for (flow, cost) in costs.into_iter().filter(|_| is_admitted) {
            self.spent[flow as usize] += if self.limits[flow].is_some() { cost as f64 } else { 0.0 };
            self.fresh[flow] += cost;
        }
        is_admitted
    }

    fn write(&mut self, now: f64, limits: Limits) {
        // Only a request that waits carries its debt or savings over.
        let is_waiting = self.ready.front().is_some_and(|ready| *ready <= now);
        for flow in Flow::ALL {
            let earned =
                self.limits[flow].map(|limit| limit as f64 * (now - self.slice_start).min(SLICE_SECONDS));
            self.spent[flow as usize] =
                earned.filter(|_| is_waiting).map_or(0.0, |earned| self.spent[flow as usize] - earned);
        }
        (self.limits, self.slice_start, self.written_at) = (limits, now, now);
    }
}

pub struct Outcome {
    /// Each tenant's completions: when, and how long each had taken since it passed the throttle.
    done: Vec<Vec<(f64, f64)>>,
    bytes: Vec<u64>,
    /// Each tenant's lowest limit on bytes, and its longest wait for one.
    pub lowest_limits: Vec<f64>,
    pub longest_holds: Vec<f64>,
    pub plan: DiskPlan,
}

impl Outcome {
    pub fn status(&self, group: Id) -> GroupStatus {
        verdict::status(&self.plan, group, false)
    }

    /// In bytes a second.
    pub fn speeds(&self, from: f64, to: f64) -> Vec<f64> {
        let count = |done: &Vec<(f64, f64)>| done.iter().filter(|(at, _)| (from..to).contains(at)).count();
        self.done
            .iter()
            .zip(&self.bytes)
            .map(|(done, bytes)| count(done) as f64 * *bytes as f64 / (to - from))
            .collect()
    }

    pub fn p99_seconds(&self, tenant: usize, from: f64) -> f64 {
        let mut all: Vec<_> =
            self.done[tenant].iter().filter(|(at, _)| *at >= from).map(|(_, it)| *it).collect();
        all.sort_by(f64::total_cmp);
        all[all.len() * 99 / 100]
    }
}

pub fn alone(model: DeviceModel, tenant: Tenant) -> f64 {
    let free = Tenant { settings: GroupSettings::default(), seconds: (0.0, f64::INFINITY), ..tenant };
    run(model, GroupSettings::default(), &[free], 3.0).speeds(0.5, 3.0)[0]
}

fn tree(parent: GroupSettings, tenants: &[Tenant]) -> Tree {
    let mut nodes = BTreeMap::from([(PARENT, Node { parent: None, role: Role::Group, settings: parent })]);
    for (id, tenant) in (0..).zip(tenants) {
        let parent = tenant.has_parent.then_some(PARENT);
        nodes.insert(id, Node { parent, role: Role::Group, settings: tenant.settings });
        let parent = (tenant.role == Role::Member).then_some(id);
        nodes.insert(
            FIRST_MEMBER + id,
            Node { parent, role: tenant.role, settings: GroupSettings::default() },
        );
    }
    Tree(nodes)
}

pub fn run(model: DeviceModel, parent: GroupSettings, tenants: &[Tenant], seconds: f64) -> Outcome {
    let _ = env_logger::builder().is_test(true).format_timestamp(None).try_init();
    let mut disk = Simulation::new(Box::new(Bare::default()), model, Host::default(), 1);
    let group = disk.scheduler().add_group(Instant::from_nanos(0), None, &GroupSettings::default()).unwrap();
    let bytes = tenants.iter().map(|tenant| tenant.bytes).collect();
    let (lowest_limits, longest_holds) = (vec![f64::INFINITY; tenants.len()], vec![0.0; tenants.len()]);
    let mut outcome = Outcome {
        lowest_limits,
        longest_holds,
        done: vec![Vec::new(); tenants.len()],
        bytes,
        plan: DiskPlan::default(),
    };
    let plan = &mut outcome.plan;
    plan.set_tree(tree(parent, tenants));
    let cgroup =
        |it: &Tenant| Cgroup { ready: vec![it.seconds.0 + 0.02; it.depth].into(), ..Cgroup::default() };
    let mut cgroups: Vec<_> = tenants.iter().map(cgroup).collect();
    let (mut sample, mut reads, mut finished) = (DiskSample::default(), Vec::new(), Vec::new());
    let (mut now, mut stepped_at, mut step_due, mut test_read_due) = (0.0, -0.1, 0.0, 0.0);
    let (mut pending, mut random) = (BTreeMap::<Id, f64>::new(), 1_u64);
    let mut somewhere = || {
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((random >> 40) % (768 << 8)) << 12
    };
    while now < seconds {
        let is_unfinished = sample.in_flight > 0 && sample.traffic.is_empty();
        if now >= step_due && is_unfinished {
            step_due = now + SLICE_SECONDS;
        } else if now >= step_due {
            let fresh = (FIRST_MEMBER..).zip(&mut cgroups).map(|(id, it)| {
                (id, Observed { traffic: std::mem::take(&mut it.fresh), ..Observed::default() })
            });
            plan.step(now - stepped_at, &sample, &fresh.collect(), &std::mem::take(&mut reads));
            sample = DiskSample { in_flight: sample.in_flight, ..DiskSample::default() };
            (stepped_at, step_due) = (now, now + SLICE_SECONDS);
            let written =
                |id| Some(&cgroups[(id - FIRST_MEMBER) as usize]).map(|it| (it.limits, now - it.written_at));
            for (id, phase) in rewrites(plan, written) {
                pending.insert(
                    id,
                    phase.map_or(now, |it| ((now / SLICE_SECONDS - it).ceil() + it) * SLICE_SECONDS),
                );
            }
        }
        for (id, _) in pending.clone().into_iter().filter(|(_, due)| *due <= now) {
            cgroups[(id - FIRST_MEMBER) as usize].write(now, plan.limits(id));
            pending.remove(&id);
            let lowest = &mut outcome.lowest_limits[(id - FIRST_MEMBER) as usize];
            *lowest = Flow::BYTES
                .iter()
                .filter_map(|flow| plan.limits(id)[*flow])
                .fold(*lowest, |a, b| a.min(b as f64));
        }
        for (tag, (tenant, cgroup)) in (0..).zip(tenants.iter().zip(&mut cgroups)) {
            if now >= tenant.deepens.0 && !std::mem::replace(&mut cgroup.has_deepened, true) {
                cgroup.ready.extend(vec![now; tenant.deepens.1]);
            }
            while now < tenant.seconds.1 && cgroup.ready.front().is_some_and(|ready| *ready <= now) {
                let op = tenant.ops[cgroup.issued as usize % tenant.ops.len()];
                if cgroup.admitted == 0 {
                    let (side, lump) = (usize::from(op == Op::Write), tenant.lump);
                    if cgroup.ready.len() < lump || !cgroup.admit(now, side, tenant.bytes, lump as u64) {
                        break;
                    }
                    cgroup.admitted = lump;
                }
                cgroup.admitted -= 1;
                let offset = if tenant.bytes > 4096 {
                    cgroup.issued * tenant.bytes % (768 << 20)
                } else {
                    somewhere()
                };
                disk.submit(Request::new(tag, group, op, tag % 5 * (768 << 20) + offset, tenant.bytes))
                    .unwrap();
                let longest = &mut outcome.longest_holds[tag as usize];
                *longest = longest.max(now - cgroup.ready.pop_front().unwrap());
                cgroup.issued += 1;
                sample.in_flight += 1;
            }
        }
        if plan.members.keys().any(|id| plan.tree().latency_target(*id).is_some()) && now >= test_read_due {
            disk.submit(Request::new(TEST_READ, group, Op::Read, somewhere(), 4096)).unwrap();
            (test_read_due, sample.in_flight) = (f64::INFINITY, sample.in_flight + 1);
        }
        let ready = cgroups.iter().filter_map(|it| it.ready.front().copied()).filter(|ready| *ready > now);
        let until = ready.fold(now + 2e-3, f64::min);
        disk.wait(Some(Instant::from_nanos((until * 1e9) as u64 + 1)), &mut finished);
        let before = std::mem::replace(&mut now, disk.now().as_nanos() as f64 / 1e9);
        sample.occupied_seconds += if sample.in_flight > 0 { now - before } else { 0.0 };
        for done in finished.drain(..) {
            let (side, latency) =
                (usize::from(done.request.op == Op::Write), disk.now().since(done.submitted));
            sample.traffic[Flow::BYTES[side]] += done.request.len;
            sample.traffic[Flow::REQUESTS[side]] += 1;
            sample.request_seconds[side] += latency.as_secs_f64();
            sample.in_flight -= 1;
            if done.request.tag == TEST_READ {
                reads.push(latency.as_secs_f64());
                test_read_due = now + 0.02;
            } else {
                let tenant = done.request.tag as usize;
                outcome.done[tenant].push((now, latency.as_secs_f64()));
                cgroups[tenant].ready.push_back(now + tenants[tenant].think_seconds);
            }
        }
    }
    outcome
}
