//! Takes a client's bytes through the handshake and then as requests.
#![no_main]

use iofair_nbd::{Action, Command, Export, Exports, Handshake, MAX_PAYLOAD, Outcome, Refusal, Session};

struct Two;

impl Exports for Two {
    type Opened = ();

    fn names(&self) -> Vec<String> {
        vec!["rw".into(), "ro".into()]
    }

    fn describe(&self, name: &str) -> Option<Export> {
        matches!(name, "rw" | "ro").then(|| Export { size: (5 << 30) + 512, read_only: name == "ro" })
    }

    fn open(&self, name: &str) -> Result<(Export, ()), Refusal> {
        Ok((self.describe(name).ok_or(Refusal::Unknown)?, ()))
    }
}

/// All that the server sent, its session, and the bytes that it left unread.
fn negotiate(mut input: &[u8], step: usize) -> (Vec<u8>, Option<Session>, &[u8]) {
    let (mut handshake, mut output) = (Handshake::default(), Vec::new());
    loop {
        output.extend(handshake.output());
        handshake.sent(handshake.output().len());
        match handshake.take_outcome() {
            Some(Outcome::Transmit(session, ())) => return (output, Some(session), input),
            None if !input.is_empty() => assert!(handshake.wants() > 0, "it neither reads nor ends"),
            _ => return (output, None, input),
        }
        let (bytes, rest) = input.split_at(handshake.wants().min(step).min(input.len()));
        handshake.receive(bytes, &Two);
        input = rest;
    }
}

fn check(command: Command, session: &Session) {
    let Command { action, offset, len, .. } = command;
    let changes = matches!(action, Action::Write | Action::Trim | Action::Zero { .. });
    assert!(!(changes && session.export.read_only));
    if changes || matches!(action, Action::Read | Action::BlockStatus { .. }) {
        assert!(len > 0 && offset + u64::from(len) <= session.export.size);
    }
    match action {
        Action::Read | Action::Write => assert!(len <= MAX_PAYLOAD),
        Action::Answer { payload, .. } => assert!(payload <= MAX_PAYLOAD),
        Action::BlockStatus { .. } => assert!(session.structured_replies && session.block_status),
        _ => {}
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let whole = negotiate(input, usize::MAX);
    assert_eq!(whole, negotiate(input, 7), "it matters how the bytes arrive");
    if let (_, Some(session), requests) = whole {
        let commands = requests.as_chunks().0.iter().filter_map(|bytes| Command::parse(bytes, &session).ok());
        commands.for_each(|command| check(command, &session));
    }
});
