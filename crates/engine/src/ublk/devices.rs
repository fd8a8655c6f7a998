//! The block devices that this process serves, from layout to layout.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::control::Control;
use super::openers::{self, Openers};
use super::plan::{self, KernelDevice, ReadyDevice};
use super::{DEPTH, abi, link};
use crate::front::SECTOR_BYTES;
use crate::{Error, Shortfalls, Volume};

#[derive(Default)]
pub(crate) struct Devices {
    /// By volume, with the size that the volume had last.
    served: BTreeMap<String, (KernelDevice, u64)>,
}

impl Devices {
    /// The volumes whose devices must go, given those that keep their clients. It fails if one is in use.
    pub(crate) fn leaving(
        &self,
        staying: &BTreeMap<&str, &Volume>,
        openers: Openers,
    ) -> Result<Vec<String>, Error> {
        let successor = |name: &str| staying.get(name).filter(|volume| volume.ublk);
        let is_changed =
            |name: &str, size: u64| successor(name).is_none_or(|volume| volume.image.size != size);
        let changed = || self.served.iter().filter(|(name, (_, size))| is_changed(name, *size));
        let in_use = openers::in_use(changed().map(|(_, (device, _))| device.id), openers);
        let mut leaving = Vec::new();
        for (name, (device, _)) in changed() {
            if !in_use.contains(&device.id) {
                leaving.push(name.clone());
            } else if successor(name).is_none() {
                return Err(Error::InUse { volume: name.clone(), path: link::path(name) });
            }
        }
        Ok(leaving)
    }

    /// Removes these volumes' devices. The volumes must still be served, as a removal waits for its device's I/O.
    pub(crate) fn remove(&mut self, volumes: &[String]) {
        let leaving: Vec<_> = volumes.iter().filter_map(|name| self.served.remove(name)).collect();
        match (!leaving.is_empty()).then(Control::open) {
            Some(Ok(mut control)) => {
                // One that somebody else has removed may have left its number to another.
                let is_ours = |device: &KernelDevice, control: &mut Control| {
                    control.info(device.id).is_ok_and(|it| it.label == device.label)
                };
                for (device, _) in leaving {
                    if is_ours(&device, &mut control) {
                        remove(device.id, &mut control);
                    }
                }
            }
            Some(Err(reason)) => log::error!("the block devices stay until the next start: {reason}"),
            None => {}
        }
    }

    /// Gives each volume that wants one its device, once the disks have the layout. `attach` hands a device to
    /// its disk's thread.
    pub(crate) fn start(
        &mut self,
        volumes: &[Volume],
        Shortfalls { failures, warnings }: &mut Shortfalls,
        openers: Openers,
        attach: impl Fn(&Volume, File) -> io::Result<()>,
    ) {
        let wanted = || volumes.iter().filter(|volume| volume.ublk);
        let mut fail = |volume: &Volume, reason| {
            failures
                .insert(volume.name.clone(), Error::Ublk { volume: volume.name.clone(), reason }.to_string());
        };
        let mut control = match wanted().next().map(|_| Control::open()) {
            Some(Ok(control)) => control,
            Some(Err(reason)) => return wanted().for_each(|volume| fail(volume, reason.clone())),
            None => return,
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
        for volume in wanted() {
            if !self.served.contains_key(&volume.name) {
                let ready = plan::arrange(volume, &others, &mut control, openers);
                match ready.and_then(|ready| start(volume, ready, &mut control, &attach)) {
                    Ok(device) => drop(self.served.insert(volume.name.clone(), (device, device.size))),
                    Err(reason) => fail(volume, reason),
                }
            }
            let Some((device, size)) = self.served.get_mut(&volume.name) else { continue };
            let path = link::path(&volume.name);
            if let Err(error) = link::create(&volume.name, device.id) {
                let device = link::block_device(device.id);
                fail(volume, format!("{path:?} cannot be linked to {device:?}: {error}; clear that path"));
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
    }

    /// For the way out: removes the devices that nobody uses. Their volumes must still be served.
    pub(crate) fn leave(&mut self, openers: Openers) {
        let in_use = openers::in_use(self.served.values().map(|(device, _)| device.id), openers);
        let unused = self.served.iter().filter(|(_, (device, _))| !in_use.contains(&device.id));
        self.remove(&unused.map(|(name, _)| name.clone()).collect::<Vec<_>>());
        self.served.clear();
        in_use.into_iter().for_each(warn_in_use);
    }
}

/// Removes the devices that an iofair has left without a server, unless they are in use.
pub fn remove_orphaned_devices() {
    let control = Path::new(link::FOLDER).exists().then(Control::open).and_then(Result::ok);
    let Some(mut control) = control.filter(Control::lock_out_others) else { return };
    let is_orphan = |info: &abi::DeviceInfo| plan::is_ours(info) && info.state != abi::STATE_LIVE;
    let ids: BTreeSet<_> = control.list().into_iter().filter(is_orphan).map(|info| info.id).collect();
    let in_use = openers::in_use(ids.iter().copied(), &openers::opened_devices);
    ids.difference(&in_use).for_each(|&id| remove(id, &mut control));
    in_use.into_iter().for_each(warn_in_use);
}

fn warn_in_use(id: u32) {
    log::warn!("{:?} is in use; its requests wait until its volume is served again", link::block_device(id));
}

fn start(
    volume: &Volume,
    ReadyDevice { device, file, recovered }: ReadyDevice,
    control: &mut Control,
    attach: impl Fn(&Volume, File) -> io::Result<()>,
) -> Result<KernelDevice, String> {
    let id = device.id;
    let command = if recovered { abi::END_USER_RECOVERY } else { abi::START_DEV };
    if let Err(error) = attach(volume, file).and_then(|()| control.command(command, id)) {
        if !recovered {
            remove(id, control);
        }
        return Err(format!("its device does not start: {error}"));
    }
    if recovered {
        log::info!("volume {:?}: taking over {:?}", volume.name, link::block_device(id));
        return Ok(device);
    }
    // Our scheduler should see each request at once. And older kernels learn of a server's death from its
    // idle tags, or else only after a timeout, so one always stays idle. Without either, the device works.
    for (setting, value) in [("scheduler", "none".to_owned()), ("nr_requests", (DEPTH - 1).to_string())] {
        let _ = fs::write(format!("/sys/block/ublkb{id}/queue/{setting}"), value);
    }
    Ok(device)
}

fn remove(id: u32, control: &mut Control) {
    link::remove_all(id);
    if let Err(error) = control.remove(id) {
        log::error!("cannot remove {:?}: {error}", link::block_device(id));
    }
}
