"""Watch mode changes nothing, and tells what enforcing would."""

import contextlib
import os

import pytest

import cgrouping
import rig
from cgrouping import Job, family, python, read_proc
from serving import KIB, MIB, run, volume, wait_until

top = cgrouping.top
WRITER = """
import os, time
file = os.open("new", os.O_WRONLY | os.O_CREAT)
while True:
    os.lseek(file, 0, os.SEEK_SET)
    for _ in range(16):
        os.write(file, bytes(1 << 20))
    os.fsync(file)
"""
COMMITTER = """
import os
file = os.open("log", os.O_WRONLY | os.O_CREAT)
while True:
    os.write(file, bytes(4096))
    os.fsync(file)
"""


@pytest.fixture
def disk(folder, cleanup):
    """One that a writer can fill, and on which no limit has ever been set."""
    device = cleanup(rig.direct_device(cleanup(rig.model_disk("ssd"))))
    run(*cgrouping.EXT4.split(), device, "128M")
    return cgrouping.Disk(None, device, cleanup(rig.mounted(device, "-o", "noinit_itable")))


def settings(top):
    """The text of each file that can be written."""
    found = {}
    for path in top.rglob("*"):
        if path.is_file() and os.stat(path).st_mode & 0o600 == 0o600 and path.name not in ("tasks", "cgroup.procs"):
            with contextlib.suppress(OSError):
                found[path] = path.read_text()
    return found


def policy(top, disk, head="", db="", job=""):
    place = f'disk = "{disk.folder}"\ncgroup ='
    groups = f'[group.db]\nweight = 300\n{db}\n{place} "web-1"\n[group.job]\n{job}\n{place} "web-2"\n'
    return f'cgroup-root = "{top}"\n{head}\n{groups}'


def start(cleanup, cgroup, disk, code):
    return cleanup(Job([*rig.inside(cgroup), "sh", "-c", f"exec {python(code)}"], cwd=disk.folder))


@pytest.mark.parametrize("way", ["policy", "flag"])
def test_a_watcher_touches_nothing_and_names_who_suffers_and_why(daemon, top, disk, cleanup, way):
    before = settings(top)
    text = policy(top, disk, 'mode = "watch"' if way == "policy" else "", job='write-max = "1GB/s"')
    served = daemon(text, flags=["--watch"] if way == "flag" else []).start()
    jobs = [start(cleanup, top / "web-1", disk, COMMITTER), start(cleanup, top / "web-2", disk, WRITER)]

    def is_told():
        assert settings(top) == before
        assert all("TracerPid:\t0" in read_proc(job.pid, "status") for job in jobs)
        said = served.ask("stat")
        blame = '"db/web-1": it is getting less than its share, while "job/web-2" takes most'
        return blame in said and '> group "job/web-2" would be slowed to' in said

    wait_until(is_told)
    assert [pid for pid in family(served.process.pid) if cgrouping.runs(pid, "hold")] == []
    served.ask("reload")
    served.ask("restart")
    wait_until(is_told)
    assert (served.ask("set", "db", "mode=enforce", check=False).returncode == 2) == (way == "flag")
    served.stop()
    assert settings(top) == before


def test_a_reader_is_seen_though_the_kernel_counts_nothing(daemon, top, disk, cleanup):
    served = daemon(policy(top, disk, 'mode = "watch"', job='max = "1MB/s"')).start()
    for name in ("web-2", "stranger"):
        read = ["dd", f"if={disk.device}", "of=/dev/null", "bs=16k", "iflag=direct"]
        cleanup(Job([*rig.inside(top / name), *read]))
    wait_until(lambda: served.stat()["groups"].get("(other)/stranger", {}).get("read_bytes"))
    wait_until(lambda: "would_slow_to" in served.stat()["groups"]["job"])


def test_watched_and_enforced_groups_share_a_disk_and_set_switches_them(daemon, top, disk):
    served = daemon(policy(top, disk, db='max = "2MB/s"', job='max = "1MB/s"\nmode = "watch"')).start()

    def limits(*words):
        said = served.ask("set", *words, check=False).stderr
        return [disk.read_limit(top / name) for name in ("web-1", "web-2")], said

    assert limits("job", "max=3MB/s")[0] == [2_000_000, None]
    assert "only watched" in limits("job", "max=3MB/s")[1]
    assert limits("job", "mode=enforce")[0] == [2_000_000, 3_000_000]
    assert limits("mode=watch", "--save")[0] == [None, 3_000_000]
    assert served.policy_file.read_text().startswith('mode = "watch"\n')
    assert "the reload drops mode=enforce" in served.ask("reload", check=False).stderr
    assert disk.read_limit(top / "web-2") is None


def test_a_watched_volume_is_not_delayed_and_its_cap_is_foreseen(serve, folder):
    groups = "mode = 'watch'\n[group.v]\nmax = '64kB/s'\n"
    served = serve(groups + volume("v", folder / "v.raw", size=8 * MIB))
    client, data = served.connect("v"), os.urandom(3 * MIB)

    def is_foreseen():
        client.pwrite(data, 4 * KIB)
        client.flush()
        assert client.pread(len(data), 4 * KIB) == data
        return "would_slow_to" in served.stat()["groups"]["v"]

    wait_until(is_foreseen)
    assert served.stat()["groups"]["v"]["throttled_requests"] == 0
    served.ask("set", "v", "mode=enforce")
    write = client.aio_pwrite(bytes(8 * MIB), 0)
    wait_until(lambda: (client.poll(10), served.stat()["groups"]["v"]["held_by"] == "cap")[1])
    served.ask("set", "v", "mode=watch")
    wait_until(lambda: (client.poll(10), client.aio_command_completed(write))[1])
