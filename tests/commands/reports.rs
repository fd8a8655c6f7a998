//! `stat`, `top` and the metrics.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::rig::{Rig, TWO_VOLUMES, wait_until};

fn scrape(rig: &Rig) -> String {
    let (address, mut page) = (rig.stat()["metrics"][0].clone(), String::new());
    let mut stream = TcpStream::connect(address.as_str().unwrap()).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    page.split_once("\r\n\r\n").unwrap().1.to_owned()
}

#[test]
fn stat_and_the_metrics_count_alike_with_children_in_their_parents() {
    let rig =
        Rig::serving(&format!("metrics = '127.0.0.1:0'\n[group.'a/kid']\n{TWO_VOLUMES}group = 'a/kid'"));
    rig.connect("a").write(0, &[1; 4096]);
    rig.connect("b").write(0, &[1; 512]);
    rig.connect("b").read(0, 1000);
    let stat = rig.stat();
    let disk = stat["volumes"]["a"]["disk"].as_str().unwrap();
    let counters =
        |of: &serde_json::Value| json!([of["reads"], of["read_bytes"], of["writes"], of["write_bytes"]]);
    assert_eq!(counters(&stat["groups"]["a/kid"]), json!([1, 1000, 1, 512]));
    for all in [&stat["groups"]["a"], &stat["groups"]["a"]["disks"][disk], &stat["disks"][disk]] {
        assert_eq!(counters(all), json!([1, 1000, 2, 4608]));
    }
    let sample = format!("\niofair_group_bytes_total{{group=\"a\",disk=\"{disk}\",op=\"write\"}} 4608\n");
    assert!(scrape(&rig).contains(&sample));
    rig.ok(&["reload"]);
    assert!(scrape(&rig).contains(&sample));
}

#[test]
fn stat_and_top_name_the_cap_that_holds_a_group() {
    let rig = Rig::serving(&format!("[group.'a/kid']\n{TWO_VOLUMES}group = 'a/kid'"));
    rig.ok(&["set", "a", "max=1iops"]);
    let mut client = rig.connect("b");
    (0..200).for_each(|sector| client.send_read(sector * 1024, 512));
    wait_until(|| rig.stat()["groups"]["a/kid"]["held_by"] == "parent-cap");
    for (command, name) in [("stat", "a/kid "), ("top", "  kid ")] {
        let text = rig.ok(&[command]);
        assert!(text.lines().any(|line| line.starts_with(name) && line.contains(" parent-cap ")), "{text}");
    }
}

#[test]
fn names_stay_text_everywhere() {
    let name = "a\"b\n\u{1b}[2J\u{9b}é";
    let rig = Rig::serving(&format!(
        "metrics = '127.0.0.1:0'\n[volume.{}]\npath = 'a'\nsize = '1MiB'",
        json!(name)
    ));
    rig.connect(name).write(0, &[1; 512]);
    rig.ok(&["set", name, "weight=7", "--save"]);
    rig.ok(&["reload"]);
    assert_eq!(rig.stat()["groups"][name]["weight"], 7);
    let commands: [&[&str]; 5] =
        [&["stat"], &["stat", "--json"], &["top"], &["check", "p.toml"], &["check", "p.toml", "--json"]];
    let refusal = rig.run(&["set", name, "burst=1s"]).errors;
    for text in
        commands.map(|command| rig.ok(command)).into_iter().chain([scrape(&rig), rig.read("log"), refusal])
    {
        assert!(text.contains("b\\n") && !text.contains(|c: char| c.is_control() && c != '\n'), "{text}");
    }
}

/// Every key of a JSON value, but for those of the maps that go by name.
fn fields(value: &serde_json::Value, goes_by_name: bool) -> Vec<String> {
    let items = value.as_array().into_iter().flatten().flat_map(|item| fields(item, false));
    let entries = value.as_object().into_iter().flatten().flat_map(|(key, inner)| {
        let below = fields(inner, ["disks", "groups", "volumes"].contains(&key.as_str()));
        below.into_iter().chain((!goes_by_name).then(|| key.clone()))
    });
    items.chain(entries).collect()
}

#[test]
fn the_manual_names_every_json_field() {
    let (rig, manual) = (Rig::serving(TWO_VOLUMES), include_str!("../../docs/commands.md"));
    rig.connect("a").write(0, &[1; 4096]);
    let commands: [&[&str]; 4] = [
        &["stat", "--tasks"],
        &["volume", "list"],
        &["check", "p.toml"],
        &["trace", "--histogram", "--duration", "1ms"],
    ];
    for command in commands {
        let report = serde_json::from_str(&rig.ok(&[command, &["--json"]].concat())).unwrap();
        let mut fields = fields(&report, false);
        assert!(fields.contains(&"version".to_owned()));
        fields.retain(|field| !manual.contains(&format!("`{field}`")));
        assert_eq!(fields, [""; 0], "{command:?}");
    }
}

#[test]
fn top_needs_no_daemon_unless_one_is_named() {
    let rig = Rig::new("");
    assert!(rig.ok(&["top"]).contains("no daemon"));
    rig.fails(&["top", "--json", "--control", "typo.sock"], 1, "typo.sock");
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(Rig::new("").ok(&["completions", shell]).contains("save"), "{shell}");
    }
}

#[test]
fn promises_that_no_disk_could_keep_are_reported_and_logged() {
    let rig = Rig::serving(TWO_VOLUMES);
    rig.ok(&["set", "a", "latency=1us"]);
    rig.ok(&["set", "b", "min=1000GB/s"]);
    let (mut a, mut b) = (rig.connect("a"), rig.connect("b"));
    let reports = ["latency target of 1.00us is missed", "floor has shrunk"];
    // The floor's group must never run out of requests, so it goes on while this thread sleeps.
    let (_stop, stopped) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || {
        for sent in (0..).take_while(|_| stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty)) {
            b.send_write((sent % 32) << 17, &[1; 1 << 16]);
            if sent >= 32 {
                b.receive(0);
            }
        }
    });
    wait_until(|| {
        a.write(0, &[1; 4096]);
        reports.iter().all(|words| rig.read("log").contains(words))
    });
    assert!(rig.ok(&["stat"]).contains(&format!("! group \"a\": its {}", reports[0])));
}
