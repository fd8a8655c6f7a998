"""One writer at a time, and the hand-over between two."""

import contextlib
import json
import os
import signal
import socket
import subprocess

import nbd
import pytest

import rig
from serving import MIB, PATIENCE_SECONDS, run, volume, wait_until
from test_access import tls_table
from test_reconnect import certificates

QEMU = (
    "qemu-system-x86_64 -accel tcg -nodefaults -display none -S -m 32M -machine q35,memory-backend=ram"
    " -object memory-backend-memfd,id=ram,size=32M,share=on"
).split()


@pytest.fixture
def start(cleanup):
    """Starts a process that ends with the test."""

    @contextlib.contextmanager
    def running(command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen([str(word) for word in command], text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    return lambda *command: cleanup(running(command))


def exclusive(folder, **keys):
    return volume("v", folder / "image", size=MIB, exclusive=True, **keys)


def listed(server):
    return json.loads(server.ask("volume", "list", "--json"))["volumes"]["v"]


def holds(server, process):
    return any(client.startswith(f"process {process.pid} ") for client in listed(server)["clients"])


def holder(start, server):
    process = start("qemu-io", "-f", "raw", server.uri("v"))
    wait_until(lambda: holds(server, process))
    return process


def write(server):
    return run("qemu-io", "-f", "raw", "-c", "write 0 4k", server.uri("v"), check=False)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_the_second_process_is_told_who_has_the_volume_until_that_dies(daemon, folder, start):
    server = daemon(exclusive(folder)).start()
    first = holder(start, server)
    server.ask("restart")
    assert f'held by process {first.pid} ("qemu-io")' in write(server).stderr
    first.kill()
    assert write(server).returncode == 0


def test_one_process_may_connect_in_every_way_at_once(daemon, folder):
    server = daemon(exclusive(folder) + tls_table(certificates(folder / "pki")), port=free_port()).start()
    over_tls = f"nbds://127.0.0.1:{server.port}/v?tls-certificates={folder / 'pki'}"
    handles = [nbd.NBD() for _ in range(3)]
    for handle, uri in zip(handles, [over_tls, over_tls, f"nbd+unix:///v?socket={server.socket}"], strict=True):
        handle.set_uri_allow_local_file(True)
        handle.connect_uri(uri)
        handle.pwrite(b"x", 0)
    assert run("nbdcopy", over_tls, "null:", check=False).returncode == 1
    assert f"held by process {os.getpid()} " in server.log()


def test_a_daemon_in_its_own_namespace_still_tells_two_processes_apart(daemon, folder, start):
    server = daemon(exclusive(folder), prefix=("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")).start()
    try:
        first = server.connect("v")
        assert "in another namespace" in write(server).stderr
        first.shutdown()
        assert write(server).returncode == 0
    finally:
        server.process.kill()
        server.wait()


def test_a_vm_that_is_started_twice_fails_and_one_that_moves_does_not(daemon, folder, start):
    server = daemon(exclusive(folder, vhost_user=str(folder / "vm"))).start()
    qemu = [*QEMU, *rig.vhost_user_drive(folder / "vm")]
    first = start(*qemu)
    wait_until(lambda: holds(server, first))
    assert start(*qemu).wait(PATIENCE_SECONDS) == 1
    assert f"held by process {first.pid} " in server.log()
    server.ask("volume", "migrate", "v")
    assert listed(server)["migration"] == "local"
    second = start(*qemu)
    wait_until(lambda: holds(server, second))
    first.kill()
    first.wait()
    assert f"held by process {second.pid} " in write(server).stderr


@pytest.mark.parametrize("victim", ["daemon", "worker"])
def test_a_writer_keeps_its_volume_through_a_kill(daemon, folder, start, victim):
    server = daemon(exclusive(folder, vhost_user=str(folder / "vm"))).start()
    first = start(*QEMU, "-monitor", "stdio", *rig.vhost_user_drive(folder / "vm"))
    first.stdin.write("info status\n")
    first.stdin.flush()
    assert any("paused" in line for line in first.stdout)
    wait_until((server.control.parent / "control.holders").exists)
    first.send_signal(signal.SIGSTOP)
    if victim == "daemon":
        server.process.kill()
        server.wait()
        server.start()
    else:
        os.kill(*server.family.children("worker"), signal.SIGKILL)
        wait_until(lambda: not holds(server, first))
    second = start("qemu-io", "-f", "raw", "-c", "write 0 4k", server.uri("v"))
    with pytest.raises(subprocess.TimeoutExpired):
        second.wait(0.3)
    first.send_signal(signal.SIGCONT)
    assert f"held by process {first.pid} " in second.communicate(timeout=PATIENCE_SECONDS)[0]


def test_without_the_key_a_second_writer_is_logged(daemon, folder, start):
    server = daemon(volume("v", folder / "image", size=MIB)).start()
    first = holder(start, server)
    assert write(server).returncode == 0
    assert f"joins process {first.pid} " in server.log()
