use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const POLICY: &str = r#"listen = ["nbd.sock", "[::1]:10809", "localhost:1"]

[group."batch/backup"]   # implies batch
write_max = ["20MB/s", "2k iops"]
burst = "5s"

[volume.db]
path = "images/café.raw"
size = "1.5G"

[volume.nightly]
path = "/srv/nightly.raw"
offset = 4096
Read-Only = true
group = "batch/backup"
"#;

fn source(text: &str) -> Source {
    Source::new(Path::new("/etc/p.toml"), text.to_owned()).unwrap()
}

fn parse(text: &str) -> Result<Policy, String> {
    Policy::parse(&source(text)).map_err(|error| error.0)
}

fn change(group: &str, words: &str) -> Change {
    Change::parse(group, &words.split(' ').map(str::to_owned).collect::<Vec<_>>()).unwrap()
}

impl Change {
    fn saved(&self, text: &str) -> String {
        self.written(&source(text).into()).unwrap().new.unwrap()
    }
}

#[test]
fn a_policy_is_read_with_its_implied_groups() {
    let policy = parse(POLICY).unwrap();
    let addresses: Vec<String> = policy.addresses().iter().map(Address::to_string).collect();
    assert_eq!(addresses, ["/etc/nbd.sock", "[::1]:10809", "localhost:1"]);
    assert_eq!(policy.groups.keys().collect::<Vec<_>>(), ["batch", "batch/backup", "db"]);
    assert_eq!(policy.groups["batch"].settings, GroupSettings::default());
    assert_eq!(GroupKey::WriteMax.show(&policy.groups["batch/backup"].settings), ["20MB/s", "2000iops"]);
    let [db, nightly] = &policy.images()[..] else { panic!("not two volumes") };
    assert_eq!((db.path.to_str(), db.size), (Some("/etc/images/café.raw"), Some(1_610_612_736)));
    assert_eq!((nightly.offset, nightly.size, nightly.read_only), (4096, None, true));
    assert_eq!(policy.warnings(), [""; 0]);
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let windows = format!("\u{feff}{}", POLICY.replace('\n', "\r\n"));
    assert_eq!(format!("{:?}", parse(&windows).unwrap()), format!("{:?}", parse(POLICY).unwrap()));
}

#[test]
fn an_invisible_character_gets_a_warning_in_a_name_and_none_in_a_comment() {
    let warnings = parse("\u{feff}[group.a] # a\u{a0}b\nunit = 'back\u{200b}up'").unwrap().warnings();
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    assert!(
        warnings[0]
            .contains(":2: the text in quotes has an invisible zero-width space (U+200B) at column 13")
    );
}

