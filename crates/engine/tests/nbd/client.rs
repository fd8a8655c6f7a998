//! A small NBD client, written from the specification and sharing no code with the server.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

pub const READ: u16 = 0;
pub const WRITE: u16 = 1;
pub const DISCONNECT: u16 = 2;
pub const FLUSH: u16 = 3;
pub const TRIM: u16 = 4;
pub const ZERO: u16 = 6;
pub const STATUS: u16 = 7;

pub const FUA: u16 = 1;
pub const NO_HOLE: u16 = 2;

/// A read's data or the extent descriptors, or else the error's number.
pub type Answer = Result<Vec<u8>, u32>;

struct Pending {
    offset: u64,
    data: Vec<u8>,
    received: usize,
}

pub struct Client {
    pub socket: UnixStream,
    pub size: u64,
    structured: bool,
    next_cookie: u64,
    pending: HashMap<u64, Pending>,
}

impl Client {
    /// Fails with the type of the server's error reply.
    pub fn connect(path: &Path, export: &str, structured: bool) -> Result<Self, u32> {
        let socket = UnixStream::connect(path).unwrap();
        // Only so that a hang ends the test.
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let mut client = Self { socket, size: 0, structured, next_cookie: 0, pending: HashMap::new() };
        assert_eq!(client.bytes(18).unwrap(), b"NBDMAGICIHAVEOPT\0\x03");
        client.socket.write_all(&3u32.to_be_bytes()).unwrap();
        let string = |text: &str| [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat();
        if structured {
            client.option(8, &[])?;
            client.option(10, &[string(export), vec![0, 0, 0, 1], string("base:allocation")].concat())?;
        }
        let about = client.option(7, &[string(export), vec![0, 0]].concat())?;
        client.size = u64::from_be_bytes(about[0][2..10].try_into().unwrap());
        Ok(client)
    }

    fn option(&mut self, code: u32, payload: &[u8]) -> Result<Vec<Vec<u8>>, u32> {
        let head = [code, payload.len() as u32].map(u32::to_be_bytes).concat();
        self.socket.write_all(&[b"IHAVEOPT", &head[..], payload].concat()).unwrap();
        let mut replies = Vec::new();
        loop {
            let [_, _, kind, len] = [8, 4, 4, 4].map(|width| self.number(width).unwrap());
            let payload = self.bytes(len as usize).unwrap();
            match kind as u32 {
                1 => return Ok(replies),
                kind if kind >> 31 == 1 => return Err(kind),
                _ => replies.push(payload),
            }
        }
    }

    /// Returns the cookie. The payload need not be as long as the request says.
    pub fn send(&mut self, kind: u16, flags: u16, offset: u64, len: usize, payload: &[u8]) -> u64 {
        self.next_cookie += 1;
        let message = [
            &0x2560_9513u32.to_be_bytes()[..],
            &flags.to_be_bytes(),
            &kind.to_be_bytes(),
            &self.next_cookie.to_be_bytes(),
            &offset.to_be_bytes(),
            &(len as u32).to_be_bytes(),
            payload,
        ];
        self.socket.write_all(&message.concat()).unwrap();
        let data = vec![0; if kind == READ { len } else { 0 }];
        self.pending.insert(self.next_cookie, Pending { offset, data, received: 0 });
        self.next_cookie
    }

    /// The next request to be answered. Fails when the connection has ended.
    pub fn receive(&mut self) -> io::Result<(u64, Answer)> {
        loop {
            assert_eq!(self.number(4)?, if self.structured { 0x668e_33ef } else { 0x6744_6698 });
            let (code, cookie) = (self.number(4)? as u32, self.number(8)?);
            let mut pending = self.pending.remove(&cookie).expect("one answer for each request");
            if !self.structured {
                return Ok((cookie, if code == 0 { Ok(self.bytes(pending.data.len())?) } else { Err(code) }));
            }
            let len = self.number(4)? as usize;
            let payload = self.bytes(len)?;
            match code & 0xffff {
                0 => {}
                1 => {
                    let start = u64::from_be_bytes(payload[..8].try_into().unwrap()) - pending.offset;
                    pending.data[start as usize..][..len - 8].copy_from_slice(&payload[8..]);
                    pending.received += len - 8;
                }
                5 => return Ok((cookie, Ok(payload[4..].to_vec()))),
                _ => return Ok((cookie, Err(u32::from_be_bytes(payload[..4].try_into().unwrap())))),
            }
            if code >> 16 == 1 {
                assert_eq!(pending.received, pending.data.len());
                return Ok((cookie, Ok(pending.data)));
            }
            self.pending.insert(cookie, pending);
        }
    }

    pub fn call(&mut self, kind: u16, flags: u16, offset: u64, len: usize, payload: &[u8]) -> Answer {
        let sent = self.send(kind, flags, offset, len, payload);
        let (cookie, answer) = self.receive().unwrap();
        assert_eq!(cookie, sent);
        answer
    }

    pub fn read(&mut self, offset: u64, len: usize) -> Answer {
        self.call(READ, 0, offset, len, &[])
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) {
        self.call(WRITE, 0, offset, data.len(), data).unwrap();
    }

    /// Lengths, each with whether it is a hole.
    pub fn extents(&mut self, offset: u64, len: usize) -> Vec<(usize, bool)> {
        let descriptors = self.call(STATUS, 0, offset, len, &[]).unwrap();
        let parse =
            |bytes: &[u8]| (u32::from_be_bytes(bytes[..4].try_into().unwrap()) as usize, bytes[7] == 3);
        descriptors.chunks(8).map(parse).collect()
    }

    /// Whether the server closes the connection without another answer.
    pub fn is_closed(&mut self) -> bool {
        self.receive().is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock)
    }

    fn bytes(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.socket.read_exact(&mut bytes).map(|()| bytes)
    }

    fn number(&mut self, width: usize) -> io::Result<u64> {
        Ok(self.bytes(width)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }
}
