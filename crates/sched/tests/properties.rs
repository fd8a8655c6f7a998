//! What holds whatever the caller does: random calls against a disk with random timing.
#![cfg(test)]

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::time::Duration;

use iofair_sched::{
    Dispatch, Error, Fair, GroupId, GroupSettings, Instant, Op, Priority, Request, Schedule, Ticket,
};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1_000 * MILLISECOND;
const OPS: [Op; 7] = [Op::Read, Op::Read, Op::Write, Op::Write, Op::Flush, Op::Trim, Op::Zero];

/// A disk that serves one command at a time, and the books of a caller.
#[derive(Default)]
struct World {
    fair: Fair,
    now: u64,
    groups: Vec<GroupId>,
    /// By tag: the request, cut down to what has not been dispatched.
    waiting: BTreeMap<u64, Request>,
    tags: u64,
    /// By end and order: the ticket, and who sends another request then.
    in_flight: BTreeMap<(u64, usize), (Ticket, Option<Request>)>,
    command_ns: u64,
    /// The groups that replace each request that ends.
    busy: Vec<GroupId>,
    /// The moment, group and bytes of each part.
    log: Vec<(u64, GroupId, u64)>,
    /// Time for which requests waited and the disk had none.
    idle_ns: u64,
}

impl World {
    fn at(&self) -> Instant {
        Instant::from_nanos(self.now)
    }

    fn add(&mut self, parent: Option<GroupId>, settings: &GroupSettings) -> GroupId {
        let group = self.fair.add_group(self.at(), parent, settings).unwrap();
        self.groups.push(group);
        group
    }

    fn send(&mut self, group: GroupId, op: Op, len: u64) {
        self.tags += 1;
        let len = if op == Op::Flush { 0 } else { len };
        let mut request = Request::new(self.tags, group, op, self.tags.wrapping_mul(len), len);
        request.merge_key = Some(0);
        self.fair.enqueue(self.at(), request).unwrap();
        self.waiting.insert(self.tags, request);
    }

    fn poll(&mut self) {
        let now = self.at();
        while let Some(dispatch) = self.fair.poll(now) {
            let moves_data = matches!(dispatch.op, Op::Read | Op::Write);
            let bytes: u64 = dispatch.parts.iter().filter(|_| moves_data).map(|part| part.len).sum();
            assert!(bytes <= Dispatch::MAX_BYTES && dispatch.parts.len() <= Dispatch::MAX_PARTS);
            assert!(dispatch.parts.windows(2).all(|pair| pair[0].offset + pair[0].len == pair[1].offset));
            let mut ended = None;
            for part in dispatch.parts {
                let rest = self.waiting.get_mut(&part.tag).expect("a request that is still waiting");
                assert_eq!((rest.op, rest.offset), (dispatch.op, part.offset));
                assert!(part.len == rest.len || part.len < rest.len && part.len % 4096 == 0 && part.len > 0);
                self.log.push((self.now, rest.group, if moves_data { part.len } else { 0 }));
                if part.len == rest.len {
                    ended = self.waiting.remove(&part.tag);
                } else {
                    (rest.offset, rest.len) = (rest.offset + part.len, rest.len - part.len);
                }
            }
            let free = self.in_flight.last_key_value().map_or(self.now, |(key, _)| key.0.max(self.now));
            self.in_flight.insert((free + self.command_ns + bytes, self.log.len()), (dispatch.ticket, ended));
        }
    }

    fn run_until(&mut self, end: u64) {
        loop {
            self.poll();
            let deadline = self.fair.next_deadline().map(Instant::as_nanos);
            assert_eq!(deadline.is_some(), !self.waiting.is_empty());
            assert!(
                deadline.is_none_or(|deadline| deadline > self.now),
                "a deadline that makes the caller spin"
            );
            let landing = self.in_flight.first_key_value().map(|(key, _)| key.0);
            let next = [deadline, landing].into_iter().flatten().fold(end, u64::min);
            self.idle_ns += if landing.is_none() && deadline.is_some() { next - self.now } else { 0 };
            self.now = next;
            if landing == Some(next) {
                let (ticket, ended) = self.in_flight.pop_first().unwrap().1;
                self.fair.complete(self.at(), ticket);
                if let Some(request) = ended.filter(|request| self.busy.contains(&request.group)) {
                    self.send_apart(request.group);
                }
            } else if next == end {
                return;
            }
        }
    }

