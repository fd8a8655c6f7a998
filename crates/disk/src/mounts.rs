//! The mount table, from `/proc/self/mountinfo`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use crate::DeviceNumber;

#[derive(Clone, Debug)]
pub struct Mount {
    pub id: u64,
    pub number: DeviceNumber,
    /// The folder of the filesystem that shows at `point`.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub source: PathBuf,
    /// The filesystem's own, joined by commas.
    pub options: String,
    /// An overlay's writable layer.
    pub upper: Option<PathBuf>,
    /// An overlay's read-only layers, topmost first.
    pub lower: Vec<PathBuf>,
}

impl Mount {
    pub fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let [id, _parent, number, root, point, rest @ ..] = fields.as_slice() else { return None };
        let separator = rest.iter().position(|field| field == b"-")?;
        let [_, kind, source, options, ..] = &rest[separator..] else { return None };
        let option = |name: &'static [u8]| {
            options.split(|&byte| byte == b',').filter_map(move |option| option.strip_prefix(name))
        };
        let layers = option(b"lowerdir=").flat_map(|list| list.split(|&byte| byte == b':'));
        Some(Self {
            id: str::from_utf8(id).ok()?.parse().ok()?,
            number: str::from_utf8(number).ok()?.parse().ok()?,
            root: unescape(root),
            point: unescape(point),
            kind: String::from_utf8_lossy(kind).into_owned(),
            source: unescape(source),
            options: String::from_utf8_lossy(options).into_owned(),
            // Relative layers are relative to wherever `mount` ran, which nobody remembers.
            upper: option(b"upperdir=").map(unescape).find(|path| path.is_absolute()),
            lower: layers.chain(option(b"lowerdir+=")).map(unescape).filter(|p| p.is_absolute()).collect(),
        })
    }

    pub fn has_option(&self, option: &str) -> bool {
        self.options.split(',').any(|each| each == option)
    }

    /// The mount that holds a path with no links in it, by the table alone.
    pub fn deepest<'a>(mounts: &'a [Mount], path: &Path) -> Option<&'a Mount> {
        let above = mounts.iter().filter(|mount| path.starts_with(&mount.point));
        above.max_by_key(|mount| mount.point.as_os_str().len())
    }

    /// Where `path`, which lies under this mount, would be if the whole filesystem were at `layer`.
    pub fn in_layer(&self, layer: &Path, path: &Path) -> PathBuf {
        let inside = self.root.strip_prefix("/").unwrap_or(&self.root).iter();
        layer.iter().chain(inside).chain(path.strip_prefix(&self.point).unwrap_or(Path::new(""))).collect()
    }
}

pub(crate) fn parse(table: &[u8]) -> Vec<Mount> {
    table.split(|&byte| byte == b'\n').filter_map(Mount::parse).collect()
}

/// As [`Mount::deepest`], but it asks the path's filesystem, and so sees past a mount that has been covered.
pub(crate) fn holding<'a>(mounts: &'a [Mount], path: &Path) -> Option<&'a Mount> {
    let id = statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)
        .ok()
        .filter(|found| found.stx_mask & StatxFlags::MNT_ID.bits() != 0)
        .map(|found| found.stx_mnt_id);
    // Kernels before 5.8 do not tell the mount: take the deepest, and of those the last.
    let above = mounts.iter().filter(|mount| path.starts_with(&mount.point));
    above.max_by_key(|mount| (Some(mount.id) == id, mount.point.as_os_str().len()))
}

/// Undoes the octal escapes, such as `\040` for a space, that `/proc` puts in paths.
pub(crate) fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    while let Some((&first, rest)) = field.split_first() {
        let digits = rest.get(..3).filter(|_| first == b'\\');
        let escaped = digits.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        bytes.push(escaped.unwrap_or(first));
        field = if escaped.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(bytes).into()
}
