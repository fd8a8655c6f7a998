//! A task's way to its files.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::channel::oneshot;
use iofair_sched::Op;

use super::waiting::{Room, Signal};
use super::{Order, Route, Served, Work};
use crate::memory::{Lease, Span};
use crate::request::Failure;

/// Twice the largest cluster: for one as it is stored, and unpacked.
const UNPACKING_BYTES: u64 = 4 << 20;

/// A volume whose group is charged for tasks.
pub(crate) struct Payer {
    name: Arc<str>,
    /// Each has its own, so that none waits for another's caps.
    pub(super) unpacking: Room,
    zeroes: Span,
    commits: Rc<Commits>,
}

impl Payer {
    pub(crate) fn new(name: Arc<str>, zeroes: Span, commits: Rc<Commits>) -> Self {
        Self { name, unpacking: Room::new(UNPACKING_BYTES), zeroes, commits }
    }
}

/// The series of writes on one disk that would leak clusters if they were cut short.
#[derive(Default)]
pub(crate) struct Commits {
    under_way: Cell<usize>,
    are_held: Cell<bool>,
    released: Signal,
}

impl Commits {
    pub(crate) fn hold(&self, are_held: bool) {
        self.are_held.set(are_held);
        self.released.notify();
    }

    pub(crate) fn are_under_way(&self) -> bool {
        self.under_way.get() > 0
    }
}

pub(crate) struct Io {
    pub(super) payer: Rc<Payer>,
    is_cancelled: Option<Arc<AtomicBool>>,
    /// The first order with this stands for the client's request.
    uncounted: Cell<Option<Op>>,
    disk_time: Cell<Duration>,
}

impl Io {
    pub(crate) fn new(payer: Rc<Payer>, op: Option<Op>, is_cancelled: Option<Arc<AtomicBool>>) -> Self {
        Self { payer, is_cancelled, uncounted: op.into(), disk_time: Cell::default() }
    }

    /// Summed over its orders.
    pub(crate) fn disk_time(&self) -> Duration {
        self.disk_time.get()
    }

    /// For what serves other requests too, and so does not end with this one.
    pub(super) fn shared(&self) -> Self {
        Self::new(Rc::clone(&self.payer), None, None)
    }

    /// For what goes before a request's own transfer, and is cancelled with it.
    pub(super) fn uncounted(&self) -> Self {
        Self::new(Rc::clone(&self.payer), None, self.is_cancelled.clone())
    }

    /// For another task to order with on this one's behalf, until it is [taken back](Self::take_back).
    pub(super) fn lend(&self) -> Self {
        Self::new(Rc::clone(&self.payer), self.uncounted.take(), self.is_cancelled.clone())
    }

    pub(super) fn take_back(&self, lent: &Self) {
        self.uncounted.set(self.uncounted.get().or(lent.uncounted.get()));
        self.disk_time.set(self.disk_time.get() + lent.disk_time.get());
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.is_cancelled.as_ref().is_some_and(|it| it.load(Ordering::Acquire))
    }

    pub(super) async fn run(&self, route: &Route, work: Work) -> Served {
        let counts = work.kind.op().is_some() && work.kind.op() == self.uncounted.get();
        self.uncounted.set(self.uncounted.get().filter(|_| !counts));
        let (reply, answer) = oneshot::channel();
        route.inbox.send(Order {
            file: route.file.clone(),
            payer: Arc::clone(&self.payer.name),
            work,
            counts,
            is_cancelled: self.is_cancelled.clone(),
            reply: Box::new(|answer| _ = reply.send(answer)),
        });
        let (served, time) = answer.await.map_err(|_| Failure::Cancelled)?;
        self.disk_time.set(self.disk_time.get() + time);
        served
    }

    pub(super) async fn commit(&self, writes: impl Future<Output = Served>) -> Served {
        let Commits { under_way, are_held, released } = &*self.payer.commits;
        released.until(|| !are_held.get()).await;
        under_way.set(under_way.get() + 1);
        let served = writes.await;
        under_way.set(under_way.get() - 1);
        served
    }

    /// Only to be written.
    pub(super) fn zeroes(&self, len: u64) -> Vec<Span> {
        Lease::Pattern(self.payer.zeroes.clone()).runs(0, len as usize).collect()
    }
}
