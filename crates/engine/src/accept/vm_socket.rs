//! The socket that VMs connect to, and how they wait while their volume is not served.
//!
//! A VM must not get a connection until it can be answered. QEMU waits for the first reply in its main loop,
//! which freezes the guest. A hang-up is worse: some versions of QEMU and Cloud Hypervisor never try again
//! after a failed handshake. So the backlog is kept full meanwhile. A VM then waits in `connect`, on a thread
//! of its own, and if the daemon ends first it is refused and tries again.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Instant;

use iofair_disk::descriptor_path;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, SocketAddrUnix, SocketFlags, SocketType, accept_with, connect, listen, socket_with,
};
use serde::{Deserialize, Serialize};

use super::{Catalog, ParkedHandshake};
use crate::logging::is_logged;
use crate::peer::Peer;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
/// Further sockets wait for the next turn.
const BATCH: usize = 64;
/// How many VMs may wait for one exclusive volume.
const MOST_WAITING: usize = 8;

#[derive(Debug, Serialize, Deserialize)]
pub struct VmSocket {
    #[serde(with = "iofair_link::owned")]
    listener: UnixListener,
    /// An `O_PATH` handle, which leads to this socket whatever becomes of its path.
    #[serde(with = "iofair_link::owned")]
    file: File,
}

impl VmSocket {
    /// VMs wait until a disk serves it. Make it before any can know the path of `file`.
    pub fn new(listener: UnixListener, file: File) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let socket = Self { listener, file };
        socket.pause();
        Ok(socket)
    }

    /// Makes VMs wait in `connect`, until somebody accepts from the socket.
    fn pause(&self) {
        if let Err(error) = self.fill_backlog() {
            log::warn!("a VM that connects now may freeze until it is served: {error}");
        }
    }

    /// A backlog of 0 has room for one connection, which stays in it although its client has left.
    fn fill_backlog(&self) -> Result<(), Errno> {
        listen(&self.listener, 0)?;
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let client = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        match connect(client, &SocketAddrUnix::new(descriptor_path(&self.file))?) {
            Err(Errno::AGAIN) => Ok(()),
            outcome => outcome,
        }
    }
}

struct VolumeSocket {
    volume: String,
    socket: Arc<VmSocket>,
}

/// A VM that has been accepted, and not yet answered.
struct WaitingVm {
    volume: String,
    socket: OwnedFd,
    peer: Peer,
    since: Instant,
}

/// The sockets of the volumes that are served. It is readable while one has a VM waiting.
pub(super) struct VmSockets {
    poller: OwnedFd,
    served: BTreeMap<RawFd, VolumeSocket>,
    /// For an exclusive volume that may be about to change hands.
    waiting: Vec<WaitingVm>,
    /// By volume.
    refusals: BTreeMap<String, u64>,
}

impl VmSockets {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            poller: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            served: BTreeMap::new(),
            waiting: Vec::new(),
            refusals: BTreeMap::new(),
        })
    }

    pub(super) fn replace(&mut self, sockets: Vec<(String, Arc<VmSocket>)>) {
        let mut earlier = std::mem::take(&mut self.served);
        for (volume, socket) in sockets {
            let (listener, key) = (&socket.listener, socket.listener.as_raw_fd());
            let open = || {
                epoll::add(&self.poller, listener, EventData::new_u64(key as u64), EventFlags::IN)
                    .and(listen(listener, BACKLOG))
            };
            match earlier.remove(&key).map_or_else(open, |_| Ok(())) {
                Ok(()) => drop(self.served.insert(key, VolumeSocket { volume, socket })),
                Err(errno) => log::error!("volume {volume:?} takes no vhost-user clients: {errno}"),
            }
        }
        for VolumeSocket { volume, socket } in earlier.into_values() {
            self.refusals.remove(&volume);
            let _ = epoll::delete(&self.poller, &socket.listener);
            socket.pause();
        }
    }

    /// One from each socket that has any, so that a flood on one holds up no other.
    pub(super) fn accept(&mut self, catalog: &Catalog) -> Vec<Result<(), Errno>> {
        let mut room = [MaybeUninit::uninit(); BATCH];
        let Ok((events, _)) = epoll::wait(&self.poller, &mut room, Some(&Timespec::default())) else {
            return Vec::new();
        };
        let mut accept = |key| {
            let VolumeSocket { volume, socket } = self.served.get(&key)?;
            let (volume, client) = (volume.clone(), accept_with(&socket.listener, SocketFlags::CLOEXEC));
            Some(client.map(|client| self.add_client(volume, client, catalog)))
        };
        events.iter().filter_map(|event| accept(event.data.u64() as RawFd)).collect()
    }

    pub(super) fn add_client(&mut self, volume: String, socket: OwnedFd, catalog: &Catalog) {
        let peer = Peer::new(&socket, true);
        self.admit(WaitingVm { volume, socket, peer, since: Instant::now() }, catalog);
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn retry(&mut self, catalog: &Catalog) {
        std::mem::take(&mut self.waiting).into_iter().for_each(|vm| self.admit(vm, catalog));
    }

    pub(super) fn park(&mut self) -> impl Iterator<Item = ParkedHandshake> {
        self.waiting.drain(..).map(|it| ParkedHandshake::of_vm(it.volume, it.socket))
    }

    fn admit(&mut self, WaitingVm { volume, socket, peer, since }: WaitingVm, catalog: &Catalog) {
        if has_left(&socket) {
            return;
        }
        let has_room = || self.waiting.iter().filter(|it| it.volume == volume).count() < MOST_WAITING;
        let refusal = match catalog.admit_vm(&volume, &peer, since.elapsed(), socket) {
            Ok(None) => return,
            Ok(Some(socket)) if has_room() => {
                return self.waiting.push(WaitingVm { volume, socket, peer, since });
            }
            Ok(Some(_)) => format!("{MOST_WAITING} are waiting for it"),
            Err(refusal) => refusal,
        };
        let refusals = self.refusals.entry(volume.clone()).or_default();
        *refusals += 1;
        if is_logged(*refusals, 1) {
            log::warn!(
                "volume {volume:?} cannot take another vhost-user connection: {refusal} (refused: {peer})"
            );
        }
    }
}

impl AsFd for VmSockets {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

/// Whether the client has hung up, as the one that filled the backlog has.
fn has_left(client: impl AsFd) -> bool {
    let mut polled = [PollFd::new(&client, PollFlags::empty())];
    poll(&mut polled, Some(&Timespec::default())).is_ok() && polled[0].revents().contains(PollFlags::HUP)
}
