"""`iofair restart`. The guest has it with ublk and a real QEMU."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import nbd
import pytest

import queues
import rig
import wire
from serving import MIB, frozen, own_filesystem, sparse_file, volume, wait_until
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


def test_restarts_may_follow_each_other_at_once(daemon, folder):
    server = daemon(volume("v", folder / "v", size=VOLUME_BYTES, cache="writeback")).start()
    with Verifier(lambda: queues.Nbd(server.socket, "v")) as client:
        restarts = [subprocess.Popen([rig.IOFAIR, "restart", "--control", server.control]) for _ in range(15)]
        assert {restart.wait() for restart in restarts} == {0}
        client.await_progress()
    assert client.faults == [] and server.stat()["volumes"]["v"]["state"] == "serving"
    wait_until(lambda: "".join(map(Path.read_text, server.family.paths("task/*/children"))).count(" ") == 1)


def test_a_worker_that_is_down_comes_back(daemon, folder):
    server = daemon(volume("v", folder / "v", size=MIB)).start()
    # One that dies before it has served is started again only after a pause.
    while "cannot start the worker" not in server.log():
        for pid in server.family.children("worker"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    server.ask("restart")
    assert server.connect("v").pread(4, 0) == bytes(4)


def test_a_frozen_volume_puts_off_its_disks_turn_and_stops_no_other(daemon, folder, cleanup):
    def policy(**keys):
        return volume("cold", cold, disk=str(folder), cache="writeback") + volume("warm", folder / "warm", **keys)

    def hang():
        write = handle.aio_pwrite(b"x" * 4096, 0, flags=nbd.CMD_FLAG_FUA)
        wait_until(lambda: server.stat()["disks"][disk]["hung"])
        return write

    def finish(write):
        while not handle.aio_command_completed(write):
            handle.poll(-1)

    cold = sparse_file(cleanup(own_filesystem(folder, "ext4")) / "cold", MIB)
    server = daemon(policy(size=MIB)).start()
    handle, warm, disk = server.connect("cold"), server.connect("warm"), server.stat()["volumes"]["cold"]["disk"]
    with frozen(cold.parent):
        # With no request on the frozen filesystem, nothing is in the way.
        server.ask("restart")
        warm.pwrite(b"1", 0)
        wait_until(lambda: len(server.family.children()) == 1)
        old, write = server.family.children(), hang()
        put_off = server.ask("restart", check=False)
        assert put_off.returncode == 1 and f"the old program serves disk {disk}" in put_off.stderr
        warm.pwrite(b"2", 1)
        # The supervisor hears of the thaw only when the next freeze has caught another write.
        server.process.send_signal(signal.SIGSTOP)
        cleanup(contextlib.ExitStack()).callback(server.process.send_signal, signal.SIGCONT)
    finish(write)
    with frozen(cold.parent):
        write = handle.aio_pwrite(b"y" * 4096, 0, flags=nbd.CMD_FLAG_FUA)
        warm.pread(1, 0)
        server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: len(server.family.children()) == 2)
        assert server.connect("warm").pread(2, 0) == b"12"
        server.reload(policy(allow_users="nobody"), check=False)
        with pytest.raises(nbd.Error):
            wait_until(lambda: warm.pread(2, 0) is None)
        assert old[0] in server.family.children()
    finish(write)
    wait_until(lambda: old[0] not in server.family.children())
    assert handle.pread(4096, 0) == b"y" * 4096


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
    "text",
    [
        None,
        "garbage",
        "#!/bin/sh\nexit 1\n",
        '#!/bin/sh\nexec "{}" no-such-command\n',
        '#!/bin/sh\n[ "$1" != serve ] && exec "{}" "$@"\n',
    ],
    ids=repr,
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
