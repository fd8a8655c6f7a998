//! qcow2 images for the rig. QEMU makes them, and judges them afterwards.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use iofair_disk::{Clusters, Image, Qcow2Info};

use super::disk::SECTOR;
use super::ledger::Ledger;
use crate::memory::PAGE;

pub const VOLUME_BYTES: usize = 24 * PAGE;
/// What the guest finds at first. The rest is zeroes.
const DATA: std::ops::Range<usize> = PAGE..17 * PAGE + SECTOR;
/// With 64-bit refcounts and the smallest clusters, the refcount table must grow soon after this.
const BALLAST: &str = "write -P 9 1M 1936k";

/// Its cluster size, whether it has version 3, and the same of its base if that is qcow2.
type Shape = ((u64, bool), Option<Option<(u64, bool)>>);

/// Each is made by these commands, from a raw file `data`.
const RECIPES: [(Shape, &[&str]); 5] = [
    (
        ((4096, true), Some(None)),
        &["convert -f raw data base", "create -f qcow2 -o cluster_size=4k -b base -F raw top"],
    ),
    (
        ((512, true), Some(None)),
        &[
            "convert -f raw data base",
            "create -f qcow2 -o cluster_size=512,refcount_bits=64 -b base -F raw top 3M",
            BALLAST,
        ],
    ),
    (
        ((16384, false), Some(Some((512, true)))),
        &[
            "convert -f raw -O qcow2 -c -o cluster_size=512 data base",
            "create -f qcow2 -o cluster_size=16k,compat=0.10 -b base -F qcow2 top",
        ],
    ),
    (((2048, true), None), &["convert -f raw -O qcow2 -c -o cluster_size=2k data top"]),
    (((8192, true), None), &["convert -f raw -O qcow2 -o cluster_size=8k,refcount_bits=1 data top"]),
];

/// The bytes of each recipe's image and base.
static FILES: LazyLock<Vec<[Option<Vec<u8>>; 2]>> = LazyLock::new(|| {
    let make = |(_, commands): &(Shape, &[&str])| {
        let (folder, mut data) = (tempfile::tempdir().unwrap(), vec![0; VOLUME_BYTES]);
        data[DATA].copy_from_slice(
            &Ledger::new(VOLUME_BYTES).send(DATA, false).1.repeat(DATA.len() / super::ledger::CELL),
        );
        fs::write(folder.path().join("data"), data).unwrap();
        for command in *commands {
            let status = match *command {
                BALLAST => Command::new("qemu-io")
                    .args(["-c", BALLAST, "top"])
                    .current_dir(&folder)
                    .output()
                    .unwrap()
                    .status
                    .code(),
                _ => qemu_img(folder.path(), command).0,
            };
            assert_eq!(status, Some(0), "{command}");
        }
        ["top", "base"].map(|name| fs::read(folder.path().join(name)).ok())
    };
    RECIPES.iter().map(make).collect()
});

fn qemu_img(folder: &Path, command: &str) -> (Option<i32>, String) {
    let output = Command::new("qemu-img").args(command.split(' ')).current_dir(folder).output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

pub struct TestChain {
    folder: PathBuf,
    pub image: Image,
}

impl TestChain {
    /// Notes its data in a ledger that has no other yet.
    pub fn new(seed: u64, folder: &Path, ledger: &mut Ledger) -> Self {
        let index = seed as usize % RECIPES.len();
        let (((top, base), _), (number, _)) = (RECIPES[index], ledger.send(DATA, false));
        ledger.answer(number, true);
        let layer = |depth: usize, name, shape: Option<(u64, bool)>, bases| {
            fs::write(folder.join(name), FILES[index][depth].as_ref().unwrap()).unwrap();
            let file = File::options().read(true).write(true).open(folder.join(name)).unwrap();
            let qcow2 = shape.map(|(bytes, can_be_zero)| Qcow2Info {
                clusters: Clusters { bytes, can_be_zero },
                bases,
                must_grow: false,
            });
            let image = Image::scratch(file.try_clone().unwrap(), 0, 0).unwrap();
            rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::empty()).unwrap();
            Image {
                size: VOLUME_BYTES as u64,
                read_only: depth > 0,
                direct_alignment: Some(SECTOR as u32),
                qcow2,
                ..image
            }
        };
        let bases = base.map(|shape| layer(1, "base", shape, Vec::new())).into_iter().collect();
        Self { folder: folder.into(), image: layer(0, "top", Some(top), bases) }
    }

    /// What a trim turns to zeroes.
    pub fn trimmed(&self, range: std::ops::Range<usize>) -> std::ops::Range<usize> {
        let Clusters { bytes, can_be_zero } = self.image.qcow2.as_ref().unwrap().clusters;
        let end = if can_be_zero { range.end / bytes as usize * bytes as usize } else { 0 };
        range.start.next_multiple_of(bytes as usize).min(end)..end
    }

    /// What QEMU reads in the files, unless it finds them corrupt, or leaking where they may not.
    pub fn contents(&self, may_leak: bool) -> Result<Vec<u8>, String> {
        for command in ["check top", "convert -O raw top seen"] {
            match qemu_img(&self.folder, command) {
                (Some(0), _) => {}
                (Some(3), _) if may_leak => {}
                (_, said) => return Err(said),
            }
        }
        Ok(fs::read(self.folder.join("seen")).unwrap()[..VOLUME_BYTES].into())
    }
}
