//! Who a client is, and whether it may open a volume.

use std::os::fd::{AsFd, AsRawFd};

use rustix::net::{AddressFamily, sockopt};
use serde::{Deserialize, Serialize};

/// The clients that may open a volume. With both lists empty, all that can connect.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allowed {
    /// Common names or DNS names in a client's certificate, in any letter case.
    pub certificates: Vec<String>,
    /// Unix users, for clients on Unix sockets.
    pub users: Vec<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Peer {
    /// On a Unix socket.
    pub user: Option<u32>,
    /// The names in a certificate that was verified.
    pub certificate: Option<Vec<String>>,
    pub is_vm: bool,
}

impl Allowed {
    /// With TLS, only a Unix socket can do without a certificate.
    pub(super) fn admits(&self, peer: &Peer, has_tls: bool) -> bool {
        let Allowed { certificates, users } = self;
        let is_listed = |name: &String| certificates.iter().any(|listed| listed.eq_ignore_ascii_case(name));
        let is_known = peer.user.is_some() || peer.certificate.is_some();
        (is_known || !has_tls)
            && (((certificates.is_empty() || peer.is_vm) && users.is_empty())
                || peer.user.is_some_and(|user| users.contains(&user))
                || peer.certificate.iter().flatten().any(is_listed))
    }
}

/// The user at the other end of a Unix socket.
pub fn peer_user(socket: impl AsFd) -> Option<u32> {
    let is_unix = sockopt::socket_domain(&socket) == Ok(AddressFamily::UNIX);
    let mut credentials = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = size_of_val(&credentials) as libc::socklen_t;
    // Through libc, because the process id is zero for a client in another namespace, which rustix's type forbids.
    // SAFETY: both are locals that outlive the call, and `len` is the size of the one.
    let status = unsafe {
        let socket = socket.as_fd().as_raw_fd();
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut credentials).cast(), &mut len)
    };
    (is_unix && status == 0).then_some(credentials.uid)
}
