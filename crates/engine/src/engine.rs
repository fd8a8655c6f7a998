//! The engine as the daemon sees it: the threads, and changes to what they serve.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use iofair_disk::ImageError;

use crate::cache::{CacheSearch, Folder, Stuck, allowances};
use crate::disk_thread::{DiskHandle, Message};
use crate::layout::same_file;
use crate::nbd::{Acceptor, BUFFER_PAGES, Catalog};
use crate::path::CachePlans;
use crate::trace::Tracer;
use crate::{DiskSnapshot, Error, Layout, Listener, ListenerId, Trace, Volume, clock, ublk};

/// How long the clients of a volume that goes away have to get their answers. Then they are cut off.
pub(crate) const RELOAD_GRACE: Duration = Duration::from_millis(800);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

/// What a layout that is in force still lacks.
#[derive(Debug, Default)]
pub struct Shortfalls {
    /// Volumes and devices that are not served. The next change tries them again.
    pub errors: Vec<Error>,
    pub warnings: Vec<String>,
}

pub struct Engine {
    catalog: Arc<Catalog>,
    acceptor: Acceptor,
    disks: BTreeMap<String, DiskHandle>,
    volumes: Vec<Volume>,
    cache_folder: Folder,
    /// Volumes in the layout that are not served, because they lack writes that their caches have answered.
    withheld: Vec<Volume>,
    devices: ublk::Devices,
    waker: Option<Arc<OwnedFd>>,
    tracer: Option<Tracer>,
}

impl Engine {
    pub fn start(cache_folder: PathBuf, search: CacheSearch) -> Result<Self, Error> {
        let catalog = Arc::new(Catalog::default());
        let acceptor =
            Acceptor::start(Arc::clone(&catalog)).map_err(Error::system("start a thread for clients"))?;
        Ok(Self {
            catalog,
            acceptor,
            disks: BTreeMap::new(),
            volumes: Vec::new(),
            cache_folder: Folder::new(cache_folder, search),
            withheld: Vec::new(),
            devices: ublk::Devices::default(),
            waker: None,
            tracer: None,
        })
    }

    /// Serves this layout from now on; after an error, the old one stands.
    ///
    /// A volume keeps its clients if it is the same stretch of the same file, or has only grown. Any other
    /// is closed and flushed before this returns. A new one first gets what a dead daemon's cache held for it.
    pub fn apply(&mut self, layout: Layout) -> Result<Shortfalls, Error> {
        self.apply_growing(layout, || Ok(()))
    }

    /// The same for images that have yet to `grow` to their sizes, which must wait for their caches.
    pub fn apply_growing(
        &mut self,
        layout: Layout,
        grow: impl FnOnce() -> Result<(), ImageError>,
    ) -> Result<Shortfalls, Error> {
        layout.check()?;
        self.excuse_changes(true);
        let outcome = self.change_to(layout, grow);
        self.excuse_changes(false);
        outcome
    }

    fn excuse_changes(&self, is_on: bool) {
        let ask = |disk: &DiskHandle| disk.mailbox.ask(|done| Message::ExcuseChanges(is_on, done));
        let answers: Vec<_> = self.disks.values().map(ask).collect();
        answers.iter().for_each(|answer| _ = answer.recv());
    }

