//! `iofair volume`: lists the running daemon's volumes, or changes one.

mod attach;
mod list;

use std::process::ExitCode;
use std::time::Duration;

use iofair::Usage;
use iofair::control::volumes::{Action, Listing, Migration};
use iofair::control::{Control, Request};
use iofair::policy::Addition;
use iofair::text::{print, print_json};
use iofair::units::{parse_size, parse_time, show_size, show_time};

/// For the other side of a move to come.
const ARRIVAL_TIME: Duration = Duration::from_secs(600);
/// For the daemon that a volume comes from to be started again, if it has crashed. Its VM may still need the image.
const RETURN_TIME: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON value
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each volume's size, format, state, clients and address
    List,
    /// Serve a new volume, save it in the policy's include folder, and print how to attach it
    #[command(after_help = "\
Volume keys: path, format, size, offset, group, disk, read-only, exclusive, cache, vhost-user, ublk,
  allow-certificates, allow-users
Keys for its own group: those of iofair set

Examples:
  iofair volume add db path=/var/lib/vms/db.raw size=20GiB weight=300
  iofair volume add web path=web.qcow2 format=qcow2 vhost-user=/run/iofair/web.sock
  iofair volume add ci path=ci.raw size=5GiB group=batch/ci max=50MB/s")]
    Add {
        /// The name of its NBD export
        name: String,
        /// A key of the policy file and its value; path is required
        #[arg(value_name = "KEY=VALUE", required = true)]
        assignments: Vec<String>,
        /// Another daemon has the image, and has been told `volume migrate NAME --outgoing`
        #[arg(long)]
        incoming: bool,
    },
    /// Stop serving a volume or a snapshot; never deletes an image
    Remove {
        /// The volume or snapshot
        name: String,
        /// Disconnect its clients, and remove its snapshots
        #[arg(long)]
        force: bool,
    },
    /// Grow a volume
    Resize {
        /// The volume
        name: String,
        /// The new size, such as 40GiB, or how much more, such as +10GiB
        #[arg(allow_hyphen_values = true)]
        size: String,
    },
    /// Serve what a volume holds now as a read-only NBD export, until that is removed
    #[command(after_help = "\
Examples:
  iofair volume snapshot db db-now group=backup
  iofair volume snapshot db db-now priority=idle")]
    Snapshot {
        /// The volume
        name: String,
        /// The snapshot's name
        new: String,
        /// group=GROUP to charge its readers to a group, or the keys of iofair set for a group of its own
        #[arg(value_name = "KEY=VALUE")]
        assignments: Vec<String>,
    },
    /// Let a VM move to a second QEMU, here or behind another daemon on shared storage
    #[command(after_help = "\
Examples:
  iofair volume migrate db                (a second QEMU may connect to this daemon)

  iofair volume migrate db --outgoing     (on the old host, first)
  iofair volume add db path=/shared/db.raw --incoming     (on the new host)
  iofair volume remove db                 (on the old host, once the VM has moved)")]
    Migrate {
        /// The volume
        name: String,
        /// Let another daemon open the image, for a move away from here
        #[arg(long, group = "kind")]
        outgoing: bool,
        /// Open the image although another daemon has it, for a move to here
        #[arg(long, group = "kind")]
        incoming: bool,
        /// Cancel a move that has not begun
        #[arg(long, group = "kind")]
        cancel: bool,
        /// How long to wait for the second QEMU, or for the other daemon to come or come back [default: 10min, and
        /// 30s with --incoming]
        #[arg(long, value_name = "TIME", value_parser = parse_timeout, conflicts_with = "cancel")]
        timeout: Option<Duration>,
    },
}

pub fn run(Args { command, json, control }: Args) -> anyhow::Result<ExitCode> {
    let (name, action) = match command {
        Command::List => {
            let listing = control.volumes(&Request::ListVolumes)?;
            if json { print_json(&listing) } else { print(&list::table(&listing)) }?;
            return Ok(ExitCode::SUCCESS);
        }
        Command::Add { name, assignments, incoming } => {
            let assignments =
                assignments.iter().map(|it| Addition::with_full_path(it)).collect::<Result<Vec<_>, _>>()?;
            // A typo gets its own message even when no daemon runs.
            Addition::volume(&name, &assignments)?;
            (name, Action::Add { assignments, incoming: incoming.then_some(RETURN_TIME) })
        }
        Command::Remove { name, force } => (name, Action::Remove { force }),
        Command::Resize { name, size } => {
            let more = size.trim().strip_prefix('+');
            let bytes = parse_size(more.unwrap_or(&size))
                .map_err(|why| Usage(format!("volume {name:?}: size {why}")))?;
            (name, Action::Resize { bytes, by: more.is_some() })
        }
        Command::Snapshot { name, new, assignments } => {
            Addition::snapshot(&new, &assignments)?;
            (new, Action::Snapshot { volume: name, assignments })
        }
        Command::Migrate { name, outgoing, incoming, cancel, timeout } => {
            let migration = match (outgoing, incoming, cancel) {
                (true, ..) => Migration::Outgoing(timeout.unwrap_or(ARRIVAL_TIME)),
                (_, true, _) => Migration::Incoming(timeout.unwrap_or(RETURN_TIME)),
                (.., true) => Migration::Cancel,
                _ => Migration::Local(timeout.unwrap_or(ARRIVAL_TIME)),
            };
            (name, Action::Migrate(migration))
        }
    };
    let listing = control.volumes(&Request::Volume { name: name.clone(), action: action.clone() })?;
    if json { print_json(&listing) } else { print(&outcome(&name, &action, &listing)) }?;
    Ok(ExitCode::SUCCESS)
}

fn parse_timeout(typed: &str) -> Result<Duration, String> {
    let time = parse_time(typed).map_err(|error| error.0)?;
    if time.is_zero() {
        Err(r#"leaves no time to move; write one such as "10min""#.to_owned())
    } else {
        Ok(time)
    }
}

fn outcome(name: &str, action: &Action, listing: &Listing) -> String {
    let Some(volume) = listing.volumes.get(name) else { return String::new() };
    let size = show_size(volume.size_bytes.unwrap_or(0));
    match action {
        Action::Add { .. } => format!(
            "volume {name:?}: {size}, {}\n{}",
            volume.format,
            attach::instructions(name, volume, listing)
        ),
        // Alone, for a script to pass to nbdcopy.
        Action::Snapshot { .. } => volume.nbd.first().map(|uri| format!("{uri}\n")).unwrap_or_default(),
        Action::Resize { .. } => format!("volume {name:?}: {size}\n"),
        Action::Migrate(Migration::Local(time)) => {
            format!("volume {name:?}: a second QEMU may connect within {}\n", show_time(*time))
        }
        Action::Migrate(Migration::Outgoing(time)) => format!(
            "volume {name:?}: another daemon may open it with --incoming within {}; remove it here once the VM has moved\n",
            show_time(*time)
        ),
        Action::Migrate(Migration::Incoming(_) | Migration::Cancel) | Action::Remove { .. } => String::new(),
    }
}
