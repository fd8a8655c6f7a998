//! Recorded traffic: fio's iologs, blkparse's text, the public CSV traces and `iofair trace --json`.
//!
//! A trace is surveyed once, which checks it and spools its requests for the replays. Its length costs no memory.

mod blkparse;
mod csv;
mod format;
mod iolog;
mod json;
mod line;
mod lines;
mod player;
mod spool;
mod survey;

pub use self::format::{Format, unknown_format};
pub use self::player::{Entry, Player, Replay};
pub use self::survey::{Survey, Tenant, Tenants};
