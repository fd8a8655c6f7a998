//! Keeps a [`Directory`] up to date. Each source has a thread, so one that hangs delays nothing else.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::pods::{Cluster, PodLogs};
use crate::source::poll;
use crate::{Directory, Key, Kind, Owner, containers, vms};

/// Where to ask, and what a policy cannot do without.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sources {
    /// `None` for the usual ones, of which most machines lack some.
    pub container_sockets: Option<Vec<PathBuf>>,
    /// The sources of these are asked even while no cgroup needs them, so that a fault shows early.
    pub selected: BTreeSet<Kind>,
}

#[derive(Default)]
struct State {
    directory: Arc<Directory>,
    /// Those of the cgroups that exist. The directory keeps nothing else, so that bounds it.
    wanted: Arc<BTreeSet<Key>>,
    /// The sources that have yet to say what they know of those.
    behind: BTreeSet<String>,
    sources: BTreeSet<String>,
    has_ended: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

/// Its threads end soon after it is dropped.
pub struct Names {
    pub sources: Sources,
    shared: Arc<Shared>,
}

/// A source's own way to the directory.
pub(crate) struct SourceHandle {
    name: String,
    shared: Arc<Shared>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(&self, patience: Duration, waits: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.changed
            .wait_timeout_while(self.lock(), patience, waits)
            .unwrap_or_else(PoisonError::into_inner)
            .0
    }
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

impl SourceHandle {
    /// Waits until other keys are wanted than those `seen`. `None` means that its work is over.
    pub fn wanted(&self, seen: &Arc<BTreeSet<Key>>, patience: Duration) -> Option<Arc<BTreeSet<Key>>> {
        let mut state = self.shared.lock();
        if Arc::ptr_eq(&state.wanted, seen) && state.behind.remove(&self.name) {
            self.shared.changed.notify_all();
        }
        drop(state);
        let state = self.shared.wait_while(patience, |it| !it.has_ended && Arc::ptr_eq(&it.wanted, seen));
        (!state.has_ended).then(|| Arc::clone(&state.wanted))
    }

    pub fn directory(&self) -> Arc<Directory> {
        Arc::clone(&self.shared.lock().directory)
    }

    pub fn has_ended(&self) -> bool {
        self.shared.lock().has_ended
    }

    /// A name stays for as long as it is wanted, and so outlasts a source that fails.
    pub fn enter(&self, owners: impl IntoIterator<Item = (Key, Owner)>) {
        let mut state = self.shared.lock();
        let State { directory, wanted, .. } = &mut *state;
        for (key, owner) in owners {
            // One user's runtime must not unname another's container.
            let is_news = |known: &Arc<Owner>| **known != owner && [0, known.user].contains(&owner.user);
            if wanted.contains(&key) && directory.owners.get(&key).is_none_or(is_news) {
                Arc::make_mut(directory).owners.insert(key, owner.into());
            }
        }
    }

    /// `None` takes the source off the list.
    pub fn tell(&self, fault: Option<Option<String>>) {
        let directory = &mut self.shared.lock().directory;
        if directory.sources.get(&self.name) != fault.as_ref() {
            let sources = &mut Arc::make_mut(directory).sources;
            sources.remove(&self.name);
            sources.extend(fault.map(|fault| (self.name.clone(), fault)));
        }
    }
}
