"""`iofair restart`. The guest has it with ublk and a real QEMU."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

import queues
import rig
import wire
from serving import MIB, volume, wait_until
from verifier import VOLUME_BYTES, Verifier


@pytest.fixture
def install(folder, monkeypatch):
    """Replaces the program on disk, as a package manager does. With no text, it is a copy of the real one."""
    real, program = rig.IOFAIR, folder / "program"

    def replace(text=None):
        draft = folder / "draft"
        draft.write_text(text.format(real)) if text else shutil.copy(real, draft)
        draft.chmod(0o755)
        return draft.rename(program)

    def start(server):
        with monkeypatch.context() as patch:
            patch.setattr(rig, "IOFAIR", str(replace()))
            return server.start()

    replace.start = start
    return replace


def programs(server):
    return {os.readlink(link) for link in server.family.paths("exe")}


@pytest.mark.parametrize("cache", ["direct", "writeback"])
def test_busy_clients_notice_nothing(serve, folder, cache):
    tables = [volume(name, folder / name, size=VOLUME_BYTES, cache=cache) for name in ("unix", "tcp")]
    tables.append(volume("vm", folder / "vm", size=VOLUME_BYTES, cache=cache, vhost_user=str(folder / "socket")))
    server = serve("".join(tables), port=0)
    port = int(server.stat()["listen"][1].rpartition(":")[2])
    ways = [lambda: queues.Nbd(server.socket, "unix"), lambda: queues.Nbd(port, "tcp")]
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Verifier(way)) for way in [*ways, lambda: queues.Vhost(folder / "socket")]]
        for _ in range(4):
            old = server.family.children()
            server.ask("restart")
            wait_until(lambda: not set(old) & set(server.family.children()))  # noqa: B023
            assert [volume["connections"] for volume in server.stat()["volumes"].values()] == [1, 1, 1]
            for client in clients:
                client.await_progress()
    assert [client.faults for client in clients] == [[], [], []]


def test_settings_counters_lessons_and_handshakes_reach_the_new_program(daemon, folder, install, cleanup):
    job = cleanup(rig.cgroups("job")) / "job"
    policy = f'[group.job]\ncgroup = "{job}"\nmax = "9MB/s"\n' + volume("v", folder / "v", size=VOLUME_BYTES)
    server = install.start(daemon(policy))
    with Verifier(lambda: queues.Nbd(server.socket, "v")):
        wait_until(lambda: any(disk["learned_read"] for disk in server.stat()["disks"].values()))
    server.ask("set", "v", "weight=700")
    # A restart reads no policy, so an unfinished edit does no harm.
    server.write_policy("[group")
    before, newcomer, program = server.stat(), cleanup(wire.Client(server.socket)), install()
    server.ask("restart")
    wait_until(lambda: programs(server) == {str(program)})
    after, disk = server.stat(), before["volumes"]["v"]["disk"]
    assert after["groups"]["v"]["weight"] == 700 and after["uptime_seconds"] > before["uptime_seconds"]
    assert after["groups"]["v"]["write_bytes"] == before["groups"]["v"]["write_bytes"] > 0
    assert after["disks"][disk]["learned_read"] == pytest.approx(before["disks"][disk]["learned_read"], rel=0.1)
    assert len(server.family.children("agent")) == 1
    newcomer.select("v")
    newcomer.sendall(wire.request(wire.READ, 0, 512))
    assert newcomer.reply() == (0, 0)
    assert "weight" in server.reload(policy, check=False).stderr


@pytest.mark.parametrize(
    "text", [None, "garbage", "#!/bin/sh\nexit 1\n", '#!/bin/sh\nexec "{}" no-such-command\n'], ids=repr
)
def test_the_old_program_carries_on_if_the_new_one_cannot_start(daemon, folder, install, text):
    server = install.start(daemon(volume("v", folder / "v", size=MIB)))
    handle = server.connect("v")
    handle.pwrite(b"kept", 0)
    install(text) if text else (folder / "program").unlink()
    refused = server.ask("restart", check=False)
    assert refused.returncode == 1 and "the old program carries on" in refused.stderr
    assert handle.pread(4, 0) == b"kept"
    # It starts its children from the program that it runs, and not from the one on disk.
    server.reload(volume("v", folder / "v", size=MIB) + volume("w", Path("/dev/shm") / folder.name, size=MIB))
    Path("/dev/shm", folder.name).unlink()
    install()
    server.ask("restart")
    assert handle.pread(4, 0) == b"kept"
