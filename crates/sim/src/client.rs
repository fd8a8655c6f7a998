//! Synthetic clients.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use iofair_sched::{Error, GroupId, Instant, Op, Request};

use crate::noise::Noise;
use crate::{Finished, Host, Served, Simulation, Workload};

/// When a client sends its requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrivals {
    /// Keeps `depth` requests out, and thinks after each reply.
    Closed { depth: u32, think_us: f64 },
    /// Sends at random moments, whatever becomes of earlier requests, with at most 1,024 out.
    Open { per_second: f64 },
    /// One request at a time, at most this often, as fio does with `rate_iops`.
    Paced { per_second: f64 },
}

/// One tenant's load.
#[derive(Clone, Debug, PartialEq)]
pub struct Client {
    pub arrivals: Arrivals,
    pub request_bytes: u64,
    /// Each request is this many times larger, by an even choice.
    pub size_factors: &'static [u64],
    pub sequential: bool,
    /// Its writes are trims.
    pub trims: bool,
    /// The chance that a request is a write.
    pub writes: f64,
    /// Each write is followed by a flush, and is done only when that is.
    pub flushes: bool,
    /// The mean seconds of work and of rest, if it comes and goes.
    pub on_off: Option<(f64, f64)>,
    /// After this many requests it rests for this many seconds.
    pub bursts: Option<(u32, f64)>,
    /// From this second on it sends the requests of another client, though still at its own moments.
    pub becomes: Option<(f64, &'static Self)>,
    /// The seconds of the run during which it is there.
    pub present: Range<f64>,
}

impl Client {
    /// The lab's `rand`: synchronous random 4 KiB reads.
    pub const RAND: Self = Self {
        arrivals: Arrivals::Closed { depth: 1, think_us: 0.0 },
        request_bytes: 4096,
        size_factors: &[1],
        sequential: false,
        trims: false,
        writes: 0.0,
        flushes: false,
        on_off: None,
        bursts: None,
        becomes: None,
        present: 0.0..1e9,
    };
    /// The lab's `deep`.
    pub const DEEP: Self = Self::RAND.at_depth(32);
    /// The lab's `seq`.
    pub const SEQ: Self = Self { request_bytes: 128 << 10, sequential: true, ..Self::RAND.at_depth(2) };
    /// The lab's `write`.
    pub const WRITE: Self = Self { request_bytes: 512 << 10, writes: 1.0, ..Self::SEQ.at_depth(4) };

    pub const fn at_depth(self, depth: u32) -> Self {
        Self { arrivals: Arrivals::Closed { depth, think_us: 0.0 }, ..self }
    }
}

const MAX_OPEN_REQUESTS: u32 = 1024;
const PLACE_BITS: u32 = 16;

struct Running {
    client: Client,
    group: GroupId,
    region: Range<u64>,
    position: u64,
    out: u32,
    sent: u32,
    /// Its current or next spell of work.
    spell: Range<u64>,
    next_tick: u64,
    /// When it will have had the CPU time for its replies.
    busy_until: u64,
}

/// Runs clients and records what each gets.
pub(crate) struct Clients {
    running: Vec<Running>,
    pub served: Vec<Served>,
    /// When, who, and for a flush the moment at which its write was sent.
    due: BinaryHeap<Reverse<(u64, usize, Option<u64>)>>,
    host: Host,
    noise: Noise,
}

impl Clients {
    pub fn new(host: Host, seed: u64) -> Self {
        Self {
            running: Vec::new(),
            served: Vec::new(),
            due: BinaryHeap::new(),
            host,
            noise: Noise::new(seed, 2),
        }
    }

    pub fn add(&mut self, client: &Client, group: GroupId, region: Range<u64>) {
        let start = (client.present.start * 1e9 + self.noise.unit() * 2e6) as u64;
        let depth = if let Arrivals::Closed { depth, .. } = client.arrivals { depth } else { 1 };
        self.due.extend((0..depth).map(|_| Reverse((start, self.running.len(), None))));
        let end = client.on_off.map_or(u64::MAX, |(on, _)| start + self.noise.exponential(on * 1e9) as u64);
        let (client, position) = (client.clone(), region.start);
        self.running.push(Running {
            client,
            group,
            region,
            position,
            out: 0,
            sent: 0,
            spell: start..end,
            next_tick: start,
            busy_until: 0,
        });
        self.served.push(Served::default());
    }

