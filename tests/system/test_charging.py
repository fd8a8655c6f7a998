"""A cap charges for what the disk really does, once, and gives the disk nothing more to do."""

import json
import subprocess

import pytest

import cgrouping
import rig
from cgrouping import Job, every_way, has_ended, own_cgroups, parent, python, trickle
from serving import KIB, MIB, wait_until

disk, top, policy = cgrouping.disk, cgrouping.top, cgrouping.policy
way, iofair, start = cgrouping.way, cgrouping.iofair, cgrouping.start


def charged_bytes(job, least):
    """The writes in a finished job's summary, or in `stat` once it shows the least that is expected."""
    if not job.served:
        return job.figure("written")
    wait_until(lambda: job.served.stat()["groups"]["web"]["write_bytes"] >= least)
    return job.served.stat()["groups"]["web"]["write_bytes"]


@every_way
@pytest.mark.parametrize("cap", ["10MB/s", "10GB/s"])
def test_short_lived_files_stay_off_the_disk(start, disk, cap):
    before = disk.synced_bytes()
    start(
        f"--write-max {cap}", "for i in $(seq 16); do head -c 2M /dev/zero >brief; sleep 0.03; rm brief; done"
    ).finish()
    assert disk.synced_bytes() - before < MIB


REWRITE = """
import os, time
file, end = os.open("new", os.O_WRONLY | os.O_CREAT), time.monotonic() + 2.6
while time.monotonic() < end:
    os.lseek(file, 0, os.SEEK_SET)
    for _ in range(32):
        os.write(file, bytes(65536))
    time.sleep(0.05)
"""


@every_way
def test_rewritten_pages_reach_the_disk_once(start, disk):
    before = disk.synced_bytes()
    start("--write-max 4MiB/s", python(REWRITE)).finish()
    assert 2 * MIB <= disk.synced_bytes() - before < 3 * MIB


UPDATE = """
import os
file = os.open("table", os.O_WRONLY)
for offset in range(0, 64 << 20, 2 << 20):
    os.pwrite(file, b"new" * 1024, offset)
"""


@pytest.mark.parametrize("disk", ["xfs"], indirect=True)
def test_a_small_write_is_not_charged_for_its_large_folio(start, disk):
    # One large write leaves large folios in the cache.
    (disk.folder / "table").write_bytes(bytes(64 * MIB))
    (disk.folder / "table").chmod(0o666)
    before = disk.synced_bytes()
    job = start("--write-max 10MB/s", python(UPDATE)).finish()
    assert 32 * 3 * KIB <= job.figure("written") < disk.synced_bytes() - before + MIB


COMMIT = """
import os
for name in range(200):
    with open(str(name), "wb", 0) as file:
        file.write(bytes(1000))
        os.fsync(file)
"""


@every_way
def test_the_journal_that_a_command_fills_counts_against_its_cap(start, disk):
    before = disk.synced_bytes()
    job = start("--write-max 4MB/s", python(COMMIT)).finish()
    written = disk.written_bytes() - before
    assert written > 4 * 200 * 4096
    assert job.seconds > 0.6 * written / 4e6, job.said
    assert charged_bytes(job, 0.6 * written) >= 0.6 * written


@every_way
def test_reads_and_writes_share_an_iops_cap_from_the_first_second(start, disk):
    (disk.folder / "old").chmod(0o666)
    fio = "fio --name=a --filename=old --direct=1 --rw=randrw --thread --numjobs=4 --time_based --runtime=1"
    job = start("--max 1000iops", f"{fio} --group_reporting --output-format=json", stdout=subprocess.PIPE).finish()
    reads, writes = (json.loads(job.output)["jobs"][0][side] for side in ("read", "write"))
    # Without a cgroup, a lead is paid for after fio has ended.
    seconds = job.seconds if "mechanism: holding" in job.said else max(reads["runtime"], writes["runtime"]) / 1000
    assert 0 < reads["total_ios"] + writes["total_ios"] < 1400 * seconds


UNREAPED = """
import contextlib, os, signal
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for name in range(192):
    if os.fork() == 0:
        os.write(os.open(str(name), os.O_WRONLY | os.O_CREAT), bytes(65536))
        os._exit(0)
    with contextlib.suppress(ChildProcessError):
        os.wait()
"""


@every_way
def test_brief_children_that_nobody_reaps_are_charged_once(start):
    job = start("--write-max 8MiB/s", f"exec {python(UNREAPED)}").finish()
    assert job.seconds > 0.8, job.said
    # The daemon misses those that end before it has seen their parent.
    assert 8 * MIB <= charged_bytes(job, 8 * MIB) < 16 * MIB


