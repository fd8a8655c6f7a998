//! What kind of thing each system call is, to somebody who interrupts and holds its caller.

use std::fs;
use std::io;

use serde::{Deserialize, Serialize};

/// The numbers of x86-64, which is the only processor on which threads are held.
pub mod number {
    pub const READ: u64 = 0;
    pub const WRITE: u64 = 1;
    pub const CLOSE: u64 = 3;
    pub const PREAD: u64 = 17;
    pub const PWRITE: u64 = 18;
    pub const READV: u64 = 19;
    pub const WRITEV: u64 = 20;
    pub const SENDFILE: u64 = 40;
    pub const SENDTO: u64 = 44;
    pub const RECVFROM: u64 = 45;
    pub const SENDMSG: u64 = 46;
    pub const RECVMSG: u64 = 47;
    pub const IO_GETEVENTS: u64 = 208;
    pub const SPLICE: u64 = 275;
    pub const PREADV: u64 = 295;
    pub const PWRITEV: u64 = 296;
    pub const RECVMMSG: u64 = 299;
    pub const SENDMMSG: u64 = 307;
    pub const GETRANDOM: u64 = 318;
    pub const COPY_FILE_RANGE: u64 = 326;
    pub const PREADV2: u64 = 327;
    pub const PWRITEV2: u64 = 328;
    pub const IO_PGETEVENTS: u64 = 333;
    pub const IO_URING_ENTER: u64 = 426;
}
use number::*;

/// open, stat, lstat, access, readlink, getdents, getdents64, readahead, fadvise, openat, newfstatat, readlinkat,
/// faccessat, statx, openat2.
const LOOKUPS: [u64; 15] = [2, 4, 6, 21, 89, 78, 217, 187, 221, 257, 262, 267, 269, 332, 437];
/// msync, fsync, fdatasync, truncate, ftruncate, rename, mkdir, rmdir, creat, link, unlink, symlink, chmod,
/// fchmod, chown, fchown, lchown, sync, three setxattr, mkdirat, mknodat, fchownat, unlinkat, renameat, linkat,
/// symlinkat, fchmodat, sync_file_range, utimensat, fallocate, syncfs, renameat2.
const CHANGES: [u64; 34] = [
    26, 74, 75, 76, 77, 82, 83, 84, 85, 86, 87, 88, 90, 91, 92, 93, 94, 162, 188, 189, 190, 258, 259, 260,
    263, 264, 265, 266, 268, 277, 280, 285, 306, 316,
];
/// io_submit, and the calls that wait for it.
const QUEUES: [u64; 4] = [209, IO_GETEVENTS, IO_PGETEVENTS, IO_URING_ENTER];
/// fork, vfork, wait4, waitid.
const CHILDREN: [u64; 4] = [57, 58, 61, 247];
const CLONE: u64 = 56;
const PRCTL: u64 = 157;
/// poll, select, pause, nanosleep, accept, semop, msgrcv, fcntl, flock, sigtimedwait, sigsuspend, futex,
/// restart_syscall, semtimedop, clock_nanosleep, epoll_wait, pselect, ppoll, epoll_pwait, accept4, clone3,
/// epoll_pwait2.
const WAITS: [u64; 22] =
    [7, 23, 34, 35, 43, 65, 70, 72, 73, 128, 130, 202, 219, 220, 230, 232, 270, 271, 281, 288, 435, 441];
/// An ioctl may be cut in a way that only its driver knows, and an interrupted connect goes on by itself.
const FRAGILE: [u64; 2] = [16, 42];
/// execve and execveat drop set-user-ID rights under a tracer, and ptrace wants to be the only one.
const UNTRACEABLE: [u64; 3] = [59, 322, 101];
/// A guess at the I/O that a call leaves to a queue or a child.
const QUEUED_BYTES: u64 = 32 << 10;

/// Where a thread is held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Places {
    pub reads: bool,
    pub writes: bool,
    /// Where it starts or collects a child, whose I/O is over before it can be held itself.
    pub children: bool,
    /// Between calls, since it uses a mapped file.
    pub memory: bool,
}

