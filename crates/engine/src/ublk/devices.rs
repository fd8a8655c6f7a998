//! The block devices that this process serves, from layout to layout.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fs, io};

use super::control::Control;
use super::plan::{self, Arrival, Device};
use super::{Attachment, DEPTH, abi, link, openers};
use crate::export::SECTOR_BYTES;
use crate::{Error, Shortfalls, Volume};

#[derive(Default)]
pub(crate) struct Devices {
    /// By volume, with the size that the volume had last.
    served: BTreeMap<String, (Device, u64)>,
    started: bool,
}

/// A change that can no longer be refused. Dropping it removes the devices that it made and did not start.
#[derive(Default)]
pub(crate) struct Change {
    control: Option<Control>,
    leaving: Vec<String>,
    arriving: Vec<Arrival>,
}

impl Devices {
    /// `carries_on` says whether a volume keeps its clients.
    pub(crate) fn prepare(
        &mut self,
        volumes: &[Volume],
        carries_on: impl Fn(&Volume) -> bool,
    ) -> Result<Change, Error> {
        let wanted: BTreeMap<_, _> = volumes
            .iter()
            .filter(|volume| volume.exports.ublk)
            .map(|volume| (&volume.name, volume))
            .collect();
        let refuse = |volume: &str, reason| Error::Ublk { volume: volume.to_owned(), reason };
        let mut change = Change::default();
        let control = match wanted.keys().copied().chain(self.served.keys()).next() {
            Some(name) => change.control.insert(Control::open().map_err(|reason| refuse(name, reason))?),
            None => {
                change.control = (!self.started && Path::new(link::FOLDER).exists())
                    .then(Control::open)
                    .and_then(Result::ok);
                return Ok(change);
            }
        };
        let mut others = control.list();
        // One that somebody else has stopped or removed is made anew.
        self.served.retain(|_, (device, _)| {
            others
                .iter()
                .any(|info| (info.id, info.label, info.state) == (device.id, device.label, abi::STATE_LIVE))
        });
        others.retain(|info| {
            plan::is_ours(info) && self.served.values().all(|(device, _)| device.id != info.id)
        });

        let successor = |name: &String| wanted.get(name).filter(|volume| carries_on(volume));
        let changed = || {
            self.served
                .iter()
                .filter(|(name, (_, size))| successor(name).is_none_or(|volume| volume.image.size != *size))
        };
        let in_use = openers::in_use(changed().map(|(_, (device, _))| device.id));
        for (name, (device, _)) in changed() {
            if !in_use.contains(&device.id) {
                change.leaving.push(name.clone());
            } else if successor(name).is_none() {
                let path = link::path(name);
                return Err(Error::InUse { volume: name.clone(), path });
            }
        }
        for (name, volume) in wanted {
            if !self.served.contains_key(name) || change.leaving.contains(name) {
                change
                    .arriving
                    .push(plan::arrange(volume, &others, control).map_err(|reason| refuse(name, reason))?);
            }
        }
        Ok(change)
    }

    /// While their volumes are still served.
    pub(crate) fn remove_leaving(&mut self, change: &mut Change) {
        let Some(control) = &mut change.control else { return };
        for (device, _) in change.leaving.iter().filter_map(|name| self.served.remove(name)) {
            remove(device.id, control);
        }
    }

