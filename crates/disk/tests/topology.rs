//! Device chains in made-up sysfs trees and mount tables.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use iofair_disk::{Device, History, ImageError, ImageSpec, Location, Plan, Topology};
use tempfile::TempDir;

struct Machine {
    root: PathBuf,
    _folder: TempDir,
}

impl Machine {
    /// Two disks with two partitions each, RAID on the second ones, and a logical volume on that.
    fn new() -> Self {
        let folder = TempDir::new().expect("a temporary folder");
        let machine = Self { root: folder.path().canonicalize().expect("it exists"), _folder: folder };
        for (disk, minor) in [("sda", 0), ("sdb", 16)] {
            machine.device(disk, &format!("8:{minor}"), &[("queue/logical_block_size", "4096")]);
            for n in 1..=2 {
                machine.device(
                    &format!("{disk}/{disk}{n}"),
                    &format!("8:{}", minor + n),
                    &[("partition", "1")],
                );
            }
        }
        machine.device("md0", "9:0", &[("md/level", "raid1")]);
        machine.link("sys/devices/md0/slaves/sda2", "sda/sda2");
        machine.link("sys/devices/md0/slaves/sdb2", "sdb/sdb2");
        machine.device("dm-0", "253:0", &[("dm/name", "vg-data")]);
        machine.link("sys/devices/dm-0/slaves/md0", "md0");
        machine
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.root.join(name);
        fs::create_dir_all(path.parent().expect("it has a folder")).expect("the folder is made");
        fs::write(path, text).expect("the file is written");
    }

    fn link(&self, name: &str, device: &str) {
        let path = self.root.join(name);
        fs::create_dir_all(path.parent().expect("it has a folder")).expect("the folder is made");
        symlink(self.root.join("sys/devices").join(device), path).expect("the link is made");
    }

    fn device(&self, folder: &str, number: &str, attributes: &[(&str, &str)]) {
        for (name, text) in [("dev", number), ("size", "2048")].iter().chain(attributes) {
            self.write(&format!("sys/devices/{folder}/{name}"), &format!("{text}\n"));
        }
        let name = folder.rsplit('/').next().expect("it has a name");
        self.link(&format!("sys/dev/block/{number}"), folder);
        self.link(&format!("sys/class/block/{name}"), folder);
        if name == folder {
            self.link(&format!("sys/block/{name}"), folder);
        }
    }

    /// Each mount is a number, a folder, and the type, source and options. `@` is the machine's root.
    fn mount(&self, mounts: &[(&str, &str, &str)]) {
        let mut table = String::from("a line that makes no sense\n");
        for (id, (number, point, rest)) in (1u64 << 40..).zip(mounts) {
            fs::create_dir_all(self.root.join(point)).expect("the mount point is made");
            table += &format!("{id} 1 {number} / @/{} rw shared:1 - {rest}\n", point.replace(' ', r"\040"));
        }
        self.write("proc/self/mountinfo", &table.replace('@', &self.root.to_string_lossy()));
    }

    fn topology(&self) -> Topology {
        Topology::new(self.root.join("sys"), self.root.join("proc"))
    }

    fn inspect(&self, spec: ImageSpec) -> Result<Plan, ImageError> {
        let (history, patience) = (History::in_folders(vec![]), std::time::Duration::from_secs(60));
        iofair_disk::inspect(&self.topology(), &history, &[spec], patience)
            .expect("threads start")
            .0
            .remove(0)
    }

    fn locate(&self, path: &str) -> Location {
        self.topology().locate(&self.root.join(path)).expect("the path is found")
    }
}

fn names<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Vec<&'a str> {
    devices.into_iter().map(|device| device.name.as_str()).collect()
}

#[test]
fn a_partition_leads_to_its_disk_through_links_and_spaces() {
    let machine = Machine::new();
    machine.mount(&[("8:17", "my data", "ext4 /dev/sdb1 rw")]);
    symlink("my data", machine.root.join("link")).unwrap();
    let location = machine.locate("link");
    assert_eq!(location.disk_name(), "sdb");
    assert_eq!(location.limit_devices()[0].number.to_string(), "8:16");
    assert_eq!((location.devices[0].sector_bytes, location.devices[0].size_bytes), (4096, 1 << 20));
}