impl Places {
    pub fn join(self, other: Places) -> Places {
        Places {
            reads: self.reads | other.reads,
            writes: self.writes | other.writes,
            children: self.children | other.children,
            memory: self.memory | other.memory,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    pub number: u64,
    pub arguments: [u64; 6],
}

impl Call {
    /// Whether it is one of the places, when `thread` makes it.
    pub fn is_at(&self, places: Places, thread: i32) -> bool {
        let is_file = |index: usize| descriptor_name(thread, self.arguments[index]).starts_with('/');
        let moves = |from, to| places.reads && is_file(from) || places.writes && is_file(to);
        match self.number {
            READ | PREAD | READV | PREADV | PREADV2 => places.reads && is_file(0),
            WRITE | PWRITE | WRITEV | PWRITEV | PWRITEV2 => places.writes && is_file(0),
            SENDFILE => moves(1, 0),
            SPLICE | COPY_FILE_RANGE => moves(0, 2),
            CLONE => places.children && self.arguments[0] & libc::CLONE_THREAD as u64 == 0,
            number if CHILDREN.contains(&number) => places.children,
            number if CHANGES.contains(&number) => places.writes,
            number if QUEUES.contains(&number) => places.reads || places.writes,
            number => places.reads && LOOKUPS.contains(&number),
        }
    }

    /// Whether it has done nothing for as long as it waits, so that it can simply be made again.
    pub fn only_waits(&self) -> bool {
        let takes_any = |flags: usize| self.arguments[flags] & libc::MSG_WAITALL as u64 == 0;
        match self.number {
            READ | READV => true,
            RECVFROM => takes_any(3),
            RECVMSG => takes_any(2),
            number => WAITS.contains(&number) || CHILDREN.contains(&number),
        }
    }

    pub fn is_fragile(&self) -> bool {
        FRAGILE.contains(&self.number) || self.shuns_tracers()
    }

    pub fn shuns_tracers(&self) -> bool {
        // A sanitizer or crash reporter starts a helper in one of these ways, which then attaches to it.
        UNTRACEABLE.contains(&self.number)
            || self.number == CLONE && self.arguments[0] & libc::CLONE_UNTRACED as u64 != 0
            || self.number == PRCTL && self.arguments[0] == libc::PR_SET_PTRACER as u64
    }

    /// About how many bytes it has cost, if it was made at one of the places and had this result.
    pub fn cost_bytes(&self, result: i64) -> u64 {
        match self.number {
            number if QUEUES.contains(&number) || number == CLONE || CHILDREN.contains(&number) => {
                QUEUED_BYTES
            }
            _ => u64::try_from(result).unwrap_or(0).max(rustix::param::page_size() as u64),
        }
    }
}

/// A path, or something like `pipe:[7]`. It does not touch the file.
pub fn descriptor_name(thread: i32, descriptor: u64) -> String {
    let link = fs::read_link(descriptor_path(thread, descriptor));
    link.map(|name| name.to_string_lossy().into_owned()).unwrap_or_default()
}

pub fn descriptor_path(thread: i32, descriptor: u64) -> String {
    format!("/proc/{thread}/fd/{}", descriptor as u32)
}

/// What a thread is doing, as far as that shows without disturbing it.
#[derive(Debug, PartialEq)]
pub enum Activity {
    /// In its own code or in any call.
    Running,
    /// It waits for a page.
    Faulting,
    Waiting(Call),
}

impl Activity {
    pub fn of(thread: i32) -> io::Result<Activity> {
        let text = fs::read_to_string(format!("/proc/{thread}/task/{thread}/syscall"))?;
        Ok(Activity::parse(&text))
    }

    fn parse(text: &str) -> Activity {
        let mut words = text.split_whitespace();
        match words.next().map(str::parse::<i64>) {
            Some(Ok(..0)) => Activity::Faulting,
            Some(Ok(number)) => {
                let mut next = |_| u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
                let arguments = std::array::from_fn(|index| next(index).unwrap_or(0));
                Activity::Waiting(Call { number: number as u64, arguments })
            }
            _ => Activity::Running,
        }
    }
}

/// Whether a thread waits in one of the places at this moment.
pub fn is_waiting_at(thread: i32, places: Places) -> bool {
    matches!(Activity::of(thread), Ok(Activity::Waiting(call)) if call.is_at(places, thread))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_write_is_a_place_only_if_it_goes_to_a_file() {
        let (file, (_reader, pipe)) = (tempfile::tempfile().unwrap(), io::pipe().unwrap());
        let is_at = |descriptor: i32, places| {
            let Activity::Waiting(call) =
                Activity::parse(&format!("1 {descriptor:#x} 0x10 0x5 0x0 0x0 0x0 0x1 0x2"))
            else {
                panic!()
            };
            call.is_at(places, std::process::id() as i32)
        };
        let writes = Places { writes: true, ..Places::default() };
        assert!(is_at(file.as_raw_fd(), writes));
        assert!(!is_at(pipe.as_raw_fd(), writes));
        assert!(!is_at(file.as_raw_fd(), Places { reads: true, ..Places::default() }));
        assert_eq!(["running", "-1 0x1 0x2"].map(Activity::parse), [Activity::Running, Activity::Faulting]);
    }
}
