//! The thread that encrypts and decrypts for all TLS clients, so that a disk's thread never spends time on it.
//!
//! Each client is linked to its disk by a socket pair. Either side's end is passed on to the other.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::{Shutdown, shutdown, sockopt};
use slab::Slab;

use super::tunnel::{CHUNK_BYTES, NonBlocking, Tunnel};
use crate::mailbox::{Bell, Mailbox};

/// How long a client has to take its last replies, once its disk has closed the link.
const LINGER: Duration = Duration::from_secs(2);
/// So that a busy client delays nobody.
const CALLS_PER_TURN: usize = 16;
const BELL: u64 = u64::MAX;

enum Message {
    Add(Box<Relayed>),
    Stop,
}

/// Dropping it waits for the last replies to go out.
pub(super) struct Relay {
    mailbox: Mailbox<Message>,
    thread: Option<JoinHandle<()>>,
}

impl Relay {
    pub(super) fn start() -> io::Result<Self> {
        let (bell, poller) = (Bell::new()?, epoll::create(epoll::CreateFlags::CLOEXEC)?);
        epoll::add(&poller, &bell, EventData::new_u64(BELL), EventFlags::IN)?;
        let (mailbox, messages) = Mailbox::new(bell.clone());
        let relay_loop = RelayLoop { poller, all: Slab::new(), ready: Vec::new(), deadline: None };
        let thread = thread::Builder::new()
            .name("iofair-tls".into())
            .spawn(move || relay_loop.run(&bell, &messages))?;
        Ok(Self { mailbox, thread: Some(thread) })
    }

    /// Returns the disk's end. `slot` is kept for as long as the client's socket.
    pub(super) fn take_on(
        &self,
        client: OwnedFd,
        tunnel: Tunnel,
        slot: Option<Arc<()>>,
    ) -> io::Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        let (disk, requests) = (ours.into(), Requests::Coming);
        self.mailbox.send(Message::Add(Box::new(Relayed {
            client,
            disk,
            tunnel,
            requests,
            ends_at: None,
            _slot: slot,
        })));
        Ok(theirs.into())
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.mailbox.send(Message::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Relayed {
    client: OwnedFd,
    disk: OwnedFd,
    tunnel: Tunnel,
    requests: Requests,
    ends_at: Option<Instant>,
    _slot: Option<Arc<()>>,
}

enum Requests {
    Coming,
    /// The client sends no more, and the disk has yet to take these.
    Last(VecDeque<u8>),
    Ended,
}

/// Why a link's turn has ended.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum TurnEnd {
    Blocked,
    MoreToDo,
    Over,
}

impl Relayed {
    fn pass_requests(&mut self) -> TurnEnd {
        for _ in 0..CALLS_PER_TURN {
            let mut disk = NonBlocking(&self.disk);
            let passed = match &mut self.requests {
                Requests::Coming => self.tunnel.receive(&self.client, |bytes| disk.write(bytes)),
                Requests::Last(rest) => {
                    disk.write(rest.as_slices().0).inspect(|&count| drop(rest.drain(..count)))
                }
                Requests::Ended => return TurnEnd::Blocked,
            };
            match passed.map_err(|error| error.kind()) {
                Ok(1..) | Err(ErrorKind::Interrupted) => {}
                Err(ErrorKind::WouldBlock) => return TurnEnd::Blocked,
                _ => self.end_requests(),
            }
        }
        TurnEnd::MoreToDo
    }

    /// Unless the client has asked to disconnect, the disk must hear at once, before another takes its place.
    fn on_hang_up(&mut self) {
        if !matches!(self.requests, Requests::Coming) {
            return;
        }
        // All of it is in the socket, whose buffer bounds this copy.
        let mut rest = Vec::new();
        while matches!(
            self.tunnel.receive(&self.client, |bytes| rest.write(bytes)).map_err(|error| error.kind()),
            Ok(1..) | Err(ErrorKind::Interrupted)
        ) {}
        let asked_to_disconnect = rest.last_chunk().is_some_and(iofair_nbd::is_disconnect);
        self.requests = Requests::Last(rest.into());
        // Room for them, in case the client does not stay for the replies either.
        let _ = sockopt::set_socket_send_buffer_size(&self.disk, 8 << 20);
        while self.pass_requests() == TurnEnd::MoreToDo {}
        if !asked_to_disconnect {
            self.end_requests();
        }
    }

