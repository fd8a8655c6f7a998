//! The way for a backing store's orders to the disk that has their file, from any thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Wake;
use std::thread::{self, ThreadId};
use std::time::Duration;

use super::{TaskResult, Work};
use crate::mailbox::Bell;
use crate::request::Failure;

/// A volume's name, and the index among its files.
pub(crate) type FileName = (Arc<str>, usize);

/// An order's result, and its time on the disk.
pub(crate) type Answer = (TaskResult, Duration);

/// A backing store's request to one of its files.
pub(crate) struct Order {
    pub file: FileName,
    /// The volume whose group is charged.
    pub payer: Arc<str>,
    pub work: Work,
    /// A cap in IOPS counts it, as it stands for a client's request.
    pub counts: bool,
    pub is_cancelled: Option<Arc<AtomicBool>>,
    pub reply: Box<dyn FnOnce(Answer) + Send>,
}

/// A file, and the queue of the disk that has it.
#[derive(Clone)]
pub(crate) struct FileRoute {
    pub file: FileName,
    pub order_queue: Arc<OrderQueue>,
}

/// Each disk has one. The tasks that fill it are bounded by their front ends, and so is the number of each one's orders.
pub(crate) struct OrderQueue {
    /// `None` once it is closed.
    orders: Mutex<Option<Vec<Order>>>,
    /// There may be an order, a cancellation, or a task that can go on.
    is_notified: AtomicBool,
    has_cancellations: AtomicBool,
    owner: ThreadId,
    bell: Bell,
}

impl OrderQueue {
    /// For the calling thread, which waits on `bell`.
    pub(crate) fn new(bell: Bell) -> Arc<Self> {
        let (orders, owner) = (Mutex::new(Some(Vec::new())), thread::current().id());
        Arc::new(Self { orders, is_notified: false.into(), has_cancellations: false.into(), owner, bell })
    }

    pub(super) fn send(&self, order: Order) {
        let mut orders = self.lock();
        let Some(list) = orders.as_mut() else {
            drop(orders);
            return order.fail(Failure::Cancelled);
        };
        list.push(order);
        self.notify();
    }

    pub(crate) fn take(&self) -> Vec<Order> {
        self.lock().as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Cancels the orders that wait here, and all later ones.
    pub(crate) fn close(&self) {
        let orders = self.lock().take();
        orders.into_iter().flatten().for_each(|order| order.fail(Failure::Cancelled));
    }

    pub(crate) fn notify(&self) {
        if !self.is_notified.swap(true, Ordering::AcqRel) && thread::current().id() != self.owner {
            self.bell.ring();
        }
    }

    pub(crate) fn is_notified(&self) -> bool {
        self.is_notified.load(Ordering::Acquire)
    }

    /// Clears the notification, and returns whether there was one.
    pub(crate) fn take_notified(&self) -> bool {
        self.is_notified() && self.is_notified.swap(false, Ordering::AcqRel)
    }

    /// Some orders that it has had may be cancelled now.
    pub(crate) fn note_cancellations(&self) {
        self.has_cancellations.store(true, Ordering::Release);
        self.notify();
    }

    pub(crate) fn take_cancellations(&self) -> bool {
        self.has_cancellations.swap(false, Ordering::AcqRel)
    }

    fn lock(&self) -> MutexGuard<'_, Option<Vec<Order>>> {
        self.orders.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Wake for OrderQueue {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}

impl Order {
    pub(crate) fn fail(self, failure: Failure) {
        (self.reply)((Err(failure), Duration::ZERO));
    }
}
