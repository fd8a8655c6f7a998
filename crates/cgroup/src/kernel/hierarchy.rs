//! Finds the cgroup tree that holds the I/O controller.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use iofair_disk::{Mount, Topology};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    /// A limit covers one cgroup without its children, and buffered writes are charged to nobody.
    V1,
    V2,
}

/// A cgroup with the I/O controller, and all that is below it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hierarchy {
    #[serde(with = "iofair_link::path")]
    pub root: PathBuf,
    pub version: Version,
}

impl Hierarchy {
    /// The whole tree of this machine.
    pub fn find() -> io::Result<Hierarchy> {
        let mounts = Topology::system().mounts().into_iter().filter(|mount| version_of(mount).is_some());
        let mut trees = mounts.filter_map(|mount| Hierarchy::at(&mount.point).ok());
        trees.next().ok_or_else(|| {
            io::Error::other(
                "no mounted cgroup tree has the I/O controller; mount cgroup2 with `io`, or cgroup v1 \
                 with `blkio`, on a kernel built with CONFIG_BLK_DEV_THROTTLING",
            )
        })
    }

    /// The tree under `root`, which may also be the folder in which v1's trees are mounted.
    pub fn at(root: &Path) -> io::Result<Hierarchy> {
        let root = root.canonicalize().map_err(|error| {
            io::Error::new(error.kind(), format!("cannot use {} as the cgroup root: {error}", root.display()))
        })?;
        if has_word(&root.join("cgroup.controllers"), "io") {
            return Ok(Hierarchy { root, version: Version::V2 });
        }
        let mut folders = [root.clone(), root.join("blkio")].into_iter();
        match folders.find(|folder| folder.join("blkio.throttle.read_bps_device").exists()) {
            Some(root) => Ok(Hierarchy { root, version: Version::V1 }),
            None => Err(io::Error::other(format!(
                "{} is not a cgroup with the I/O controller; on cgroup v2, write +io to \
                 cgroup.subtree_control in each cgroup above it",
                root.display()
            ))),
        }
    }

    /// The cgroup of this process.
    pub fn own() -> io::Result<Hierarchy> {
        Hierarchy::of(std::process::id() as i32)
    }

    /// A process's cgroup in the tree that has the I/O controller. On v2 that cgroup itself may lack it.
    pub fn of(pid: i32) -> io::Result<Hierarchy> {
        let memberships = fs::read(format!("/proc/{pid}/cgroup"))?;
        let mounts = Topology::system().mounts();
        let mut places = mounts.iter().filter_map(|mount| {
            place_in(mount, &memberships).filter(|_| Hierarchy::at(&mount.point).is_ok())
        });
        places.next().ok_or_else(|| io::Error::other("no mounted cgroup tree has the I/O controller"))
    }
}

/// The kernel's own root, which takes no limits on v2 and holds the journal's threads on v1.
pub fn is_root(path: &Path) -> bool {
    path.join("release_agent").exists()
        || (path.join("cgroup.controllers").exists() && !path.join("cgroup.type").exists())
}

pub fn has_word(path: &Path, word: &str) -> bool {
    fs::read_to_string(path).is_ok_and(|text| text.split_whitespace().any(|each| each == word))
}

/// The cgroups right below one. A cgroup that has vanished has none.
pub fn children(cgroup: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let mut paths: Vec<_> = folders.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// A cgroup and all below it, level by level. A folder is read only when the next cgroup is asked for.
pub fn subtree(top: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let (mut waiting, mut last) = (VecDeque::from([top.to_owned()]), None::<PathBuf>);
    std::iter::from_fn(move || {
        waiting.extend(last.iter().flat_map(|cgroup| children(cgroup)));
        last = waiting.pop_front();
        last.clone()
    })
}

/// The processes in a cgroup itself. Those of another PID namespace, listed as 0, are left out.
pub fn processes(cgroup: &Path) -> Vec<i32> {
    let text = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    text.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid > 0).collect()
}

fn version_of(mount: &Mount) -> Option<Version> {
    match mount.kind.as_str() {
        "cgroup2" => Some(Version::V2),
        "cgroup" if mount.options.split(',').any(|option| option == "blkio") => Some(Version::V1),
        _ => None,
    }
}

/// Where the cgroup named in the text of `/proc/PID/cgroup` appears under a mount.
fn place_in(mount: &Mount, memberships: &[u8]) -> Option<Hierarchy> {
    let version = version_of(mount)?;
    let wanted: &[u8] = if version == Version::V1 { b"blkio" } else { b"" };
    let path = memberships.split(|&byte| byte == b'\n').find_map(|line| {
        let mut fields = line.splitn(3, |&byte| byte == b':').skip(1);
        fields.next()?.split(|&byte| byte == b',').find(|name| *name == wanted).and(fields.next())
    })?;
    let inside = Path::new(OsStr::from_bytes(path)).strip_prefix(&mount.root).ok()?;
    let root = mount.point.components().chain(inside.components()).collect();
    (!inside.starts_with("..")).then_some(Hierarchy { root, version })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder(mount: &str, memberships: &str) -> Option<PathBuf> {
        place_in(&Mount::parse(mount.as_bytes()).unwrap(), memberships.as_bytes()).map(|place| place.root)
    }

    #[test]
    fn a_container_finds_its_cgroup_under_a_mount_of_a_subtree() {
        let mount = r"33 25 0:28 /docker/a\040b /sys/fs/cgroup/blkio rw shared:9 - cgroup cgroup rw,blkio";
        let found = folder(mount, "8:pids:/x\n7:blkio:/docker/a b/job:1\n0::/y\n");
        assert_eq!(found, Some("/sys/fs/cgroup/blkio/job:1".into()));
        assert_eq!(folder(mount, "7:blkio:/elsewhere\n"), None);
        assert_eq!(folder("33 25 0:28 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu", "1:cpu:/\n"), None);
    }

    #[test]
    fn a_cgroup_outside_the_namespace_has_no_folder() {
        let mount = "30 25 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw";
        assert_eq!(folder(mount, "0::/a.slice\n"), Some("/sys/fs/cgroup/a.slice".into()));
        assert_eq!(folder(mount, "0::/../b.slice\n"), None);
    }
}
