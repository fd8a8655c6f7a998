//! The loop that joins a workload, a scheduler and a modelled disk.

use iofair_sched::{Error, Instant, Part, Request, Schedule, Ticket};

use crate::device::{Command, Device};
use crate::noise::Noise;
use crate::{DeviceModel, Host};

/// A request that is complete.
#[derive(Clone, Copy, Debug)]
pub struct Finished {
    pub request: Request,
    pub submitted: Instant,
    /// When its first part went to the disk.
    pub dispatched: Instant,
}

/// Clients, as [`Simulation::run`] drives them.
pub trait Workload {
    /// Submits what is due at `simulation.now()`, and returns when to be called again at the latest.
    /// `finished` holds what has completed since the last call.
    fn step(&mut self, simulation: &mut Simulation, finished: &[Finished]) -> Result<Option<Instant>, Error>;
}

/// A table whose free rows are used again.
struct Table<T> {
    rows: Vec<T>,
    free: Vec<usize>,
}

impl<T> Table<T> {
    const fn new() -> Self {
        Self { rows: Vec::new(), free: Vec::new() }
    }

    fn claim(&mut self, blank: impl FnOnce() -> T) -> usize {
        self.free.pop().unwrap_or_else(|| {
            self.rows.push(blank());
            self.rows.len() - 1
        })
    }
}

#[derive(Clone, Copy)]
struct Open {
    request: Request,
    submitted: Instant,
    dispatched: Option<Instant>,
    bytes_left: u64,
}

/// A scheduler on a modelled disk. Virtual time starts at zero and passes only in [`wait`](Self::wait).
pub struct Simulation {
    scheduler: Box<dyn Schedule>,
    device: Device,
    host: Host,
    noise: Noise,
    now: Instant,
    requests: Table<Open>,
    commands: Table<(Ticket, Vec<Part>)>,
}

impl Simulation {
    pub fn new(scheduler: Box<dyn Schedule>, model: DeviceModel, host: Host, seed: u64) -> Self {
        Self {
            scheduler,
            device: Device::new(model, Noise::new(seed, 0)),
            host,
            noise: Noise::new(seed, 1),
            now: Instant::default(),
            requests: Table::new(),
            commands: Table::new(),
        }
    }

    pub fn now(&self) -> Instant {
        self.now
    }

    /// For groups and status. Requests go through [`submit`](Self::submit).
    pub fn scheduler(&mut self) -> &mut dyn Schedule {
        self.scheduler.as_mut()
    }

    /// Changes the disk from now on.
    pub fn set_device(&mut self, model: DeviceModel) {
        self.device.set_model(model);
    }

    /// Queues a request. Its tag is only handed back, so tags may repeat.
    pub fn submit(&mut self, request: Request) -> Result<(), Error> {
        let open = Open { request, submitted: self.now, dispatched: None, bytes_left: request.len };
        let row = self.requests.claim(|| open);
        self.requests.rows[row] = open;
        let mut renamed = request;
        renamed.tag = row as u64;
        self.scheduler.enqueue(self.now, renamed).inspect_err(|_| self.requests.free.push(row))
    }

    /// Lets time pass until a request is complete or `until` has come, and adds to `finished`.
    /// Without `until`, it also returns when nothing more can happen.
    pub fn wait(&mut self, until: Option<Instant>, finished: &mut Vec<Finished>) {
        let (before, until) = (finished.len(), until.map(Instant::as_nanos));
        while finished.len() == before {
            self.dispatch();
            let now = self.now.as_nanos();
            let timer = self.scheduler.next_deadline().map(|deadline| {
                let late_ns = self.host.delay_ns(self.host.timer_late_us, &mut self.noise);
                deadline.as_nanos().max(now + 1).saturating_add(late_ns)
            });
            let Some(next) = [timer, self.device.next_event(), until].into_iter().flatten().min() else {
                return;
            };
            self.now = Instant::from_nanos(next.max(now));
            while let Some(id) = self.device.finished(self.now.as_nanos()) {
                self.complete(id, finished);
            }
            if until.is_some_and(|until| until <= next) {
                return;
            }
        }
    }

    /// Runs `workload` until `end`. It may be called again to go on.
    pub fn run(&mut self, workload: &mut dyn Workload, end: Instant) -> Result<(), Error> {
        let mut finished = Vec::new();
        loop {
            let wake = workload.step(self, &finished)?;
            if self.now >= end {
                return Ok(());
            }
            finished.clear();
            self.wait(Some(wake.map_or(end, |wake| wake.min(end))), &mut finished);
        }
    }

    fn dispatch(&mut self) {
        while let Some(dispatch) = self.scheduler.poll(self.now) {
            let id = self.commands.claim(|| (dispatch.ticket, Vec::new()));
            let (ticket, parts) = &mut self.commands.rows[id];
            *ticket = dispatch.ticket;
            parts.clear();
            parts.extend_from_slice(dispatch.parts);
            for part in dispatch.parts {
                self.requests.rows[part.tag as usize].dispatched.get_or_insert(self.now);
            }
            let (offset, len) = (parts[0].offset, parts.iter().map(|part| part.len).sum());
            self.device.submit(self.now.as_nanos(), Command { id, op: dispatch.op, offset, len });
        }
    }

    fn complete(&mut self, id: usize, finished: &mut Vec<Finished>) {
        let (ticket, parts) = &self.commands.rows[id];
        self.scheduler.complete(self.now, *ticket);
        for part in parts {
            let open = &mut self.requests.rows[part.tag as usize];
            open.bytes_left -= part.len;
            if open.bytes_left == 0 {
                let Open { request, submitted, dispatched, .. } = *open;
                finished.push(Finished { request, submitted, dispatched: dispatched.unwrap_or(submitted) });
                self.requests.free.push(part.tag as usize);
            }
        }
        self.commands.free.push(id);
    }
}
