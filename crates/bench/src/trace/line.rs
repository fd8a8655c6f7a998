//! What one line of a trace says, whatever its format.

use std::borrow::Cow;
use std::time::Duration;

use iofair_sched::Op;

use crate::input::excerpt;

pub enum Line<'a> {
    Other,
    Wait(Duration),
    /// This many requests are missing here.
    Lost(u64),
    /// One device passes its requests on to another.
    Remap {
        upper: &'a str,
        lower: &'a str,
    },
    Request(Request<'a>),
}

pub struct Request<'a> {
    /// From any origin.
    pub time: Option<Duration>,
    /// Or device, or volume.
    pub file: Cow<'a, str>,
    /// The process, group or disk that sent it. Empty if the format names none.
    pub tenant: Cow<'a, str>,
    /// `None` where each request has just one line.
    pub event: Option<Event>,
    pub op: Op,
    pub offset: u64,
    pub len: u64,
    /// It asks for a flush ahead of itself.
    pub flushes_first: bool,
}

impl<'a> Request<'a> {
    pub fn new(time: Option<Duration>, file: Cow<'a, str>, op: Op, offset: u64, len: u64) -> Self {
        Self { time, file, tenant: "".into(), event: None, op, offset, len, flushes_first: false }
    }
}

/// The points in a request's life that blkparse may show, the closest to the application first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub enum Event {
    Queued,
    Inserted,
    Issued,
    Completed,
}

pub fn number(what: &str, text: Option<&str>) -> Result<u64, String> {
    let text = text.filter(|text| !text.is_empty()).ok_or_else(|| format!("the {what} is missing"))?;
    text.parse().map_err(|_| format!("the {what} {:?} is not a whole number in plain digits", excerpt(text)))
}
