//! Reads a control message as the daemon and as a command would, and carries out a `set`.
#![no_main]

use std::sync::LazyLock;

use iofair::control::{Reply, Request, decode};
use iofair::policy::{Change, Policy, Source, Sources};

const POLICY: &str = "[group.a]\nmax = \"5MB/s\"\nburst = \"1s\"\n[group.\"a/b\"]\nweight = 5 # kept\n";

static RUNNING: LazyLock<(Sources, Policy)> = LazyLock::new(|| {
    let source = Source::new("/policy.toml".as_ref(), POLICY.to_owned()).expect("an absolute path");
    let policy = Policy::parse(&source).expect("a valid policy");
    (source.into(), policy)
});

libfuzzer_sys::fuzz_target!(|line: &[u8]| {
    let _ = decode::<Reply>(line);
    if let Ok(Request::Set { group, assignments, .. }) = decode(line)
        && let Ok(change) = Change::parse(&group, &assignments)
        && change.applied(&RUNNING.1, &mut Vec::new()).is_ok()
    {
        change.written(&RUNNING.0).expect("whatever set accepts, it can save");
    }
});
