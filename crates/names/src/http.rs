//! One GET over a connection of any kind. HTTP/1.0 keeps the body in one piece, which ends with the connection.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::time::Instant;

const LONGEST_HEAD_BYTES: u64 = 64 << 10;
const MOST_HEADERS: usize = 64;

/// Returns the body, unread. `headers` are whole lines.
pub fn get<S: Read + Write>(mut stream: S, target: &str, headers: &str) -> io::Result<BufReader<S>> {
    stream.write_all(format!("GET {target} HTTP/1.0\r\n{headers}\r\n").as_bytes())?;
    let (mut body, mut head) = (BufReader::with_capacity(64 << 10, stream), Vec::new());
    loop {
        let room = LONGEST_HEAD_BYTES - head.len() as u64;
        if body.by_ref().take(room).read_until(b'\n', &mut head)? == 0 {
            return Err(io::Error::other("it gave no whole answer"));
        }
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        let status =
            response.parse(&head).map_err(|error| io::Error::other(format!("it speaks no HTTP: {error}")))?;
        match response.code.filter(|_| status.is_complete()) {
            Some(200) => return Ok(body),
            Some(code) => {
                return Err(io::Error::other(format!(
                    "it answered {code} {}",
                    response.reason.unwrap_or_default()
                )));
            }
            None => {}
        }
    }
}

pub fn explain(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => "it does not answer in time".to_owned(),
        _ => error.to_string(),
    }
}

/// A socket's timeout is for each read, so a peer that sends a little now and then would never meet it.
pub struct Until<S>(pub S, pub Instant);

impl<S: Read> Read for Until<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if Instant::now() > self.1 { Err(io::ErrorKind::TimedOut.into()) } else { self.0.read(buffer) }
    }
}

impl<S: Write> Write for Until<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
