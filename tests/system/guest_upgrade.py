"""Runs in the guest under systemd, for upgrade.py. The folder has both packages and a saved VM.

Real QEMU makes verified writes over vhost-user, with and without a cache, and so does a process on a ublk device.
"""

import json
import os
import re
import shutil
import signal
import struct
import subprocess
import time
from pathlib import Path

import nbd

import movable_guest
import serving
from serving import MIB, run, volume, wait_until

# Each has a writer: see guest_writer.c.
VM_DISKS = {"direct": "vda", "cached": "vdb"}
PORTS = "-device pcie-root-port,id=direct,chassis=1 -device pcie-root-port,id=cached,chassis=2".split()
BLOCKS, STRIDE = 256, 37
DATA, POLICY_FILE = Path("/srv"), Path("/etc/iofair/iofair.toml")
LIMITS = Path("/sys/fs/cgroup/system.slice/capped.service/io.max")
POLICY = (
    '[group.capped]\ncgroup = "system.slice/capped.service"\ndisk = "/srv"\nread-max = "1MB/s"\n'
    + '[group.local]\nmax = "100iops"\n'
    + volume("direct", DATA / "direct", vhost_user="/run/iofair/direct.sock")
    + volume("cached", DATA / "cached", vhost_user="/run/iofair/cached.sock", cache="writeback")
    + volume("local", DATA / "local", ublk=True)
    + volume("spare", DATA / "spare", size=MIB, cache="writeback")
)
BEGAN = time.monotonic()


def say(text):
    print(f"[{time.monotonic() - BEGAN:3.0f} s] {text}")


def contents(last):
    """A writer's volume after the write of that number."""
    numbers = sorted(range(last + 1 - BLOCKS, last + 1), key=lambda number: number * STRIDE % BLOCKS)
    return b"".join(struct.pack("<Q", number) * 512 for number in numbers)


def dpkg(*arguments):
    done = run("dpkg", *arguments, check=False)
    say(f"dpkg {' '.join(arguments)}\n{done.stdout}{done.stderr}")
    assert done.returncode == 0
    return done.stdout + done.stderr


def install(package):
    return dpkg("--force-confold", "--install", f"{package}.deb")


def service(key):
    return run("systemctl", "show", "--value", f"--property={key}", "iofair").strip()


def runs_what_is_installed():
    return service("ActiveState") == "active" and os.path.samefile(f"/proc/{service('MainPID')}/exe", "/usr/bin/iofair")


def stat():
    return json.loads(run("iofair", "stat", "--json"))


def prepare():
    """The host's list of packages is slow to read, and its rules for dpkg and services are not a server's."""
    status = run("dpkg", "--status", "libc6", "libgcc-s1")
    for folder in ("/var/lib/dpkg", "/etc/dpkg/dpkg.cfg.d"):
        run("mount", "-t", "tmpfs", "empty", folder)
    Path("/var/lib/dpkg/status").write_text(status)
    for part in ("updates", "info"):
        Path("/var/lib/dpkg", part).mkdir()
    for package in ("libc6", "libgcc-s1"):
        Path(f"/var/lib/dpkg/info/{package}.list").write_text("/.\n/etc\n/lib\n/usr\n/usr/bin\n")
    Path("/usr/sbin/policy-rc.d").unlink(missing_ok=True)
    shutil.rmtree("/var/lib/iofair", ignore_errors=True)
    run("mkfs.ext4", "-q", "-E", "nodiscard,lazy_journal_init=1", "/dev/vda")
    run("mount", "-o", "noinit_itable", "/dev/vda", DATA)
    for name in (*VM_DISKS, "local"):
        (DATA / name).write_bytes(contents(BLOCKS - 1))
    run("systemd-run", "--unit=capped", "--property=IOAccounting=yes", "sleep", "infinity")


class Load:
    def __init__(self, vm):
        self.vm = vm
        vm.restore("vm.saved")
        for name, device in VM_DISKS.items():
            address = {"type": "unix", "data": {"path": f"/run/iofair/{name}.sock"}}
            backend = {"type": "socket", "data": {"addr": address, "server": False, "reconnect": 1}}
            vm.order("chardev-add", id=name, backend=backend)
            vm.order("device_add", driver="vhost-user-blk-pci", chardev=name, bus=name)
            vm.shell(f"until [ -b /dev/{device} ]; do sleep 1; done")
        for name, device in VM_DISKS.items():
            vm.shell(f'echo 0 >/{name}; /guest_writer /dev/{device} /{name} & writers="$writers $!"')
        Path("/run/local").write_text("0")
        self.local = subprocess.Popen(["root/guest_writer", "/dev/iofair/local", "/run/local"])

    def last_writes(self):
        counts = self.vm.shell("; ".join(f"read -r count </{name}; echo $count" for name in VM_DISKS))
        return [int(count) for count in (counts + Path("/run/local").read_text()).split()]

    def sockets(self):
        """QEMU's, which change when it reconnects."""
        return {
            link for link in map(os.readlink, Path(f"/proc/{self.vm.process.pid}/fd").iterdir()) if "socket" in link
        }

    def goes_on(self, after):
        before = self.last_writes()
        wait_until(lambda: all(now > then + 20 for now, then in zip(self.last_writes(), before, strict=True)))
        assert "rbps=1000000" in LIMITS.read_text()
        say(f"{after}: the writers are at {self.last_writes()}")

    def end(self):
        """Returns what each volume must hold."""
        self.vm.shell("kill $writers; bad=; for writer in $writers; do wait $writer || bad=yes; done; [ -z $bad ]")
        self.local.terminate()
        assert self.local.wait() == 0
        return dict(zip((*VM_DISKS, "local"), map(contents, self.last_writes()), strict=True))


