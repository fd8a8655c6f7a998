//! `iofair agent`: the daemon's process that governs cgroups. It is not for users.

pub mod heartbeat;

use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use iofair::os::runtime;
use iofair::policy::match_settings;
use iofair_cgroup::govern::{Claims, Governor, Report, Rules};
use iofair_link::Passed;
use serde::{Deserialize, Serialize};

use crate::daemon::{hold, privileges, process};

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The first. The agent keeps the daemon's control socket open until it has restored the kernel's settings,
    /// so that the next daemon waits for that.
    Start {
        control_socket: Passed,
        claims: Claims,
        heartbeat: Passed<UnixStream>,
    },
    /// Before rules that may name other cgroups are applied.
    Claim(Rules),
    Apply(Rules),
    Report,
    Stop,
}

/// One for each order.
#[derive(Serialize, Deserialize)]
pub enum News {
    Done,
    Failed(String),
    Refused(String),
    Report(Report),
}

pub fn run() -> anyhow::Result<ExitCode> {
    let link = process::begin(c"iofair-agent", privileges::AGENT, false)?;
    // Whatever stops or kills the supervisor's process group must leave this one to lift the limits.
    let _ = rustix::process::setsid();
    let Order::Start { control_socket, claims, heartbeat: Passed(stream) } = link.receive()? else {
        anyhow::bail!("the agent was not told to start")
    };
    let health = heartbeat::start(stream)?;
    let governor = match Governor::start(&runtime::records(), claims, hold::command(), health, match_settings)
    {
        Ok(governor) => governor,
        Err(error) => return Ok(link.send(&News::Failed(error.to_string())).map(|()| ExitCode::FAILURE)?),
    };
    let mut news = News::Done;
    while link.send(&news).is_ok() {
        news = match link.receive() {
            Ok(Order::Apply(rules)) => {
                governor.apply(rules);
                News::Done
            }
            Ok(Order::Claim(rules)) => governor.claim(rules).map_or_else(News::Refused, |()| News::Done),
            Ok(Order::Report) => News::Report(governor.report()),
            Ok(Order::Start { .. } | Order::Stop) | Err(_) => break,
        };
    }
    drop((governor, control_socket));
    // A test read on a hung disk may keep the process for longer.
    let _ = link.send(&News::Done);
    Ok(ExitCode::SUCCESS)
}
