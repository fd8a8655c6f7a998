//! Unix sockets in the filesystem: private from the start, and never taken from a live owner.
//!
//! A socket is bound under a temporary name and renamed once it listens. So a path that refuses
//! connections is stale, and is never one that another daemon is still setting up.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail};
use iofair_disk::descriptor_path;
use rustix::fs::{CWD, FlockOperation, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::os::accounts::UnixGroup;

/// What fits in a socket's address.
pub const LONGEST_PATH_BYTES: usize = 107;
/// The kernel closes a killed daemon's sockets and images a moment after the process has gone.
pub const TEARDOWN: Duration = Duration::from_secs(2);
pub const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// The kernel lowers this to `net.core.somaxconn`.
pub const BACKLOG: i32 = 4096;

/// Where a socket was put.
#[derive(Clone, Serialize, Deserialize)]
pub struct SocketName {
    #[serde(with = "iofair_link::path")]
    pub path: PathBuf,
    inode: (u64, u64),
}

/// A listening socket whose path is removed on drop, if it is owned.
#[derive(Serialize, Deserialize)]
pub struct SocketFile {
    name: SocketName,
    /// While it is open the path looks live, and its inode number cannot be reused.
    #[serde(with = "iofair_link::owned")]
    listener: UnixListener,
    /// Not if it has come from another process, until it is [taken over](Self::take_over).
    #[serde(skip)]
    is_owned: AtomicBool,
}

/// A socket that listens under a temporary name.
#[derive(Serialize, Deserialize)]
pub struct Draft {
    pub socket: SocketFile,
    #[serde(with = "iofair_link::path")]
    path: PathBuf,
}

impl Draft {
    /// For its owner and `group`.
    pub fn bind(path: &Path, group: Option<&UnixGroup>) -> anyhow::Result<Self> {
        let socket = SocketFile::bind_in(folder_of(path))
            .with_context(|| format!("cannot make the socket {path:?}"))?;
        if let Some(UnixGroup { name, .. }) = group {
            socket
                .name
                .share(group)
                .with_context(|| format!("cannot give the socket {path:?} to group {name:?}"))?;
        }
        Ok(Self { socket, path: path.to_owned() })
    }

    /// Makes it appear at its path.
    pub fn publish(self) -> anyhow::Result<SocketFile> {
        let Self { mut socket, path } = self;
        let rename = || rustix::fs::renameat_with(CWD, &socket.name.path, CWD, &path, RenameFlags::NOREPLACE);
        if let Err(error) = rename() {
            // Either the path is taken, or the filesystem lacks that flag.
            let _lock = lock_folder(&path)?;
            remove_if_stale(&path, Duration::ZERO)?;
            let claimed =
                if error == Errno::EXIST { rename() } else { rustix::fs::rename(&socket.name.path, &path) };
            claimed.with_context(|| format!("cannot make the socket {path:?}"))?;
        }
        socket.name.path = path;
        Ok(socket)
    }
}

impl SocketFile {
    /// For its owner alone.
    pub fn bind(path: &Path) -> anyhow::Result<Self> {
        Draft::bind(path, None)?.publish()
    }

    pub fn take_over(&self) -> io::Result<()> {
        self.is_owned.store(true, Ordering::Relaxed);
        // Clients are told of the process that has done this last.
        Ok(rustix::net::listen(&self.listener, BACKLOG)?)
    }

    pub fn disown(&self) {
        self.is_owned.store(false, Ordering::Relaxed);
    }

    fn bind_in(folder: &Path) -> io::Result<Self> {
        let nanoseconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
        let name = format!(".iofair-{}-{nanoseconds:x}", std::process::id());
        let path = folder.join(&name);
        let socket = new_socket(SocketFlags::empty())?;
        // Linux gives the file the socket's mode. Elsewhere it is set below, before anyone can connect.
        let _ = rustix::fs::fchmod(&socket, Mode::from_raw_mode(0o600));
        if path.as_os_str().len() <= LONGEST_PATH_BYTES {
            rustix::net::bind(&socket, &SocketAddrUnix::new(&path)?)?;
        } else {
            let (_handle, short) = shorten(folder)?;
            rustix::net::bind(&socket, &SocketAddrUnix::new(short.join(name))?)?;
        }
        let bound = Self {
            name: SocketName { inode: inode(&path)?, path },
            listener: socket.into(),
            is_owned: true.into(),
        };
        if fs::symlink_metadata(bound.path())?.mode() & 0o777 != 0o600 {
            fs::set_permissions(bound.path(), fs::Permissions::from_mode(0o600))?;
        }
        rustix::net::listen(&bound.listener, BACKLOG)?;
        Ok(bound)
    }

    pub fn name(&self) -> &SocketName {
        &self.name
    }

    pub fn path(&self) -> &Path {
        &self.name.path
    }

    pub fn listener(&self) -> &UnixListener {
        &self.listener
    }
}

impl SocketName {
    /// Names the file for good. In a shared folder, its path could be swapped for a link.
    pub fn handle(&self) -> io::Result<File> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = File::from(rustix::fs::open(&self.path, flags, Mode::empty())?);
        if handle.metadata().map(|meta| (meta.dev(), meta.ino()))? != self.inode {
            return Err(io::Error::other("somebody has replaced it"));
        }
        Ok(handle)
    }

    /// Lets a Unix group connect, or with `None` only the owner. Those who are connected stay.
    pub fn share(&self, group: Option<&UnixGroup>) -> io::Result<()> {
        let handle = self.handle()?;
        let file = descriptor_path(&handle);
        std::os::unix::fs::chown(&file, None, group.map(|group| group.id))?;
        fs::set_permissions(file, fs::Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }))
    }

    pub fn remove(&self) -> io::Result<()> {
        if self.is_in_place() { fs::remove_file(&self.path) } else { Ok(()) }
    }

    /// False once somebody has removed or replaced the path.
    pub fn is_in_place(&self) -> bool {
        inode(&self.path).is_ok_and(|inode| inode == self.inode)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if *self.is_owned.get_mut()
            && let Err(error) = self.name.remove()
        {
            log::warn!("cannot remove the socket {:?}: {error}", self.path());
        }
    }
}

