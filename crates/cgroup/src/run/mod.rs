//! Runs one command under caps, a watermark or idle priority, with no daemon.

mod enclosure;
mod grace;
mod job;
mod meter;
mod neighbours;
mod signals;
mod supervisor;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use iofair_disk::{Device, DeviceNumber, Topology};
use iofair_sched::GroupSettings;

use self::enclosure::Enclosure;
use self::meter::Meter;
use self::signals::Signals;
use self::supervisor::Supervisor;
use crate::kernel::{Version, covered_disks};
use crate::traffic::Bound;

pub struct Options {
    pub settings: GroupSettings,
    /// From [`covered_disks`]. Empty for every disk.
    pub disks: Vec<Device>,
    /// The folder for the record of changed settings.
    pub records: PathBuf,
}

#[derive(Debug, Default)]
pub struct Summary {
    pub status: ExitStatus,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// Time during which tasks were held, or ahead of a kernel limit.
    pub held: Duration,
    /// Estimates of the data not yet on the disk: when the command ended, and now.
    pub dirty_bytes_at_exit: u64,
    pub dirty_bytes: u64,
    /// `None` if tasks were held without a cgroup.
    pub cgroup: Option<Version>,
}

#[derive(Debug)]
pub enum Error {
    /// The command could not be executed.
    Start(io::Error),
    Setup(io::Error),
}

/// Runs a command to its end. It takes over this process's signals, children, input and output, so the
/// caller must have no other threads or children.
pub fn run(mut command: Command, options: &Options) -> Result<Summary, Error> {
    let signals = Signals::take();
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
        .map_err(|it| Error::Setup(it.into()))?;
    let is_chosen = !options.disks.is_empty();
    let all = || covered_disks(&Topology::system(), &[]).unwrap_or_default();
    let devices = if is_chosen { options.disks.clone() } else { all() };
    let enclosure = Enclosure::create(&options.records, &devices).inspect_err(|why| {
        log::debug!("holding tasks only: {why}");
        if Bound::all(&options.settings.max).iter().any(|bound| !bound.is_bytes()) {
            log::warn!("requests are estimated from read and write calls, because {why}");
        }
    });
    let door = enclosure.as_ref().ok().map(Enclosure::door).transpose().map_err(Error::Setup)?;
    let only: Vec<DeviceNumber> = options.disks.iter().map(|device| device.number).collect();
    let meter = Meter::new(only).map_err(Error::Setup)?;
    let mut supervisor = Supervisor::new(&options.settings, &devices, meter, enclosure.ok(), signals);
    let watcher = std::process::id() as i32;
    // SAFETY: between fork and exec the closure only makes system calls, on a descriptor that it owns.
    unsafe {
        command.pre_exec(move || {
            // From here it is in force before the command runs, and is not inherited by it.
            crate::wake_promptly(watcher);
            signals.give_back();
            door.as_ref().map_or(Ok(()), |mut door| door.write_all(b"0"))
        });
    }
    supervisor.prepare();
    let child = command.spawn().map_err(Error::Start)?;
    close_streams();
    crate::allow_many_files();
    Ok(supervisor.supervise(child.id() as i32))
}

/// The other end of a pipe must learn when the command closes its input or output.
fn close_streams() {
    let Ok(null) = File::options().read(true).write(true).open("/dev/null") else { return };
    for stream in [libc::STDIN_FILENO, libc::STDOUT_FILENO] {
        // SAFETY: the call takes no memory, and both descriptors stay open.
        unsafe { libc::dup2(null.as_raw_fd(), stream) };
    }
}

/// If a signal ended the command, ends this process by the same one, which a shell can tell from any
/// exit status. Otherwise returns the status.
pub fn pass_on(status: ExitStatus) -> u8 {
    if let Some(signal) = status.signal() {
        // A core dump of ours would overwrite the command's.
        let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
        signals::mirror(signal);
    }
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
