//! How long a snapshot lasts, and whose it is.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::rig::{Rig, TWO_VOLUMES, wait_until};

/// With the snapshot `s` of `a`, which has changed since.
fn rig(settings: &[&str]) -> Rig {
    let rig = Rig::serving(TWO_VOLUMES);
    let mut client = rig.connect("a");
    client.write(0, b"old");
    let address = rig.ok(&[&["volume", "snapshot", "a", "s"], settings].concat());
    assert_eq!(address, format!("nbd+unix:///s?socket={}\n", rig.path("iofair/nbd.sock").display()));
    client.write(0, b"new");
    rig
}

fn failure(rig: &Rig) -> String {
    rig.volumes()["s"]["failure"].as_str().unwrap_or_default().to_owned()
}

#[test]
fn it_outlasts_other_changes_with_the_settings_of_its_group() {
    let rig = rig(&["priority=idle"]);
    let mut reader = rig.connect("s");
    rig.ok(&["set", "s", "weight=7"]);
    rig.fails(&["set", "s", "weight=8", "--save"], 2, "is not saved");
    for command in [&["reload"][..], &["volume", "resize", "a", "8MiB"], &["restart"], &["reload"]] {
        rig.ok(command);
        assert_eq!(
            (reader.read(0, 3), rig.connect("s").read(0, 3)),
            (b"old".into(), b"old".into()),
            "{command:?}"
        );
    }
    let (groups, listed) = (rig.stat()["groups"].take(), rig.volumes()["s"].take());
    assert_eq!(
        json!([groups["s"]["weight"], groups["s"]["priority"], groups["s"]["reads"]]),
        json!([7, "idle", 8])
    );
    assert_eq!(
        json!([listed["snapshot_of"], listed["size_bytes"], listed["read_only"]]),
        json!(["a", 4 << 20, true])
    );
    rig.write_policy(&format!("{TWO_VOLUMES}[volume.s]\npath = 's.raw'\nsize = '1MiB'"));
    rig.fails(&["reload"], 2, "is a snapshot's name");
    rig.ok(&["volume", "remove", "s"]);
    assert!(rig.volumes()["s"].is_null() && rig.stat()["groups"]["s"].is_null());
}

#[test]
fn it_is_never_taken_anew_after_its_worker_has_died() {
    let rig = rig(&["group=b"]);
    kill_process(Pid::from_raw(rig.worker()).unwrap(), Signal::KILL).unwrap();
    wait_until(|| failure(&rig).contains("has died") && rig.volumes()["a"]["state"] == "serving");
    for command in ["reload", "restart"] {
        rig.ok(&[command]);
        assert!(failure(&rig).contains("has died"));
    }
    assert_eq!(rig.stat()["volumes"]["s"]["state"], "failed");
    rig.ok(&["volume", "remove", "s"]);
    rig.ok(&["volume", "snapshot", "a", "s"]);
    assert_eq!(rig.connect("s").read(0, 3), b"new");
}

#[test]
fn it_fails_when_its_volume_gets_another_image() {
    let rig = rig(&[]);
    rig.write_policy(&TWO_VOLUMES.replace("a.raw", "other.raw"));
    assert!(rig.run(&["reload"]).errors.contains(r#"snapshot "s" is lost"#));
    rig.write_policy(TWO_VOLUMES);
    rig.ok(&["reload"]);
    assert!(failure(&rig).contains("another image"));
}

#[test]
fn its_volume_goes_only_by_force() {
    let rig = rig(&[]);
    rig.fails(&["volume", "remove", "a"], 1, r#"has the snapshot "s""#);
    rig.fails(&["volume", "migrate", "a", "--outgoing"], 1, r#"has the snapshot "s""#);
    rig.fails(&["volume", "resize", "s", "1GiB"], 2, "is a snapshot");
    rig.ok(&["volume", "remove", "a", "--force"]);
    assert_eq!(rig.volumes().as_object().unwrap().keys().collect::<Vec<_>>(), ["b"]);
}
