//! Starting, stopping, and the daemon's sockets.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use rustix::process::Signal;

use crate::rig::{PATIENCE, Rig, TWO_VOLUMES, wait_until};

fn mode(rig: &Rig, name: &str) -> u32 {
    fs::metadata(rig.path(name)).unwrap().mode() & 0o777
}

#[test]
fn check_changes_nothing_and_serve_makes_everything_private() {
    let mut rig = Rig::new(TWO_VOLUMES);
    assert!(rig.ok(&["check", "p.toml"]).contains("a.raw (to be created)"));
    assert_eq!(fs::read_dir(rig.path("")).unwrap().count(), 1);
    rig.start(&[]);
    let modes = ["iofair", "iofair/nbd.sock", "iofair/control.sock", "a.raw"].map(|name| mode(&rig, name));
    assert_eq!(modes, [0o700, 0o600, 0o600, 0o600]);
}

#[test]
fn a_start_that_fails_leaves_nothing_behind() {
    let rig = Rig::new(&format!("{TWO_VOLUMES}[volume.c]\npath = 'a.raw'\n"));
    rig.fails(&["serve", "p.toml"], 2, "p.toml:10: ");
    rig.write_policy("[volume.c]\npath = 'missing.raw'\n");
    rig.fails(&["serve", "p.toml"], 1, "no volume can be served: p.toml:2: ");
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    rig.write_policy(&format!("listen = ['n.sock', '{}']\n{TWO_VOLUMES}", taken.local_addr().unwrap()));
    rig.fails(&["serve", "p.toml"], 1, "is in use");
    assert!(["a.raw", "n.sock", "iofair/control.sock"].iter().all(|name| !rig.path(name).exists()));
    rig.fails(&["stat"], 1, "no daemon is running");
}

#[test]
fn sigterm_answers_what_a_cap_holds_and_removes_the_sockets() {
    let mut rig = Rig::serving(&format!("[group.b]\nmax = '1iops'\n{TWO_VOLUMES}"));
    let mut client = rig.connect("b");
    (0..100).for_each(|sector| client.send_write(sector * 512, &[7; 512]));
    wait_until(|| rig.stat()["groups"]["b"]["held_by"] == "cap");
    rig.signal(Signal::TERM);
    (0..100).for_each(|_| drop(client.receive(0)));
    assert_eq!(rig.end(Signal::TERM), Some(0));
    assert_eq!(fs::read(rig.path("b.raw")).unwrap()[..51_200], [7; 51_200]);
    assert!(!rig.path("iofair/nbd.sock").exists() && !rig.path("iofair/control.sock").exists());
}

#[test]
fn the_sockets_of_a_dead_daemon_are_taken_over_and_those_of_a_live_one_are_not() {
    let mut rig = Rig::serving(TWO_VOLUMES);
    rig.connect("a").write(0, b"kept");
    fs::write(rig.path("other.toml"), "[volume.c]\npath = 'c.raw'\nsize = '1MiB'").unwrap();
    rig.fails(&["serve", "other.toml"], 1, "in use by a running daemon");
    assert_eq!(rig.connect("a").read(0, 4), b"kept");
    rig.end(Signal::KILL);
    rig.start(&[]);
    assert!(rig.read("log").contains("took over the stale socket"));
    assert_eq!(rig.connect("a").read(0, 4), b"kept");
}

#[test]
fn a_unix_group_gets_the_nbd_socket_and_never_the_control_socket() {
    let group = rustix::process::getegid().as_raw();
    let rig = Rig::serving(&format!("socket-group = {group}\n{TWO_VOLUMES}"));
    let modes = || ["iofair", "iofair/nbd.sock", "iofair/control.sock"].map(|name| mode(&rig, name));
    assert_eq!(modes(), [0o711, 0o660, 0o600]);
    rig.write_policy(TWO_VOLUMES);
    rig.ok(&["reload"]);
    assert_eq!(modes()[1], 0o600);
}

#[test]
fn a_service_manager_hears_of_each_step() {
    let mut rig = Rig::new(TWO_VOLUMES);
    let (path, mut buffer) = (rig.path("manager"), [0; 4096]);
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut next = |skip: &str| loop {
        let length = manager.recv(&mut buffer).unwrap();
        match String::from_utf8_lossy(&buffer[..length]).lines().next().unwrap() {
            line if line == skip => {}
            line => break line.to_owned(),
        }
    };
    rig.start(&[("NOTIFY_SOCKET", path.to_str().unwrap()), ("WATCHDOG_USEC", "600000")]);
    assert_eq!([next(""), next("")], ["READY=1", "WATCHDOG=1"]);
    rig.signal(Signal::HUP);
    assert_eq!([next("WATCHDOG=1"), next("")], ["RELOADING=1", "READY=1"]);
    rig.signal(Signal::TERM);
    assert_eq!(next("WATCHDOG=1"), "STOPPING=1");
}

#[test]
fn an_idle_daemon_with_promises_never_wakes() {
    let rig = Rig::serving(&format!("metrics = '127.0.0.1:0'\n[group.b]\nmax = '9MB/s'\n{TWO_VOLUMES}"));
    rig.ok(&["set", "b", "min=1kB/s", "latency=10s"]);
    let mut client = rig.connect("b");
    client.write(0, &[1; 4096]);
    let threads = format!("/proc/{}/task", rig.daemon.as_ref().unwrap().id());
    let switches = || {
        let statuses = fs::read_dir(&threads).unwrap().map(|thread| thread.unwrap().path().join("status"));
        let text: String = statuses.filter_map(|status| fs::read_to_string(status).ok()).collect();
        text.lines().filter(|line| line.contains("ctxt_switches")).collect::<String>()
    };
    wait_until(|| {
        let before = switches();
        std::thread::sleep(Duration::from_millis(2500));
        before == switches()
    });
}
