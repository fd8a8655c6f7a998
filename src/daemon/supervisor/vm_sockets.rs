//! The volumes' vhost-user sockets.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;

use iofair::os::accounts::UnixGroup;
use iofair::os::socket::SocketFile;
use iofair::policy::{Policy, Volume};
use iofair_engine::VmSocket;
use iofair_link::path::AnyPath;
use serde::{Deserialize, Serialize};

use super::file_requests;
use super::late::LateAnswers;
use crate::daemon::files::BoundForVm;

/// Their paths stay when this is dropped.
#[derive(Default, Serialize, Deserialize)]
pub struct VmSockets {
    by_path: BTreeMap<OsString, (Arc<SocketFile>, Arc<VmSocket>)>,
    group: Option<UnixGroup>,
}

impl VmSockets {
    /// The sockets that a policy needs: those of ours that it keeps, and new ones. Also returns what went wrong,
    /// by the volume's index. Such a volume keeps any socket that it had at that path, as do those out of scope.
    pub fn bind_for(
        &self,
        policy: &Policy,
        is_in_scope: impl Fn(&Volume) -> bool,
        late: &mut LateAnswers,
    ) -> anyhow::Result<(Self, Vec<(usize, String)>)> {
        let paths = || {
            let volumes = policy.volumes.iter().enumerate().filter(|(_, it)| is_in_scope(it));
            volumes.filter_map(|(index, it)| Some((index, it.vhost_user.as_ref()?)))
        };
        let old_name =
            |path: &std::path::Path| self.by_path.get(path.as_os_str()).map(|(file, _)| file.name().clone());
        let wanted = paths().map(|(_, path)| (AnyPath(path.clone()), old_name(path))).collect();
        let answers = file_requests::bind_for_vms(wanted, policy.socket_group.as_ref(), late)?;
        let others =
            policy.volumes.iter().filter(|it| !is_in_scope(it)).filter_map(|it| it.vhost_user.as_ref());
        let kept = others.filter_map(|path| Some((path.into(), self.by_path.get(path.as_os_str())?.clone())));
        let (mut by_path, mut failures): (BTreeMap<OsString, _>, _) = (kept.collect(), Vec::new());
        for ((index, path), answer) in paths().zip(answers) {
            let (name, mut socket) =
                (&policy.volumes[index].image.name, self.by_path.get(path.as_os_str()).cloned());
            let mut fail = |why| failures.push((index, format!("volume {name:?}: {why}")));
            match answer {
                BoundForVm::Kept => {}
                BoundForVm::New(file, listener) => socket = Some((Arc::new(file), Arc::new(listener))),
                BoundForVm::Failed(why) => fail(why),
                BoundForVm::Silent => {
                    fail(format!("the socket {path:?} is on a disk or mount that does not answer"))
                }
            }
            by_path.extend(socket.map(|socket| (path.into(), socket)));
        }
        Ok((Self { by_path, group: policy.socket_group.clone() }, failures))
    }

    /// Once these are in force in place of `old`. Returns what went wrong.
    pub fn take_over_from(&self, old: &Self) -> Vec<String> {
        old.remove_all_but(self);
        file_requests::share(self.files().filter(|_| self.group != old.group), self.group.as_ref())
    }

    pub fn remove_all_but(&self, kept: &Self) {
        let is_kept = |file: &SocketFile| {
            kept.by_path.get(file.path().as_os_str()).is_some_and(|(other, _)| std::ptr::eq(file, &**other))
        };
        file_requests::remove(self.files().filter(|file| !is_kept(file)));
    }

    pub fn files(&self) -> impl Iterator<Item = &SocketFile> {
        self.by_path.values().map(|(file, _)| &**file)
    }

    pub fn of(&self, volume: &Volume) -> Option<Arc<VmSocket>> {
        self.by_path.get(volume.vhost_user.as_ref()?.as_os_str()).map(|(_, listener)| Arc::clone(listener))
    }
}
