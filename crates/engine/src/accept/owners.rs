//! Finds the process behind a TCP connection from this machine. That is slow, and takes privileges that the thread
//! which reads from clients lacks, so it has a thread of its own.

use std::fs;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, OnceLock, Weak};

use crate::mailbox::Bell;
use crate::open_files::find_opener;
use crate::peer::Endpoint;

const MOST_QUESTIONS: usize = 1024;

/// It is set to `None` if no process was found.
pub(super) type FoundOwner = OnceLock<Option<Endpoint>>;

/// Dropping it ends the thread.
pub(super) struct Owners(SyncSender<([SocketAddr; 2], Weak<FoundOwner>)>);

impl Owners {
    /// `answered` rings for each answer.
    pub(super) fn start(answered: Bell) -> io::Result<Self> {
        let (sender, questions) = sync_channel::<(_, Weak<FoundOwner>)>(MOST_QUESTIONS);
        let work = move || {
            for (ends, answer) in
                questions.iter().filter_map(|(ends, answer)| Some((ends, answer.upgrade()?)))
            {
                answer.get_or_init(|| find_owner(ends).map(Endpoint::process));
                answered.ring();
            }
        };
        std::thread::Builder::new().name("iofair-owners".into()).spawn(work)?;
        Ok(Self(sender))
    }

    pub(super) fn ask(&self, client: SocketAddr, server: SocketAddr) -> Arc<FoundOwner> {
        let answer = Arc::new(FoundOwner::new());
        if self.0.try_send(([client, server], Arc::downgrade(&answer))).is_err() {
            answer.get_or_init(|| None);
        }
        answer
    }
}

/// Of the socket that has the first address and is connected to the second.
fn find_owner(ends: [SocketAddr; 2]) -> Option<i32> {
    let inode = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        ([address(fields.get(1)?)?, address(fields.get(2)?)?] == ends)
            .then(|| fields.get(9)?.parse::<u64>().ok())?
    };
    let mut tables =
        ["tcp", "tcp6"].into_iter().filter_map(|it| fs::read_to_string(format!("/proc/net/{it}")).ok());
    let name = format!("socket:[{}]", tables.find_map(|table| table.lines().find_map(inode))?);
    find_opener(Path::new(&name))
}

/// As in `/proc/net/tcp`, which prints an address as words in the machine's byte order.
fn address(field: &str) -> Option<SocketAddr> {
    let (host, port) = field.split_once(':')?;
    let word = |at| u32::from_str_radix(host.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let bytes = (0..host.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let short = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let host = short.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(host.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}
