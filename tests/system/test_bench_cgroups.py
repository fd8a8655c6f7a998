"""`iofair bench --cgroups`: real processes in cgroups of its own, which it leaves no trace of."""

import json
import os
import shutil
import signal
import subprocess

import pytest

import rig
from cgrouping import NOBODY, children, ext4_disk, has_ended, own_cgroups, read_proc, runs
from serving import MIB, run, wait_until


@pytest.fixture
def disk(folder, cleanup):
    return cleanup(ext4_disk(folder))


@pytest.fixture
def bench(folder, disk):
    """Makes the command for a job file, written with spaces for its line ends."""

    def command(words, *options):
        (folder / "jobs.fio").write_text(words.replace(" ", "\n"))
        return [rig.IOFAIR, "bench", folder / "jobs.fio", "--cgroups", "--dir", disk.folder, "--repeat", "1", *options]

    return command


def test_every_process_does_its_work_in_its_turn(bench, folder):
    (folder / "trace").write_text("fio version 3 iolog\n" + "0 file read 512 1000\n" * 300)
    jobs = (
        "[global] size=1m bs=64k direct=1 [two] numjobs=2 iodepth=4 [after] wait_for=two rw=randwrite "
        "[buffered] stonewall direct=0 rw=rw [replay] read_iolog=trace"
    )
    report = json.loads(run(*bench(jobs, "--scheduler", "fair", "--json")))
    results = report["runs"][0]["jobs"]
    counts = {name: round(job["iops"] * job["seconds"]) for name, job in results.items()}
    assert report["cgroups"] and counts == {"two": 32, "after": 16, "buffered": 16, "replay": 300}


def test_a_job_with_exitall_stops_the_others(bench):
    jobs = "[global] size=64k direct=1 [endless] time_based [last] startdelay=100ms exitall"
    report = json.loads(run(*bench(jobs, "--scheduler", "none", "--json")))
    assert report["runs"][0]["jobs"]["endless"]["seconds"] < report["limit_seconds"] / 2


@pytest.mark.parametrize("direct", [1, 0])
def test_a_cap_holds_only_with_iofair_and_what_is_counted_reached_the_disk(bench, folder, disk, direct):
    (folder / "policy.toml").write_text('group.a.max = "4MiB/s"')
    before = disk.written_bytes()
    jobs = f"[a] rw=write bs=64k size=6m rate=12m direct={direct}"
    report = json.loads(run(*bench(jobs, "--policy", folder / "policy.toml", "--json")))
    none, fair = report["runs"]
    assert fair["seconds"] > 1 and (none["requests"], fair["requests"]) == (96, 96)
    assert disk.written_bytes() - before >= 3 * 6 * MIB


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_each_group_has_a_cgroup_and_a_signal_leaves_nothing(bench, disk, cleanup, number):
    before = os.listdir(disk.folder)
    jobs = "[global] size=1m rw=write time_based [a] [b]"
    process = cleanup(subprocess.Popen(bench(jobs, "--scheduler", "fair"), stderr=subprocess.PIPE, text=True))
    assert any("all jobs under fair" in line for line in process.stderr)

    def placed():
        found = {pid: read_proc(pid, "cgroup") for pid in children(process.pid) if runs(pid, "bench-job")}
        return {cgroup: pid for pid, cgroup in found.items() if f"iofair-{process.pid}-bench/" in cgroup}

    wait_until(lambda: len(placed()) == 2)
    workers = placed().values()
    process.send_signal(number)
    assert process.wait(60) == (-number if number == signal.SIGKILL else 128 + number)
    if number == signal.SIGKILL:
        wait_until(lambda: all(map(has_ended, workers)))
    assert all(map(has_ended, workers)) and own_cgroups(process.pid) == [] and os.listdir(disk.folder) == before


def test_it_says_what_is_missing_before_it_writes(bench, folder, cleanup):
    folder.chmod(0o755)
    memory = cleanup(rig.mounted("tmpfs", "-t", "tmpfs"))
    unprivileged = [*NOBODY, shutil.copy(rig.IOFAIR, folder), "bench", "--cgroups"]
    for command, status, advice in [
        (unprivileged, 1, "run it as root"),
        ([rig.IOFAIR, "bench", "--cgroups", "--dir", memory], 1, "no block device"),
        (bench("[a] flow=1"), 2, "cannot keep a flow"),
        ([rig.IOFAIR, "bench", "--cgroups", "--scheduler", "bfq"], 2, "compares none with fair"),
    ]:
        done = run(*command, check=False)
        assert (done.returncode, done.stdout) == (status, "") and advice in done.stderr
        assert "scratch file" not in done.stderr
