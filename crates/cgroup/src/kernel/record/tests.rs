use std::ffi::OsStr;
use std::fs::{DirBuilder, OpenOptions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};

use super::file::Header;
use super::restore::PATIENCE;
use super::*;

/// Plain folders stand in for cgroups.
struct Scene {
    cgroup: PathBuf,
    records: PathBuf,
    _folder: tempfile::TempDir,
}

impl Scene {
    fn new() -> Scene {
        let folder = tempfile::tempdir().unwrap();
        let cgroup = folder.path().join("cgroup");
        fs::create_dir(&cgroup).unwrap();
        fs::write(cgroup.join("io.max"), "old").unwrap();
        fs::write(cgroup.join("cgroup.subtree_control"), "").unwrap();
        Scene { cgroup, records: folder.path().join("records"), _folder: folder }
    }

    fn change(&self) -> Record {
        let mut record = Record::start(&self.records).unwrap();
        record.note_setting(&self.cgroup, "io.max", "old".into()).unwrap();
        fs::write(self.cgroup.join("io.max"), "new").unwrap();
        record
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.cgroup.join(file)).unwrap()
    }
}

fn kill(mut record: Record) -> PathBuf {
    record.file.take().unwrap().path
}

#[test]
fn an_exit_restores_settings_and_removes_cgroups_and_the_record() {
    let scene = Scene::new();
    let mut record = scene.change();
    record.create_cgroup(&scene.cgroup.join("ours"), &scene.cgroup).unwrap();
    drop(record);
    assert_eq!(scene.read("io.max"), "old");
    assert!(!scene.cgroup.join("ours").exists());
    assert_eq!(fs::read_dir(&scene.records).unwrap().count(), 0);
}

#[test]
fn the_next_start_undoes_the_changes_of_the_dead_only() {
    let scene = Scene::new();
    let record = scene.change();
    drop(Record::start(&scene.records).unwrap());
    assert_eq!(scene.read("io.max"), "new");
    let path = kill(record);
    OpenOptions::new().append(true).open(path).unwrap().write_all(b"{\"change\":\"se").unwrap();
    let _next = Record::start(&scene.records).unwrap();
    assert_eq!(scene.read("io.max"), "old");
}

#[test]
fn a_new_cgroup_of_the_same_name_is_left_alone() {
    let scene = Scene::new();
    let record = scene.change();
    fs::rename(&scene.cgroup, scene.cgroup.with_file_name("former")).unwrap();
    fs::create_dir(&scene.cgroup).unwrap();
    fs::write(scene.cgroup.join("io.max"), "theirs").unwrap();
    drop(record);
    assert_eq!(scene.read("io.max"), "theirs");
}

#[test]
fn a_cgroup_is_found_under_any_new_name() {
    let scene = Scene::new();
    let (old, new) = (scene.cgroup.join(OsStr::from_bytes(b"caf\xe9")), scene.cgroup.join("renamed"));
    fs::write(scene.cgroup.join("cgroup.procs"), "").unwrap();
    fs::create_dir_all(old.join("inner")).unwrap();
    fs::write(old.join("inner/io.max"), "new").unwrap();
    let mut record = Record::start(&scene.records).unwrap();
    record.note_setting(&old.join("inner"), "io.max", "old".into()).unwrap();
    fs::rename(old, new).unwrap();
    kill(record);
    restore(&scene.records).unwrap();
    assert_eq!(scene.read("renamed/inner/io.max"), "old");
}

#[test]
fn limits_that_were_put_back_are_not_put_back_again() {
    let (scene, disk) = (Scene::new(), DeviceNumber { major: 7, minor: 1 });
    let (mut record, cgroup) = (Record::start(&scene.records).unwrap(), Folder::open(&scene.cgroup).unwrap());
    for _ in 0..1000 {
        record.note_limits(&cgroup, disk, vec![("io.max", "7:1 rbps=max".into())]).unwrap();
        record.forget_limits(&cgroup, disk);
    }
    assert!(fs::read_to_string(kill(record)).unwrap().lines().count() < 300);
    assert_eq!(restore(&scene.records).unwrap(), Restored::default());
}

