//! Writes to no place twice, so that on a thin image every write allocates.

use std::time::{Duration, Instant};

use anyhow::ensure;
use rand::Rng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::client::{Client, Op};
use crate::{Args, Tally};

pub fn run(args: &Args, socket: &str, mut random: ChaCha8Rng) -> anyhow::Result<Tally> {
    let (depth, len) = (usize::from(args.iodepth), args.bs as usize);
    ensure!(args.stride >= len as u64, "the stride is shorter than a request");
    let mut client = Client::connect(socket, depth, len, false)?;
    let mut strides = Vec::from_iter(0..client.size / args.stride);
    ensure!(!strides.is_empty(), "{socket} is smaller than the stride");
    strides.shuffle(&mut random);
    (0..depth).for_each(|slot| random.fill(client.buffer(slot)));
    let (mut tally, start, mut free) = (Tally::default(), Instant::now(), Vec::from_iter(0..depth));
    let (mut began, mut out, patience) = (vec![start; depth], 0, Duration::from_secs_f64(args.patience));
    loop {
        if start.elapsed().as_secs_f64() > args.seconds {
            strides.clear();
        }
        for &slot in &free {
            let Some(stride) = strides.pop() else { break };
            (began[slot], out) = (Instant::now(), out + 1);
            client.start(slot, Op::Write, stride * args.stride, len);
        }
        if out == 0 {
            break;
        }
        client.wait(patience, &mut free)?;
        ensure!(!free.is_empty(), "{socket} does not answer");
        out -= free.len();
        tally.requests += free.len() as u64;
        tally.waited += free.iter().map(|&slot| began[slot].elapsed()).sum();
    }
    // A server that keeps its tables in memory pays for them here.
    client.start(0, Op::Flush, 0, 0);
    client.wait(patience, &mut free)?;
    ensure!(!free.is_empty(), "{socket} does not answer a flush");
    Ok(Tally { seconds: Some(start.elapsed().as_secs_f64()), ..tally })
}
