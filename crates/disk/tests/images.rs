//! Opening and locking real files. Two `Images` in one process conflict as two daemons would.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use iofair_disk::{Cause, Change, History, Image, ImageError, ImageSpec, Images, Opening, Plan, Topology};
use rustix::fs::{CWD, FileType, Mode, OFlags};
use tempfile::TempDir;

const MIB: u64 = 1 << 20;

struct Daemon {
    images: Images,
    history: History,
}

impl Daemon {
    fn new(state_folders: Vec<PathBuf>) -> Self {
        Self { images: Images::default(), history: History::in_folders(state_folders) }
    }

    fn inspect(&self, specs: &[ImageSpec]) -> Result<Vec<Plan>, ImageError> {
        let inspected =
            iofair_disk::inspect(&Topology::system(), &self.history, specs, Duration::from_secs(60));
        inspected.expect("threads start").0.into_iter().collect()
    }

    fn open(&mut self, specs: &[ImageSpec]) -> Opening<'_> {
        let plans = self.inspect(specs).expect("the specs are right");
        self.images.open(plans, Default::default(), &|| ())
    }
}

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().expect("a temporary folder"))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn images(&self) -> Daemon {
        Daemon::new(vec![self.path("state")])
    }

    fn spec(&self, file: &str, offset: u64, size: impl Into<Option<u64>>) -> ImageSpec {
        let name = format!("{file}@{offset}");
        ImageSpec { name, path: self.path(file), offset, size: size.into(), ..ImageSpec::default() }
    }

    fn length(&self, name: &str) -> u64 {
        fs::metadata(self.path(name)).expect("the file exists").len()
    }
}

fn read_only(spec: &ImageSpec) -> ImageSpec {
    ImageSpec { read_only: true, ..spec.clone() }
}

/// All or none, as in a reload that would otherwise lose a volume.
fn serve<const N: usize>(daemon: &mut Daemon, specs: [&ImageSpec; N]) -> Result<Vec<Image>, ImageError> {
    let plans = daemon.inspect(&specs.map(Clone::clone))?;
    let mut opening = daemon.images.open(plans, Default::default(), &|| ());
    if let Some((_, error)) = opening.failures.pop_first() {
        return Err(error);
    }
    assert!(opening.grow(&|_| true, &|| ()).is_empty());
    let opened = specs.iter().map(|spec| opening.images()[spec.name.as_str()].clone()).collect();
    opening.commit(&daemon.history, &|_| Some(0));
    Ok(opened)
}

#[track_caller]
fn assert_refused<const N: usize>(images: &mut Daemon, specs: [&ImageSpec; N], words: &str) {
    let error = serve(images, specs).expect_err("it should be refused");
    assert!(error.message.contains(words), "{error}");
}

#[test]
fn inspection_changes_nothing_and_opening_creates_a_private_sparse_file() {
    let folder = Folder::new();
    let slices = [folder.spec("a", 64 * MIB, 64 * MIB), folder.spec("a", 0, 64 * MIB)];
    let mut images = folder.images();
    assert_eq!(images.inspect(&slices).unwrap()[0].change, Some(Change::Create));
    assert_eq!(fs::read_dir(folder.0.path()).unwrap().count(), 0);

    let opened = serve(&mut images, slices.each_ref()).unwrap();
    let file = fs::metadata(folder.path("a")).unwrap();
    assert_eq!((file.len(), file.mode() & 0o777), (128 * MIB, 0o600));
    assert!(file.blocks() < 64);
    assert_eq!(opened[0].disk_position, opened[1].disk_position);
    let flags = rustix::fs::fcntl_getfl(&*opened[0].file).unwrap();
    assert_eq!(flags.contains(OFlags::DIRECT), opened[0].direct_alignment.is_some());
    assert!(!flags.contains(OFlags::NONBLOCK));
    folder.images().inspect(&slices).expect("check passes beside a running daemon");
}

#[test]
fn an_abandoned_opening_leaves_no_file_growth_lock_or_record() {
    let folder = Folder::new();
    fs::write(folder.path("old"), [7; 4096]).unwrap();
    let specs = [folder.spec("new", 0, MIB), folder.spec("old", 0, MIB), folder.spec("old", MIB, MIB)];
    let mut images = folder.images();
    assert!(images.open(&specs).grow(&|_| true, &|| ()).is_empty());
    assert!(!folder.path("new").exists());
    assert_eq!(fs::read(folder.path("old")).unwrap(), [7; 4096]);
    serve(&mut folder.images(), specs.each_ref()).unwrap();
}