    /// A 4 KiB read that cannot be merged with the one before.
    fn send_apart(&mut self, group: GroupId) {
        self.tags += 1000;
        self.send(group, Op::Read, 4096);
    }

    fn keep_busy(&mut self, group: GroupId, depth: usize) {
        self.busy.push(group);
        (0..depth).for_each(|_| self.send_apart(group));
    }

    fn parts(&self, group: GroupId, span: std::ops::Range<u64>) -> f64 {
        self.log.iter().filter(|part| part.1 == group && span.contains(&part.0)).count() as f64
    }
}

#[derive(Clone, Debug)]
enum Step {
    Add(Option<usize>, GroupSettings),
    Change(usize, GroupSettings),
    Remove(usize),
    Send(usize, Op, u64, usize),
    Withdraw(usize, u64),
    Fail,
    Wait(u64),
}

fn settings(capped: bool) -> impl Strategy<Value = GroupSettings> {
    let rate = |rates: &'static [u64]| select(rates).prop_map(NonZeroU64::new);
    let (bytes, iops) = (&[0, 0, 0, 2_000_000, 1 << 30, u64::MAX][..], &[0, 0, 0, 20, 5000, u64::MAX][..]);
    let priority = select(&[Priority::BestEffort, Priority::BestEffort, Priority::Realtime, Priority::Idle]);
    let time = select(vec![
        None,
        None,
        None,
        Some(Duration::from_nanos(1)),
        Some(Duration::from_millis(5)),
        Some(Duration::MAX),
    ]);
    let limits = (rate(bytes), rate(iops), rate(bytes), select(&[0.0, 0.0, 0.5, 1.0]), time.clone());
    (select(&[1, 100, 300, 10_000]), limits, (rate(bytes), rate(iops)), time, priority).prop_map(
        move |(weight, (bytes, iops, written, watermark, burst), floor, latency, priority)| {
            let mut settings = GroupSettings::default();
            (settings.weight, settings.latency, settings.priority) = (weight, latency, priority);
            (settings.min.read.bytes_per_second, settings.min.total.iops) = floor;
            if capped {
                (settings.max.total.bytes_per_second, settings.max.read.iops) = (bytes, iops);
                settings.max.write.bytes_per_second = written;
                (settings.watermark, settings.burst) = (watermark, burst.unwrap_or_default());
            }
            settings
        },
    )
}

fn step() -> impl Strategy<Value = Step> {
    let (group, len) = (|| 0..8usize, select(&[0, 1, 512, 4096, 4096, 12_345, 128 << 10, 3 << 20]));
    prop_oneof![
        2 => (prop::option::of(group()), settings(true)).prop_map(|(parent, settings)| Step::Add(parent, settings)),
        2 => (group(), settings(true)).prop_map(|(group, settings)| Step::Change(group, settings)),
        1 => group().prop_map(Step::Remove),
        10 => (group(), select(&OPS), len, 1..40usize).prop_map(|(group, op, len, count)| Step::Send(group, op, len, count)),
        1 => (group(), 1..3u64).prop_map(|(group, every)| Step::Withdraw(group, every)),
        1 => Just(Step::Fail),
        6 => select(&[0, 10_000, MILLISECOND, 30 * MILLISECOND, 400 * MILLISECOND]).prop_map(Step::Wait),
    ]
}

