//! What to change, for which goal, and how.

use iofair::units::show_size;
use iofair_disk::{Uncounted, shell_word};
use serde::Serialize;

use super::facts::{Cgroups, Facts, Queue};

/// Beyond this, one read-ahead window keeps a SATA disk busy for longer than most latency targets.
const MAX_READ_AHEAD_BYTES: u64 = 2 << 20;

#[derive(Serialize)]
pub struct Recommendation {
    pub advice: String,
    pub reason: String,
    /// Shell commands. Those that change the kernel need root, and last until the next boot.
    pub commands: Vec<String>,
}

struct List(Vec<Recommendation>);

impl List {
    fn add(&mut self, advice: impl Into<String>, reason: &str, commands: impl IntoIterator<Item = String>) {
        let commands = commands.into_iter().collect();
        self.0.push(Recommendation { advice: advice.into(), reason: reason.into(), commands });
    }
}

pub fn recommend(facts: &Facts) -> Vec<Recommendation> {
    let mut list = List(Vec::new());
    for disk in facts.disks() {
        scheduler(&mut list, disk);
        kernel_weights(&mut list, facts, disk);
        upkeep(&mut list, disk);
    }
    // A filesystem takes its read-ahead from the device right under it, and iofair its statistics.
    for device in facts.devices.iter().filter(|device| device.takes_limits) {
        statistics(&mut list, device);
        read_ahead(&mut list, device);
    }
    if !facts.devices.is_empty() {
        cgroups(&mut list, facts.cgroups.as_ref());
    }
    iofair(&mut list, facts);
    list.0
}

fn scheduler(list: &mut List, disk: &Queue) {
    let (wanted, reason) = match (disk.scheduler(), disk.really_rotates()) {
        ("mq-deadline", true) | ("none", false) => return,
        (_, true) => (
            "mq-deadline",
            "It sorts and merges requests, which saves seeks, and never leaves the disk idle on purpose.",
        ),
        ("bfq", false) => (
            "none",
            "bfq keeps its shares by leaving the disk idle, and sees all of iofair's volumes as one \
             client. Keep it only if you rely on ionice or its weights.",
        ),
        (_, false) => (
            "none",
            "iofair has already put requests in order. A second scheduler costs CPU time, and may reorder them.",
        ),
    };
    if disk.offers(wanted) {
        let advice = format!("Under iofair, use the scheduler {wanted} on {}.", disk.name);
        list.add(advice, reason, [set(disk, "scheduler", wanted)]);
    }
}

fn kernel_weights(list: &mut List, facts: &Facts, disk: &Queue) {
    // A device that has no scheduler to choose has no iocost either.
    if disk.iocost || disk.scheduler.is_none() || matches!(disk.scheduler(), "bfq" | "cfq") {
        return;
    }
    let name = &disk.name;
    if let Some(cgroups) = facts.cgroups.as_ref().filter(|cgroups| cgroups.iocost_available)
        && !disk.really_rotates()
    {
        list.add(
            format!("Without iofair, make io.weight work on {name} by turning on iocost."),
            "Until then the kernel accepts weights and ignores them. Its built-in cost model is generic, so \
             expect to tune it for this disk.",
            [write(&format!("{} enable=1", disk.number), &format!("{}/io.cost.qos", cgroups.root))],
        );
    } else if disk.offers("bfq") || facts.has_bfq_module {
        let load = (!disk.offers("bfq")).then(|| "modprobe bfq".to_owned());
        list.add(
            format!("Without iofair, make ionice and weights work on {name} by using bfq."),
            "No other scheduler honours both. It pays for that with throughput, most of all on flash.",
            load.into_iter().chain([set(disk, "scheduler", "bfq")]),
        );
    }
}

fn upkeep(list: &mut List, disk: &Queue) {
    let name = &disk.name;
    // bfq and iocost turn it off because they do its job.
    if disk.throttles_writeback == Some(false) && disk.scheduler() != "bfq" && !disk.iocost {
        list.add(
            format!("Turn on writeback throttling for {name}."),
            "Without it, flushing dirty pages can fill the disk's queue ahead of every read.",
            [set(disk, "wbt_lat_usec", "-1")],
        );
    }
    if disk.caches_twice {
        list.add(
            format!("Have {name} bypass the page cache."),
            "Its requests now end in memory, and the real disk sees them later, in bursts that nobody schedules.",
            [format!("losetup --direct-io=on {}", quoted(&format!("/dev/{name}")))],
        );
    }
}

