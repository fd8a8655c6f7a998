//! A vhost-user-blk client that measures a server, or verifies its data.

mod client;
mod scatter;
mod verify;

use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::{Parser, ValueEnum};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::client::{Client, Op};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Pattern {
    Read,
    Write,
    Randread,
    Randwrite,
    /// One write to each stride, in random order, and then a flush; it ends early if no stride is left
    Scatter,
    /// Random writes, zeroing and flushes, with every read checked
    Verify,
}

/// Loads each socket from a thread of its own, and prints the totals as JSON. Any error is a failure.
#[derive(Parser)]
struct Args {
    #[arg(required = true)]
    sockets: Vec<String>,
    #[arg(long, value_enum, default_value = "randread")]
    rw: Pattern,
    /// Bytes in a request; with verify, at most
    #[arg(long, default_value_t = 4096, value_parser = clap::value_parser!(u32).range(512..))]
    bs: u32,
    /// With scatter: bytes from one write's place to the next
    #[arg(long, default_value_t = 65536, value_parser = clap::value_parser!(u64).range(512..))]
    stride: u64,
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=8192))]
    iodepth: u16,
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// Seconds without an answer, or with verify without a server, that count as a hang
    #[arg(long, default_value_t = 30.0)]
    patience: f64,
    /// With verify: connect anew after a second without an answer, for a server that gets killed
    #[arg(long)]
    reconnect: bool,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(Default)]
struct Tally {
    requests: u64,
    waited: Duration,
    /// If it did not run for just the time that was asked.
    seconds: Option<f64>,
}

fn main() -> anyhow::Result<()> {
    let args = &Args::parse();
    let run = match args.rw {
        Pattern::Verify => verify::run,
        Pattern::Scatter => scatter::run,
        _ => measure,
    };
    let tallies = std::thread::scope(|scope| {
        let start = |(seed, socket)| scope.spawn(move || run(args, socket, ChaCha8Rng::seed_from_u64(seed)));
        let threads: Vec<_> = (args.seed..).zip(args.sockets.iter().map(String::as_str)).map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a thread panicked"))
            .collect::<Result<Vec<_>, _>>()
    })?;
    let requests: u64 = tallies.iter().map(|tally| tally.requests).sum();
    let waited: Duration = tallies.iter().map(|tally| tally.waited).sum();
    let iops: f64 = tallies.iter().map(|it| it.requests as f64 / it.seconds.unwrap_or(args.seconds)).sum();
    let mean_us = waited.as_secs_f64() * 1e6 / requests as f64;
    println!("{}", serde_json::json!({ "requests": requests, "iops": iops, "mean_us": mean_us }));
    Ok(())
}

fn measure(args: &Args, socket: &str, mut random: ChaCha8Rng) -> anyhow::Result<Tally> {
    let op = if matches!(args.rw, Pattern::Read | Pattern::Randread) { Op::Read } else { Op::Write };
    let (depth, len) = (usize::from(args.iodepth), args.bs as usize);
    let mut client = Client::connect(socket, depth, len, op == Op::Read)?;
    let (blocks, mut block) = (client.size / len as u64, 0);
    ensure!(blocks > 0, "{socket} is smaller than a request");
    (0..depth).for_each(|slot| random.fill(client.buffer(slot)));
    let (mut tally, mut now, mut free) = (Tally::default(), Instant::now(), Vec::from_iter(0..depth));
    let (mut began, end) = (vec![now; depth], now + Duration::from_secs_f64(args.seconds));
    while now < end {
        for &slot in &free {
            let in_order = matches!(args.rw, Pattern::Read | Pattern::Write);
            block = if in_order { (block + 1) % blocks } else { random.random_range(0..blocks) };
            began[slot] = now;
            client.start(slot, op, block * len as u64, len);
        }
        client.wait(Duration::from_secs_f64(args.patience), &mut free)?;
        ensure!(!free.is_empty(), "{socket} does not answer");
        now = Instant::now();
        tally.requests += free.len() as u64;
        tally.waited += free.iter().map(|&slot| now - began[slot]).sum();
    }
    Ok(tally)
}
