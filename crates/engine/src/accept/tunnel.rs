//! One client's TLS session, over a socket that never blocks. Where it would, a call fails with `WouldBlock`.

use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};
use std::os::fd::OwnedFd;

use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, sendmsg};
use rustls::ServerConnection;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use super::Tls;

/// Two records. Nothing more is taken while they wait to be sent.
pub(super) const CHUNK_BYTES: usize = 32 << 10;

pub(super) struct NonBlocking<'a>(pub &'a OwnedFd);

impl Read for NonBlocking<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        Ok(recv(self.0, into, RecvFlags::DONTWAIT)?.0)
    }
}

impl Write for NonBlocking<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, pieces: &[IoSlice]) -> io::Result<usize> {
        Ok(sendmsg(
            self.0,
            pieces,
            &mut SendAncillaryBuffer::default(),
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        )?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct Tunnel {
    session: ServerConnection,
}

impl Tunnel {
    pub(super) fn new(tls: &Tls) -> io::Result<Self> {
        Ok(Self { session: ServerConnection::new(tls.0.clone()).map_err(io::Error::other)? })
    }

    pub(super) fn has_output(&self) -> bool {
        self.session.wants_write()
    }

    pub(super) fn flush(&mut self, socket: &OwnedFd) -> io::Result<()> {
        while self.session.wants_write() {
            self.session.write_tls(&mut NonBlocking(socket))?;
        }
        Ok(())
    }

    /// Takes up to [`CHUNK_BYTES`] to send, once what it took before is out.
    pub(super) fn send(&mut self, socket: &OwnedFd, bytes: &[u8]) -> io::Result<usize> {
        self.flush(socket)?;
        self.session.writer().write(&bytes[..bytes.len().min(CHUNK_BYTES)])
    }

    /// Offers `take` what the client has sent, and drops as much as it returns. Zero is the end of the stream.
    pub(super) fn receive(
        &mut self,
        socket: &OwnedFd,
        take: impl FnOnce(&[u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        match self.session.reader().fill_buf().map(|bytes| bytes.is_empty()) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // NBD knows by itself whether its last message is whole.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(0),
            Ok(true) => return Ok(0),
            _ => {
                let mut reader = self.session.reader();
                let count = take(reader.fill_buf()?)?;
                reader.consume(count);
                return Ok(count);
            }
        }
        self.session.read_tls(&mut NonBlocking(socket))?;
        let processed = self.session.process_new_packets().map(drop);
        // The answer in a handshake, or the alert that says why it failed. The rest waits for the next flush.
        let _ = self.flush(socket);
        // So that each call does a bounded amount of work, the caller comes back for the data.
        Err(processed.map_or_else(
            |error| io::Error::new(ErrorKind::InvalidData, error),
            |()| ErrorKind::Interrupted.into(),
        ))
    }

    /// Queues the notice that nothing more will be sent.
    pub(super) fn close(&mut self) {
        self.session.send_close_notify();
    }

    /// The common names and DNS names in the client's certificate, once it is verified.
    pub(super) fn names(&self) -> Option<Vec<String>> {
        let own = self.session.peer_certificates().filter(|_| !self.session.is_handshaking())?.first()?;
        let Ok(Certificate { tbs_certificate: fields, .. }) = Certificate::from_der(own) else {
            return Some(Vec::new());
        };
        let attributes = fields.subject.0.iter().flat_map(|part| part.0.iter());
        let common = attributes.filter(|attribute| attribute.oid == COMMON_NAME);
        let common = common.filter_map(|attribute| String::from_utf8(attribute.value.value().to_vec()).ok());
        let others =
            fields.get::<SubjectAltName>().ok().flatten().map(|(_, names)| names.0).unwrap_or_default();
        let hosts = others.into_iter().filter_map(|name| match name {
            GeneralName::DnsName(host) => Some(host.to_string()),
            _ => None,
        });
        Some(common.chain(hosts).collect())
    }
}
