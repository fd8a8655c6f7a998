//! The options that a client sends during the handshake.

const EXPORT_NAME: u32 = 1;
const ABORT: u32 = 2;
const LIST: u32 = 3;
const START_TLS: u32 = 5;
const INFO: u32 = 6;
const GO: u32 = 7;
const STRUCTURED_REPLY: u32 = 8;
const LIST_META_CONTEXT: u32 = 9;
const SET_META_CONTEXT: u32 = 10;

const INFO_NAME: u16 = 1;

pub(crate) const ALLOCATION_CONTEXT: &[u8] = b"base:allocation";

/// An option that this server knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Known {
    ExportName,
    Abort,
    List,
    StartTls,
    Info,
    Go,
    StructuredReply,
    ListMetaContext,
    SetMetaContext,
}

impl Known {
    pub(crate) fn from_code(code: u32) -> Option<Self> {
        Some(match code {
            EXPORT_NAME => Self::ExportName,
            ABORT => Self::Abort,
            LIST => Self::List,
            START_TLS => Self::StartTls,
            INFO => Self::Info,
            GO => Self::Go,
            STRUCTURED_REPLY => Self::StructuredReply,
            LIST_META_CONTEXT => Self::ListMetaContext,
            SET_META_CONTEXT => Self::SetMetaContext,
            _ => return None,
        })
    }
}

/// The payload of INFO and GO.
pub(crate) struct InfoQuery<'a> {
    pub name: &'a [u8],
    pub wants_name: bool,
}

impl<'a> InfoQuery<'a> {
    pub(crate) fn parse(mut payload: &'a [u8]) -> Option<Self> {
        let name = take_string(&mut payload)?;
        let count = usize::from(u16::from_be_bytes(take(&mut payload)?));
        let wants_name = payload.chunks(2).any(|item| item == INFO_NAME.to_be_bytes());
        (payload.len() == 2 * count).then_some(Self { name, wants_name })
    }
}

/// The payload of LIST_META_CONTEXT and SET_META_CONTEXT.
pub(crate) struct ContextQuery<'a> {
    pub name: &'a [u8],
    pub matches_allocation: bool,
}

impl<'a> ContextQuery<'a> {
    /// Wildcards count only in a `listing`.
    pub(crate) fn parse(mut payload: &'a [u8], listing: bool) -> Option<Self> {
        let name = take_string(&mut payload)?;
        let count = u32::from_be_bytes(take(&mut payload)?);
        let mut matches_allocation = listing && count == 0;
        for _ in 0..count {
            let query = take_string(&mut payload)?;
            matches_allocation |= query == ALLOCATION_CONTEXT || (listing && query == b"base:");
        }
        payload.is_empty().then_some(Self { name, matches_allocation })
    }
}

pub(crate) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (head, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*head)
}

fn take_string<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = u32::from_be_bytes(take(bytes)?);
    bytes.split_off(..usize::try_from(len).ok()?)
}
