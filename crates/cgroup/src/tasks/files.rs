//! A process's open files: the only hint as to which disk its counters are about.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use iofair_disk::{DeviceNumber, Topology};
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use super::process::{number, numbered_entries};
use crate::traffic::{Flow, Traffic};

#[derive(Clone)]
pub struct OpenFile {
    /// `/proc/PID/fd/N`.
    pub link: PathBuf,
    /// Its name, for when it has been closed.
    pub path: PathBuf,
    /// Device and inode.
    pub id: (u64, u64),
    /// Empty if unknown, as on NFS.
    pub disks: Vec<DeviceNumber>,
    pub readable: bool,
    pub writable: bool,
    pub direct: bool,
    /// How far its position or, if it is writable, its end has advanced since the last look.
    pub moved_bytes: u64,
    /// Whether it has moved at any look: the process does use it.
    pub has_moved: bool,
    /// Where that advance ended.
    pub end: u64,
    pub size: u64,
    /// On FUSE, whose reads and direct writes the kernel counts for nobody.
    pub is_uncounted: bool,
    position: u64,
}

impl OpenFile {
    /// Whether it is standard input, output or error, which are often a log.
    pub fn is_stream(&self) -> bool {
        ["0", "1", "2"].iter().any(|descriptor| self.link.ends_with(descriptor))
    }

    /// Looks again, by name, at a file that has been closed.
    pub fn follow_closed(&mut self) {
        let size = stat(&self.path).filter(|file| file.stx_ino == self.id.1).map_or(0, |file| file.stx_size);
        self.moved_bytes = size.saturating_sub(self.size);
        self.size += self.moved_bytes;
        self.end = self.size;
    }
}

/// Remembers the disks under each filesystem.
pub struct DiskFinder {
    topology: Topology,
    known: BTreeMap<DeviceNumber, Vec<DeviceNumber>>,
    uncounted: BTreeMap<DeviceNumber, bool>,
}

impl DiskFinder {
    pub fn new(topology: Topology) -> DiskFinder {
        DiskFinder { topology, known: BTreeMap::new(), uncounted: BTreeMap::new() }
    }

    /// Device numbers are reused as filesystems come and go.
    pub fn forget(&mut self) {
        self.known.clear();
        self.uncounted.clear();
    }

    /// The disk under a process's working folder.
    pub fn working_disk(&mut self, pid: i32) -> Option<DeviceNumber> {
        let link = PathBuf::from(format!("/proc/{pid}/cwd"));
        self.disks(device_of(&stat(&link)?), &fs::read_link(&link).ok()?, || None).first().copied()
    }

    /// `source` names, in our mount namespace, what the file's mount is made of.
    fn disks(
        &mut self,
        device: DeviceNumber,
        path: &Path,
        source: impl FnOnce() -> Option<PathBuf>,
    ) -> Vec<DeviceNumber> {
        let find = || match self.topology.device(device) {
            Ok(device) => vec![device.whole().number],
            // A name from another mount namespace can mean another file here.
            Err(_) => {
                let is_here = stat(path).is_some_and(|here| device_of(&here) == device);
                let path = if is_here { Some(path.into()) } else { source() };
                let location = path.and_then(|path| self.topology.locate(&path).ok());
                location.iter().flat_map(|it| it.limit_devices()).map(|device| device.number).collect()
            }
        };
        self.known.entry(device).or_insert_with(find).clone()
    }
}

/// The type, source and options of a mount.
fn mount_fields(mountinfo: &str, mount: u64) -> Option<impl Iterator<Item = &str>> {
    let line = mountinfo.lines().find(|line| line.starts_with(&format!("{mount} ")))?;
    Some(line.split_once(" - ")?.1.split(' '))
}

fn is_fuse(mountinfo: &str, mount: u64) -> bool {
    let kind = mount_fields(mountinfo, mount).and_then(|mut fields| fields.next());
    kind.is_some_and(|kind| kind.starts_with("fuse") || kind == "virtiofs")
}

/// The top layer of a container's overlay, or the device of its btrfs.
fn mount_source(mountinfo: &str, mount: u64) -> Option<PathBuf> {
    let mut fields = mount_fields(mountinfo, mount)?.skip(1);
    let (source, options) = (fields.next()?, fields.next()?);
    let upper = options.split(',').find_map(|option| option.strip_prefix("upperdir="));
    upper
        .or(source.starts_with("/dev/").then_some(source))
        .filter(|path| path.starts_with('/'))
        .map(PathBuf::from)
}

/// Never waits for a file server.
fn stat(path: &Path) -> Option<rustix::fs::Statx> {
    statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE | StatxFlags::INO | StatxFlags::SIZE).ok()
}

