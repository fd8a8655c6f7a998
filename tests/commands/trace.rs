//! `trace`.

use std::fs::File;
use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::rig::{Rig, TWO_VOLUMES, wait_until};

/// A trace that has begun, and has printed its first line.
fn start(rig: &Rig, arguments: &[&str]) -> (Child, Lines<BufReader<ChildStdout>>) {
    let mut command = rig.command(&[&["trace"], arguments].concat());
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();
    (child, lines)
}

fn rest((mut child, lines): (Child, Lines<BufReader<ChildStdout>>)) -> Vec<String> {
    let lines = lines.map(Result::unwrap).collect();
    assert!(child.wait().unwrap().success());
    lines
}

fn parse(lines: Vec<String>) -> Vec<Value> {
    lines.iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_filter_finds_a_name_however_its_accents_are_encoded() {
    let rig = Rig::serving("[volume.'caf\u{e9}']\npath = 'a.raw'\nsize = '1MiB'");
    let trace = start(&rig, &["--json", "--count", "1", "--volume", "cafe\u{301}", "--group", "cafe\u{301}"]);
    rig.connect("caf\u{e9}").read(0, 512);
    assert_eq!(parse(rest(trace))[0]["volume"], "caf\u{e9}");
}

#[test]
fn sim_replays_a_trace() {
    let rig = Rig::serving(TWO_VOLUMES);
    let mut tracing = rig.command(&["trace", "--json", "--count", "2"]);
    let mut tracing = tracing.stdout(File::create(rig.path("t")).unwrap()).spawn().unwrap();
    wait_until(|| !rig.read("t").is_empty());
    rig.connect("a").write(0, &[1; 4096]);
    rig.connect("b").read(4096, 8192);
    assert!(tracing.wait().unwrap().success());
    assert!(rig.read("t").starts_with("{\"iofair_trace\":1}\n"));
    let report: Value = serde_json::from_str(&rig.ok(&["sim", "t", "--json"])).unwrap();
    let size =
        |job: &Value| (job["bytes_per_second"].as_f64().unwrap() / job["iops"].as_f64().unwrap()).round();
    assert_eq!(["a", "b"].map(|job| size(&report["runs"][0]["jobs"][job])), [4096.0, 8192.0]);
}

#[test]
fn each_reader_gets_what_passes_its_own_filter() {
    let rig = Rig::serving(&format!("[group.'a/kid']\n{TWO_VOLUMES}group = 'a/kid'"));
    rig.connect("a").write(0, b"before");
    let all = start(&rig, &["--json", "--group", "a"]);
    let one = start(&rig, &["--volume", "b", "--op", "read", "--count", "1"]);
    let slow = start(&rig, &["--json", "--slower-than", "3600s"]);
    rig.connect("a").read(512, 1024);
    rig.connect("b").write(4096, &[1; 512]);
    rig.connect("b").read(7, 9);
    for (child, _) in [&all, &slow] {
        kill_process(Pid::from_child(child), Signal::INT).unwrap();
    }
    let fields =
        |record: &Value| json!(["group", "op", "offset_bytes", "size_bytes"].map(|field| &record[field]));
    assert_eq!(
        parse(rest(all)).iter().map(fields).collect::<Value>(),
        json!([["a", "read", 512, 1024], ["a/kid", "write", 4096, 512], ["a/kid", "read", 7, 9]])
    );
    assert_eq!(
        rest(one).concat().split_whitespace().collect::<Vec<_>>()[1..6],
        ["a/kid", "b", "read", "7", "9"]
    );
    assert_eq!(rest(slow), [""; 0]);
    rig.fails(&["trace", "--group", "a/kit"], 2, r#"did you mean "a/kid"?"#);
}

#[test]
fn a_stalled_reader_delays_nobody_and_is_told_what_it_lost() {
    // Long names fill the reader's backlog with few requests.
    let name = "n".repeat(4000);
    let rig = Rig::serving(&format!("[volume.{name}]\npath = 'a'\nsize = '1MiB'"));
    let stalled = start(&rig, &["--json"]);
    let mut client = rig.connect(&name);
    (0..1000).for_each(|_| drop(client.read(0, 512)));
    kill_process(Pid::from_child(&stalled.0), Signal::INT).unwrap();
    let (losses, records): (Vec<_>, Vec<_>) =
        parse(rest(stalled)).into_iter().partition(|line| line["op"].is_null());
    let lost: u64 = losses.iter().map(|loss| loss["lost"].as_u64().unwrap()).sum();
    assert!(lost > 0);
    assert_eq!(lost + records.len() as u64, 1000);
}

#[test]
fn a_wait_for_a_cap_is_named_and_a_trace_that_the_daemon_cuts_short_fails() {
    let mut rig = Rig::serving(&format!("[group.b]\nmax = '10iops'\n{TWO_VOLUMES}"));
    let trace = start(&rig, &["--json"]);
    let mut client = rig.connect("b");
    (0..8).for_each(|sector| client.send_read(sector * 1024, 512));
    (0..8).for_each(|_| drop(client.receive(512)));
    rig.end(Signal::TERM);
    let (mut child, lines) = trace;
    let records = parse(lines.map(Result::unwrap).collect());
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert_eq!((records.len(), &records[7]["held_by"]), (8, &json!("cap")));
    assert!(records[7]["wait_seconds"].as_f64().unwrap() > 0.1);
}

#[test]
fn decisions_name_the_cap_reach_only_those_who_ask_and_do_not_spoil_a_replay() {
    let rig = Rig::serving(&format!("[group.p]\nmax = '20iops'\n[group.'p/b']\n{TWO_VOLUMES}group = 'p/b'"));
    let mut saving = rig.command(&["trace", "--decisions", "--json", "--count", "8"]);
    let mut saving = saving.stdout(File::create(rig.path("t")).unwrap()).spawn().unwrap();
    wait_until(|| !rig.read("t").is_empty());
    let plain = start(&rig, &["--json", "--count", "8"]);
    let words = start(&rig, &["--decisions", "--volume", "b", "--count", "8"]);
    let other = start(&rig, &["--decisions", "--volume", "a", "--count", "1"]);
    let mut client = rig.connect("b");
    (0..8).for_each(|sector| client.send_read(sector * 1024, 512));
    (0..8).for_each(|_| drop(client.receive(512)));
    rig.connect("a").read(0, 512);
    assert!(saving.wait().unwrap().success());

    let lines = parse(rig.read("t").lines().map(String::from).collect());
    let held = lines.iter().rfind(|line| line["decision"] == "held").unwrap();
    assert_eq!(
        json!([lines[0], held["group"], held["reason"], held["for_group"]]),
        json!([{"iofair_trace": 2}, "p/b", "cap", "p"])
    );
    let manual = include_str!("../../docs/commands.md");
    assert!(held.as_object().unwrap().keys().all(|field| manual.contains(&format!("`{field}`"))));
    assert_eq!(parse(rest(plain)).iter().map(|line| &line["op"]).collect::<Vec<_>>(), ["read"; 8]);
    assert!(
        rest(words).iter().any(|line| line.contains(" > held ") && line.ends_with("by the cap of \"p\""))
    );
    assert!(rest(other).iter().all(|line| !line.contains("by the cap")));
    let report: Value = serde_json::from_str(&rig.ok(&["sim", "t", "--json"])).unwrap();
    assert!(report["runs"][0]["jobs"]["p/b"]["iops"].as_f64().unwrap() > 0.0);
}
