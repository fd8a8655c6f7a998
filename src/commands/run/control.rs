//! A job's control socket, on which it is the one group of a policy.

use std::path::Path;
use std::time::Instant;

use anyhow::bail;
use iofair::Usage;
use iofair::control::{Reply, Request, Server};
use iofair::os::socket::SocketFile;
use iofair::policy::{Change, Mode, Policy, Source};
use iofair::status::{Group, JSON_VERSION, Status};
use iofair_cgroup::run::Job;
use iofair_disk::Device;
use rustix::event::{PollFd, PollFlags};

use super::{beyond_a_job, check_counters};

const GROUP: &str = "job";

pub struct Control {
    socket: SocketFile,
    server: Server,
    started: Instant,
    /// Those of `--disk`.
    disks: Vec<Device>,
}

impl Control {
    pub fn bind(path: &Path, disks: Vec<Device>) -> anyhow::Result<Control> {
        let path = std::path::absolute(path)?;
        iofair::os::socket::holds_socket(&path).map_err(|error| Usage(format!("--control: {error:#}")))?;
        let socket = SocketFile::bind(&path)?;
        socket.listener().set_nonblocking(true)?;
        Ok(Control { socket, server: Server::default(), started: Instant::now(), disks })
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.server.interests().chain([PollFd::new(self.socket.listener(), PollFlags::IN)])
    }

    /// Returns whether the job's settings have changed.
    pub fn serve(&mut self, job: &mut Job) -> bool {
        let before = job.settings();
        self.server.accept(self.socket.listener());
        self.server.serve(|request, _| {
            let warnings = match request {
                Request::Stat => return Some(Reply::Status(status(job, self.started))),
                Request::Set { group, assignments, save: false } => {
                    set(job, &self.disks, &group, &assignments)
                }
                Request::Set { .. } => {
                    Err(Usage("a job has no policy file to save to; leave --save out".into()).into())
                }
                Request::Reload => {
                    Err(Usage("a job has no policy file to reload; change it with iofair set".into()).into())
                }
                Request::Restart => Err(Usage("a job is no daemon, and cannot be restarted".into()).into()),
                Request::ListVolumes | Request::Volume { .. } => {
                    Err(Usage("a job has no volumes; name a daemon's control socket".into()).into())
                }
                Request::Trace(_) | Request::TraceWithDecisions(_) => Err(Usage(
                    "a job's I/O does not pass through iofair, and cannot be traced; use iofair stat".into(),
                )
                .into()),
            };
            Some(warnings.map_or_else(Reply::from, |warnings| Reply::Done { warnings }))
        });
        job.settings() != before
    }
}

fn status(job: &Job, started: Instant) -> Status {
    let uptime_seconds = started.elapsed().as_secs_f64();
    let mut status = Status { version: JSON_VERSION, uptime_seconds, ..Status::default() };
    status.groups.insert(GROUP.into(), Group { settings: (&job.settings()).into(), ..Group::default() });
    status.add_cgroups(job.report(GROUP), job.mechanism());
    status
}

fn set(job: &mut Job, disks: &[Device], group: &str, assignments: &[String]) -> anyhow::Result<Vec<String>> {
    let mut policy = Policy::parse(&Source::new(Path::new(GROUP), format!("[group.{GROUP}]"))?)?;
    policy.groups.values_mut().for_each(|group| group.settings = job.settings());
    let mut warnings = Vec::new();
    let changed = Change::parse(group, assignments)?.applied(&policy, &mut warnings)?;
    if changed.mode_of(GROUP) == Mode::Watch {
        bail!(Usage("a job cannot be watched; lift its cap with max=unlimited".into()));
    }
    let settings = changed.groups[GROUP].settings;
    if let Some(why) = beyond_a_job(&settings) {
        bail!(Usage(why));
    }
    warnings.extend(check_counters(&settings, disks)?);
    job.set(settings);
    Ok(warnings)
}
