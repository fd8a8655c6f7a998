//! Finds the cgroup tree that holds the I/O controller.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// A limit covers one cgroup without its children, and buffered writes are charged to nobody.
    V1,
    V2,
}

/// A cgroup with the I/O controller, and all that is below it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hierarchy {
    pub root: PathBuf,
    pub version: Version,
}

impl Hierarchy {
    /// The whole tree of this machine.
    pub fn find() -> io::Result<Hierarchy> {
        let mut trees = mounts()?.into_iter().filter_map(|mount| Hierarchy::at(&mount.point).ok());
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
        let memberships = String::from_utf8_lossy(&fs::read("/proc/self/cgroup")?).into_owned();
        let paths = mounts()?.into_iter().filter_map(|mount| mount.folder_of(&memberships));
        let mut own = paths.filter_map(|path| Hierarchy::at(&path).ok());
        own.next().ok_or_else(|| io::Error::other("this process's cgroup has no I/O controller"))
    }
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

/// The processes in a cgroup itself. Those of another PID namespace, listed as 0, are left out.
pub fn processes(cgroup: &Path) -> Vec<i32> {
    let text = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    text.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid > 0).collect()
}

#[derive(Debug, PartialEq)]
struct Mount {
    /// The cgroup that appears at `point`.
    top: PathBuf,
    point: PathBuf,
    version: Version,
}

impl Mount {
    fn parse(line: &str) -> Option<Mount> {
        let (place, filesystem) = line.split_once(" - ")?;
        let version = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => Version::V2,
            ["cgroup", _, options] if options.split(',').any(|option| option == "blkio") => Version::V1,
            _ => return None,
        };
        let mut fields = place.split(' ').skip(3).map(unescape);
        Some(Mount { top: fields.next()?, point: fields.next()?, version })
    }

    /// Where the cgroup named in the text of `/proc/PID/cgroup` appears under this mount.
    fn folder_of(&self, memberships: &str) -> Option<PathBuf> {
        let wanted = if self.version == Version::V1 { "blkio" } else { "" };
        let mut lines = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (_, path) = lines.find(|(controllers, _)| controllers.split(',').any(|name| name == wanted))?;
        let inside = Path::new(path).strip_prefix(&self.top).ok()?;
        (!inside.starts_with("..")).then(|| self.point.join(inside))
    }
}

fn mounts() -> io::Result<Vec<Mount>> {
    let text = fs::read("/proc/self/mountinfo")?;
    Ok(String::from_utf8_lossy(&text).lines().filter_map(Mount::parse).collect())
}

/// `mountinfo` writes blanks and backslashes as `\ooo`.
fn unescape(field: &str) -> PathBuf {
    let mut parts = field.split('\\');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        match part
            .split_at_checked(3)
            .and_then(|(code, rest)| Some((u8::from_str_radix(code, 8).ok()?, rest)))
        {
            Some((byte, rest)) => bytes.extend([byte].into_iter().chain(rest.bytes())),
            None => bytes.extend([b'\\'].into_iter().chain(part.bytes())),
        }
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_finds_its_cgroup_under_a_mount_of_a_subtree() {
        let line = r"33 25 0:28 /docker/a\040b /sys/fs/cgroup/blkio rw shared:9 - cgroup cgroup rw,blkio";
        let mount = Mount::parse(line).unwrap();
        let folder = mount.folder_of("8:pids:/x\n7:blkio:/docker/a b/job:1\n0::/y\n");
        assert_eq!(folder, Some("/sys/fs/cgroup/blkio/job:1".into()));
        assert_eq!(mount.folder_of("7:blkio:/elsewhere\n"), None);
        assert_eq!(Mount::parse("33 25 0:28 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu"), None);
    }

    #[test]
    fn a_cgroup_outside_the_namespace_has_no_folder() {
        let mount = Mount::parse("30 25 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw").unwrap();
        assert_eq!(mount.folder_of("0::/a.slice\n"), Some("/sys/fs/cgroup/a.slice".into()));
        assert_eq!(mount.folder_of("0::/../b.slice\n"), None);
    }
}
