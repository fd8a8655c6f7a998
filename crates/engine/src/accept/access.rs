//! Whether a client may open a volume.

use crate::peer::Peer;

/// The clients that may open a volume. With both lists empty, all that can connect.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allowed {
    /// Common names or DNS names in a client's certificate, in any letter case.
    pub certificates: Vec<String>,
    /// Unix users, for clients on Unix sockets.
    pub users: Vec<u32>,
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
