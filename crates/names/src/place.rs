//! What a cgroup's path tells of its owner, under the systemd and the cgroupfs driver of each manager.
//!
//! A tenant may make cgroups inside its own, and name them as it likes. So a name counts only where a manager would
//! have put it, and only if root made it, or for a container the user whose runtime knows it.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use crate::key::{Key, Runtime};
use crate::{Directory, Kind, Owner};

pub(crate) const UNIT_TYPES: [&str; 6] = [".service", ".scope", ".slice", ".socket", ".mount", ".swap"];
const CONTAINER_ID_CHARS: usize = 64;

/// What a cgroup's children can be.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Inside {
    #[default]
    Anything,
    Containers,
    Nothing,
}

/// The default is the top of the tree.
#[derive(Clone, Debug, Default)]
pub struct Place {
    pub key: Option<Key>,
    /// Those that the path names in full.
    named: Vec<Arc<Owner>>,
    /// The user who may make cgroups beside it.
    maker: u32,
    inside: Inside,
}

impl Place {
    /// That of its child at `path`.
    pub fn child(&self, path: &Path) -> Place {
        self.child_made_by(path, || {
            path.parent().and_then(|it| it.metadata().ok()).map_or(u32::MAX, |it| user_of(&it))
        })
    }

    fn child_made_by(&self, path: &Path, maker: impl FnOnce() -> u32) -> Place {
        let closed = Place { inside: self.inside, ..Place::default() };
        let Some(name) =
            path.file_name().and_then(|it| it.to_str()).filter(|_| self.inside != Inside::Nothing)
        else {
            return closed;
        };
        // Managers put it before a name that one of the kernel's files could have.
        let name = name.strip_prefix('_').unwrap_or(name);
        let parent = path.parent().and_then(Path::file_name).unwrap_or_default();
        let unit = UNIT_TYPES
            .iter()
            .any(|it| name.ends_with(it))
            .then(|| name.strip_suffix(".service").unwrap_or(name));
        let proxmox = name.strip_suffix(".scope").filter(|it| parent == "qemu.slice" && is_number(it));
        let is_podmans = name.starts_with("libpod") || parent == "libpod_parent";
        let runtime = if is_podmans { Runtime::Podman } else { Runtime::Docker };
        let key = container_id(name)
            .map(|id| Key::Container(runtime, id.into()))
            .or_else(|| pod_uid(name).map(Key::Pod))
            .or_else(|| domain(name).map(|short| Key::Domain(path.into(), short)));
        let inside = match &key {
            // A bare ID may be that of one of Podman's pods.
            Some(Key::Container(_, id)) if id == name => Inside::Containers,
            Some(_) => Inside::Nothing,
            None if proxmox.is_some() || parent == "lxc" || name.starts_with("lxc.payload") => {
                Inside::Nothing
            }
            None if unit.is_some() && !name.ends_with(".slice") => Inside::Containers,
            None => self.inside,
        };
        let maker = if key.is_some() || unit.is_some() { maker() } else { 0 };
        let is_trusted = self.inside == Inside::Anything && maker == 0;
        let named = [(Kind::Vm, proxmox), (Kind::Unit, unit)].into_iter().filter(|_| is_trusted);
        Place {
            key: key.filter(|key| is_trusted || matches!(key, Key::Container(..))),
            named: named.filter_map(|(kind, name)| Some(Arc::new(Owner::new(kind, name?)))).collect(),
            maker,
            inside,
        }
    }

    /// A container's scope is a unit too. The most telling comes first. `above` owns the cgroup's parent.
    pub fn owners(&self, directory: &Directory, above: Option<&Owner>) -> Vec<Arc<Owner>> {
        if above.is_some_and(|it| it.kind == Kind::Container) {
            return Vec::new();
        }
        let known = self.key.as_ref().and_then(|key| directory.owners.get(key));
        let known = known.filter(|it| self.maker == it.user).cloned();
        let stand_in = || match &self.key {
            Some(Key::Domain(_, short)) if !short.is_empty() => Some(Arc::new(Owner::new(Kind::Vm, short))),
            _ => None,
        };
        known.or_else(stand_in).into_iter().chain(self.named.iter().cloned()).collect()
    }
}

/// iofair's own user is trusted as root is.
pub(crate) fn user_of(file: &Metadata) -> u32 {
    if file.uid() == rustix::process::geteuid().as_raw() { 0 } else { file.uid() }
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit())
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|it| it.is_ascii_hexdigit())
}

/// In `ID`, `docker-ID.scope`, `libpod-ID`, `libpod-payload-ID` and the like. `conmon` only watches a container.
fn container_id(name: &str) -> Option<&str> {
    let id = name.strip_suffix(".scope").unwrap_or(name).rsplit(['-', ':']).next()?;
    (id.len() == CONTAINER_ID_CHARS && is_hex(id) && !name.contains("conmon")).then_some(id)
}

