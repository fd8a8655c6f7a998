//! `iofair volume`.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::rig::{Rig, TWO_VOLUMES};

const MIB: u64 = 1 << 20;

fn policy() -> String {
    format!("include = 'volumes'\n{TWO_VOLUMES}")
}

fn words(line: &str) -> Vec<&str> {
    ["volume"].into_iter().chain(line.split(' ')).collect()
}

fn names(rig: &Rig) -> Vec<String> {
    rig.volumes().as_object().unwrap().keys().cloned().collect()
}

fn files(rig: &Rig, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(rig.path(folder)).into_iter().flatten();
    let mut names: Vec<_> = entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_volume_is_added_grown_and_removed_and_each_step_outlasts_a_kill() {
    let mut rig = Rig::serving(&policy());
    let kill = |rig: &mut Rig| {
        rig.end(Signal::KILL);
        rig.start(&[]);
    };
    let printed = rig.ok(&words("add c path=c.raw size=1MiB vhost-user=c.sock max=5MB/s,100iops"));
    assert!(
        printed.contains("file.reconnect-delay=600") && printed.contains("c.sock,reconnect=1"),
        "{printed}"
    );
    kill(&mut rig);
    let added = &rig.volumes()["c"];
    assert_eq!(
        json!([added["size_bytes"], added["exclusive"], added["state"]]),
        json!([MIB, true, "serving"])
    );
    assert_eq!(rig.stat()["groups"]["c"]["max"]["iops"], 100);
    let mut client = rig.connect("c");
    rig.ok(&words("resize c +1MiB"));
    client.write(0, b"kept");
    rig.fails(&words("remove c"), 1, &format!("in use by process {}", std::process::id()));
    kill(&mut rig);
    assert_eq!(rig.connect("c").read(2 * MIB - 1, 1), [0]);
    rig.ok(&words("remove c"));
    assert!(!rig.path("c.sock").exists() && rig.stat()["groups"]["c"].is_null());
    kill(&mut rig);
    assert_eq!((names(&rig), files(&rig, "volumes")), (vec!["a".into(), "b".into()], vec![]));
    assert!(rig.read("c.raw").starts_with("kept"));
}

#[test]
fn nothing_but_that_volume_changes() {
    let rig = Rig::serving(&policy());
    let mut client = rig.connect("a");
    rig.ok(&["set", "a", "weight=7"]);
    let pending = policy().replace("300", "400") + "[volume.later]\npath = 'later.raw'\nsize = '1MiB'\n";
    rig.write_policy(&pending);
    rig.fails(&words("add later path=other.raw size=1MiB"), 2, "clashes");
    rig.ok(&words("add c path=c.raw size=1MiB"));
    rig.ok(&words("resize a 8MiB"));
    let _forced = rig.connect("b");
    rig.ok(&words("remove b --force"));
    rig.ok(&["restart"]);
    client.write(0, b"still here");
    assert_eq!(
        (names(&rig), rig.stat()["groups"]["a"]["weight"].take()),
        (vec!["a".into(), "c".into()], json!(7))
    );
    let edited =
        pending.replace("[volume.b]\npath = 'b.raw'\nsize = '4MiB'\n", "").replace("'4MiB'", "\"8MiB\"");
    assert_eq!(rig.read("p.toml"), edited);
}

#[test]
fn a_refusal_says_why_and_leaves_nothing_behind() {
    let rig = Rig::serving(&policy());
    fs::write(rig.path("image"), [&b"QFI\xfb"[..], &[0; 4092]].concat()).unwrap();
    let before = (files(&rig, ""), rig.volumes());
    for (line, status, why) in [
        ("add c size=1MiB", 2, "path="),
        ("add c path=c.raw sise=1MiB", 2, r#"did you mean "size"?"#),
        ("add c path=c.raw size=1000", 2, r#"error: volume "c": size "1000""#),
        ("add c path=c.raw size=1MiB size=2MiB", 2, "twice"),
        ("add c path=c.raw size=1MiB ublk=maybe", 2, "true or false"),
        ("add c path=c.raw size=1MiB burst=1s", 2, "without a cap"),
        ("add c path=c.raw size=1MiB group=aa", 2, r#"did you mean "a"?"#),
        ("add c path=c.raw size=1MiB group=a weight=5", 2, "group=a/c"),
        ("add c path=c.raw size=1MiB vhost-user=missing/c.sock", 1, "c.sock"),
        ("add c path=c.raw", 2, "does not exist"),
        ("add c path=a.raw vhost-user=c.sock", 2, "overlaps volume \"a\""),
        ("add c path=image", 2, "format=qcow2"),
        ("add c path=c.qcow2 size=1MiB", 2, "format=qcow2"),
        ("add a path=c.raw size=1MiB", 2, "exists already"),
        ("add ../c path=c.raw size=1MiB", 2, "cannot name"),
        ("resize a 1MiB", 2, "never shrinks"),
        ("resize a 5MB", 2, "sectors"),
        ("resize aa 8MiB", 2, r#"did you mean "a"?"#),
        ("remove c", 2, "there is no volume"),
        ("snapshot a b", 2, "exists already"),
        ("snapshot a s path=x", 2, "unknown key"),
        ("migrate c", 2, "there is no volume"),
    ] {
        rig.fails(&words(line), status, why);
    }
    assert_eq!((files(&rig, ""), rig.volumes()), before);
    assert_eq!(rig.read("p.toml"), policy());
    rig.ok(&words("add c path=image format=raw"));
    Rig::serving(TWO_VOLUMES).fails(&words("add c path=c.raw size=1MiB"), 2, "include = ");
}

#[test]
fn a_size_that_the_file_cannot_have_is_taken_back() {
    let rig = Rig::serving(&policy());
    let (pid, most) = (rustix::process::Pid::from_raw(rig.worker()), Some(16 * MIB));
    let limit = rustix::process::Rlimit { current: most, maximum: most };
    rustix::process::prlimit(pid, rustix::process::Resource::Fsize, limit).unwrap();
    let (mut client, before) = (rig.connect("a"), rig.volumes());
    rig.fails(&words("add c path=c.raw size=1GiB"), 1, "cannot grow");
    rig.fails(&words("resize a 1GiB"), 1, "cannot grow");
    client.write(0, b"still here");
    assert_eq!((rig.volumes(), rig.read("p.toml"), files(&rig, "volumes")), (before, policy(), vec![]));
    rig.ok(&words("add c path=c.raw size=1MiB"));
}

#[test]
fn several_scripts_add_at_once_and_one_of_them_gets_a_name() {
    let rig = Rig::serving(&policy());
    let add = |number: usize| {
        let line = format!("add v{} path=v{number}.raw size=1MiB", number / 2);
        rig.command(&words(&line))
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap()
    };
    let scripts: Vec<_> = (0..12).map(add).collect();
    assert_eq!(scripts.into_iter().filter_map(|mut it| it.wait().ok()).filter(|it| it.success()).count(), 6);
    rig.ok(&["reload"]);
    assert_eq!((names(&rig).len(), files(&rig, "volumes").len()), (8, 6));
}

#[test]
fn any_name_stays_text() {
    let rig = Rig::serving(&policy());
    let names = [".x'\"<&,\n\x1b]$(y)", "_x______________", "é"];
    for (number, name) in names.iter().enumerate() {
        let (path, socket) = (format!("path={number}'\".raw"), format!("vhost-user={number},'<.sock"));
        let printed = rig.ok(&["volume", "add", name, &path, "size=1MiB", &socket, "weight=5"]);
        assert!(!printed.contains('\x1b') && printed.contains(",&#39;&lt;.sock'>"), "{printed}");
        let chardev = shlex::split(printed.lines().find(|it| it.contains("-chardev")).unwrap()).unwrap();
        assert!(chardev[1].ends_with(&format!("/{number},,'<.sock,reconnect=1")), "{chardev:?}");
    }
    rig.ok(&["reload"]);
    assert!(!rig.ok(&words("list")).contains('\x1b'));
    for name in names {
        rig.connect(name).write(0, b"x");
        rig.ok(&["volume", "remove", &name.replace('é', "e\u{301}")]);
    }
    assert_eq!(files(&rig, "volumes"), [""; 0]);
}

#[test]
fn a_group_that_others_have_joined_stays() {
    let rig = Rig::serving(&policy());
    rig.ok(&words("add c path=c.raw size=1MiB weight=5"));
    rig.ok(&words("add d path=d.raw size=1MiB group=c"));
    rig.ok(&words("remove c"));
    rig.ok(&words("add c path=c.raw"));
    rig.ok(&["reload"]);
    assert_eq!(json!([rig.volumes()["c"]["group"], rig.stat()["groups"]["c"]["weight"]]), json!(["c", 5]));
}
