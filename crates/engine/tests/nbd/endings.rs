//! Clients that leave, and a server that stops.

use std::fs;
use std::io::Write;
use std::net::Shutdown;

use crate::client::{Client, DISCONNECT, READ, WRITE};
use crate::fixture::{Fixture, MIB};

fn send_writes(client: &mut Client, count: usize) {
    for index in 0..count {
        client.send(WRITE, 0, 512 * index as u64, 512, &[1; 512]);
    }
}

#[test]
fn the_queued_writes_of_a_client_that_vanishes_never_land() {
    let mut fixture = Fixture::new(&["a"], MIB);
    fixture.cap_iops(0, 1);
    let mut old = fixture.connect("a", true);
    send_writes(&mut old, 200);
    old.receive().unwrap().1.unwrap();
    drop(old);
    let mut new = fixture.connect("a", true);
    new.read(0, 1).unwrap();
    fixture.cap_iops(0, 0);
    new.write(199 * 512, &[2; 512]);
    fixture.wait_until(|disk| disk.volumes["a"].connections == 1);
    assert_eq!(new.read(198 * 512, 1024).unwrap(), [[0; 512], [2; 512]].concat());
}

#[test]
fn writes_before_a_disconnect_land_before_those_of_the_next_client() {
    let mut fixture = Fixture::new(&["a"], MIB);
    fixture.cap_iops(0, 400);
    let mut old = fixture.connect("a", false);
    send_writes(&mut old, 100);
    old.send(DISCONNECT, 0, 0, 0, &[]);
    drop(old);
    let mut new = fixture.connect("a", true);
    assert_eq!(new.read(0, 100 * 512).unwrap(), [1; 100 * 512]);
}

#[test]
fn a_client_that_disconnects_and_keeps_listening_gets_every_answer() {
    let mut fixture = Fixture::new(&["a"], MIB);
    fixture.cap_iops(0, 400);
    let mut client = fixture.connect("a", true);
    send_writes(&mut client, 50);
    client.send(DISCONNECT, 0, 0, 0, &[]);
    client.socket.shutdown(Shutdown::Write).unwrap();
    for _ in 0..50 {
        client.receive().unwrap().1.unwrap();
    }
    assert!(client.is_closed());
}

#[test]
fn a_client_that_breaks_off_or_breaks_the_protocol_loses_only_its_connection() {
    let fixture = Fixture::new(&["a"], 64 * MIB);
    let mut good = fixture.connect("a", true);
    for structured in [false, true] {
        fixture.connect("a", structured).send(WRITE, 0, 4096, 4 * MIB, &vec![1; 3 * MIB / 2]);
        fixture.connect("a", structured).send(READ, 0, 0, 32 * MIB, &[]);
        let mut client = fixture.connect("a", structured);
        client.socket.write_all(&[7; 28]).unwrap();
        assert!(client.is_closed());
        let mut client = fixture.connect("a", structured);
        client.send(WRITE, 0, 0, 32 * MIB + 1, &[]);
        assert!(client.is_closed());
    }
    fixture.wait_until(|disk| disk.volumes["a"].connections == 1);
    assert_eq!(good.read(0, 4096), Ok(vec![0; 4096]));
}

#[test]
fn shutdown_answers_throttled_requests_and_outlasts_a_stalled_client() {
    let mut fixture = Fixture::new(&["a", "b"], 32 * MIB);
    fixture.cap_iops(0, 1);
    let (mut writer, mut stalled) = (fixture.connect("a", true), fixture.connect("b", true));
    stalled.send(READ, 0, 0, 32 * MIB, &[]);
    send_writes(&mut writer, 20);
    writer.receive().unwrap().1.unwrap();
    let file = fixture.file("a");
    fixture.engine.shutdown().unwrap();
    for _ in 1..20 {
        writer.receive().unwrap().1.unwrap();
    }
    assert!(writer.is_closed() && stalled.is_closed());
    assert_eq!(fs::read(file).unwrap()[..20 * 512], [1; 20 * 512]);
}