def upgrade(load):
    old = service("MainPID")
    said = install("new")
    assert "systemctl restart iofair" in said and "error" not in said
    assert (service("MainPID"), POLICY_FILE.read_text()) == (old, POLICY)
    run("systemctl", "reload", "iofair")
    run("iofair", "set", "direct", "weight=300")
    assert stat()["groups"]["direct"]["weight"] == 300
    load.goes_on("the old daemon beside the new package")


def restart(load):
    run("systemctl", "restart", "iofair")
    assert runs_what_is_installed()
    load.goes_on(f"restarted as {run('iofair', '--version').strip()}")


def reinstall(load):
    daemon, sockets = service("MainPID"), load.sockets()
    assert "systemctl restart" not in install("new")
    assert service("MainPID") == daemon and runs_what_is_installed()
    load.goes_on("the same process runs the new program")
    assert load.sockets() == sockets


def go_back(load):
    run("systemctl", "stop", "iofair")
    install("old")
    run("iofair", "check", POLICY_FILE)
    restart(load)


def kill_with_a_dirty_cache(load):
    """What systemd starts in its place must write out the cache, and take over the record of cgroup limits."""
    old, data, client = int(service("MainPID")), os.urandom(4096), nbd.NBD()
    client.connect_uri("nbd+unix:///spare?socket=/run/iofair/nbd.sock")
    client.pwrite(data, 0)
    os.kill(old, signal.SIGSTOP)
    assert not (DATA / "spare").read_bytes().startswith(data)
    os.kill(old, signal.SIGKILL)
    wait_until(lambda: int(service("MainPID")) != old and runs_what_is_installed())
    load.goes_on("the old daemon was killed")
    assert (DATA / "spare").read_bytes().startswith(data)


def purge():
    assert not re.search("directory '.*iofair", dpkg("--purge", "iofair"))
    assert service("LoadState") == "not-found" and run("pgrep", "-x", "iofair", check=False).stdout == ""
    assert "rbps=1000000" not in LIMITS.read_text() and os.listdir("/sys/class/ublk-char") == []
    places = "/etc/systemd /lib/systemd/system /lib/udev/rules.d /usr/bin /usr/share/man/man1 /run /dev".split()
    left = run("find", *places, "-maxdepth", 3, "-name", "*iofair*").split()
    left += [str(it) for top in ("/etc", "/var/lib", "/usr/share/doc") for it in Path(top).glob("iofair")]
    assert not left, run("ls", "-lAR", *left)


def from_the_release():
    install("old")
    POLICY_FILE.write_text(POLICY + volume("gone", DATA / "gone", size=MIB))
    run("systemctl", "enable", "--now", "iofair")
    POLICY_FILE.write_text(POLICY)
    boot_files, options = ("vmlinuz", "initrd"), [*PORTS, "-incoming", "defer"]
    with movable_guest.Qemu(Path("/run/vm"), boot_files, *options) as vm:
        load = Load(vm)
        load.goes_on("the release")
        upgrade(load)
        restart(load)
        (DATA / "gone").unlink()
        Path("gone.toml").write_text(volume("gone", DATA / "gone", size=MIB))
        assert "has served it before" in str(run("iofair", "check", "gone.toml", check=False))
        reinstall(load)
        go_back(load)
        upgrade(load)
        kill_with_a_dirty_cache(load)
        expected = load.end()
        assert "error" not in vm.console().lower()
    purge()
    assert [name for name, data in expected.items() if (DATA / name).read_bytes() != data] == []
    say("every volume holds its last write")


def from_nothing():
    """A purge takes the policy's files, and leaves every image."""
    install("new")
    assert service("ActiveState") == "inactive"
    run("systemctl", "enable", "--now", "iofair")
    run("iofair", "volume", "add", "added", f"path={DATA}/added", "size=1MiB")
    assert stat()["volumes"]["added"]["state"] == "serving"
    purge()
    assert (DATA / "added").exists()


if __name__ == "__main__":
    # The VM runs under two layers of emulation.
    serving.PATIENCE_SECONDS = movable_guest.PATIENCE_SECONDS = 180
    try:
        prepare()
        from_the_release()
        from_nothing()
    finally:
        print(run("journalctl", "--quiet", "--output=cat", "--unit=iofair"))
