//! Answers Prometheus over HTTP, from a fresh status each time.

mod page;

use std::net::{TcpListener, TcpStream};

use iofair::os::exchange::Exchanges;
use iofair::status::Status;
use iofair_link::Passed;
use rustix::event::PollFd;

/// Each may hold a whole page, which has a few megabytes with a thousand groups.
const MOST_SCRAPERS: usize = 16;
const LONGEST_REQUEST_BYTES: usize = 16 << 10;
const MOST_HEADERS: usize = 64;

#[derive(Default)]
pub struct Metrics(Exchanges<TcpStream, MOST_SCRAPERS>);

impl Metrics {
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.0.interests()
    }

    pub fn is_idle(&self) -> bool {
        self.0.is_idle()
    }

    /// Takes each connection as far as it goes without waiting. The listeners must not block.
    pub fn serve(&mut self, listeners: &[Passed<TcpListener>], status: impl Fn() -> Status) {
        listeners.iter().for_each(|listener| self.0.admit(listener.0.accept()));
        self.0.serve(|received, _| respond(received, &status).map(String::into_bytes));
    }
}

/// `None` while the request is not whole.
fn respond(received: &[u8], status: impl Fn() -> Status) -> Option<String> {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(received);
    let path = request.path.and_then(|target| target.split('?').next());
    let refuse = |status| (status, "this port answers GET /metrics only\n".to_owned());
    let (status, body) = match (parsed, request.method, path) {
        (Ok(httparse::Status::Partial), ..) if received.len() <= LONGEST_REQUEST_BYTES => return None,
        (Ok(httparse::Status::Partial) | Err(_), ..) => refuse("400 Bad Request"),
        (_, Some("GET" | "HEAD"), Some("/metrics")) => ("200 OK", page::render(&status())),
        (_, Some("GET" | "HEAD"), _) => refuse("404 Not Found"),
        _ => refuse("405 Method Not Allowed"),
    };
    Some(format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if request.method == Some("HEAD") { "" } else { &body },
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_request_gets_its_status() {
        let endless = format!("GET /metrics HTTP/1.1\r\nA: {}", "a".repeat(LONGEST_REQUEST_BYTES));
        for (request, status) in [
            ("GET /metrics?a=b HTTP/1.1\r\nHost: x\r\n\r\n", Some("200")),
            ("GET /metrics HTTP/1.0\n\n", Some("200")),
            ("GET /metrics HTTP/1.1\r\nHost:", None),
            ("GET / HTTP/1.1\r\n\r\n", Some("404")),
            ("POST /metrics HTTP/1.1\r\n\r\n", Some("405")),
            ("\x16\x03\x01", Some("400")),
            (&endless, Some("400")),
        ] {
            let reply = respond(request.as_bytes(), Status::default);
            assert_eq!(reply.as_deref().and_then(|reply| reply.split(' ').nth(1)), status, "{request:?}");
        }
    }
}
