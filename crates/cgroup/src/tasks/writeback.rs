//! Sends buffered writes on to the disk as they are made.
//!
//! Left alone, the kernel would keep them for half a minute and then write them all at full speed.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::OpenFile;

/// Data in files that were closed before we saw them is left to the kernel up to this much. Beyond it,
/// only a flush of their whole filesystem can reach it.
const UNSEEN_BYTES: u64 = 8 << 20;
/// Less than this is written once it is a second old, so that requests stay large.
const BATCH_BYTES: u64 = 256 << 10;
/// Data that is ahead of the caps goes to the disk in steps of this size.
const STEP_BYTES: u64 = 1 << 20;
/// A writer may be this far ahead of the disk, or a fifth of a second if that is more.
const BACKLOG_BYTES: f64 = (16 << 20) as f64;

struct Pass {
    thread: JoinHandle<()>,
    bytes: u64,
    began: Instant,
}

/// The dirty data of one set of processes. At most one pass runs at a time, on its own thread.
#[derive(Default)]
pub struct Writeback {
    /// Each with the bytes that it has moved by since the last pass.
    files: BTreeMap<(u64, u64), OpenFile>,
    /// It is asked about writes that no open file accounts for, such as the last before an exit.
    latest: Option<OpenFile>,
    /// The latest writer used `O_DIRECT`.
    is_direct: bool,
    /// A folder on each filesystem that has been written to.
    filesystems: BTreeMap<u64, PathBuf>,
    waiting_bytes: u64,
    waiting_since: Option<Instant>,
    unseen_bytes: u64,
    pass: Option<Pass>,
    bytes_per_second: f64,
}

impl Writeback {
    /// Notes that a process with these open files has written. Returns whether it was through the cache.
    pub fn note<'a>(&mut self, bytes: u64, open: impl Iterator<Item = &'a OpenFile>) -> bool {
        let (direct, buffered): (Vec<_>, Vec<_>) = open.filter(|it| it.writable).partition(|it| it.direct);
        let mut moved_bytes: u64 = buffered.iter().map(|file| self.add(file)).sum();
        if let Some(busiest) = buffered.iter().filter(|it| it.moved_bytes > 0).max_by_key(|it| it.moved_bytes)
        {
            self.latest = Some((*busiest).clone());
        } else if let Some(mut latest) = self.latest.take() {
            if buffered.iter().all(|file| file.id != latest.id) {
                latest.follow_closed();
                moved_bytes += self.add(&latest);
            }
            self.latest = Some(latest);
        }
        self.is_direct = !direct.is_empty() || self.is_direct && buffered.iter().all(|it| !it.has_moved);
        let buffered_bytes = if self.is_direct { bytes.min(moved_bytes) } else { bytes };
        // A write is counted while it is made, and moves its file afterwards.
        self.unseen_bytes += buffered_bytes;
        let seen_bytes = self.unseen_bytes.min(moved_bytes);
        self.unseen_bytes -= seen_bytes;
        self.waiting_bytes += seen_bytes;
        self.waiting_since.get_or_insert_with(Instant::now);
        buffered_bytes > 0
    }

    fn add(&mut self, file: &OpenFile) -> u64 {
        self.filesystems.extend(file.path.parent().map(|folder| (file.id.0, folder.into())));
        let mut noted = file.clone();
        noted.moved_bytes += self.files.get(&file.id).map_or(0, |earlier| earlier.moved_bytes);
        self.files.insert(file.id, noted);
        file.moved_bytes
    }

    /// An estimate of what has not reached the disk.
    pub fn dirty_bytes(&self) -> u64 {
        self.waiting_bytes + self.unseen_bytes + self.pass.as_ref().map_or(0, |pass| pass.bytes)
    }

    /// Whether the writers should wait for the disk.
    pub fn is_behind(&self) -> bool {
        self.pass.is_some() && self.dirty_bytes() as f64 > BACKLOG_BYTES.max(self.bytes_per_second / 5.0)
    }

    /// Starts a pass if one is due or `is_last`, spread over the time by which the writers are ahead of their
    /// caps. Returns whether data is on its way.
    pub fn push(&mut self, ahead: Duration, is_last: bool) -> bool {
        if let Some(pass) = self.pass.take_if(|pass| pass.thread.is_finished()) {
            self.bytes_per_second = pass.bytes as f64 / pass.began.elapsed().as_secs_f64().max(0.02);
        }
        let is_old = |since: Instant| is_last || since.elapsed() > Duration::from_secs(1);
        let sync_all = self.unseen_bytes > if is_last { BATCH_BYTES } else { UNSEEN_BYTES };
        if self.pass.is_none()
            && (sync_all || self.waiting_bytes >= BATCH_BYTES || self.waiting_since.is_some_and(is_old))
        {
            let mut bytes = std::mem::take(&mut self.waiting_bytes);
            let files = std::mem::take(&mut self.files);
            let mut filesystems = BTreeMap::new();
            if sync_all {
                bytes += std::mem::take(&mut self.unseen_bytes);
                filesystems = std::mem::take(&mut self.filesystems);
            }
            self.waiting_since = None;
            // What cannot be opened is left for the kernel to write.
            let thread = thread::Builder::new().name("writeback".into()).spawn(move || {
                let began = Instant::now();
                let moved_bytes = files.values().map(|file| file.moved_bytes).sum::<u64>().max(bytes).max(1);
                for file in files.values() {
                    let _ = write_file(file, ahead.mul_f64(file.moved_bytes as f64 / moved_bytes as f64));
                }
                if !filesystems.is_empty() {
                    thread::sleep(ahead.saturating_sub(began.elapsed()));
                }
                filesystems.iter().for_each(|(&device, folder)| drop(write_filesystem(device, folder)));
            });
            self.pass = thread.ok().map(|thread| Pass { thread, bytes, began: Instant::now() });
        }
        self.pass.is_some()
    }
}

