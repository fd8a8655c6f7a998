//! Whatever its policy, every scheduler sends each byte exactly once and never hangs.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::time::Duration;

use iofair_classic::Classic;
use iofair_sched::{Dispatch, Error, GroupId, GroupSettings, Instant, Op, Priority, Request, Schedule};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const OPS: [Op; 5] = [Op::Read, Op::Write, Op::Flush, Op::Trim, Op::Zero];
const SERVICE: Duration = Duration::from_micros(300);

/// A parent with two children, and two groups beside it.
fn add_groups(scheduler: &mut dyn Schedule, weights: [u32; 5]) -> Vec<GroupId> {
    let mut groups = Vec::new();
    for (index, weight) in weights.into_iter().enumerate() {
        let mut settings = GroupSettings::default();
        settings.weight = weight;
        settings.priority = [Priority::BestEffort, Priority::Idle, Priority::Realtime][weight as usize % 3];
        settings.min.total.bytes_per_second = NonZeroU64::new(u64::from(weight % 2) * 5_000_000);
        let parent = groups.first().copied().filter(|_| index < 3);
        groups.extend(scheduler.add_group(Instant::default(), parent, &settings));
    }
    groups
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_request_is_sent_once(
        weights in prop::array::uniform5(1..=10_000u32),
        depth in 1..40usize,
        arrivals in prop::collection::vec((0..5usize, 0..5usize, 0..1u64 << 20, 1..700u64, 0..3000u64), 1..150),
    ) {
        for kind in Classic::ALL {
            let mut scheduler = kind.build(depth, &[]);
            let groups = add_groups(scheduler.as_mut(), weights);
            let (mut now, mut on_disk, mut unsent) = (Instant::default(), VecDeque::new(), Vec::new());
            let (mut coming, mut next_arrival) = (arrivals.iter(), Some(now));
            loop {
                if next_arrival == Some(now) {
                    next_arrival = coming.next().map(|&(group, op, block, blocks, gap_us)| {
                        let len = if OPS[op] == Op::Flush { 0 } else { blocks * 4096 };
                        let request = Request::new(unsent.len() as u64, groups[group], OPS[op], block * 4096, len);
                        scheduler.enqueue(now, request).unwrap();
                        unsent.push(len.max(1));
                        now + Duration::from_micros(gap_us)
                    });
                }
                while let Some(dispatch) = scheduler.poll(now) {
                    let part = dispatch.parts[0];
                    prop_assert!(part.len <= Dispatch::MAX_BYTES || !matches!(dispatch.op, Op::Read | Op::Write));
                    unsent[part.tag as usize] -= part.len.max(1);
                    let start = on_disk.back().map_or(now, |&(due, _)| due);
                    on_disk.push_back((start + SERVICE, dispatch.ticket));
                }
                let deadline = scheduler.next_deadline();
                prop_assert!(deadline.is_none_or(|deadline| deadline > now), "{kind:?} would spin");
                let events = [next_arrival, deadline, on_disk.front().map(|&(due, _)| due)];
                let Some(next) = events.into_iter().flatten().min() else { break };
                now = next;
                while let Some(&(_, ticket)) = on_disk.front().filter(|(due, _)| *due <= now) {
                    scheduler.complete(now, ticket);
                    on_disk.pop_front();
                }
            }
            prop_assert!(unsent.iter().all(|bytes| *bytes == 0), "{kind:?} hung");
        }
    }
}

#[test]
fn a_group_can_go_once_its_requests_are_withdrawn() {
    let now = Instant::default();
    for kind in Classic::ALL {
        let mut scheduler = kind.build(32, &[]);
        let groups = add_groups(scheduler.as_mut(), [99; 5]);
        for (tag, group, op) in [(0, 1, Op::Read), (1, 1, Op::Flush), (2, 3, Op::Read)] {
            scheduler.enqueue(now, Request::new(tag, groups[group], op, 0, 0)).unwrap();
        }
        assert_eq!(scheduler.remove_group(now, groups[1]), Err(Error::GroupInUse(groups[1])));
        scheduler.withdraw(now, groups[1], &mut |_| true);
        assert_eq!(scheduler.remove_group(now, groups[1]), Ok(()));
        assert_eq!(scheduler.poll(now).map(|dispatch| dispatch.parts[0].tag), Some(2), "{kind:?}");
        assert!(scheduler.poll(now).is_none());
    }
}
