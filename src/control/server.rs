//! The listening end of the control socket, for the daemon and for `iofair run --control`.

use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::ensure;
use rustix::event::PollFd;

use super::{LONGEST_REQUEST_BYTES, Reply, Request, decode, encode};
use crate::os::exchange::Exchanges;

const MOST_PEERS: usize = 64;

/// The daemon's end of every control connection. It never blocks on one.
#[derive(Default)]
pub struct Server(Exchanges<UnixStream, MOST_PEERS>);

impl Server {
    /// What to wait for before calling [`serve`](Self::serve) again.
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.0.interests()
    }

    pub fn is_idle(&self) -> bool {
        self.0.is_idle()
    }

    /// Sends the reply on a stream that was taken over.
    pub fn reply(&mut self, stream: UnixStream, reply: &Reply) {
        self.0.send(stream, encode(reply).unwrap_or_default());
    }

    /// Takes one waiting connection from a non-blocking listener.
    pub fn accept(&mut self, listener: &UnixListener) {
        self.0.admit(listener.accept());
    }

    /// Answers each whole request. One that `answer` gives no reply to has had its stream taken over.
    pub fn serve(&mut self, mut answer: impl FnMut(Request, &UnixStream) -> Option<Reply>) {
        self.0.serve(|received, stream| {
            let line = received.split(|byte| *byte == b'\n').next()?;
            if line.len() == received.len() && line.len() <= LONGEST_REQUEST_BYTES {
                return None;
            }
            let reply = match read_request(line, stream) {
                Ok(request) => answer(request, stream),
                Err(error) => Some(error.into()),
            };
            Some(reply.and_then(|reply| encode(&reply).ok()).unwrap_or_default())
        });
    }
}

fn read_request(line: &[u8], stream: &UnixStream) -> anyhow::Result<Request> {
    // The socket's mode keeps other users out already; this holds even if somebody widens it.
    let (peer, owner) = (iofair_engine::peer_user(stream), rustix::process::geteuid().as_raw());
    ensure!(
        peer == Some(owner) || peer == Some(0),
        "permission denied: only user {owner} may control this daemon"
    );
    ensure!(
        line.len() <= LONGEST_REQUEST_BYTES,
        "a control message may have at most {LONGEST_REQUEST_BYTES} bytes"
    );
    decode(line)
}
