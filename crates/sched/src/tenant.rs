//! A group's own requests, and what is known of the client behind them.

use alloc::vec::Vec;

use crate::Request;
use crate::control::{Account, Guard, Share, Usage};
use crate::model::{Command, Costs, Load, Model, Price, Shape};
use crate::order::{State, Terms};
use crate::presence::Presence;
use crate::queue::{Queue, Queued, Taken};
use crate::tuning::{BULK_MARGIN, DEMAND_SPAN, PATIENCE, PERIOD, PRESENT, RATE_SPAN, RECENT, SHARE_MARGIN};
use crate::units::Time;

/// What the last review decided for a tenant.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Plan {
    pub share: Share,
    pub terms: Terms,
    /// The solo time of its usual request.
    pub request: Time,
    /// Its requests are cut to this size, if any.
    pub piece: Option<u64>,
    /// It may go ahead of the order while its allowance lasts.
    pub goes_first: bool,
    /// It rests much, and has lately asked for no more than its due.
    pub is_light: bool,
    /// It wants more than it gets, and no cap is the cause.
    pub is_hungry: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Tenant {
    pub queue: Queue,
    pub load: Load,
    pub presence: Presence,
    pub usage: Usage,
    pub account: Account,
    pub guard: Option<Guard>,
    pub plan: Plan,
    /// It is in the line of those that go ahead of the order.
    pub is_express: bool,
    /// Its last command that counted in the order.
    pub charged: Option<Taken>,
}

impl Tenant {
    pub fn state(&self) -> State {
        self.presence.state
    }

    pub fn shape(&self) -> &Shape {
        self.load.shape()
    }

    /// Starts a spell of activity. Until the next review it has this `part` of the disk.
    pub fn join(&mut self, now: Time, part: f64, target: Option<Time>, costs: &Costs) {
        self.presence.join(now);
        (self.account, self.usage) = (Account::rested(PERIOD.alone() * part), Usage::default());
        self.plan.request = self.load.request_time(costs).wall();
        self.plan.share = Share { nominal: part, due: part, offered: part };
        self.plan.terms = Terms {
            share: part,
            defended: part,
            own_part: 1.0,
            patience: PATIENCE,
            last: self.plan.request.alone(),
        };
        (self.guard, self.plan.goes_first) = (self.guard.or(target.map(Guard::stated)), true);
    }

    /// Whether it has been idle for so long that it no longer counts. One that comes rarely is expected for longer.
    pub fn has_left(&self, now: Time) -> bool {
        let expected = Some(self.presence.last_pause).filter(|&pause| self.plan.goes_first && pause < RECENT);
        self.presence.is_idle() && now > self.presence.since + PRESENT + expected.unwrap_or_default() * 2.0
    }

    /// Settles its account for the time since the last review. A `round` of turns is how long it may have to wait.
    pub fn review(
        &mut self,
        (now, elapsed): (Time, Time),
        round: Time,
        target: Option<Time>,
        is_capped: bool,
        model: &mut Model,
    ) {
        self.presence.count_pause(now, self.plan.terms.patience, &mut self.usage);
        self.load.review(now, model);
        if self.usage.latency == Time::ZERO {
            self.usage.latency = elapsed * self.presence.outstanding.into();
        }
        if self.guard.map(|guard| guard.target()) != target {
            self.guard = target.map(Guard::stated);
        }
        let (is_bulk, margin) = (self.shape().is_bulk(), self.margin());
        // A small tenant may catch up after a delay.
        let saving = if is_bulk { PERIOD } else { target.map_or(DEMAND_SPAN, |_| RATE_SPAN) };
        self.account.review(&mut self.usage, [self.plan.share.due, margin], [elapsed, round, saving]);
        self.usage.waited |= self.queue.len() > 0;
        self.plan.goes_first = target.is_some() || self.account.rests(is_bulk);
        self.plan.is_light = self.account.rests(is_bulk) && self.account.is_modest();
        self.plan.is_hungry = !is_capped && !self.plan.is_light;
    }

