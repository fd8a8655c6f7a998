//! The volumes' vhost-user sockets.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;

use anyhow::Context;
use iofair::accounts::UnixGroup;
use iofair::policy::{Address, Policy, Volume};
use iofair::runtime;
use iofair::socket::{self, Draft, SocketFile};
use iofair_engine::VmSocket;
use serde::{Deserialize, Serialize};

use super::sockets::clear_the_way;

/// A socket's path goes with the last of these that has it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VmSockets {
    by_path: BTreeMap<OsString, (Arc<SocketFile>, Arc<VmSocket>)>,
    group: Option<UnixGroup>,
}

impl VmSockets {
    /// The sockets that a policy needs: those of ours that it keeps, and new ones.
    pub fn bind_for(&self, policy: &Policy) -> anyhow::Result<Self> {
        let mut bound = Self { by_path: BTreeMap::new(), group: policy.socket_group.clone() };
        for volume in &policy.volumes {
            let Some(path) = &volume.vhost_user else { continue };
            let bind = || {
                runtime::prepare_for(path)?;
                if let Some(group) = &bound.group {
                    clear_the_way(&Address::Unix(path.clone()), group)?;
                }
                if let Some(kept) = self.by_path.get(path.as_os_str()).filter(|(file, _)| file.is_in_place())
                {
                    return anyhow::Ok(kept.clone());
                }
                socket::vacate(path)?;
                let draft = Draft::bind(path, bound.group.as_ref())?;
                let listener = VmSocket::new(draft.socket.listener().try_clone()?, draft.socket.handle()?)?;
                Ok((Arc::new(draft.publish()?), Arc::new(listener)))
            };
            let place =
                || policy.at(volume.lines.of("vhost-user"), format!("volume {:?}", volume.image.name));
            bound.by_path.insert(path.into(), bind().with_context(place)?);
        }
        Ok(bound)
    }

    pub fn replace(&mut self, new: Self) {
        for (file, _) in new.by_path.values().filter(|_| new.group != self.group) {
            if let Err(error) = file.share(new.group.as_ref()) {
                log::error!("cannot change who may use the socket {:?}: {error}", file.path());
            }
        }
        *self = new;
    }

    pub fn of(&self, volume: &Volume) -> Option<Arc<VmSocket>> {
        self.by_path.get(volume.vhost_user.as_ref()?.as_os_str()).map(|(_, listener)| Arc::clone(listener))
    }

    /// After they have come from the program before.
    pub fn take_over(&self) {
        self.by_path.values().for_each(|(file, _)| file.take_over());
    }
}
