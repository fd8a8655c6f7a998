//! The daemon's listening sockets, from the policy's addresses to the acceptor.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, bail};
use iofair::os::accounts::UnixGroup;
use iofair::os::socket::{BACKLOG, Draft, LONGEST_PATH_BYTES, RETRY_PAUSE, SocketFile, TEARDOWN};
use iofair::policy::{Address, Policy};
use iofair_engine::{Acceptor, ListenerId};
use iofair_link::Passed;
use serde::{Deserialize, Serialize};

use super::file_requests;
use crate::daemon::files::open_to_group;

type MetricsListeners = Option<(Address, Arc<Vec<Passed<TcpListener>>>)>;

/// The sockets in use. Their paths are removed by `iofair files`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sockets {
    nbd: Vec<Endpoint>,
    group: Option<UnixGroup>,
    pub control: Arc<SocketFile>,
    metrics: MetricsListeners,
}

#[derive(Clone, Serialize, Deserialize)]
struct Endpoint {
    address: Address,
    /// With the real host and port.
    bound: String,
    listener: Arc<Listener>,
    #[serde(skip)]
    accepted_as: Option<ListenerId>,
}

#[derive(Serialize, Deserialize)]
enum Listener {
    Unix(SocketFile),
    Tcp(Passed<TcpListener>),
}

/// The new sockets that a policy needs, bound. No NBD socket's path is visible yet.
pub struct NewSockets {
    wanted: Vec<Address>,
    tcp: Vec<Endpoint>,
    drafts: Vec<(Address, Draft)>,
    group: Option<UnixGroup>,
    pub control: Arc<SocketFile>,
    metrics: MetricsListeners,
}

impl NewSockets {
    pub fn new(policy: &Policy, current: Option<&Sockets>) -> anyhow::Result<Self> {
        let group = policy.socket_group.clone();
        if let Some(UnixGroup { name, .. }) = group.as_ref().filter(|group| !group.is_ours()) {
            bail!(
                "socket-group is {name:?}, which the daemon's user is not in; add the user, or choose another"
            );
        }
        // The control socket appears at once: of two daemons that start together, only one gets further.
        let (path, mut follows_a_crash) = (policy.control_path(), false);
        let control =
            match current.map(|now| &now.control).filter(|it| it.path() == path && it.name().is_in_place()) {
                Some(kept) => Arc::clone(kept),
                None => {
                    let draft;
                    (draft, follows_a_crash) = file_requests::draft(&path, None)?;
                    Arc::new(draft.publish()?)
                }
            };
        control.listener().set_nonblocking(true)?;
        let (wanted, mut tcp, mut drafts) = (policy.addresses(), Vec::new(), Vec::new());
        let serving: Vec<_> = current.iter().flat_map(|now| &now.nbd).filter(|it| it.is_in_place()).collect();
        for address in wanted.iter().filter(|address| serving.iter().all(|it| it.address != **address)) {
            let Address::Unix(path) = address else {
                for listener in bind_tcp(address, follows_a_crash)? {
                    let bound = listener.local_addr()?.to_string();
                    tcp.push(Endpoint::new(address.clone(), bound, Listener::Tcp(Passed(listener))));
                }
                continue;
            };
            if path.as_os_str().len() > LONGEST_PATH_BYTES {
                log::warn!(
                    "{path:?} is over {LONGEST_PATH_BYTES} bytes: clients need a relative path or a link to it"
                );
            }
            let (draft, was_taken) = file_requests::draft(path, group.as_ref())?;
            follows_a_crash |= was_taken;
            drafts.push((address.clone(), draft));
        }
        for address in &wanted {
            if let (Address::Unix(path), Some(group)) = (address, &group) {
                open_to_group(path, group)?;
            }
        }
        let metrics = match (&policy.metrics, current.and_then(|now| now.metrics.as_ref())) {
            (None, _) => None,
            (Some(address), Some(kept)) if *address == kept.0 => Some(kept.clone()),
            (Some(address), _) => {
                let listeners = bind_tcp(address, follows_a_crash).context("cannot serve metrics")?;
                Some((address.clone(), Arc::new(listeners.into_iter().map(Passed).collect())))
            }
        };
        Ok(Self { wanted, tcp, drafts, group, control, metrics })
    }

