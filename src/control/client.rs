//! A command's end of the control socket.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};

use super::trace::Filter;
use super::volumes::Listing;
use super::{LONGEST_REPLY_BYTES, Reply, Request, decode, encode};
use crate::Usage;
use crate::os::{runtime, socket};
use crate::status::Status;

const STAT_PATIENCE: Duration = Duration::from_secs(10);
/// A reload waits for removed volumes to be flushed.
const CHANGE_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
#[error(
    "no daemon is running at {0:?}; start one with iofair serve, run this as the daemon's user, or name its \
     socket with --control"
)]
pub struct NoDaemon(PathBuf);

// The flag of every command that talks to the daemon. A doc comment here would become their help text.
#[derive(clap::Args)]
pub struct Control {
    /// The daemon's control socket [default: /run/iofair/control.sock, or that of this user's daemon]
    #[arg(long, value_name = "PATH", global = true)]
    control: Option<PathBuf>,
}

impl Control {
    /// Whether the user has said where the daemon is.
    pub fn is_named(&self) -> bool {
        self.control.is_some()
    }

    pub fn status(&self) -> anyhow::Result<Status> {
        match self.ask(&Request::Stat, STAT_PATIENCE)?.0 {
            Reply::Status(status) => Ok(status),
            _ => bail!("the daemon's reply holds no figures"),
        }
    }

    /// Has the daemon make a change, and logs its warnings.
    pub fn change(&self, request: &Request) -> anyhow::Result<()> {
        self.try_change(request).map(|warnings| warnings.iter().for_each(|warning| log::warn!("{warning}")))
    }

    /// Has the daemon make a change, and returns its warnings.
    pub fn try_change(&self, request: &Request) -> anyhow::Result<Vec<String>> {
        confirmed(self.ask(request, CHANGE_PATIENCE)?.0)
    }

    /// Has the daemon list or change volumes, and logs its warnings.
    pub fn volumes(&self, request: &Request) -> anyhow::Result<Listing> {
        let patience = if matches!(request, Request::ListVolumes) { STAT_PATIENCE } else { CHANGE_PATIENCE };
        let Reply::Volumes { listing, warnings } = self.ask(request, patience)?.0 else {
            bail!("the daemon's reply holds no volumes");
        };
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(listing)
    }

    /// The lines of a [`trace`](super::trace), which has begun when this returns.
    pub fn trace(&self, filter: Filter, with_decisions: bool) -> anyhow::Result<BufReader<UnixStream>> {
        let request =
            if with_decisions { Request::TraceWithDecisions(filter) } else { Request::Trace(filter) };
        let (reply, lines) = self.ask(&request, STAT_PATIENCE)?;
        confirmed(reply)?.iter().for_each(|warning| log::warn!("{warning}"));
        lines.get_ref().set_read_timeout(None)?;
        Ok(lines)
    }

    fn ask(&self, request: &Request, patience: Duration) -> anyhow::Result<(Reply, BufReader<UnixStream>)> {
        let path = self.control.clone().map_or_else(runtime::find_control_socket, Ok)?;
        let mut stream = socket::connect(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => NoDaemon(path.clone()).into(),
            ErrorKind::PermissionDenied => {
                anyhow!("permission denied for {path:?}; run this as the daemon's user")
            }
            _ => anyhow!("cannot reach the daemon at {path:?}: {error}"),
        })?;
        stream.set_read_timeout(Some(patience))?;
        stream.set_write_timeout(Some(patience))?;
        // A daemon that refuses early stops reading, but has left its reason to be read.
        let _ = stream.write_all(&encode(request)?);
        let mut line = Vec::new();
        let mut lines = BufReader::with_capacity(64 << 10, stream);
        let read = (&mut lines).take(LONGEST_REPLY_BYTES).read_until(b'\n', &mut line);
        if line.starts_with(b"NBDMAGIC") {
            bail!("{path:?} is an NBD socket; name the daemon's control socket");
        }
        if read.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            bail!("the daemon at {path:?} has not answered in {} s, and may still act", patience.as_secs());
        }
        if !line.ends_with(b"\n") {
            bail!("the daemon at {path:?} hung up without an answer; see its log");
        }
        match decode(&line).with_context(|| format!("cannot read the reply from {path:?}"))? {
            Reply::Refused { message, wrong_usage: true } => Err(Usage(message).into()),
            Reply::Refused { message, .. } => Err(anyhow::Error::msg(message)),
            reply => Ok((reply, lines)),
        }
    }
}

fn confirmed(reply: Reply) -> anyhow::Result<Vec<String>> {
    match reply {
        Reply::Done { warnings } => Ok(warnings),
        _ => bail!("the daemon's reply does not confirm the request"),
    }
}