#[test]
fn each_mistake_is_blamed_on_its_line_with_a_way_out() {
    for (text, advice) in [
        ("[group.a]\nwieght = 5", r#"did you mean "weight"?"#),
        ("[group.a]\nweight = 0", "1 to 10000"),
        ("[group.a]\nweight = true", "boolean"),
        ("[group.a]\nmax = 500", r#""500iops""#),
        ("[group.a]\nmax = 10MB/s", r#"write max = "10MB/s""#),
        ("[group.a]\nmax = [10MB/s, 5iops]", r#"write max = ["10MB/s", "5iops"]"#),
        ("[group.a]\nweight == 5", "write weight = 5"),
        ("[group.a]\nweight 5", "expected `=`"),
        ("[group.a]\nmax: 10MB/s", r#"write max = "10MB/s""#),
        ("[group.a]\nmax = “10MB/s”", "straight quotes"),
        ("[group.a]\nmax =\u{a0}\"10MB/s\"", "a non-breaking space (U+00A0) at column 6; type a plain space"),
        ("[group.a]\n\u{a0}", "a non-breaking space (U+00A0) at column 1"),
        ("[group.a]\ncgroup = 'a#b'\u{202f}", "a non-breaking space (U+202F) at column 15"),
        ("[group.a]\nweight\u{3000}= 5", "an unusual space (U+3000)"),
        ("[group.a]\nwei\u{ad}ght = 5", "an invisible character (U+00AD) at column 4; remove it"),
        ("[group.a]\npriority = 'idle\u{2060}'", "zero-width space (U+2060)"),
        ("[group.a]\nread-max = '1M'\nread_max = '2M'", "repeats read-max from line 2"),
        ("[group.a]\nweight = 1\nweight = 2", "duplicate key"),
        ("[group.a]\nburst = '1s'", "without a cap"),
        ("[group.a]\nwatermark = '50%'", "without a cap"),
        (
            "[group.a]\nburst-max = '2M'",
            r#"group "a": burst-max (2MiB/s) does nothing without a cap; add max"#,
        ),
        ("[group.a]\nmax = '1M'\nburst-max = '2M'", "without a burst; add"),
        (
            "[group.a]\nmax = '2M'\nburst = '1s'\nburst-max = '2M'",
            "(2MiB/s) is not above max (2MiB/s); raise",
        ),
        (
            "[group.a]\nread-max = '5iops'\nwrite-max = '5iops'\nburst = '1s'\nburst-max = ['1G', '9iops']",
            "(9iops) is not above read-max plus write-max (10iops)",
        ),
        ("[group.a]\nmax = '1M'\nmin = '9iops'\nburst = '1s'\nburst-max = '5iops'", "not above min (9iops)"),
        ("[group.a]\ncgroup = 'x'\neach = { max = '1M', burst-max = '2M' }", "each: burst-max (2MiB/s)"),
        ("[group.a]\nmax = '1MB/s'\nmin = '2MB/s'", "min (2MB/s) is above max (1MB/s)"),
        (
            "[group.a]\nmax = '9iops'\nread-min = '5iops'\nwrite-min = '5iops'",
            "(10iops) is above max (9iops)",
        ),
        ("[group.a]\nlisten = []", "top of the file"),
        ("[group.a]\neach = { max = '1M' }", "without a unit, container, label, vm, pod or cgroup key"),
        ("[group.a]\ncgroup = 'x'\neach = { mxa = '1M' }", r#"each: unknown key "mxa"; did you mean "max"?"#),
        ("[group.a]\ncgroup = []", "is empty"),
        ("\n[group.a.b]", r#"[group."a/b"]"#),
        ("\n[group.a/b]", r#"[group."a/b"]"#),
        ("\n[group.'a//b']", "cannot name a group"),
        ("[group.'é']\n[group.'e\u{301}/kid']", "encoded otherwise on line 1"),
        ("\n[groups.a]", r#"did you mean "group"?"#),
        ("\n[[volume]]", "[volume.NAME]"),
        ("\n[volume.'..']", "cannot name a volume"),
        ("\n[volume.'a/b']", "cannot name a volume"),
        ("\n[volume.a]", "path ="),
        ("[volume.a]\npath = ''", "not a path"),
        ("[volume.a]\npath = '~/a'", "full path"),
        ("[volume.a]\nmax = '1M'", "[group.NAME]"),
        ("[volume.a]\npath = 'a'\nsize = '10MB'", r#""9766KiB" or "10MiB""#),
        ("[volume.a]\npath = 'a'\nsize = 0", "less than a sector"),
        ("[volume.a]\npath = 'a'\noffset = -512", "negative"),
        ("[volume.a]\npath = 'a'\nread-only = 'no'", "true or false"),
        ("[volume.a]\npath = 'a'\nread-only = True", "write read-only = true"),
        ("[group.'b/nightly']\n[volume.a]\npath = 'a'\ngroup = 'nightly'", r#"did you mean "b/nightly"?"#),
        ("[volume.a]\npath = 'a'\ncache = 'none'", "not a cache mode"),
        ("[volume.a]\npath = 'a'\nformat = 'vmdk'", r#""raw" or "qcow2""#),
        ("[volume.a]\npath = 'a'\nexclusive = 'yes'", "true or false"),
        ("include = 'volumes/*.toml'", r#"write "/etc/volumes""#),
        ("include = ['a', 'b']", "a path in quotes"),
        ("backing-folders = ['a', '~/b']", "full path"),
        ("cache-size = '4k'", "under 1 MiB"),
        ("[volume.a]\npath = 'a'\nvhost_user = true", "a socket's path"),
        ("listen = 's'\n[volume.a]\npath = 'a'\nvhost-user = './s'", "its own path"),
        (
            "[volume.a]\npath = 'a'\nvhost-user = 's'\n[volume.b]\npath = 'b'\nvhost-user = 's'",
            "its own path",
        ),
        ("[volume.a]\npath = 'a'\nublk = '/dev/a'", "true or false"),
        ("[group.g]\n[volume.'']\npath = 'a'\ngroup = 'g'\nublk = true", "rename the volume"),
        ("\nmode = 'wacth'", r#"did you mean "watch"?"#),
        ("\ncontainer-sockets = 'tcp://host:2375'", "not a Unix socket"),
        ("\nunit = 'a'", "belongs in a [group.NAME]"),
        ("[group.a]\npod = 'cart'", "NAMESPACE/NAME"),
        ("[group.a]\npod = '*/*'\n[group.'a/shop']", "a/NAMESPACE/NAME"),
        ("[group.a]\ncontainer = []", "is empty"),
        ("[group.a]\nvm = ['a', 'b[']", "not a valid glob"),
        ("[group.a]\nunit = 'a'\nself-service = true", "have no labels"),
        ("[group.a]\nself-service = true", "without a unit, container"),
        ("[group.a]\nvm = '*'\neach = { max = '1M' }\n[group.'a/b']\nmin = '2M'", "is above max"),
        ("\nmetrics = ':9810'", "0.0.0.0:9810"),
        ("\nmetrics = '/run/metrics.sock'", "not HOST:PORT"),
        ("\nsocket-group = 'no such group'", "getent group"),
        ("\nlisten = '0.0.0.0:10809'", "allow-remote-clients"),
        ("\nlisten = '[::]:10809'", "allow-remote-clients"),
        ("\nlisten = 'storage.example:10809'", "allow-remote-clients"),
        ("\nlisten = '127.0.0.1'", "no port"),
        ("\nlisten = 10809", "needs a host"),
        ("\nlisten = '127.0.0.1:70000'", "65535"),
        ("\nlisten = 'nbd://127.0.0.1'", "scheme"),
        ("\nlisten = ['a', './a']", "twice"),
        ("listen = 'a'\n[volume.a]\npath = 'a'", "its own path"),
        ("listen = 'a'\ncontrol = 'a'", "its own path"),
    ] {
        for text in [text.to_owned(), format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))] {
            let error = parse(&text).unwrap_err();
            let place = format!("/etc/p.toml:{}: ", text.lines().count());
            assert!(error.starts_with(&place) && error.contains(advice), "{text}\n{error}");
        }
    }
}

#[test]
fn what_follows_a_slip_of_syntax_is_not_built() {
    let deep = format!("a = {}", "[".repeat(1 << 20));
    for text in ["a==\na.b=1", "group= =1\n[group.b]", "a = {b==, b.c=1}", &deep] {
        assert!(parse(text).unwrap_err().starts_with("/etc/p.toml:1: not valid TOML"));
    }
}

#[test]
fn a_volume_finds_its_group_however_an_accent_is_encoded() {
    let policy = parse("[group.'é']\n[volume.a]\npath = 'a'\ngroup = 'e\u{301}'").unwrap();
    assert_eq!((policy.volumes[0].group.as_str(), policy.groups.len()), ("é", 1));
}

#[test]
fn remote_clients_can_be_allowed() {
    let policy = parse("listen = '0.0.0.0:10809'\nallow-remote-clients = true").unwrap();
    assert_eq!(policy.addresses(), [Address::Tcp { host: "0.0.0.0".into(), port: 10809 }]);
}

#[test]
fn what_is_probably_not_meant_gets_one_warning() {
    for (text, warning) in [
        ("[group.'a/b']", r#":1: group "a/b": it has no members"#),
        ("[group.a]\nmax = '100kB/s'\n[volume.a]\npath = 'a'", ":2: group \"a\": at max 100kB/s"),
        ("[group.a]\nread-max = '2iops'\n[volume.a]\npath = 'a'", "takes 64 s"),
        ("listen = []\n[volume.a]\npath = 'a'", "no client can reach"),
        (
            "listen = []\n[volume.a]\npath = 'a'\nvhost-user = 's'\n[volume.b]\npath = 'b'",
            r#""b": no client"#,
        ),
        ("listen = '[::1]:1'\nsocket-group = 0\n[volume.a]\npath = 'a'", ":2: socket-group is unused"),
        ("listen = '[::1]:1'\n[volume.a]\npath = 'a'\nallow-users = [0]", ":4: volume \"a\": allow-users"),
        (
            "[group.a]\nread-max = '1G'\nburst = '1s'\nburst-max = '2G'\n[group.'a/b']\nwrite-min = '3G'\n\
             [volume.v]\npath = 'v'\ngroup = 'a/b'",
            "is above burst-max (2GiB/s)",
        ),
        ("", "empty"),
    ] {
        let warnings = parse(text).unwrap().warnings();
        assert!(warnings.len() == 1 && warnings[0].contains(warning), "{text}\n{warnings:?}");
    }
}

#[test]
fn saving_changes_only_the_named_keys() {
    for (before, words, after) in [
        ("[group.a] # x\n  weight = 5 # y\n", "weight=7", "[group.a] # x\n  weight = 7 # y\n"),
        (
            "[group.a]\n\tweight = 5 # y\n\n# z\n",
            "max=1M",
            "[group.a]\n\tweight = 5 # y\n\tmax = \"1MiB/s\"\n\n# z\n",
        ),
        ("[group.a] # x", "max=1MB/s,5iops", "[group.a] # x\nmax = [\"1MB/s\", \"5iops\"]"),
        ("[group.a]\nRead_Max = [\n'1M',\n]\n", "read-max=5iops", "[group.a]\nRead_Max = \"5iops\"\n"),
        ("[group.a]\n max = '1M'\nburst = '1s' # y\n", "max=unlimited", "[group.a]\n# y\n"),
        ("[group.a]\nmax = '1M'\nburst = '1s'\nburst-max = '2M'\n", "burst=", "[group.a]\nmax = '1M'\n"),
        ("[group.a]\nmax = '1M'\nburst = '1s'\nburst-max = '2M'\n", "max=", "[group.a]\n"),
        ("[volume.a]\npath = 'a'", "weight=7", "[volume.a]\npath = 'a'\n\n[group.a]\nweight = 7\n"),
        ("[group.'a/b']\n", "weight=7", "[group.'a/b']\n\n[group.a]\nweight = 7\n"),
        ("[group]\na = { max = '1M' }\n", "weight=7 max=", "[group]\na = { weight = 7, max = [] }\n"),
        ("[group]\na.max = '1M'\n", "weight=7", "[group]\na.max = '1M'\na.weight = 7\n"),
        ("\ngroup.a.max = '1M'\n", "weight=7", "\ngroup.a.max = '1M'\ngroup.a.weight = 7\n"),
        ("[group.a]\nmax = '1M'\n", "max=2M burst=1s", "[group.a]\nmax = \"2MiB/s\"\nburst = \"1s\"\n"),
    ] {
        assert_eq!(change("a", words).saved(before), after);
        let windows = |text: &str| format!("\u{feff}#\n{text}").replace('\n', "\r\n");
        assert_eq!(change("a", words).saved(&windows(before)), windows(after));
    }
}

const PODS: &str = "[group.pods]\npod = '*/*'\neach = { max = '9MB/s', weight = 50 }\n";

#[test]
fn a_match_keeps_of_each_what_is_not_set_for_it() {
    let (name, mut text) = ("pods/shop/cart", PODS.to_owned());
    for (words, table, settings) in [
        ("burst=2s", "burst = \"2s\"\n", "weight=50 max=9MB/s burst=2s"),
        ("max=unlimited", "burst = \"0s\"\nmax = \"unlimited\"\n", "weight=50"),
        ("max= burst= mode=watch", "mode = \"watch\"\n", "weight=50 max=9MB/s"),
    ] {
        text = change(name, words).saved(&text);
        assert_eq!(text, format!("{PODS}\n[group.{name:?}]\n{table}"));
        let policy = parse(&text).unwrap();
        assert_eq!(crate::status::Settings::from(&policy.groups[name].settings).to_string(), settings);
        assert_eq!((policy.groups.len(), policy.warnings()), (2, Vec::new()));
    }
}

#[test]
fn a_mode_is_the_nearest_one_above_and_what_set_has_changed_reaches_the_next_process() {
    let text = format!("\u{feff}{PODS}[group.'a/b']\r\n[group.a]\r\nmode = 'enforce'\r\n");
    let running = Running::parse(source(&change("", "mode=watch").saved(&text)).into()).unwrap();
    let changed =
        running.with(change("pods/a/b", "mode=enforce weight=7").applied(&running, &mut Vec::new()).unwrap());
    let passed: Running = serde_json::from_value(serde_json::to_value(&changed).unwrap()).unwrap();
    let modes =
        |policy: &Policy| ["pods", "pods/a/c", "pods/a/b", "a/b"].map(|name| policy.mode_of(name).name());
    assert_eq!(modes(&passed), ["watch", "watch", "enforce", "enforce"]);
    assert_eq!(format!("{:?}", passed.groups), format!("{:?}", changed.groups));
    let forced = passed.only_watching(true);
    assert_eq!(modes(&forced), ["watch"; 4]);
    assert!(change("a", "mode=enforce").applied(&forced, &mut Vec::new()).unwrap_err().0.contains("--watch"));
}

#[test]
fn a_change_that_contradicts_the_rest_is_refused() {
    let policy = parse(POLICY).unwrap();
    let refusal = |group, words| change(group, words).applied(&policy, &mut Vec::new()).unwrap_err().0;
    assert!(refusal("db", "weight=5 burst=1s").contains("without a cap"));
    assert!(refusal("batch/backup", "burst-max=5MB/s").contains("(5MB/s) is not above write-max (20MB/s)"));
    assert!(refusal("batch/backup", "write-min=30MB/s").contains("above write-max"));
    assert!(refusal("batch/bakup", "weight=5").contains(r#"did you mean "batch/backup"?"#));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_policy_is_blamed_by_line_or_can_be_saved(at in 0..POLICY.len(), cut in 0usize..9, junk in "[\\[\\]{}=\"'.,#\r\n é0]{0,3}") {
        let text: String = POLICY.chars().take(at).chain(junk.chars()).chain(POLICY.chars().skip(at + cut)).collect();
        match parse(&text) {
            Err(error) => prop_assert!(error.starts_with("/etc/p.toml:")),
            Ok(policy) => for name in policy.groups.keys() {
                let saved = parse(&change(name, "weight=7").saved(&text)).unwrap();
                prop_assert_eq!(saved.groups[name].settings.weight, 7);
            },
        }
    }
}
