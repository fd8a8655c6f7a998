//! Reads a policy file, and saves a change to each of its first groups.
#![no_main]

use iofair::policy::{Change, Policy, Source, Sources};

fn source(text: &str) -> Source {
    Source::new("/policy.toml".as_ref(), text.to_owned()).expect("an absolute path")
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let policy = match Policy::parse(&source(text)) {
        Ok(policy) => policy,
        Err(error) => return assert!(error.0.starts_with("/policy.toml:"), "no place in: {error}"),
    };
    let settings =
        |policy: &Policy| -> Vec<_> { policy.groups.values().map(|group| group.settings).collect() };
    for group in policy.groups.keys().take(3) {
        let words = ["weight=7", "max=", "read-max=5MB/s,10iops"].map(str::to_owned);
        let change = Change::parse(group, &words).expect("a valid change");
        let sources = Sources::from(source(text));
        if let Ok(edit) = change.written(&sources) {
            let applied = change.applied(&policy, &mut Vec::new()).expect("what is saved also applies");
            let reread = Policy::parse_all(&sources.edited(&edit)).expect("what is saved can be read");
            assert_eq!((settings(&reread), reread.images()), (settings(&applied), policy.images()));
        }
    }
});
