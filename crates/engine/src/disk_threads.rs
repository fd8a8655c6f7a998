//! The threads of all the disks, as the thread that changes the layout has them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use iofair_disk::Image;

use crate::cache::{Cache, CachePlans, Edit, EditNotifier, FileNumbers, ImageIdentity, allowances};
use crate::disk_thread::DiskHandle;
use crate::mailbox::Mailbox;
use crate::message::{Knowledge, Message, ParkedDisk};
use crate::wait_timer::WaitTimer;
use crate::{Disks, Error, Layout, Learned, Volume};

/// A pause is called off when the disk has answered nothing for the first of these, and after the second in any case.
const PAUSE_PATIENCE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(5));
const PAUSE_LOOK_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct DiskThreads {
    disks: Arc<Disks>,
    all: BTreeMap<String, DiskHandle>,
}

impl DiskThreads {
    pub(crate) fn new(disks: Arc<Disks>) -> Self {
        Self { disks, all: BTreeMap::new() }
    }

    /// That of the thread that serves the volume.
    pub(crate) fn mailbox(&self, volume: &Volume) -> &Mailbox<Message> {
        &self.all[&volume.image.disk].contact.mailbox
    }

    pub(crate) fn tell_all(&self, message: impl Fn() -> Message) {
        self.all.values().for_each(|thread| thread.contact.mailbox.send(message()));
    }

    /// Starts a thread for the disk, unless it has one. Its scheduler starts from what is `recalled` of the disk.
    pub(crate) fn start(&mut self, disk: &str, recalled: &mut Learned) -> Result<(), Error> {
        if !self.all.contains_key(disk) {
            let learned = recalled.remove(disk).unwrap_or_default();
            let thread = DiskHandle::start(disk, &learned, WaitTimer::new(&self.disks.alarm));
            self.all.insert(disk.to_owned(), thread.map_err(Error::system("start a thread for its disk"))?);
        }
        Ok(())
    }

    /// Gives each thread its part of the layout, with these new caches, and ends those that have none.
    pub(crate) fn configure(
        &mut self,
        layout: &Layout,
        mut caches: BTreeMap<String, Cache>,
        mut inherited: BTreeMap<String, Knowledge>,
    ) {
        let mut allowances = allowances(layout);
        let by_disk = layout.by_disk();
        self.disks.set_contacts(by_disk.keys().map(|&name| self.all[name].contact.clone()).collect());
        self.all.retain(|name, _| by_disk.contains_key(name.as_str()));
        for (name, volumes) in by_disk {
            let plan =
                |Volume { name, .. }: &Volume| (name.clone(), (allowances.remove(name), caches.remove(name)));
            let caches: CachePlans = volumes.iter().filter(|it| it.image.disk == name).map(plan).collect();
            let volumes_elsewhere = layout.volumes_elsewhere + layout.volumes.len() - caches.len();
            let others = self.all.iter().filter(|(other, _)| *other != name);
            let other_queues =
                others.map(|(other, thread)| (other.clone(), Arc::clone(&thread.order_queue))).collect();
            let layout = Layout {
                groups: layout.groups.clone(),
                volumes,
                snapshots: Vec::new(),
                volumes_elsewhere,
                number: layout.number,
            };
            let inherited = inherited.remove(name);
            let answer = self.all[name].contact.mailbox.ask(|done| Message::Configure {
                layout,
                caches,
                other_queues,
                inherited,
                done,
            });
            // The layout was checked, so a refusal is a fault of ours, and the rest is still worth serving.
            if let Ok(Err(error)) = self.disks.wait_timer.during(|| answer.recv()) {
                log::error!("disk {name}: {error}");
            }
        }
    }

    /// Returns once the volumes are gone, with those that are known to have lost writes.
    pub(crate) fn retire(&self, leaving: &[Volume], grace: Duration) -> BTreeSet<String> {
        let mut by_disk: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        leaving
            .iter()
            .for_each(|volume| by_disk.entry(&volume.image.disk).or_default().push(volume.name.clone()));
        let ask = |(disk, volumes): (&str, _)| {
            self.all[disk].contact.mailbox.ask(|done| Message::Retire { volumes, grace, done })
        };
        let answers: Vec<_> = by_disk.into_iter().map(ask).collect();
        let failed = answers.iter().filter_map(|answer| answer.recv().ok()).flatten().collect();
        // Only now can the other disks, which have their bases or copies, let go of them.
        let names: Vec<_> = leaving.iter().map(|volume| volume.name.clone()).collect();
        let others = self.all.keys().filter(|_| self.all.len() > 1 && !names.is_empty());
        let answers: Vec<_> = others.map(|disk| ask((disk, names.clone()))).collect();
        answers.iter().for_each(|answer| _ = answer.recv());
        failed
    }

    /// Whether the disks have finished their commands in time. They are given no more.
    pub(crate) fn pause(&self) -> bool {
        let answers: Vec<_> = self.all.values().map(|it| it.contact.mailbox.ask(Message::Pause)).collect();
        let deadline = Instant::now() + PAUSE_PATIENCE.1;
        let has_paused = |answer: &Receiver<()>| loop {
            match answer.recv_timeout(PAUSE_LOOK_INTERVAL) {
                Err(RecvTimeoutError::Timeout)
                    if self.disks.longest_wait() < Some(PAUSE_PATIENCE.0) && Instant::now() < deadline => {}
                outcome => break outcome.is_ok(),
            }
        };
        answers.iter().all(has_paused)
    }

    /// Takes all that the threads have, and ends them. They must have paused.
    pub(crate) fn hand_over(&mut self) -> BTreeMap<String, ParkedDisk> {
        self.ask_all(Message::Suspend);
        let parked = self.ask_all(Message::HandOver);
        self.disks.set_contacts(Vec::new());
        self.all.clear();
        parked
    }

    /// Tells the caches that what `change` does to these images' lengths or times is our own doing.
    pub(crate) fn change_metadata<'a, T>(
        &self,
        images: impl IntoIterator<Item = &'a Image>,
        change: impl FnOnce() -> T,
    ) -> T {
        let identities = images.into_iter().filter_map(|image| ImageIdentity::of(&image.file).ok());
        let files: BTreeSet<_> = identities.map(|identity| identity.numbers()).collect();
        files.iter().for_each(|&file| self.begin(file, Edit::METADATA));
        let result = change();
        files.iter().for_each(|&file| self.end(file, Edit::METADATA));
        result
    }

    /// Returns once every cache knows of the edit.
    fn announce(&self, file: FileNumbers, edit: Edit, has_ended: bool) {
        self.ask_all(|done| Message::Edit { file, edit, has_ended, done });
        self.note_progress();
    }

    /// Returns the answers by the disk's name.
    fn ask_all<A>(&self, question: impl Fn(SyncSender<A>) -> Message) -> BTreeMap<String, A> {
        let answers: Vec<_> =
            self.all.iter().map(|(name, it)| (name, it.contact.mailbox.ask(&question))).collect();
        answers.into_iter().filter_map(|(name, answer)| Some((name.clone(), answer.recv().ok()?))).collect()
    }
}

impl EditNotifier for DiskThreads {
    fn begin(&self, file: FileNumbers, edit: Edit) {
        self.announce(file, edit, false);
    }

    fn end(&self, file: FileNumbers, edit: Edit) {
        self.announce(file, edit, true);
    }

    fn note_progress(&self) {
        self.disks.wait_timer.note_progress();
    }
}
