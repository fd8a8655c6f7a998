//! Every byte is right, and every error is told.

use std::fs::{self, File};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::client::{FLUSH, FUA, NO_HOLE, READ, STATUS, TRIM, WRITE, ZERO};
use crate::fixture::{Fixture, MIB, noise};

#[test]
fn random_unaligned_requests_on_several_connections_agree_with_a_byte_array() {
    const SIZE: usize = 4 * MIB;
    let fixture = Fixture::new(&["a"], SIZE);
    let mut clients = [true, false, true].map(|structured| fixture.connect("a", structured));
    let mut random = ChaCha8Rng::seed_from_u64(3);
    let mut model = vec![0; SIZE];
    for round in 0..150 {
        // Neighbouring ranges at once: they share sectors but no bytes, so any order gives one result.
        let (grain, longest) = [(1, 40), (1, 9000), (512, 16), (4096, 4), (1, 1_200_000)][round % 5];
        let mut start = random.random_range(0..SIZE / 2 / grain) * grain;
        let mut sent = Vec::new();
        for index in 0..12 {
            let (len, client) = (random.random_range(1..=longest) * grain, random.random_range(0..3));
            let Some(bytes) = model.get_mut(start..start + len) else { break };
            let (kind, flags) =
                [(WRITE, 0), (WRITE, 0), (WRITE, FUA), (ZERO, 0), (ZERO, NO_HOLE)][random.random_range(0..5)];
            bytes.copy_from_slice(&if kind == WRITE {
                noise((round * 12 + index) as u64, len)
            } else {
                vec![0; len]
            });
            clients[client].send(kind, flags, start as u64, len, if kind == WRITE { bytes } else { &[] });
            sent.push(client);
            start += len;
        }
        for client in sent {
            clients[client].receive().unwrap().1.unwrap();
        }
        let offset = random.random_range(start.saturating_sub(12 * longest * grain)..start);
        let data = clients[round % 2].read(offset as u64, start - offset).unwrap();
        assert!(data == model[offset..start], "round {round}");
    }
    let mut offset = 0;
    while offset < SIZE {
        for (len, hole) in clients[0].extents(offset as u64, SIZE - offset) {
            assert!(!hole || model[offset..][..len].iter().all(|&byte| byte == 0));
            offset += len;
        }
    }
    assert!(fs::read(fixture.file("a")).unwrap() == model);
}

#[test]
fn the_largest_requests_work_and_count_once() {
    let fixture = Fixture::new(&["a"], 40 * MIB);
    let data = noise(1, 32 * MIB);
    for (structured, offset) in [(false, 777), (true, 4096)] {
        let mut client = fixture.connect("a", structured);
        client.write(offset, &data);
        // The small read must not be answered in the middle of the large one's data.
        let large = client.send(READ, 0, offset, data.len(), &[]);
        client.send(READ, 0, offset, 100, &[]);
        for _ in 0..2 {
            let (cookie, answer) = client.receive().unwrap();
            assert!(answer.unwrap() == data[..if cookie == large { data.len() } else { 100 }]);
        }
    }
    let counters = fixture.counters("a");
    assert_eq!((counters.reads, counters.writes), (4, 2));
    assert_eq!((counters.read_bytes as usize, counters.write_bytes as usize), (64 * MIB + 200, 64 * MIB));
}

#[test]
fn trims_and_zeroing_make_holes_and_count_as_requests_not_bytes() {
    let fixture = Fixture::new(&["a"], 4 * MIB);
    let mut client = fixture.connect("a", true);
    client.write(0, &noise(1, 4 * MIB));
    client.call(TRIM, 0, MIB as u64, MIB, &[]).unwrap();
    client.call(ZERO, FUA, 3 * MIB as u64, MIB, &[]).unwrap();
    client.call(FLUSH, 0, 0, 0, &[]).unwrap();
    assert_eq!(
        client.extents(5, 4 * MIB - 9),
        [(MIB - 5, false), (MIB, true), (MIB, false), (MIB - 4, true)]
    );
    let counters = fixture.counters("a");
    assert_eq!((counters.trims, counters.zeroes, counters.flushes), (1, 1, 1));
    assert_eq!(counters.write_bytes as usize, 4 * MIB);
}

#[test]
fn a_refused_write_changes_nothing_and_the_connection_goes_on() {
    let fixture = Fixture::new(&["a"], MIB);
    for structured in [false, true] {
        let mut client = fixture.connect("a", structured);
        assert_eq!(client.call(WRITE, 0, 1, MIB, &noise(1, MIB)), Err(28));
        assert_eq!(client.read(u64::MAX, 2), Err(22));
        assert_eq!(client.read(0, 0), Ok(vec![]));
        assert_eq!(client.read(0, 4096), Ok(vec![0; 4096]));
    }
}

#[test]
fn an_image_that_was_cut_short_gives_errors_not_zeroes() {
    let fixture = Fixture::new(&["a"], 32 * MIB);
    File::options().write(true).open(fixture.file("a")).unwrap().set_len(31 * MIB as u64 + 100).unwrap();
    for structured in [false, true] {
        let mut client = fixture.connect("a", structured);
        assert_eq!(client.read(31 * MIB as u64, 4096), Err(5));
        assert_eq!(client.read(28 * MIB as u64, 4 * MIB), Err(5));
        assert_eq!(client.read(0, 512), Ok(vec![0; 512]));
    }
    let mut client = fixture.connect("a", true);
    assert_eq!(client.read(0, 32 * MIB), Err(5));
    assert_eq!(client.call(STATUS, 0, 0, 32 * MIB, &[]), Err(5));

    // Too long to gather, so the reply has begun when the error shows.
    let mut client = fixture.connect("a", false);
    client.send(READ, 0, 0, 32 * MIB, &[]);
    assert!(client.is_closed());
}
