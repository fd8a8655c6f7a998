//! Sends buffered writes on to the disk as they are made.
//!
//! Left alone, the kernel would keep them for half a minute and then write them all at full speed. While the
//! writers are ahead of their caps, only the part that has been paid for goes out.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::OpenFile;

/// Data in files that were closed before we saw them is left to the kernel up to this much. Beyond it,
/// only a flush of their whole filesystem can reach it.
const UNSEEN_BYTES: u64 = 8 << 20;
/// Further files count as unseen.
const MAX_FILES: usize = 4096;
/// Less than this is written once it is a second old, so that requests stay large.
const BATCH_BYTES: u64 = 256 << 10;
/// Writers that are no further ahead than this have paid for all their data. It is longer than the time
/// between two looks, so that a flush starts before they are released to make more.
const SETTLED: Duration = Duration::from_millis(60);
/// A writer may be this far ahead of the disk, or a fifth of a second if that is more.
const BACKLOG_BYTES: f64 = (16 << 20) as f64;

struct Pass {
    thread: JoinHandle<()>,
    bytes: u64,
    began: Instant,
}

/// A file, and the part of it that seems to be dirty.
struct Dirty {
    file: OpenFile,
    start: u64,
}

/// The dirty data of one set of processes. At most one pass runs at a time, on its own thread.
#[derive(Default)]
pub struct Writeback {
    files: BTreeMap<(u64, u64), Dirty>,
    /// It is asked about writes that no open file accounts for, such as the last before an exit.
    latest: Option<OpenFile>,
    /// The latest writer used `O_DIRECT`.
    is_direct: bool,
    /// A folder on each filesystem that has been written to.
    filesystems: BTreeMap<u64, PathBuf>,
    waiting_bytes: u64,
    waiting_since: Option<Instant>,
    unseen_bytes: u64,
    /// How much further the files had moved than the counters, which are read before them.
    uncounted_bytes: u64,
    has_waited_for_count: bool,
    /// The part of `waiting_bytes` that the caps have caught up with, as of `pushed_at`.
    paid_bytes: f64,
    pushed_at: Option<Instant>,
    /// Ranges have been sent since the last flush. They are a guess, so a flush has to follow.
    has_sent_ranges: bool,
    is_flush_overdue: bool,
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
        let seen_bytes = self.unseen_bytes.min(moved_bytes + self.uncounted_bytes);
        self.uncounted_bytes = moved_bytes.saturating_sub(seen_bytes);
        self.unseen_bytes -= seen_bytes;
        self.waiting_bytes += seen_bytes;
        self.waiting_since.get_or_insert_with(Instant::now);
        buffered_bytes > 0
    }

    fn add(&mut self, file: &OpenFile) -> u64 {
        self.filesystems.extend(file.path.parent().map(|folder| (file.id.0, folder.into())));
        let start = file.end.saturating_sub(file.moved_bytes);
        let start = self.files.get(&file.id).map_or(start, |earlier| earlier.start.min(file.end));
        if self.files.len() < MAX_FILES || self.files.contains_key(&file.id) {
            self.files.insert(file.id, Dirty { file: file.clone(), start });
        } else {
            return 0;
        }
        file.moved_bytes
    }

    /// An estimate of what has not reached the disk.
    pub fn dirty_bytes(&self) -> u64 {
        self.waiting_bytes + self.unseen_bytes + self.pass.as_ref().map_or(0, |pass| pass.bytes)
    }

    /// Whether the writers should wait for the disk.
    pub fn is_behind(&self) -> bool {
        let is_far = self.dirty_bytes() as f64 > BACKLOG_BYTES.max(self.bytes_per_second / 5.0);
        self.pass.is_some() && (is_far || self.is_flush_overdue)
    }

    /// Starts a pass if one is due or `is_last`. The writers are `ahead` of their caps by so long. Returns whether
    /// data is on its way.
    pub fn push(&mut self, ahead: Duration, is_last: bool) -> bool {
        if let Some(pass) = self.pass.take_if(|pass| pass.thread.is_finished()) {
            self.bytes_per_second = pass.bytes as f64 / pass.began.elapsed().as_secs_f64().max(0.02);
        }
        let elapsed = self.pushed_at.replace(Instant::now()).map_or(Duration::ZERO, |time| time.elapsed());
        let part = elapsed.min(SETTLED).div_duration_f64(ahead + SETTLED);
        self.paid_bytes += (self.waiting_bytes as f64 - self.paid_bytes) * part;
        // If we were kept from the CPU between the two, the writers are further ahead than we know yet.
        self.has_waited_for_count =
            !self.has_waited_for_count && !is_last && self.uncounted_bytes > 8 * BATCH_BYTES;
        let is_settled = ahead <= SETTLED && !self.has_waited_for_count;
        if self.pass.is_some() {
            self.is_flush_overdue = is_settled && self.has_sent_ranges;
        } else if is_settled {
            self.flush(is_last);
        } else if self.paid_bytes >= BATCH_BYTES as f64 && ahead > 2 * SETTLED {
            self.send_paid_ranges();
        }
        self.pass.is_some()
    }

    fn send_paid_ranges(&mut self) {
        let part = self.paid_bytes / self.waiting_bytes as f64;
        let take = |dirty: &mut Dirty| {
            let start = dirty.start;
            dirty.start += (dirty.file.end.saturating_sub(start) as f64 * part) as u64;
            (dirty.start > start).then(|| (dirty.file.clone(), start..dirty.start))
        };
        let ranges: Vec<_> = self.files.values_mut().filter_map(take).collect();
        let bytes = (std::mem::take(&mut self.paid_bytes) as u64).min(self.waiting_bytes);
        self.waiting_bytes -= bytes;
        self.has_sent_ranges = true;
        self.start_pass(bytes, move || {
            ranges.into_iter().for_each(|(file, range)| drop(write_file(&file, Some(range))));
        });
    }

    fn flush(&mut self, is_last: bool) {
        let is_old = |since: Instant| is_last || since.elapsed() > Duration::from_secs(1);
        let sync_all = self.unseen_bytes > if is_last { BATCH_BYTES } else { UNSEEN_BYTES };
        let is_due = self.has_sent_ranges || self.waiting_bytes >= BATCH_BYTES;
        if !(sync_all || is_due || self.waiting_since.is_some_and(is_old)) {
            return;
        }
        let mut bytes = std::mem::take(&mut self.waiting_bytes);
        let files = std::mem::take(&mut self.files);
        let mut filesystems = BTreeMap::new();
        if sync_all {
            bytes += std::mem::take(&mut self.unseen_bytes);
            filesystems = std::mem::take(&mut self.filesystems);
        }
        // A brief command can close its files before any of them is seen.
        let is_anywhere = is_last && sync_all && filesystems.is_empty();
        (self.waiting_since, self.paid_bytes, self.has_sent_ranges) = (None, 0.0, false);
        self.start_pass(bytes, move || {
            files.values().for_each(|dirty| drop(write_file(&dirty.file, None)));
            filesystems.iter().for_each(|(&device, folder)| drop(write_filesystem(device, folder)));
            if is_anywhere {
                rustix::fs::sync();
            }
        });
    }

    /// What cannot be opened is left for the kernel to write.
    fn start_pass(&mut self, bytes: u64, work: impl FnOnce() + Send + 'static) {
        let thread = thread::Builder::new().name("writeback".into()).spawn(work);
        self.pass = thread.ok().map(|thread| Pass { thread, bytes, began: Instant::now() });
        self.is_flush_overdue = false;
    }
}

