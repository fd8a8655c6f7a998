//! A closer look at the cgroups that use a disk: how long they wait, and on v2 what a slowed writer has dirty.
//!
//! Left alone, the kernel writes a file back in lumps of tens of megabytes. Behind a limit, each stops its writer
//! for many seconds, and then the disk. So a slowed cgroup's write-back is started early, in small pieces.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use iofair_disk::DeviceNumber;

use super::site::Site;
use crate::kernel::{Gauge, Hierarchy, Stall, Version};
use crate::plan::Id;
use crate::tasks::{Family, Host, Meter, Writeout};

/// Looking at a slowed cgroup's files takes at most this part of the time.
const REST_PER_WORK: u32 = 40;

struct Closeup {
    stall: Stall,
    /// While its writes are slowed for another's sake.
    writers: Option<Writers>,
}

struct Writers {
    meter: Meter,
    writeout: Writeout,
    due: Instant,
}

pub struct Closeups {
    all: BTreeMap<Id, Closeup>,
    version: Version,
    host: Host,
    /// The kernel stops a writer at its cgroup's bound on dirty data, but by a count that is up to 2 s old unless
    /// somebody reads this file. What gets past the bound meanwhile would keep a slowed writer waiting for long.
    memory: Option<Gauge>,
}

impl Closeups {
    pub fn new(hierarchy: &Hierarchy) -> Closeups {
        let memory = Gauge::open(hierarchy.root.join("memory.stat")).ok();
        Closeups { all: BTreeMap::new(), version: hierarchy.version, host: Host::new(), memory }
    }

    /// Call it before each step of the disks. `path` is a cgroup's folder.
    pub fn look<'a>(
        &mut self,
        seconds: f64,
        sites: &mut BTreeMap<DeviceNumber, Site>,
        path: impl Fn(Id) -> Option<&'a Path>,
    ) {
        let _ = self.memory.as_ref().map(Gauge::read);
        let mut uses = BTreeMap::<Id, Vec<(DeviceNumber, f64)>>::new();
        for (&disk, site) in sites.iter() {
            site.plan.active().for_each(|(id, it)| uses.entry(id).or_default().push((disk, it.in_flight())));
        }
        self.all.retain(|id, _| uses.contains_key(id));
        for (id, disks) in uses {
            let Some(path) = path(id) else { continue };
            let new = || Closeup { stall: Stall::open(path, self.version), writers: None };
            let closeup = self.all.entry(id).or_insert_with(new);
            // A stall names no disk.
            let likeliest =
                disks.iter().max_by(|a, b| a.1.total_cmp(&b.1)).and_then(|it| sites.get_mut(&it.0));
            likeliest.map(|site| site.stalls.insert(id, closeup.stall.sample(seconds)));
            let slowed: Vec<_> =
                disks.iter().map(|it| it.0).filter(|disk| sites[disk].plan.is_slowed_writer(id)).collect();
            if self.version == Version::V2 && !slowed.is_empty() {
                closeup.writers.get_or_insert_with(|| Writers::new(path)).write_out(&mut self.host, &slowed);
            } else {
                closeup.writers = None;
            }
        }
    }
}

impl Writers {
    fn new(path: &Path) -> Writers {
        let meter = Meter::new(Family::Cgroup(path.into()), false);
        Writers { meter, writeout: Writeout::eager(), due: Instant::now() }
    }

    fn write_out(&mut self, host: &mut Host, disks: &[DeviceNumber]) {
        let (now, cpu_before) = (Instant::now(), crate::cpu_time());
        if now < self.due {
            return;
        }
        host.refresh(now);
        self.meter.hurry(now);
        self.meter.poll(now, host, true, &mut |file| {
            if file.storage.disk.is_some_and(|disk| disks.contains(&disk)) {
                self.writeout.note(now, file);
            }
        });
        self.writeout.send_all(now);
        log::trace!("look took {:?}", crate::cpu_time() - cpu_before);
        self.due = now + (crate::cpu_time() - cpu_before) * REST_PER_WORK;
    }
}
