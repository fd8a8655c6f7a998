//! The volumes' vhost-user sockets, and what else the engine must know to serve more than NBD.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use iofair::accounts::UnixGroup;
use iofair::policy::{Address, Policy, Volume};
use iofair::runtime;
use iofair::socket::{self, SocketFile};
use iofair_engine::{Exports, VmSocket};

use super::sockets::clear_the_way;

/// A socket's path goes with the last of these that has it.
#[derive(Default)]
pub struct VmSockets {
    by_path: BTreeMap<PathBuf, (Arc<SocketFile>, Arc<VmSocket>)>,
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
                if let Some(kept) = self.by_path.get(path).filter(|(file, _)| file.is_in_place()) {
                    return anyhow::Ok(kept.clone());
                }
                socket::vacate(path)?;
                let for_vms = |file: &SocketFile| VmSocket::new(file.listener().try_clone()?, file.handle()?);
                let (file, listener) = SocketFile::bind_with(path, bound.group.as_ref(), for_vms)?;
                Ok((Arc::new(file), Arc::new(listener)))
            };
            let place =
                || policy.at(volume.lines.of("vhost-user"), format!("volume {:?}", volume.image.name));
            bound.by_path.insert(path.clone(), bind().with_context(place)?);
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

    pub fn exports(&self, volume: &Volume) -> Exports {
        let socket = volume.vhost_user.as_ref().and_then(|path| self.by_path.get(path));
        Exports { vhost_user: socket.map(|(_, listener)| Arc::clone(listener)), ublk: volume.ublk }
    }
}