    fn change_to(
        &mut self,
        mut layout: Layout,
        grow: impl FnOnce() -> Result<(), ImageError>,
    ) -> Result<Shortfalls, Error> {
        let mut leaving: BTreeMap<_, _> =
            self.volumes.iter().map(|old| (old.name.clone(), old.clone())).collect();
        let (mut needs_store, mut arriving) = (BTreeSet::new(), Vec::new());
        let allowances = allowances(&layout)?;
        for volume in &layout.volumes {
            let stays = leaving.get(&volume.name).is_some_and(|old| self.carries_on(old, volume));
            let old = stays.then(|| leaving.remove(&volume.name)).flatten();
            arriving.extend(old.is_none().then(|| volume.clone()));
            needs_store.extend(old.is_none_or(|old| !old.writeback).then_some(&volume.name));
        }
        let mut device_change =
            self.devices.prepare(&layout.volumes, |it: &Volume| !leaving.contains_key(&it.name))?;
        let leaving: Vec<_> = leaving.into_values().collect();
        // First, since it needs its image unchanged, and makes room for the new caches.
        let mut stuck = self.cache_folder.recover(&arriving);
        let is_news = |stuck: &Stuck| !self.withheld.iter().any(|old| same_file(&old.image, &stuck.image));
        if let Some(index) = stuck.iter().position(is_news) {
            return Err(stuck.swap_remove(index).error);
        }
        let mut caches = CachePlans::new();
        for volume in &layout.volumes {
            if let Some(&allowance) = allowances.get(&volume.name) {
                let store = needs_store.contains(&volume.name).then(|| self.cache_folder.create(volume));
                caches.insert(volume.name.clone(), (allowance, store.transpose()?));
            }
        }
        grow().map_err(Error::Growth)?;
        let disks: BTreeSet<_> = layout.volumes.iter().map(|volume| &volume.image.disk).collect();
        let new_disks = disks.into_iter().filter(|&name| !self.disks.contains_key(name));
        let new_disks = new_disks.map(|name| Ok((name.clone(), DiskHandle::start(name)?)));
        let new_disks: std::io::Result<Vec<_>> = new_disks.collect();
        self.disks.extend(new_disks.map_err(Error::system("start a thread for a disk"))?);

        self.devices.remove_leaving(&mut device_change);
        if let Err(error) = self.retire(&leaving, RELOAD_GRACE, &mut stuck) {
            log::error!("{error}");
        }
        let mut shortfalls =
            Shortfalls { errors: self.withhold(stuck, &arriving, &mut layout), ..Shortfalls::default() };
        self.catalog.restrict(&layout);
        self.volumes = layout.volumes.clone();
        let mut by_disk: BTreeMap<&str, Vec<Volume>> = BTreeMap::new();
        for volume in &layout.volumes {
            by_disk.entry(&volume.image.disk).or_default().push(volume.clone());
        }
        self.disks.retain(|name, _| by_disk.contains_key(name.as_str()));

        for (name, volumes) in by_disk {
            let buffer_pages = BUFFER_PAGES * volumes.len() / layout.volumes.len();
            let caches = volumes.iter().filter_map(|volume| caches.remove_entry(&volume.name)).collect();
            let own = Layout { groups: layout.groups.clone(), volumes, ..Layout::default() };
            let mailbox = &self.disks[name].mailbox;
            let answer = mailbox.ask(|done| Message::Configure { layout: own, caches, buffer_pages, done });
            self.tracer.iter().for_each(|tracer| mailbox.send(Message::Trace(tracer.clone())));
            // The layout was checked, so a refusal is a fault of ours, and the rest is still worth serving.
            if let Ok(Err(error)) = answer.recv() {
                log::error!("disk {name}: {error}");
            }
        }
        // A socket may have come from a volume that is still served.
        self.withheld.iter().flat_map(|volume| &volume.exports.vhost_user).for_each(|socket| socket.pause());
        for volume in &self.volumes {
            self.catalog.offer(volume, &self.disks[&volume.image.disk].mailbox);
        }
        self.devices.start_arriving(device_change, &self.volumes, &mut shortfalls, |device| {
            let disk = self.disks.get(&device.volume.image.disk).ok_or(std::io::ErrorKind::NotFound)?;
            disk.mailbox.ask(|done| Message::Attach(device, done)).recv().map_err(std::io::Error::other)?
        });
        if let Some(waker) = self.waker.take() {
            self.wake_when_busy(waker);
        }
        Ok(shortfalls)
    }

    /// Accepts NBD clients from a listening socket.
    pub fn listen(&mut self, listener: Listener) -> ListenerId {
        self.acceptor.listen(listener)
    }

    /// Closes a listening socket. Its clients stay.
    pub fn unlisten(&mut self, id: ListenerId) {
        self.acceptor.unlisten(id);
    }

    /// Has each disk add to this eventfd once, when it next has a request; and again after each `apply`.
    pub fn wake_when_busy(&mut self, waker: Arc<OwnedFd>) {
        for disk in self.disks.values() {
            disk.mailbox.send(Message::WakeWhenBusy(Arc::clone(&waker)));
        }
        self.waker = Some(waker);
    }

