//! Who a client is, and whether it may open a volume.

use std::fmt;
use std::os::fd::AsFd;

use serde::{Deserialize, Serialize};

use super::endpoint::{Endpoint, credentials};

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
    #[serde(default, rename = "origin")]
    pub endpoint: Endpoint,
}

impl Peer {
    pub(super) fn new(socket: impl AsFd, is_vm: bool) -> Self {
        Self { user: peer_user(&socket), certificate: None, is_vm, endpoint: Endpoint::of(&socket) }
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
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
    credentials(socket).map(|it| it.uid)
}
