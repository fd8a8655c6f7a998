//! A [`Holder`] in a process of its own, which carries on when the daemon is stopped, stuck or killed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use serde::Serialize;

use super::{Hold, Holder, Order, Refusal};

const MAX_MESSAGE_BYTES: usize = 64 << 10;
/// With so many threads in an order, and orders in a message, it stays under that size.
const TARGETS_PER_ORDER: usize = 12;
const ORDERS_PER_MESSAGE: usize = 32;
const RESTART_PAUSE: Duration = Duration::from_secs(1);
/// It outlives this only to finish a tenant's call.
const EXIT_PATIENCE: Duration = Duration::from_millis(200);

/// The process starts with the first order, and again if it dies.
pub struct Remote {
    command: Command,
    running: Option<(OwnedFd, Child)>,
    started_at: Option<Instant>,
}

impl Remote {
    /// `command` must call [`serve`].
    pub fn new(mut command: Command) -> Remote {
        // A terminal's signals are for the daemon.
        command.stdout(Stdio::null()).current_dir("/").process_group(0);
        Remote { command, running: None, started_at: None }
    }

    pub fn pid(&self) -> Option<i32> {
        self.running.as_ref().map(|(_, child)| child.id() as i32)
    }

    /// Starts the process if it is not running, so that it is ready when it is needed.
    pub fn prepare(&mut self) {
        self.running.take_if(|(_, child)| !matches!(child.try_wait(), Ok(None)));
        if self.running.is_none() && self.started_at.is_none_or(|time| time.elapsed() > RESTART_PAUSE) {
            self.started_at = Some(Instant::now());
            let warn = |error: &io::Error| log::warn!("cannot start the process that holds tasks: {error}");
            self.running = self.start().inspect_err(warn).ok();
        }
    }

    fn start(&mut self) -> io::Result<(OwnedFd, Child)> {
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let child = self.command.stdin(theirs).spawn();
        self.command.stdin(Stdio::null());
        Ok((ours, child?))
    }
}

impl Hold for Remote {
    fn order(&mut self, orders: Vec<Order>) {
        if orders.is_empty() {
            return;
        }
        self.prepare();
        let Some((socket, _)) = &self.running else { return };
        let mut parts = Vec::new();
        for mut order in orders {
            while let Some(kept @ 1..) = order.targets.len().checked_sub(TARGETS_PER_ORDER) {
                parts.push(Order { targets: order.targets.split_off(kept), grant_bytes: 0, ..order });
            }
            parts.push(order);
        }
        parts.chunks(ORDERS_PER_MESSAGE).for_each(|orders| send(socket.as_fd(), &orders));
    }

    fn refusals(&mut self) -> Vec<Refusal> {
        let Some((socket, _)) = &self.running else { return Vec::new() };
        let mut buffer = [0; 256];
        let receive = || {
            let (length, _) = rustix::net::recv(socket, &mut buffer, RecvFlags::DONTWAIT).ok()?;
            serde_json::from_slice(&buffer[..length]).ok()
        };
        std::iter::from_fn(receive).collect()
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let Some((socket, mut child)) = self.running.take() else { return };
        drop(socket);
        let began = Instant::now();
        while matches!(child.try_wait(), Ok(None)) && began.elapsed() < EXIT_PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// A message that finds no room is dropped: a hold then ends early, or a refusal is repeated.
fn send(socket: BorrowedFd<'_>, message: &impl Serialize) {
    if let Ok(bytes) = serde_json::to_vec(message) {
        let _ = rustix::net::send(socket, &bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }
}

/// Carries out the orders that come on standard input, until that is closed.
pub fn serve() -> io::Result<()> {
    const REFUSALS_DUE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
    crate::wake_promptly(0);
    let (input, mut holder, mut buffer) = (io::stdin(), Holder::default(), vec![0; MAX_MESSAGE_BYTES]);
    let mut timeout = None;
    loop {
        let _ = rustix::event::poll(&mut [PollFd::new(&input, PollFlags::IN)], timeout);
        timeout = match rustix::net::recv(&input, &mut buffer[..], RecvFlags::DONTWAIT) {
            Ok((0, _)) | Err(Errno::CONNRESET) => return Ok(()),
            Ok((length, _)) => {
                holder.order(serde_json::from_slice(&buffer[..length])?);
                Some(&REFUSALS_DUE)
            }
            Err(Errno::AGAIN | Errno::INTR) => None,
            Err(error) => return Err(error.into()),
        };
        holder.refusals().iter().for_each(|refusal| send(input.as_fd(), refusal));
    }
}
