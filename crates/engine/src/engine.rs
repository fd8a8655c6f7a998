//! The engine as its process sees it: the disks' threads, and changes to what they serve.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use iofair_disk::{Image, Medium};
use serde::{Deserialize, Serialize};

use crate::cache::{Cache, CacheSearch, Folder, Names, Stuck, clock_lead, has_own_clock};
use crate::client::{Client, Connection, Ticket, TicketGuard};
use crate::disk_threads::DiskThreads;
use crate::layout::same_file;
use crate::mailbox::Mailbox;
use crate::message::{HOLD_PATIENCE, Message, ParkedDisk, RELOAD_GRACE};
use crate::offline::Offline;
use crate::path::{EngineTask, EngineTaskKind, Held};
use crate::shared_image::AccessThread;
use crate::{DiskStats, Disks, Error, Group, Layout, Learned, Shortfalls, Snapshot, Volume, snapshot, ublk};

const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

/// A change that can no longer be refused. Dropping it changes nothing.
pub struct PreparedLayout {
    layout: Layout,
    /// The volumes that keep their clients.
    staying: BTreeSet<String>,
    leaving_devices: Vec<String>,
    /// Whether a volume or a group goes, and its counters with it.
    pub removes_any: bool,
}

/// Makes the images of the wanted volumes as long as they are to be, and says why some are left short.
pub type Grow<'a> = &'a mut dyn FnMut(&dyn Fn(&str) -> bool) -> BTreeMap<String, String>;

/// The volumes that keep their clients, as they were served until now, by name.
type Kept = BTreeMap<String, Volume>;
/// As in [`Shortfalls`].
type Failures = BTreeMap<String, String>;

/// All that an engine has, for another to carry on with.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    layout: Layout,
    cache_names: Names,
    disks: BTreeMap<String, ParkedDisk>,
    waiting: Vec<(u64, Client)>,
}

impl Handover {
    pub fn tickets(&self) -> BTreeSet<u64> {
        let clients = self.disks.values().flat_map(|disk| &disk.clients);
        clients.chain(self.waiting.iter().map(|(_, client)| client)).map(|it| it.ticket.id).collect()
    }

    /// The counters of the engine that has ended. Its successor's start at zero.
    pub fn last_stats(&self) -> Vec<DiskStats> {
        self.disks.values().map(|disk| disk.last_stats.clone()).collect()
    }
}

pub struct Engine {
    disks: Arc<Disks>,
    threads: DiskThreads,
    /// The layout in force, without the volumes that have failed.
    layout: Layout,
    cache_folder: Folder,
    devices: ublk::Devices,
    /// By volume.
    access_threads: BTreeMap<String, AccessThread>,
    /// What the scheduler of a disk that is not yet served will start from.
    pub recalled: Learned,
}

impl Engine {
    pub fn new(disks: Arc<Disks>, cache_folder: PathBuf, search: CacheSearch) -> Self {
        let (threads, (layout, devices, access_threads, recalled)) =
            (DiskThreads::new(Arc::clone(&disks)), Default::default());
        Self {
            disks,
            threads,
            layout,
            cache_folder: Folder::new(cache_folder, search),
            devices,
            access_threads,
            recalled,
        }
    }

    pub fn volumes(&self) -> &[Volume] {
        &self.layout.volumes
    }

    /// Does all that can refuse a layout, and changes nothing.
    pub fn prepare(&self, mut layout: Layout) -> Result<PreparedLayout, Error> {
        layout.check()?;
        // The other daemon would not see what a cache holds.
        layout
            .volumes
            .iter_mut()
            .filter(|it| it.image.is_shared)
            .for_each(|volume| volume.cache_bytes = None);
        let served: BTreeMap<_, _> = self.volumes().iter().map(|old| (&old.name, old)).collect();
        let stays = |new: &&Volume| served.get(&new.name).is_some_and(|old| self.carries_on(old, new));
        let staying: BTreeMap<_, _> = self
            .disks
            .wait_timer
            .during(|| layout.volumes.iter().filter(stays).map(|it| (it.name.as_str(), it)).collect());
        let leaving_devices = self.devices.leaving(&staying, &|| self.disks.host.opened_devices())?;
        let mut staying: BTreeSet<_> = staying.into_keys().map(String::from).collect();
        for Snapshot { name, volume, group } in &layout.snapshots {
            let is_it = |old: &&&Volume| old.origin.as_ref().is_some_and(|origin| origin.volume == *volume);
            if let Some(old) = served.get(name).filter(is_it).filter(|_| staying.contains(volume)) {
                layout.volumes.push(Volume { group: group.clone(), ..Volume::clone(old) });
                staying.insert(name.clone());
            }
        }
        let groups: BTreeSet<_> = layout.groups.iter().map(|group| &group.name).collect();
        let removes_any =
            staying.len() < served.len() || self.layout.groups.iter().any(|old| !groups.contains(&old.name));
        Ok(PreparedLayout { staying, leaving_devices, removes_any, layout })
    }

