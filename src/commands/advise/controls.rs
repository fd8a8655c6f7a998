//! Which ways of sharing a disk have any effect here. The kernel accepts most of them either way.

use serde::Serialize;

use super::facts::{Cgroups, Facts, Queue};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Works {
    Yes,
    Partly,
    No,
    Unknown,
}

#[derive(Serialize)]
pub struct Control {
    pub name: &'static str,
    pub works: Works,
    pub reason: String,
}

type Verdict = (Works, String);

pub fn assess(facts: &Facts) -> Vec<Control> {
    let of_cgroups = |judge: &dyn Fn(&Cgroups) -> Verdict| match &facts.cgroups {
        _ if facts.devices.is_empty() => no_device(facts),
        None => (Works::No, "no mounted cgroup tree has the I/O controller".into()),
        Some(cgroups) if !cgroups.io_enabled => {
            (Works::No, format!("the io controller is not enabled below {}", cgroups.root))
        }
        Some(cgroups) => judge(cgroups),
    };
    let verdicts = [
        ("ionice", on_each_disk(facts, |disk| ionice(facts, disk))),
        ("cgroup weights", of_cgroups(&|cgroups| on_each_disk(facts, |disk| weights(cgroups, disk)))),
        ("cgroup caps", of_cgroups(&|cgroups| caps(facts, cgroups))),
        ("cgroup caps on buffered writes", of_cgroups(&|cgroups| buffered_writes(facts, cgroups))),
        ("cgroup latency targets", of_cgroups(&latency)),
        ("iofair volumes", volumes(facts)),
        ("iofair run", (Works::Yes, "where the kernel cannot cap a command, iofair pauses it".into())),
    ];
    verdicts.into_iter().map(|(name, (works, reason))| Control { name, works, reason }).collect()
}

fn no_device(facts: &Facts) -> Verdict {
    match facts.filesystem.as_deref().unwrap_or_default() {
        "overlay" => (Works::Unknown, "the overlay's layers are out of sight; ask again on the host".into()),
        "zfs" => (Works::No, "ZFS queues and issues requests in its own name".into()),
        kind => (Works::No, format!("{kind} has no block device, which is where the kernel controls I/O")),
    }
}

fn on_each_disk(facts: &Facts, judge: impl Fn(&Queue) -> Verdict) -> Verdict {
    let merge = |(works, reason): Verdict, (other, more): Verdict| {
        (if works == other { works } else { Works::Partly }, format!("{reason}; {more}"))
    };
    facts.disks().map(judge).reduce(merge).unwrap_or_else(|| no_device(facts))
}

fn ionice(facts: &Facts, disk: &Queue) -> Verdict {
    let (works, what) = match disk.scheduler() {
        "bfq" | "cfq" => (Works::Yes, "honours classes and levels, except on buffered writes"),
        "mq-deadline" if facts.kernel_is_at_least(5, 14) => {
            (Works::Partly, "honours classes but not levels, and only for requests still in its queue")
        }
        _ => (Works::No, "ignores priorities"),
    };
    (works, format!("{} uses the scheduler {}, which {what}", disk.name, disk.scheduler()))
}

fn weights(cgroups: &Cgroups, disk: &Queue) -> Verdict {
    let Queue { name, iocost, .. } = disk;
    let prefix = if cgroups.version == 1 { "blkio" } else { "io" };
    match disk.scheduler() {
        _ if *iocost => (Works::Yes, format!("iocost enforces io.weight among siblings on {name}")),
        "bfq" => (Works::Yes, format!("bfq enforces {prefix}.bfq.weight among siblings on {name}")),
        "cfq" => (Works::Yes, format!("cfq enforces {prefix}.weight among siblings on {name}")),
        _ if cgroups.version == 1 => (Works::No, format!("they need bfq, which {name} does not use")),
        _ => (Works::No, format!("they need iocost or bfq, and {name} uses neither")),
    }
}

fn caps(facts: &Facts, cgroups: &Cgroups) -> Verdict {
    let devices = facts.devices.iter().filter(|device| device.takes_limits);
    let place: Vec<_> = devices.map(|device| format!("{} ({})", device.number, device.name)).collect();
    let place = place.join(" and ");
    match cgroups.throttling {
        Some(false) => (Works::No, "this kernel was built without CONFIG_BLK_DEV_THROTTLING".into()),
        None => (Works::Unknown, format!("no cgroup exists yet to show io.max; it would take {place}")),
        _ if cgroups.version == 1 => {
            (Works::Yes, format!("set blkio.throttle.* for {place}; a cap leaves out child cgroups"))
        }
        _ => (Works::Yes, format!("set io.max for {place}")),
    }
}

fn buffered_writes(facts: &Facts, cgroups: &Cgroups) -> Verdict {
    match facts.filesystem.as_deref() {
        _ if cgroups.throttling == Some(false) => caps(facts, cgroups),
        _ if cgroups.version == 1 => (Works::No, "cgroup v1 charges writeback to nobody".into()),
        _ if !cgroups.memory => (Works::No, "they need the memory controller in the same tree".into()),
        Some("overlay") => {
            (Works::Unknown, "it depends on the filesystem of the overlay's upper layer".into())
        }
        Some(kind) if facts.has_ownerless_writeback => {
            (Works::No, format!("{kind}, as it is mounted here, charges writeback to the root cgroup"))
        }
        _ => (Works::Yes, "writeback is charged to the cgroup that dirtied the file".into()),
    }
}

fn latency(cgroups: &Cgroups) -> Verdict {
    match cgroups.latency {
        _ if cgroups.version == 1 => (Works::No, "io.latency exists only in cgroup v2".into()),
        Some(true) => (Works::Yes, "io.latency protects a cgroup from its siblings".into()),
        Some(false) => (Works::No, "this kernel was built without CONFIG_BLK_CGROUP_IOLATENCY".into()),
        None => (Works::Unknown, "no cgroup exists yet to show io.latency".into()),
    }
}

fn volumes(facts: &Facts) -> Verdict {
    let slower = if facts.io_uring_disabled { "; io_uring is off, so on slower threads" } else { "" };
    (Works::Yes, format!("iofair schedules their requests itself, with no help from the kernel{slower}"))
}
