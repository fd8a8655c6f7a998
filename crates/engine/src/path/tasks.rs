//! Runs the backing stores' tasks on the disk's thread.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::StreamExt;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;

use super::volumes::VolumeState;
use crate::backing::{Answer, Io, OrderQueue, TaskResult, Work};
use crate::request::Request;

#[derive(Clone, Copy)]
pub(crate) enum EngineTaskKind {
    /// Grows a qcow2 image to this size. Its clients hear of that with the next layout.
    Grow(u64),
    Flush,
}

/// A task for the engine itself, which passes neither the volume's cache nor its gate.
pub(crate) struct EngineTask {
    task_kind: EngineTaskKind,
    is_cancelled: Arc<AtomicBool>,
    done: SyncSender<TaskResult>,
}

impl EngineTask {
    /// Waits for a task, which `send` takes to its volume. The task is cancelled if it has not ended in time.
    pub(crate) fn carry_out(
        task_kind: EngineTaskKind,
        patience: Duration,
        send: impl FnOnce(Self),
    ) -> io::Result<()> {
        let (is_cancelled, (done, answer)) = (Arc::<AtomicBool>::default(), sync_channel(1));
        send(Self { task_kind, is_cancelled: Arc::clone(&is_cancelled), done });
        let served = answer.recv_timeout(patience).map_err(|_| {
            is_cancelled.store(true, Ordering::Release);
            io::Error::other(format!("that has not ended in {patience:?}; check its disk and caps"))
        });
        served?.map(drop).map_err(io::Error::other)
    }
}

pub(super) struct Tasks {
    /// A client's task ends with its job's key and answer, and the engine's own with `None`.
    running: FuturesUnordered<LocalBoxFuture<'static, Option<(usize, Answer)>>>,
    waker: Waker,
}

impl Tasks {
    pub(super) fn new(order_queue: &Arc<OrderQueue>) -> Self {
        Self { running: FuturesUnordered::new(), waker: Arc::clone(order_queue).into() }
    }

    /// Returns the flag that cancels it.
    pub(super) fn serve(&mut self, job: usize, request: &Request, volume: &VolumeState) -> Arc<AtomicBool> {
        let (is_cancelled, backing, work) =
            (Arc::<AtomicBool>::default(), Rc::clone(&volume.backing), Work::of(request));
        let io = Io::new(Rc::clone(&volume.payer), request.kind.op(), Some(Arc::clone(&is_cancelled)));
        let flushes = request.fua && request.kind.changes_data();
        self.add(async move {
            let mut served = backing.serve(&io, work).await;
            if flushes && served.is_ok() {
                served = backing.serve(&io, Work::flush()).await;
            }
            Some((job, (served, io.disk_time())))
        });
        is_cancelled
    }

    pub(super) fn run(
        &mut self,
        volume: &VolumeState,
        EngineTask { task_kind, is_cancelled, done }: EngineTask,
    ) {
        let (store, io) =
            (Rc::clone(&volume.store), Io::new(Rc::clone(&volume.payer), None, Some(is_cancelled)));
        self.add(async move {
            let _ = done.send(match task_kind {
                EngineTaskKind::Grow(size) => store.grow(&io, size).await,
                EngineTaskKind::Flush => store.serve(&io, Work::flush()).await,
            });
            None
        });
    }

    /// Runs them until one ends with a job, or all wait.
    pub(super) fn pop_ended(&mut self) -> Option<(usize, Answer)> {
        loop {
            match self.running.poll_next_unpin(&mut Context::from_waker(&self.waker)) {
                Poll::Ready(Some(None)) => {}
                Poll::Ready(Some(ended)) => return ended,
                _ => return None,
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    fn add(&mut self, task: impl Future<Output = Option<(usize, Answer)>> + 'static) {
        self.running.push(Box::pin(task));
        self.waker.wake_by_ref();
    }
}