    fn end_requests(&mut self) {
        self.requests = Requests::Ended;
        let _ = shutdown(&self.disk, Shutdown::Write);
    }

    fn pass_replies(&mut self, buffer: &mut [u8]) -> io::Result<TurnEnd> {
        for _ in 0..CALLS_PER_TURN {
            self.tunnel.flush(&self.client)?;
            let count = match NonBlocking(&self.disk).read(buffer) {
                // The end of the stream, if the disk's thread has left requests unread.
                Err(error) if error.kind() == ErrorKind::ConnectionReset => 0,
                read => read?,
            };
            if count == 0 {
                self.tunnel.close();
                return self.tunnel.flush(&self.client).map(|()| TurnEnd::Over);
            }
            if self.tunnel.send(&self.client, &buffer[..count])? < count {
                return Ok(TurnEnd::Over);
            }
        }
        Ok(TurnEnd::MoreToDo)
    }
}

struct RelayLoop {
    poller: OwnedFd,
    all: Slab<Relayed>,
    ready: Vec<usize>,
    /// No link ends by itself before this.
    deadline: Option<Instant>,
}

impl RelayLoop {
    fn run(mut self, bell: &Bell, messages: &Receiver<Message>) {
        let (mut buffer, mut stopping) = (vec![0; CHUNK_BYTES], false);
        while !(stopping && self.all.is_empty()) {
            if self.wait() {
                bell.silence();
                for message in messages.try_iter() {
                    match message {
                        Message::Add(relayed) => self.add(*relayed),
                        Message::Stop => stopping = true,
                    }
                }
            }
            let now = Instant::now();
            if stopping || self.deadline.take_if(|deadline| now >= *deadline).is_some() {
                self.all.retain(|_, relayed| {
                    relayed.ends_at = relayed.ends_at.or(stopping.then_some(now + LINGER));
                    relayed.ends_at.is_none_or(|at| now < at)
                });
                self.deadline = self.all.iter().filter_map(|(_, relayed)| relayed.ends_at).min();
            }
            self.take_turns(&mut buffer);
        }
    }

    fn add(&mut self, relayed: Relayed) {
        let key = self.all.vacant_key();
        let events = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        let watch = |(side, socket)| {
            epoll::add(&self.poller, socket, EventData::new_u64(2 * key as u64 + side), events)
        };
        let watched = (0..).zip([&relayed.client, &relayed.disk]).try_for_each(watch);
        match watched {
            Ok(()) => self.ready.push(self.all.insert(relayed)),
            Err(errno) => log::warn!("cannot take on a TLS client: {errno}"),
        }
    }

    /// Returns whether the bell has rung.
    fn wait(&mut self) -> bool {
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = if self.ready.is_empty() { left } else { Some(Duration::ZERO) };
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let (mut room, mut has_mail) = ([MaybeUninit::uninit(); 256], false);
        let Ok((events, _)) = epoll::wait(&self.poller, &mut room, timeout.as_ref()) else { return false };
        for &mut epoll::Event { data, flags, .. } in events {
            has_mail |= data.u64() == BELL;
            let (key, is_disk) = ((data.u64() / 2) as usize, data.u64() % 2 == 1);
            let Some(relayed) = self.all.get_mut(key) else { continue };
            self.ready.push(key);
            if !flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR) {
                continue;
            }
            if is_disk {
                let ends_at = *relayed.ends_at.get_or_insert(Instant::now() + LINGER);
                self.deadline = Some(self.deadline.map_or(ends_at, |deadline| deadline.min(ends_at)));
            } else {
                relayed.on_hang_up();
            }
        }
        has_mail
    }

    fn take_turns(&mut self, buffer: &mut [u8]) {
        self.ready.sort_unstable();
        self.ready.dedup();
        self.ready.retain(|&key| {
            let Some(relayed) = self.all.get_mut(key) else { return false };
            let requests = relayed.pass_requests();
            let replies = relayed.pass_replies(buffer).unwrap_or_else(|error| match error.kind() {
                ErrorKind::WouldBlock => TurnEnd::Blocked,
                ErrorKind::Interrupted => TurnEnd::MoreToDo,
                _ => {
                    // What it sent before it went may end with a request to disconnect.
                    relayed.on_hang_up();
                    TurnEnd::Over
                }
            });
            let end = requests.max(replies);
            if end == TurnEnd::Over {
                self.all.remove(key);
            }
            end == TurnEnd::MoreToDo
        });
    }
}
