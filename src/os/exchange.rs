//! Connections that each carry one request and one reply, served without ever waiting for one.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

/// Keeps a lack of descriptors from becoming a busy loop.
const ACCEPT_FAILURE_PAUSE: Duration = Duration::from_millis(100);

/// One connection more than `MOST` drops the oldest. So stalled clients need no timer, and lock nobody out.
pub struct Exchanges<S, const MOST: usize> {
    peers: VecDeque<Peer<S>>,
}

struct Peer<S> {
    stream: S,
    request: Vec<u8>,
    /// What is left to send, once the request is answered.
    reply: Option<VecDeque<u8>>,
}

impl<S, const MOST: usize> Default for Exchanges<S, MOST> {
    fn default() -> Self {
        Self { peers: VecDeque::new() }
    }
}

impl<S: Read + Write + AsFd, const MOST: usize> Exchanges<S, MOST> {
    /// What to wait for before calling [`serve`](Self::serve) again.
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let flags = |peer: &Peer<S>| if peer.reply.is_some() { PollFlags::OUT } else { PollFlags::IN };
        self.peers.iter().map(move |peer| PollFd::new(&peer.stream, flags(peer)))
    }

    pub fn is_idle(&self) -> bool {
        self.peers.is_empty()
    }

    /// Takes what `accept` gave on a non-blocking listener.
    pub fn admit<A>(&mut self, accepted: io::Result<(S, A)>) {
        match accepted.and_then(|(stream, _)| Ok(rustix::io::ioctl_fionbio(&stream, true).map(|()| stream)?))
        {
            Ok(stream) => self.add(stream, None),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => {
                log::debug!("cannot accept a connection: {error}");
                if self.peers.pop_front().is_none() {
                    std::thread::sleep(ACCEPT_FAILURE_PAUSE);
                }
            }
        }
    }

    /// Takes a connection whose request has been read elsewhere.
    pub fn send(&mut self, stream: S, reply: Vec<u8>) {
        self.add(stream, Some(reply.into()));
    }

    fn add(&mut self, stream: S, reply: Option<VecDeque<u8>>) {
        if self.peers.len() == MOST {
            self.peers.pop_front();
        }
        self.peers.push_back(Peer { stream, request: Vec::new(), reply });
    }

    /// Takes each connection as far as it goes without waiting.
    ///
    /// `answer` gets all that a client has sent so far, and gives `None` to wait for more. It sets the
    /// bound on a request's length.
    pub fn serve(&mut self, mut answer: impl FnMut(&[u8], &S) -> Option<Vec<u8>>) {
        self.peers.retain_mut(|peer| {
            peer.advance(&mut answer).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        });
    }
}

impl<S: Read + Write> Peer<S> {
    /// Succeeds when the whole reply is sent.
    fn advance(&mut self, answer: &mut impl FnMut(&[u8], &S) -> Option<Vec<u8>>) -> io::Result<()> {
        let mut buffer = [0; 16 << 10];
        while self.reply.is_none() {
            match self.stream.read(&mut buffer)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                length => self.request.extend(&buffer[..length]),
            }
            self.reply = answer(&self.request, &self.stream).map(VecDeque::from);
        }
        while let Some(reply) = self.reply.as_mut().filter(|reply| !reply.is_empty()) {
            let sent = self.stream.write(reply.as_slices().0)?;
            reply.drain(..sent);
        }
        Ok(())
    }
}
