//! What the kernel says about a path's devices and about cgroups. Nothing is written or measured.

use std::fs;
use std::path::Path;

use iofair_cgroup::{Escape, Hierarchy, Version};
use iofair_disk::{Device, DeviceKind, Location, Mount, Topology, Uncounted};
use serde::Serialize;

#[derive(Serialize)]
pub struct Facts {
    pub path: String,
    pub chain: String,
    /// The name that `stat` gives it.
    pub disk: String,
    /// `None` for a block device.
    pub filesystem: Option<String>,
    pub kernel: String,
    /// Every whole device of the chain, topmost first.
    pub devices: Vec<Queue>,
    /// `None` if no mounted tree has the I/O controller.
    pub cgroups: Option<Cgroups>,
    /// The path, or the folder of the file that it names.
    #[serde(skip)]
    pub folder: Option<String>,
    /// The filesystem charges its write-back to no cgroup, even on v2.
    #[serde(skip)]
    pub has_ownerless_writeback: bool,
    #[serde(skip)]
    pub has_bfq_module: bool,
    #[serde(skip)]
    pub io_uring_disabled: bool,
}

/// A whole device and its queue. `None` where the kernel does not say.
#[derive(Serialize)]
pub struct Queue {
    pub name: String,
    pub number: String,
    pub model: Option<String>,
    pub size_bytes: u64,
    pub sector_bytes: u32,
    /// It is built on no other device, so scheduling happens here.
    pub bottom: bool,
    /// A cgroup's limits belong here.
    pub takes_limits: bool,
    pub scheduler: Option<String>,
    pub schedulers: Vec<String>,
    /// How many requests the kernel queues for it.
    pub queue_depth: Option<u64>,
    /// How many requests the device takes at once.
    pub device_queue_depth: Option<u64>,
    pub read_ahead_bytes: Option<u64>,
    pub write_cache: Option<String>,
    /// As reported; virtual disks often claim it wrongly.
    pub rotational: Option<bool>,
    pub is_virtual: bool,
    pub iocost: bool,
    #[serde(skip)]
    pub throttles_writeback: Option<bool>,
    #[serde(skip)]
    pub uncounted: Option<Uncounted>,
    /// A loop device that reaches its file through the page cache.
    #[serde(skip)]
    pub caches_twice: bool,
}

#[derive(Serialize)]
pub struct Cgroups {
    pub version: u8,
    pub root: String,
    /// Cgroups below the root have the I/O controller.
    pub io_enabled: bool,
    /// The memory controller is in the same tree, without which dirty pages have no owner.
    pub memory: bool,
    pub iocost_available: bool,
    /// The kernel was built with `io.max`, and with `io.latency`. `None` if no cgroup shows it.
    pub throttling: Option<bool>,
    pub latency: Option<bool>,
}

impl Facts {
    pub fn read(root: &Path, cgroups: Option<Hierarchy>, path: &Path, location: &Location) -> Self {
        let kernel = text(&root.join("proc/sys/kernel/osrelease"));
        let iocost = cgroups.as_ref().map(|tree| text(&tree.root.join("io.cost.qos"))).unwrap_or_default();
        let topology = Topology::new(root.join("sys"), root.join("proc"));
        let mut devices: Vec<&Device> = location.limit_devices();
        let top = devices.len();
        let mut next = 0;
        while let Some(&device) = devices.get(next) {
            for below in device.below.iter().map(Device::whole) {
                if !devices.contains(&below) {
                    devices.push(below);
                }
            }
            next += 1;
        }
        let folder = path.ancestors().find(|path| path.is_dir()).filter(|_| location.filesystem.is_some());
        let mounts = topology.mounts();
        let mount = folder.and_then(|_| Mount::deepest(&mounts, &path.canonicalize().ok()?));
        Self {
            has_ownerless_writeback: mount.is_some_and(|it| Escape::of(&topology, it, Version::V2).is_some()),
            path: path.to_string_lossy().into_owned(),
            chain: location.to_string(),
            disk: location.disk_name(),
            filesystem: location.filesystem.as_ref().map(|filesystem| filesystem.kind.clone()),
            devices: devices
                .iter()
                .enumerate()
                .map(|(n, device)| Queue::read(&topology, device, n < top, &iocost))
                .collect(),
            cgroups: cgroups.as_ref().map(Cgroups::read),
            folder: folder.map(|folder| folder.to_string_lossy().into_owned()),
            has_bfq_module: text(&root.join(format!("lib/modules/{kernel}/modules.dep"))).contains("/bfq.ko"),
            io_uring_disabled: text(&root.join("proc/sys/kernel/io_uring_disabled")) == "2",
            kernel,
        }
    }

