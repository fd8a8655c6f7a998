//! A task's way to its files.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::channel::oneshot;
use iofair_sched::Op;

use super::waiting::{Condition, Semaphore};
use super::work::scratch;
use super::{FileRoute, Order, TaskResult, Work};
use crate::memory::{Lease, PAGE, PATTERN_BYTES, Pool, Region, Span};
use crate::request::Failure;

/// Twice the largest cluster: for one as it is stored, and decompressed.
const DECOMPRESSING_BYTES: u64 = 4 << 20;
/// Past this, tasks map memory anew each time, which is slower.
const POOL_PAGES: usize = (16 << 20) / PAGE;

/// A volume whose group is charged for tasks.
pub(crate) struct Payer {
    name: Arc<str>,
    /// Each volume has its own, so that none waits for another's caps.
    pub(super) decompressing: Semaphore,
    resources: Rc<TaskResources>,
}

impl Payer {
    pub(crate) fn new(name: Arc<str>, resources: Rc<TaskResources>) -> Self {
        Self { name, decompressing: Semaphore::new(DECOMPRESSING_BYTES), resources }
    }
}

/// What the tasks of one disk share.
pub(crate) struct TaskResources {
    pub zeroes: Span,
    pub pool: RefCell<Pool>,
    /// Series of writes that would leak clusters if they were cut short.
    commits: Cell<usize>,
    holds_commits: Cell<bool>,
    released: Condition,
}

impl TaskResources {
    pub(crate) fn new() -> std::io::Result<Self> {
        let (zeroes, pool) = (Region::anonymous(PATTERN_BYTES)?, Pool::new(POOL_PAGES)?.into());
        Ok(Self {
            zeroes,
            pool,
            commits: 0.into(),
            holds_commits: false.into(),
            released: Condition::default(),
        })
    }

    pub(crate) fn hold_commits(&self, holds: bool) {
        self.holds_commits.set(holds);
        self.released.notify();
    }

    pub(crate) fn is_committing(&self) -> bool {
        self.commits.get() > 0
    }
}

/// What one task orders its I/O through: who pays for it, and whether it is cancelled.
pub(crate) struct Io {
    pub(super) payer: Rc<Payer>,
    is_cancelled: Option<Arc<AtomicBool>>,
    /// The first order with this operation stands for the client's request under a cap in IOPS.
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

    pub(super) async fn run(&self, route: &FileRoute, work: Work) -> TaskResult {
        let counts = work.kind.op().is_some() && work.kind.op() == self.uncounted.get();
        self.uncounted.set(self.uncounted.get().filter(|_| !counts));
        let (reply, answer) = oneshot::channel();
        route.order_queue.send(Order {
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

    /// Runs writes that a pause of the disk should not cut short.
    pub(super) async fn commit(&self, writes: impl Future<Output = TaskResult>) -> TaskResult {
        let TaskResources { commits, holds_commits, released, .. } = &*self.payer.resources;
        released.until(|| !holds_commits.get()).await;
        commits.set(commits.get() + 1);
        let served = writes.await;
        commits.set(commits.get() - 1);
        served
    }

    /// Lends memory that starts on a page, once the `budget` allows. It never waits for another volume.
    pub(super) async fn with_memory<T>(
        &self,
        budget: &Semaphore,
        bytes: u64,
        action: impl AsyncFnOnce(Span) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let TaskResources { pool, zeroes, .. } = &*self.payer.resources;
        if bytes == 0 {
            return action(zeroes.part(0, 0)).await;
        }
        let lent = async {
            let buffer = pool.borrow_mut().take((bytes as usize).div_ceil(PAGE), usize::MAX);
            let memory =
                buffer.as_ref().map_or_else(|| scratch(bytes), |it| Ok(it.span.part(0, bytes as usize)))?;
            let result = action(memory).await;
            buffer.into_iter().for_each(|buffer| pool.borrow_mut().give_back(buffer));
            result
        };
        budget.with(bytes, lent).await
    }

    /// Memory to write zeroes from. It is shared, so nothing may be read into it.
    pub(super) fn zeroes(&self, len: u64) -> Vec<Span> {
        Lease::Pattern(self.payer.resources.zeroes.clone()).runs(0, len as usize).collect()
    }
}