#[test]
fn a_locked_file_fails_alone() {
    let folder = Folder::new();
    let (taken, mut first, mut second) = (folder.spec("taken", 0, MIB), folder.images(), folder.images());
    serve(&mut first, [&taken]).unwrap();
    let mut opening = second.open(&[folder.spec("new", 0, MIB), folder.spec("taken", 0, 2 * MIB)]);
    assert!(opening.grow(&|_| true, &|| ()).is_empty());
    assert_eq!(opening.failures["taken@0"].cause, Cause::Refused);
    assert!(opening.images().keys().eq(&["new@0"]));
    assert_eq!((folder.length("new"), folder.length("taken")), (MIB, MIB));
}

#[test]
fn files_grow_but_never_shrink() {
    let folder = Folder::new();
    let mut images = folder.images();
    for (size, length) in [(2 * MIB, 2 * MIB), (MIB, 2 * MIB), (3 * MIB, 3 * MIB)] {
        assert_eq!(serve(&mut images, [&folder.spec("a", 0, size)]).unwrap()[0].size, size);
        assert_eq!(folder.length("a"), length);
    }
    assert_refused(&mut images, [&read_only(&folder.spec("a", 0, 4 * MIB))], "cannot grow");
    assert_eq!(serve(&mut images, [&folder.spec("a", MIB, None)]).unwrap()[0].size, 2 * MIB);
}

#[test]
fn a_served_image_that_went_missing_is_not_recreated() {
    let folder = Folder::new();
    let spec = folder.spec("odd\nname", 0, MIB);
    serve(&mut folder.images(), [&spec]).unwrap();
    fs::remove_file(&spec.path).unwrap();
    assert_refused(&mut folder.images(), [&spec], "start afresh");
    symlink(".", folder.path("here")).unwrap();
    assert_refused(&mut folder.images(), [&folder.spec("here/odd\nname", 0, MIB)], "served it before");
    assert!(!spec.path.exists());

    File::create(&spec.path).unwrap();
    assert_eq!(serve(&mut folder.images(), [&spec]).unwrap()[0].size, MIB);
}

#[test]
fn a_record_of_version_1_is_read() {
    let folder = Folder::new();
    fs::create_dir(folder.path("state")).unwrap();
    let text = format!("iofair served images, version 1\n/srv/other\0{}\0", folder.path("a").display());
    fs::write(folder.path("state/served-images"), text).unwrap();
    assert_refused(&mut folder.images(), [&folder.spec("a", 0, MIB)], "has served it before");
}

#[test]
fn a_record_from_the_future_is_kept_and_blocks_only_creation() {
    let folder = Folder::new();
    fs::create_dir(folder.path("state")).unwrap();
    let (record, text) = (folder.path("state/served-images"), "iofair served images, version 2\n");
    fs::write(&record, text).unwrap();
    assert_refused(&mut folder.images(), [&folder.spec("a", 0, MIB)], "newer iofair");
    File::create(folder.path("a")).unwrap();
    serve(&mut folder.images(), [&folder.spec("a", 0, MIB)]).unwrap();
    assert_eq!(fs::read_to_string(record).unwrap(), text);
}

#[test]
fn the_record_moves_on_to_a_folder_that_works() {
    let folder = Folder::new();
    File::create(folder.path("file")).unwrap();
    let images = || Daemon::new(vec![folder.path("file/x"), folder.path("state")]);
    let spec = folder.spec("a", 0, MIB);
    serve(&mut images(), [&spec]).unwrap();
    fs::remove_file(&spec.path).unwrap();
    assert_refused(&mut images(), [&spec], "served it before");
}