fn device_of(file: &rustix::fs::Statx) -> DeviceNumber {
    DeviceNumber { major: file.stx_dev_major, minor: file.stx_dev_minor }
}

/// The files of one process, as of the last look.
#[derive(Default)]
pub struct OpenFiles {
    pub files: Vec<OpenFile>,
    /// Looking takes at most a twentieth of the time, however many files there are.
    not_before: Option<Instant>,
    written: Option<usize>,
    /// That file moved by about as much as was written.
    pub is_sequential: bool,
    /// The process's I/O since the last look.
    unlooked: Traffic,
}

impl OpenFiles {
    /// Notes new I/O of the process, and looks again unless that would cost too much. Returns whether it did.
    pub fn follow(&mut self, pid: i32, traffic: Traffic, finder: &mut DiskFinder) -> bool {
        self.unlooked += traffic;
        let began = Instant::now();
        if self.not_before.is_some_and(|time| began < time) {
            self.files.iter_mut().for_each(|file| file.moved_bytes = 0);
            return false;
        }
        let cpu_before = crate::cpu_time();
        let descriptors = numbered_entries(&format!("/proc/{pid}/fd"));
        self.files = descriptors.filter_map(|descriptor| self.look(pid, descriptor, finder)).collect();
        let least_bytes = (std::mem::take(&mut self.unlooked)[Flow::WriteBytes] / 4).max(1);
        let written =
            self.files.iter().enumerate().filter(|(_, it)| it.writable && it.moved_bytes >= least_bytes);
        self.written = written.max_by_key(|(_, file)| file.moved_bytes).map(|(index, _)| index);
        self.is_sequential = self.written().is_some_and(|file| file.moved_bytes <= 16 * least_bytes);
        self.not_before = Some(began + (crate::cpu_time() - cpu_before) * 20);
        true
    }

    /// The file that took most of the process's latest writes, if one plainly did.
    pub fn written(&self) -> Option<&OpenFile> {
        self.files.get(self.written?)
    }

    fn look(&self, pid: i32, descriptor: i32, finder: &mut DiskFinder) -> Option<OpenFile> {
        let link = PathBuf::from(format!("/proc/{pid}/fd/{descriptor}"));
        let file = stat(&link)?;
        let device = match FileType::from_raw_mode(file.stx_mode.into()) {
            FileType::RegularFile => device_of(&file),
            FileType::BlockDevice => DeviceNumber { major: file.stx_rdev_major, minor: file.stx_rdev_minor },
            _ => return None,
        };
        let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{descriptor}")).ok()?;
        let (position, flags) = (number(&info, "pos", 10)?, number(&info, "flags", 8)? as i32);
        let id = (rustix::fs::makedev(file.stx_dev_major, file.stx_dev_minor), file.stx_ino);
        let before = self.files.iter().find(|before| before.id == id && before.link == link);
        let writable = flags & libc::O_ACCMODE != libc::O_RDONLY;
        let grown = before.filter(|_| writable).map_or(0, |before| file.stx_size.saturating_sub(before.size));
        // The position of a log that was opened for appending says nothing about this process.
        let start = if flags & libc::O_APPEND == 0 { 0 } else { position };
        let path = fs::read_link(&link).ok()?;
        let moved_bytes = position.saturating_sub(before.map_or(start, |before| before.position)).max(grown);
        let mount = number(&info, "mnt_id", 10).unwrap_or(0);
        let mounts = || fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
        Some(OpenFile {
            disks: finder.disks(device, &path, || mount_source(&mounts(), mount)),
            is_uncounted: *finder.uncounted.entry(device).or_insert_with(|| is_fuse(&mounts(), mount)),
            // A write moves the position only when it returns, but the end of the file all along.
            end: if grown > 0 { file.stx_size } else { position },
            readable: flags & libc::O_ACCMODE != libc::O_WRONLY,
            direct: flags & libc::O_DIRECT != 0,
            moved_bytes,
            has_moved: moved_bytes > 0 || before.is_some_and(|before| before.has_moved),
            size: file.stx_size,
            link,
            path,
            id,
            writable,
            position,
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_containers_mount_leads_to_a_path_of_ours() {
        let table = "7 1 0:40 / / rw - overlay overlay rw,lowerdir=/a,upperdir=/var/up,workdir=/w\n\
                     70 7 0:41 /sub /data rw shared:2 - btrfs /dev/sda2 rw\n\
                     71 7 0:42 / /net rw - nfs4 server:/ rw\n";
        let sources = [7, 70, 71].map(|mount| super::mount_source(table, mount));
        assert_eq!(sources, [Some("/var/up".into()), Some("/dev/sda2".into()), None]);
    }
}
