//! `set` and `reload`.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;

use rustix::process::Signal;
use serde_json::json;

use crate::rig::{Rig, TWO_VOLUMES, wait_until};

#[test]
fn set_changes_all_or_nothing_until_the_next_reload() {
    let rig = Rig::serving(TWO_VOLUMES);
    rig.fails(&["set", "a", "weight=5", "max=100Mbps"], 2, "100Mbps");
    rig.fails(&["set", "a", "weight=5", "burst=1s"], 2, "without a cap");
    rig.fails(&["set", "aa", "weight=5"], 2, r#"did you mean "a"?"#);
    assert_eq!(rig.stat()["groups"]["a"]["weight"], 300);
    rig.ok(&["set", "a", "weight=5", "max=10MB/s,500iops"]);
    assert_eq!(rig.stat()["groups"]["a"]["max"], json!({"bytes_per_second": 10_000_000, "iops": 500}));
    assert_eq!(rig.read("p.toml"), TWO_VOLUMES);
    rig.ok(&["reload"]);
    assert_eq!(rig.stat()["groups"]["a"]["weight"], 300);
}

#[test]
fn lifting_a_cap_frees_the_requests_that_wait() {
    let rig = Rig::serving(&format!("[group.b]\nmax = '1iops'\n{TWO_VOLUMES}"));
    let mut client = rig.connect("b");
    (0..200).for_each(|sector| client.send_read(sector * 1024, 512));
    wait_until(|| rig.stat()["groups"]["b"]["held_by"] == "cap");
    rig.ok(&["set", "b", "max=unlimited"]);
    wait_until(|| rig.stat()["groups"]["b"]["reads"] == 200);
}

#[test]
fn saving_keeps_the_comments_link_and_mode_of_the_file() {
    let mut rig = Rig::new(TWO_VOLUMES);
    fs::rename(rig.path("p.toml"), rig.path("real.toml")).unwrap();
    fs::set_permissions(rig.path("real.toml"), fs::Permissions::from_mode(0o640)).unwrap();
    symlink("real.toml", rig.path("p.toml")).unwrap();
    rig.start(&[]);
    rig.ok(&["set", "a", "weight=7", "--save"]);
    assert_eq!(rig.read("real.toml"), TWO_VOLUMES.replace("300", "7"));
    assert_eq!(fs::metadata(rig.path("real.toml")).unwrap().mode() & 0o777, 0o640);

    fs::hard_link(rig.path("real.toml"), rig.path("twin.toml")).unwrap();
    rig.ok(&["set", "a", "weight=10000", "--save"]);
    assert_eq!(rig.read("twin.toml"), TWO_VOLUMES.replace("300", "10000"));

    rig.write_policy("half an edit");
    rig.fails(&["set", "a", "weight=9", "--save"], 2, "nothing was changed");
    assert_eq!(rig.stat()["groups"]["a"]["weight"], 10_000);
}

#[test]
fn a_bad_reload_leaves_the_old_policy_whole() {
    let rig = Rig::serving(TWO_VOLUMES);
    let mut client = rig.connect("b");
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let new = "[group.a]\nweight = 7\n[volume.c]\npath = 'c.raw'\nsize = '1MiB'\n";
    for (policy, status, words) in [
        (format!("{new}colour = 1"), 2, "p.toml:6: "),
        (format!("{new}[volume.d]\npath = 'c.raw'\nsize = '1MiB'"), 2, "overlap"),
        (format!("listen = ['new.sock', '{}']\n{new}", taken.local_addr().unwrap()), 1, "is in use"),
        (format!("metrics = '{}'\ncontrol = 'new.sock'\n{new}", taken.local_addr().unwrap()), 1, "metrics"),
    ] {
        rig.write_policy(&policy);
        rig.fails(&["reload"], status, words);
        assert_eq!(rig.stat()["groups"]["a"]["weight"], 300);
        assert!(!rig.path("c.raw").exists() && !rig.path("new.sock").exists());
        client.write(0, b"still served");
    }
}

#[test]
fn sighup_adds_and_removes_volumes_and_sockets_and_keeps_other_clients() {
    let rig = Rig::serving(TWO_VOLUMES);
    let mut client = rig.connect("a");
    client.write(0, b"kept");
    let volumes = TWO_VOLUMES.replace("volume.b", "volume.c").replace("b.raw", "c.raw");
    rig.write_policy(&format!("listen = ['iofair/nbd.sock', 'new.sock']\n{volumes}"));
    rig.signal(Signal::HUP);
    wait_until(|| rig.read("log").contains("reloaded"));
    let stat = rig.stat();
    assert_eq!(stat["volumes"].as_object().unwrap().keys().collect::<Vec<_>>(), ["a", "c"]);
    assert_eq!(stat["groups"]["a"]["write_bytes"], 4);
    assert_eq!(client.read(0, 4), b"kept");
    assert_eq!(rig.connect("c").read(0, 4), [0; 4]);
    assert!(rig.path("new.sock").exists() && rig.path("b.raw").exists());
}

#[test]
fn stalled_and_garbled_control_clients_lock_nobody_out() {
    let rig = Rig::serving(TWO_VOLUMES);
    let connect = || UnixStream::connect(rig.path("iofair/control.sock")).unwrap();
    let _stalled: Vec<_> = (0..100).map(|_| connect()).collect();
    for (request, words) in [("hello\n", "not an iofair"), ("{\"version\":9}\n", "same release")] {
        let (mut stream, mut reply) = (connect(), String::new());
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut reply).unwrap();
        assert!(reply.contains(words), "{reply}");
    }
    rig.ok(&["stat"]);
    rig.fails(&["stat", "--control", "iofair/nbd.sock"], 1, "is an NBD socket");
}

#[test]
fn counters_outlast_a_reload_that_takes_their_volumes_away() {
    let rig = Rig::serving(TWO_VOLUMES);
    for _ in 0..2 {
        rig.connect("a").write(0, &[1; 512]);
        rig.connect("b").write(0, &[1; 4096]);
        for policy in ["[group.a]", TWO_VOLUMES] {
            rig.write_policy(policy);
            rig.ok(&["reload"]);
        }
    }
    let stat = rig.stat();
    let (a, disk) = (&stat["groups"]["a"], stat["volumes"]["a"]["disk"].as_str().unwrap());
    let written = [a, &a["disks"][disk], &stat["disks"][disk]].map(|figures| &figures["write_bytes"]);
    assert_eq!(written, [1024, 1024, 9216]);
}

#[test]
fn burst_max_holds_a_burst_and_is_shown_and_saved() {
    let rig = Rig::serving(TWO_VOLUMES);
    rig.fails(&["set", "a", "max=5iops", "burst-max=10iops"], 2, "without a burst");
    rig.ok(&["set", "a", "max=1iops", "burst=3600s", "burst-max=2iops", "--save"]);
    assert!(rig.ok(&["check", "p.toml"]).contains("burst-max   2iops"));
    assert!(rig.ok(&["stat"]).contains("burst-max=2iops"));
    // The burst alone would let all of these through at once.
    let mut client = rig.connect("a");
    (0..200).for_each(|sector| client.send_read(sector * 1024, 512));
    wait_until(|| rig.stat()["groups"]["a"]["held_by"] == "cap");
    assert_eq!(rig.stat()["groups"]["a"]["burst_max"]["iops"], 2);
    assert!(rig.run(&["set", "a", "burst="]).errors.contains("no burst left, so its burst-max is cleared"));
}
