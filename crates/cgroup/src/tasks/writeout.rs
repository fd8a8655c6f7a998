//! Starts the write-back of data that a cap has been paid for, so that the disk sees the capped rate.
//!
//! Left alone, the kernel would keep the data for half a minute and then write it all at full speed. But data
//! that is deleted or rewritten in that time costs the disk nothing, so only what was written in sequence and
//! has lasted a while is sent. The write-back is started and never waited for: a wait would take an error that
//! the file's owner must get. No file stays open, since that would keep its mount busy.
//!
//! A writer that is slowed for another's sake is written out *eagerly* instead: what it had dirty would reach
//! the disk all at once, in that other's way.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, StatxFlags, openat2, statx};

use super::files::{FileId, OpenFile};

/// Data waits this long at first, and longer once some has been sent in vain. The last is the kernel's own wait.
const AGES: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));
/// Beyond these, the oldest are left to the kernel.
const MAX_FILES: usize = 4096;
const MAX_PIECES: usize = 8192;
/// A pass sends this much time's allowance, and at least this many bytes, so that requests stay large.
const PASS_SECONDS: f64 = 0.1;
const PASS_BYTES: f64 = (256 << 10) as f64;
/// An eager pass is sent in pieces, so many at most, since others wait for a large request to end.
const EAGER_PIECES: f64 = 16.0;
/// A renamed file is looked for among so many entries of its folder.
const MAX_SIBLINGS: usize = 20_000;

/// The ways to find a file again.
#[derive(Clone)]
struct Trail {
    id: FileId,
    link: Option<PathBuf>,
    path: Option<PathBuf>,
}

struct Written {
    trail: Trail,
    first_seen: Instant,
    size: u64,
    /// What lies before this has been queued, or is being rewritten.
    queued_end: u64,
    sent_bytes: u64,
}

struct Piece {
    file: FileId,
    range: Range<u64>,
    written_at: Instant,
}

pub struct Writeout {
    files: BTreeMap<FileId, Written>,
    pieces: VecDeque<Piece>,
    age: Duration,
    pub is_eager: bool,
    is_overdue: bool,
    /// When a file that is worth a pass was last seen to be written in sequence.
    pub streamed_at: Option<Instant>,
    allowance_bytes: f64,
    /// At most one runs. It returns the bytes that it has sent, and the files that have gone.
    pass: Option<JoinHandle<(u64, Vec<FileId>)>>,
}

impl Default for Writeout {
    fn default() -> Writeout {
        Writeout {
            files: BTreeMap::new(),
            pieces: VecDeque::new(),
            age: AGES.0,
            is_eager: false,
            is_overdue: false,
            streamed_at: None,
            allowance_bytes: 0.0,
            pass: None,
        }
    }
}

impl Writeout {
    /// The next pass sends all that is dirty in the files that it knows.
    pub fn catch_up(&mut self) {
        self.is_overdue = true;
    }

    fn ripe(&self, now: Instant) -> usize {
        self.pieces.partition_point(|piece| self.is_eager || now - piece.written_at >= self.age)
    }

