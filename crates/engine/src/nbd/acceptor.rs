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

use iofair_nbd::{Handshake, Outcome};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, SocketFlags, accept_with, recv, send, sockopt};

use super::catalog::{Catalog, Permit};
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
        let lobby =
            Lobby { catalog, listeners: BTreeMap::new(), guests: VecDeque::new(), paused_until: None };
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

/// A client in its handshake.
struct Guest {
    socket: OwnedFd,
    handshake: Handshake<Permit>,
    deadline: Instant,
}

impl Guest {
    fn events(&self) -> PollFlags {
        if self.handshake.output().is_empty() { PollFlags::IN } else { PollFlags::OUT }
    }

    /// Makes a bounded number of calls, so that a chatty client delays nobody.
    fn converse(&mut self, catalog: &Catalog) -> Option<Outcome<Permit>> {
        let mut buffer = [0; 4096];
        for _ in 0..16 {
            let wanted = &mut buffer[..self.handshake.wants().min(4096)];
            let result = if wanted.is_empty() {
                send(&self.socket, self.handshake.output(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
                    .inspect(|&count| self.handshake.sent(count))
            } else {
                let received = recv(&self.socket, &mut *wanted, RecvFlags::DONTWAIT);
                received
                    .map(|(count, _)| count)
                    .inspect(|&count| self.handshake.receive(&wanted[..count], catalog))
            };
            match (self.handshake.take_outcome(), result) {
                (Some(outcome), _) => return Some(outcome),
                (None, Err(Errno::AGAIN | Errno::INTR)) => break,
                (None, Ok(0) | Err(_)) => return Some(Outcome::Close),
                (None, Ok(_)) => {}
            }
        }
        None
    }
}

struct Lobby {
    catalog: Arc<Catalog>,
    listeners: BTreeMap<ListenerId, OwnedFd>,
    /// Oldest first.
    guests: VecDeque<Guest>,
    /// Set from a failure to accept until the next success.
    paused_until: Option<Instant>,
}

impl Lobby {
    fn run(mut self, bell: &Bell, orders: &Receiver<Order>) {
        loop {
            let ready = self.wait(bell);
            let now = Instant::now();
            for (mut guest, ready) in std::mem::take(&mut self.guests).into_iter().zip(ready) {
                match if ready { guest.converse(&self.catalog) } else { None } {
                    Some(Outcome::Transmit(session, permit)) => permit.hand_over(guest.socket, session),
                    None if now < guest.deadline => self.guests.push_back(guest),
                    Some(Outcome::Close) | None => {}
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
                    let deadline = now + HANDSHAKE_TIME;
                    self.guests.push_back(Guest { socket, handshake: Handshake::default(), deadline });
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