#[test]
fn limits_go_to_the_top_of_a_stack_and_scheduling_to_the_bottom() {
    let machine = Machine::new();
    machine.mount(&[("8:1", "m", "ext4 /dev/sda1 rw"), ("253:0", "m", "xfs /dev/mapper/vg-data rw")]);
    let location = machine.locate("m");
    assert_eq!(names(location.limit_devices()), ["dm-0"]);
    assert_eq!(location.disk_name(), "sda+sdb");
    assert!(location.to_string().ends_with("/m > dm-0 (vg-data) > md0 > [sda2 > sda, sdb2 > sdb]"));
}

#[test]
fn btrfs_leads_to_all_its_devices() {
    let machine = Machine::new();
    machine.link("sys/fs/btrfs/0123/devices/sda1", "sda/sda1");
    machine.link("sys/fs/btrfs/0123/devices/sdb1", "sdb/sdb1");
    machine.mount(&[("0:40", "pool", "btrfs /dev/sdb1 rw"), ("0:41", "lv", "btrfs /dev/mapper/vg-data rw")]);
    assert_eq!(names(machine.locate("pool").limit_devices()), ["sda", "sdb"]);
    assert_eq!(names(&machine.locate("lv").devices), ["dm-0"]);
}

#[test]
fn an_overlay_reads_from_the_layer_with_the_file_and_writes_to_the_top() {
    let machine = Machine::new();
    machine.mount(&[
        ("8:1", "low", "ext4 /dev/sda1 rw"),
        ("8:17", "up", "ext4 /dev/sdb1 rw"),
        ("0:50", "merged", "overlay overlay rw,lowerdir=@/none:@/low,upperdir=@/up,workdir=@/work"),
    ]);
    machine.write("low/base", "data");
    machine.write("merged/base", "data");
    assert_eq!(machine.locate("merged").disk_name(), "sdb");
    assert_eq!(machine.locate("merged/base").disk_name(), "sda");
    let writable = ImageSpec { path: machine.root.join("merged/base"), ..ImageSpec::default() };
    assert_eq!(machine.inspect(writable).unwrap().disk, "sdb");
}

#[test]
fn a_containers_overlay_is_matched_by_size_only_when_that_is_unambiguous() {
    let machine = Machine::new();
    let overlay = ("0:50", "merged", "overlay overlay rw,lowerdir=/hidden/l,upperdir=/hidden/u");
    let hosts = ("8:1", "hosts", "ext4 /dev/sda1 rw");
    machine.mount(&[overlay, hosts]);
    assert_eq!(machine.locate("merged").disk_name(), "sda");
    machine.mount(&[overlay, hosts, ("8:17", "twin", "ext4 /dev/sdb1 rw")]);
    assert!(machine.locate("merged").disk_name().starts_with("overlay:/"));
}

#[test]
fn filesystems_with_no_device_have_one_name_however_they_are_reached() {
    let machine = Machine::new();
    machine.mount(&[
        ("0:60", "nfs", "nfs4 server:/export rw"),
        ("0:60", "bound", "nfs4 server:/export rw"),
        ("0:61", "vms", "zfs tank/vms rw"),
    ]);
    assert_eq!(machine.locate("bound").disk_name(), format!("nfs4:{}/nfs", machine.root.display()));
    assert_eq!(machine.locate("vms").disk_name(), "zfs:tank");
}

#[test]
fn the_list_of_disks_leaves_out_what_is_stacked_empty_or_hidden() {
    let machine = Machine::new();
    machine.device("loop0", "7:0", &[("size", "0")]);
    machine.device("loop1", "7:1", &[("loop/backing_file", "/image")]);
    machine.device("nvme0c0n1", "259:9", &[("hidden", "1")]);
    machine.link("sys/block/vanished", "vanished");
    assert_eq!(names(&machine.topology().disks().unwrap()), ["loop1", "sda", "sdb"]);
    assert_eq!(machine.topology().whole_devices().unwrap().len(), 5);
}

