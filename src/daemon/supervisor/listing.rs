//! The volumes as `iofair volume` shows them.

use std::collections::BTreeMap;

use iofair::control::volumes::{Listed, Listing};
use iofair::policy::format_name;
use iofair::status::{JSON_VERSION, Volume as Shown};

use super::view::View;
use super::volumes::VolumeState;

impl View {
    /// Of one volume or snapshot, or of all.
    pub fn listing(&self, only: Option<&str>) -> Listing {
        let Self { policy, workers, .. } = self;
        if only.is_none() {
            // The workers then say which disks hang, and which snapshots have failed.
            drop(workers.refresh());
        }
        let (listen, tls) = (self.sockets.addresses(), policy.tls.is_some());
        let mut listing = Listing { version: JSON_VERSION, listen, tls, ..Listing::default() };
        let declared: BTreeMap<_, _> = policy.volumes.iter().map(|it| (it.image.name.as_str(), it)).collect();
        let (state, mut clients) = (workers.lock(), workers.catalog.clients());
        let text = |path: &std::path::Path| path.to_string_lossy().into_owned();
        for (name, group) in policy.exports().filter(|(name, _)| only.is_none_or(|only| only == *name)) {
            let Some(volume) = state.volumes.get(name) else { continue };
            let (declared, mut shown) = (declared.get(name), Shown::default());
            volume.show(name, &state.all, &mut shown);
            let mut clients = clients.remove(name).unwrap_or_default();
            let connections = clients.len();
            clients.sort();
            clients.dedup();
            let migration = match policy.transient.shared_images.get(name) {
                Some(shared) => Some(if shared.is_outgoing { "outgoing" } else { "incoming" }),
                None => workers.catalog.takes_second_writer(name).then_some("local"),
            };
            let listed = Listed {
                path: declared.map(|it| text(&it.image.path)),
                size_bytes: match volume.state(name, &state.all) {
                    VolumeState::Served(size) | VolumeState::Starting(size) => Some(size),
                    VolumeState::Failed => volume.place.as_ref().ok().map(|it| it.size),
                },
                format: format_name(declared.and_then(|it| it.image.format)).to_owned(),
                read_only: declared.is_none_or(|it| it.image.read_only),
                exclusive: declared.is_some_and(|it| it.exclusive),
                group: group.to_owned(),
                state: shown.state,
                failure: shown.failure,
                snapshot_of: policy.snapshot(name).map(|it| it.volume.clone()),
                migration: migration.map(str::to_owned),
                connections,
                clients,
                nbd: listing.uris(name),
                vhost_user: declared.and_then(|it| it.vhost_user.as_deref()).map(text),
                ublk: declared.and_then(|it| it.device()).as_deref().map(text),
            };
            listing.volumes.insert(name.to_owned(), listed);
        }
        listing
    }
}
