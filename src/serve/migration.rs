//! `iofair volume migrate`: a second writer for a moment, or an image that two daemons share.

use std::time::Duration;

use anyhow::Context;
use iofair::control::volumes::Migration;
use iofair::policy::{Policy, Sharing};
use iofair_engine::since_boot;

use super::daemon::Daemon;
use super::view::View;

impl Daemon {
    pub(super) fn migrate(&mut self, name: &str, migration: Migration) -> anyhow::Result<Vec<String>> {
        let (volume, catalog) =
            (self.view.declared(name, "migrated")?.clone(), self.view.workers.catalog.clone());
        let until = |time| since_boot().saturating_add(time);
        let warnings = match migration {
            Migration::Local(time) => {
                catalog.allow_second_writer(name, Some(until(time)));
                let is_open = !volume.exclusive || volume.image.read_only;
                Vec::from_iter(
                    is_open.then(|| {
                        format!("volume {name:?} is not exclusive, so any client may connect anyway")
                    }),
                )
            }
            Migration::Outgoing(time) => {
                let warnings = self.share(name, Some(Sharing::Outgoing { until: until(time) }))?;
                catalog.set_leaving(name, true);
                warnings
            }
            Migration::Incoming => {
                let warnings = self.share(name, Some(Sharing::Incoming))?;
                catalog.set_leaving(name, false);
                warnings
            }
            Migration::Cancel => {
                let advice = || {
                    format!(
                        "the move of {name:?} goes on; run `iofair volume remove` on the other daemon first"
                    )
                };
                let warnings = self.share(name, None).with_context(advice)?;
                self.view.end_moves(name);
                warnings
            }
        };
        let done = match migration {
            Migration::Local(_) => "a second writer may connect, for a move",
            Migration::Outgoing(_) | Migration::Incoming => {
                "its image is shared with another daemon, for a move"
            }
            Migration::Cancel => "no move is allowed any more",
        };
        log::info!("volume {name:?}: {done}");
        Ok(warnings)
    }

    /// Takes back each image that is due, unless the other daemon still has it open.
    pub fn end_sharing(&mut self) {
        let policy = self.view.policy.clone();
        for (name, _) in policy.transient.sharing.iter().filter(|(_, it)| time_left(**it).is_zero()) {
            match self.share(name, None) {
                Ok(_) => {
                    self.view.end_moves(name);
                    log::info!("volume {name:?}: its move is over, and this daemon alone has its image");
                }
                Err(error) => log::debug!("volume {name:?} is still shared: {error:#}"),
            }
        }
    }

    fn share(&mut self, name: &str, sharing: Option<Sharing>) -> anyhow::Result<Vec<String>> {
        let mut transient = self.view.policy.transient.clone();
        let before = match sharing {
            Some(sharing) => transient.sharing.insert(name.to_owned(), sharing),
            None => transient.sharing.remove(name),
        };
        if before.or(sharing).is_none() {
            return Ok(Vec::new());
        }
        // The other daemon's writes would pass by the copies that it rests on.
        if let Some(snapshot) = transient.snapshots.iter().find(|it| it.volume == name && sharing.is_some()) {
            anyhow::bail!("volume {name:?} has the snapshot {:?}; remove that first", snapshot.name);
        }
        self.alter(self.view.policy.revised(None, transient)?, name, None)
    }
}

impl View {
    pub(super) fn end_moves(&self, name: &str) {
        self.workers.catalog.allow_second_writer(name, None);
        self.workers.catalog.set_leaving(name, false);
    }
}

/// Until it is time to [end](Daemon::end_sharing) the first sharing, if there is any.
pub fn time_to_end_sharing(policy: &Policy) -> Option<Duration> {
    policy.transient.sharing.values().copied().map(time_left).min()
}

fn time_left(sharing: Sharing) -> Duration {
    match sharing {
        Sharing::Outgoing { until } => until.saturating_sub(since_boot()),
        Sharing::Incoming => Duration::ZERO,
    }
}
