//! One VM's use of one volume.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use iofair_sched::Instant;

use super::Violation;
use super::blk::{self, DiskRequest, Status};
use super::channel::Message;
use super::closer::{Closer, PeerFd};
use super::dirty_log::DirtyLog;
use super::journal::Journals;
use super::mapping::Quota;
use super::memory::GuestMemory;
use super::pending::{PendingRequest, PendingRequests};
use super::queue::{Queue, Stopping, signal};
use super::ring::Ring;
use super::watch::{Watched, Watcher};
use crate::client::TicketGuard;
use crate::front::Terms;
use crate::logging::is_logged;
use crate::memory::{self, Lease, PAGE};
use crate::path::DataPath;
use crate::request::{Failure, Front, Kind, Request};

/// Further requests stay in their queues until one of these has finished.
const MAX_UNDER_WAY: usize = 1024;
/// What a connection may do before the others have their turn.
const MESSAGES_PER_TURN: usize = 16;
/// Likewise, and for one of its queues. Each descriptor counts one, as does each page, which a cache may copy.
const WORK_PER_TURN: usize = 1024;
const WORK_PER_QUEUE: usize = 128;
/// A disk that is never idle would otherwise poll every queue that was ever used.
const MAX_EMPTY_TURNS: u32 = 256;
/// A VM that has been silent for this long has finished setting the device up. Until then, some versions of
/// QEMU would fetch the config in the middle of another exchange, and mix up the replies.
const SETTLING_TIME: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// It answers the requests that it has taken, and leaves the rest for our successor.
    WindingDown,
    /// It takes nothing more, and leaves its cancelled requests unanswered, until it is handed over.
    Suspended,
    /// Another process has it.
    HandedOver,
    /// Its requests have yet to be cancelled.
    Failed,
    /// Only the disk has yet to let go. The VM may have our successor repeat the requests, so none is answered.
    Closed,
}

/// What a connection works with during one turn of the disk's thread.
pub(super) struct Context<'a> {
    pub now: Instant,
    pub path: &'a mut DataPath,
    pub pending_requests: &'a mut PendingRequests,
    pub watcher: &'a Watcher,
    /// How many lost mappings the connections have been checked for.
    pub seen_losses: usize,
}

impl Context<'_> {
    fn cancel(&mut self, chosen: impl Fn(&PendingRequest) -> bool) {
        self.path
            .cancel(self.now, |it| it.front == Front::Vhost && chosen(&self.pending_requests.all[it.owner]));
    }
}

/// What all of a volume's connections have in common, for as long as it is served.
#[derive(Clone)]
pub(super) struct VolumeResources {
    pub fingerprint: u64,
    pub quota: Rc<Quota>,
    pub closer: Closer,
}

pub(super) struct Connection {
    pub key: usize,
    pub ticket_guard: TicketGuard,
    pub terms: Terms,
    pub resources: VolumeResources,
    pub socket: Watched<PeerFd>,
    pub back_channel: Option<PeerFd>,
    /// The size in the config that the VM last fetched. QEMU fetches none when it reconnects.
    pub fetched_size: Option<u64>,
    /// When to tell the VM that its config may be out of date.
    pub announce_at: Option<Instant>,
    pub features: u64,
    pub memory: Rc<GuestMemory>,
    pub journals: Option<Rc<Journals>>,
    pub log: Rc<DirtyLog>,
    pub queues: Vec<Queue>,
    /// The socket may have bytes.
    pub readable: bool,
    pub message: Message,
    /// The message is whole, and waits for requests to finish.
    draining: bool,
    state: State,
    /// The queues that we look at each turn, instead of asking for kicks.
    polled: VecDeque<u8>,
    /// The queues with answers to publish.
    answered: Vec<u8>,
    under_way: usize,
    broken_queues: u64,
}

impl Connection {
    pub(super) fn new(
        key: usize,
        ticket_guard: TicketGuard,
        terms: Terms,
        resources: VolumeResources,
        socket: Watched<PeerFd>,
    ) -> Self {
        Self {
            key,
            ticket_guard,
            terms,
            resources,
            socket,
            back_channel: None,
            fetched_size: None,
            announce_at: None,
            features: 0,
            memory: Rc::default(),
            journals: None,
            log: Rc::default(),
            queues: Vec::new(),
            readable: false,
            message: Message::default(),
            draining: false,
            state: State::Open,
            polled: VecDeque::new(),
            answered: Vec::new(),
            under_way: 0,
            broken_queues: 0,
        }
    }

    pub(super) fn on_kick(&mut self, index: u8) {
        if self.queues.get_mut(usize::from(index)).is_some_and(|queue| queue.empty_turns.replace(0).is_none())
        {
            self.polled.push_back(index);
        }
    }

