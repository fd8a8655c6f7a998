use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::anyhow;
use rustix::event::{PollFd, PollFlags};

use super::{LONGEST_REQUEST_BYTES, Reply, Request, decode, encode};

/// One more than this drops the oldest. So stalled clients need no timer, and lock nobody out.
const MOST_PEERS: usize = 64;
/// Keeps a lack of descriptors from becoming a busy loop.
const ACCEPT_FAILURE_PAUSE: Duration = Duration::from_millis(100);

/// The daemon's end of every control connection. It never blocks on one.
#[derive(Default)]
pub struct Server {
    peers: VecDeque<Peer>,
}

struct Peer {
    stream: UnixStream,
    request: Vec<u8>,
    /// What is left to send, once the request is answered.
    reply: Option<VecDeque<u8>>,
}

impl Server {
    /// What to wait for before calling [`serve`](Self::serve) again.
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let flags = |peer: &Peer| if peer.reply.is_some() { PollFlags::OUT } else { PollFlags::IN };
        self.peers.iter().map(move |peer| PollFd::new(&peer.stream, flags(peer)))
    }

    /// Takes one waiting connection from a non-blocking listener.
    pub fn accept(&mut self, listener: &UnixListener) {
        match listener.accept().and_then(|(stream, _)| admit(stream)) {
            Ok(Some(stream)) => {
                if self.peers.len() == MOST_PEERS {
                    self.peers.pop_front();
                }
                self.peers.push_back(Peer { stream, request: Vec::new(), reply: None });
            }
            Ok(None) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => {
                log::debug!("cannot accept a control connection: {error}");
                if self.peers.pop_front().is_none() {
                    std::thread::sleep(ACCEPT_FAILURE_PAUSE);
                }
            }
        }
    }

    /// Takes each connection as far as it goes without waiting.
    pub fn serve(&mut self, mut answer: impl FnMut(Request) -> Reply) {
        self.peers.retain_mut(|peer| {
            peer.advance(&mut answer).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        });
    }
}

/// The socket's mode keeps other users out already; this holds even if somebody widens it.
fn admit(mut stream: UnixStream) -> io::Result<Option<UnixStream>> {
    stream.set_nonblocking(true)?;
    let (peer, owner) = (rustix::net::sockopt::socket_peercred(&stream)?.uid, rustix::process::geteuid());
    if peer == owner || peer.is_root() {
        return Ok(Some(stream));
    }
    let refusal = anyhow!("permission denied: only user {} may control this daemon", owner.as_raw());
    let _ = stream.write_all(&encode(&Reply::from(refusal))?);
    Ok(None)
}

impl Peer {
    /// Succeeds when the whole reply is sent.
    fn advance(&mut self, answer: &mut impl FnMut(Request) -> Reply) -> io::Result<()> {
        if self.reply.is_none() {
            self.receive()?;
            let request = std::mem::take(&mut self.request);
            let request = match request.split(|byte| *byte == b'\n').next() {
                Some(line) if line.len() <= LONGEST_REQUEST_BYTES => decode(line),
                _ => Err(anyhow!("a control message may have at most {LONGEST_REQUEST_BYTES} bytes")),
            };
            self.reply = Some(encode(&request.map_or_else(Reply::from, answer))?.into());
        }
        while let Some(reply) = self.reply.as_mut().filter(|reply| !reply.is_empty()) {
            let sent = self.stream.write(reply.as_slices().0)?;
            reply.drain(..sent);
        }
        Ok(())
    }

    /// Succeeds when the request is whole, or too long.
    fn receive(&mut self) -> io::Result<()> {
        let mut buffer = [0; 4096];
        loop {
            let length = self.stream.read(&mut buffer)?;
            if length == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            self.request.extend(&buffer[..length]);
            if buffer[..length].contains(&b'\n') || self.request.len() > LONGEST_REQUEST_BYTES {
                return Ok(());
            }
        }
    }
}
