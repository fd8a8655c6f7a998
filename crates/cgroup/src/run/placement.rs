//! Finds a cgroup that holds a job and nothing else, without taking it out from under any limit.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::Access;

use crate::kernel::process::descendants;
use crate::kernel::{Hierarchy, Record, Version, children, has_word, is_root, processes, write_setting};

/// The files of the limits that a process would lose by leaving a v2 cgroup, and how each begins when it is unset.
const LIMITS: [(&str, &str); 7] = [
    ("memory.max", "max"),
    ("memory.high", "max"),
    ("memory.swap.max", "max"),
    ("cpu.max", "max"),
    ("cpuset.cpus", ""),
    ("io.max", ""),
    ("io.latency", ""),
];

pub struct Placement {
    pub version: Version,
    pub path: PathBuf,
    /// Where its processes came from, if that is another cgroup.
    pub home: Option<PathBuf>,
}

fn refuse<T>(why: String) -> io::Result<T> {
    Err(io::Error::other(why))
}

fn is_writable(cgroup: &Path) -> bool {
    rustix::fs::access(cgroup, Access::WRITE_OK).is_ok()
}

fn offers(cgroup: &Path, controller: &str) -> bool {
    has_word(&cgroup.join("cgroup.controllers"), controller)
}

fn has_limits(cgroup: &Path) -> bool {
    let is_set = |(file, unset): &(&str, &str)| {
        let text = std::fs::read_to_string(cgroup.join(file)).unwrap_or_default();
        text.split_whitespace().next().is_some_and(|word| word != *unset)
    };
    LIMITS.iter().any(is_set)
}

/// Why a v2 cgroup cannot give the I/O controller to a child, even once `ours` have moved aside.
fn obstacle(home: &Path, ours: &[i32]) -> Option<&'static str> {
    if !is_writable(home) {
        Some("this user cannot make a cgroup in it")
    } else if !offers(home, "io") {
        Some("it has no I/O controller")
    } else if !is_root(home) && processes(home).iter().any(|pid| !ours.contains(pid)) {
        Some("other processes are in it")
    } else {
        None
    }
}

/// The kernel charges write-back to a cgroup only if it has the memory controller too.
pub fn enable_below(record: &mut Record, cgroup: &Path) -> io::Result<()> {
    record.enable(cgroup, "io")?;
    if offers(cgroup, "memory") { record.enable(cgroup, "memory") } else { Ok(()) }
}

impl Placement {
    /// A new child of this process's cgroup, for a command that has yet to start. `ours` are iofair's processes.
    pub fn for_command(record: &mut Record, name: &str, ours: &[i32]) -> io::Result<Placement> {
        let Hierarchy { root: home, version } = Hierarchy::own()?;
        if version == Version::V2 {
            if let Some(why) = obstacle(&home, ours) {
                return refuse(format!("no limits can be set below {}, as {why}", home.display()));
            } else if !is_root(&home) {
                record.move_aside(&home.join(format!("{name}-self")), &processes(&home))?;
            }
            enable_below(record, &home)?;
        }
        let path = home.join(name);
        record.create_cgroup(&path, &home)?;
        Ok(Placement { version, path, home: Some(home) })
    }