    /// Takes in a look at a file that a process may have written through the cache.
    pub fn note(&mut self, now: Instant, file: &OpenFile) {
        if file.is_leased || self.files.get(&file.id).is_some_and(|known| file.size < known.size) {
            self.give_up(now, file.id);
        }
        if file.is_leased {
            return;
        }
        if self.files.len() >= MAX_FILES && !self.files.contains_key(&file.id) {
            let mut times: Vec<_> = self.files.values().map(|known| known.first_seen).collect();
            let middle = *times.select_nth_unstable(MAX_FILES / 2).1;
            self.files.retain(|_, known| known.first_seen > middle);
        }
        let is_overlay = file.filesystem.as_ref().is_some_and(|it| it.is_overlay());
        let trail = Trail {
            id: file.id,
            link: (!is_overlay).then(|| file.link.clone()),
            path: file.filesystem.as_ref().map_or(Some(file.path.clone()), |it| it.our_path(&file.path)),
        };
        let queued_end = file.end.saturating_sub(file.moved_bytes);
        let new = || Written { trail: trail.clone(), first_seen: now, size: 0, queued_end, sent_bytes: 0 };
        let known = self.files.entry(file.id).or_insert_with(new);
        (known.trail, known.size) = (trail, file.size);
        if self.is_eager && file.end < known.queued_end {
            known.queued_end = queued_end;
        }
        if file.is_rewound && !self.is_eager {
            known.queued_end = known.queued_end.max(file.size);
            self.pieces.retain(|piece| piece.file != file.id);
        } else if file.moved_bytes > 0 && file.end > known.queued_end {
            let range = std::mem::replace(&mut known.queued_end, file.end)..file.end;
            self.streamed_at = if file.end as f64 > PASS_BYTES { Some(now) } else { self.streamed_at };
            self.pieces.push_back(Piece { file: file.id, range, written_at: now });
            self.pieces.drain(..self.pieces.len().saturating_sub(MAX_PIECES));
        }
    }

    /// A file has been deleted or emptied. If part of it was sent in vain, files like it are given longer.
    fn give_up(&mut self, now: Instant, id: FileId) {
        if let Some(known) = self.files.remove(&id).filter(|known| known.sent_bytes > 0) {
            self.age = (2 * (now - known.first_seen)).clamp(self.age, AGES.1);
        }
        self.pieces.retain(|piece| piece.file != id);
    }

    /// Sends old enough data at a rate, or with `None` leaves it to the kernel. Returns the bytes that have
    /// been sent since the last call.
    pub fn send(&mut self, now: Instant, seconds: f64, bytes_per_second: Option<f64>) -> u64 {
        let (sent, gone) = self
            .pass
            .take_if(|pass| pass.is_finished())
            .and_then(|pass| pass.join().ok())
            .unwrap_or_default();
        gone.into_iter().for_each(|id| self.give_up(now, id));
        let ripe = self.ripe(now);
        let Some(rate) = bytes_per_second.filter(|_| ripe > 0) else {
            self.pieces.drain(..ripe);
            return sent;
        };
        let batch = (rate * PASS_SECONDS).max(PASS_BYTES);
        self.allowance_bytes = (self.allowance_bytes + rate * seconds).min(4.0 * batch);
        if self.pass.is_none() && std::mem::take(&mut self.is_overdue) {
            self.pieces.clear();
            self.start_pass(
                self.files.values().map(|known| (known.trail.clone(), 0..known.size)).collect(),
                u64::MAX,
            );
        } else if self.pass.is_none() && self.allowance_bytes >= batch {
            let ranges = self.take_ranges(now);
            self.start_pass(
                ranges,
                if self.is_eager { (batch / EAGER_PIECES).max(PASS_BYTES) as u64 } else { u64::MAX },
            );
        }
        sent
    }

    fn take_ranges(&mut self, now: Instant) -> Vec<(Trail, Range<u64>)> {
        let (mut ranges, unripe) = (Vec::<(Trail, Range<u64>)>::new(), self.pieces.len() - self.ripe(now));
        while self.pieces.len() > unripe
            && self.allowance_bytes >= 1.0
            && let Some(piece) = self.pieces.front_mut()
        {
            let Range { start, end } = piece.range;
            piece.range.start = end.min(start.saturating_add(self.allowance_bytes as u64));
            if let Some(known) = self.files.get_mut(&piece.file) {
                self.allowance_bytes -= (piece.range.start - start) as f64;
                known.sent_bytes += piece.range.start - start;
                match ranges.iter_mut().rfind(|(trail, range)| trail.id == piece.file && range.end == start) {
                    Some((_, range)) => range.end = piece.range.start,
                    None => ranges.push((known.trail.clone(), start..piece.range.start)),
                }
            }
            if piece.range.is_empty() || !self.files.contains_key(&piece.file) {
                self.pieces.pop_front();
            }
        }
        ranges
    }

