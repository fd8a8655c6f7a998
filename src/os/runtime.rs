//! The runtime folder: it holds the write-back cache, and sockets unless the policy puts them elsewhere.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use rustix::fs::Access;
use rustix::process::geteuid;

pub const NBD_SOCKET: &str = "nbd.sock";
pub const CONTROL_SOCKET: &str = "control.sock";
pub(crate) const SYSTEM_FOLDER: &str = "/run/iofair";

/// Where a daemon of this user puts its sockets. It may not exist yet.
pub fn folder() -> PathBuf {
    let writable = |path: &Path| rustix::fs::access(path, Access::WRITE_OK).is_ok();
    let usable = |folder: &PathBuf| writable(folder) || folder.parent().is_some_and(writable);
    candidates().into_iter().find(usable).unwrap_or_else(temporary_folder)
}

/// Where a daemon of this user may be, as its environment can differ from ours. The best comes first.
pub(crate) fn candidates() -> Vec<PathBuf> {
    let user = geteuid();
    let owned =
        |path: &PathBuf| fs::metadata(path).is_ok_and(|meta| meta.is_dir() && meta.uid() == user.as_raw());
    let session = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|path| path.is_absolute());
    // Root's login folder is passed over, so that its shell and a system service agree.
    match session.filter(|path| owned(path) && path != Path::new("/run/user/0")) {
        Some(session) if user.is_root() => vec![session.join("iofair")],
        Some(session) => vec![session.join("iofair"), temporary_folder()],
        None if user.is_root() => vec![SYSTEM_FOLDER.into(), temporary_folder()],
        None => vec![temporary_folder()],
    }
}

fn temporary_folder() -> PathBuf {
    let base = Some(std::env::temp_dir()).filter(|base| base.is_absolute()).unwrap_or_else(|| "/tmp".into());
    base.join(format!("iofair-{}", geteuid().as_raw()))
}

/// Whether `socket` lies in a folder that the daemon makes for itself.
pub fn holds(socket: &Path) -> bool {
    socket.parent().is_some_and(|parent| parent == folder() || parent == Path::new(SYSTEM_FOLDER))
}

/// Makes the runtime folder if `socket` lies in it.
pub fn prepare_for(socket: &Path) -> anyhow::Result<()> {
    let Some(folder) = socket.parent().filter(|_| holds(socket)) else { return Ok(()) };
    make(folder, "set listen and control in the policy")
}

pub(crate) fn make(folder: &Path, way_out: &str) -> anyhow::Result<()> {
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
            Err(error).with_context(|| format!("{way_out}: cannot make the folder {folder:?}"))
        }
        _ => trust(folder),
    }
}

/// Lets others pass through the runtime folder, if `socket` lies in it. Each socket's own mode decides
/// who may connect.
pub fn open_for(socket: &Path) -> io::Result<()> {
    let Some(folder) = socket.parent().filter(|_| holds(socket)) else { return Ok(()) };
    fs::set_permissions(folder, fs::Permissions::from_mode(fs::metadata(folder)?.mode() | 0o011))
}

/// Whoever else can write in the folder could put their own socket in place of ours.
fn trust(folder: &Path) -> anyhow::Result<()> {
    let meta = fs::symlink_metadata(folder).with_context(|| format!("cannot examine {folder:?}"))?;
    let fault = if !meta.is_dir() {
        "is a link or a file".to_owned()
    } else if meta.uid() != geteuid().as_raw() {
        format!("belongs to user {}", meta.uid())
    } else if meta.mode() & 0o022 != 0 {
        "can be written by other users".to_owned()
    } else {
        return Ok(());
    };
    bail!(
        "the runtime folder {folder:?} {fault}, so it is not safe; remove it, set XDG_RUNTIME_DIR to a folder of \
         your own, or set listen and control in the policy"
    )
}

/// The control socket of this user's daemon, or where it would be.
pub fn find_control_socket() -> anyhow::Result<PathBuf> {
    let found = candidates().into_iter().find(|folder| folder.join(CONTROL_SOCKET).exists());
    if let Some(folder) = &found {
        trust(folder)?;
    }
    Ok(found.unwrap_or_else(folder).join(CONTROL_SOCKET))
}

/// Where changes to cgroups are recorded. For root it is outside the runtime folder, which a service
/// manager removes when the daemon stops, and it is the same in every environment.
pub fn records() -> PathBuf {
    let usable = geteuid().is_root() && rustix::fs::access("/run", Access::WRITE_OK).is_ok();
    if usable { "/run/iofair-undo".into() } else { temporary_folder().with_extension("undo") }
}
