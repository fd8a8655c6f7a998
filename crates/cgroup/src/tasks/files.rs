//! A process's open files: the only hint as to which disk its counters are about.
//!
//! Nothing here opens one, or asks a file server about one.

use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use iofair_disk::DeviceNumber;
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use super::storage::{Filesystem, Filesystems, Storage};
use crate::kernel::process::{number, numbered_entries};

/// Of a process's descriptors, only so many are looked at.
const MAX_DESCRIPTORS: usize = 1024;

/// The number of its mount, and its inode.
pub type FileId = (u64, u64);

pub struct OpenFile {
    /// `/proc/PID/fd/N`.
    pub link: PathBuf,
    /// Its name as the process sees it.
    pub path: PathBuf,
    pub id: FileId,
    pub storage: Storage,
    /// `None` for a block device.
    pub filesystem: Option<Rc<Filesystem>>,
    /// Whether it is open for reading, and for writing.
    pub sides: [bool; 2],
    pub is_direct: bool,
    /// Opening it would break the lease.
    pub is_leased: bool,
    /// It has no name, so its data goes when it is closed.
    pub is_unlinked: bool,
    /// How far its position or, if it is writable, its end has advanced since the last look.
    pub moved_bytes: u64,
    /// Where that advance ended.
    pub end: u64,
    /// The part of that advance by which it has grown.
    pub grown_bytes: u64,
    pub size: u64,
    /// Its position has gone back since the last look.
    pub is_rewound: bool,
    descriptor: i32,
    position: u64,
}

impl OpenFile {
    /// Whether it is standard input, output or error, which are often a log.
    pub fn is_stream(&self) -> bool {
        self.descriptor <= 2
    }
}

/// The files of one process, as of the last look.
#[derive(Default)]
pub struct OpenFiles {
    /// In the order of their descriptors.
    pub files: Vec<OpenFile>,
    pub is_fuse_server: bool,
}

impl OpenFiles {
    pub fn look(&mut self, pid: i32, filesystems: &mut Filesystems) {
        let before = std::mem::take(self);
        for descriptor in numbered_entries(&format!("/proc/{pid}/fd")).take(MAX_DESCRIPTORS) {
            let link = PathBuf::from(format!("/proc/{pid}/fd/{descriptor}"));
            let Some(path) = fs::read_link(&link).ok().filter(|path| path.is_absolute()) else { continue };
            self.is_fuse_server |= path == Path::new("/dev/fuse");
            let earlier = before.files.binary_search_by_key(&descriptor, |file| file.descriptor);
            let earlier = earlier.ok().map(|index| &before.files[index]);
            self.files.extend(describe(pid, descriptor, (link, path), earlier, filesystems));
        }
    }

    pub fn on_side(&self, side: usize) -> impl Iterator<Item = &OpenFile> {
        self.files.iter().filter(move |file| file.sides[side])
    }

    /// The file that most of `bytes`, which were read or written since the last look, plainly went through.
    pub fn plainly_used(&self, side: usize, bytes: u64) -> Option<&OpenFile> {
        // Read-ahead can be many times what was asked for.
        let least = (bytes / if side == 0 { 256 } else { 4 }).max(1);
        // A log that moves much further is being written by others.
        let most = if side == 0 { u64::MAX } else { bytes.saturating_mul(4) };
        let moved = self.on_side(side).filter(|file| (least..=most).contains(&file.moved_bytes));
        moved.max_by_key(|file| file.moved_bytes).or_else(|| self.on_side(side).find(|file| file.is_direct))
    }
}

fn describe(
    pid: i32,
    descriptor: i32,
    (link, path): (PathBuf, PathBuf),
    earlier: Option<&OpenFile>,
    filesystems: &mut Filesystems,
) -> Option<OpenFile> {
    let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{descriptor}")).ok()?;
    let (position, flags) = (number(&info, "pos", 10)?, number(&info, "flags", 8)? as i32);
    let mount = number(&info, "mnt_id", 10)?;
    let mut is_unlinked = false;
    let (filesystem, storage, inode, size) = match filesystems.behind(pid, mount) {
        Some(remote) if !remote.storage.is_local() => {
            (None, remote.storage, number(&info, "ino", 10).unwrap_or(0), 0)
        }
        None if !path.starts_with("/dev") => return None,
        filesystem => {
            let fields = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::SIZE | StatxFlags::NLINK;
            let file = statx(CWD, &link, AtFlags::STATX_DONT_SYNC, fields).ok()?;
            match FileType::from_raw_mode(file.stx_mode.into()) {
                FileType::RegularFile | FileType::Directory => {
                    let storage = filesystem.as_ref()?.storage;
                    is_unlinked = file.stx_nlink == 0;
                    (filesystem, storage, file.stx_ino, file.stx_size)
                }
                FileType::BlockDevice => {
                    let number = DeviceNumber { major: file.stx_rdev_major, minor: file.stx_rdev_minor };
                    (None, filesystems.device(number), file.stx_ino, 0)
                }
                _ => return None,
            }
        }
    };
    // A folder's position is no amount.
    let position = if flags & libc::O_DIRECTORY == 0 { position } else { 0 };
    let earlier = earlier.filter(|earlier| earlier.id == (mount, inode));
    let sides = [libc::O_WRONLY, libc::O_RDONLY].map(|other| flags & libc::O_ACCMODE != other);
    // Output that is longer than its position is in the middle of its first write.
    let is_output = descriptor == libc::STDOUT_FILENO && flags & libc::O_APPEND == 0;
    let old_size = earlier.map_or(if is_output { position } else { size }, |earlier| earlier.size);
    let grown = if sides[1] { size.saturating_sub(old_size) } else { 0 };
    // The position of a log that was opened for appending says nothing about this process.
    let start = earlier.map_or(if flags & libc::O_APPEND == 0 { 0 } else { position }, |it| it.position);
    // A write moves the position only when it returns, but the end of the file all along.
    let end = if grown > 0 { size.max(position) } else { position };
    Some(OpenFile {
        id: (mount, inode),
        is_direct: flags & libc::O_DIRECT != 0,
        is_leased: info.contains(" LEASE "),
        moved_bytes: position.saturating_sub(start).max(grown),
        grown_bytes: grown,
        is_rewound: position < start,
        is_unlinked,
        link,
        path,
        storage,
        filesystem,
        sides,
        end,
        size,
        descriptor,
        position,
    })
}