/// The first folder that would keep a member of `group` from reaching `socket`, going by modes alone.
pub fn barrier<'a>(socket: &'a Path, group: &UnixGroup) -> Option<&'a Path> {
    let bars = |meta: fs::Metadata| meta.mode() & if meta.gid() == group.id { 0o010 } else { 0o001 } == 0;
    socket.ancestors().skip(1).filter(|folder| fs::metadata(folder).is_ok_and(bars)).last()
}

/// Makes sure that `path` is free, and says whether that took removing a dead daemon's socket.
/// One that is live has `patience` to go.
pub fn vacate(path: &Path, patience: Duration) -> anyhow::Result<bool> {
    if !holds_socket(path)? {
        return Ok(false);
    }
    let _lock = lock_folder(path)?;
    remove_if_stale(path, patience)
}

/// Whether a socket lies at `path`. Anything else there, or a missing folder, is an error.
pub fn holds_socket(path: &Path) -> anyhow::Result<bool> {
    match fs::symlink_metadata(path) {
        Ok(meta) if meta.file_type().is_socket() => Ok(true),
        Ok(_) => bail!("{path:?} exists and is not a socket; move it away or choose another path"),
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot use {path:?} for a socket"))
        }
        Err(_) if folder_of(path).is_dir() => Ok(false),
        Err(_) => bail!("the folder of the socket {path:?} does not exist; create it or choose another path"),
    }
}

fn remove_if_stale(path: &Path, patience: Duration) -> anyhow::Result<bool> {
    let deadline = Instant::now() + patience;
    while holds_socket(path)? {
        match connect_with(path, SocketFlags::NONBLOCK) {
            Err(Errno::CONNREFUSED) => {
                // The daemon that left it may have been waiting to remove it.
                if let Some(error) =
                    fs::remove_file(path).err().filter(|it| it.kind() != io::ErrorKind::NotFound)
                {
                    return Err(error).with_context(|| format!("cannot remove the stale socket {path:?}"));
                }
                log::info!("took over the stale socket {path:?}");
                return Ok(true);
            }
            Ok(_) | Err(Errno::AGAIN | Errno::NOENT) if Instant::now() < deadline => {}
            Ok(_) | Err(Errno::AGAIN | Errno::NOENT) => bail!(
                "the socket {path:?} is in use by a running daemon; stop that one, or give this policy other \
                 listen and control paths"
            ),
            Err(error) => {
                return Err(error).with_context(|| format!("cannot tell whether {path:?} is in use"));
            }
        }
        std::thread::sleep(RETRY_PAUSE);
    }
    Ok(false)
}

/// Keeps two starting daemons from both finding a socket stale, and one removing the other's new one.
fn lock_folder(socket: &Path) -> anyhow::Result<Option<File>> {
    let folder = folder_of(socket);
    let Ok(handle) = File::open(folder) else { return Ok(None) };
    let deadline = Instant::now() + 5 * TEARDOWN;
    // On a filesystem with no locks, going on is better than never restarting.
    while rustix::fs::flock(&handle, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
        if Instant::now() > deadline {
            bail!(
                "another process keeps {folder:?} locked; if no daemon uses {socket:?}, remove that socket"
            );
        }
        std::thread::sleep(RETRY_PAUSE);
    }
    Ok(Some(handle))
}

/// Connects, however long the path is.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    Ok(connect_with(path, SocketFlags::empty())?.into())
}

fn connect_with(path: &Path, flags: SocketFlags) -> Result<OwnedFd, Errno> {
    let socket = new_socket(flags)?;
    let short = (path.as_os_str().len() > LONGEST_PATH_BYTES).then(|| shorten(path)).transpose()?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(short.as_ref().map_or(path, |(_, short)| short))?)?;
    Ok(socket)
}

fn new_socket(flags: SocketFlags) -> Result<OwnedFd, Errno> {
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None)
}

/// A short name for `path`, good while the handle is open.
fn shorten(path: &Path) -> Result<(OwnedFd, PathBuf), Errno> {
    let handle = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let short = descriptor_path(&handle);
    Ok((handle, short))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn inode(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|meta| (meta.dev(), meta.ino()))
}