    /// Serves the new layout from now on, but for the volumes that fail.
    ///
    /// A volume keeps its clients if it is the same range of the same file, or has only grown. Any other
    /// is closed and flushed before this returns. A new one first gets what a dead daemon's cache held for it.
    pub fn commit(
        &mut self,
        PreparedLayout { mut layout, staying, leaving_devices, .. }: PreparedLayout,
        grow: Grow,
    ) -> Shortfalls {
        let mut shortfalls = Shortfalls::default();
        self.devices.remove(&leaving_devices);
        let (kept, leaving): (Vec<_>, _) =
            self.layout.volumes.drain(..).partition(|old| staying.contains(&old.name));
        let kept: Kept = kept.into_iter().map(|old| (old.name.clone(), old)).collect();
        self.access_threads.retain(|name, access_thread| {
            let is_shared = layout.volumes.iter().any(|it| it.name == *name && it.image.is_shared);
            kept.contains_key(name)
                && if is_shared { !access_thread.is_ending() } else { !access_thread.end() }
        });
        let (mut stuck, flushed) = self.retire(&leaving, RELOAD_GRACE);
        stuck
            .iter()
            .map(|it| &it.error)
            .chain(flushed.as_ref().err())
            .for_each(|error| log::error!("{error}"));
        let arriving: Vec<_> =
            layout.volumes.iter().filter(|it| !kept.contains_key(&it.name)).cloned().collect();
        // Before all else, since it needs its image unchanged, and makes room for the new caches.
        stuck.extend(
            self.disks.wait_timer.during(|| self.cache_folder.recover(&arriving, &kept, &self.threads)),
        );

        let failures = &mut shortfalls.failures;
        refuse_unservable(&arriving, stuck, failures);
        let caches = self.provide_caches_and_threads(&mut layout, &kept, failures);
        self.grow_images(&mut layout, &kept, grow, failures);

        let earlier = std::mem::replace(&mut self.layout, layout).snapshots;
        self.threads.configure(&self.layout, caches, BTreeMap::new());
        self.share(&mut shortfalls);
        self.take_new_snapshots(&earlier, &kept, &mut shortfalls);
        self.disks.route(self.layout.number, self.mailboxes());
        self.start_devices(&mut shortfalls);
        shortfalls
    }

    /// Changes the groups' settings, and nothing else.
    pub fn regroup(&mut self, groups: Vec<Group>) {
        self.layout.groups = groups;
        self.threads.configure(&self.layout, BTreeMap::new(), BTreeMap::new());
    }

    /// Stops once the disks have finished their commands, and serves nothing afterwards. If they do not finish
    /// them soon, it carries on as before and returns `None`.
    pub fn hand_over(&mut self) -> Option<Handover> {
        if !self.threads.pause() {
            self.threads.tell_all(|| Message::Resume);
            return None;
        }
        // Further clients wait, in case this engine takes its own back.
        self.disks.route(0, BTreeMap::new());
        self.access_threads.clear();
        let disks = self.threads.hand_over();
        // Now the kernel lets go of the block devices.
        self.devices = Default::default();
        let (layout, cache_names) = (std::mem::take(&mut self.layout), self.cache_folder.names.clone());
        Some(Handover { layout, cache_names, disks, waiting: self.disks.take_waiting() })
    }

