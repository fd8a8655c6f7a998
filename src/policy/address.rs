//! Where clients connect.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::table::Entry;
use crate::Usage;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Address {
    Unix(#[serde(with = "iofair_link::path")] PathBuf),
    /// Port 0 takes any free port.
    Tcp {
        host: String,
        port: u16,
    },
}

impl Address {
    pub(super) fn parse(entry: &Entry, typed: &str) -> Result<Self, Usage> {
        Self::parse_like(entry, typed, r#"a socket's path, "127.0.0.1:10809" or "[::1]:10809""#)
    }

    pub(super) fn parse_metrics(entry: &Entry) -> Result<Self, Usage> {
        let forms = r#""127.0.0.1:9810", or "0.0.0.0:9810" to let other machines scrape"#;
        let typed = entry.text()?;
        match Self::parse_like(entry, &typed, forms)? {
            Self::Unix(_) => Err(entry.refuse(format!("{typed:?} is not HOST:PORT; write {forms}"))),
            address => Ok(address),
        }
    }

    fn parse_like(entry: &Entry, typed: &str, forms: &str) -> Result<Self, Usage> {
        let refuse = |complaint: &str| Err(entry.refuse(format!("{typed:?} {complaint}; write {forms}")));
        if typed.contains("://") || typed.starts_with("unix:") || typed.starts_with("tcp:") {
            return refuse("has a scheme, which only clients need");
        }
        if typed.parse::<IpAddr>().is_ok() || typed.eq_ignore_ascii_case("localhost") {
            return refuse("has no port");
        }
        let (host, port) = match typed.trim().rsplit_once(':') {
            Some(parts) if !typed.contains('/') => parts,
            _ if typed.parse::<u64>().is_ok() => ("", typed),
            _ => return entry.resolve(typed).map(Self::Unix),
        };
        let Ok(port) = port.parse() else {
            return refuse("needs a port from 0 to 65535");
        };
        let is_name = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
        match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(host) if host.parse::<Ipv6Addr>().is_ok() => Ok(Self::Tcp { host: host.to_owned(), port }),
            _ if !host.is_empty() && host.chars().all(is_name) => {
                Ok(Self::Tcp { host: host.to_lowercase(), port })
            }
            _ => refuse("needs a host"),
        }
    }

    /// Whether only this machine can connect. A host name is not looked up, as its meaning can change.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Unix(_) => true,
            Self::Tcp { host, .. } => {
                host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
            }
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => path.display().fmt(f),
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
        }
    }
}
