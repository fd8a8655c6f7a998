"""Clients that break the protocol, or stop in the middle of it."""

import contextlib
import errno
import random

import pytest

import wire
from serving import KIB, MIB, volume, wait_until

SIZE = 64 * MIB
UNSUPPORTED_OPTION = (1 << 31) + 1


@pytest.fixture
def served(serve, folder):
    return serve(volume("v", folder / "v.raw", size=SIZE) + volume("other", folder / "other.raw", size=SIZE))


def assert_serves(served, export):
    handle, data = served.connect(export), random.Random(8).randbytes(8 * MIB)
    handle.pwrite(data, 40 * MIB)
    assert handle.pread(len(data), 40 * MIB) == data


def send_what_fits(client, data):
    client.settimeout(0.02)
    with contextlib.suppress(TimeoutError):
        client.sendall(data)


def test_a_bad_request_gets_its_error_and_the_connection_goes_on(served, folder, cleanup):
    client = cleanup(wire.Client(served.socket, "v"))
    cases = [
        (wire.READ, SIZE - 1, 2, 0, errno.EINVAL),
        (wire.READ, (1 << 64) - 512, 1024, 0, errno.EINVAL),
        (wire.TRIM, SIZE, 512, 0, errno.EINVAL),
        (wire.CACHE, SIZE, 512, 0, errno.EINVAL),
        (wire.WRITE, SIZE - 1, 2, 0, errno.ENOSPC),
        (wire.WRITE, (1 << 64) - 512, 2 * MIB, 0, errno.ENOSPC),
        (wire.WRITE_ZEROES, SIZE, 512, 0, errno.ENOSPC),
        (wire.WRITE, 0, 512, 1 << 15, errno.EINVAL),
        (wire.BLOCK_STATUS, 0, 512, 0, errno.EINVAL),
        (99, 0, 512, 0, errno.EINVAL),
    ]
    for cookie, (command, offset, length, flags, error) in enumerate(cases):
        payload = b"x" * length if command == wire.WRITE else b""
        client.sendall(wire.request(command, offset, length, cookie, flags) + payload)
        assert client.reply() == (error, cookie)
    client.sendall(wire.request(wire.READ, 0, (1 << 32) - 1))
    assert client.reply()[0] in (errno.EINVAL, errno.EOVERFLOW)
    client.sendall(wire.request(wire.READ, SIZE - 1, 1))
    assert client.reply() == (0, 0) and client.take(1) == b"\0"
    assert ((folder / "v.raw").stat().st_size, (folder / "v.raw").stat().st_blocks) == (SIZE, 0)


def test_an_unknown_option_is_refused_and_the_handshake_goes_on(served, cleanup):
    client = cleanup(wire.Client(served.socket))
    client.sendall(wire.option(12345, b"x" * 3000))
    assert client.option_reply() == UNSUPPORTED_OPTION
    client.sendall(wire.option(wire.OPTION_GO, b"\xff" * 6))
    assert client.option_reply() > UNSUPPORTED_OPTION
    client.select("v")
    client.sendall(wire.request(wire.FLUSH, 0, 0))
    assert client.reply() == (0, 0)


def test_nonsense_loses_only_its_own_connection(served):
    bystander, chance = served.connect("v"), random.Random(9)
    for export in (None, "v") * 10:
        with wire.Client(served.socket, export) as client, pytest.raises((EOFError, ConnectionError)):
            client.sendall(chance.randbytes(chance.randrange(28, 9000)))
            client.take(MIB)
    assert bystander.pread(512, 0) == bytes(512)


def test_stalled_clients_hold_up_nobody(served, cleanup):
    stalls = [
        (None, b""),
        (None, wire.option(wire.OPTION_GO, bytes(100))[:30]),
        (None, wire.option(wire.OPTION_LIST) * 20_000),
        ("v", wire.request(wire.READ, 0, 512)[:13]),
        ("v", wire.request(wire.WRITE, 0, 32 * MIB) + bytes(300 * KIB + 1)),
        ("v", wire.request(wire.WRITE, 1, 100) + b"half"),
        ("v", wire.request(wire.READ, 0, 32 * MIB) * 64),
        ("v", wire.request(wire.READ, 0, 512) * 20_000),
    ]
    for export, data in stalls * 6:
        send_what_fits(cleanup(wire.Client(served.socket, export)), data)
    assert_serves(served, "other")
    assert_serves(served, "v")
    served.connect("v").pwrite(b"beside a half-sent write", 200)


def test_clients_that_vanish_leave_nothing_behind(served):
    served.stat()  # It has opened all its own descriptors once it answers.
    before = served.family.descriptors()
    for data in [wire.request(wire.READ, 0, 8 * MIB) * 4, wire.request(wire.WRITE, 0, 8 * MIB) + bytes(MIB), b""] * 40:
        with wire.Client(served.socket, "v") as client:
            send_what_fits(client, data)
    wait_until(lambda: served.family.descriptors() <= before)
    assert_serves(served, "v")


def test_a_dead_connections_write_never_lands_on_newer_data(serve, folder):
    served = serve(volume("v", folder / "v.raw", size=MIB) + '[group.v]\nmax = "10iops"\n')
    with wire.Client(served.socket, "v") as client:
        client.sendall((wire.request(wire.WRITE, 0, 512) + b"o" * 512) * 300)
        assert client.reply() == (0, 0)
    handle = served.connect("v")
    handle.pwrite(b"n" * 512, 0)
    served.ask("set", "v", "max=unlimited")
    handle.flush()
    served.stop()
    assert (folder / "v.raw").read_bytes()[:512] == b"n" * 512
