//! `iofair volume migrate`: a second writer for a moment, or an image that two daemons share.

use std::time::Instant;

use anyhow::Context;
use iofair::control::volumes::Migration;
use iofair::policy::SharedImage;
use iofair_engine::since_boot;

use super::daemon::Daemon;
use super::view::View;

impl Daemon {
    pub(super) fn migrate(&mut self, name: &str, migration: Migration) -> anyhow::Result<Vec<String>> {
        let (volume, catalog) =
            (self.view.declared(name, "migrated")?.clone(), self.view.workers.catalog.clone());
        let warnings = match migration {
            Migration::Local(time) => {
                catalog.allow_second_writer(name, Some(since_boot().saturating_add(time)));
                let is_open = !volume.exclusive || volume.image.read_only;
                Vec::from_iter(
                    is_open.then(|| {
                        format!("volume {name:?} is not exclusive, so any client may connect anyway")
                    }),
                )
            }
            Migration::Outgoing(patience) | Migration::Incoming(patience) => {
                let is_outgoing = matches!(migration, Migration::Outgoing(_));
                let warnings = self.share(name, Some(SharedImage { is_outgoing, patience }))?;
                catalog.set_leaving(name, is_outgoing);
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
            Migration::Outgoing(_) | Migration::Incoming(_) => {
                "its image is shared with another daemon, for a move"
            }
            Migration::Cancel => "no move is allowed any more",
        };
        log::info!("volume {name:?}: {done}");
        Ok(warnings)
    }

    /// Takes back each image that the other daemon has been away from for long enough.
    pub fn review_shared_images(&mut self) {
        let (policy, earlier) = (self.view.policy.clone(), std::mem::take(&mut self.alone_since));
        for (name, SharedImage { patience, .. }) in &policy.transient.shared_images {
            if self.could_alter(&self.view.policy.unshared(name), name) {
                let since = earlier.get(name).copied().unwrap_or_else(Instant::now);
                if since.elapsed() < *patience || self.take_image_back(name).is_err() {
                    self.alone_since.insert(name.clone(), since);
                }
            }
        }
    }

    /// Fails while the other daemon has the image open.
    pub(super) fn take_image_back(&mut self, name: &str) -> anyhow::Result<()> {
        self.share(name, None)?;
        self.view.end_moves(name);
        log::info!("volume {name:?}: its move is over, and this daemon alone has its image");
        Ok(())
    }

    fn share(&mut self, name: &str, shared: Option<SharedImage>) -> anyhow::Result<Vec<String>> {
        let mut transient = self.view.policy.transient.clone();
        let before = match shared {
            Some(shared) => transient.shared_images.insert(name.to_owned(), shared),
            None => transient.shared_images.remove(name),
        };
        self.alone_since.remove(name);
        if before.or(shared).is_none() {
            return Ok(Vec::new());
        }
        // The other daemon's writes would pass by the copies that it rests on.
        if let Some(snapshot) = transient.snapshots.iter().find(|it| it.volume == name && shared.is_some()) {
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
