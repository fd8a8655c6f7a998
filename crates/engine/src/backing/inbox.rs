//! The way for a backing store's orders to the disk that has their file, from any thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Wake;
use std::thread::{self, ThreadId};
use std::time::Duration;

use super::{Served, Work};
use crate::mailbox::Bell;
use crate::request::Failure;

/// A volume's name, and the index among its files.
pub(crate) type FileName = (Arc<str>, usize);

/// With the time on the disk.
pub(crate) type Answer = (Served, Duration);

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

#[derive(Clone)]
pub(crate) struct Route {
    pub file: FileName,
    pub inbox: Arc<Inbox>,
}

/// One disk's. The tasks that fill it are bounded by their front ends, and so is the number of each one's orders.
pub(crate) struct Inbox {
    /// `None` once it is closed.
    orders: Mutex<Option<Vec<Order>>>,
    /// There may be an order, a cancellation, or a task that can go on.
    is_stirred: AtomicBool,
    has_cancellations: AtomicBool,
    owner: ThreadId,
    bell: Bell,
}

impl Inbox {
    /// For the calling thread, which waits on `bell`.
    pub(crate) fn new(bell: Bell) -> Arc<Self> {
        let (orders, owner) = (Mutex::new(Some(Vec::new())), thread::current().id());
        Arc::new(Self { orders, is_stirred: false.into(), has_cancellations: false.into(), owner, bell })
    }

    pub(super) fn send(&self, order: Order) {
        let mut orders = self.lock();
        let Some(list) = orders.as_mut() else {
            drop(orders);
            return order.fail(Failure::Cancelled);
        };
        list.push(order);
        self.stir();
    }

    pub(crate) fn take(&self) -> Vec<Order> {
        self.lock().as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Cancels the orders that wait here, and all later ones.
    pub(crate) fn close(&self) {
        let orders = self.lock().take();
        orders.into_iter().flatten().for_each(|order| order.fail(Failure::Cancelled));
    }

    pub(crate) fn stir(&self) {
        if !self.is_stirred.swap(true, Ordering::AcqRel) && thread::current().id() != self.owner {
            self.bell.ring();
        }
    }

    pub(crate) fn is_stirred(&self) -> bool {
        self.is_stirred.load(Ordering::Acquire)
    }

    /// Returns whether it was stirred.
    pub(crate) fn calm(&self) -> bool {
        self.is_stirred() && self.is_stirred.swap(false, Ordering::AcqRel)
    }

    /// Some orders that it has had may be cancelled now.
    pub(crate) fn note_cancellations(&self) {
        self.has_cancellations.store(true, Ordering::Release);
        self.stir();
    }

    pub(crate) fn take_cancellations(&self) -> bool {
        self.has_cancellations.swap(false, Ordering::AcqRel)
    }

    fn lock(&self) -> MutexGuard<'_, Option<Vec<Order>>> {
        self.orders.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Wake for Inbox {
    fn wake(self: Arc<Self>) {
        self.stir();
    }
}

impl Order {
    pub(crate) fn fail(self, failure: Failure) {
        (self.reply)((Err(failure), Duration::ZERO));
    }
}