    /// Forgets all but the newest so many bytes, as the rest has been flushed by somebody else.
    pub fn keep_newest(&mut self, bytes: u64) {
        let mut newer = 0;
        let is_dirty = |piece: &&Piece| {
            let is_dirty = newer < bytes;
            newer += piece.range.end - piece.range.start;
            is_dirty
        };
        let kept = self.pieces.iter().rev().take_while(is_dirty).count();
        self.pieces.drain(..self.pieces.len() - kept);
    }

    pub fn has_pieces(&self) -> bool {
        !self.pieces.is_empty()
    }

    /// The writers have ended, so nothing will be rewritten.
    pub fn hurry(&mut self) {
        self.age = Duration::ZERO;
    }

    /// Sends every file that has been seen, to its very end. Returns whether that is still under way.
    pub fn finish(&mut self) -> bool {
        if self.pass.as_ref().is_some_and(|pass| !pass.is_finished()) {
            return true;
        }
        self.pieces.clear();
        let files = std::mem::take(&mut self.files).into_values();
        self.start_pass(files.map(|known| (known.trail, 0..0)).collect(), u64::MAX);
        self.pass.is_some()
    }

    /// An empty range stands for the whole file.
    fn start_pass(&mut self, ranges: Vec<(Trail, Range<u64>)>, piece_bytes: u64) {
        let is_needed = !ranges.is_empty();
        let work = move || {
            let (mut sent, mut gone) = (0, Vec::new());
            for (trail, range) in ranges {
                match trail.find() {
                    Some(file) => {
                        sent +=
                            start_writing(&file, &range, piece_bytes).map_or(0, |()| range.end - range.start)
                    }
                    None => gone.push(trail.id),
                }
            }
            (sent, gone)
        };
        // A full disk queue makes even a start wait.
        self.pass =
            is_needed.then(|| thread::Builder::new().name("write-out".into()).spawn(work).ok()).flatten();
    }
}

impl Trail {
    /// A handle that does not open the file: the descriptor or name may by now stand for anything.
    fn find(&self) -> Option<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let by_link = self.link.as_ref().and_then(|link| rustix::fs::open(link, flags, Mode::empty()).ok());
        // From the cache of names alone, so that no mount is asked.
        let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::CACHED;
        let by_name = |path: &Path| openat2(CWD, path, flags, Mode::empty(), resolve).ok();
        let is_it = |handle: &OwnedFd| {
            let fields = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::NLINK;
            statx(handle, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, fields).is_ok_and(|file| {
                let kind = FileType::from_raw_mode(file.stx_mode.into());
                let is_data = matches!(kind, FileType::RegularFile | FileType::BlockDevice);
                is_data && file.stx_ino == self.id.1 && file.stx_nlink > 0
            })
        };
        let path = self.path.as_deref();
        let renamed = || {
            let folder = path?.parent()?;
            let entries = Dir::new(reopen(&by_name(folder)?, OFlags::DIRECTORY).ok()?).ok()?;
            let entry = entries.take(MAX_SIBLINGS).flatten().find(|entry| entry.ino() == self.id.1)?;
            by_name(&folder.join(entry.file_name().to_str().ok()?))
        };
        by_link.filter(is_it).or_else(|| by_name(path?).filter(is_it)).or_else(|| renamed().filter(is_it))
    }
}

fn reopen(handle: &OwnedFd, flags: OFlags) -> io::Result<File> {
    let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
    let flags = flags | OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

fn start_writing(handle: &OwnedFd, range: &Range<u64>, piece_bytes: u64) -> io::Result<()> {
    let file = reopen(handle, OFlags::empty())?;
    for start in (range.start..range.end.max(range.start + 1)).step_by(piece_bytes as usize) {
        let length = (range.end - start).min(piece_bytes);
        // SAFETY: the call takes no memory, and `file` owns the descriptor until this function returns.
        if unsafe {
            libc::sync_file_range(file.as_raw_fd(), start as _, length as _, libc::SYNC_FILE_RANGE_WRITE)
        } != 0
        {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}
