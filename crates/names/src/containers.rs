//! Asks Docker, or Podman through its copy of Docker's API, for containers' names and labels.
//!
//! A new cgroup is what tells of a start. Events would not do: Podman can be set to keep none.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::Deserialize;

use crate::http::{self, Until};
use crate::key::Runtime;
use crate::place::user_of;
use crate::source::{Answer, Source};
use crate::{Key, Kind, Owner};

/// Podman takes seconds to list hundreds of containers. A few are found at once.
const PATIENCE: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(30)];
const LONGEST_LIST_BYTES: u64 = 256 << 20;
const MOST_IDS_ASKED: usize = 32;
/// The variable that names each runtime's socket, and its place in `/run` or in a user's runtime folder.
const RUNTIMES: [(Runtime, &str, &str); 2] = [
    (Runtime::Docker, "DOCKER_HOST", "docker.sock"),
    (Runtime::Podman, "CONTAINER_HOST", "podman/podman.sock"),
];

fn named_by(variable: &str) -> Option<PathBuf> {
    Some(std::env::var(variable).ok()?.strip_prefix("unix://")?.into())
}

/// The usual sockets that exist, if a daemon with another environment would have to be told of them.
pub fn sockets_from_environment() -> Option<Vec<PathBuf>> {
    let is_named = RUNTIMES.iter().any(|(_, variable, _)| named_by(variable).is_some());
    is_named.then(|| usual().into_iter().map(|(_, path)| path).filter(|path| path.exists()).collect())
}

/// Those that the runtimes' own commands would use.
fn usual() -> Vec<(Runtime, PathBuf)> {
    let own = std::env::var_os("XDG_RUNTIME_DIR").filter(|_| !rustix::process::geteuid().is_root());
    let folders = ["/run".into()].into_iter().chain(own.map(PathBuf::from));
    let places = |(runtime, variable, place)| match named_by(variable) {
        Some(path) => vec![(runtime, path)],
        None => folders.clone().map(|folder| (runtime, folder.join(place))).collect(),
    };
    RUNTIMES.into_iter().flat_map(places).collect()
}

pub struct Socket {
    pub path: PathBuf,
    /// Known only for the usual ones.
    runtime: Option<Runtime>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    id: String,
    names: Option<Vec<String>>,
    labels: Option<BTreeMap<String, String>>,
}

impl Socket {
    pub fn all(named: Option<&[PathBuf]>) -> Vec<Socket> {
        let mut all = BTreeMap::new();
        for (runtime, path) in if named.is_some() { Vec::new() } else { usual() } {
            // Podman often stands in for Docker, by a link or in `DOCKER_HOST`.
            let is_link = path.is_symlink() || std::env::var_os("DOCKER_HOST").is_some();
            all.insert(path, (runtime == Runtime::Podman || !is_link).then_some(runtime));
        }
        all.extend(named.into_iter().flatten().map(|path| (path.clone(), None)));
        all.into_iter().map(|(path, runtime)| Socket { path, runtime }).collect()
    }

    fn list(&self, keys: &[Key]) -> io::Result<Vec<(Key, Owner)>> {
        let ids = keys.iter().filter_map(|key| if let Key::Container(_, id) = key { Some(id) } else { None });
        let ids: Vec<_> = ids.map(|id| format!("%22{id}%22")).collect();
        // A container has its cgroup before it counts as running.
        let (query, patience) = match ids.len() {
            0 => (String::new(), PATIENCE[1]),
            1..=MOST_IDS_ASKED => {
                (format!("?all=1&filters=%7B%22id%22%3A%5B{}%5D%7D", ids.join("%2C")), PATIENCE[0])
            }
            _ => ("?all=1".to_owned(), PATIENCE[1]),
        };
        let (user, stream) =
            (user_of(&self.path.metadata()?), Until(self.connect(patience)?, Instant::now() + patience));
        let body = http::get(stream, &format!("/containers/json{query}"), "Host: localhost\r\n")?;
        let mut json = serde_json::Deserializer::from_reader(BufReader::new(body.take(LONGEST_LIST_BYTES)));
        let owner = |Container { id, names, labels }| {
            // The others are those of its links, such as `/web/db`.
            let name = names.into_iter().flatten().min_by_key(|name| name.matches('/').count())?;
            let owner = Owner::new(Kind::Container, name.strip_prefix('/').unwrap_or(&name));
            let owner = Owner { labels: labels.unwrap_or_default(), user, ..owner };
            // The answer does not say which runtime gave it.
            Some(RUNTIMES.map(|(runtime, ..)| (Key::Container(runtime, id.clone()), owner.clone())))
        };
        let containers = Option::<Vec<Container>>::deserialize(&mut json)?.unwrap_or_default();
        Ok(containers.into_iter().filter_map(owner).flatten().collect())
    }

    /// The timeout must come first, since a connection waits while the runtime's backlog is full.
    fn connect(&self, patience: Duration) -> io::Result<UnixStream> {
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        for side in [Timeout::Send, Timeout::Recv] {
            set_socket_timeout(&socket, side, Some(patience))?;
        }
        rustix::net::connect(&socket, &SocketAddrUnix::new(&self.path)?)?;
        Ok(socket.into())
    }
}

impl Source for Socket {
    /// A question would start a runtime that systemd listens for, so each usual one is asked only of its own.
    fn knows(&self, key: &Key) -> bool {
        matches!(key, Key::Container(runtime, _) if self.runtime.is_none_or(|own| own == *runtime))
    }

    fn ask(&self, keys: &[Key]) -> Answer {
        self.list(keys).map_err(explain)
    }

    fn check(&self) -> Answer {
        if self.runtime.is_none() {
            self.ask(&[])
        } else {
            self.path.metadata().map(|_| Vec::new()).map_err(explain)
        }
    }

    /// Most machines have one runtime, so the other's absence is no fault until it has a container.
    fn is_expected(&self, has_keys: bool) -> bool {
        let is_alternative = |(runtime, _): &(Runtime, PathBuf)| !has_keys || self.runtime == Some(*runtime);
        self.runtime.is_none()
            || self.path.exists()
            || !usual().into_iter().filter(is_alternative).any(|(_, path)| path.exists())
    }
}

fn explain(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
            "nothing listens there; start Docker or podman.socket, or set container-sockets".to_owned()
        }
        _ => http::explain(&error),
    }
}
