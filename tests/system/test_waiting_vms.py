"""Real QEMU keeps running, and keeps its disk, while its volume is not served. Its firmware is the guest."""

import contextlib
import json
import subprocess
import time

import pytest

import rig
import virtio
from serving import MIB, frozen, own_filesystem, run, volume, wait_until

# QEMU tries to reconnect each second.
ATTEMPTS_SECONDS = 2.5


class Qemu:
    def __init__(self, folder):
        options = "-accel tcg -nodefaults -display none -m 32M -machine q35,memory-backend=ram"
        options += f" -object memory-backend-memfd,id=ram,size=32M,share=on -qmp unix:{folder}/qmp,server=on,wait=off"
        self.process = subprocess.Popen(["qemu-system-x86_64", *options.split(), *rig.vhost_user_drive(folder / "vm")])
        self.path = folder / "qmp"

    def order(self, command):
        """Only a main loop that is not blocked answers."""
        with virtio.connect(self.path) as monitor, monitor.makefile("rw") as stream:
            stream.readline()
            for name in ("qmp_capabilities", command):
                print(json.dumps({"execute": name}), file=stream, flush=True)
                while "event" in (answer := json.loads(stream.readline())):
                    pass
                assert "return" in answer

    def keeps_running(self):
        time.sleep(ATTEMPTS_SECONDS)
        self.order("query-status")

    def close(self):
        self.process.kill()
        self.process.wait()


def reads(server, name):
    return server.stat()["groups"][name]["reads"]


@pytest.fixture
def boot(folder, cleanup):
    def start(server, name):
        qemu = cleanup(contextlib.closing(Qemu(folder)))
        wait_until(lambda: reads(server, name) > 0)
        return qemu

    return start


def has_its_disk(qemu, server, name):
    wait_until(lambda: server.stat()["volumes"][name]["connections"] == 1)
    before = reads(server, name)
    qemu.order("system_reset")
    wait_until(lambda: reads(server, name) > before)


def cached(name, image, folder):
    return volume(name, image, size=16 * MIB, cache="writeback", vhost_user=str(folder / "vm"))


def test_a_slow_start_and_one_that_is_killed(daemon, boot, folder, cleanup):
    mount = cleanup(own_filesystem(folder, "ext4"))
    server = daemon(cached("v", mount / "v.raw", folder) + '[group.v]\nwrite-max = "200kB/s"\n').start()
    qemu = boot(server, "v")
    server.connect("v").pwrite(b"x" * MIB, MIB)
    server.process.kill()
    server.wait()
    # The next daemon has its sockets, and must first write out the cache.
    with frozen(mount):
        server.launch()
        qemu.keeps_running()
        assert not server.listening()
        server.process.kill()
    server.wait()
    server.start()
    has_its_disk(qemu, server, "v")


def test_a_withheld_volume(daemon, boot, folder, cleanup):
    small = cleanup(rig.mounted("tmpfs", "-t", "tmpfs", "-o", "size=200k"))
    server = daemon(cached("v", small / "v.raw", folder)).start()
    qemu = boot(server, "v")
    server.connect("v").pwrite(b"x" * MIB, MIB)
    assert server.reload(cached("renamed", small / "v.raw", folder), check=False).returncode == 1
    qemu.keeps_running()
    run("mount", "-o", "remount,size=16m", small)
    server.ask("reload")
    has_its_disk(qemu, server, "renamed")
    assert server.connect("renamed").pread(MIB, MIB) == b"x" * MIB