    /// Records every request from now on, in place of any earlier trace.
    pub fn start_trace(&mut self) -> Trace {
        let (tracer, trace) = Tracer::new(clock::now());
        self.disks.values().for_each(|disk| disk.mailbox.send(Message::Trace(tracer.clone())));
        self.tracer = Some(tracer);
        trace
    }

    pub fn snapshot(&self) -> Vec<DiskSnapshot> {
        let answers: Vec<_> = self.disks.values().map(|disk| disk.mailbox.ask(Message::Snapshot)).collect();
        answers.iter().filter_map(|answer| answer.recv().ok()).collect()
    }

    /// Answers what clients have sent, without regard to caps, then closes and flushes every volume.
    pub fn shutdown(mut self) -> Result<(), Error> {
        self.retire_all()
    }

    fn retire_all(&mut self) -> Result<(), Error> {
        for disk in self.disks.values() {
            disk.mailbox.send(Message::LiftLimits);
        }
        self.excuse_changes(true);
        self.devices.leave();
        let volumes = std::mem::take(&mut self.volumes);
        let mut stuck = Vec::new();
        let flushed = self.retire(&volumes, SHUTDOWN_GRACE, &mut stuck);
        let mut errors = stuck.into_iter().map(|stuck| stuck.error).chain(flushed.err());
        let first = errors.next();
        errors.for_each(|error| log::error!("{error}"));
        first.map_or(Ok(()), Err)
    }

    /// Growth into a write-back volume's old place must wait for that one's cache, as a new volume would.
    fn carries_on(&self, old: &Volume, new: &Volume) -> bool {
        let gained = old.image.offset + old.image.size..new.image.offset + new.image.size;
        let is_in_the_way = |other: &Volume| {
            other.writeback && gained.contains(&other.image.offset) && same_file(&other.image, &new.image)
        };
        new.succeeds(old) && (gained.is_empty() || !self.volumes.iter().any(is_in_the_way))
    }

    /// Takes out the new volumes that would serve stale data, and lose their own when a cache is written out.
    fn withhold(&mut self, stuck: Vec<Stuck>, arriving: &[Volume], layout: &mut Layout) -> Vec<Error> {
        let (mut withheld, mut errors) = (Vec::new(), Vec::new());
        for Stuck { image, error } in stuck {
            log::error!("{error}");
            for volume in arriving.iter().filter(|new| same_file(&new.image, &image)) {
                errors.push(Error::Withheld { volume: volume.name.clone(), cause: error.to_string() });
                layout.volumes.retain(|other| other.name != volume.name);
                withheld.push(volume);
            }
        }
        self.withheld = withheld.into_iter().cloned().collect();
        errors
    }

    fn retire(&self, leaving: &[Volume], grace: Duration, stuck: &mut Vec<Stuck>) -> Result<(), Error> {
        let mut by_disk: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for volume in leaving {
            self.catalog.withdraw(&volume.name);
            by_disk.entry(&volume.image.disk).or_default().push(volume.name.clone());
        }
        let answers: Vec<_> = by_disk
            .into_iter()
            .map(|(disk, volumes)| {
                self.disks[disk].mailbox.ask(|done| Message::Retire { volumes, grace, done })
            })
            .collect();
        let mut failed: Vec<String> =
            answers.iter().filter_map(|answer| answer.recv().ok()).flatten().collect();
        // A cache that has not emptied through the scheduler has left its file behind.
        stuck.extend(self.cache_folder.finish(leaving));
        for Volume { name, image, .. } in leaving.iter().filter(|volume| !volume.image.read_only) {
            if image.file.sync_data().is_err() && !failed.contains(name) {
                failed.push(name.clone());
            }
        }
        if failed.is_empty() { Ok(()) } else { Err(Error::LastFlush(failed)) }
    }
}

impl Drop for Engine {
    /// A disk's thread may end only when the kernel has let go of its buffers.
    fn drop(&mut self) {
        if let Err(error) = self.retire_all() {
            log::error!("{error}");
        }
    }
}