def test_brief_children_are_charged_though_the_output_goes_to_another_disk(start, folder):
    with (folder / "log").open("w") as log:
        job = start("--write-max 20MB/s", "for i in $(seq 40); do head -c 512k /dev/zero >$i; done", stdout=log)
    assert job.finish().seconds > 0.6, job.said
    assert job.figure("written") > 16 * MIB


def test_a_descendant_that_detaches_stays_capped_after_run_has_ended(start):
    script = f"exec setsid --fork {trickle('new', 2, 'import os; print(os.getpid(), flush=True); input()')}"
    job = start("--write-max 2MiB/s", script, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    descendant = int(job.stdout.readline())
    assert job.wait(20) == 0
    pacer = parent(descendant)
    # Its output stays open until it ends.
    assert job.go().finish().seconds > 0.6, job.said
    wait_until(lambda: has_ended(pacer) and not own_cgroups(job.pid))


@pytest.mark.parametrize(
    "container", [trickle("new", 4), "dd if=/dev/zero of=new bs=64k count=64 oflag=direct"], ids=["buffered", "direct"]
)
def test_a_childs_bytes_are_not_charged_again_to_the_monitor_that_reaps_it(
    daemon, policy, top, disk, cleanup, container
):
    def written(group):
        return served.stat()["groups"][group]["write_bytes"]

    served = daemon(policy('each = { max = "8MiB/s" }')).start()
    # Like conmon it lives on, and keeps a log on the same disk. Once the log is charged, the reaping has been seen.
    script = f'"$@"; exec {trickle("log", 64)}'
    monitor = [*rig.inside(top / "web-1"), "sh", "-c", script, "monitor"]
    cleanup(Job([*monitor, *rig.inside(top / "web-2"), "sh", "-c", container], cwd=disk.folder))
    wait_until(lambda: disk.size("log") > MIB and written("web/web-1") > 0 and written("web/web-2") >= 2 * MIB)
    assert written("web/web-1") < disk.size("log") + MIB and written("web/web-2") < 5 * MIB


COMMIT_OFTEN = """
import os, time
log, end = os.open("log", os.O_WRONLY | os.O_CREAT), time.monotonic() + 1.5
while time.monotonic() < end:
    os.write(log, bytes(512))
    os.fsync(log)
"""


def test_idle_priority_does_not_yield_to_its_own_journal(start):
    job = start("--priority idle", python(COMMIT_OFTEN)).finish()
    # A job that takes its journal for a neighbour is held nearly all the time, however fast the machine is.
    assert job.figure("held") < job.seconds / 2


# Each writes 256 KiB in a step, and logs a line, which a count of its write calls must not be misled by.
STEPS = {
    "many-files": "with open(str(step), 'wb') as small: small.write(block)",
    "mapped": "os.ftruncate(file, 1 << 24); mapped = mapped or mmap.mmap(file, 1 << 24); mapped.write(block)",
    "spliced": "for _ in range(4): os.splice(pipe[0], file, os.splice(source, pipe[1], 1 << 16, 0))",
}
STEPPER = """
import mmap, os, time
file, log, block = os.open("new", os.O_RDWR | os.O_CREAT), os.open("/dev/null", os.O_WRONLY), b"x" * (1 << 18)
source, pipe, mapped, began = os.open("/bin/sh", os.O_RDONLY), os.pipe(), None, time.monotonic()
for step in range(64):
    {}
    os.write(log, b".")
    time.sleep(0.004)
print(time.monotonic() - began)
"""


@pytest.mark.parametrize("step", STEPS)
def test_a_writer_is_slowed_however_it_writes(start, step):
    job = start("--write-max 10MiB/s", python(STEPPER.format(STEPS[step])), stdout=subprocess.PIPE).finish()
    assert float(job.output) > 0.8, job.said


def test_buffered_writes_through_io_uring_are_slowed(start):
    fio = "fio --name=a --filename=new --size=16m --fallocate=none --rw=write --bs=128k --ioengine=io_uring"
    job = start("--write-max 8MiB/s", f"{fio} --thinktime=3ms --output-format=json", stdout=subprocess.PIPE).finish()
    assert json.loads(job.output)["jobs"][0]["write"]["runtime"] > 900


def test_the_tighter_of_two_nested_runs_holds(start, iofair):
    job = start("--write-max 2MiB/s", f"{iofair[-1]} run --disk . --max 4MiB/s -- {trickle('new', 3)}").finish()
    assert job.seconds > 1.2 and "passed" not in job.said, job.said
