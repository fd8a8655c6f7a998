//! Watches the API server for the pods of this node. A watch begins with those that exist, so no other right is needed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, Read};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde::Deserialize;

use crate::http::{self, Until};
use crate::shared::SourceHandle;
use crate::{Key, Owner};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const PATIENCE: Duration = Duration::from_secs(5);
/// The server ends a watch after this long, so a longer silence is a lost connection.
const WATCH: Duration = Duration::from_secs(120);
const PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(10));
const FIRST_PODS: Duration = Duration::from_secs(1);
/// etcd stores no object over 1.5 MiB.
const LONGEST_EVENT_BYTES: u64 = 8 << 20;
/// A node runs 110 by default, and keeps those that have finished until they are deleted.
const MOST_PODS: usize = 20_000;
/// That of `system-cluster-critical`.
const CRITICAL_PRIORITY: i64 = 2_000_000_000;
const MIRROR: &str = "kubernetes.io/config.mirror";

pub struct Cluster {
    host: String,
    port: u16,
    node: String,
}

#[derive(Deserialize)]
struct Event {
    r#type: String,
    object: Pod,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pod {
    metadata: Metadata,
    spec: Spec,
    /// Of an error, in the place of a pod.
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    namespace: String,
    name: String,
    uid: String,
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    priority: i64,
}

impl Pod {
    fn into_entry(self) -> (Key, Owner) {
        let Metadata { namespace, name, uid, mut annotations } = self.metadata;
        // The server has only a mirror of a static pod, which has a UID of its own.
        let uid = annotations.remove(MIRROR).filter(|hash| super::is_static(hash)).unwrap_or(uid);
        annotations.retain(|key, _| key.starts_with("iofair/"));
        let is_critical = super::is_static(&uid) || self.spec.priority >= CRITICAL_PRIORITY;
        (Key::Pod(uid), Owner { labels: annotations, is_critical, ..Owner::pod(&namespace, &name) })
    }
}

impl Cluster {
    /// The kubelet sets the first two in every pod, and the DaemonSet the last.
    pub fn from_environment() -> Option<Cluster> {
        let [host, port, node] = ["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "NODE_NAME"]
            .map(|it| std::env::var(it).ok());
        Some(Cluster { host: host?, port: port?.parse().ok()?, node: node? })
    }

    fn authority(&self) -> String {
        let Cluster { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    pub fn address(&self) -> String {
        format!("https://{}", self.authority())
    }

    /// A pod is mostly told of before it has a cgroup, so one thread keeps them all and another enters the wanted.
    pub(crate) fn follow(&self, handle: &SourceHandle) {
        let pods = Mutex::new(BTreeMap::<Key, Owner>::new());
        let lock = || pods.lock().unwrap_or_else(PoisonError::into_inner);
        let started = Instant::now();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut wanted = Arc::default();
                while let Some(now_wanted) = handle.wanted(&wanted, WATCH) {
                    wanted = now_wanted;
                    let pods = lock();
                    let known = wanted.iter().filter_map(|key| Some((key.clone(), pods.get(key)?.clone())));
                    handle.enter(known);
                    drop(pods);
                    // Nothing marks the end of the pods with which a watch begins.
                    while started.elapsed() < FIRST_PODS && !has_all(handle, &wanted) {
                        std::thread::sleep(FIRST_PODS / 50);
                    }
                }
            });
            let mut pause = PAUSES.0;
            while !handle.has_ended() {
                let began = Instant::now();
                let watched = self.open().and_then(|events| {
                    lock().clear();
                    handle.tell(Some(None));
                    read_events(events, |is_deleted, (key, owner)| {
                        let mut pods = lock();
                        if is_deleted {
                            pods.remove(&key);
                        } else if pods.len() < MOST_PODS {
                            pods.insert(key.clone(), owner.clone());
                        }
                        handle.enter([(key, owner)]);
                        !handle.has_ended()
                    })
                });
                watched.err().into_iter().for_each(|error| handle.tell(Some(Some(http::explain(&error)))));
                pause = if began.elapsed() > PAUSES.1 { PAUSES.0 } else { (pause * 2).min(PAUSES.1) };
                std::thread::sleep(pause);
            }
        });
    }

