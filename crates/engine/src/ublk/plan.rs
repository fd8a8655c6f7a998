//! Finds or makes a device for a volume: the part of a change that can fail.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::abi::{self, DeviceInfo};
use super::control::Control;
use super::link;
use super::openers::{self, Openers};
use crate::Volume;
use crate::front::{fingerprint, stable_hash};

/// The top of the label of each device of ours. Its last bits are a version.
const MARK: u64 = 0x10f1;
const MARK_SHIFT: u32 = 48;
/// How long a killed server may take to let go of its device.
const TEARDOWN: Duration = Duration::from_secs(5);
/// At worst, the kernel notices a server's death when a request times out, after 30 s.
const DEATH_NOTICED: Duration = Duration::from_secs(40);
const RETRY_PAUSE: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub(super) struct KernelDevice {
    pub id: u32,
    pub label: u64,
    /// As the kernel has it. Older ones fix it when the device is made.
    pub size: u64,
}

/// A device that only lacks its server.
pub(super) struct ReadyDevice {
    pub device: KernelDevice,
    pub file: File,
    /// A predecessor made it.
    pub recovered: bool,
}

pub(super) fn is_ours(info: &DeviceInfo) -> bool {
    info.label >> MARK_SHIFT == MARK
}

fn label(volume: &Volume) -> io::Result<u64> {
    let image = fingerprint(&volume.image.file, volume.image.offset)?.to_le_bytes();
    let hash = stable_hash(&[volume.name.as_bytes(), &image, &[volume.image.read_only.into()]].concat());
    Ok(MARK << MARK_SHIFT | hash >> (64 - MARK_SHIFT))
}

/// `others` are the devices of ours that this process does not serve. One that is in the way, and that
/// nobody uses, is removed.
pub(super) fn arrange(
    volume: &Volume,
    others: &[DeviceInfo],
    control: &mut Control,
    openers: Openers,
) -> Result<ReadyDevice, String> {
    let path = link::path(&volume.name);
    let failed = |action: &'static str| move |error: io::Error| format!("iofair cannot {action}: {error}");
    let label = label(volume).map_err(failed("inspect its file"))?;
    let linked = link::target(&path);
    let mut recovered = None;
    for info in others.iter().filter(|info| info.label == label || Some(info.id) == linked) {
        let id = info.id;
        if info.state != abi::STATE_DEAD {
            await_server_end(id, control).map_err(|error| match Errno::from_io_error(&error) {
                Some(Errno::BUSY) => format!("another daemon serves {path:?}; stop it, or rename the volume"),
                _ => failed("take over its device")(error),
            })?;
            let size = control.size(id).map_err(failed("inspect its device"))?;
            let fits = info.label == label && size <= volume.image.size && recovered.is_none();
            if fits && size == volume.image.size || !openers::in_use([id], openers).is_empty() {
                if !fits {
                    return Err(format!(
                        "{path:?} is still in use, and waits for the file that it had; restore the volume's old \
                         path, offset, size and read-only, and change them once it is unmounted"
                    ));
                }
                recovered = Some(KernelDevice { id, label, size });
                continue;
            }
        }
        link::remove_all(id);
        control.remove(id).map_err(failed("remove its old device"))?;
    }
    let ready = |device, file| ReadyDevice { device, file, recovered: recovered.is_some() };
    if let Some(device) = recovered {
        return Ok(ready(device, open(device.id).map_err(failed("open its device"))?));
    }
    let id = control.add(label).map_err(|error| {
        format!("the kernel refuses a ublk device: {error}; that needs root, and Linux 6.4 or later")
    })?;
    match control.describe(id, volume.image.size, volume.image.read_only).and_then(|()| open(id)) {
        Ok(file) => Ok(ready(KernelDevice { id, label, size: volume.image.size }, file)),
        Err(error) => {
            let _ = control.remove(id);
            Err(format!("iofair cannot set up {:?}: {error}; is /dev the host's?", link::server_device(id)))
        }
    }
}

/// Waits until the kernel has parted with the device's last server, and begins the recovery.
fn await_server_end(id: u32, control: &mut Control) -> io::Result<()> {
    let start = Instant::now();
    loop {
        let Err(error) = control.command(abi::START_USER_RECOVERY, id) else { return Ok(()) };
        match Errno::from_io_error(&error) {
            // An earlier recovery began, and did not end.
            Some(Errno::INVAL) => return Ok(()),
            Some(Errno::BUSY) if start.elapsed() < TEARDOWN => {}
            Some(Errno::BUSY) if start.elapsed() < DEATH_NOTICED && open(id).is_ok() => {}
            _ => return Err(error),
        }
        std::thread::sleep(RETRY_PAUSE);
    }
}

/// Opens the server's end, which only one process at a time can.
fn open(id: u32) -> io::Result<File> {
    File::options().read(true).write(true).open(link::server_device(id))
}
