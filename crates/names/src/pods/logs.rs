//! Pods' names from the folders `NAMESPACE_NAME_UID` that the kubelet makes for their logs.

use crate::source::{Answer, Source};
use crate::{Key, Owner};

pub struct PodLogs;

impl PodLogs {
    pub const FOLDER: &str = "/var/log/pods";
}

impl Source for PodLogs {
    fn knows(&self, key: &Key) -> bool {
        matches!(key, Key::Pod(_))
    }

    fn ask(&self, _: &[Key]) -> Answer {
        let entries = std::fs::read_dir(Self::FOLDER)
            .map_err(|error| format!("{error}; run iofair on a Kubernetes node, or as its DaemonSet"))?;
        Ok(entries.flatten().filter_map(|entry| pod(entry.file_name().to_str()?)).collect())
    }
}

/// A pod's priority does not show here, so its namespace has to tell.
fn pod(folder: &str) -> Option<(Key, Owner)> {
    let [namespace, name, uid] = folder.split('_').collect::<Vec<_>>().try_into().ok()?;
    let is_critical = super::is_static(uid) || namespace == "kube-system";
    Some((Key::Pod(uid.into()), Owner { is_critical, ..Owner::pod(namespace, name) }))
}
