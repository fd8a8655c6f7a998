//! A policy of several files.

use std::fs;

use serde_json::{Value, json};

use crate::rig::Rig;

const MAIN: &str = "include = 'more'\n[group.main]\n";
const VOLUME: &str = "[volume.a]\npath = '../a.raw'\nsize = '1MiB'\nformat = 'raw'\nexclusive = true\n";

fn rig(files: &[(&str, &str)]) -> Rig {
    let rig = Rig::new(MAIN);
    fs::create_dir(rig.path("more")).unwrap();
    files.iter().for_each(|(name, text)| fs::write(rig.path("more").join(name), text).unwrap());
    rig
}

#[test]
fn a_mistake_is_blamed_on_its_own_file() {
    for (text, words) in [
        ("\n[group.b]\nweight = 0", "b.toml:3: group \"b\""),
        ("\nlisten = []", "b.toml:2: unknown key \"listen\"; it belongs at the top"),
        ("\n[group.main]", "b.toml:2: group \"main\" is also declared on line 2 of \"p.toml\""),
        ("\n\n[volume.a]\npath = 'x'", "b.toml:3: volume \"a\" is also declared on line 1 of"),
        ("[volume.b]\n\npath = '../a.raw'\nsize = '1MiB'", "b.toml:3: volume \"b\""),
        ("[volume.b", "b.toml:1: not valid TOML"),
    ] {
        rig(&[("a.toml", VOLUME), ("b.toml", text)]).fails(&["check", "p.toml"], 2, words);
    }
}

#[test]
fn check_shows_where_a_volume_is_declared_and_passes_over_other_files() {
    let rig = rig(&[("a.toml", VOLUME), (".#a.toml", "?"), ("a.toml~", "?")]);
    let checked: Value = serde_json::from_str(&rig.ok(&["check", "p.toml", "--json"])).unwrap();
    let shown = ["path", "file", "format", "exclusive"].map(|key| &checked["volumes"]["a"][key]);
    assert_eq!(json!(shown), json!([rig.path("a.raw"), rig.path("more/a.toml"), "raw", true]));
}

#[test]
fn a_setting_is_saved_beside_its_group_and_included_files_outlast_a_restart() {
    let mut rig = rig(&[("a.toml", VOLUME)]);
    rig.start(&[]);
    rig.ok(&["set", "a", "weight=7", "--save"]);
    rig.ok(&["set", "main", "weight=8", "--save"]);
    assert_eq!(rig.read("more/a.toml"), format!("{VOLUME}\n[group.a]\nweight = 7\n"));
    assert_eq!(rig.read("p.toml"), format!("{MAIN}weight = 8\n"));
    fs::rename(rig.path("more"), rig.path("gone")).unwrap();
    rig.fails(&["reload"], 2, "has gone");
    rig.ok(&["restart"]);
    let stat = rig.stat();
    assert_eq!(json!([stat["volumes"]["a"]["state"], stat["groups"]["a"]["weight"]]), json!(["serving", 7]));
}
