//! The course of one probe.

use crate::model::{Access, Model, Shape};
use crate::order::State;
use crate::tenant::{Tenant, Tenants};
use crate::tuning::{
    BULK_UNITS, HIDDEN_WRITES_LAST, PERIOD, PROBE_COMMANDS, SHORTEST_PROBE, SMALLEST_PIECE, SMOOTHING,
};
use crate::units::{SoloTime, Time};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    /// It waits until its tenant is next.
    #[default]
    Planned,
    /// The disk finishes what it has, and a witness shows that it has stored it.
    Clear,
    Run,
    /// The same again, after a writer.
    Reveal,
}

/// What a probe asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    /// A command of this tenant, cut to this size if any.
    Send(usize, Option<u64>),
    Wait(Time),
    /// It is over, after this long.
    Done(Time),
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Probe {
    pub tenant: usize,
    pub witness: Option<usize>,
    /// The tenant only writes, and has a witness.
    pub is_visit: bool,
    length: Time,
    piece: Option<u64>,
    /// It sends at least the first while it has time, whatever they seem to cost, and never more than the second.
    bounds: (f64, u32),
    pub stage: Stage,
    pub deadline: Time,
    /// When the others were first held, and when its first command went.
    began: Time,
    first: Option<Time>,
    /// The fewest commands that the disk has held in this stage.
    in_disk: u32,
    sent: SoloTime,
    /// The tenant's, and the witness's, which may have turned into a writer itself.
    commands: u32,
    witnessed: u32,
}

impl Probe {
    /// One that takes no more than `longest`, or that part of it if it is a `visit`.
    pub fn plan(
        (index, tenant): (usize, &Tenant),
        witness: Option<usize>,
        visit: Option<f64>,
        (longest, deadline): (Time, Time),
        model: &Model,
    ) -> Self {
        let (shape, request, few) =
            (tenant.shape(), tenant.load.request_time(&model.costs).wall(), f64::from(PROBE_COMMANDS));
        let whole = (request * shape.depth * few * 2.0).max(SHORTEST_PROBE);
        let length = if shape.reads < 1.0 - SMOOTHING { longest } else { whole.min(longest) };
        // Cutting changes nothing for a tenant that keeps the disk's pipeline full.
        let bytes = ((shape.units * (length / request) / few) as u64).clamp(SMALLEST_PIECE, u32::MAX.into());
        let piece = model.costs.thrifty_bytes(shape.usual_op(), bytes.next_power_of_two());
        // Small requests are overpriced until a whole queue of them has been seen, and writes are underpriced.
        let queue = few.max((longest / request * 2.0).min(BULK_UNITS * few / shape.units));
        let least = if shape.hides_work() { 2.0 } else { (3.0 * shape.commands() - 2.0).min(queue) };
        let most = if visit.is_some() && !tenant.load.is_measured() { PROBE_COMMANDS } else { u32::MAX };
        Self {
            tenant: index,
            witness,
            is_visit: visit.is_some(),
            length: length * visit.unwrap_or(1.0),
            piece: (shape.commands() >= 2.0 || shape.hides_work()).then_some(piece),
            bounds: (least, most),
            deadline,
            began: deadline,
            in_disk: u32::MAX,
            ..Self::default()
        }
    }

    pub fn begin(&mut self, now: Time) {
        if self.stage == Stage::Planned {
            (self.stage, self.began, self.deadline) = (Stage::Clear, now, now + PERIOD);
        }
    }

    pub fn access(&self) -> Access {
        match self.stage {
            Stage::Run if self.is_visit => Access::Visit,
            Stage::Run => Access::Probe,
            _ => Access::Shared,
        }
    }

    pub fn on_dispatch(&mut self, work: SoloTime) {
        match self.stage {
            Stage::Run => (self.sent, self.commands) = (self.sent + work, self.commands + 1),
            _ => self.witnessed += 1,
        }
    }

    /// For how long the others were held, and the part of that which was its tenant's.
    pub fn took(&self, now: Time) -> (Time, Time) {
        let own = now - self.first.unwrap_or(self.began);
        (now - self.began, own.max(self.sent.wall().min(self.length * 2.0)))
    }

    /// `None` once it is over.
    pub fn step(&mut self, now: Time, tenants: &Tenants, hides_writes: bool, in_disk: u32) -> Option<Step> {
        // What is in the disk has to end anyway, so a probe waits for it for as long as it shrinks.
        if in_disk < self.in_disk && self.stage != Stage::Run {
            (self.in_disk, self.deadline) =
                (in_disk, now + if hides_writes { HIDDEN_WRITES_LAST } else { PERIOD });
        }
        let tenant = Some(&tenants.all[self.tenant]).filter(|_| now < self.deadline)?;
        if self.stage == Stage::Run {
            if self.wants_more(now, tenant.shape(), in_disk)
                && let Some(step) = self.ask(now, self.tenant, tenant, self.piece)
            {
                self.first = self.first.or((tenant.state() == State::Ready).then_some(now));
                return Some(step);
            }
            if !self.is_visit {
                // Only replies that come before the others go on are timed.
                let end =
                    if self.commands > PROBE_COMMANDS { self.first? + self.length } else { self.deadline };
                let tail = (tenant.shape().commands().min(self.commands.into()) / 4.0).max(1.0);
                return (now < end && f64::from(in_disk + 1) > tail).then_some(Step::Wait(end));
            }
            (self.stage, self.in_disk, self.deadline) = (Stage::Reveal, in_disk, now + HIDDEN_WRITES_LAST);
        }
        match self.witness.filter(|_| hides_writes) {
            _ if in_disk > 0 => Some(Step::Wait(self.deadline)),
            Some(_) if self.witnessed >= PROBE_COMMANDS => None,
            Some(witness) => self.ask(now, witness, &tenants.all[witness], Some(SMALLEST_PIECE)),
            None if self.stage == Stage::Reveal => None,
            None => {
                (self.stage, self.deadline) = (Stage::Run, now + self.length + PERIOD);
                self.step(now, tenants, hides_writes, in_disk)
            }
        }
    }

    fn wants_more(&self, now: Time, shape: &Shape, in_disk: u32) -> bool {
        let Some(elapsed) = self.first.map(|first| now - first) else { return true };
        // Replies pace a reader, but a writer's come before its work is done.
        let (sent, commands) = (self.sent.wall(), f64::from(self.commands));
        let used = if shape.hides_work() {
            sent.max(elapsed)
        } else {
            elapsed + sent * (f64::from(in_disk) / commands)
        };
        used < self.length && self.commands < self.bounds.1
            || elapsed < self.length && commands < self.bounds.0
    }

    /// A tenant's next command, unless it has paused for too long.
    fn ask(&self, now: Time, index: usize, tenant: &Tenant, piece: Option<u64>) -> Option<Step> {
        let until = match tenant.state() {
            State::Ready => return Some(Step::Send(index, piece)),
            State::InDisk => self.deadline,
            State::Pausing => tenant.presence.since + tenant.plan.terms.patience,
            State::Capped | State::Away => now,
        };
        (until > now).then_some(Step::Wait(until.min(self.deadline)))
    }
}
