//! The pods of this node: from the API server where iofair is a pod itself, and else from the kubelet's folders.

mod cluster;
mod logs;

pub use cluster::Cluster;
pub use logs::PodLogs;

/// Only the API server gives UIDs with dashes. A static pod, such as etcd, goes by a hash.
fn is_static(uid: &str) -> bool {
    !uid.contains('-')
}
