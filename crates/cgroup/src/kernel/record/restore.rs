//! Undoes the records of processes that have died.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};

use super::RETRY_PAUSE;
use super::change::Restored;
use super::file::{EXTENSION, RecordFile, load, open_private, spare_of};

/// For another process that is undoing a record, or is about to. It may have been stopped.
pub const PATIENCE: Duration = Duration::from_secs(2);

/// Undoes the changes of every iofair that no longer runs.
pub fn restore(folder: &Path) -> io::Result<Restored> {
    restore_with(folder, None)
}

/// The same at once, after a child has been sent `SIGKILL`. A thread that is stuck in the kernel keeps its record
/// locked, but will change nothing more.
pub fn restore_killed(folder: &Path, pid: i32, parent: i32) -> io::Result<Restored> {
    restore_with(folder, Some(format!("-{pid}-{parent}.{EXTENSION}")))
}

fn restore_with(folder: &Path, killed: Option<String>) -> io::Result<Restored> {
    let mut restored = Restored::default();
    let guard = match open_private(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(restored),
        opened => opened?,
    };
    let deadline = Instant::now() + if killed.is_some() { PATIENCE / 10 } else { PATIENCE };
    let is_killed = |path: &Path| killed.as_ref().is_some_and(|end| path.to_string_lossy().ends_with(end));
    loop {
        let is_ours = flock(&guard, FlockOperation::NonBlockingLockExclusive).is_ok();
        let must_wait = !is_ours || records_in(folder)?.iter().any(|it| !is_killed(it) && is_ending(it));
        if !must_wait || Instant::now() >= deadline {
            break;
        }
        flock(&guard, FlockOperation::Unlock)?;
        std::thread::sleep(RETRY_PAUSE);
    }
    let (mut live, mut dead) = (Vec::new(), Vec::new());
    for path in records_in(folder)?.into_iter().rev() {
        let mut file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            opened => opened?,
        };
        let is_free = flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok();
        // Its owner lets go of a record only to replace it.
        let is_dead = is_free && file.metadata()?.nlink() > 0 || is_killed(&path);
        let mut text = Vec::new();
        file.read_to_end(&mut text)?;
        match load(&String::from_utf8_lossy(&text)) {
            Ok(changes) if is_dead => dead.push((path, changes, file)),
            Ok(changes) => live.extend(changes.iter().cloned()),
            Err(why) if is_dead => {
                log::warn!("cannot restore the settings in {}: {why}", path.display());
                restored.failed += 1;
            }
            Err(_) => {}
        }
    }
    for (path, mut changes, _lock) in dead {
        changes.undo(&live, &mut restored);
        match path.file_name().filter(|_| changes.iter().next().is_some()) {
            Some(name) => drop(RecordFile::save(folder, name.as_ref(), &changes)?),
            None => {
                fs::remove_file(&path).or_else(|error| if path.exists() { Err(error) } else { Ok(()) })?
            }
        }
    }
    Ok(restored)
}

/// With those in its spare. The oldest first.
fn records_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let spare = Some(spare_of(folder)).filter(|spare| open_private(spare).is_ok());
    let entries = fs::read_dir(folder)?.chain(spare.into_iter().flat_map(fs::read_dir).flatten());
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|is| is == EXTENSION));
    paths.sort_by(|one, other| one.file_name().cmp(&other.file_name()));
    Ok(paths)
}

/// Whether it is still held for another process that has lost its parent, and so is about to undo it, or that
/// has just died. The lock outlasts a process's first thread.
fn is_ending(record: &Path) -> bool {
    let name = record.file_stem().unwrap_or_default().to_string_lossy();
    let [_, owner, parent] = name.split('-').collect::<Vec<_>>()[..] else { return false };
    let status = fs::read_to_string(format!("/proc/{owner}/status")).unwrap_or_default();
    let lives_on = status.contains(&format!("PPid:\t{parent}\n")) && !status.contains("(zombie)");
    let is_held = |file: File| flock(file, FlockOperation::NonBlockingLockExclusive).is_err();
    owner != std::process::id().to_string() && !lives_on && File::open(record).is_ok_and(is_held)
}