    /// For a running process and its descendants but `ours`: their own cgroup if they are alone in it, or else a
    /// new one, which [`Placement::gather`] moves them to.
    pub fn for_process(record: &mut Record, name: &str, pid: i32, ours: &[i32]) -> io::Result<Placement> {
        let Hierarchy { root: home, version } = Hierarchy::of(pid)?;
        let family: Vec<_> = descendants(pid).into_iter().filter(|pid| !ours.contains(pid)).collect();
        let cgroup_of = |pid: &i32| Hierarchy::of(*pid).ok().map(|it| it.root);
        if family.iter().filter_map(cgroup_of).any(|cgroup| cgroup != home) {
            return refuse("its descendants are in other cgroups".into());
        }
        let is_flat = version == Version::V1 || is_root(&home);
        let is_alone =
            !is_flat && children(&home).is_empty() && processes(&home).iter().all(|pid| family.contains(pid));
        // A service's processes must stay where systemd finds them when it stops the service.
        let is_service = home.extension().is_some_and(|kind| kind == "service");
        if !is_flat && !is_alone && (is_service || has_limits(&home)) {
            return refuse(format!("it shares {} with other processes, and must stay there", home.display()));
        }
        let parent = if is_flat { &home } else { home.parent().unwrap_or(&home) };
        if version == Version::V2 {
            let above: Vec<_> =
                parent.ancestors().take_while(|it| it.join("cgroup.procs").exists()).collect();
            above.into_iter().rev().try_for_each(|cgroup| enable_below(record, cgroup))?;
        }
        if is_alone {
            return Ok(Placement { version, path: home, home: None });
        }
        let path = parent.join(name);
        record.create_cgroup(&path, &home)?;
        Ok(Placement { version, path, home: Some(home) })
    }

    pub fn gather(&self, pid: i32, ours: &[i32]) -> io::Result<()> {
        let Some(home) = &self.home else { return Ok(()) };
        let procs_file = self.path.join("cgroup.procs");
        write_setting(&procs_file, &pid.to_string())?;
        // Parents go first, but one may fork while it is being moved.
        for _ in 0..3 {
            let left = std::collections::BTreeSet::from_iter(processes(home));
            for pid in descendants(pid).into_iter().filter(|pid| left.contains(pid) && !ours.contains(pid)) {
                let _ = write_setting(&procs_file, &pid.to_string());
            }
        }
        Ok(())
    }
}

/// The start of a command line that runs a program in a new scope of systemd's, if this process needs one to set
/// limits on cgroup v2, and would leave no limit behind.
pub fn scope_command() -> Option<Command> {
    let (pid, user) = (std::process::id(), rustix::process::geteuid());
    let home = Hierarchy::own().ok().filter(|own| own.version == Version::V2)?.root;
    obstacle(&home, &[pid as i32]).filter(|_| Path::new("/run/systemd/system").is_dir())?;
    let mut line: Vec<_> = home.ancestors().take_while(|it| it.join("cgroup.procs").exists()).collect();
    line.reverse();
    let mut command = Command::new("systemd-run");
    command.args(["--scope", "--quiet", "--collect", "--no-ask-password", "--property=Delegate=yes"]);
    command.arg(format!("--unit=iofair-{pid}.scope"));
    let destination = if user.is_root() {
        let slices =
            line.iter().skip(1).take_while(|it| it.extension().is_some_and(|kind| kind == "slice")).count();
        let name = |cgroup: &Path| Some(cgroup.file_name()?.to_str()?.to_owned());
        let slice = if slices == 0 { "-.slice".into() } else { name(line[slices])? };
        command.arg(format!("--slice={slice}"));
        // Whoever stops the caller's unit means the command too.
        let unit = line
            .get(slices + 1)
            .and_then(|it| name(it))
            .filter(|it| it.ends_with(".scope") || it.ends_with(".service"));
        command.args(unit.map(|unit| format!("--property=PartOf={unit}")));
        line[slices].to_owned()
    } else {
        let user = user.as_raw();
        let manager = line.first()?.join(format!("user.slice/user-{user}.slice/user@{user}.service"));
        // A job of a system service must not come to depend on a login.
        let is_login = manager.parent().is_some_and(|slice| home.starts_with(slice));
        command.arg("--user");
        Some(manager.join("app.slice")).filter(|_| is_login && offers(&manager, "io"))?
    };
    if let Some(limited) = line.iter().find(|it| !destination.starts_with(it) && has_limits(it)) {
        log::debug!("asking for no scope, which would lie outside the limits of {}", limited.display());
        return None;
    }
    command.arg("--");
    Some(command)
}