    /// The token is read each time, as the kubelet renews it.
    fn open(&self) -> io::Result<impl BufRead> {
        let file = |name| {
            let why =
                |error| format!("cannot read {ACCOUNT}/{name}: {error}; give the pod its service account");
            std::fs::read_to_string(format!("{ACCOUNT}/{name}")).map_err(|error| io::Error::other(why(error)))
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(file("ca.crt")?.as_bytes()).flatten());
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs only a C compiler")]
        let config = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = config.with_safe_default_protocol_versions().map_err(io::Error::other)?;
        let config = config.with_root_certificates(roots).with_no_client_auth();
        let name = ServerName::try_from(self.host.clone()).map_err(io::Error::other)?;
        let tls = ClientConnection::new(Arc::new(config), name).map_err(io::Error::other)?;
        let address = self.authority().to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound)?;
        let socket = TcpStream::connect_timeout(&address, PATIENCE)?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let (node, seconds) = (&self.node, WATCH.as_secs());
        let target =
            format!("/api/v1/pods?watch=1&fieldSelector=spec.nodeName%3D{node}&timeoutSeconds={seconds}");
        let headers =
            format!("Host: {}\r\nAuthorization: Bearer {}\r\n", self.authority(), file("token")?.trim());
        let stream = Until(StreamOwned::new(tls, socket), Instant::now() + WATCH + 2 * PATIENCE);
        let events = http::get(stream, &target, &headers)?;
        events.get_ref().0.sock.set_read_timeout(Some(WATCH + PATIENCE))?;
        Ok(events)
    }
}

fn has_all(handle: &SourceHandle, wanted: &BTreeSet<Key>) -> bool {
    let directory = handle.directory();
    wanted.iter().all(|key| !matches!(key, Key::Pod(_)) || directory.owners.contains_key(key))
}

/// `take` is told whether the pod has been deleted, and returns whether to go on.
fn read_events(mut events: impl BufRead, mut take: impl FnMut(bool, (Key, Owner)) -> bool) -> io::Result<()> {
    let mut line = Vec::new();
    while events.by_ref().take(LONGEST_EVENT_BYTES).read_until(b'\n', &mut line)? > 0 {
        let Event { r#type, object } = serde_json::from_slice(&std::mem::take(&mut line))?;
        if r#type == "ERROR" {
            return Err(io::Error::other(object.message));
        } else if !take(r#type == "DELETED", object.into_entry()) {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn static_and_critical_pods_are_told_from_the_rest() {
        let event = |uid: &str, annotations: &str, priority: i64| {
            let metadata =
                format!(r#"{{"namespace":"a","name":"b","uid":"{uid}","annotations":{{{annotations}}}}}"#);
            format!(
                r#"{{"type":"ADDED","object":{{"metadata":{metadata},"spec":{{"priority":{priority}}}}}}}"#
            ) + "\n"
        };
        let events = [
            event("1-1", r#""iofair/max":"1MB/s""#, 1_000_000_000),
            event("2-2", "", CRITICAL_PRIORITY),
            event("3-3", &format!(r#""{MIRROR}":"33""#), 0),
            event("4-4", &format!(r#""{MIRROR}":"1-1""#), 0),
        ];
        let mut pods = Vec::new();
        let take = |_, (key, owner): (Key, Owner)| {
            pods.push((key, owner.is_critical, owner.requested_settings().count()));
            true
        };
        read_events(events.concat().as_bytes(), take).unwrap();
        let expected = [("1-1", false, 1), ("2-2", true, 0), ("33", true, 0), ("4-4", false, 0)];
        assert_eq!(
            pods,
            expected.map(|(uid, is_critical, requested_settings)| (
                Key::Pod(uid.into()),
                is_critical,
                requested_settings
            ))
        );
    }
}
