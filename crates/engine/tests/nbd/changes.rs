//! Changes of layout under load.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use iofair_engine::{Error, Group};
use iofair_sched::GroupSettings;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::client::{Client, READ, WRITE};
use crate::fixture::{Fixture, MIB, noise};

const UNKNOWN_EXPORT: u32 = (1 << 31) + 6;

#[test]
fn queued_requests_follow_their_volume_to_another_group() {
    let mut fixture = Fixture::new(&["a"], MIB);
    fixture.cap_iops(0, 1);
    let mut client = fixture.connect("a", true);
    for index in 0..200 {
        client.send(WRITE, 0, 512 * index, 512, &[1; 512]);
    }
    client.receive().unwrap().1.unwrap();
    let groups = ["top", "top/new"].map(|name| Group::new(name, GroupSettings::default()));
    fixture.layout.groups = groups.into();
    fixture.layout.volumes[0].group = "top/new".into();
    fixture.apply();
    for _ in 1..200 {
        client.receive().unwrap().1.unwrap();
    }
    assert!(fixture.stats()[0].groups.keys().eq(["top", "top/new"]));
    assert!(fixture.counters("top").writes > 100);
    assert_eq!(fixture.counters("top"), fixture.counters("top/new"));
}

#[test]
fn a_grown_volume_keeps_its_clients_and_a_replaced_or_removed_one_does_not() {
    let mut fixture = Fixture::new(&["grown", "replaced", "removed"], MIB);
    let [mut grown, mut replaced, mut removed] =
        ["grown", "replaced", "removed"].map(|name| fixture.connect(name, true));
    replaced.write(0, b"old");
    fixture.layout.volumes[0].image = fixture.image("grown", 2 * MIB);
    fixture.layout.volumes[1].image = fixture.image("other", MIB);
    let removed_file = fixture.layout.volumes.pop().unwrap().image.file;
    fixture.apply();

    assert_eq!(Arc::strong_count(&removed_file), 1);
    assert!(replaced.is_closed() && removed.is_closed());
    assert_eq!(grown.read(0, 1), Ok(vec![0]));
    assert_eq!(fixture.connect("grown", true).size as usize, 2 * MIB);
    assert_eq!(fixture.connect("replaced", true).read(0, 3), Ok(vec![0; 3]));
    assert_eq!(Client::connect(&fixture.socket(), "removed", false).err(), Some(UNKNOWN_EXPORT));
}

#[test]
fn a_refused_layout_changes_nothing() {
    let fixture = Fixture::new(&["a", "b"], MIB);
    let mut client = fixture.connect("b", true);
    let mut layout = fixture.layout.clone();
    layout.volumes.pop();
    layout.groups[0].settings.weight = 0;
    assert!(matches!(fixture.engine.prepare(layout), Err(Error::Group { name, .. }) if name == "a"));
    assert_eq!(client.read(0, 1), Ok(vec![0]));
}

#[test]
fn each_disk_has_a_thread_for_as_long_as_it_has_volumes() {
    let mut fixture = Fixture::new(&["a", "b"], MIB);
    let disks = |fixture: &Fixture| fixture.stats().iter().map(|disk| disk.volumes.len()).collect::<Vec<_>>();
    assert_eq!(disks(&fixture), [2]);
    fixture.layout.volumes[1].image.disk = "another".into();
    fixture.apply();
    fixture.connect("b", false).write(0, b"data");
    assert_eq!(disks(&fixture), [1, 1]);
    fixture.layout.volumes.remove(0);
    fixture.apply();
    assert_eq!(disks(&fixture), [1]);
    assert_eq!(fixture.connect("b", true).read(0, 4).unwrap(), b"data");
}

#[test]
fn another_engine_carries_on_in_the_middle_of_any_request_or_reply() {
    for seed in 0..6 {
        let (mut fixture, mut random) = (Fixture::new(&["a"], 8 * MIB), ChaCha8Rng::seed_from_u64(seed));
        let (mut client, data) = (fixture.connect("a", seed % 2 == 0), noise(seed, 8 * MIB));
        for (index, block) in data.chunks(2 * MIB).enumerate() {
            let (early, late) = block.split_at(random.random_range(0..block.len()));
            client.send(WRITE, 0, (index * 2 * MIB) as u64, block.len(), early);
            fixture.replace_engine();
            client.socket.write_all(late).unwrap();
        }
        (0..4).for_each(|_| drop(client.receive().unwrap().1.unwrap()));
        let mut asked = BTreeMap::new();
        for _ in 0..40 {
            let start = random.random_range(0..6 * MIB);
            let range = start..start + random.random_range(1..2 * MIB);
            asked.insert(client.send(READ, 0, start as u64, range.len(), &[]), range);
        }
        while !asked.is_empty() {
            fixture.replace_engine();
            let (cookie, answer) = client.receive().unwrap();
            assert!(answer.unwrap() == data[asked.remove(&cookie).unwrap()], "seed {seed}");
        }
    }
}
