//! Fixed newstyle negotiation.

use crate::option::{ALLOCATION_CONTEXT, ContextQuery, InfoQuery, Known, take};
use crate::{ALLOCATION_CONTEXT_ID, Export, Exports, MAX_PAYLOAD, Refusal, Session, TlsRule};

const OPTION_MAGIC: [u8; 8] = *b"IHAVEOPT";
const REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
const FIXED_NEWSTYLE: u16 = 1 << 0;
const NO_ZEROES: u16 = 1 << 1;

/// Strings are at most 4096 bytes, so this holds a name and several queries. More is read and dropped.
const MAX_OPTION_BYTES: usize = 16 << 10;

#[derive(Clone, Copy)]
#[repr(u32)]
enum OptionReply {
    Ack = 1,
    Server = 2,
    Info = 3,
    MetaContext = 4,
    Unsupported = (1 << 31) + 1,
    Policy = (1 << 31) + 2,
    Invalid = (1 << 31) + 3,
    TlsRequired = (1 << 31) + 5,
    Unknown = (1 << 31) + 6,
    TooBig = (1 << 31) + 9,
}

/// An error reply, and its text for the client's user.
type Rejection = (OptionReply, String);

/// How a handshake ends, or is interrupted.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome<T> {
    Transmit(Session, T),
    /// The handshake goes on inside TLS.
    StartTls,
    Close,
}

enum Expecting {
    ClientFlags,
    OptionHeader,
    Payload,
}

/// One client's handshake. Send its [`output`](Self::output), then feed it what it [`wants`](Self::wants).
pub struct Handshake<T> {
    expecting: Expecting,
    missing_bytes: usize,
    input: Vec<u8>,
    output: Vec<u8>,
    outcome: Option<Outcome<T>>,
    option: u32,
    fixed_newstyle: bool,
    no_zeroes: bool,
    inside_tls: bool,
    structured_replies: bool,
    /// The export for which `base:allocation` is selected.
    allocation_for: Option<Vec<u8>>,
}

impl<T> Default for Handshake<T> {
    fn default() -> Self {
        Self {
            expecting: Expecting::ClientFlags,
            missing_bytes: 4,
            input: Vec::new(),
            output: [b"NBDMAGIC".as_slice(), &OPTION_MAGIC, &(FIXED_NEWSTYLE | NO_ZEROES).to_be_bytes()]
                .concat(),
            outcome: None,
            option: 0,
            fixed_newstyle: false,
            no_zeroes: false,
            inside_tls: false,
            structured_replies: false,
            allocation_for: None,
        }
    }
}

impl<T> Handshake<T> {
    /// Bytes for the client.
    pub fn output(&self) -> &[u8] {
        &self.output
    }

    /// Drops the first `count` bytes of the output.
    pub fn sent(&mut self, count: usize) {
        self.output.drain(..count);
    }

    /// How many bytes may be read: never any of the first request, and none while output waits.
    pub fn wants(&self) -> usize {
        if self.output.is_empty() && self.outcome.is_none() { self.missing_bytes } else { 0 }
    }

    /// The end, once all output is sent.
    pub fn take_outcome(&mut self) -> Option<Outcome<T>> {
        self.outcome.take_if(|_| self.output.is_empty())
    }

    /// Takes at most as many bytes as it [`wants`](Self::wants).
    pub fn receive(&mut self, bytes: &[u8], exports: &impl Exports<Opened = T>) {
        self.missing_bytes -= bytes.len();
        // One byte past the limit is kept, to tell that it was passed.
        let room = MAX_OPTION_BYTES + 1 - self.input.len();
        self.input.extend_from_slice(&bytes[..bytes.len().min(room)]);
        while self.missing_bytes == 0 && self.outcome.is_none() {
            let message = std::mem::take(&mut self.input);
            match self.step(&message, exports) {
                Some(next) => (self.expecting, self.missing_bytes) = next,
                None => self.outcome = Some(Outcome::Close),
            }
        }
    }

