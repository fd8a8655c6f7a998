//! What the sources' threads share with the reader of names.

use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::{Directory, Key, Owner};

#[derive(Default)]
pub(crate) struct State {
    pub directory: Arc<Directory>,
    /// Those of the cgroups that exist. The directory keeps nothing else, so that bounds it.
    pub wanted: Arc<BTreeSet<Key>>,
    /// The sources that have yet to say what they know of those.
    pub behind: BTreeSet<String>,
    pub sources: BTreeSet<String>,
    pub has_ended: bool,
}

#[derive(Default)]
pub(crate) struct Shared {
    state: Mutex<State>,
    pub changed: Condvar,
}

/// What one source has: it learns through this which keys are wanted, and enters the owners that it finds.
pub(crate) struct SourceHandle {
    pub name: String,
    pub shared: Arc<Shared>,
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn wait_while(
        &self,
        patience: Duration,
        waits: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'_, State> {
        self.changed
            .wait_timeout_while(self.lock(), patience, waits)
            .unwrap_or_else(PoisonError::into_inner)
            .0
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
            // One user's runtime must not rename another's container.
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
