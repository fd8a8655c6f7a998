//! Who is at the other end of a client's connection, as far as this machine can tell.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::{fmt, fs};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, getpeername, getsockname, sockopt};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

const SO_PEERPIDFD: libc::c_int = 77;
/// From Linux 6.9 on, where each process's descriptor has an inode of its own.
const PIDFS_MAGIC: u64 = 0x5049_4446;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Peer {
    /// On a Unix socket.
    pub user: Option<u32>,
    /// The names in a certificate that was verified.
    pub certificate: Option<Vec<String>>,
    pub is_vm: bool,
    #[serde(default, rename = "origin")]
    pub endpoint: Endpoint,
}

impl Peer {
    pub(crate) fn new(socket: impl AsFd, is_vm: bool) -> Self {
        Self { user: peer_user(&socket), certificate: None, is_vm, endpoint: Endpoint::of(&socket) }
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let is_remote = matches!(self.endpoint, Endpoint::Remote(_));
        self.endpoint.is_same(&other.endpoint) && (!is_remote || self.certificate == other.certificate)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.endpoint, self.user) {
            (Endpoint::Process { pid, name }, _) => write!(f, "process {pid} ({name:?})"),
            (Endpoint::Local { client, .. }, _) => write!(f, "the client at {client}"),
            (Endpoint::Remote(address), _) => write!(f, "a client at {address}"),
            (_, Some(user)) => write!(f, "a process of user {user} in another namespace"),
            (_, None) => write!(f, "an unknown client"),
        }?;
        if let Some(name) = self.certificate.iter().flatten().next() {
            write!(f, " with the certificate {name:?}")?;
        }
        f.write_str(if self.is_vm { " over vhost-user" } else { " over NBD" })
    }
}

/// Where a connection comes from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) enum Endpoint {
    Process {
        pid: i32,
        name: String,
    },
    /// A process in a namespace that we cannot see into, by the kernel's number for it.
    Hidden(u64),
    /// TCP from this machine, whose process has not been looked for.
    Local {
        client: SocketAddr,
        server: SocketAddr,
    },
    Remote(IpAddr),
    #[default]
    Unknown,
}

impl Endpoint {
    fn of(socket: impl AsFd) -> Self {
        match credentials(&socket) {
            Some(libc::ucred { pid: 0, .. }) => hidden_number(&socket).map_or(Self::Unknown, Self::Hidden),
            Some(libc::ucred { pid, .. }) => Self::process(pid),
            None => Self::over_tcp(&socket).unwrap_or_default(),
        }
    }

    pub(crate) fn process(pid: i32) -> Self {
        let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        Self::Process { pid, name: String::from_utf8_lossy(&name).trim_end().to_owned() }
    }

    fn over_tcp(socket: impl AsFd) -> Option<Self> {
        let plain =
            |any| SocketAddr::try_from(any).ok().map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()));
        let (client, server) = (plain(getpeername(&socket).ok()??)?, plain(getsockname(&socket).ok()?)?);
        let is_local = client.ip().is_loopback() || client.ip() == server.ip();
        Some(if is_local { Self::Local { client, server } } else { Self::Remote(client.ip()) })
    }

    /// Whether they count as one process. In doubt they do not, but nothing tells those of another machine apart.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Process { pid, .. }, Self::Process { pid: other, .. }) => pid == other,
            (Self::Hidden(number), Self::Hidden(other)) => number == other,
            (Self::Remote(address), Self::Remote(other)) => address == other,
            _ => false,
        }
    }

    /// Whether another connection of its own would be known as such.
    pub(crate) fn is_known(&self) -> bool {
        self.is_same(self)
    }

    pub(crate) fn has_ended(&self) -> bool {
        let Self::Process { pid, .. } = self else { return false };
        match Pid::from_raw(*pid).map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
            Some(Ok(process)) => {
                poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
            }
            opened => matches!(opened, Some(Err(Errno::SRCH))),
        }
    }
}

/// The user at the other end of a Unix socket.
pub fn peer_user(socket: impl AsFd) -> Option<u32> {
    credentials(socket).map(|it| it.uid)
}

/// Of the other end of a Unix socket. Not through rustix, whose type forbids the number 0 that a client in another
/// namespace has.
fn credentials(socket: impl AsFd) -> Option<libc::ucred> {
    let is_unix = sockopt::socket_domain(&socket) == Ok(AddressFamily::UNIX);
    let none = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    // SAFETY: the option's value is a `ucred`, which is copied out and lent to nobody.
    is_unix.then(|| unsafe { option(socket, libc::SO_PEERCRED, none) })?
}

fn hidden_number(socket: impl AsFd) -> Option<u64> {
    // SAFETY: the option's value is a new descriptor, which nothing else owns.
    let process = unsafe { OwnedFd::from_raw_fd(option(socket, SO_PEERPIDFD, -1)?) };
    let has_own_inode = rustix::fs::fstatfs(&process).ok()?.f_type as u64 == PIDFS_MAGIC;
    rustix::fs::fstat(&process).ok().filter(|_| has_own_inode).map(|status| status.st_ino)
}

/// # Safety
/// `T` must be the type of the option's value.
unsafe fn option<T>(socket: impl AsFd, name: libc::c_int, mut value: T) -> Option<T> {
    let (socket, mut len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: both are locals that outlive the call, and `len` is the size of the one.
    let status =
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, name, (&raw mut value).cast(), &mut len) };
    (status == 0).then_some(value)
}
