//! The engine, driven through real sockets by a client that can misbehave.
#![allow(clippy::unwrap_used)]

mod changes;
mod client;
mod data;
mod endings;
mod fixture;
mod limits;
