//! How the tasks of one thread wait for each other.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Poll, Waker};

use futures::channel::oneshot;

#[derive(Default)]
pub(super) struct Condition(RefCell<Vec<Waker>>);

impl Condition {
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

/// Lets tasks hold so much of something at once, in the order of their coming.
pub(super) struct Semaphore {
    free: Cell<u64>,
    waiting: RefCell<VecDeque<(u64, oneshot::Sender<()>)>>,
}

impl Semaphore {
    pub(super) fn new(amount: u64) -> Self {
        Self { free: amount.into(), waiting: RefCell::default() }
    }

    /// Does something once `amount` is free, which must be no more than it has in all.
    pub(super) async fn with<T>(&self, amount: u64, action: impl Future<Output = T>) -> T {
        let (admit, admitted) = oneshot::channel();
        self.waiting.borrow_mut().push_back((amount, admit));
        self.admit();
        let _ = admitted.await;
        let result = action.await;
        self.free.set(self.free.get() + amount);
        self.admit();
        result
    }

    fn admit(&self) {
        let mut waiting = self.waiting.borrow_mut();
        while waiting.front().is_some_and(|(amount, _)| *amount <= self.free.get())
            && let Some((amount, admit)) = waiting.pop_front()
        {
            self.free.set(self.free.get() - amount);
            let _ = admit.send(());
        }
    }
}

/// Lets the tasks that can go on in this turn do so first.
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