    /// The client's next request, if it sends one now.
    fn send(&mut self, now: u64, index: usize) -> Option<Request> {
        let (running, noise) = (&mut self.running[index], &mut self.noise);
        let client = &running.client;
        if now as f64 >= client.present.end * 1e9 {
            return None;
        }
        if let Some((on, off)) = client.on_off.filter(|_| now >= running.spell.end) {
            let start = now + noise.exponential(off * 1e9) as u64;
            running.spell = start..start + noise.exponential(on * 1e9) as u64 + 1;
        }
        if now < running.spell.start {
            self.due.push(Reverse((running.spell.start, index, None)));
            return None;
        }
        if let Arrivals::Open { per_second } = client.arrivals {
            self.due.push(Reverse((now + noise.exponential(1e9 / per_second) as u64, index, None)));
            if running.out == MAX_OPEN_REQUESTS {
                return None;
            }
        }
        running.sent += 1;
        if let Some((_, rest)) = client.bursts.filter(|(count, _)| running.sent % count == 0) {
            running.spell.start = now + (rest * 1e9) as u64;
        }
        let client =
            client.becomes.filter(|(second, _)| now as f64 >= second * 1e9).map_or(client, |it| it.1);
        let factor = match client.size_factors {
            [factor] => *factor,
            factors => noise.one_of(factors),
        };
        let (len, region) = (client.request_bytes * factor, &running.region);
        if !client.sequential {
            running.position =
                region.start + (noise.unit() * ((region.end - region.start) / len) as f64) as u64 * len;
        } else if running.position + len > region.end {
            running.position = region.start;
        }
        let writes = client.writes > 0.0 && noise.unit() < client.writes;
        let op = [Op::Read, if client.trims { Op::Trim } else { Op::Write }][usize::from(writes)];
        let mut request = Request::new(index as u64, running.group, op, running.position, len);
        request.merge_key = Some(index as u32);
        running.position += len;
        running.out += 1;
        Some(request)
    }

    fn receive(&mut self, now: u64, Finished { request, submitted, .. }: &Finished) {
        let index = (request.tag % (1 << PLACE_BITS)) as usize;
        let others = self.running.iter().enumerate().take_while(|_| self.host.reply_us > 0.0);
        let sharers = 1 + others.filter(|(other, it)| *other != index && it.busy_until > now).count() as u64;
        let running = &mut self.running[index];
        running.busy_until = running.busy_until.max(now) + (self.host.reply_us * 1e3) as u64 * sharers;
        let ready = running.busy_until + self.host.delay_ns(self.host.turnaround_us, &mut self.noise);
        if request.op == Op::Write && running.client.flushes {
            return self.due.push(Reverse((ready, index, Some(submitted.as_nanos()))));
        }
        let sent = if request.op == Op::Flush { request.tag >> PLACE_BITS } else { submitted.as_nanos() };
        let bytes = if request.op == Op::Flush { running.client.request_bytes } else { request.len };
        self.served[index].record(now, now - sent, bytes);
        running.out -= 1;
        let next = match running.client.arrivals {
            Arrivals::Closed { think_us, .. } => ready + (think_us * 1e3) as u64,
            Arrivals::Paced { per_second } => {
                running.next_tick = running.next_tick.max(running.spell.start) + (1e9 / per_second) as u64;
                running.next_tick.max(ready)
            }
            Arrivals::Open { .. } => return,
        };
        self.due.push(Reverse((next, index, None)));
    }
}

impl Workload for Clients {
    fn step(&mut self, simulation: &mut Simulation, finished: &[Finished]) -> Result<Option<Instant>, Error> {
        let now = simulation.now().as_nanos();
        finished.iter().for_each(|done| self.receive(now, done));
        while let Some(&Reverse((_, index, flush))) = self.due.peek().filter(|Reverse((due, ..))| *due <= now)
        {
            self.due.pop();
            let group = self.running[index].group;
            let flush =
                flush.map(|sent| Request::new(sent << PLACE_BITS | index as u64, group, Op::Flush, 0, 0));
            if let Some(request) = flush.or_else(|| self.send(now, index)) {
                simulation.submit(request)?;
            }
        }
        Ok(self.due.peek().map(|Reverse((due, ..))| Instant::from_nanos(*due)))
    }
}
