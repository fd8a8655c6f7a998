//! Recognises the image formats of virtual machines by their first bytes, for a warning and never for a guess.

use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, OFlags, fadvise};

use crate::{Plan, direct};

const HEAD_BYTES: usize = 68;
/// A name, and where its mark is.
const SIGNATURES: [(&str, usize, &[u8]); 6] = [
    ("qcow2", 0, b"QFI\xfb"),
    ("QED", 0, b"QED\0"),
    ("VMDK", 0, b"KDMV"),
    ("VHD", 0, b"conectix"),
    ("VHDX", 0, b"vhdxfile"),
    ("VDI", 64, b"\x7f\x10\xda\xbe"),
];

/// The format's name, if the volume does not look raw. It reads from the disk.
pub fn looks_like(plan: &Plan) -> Option<&'static str> {
    if plan.offset > 0 {
        return None;
    }
    let (file, mut head) = (direct::open(&plan.path, &plan.identity, OFlags::RDONLY).ok()?, [0; HEAD_BYTES]);
    // One page is read, and none stays cached in the way of direct writes.
    let _ = fadvise(&file, 0, None, Advice::Random);
    let read = file.read_exact_at(&mut head, 0);
    let _ = fadvise(&file, 0, NonZeroU64::new(rustix::param::page_size() as u64), Advice::DontNeed);
    read.ok()?;
    SIGNATURES.iter().find(|(_, at, mark)| head[*at..].starts_with(mark)).map(|(name, ..)| *name)
}

/// A sentence, if the volume has no `format` and does not look raw.
pub fn format_notice(plan: &Plan) -> Option<String> {
    let name = plan.spec.format.is_none().then(|| looks_like(plan))??;
    let way = if name == "qcow2" {
        "set `format = \"qcow2\"`"
    } else {
        "convert it with `qemu-img convert -O raw`"
    };
    Some(plan.spec.says(format_args!(
        "looks like a {name} image, but is served as raw bytes; unless its client reads that format, {way}"
    )))
}