    pub(super) fn on_finished(
        &mut self,
        pending: &PendingRequest,
        data: &Lease,
        result: Result<usize, Failure>,
    ) {
        self.under_way -= 1;
        if !matches!(self.state, State::Open | State::WindingDown | State::Suspended) {
            return;
        }
        // A read that fails may have changed part of its memory too.
        if self.log.is_on() {
            let filled = data.runs(0, pending.read_bytes as usize);
            filled.for_each(|run| self.log.mark_span(&run, &pending.memory));
        }
        let queue = &mut self.queues[usize::from(pending.queue)];
        match (result, &mut queue.ring) {
            (Ok(_), _) => self.answer(pending, Status::Ok, pending.read_bytes),
            (Err(Failure::Cancelled), Some(ring)) if queue.stopping == Stopping::CallingBack => {
                ring.release(pending.head)
            }
            (Err(Failure::Cancelled), _) => {}
            (Err(failure), _) => self.answer(pending, failure.into(), 0),
        }
    }

    pub(super) fn wind_down(&mut self) {
        if self.state == State::Open {
            self.state = State::WindingDown;
        }
    }

    pub(super) fn suspend(&mut self) {
        self.state = if self.state == State::Open { State::Suspended } else { State::Failed };
    }

    /// Returns whether it is to be handed over. If so, dropping it no longer hangs up.
    pub(super) fn let_go(&mut self) -> bool {
        let stays = self.state == State::Suspended;
        self.state = if stays { State::HandedOver } else { State::Closed };
        stays
    }

    /// Takes the requests that a queue has inherited. It may be about to stop, which must wait for them.
    pub(super) fn take_inherited(&mut self, index: u8, context: &mut Context) {
        let has_inherited =
            |this: &Self| this.queues[usize::from(index)].ring.as_ref().is_some_and(Ring::has_inherited);
        while has_inherited(self) && self.take_request(index, context).is_some() {}
    }

    /// Returns false while the queue has requests under way.
    pub(super) fn stop_queue(&mut self, index: u8, context: &mut Context) -> bool {
        let has_stopped = self.queues[usize::from(index)].stop(|heads| {
            let is_chosen = |it: &PendingRequest| {
                (it.connection, it.queue) == (self.key, index) && heads.binary_search(&it.head).is_ok()
            };
            context.cancel(is_chosen)
        });
        if self.queues[usize::from(index)].has_requests() {
            self.on_kick(index);
        }
        has_stopped
    }

    pub(super) fn fail(&mut self) {
        if self.state != State::Closed {
            self.state = State::Failed;
        }
    }

    pub(super) fn fail_if_memory_is_lost(&mut self) {
        if self.memory.is_lost()
            || self.log.is_lost()
            || self.journals.as_ref().is_some_and(|journals| journals.is_lost())
        {
            self.fail_for(&Violation::Rule("its memory was cut short, or the system is out of huge pages"));
        }
    }

    pub(super) fn advance(&mut self, context: &mut Context) {
        self.publish();
        self.listen(context);
        if self.state == State::Open {
            self.take_requests(context);
            self.publish();
        }
        // The last requests of a queue that is stopping may have needed nothing of the disk.
        if self.draining {
            self.listen(context);
        }
        self.log.notify();
        if self.state == State::Failed {
            self.state = State::Closed;
            context.cancel(|it| it.connection == self.key);
        }
    }

    /// Until then the socket stays open, so that the VM does not reuse memory that the disk still holds.
    pub(super) fn is_over(&self) -> bool {
        !matches!(self.state, State::Open | State::Suspended) && self.under_way == 0
    }

    /// Whether it needs a turn although no event or finished request says so.
    pub(super) fn is_polled(&self) -> bool {
        self.state == State::Open && (self.has_messages() || self.has_room() && !self.polled.is_empty())
    }

    pub(super) fn has_work(&self) -> bool {
        let has_requests = |&index: &u8| self.queues[usize::from(index)].has_requests();
        self.state == State::Failed
            || self.is_polled() && (self.has_messages() || self.polled.iter().any(has_requests))
    }

    pub(super) fn stop_polling(&mut self) {
        self.polled.retain(|&index| !self.queues[usize::from(index)].stop_polling());
    }

    /// QEMU ignores the news of a size while the device is stopped, so each start brings it again.
    pub(super) fn plan_announcement(&mut self, now: Instant) {
        let is_running = self.queues.iter().any(|queue| queue.ring.is_some());
        let is_behind = self.fetched_size != Some(self.terms.size);
        self.announce_at = (is_running && is_behind).then_some(now + SETTLING_TIME);
    }

    fn has_messages(&self) -> bool {
        self.readable && !self.draining || self.log.is_filling_gap()
    }

    fn has_room(&self) -> bool {
        self.under_way < MAX_UNDER_WAY
    }

    pub(super) fn fail_for(&mut self, violation: &Violation) {
        if self.state == State::Open {
            log::warn!("volume {:?}: closing a vhost-user connection: {violation}", self.terms.name);
        }
        self.fail();
    }

    fn listen(&mut self, context: &mut Context) {
        if self.state == State::Open
            && let Err(violation) = self.handle_messages(context)
        {
            self.fail_for(&violation);
        }
    }