#[test]
fn a_controller_stays_enabled_until_its_last_user_leaves() {
    let scene = Scene::new();
    let [mut first, mut second] = [(); 2].map(|()| Record::start(&scene.records).unwrap());
    first.enable(&scene.cgroup, "io").unwrap();
    second.create_cgroup(&scene.cgroup.join("second"), &scene.cgroup).unwrap();
    drop(first);
    assert_eq!(scene.read("cgroup.subtree_control"), "+io");
    drop(second);
    assert_eq!(scene.read("cgroup.subtree_control"), "-io");
}

#[test]
fn a_controller_stays_enabled_for_a_limit_that_somebody_has_set_since() {
    let scene = Scene::new();
    let mut record = Record::start(&scene.records).unwrap();
    record.enable(&scene.cgroup, "memory").unwrap();
    fs::create_dir(scene.cgroup.join("theirs")).unwrap();
    fs::write(scene.cgroup.join("theirs/memory.max"), "4096\n").unwrap();
    drop(record);
    assert_eq!(scene.read("cgroup.subtree_control"), "+memory");
}

#[test]
fn records_of_another_version_are_kept_and_those_of_another_boot_dropped() {
    let scene = Scene::new();
    let path = kill(scene.change());
    let text = fs::read_to_string(&path).unwrap();
    fs::write(&path, text.replace("\"version\":1", "\"version\":2")).unwrap();
    assert_eq!(restore(&scene.records).unwrap(), Restored { undone: 0, failed: 1 });
    fs::write(&path, text.replace("\"boot\":\"", "\"boot\":\"earlier")).unwrap();
    assert_eq!(restore(&scene.records).unwrap(), Restored::default());
    assert_eq!(scene.read("io.max"), "new");
    assert!(!path.exists());
}

#[test]
fn the_record_does_not_grow_as_cgroups_come_and_go() {
    let scene = Scene::new();
    let mut record = scene.change();
    for index in 0..1000 {
        let passing = scene.cgroup.join(index.to_string());
        record.create_cgroup(&passing, &scene.cgroup).unwrap();
        fs::remove_dir(passing).unwrap();
    }
    assert!(fs::read_to_string(&record.file.as_ref().unwrap().path).unwrap().lines().count() < 300);
    kill(record);
    assert_eq!(restore(&scene.records).unwrap().undone, 1);
}

#[test]
fn a_record_of_version_1_is_undone_whole() {
    const SAMPLE: &str = r#"{"version":1,"boot":"BOOT"}
{"change":"refuge","cgroup":"CGROUP/iofair-7-self"}
{"change":"enabled","cgroup":"CGROUP","controller":"io"}
{"change":"created","cgroup":"CGROUP/iofair-7"}
{"change":"set","cgroup":"CGROUP","inode":INODE,"file":"io.max","old":"7:1 rbps=max"}
"#;
    let scene = Scene::new();
    let made = ["iofair-7", "iofair-7-self"].map(|name| scene.cgroup.join(name));
    made.iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let inode = fs::metadata(&scene.cgroup).unwrap().ino().to_string();
    let text = SAMPLE.replace("BOOT", &Header::current().boot).replace("INODE", &inode);
    DirBuilder::new().mode(0o700).create(&scene.records).unwrap();
    fs::write(scene.records.join("1-7.undo"), text.replace("CGROUP", scene.cgroup.to_str().unwrap()))
        .unwrap();
    assert_eq!(restore(&scene.records).unwrap(), Restored { undone: 4, failed: 0 });
    assert_eq!([scene.read("io.max"), scene.read("cgroup.subtree_control")], ["7:1 rbps=max", "-io"]);
    assert!(!made.iter().any(|folder| folder.exists()));
}

#[test]
fn a_record_is_undone_though_its_dead_owner_is_slow_to_let_go() {
    let scene = Scene::new();
    let mut record = Record::start_as(&scene.records, format!("{}-1", i32::MAX)).unwrap();
    record.note_setting(&scene.cgroup, "io.max", "old".into()).unwrap();
    fs::write(scene.cgroup.join("io.max"), "new").unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(PATIENCE / 20);
            kill(record);
        });
        restore(&scene.records).unwrap();
        assert_eq!(scene.read("io.max"), "old");
    });
}
