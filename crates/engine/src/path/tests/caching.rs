//! What the cache saves the disk, and how it slows and fails.

use std::num::NonZeroU64;
use std::time::Duration;

use rand::Rng;

use super::rig::Rig;
use crate::Failure;
use crate::memory::PAGE;
use crate::request::Kind;

const MIB: usize = 1 << 20;
const SECOND: Duration = Duration::from_secs(1);

fn rig() -> Rig {
    Rig::new(0, 2 * MIB, 256 << 20, true)
}

fn perform(rig: &mut Rig, volume: usize, kind: Kind, offset: usize, len: usize) {
    rig.submit(volume, kind, offset..offset + len, false);
    rig.finish();
}

#[test]
fn overwrites_reach_the_disk_once_and_within_two_seconds() {
    let mut rig = rig();
    for index in 0..200 {
        perform(&mut rig, 0, Kind::Write, index % 10 * 2 * PAGE, PAGE);
    }
    assert_eq!((rig.dirty_bytes(0), rig.disk.written_bytes), (10 * PAGE as u64, 0));
    rig.wait(SECOND * 3 / 2);
    assert!((4..=6).contains(&(rig.disk.written_bytes / PAGE)), "the write-out is spread over a second");
    rig.wait(SECOND / 2);
    assert_eq!((rig.dirty_bytes(0), rig.disk.written_bytes), (0, 10 * PAGE));
}

#[test]
fn a_flush_writes_out_only_its_own_volume() {
    let mut rig = rig();
    (0..2).for_each(|volume| perform(&mut rig, volume, Kind::Write, 0, 3 * PAGE));
    perform(&mut rig, 1, Kind::Flush, 0, 0);
    assert_eq!([0, 1].map(|volume| rig.dirty_bytes(volume)), [3 * PAGE as u64, 0]);
}

#[test]
fn flushes_that_arrive_together_share_one() {
    let mut rig = Rig::new(0, MIB, 0, false);
    (0..4).for_each(|index| rig.submit(index % 2, Kind::Flush, 0..0, false));
    rig.finish();
    assert_eq!(rig.disk.flushes, 2, "the first is on its way before the others come");
}

#[test]
fn sequential_readers_are_read_ahead_of_and_random_ones_are_not() {
    let mut rig = rig();
    for _ in 0..100 {
        let page = rig.random.random_range(0..256) * 2;
        perform(&mut rig, 0, Kind::Read, page * PAGE, PAGE);
    }
    assert_eq!(std::mem::take(&mut rig.disk.read_bytes), 100 * PAGE);
    let mut waits = 0;
    for page in 0..200 {
        rig.submit(1, Kind::Read, page * PAGE..(page + 1) * PAGE, false);
        waits += usize::from(!rig.path.has_finished());
        rig.finish();
        rig.wait(SECOND / 1000);
    }
    assert!(waits <= 5, "{waits} reads waited for the disk");
    assert!((200 * PAGE..=500 * PAGE).contains(&rig.disk.read_bytes));
    let charged = rig.path.group_stats(rig.now)["b"].activity.total;
    assert_eq!(
        (charged.read_bytes as usize, charged.disk_read_bytes as usize),
        (200 * PAGE, rig.disk.read_bytes)
    );
}

#[test]
fn a_reader_carries_on_past_the_old_end_of_a_grown_volume() {
    let mut rig = rig();
    (0..64).for_each(|page| perform(&mut rig, 0, Kind::Write, page * PAGE, PAGE));
    perform(&mut rig, 0, Kind::Flush, 0, 0);
    for (size, pages) in [(16 * PAGE + 512, 0..14), (2 * MIB, 14..64)] {
        rig.layout.volumes[0].image.size = size as u64;
        rig.reload([true; 2]);
        // The rig checks what is read.
        pages.for_each(|page| perform(&mut rig, 0, Kind::Read, page * PAGE, PAGE));
    }
    assert!(rig.failures.is_empty());
}

#[test]
fn lifting_a_cap_frees_a_slowed_writer_at_once() {
    let mut rig = rig();
    rig.layout.groups[0].settings.max.total.bytes_per_second = NonZeroU64::new(20_000);
    rig.reload([true; 2]);
    (0..6).for_each(|index| perform(&mut rig, 0, Kind::Write, index * 16 * PAGE, 16 * PAGE));
    rig.layout.groups[0].settings.max = Default::default();
    rig.reload([true; 2]);
    let lifted = rig.now;
    (0..4).for_each(|index| perform(&mut rig, 0, Kind::Write, MIB + index * 16 * PAGE, 16 * PAGE));
    assert!(rig.now.since(lifted) < SECOND / 10, "{:?}", rig.now.since(lifted));
}

#[test]
fn a_capped_writer_is_slowed_smoothly_and_alone_and_can_flush_in_time() {
    let mut rig = rig();
    rig.layout.groups[0].settings.max.total.bytes_per_second = NonZeroU64::new(100_000);
    rig.reload([true; 2]);
    let mut longest = Duration::ZERO;
    for page in 0..500 {
        let sent = rig.now;
        perform(&mut rig, 0, Kind::Write, page * PAGE, PAGE);
        longest = if page < 300 { Duration::ZERO } else { longest.max(rig.now.since(sent)) };
        rig.submit(1, Kind::Write, 0..PAGE, false);
        assert!(rig.path.has_finished(), "the neighbour waits");
        rig.finish();
    }
    assert!(longest < SECOND / 12, "a write waited {longest:?}, where 41 ms is its turn");
    let sent = rig.now;
    perform(&mut rig, 0, Kind::Flush, 0, 0);
    assert!((5 * SECOND..9 * SECOND).contains(&rig.now.since(sent)), "{:?}", rig.now.since(sent));
    assert!((20.0..21.0).contains(&rig.now.since(Default::default()).as_secs_f64()), "the disk saw the cap");
}

#[test]
fn flushes_fail_until_a_failed_write_out_is_on_the_disk() {
    let mut rig = rig();
    rig.disk.bad_sector = Some(3);
    perform(&mut rig, 0, Kind::Write, 0, PAGE);
    rig.wait(5 * SECOND);
    for volume in [0, 1, 0] {
        perform(&mut rig, volume, Kind::Write, 8 * PAGE, PAGE);
        perform(&mut rig, volume, Kind::Flush, 0, 0);
        perform(&mut rig, volume, Kind::Read, 0, 9 * PAGE);
    }
    assert_eq!(std::mem::take(&mut rig.failures), [(Kind::Flush, Failure::Io); 2]);
    assert_eq!(rig.path.volume_stats(0, 0).failed_bytes, PAGE as u64);
    rig.disk.bad_sector = None;
    perform(&mut rig, 0, Kind::Flush, 0, 0);
    assert_eq!((rig.failures.len(), rig.dirty_bytes(0), rig.path.volume_stats(0, 0).failed_bytes), (0, 0, 0));
}
