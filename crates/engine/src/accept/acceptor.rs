//! The thread that accepts clients and takes them through the handshake.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with, sockopt};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::catalog::{Catalog, Permit};
use super::fence;
use super::handshake::{HandshakeStep, ParkedHandshake, PendingClient};
use super::owners::Owners;
use super::relay::Relay;
use super::vm_socket::{VmSocket, VmSockets};
use crate::logging::is_logged;
use crate::mailbox::{Bell, Mailbox};

/// One more than this many ends the oldest, so that silent clients cannot keep others out.
const MAX_HANDSHAKES: usize = 1024;
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);
/// Accepting stops for this long when it fails, as it does when descriptors run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// A client that waits for its volume asks again this often.
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// Silence after which TCP checks that the client's machine is still there.
const KEEPALIVE_TIME: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ListenerId(u64);

enum Message {
    Listen(ListenerId, OwnedFd),
    Unlisten(ListenerId, SyncSender<()>),
    ServeVms(Vec<(String, Arc<VmSocket>)>),
    Suspend(SyncSender<Vec<ParkedHandshake>>),
    Resume(Vec<ParkedHandshake>),
    Stop,
}

/// Dropping it closes the listeners and ends the handshakes under way.
pub struct Acceptor {
    mailbox: Mailbox<Message>,
    thread: Option<JoinHandle<()>>,
    next_id: AtomicU64,
}

impl Acceptor {
    pub fn start(catalog: Arc<Catalog>) -> io::Result<Self> {
        let bell = Bell::new()?;
        let (mailbox, messages) = Mailbox::new(bell.clone());
        fence::start(&catalog)?;
        let state = AcceptLoop {
            owners: Owners::start(bell.clone())?,
            next_retry: Instant::now(),
            catalog,
            listeners: BTreeMap::new(),
            vms: VmSockets::new()?,
            pending: VecDeque::new(),
            paused_until: None,
            is_suspended: false,
            relay: None,
            tls_failures: 0,
        };
        let thread =
            thread::Builder::new().name("iofair-accept".into()).spawn(move || state.run(&bell, &messages))?;
        Ok(Self { mailbox, thread: Some(thread), next_id: AtomicU64::new(0) })
    }

    /// Accepts NBD clients from a listening socket.
    pub fn listen(&self, listener: OwnedFd) -> ListenerId {
        // This cannot fail on an open socket.
        let _ = rustix::io::ioctl_fionbio(&listener, true);
        let id = ListenerId(self.next_id.fetch_add(1, Ordering::Relaxed));
        self.mailbox.send(Message::Listen(id, listener));
        id
    }

    /// Returns once the socket is closed. Its clients stay.
    pub fn unlisten(&self, id: ListenerId) {
        let _ = self.mailbox.ask(|closed| Message::Unlisten(id, closed)).recv();
    }

    /// Accepts VMs for these volumes. On the sockets that it had before, they wait from now on.
    pub fn serve_vms(&self, sockets: Vec<(String, Arc<VmSocket>)>) {
        self.mailbox.send(Message::ServeVms(sockets));
    }

    /// Lets nobody in until [`resume`](Self::resume), and gives up the handshakes under way.
    pub fn suspend(&self) -> Vec<ParkedHandshake> {
        self.mailbox.ask(Message::Suspend).recv().unwrap_or_default()
    }