#[test]
fn a_disk_is_uncounted_only_where_its_driver_heeds_the_switch_or_never_counts() {
    let machine = Machine::new();
    let off = ("queue/iostats", "0");
    machine.device("sdc", "8:32", &[off, ("mq/0/nr_tags", "32")]);
    machine.device("dm-1", "253:1", &[off, ("dm/name", "vg-other")]);
    machine.device("zram0", "252:0", &[off]);
    machine.device("nvme-subsystem/nvme0n1", "259:0", &[off, ("stat", "   0    0    0")]);
    machine.device("nvme-subsystem/nvme1n1", "259:1", &[("queue/iostats", "1"), ("stat", "  47    0  2096")]);
    let uncounted = |number: &str, release| {
        machine.write("proc/sys/kernel/osrelease", release);
        let topology = machine.topology();
        topology.uncounted(&topology.device(number.parse().unwrap()).unwrap()).map(|it| it.to_string())
    };
    assert!(uncounted("8:32", "6.1.0-9").unwrap().contains("/sys/block/sdc/queue/iostats"));
    assert!(uncounted("253:1", "6.12.9").is_some());
    assert!(uncounted("259:0", "6.1.0-9").unwrap().contains("multipath=N"));
    assert_eq!(["8:0", "253:1", "252:0", "259:1"].map(|it| uncounted(it, "6.1.0-9")), [const { None }; 4]);
}

#[test]
fn a_cycle_or_a_missing_path_is_an_error() {
    let machine = Machine::new();
    machine.link("sys/devices/md0/slaves/dm-0", "dm-0");
    assert!(machine.topology().device("253:0".parse().unwrap()).is_err());
    let error = machine.topology().locate(Path::new("/no/such/path")).unwrap_err();
    assert!(error.to_string().starts_with("/no/such/path: "));
}

#[test]
fn the_part_of_a_file_that_is_loop_mounted_or_swap_cannot_be_written() {
    let machine = Machine::new();
    let path = machine.root.join("image");
    fs::File::create(&path).unwrap().set_len(4 << 20).unwrap();
    let backing = [("loop/backing_file", path.to_str().unwrap()), ("loop/offset", "1048576")];
    machine.device("loop0", "7:0", &backing);
    machine.mount(&[("7:0", "mnt", "ext4 /dev/loop0 rw")]);
    let inspect = |offset: u64, read_only| {
        let spec =
            ImageSpec { path: path.clone(), offset, size: Some(1 << 20), read_only, ..Default::default() };
        machine.inspect(spec)
    };
    assert!(inspect(512, false).unwrap_err().message.contains("loop0 is mounted at"));
    assert!(inspect(512, true).is_ok() && inspect(0, false).is_ok() && inspect(2 << 20, false).is_ok());

    machine.write("proc/swaps", &format!("Filename Type\n{}\tfile\n", path.display()));
    assert!(inspect(0, false).unwrap_err().message.contains("swapoff"));
}

#[test]
fn a_loop_mounted_file_is_known_whatever_its_name() {
    for name in [&b"caf\xe9.raw"[..], b"ends in a space "] {
        let machine = Machine::new();
        let path = machine.root.join(OsStr::from_bytes(name));
        fs::File::create(&path).unwrap().set_len(1 << 20).unwrap();
        machine.device("loop0", "7:0", &[("loop/offset", "0")]);
        let line = [path.as_os_str().as_bytes(), b"\n"].concat();
        fs::write(machine.root.join("sys/devices/loop0/loop/backing_file"), line).unwrap();
        machine.mount(&[("7:0", "mnt", "ext4 /dev/loop0 rw")]);
        let refusal = machine.inspect(ImageSpec { path, ..Default::default() }).unwrap_err();
        assert!(refusal.message.contains("loop0 is mounted at"), "{refusal}");
    }
}
