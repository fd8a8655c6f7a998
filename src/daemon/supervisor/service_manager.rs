//! Tells a service manager, such as systemd, that the daemon is ready, alive or stopping.

use std::ffi::OsString;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};
use std::{env, io};

use iofair::text::printable;

/// A manager that does not read must not stop the daemon.
const SEND_PATIENCE: Duration = Duration::from_secs(1);

/// Does nothing where no manager listens.
pub struct ServiceManager {
    socket: Option<OsString>,
    /// The silence after which the manager takes the daemon for hung.
    watchdog: Option<Duration>,
    last_sign_of_life: Instant,
}

impl ServiceManager {
    pub fn from_environment() -> Self {
        let number = |name| env::var(name).ok().and_then(|text| text.parse::<u64>().ok());
        let is_for_us = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
        let socket = env::var_os("NOTIFY_SOCKET");
        let watchdog = number("WATCHDOG_USEC").filter(|micros| *micros > 0 && is_for_us && socket.is_some());
        Self { socket, watchdog: watchdog.map(Duration::from_micros), last_sign_of_life: Instant::now() }
    }

    pub fn ready(&self, status: &str) {
        self.send(&format!("READY=1\nSTATUS={}", printable(status)));
    }

    /// Until [`ready`](Self::ready).
    pub fn reloading(&self) {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        let micros = now.tv_sec * 1_000_000 + now.tv_nsec / 1000;
        self.send(&format!("RELOADING=1\nMONOTONIC_USEC={micros}"));
    }

    pub fn stopping(&self) {
        self.send("STOPPING=1");
    }

    pub fn time_to_next_sign_of_life(&self) -> Option<Duration> {
        self.watchdog.map(|silence| (silence / 3).saturating_sub(self.last_sign_of_life.elapsed()))
    }

    /// Gives a sign of life if one is due.
    pub fn show_life(&mut self) {
        if self.time_to_next_sign_of_life() == Some(Duration::ZERO) {
            self.last_sign_of_life = Instant::now();
            self.send("WATCHDOG=1");
        }
    }

    fn send(&self, message: &str) {
        let Some(name) = &self.socket else { return };
        let send = || -> io::Result<usize> {
            let address = match name.as_bytes().strip_prefix(b"@") {
                Some(name) => SocketAddr::from_abstract_name(name),
                None => SocketAddr::from_pathname(name),
            };
            let socket = UnixDatagram::unbound()?;
            socket.set_write_timeout(Some(SEND_PATIENCE))?;
            socket.send_to_addr(message.as_bytes(), &address?)
        };
        if let Err(error) = send() {
            log::warn!("cannot reach the service manager at {name:?}: {error}");
        }
    }
}