    /// Puts them in place of the `current` ones. Also returns why some are missing.
    pub fn commit(self, current: Option<&Sockets>, acceptor: &Acceptor) -> (Sockets, Vec<anyhow::Error>) {
        let Self { wanted, tcp, drafts, group, control, metrics } = self;
        let earlier = current.iter().flat_map(|now| now.nbd.clone());
        let (mut nbd, unwanted): (Vec<_>, _) =
            earlier.partition(|it| wanted.contains(&it.address) && it.is_in_place());
        unwanted.iter().filter_map(|it| it.accepted_as).for_each(|id| acceptor.unlisten(id));
        let old_control = current.map(|now| &now.control).filter(|old| !Arc::ptr_eq(old, &control));
        file_requests::remove(unwanted.iter().filter_map(Endpoint::file).chain(old_control.map(Arc::as_ref)));
        let regrouped =
            nbd.iter().filter_map(Endpoint::file).filter(|_| current.is_some_and(|now| now.group != group));
        let mut errors: Vec<_> =
            file_requests::share(regrouped, group.as_ref()).into_iter().map(anyhow::Error::msg).collect();
        nbd.extend(tcp);
        // The first path last, so that whoever waits for that finds all else ready.
        for (address, draft) in drafts.into_iter().rev() {
            let endpoint = |file| Endpoint::new(address.clone(), address.to_string(), Listener::Unix(file));
            errors.extend(draft.publish().map(|file| nbd.push(endpoint(file))).err());
        }
        nbd.sort_by_key(|endpoint| wanted.iter().position(|address| *address == endpoint.address));
        let mut sockets = Sockets { nbd, group, control, metrics };
        errors.extend(sockets.accept(acceptor).context("cannot accept NBD clients").err());
        (sockets, errors)
    }
}

impl Sockets {
    pub fn files(&self) -> impl Iterator<Item = &SocketFile> {
        self.nbd.iter().filter_map(Endpoint::file).chain([&*self.control])
    }

    pub fn metrics(&self) -> &[Passed<TcpListener>] {
        self.metrics.as_ref().map_or(&[], |(_, listeners)| listeners)
    }

    pub fn metrics_addresses(&self) -> Vec<String> {
        self.metrics().iter().filter_map(|listener| Some(listener.0.local_addr().ok()?.to_string())).collect()
    }

    pub fn addresses(&self) -> Vec<String> {
        self.nbd.iter().map(|endpoint| endpoint.bound.clone()).collect()
    }

    pub fn accept(&mut self, acceptor: &Acceptor) -> io::Result<()> {
        for endpoint in self.nbd.iter_mut().filter(|endpoint| endpoint.accepted_as.is_none()) {
            let listener = match &*endpoint.listener {
                Listener::Unix(file) => file.listener().as_fd(),
                Listener::Tcp(Passed(listener)) => listener.as_fd(),
            };
            endpoint.accepted_as = Some(acceptor.listen(listener.try_clone_to_owned()?));
        }
        Ok(())
    }
}

impl Endpoint {
    fn new(address: Address, bound: String, listener: Listener) -> Self {
        Self { address, bound, listener: Arc::new(listener), accepted_as: None }
    }

    fn file(&self) -> Option<&SocketFile> {
        if let Listener::Unix(file) = &*self.listener { Some(file) } else { None }
    }

    fn is_in_place(&self) -> bool {
        self.file().is_none_or(|file| file.name().is_in_place())
    }
}

/// Listens on each of the host's addresses that this machine has.
fn bind_tcp(address: &Address, patient: bool) -> anyhow::Result<Vec<TcpListener>> {
    let Address::Tcp { host, port } = address else { bail!("{address} is not HOST:PORT") };
    let (host, port) = (host.as_str(), *port);
    let mut targets: Vec<SocketAddr> = match host {
        // Not looked up: the policy's check took it for loopback.
        "localhost" => vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()],
        _ => (host, port).to_socket_addrs().with_context(|| format!("cannot look up {address}"))?.collect(),
    };
    targets.sort();
    targets.dedup();
    let deadline = std::time::Instant::now() + TEARDOWN;
    let (mut listeners, mut failure) = (Vec::new(), io::ErrorKind::AddrNotAvailable.into());
    for target in targets {
        loop {
            match TcpListener::bind(target) {
                Ok(listener) => {
                    rustix::net::listen(&listener, BACKLOG)?;
                    listener.set_nonblocking(true)?;
                    listeners.push(listener);
                }
                Err(error) if error.kind() != io::ErrorKind::AddrInUse => failure = error,
                Err(_) if patient && std::time::Instant::now() < deadline => {
                    std::thread::sleep(RETRY_PAUSE);
                    continue;
                }
                Err(_) => bail!(
                    "{target} is in use; choose another port, or stop what listens there (if that is this daemon, \
                     remove the old address in one reload and add the new one in the next)"
                ),
            }
            break;
        }
    }
    if listeners.is_empty() {
        return Err(failure).with_context(|| format!("cannot listen on {address}"));
    }
    Ok(listeners)
}
