//! Advice for made-up machines.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use iofair_cgroup::Hierarchy;
use tempfile::TempDir;

use super::controls::Works::{self, No, Partly, Unknown, Yes};
use super::{Report, show};

const DATA: &str = "it's\x1b[2J data";

struct Machine {
    root: PathBuf,
    _folder: TempDir,
}

impl Machine {
    /// ext4 on a flash disk `sda` with no scheduler, and cgroup v2 with everything built in.
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let machine = Self { root: folder.path().canonicalize().unwrap(), _folder: folder };
        machine.disk("sda", "8:0").mount("8:0", "ext4").write("proc/sys/kernel/osrelease", "6.1.0-9-amd64");
        machine
            .write("cg/cgroup.controllers", "cpu io memory")
            .write("cg/cgroup.subtree_control", "io memory");
        for file in ["io.cost.qos", "a/cgroup.type", "a/io.stat", "a/io.max", "a/io.latency"] {
            machine.write(&format!("cg/{file}"), "");
        }
        machine
    }

    fn write(&self, name: &str, text: &str) -> &Self {
        let path = self.root.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
        self
    }

    fn link(&self, name: &str, device: &str) -> &Self {
        let path = self.root.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        symlink(self.root.join("sys/block").join(device), path).unwrap();
        self
    }

    fn set(&self, attribute: &str, text: &str) -> &Self {
        self.write(&format!("sys/block/sda/queue/{attribute}"), text)
    }

    fn disk(&self, name: &str, number: &str) -> &Self {
        let attributes = [
            ("dev", number),
            ("size", "2097152"),
            ("queue/scheduler", "[none] mq-deadline"),
            ("queue/nr_requests", "64"),
            ("mq/0/cpu_list", "0"),
            ("queue/read_ahead_kb", "128"),
            ("queue/write_cache", "write back"),
            ("queue/rotational", "0"),
        ];
        for (attribute, text) in attributes {
            self.write(&format!("sys/block/{name}/{attribute}"), text);
        }
        self.link(&format!("sys/dev/block/{number}"), name)
    }

    fn mount(&self, number: &str, kind: &str) -> &Self {
        self.write(&format!("{DATA}/file"), "");
        self.write("proc/self/mountinfo", &format!("1 1 {number} / {} rw - {kind} x rw", self.root.display()))
    }

    fn use_cgroup_v1(&self) -> &Self {
        fs::remove_dir_all(self.root.join("cg")).unwrap();
        self.write("cg/blkio/blkio.throttle.read_bps_device", "")
    }

    fn report(&self) -> Report {
        let cgroups = Hierarchy::at(&self.root.join("cg")).ok();
        Report::gather(&self.root, cgroups, &self.root.join(DATA).join("file")).unwrap()
    }

    /// ionice, weights, caps, caps on buffered writes and latency targets.
    fn works(&self) -> Vec<Works> {
        self.report().controls.iter().take(5).map(|control| control.works).collect()
    }

    /// The recommended changes to the kernel.
    fn commands(&self) -> Vec<String> {
        let all = self.report().recommendations.into_iter().flat_map(|item| item.commands);
        let root = self.root.to_str().unwrap();
        all.filter(|command| !command.starts_with("iofair"))
            .map(|command| command.replace(root, ""))
            .collect()
    }
}

#[test]
fn weights_do_nothing_until_iocost_is_on_for_that_disk() {
    let machine = Machine::new();
    machine.write("cg/io.cost.qos", "8:0 enable=0 ctrl=auto\n8:01 enable=1 ctrl=auto");
    assert_eq!(machine.works(), [No, No, Yes, Yes, Yes]);
    assert_eq!(machine.commands(), ["echo '8:0 enable=1' > /cg/io.cost.qos"]);
    machine.write("cg/io.cost.qos", "8:0 enable=1 ctrl=auto").set("wbt_lat_usec", "0");
    assert_eq!(machine.works(), [No, Yes, Yes, Yes, Yes]);
    assert_eq!(machine.commands(), [""; 0]);
}

#[test]
fn ionice_depends_on_the_scheduler_and_the_kernel() {
    let machine = Machine::new();
    assert_eq!(machine.set("scheduler", "none [bfq]").works()[..2], [Yes, Yes]);
    assert_eq!(machine.commands(), ["echo none > /sys/block/sda/queue/scheduler"]);
    assert_eq!(machine.set("scheduler", "[kyber] none").works()[0], No);
    assert_eq!(machine.set("scheduler", "[mq-deadline] none").works()[0], Partly);
    assert_eq!(machine.write("proc/sys/kernel/osrelease", "5.4.0-200-generic").works()[0], No);
}

