//! Checks that each sector holds what was last written to it. Each slot has a stripe of its own.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::ensure;
use rand::Rng;
use rand_chacha::ChaCha8Rng;

use crate::client::{Client, Op};
use crate::{Args, Tally};

const SECTOR: usize = 512;
/// Small enough that most reads meet written sectors.
const LARGEST_STRIPE_BYTES: u64 = 16 << 20;
const SILENCE: Duration = Duration::from_secs(1);

struct Request {
    op: Op,
    sectors: Range<usize>,
    /// What the sectors' words are made from. Zero gives zeroes.
    stamp: u64,
    began: Instant,
}

pub fn run(args: &Args, socket: &str, mut random: ChaCha8Rng) -> anyhow::Result<Tally> {
    let (depth, longest) = (usize::from(args.iodepth), args.bs as usize / SECTOR);
    let patience = Duration::from_secs_f64(args.patience);
    let connect = || Client::connect(socket, depth, longest * SECTOR, false);
    let mut client = connect()?;
    let stripe = (client.size / depth as u64).min(LARGEST_STRIPE_BYTES) as usize / SECTOR;
    ensure!(stripe >= longest, "{socket} is too small for that depth and size");
    let mut stamps = vec![None; stripe * depth];
    let mut requests: Vec<Option<Request>> = (0..depth).map(|_| None).collect();
    let (mut tally, mut finished, mut heard) = (Tally::default(), Vec::new(), Instant::now());
    let end = heard + Duration::from_secs_f64(args.seconds);
    while Instant::now() < end {
        for (slot, request) in requests.iter_mut().enumerate().filter(|(_, request)| request.is_none()) {
            let count = random.random_range(1..=longest);
            let first = slot * stripe + random.random_range(0..=stripe - count);
            let (op, stamp) = match random.random_range(0..100) {
                0 => (Op::Flush, 0),
                1..5 => (Op::Zero, 0),
                5..50 => (Op::Write, random.random()),
                _ => (Op::Read, 0),
            };
            for (sector, bytes) in (first..first + count).zip(client.buffer(slot).chunks_mut(SECTOR)) {
                bytes.copy_from_slice(&contents(sector, if op == Op::Write { stamp } else { u64::MAX }));
            }
            client.start(slot, op, (first * SECTOR) as u64, count * SECTOR);
            if matches!(op, Op::Write | Op::Zero) {
                stamps[first..first + count].fill(None);
            }
            *request = Some(Request { op, sectors: first..first + count, stamp, began: Instant::now() });
        }
        client.wait(if args.reconnect { SILENCE } else { patience }, &mut finished)?;
        if finished.is_empty() {
            ensure!(args.reconnect && heard.elapsed() < patience, "{socket} does not answer");
            drop(client);
            requests.fill_with(|| None);
            client = loop {
                match connect() {
                    Err(_) if heard.elapsed() < patience => std::thread::sleep(SILENCE / 10),
                    connected => break connected?,
                }
            };
        }
        for (slot, Request { op, sectors, stamp, began }) in
            finished.iter().filter_map(|&slot| Some((slot, requests[slot].take()?)))
        {
            heard = Instant::now();
            (tally.requests, tally.waited) = (tally.requests + 1, tally.waited + (heard - began));
            for (sector, bytes) in sectors.zip(client.buffer(slot).chunks(SECTOR)) {
                match (op, stamps[sector]) {
                    (Op::Write | Op::Zero, _) => stamps[sector] = Some(stamp),
                    (Op::Read, Some(stamp)) => {
                        ensure!(bytes == contents(sector, stamp), "{socket}: sector {sector} is wrong")
                    }
                    _ => {}
                }
            }
        }
    }
    Ok(tally)
}

fn contents(sector: usize, stamp: u64) -> [u8; SECTOR] {
    let mut bytes = [0; SECTOR];
    for (index, word) in bytes.chunks_mut(8).enumerate() {
        word.copy_from_slice(&stamp.wrapping_mul(2 * (sector * SECTOR + index) as u64 + 1).to_le_bytes());
    }
    bytes
}