/// In `podUID`, or in `kubepods-CLASS-podUID.slice`, where underscores stand for its dashes.
fn pod_uid(name: &str) -> Option<String> {
    let last = name.strip_suffix(".slice").map_or(Some(name), |it| it.rsplit('-').next())?;
    let uid = last.strip_prefix("pod")?.replace('_', "-");
    let digits = uid.replace('-', "");
    (digits.len() == 32 && is_hex(&digits)).then_some(uid)
}

/// In `qemu-ID-NAME.libvirt-qemu`, or in `machine-qemu\x2dID\x2dNAME.scope`.
fn domain(name: &str) -> Option<String> {
    let in_scope = || Some(name.strip_prefix("machine-")?.strip_suffix(".scope")?.replace(r"\x2d", "-"));
    let machine = name.strip_suffix(".libvirt-qemu").map(str::to_owned).or_else(in_scope)?;
    let rest = machine.strip_prefix("qemu-")?;
    // Nothing is left of a name that has no ASCII letter or digit.
    let (id, name) = rest.split_once('-').unwrap_or((rest, ""));
    is_number(id).then(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0";

    fn id() -> String {
        "af7e".repeat(16)
    }

    /// In `path`, `ID` and `UID` stand for those. The last cgroup is made by `maker`.
    fn place(path: &str, maker: u32) -> Place {
        let path = path.replace("U_ID", &UID.replace('-', "_")).replace("UID", UID).replace("ID", &id());
        let mut levels: Vec<_> = Path::new(&path).ancestors().filter(|it| it.file_name().is_some()).collect();
        let last = levels.remove(0);
        levels
            .iter()
            .rfold(Place::default(), |at, it| at.child_made_by(it, || 0))
            .child_made_by(last, || maker)
    }

    /// A runtime of root's knows the container, or for a cgroup under `user.slice`, that of user 1000.
    fn owners(path: &str, maker: u32) -> Vec<String> {
        let user = if path.starts_with("user.slice") { 1000 } else { 0 };
        let mut directory = Directory::default();
        let container = Owner { user, ..Owner::new(Kind::Container, "web1") };
        let keys = [Runtime::Docker, Runtime::Podman].map(|runtime| Key::Container(runtime, id()));
        directory.owners.extend(keys.map(|key| (key, container.clone().into())));
        directory.owners.insert(Key::Pod(UID.into()), Owner::pod("shop", "cart").into());
        place(path, maker)
            .owners(&directory, None)
            .iter()
            .map(|it| format!("{} {}", it.kind.name(), it.name))
            .collect()
    }

    #[test]
    fn each_managers_layout_is_known() {
        for (path, owner) in [
            ("system.slice/system-postgresql.slice/postgresql@15-main.service", "unit postgresql@15-main"),
            ("system.slice/_cpu.service", "unit cpu"),
            ("user.slice", "unit user.slice"),
            ("system.slice/docker-ID.scope", "container web1"),
            ("docker/ID", "container web1"),
            ("system.slice/containerd.service/system.slice:docker:ID", "container web1"),
            ("machine.slice/machine-libpod_pod_1f.slice/libpod-ID.scope", "container web1"),
            ("libpod_parent/ID/libpod-ID", "container web1"),
            ("system.slice/web.service/libpod-payload-ID", "container web1"),
            ("qemu.slice/101.scope", "vm 101"),
            (r"machine.slice/machine-qemu\x2d7\x2ddb\x2d1.scope", "vm db-1"),
            ("machine/qemu-7-db-1.libvirt-qemu", "vm db-1"),
            ("kubepods/burstable/podUID", "pod shop/cart"),
            ("kubepods.slice/kubepods-podU_ID.slice", "pod shop/cart"),
            ("kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_ID.slice", "pod shop/cart"),
        ] {
            assert_eq!(owners(path, 0).first().map(String::as_str), Some(owner), "{path}");
        }
        assert_eq!(place("machine.slice/libpod-conmon-ID.scope", 0).key, None);
    }

    #[test]
    fn a_tenant_cannot_take_anothers_name() {
        for (path, maker) in [
            ("docker/ID/system.slice/postgresql.service", 0),
            ("system.slice/docker-ID.scope/docker-ID.scope", 0),
            ("lxc.payload.web/system.slice/postgresql.service", 0),
            ("user.slice/user-1001.slice/user@1001.service/app.slice/postgresql.service", 0),
            ("user.slice/user-1001.slice/user@1001.service/podUID", 0),
            ("user.slice/user-1001.slice/user@1001.service/libpod-ID.scope", 1001),
            ("user.slice/libpod-ID", 0),
            ("delegated/postgresql.service", 1001),
        ] {
            assert_eq!(owners(path, maker), [""; 0], "{path}");
        }
        assert_eq!(owners("user.slice/user@1000.service/libpod-ID.scope", 1000), ["container web1"]);
    }
}
