//! The files that keep what was learned of each disk from one start to the next.
//!
//! A file is a version line, a line with the disk's identity, the scheduler's bytes and a CRC-32 of all that. Nothing
//! is flushed, as that would be disk work of our own: what a power cut tears fails its checksum, and is learned anew.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use iofair_disk::{History, Location};
use iofair_engine::Learned;
use iofair_sched::{Fair, Instant, Schedule};
use tempfile::NamedTempFile;

const FORMAT: &str = "iofair learned disk, version ";
const VERSION: &str = "1\n";
const MOST_BYTES: u64 = 1 << 20;
/// Loop devices and mounts come and go. Beyond this, the files that were written longest ago are removed.
const MOST_FILES: usize = 1024;

pub fn load_all(disks: &[Location]) -> Learned {
    let Some(folder) = folder() else { return Learned::new() };
    let load = |disk: &Location| {
        let (name, file) = (disk.disk_name(), DiskFile::new(&folder, disk.disk_identity()));
        let ignore =
            |error| log::warn!("disk {name} is learned anew, and {:?} is ignored: {error}", file.path);
        let learned = file.load().map_err(ignore).ok()??;
        log::info!("disk {name} starts from what was learned of it, in {:?}", file.path);
        Some((name, learned))
    };
    disks.iter().filter_map(load).collect()
}

pub fn save_all(disks: &[(Location, Vec<u8>)]) {
    let folder = folder();
    for (disk, learned) in disks {
        let saved = folder.as_ref().context("set XDG_STATE_HOME to a writable folder").and_then(|folder| {
            let file = DiskFile::new(folder, disk.disk_identity());
            file.save(folder, learned).with_context(|| format!("{:?}", file.path))
        });
        if let Err(error) = saved {
            log::warn!("what was learned of disk {} is not saved: {error:#}", disk.disk_name());
        }
    }
    folder.iter().for_each(|folder| prune(folder, MOST_FILES));
}

/// Only one is ever read, so that a new `XDG_STATE_HOME` gives a cold start.
fn folder() -> Option<PathBuf> {
    History::standard().writable_folder().map(|folder| folder.join("learned"))
}

/// One disk's file.
struct DiskFile {
    path: PathBuf,
    identity: String,
}

impl DiskFile {
    fn new(folder: &Path, identity: String) -> Self {
        Self {
            path: folder.join(format!("{:08x}", crc32fast::hash(identity.as_bytes()))),
            identity: identity + "\n",
        }
    }

    /// `None` if there is no file.
    fn load(&self) -> anyhow::Result<Option<Vec<u8>>> {
        let Some(bytes) = self.read()? else { return Ok(None) };
        check_version(&bytes)?;
        let sound =
            bytes.split_last_chunk().filter(|(rest, sum)| crc32fast::hash(rest).to_le_bytes() == **sum);
        let body = sound.and_then(|(rest, _)| rest.strip_prefix([FORMAT, VERSION].concat().as_bytes()));
        let body = body.context("it is damaged")?;
        let learned = body.strip_prefix(self.identity.as_bytes()).context("it describes another disk")?;
        ensure!(Fair::new().load(Instant::default(), learned), "it is from a release with another scheduler");
        Ok(Some(learned.to_vec()))
    }

    fn save(&self, folder: &Path, learned: &[u8]) -> anyhow::Result<()> {
        let mut bytes = [FORMAT.as_bytes(), VERSION.as_bytes(), self.identity.as_bytes(), learned].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        let before = self.read().ok().flatten().unwrap_or_default();
        check_version(&before)?;
        if before != bytes {
            fs::create_dir_all(folder)?;
            let mut draft = NamedTempFile::new_in(folder)?;
            draft.write_all(&bytes)?;
            draft.persist(&self.path)?;
        }
        Ok(())
    }

    fn read(&self) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        match File::open(&self.path).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(|_| Some(bytes)),
        }
    }
}

/// A later release's file is neither used nor replaced. One that is merely damaged passes.
fn check_version(bytes: &[u8]) -> anyhow::Result<()> {
    let line =
        bytes.strip_prefix(FORMAT.as_bytes()).and_then(|rest| rest.split(|byte| *byte == b'\n').next());
    match line.and_then(|line| str::from_utf8(line).ok()?.parse::<u32>().ok()) {
        Some(version @ 2..) => bail!("it has version {version}; upgrade iofair, or remove the file"),
        _ => Ok(()),
    }
}

/// This also gets rid of the drafts of a process that was killed.
fn prune(folder: &Path, most: usize) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files: Vec<_> =
        entries.filter_map(|it| Some((it.metadata().ok()?.modified().ok()?, it.path()))).collect();
    files.sort();
    files.iter().rev().skip(most).for_each(|(_, path)| _ = fs::remove_file(path));
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn a_file_is_used_only_whole_and_only_for_its_disk() {
        let (folder, learned) = (tempfile::tempdir().unwrap(), Fair::new().save());
        let [ours, other] = ["ours", "other"].map(|identity| DiskFile::new(folder.path(), identity.into()));
        ours.save(folder.path(), &learned).unwrap();
        assert_eq!([ours.load().unwrap(), other.load().unwrap()], [Some(learned), None]);

        let whole = fs::read(&ours.path).unwrap();
        let mut flipped = whole.clone();
        flipped[whole.len() / 2] ^= 1;
        let refusal = |file: &DiskFile, bytes: &[u8]| {
            fs::write(&file.path, bytes).unwrap();
            file.load().unwrap_err().to_string()
        };
        for damaged in [&flipped[..], &whole[..whole.len() - 8], &whole[..FORMAT.len()], b""] {
            assert_eq!(refusal(&ours, damaged), "it is damaged");
        }
        assert_eq!(refusal(&other, &whole), "it describes another disk");
        other.save(folder.path(), b"no model").unwrap();
        assert!(other.load().unwrap_err().to_string().contains("another scheduler"));
    }

    #[test]
    fn a_later_releases_file_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let (file, later) = (DiskFile::new(folder.path(), "disk".into()), format!("{FORMAT}2\nanything"));
        fs::write(&file.path, &later).unwrap();
        assert!(file.load().unwrap_err().to_string().contains("version 2"));
        assert!(file.save(folder.path(), b"").is_err() && fs::read(&file.path).unwrap() == later.as_bytes());
    }

    #[test]
    fn the_oldest_files_go_first() {
        let (folder, names) = (tempfile::tempdir().unwrap(), ["b", "c", "a"]);
        for (seconds, name) in (0..).zip(names) {
            let file = File::create(folder.path().join(name)).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
        }
        prune(folder.path(), 2);
        assert_eq!(names.map(|name| folder.path().join(name).exists()), [false, true, true]);
    }
}
