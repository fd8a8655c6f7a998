use std::num::NonZeroU64;

use crossterm::event::KeyCode;
use iofair::status::Status;
use unicode_width::UnicodeWidthStr;

use super::figures::{Figures, Sort};
use super::screen::{Style, draw};
use super::view::{Action, View};

fn figures(groups: &[(&str, f64)]) -> Figures {
    let mut status = Status::default();
    status.disks.entry("sda".into()).or_default().busy = 0.5;
    for (name, rate) in groups {
        let group = status.groups.entry((*name).into()).or_default();
        (group.settings.weight, group.traffic.read_bytes_per_second) = (100, *rate);
    }
    let mut figures = Figures::default();
    figures.update(status, None);
    figures
}

fn press(view: &mut View, figures: &Figures, keys: &str) -> Option<Action> {
    let code = |key| if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) };
    keys.chars().map(|key| view.on_key(code(key).into(), figures)).collect::<Vec<_>>().pop()?
}

#[test]
fn sorting_keeps_children_under_their_parents() {
    let figures = figures(&[("a", 3.0), ("a-b", 9.0), ("a/x", 1.0), ("a/y", 2.0)]);
    let names = |sort| figures.groups(sort).into_iter().map(|(name, _)| name).collect::<Vec<_>>();
    assert_eq!(names(Sort::Name), ["a", "a/x", "a/y", "a-b"]);
    assert_eq!(names(Sort::Rate), ["a-b", "a", "a/y", "a/x"]);
}

#[test]
fn a_capped_group_shows_its_rate_against_the_cap_that_binds() {
    let mut figures = figures(&[("batch", 4e6)]);
    let group = figures.status.groups.get_mut("batch").unwrap();
    group.settings.max.bytes_per_second = NonZeroU64::new(4_000_000);
    group.settings.max.iops = NonZeroU64::new(5000);
    (group.traffic.read_iops, group.traffic.p99_seconds) = (977.0, Some(0.0131));
    (group.treatment.held_by, group.treatment.share_kept) = (Some("cap".into()), Some(true));
    let lines = draw(&figures, &View::new(&figures), 80, Some(24));
    let words: Vec<_> = lines[4].text.split_whitespace().collect();
    assert_eq!(words, ["batch", "4.00MB", "977", "max", "4.00MB/s", "13.1ms", "cap", "yes", "█"]);
    assert!(lines[1].text.starts_with("sda [#####     ]  50% busy"));
}

#[test]
fn a_share_that_gives_way_to_a_floor_says_so_in_its_row_and_below() {
    let mut figures = figures(&[("batch", 4e6)]);
    let group = figures.status.groups.get_mut("batch").unwrap();
    (group.treatment.share_kept, group.treatment.share_gave_way_to) = (Some(false), Some("floor".into()));
    group.disks.entry("sda".into()).or_default().treatment = group.treatment.clone();
    let lines = draw(&figures, &View::new(&figures), 80, Some(24));
    assert!(lines[4].text.contains(" a floor    NO "), "{}", lines[4].text);
    assert!(lines[22].text.starts_with("its share gives way to another group's floor"));
}

#[test]
fn the_cgroup_that_stalls_most_can_be_put_first() {
    let mut figures = figures(&[("backup", 4e6), ("db", 1.0)]);
    figures.status.groups.get_mut("db").unwrap().treatment.stalled = Some(0.87);
    let mut view = View::new(&figures);
    press(&mut view, &figures, "ssss");
    let lines = draw(&figures, &view, 80, Some(24));
    assert!(lines[3].text.ends_with("STALL HIST ") && lines[5].text.ends_with("     -     █"));
    assert!(lines[4].text.starts_with("db ") && lines[4].text.ends_with(" 87%     █"));
}

#[test]
fn every_size_of_screen_is_filled_exactly_and_names_stay_text() {
    let names: Vec<_> =
        (0..50).map(|index| format!("{index:02}日本\x1b[2J\n{}", "é".repeat(index))).collect();
    let figures = figures(&names.iter().map(|name| (name.as_str(), 1.0)).collect::<Vec<_>>());
    let mut view = View::new(&figures);
    press(&mut view, &figures, &"j".repeat(99));
    for (width, height) in [(80, 24), (1, 1), (33, 7), (201, 70)] {
        let lines = draw(&figures, &view, width, Some(height));
        assert_eq!(lines.len(), height);
        assert!(lines.iter().all(|line| line.text.width() == width && !line.text.contains(char::is_control)));
        let chosen = lines.iter().find(|line| line.style == Style::Chosen);
        assert!(height == 1 || chosen.unwrap().text.starts_with("49日本"), "{width}x{height}");
    }
}

#[test]
fn a_change_goes_to_the_chosen_group_however_the_order_changes() {
    let figures = figures(&[("a", 1.0), ("b", 2.0)]);
    let mut view = View::new(&figures);
    let assignments = vec!["max=10 MB/s".to_owned(), "burst=1s".to_owned()];
    let expected = Action::Set { group: "b".into(), assignments };
    assert_eq!(press(&mut view, &figures, "jsm10 MB/s burst=1s\n"), Some(expected));
    assert_eq!(press(&mut view, &figures, "m\n"), None);
    assert_eq!(press(&mut view, &figures, "q"), Some(Action::Quit));
}
