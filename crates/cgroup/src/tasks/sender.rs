//! Starts the write-back of ranges of other processes' files, in a thread: a full disk queue makes even a start wait.
//!
//! The write-back is never waited for, since a wait would take an error that the file's owner must get.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TryRecvError};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, StatxFlags, openat2, statx};

use super::files::{FileId, OpenFile};

/// A renamed file is looked for among so many entries of its folder.
const MAX_SIBLINGS: usize = 20_000;
/// A file that is kept open keeps its mount busy, so it is closed this soon after its writer has closed it.
const CLOSING: Duration = Duration::from_millis(5);

/// The ways to find a file again.
#[derive(Clone)]
pub struct FileLocator {
    pub id: FileId,
    /// Its writer's descriptor, and the name that this gave.
    link: PathBuf,
    link_target: PathBuf,
    is_overlay: bool,
    path: Option<PathBuf>,
}

pub struct Pass {
    /// An empty range stands for the whole file.
    pub ranges: Vec<(FileLocator, Range<u64>)>,
    pub piece_bytes: u64,
    /// The last file stays open for the next pass. The first close of a file that has been truncated, anybody's,
    /// makes ext4, XFS and btrfs write all that it has dirty.
    pub keeps_open: bool,
}

#[derive(Default)]
pub struct Outcome {
    pub sent_bytes: u64,
    pub gone: Vec<FileId>,
}

/// Makes one pass at a time. Its thread ends after a pass that keeps nothing open.
#[derive(Default)]
pub struct Sender {
    passes: Option<SyncSender<Pass>>,
    outcomes: Option<Receiver<Outcome>>,
    is_busy: bool,
}

impl Sender {
    /// Until the outcome of its pass has been taken.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn take_outcome(&mut self) -> Outcome {
        let outcome = self.outcomes.as_ref().map_or(Err(TryRecvError::Disconnected), Receiver::try_recv);
        self.is_busy &= matches!(outcome, Err(TryRecvError::Empty));
        outcome.unwrap_or_default()
    }

    /// It must not be busy.
    pub fn start(&mut self, pass: Pass) {
        if pass.ranges.is_empty() {
            return self.close();
        }
        let passes = self.passes.take().unwrap_or_else(|| {
            let ((passes, its_passes), (its_outcomes, outcomes)) =
                (mpsc::sync_channel(1), mpsc::sync_channel(1));
            let thread = std::thread::Builder::new().name("write-out".into());
            self.outcomes = thread.spawn(move || work(&its_passes, &its_outcomes)).ok().map(|_| outcomes);
            passes
        });
        let keeps_open = pass.keeps_open;
        self.is_busy = passes.try_send(pass).is_ok();
        self.passes = (keeps_open && self.is_busy).then_some(passes);
    }

    /// Closes the file that it has kept open.
    pub fn close(&mut self) {
        self.passes = None;
    }
}

struct Opened {
    file: File,
    locator: FileLocator,
}

impl Opened {
    fn is_still_written(&self) -> bool {
        fs::read_link(&self.locator.link).is_ok_and(|target| target == self.locator.link_target)
    }
}

fn work(passes: &Receiver<Pass>, outcomes: &SyncSender<Outcome>) {
    // Pieces that wait for a CPU would drag a pass out, and others wait for the disk all through it.
    crate::wake_promptly(0);
    let mut opened = None::<Opened>;
    loop {
        let next =
            if opened.is_some() { passes.recv_timeout(CLOSING) } else { passes.recv().map_err(Into::into) };
        let outcome = match next {
            Ok(pass) => Some(send(pass, &mut opened)),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        opened.take_if(|it| !it.is_still_written());
        outcome.into_iter().for_each(|outcome| drop(outcomes.try_send(outcome)));
    }
}

fn send(pass: Pass, opened: &mut Option<Opened>) -> Outcome {
    let mut outcome = Outcome::default();
    for (locator, range) in pass.ranges {
        if opened.as_ref().is_none_or(|it| it.locator.id != locator.id) {
            let Some(handle) = locator.find() else {
                outcome.gone.push(locator.id);
                continue;
            };
            *opened = reopen(&handle, OFlags::empty()).ok().map(|file| Opened { file, locator });
        }
        if opened.as_ref().is_some_and(|it| start_writing(&it.file, &range, pass.piece_bytes).is_ok()) {
            outcome.sent_bytes += range.end - range.start;
        }
    }
    opened.take_if(|_| !pass.keeps_open);
    outcome
}

impl FileLocator {
    pub fn of(file: &OpenFile) -> FileLocator {
        FileLocator {
            id: file.id,
            link: file.link.clone(),
            link_target: file.path.clone(),
            is_overlay: file.filesystem.as_ref().is_some_and(|it| it.is_overlay()),
            path: file.filesystem.as_ref().map_or(Some(file.path.clone()), |it| it.our_path(&file.path)),
        }
    }

    /// A handle that does not open the file: the descriptor or name may by now stand for anything.
    fn find(&self) -> Option<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let by_link =
            (!self.is_overlay).then(|| rustix::fs::open(&self.link, flags, Mode::empty()).ok()).flatten();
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
    let path = iofair_disk::descriptor_path(handle);
    let flags = flags | OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

fn start_writing(file: &File, range: &Range<u64>, piece_bytes: u64) -> io::Result<()> {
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
