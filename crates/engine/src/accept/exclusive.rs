//! The writers of all volumes, and the rule of those that may have only one.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use super::writers::{Verdict, Writers};
use crate::clock::since_boot;
use crate::logging::is_logged;
use crate::peer::Peer;

/// A client that waits for a block device asks again much sooner than this.
const REQUEST_TIME: Duration = Duration::from_millis(200);
/// udev opens a device for a moment after each change.
const DEVICE_PATIENCE: Duration = Duration::from_secs(1);
/// A client is refused after this long if the look at the device has not ended.
const LOOK_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Exclusive {
    /// The exclusive volumes, each with its block device if it has one.
    volumes: BTreeMap<String, Option<DeviceFence>>,
    writers: BTreeMap<String, Writers>,
    second_writers: u64,
    /// They hear when the writers of an exclusive volume change.
    listeners: Vec<SyncSender<()>>,
}

struct DeviceFence {
    link: PathBuf,
    /// Whether it is read-only for a client's sake, or else who uses it. `None` until somebody has looked.
    fenced: Option<Result<(), String>>,
    wanted_until: Duration,
}

impl Exclusive {
    pub(super) fn set_volumes(&mut self, volumes: BTreeMap<String, Option<PathBuf>>) {
        let mut earlier = std::mem::take(&mut self.volumes);
        for (name, link) in volumes {
            let before = earlier.remove(&name);
            if before.is_none() && self.writers.get(&name).is_some_and(|it| it.present().len() > 1) {
                log::warn!("volume {name:?} is now exclusive, but keeps the several clients that it has");
            }
            let new = |link| DeviceFence { link, fenced: None, wanted_until: Duration::ZERO };
            self.volumes.insert(name, link.map(|link| before.flatten().unwrap_or_else(|| new(link))));
        }
        let others = self.writers.iter_mut().filter(|(name, _)| !self.volumes.contains_key(*name));
        others.for_each(|(_, writers)| writers.release());
        self.tell();
    }

    pub(super) fn contains(&self, volume: &str) -> bool {
        self.volumes.contains_key(volume)
    }

    pub(super) fn judge(&mut self, volume: &str, peer: &Peer, waited: Duration) -> Verdict {
        let Some(device) = self.volumes.get_mut(volume) else { return Verdict::Admit };
        let (writers, now) = (self.writers.get(volume), since_boot());
        let verdict = writers.map_or(Verdict::Admit, |it| it.judge(peer, waited, now));
        let is_first = writers.is_none_or(|it| !it.is_held(now) && !it.takes_second(now));
        let Some(device) = device.as_mut().filter(|_| is_first && verdict == Verdict::Admit) else {
            return verdict;
        };
        device.wanted_until = now + REQUEST_TIME;
        let refuse = |user: &str| {
            Verdict::Refuse(format!(
                "is exclusive, and {:?} is {user}; unmount and close that first",
                device.link
            ))
        };
        let verdict = match &device.fenced {
            Some(Ok(())) => return Verdict::Admit,
            Some(Err(user)) if waited >= DEVICE_PATIENCE => refuse(user),
            None if waited >= LOOK_PATIENCE => refuse("perhaps in use, as it does not answer"),
            _ => Verdict::Wait,
        };
        self.tell();
        verdict
    }

    pub(super) fn add(&mut self, volume: &str, id: u64, peer: &Peer) {
        let other = self.change(volume, |writers, now| writers.add(id, peer, now));
        match self.volumes.get_mut(volume) {
            Some(device) => device.iter_mut().for_each(|it| it.wanted_until = Duration::ZERO),
            None => other.iter().for_each(|other| self.note_second_writer(volume, peer, other)),
        }
    }

    /// Any client can cause these, so the log thins out.
    fn note_second_writer(&mut self, volume: &str, peer: &Peer, other: &Peer) {
        self.second_writers += 1;
        if is_logged(self.second_writers, 64) {
            log::warn!(
                "volume {volume:?} has a second writer: {peer} joins {other}; exclusive = true refuses that"
            );
        }
    }

    pub(super) fn change<T>(&mut self, volume: &str, change: impl FnOnce(&mut Writers, Duration) -> T) -> T {
        let (writers, now) = (self.writers.entry(volume.to_owned()).or_default(), since_boot());
        let outcome = change(writers, now);
        if writers.is_blank(now) {
            self.writers.remove(volume);
        }
        if self.contains(volume) {
            self.tell();
        }
        outcome
    }

    pub(super) fn takes_second(&self, volume: &str) -> bool {
        self.writers.get(volume).is_some_and(|it| it.takes_second(since_boot()))
    }

    pub(super) fn on_served(&mut self, is_served: impl Fn(&str) -> bool) {
        let now = since_boot();
        self.writers.retain(|_, it| !it.is_blank(now));
        self.writers.iter_mut().filter(|(name, _)| is_served(name)).for_each(|(_, it)| it.on_served(now));
        // A block device may have been made anew.
        self.tell();
    }

    pub(super) fn save(&self) -> Option<String> {
        let now = since_boot();
        let kept = self.writers.iter().filter(|(name, it)| self.contains(name) && !it.is_blank(now));
        serde_json::to_string(&Some(kept.collect::<BTreeMap<_, _>>()).filter(|it| !it.is_empty())?).ok()
    }

    /// What cannot be read only costs those writers their places.
    pub(super) fn load(&mut self, saved: &str) {
        let saved: BTreeMap<String, Writers> = serde_json::from_str(saved).unwrap_or_default();
        self.writers =
            saved.into_iter().map(|(name, writers)| (name, writers.all_cut_off(since_boot()))).collect();
    }

    /// Each block device, and whether a client needs it to be read-only. Also says whether that may change by itself.
    pub(super) fn devices(&self) -> (Vec<(String, PathBuf, bool)>, bool) {
        let (mut devices, mut is_unsettled, now) = (Vec::new(), false, since_boot());
        for (name, device) in self.volumes.iter().filter_map(|(name, it)| Some((name, it.as_ref()?))) {
            let (writers, is_wanted) = (self.writers.get(name), now < device.wanted_until);
            is_unsettled |= is_wanted || writers.is_some_and(|it| it.awaits_return(now));
            devices.push((
                name.clone(),
                device.link.clone(),
                is_wanted || writers.is_some_and(|it| it.is_held(now)),
            ));
        }
        (devices, is_unsettled)
    }

    pub(super) fn note_device(&mut self, volume: &str, fenced: Option<Result<(), String>>) {
        self.volumes.get_mut(volume).into_iter().flatten().for_each(|device| device.fenced = fenced.clone());
    }

    pub(super) fn listen(&mut self, listener: SyncSender<()>) {
        self.listeners.push(listener);
    }

    fn tell(&self) {
        self.listeners.iter().for_each(|listener| _ = listener.try_send(()));
    }
}
