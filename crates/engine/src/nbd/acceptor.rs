//! The thread that accepts clients and takes them through the handshake.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with, sockopt};

use super::catalog::{Catalog, Permit};
use super::guest::{Guest, Step};
use super::relay::Relay;
use crate::mailbox::{Bell, Mailbox};

/// One more than this many ends the oldest, so that silent clients cannot keep others out.
const MAX_HANDSHAKES: usize = 1024;
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);
/// Accepting stops for this long when it fails, as it does when descriptors run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Silence after which TCP checks that the client's machine is still there.
const KEEPALIVE_TIME: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ListenerId(u64);

enum Order {
    Listen(ListenerId, OwnedFd),
    Unlisten(ListenerId, SyncSender<()>),
    Stop,
}

/// Dropping it closes the listeners and ends the handshakes under way.
pub(crate) struct Acceptor {
    mailbox: Mailbox<Order>,
    thread: Option<JoinHandle<()>>,
    next_id: u64,
}

impl Acceptor {
    pub(crate) fn start(catalog: Arc<Catalog>) -> io::Result<Self> {
        let bell = Bell::new()?;
        let (mailbox, orders) = Mailbox::new(bell.clone());
        let (listeners, guests) = Default::default();
        let lobby = Lobby { catalog, listeners, guests, paused_until: None, relay: None, tls_failures: 0 };
        let thread =
            thread::Builder::new().name("iofair-accept".into()).spawn(move || lobby.run(&bell, &orders))?;
        Ok(Self { mailbox, thread: Some(thread), next_id: 0 })
    }

    pub(crate) fn listen(&mut self, listener: Listener) -> ListenerId {
        let socket = match listener {
            Listener::Unix(listener) => OwnedFd::from(listener),
            Listener::Tcp(listener) => OwnedFd::from(listener),
        };
        // This cannot fail on an open socket.
        let _ = rustix::io::ioctl_fionbio(&socket, true);
        self.next_id += 1;
        self.mailbox.send(Order::Listen(ListenerId(self.next_id), socket));
        ListenerId(self.next_id)
    }

    /// Returns once the socket is closed.
    pub(crate) fn unlisten(&self, id: ListenerId) {
        let _ = self.mailbox.ask(|closed| Order::Unlisten(id, closed)).recv();
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.mailbox.send(Order::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Lobby {
    catalog: Arc<Catalog>,
    listeners: BTreeMap<ListenerId, OwnedFd>,
    /// Oldest first.
    guests: VecDeque<Guest>,
    /// Set from a failure to accept until the next success.
    paused_until: Option<Instant>,
    /// Started for the first TLS client.
    relay: Option<Relay>,
    tls_failures: u64,
}

impl Lobby {
    fn run(mut self, bell: &Bell, orders: &Receiver<Order>) {
        loop {
            let ready = self.wait(bell);
            let now = Instant::now();
            for (mut guest, ready) in std::mem::take(&mut self.guests).into_iter().zip(ready) {
                match if ready { guest.converse(&self.catalog) } else { Step::Wait } {
                    Step::Transmit(session, permit) => match self.plain_socket(guest, &permit) {
                        Ok(socket) => permit.hand_over(socket, session),
                        Err(error) => log::warn!("cannot take on a TLS client: {error}"),
                    },
                    Step::Wait if now < guest.deadline => self.guests.push_back(guest),
                    Step::TlsFailed(error) => self.note_tls_failure(&guest, &error),
                    Step::Close | Step::Wait => {}
                }
            }
            bell.silence();
            for order in orders.try_iter() {
                match order {
                    Order::Listen(id, socket) => drop(self.listeners.insert(id, socket)),
                    Order::Unlisten(id, closed) => {
                        self.listeners.remove(&id);
                        let _ = closed.send(());
                    }
                    Order::Stop => return,
                }
            }
            self.accept(now);
        }
    }

    /// Where the disk's thread can speak to the client in the clear.
    fn plain_socket(&mut self, guest: Guest, permit: &Permit) -> io::Result<OwnedFd> {
        let Some(tunnel) = guest.tunnel else { return Ok(guest.socket) };
        let relay = self.relay.take().map_or_else(Relay::start, Ok)?;
        self.relay.insert(relay).link(guest.socket, *tunnel, permit.tls_seat()).inspect(tune)
    }

    /// Anyone can cause these, so the log thins out.
    fn note_tls_failure(&mut self, guest: &Guest, error: &io::Error) {
        self.tls_failures += 1;
        if self.tls_failures <= 16 || self.tls_failures.is_power_of_two() {
            log::warn!("refused {}: TLS failed: {error} (failure {})", guest.describe(), self.tls_failures);
        }
    }

    /// Says for each guest whether its socket is ready.
    fn wait(&self, bell: &Bell) -> Vec<bool> {
        let now = Instant::now();
        let pause = self.paused_until.filter(|&until| until > now);
        let mut polled: Vec<_> =
            self.guests.iter().map(|guest| PollFd::new(&guest.socket, guest.events())).collect();
        polled.push(PollFd::new(bell, PollFlags::IN));
        if pause.is_none() {
            polled.extend(self.listeners.values().map(|socket| PollFd::new(socket, PollFlags::IN)));
        }
        let deadline = self.guests.front().map(|guest| guest.deadline).into_iter().chain(pause).min();
        let timeout = deadline.and_then(|deadline| Timespec::try_from(deadline.duration_since(now)).ok());
        // After an interruption nothing is marked ready, and the caller comes back.
        let _ = poll(&mut polled, timeout.as_ref());
        polled.iter().map(|entry| !entry.revents().is_empty()).collect()
    }

    fn accept(&mut self, now: Instant) {
        for listener in self.listeners.values() {
            match accept_with(listener, SocketFlags::CLOEXEC) {
                Ok(socket) => {
                    tune(&socket);
                    if self.guests.len() == MAX_HANDSHAKES {
                        self.guests.pop_front();
                    }
                    self.guests.push_back(Guest::new(socket, self.catalog.tls(), now + HANDSHAKE_TIME));
                    self.paused_until = None;
                }
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
                Err(errno) => {
                    if self.paused_until.replace(now + ACCEPT_PAUSE).is_none() {
                        log::warn!("cannot accept NBD clients for now: {errno}");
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
