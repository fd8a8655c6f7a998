//! The thread that has a chain's tables. It starts with the first call, and takes one at a time.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use futures::channel::oneshot;
use iofair_disk::Image;

use super::tables::Tables;
use crate::backing::waiting::Semaphore;
use crate::backing::work::scratch;
use crate::backing::{FileRoute, Order, Work};
use crate::logging::is_logged;
use crate::request::{Failure, Kind};

type Call = Box<dyn FnOnce(&mut Tables) + Send>;

/// Whether the thread is computing. Tests wait until it is not, so that a seed decides all that happens.
#[derive(Clone, Default)]
struct Computing(Arc<AtomicBool>);

impl Computing {
    fn begin(&self, wake: impl FnOnce()) {
        self.0.store(true, Ordering::Release);
        wake();
        while cfg!(test) && self.0.load(Ordering::Acquire) {
            thread::yield_now();
        }
    }

    fn end(&self) {
        self.0.store(false, Ordering::Release);
    }
}

/// The thread's way to one file.
pub(super) struct Reader {
    route: FileRoute,
    payer: Arc<str>,
    computing: Computing,
}

impl Reader {
    pub(super) fn read(&self, range: Range<u64>) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        if range.is_empty() {
            return Ok(bytes);
        }
        let (memory, (reply, answer), computing) =
            (scratch(range.end - range.start)?, sync_channel(1), self.computing.clone());
        let reader = thread::current().id();
        self.route.order_queue.send(Order {
            file: self.route.file.clone(),
            payer: Arc::clone(&self.payer),
            work: Work::transfer(Kind::Read, range.start, memory.clone()),
            counts: false,
            is_cancelled: None,
            reply: Box::new(move |(served, _)| match thread::current().id() == reader {
                // A closed queue answers at once.
                true => _ = reply.send(served),
                false => computing.begin(|| _ = reply.send(served)),
            }),
        });
        let served = answer.try_recv().or_else(|_| {
            self.computing.end();
            answer.recv()
        });
        served.map_err(|_| Failure::Cancelled)??;
        memory.read_to_vec(&mut bytes);
        Ok(bytes)
    }
}

pub(super) struct TableThread {
    volume: Arc<str>,
    tables: Arc<Mutex<Tables>>,
    /// It holds one call, and what was told since the last.
    calls: RefCell<Option<Sender<Call>>>,
    /// Lets one call at a time go to the thread.
    calling: Semaphore,
    computing: Computing,
    pub errors: Cell<u64>,
}

impl TableThread {
    pub(super) fn new(payer: &Arc<str>, image: &Image, routes: &[FileRoute]) -> Self {
        let (calling, (calls, errors, computing)) = (Semaphore::new(1), <(_, _, Computing)>::default());
        let reader = |route: &FileRoute| Reader {
            route: route.clone(),
            payer: Arc::clone(payer),
            computing: computing.clone(),
        };
        let tables = Arc::new(Mutex::new(Tables::new(image, routes.iter().map(reader).collect())));
        Self { volume: Arc::clone(payer), tables, calls, calling, computing, errors }
    }

    pub(super) async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Tables) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let ((reply, answer), computing) = (oneshot::channel(), self.computing.clone());
        let call: Call = Box::new(move |tables| {
            let result = call(tables);
            let _ = reply.send(tables.tidy().map_or(Ok(result), Err));
            computing.end();
        });
        let calls = self.start().map_err(|error| self.complain(&format!("gets no thread: {error}")))?;
        let answered = async {
            self.computing.begin(|| _ = calls.send(call));
            answer.await
        };
        self.calling
            .with(1, answered)
            .await
            .map_err(|_| Failure::Io)??
            .map_err(|error| self.complain(&error.to_string()))
    }

    /// Does not wait. The call must read nothing, and is dropped if the thread has not started.
    pub(super) fn tell(&self, call: impl FnOnce(&mut Tables) + Send + 'static) {
        self.calls.borrow().as_ref().map(|calls| calls.send(Box::new(call)));
    }

    fn start(&self) -> io::Result<Sender<Call>> {
        if let Some(calls) = &*self.calls.borrow() {
            return Ok(calls.clone());
        }
        let ((calls, queue), tables) = (channel::<Call>(), Arc::clone(&self.tables));
        thread::Builder::new().name("iofair-qcow2".into()).spawn(move || {
            let mut tables = tables.lock().unwrap_or_else(PoisonError::into_inner);
            queue.into_iter().for_each(|call| call(&mut tables));
        })?;
        Ok(self.calls.borrow_mut().insert(calls).clone())
    }

    fn complain(&self, problem: &str) -> Failure {
        let errors = self.errors.get() + 1;
        self.errors.set(errors);
        // A damaged table fails every request, so the log thins out.
        if is_logged(errors, 1) {
            log::error!(
                "volume {:?}: its qcow2 image or a base of it: {problem} (error {errors})",
                self.volume
            );
        }
        Failure::Io
    }
}