#[test]
fn a_rotating_disk_gets_other_advice_unless_it_is_virtual() {
    let machine = Machine::new();
    machine.set("rotational", "1").write("lib/modules/6.1.0-9-amd64/modules.dep", "kernel/block/bfq.ko.xz:");
    let switch = |scheduler| format!("echo {scheduler} > /sys/block/sda/queue/scheduler");
    assert_eq!(machine.commands(), [switch("mq-deadline"), "modprobe bfq".into(), switch("bfq")]);
    machine.write("sys/block/sda/device/vendor", "QEMU    ");
    assert_eq!(machine.commands(), Machine::new().commands());
}

#[test]
fn buffered_writes_need_v2_memory_and_the_right_filesystem() {
    assert_eq!(Machine::new().use_cgroup_v1().works(), [No, No, Yes, No, No]);
    assert_eq!(Machine::new().mount("8:0", "vfat").works()[3], No);
    let machine = Machine::new();
    let journalled = format!("1 1 8:0 / {} rw - ext4 x rw,data=journal", machine.root.display());
    assert_eq!(machine.write("proc/self/mountinfo", &journalled).works()[3], No);
    assert_eq!(Machine::new().write("cg/cgroup.controllers", "io").works()[3], No);
    assert_eq!(Machine::new().write("cg/cgroup.controllers", "cpu").works(), [No; 5]);
}

#[test]
fn a_controller_that_is_off_or_not_built_is_told_apart() {
    let machine = Machine::new();
    fs::remove_file(machine.root.join("cg/a/io.max")).unwrap();
    assert_eq!(machine.works()[2..], [No, No, Yes]);
    fs::remove_dir_all(machine.root.join("cg/a")).unwrap();
    assert_eq!(machine.works()[2], Unknown);
    assert_eq!(machine.write("cg/cgroup.subtree_control", "cpu").works(), [No; 5]);
    assert!(machine.commands().contains(&"echo +io > /cg/cgroup.subtree_control".into()));
}

#[test]
fn in_a_stack_caps_go_on_top_and_schedulers_below() {
    let machine = Machine::new();
    machine.disk("sdb", "8:16").disk("md0", "9:0").mount("9:0", "xfs").set("scheduler", "none [bfq]");
    machine.link("sys/block/md0/slaves/sda", "sda").link("sys/block/md0/slaves/sdb", "sdb");
    machine.write("sys/block/md0/queue/read_ahead_kb", "8192");
    assert_eq!(machine.works()[..2], [Partly, Partly]);
    assert_eq!(machine.report().controls[2].reason, "set io.max for 9:0 (md0)");
    assert!(machine.commands().iter().all(|command| !command.contains("md0")));
}

#[test]
fn no_kernel_control_reaches_a_filesystem_without_a_device() {
    let machine = Machine::new();
    assert_eq!(machine.mount("0:50", "nfs4").works(), [No; 5]);
    assert!(show::text(&machine.report()).contains("set `disk`"));
    assert_eq!(machine.commands(), [""; 0]);
    assert_eq!(machine.mount("0:50", "overlay").works(), [Unknown; 5]);
}

#[test]
fn harmful_settings_are_named() {
    let machine = Machine::new();
    machine.use_cgroup_v1().set("iostats", "0").set("wbt_lat_usec", "0").set("read_ahead_kb", "16384");
    machine.write("proc/sys/kernel/io_uring_disabled", "2");
    let expected = [
        "echo -1 > /sys/block/sda/queue/wbt_lat_usec",
        "echo 1 > /sys/block/sda/queue/iostats",
        "echo 512 > /sys/block/sda/queue/read_ahead_kb",
        "sysctl kernel.io_uring_disabled=1",
    ];
    assert_eq!(machine.commands(), expected);
}

#[test]
fn both_forms_hold_the_facts_and_odd_names_stay_text() {
    let machine = Machine::new();
    machine.set("nr_requests", "many");
    let json = serde_json::to_value(machine.report()).unwrap();
    assert_eq!((&json["version"], &json["disk"]), (&1.into(), &"sda".into()));
    assert_eq!(json["devices"][0]["read_ahead_bytes"], 131_072);
    assert!(json["devices"][0]["queue_depth"].is_null());
    let text = show::text(&machine.report());
    assert!(
        text.contains("write back") && text.contains(r"/it'\''s\u{1b}[2J data'") && !text.contains('\x1b')
    );
    assert!(Report::gather(&machine.root, None, &machine.root.join("missing")).is_err());
}
