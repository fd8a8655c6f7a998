//! Plays a VM: the input's start is its memory, and the rest its messages.
#![no_main]

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{ErrorKind, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock};

use iofair_disk::Image;
use iofair_engine::{Disks, Engine, Group, Host, Layout, Volume};
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

const GIVEN_BYTES: usize = 512;
const VOLUME_BYTES: usize = 1 << 16;
const GET_QUEUE_NUM: u8 = 17;

struct Nobody;

impl Host for Nobody {
    fn on_closed(&self, _: u64) {}

    fn opened_devices(&self) -> BTreeSet<u32> {
        BTreeSet::new()
    }
}

/// The volume lies between two blank stretches of its own size.
static SERVER: LazyLock<(Arc<Disks>, File)> = LazyLock::new(|| {
    let (disks, file) =
        (Disks::new(Arc::new(Nobody)).unwrap(), iofair_fuzz::file_in_memory(3 * VOLUME_BYTES));
    let image = Image::scratch(file.try_clone().unwrap(), VOLUME_BYTES as u64, VOLUME_BYTES as u64).unwrap();
    let groups = vec![Group::new("v", Default::default())];
    let layout = Layout { groups, volumes: vec![Volume::new("v", "v", image)], ..Layout::default() };
    let engine = Box::leak(Box::new(Engine::new(Arc::clone(&disks), Default::default(), |_| Vec::new())));
    engine.commit(engine.prepare(layout).unwrap(), &mut |_| BTreeMap::new());
    (disks, file)
});

fn send(socket: &UnixStream, code: u8, flags: u8, payload: &[u8], files: &[BorrowedFd]) {
    let header = [u32::from(code), flags.into(), payload.len() as u32].map(u32::to_ne_bytes);
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut extras = SendAncillaryBuffer::new(&mut room);
    extras.push(SendAncillaryMessage::ScmRights(files));
    let parts = [IoSlice::new(header.as_flattened()), IoSlice::new(payload)];
    let _ = sendmsg(socket, &parts, &mut extras, SendFlags::NOSIGNAL);
}

/// False if the server has hung up. One that does neither is caught by the fuzzer's timeout.
fn still_answers(mut socket: &UnixStream) -> bool {
    send(socket, GET_QUEUE_NUM, 1, &[], &[]);
    loop {
        let mut header = [0; 12];
        if let Err(error) = socket.read_exact(&mut header) {
            assert!(matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset));
            return false;
        }
        let [code, _, len] = [0, 1, 2].map(|index| u32::from_ne_bytes(header.as_chunks().0[index]));
        socket.read_exact(&mut vec![0; len as usize]).unwrap();
        if code == u32::from(GET_QUEUE_NUM) {
            return true;
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((given, mut messages)) = input.split_at_checked(GIVEN_BYTES) else { return };
    let ((disks, image), (socket, theirs)) = (&*SERVER, UnixStream::pair().unwrap());
    let [memory, journal] = [(); 2].map(|()| iofair_fuzz::file_in_memory(1 << 16));
    memory.write_all_at(given, 0).unwrap();
    let (notifier, channel) = (eventfd(1, EventfdFlags::NONBLOCK).unwrap(), UnixStream::pair().unwrap());
    let offered = [memory.as_fd(), journal.as_fd(), notifier.as_fd(), channel.0.as_fd()];
    disks.adopt(0, iofair_engine::fuzz::vm("v", theirs.into()));
    while let [code, flags, chosen, len, rest @ ..] = messages {
        let files: Vec<_> = (0..4).filter(|bit| chosen >> bit & 1 == 1).map(|bit| offered[bit]).collect();
        let payload;
        (payload, messages) = rest.split_at(rest.len().min(usize::from(*len)));
        send(&socket, *code, *flags, payload, &files);
        if !still_answers(&socket) {
            break;
        }
    }
    for neighbour in [0, 2 * VOLUME_BYTES as u64] {
        let mut bytes = [0; VOLUME_BYTES];
        image.read_exact_at(&mut bytes, neighbour).unwrap();
        assert!(bytes == [0; VOLUME_BYTES], "it wrote outside its volume");
    }
});