fn write_file(file: &OpenFile, spread: Duration) -> io::Result<()> {
    // The descriptor or name may by now stand for something that opening would disturb, such as a tape.
    let pin = |path: &PathBuf| {
        let pinned = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
        pinned.metadata().is_ok_and(|found| (found.dev(), found.ino()) == file.id).then_some(pinned)
    };
    let pinned = pin(&file.link).or_else(|| pin(&file.path)).ok_or(io::ErrorKind::NotFound)?;
    let path = format!("/proc/self/fd/{}", pinned.as_raw_fd());
    let opened = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if rustix::fs::fstatfs(&opened).is_ok_and(|it| it.f_type == 0x794c_7630) {
        // On overlayfs the data is in the file below, which only this call reaches.
        thread::sleep(spread);
        return opened
            .sync_data()
            .inspect_err(|error| log::error!("writing {} failed: {error}", file.path.display()));
    }
    // SAFETY: the call takes no memory, and `opened` owns the descriptor until this function returns.
    let write =
        |start, bytes, flags| unsafe { libc::sync_file_range(opened.as_raw_fd(), start, bytes, flags) };
    let steps = (file.moved_bytes / STEP_BYTES).min((spread.as_millis() / 10) as u64);
    for step in 1..steps {
        let start = file.position.saturating_sub(file.moved_bytes);
        write(start as _, (file.moved_bytes / steps * step) as _, libc::SYNC_FILE_RANGE_WRITE);
        thread::sleep(spread.div_f64(steps as f64));
    }
    if write(0, 0, libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER) != 0 {
        // The writer's own descriptor still gets the error, but one that is opened later does not.
        log::error!("writing {} to its disk failed: {}", file.path.display(), io::Error::last_os_error());
    }
    Ok(())
}

fn write_filesystem(device: u64, folder: &Path) -> io::Result<()> {
    let opened = OpenOptions::new().read(true).custom_flags(libc::O_DIRECTORY).open(folder)?;
    if opened.metadata()?.dev() == device {
        rustix::fs::syncfs(opened)?;
    }
    Ok(())
}
