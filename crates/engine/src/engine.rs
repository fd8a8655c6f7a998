//! The engine as the daemon sees it: the threads, and changes to what they serve.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use crate::disk_thread::{DiskHandle, Message};
use crate::nbd::{Acceptor, BUFFER_PAGES, Catalog};
use crate::{DiskSnapshot, Error, Layout, Listener, ListenerId, Volume};

/// How long the clients of a volume that goes away have to get their answers. Then they are cut off.
const RELOAD_GRACE: Duration = Duration::from_millis(800);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

pub struct Engine {
    catalog: Arc<Catalog>,
    acceptor: Acceptor,
    disks: BTreeMap<String, DiskHandle>,
    volumes: Vec<Volume>,
    waker: Option<Arc<OwnedFd>>,
}

impl Engine {
    pub fn start() -> Result<Self, Error> {
        let catalog = Arc::new(Catalog::default());
        let acceptor =
            Acceptor::start(Arc::clone(&catalog)).map_err(Error::system("start a thread for clients"))?;
        Ok(Self { catalog, acceptor, disks: BTreeMap::new(), volumes: Vec::new(), waker: None })
    }

    /// Serves this layout from now on; after an error, the old one stands.
    ///
    /// A volume keeps its clients if it is the same stretch of the same file, or has only grown. Any other
    /// is closed and flushed before this returns.
    pub fn apply(&mut self, layout: Layout) -> Result<(), Error> {
        layout.check()?;
        let mut by_disk: BTreeMap<&str, Vec<Volume>> = BTreeMap::new();
        for volume in &layout.volumes {
            by_disk.entry(&volume.image.disk).or_default().push(volume.clone());
        }
        let new_disks = by_disk.keys().filter(|&&name| !self.disks.contains_key(name));
        let new_disks = new_disks.map(|&name| Ok((name.to_owned(), DiskHandle::start(name)?)));
        let new_disks: std::io::Result<Vec<_>> = new_disks.collect();
        self.disks.extend(new_disks.map_err(Error::system("start a thread for a disk"))?);

        let successors: BTreeMap<_, _> = layout.volumes.iter().map(|volume| (&volume.name, volume)).collect();
        let mut leaving = std::mem::replace(&mut self.volumes, layout.volumes.clone());
        leaving.retain(|old| !successors.get(&old.name).is_some_and(|new| new.succeeds(old)));
        if let Err(error) = self.retire(&leaving, RELOAD_GRACE) {
            log::error!("{error}");
        }
        self.disks.retain(|name, _| by_disk.contains_key(name.as_str()));

        for (name, volumes) in by_disk {
            let buffer_pages = BUFFER_PAGES * volumes.len() / layout.volumes.len();
            let own = Layout { groups: layout.groups.clone(), volumes };
            let mailbox = &self.disks[name].mailbox;
            let answer = mailbox.ask(|done| Message::Configure { layout: own, buffer_pages, done });
            // The layout was checked, so a refusal is a fault of ours, and the rest is still worth serving.
            if let Ok(Err(error)) = answer.recv() {
                log::error!("disk {name}: {error}");
            }
        }
        for volume in &self.volumes {
            self.catalog.offer(volume, &self.disks[&volume.image.disk].mailbox);
        }
        if let Some(waker) = self.waker.take() {
            self.wake_when_busy(waker);
        }
        Ok(())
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
        let volumes = std::mem::take(&mut self.volumes);
        self.retire(&volumes, SHUTDOWN_GRACE)
    }

    fn retire(&self, leaving: &[Volume], grace: Duration) -> Result<(), Error> {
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
