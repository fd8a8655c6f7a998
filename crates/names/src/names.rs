//! Keeps a [`Directory`] up to date. Each source has a thread, so one that hangs delays nothing else.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::pods::{Cluster, PodLogs};
use crate::shared::{Shared, SourceHandle};
use crate::source::poll;
use crate::{Directory, Key, Kind, containers, vms};

/// Where to ask, and what a policy cannot do without.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sources {
    /// `None` for the usual ones, of which most machines lack some.
    pub container_sockets: Option<Vec<PathBuf>>,
    /// The sources of these are asked even while no cgroup needs them, so that a fault shows early.
    pub selected: BTreeSet<Kind>,
}

/// Its threads end soon after it is dropped.
pub struct Names {
    pub sources: Sources,
    shared: Arc<Shared>,
}

impl Names {
    /// It starts from what is `known`.
    pub fn start(sources: Sources, known: &Directory) -> Names {
        let cluster = Cluster::from_environment();
        let names = Names { sources: sources.clone(), shared: Arc::default() };
        names.shared.lock().directory =
            Arc::new(Directory { is_node: cluster.is_some(), sources: Default::default(), ..known.clone() });
        let is_selected = |kind| sources.selected.contains(&kind);
        for socket in containers::Socket::all(sources.container_sockets.as_deref()) {
            let is_needed = is_selected(Kind::Container);
            names.spawn(socket.path.display().to_string(), move |handle| poll(&handle, &socket, is_needed));
        }
        names.spawn(vms::SOURCE.into(), |handle| poll(&handle, &vms::Domains, false));
        let is_needed = is_selected(Kind::Pod);
        match cluster {
            Some(cluster) => names.spawn(cluster.address(), move |handle| cluster.follow(&handle)),
            None => names.spawn(PodLogs::FOLDER.into(), move |handle| poll(&handle, &PodLogs, is_needed)),
        }
        names
    }

    fn spawn(&self, name: String, work: impl FnOnce(SourceHandle) + Send + 'static) {
        let handle = || SourceHandle { name: name.clone(), shared: Arc::clone(&self.shared) };
        let mut state = self.shared.lock();
        state.sources.insert(name.clone());
        state.behind.insert(name.clone());
        drop(state);
        let its_handle = handle();
        if let Err(error) = std::thread::Builder::new().name("names".into()).spawn(move || work(its_handle)) {
            handle().tell(Some(Some(format!("cannot start a thread: {error}"))));
        }
    }

    /// It is the same one until something changes.
    pub fn directory(&self) -> Arc<Directory> {
        Arc::clone(&self.shared.lock().directory)
    }

    /// From now on it looks for these, and forgets all others.
    pub fn want(&self, keys: BTreeSet<Key>) {
        let mut state = self.shared.lock();
        if !state.directory.owners.keys().all(|key| keys.contains(key)) {
            Arc::make_mut(&mut state.directory).owners.retain(|key, _| keys.contains(key));
        }
        if *state.wanted != keys {
            (state.wanted, state.behind) = (Arc::new(keys), state.sources.clone());
            self.shared.changed.notify_all();
        }
    }

    pub fn want_too(&self, keys: Vec<Key>) {
        let wanted = Arc::clone(&self.shared.lock().wanted);
        if !keys.iter().all(|key| wanted.contains(key)) {
            self.want(wanted.iter().cloned().chain(keys).collect());
        }
    }

    /// Waits until each source has been asked for what is wanted. One that takes longer counts as failed.
    pub fn settled(&self, patience: Duration) -> Arc<Directory> {
        let state = self.shared.wait_while(patience, |state| !state.behind.is_empty());
        let mut directory = Arc::clone(&state.directory);
        for name in &state.behind {
            let fault = Arc::make_mut(&mut directory).sources.entry(name.clone()).or_default();
            fault.get_or_insert_with(|| format!("it has not answered in {} ms", patience.as_millis()));
        }
        directory
    }
}

impl Drop for Names {
    fn drop(&mut self) {
        self.shared.lock().has_ended = true;
        self.shared.changed.notify_all();
    }
}