fn take(world: &mut World, step: Step) {
    let (now, groups) = (world.at(), world.groups.clone());
    let group = |index: usize| groups[index % groups.len()];
    match step {
        Step::Add(parent, settings) => drop(world.add(parent.map(group), &settings)),
        Step::Change(index, settings) => world.fair.reconfigure(now, group(index), &settings).unwrap(),
        Step::Remove(index) if groups.len() > 1 => match world.fair.remove_group(now, group(index)) {
            Ok(()) => world.groups.retain(|&other| other != group(index)),
            Err(error) => assert_eq!(error, Error::GroupInUse(group(index))),
        },
        Step::Remove(_) => {}
        Step::Send(index, op, len, count) => (0..count).for_each(|_| world.send(group(index), op, len)),
        Step::Withdraw(index, every) => world.fair.withdraw(now, group(index), &mut |request| {
            request.tag % every == 0 && world.waiting.remove(&request.tag).unwrap().len == request.len
        }),
        Step::Fail => {
            if let Some((_, (ticket, _))) = world.in_flight.pop_last() {
                world.fair.abandon(now, ticket);
                world.fair.complete(now, ticket);
            }
        }
        Step::Wait(ns) => world.run_until(world.now + ns),
    }
    assert_eq!(world.fair.disk_status(world.at()).in_flight, world.in_flight.len());
    for status in world.groups.iter().map(|&group| world.fair.group_status(world.at(), group).unwrap()) {
        let parts = [status.share, status.progress, status.floor_scale];
        assert!(parts.into_iter().flatten().all(|part| (0.0..=1.0).contains(&part)), "{status:?}");
    }
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config(300))]

    #[test]
    fn every_byte_is_dispatched_once_whatever_changes_under_load(
        steps in prop::collection::vec(step(), 1..120),
        command_ns in select(&[0, 20_000, 5 * MILLISECOND]),
        start in select(&[0, 1 << 61]),
    ) {
        let mut world = World { command_ns, now: start, ..World::default() };
        world.add(None, &GroupSettings::default());
        steps.into_iter().for_each(|step| take(&mut world, step));
        world.run_until(world.now + 3600 * SECOND);
        prop_assert!(world.waiting.is_empty() && world.in_flight.is_empty());
    }
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn nobody_gets_under_a_hundredth_of_its_share(all in prop::collection::vec(settings(false), 2..5)) {
        let mut world = World { command_ns: 500_000, ..World::default() };
        for settings in &all {
            let group = world.add(None, settings);
            world.keep_busy(group, 8);
        }
        world.run_until(22 * SECOND);
        let weights: u32 = all.iter().map(|settings| settings.weight).sum();
        for (settings, &group) in all.iter().zip(&world.groups) {
            let share = 20.0 * 1980.0 * f64::from(settings.weight) / f64::from(weights);
            prop_assert!(world.parts(group, 2 * SECOND..22 * SECOND) >= (share / 100.0).floor());
        }
    }

    #[test]
    fn a_hard_cap_holds_in_every_second_under_any_neighbour(
        iops in 10..1500u64,
        depth in 1..64usize,
        burst_ms in select(&[0, 0, 2000]),
        mut settings in settings(false),
        neighbour in settings(true),
    ) {
        let mut world = World { command_ns: 300_000, ..World::default() };
        (settings.max.total.iops, settings.burst) = (NonZeroU64::new(iops), Duration::from_millis(burst_ms));
        let parent = world.add(None, &settings);
        let (child, other) = (world.add(Some(parent), &GroupSettings::default()), world.add(None, &neighbour));
        [parent, child, other].into_iter().for_each(|group| world.keep_busy(group, depth));
        world.run_until(6 * SECOND);
        for start in (0..20).map(|quarters| quarters * SECOND / 4) {
            let parts = world.parts(parent, start..start + SECOND) + world.parts(child, start..start + SECOND);
            prop_assert!(parts <= iops as f64 * (1.02 + burst_ms as f64 / 1e3) + 1.0, "{parts} from {start}");
        }
    }

    #[test]
    fn the_disk_is_not_left_idle_without_a_cap_or_a_promise(
        loads in prop::collection::vec((1..10_000u32, 1..40usize), 1..6),
    ) {
        let mut world = World { command_ns: 500_000, ..World::default() };
        for (weight, depth) in loads {
            let mut settings = GroupSettings::default();
            settings.weight = weight;
            let group = world.add(None, &settings);
            world.keep_busy(group, depth);
        }
        // Newcomers count as light at first, and that is a promise.
        world.run_until(SECOND);
        world.idle_ns = 0;
        world.run_until(5 * SECOND);
        prop_assert_eq!(world.idle_ns, 0);
    }

    #[test]
    fn idling_earns_only_bounded_credit(away_ms in 0..20_000u64, depth in 4..200usize) {
        let mut world = World { command_ns: 500_000, ..World::default() };
        let [steady, sleeper] = [(); 2].map(|()| world.add(None, &GroupSettings::default()));
        world.keep_busy(steady, depth);
        world.send_apart(sleeper);
        world.run_until(away_ms * MILLISECOND);
        let back = world.now;
        world.keep_busy(sleeper, depth);
        world.run_until(back + 5 * SECOND);
        let [steady, sleeper] = [steady, sleeper].map(|group| world.parts(group, back..world.now));
        prop_assert!(sleeper < 1.12 * steady, "{sleeper} against {steady}");
    }
}
