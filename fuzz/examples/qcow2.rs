//! Opens an image, and reads and changes it. Each 512 bytes of the input are the start of one cluster.
#![no_main]

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use iofair_disk::{Format, History, ImageSpec, Images, Topology};
use iofair_engine::{Group, Layout, LocalDisk, Volume};
use iofair_sched::{Fair, Op};

const PIECE_BYTES: usize = 512;
const CLUSTER_BITS_AT: usize = 23;
const RAW_BASE: [u8; 5120] = [7; 5120];

/// In the empty working folder that scripts/fuzz gives each run. No base outside it is ever opened.
static IMAGE: LazyLock<PathBuf> = LazyLock::new(|| {
    fs::write("base.raw", RAW_BASE).unwrap();
    lay_out("base.qcow2".as_ref(), include_bytes!("../seeds/qcow2/compressed"));
    std::path::absolute("image").unwrap()
});

fn lay_out(path: &Path, input: &[u8]) {
    let _ = fs::remove_file(path);
    let (file, bits) =
        (File::create(path).unwrap(), input.get(CLUSTER_BITS_AT).map_or(9, |&bits| bits.clamp(9, 21)));
    for (cluster, piece) in (0..).zip(input.chunks(PIECE_BYTES)) {
        file.write_all_at(piece, cluster << bits).unwrap();
    }
}

/// Each request may fail, but must end. False if the image is refused.
fn serve(read_only: bool, ops: &[Op]) -> bool {
    let format = Some(Format::Qcow2);
    let spec = ImageSpec { name: "v".into(), path: IMAGE.clone(), read_only, format, ..ImageSpec::default() };
    let (history, mut images) = (History::in_folders(Vec::new()), Images::default());
    let (mut plans, _) =
        iofair_disk::inspect(&Topology::system(), &history, &[spec], Duration::from_secs(60)).unwrap();
    let Ok(plan) = plans.remove(0) else { return false };
    let opening = images.open(vec![plan], Default::default(), &|| ());
    let Some(image) = opening.images().remove("v") else { return false };
    let (size, groups) = (image.size, vec![Group::new("v", Default::default())]);
    let layout = Layout { groups, volumes: vec![Volume::new("v", "v", image)], ..Layout::default() };
    let mut disk = LocalDisk::new(Box::new(Fair::new()), layout, 1 << 20).unwrap();
    let ranges = [(0, 4096), (700, 9000), (size / 2, 1 << 17), (size.saturating_sub(512), 512)];
    let ranges = ranges.map(|(offset, len)| (offset, size.saturating_sub(offset).min(len)));
    for &op in ops {
        let started =
            ranges.iter().filter(|&&(offset, len)| disk.submit(0, op, offset, len, 0).is_ok()).count();
        let mut done = Vec::new();
        while done.len() < started {
            disk.wait(None, &mut done);
        }
    }
    true
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let stamps = |paths: &[&Path]| {
        let stamp = |path| fs::metadata(path).map(|it| (it.len(), it.modified().unwrap())).unwrap();
        paths.iter().map(stamp).collect::<Vec<_>>()
    };
    lay_out(&IMAGE, input);
    let files = ["base.raw".as_ref(), "base.qcow2".as_ref(), IMAGE.as_path()];
    let before = stamps(&files);
    let is_readable = serve(true, &[Op::Read]);
    assert_eq!(stamps(&files), before, "reading changed a file");
    if is_readable && serve(false, &[Op::Write, Op::Read, Op::Trim, Op::Zero, Op::Write, Op::Flush]) {
        assert_eq!(stamps(&files[..2]), before[..2], "a base was changed");
    } else {
        assert_eq!(stamps(&files), before, "a refused image was changed");
    }
});
