//! What one client can take from the others.

use std::os::unix::net::UnixStream;

use crate::client::{Client, READ, WRITE};
use crate::fixture::{Fixture, MIB, noise};

#[test]
fn stalled_clients_leave_room_for_others_even_on_their_own_volume() {
    let fixture = Fixture::new(&["a", "b"], 32 * MIB);
    let _silent = UnixStream::connect(fixture.socket()).unwrap();
    let stall = |index| {
        let mut client = fixture.connect("a", index % 2 == 0);
        match index % 3 {
            0 => client.send(WRITE, 0, 0, MIB, b"half a message"),
            _ => client.send(READ, 0, 0, 32 * MIB, &[]),
        };
        client
    };
    let _stalled: Vec<_> = (0..63).map(stall).collect();
    let data = noise(1, 8 * MIB);
    for (name, structured) in [("a", false), ("a", true), ("b", false)] {
        let mut client = fixture.connect(name, structured);
        client.write(1, &data);
        assert!(client.read(1, data.len()).unwrap() == data);
    }
}

#[test]
fn a_volume_refuses_its_129th_connection_until_one_closes() {
    const POLICY: u32 = (1 << 31) + 2;
    let fixture = Fixture::new(&["a", "b"], MIB);
    let mut clients: Vec<_> = (0..128).map(|_| fixture.connect("a", false)).collect();
    assert_eq!(Client::connect(&fixture.socket(), "a", false).err(), Some(POLICY));
    assert_eq!(fixture.connect("b", false).read(0, 1), Ok(vec![0]));
    assert!(clients.iter_mut().all(|client| client.read(0, 1).is_ok()));
    clients.pop();
    fixture.wait_until(|disk| disk.volumes["a"].connections == 127);
    assert_eq!(fixture.connect("a", false).read(0, 1), Ok(vec![0]));
}