    /// Once the disks have the new layout. `attach` hands a device to its disk's thread.
    pub(crate) fn start_arriving(
        &mut self,
        mut change: Change,
        volumes: &[Volume],
        Shortfalls { errors, warnings }: &mut Shortfalls,
        attach: impl Fn(Attachment) -> io::Result<()>,
    ) {
        let is_start = !std::mem::replace(&mut self.started, true);
        let Some(control) = &mut change.control else { return };
        let mut fail = |volume: &str, reason| errors.push(Error::Ublk { volume: volume.to_owned(), reason });
        change.arriving.retain_mut(|arrival| {
            let (name, device) = (arrival.volume.name.clone(), arrival.device);
            let started = start(arrival, control, &attach);
            match &started {
                Ok(()) => drop(self.served.insert(name, (device, device.size))),
                Err(error) => fail(&name, format!("its device does not start: {error}")),
            }
            started.is_err()
        });
        for volume in volumes {
            let Some((device, size)) = self.served.get_mut(&volume.name) else { continue };
            let path = link::path(&volume.name);
            if let Err(error) = link::create(&volume.name, device.id) {
                let device = link::block_device(device.id);
                fail(
                    &volume.name,
                    format!("{path:?} cannot be linked to {device:?}: {error}; clear that path"),
                );
            }
            if std::mem::replace(size, volume.image.size) / SECTOR_BYTES != volume.image.size / SECTOR_BYTES {
                match control.resize(device.id, *size) {
                    Ok(()) => device.size = *size,
                    Err(_) => warnings.push(format!(
                        "{path:?} is in use, so it keeps its old size; unmount it and restart the daemon, or \
                         run Linux 6.16 or later"
                    )),
                }
            }
        }
        if is_start {
            remove_unused(orphans(control), control);
        }
    }

    /// For the way out, while their volumes are still served.
    pub(crate) fn leave(&mut self) {
        if std::mem::take(&mut self.started) && (!self.served.is_empty() || Path::new(link::FOLDER).exists())
        {
            let ids = std::mem::take(&mut self.served).into_values().map(|(device, _)| device.id);
            match Control::open() {
                // The kernel may have noticed a predecessor's death only after our start.
                Ok(mut control) => remove_unused(ids.chain(orphans(&mut control)).collect(), &mut control),
                Err(reason) if ids.len() > 0 => {
                    log::error!("the block devices stay until the next start: {reason}")
                }
                Err(_) => {}
            }
        }
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        let Some(control) = &mut self.control else { return };
        for Arrival { device, file, .. } in self.arriving.drain(..).filter(|arrival| !arrival.recovered) {
            drop(file);
            remove(device.id, control);
        }
    }
}

fn start(
    arrival: &mut Arrival,
    control: &mut Control,
    attach: impl Fn(Attachment) -> io::Result<()>,
) -> io::Result<()> {
    let id = arrival.device.id;
    if let Some(file) = arrival.file.take() {
        attach(Attachment { volume: arrival.volume.clone(), file })?;
    }
    if arrival.recovered {
        log::info!("volume {:?}: taking over {:?}", arrival.volume.name, link::block_device(id));
        return control.order(abi::END_USER_RECOVERY, id);
    }
    control.order(abi::START_DEV, id)?;
    // Our scheduler should see each request at once. And older kernels learn of a server's death from its
    // idle tags, or else only after a timeout, so one always stays idle. Without either, the device works.
    for (setting, value) in [("scheduler", "none".to_owned()), ("nr_requests", (DEPTH - 1).to_string())] {
        let _ = fs::write(format!("/sys/block/ublkb{id}/queue/{setting}"), value);
    }
    Ok(())
}

/// Devices of ours that have no server.
fn orphans(control: &mut Control) -> BTreeSet<u32> {
    let is_orphan = |info: &abi::DeviceInfo| plan::is_ours(info) && info.state != abi::STATE_LIVE;
    control.list().into_iter().filter(is_orphan).map(|info| info.id).collect()
}

fn remove_unused(ids: BTreeSet<u32>, control: &mut Control) {
    let in_use = openers::in_use(ids.iter().copied());
    for id in ids {
        if in_use.contains(&id) {
            log::warn!(
                "{:?} is in use; its requests wait until its volume is served again",
                link::block_device(id)
            );
        } else {
            remove(id, control);
        }
    }
}

fn remove(id: u32, control: &mut Control) {
    link::remove_all(id);
    if let Err(error) = control.remove(id) {
        log::error!("cannot remove {:?}: {error}", link::block_device(id));
    }
}
