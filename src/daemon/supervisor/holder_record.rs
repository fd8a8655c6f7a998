//! Keeps a record of who holds the exclusive volumes, and of the moves between daemons, for the next daemon.
//!
//! It lies beside the control socket, and exists only while there is something in it.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use iofair::Usage;
use iofair::policy::{Policy, Running, SharedImage, Transient};
use iofair_engine::Catalog;
use serde::{Deserialize, Serialize};

use super::{file_requests, lock};

const VERSION: u32 = 1;
/// Between two writes, as each takes a process.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    writers: Option<String>,
    #[serde(rename = "sharing")]
    shared_images: BTreeMap<String, SharedImage>,
}

pub struct HolderRecord {
    catalog: Arc<Catalog>,
    /// The file, and the moves that belong in it.
    wanted: Mutex<(PathBuf, BTreeMap<String, SharedImage>)>,
    /// The last that was written, or `None` once the daemon stops.
    written: Mutex<Option<Written>>,
}

#[derive(PartialEq)]
struct Written(Option<(PathBuf, String)>);

fn file(policy: &Policy) -> PathBuf {
    let mut name = policy.control_path().into_os_string();
    name.push(".holders");
    name.into()
}

/// Takes on what the last daemon has left. Also says whether there is a record.
pub fn load_into(policy: Running, catalog: &Catalog) -> Result<(Running, bool), Usage> {
    let text = file_requests::load_holders(&file(&policy));
    let stored =
        text.and_then(|it| serde_json::from_str::<Stored>(&it).ok()).filter(|it| it.version == VERSION);
    let Some(Stored { writers, shared_images, .. }) = stored else { return Ok((policy, false)) };
    writers.iter().for_each(|writers| catalog.load_writers(writers));
    Ok((policy.revised(None, Transient { shared_images, ..Transient::default() })?, true))
}

impl HolderRecord {
    pub fn start(policy: &Policy, catalog: &Arc<Catalog>, has_record: bool) -> io::Result<Arc<Self>> {
        let (changed, changes) = sync_channel(1);
        catalog.listen(changed);
        let (wanted, written) =
            (Mutex::default(), Mutex::new(Some(Written(has_record.then(|| (file(policy), String::new()))))));
        let this = Arc::new(Self { catalog: Arc::clone(catalog), wanted, written });
        this.follow(policy);
        let holders = Arc::clone(&this);
        let work = move || {
            changes
                .iter()
                .filter(|()| holders.write(&mut lock(&holders.written)))
                .for_each(|()| std::thread::sleep(PAUSE))
        };
        std::thread::Builder::new().name("iofair-holders".into()).spawn(work)?;
        Ok(this)
    }

    /// A move that has begun or ended is in the record when this returns.
    pub fn follow(&self, policy: &Policy) {
        let wanted = (file(policy), policy.transient.shared_images.clone());
        if std::mem::replace(&mut *lock(&self.wanted), wanted.clone()) != wanted {
            self.write(&mut lock(&self.written));
        }
    }

    /// Before the clients are sent away, as they will come back to the next daemon.
    pub fn stop(&self) {
        let mut written = lock(&self.written);
        self.write(&mut written);
        *written = None;
    }

    /// Returns whether there was anything to do.
    fn write(&self, written: &mut Option<Written>) -> bool {
        let (file, shared_images) = lock(&self.wanted).clone();
        let stored = Stored { version: VERSION, writers: self.catalog.save_writers(), shared_images };
        let text = serde_json::to_string(&stored)
            .ok()
            .filter(|_| stored.writers.is_some() || !stored.shared_images.is_empty());
        let wanted = Written(text.map(|text| (file, text)));
        let Some(written) = written.as_mut().filter(|it| **it != wanted) else { return false };
        let is_left = |old: &PathBuf| wanted.0.as_ref().is_none_or(|(new, _)| new != old);
        written
            .0
            .iter()
            .filter(|(old, _)| is_left(old))
            .for_each(|(old, _)| file_requests::save_holders(old, None));
        wanted.0.iter().for_each(|(file, text)| file_requests::save_holders(file, Some(text.clone())));
        *written = wanted;
        true
    }
}
