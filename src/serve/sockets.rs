//! The daemon's listening sockets, from a policy's wish to the engine's hands.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::path::Path;

use anyhow::{Context, bail};
use iofair::accounts::UnixGroup;
use iofair::policy::{Address, Policy};
use iofair::runtime;
use iofair::socket::{self, BACKLOG, LONGEST_PATH_BYTES, RETRY_PAUSE, SocketFile, TEARDOWN};
use iofair_engine::{Engine, Listener, ListenerId};

/// The sockets in use.
pub struct Sockets {
    nbd: Vec<(Endpoint, ListenerId)>,
    group: Option<UnixGroup>,
    pub control: SocketFile,
    metrics: Option<(Address, Vec<TcpListener>)>,
}

struct Endpoint {
    address: Address,
    /// With the real host and port.
    bound: String,
    file: Option<SocketFile>,
}

/// The new sockets that a policy needs, with their paths found free. No NBD socket is visible yet.
pub struct Claim {
    wanted: Vec<Address>,
    missing: Vec<Address>,
    group: Option<UnixGroup>,
    control: Option<SocketFile>,
    metrics: Option<(Address, Vec<TcpListener>)>,
    pub follows_a_crash: bool,
}

/// The new sockets, listening. Clients wait in their backlogs until the engine has them.
pub struct Bound {
    wanted: Vec<Address>,
    nbd: Vec<(Endpoint, Listener)>,
    group: Option<UnixGroup>,
    control: Option<SocketFile>,
    metrics: Option<(Address, Vec<TcpListener>)>,
}

impl Claim {
    pub fn new(policy: &Policy, current: Option<&Sockets>) -> anyhow::Result<Self> {
        let group = policy.socket_group.clone();
        if let Some(UnixGroup { name, .. }) = group.as_ref().filter(|group| !group.is_ours()) {
            bail!(
                "socket-group is {name:?}, which the daemon's user is not in; add the user, or choose another"
            );
        }
        let mut follows_a_crash = false;
        let mut vacate = |path: &Path| {
            runtime::prepare_for(path)?;
            socket::vacate(path).map(|was_stale| follows_a_crash |= was_stale)
        };
        // The control socket is bound at once: of two daemons that start together, only one gets further.
        let path = policy.control_path();
        let mut control = None;
        if !current.is_some_and(|now| now.control.path() == path && now.control.is_in_place()) {
            vacate(&path)?;
            control.insert(SocketFile::bind(&path)?).listener().set_nonblocking(true)?;
        }
        let wanted = policy.addresses();
        let mut missing = wanted.clone();
        let serving = current.iter().flat_map(|now| &now.nbd).filter(|(endpoint, _)| endpoint.is_in_place());
        serving.for_each(|(endpoint, _)| missing.retain(|address| *address != endpoint.address));
        for address in &missing {
            if let Address::Unix(path) = address {
                vacate(path)?;
            }
        }
        let metrics = match (&policy.metrics, current.and_then(|now| now.metrics.as_ref())) {
            (None, _) => None,
            (Some(address), Some((bound, listeners))) if address == bound => Some((
                address.clone(),
                listeners.iter().map(TcpListener::try_clone).collect::<Result<_, _>>()?,
            )),
            (Some(address), _) => {
                Some((address.clone(), bind_tcp(address, follows_a_crash).context("cannot serve metrics")?))
            }
        };
        Ok(Self { wanted, missing, group, control, metrics, follows_a_crash })
    }

    /// Binds TCP first and the first path last, so that whoever waits for that path finds all else ready.
    pub fn bind(mut self) -> anyhow::Result<Bound> {
        self.missing.sort_by_key(|address| matches!(address, Address::Tcp { .. }));
        let mut nbd = Vec::new();
        if let Some(group) = &self.group {
            self.wanted.iter().try_for_each(|address| clear_the_way(address, group))?;
        }
        for address in self.missing.iter().rev() {
            let endpoint = |bound, file| Endpoint { address: address.clone(), bound, file };
            match address {
                Address::Tcp { .. } => {
                    for listener in bind_tcp(address, self.follows_a_crash)? {
                        nbd.push((
                            endpoint(listener.local_addr()?.to_string(), None),
                            Listener::Tcp(listener),
                        ));
                    }
                }
                Address::Unix(path) => {
                    if path.as_os_str().len() > LONGEST_PATH_BYTES {
                        log::warn!(
                            "{path:?} is over {LONGEST_PATH_BYTES} bytes: clients need a relative path or a link to it"
                        );
                    }
                    let file = SocketFile::bind_for(path, self.group.as_ref())?;
                    let listener = Listener::Unix(file.listener().try_clone()?);
                    nbd.push((endpoint(address.to_string(), Some(file)), listener));
                }
            }
        }
        Ok(Bound {
            wanted: self.wanted,
            nbd,
            group: self.group,
            control: self.control,
            metrics: self.metrics,
        })
    }
}

impl Sockets {
    pub fn new(mut bound: Bound, engine: &mut Engine) -> anyhow::Result<Self> {
        let control = bound.control.take().context("no control socket was bound")?;
        let mut sockets = Self { nbd: Vec::new(), group: None, control, metrics: None };
        sockets.update(bound, engine);
        Ok(sockets)
    }

    pub fn update(&mut self, bound: Bound, engine: &mut Engine) {
        let unwanted =
            |endpoint: &Endpoint| !bound.wanted.contains(&endpoint.address) || !endpoint.is_in_place();
        for (_, id) in self.nbd.extract_if(.., |(endpoint, _)| unwanted(endpoint)) {
            engine.unlisten(id);
        }
        if self.group != bound.group {
            self.group = bound.group;
            for file in self.nbd.iter().filter_map(|(endpoint, _)| endpoint.file.as_ref()) {
                if let Err(error) = file.share(self.group.as_ref()) {
                    log::error!("cannot change who may use the socket {:?}: {error}", file.path());
                }
            }
        }
        self.metrics = bound.metrics;
        self.nbd
            .extend(bound.nbd.into_iter().map(|(endpoint, listener)| (endpoint, engine.listen(listener))));
        self.nbd.sort_by_key(|(endpoint, _)| {
            bound.wanted.iter().position(|address| *address == endpoint.address)
        });
        if let Some(control) = bound.control {
            self.control = control;
        }
    }

    pub fn metrics(&self) -> &[TcpListener] {
        self.metrics.as_ref().map_or(&[], |(_, listeners)| listeners)
    }

    pub fn metrics_addresses(&self) -> Vec<String> {
        self.metrics().iter().filter_map(|listener| Some(listener.local_addr().ok()?.to_string())).collect()
    }

    pub fn addresses(&self) -> Vec<String> {
        self.nbd.iter().map(|(endpoint, _)| endpoint.bound.clone()).collect()
    }
}

impl Endpoint {
    fn is_in_place(&self) -> bool {
        self.file.as_ref().is_none_or(SocketFile::is_in_place)
    }
}

/// Opens the runtime folder to `group`, and names any other folder that is closed to it.
pub fn clear_the_way(address: &Address, group: &UnixGroup) -> anyhow::Result<()> {
    let Address::Unix(path) = address else { return Ok(()) };
    runtime::open_for(path).with_context(|| format!("cannot let group {:?} reach {path:?}", group.name))?;
    if let Some(folder) = socket::barrier(path, group) {
        log::warn!(
            "group {:?} may not enter {folder:?}, so it cannot reach {path:?}; move the socket, or open that folder",
            group.name
        );
    }
    Ok(())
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
