//! The way to the disks' threads, for those who must not wait while the layout is being changed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use iofair_sched::{Fair, Schedule};

use crate::client::{Client, Host, TicketGuard};
use crate::mailbox::Mailbox;
use crate::message::{Callback, DiskContact, Message};
use crate::trace::Tracer;
use crate::wait_timer::{WaitAlarm, WaitTimer};
use crate::{DiskStats, Trace};

/// By disk: what its scheduler saves.
pub type Learned = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
struct State {
    contacts: Vec<DiskContact>,
    volumes: BTreeMap<String, Mailbox<Message>>,
    /// The number of the layout in force.
    number: u64,
    /// Clients of a later layout, with its number. The host bounds them.
    waiting: Vec<(u64, Client)>,
    tracer: Option<Tracer>,
}

/// Shared by the [`Engine`](crate::Engine), which keeps it up to date, and the threads that pass it clients and questions.
pub struct Disks {
    state: Mutex<State>,
    pub(crate) host: Arc<dyn Host>,
    pub alarm: Arc<WaitAlarm>,
    /// For the thread that changes the layout.
    pub wait_timer: Arc<WaitTimer>,
}

impl Disks {
    pub fn new(host: Arc<dyn Host>) -> io::Result<Arc<Self>> {
        let alarm = Arc::new(WaitAlarm::new()?);
        Ok(Arc::new(Self { state: Mutex::default(), host, wait_timer: WaitTimer::new(&alarm), alarm }))
    }

    /// Serves a client, once the layout with the number `since` or a later one is in force.
    pub fn adopt(&self, since: u64, client: Client) {
        let mut state = self.lock();
        if since > state.number {
            return state.waiting.push((since, client));
        }
        let mailbox = state.volumes.get(&client.ticket.volume).cloned();
        drop(state);
        let ticket_guard = TicketGuard::new(client.ticket, Some(Arc::clone(&self.host)));
        if let Some(mailbox) = mailbox {
            mailbox.send(Message::Adopt(client.connection, ticket_guard, None));
        }
    }

    /// Gives the clients with these tickets a moment to get their answers, and cuts them off.
    pub fn evict(&self, ids: BTreeSet<u64>) {
        let barred: Vec<_> =
            self.lock().waiting.extract_if(.., |(_, it)| ids.contains(&it.ticket.id)).collect();
        barred.iter().for_each(|(_, client)| self.host.on_closed(client.ticket.id));
        self.contacts().iter().for_each(|contact| contact.mailbox.send(Message::Evict(ids.clone())));
    }

    /// `None` if a disk's thread has not answered in time.
    pub fn stats(&self, patience: Duration) -> Option<Vec<DiskStats>> {
        self.ask_all(Message::Stats, patience).into_iter().collect()
    }

    /// Leaves out a disk of which nothing is known, and one whose thread has not answered in time.
    pub fn learned(&self, patience: Duration) -> Learned {
        let nothing = Fair::new().save();
        self.ask_all(Message::Learned, patience)
            .into_iter()
            .flatten()
            .filter(|(_, it)| *it != nothing)
            .collect()
    }

    /// Calls back once the disks have finished all the commands that they hold now, unless the layout changes first.
    pub fn await_commands(&self, then: impl FnOnce() + Send + Sync + 'static) {
        let callback = Callback::new(then);
        self.contacts()
            .iter()
            .for_each(|contact| contact.mailbox.send(Message::AwaitCommands(callback.clone())));
        callback.release();
    }

    /// Records every request from now on, in place of any earlier trace.
    pub fn start_trace(&self) -> Trace {
        let (tracer, trace) = Tracer::new();
        self.lock().tracer = Some(tracer.clone());
        self.contacts().iter().for_each(|contact| contact.mailbox.send(Message::Trace(tracer.clone())));
        trace
    }

    /// The longest that a thread has now waited for a disk with no answer, if any is waiting.
    pub fn longest_wait(&self) -> Option<Duration> {
        self.lock()
            .contacts
            .iter()
            .map(|contact| &contact.wait_timer)
            .chain([&self.wait_timer])
            .filter_map(|it| it.waited())
            .max()
    }

    pub(crate) fn set_contacts(&self, contacts: Vec<DiskContact>) {
        self.lock().contacts = contacts.clone();
        let tracer = self.lock().tracer.clone();
        tracer.iter().for_each(|it| {
            contacts.iter().for_each(|contact| contact.mailbox.send(Message::Trace(it.clone())))
        });
    }

    /// The clients of these volumes wait from now on, or are turned away.
    pub(crate) fn withdraw<'a>(&self, volumes: impl Iterator<Item = &'a String>) {
        let mut state = self.lock();
        volumes.for_each(|name| drop(state.volumes.remove(name)));
    }

    /// Sends clients to these mailboxes from now on, as the layout with this number has come into force.
    pub(crate) fn route(&self, number: u64, volumes: BTreeMap<String, Mailbox<Message>>) {
        self.lock().volumes = volumes;
        // New clients keep waiting meanwhile, since one may have come in place of a client that has hung up.
        loop {
            let mut state = self.lock();
            let due: Vec<_> = state.waiting.extract_if(.., |(since, _)| *since <= number).collect();
            if due.is_empty() {
                state.number = number;
                return;
            }
            drop(state);
            due.into_iter().for_each(|(_, client)| self.adopt(0, client));
        }
    }

    pub(crate) fn take_waiting(&self) -> Vec<(u64, Client)> {
        std::mem::take(&mut self.lock().waiting)
    }

    fn ask_all<A>(&self, question: fn(SyncSender<A>) -> Message, patience: Duration) -> Vec<Option<A>> {
        let deadline = Instant::now() + patience;
        let answers: Vec<_> =
            self.contacts().iter().map(|contact| contact.mailbox.try_ask(question)).collect();
        let left = || deadline.saturating_duration_since(Instant::now());
        answers.iter().map(|answer| answer.recv_timeout(left()).ok()).collect()
    }

    fn contacts(&self) -> Vec<DiskContact> {
        self.lock().contacts.clone()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
