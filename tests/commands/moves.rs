//! A volume's move between two daemons.

use rustix::process::Signal;
use serde_json::json;

use crate::rig::{Rig, wait_until};

fn hosts(format: &str) -> (Rig, Rig, [String; 2]) {
    let (old, new) = (Rig::serving("include = 'volumes'"), Rig::serving("include = 'volumes'"));
    let keys = [format!("path={}", old.path("image").display()), format!("format={format}")];
    old.ok(&["volume", "add", "v", &keys[0], &keys[1], "size=4MiB", "cache=writeback"]);
    (old, new, keys)
}

#[test]
fn each_sees_the_others_writes_and_the_new_one_ends_up_alone() {
    for format in ["raw", "qcow2"] {
        let (mut old, new, [path, format]) = hosts(format);
        let add = ["volume", "add", "v", &path, &format, "--incoming"];
        old.connect("v").write(0, b"cached");
        old.ok(&["volume", "migrate", "v", "--outgoing"]);
        new.ok(&add);
        old.end(Signal::KILL);
        old.start(&[]);
        old.ok(&["reload"]);
        new.ok(&["restart"]);
        let (mut here, mut there) = (old.connect("v"), new.connect("v"));
        assert_eq!(there.read(0, 6), b"cached");
        there.write(1 << 20, b"there");
        assert_eq!(here.read(1 << 20, 5), b"there");
        assert_eq!(
            json!([&old, &new].map(|it| it.volumes()["v"]["migration"].take())),
            json!(["outgoing", "incoming"])
        );
        old.fails(&["volume", "migrate", "v", "--cancel"], 1, "on the other daemon first");
        new.fails(&["volume", "resize", "v", "8MiB"], 1, "is moving");
        old.ok(&["volume", "remove", "v", "--force"]);
        new.ok(&["volume", "resize", "v", "8MiB"]);
        assert!(new.volumes()["v"]["migration"].is_null());
        assert_eq!(there.read(1 << 20, 5), b"there");
    }
}

#[test]
fn a_move_that_nobody_takes_up_ends_by_itself() {
    let (old, new, [path, format]) = hosts("raw");
    old.ok(&["volume", "migrate", "v", "--outgoing", "--timeout", "50ms"]);
    wait_until(|| old.volumes()["v"]["migration"].is_null());
    assert_eq!(old.stat()["volumes"]["v"]["cache"], "writeback");
    new.fails(&["volume", "add", "v", &path, &format, "--incoming"], 1, "locked");
}

#[test]
fn a_volume_that_has_failed_as_locked_can_come_in() {
    let (old, new, _) = hosts("raw");
    new.write_policy(&format!("[volume.v]\npath = {:?}", old.path("image")));
    new.fails(&["reload"], 1, "locked");
    old.ok(&["volume", "migrate", "v", "--outgoing"]);
    new.ok(&["volume", "migrate", "v", "--incoming"]);
    new.connect("v").write(0, b"x");
    new.ok(&["volume", "remove", "v"]);
    old.ok(&["volume", "migrate", "v", "--cancel"]);
    assert_eq!(old.connect("v").read(0, 1), b"x");
}
