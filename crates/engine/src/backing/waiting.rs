//! How the tasks of one thread wait for each other.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::task::{Poll, Waker};

#[derive(Default)]
pub(super) struct Signal(RefCell<Vec<Waker>>);

impl Signal {
    /// Asks again after each [`notify`](Self::notify).
    pub(super) async fn until(&self, holds: impl Fn() -> bool) {
        poll_fn(|context| {
            if holds() {
                return Poll::Ready(());
            }
            self.0.borrow_mut().push(context.waker().clone());
            Poll::Pending
        })
        .await;
    }

    pub(super) fn notify(&self) {
        self.0.take().into_iter().for_each(Waker::wake);
    }
}

/// A bound on the memory that tasks may hold.
pub(super) struct Room {
    free_bytes: Cell<u64>,
    freed: Signal,
}

impl Room {
    pub(super) fn new(bytes: u64) -> Self {
        Self { free_bytes: bytes.into(), freed: Signal::default() }
    }

    /// Does something once `bytes` are free, which must be no more than it has in all.
    pub(super) async fn with<T>(&self, bytes: u64, action: impl Future<Output = T>) -> T {
        self.freed.until(|| self.free_bytes.get() >= bytes).await;
        self.free_bytes.set(self.free_bytes.get() - bytes);
        let result = action.await;
        self.free_bytes.set(self.free_bytes.get() + bytes);
        self.freed.notify();
        result
    }
}

/// Those that can go on in this turn do so first.
pub(super) async fn let_others_run() {
    let mut has_waited = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