    pub fn resume(&self, handshakes: Vec<ParkedHandshake>) {
        self.mailbox.send(Message::Resume(handshakes));
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.mailbox.send(Message::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct AcceptLoop {
    catalog: Arc<Catalog>,
    listeners: BTreeMap<ListenerId, OwnedFd>,
    vms: VmSockets,
    owners: Owners,
    next_retry: Instant,
    /// Oldest first.
    pending: VecDeque<PendingClient>,
    /// Set from a failure to accept until the next success.
    paused_until: Option<Instant>,
    is_suspended: bool,
    /// Started for the first TLS client.
    relay: Option<Relay>,
    tls_failures: u64,
}

impl AcceptLoop {
    fn run(mut self, bell: &Bell, messages: &Receiver<Message>) {
        // This thread and the relay's read what strangers send.
        let none = CapabilitySet::empty();
        let _ =
            set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none });
        loop {
            let ready = self.wait(bell);
            let now = Instant::now();
            let retries = bell.silence() || now >= self.next_retry;
            if retries {
                self.next_retry = now + RETRY_PAUSE;
                self.vms.retry(&self.catalog);
            }
            for (mut client, ready) in std::mem::take(&mut self.pending).into_iter().zip(ready) {
                let step = match (client.is_waiting(), ready) {
                    (false, true) => client.advance(&self.catalog),
                    // It has hung up.
                    (true, true) => HandshakeStep::Close,
                    (true, false) if retries => client.retry(&self.catalog, &self.owners),
                    (_, false) => HandshakeStep::Wait,
                };
                match step {
                    HandshakeStep::Transmit(session, permit) => match self.plain_socket(client, &permit) {
                        Ok(socket) => permit.pass_on(socket, session),
                        Err(error) => log::warn!("cannot take on a TLS client: {error}"),
                    },
                    HandshakeStep::Wait if now < client.deadline => self.pending.push_back(client),
                    HandshakeStep::TlsFailed(error) => self.note_tls_failure(&client, &error),
                    HandshakeStep::Close | HandshakeStep::Wait => {}
                }
            }
            for message in messages.try_iter() {
                match message {
                    Message::Listen(id, socket) => drop(self.listeners.insert(id, socket)),
                    Message::Unlisten(id, closed) => {
                        self.listeners.remove(&id);
                        let _ = closed.send(());
                    }
                    Message::ServeVms(sockets) => self.vms.replace(sockets),
                    Message::Suspend(answer) => {
                        self.is_suspended = true;
                        let parked = self.pending.drain(..).filter_map(PendingClient::park);
                        let _ = answer.send(parked.chain(self.vms.park()).collect());
                    }
                    Message::Resume(handshakes) => {
                        self.is_suspended = false;
                        for parked in handshakes {
                            match parked.into_vm() {
                                Ok((volume, socket)) => self.vms.add_client(volume, socket, &self.catalog),
                                Err(parked) => self.pending.extend(PendingClient::resume(
                                    parked,
                                    &self.catalog,
                                    now + HANDSHAKE_TIME,
                                )),
                            }
                        }
                    }
                    Message::Stop => return,
                }
            }
            if !self.is_suspended {
                self.accept(now);
            }
        }
    }

    /// Where the disk's thread can speak to the client in the clear.
    fn plain_socket(&mut self, client: PendingClient, permit: &Permit) -> io::Result<OwnedFd> {
        let Some(tunnel) = client.tunnel else { return Ok(client.socket) };
        let relay = self.relay.take().map_or_else(Relay::start, Ok)?;
        self.relay.insert(relay).take_on(client.socket, *tunnel, permit.tls_slot.clone()).inspect(tune)
    }

    /// Anyone can cause these, so the log thins out.
    fn note_tls_failure(&mut self, client: &PendingClient, error: &io::Error) {
        self.tls_failures += 1;
        if is_logged(self.tls_failures, 16) {
            log::warn!("refused {}: TLS failed: {error} (failure {})", client.describe(), self.tls_failures);
        }
    }

    /// Says for each pending client whether its socket is ready.
    fn wait(&self, bell: &Bell) -> Vec<bool> {
        let now = Instant::now();
        let pause = self.paused_until.filter(|&until| until > now);
        let mut polled: Vec<_> =
            self.pending.iter().map(|client| PollFd::new(&client.socket, client.events())).collect();
        polled.push(PollFd::new(bell, PollFlags::IN));
        if pause.is_none() && !self.is_suspended {
            polled.push(PollFd::new(&self.vms, PollFlags::IN));
            polled.extend(self.listeners.values().map(|socket| PollFd::new(socket, PollFlags::IN)));
        }
        let retry = (self.vms.has_waiting() || self.pending.iter().any(PendingClient::is_waiting))
            .then_some(self.next_retry);
        let deadline =
            [self.pending.front().map(|client| client.deadline), pause, retry].into_iter().flatten().min();
        let timeout = deadline.and_then(|deadline| Timespec::try_from(deadline.duration_since(now)).ok());
        // After an interruption nothing is marked ready, and the caller comes back.
        let _ = poll(&mut polled, timeout.as_ref());
        polled.iter().map(|entry| !entry.revents().is_empty()).collect()
    }

    fn accept(&mut self, now: Instant) {
        let mut outcomes = self.vms.accept(&self.catalog);
        for listener in self.listeners.values() {
            outcomes.push(accept_with(listener, SocketFlags::CLOEXEC).map(|socket| {
                tune(&socket);
                if self.pending.len() >= MAX_HANDSHAKES {
                    self.pending.pop_front();
                }
                self.pending.push_back(PendingClient::new(socket, self.catalog.tls(), now + HANDSHAKE_TIME));
            }));
        }
        for outcome in outcomes {
            match outcome {
                Ok(()) => self.paused_until = None,
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
                Err(errno) => {
                    if self.paused_until.replace(now + ACCEPT_PAUSE).is_none() {
                        log::warn!("cannot accept clients for now: {errno}");
                    }
                }
            }
        }
    }
}

/// None of this is needed for correct service, so failures are passed over.
fn tune(socket: &OwnedFd) {
    if sockopt::set_tcp_nodelay(socket, true).is_ok() {
        let _ = sockopt::set_socket_keepalive(socket, true);
        let _ = sockopt::set_tcp_keepidle(socket, KEEPALIVE_TIME);
    } else {
        // Unlike TCP, a Unix socket does not grow its buffer to suit large replies.
        let _ = sockopt::set_socket_send_buffer_size(socket, 1 << 20);
    }
}
