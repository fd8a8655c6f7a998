//! The handshake, byte for byte as the specification has it.
#![allow(clippy::unwrap_used)]

use iofair_nbd::{Export, Exports, Handshake, Outcome, Refusal, Session};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const EXPORT: Export = Export { size: 1 << 30, read_only: false };
const ACK: u32 = 1;
const ERROR: u32 = 1 << 31;

struct Offered;

impl Exports for Offered {
    type Opened = String;

    fn names(&self) -> Vec<String> {
        vec!["db".into(), "full".into()]
    }

    fn describe(&self, name: &str) -> Option<Export> {
        matches!(name, "db" | "full").then_some(EXPORT)
    }

    fn open(&self, name: &str) -> Result<(Export, String), Refusal> {
        match name {
            "db" => Ok((EXPORT, name.into())),
            "full" => Err(Refusal::Policy("no room".into())),
            _ => Err(Refusal::Unknown),
        }
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}

fn option(code: u32, payload: &[u8]) -> Vec<u8> {
    [b"IHAVEOPT", &code.to_be_bytes()[..], &(payload.len() as u32).to_be_bytes(), payload].concat()
}

fn go(name: &str) -> Vec<u8> {
    option(7, &[string(name), vec![0, 0]].concat())
}

fn contexts(code: u32, name: &str, queries: &[&str]) -> Vec<u8> {
    let count = (queries.len() as u32).to_be_bytes().to_vec();
    option(code, &[string(name), count, queries.iter().flat_map(|query| string(query)).collect()].concat())
}

/// What the server sends after its greeting, and how it ends, when it gets at most `step` bytes at a time.
fn converse(flags: u32, options: &[Vec<u8>], step: usize) -> (Vec<u8>, Option<Outcome<String>>) {
    let input = [flags.to_be_bytes().to_vec(), options.concat()].concat();
    let (mut handshake, mut input, mut output) = (Handshake::default(), &input[..], Vec::new());
    loop {
        output.extend_from_slice(handshake.output());
        handshake.sent(handshake.output().len());
        let count = handshake.wants().min(step).min(input.len());
        if count == 0 {
            return (output.split_off(18), handshake.take_outcome());
        }
        handshake.receive(input.split_off(..count).unwrap(), &Offered);
    }
}

/// The type and payload of each reply.
fn replies(options: &[Vec<u8>]) -> Vec<(u32, Vec<u8>)> {
    let (output, _) = converse(3, options, 4096);
    let (mut output, mut replies) = (&output[..], Vec::new());
    while let Some(header) = output.split_off(..20) {
        assert_eq!(header[..8], 0x3e889045565a9u64.to_be_bytes());
        let [kind, len] = [12, 16].map(|at| u32::from_be_bytes(header[at..][..4].try_into().unwrap()));
        replies.push((kind, output.split_off(..len as usize).unwrap().to_vec()));
    }
    replies
}

fn kinds(options: &[Vec<u8>]) -> Vec<u32> {
    replies(options).iter().map(|(kind, _)| *kind).collect()
}

fn transmits(structured_replies: bool, block_status: bool) -> Option<Outcome<String>> {
    Some(Outcome::Transmit(Session { export: EXPORT, structured_replies, block_status }, "db".into()))
}

#[test]
fn go_gives_the_size_the_flags_and_the_block_sizes() {
    let about = [&[0, 0][..], &(1u64 << 30).to_be_bytes(), &[0b1101, 0b0110_1101]].concat();
    let sizes = vec![0, 3, 0, 0, 0, 1, 0, 0, 16, 0, 2, 0, 0, 0];
    assert_eq!(replies(&[go("db")]), [(3, about), (3, sizes), (ACK, vec![])]);
}

#[test]
fn export_name_pads_unless_told_not_to_and_closes_on_an_unknown_name() {
    for (flags, len) in [(0, 134), (1, 134), (3, 10)] {
        let (output, outcome) = converse(flags, &[option(1, b"db")], 1);
        assert_eq!((output.len(), outcome), (len, transmits(false, false)));
    }
    assert_eq!(converse(3, &[option(1, b"other")], 1), (vec![], Some(Outcome::Close)));
}

#[test]
fn refused_options_leave_the_handshake_going() {
    let refused = [
        (option(99, &[7; 100_000]), 1),
        (option(5, &[]), 2),
        (go("full"), 2),
        (option(3, b"x"), 3),
        (option(7, &[0xff; 9]), 3),
        (contexts(10, "db", &["base:allocation"]), 3),
        (go(""), 6),
        (option(7, &[0; 100_000]), 9),
    ];
    for (option, error) in refused {
        assert_eq!(kinds(&[option, go("db")]), [ERROR + error, 3, 3, ACK]);
    }
}

#[test]
fn list_names_every_export_and_abort_is_acknowledged() {
    let options = [option(3, &[]), option(2, b"ignored")];
    assert_eq!(replies(&options), [(2, string("db")), (2, string("full")), (ACK, vec![]), (ACK, vec![])]);
    assert_eq!(converse(3, &options, 5).1, Some(Outcome::Close));
}

#[test]
fn block_status_needs_the_last_selection_to_name_this_export() {
    let outcome = |selections: &[Vec<u8>]| converse(3, &[option(8, &[]), selections.concat(), go("db")], 7).1;
    let good = contexts(10, "db", &["other:thing", "base:allocation"]);
    assert_eq!(outcome(std::slice::from_ref(&good)), transmits(true, true));
    for later in
        [contexts(10, "full", &["base:allocation"]), contexts(10, "db", &["base:"]), option(10, b"x")]
    {
        assert_eq!(outcome(&[good.clone(), later]), transmits(true, false));
    }
    assert_eq!(kinds(&[contexts(9, "db", &[]), contexts(9, "db", &["base:"])]), [4, ACK, 4, ACK]);
}

#[test]
fn unknown_flags_or_a_wrong_magic_close_the_connection() {
    assert_eq!(converse(7, &[go("db")], 64), (vec![], Some(Outcome::Close)));
    assert_eq!(converse(3, &[vec![0; 16]], 64), (vec![], Some(Outcome::Close)));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_options_get_the_same_answers_however_they_are_cut(
        options in vec((2..12u32, vec(0..3u8, 0..14)), 0..6),
        step in 1..9usize,
    ) {
        let options: Vec<_> = options.iter().map(|(code, payload)| option(*code, payload)).collect();
        prop_assert_eq!(converse(3, &options, step), converse(3, &options, usize::MAX));
    }
}
