//! Ways in for the fuzz targets.

use std::fs::File;
use std::os::fd::OwnedFd;

use iofair_disk::Image;

use crate::cache::Leftover;
use crate::client::Connection;
use crate::{Client, Ticket, vhost};

/// A VM that has just connected.
pub fn vm(volume: &str, socket: OwnedFd) -> Client {
    let ticket = Ticket { volume: volume.into(), ..Ticket::default() };
    Client { ticket, connection: Connection::Vhost(vhost::Parked::new(socket)) }
}

/// Returns the number of bytes that a cache file has given to the image.
pub fn write_out(cache: File, image: &Image) -> Result<u64, String> {
    Leftover::read(cache)?.write_out(image, &|_, write| write()).map_err(|error| error.to_string())
}