/// Without a range, writes all that the file held at the last look: the writer may be adding to it.
fn write_file(file: &OpenFile, range: Option<Range<u64>>) -> io::Result<()> {
    const OVERLAYFS: u32 = 0x794c_7630;
    // The descriptor or name may by now stand for something that opening would disturb, such as a tape.
    let pin = |path: &PathBuf| {
        let pinned = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
        pinned.metadata().is_ok_and(|found| (found.dev(), found.ino()) == file.id).then_some(pinned)
    };
    let pinned = pin(&file.link).or_else(|| pin(&file.path)).ok_or(io::ErrorKind::NotFound)?;
    let path = format!("/proc/self/fd/{}", pinned.as_raw_fd());
    let opened = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let written = if rustix::fs::fstatfs(&opened).is_ok_and(|it| it.f_type as u32 == OVERLAYFS) {
        // The data is in the file below, which only this call reaches.
        if range.is_none() { opened.sync_data() } else { Ok(()) }
    } else {
        // A length of 0, as a device has, stands for all.
        let Range { start, end } = range.unwrap_or(0..file.size);
        let flags = libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
        // SAFETY: the call takes no memory, and `opened` owns the descriptor until this function returns.
        let status =
            unsafe { libc::sync_file_range(opened.as_raw_fd(), start as _, (end - start) as _, flags) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    // The writer's own descriptor still gets the error, but one that is opened later does not.
    written.inspect_err(|error| log::error!("writing {} to its disk failed: {error}", file.path.display()))
}

fn write_filesystem(device: u64, folder: &Path) -> io::Result<()> {
    let opened = OpenOptions::new().read(true).custom_flags(libc::O_DIRECTORY).open(folder)?;
    if opened.metadata()?.dev() == device {
        rustix::fs::syncfs(opened)?;
    }
    Ok(())
}
