//! The socket that VMs connect to, and how they wait while their volume is not served.
//!
//! A VM must not get a connection until it can be answered. QEMU waits for the first reply in its main loop,
//! which freezes the guest. A hang-up is worse: some versions of QEMU and Cloud Hypervisor never try again
//! after a failed handshake. So the backlog is kept full meanwhile. A VM then waits in `connect`, on a thread
//! of its own, and if the daemon ends first it is refused and tries again.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, listen, socket_with};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

#[derive(Debug)]
pub struct VmSocket {
    listener: UnixListener,
    /// An `O_PATH` handle, which leads to this socket whatever becomes of its path.
    file: File,
}

impl VmSocket {
    /// VMs wait until a disk serves it. Make it before any can know the path of `file`.
    pub fn new(listener: UnixListener, file: File) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let socket = Self { listener, file };
        socket.pause();
        Ok(socket)
    }

    /// Lasts until somebody accepts from it.
    pub(crate) fn pause(&self) {
        if let Err(error) = self.fill_backlog() {
            log::warn!("a VM that connects now may freeze until it is served: {error}");
        }
    }

    pub(super) fn resume(&self) -> io::Result<()> {
        Ok(listen(&self.listener, BACKLOG)?)
    }

    pub(super) fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.listener.accept()?.0)
    }

    /// A backlog of 0 has room for one connection, which stays in it although its client has left.
    fn fill_backlog(&self) -> Result<(), Errno> {
        listen(&self.listener, 0)?;
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let client = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        match connect(client, &SocketAddrUnix::new(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?) {
            Err(Errno::AGAIN) => Ok(()),
            outcome => outcome,
        }
    }
}

impl AsFd for VmSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

/// As the connection that filled the backlog has.
pub(super) fn has_left(client: impl AsFd) -> bool {
    let mut polled = [PollFd::new(&client, PollFlags::empty())];
    poll(&mut polled, Some(&Timespec::default())).is_ok() && polled[0].revents().contains(PollFlags::HUP)
}