    /// Handles a whole message and says what comes next, or `None` if the client broke the protocol.
    fn step(&mut self, mut message: &[u8], exports: &impl Exports<Opened = T>) -> Option<(Expecting, usize)> {
        match self.expecting {
            Expecting::ClientFlags => {
                let flags = u32::from_be_bytes(take(&mut message)?);
                if flags & !u32::from(FIXED_NEWSTYLE | NO_ZEROES) != 0 {
                    return None;
                }
                self.fixed_newstyle = flags & u32::from(FIXED_NEWSTYLE) != 0;
                self.no_zeroes = flags & u32::from(NO_ZEROES) != 0;
            }
            Expecting::OptionHeader => {
                if take(&mut message)? != OPTION_MAGIC {
                    return None;
                }
                self.option = u32::from_be_bytes(take(&mut message)?);
                let len = u32::from_be_bytes(take(&mut message)?);
                return (len <= MAX_PAYLOAD).then_some((Expecting::Payload, len as usize));
            }
            Expecting::Payload => match Known::from_code(self.option) {
                Some(Known::ExportName) if self.lacks_tls(exports, TlsRule::Required) => return None,
                Some(Known::ExportName) => self.open_by_name(message, exports)?,
                option => match self.answer_option(option, message, exports) {
                    Ok(()) => self.answer(OptionReply::Ack, &[]),
                    // The volume may be one that only a certificate reveals.
                    Err((OptionReply::Unknown, text))
                        if matches!(option, Some(Known::Info | Known::Go))
                            && self.lacks_tls(exports, TlsRule::Optional) =>
                    {
                        self.answer(OptionReply::TlsRequired, &[text.as_bytes(), b", or connect with TLS"]);
                    }
                    Err((answer, text)) => self.answer(answer, &[text.as_bytes()]),
                },
            },
        }
        Some((Expecting::OptionHeader, 16))
    }

    fn answer_option(
        &mut self,
        option: Option<Known>,
        payload: &[u8],
        exports: &impl Exports<Opened = T>,
    ) -> Result<(), Rejection> {
        if option == Some(Known::SetMetaContext) {
            self.allocation_for = None;
        }
        match option {
            Some(Known::Abort) => self.outcome = Some(Outcome::Close),
            Some(Known::StartTls) => self.start_tls(payload, exports)?,
            _ if self.lacks_tls(exports, TlsRule::Required) => {
                return Err((
                    OptionReply::TlsRequired,
                    "connect with TLS and a client certificate".to_owned(),
                ));
            }
            None | Some(Known::ExportName) => {
                return Err((OptionReply::Unsupported, format!("option {} is not supported", self.option)));
            }
            _ if payload.len() > MAX_OPTION_BYTES => {
                return Err((OptionReply::TooBig, format!("an option may carry {MAX_OPTION_BYTES} bytes")));
            }
            Some(Known::List | Known::StructuredReply) if !payload.is_empty() => return Err(malformed()),
            Some(Known::List) => {
                for name in exports.names() {
                    self.answer(OptionReply::Server, &[&(name.len() as u32).to_be_bytes(), name.as_bytes()]);
                }
            }
            Some(Known::StructuredReply) => self.structured_replies = true,
            Some(Known::Info) => {
                let query = InfoQuery::parse(payload).ok_or_else(malformed)?;
                self.describe(describe(query.name, exports)?, &query);
            }
            Some(Known::Go) => {
                let query = InfoQuery::parse(payload).ok_or_else(malformed)?;
                let export = self.open(query.name, exports)?;
                self.describe(export, &query);
            }
            Some(Known::ListMetaContext) => self.answer_contexts(payload, true, exports)?,
            Some(Known::SetMetaContext) => self.answer_contexts(payload, false, exports)?,
        }
        Ok(())
    }

    fn lacks_tls(&self, exports: &impl Exports, rule: TlsRule) -> bool {
        !self.inside_tls && exports.tls_rule() == rule
    }

