//! `iofair hold`: the daemon's process that holds tasks. It is not for users.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub fn command() -> Command {
    let mut command = Command::new(crate::daemon::process::OWN_PROGRAM);
    command.arg0("iofair").arg("hold");
    command
}

pub fn run() -> anyhow::Result<ExitCode> {
    rustix::thread::set_name(c"iofair-hold")?;
    // A service manager signals all our processes, but this one must see its tenants' calls through. It ends
    // when the daemon does.
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Default::default())?;
    }
    iofair_cgroup::hold::serve()?;
    Ok(ExitCode::SUCCESS)
}
