//! What the front and the pacer say to each other, a line of JSON at a time. The link closes when either ends.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use iofair_cgroup::run::Summary;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Args;
use super::inheritance::Inheritance;

const SEND_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub enum Request {
    Start(Box<Setup>),
    /// The job has been told to end by this signal.
    End(i32),
}

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub args: Args,
    pub front: i32,
    pub inheritance: Inheritance,
    /// `systemd-run` sets this variable, which the command must find as it was.
    pub invocation_id: Option<OsString>,
}

#[derive(Serialize, Deserialize)]
pub enum News {
    /// The pacer runs.
    Hello,
    /// The command runs, with this process number.
    Started(i32),
    Failed {
        message: String,
        status: u8,
    },
    /// The command has been stopped by this signal.
    Stopped(i32),
    /// It has ended with this wait status.
    Ended(i32),
    Done(Summary),
}

pub struct Link {
    stream: BufReader<UnixStream>,
    line: Vec<u8>,
    pub is_closed: bool,
}

impl Link {
    pub fn new(stream: UnixStream) -> io::Result<Link> {
        stream.set_write_timeout(Some(SEND_PATIENCE))?;
        stream.set_nonblocking(true)?;
        Ok(Link { stream: BufReader::new(stream), line: Vec::new(), is_closed: false })
    }

    /// If the other has gone, [`Link::receive`] will show that.
    pub fn send(&self, message: &impl Serialize) {
        let (mut stream, line) =
            (self.stream.get_ref(), serde_json::to_string(message).unwrap_or_default() + "\n");
        let _ = stream.set_nonblocking(false).and_then(|()| stream.write_all(line.as_bytes()));
        let _ = stream.set_nonblocking(true);
    }

    /// Does not wait.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        match self.stream.read_until(b'\n', &mut self.line) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            _ => {
                let message = serde_json::from_slice(&std::mem::take(&mut self.line)).ok();
                self.is_closed = message.is_none();
                message
            }
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.get_ref().as_fd()
    }
}

/// Lets go of what the command has inherited through this process, from standard input to `last_stream`, and
/// any further descriptors. The other end of a pipe must learn when the command closes it.
pub fn close_inherited(last_stream: i32) {
    let Ok(null) = File::options().read(true).write(true).open("/dev/null") else { return };
    let names = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.file_name());
    let descriptors: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for descriptor in descriptors.into_iter().filter(|it| *it <= last_stream || *it > libc::STDERR_FILENO) {
        // SAFETY: the calls take no memory. Every descriptor that a value of ours owns is closed on exec, so
        // the others have no owner here, and each stays open.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFD) == 0 {
                libc::dup2(null.as_raw_fd(), descriptor);
            }
        }
    }
}
