"""Runs in the guest for test_fronts.py, and writes each check's failure, or null, to results.json.

/dev/vda fails every flush. /dev/vdb is the volume "vm" of a daemon on the host, over vhost-user.
"""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
import traceback
from pathlib import Path

import conformance
from guest_exclusive import an_exclusive_volume_has_its_ublk_device_or_a_client
from serving import MIB, Daemon, run, volume, wait_until

SIZE = 64 * MIB
LINKS = Path("/dev/iofair")
GROWS_IN_USE = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 16)


def restart_under_load(server, policy, name, start_load):
    """Restarts the daemon, kills it and then stops it, each time with writes waiting behind a cap."""
    server.reload(f'{policy}[group.{name}]\nwrite-max = "3iops"\n')
    start_load()
    wait_until(lambda: server.stat()["groups"][name]["throttled_requests"] > 1)
    server.ask("restart")
    for ending in ("kill", "terminate"):
        wait_until(lambda: server.stat()["groups"][name]["throttled_requests"] > 1)
        getattr(server.process, ending)()
        assert server.wait() == (-9 if ending == "kill" else 0), server.log()
        if ending == "terminate":
            server.write_policy(policy)
        server.start()


def use_ext4(device, folder, meddle=lambda start_load: start_load()):
    """Leaves a clean filesystem, from which 8 MiB were written, verified, removed and trimmed."""
    run("mkfs.ext4", "-q", "-b", "4096", "-N", "64", device)
    (mount := folder / "mount").mkdir()
    run("mount", device, mount)
    options = "--name=job --rw=randwrite --bsrange=4k-16k --size=8m --ioengine=libaio --direct=1 --iodepth=200"
    command = ["fio", *options.split(), "--verify=crc32c", "--end_fsync=1", "--eta=never", "--output=fio.log"]
    fio = []
    meddle(lambda: fio.append(subprocess.Popen(command, cwd=mount)))
    assert fio[0].wait() == 0, (mount / "fio.log").read_text()
    (mount / "job.0.0").unlink()
    run("sync", "-f", mount)
    run("fstrim", mount)
    run("umount", mount)
    run("e2fsck", "-fn", device)


def is_trimmed(image):
    return image.stat().st_blocks * 512 < 7 * MIB


def devices():
    return len(os.listdir("/sys/class/ublk-char"))


def readable_size(device):
    size = device.seek(0, os.SEEK_END)
    assert os.pread(device.fileno(), 512, size - 512) == bytes(512)
    return size


def ext4_over_vhost_user_survives_restarts(daemon, folder):
    def meddle(start_load):
        Path("mounted").touch()
        wait_until(Path("capped").exists)
        start_load()

    def size():
        return int(Path("/sys/block/vdb/size").read_text()) * 512

    assert Path("/sys/block/vdb/serial").read_text() == "vm"
    use_ext4("/dev/vdb", folder, meddle)
    Path("unmounted").touch()
    try:
        wait_until(lambda: size() == 2 * SIZE)
    finally:
        Path("grown").touch()
    wait_until(lambda: size() == 3 * SIZE)


def ext4_over_ublk_survives_restarts(daemon, folder):
    policy = volume("v", folder / "v", size=SIZE, ublk=True)
    server = daemon(policy).start()
    use_ext4(LINKS / "v", folder, lambda start_load: restart_under_load(server, policy, "v", start_load))
    assert is_trimmed(folder / "v")
    server.stop()
    assert devices() == 0 and not LINKS.exists()


def ext4_over_the_kernels_nbd_client_with_four_connections(daemon, folder):
    server = daemon(volume("v", folder / "v", size=SIZE)).start()
    run("nbd-client", "-unix", server.socket, "/dev/nbd0", "-name", "v", "-connections", "4", "-block-size", "512")
    assert server.stat()["volumes"]["v"]["connections"] == 4
    use_ext4("/dev/nbd0", folder)
    run("nbd-client", "-d", "/dev/nbd0")
    assert is_trimmed(folder / "v")


def an_open_ublk_device_is_kept_and_no_other_is_orphaned(daemon, folder):
    def table(name, file=None, size=MIB):
        return volume(name, folder / (file or name), size=size, ublk=True)

    server = daemon(table("open") + table("grown") + table("removed")).start()
    with open(LINKS / "open", "rb", buffering=0) as held:
        assert "is in use" in server.reload(table("open", "other"), check=False).stderr
        assert devices() == 3
        grown = table("open", size=2 * MIB) + table("grown", size=2 * MIB)
        (LINKS / "new").mkdir()
        failed = server.reload(grown + table("new"), check=False)
        assert failed.returncode == 1 and 'volume "new" has ublk = true, but' in failed.stderr
        (LINKS / "new").rmdir()
        server.ask("reload")
        assert (LINKS / "new").is_block_device()
        server.reload(grown)
        assert run("blockdev", "--getsize64", LINKS / "grown").strip() == str(2 * MIB)
        assert readable_size(held) == (2 * MIB if GROWS_IN_USE else MIB)
        assert ("keeps its old size" in server.log()) != GROWS_IN_USE
        assert sorted(os.listdir(LINKS)) == ["grown", "open"] and devices() == 2
        server.stop()
        assert os.listdir(LINKS) == ["open"] and devices() == 1
        assert "still in use" in daemon(table("open", "other")).refusal()
        server.write_policy(table("open", size=3 * MIB) + table("grown", size=2 * MIB))
        server.start()
        assert os.pread(held.fileno(), 512, 4096) == bytes(512)
        assert readable_size(held) == (3 * MIB if GROWS_IN_USE else MIB)
    server.process.kill()
    server.wait()
    # One is taken over, and the other is no longer wanted.
    daemon(table("grown", size=2 * MIB)).start().stop()
    assert devices() == 0 and not LINKS.exists()


SCENARIOS = [
    an_exclusive_volume_has_its_ublk_device_or_a_client,
    ext4_over_vhost_user_survives_restarts,
    ext4_over_ublk_survives_restarts,
    ext4_over_the_kernels_nbd_client_with_four_connections,
    an_open_ublk_device_is_kept_and_no_other_is_orphaned,
]


@contextlib.contextmanager
def workplace():
    """Yields a maker of daemons, which are stopped at the end, and an empty folder."""
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp())
        os.environ.update(XDG_STATE_HOME=str(folder / "state"), XDG_RUNTIME_DIR=str(folder))
        yield lambda policy: stack.enter_context(Daemon(Path(tempfile.mkdtemp()) / "daemon", policy)), folder


def main():
    results = {}

    def attempt(name, check, *arguments):
        began, results[name] = time.monotonic(), None
        try:
            check(*arguments)
        except Exception:
            logs = (log.read_text() for log in Path("/run").glob("*/daemon/log"))
            results[name] = "".join([traceback.format_exc(), *logs, run("dmesg", "--level=err,warn")])
        print(f"{time.monotonic() - began:5.1f} s  {name}", results[name] or "", flush=True)
        Path("results.json").write_text(json.dumps(results))

    for scenario in SCENARIOS:
        with workplace() as place:
            attempt(scenario.__name__, scenario, *place)
    for variant in conformance.VARIANTS:
        with workplace() as (daemon, folder):
            run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=1m", "small", folder / "small")
            subject = conformance.Subject(conformance.UblkDisk, variant, daemon, folder, folder / "small", "/dev/vda")
            for check in conformance.CHECKS:
                attempt(f"{variant} {check.__name__}", check, subject)
            subject.close()


if __name__ == "__main__":
    main()