    fn handle_messages(&mut self, context: &mut Context) -> Result<(), Violation> {
        for _ in 0..MESSAGES_PER_TURN {
            // The next message may be the one after which the VM reads its log for the last time.
            if self.log.is_filling_gap() {
                self.log.fill_gap(&self.memory);
                break;
            }
            self.readable =
                self.readable && self.message.receive(&self.socket.file, &self.resources.closer)?;
            if !self.readable {
                break;
            }
            let mut message = std::mem::take(&mut self.message);
            self.draining = !self.handle(&mut message, context)?;
            self.message = message;
            self.plan_announcement(context.now);
            if self.draining {
                break;
            }
            self.message.clear();
        }
        Ok(())
    }

    fn take_requests(&mut self, context: &mut Context) {
        let mut budget = WORK_PER_TURN;
        for _ in 0..self.polled.len() {
            let Some(index) = (budget > 0 && self.has_room()).then(|| self.polled.pop_front()).flatten()
            else {
                return;
            };
            let mut work = 0;
            while work < WORK_PER_QUEUE
                && self.has_room()
                && let Some(more) = self.take_request(index, context)
            {
                work += more;
            }
            budget = budget.saturating_sub(work);
            let queue = &mut self.queues[usize::from(index)];
            let empty_turns = queue.empty_turns.filter(|_| work == 0).map_or(0, |turns| turns + 1);
            queue.empty_turns = Some(empty_turns);
            if let Some(ring) = queue.ring.as_ref().filter(|_| work > 0) {
                ring.decline_kicks();
            }
            if empty_turns < MAX_EMPTY_TURNS || !queue.stop_polling() {
                self.polled.push_back(index);
            }
        }
    }

    /// Returns how much work it was, if there was one.
    fn take_request(&mut self, index: u8, context: &mut Context) -> Option<usize> {
        let queue = &mut self.queues[usize::from(index)];
        let ring = queue.open_ring()?;
        let chain = &mut context.pending_requests.chain;
        let (head, status) = match ring.take(chain, &self.memory) {
            Ok(taken) => taken?,
            Err(violation) => {
                self.break_queue(index, &violation);
                return None;
            }
        };
        let (connection, memory) = (self.key, Rc::clone(&self.memory));
        let mut pending = PendingRequest { connection, queue: index, head, status, read_bytes: 0, memory };
        let decoded = blk::decode(chain, &self.terms);
        // Lost memory reads as zeroes, which can make up a request that the guest never sent.
        if memory::losses() != context.seen_losses {
            self.fail_if_memory_is_lost();
            if self.state != State::Open {
                return None;
            }
        }
        let DiskRequest { kind, offset, len } = match decoded {
            Ok(work) => work,
            Err((status, filled_bytes)) => {
                chain.for_parts(chain.readable_bytes as usize, filled_bytes as usize, |part, _| {
                    self.log.mark_span(part, &self.memory)
                });
                self.answer(&pending, status, filled_bytes);
                return Some(chain.descriptors);
            }
        };
        pending.read_bytes = if kind == Kind::Read { len as u32 } else { 0 };
        let pages = if matches!(kind, Kind::Read | Kind::Write) { len as usize / PAGE } else { 0 };
        let work = chain.descriptors + pages;
        let (owner, memory) =
            ((Front::Vhost, context.pending_requests.all.insert(pending)), context.pending_requests.lend());
        let request = Request::new(owner, self.terms.volume, kind, offset..offset + len, memory, context.now);
        self.under_way += 1;
        context.path.submit(context.now, Request { fua: self.features & blk::FLUSH == 0, ..request });
        Some(work)
    }

    /// Hanging up instead would only make the VM reconnect and offer the same request again.
    pub(super) fn break_queue(&mut self, index: u8, violation: &Violation) {
        let queue = &mut self.queues[usize::from(index)];
        queue.halted = true;
        signal(&queue.error);
        self.broken_queues += 1;
        // A guest can do this as often as it likes, so the log thins out.
        if is_logged(self.broken_queues, 1) {
            log::warn!(
                "volume {:?}: queue {index} stops until the guest resets the device: {violation}",
                self.terms.name
            );
        }
    }

    fn answer(&mut self, pending: &PendingRequest, status: Status, filled_bytes: u32) {
        let ring = self.queues[usize::from(pending.queue)].ring.as_mut();
        pending.status.write(0, &[status as u8]);
        if self.log.is_on() {
            self.log.mark_span(&pending.status.part(0, 1), &pending.memory);
        }
        ring.expect("a queue stops only when it has drained").answer(pending.head, filled_bytes + 1);
        if !self.answered.contains(&pending.queue) {
            self.answered.push(pending.queue);
        }
    }

    fn publish(&mut self) {
        for index in self.answered.drain(..) {
            self.queues[usize::from(index)].publish();
        }
    }
}

impl Drop for Connection {
    /// The VM hears of it now, however long closing the socket takes.
    fn drop(&mut self) {
        if self.state != State::HandedOver {
            let _ = rustix::net::shutdown(&self.socket.file, rustix::net::Shutdown::Both);
        }
    }
}