fn statistics(list: &mut List, device: &Queue) {
    let reason =
        "Without statistics iofair cannot see how busy it is, and can only cap cgroups and commands.";
    match &device.uncounted {
        Some(Uncounted::SwitchedOff { disk }) => {
            list.add(format!("Turn on the statistics of {disk}."), reason, [set(device, "iostats", "1")]);
        }
        Some(Uncounted::MultipathHead { disk }) => list.add(
            format!("For statistics of {disk}, use Linux 6.2 or later, or boot with nvme_core.multipath=N."),
            reason,
            [],
        ),
        None => {}
    }
}

fn read_ahead(list: &mut List, device: &Queue) {
    let name = &device.name;
    match device.read_ahead_bytes {
        Some(0) => list.add(
            format!("Turn on read-ahead for {name}."),
            "Without it, buffered sequential reads wait for the disk at every step. Direct I/O is not affected.",
            [set(device, "read_ahead_kb", "128")],
        ),
        // RAID reads ahead by whole stripes on purpose, and a rotating disk needs long reads.
        Some(bytes) if bytes > MAX_READ_AHEAD_BYTES && device.bottom && !device.really_rotates() => list.add(
            format!("If latency matters, lower the read-ahead of {name} from {}.", show_size(bytes)),
            "Each buffered sequential reader queues that much at once, ahead of everyone's small requests.",
            [set(device, "read_ahead_kb", "512")],
        ),
        _ => {}
    }
}

fn cgroups(list: &mut List, cgroups: Option<&Cgroups>) {
    match cgroups {
        None => list.add(
            "To govern services and containers, mount cgroup v2 with the io controller.",
            "No mounted tree has it. In a container, run iofair on the host instead.",
            [],
        ),
        Some(Cgroups { version: 1, .. }) => list.add(
            "Move to cgroup v2: boot with systemd.unified_cgroup_hierarchy=1.",
            "Only there does the kernel cap buffered writes and offer iocost. On v1, iofair has to pause \
             the processes that write.",
            [],
        ),
        Some(Cgroups { io_enabled: false, root, .. }) => list.add(
            "Enable the io controller.",
            "Until then no cgroup has caps, weights or I/O statistics.",
            [write("+io", &format!("{root}/cgroup.subtree_control"))],
        ),
        Some(_) => {}
    }
}

fn iofair(list: &mut List, facts: &Facts) {
    if facts.io_uring_disabled {
        list.add(
            "Allow io_uring for privileged programs.",
            "Without it, `iofair serve` falls back to threads, which cost more CPU time for each request.",
            ["sysctl kernel.io_uring_disabled=1".to_owned()],
        );
    }
    let in_memory =
        matches!(facts.filesystem.as_deref(), Some("tmpfs" | "ramfs" | "devtmpfs" | "proc" | "sysfs"));
    if in_memory {
        return list.add("Ask about a path on a disk.", "This filesystem lives in memory.", []);
    }
    if facts.devices.is_empty() {
        list.add(
            "If a local disk holds this filesystem, set `disk` to a path on it in each volume here.",
            "iofair cannot see through it, and would schedule these volumes apart from that disk's others.",
            [],
        );
    }
    let (floor, limit) = match facts.disks().any(Queue::really_rotates) {
        true => (
            "a `min` in bytes a second",
            "Groups take turns on a rotating disk, so keep any `latency` target loose.",
        ),
        false => (
            "a `latency` target or a `min`",
            "A hard `max` wastes what its group leaves; soften it with `watermark`.",
        ),
    };
    list.add(
        format!("In an iofair policy, share with `weight`, and give what must stay quick {floor}."),
        &format!("The disk needs no description. {limit}"),
        [],
    );
    let on_disk =
        if facts.devices.is_empty() { String::new() } else { format!(" --disk {}", quoted(&facts.path)) };
    list.add(
        "Run a backup or other bulk job under a cap.",
        "That needs no daemon and no change to the disk's settings.",
        [format!("iofair run --max 50MB/s{on_disk} -- COMMAND")],
    );
    if let Some(folder) = &facts.folder {
        list.add(
            "Measure before you choose.",
            "All of this follows from settings. The benchmark shows a noisy neighbour here, without and with iofair.",
            [format!("iofair bench --dir {}", quoted(folder))],
        );
    }
}

fn set(device: &Queue, attribute: &str, value: &str) -> String {
    write(value, &format!("/sys/block/{}/queue/{attribute}", device.name))
}

fn write(value: &str, file: &str) -> String {
    format!("echo {} > {}", quoted(value), quoted(file))
}

/// One shell word.
fn quoted(text: &str) -> String {
    let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+:".contains(c));
    if plain { text.to_owned() } else { shell_word(text) }
}