    /// How many times its due it keeps before the others get leeway.
    fn margin(&self) -> f64 {
        let (shape, share, (progress, least)) = (self.shape(), self.plan.share, self.account.progress());
        // Those who can fill the disk share what is left by their weights, and large requests move the most with it.
        let bulk = if self.plan.is_hungry && shape.is_large() { BULK_MARGIN } else { 0.0 };
        let margin =
            if shape.is_bulk() { bulk.max(share.offered / share.due * SHARE_MARGIN) } else { SHARE_MARGIN };
        // Nothing is given away on the word of a speed that is hardly known. Test: seed 310.
        margin * if self.load.is_sure() || progress == least { 1.0 } else { progress / least }
    }

    /// The sides on which it wants more. Only a deep queue's reads and writes do not wait for each other.
    pub fn waiting_sides(&self, now: Time) -> [bool; 2] {
        let (shape, waits, presence) = (self.shape(), self.queue.waits(), &self.presence);
        let uses = [shape.reads, 1.0 - shape.reads].map(|part| part * shape.depth.max(16.0) > 1.0);
        let is_awaited = now < presence.since + self.plan.terms.patience;
        let is_both = if presence.is_idle() { is_awaited } else { shape.depth < 2.0 };
        [0, 1].map(|side| waits[side] || presence.in_disk[side] > 0 || is_both && uses[side])
    }

    /// Notes whether it has a request that its caps allow, and returns its state.
    pub fn settle(&mut self, now: Time, is_ready: bool) -> State {
        let state = self.presence.state_with(self.queue.waits(), is_ready);
        self.presence.enter(now, state, self.plan.terms.patience, &mut self.usage);
        state
    }

    pub fn may_go_first(&self) -> bool {
        self.plan.goes_first && self.state() == State::Ready && self.account.has_allowance()
    }

    pub fn on_arrival(&mut self, now: Time, request: Request) {
        self.presence.outstanding += 1;
        let sequential = self.load.observer.on_arrival(&request, self.presence.outstanding);
        self.queue.push(Queued { request, arrived: now, sequential, is_rest: false });
    }

    /// Returns how many requests it forgot.
    pub fn withdraw(&mut self, take: &mut dyn FnMut(&Request) -> bool) -> usize {
        let before = self.queue.len();
        self.queue.withdraw(take);
        self.presence.outstanding -= (before - self.queue.len()) as u32;
        before - self.queue.len()
    }

    pub fn on_dispatch(&mut self, Command { taken, dispatched, .. }: &Command) {
        self.presence.in_disk[taken.op.side() as usize] += 1;
        self.usage.waited |= taken.arrived < *dispatched;
    }

    #[inline(always)]
    pub fn on_end(&mut self, now: Time, command: &Command, price: Price, costs: &Costs) {
        let (usage, taken) = (&mut self.usage, &command.taken);
        let (side, latency) = (taken.op.side() as usize, now - taken.arrived);
        self.presence.on_end(command);
        (usage.work, usage.least) = (usage.work + price.work, usage.least + price.least.min(price.work));
        (usage.device, usage.slowest) =
            (usage.device + costs.device_time(taken.class), usage.slowest.max(latency));
        usage.bytes[side] += taken.bytes() as i64 as f64;
        usage.requests[side] += f64::from(taken.started);
        if taken.ended > 0 {
            let (unloaded, is_trusted) = costs.latency(taken.class);
            usage.latency += latency;
            // A disk that has just served others is slow to wake, so a measured speed knows better.
            let most =
                if self.load.is_sure() { price.work.wall() * self.load.shape().depth } else { unloaded };
            // On a disk that seeks, an empty disk's latency includes the way from other tenants.
            usage.unloaded += if is_trusted && !costs.may_seek() { unloaded.min(most) } else { Time::ZERO };
        }
    }
}

/// By group, with a list of those that are active.
#[derive(Debug, Default)]
pub(crate) struct Tenants {
    pub all: Vec<Tenant>,
    pub active: Vec<usize>,
}

impl Tenants {
    pub fn iter(&self) -> impl Iterator<Item = (usize, &Tenant)> + Clone {
        self.active.iter().map(|&index| (index, &self.all[index]))
    }
}
