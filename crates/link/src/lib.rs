//! Internal to iofair: messages, with open files in them, between its processes.
//!
//! A message is a datagram: two words, then MessagePack with named fields. A long one travels in a memfd, so
//! it is never left half read. After an upgrade two releases talk to each other: a new field needs a default.

mod descriptors;
pub mod group;
pub mod path;

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use descriptors::{Passed, owned, shared};

/// Raised when a message changes its meaning, which rules out `iofair restart` from an earlier release.
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 8;
const INLINE_BYTES: usize = 8 << 10;
/// Linux passes no more at once. The rest follow in datagrams of their own.
const FILES_PER_DATAGRAM: usize = 253;

/// One end. Each direction is for one thread at a time.
#[derive(Debug, Serialize, Deserialize)]
pub struct Link(#[serde(with = "owned")] OwnedFd);

impl Link {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(one), Self(other)))
    }

    /// The link that a parent has given as standard input.
    pub fn to_parent() -> io::Result<Self> {
        io::stdin().as_fd().try_clone_to_owned().map(Self)
    }

    /// After this long, a send or receive fails with `WouldBlock`.
    pub fn set_patience(&self, patience: Option<Duration>) -> io::Result<()> {
        let set = |direction| set_socket_timeout(self, direction, patience);
        Ok(set(Timeout::Send).and(set(Timeout::Recv))?)
    }

    /// What has been sent to this end can still be received, and the other end fails to send more.
    pub fn refuse_more(&self) -> io::Result<()> {
        Ok(rustix::net::shutdown(self, rustix::net::Shutdown::Read)?)
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        descriptors::pack(message, |body, files| {
            let spilled = (body.len() > INLINE_BYTES).then(|| spill(body)).transpose()?;
            let files: Vec<_> = files.iter().copied().chain(spilled.as_ref().map(AsFd::as_fd)).collect();
            let header = [VERSION, files.len() as u32].map(u32::to_ne_bytes);
            let mut batches = files.chunks(FILES_PER_DATAGRAM);
            let inline = if spilled.is_some() { &[] } else { body };
            self.send_datagram(header.as_flattened(), inline, batches.next().unwrap_or_default())?;
            batches.try_for_each(|batch| self.send_datagram(header.as_flattened(), &[], batch))
        })
    }

    /// Fails with `UnexpectedEof` once the other end is closed, and with `InvalidData` for a message that
    /// could not be taken in, after which the next one can.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        let (mut bytes, mut files) = ([0; HEADER_BYTES + INLINE_BYTES], Vec::new());
        let len = self.receive_datagram(&mut bytes, &mut files)?;
        let [version, count] = [0, 1].map(|index| u32::from_ne_bytes(bytes.as_chunks().0[index]));
        if len < HEADER_BYTES || version != VERSION {
            return Err(invalid(format!("a message has version {version}, and this iofair reads {VERSION}")));
        }
        while files.len() < count as usize {
            self.receive_datagram(&mut [0; HEADER_BYTES], &mut files)?;
        }
        let Some(spilled) = files.pop_if(|_| len == HEADER_BYTES) else {
            return descriptors::unpack(&bytes[HEADER_BYTES..len], files);
        };
        let mut body = Vec::new();
        File::from(spilled).read_to_end(&mut body)?;
        descriptors::unpack(&body, files)
    }

    fn send_datagram(&self, header: &[u8], body: &[u8], files: &[BorrowedFd]) -> io::Result<()> {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES_PER_DATAGRAM))];
        let mut extras = SendAncillaryBuffer::new(&mut room);
        if !files.is_empty() {
            extras.push(SendAncillaryMessage::ScmRights(files));
        }
        retry_on_intr(|| sendmsg(self, &[header, body].map(IoSlice::new), &mut extras, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    fn receive_datagram(&self, bytes: &mut [u8], files: &mut Vec<OwnedFd>) -> io::Result<usize> {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES_PER_DATAGRAM))];
        let mut extras = RecvAncillaryBuffer::new(&mut room);
        let received = loop {
            match recvmsg(self, &mut [IoSliceMut::new(bytes)], &mut extras, RecvFlags::CMSG_CLOEXEC) {
                // A peer that left messages unread is reported first, and its last words after that.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                received => break received?,
            }
        };
        for extra in extras.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = extra {
                files.extend(passed);
            }
        }
        match received.bytes {
            0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the process has ended")),
            _ if received.flags.contains(ReturnFlags::CTRUNC) => Err(invalid("too many files are open")),
            len => Ok(len),
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Link {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl From<Link> for OwnedFd {
    fn from(link: Link) -> Self {
        link.0
    }
}

fn spill(body: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("iofair-message", MemfdFlags::CLOEXEC)?);
    file.write_all(body)?;
    file.rewind().map(|()| file)
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;
    use std::os::unix::fs::FileExt;
    use std::path::PathBuf;
    use std::sync::Arc;

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Shared(#[serde(with = "shared")] Arc<File>, #[serde(with = "path")] PathBuf);

    #[test]
    fn any_number_of_files_and_bytes_arrives_whole() {
        let (one, other) = Link::pair().unwrap();
        for (count, len) in [(0, 0), (1, 100), (253, 100), (253, 1 << 20), (300, INLINE_BYTES)] {
            let files: Vec<_> = (0..count).map(|n: u16| Passed(spill(&n.to_ne_bytes()).unwrap())).collect();
            one.send(&(files, "x".repeat(len))).unwrap();
            let (files, text): (Vec<Passed<File>>, String) = other.receive().unwrap();
            assert_eq!((files.len(), text.len()), (count.into(), len));
            for (n, Passed(file)) in (0_u16..).zip(files) {
                let mut bytes = [0; 2];
                file.read_exact_at(&mut bytes, 0).unwrap();
                assert_eq!(bytes, n.to_ne_bytes());
            }
        }
    }

    #[test]
    fn paths_as_bytes_and_as_text_can_stand_for_each_other() {
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        struct AsBytes(#[serde(with = "path::list")] Vec<PathBuf>);

        let ((one, other), paths) = (Link::pair().unwrap(), vec![PathBuf::from("/a"), PathBuf::from("/b")]);
        one.send(&paths).unwrap();
        assert_eq!(other.receive::<AsBytes>().unwrap().0, paths);
        one.send(&AsBytes(paths.clone())).unwrap();
        assert_eq!(other.receive::<Vec<PathBuf>>().unwrap(), paths);
    }

    #[test]
    fn a_shared_file_stays_one_and_a_path_need_not_be_text() {
        let ((one, other), file) = (Link::pair().unwrap(), Arc::new(spill(b"").unwrap()));
        let path = PathBuf::from(std::ffi::OsString::from_vec(vec![b'/', 0xff]));
        one.send(&"something else").unwrap();
        one.send(&[(); 2].map(|()| Shared(Arc::clone(&file), path.clone()))).unwrap();
        drop(one);
        let receive = || other.receive::<[Shared; 2]>().map_err(|error| error.kind());
        assert_eq!(receive().err(), Some(io::ErrorKind::InvalidData));
        let [first, second] = receive().unwrap();
        assert!(Arc::ptr_eq(&first.0, &second.0) && first.1 == path);
        assert_eq!(receive().err(), Some(io::ErrorKind::UnexpectedEof));
    }
}