    fn start_tls(&mut self, payload: &[u8], exports: &impl Exports) -> Result<(), Rejection> {
        if self.inside_tls || !payload.is_empty() {
            return Err((OptionReply::Invalid, "TLS starts once, by an option with no payload".to_owned()));
        }
        if !self.fixed_newstyle || exports.tls_rule() == TlsRule::Unavailable {
            return Err((OptionReply::Policy, "this server has no TLS; connect without it".to_owned()));
        }
        // Whoever was in between may have altered what was agreed in the clear.
        (self.inside_tls, self.structured_replies, self.allocation_for) = (true, false, None);
        self.outcome = Some(Outcome::StartTls);
        Ok(())
    }

    /// The old way to open an export, which has no way to say why not.
    fn open_by_name(&mut self, name: &[u8], exports: &impl Exports<Opened = T>) -> Option<()> {
        let export = self.open(name, exports).ok()?;
        self.output.extend(export.size.to_be_bytes());
        self.output.extend(export.transmission_flags().to_be_bytes());
        if !self.no_zeroes {
            self.output.extend([0; 124]);
        }
        Some(())
    }

    fn open(&mut self, name: &[u8], exports: &impl Exports<Opened = T>) -> Result<Export, Rejection> {
        let text = str::from_utf8(name).map_err(|_| unknown(name))?;
        let (export, opened) = exports.open(text).map_err(|refusal| match refusal {
            Refusal::Unknown => unknown(name),
            Refusal::Policy(reason) => (OptionReply::Policy, reason),
        })?;
        let block_status = self.allocation_for.as_deref() == Some(name);
        let session = Session { export, structured_replies: self.structured_replies, block_status };
        self.outcome = Some(Outcome::Transmit(session, opened));
        Ok(export)
    }

    fn describe(&mut self, export: Export, query: &InfoQuery) {
        let [about_export, about_name, about_sizes] = [0u16, 1, 3].map(u16::to_be_bytes);
        let flags = export.transmission_flags().to_be_bytes();
        self.answer(OptionReply::Info, &[&about_export, &export.size.to_be_bytes(), &flags]);
        if query.wants_name {
            self.answer(OptionReply::Info, &[&about_name, query.name]);
        }
        let [minimum, preferred, maximum] = [1, 4096, MAX_PAYLOAD].map(u32::to_be_bytes);
        self.answer(OptionReply::Info, &[&about_sizes, &minimum, &preferred, &maximum]);
    }

    fn answer_contexts(
        &mut self,
        payload: &[u8],
        listing: bool,
        exports: &impl Exports<Opened = T>,
    ) -> Result<(), Rejection> {
        if !listing && !self.structured_replies {
            return Err((OptionReply::Invalid, "ask for structured replies first".to_owned()));
        }
        let query = ContextQuery::parse(payload, listing).ok_or_else(malformed)?;
        describe(query.name, exports)?;
        if query.matches_allocation {
            let id = if listing { 0 } else { ALLOCATION_CONTEXT_ID };
            self.answer(OptionReply::MetaContext, &[&id.to_be_bytes(), ALLOCATION_CONTEXT]);
            if !listing {
                self.allocation_for = Some(query.name.to_vec());
            }
        }
        Ok(())
    }

    fn answer(&mut self, answer: OptionReply, fields: &[&[u8]]) {
        let payload = fields.concat();
        self.output.extend(REPLY_MAGIC.to_be_bytes());
        self.output.extend([self.option, answer as u32, payload.len() as u32].map(u32::to_be_bytes).concat());
        self.output.extend(payload);
    }
}

fn describe(name: &[u8], exports: &impl Exports) -> Result<Export, Rejection> {
    str::from_utf8(name).ok().and_then(|name| exports.describe(name)).ok_or_else(|| unknown(name))
}

fn malformed() -> Rejection {
    (OptionReply::Invalid, "the option's payload is malformed".to_owned())
}

fn unknown(name: &[u8]) -> Rejection {
    // Cut short, because the reply is a protocol string too, and escapes take room.
    let name = String::from_utf8_lossy(&name[..name.len().min(256)]);
    (OptionReply::Unknown, format!("there is no volume named {name:?}; list the exports to see their names"))
}
