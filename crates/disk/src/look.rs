//! Looks at many paths, so that a filesystem or device that hangs holds up only the paths on it.
//!
//! Each mount has a thread. A path that a link leads elsewhere moves to the thread of that place.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::Mount;

/// Further mounts share the threads.
const MAX_THREADS: usize = 256;
/// As in the kernel. The look itself then reports the loop.
const MAX_LINKS: usize = 40;

/// A path that waits for its look. The channels hold each at most once.
struct Lookup {
    index: usize,
    path: PathBuf,
    links: usize,
}

enum Progress<T> {
    Moved(Lookup),
    Done(usize, T),
}

struct MountThread {
    lookups: Sender<Lookup>,
    unfinished: usize,
    heard_at: Instant,
}

/// The threads of [`look_at`]. They end when their filesystems answer, and the process may be unable to end before.
pub type LookThreads = Vec<JoinHandle<()>>;

/// Returns what `look` gives for each path's index, or `None` where its mount's thread was silent for `patience`.
pub fn look_at<T: Send + 'static>(
    paths: Vec<PathBuf>,
    mounts: &[Mount],
    patience: Duration,
    look: impl Fn(usize) -> T + Send + Sync + 'static,
) -> std::io::Result<(Vec<Option<T>>, LookThreads)> {
    let (mut results, look): (Vec<_>, _) = (paths.iter().map(|_| None).collect(), Arc::new(look));
    let (mut numbers, mut threads, mut handles) = (BTreeMap::new(), Vec::<MountThread>::new(), Vec::new());
    let (report, reports) = channel();
    let lookup = |(index, path)| Lookup { index, path: std::path::absolute(&path).unwrap_or(path), links: 0 };
    let mut lookups: Vec<_> = paths.into_iter().enumerate().map(lookup).collect();
    loop {
        for lookup in lookups.drain(..) {
            let next = numbers.len() % MAX_THREADS;
            let number = *numbers.entry(place(&lookup.path, mounts)).or_insert(next);
            if number == threads.len() {
                let ((lookups, queue), report, look) = (channel(), report.clone(), Arc::clone(&look));
                let run =
                    move |lookup: Lookup| match follow(&lookup.path).filter(|_| lookup.links < MAX_LINKS) {
                        Some(path) => Progress::Moved(Lookup { path, links: lookup.links + 1, ..lookup }),
                        None => Progress::Done(lookup.index, look(lookup.index)),
                    };
                let work = move || _ = queue.iter().try_for_each(|lookup| report.send((number, run(lookup))));
                handles.push(thread::Builder::new().spawn(work)?);
                threads.push(MountThread { lookups, unfinished: 0, heard_at: Instant::now() });
            }
            let thread = &mut threads[number];
            if thread.unfinished == 0 {
                thread.heard_at = Instant::now();
            }
            thread.unfinished += 1;
            let _ = thread.lookups.send(lookup);
        }
        let latest =
            threads.iter().filter(|thread| thread.unfinished > 0).map(|thread| thread.heard_at).max();
        let next = latest.and_then(|at| reports.recv_timeout(patience.saturating_sub(at.elapsed())).ok());
        let Some((number, progress)) = next else { return Ok((results, handles)) };
        let thread = &mut threads[number];
        (thread.unfinished, thread.heard_at) = (thread.unfinished - 1, Instant::now());
        match progress {
            Progress::Moved(lookup) => lookups.push(lookup),
            Progress::Done(index, result) => results[index] = Some(result),
        }
    }
}

/// The mount or device that a look at the path could hang on, going by the mount table alone.
fn place(path: &Path, mounts: &[Mount]) -> PathBuf {
    match Mount::deepest(mounts, path) {
        // A loop device hangs with its file.
        Some(mount) if mount.point != Path::new("/dev") => mount.point.clone(),
        _ => path.to_owned(),
    }
}

/// The same path with its first link or `..` resolved, if it has one.
fn follow(path: &Path) -> Option<PathBuf> {
    let (mut walked, mut rest) = (PathBuf::new(), path.components());
    while let Some(part) = rest.next() {
        if part == Component::ParentDir {
            walked.pop();
            return Some(walked.join(rest));
        }
        if let Ok(target) = std::fs::read_link(walked.join(part)) {
            return Some(walked.join(target).components().chain(rest).collect());
        }
        walked.push(part);
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_to_a_silent_mount_does_not_hold_up_its_neighbours() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        std::os::unix::fs::symlink("silent/../silent/a", top.join("link")).unwrap();
        let mount =
            |point: &Path| Mount::parse(format!("1 1 0:1 / {} rw - a b c", point.display()).as_bytes());
        let mounts = [mount(&top).unwrap(), mount(&top.join("silent")).unwrap()];
        let paths = ["link", "a", "silent/b", "b"].map(|name| top.join(name));
        let look = |index| {
            if index % 2 == 0 {
                thread::sleep(Duration::MAX);
            }
            index
        };
        let (results, _) = look_at(paths.into(), &mounts, Duration::from_secs(1), look).unwrap();
        assert_eq!(results, [None, Some(1), None, Some(3)]);
    }
}
