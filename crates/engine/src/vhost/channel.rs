//! Messages on the control socket, read and sent without waiting.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::cmsg_space;
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::closer::{Closer, PeerFd};
use super::{Violation, require};

const HEADER_BYTES: usize = 12;
const MAX_PAYLOAD_BYTES: usize = 4096;
const MAX_FILES: usize = 32;
/// Linux passes no more at once. It would close those that we had no room for, on our thread.
const MOST_FILES_PASSED: usize = 253;

pub(super) const VERSION: u32 = 1;
const VERSION_MASK: u32 = 3;
const REPLY: u32 = 1 << 2;
const NEEDS_REPLY: u32 = 1 << 3;

/// The message being read.
#[derive(Default)]
pub(super) struct Message {
    pub bytes: Vec<u8>,
    pub files: Vec<PeerFd>,
}

impl Message {
    /// Reads what has come of it, and says whether it is whole. It never reads into the next message.
    pub(super) fn receive(&mut self, socket: impl AsFd, closer: &Closer) -> Result<bool, Violation> {
        closer.check()?;
        loop {
            let (have, mut wanted) = (self.bytes.len(), HEADER_BYTES);
            if have >= HEADER_BYTES {
                require(
                    self.word(1) & (VERSION_MASK | REPLY) == VERSION,
                    "that is not version 1 of vhost-user",
                )?;
                require(self.word(2) as usize <= MAX_PAYLOAD_BYTES, "a message is too long")?;
                wanted += self.word(2) as usize;
            }
            if have == wanted {
                return Ok(true);
            }
            self.bytes.resize(wanted, 0);
            let mut room = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MOST_FILES_PASSED))];
            let mut extras = RecvAncillaryBuffer::new(&mut room);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            let received =
                recvmsg(&socket, &mut [IoSliceMut::new(&mut self.bytes[have..])], &mut extras, flags);
            self.bytes.truncate(have + received.as_ref().map_or(0, |received| received.bytes));
            let received = match received {
                Ok(received) if received.bytes > 0 => received,
                // The end of the stream is reported as a hang-up.
                Ok(_) | Err(Errno::AGAIN | Errno::CONNRESET) => return Ok(false),
                Err(errno) => return Err(errno.into()),
            };
            for extra in extras.drain() {
                if let RecvAncillaryMessage::ScmRights(files) = extra {
                    self.files.extend(files.map(|file| closer.adopt(file)));
                }
            }
            let all_came = !received.flags.contains(ReturnFlags::CTRUNC) && self.files.len() <= MAX_FILES;
            require(all_came, "a message has too many descriptors, or iofair is at its limit of open files")?;
        }
    }

    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.files.clear();
    }

    pub(super) fn code(&self) -> u32 {
        self.word(0)
    }

    pub(super) fn needs_reply(&self) -> bool {
        self.word(1) & NEEDS_REPLY != 0
    }

    pub(super) fn payload(&self) -> &[u8] {
        &self.bytes[HEADER_BYTES..]
    }

    pub(super) fn u16_at(&self, offset: usize) -> Result<u16, Violation> {
        self.field(offset).map(u16::from_ne_bytes)
    }

    pub(super) fn u32_at(&self, offset: usize) -> Result<u32, Violation> {
        self.field(offset).map(u32::from_ne_bytes)
    }

    pub(super) fn u64_at(&self, offset: usize) -> Result<u64, Violation> {
        self.field(offset).map(u64::from_ne_bytes)
    }

    pub(super) fn take_file(&mut self) -> Result<PeerFd, Violation> {
        self.files.pop().ok_or(Violation::Rule("a message lacks its descriptor"))
    }

    pub(super) fn reply(
        &self,
        socket: impl AsFd,
        payload: &[u8],
        file: Option<BorrowedFd>,
    ) -> Result<(), Violation> {
        send(socket, self.code(), VERSION | REPLY, payload, file)
    }

    fn field<const N: usize>(&self, offset: usize) -> Result<[u8; N], Violation> {
        let field = self.payload().get(offset..).and_then(<[u8]>::first_chunk);
        field.copied().ok_or(Violation::Rule("a message is too short"))
    }

    fn word(&self, index: usize) -> u32 {
        u32::from_ne_bytes(self.bytes.as_chunks().0[index])
    }
}

/// A peer that reads its replies always has room for the next.
pub(super) fn send(
    socket: impl AsFd,
    code: u32,
    flags: u32,
    payload: &[u8],
    file: Option<BorrowedFd>,
) -> Result<(), Violation> {
    let header = [code, flags, payload.len() as u32].map(u32::to_ne_bytes);
    let mut room = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let mut extras = SendAncillaryBuffer::new(&mut room);
    if file.is_some() {
        extras.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let parts = [IoSlice::new(header.as_flattened()), IoSlice::new(payload)];
    let sent = sendmsg(socket, &parts, &mut extras, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    require(sent == Ok(HEADER_BYTES + payload.len()), "the VM does not read its replies")
}