    /// Carries on with what another engine has handed over. This one must be serving nothing.
    ///
    /// `accept` is called when nothing can fail any more, and before anything is changed.
    pub fn take_over(
        &mut self,
        handover: Handover,
        accept: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<Shortfalls> {
        let Handover { layout, cache_names, disks, waiting } = handover;
        disks
            .keys()
            .try_for_each(|name| self.threads.start(name, &mut self.recalled))
            .map_err(io::Error::other)?;
        // Until then the files are the other engine's, and dropping a cache could remove one.
        let mut caches = ManuallyDrop::new(BTreeMap::new());
        let (mut learned, mut all_clients) = (BTreeMap::new(), Vec::new());
        for (name, ParkedDisk { knowledge, caches: parked, clients, .. }) in disks {
            for (volume, cache) in parked {
                caches.insert(volume, Cache::take_over(cache)?);
            }
            learned.insert(name, knowledge);
            all_clients.extend(clients);
        }
        accept()?;
        (self.layout, self.cache_folder.names) = (layout, cache_names);
        self.threads.configure(&self.layout, ManuallyDrop::into_inner(caches), learned);
        // They go before any new client, which may have come in place of one that has hung up meanwhile.
        let mailboxes = self.mailboxes();
        for Client { ticket, connection } in all_clients {
            let Some(mailbox) = mailboxes.get(&ticket.volume) else { continue };
            mailbox.send(Message::Adopt(
                connection,
                TicketGuard::new(ticket, Some(Arc::clone(&self.disks.host))),
                None,
            ));
        }
        self.disks.route(self.layout.number, mailboxes);
        waiting.into_iter().for_each(|(since, client)| self.disks.adopt(since, client));
        let mut shortfalls = Shortfalls::default();
        self.share(&mut shortfalls);
        self.start_devices(&mut shortfalls);
        Ok(shortfalls)
    }

    /// Answers what clients have sent, without regard to caps, then closes and flushes every volume.
    pub fn shutdown(&mut self) -> Result<(), Error> {
        self.threads.tell_all(|| Message::LiftLimits);
        self.devices.leave(&|| self.disks.host.opened_devices());
        self.access_threads.clear();
        let volumes = std::mem::take(&mut self.layout.volumes);
        let (stuck, flushed) = self.retire(&volumes, SHUTDOWN_GRACE);
        self.threads.configure(&self.layout, BTreeMap::new(), BTreeMap::new());
        let mut errors = stuck.into_iter().map(|stuck| stuck.error).chain(flushed.err());
        let first = errors.next();
        errors.for_each(|error| log::error!("{error}"));
        first.map_or(Ok(()), Err)
    }

    /// Returns the new caches. A new volume that has a failure afterwards is left out of the layout.
    fn provide_caches_and_threads(
        &mut self,
        layout: &mut Layout,
        kept: &Kept,
        failures: &mut Failures,
    ) -> BTreeMap<String, Cache> {
        let wait_timer = Arc::clone(&self.disks.wait_timer);
        let mut caches = BTreeMap::new();
        for volume in &mut layout.volumes {
            let old = kept.get(&volume.name);
            if old.is_none() && failures.contains_key(&volume.name) {
                continue;
            }
            if volume.cache_bytes.is_some() && old.is_none_or(|old| old.cache_bytes.is_none()) {
                match wait_timer.during(|| self.create_cache(volume)) {
                    Ok(cache) => drop(caches.insert(volume.name.clone(), cache)),
                    Err(error) => {
                        failures.entry(volume.name.clone()).or_insert(error.to_string());
                        volume.cache_bytes = None;
                    }
                }
            }
            if let Err(error) =
                volume.files().try_for_each(|file| self.threads.start(&file.disk, &mut self.recalled))
            {
                failures.insert(volume.name.clone(), format!("volume {:?}: {error}", volume.name));
            }
        }
        layout.volumes.retain(|it| kept.contains_key(&it.name) || !failures.contains_key(&it.name));
        caches
    }

    /// Of the volumes that are left short, a kept one keeps its old size, and a new one is left out of the layout.
    fn grow_images(&self, layout: &mut Layout, kept: &Kept, grow: Grow, failures: &mut Failures) {
        let wanted: BTreeSet<_> = layout.volumes.iter().map(|volume| volume.name.as_str()).collect();
        let is_short = |it: &&Image| {
            let end = if it.qcow2.is_some() { 1 } else { it.offset + it.size };
            it.medium == Medium::File && it.file.metadata().is_ok_and(|file| file.len() < end)
        };
        let is_resized = |it: &&Volume| kept.get(&it.name).is_none_or(|old| old.image.size != it.image.size);
        let growing = layout.volumes.iter().filter(is_resized).map(|volume| &volume.image).filter(is_short);
        let mut short = self
            .disks
            .wait_timer
            .during(|| self.threads.change_metadata(growing, || grow(&|name| wanted.contains(name))));
        for volume in
            layout.volumes.iter().filter(|it| it.image.qcow2.as_ref().is_some_and(|it| it.must_grow))
        {
            if let Err(error) = self.grow_qcow2(volume, kept.get(&volume.name)) {
                let (name, size) = (&volume.name, volume.image.size);
                short.insert(name.clone(), format!("volume {name:?} cannot grow to {size} bytes: {error}"));
            }
        }
        layout.volumes.retain_mut(|volume| {
            let old = kept.get(&volume.name).filter(|_| short.contains_key(&volume.name));
            old.inspect(|old| volume.image = old.image.clone()).is_some() || !short.contains_key(&volume.name)
        });
        failures.extend(short);
    }

    /// A snapshot that is among the `earlier` ones and was not kept is lost: taken anew, it would hold later data.
    fn take_new_snapshots(&mut self, earlier: &[Snapshot], kept: &Kept, shortfalls: &mut Shortfalls) {
        for snapshot in self.layout.snapshots.clone().iter().filter(|it| !kept.contains_key(&it.name)) {
            let Snapshot { name, volume, .. } = snapshot;
            let taken = match earlier.iter().any(|old| old.name == *name && old.volume == *volume) {
                true => Err("its moment has passed; remove it, and take another".to_owned()),
                false => self.take_snapshot(snapshot, shortfalls),
            };
            if let Err(why) = taken {
                shortfalls
                    .failures
                    .insert(name.clone(), format!("snapshot {name:?} of volume {volume:?}: {why}"));
            }
        }
    }

    /// `served` is the volume as it is served now, if it is.
    fn grow_qcow2(
        &self,
        volume @ Volume { name, image, .. }: &Volume,
        served: Option<&Volume>,
    ) -> io::Result<()> {
        match served {
            Some(old) if old.image.size == image.size => Ok(()),
            _ if image.is_shared || self.access_threads.contains_key(name) => {
                Err(io::Error::other("it is moving between daemons; try again afterwards"))
            }
            Some(_) => EngineTask::carry_out(EngineTaskKind::Grow(image.size), HOLD_PATIENCE, |task| {
                self.threads.mailbox(volume).send(Message::Run(name.clone(), task));
            }),
            None => self.disks.wait_timer.during(|| Offline::new(name, image)?.grow(image.size)),
        }
    }

    /// Starts to pass volumes between daemons, as the layout says.
    fn share(&mut self, shortfalls: &mut Shortfalls) {
        for volume @ Volume { name, .. } in self.layout.volumes.iter().filter(|it| it.image.is_shared) {
            let Entry::Vacant(entry) = self.access_threads.entry(name.clone()) else { continue };
            match AccessThread::start(volume, self.threads.mailbox(volume).clone()) {
                Ok(access_thread) => _ = entry.insert(access_thread),
                Err(error) => {
                    let failure = format!("volume {name:?} cannot be shared with another daemon: {error}");
                    shortfalls.failures.insert(name.clone(), failure);
                }
            }
        }
    }

    /// The volume's changes wait meanwhile. Its cache is written out first, and it gets a new one.
    fn take_snapshot(&mut self, snapshot: &Snapshot, shortfalls: &mut Shortfalls) -> Result<(), String> {
        let is_it = |it: &Volume| it.name == snapshot.volume && it.origin.is_none();
        let index = self.volumes().iter().position(is_it).ok_or("the volume is not being served")?;
        let volume = self.volumes()[index].clone();
        if self.access_threads.contains_key(&volume.name) {
            return Err("the volume is moving between daemons; try again afterwards".into());
        }
        let mailbox = self.threads.mailbox(&volume).clone();
        let held =
            mailbox.ask(|done| Message::Hold { volume: volume.name.clone(), held: Held::Changes, done });
        let taken = match held.recv_timeout(HOLD_PATIENCE) {
            Ok(()) => self.disks.wait_timer.during(|| snapshot::take(snapshot, &volume)).map_err(|error| {
                format!("it gets no file in the image's folder or in {}: {error}", snapshot::SPARE_FOLDER)
            }),
            Err(_) => Err(format!(
                "the volume's writes have not ended in {HOLD_PATIENCE:?}; check its disk and caps"
            )),
        };
        let taken = taken.and_then(|taken| {
            taken
                .files()
                .try_for_each(|file| self.threads.start(&file.disk, &mut self.recalled))
                .map_err(|error| error.to_string())?;
            self.layout.volumes.push(taken);
            Ok(())
        });
        let mut caches = BTreeMap::new();
        match volume.cache_bytes.map(|_| self.create_cache(&volume)) {
            Some(Ok(cache)) => drop(caches.insert(volume.name.clone(), cache)),
            Some(Err(error)) => {
                shortfalls.failures.insert(volume.name.clone(), error.to_string());
                self.layout.volumes[index].cache_bytes = None;
            }
            None => {}
        }
        self.threads.configure(&self.layout, caches, BTreeMap::new());
        mailbox.send(Message::Release(volume.name));
        taken
    }

    fn create_cache(&mut self, volume: &Volume) -> Result<Cache, Error> {
        let (mut cache, image) = (self.cache_folder.create(volume)?, &volume.image);
        if !image.read_only && has_own_clock(&image.file) {
            cache.clock_lead = self.threads.change_metadata([image], || clock_lead(&image.file));
        }
        Ok(cache)
    }

    /// By volume.
    fn mailboxes(&self) -> BTreeMap<String, Mailbox<Message>> {
        self.volumes().iter().map(|it| (it.name.clone(), self.threads.mailbox(it).clone())).collect()
    }

    fn start_devices(&mut self, shortfalls: &mut Shortfalls) {
        let attach = |volume: &Volume, file| {
            let ticket_guard =
                TicketGuard::new(Ticket { volume: volume.name.clone(), ..Ticket::default() }, None);
            let mailbox = self.threads.mailbox(volume);
            mailbox
                .ask(|done| Message::Adopt(Connection::Ublk(file), ticket_guard, Some(done)))
                .recv()
                .map_err(io::Error::other)?
        };
        self.devices.start(&self.layout.volumes, shortfalls, &|| self.disks.host.opened_devices(), attach);
    }

    /// Whether the clients of `old` go on with `new`. Growth into a write-back volume's old place must wait for that
    /// one's cache, as a new volume would.
    fn carries_on(&self, old: &Volume, new: &Volume) -> bool {
        let gained = old.image.offset + old.image.size..new.image.offset + new.image.size;
        let is_in_the_way = |other: &Volume| {
            other.cache_bytes.is_some()
                && gained.contains(&other.image.offset)
                && same_file(&other.image, &new.image)
        };
        old.origin.is_none()
            && new.succeeds(old)
            && (gained.is_empty() || !self.volumes().iter().any(is_in_the_way))
    }

    /// Returns the images whose caches cannot be written out, and whether the last flushes worked.
    fn retire(&self, leaving: &[Volume], grace: Duration) -> (Vec<Stuck>, Result<(), Error>) {
        self.disks.withdraw(leaving.iter().map(|volume| &volume.name));
        let mut failed = self.threads.retire(leaving, grace);
        // A cache that has not emptied through the scheduler has left its file behind.
        let stuck = self.disks.wait_timer.during(|| self.cache_folder.finish(leaving, &self.threads));
        let mut flushed = BTreeMap::new();
        for Volume { name, image, .. } in leaving.iter().filter(|volume| !volume.image.read_only) {
            let flush = || self.disks.wait_timer.during(|| image.file.sync_data()).is_ok();
            if !*flushed.entry(Arc::as_ptr(&image.file)).or_insert_with(flush) {
                failed.insert(name.clone());
            }
        }
        (stuck, if failed.is_empty() { Ok(()) } else { Err(Error::LastFlush(failed.into_iter().collect())) })
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Err(error) = self.shutdown() {
            log::error!("{error}");
        }
    }
}

/// Fails the arriving volumes whose images lack cached writes, and those that need ublk where there is none.
fn refuse_unservable(arriving: &[Volume], stuck: Vec<Stuck>, failures: &mut Failures) {
    let mut fail =
        |volume: &Volume, error: Error| drop(failures.insert(volume.name.clone(), error.to_string()));
    for Stuck { image, error } in stuck {
        // They would serve stale data, and lose their own when the cache is written out.
        for volume in arriving.iter().filter(|new| same_file(&new.image, &image)) {
            fail(volume, Error::Withheld { volume: volume.name.clone(), cause: error.to_string() });
        }
    }
    for (volume, reason) in
        arriving.iter().filter(|it| it.ublk).filter_map(|it| Some((it, ublk::ublk_obstacle()?)))
    {
        fail(volume, Error::Ublk { volume: volume.name.clone(), reason });
    }
}