#[test]
fn what_cannot_be_an_image_is_refused_at_once() {
    let folder = Folder::new();
    rustix::fs::mknodat(CWD, folder.path("pipe"), FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
    symlink("gone", folder.path("dangling")).unwrap();
    symlink("cycle", folder.path("cycle")).unwrap();
    File::create(folder.path("empty")).unwrap();
    let cases = [
        (folder.spec("pipe", 0, MIB), "named pipe"),
        (folder.spec(".", 0, MIB), "directory"),
        (folder.spec("/dev/null", 0, MIB), "character device"),
        (folder.spec("/dev/no-such-disk", 0, MIB), "attached"),
        (folder.spec("dangling", 0, MIB), "links to gone"),
        (folder.spec("cycle", 0, MIB), "cannot be reached"),
        (folder.spec("no/folder", 0, MIB), "nor does its folder"),
        (folder.spec("slash/", 0, MIB), "nor does its folder"),
        (folder.spec("unsized", 0, None), "set `size`"),
        (folder.spec("empty", 0, None), "is empty"),
        (folder.spec("empty", 512, None), "none after offset"),
        (folder.spec("a", 0, 0), "size 0"),
        (folder.spec("a", 0, 1000), "try 1024"),
        (folder.spec("a", 1, MIB), "try 512"),
        (folder.spec("a", u64::MAX, u64::MAX), "the limit"),
        (ImageSpec { disk: Some(folder.path("gone")), ..folder.spec("a", 0, MIB) }, "`disk`"),
    ];
    for (spec, words) in cases {
        let error = folder.images().inspect(&[spec]).unwrap_err();
        assert!(
            matches!(error.cause, Cause::Policy | Cause::Missing) && error.message.contains(words),
            "{error}"
        );
    }
}

#[test]
fn writable_volumes_may_not_overlap_under_any_name() {
    let folder = Folder::new();
    let mut images = folder.images();
    let first = folder.spec("a", 0, 2 * MIB);
    symlink(".", folder.path("here")).unwrap();
    assert_refused(&mut images, [&first, &folder.spec("here/a", MIB, MIB)], "overlaps volume \"a@0\"");

    serve(&mut images, [&first]).unwrap();
    fs::hard_link(&first.path, folder.path("hard")).unwrap();
    symlink("a", folder.path("soft")).unwrap();
    for name in ["a", "hard", "soft"] {
        let overlapping = folder.spec(name, 2 * MIB - 512, MIB);
        assert_refused(&mut images, [&first, &overlapping], "overlaps");
        serve(&mut images, [&first, &folder.spec(name, 2 * MIB, MIB)]).unwrap();
        serve(&mut images, [&read_only(&first), &read_only(&overlapping)]).unwrap();
        let plans = images.inspect(&[first.clone(), read_only(&overlapping)]).unwrap();
        assert!(plans[1].notices[0].contains("sees the other's writes"));
    }
}

#[test]
fn readers_share_and_a_writer_does_not_across_reloads() {
    let folder = Folder::new();
    let writer = folder.spec("a", 0, MIB);
    let reader = read_only(&writer);
    let (mut first, mut second) = (folder.images(), folder.images());
    serve(&mut first, [&writer]).unwrap();
    assert_refused(&mut second, [&writer], "locked");
    assert_refused(&mut second, [&reader], "locked");

    drop(first.open(std::slice::from_ref(&reader)));
    assert_refused(&mut second, [&reader], "locked");
    serve(&mut first, [&reader]).unwrap();
    assert_refused(&mut second, [&writer], "locked");
    serve(&mut second, [&reader]).unwrap();

    assert_refused(&mut first, [&writer], "locked");
    serve(&mut folder.images(), [&reader]).expect("the failed reload left no write lock");
    serve(&mut second, []).unwrap();
    serve(&mut first, [&writer]).unwrap();
    drop(first);
    serve(&mut second, [&writer]).unwrap();
}

#[test]
fn a_volume_keeps_its_open_file_until_that_is_replaced() {
    let folder = Folder::new();
    let (a, b, mut images) = (folder.spec("a", 0, MIB), folder.spec("b", 0, MIB), folder.images());
    let before = serve(&mut images, [&a, &b]).unwrap();
    assert_ne!(before[0].disk_position, before[1].disk_position);

    fs::rename(&a.path, folder.path("moved")).unwrap();
    let after = serve(&mut images, [&folder.spec("b", 0, 2 * MIB), &folder.spec("moved", 0, MIB)]).unwrap();
    assert!(Arc::ptr_eq(&before[0].file, &after[1].file));
    assert_eq!(before[0].disk_position, after[1].disk_position);
    assert!(Arc::ptr_eq(&before[1].file, &after[0].file) && after[0].size == 2 * MIB);
    assert_refused(&mut folder.images(), [&b], "locked");

    fs::write(folder.path("other"), vec![1; 2 << 20]).unwrap();
    fs::rename(folder.path("other"), &b.path).unwrap();
    let replaced = serve(&mut images, [&folder.spec("b", 0, 2 * MIB)]).unwrap();
    assert!(!Arc::ptr_eq(&after[0].file, &replaced[0].file));
}

#[test]
fn a_ragged_file_is_served_whole_through_the_page_cache() {
    let folder = Folder::new();
    fs::write(folder.path("a"), [1; 5000]).unwrap();
    let opened =
        serve(&mut folder.images(), [&folder.spec("a", 0, 4096), &folder.spec("a", 4096, None)]).unwrap();
    assert_eq!(opened[1].size, 904);
    for image in opened {
        assert_eq!(image.direct_alignment, None);
        assert!(!rustix::fs::fcntl_getfl(&*image.file).unwrap().contains(OFlags::DIRECT));
    }
}

#[test]
fn the_disk_key_overrides_the_disk() {
    let folder = Folder::new();
    let spec = ImageSpec { disk: Some("/proc".into()), ..folder.spec("a", 0, MIB) };
    assert_eq!(serve(&mut folder.images(), [&spec]).unwrap()[0].disk, "proc:/proc");
}

#[test]
fn an_unlinked_scratch_file_is_grown_and_placed() {
    let folder = Folder::new();
    let image = Image::scratch(tempfile::tempfile_in(folder.0.path()).unwrap(), MIB, MIB).unwrap();
    assert_eq!(image.file.metadata().unwrap().len(), 2 * MIB);
    assert_eq!(image.disk, Topology::system().locate(folder.0.path()).unwrap().disk_name());
}
