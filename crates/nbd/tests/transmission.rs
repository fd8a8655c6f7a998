//! Requests get the action, or the error, that the specification names.

use iofair_nbd::{Action, Command, ErrorCode, Export, MAX_PAYLOAD, Reply, Session, Violation};

const SIZE: u64 = 1 << 40;
const FULL: Session =
    Session { export: Export { size: SIZE, read_only: false }, structured_replies: true, block_status: true };
const PLAIN: Session = Session { structured_replies: false, block_status: false, ..FULL };
const READ_ONLY: Session = Session { export: Export { size: SIZE, read_only: true }, ..FULL };

fn parse(session: Session, kind: u16, flags: u16, offset: u64, len: u32) -> Result<Action, Violation> {
    let mut bytes = [0; 28];
    bytes[..4].copy_from_slice(&[0x25, 0x60, 0x95, 0x13]);
    bytes[4..8].copy_from_slice(&[flags.to_be_bytes(), kind.to_be_bytes()].concat());
    bytes[16..24].copy_from_slice(&offset.to_be_bytes());
    bytes[24..].copy_from_slice(&len.to_be_bytes());
    Command::parse(&bytes, &session).map(|command| command.action)
}

#[test]
fn good_requests_are_understood() {
    assert_eq!(parse(FULL, 0, 1, SIZE - 1, 1), Ok(Action::Read));
    assert_eq!(parse(PLAIN, 1, 1, 3, MAX_PAYLOAD), Ok(Action::Write));
    assert_eq!(parse(READ_ONLY, 3, 0, 0, 0), Ok(Action::Flush));
    assert_eq!(parse(FULL, 4, 0, 0, u32::MAX), Ok(Action::Trim));
    assert_eq!(parse(READ_ONLY, 5, 0, 0, u32::MAX), Ok(Action::Answer { result: Ok(()), payload: 0 }));
    assert_eq!(parse(FULL, 6, 16, 0, u32::MAX), Ok(Action::Zero { no_hole: false, fast: true }));
    assert_eq!(parse(FULL, 7, 8, 0, 1), Ok(Action::BlockStatus { only_one: true }));
}

#[test]
fn bad_requests_get_their_error_and_a_write_keeps_its_payload() {
    let cases = [
        (parse(FULL, 0, 0, SIZE, 1), ErrorCode::Invalid, 0),
        (parse(FULL, 0, 0, u64::MAX, 2), ErrorCode::Invalid, 0),
        (parse(FULL, 0, 0, 0, MAX_PAYLOAD + 1), ErrorCode::Overflow, 0),
        (parse(PLAIN, 0, 0, 0, MAX_PAYLOAD + 1), ErrorCode::Invalid, 0),
        (parse(FULL, 1, 0, SIZE - 1, 2), ErrorCode::NoSpace, 2),
        (parse(FULL, 1, 2, 0, 512), ErrorCode::Invalid, 512),
        (parse(READ_ONLY, 1, 0, 0, 512), ErrorCode::Permission, 512),
        (parse(FULL, 3, 0, 0, 1), ErrorCode::Invalid, 0),
        (parse(FULL, 4, 0, SIZE, 1), ErrorCode::Invalid, 0),
        (parse(READ_ONLY, 4, 0, 0, 1), ErrorCode::Permission, 0),
        (parse(FULL, 5, 1 << 9, 0, 1), ErrorCode::Invalid, 0),
        (parse(FULL, 6, 0, SIZE, 1), ErrorCode::NoSpace, 0),
        (parse(READ_ONLY, 6, 0, 0, 1), ErrorCode::Permission, 0),
        (parse(FULL, 7, 0, 0, 0), ErrorCode::Invalid, 0),
        (parse(PLAIN, 7, 0, 0, 1), ErrorCode::Invalid, 0),
        (parse(FULL, 99, 0, 0, 512), ErrorCode::Invalid, 0),
    ];
    for (index, (action, code, payload)) in cases.into_iter().enumerate() {
        assert_eq!(action, Ok(Action::Answer { result: Err(code), payload }), "case {index}");
    }
}

#[test]
fn what_cannot_be_skipped_ends_the_connection() {
    assert_eq!(parse(FULL, 1, 0, 0, u32::MAX), Err(Violation::Oversized(u32::MAX)));
    assert_eq!(Command::parse(&[0; 28], &FULL), Err(Violation::Magic(0)));
}

#[test]
fn replies_are_laid_out_as_specified() {
    let hex = |reply: Reply| reply.as_bytes().iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let cases = [
        (Reply::done(&PLAIN, 9, Err(ErrorCode::Io)), "67446698 00000005 0000000000000009"),
        (Reply::done(&FULL, 9, Ok(())), "668e33ef 0001 0000 0000000000000009 00000000"),
        (
            Reply::done(&FULL, 9, Err(ErrorCode::NoSpace)),
            "668e33ef 0001 8001 0000000000000009 00000006 0000001c 0000",
        ),
        (Reply::data(9, 16, 1, false), "668e33ef 0000 0001 0000000000000009 00000009 0000000000000010"),
        (Reply::block_status(9, 8), "668e33ef 0001 0005 0000000000000009 0000000c 00000001"),
    ];
    for (reply, expected) in cases {
        assert_eq!(hex(reply), expected.replace(' ', ""));
    }
}