    pub fn disks(&self) -> impl Iterator<Item = &Queue> {
        self.devices.iter().filter(|device| device.bottom)
    }

    /// An unknown kernel is taken to be recent.
    pub fn kernel_is_at_least(&self, major: u32, minor: u32) -> bool {
        let mut numbers =
            self.kernel.split(|c: char| !c.is_ascii_digit()).map_while(|part| part.parse().ok());
        numbers.next().zip(numbers.next()).is_none_or(|found: (u32, u32)| found >= (major, minor))
    }
}

impl Queue {
    fn read(topology: &Topology, device: &Device, takes_limits: bool, iocost: &str) -> Self {
        let number = |name| device.attribute(name)?.parse::<u64>().ok();
        let listed = device.attribute("queue/scheduler").unwrap_or_default();
        let maker = ["device/vendor", "device/model"].map(|name| device.attribute(name).unwrap_or_default());
        let virtual_makers = ["QEMU", "VMware", "VBOX", "Msft", "Google", "Amazon Elastic"];
        let virtual_names = ["vd", "xvd", "loop", "nbd", "rbd", "ublk"];
        let id = device.number.to_string();
        let mut iocost_rows = iocost.lines().map(|row| row.split(' ').collect::<Vec<_>>());
        Self {
            name: device.name.clone(),
            model: device.attribute("device/model").or_else(|| device.attribute("dm/name")),
            size_bytes: device.size_bytes,
            sector_bytes: device.sector_bytes,
            bottom: device.below.is_empty(),
            takes_limits,
            scheduler: listed
                .split(' ')
                .find_map(|word| Some(word.strip_prefix('[')?.strip_suffix(']')?.into())),
            schedulers: listed.split_whitespace().map(|word| word.trim_matches(['[', ']']).into()).collect(),
            queue_depth: number("queue/nr_requests"),
            device_queue_depth: number("device/queue_depth").or_else(|| number("mq/0/nr_tags")),
            read_ahead_bytes: number("queue/read_ahead_kb").map(|kib| kib.saturating_mul(1024)),
            write_cache: device.attribute("queue/write_cache"),
            rotational: number("queue/rotational").map(|flag| flag != 0),
            is_virtual: virtual_names.iter().any(|prefix| device.name.starts_with(prefix))
                || virtual_makers.iter().any(|name| maker.iter().any(|part| part.starts_with(name))),
            iocost: iocost_rows.any(|row| row.first() == Some(&id.as_str()) && row.contains(&"enable=1")),
            throttles_writeback: number("queue/wbt_lat_usec").map(|target| target != 0),
            uncounted: topology.uncounted(device),
            caches_twice: device.kind == DeviceKind::Loop && number("loop/dio") == Some(0),
            number: id,
        }
    }

    /// Devices that pass requests straight on have no scheduler at all.
    pub fn scheduler(&self) -> &str {
        self.scheduler.as_deref().unwrap_or("none")
    }

    pub fn offers(&self, scheduler: &str) -> bool {
        self.schedulers.iter().any(|offered| offered == scheduler)
    }

    pub fn really_rotates(&self) -> bool {
        self.rotational == Some(true) && !self.is_virtual
    }
}

impl Cgroups {
    fn read(tree: &Hierarchy) -> Self {
        let root = tree.root.to_string_lossy().into_owned();
        let v1 = tree.version == Version::V1;
        let lists = |file, word| text(&tree.root.join(file)).split(' ').any(|listed| listed == word);
        // The root has no limit files, so ask the first cgroup below it; in a container the root is one.
        let children = fs::read_dir(&tree.root).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut candidates = children.chain([tree.root.clone()]);
        let sample =
            candidates.find(|group| group.join("io.stat").exists() && group.join("cgroup.type").exists());
        let has = |file| sample.as_ref().map(|group| group.join(file).exists());
        Self {
            version: if v1 { 1 } else { 2 },
            root,
            io_enabled: v1 || lists("cgroup.subtree_control", "io") || sample.is_some(),
            memory: lists("cgroup.controllers", "memory"),
            iocost_available: tree.root.join("io.cost.qos").exists(),
            throttling: if v1 { Some(true) } else { has("io.max") },
            latency: if v1 { Some(false) } else { has("io.latency") },
        }
    }
}

fn text(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}
