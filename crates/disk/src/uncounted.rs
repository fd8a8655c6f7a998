//! Disks whose counters stand still, however busy they are.

use std::fmt;

use crate::{Device, DeviceKind};

/// Before this release of Linux, device-mapper counts although its `iostats` reads 0. md stopped doing so earlier.
const STACKS_HEED_THE_SWITCH: (u32, u32) = (6, 5);

/// Why a disk is not counted. It is shown as the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Uncounted {
    SwitchedOff { disk: String },
    MultipathHead { disk: String },
}

impl Uncounted {
    /// `release` is the kernel's, as `uname -r` gives it.
    pub(crate) fn of(device: &Device, release: &str) -> Option<Uncounted> {
        let disk = device.name.clone();
        let is_head = device.sysfs.iter().any(|part| part == "nvme-subsystem");
        // The kernel has read every disk's partition table, so a head that counts has counted that.
        if is_head
            && device.attribute("stat").is_some_and(|it| it.split_whitespace().all(|field| field == "0"))
        {
            return Some(Uncounted::MultipathHead { disk });
        }
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|part| part.parse().ok());
        let is_recent =
            numbers.next().zip(numbers.next()).is_none_or(|found| found >= STACKS_HEED_THE_SWITCH);
        let is_stack = matches!(device.kind, DeviceKind::Mapper | DeviceKind::Raid);
        // Other drivers without a request queue, such as zram, count whatever the switch says.
        let heeds = device.sysfs.join("mq").exists() || is_head || is_stack && is_recent;
        (heeds && device.attribute("queue/iostats")? == "0").then_some(Uncounted::SwitchedOff { disk })
    }
}

impl fmt::Display for Uncounted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SwitchedOff { disk } => {
                write!(f, "the statistics of {disk} are off; write 1 to /sys/block/{disk}/queue/iostats")
            }
            Self::MultipathHead { disk } => write!(
                f,
                "this kernel keeps no statistics of the NVMe multipath device {disk}; use Linux 6.2 or later, or \
                 boot with nvme_core.multipath=N"
            ),
        }
    }
}
