"""`iofair run --pid` slows a job that is already running, and `--control` lets `stat` and `set` reach a job."""

import json
import os
import signal
import subprocess

import pytest

import cgrouping
import rig
from cgrouping import NOBODY, Job, family, is_held, own_cgroups, python, read_proc, state, trickle
from serving import MIB, run, wait_until

disk, top = cgrouping.disk, cgrouping.top
way, iofair, start = cgrouping.way, cgrouping.iofair, cgrouping.start

# An hour's work at 10kB/s, and a moment's without a cap.
LONG = "dd if=/dev/zero of=new bs=512 count=65536 status=none && cat old >/dev/null"


@pytest.fixture
def control(folder):
    """A place for a socket that any user can make."""
    (folder / "public").mkdir()
    (folder / "public").chmod(0o777)
    return folder / "public/control"


@pytest.fixture
def ask(iofair, control):
    def ask(command, *arguments, check=True):
        wait_until(control.exists)
        return run(*iofair, command, "--control", control, *arguments, check=check)

    return ask


def job_in(ask):
    return json.loads(ask("stat", "--json"))["groups"]["job"]


def caps_in(ask):
    return {key: value for key, value in job_in(ask).items() if "max" in key}


@pytest.fixture
def adopt(way, iofair, top, disk, control, ask, cleanup):
    """Starts a script in a cgroup, and `run --pid` on it. A `read` in the script waits until the cap is in force."""

    def adopt(cap, script):
        command = [*rig.inside(top / "stranger"), *(NOBODY if way == "nobody" else []), "sh", "-c", f"echo; {script}"]
        job = cleanup(Job(command, cwd=disk.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        job.stdout.readline()
        job.cgroups = read_proc(job.pid, "cgroup")
        flags = ["--disk", disk.folder, "--max", cap, "--control", control, "--pid", str(job.pid)]
        governor = cleanup(Job([*iofair, "run", *flags]))
        ask("stat")
        return job.go(), governor

    return adopt


@pytest.mark.parametrize(
    "script",
    [
        "read _; exec dd if=old of=/dev/null bs=512 count=4096 iflag=direct",
        f"read _; ({trickle('new', 2)}; true); true",
        f"exec 3<&0; (read _ <&3; {trickle('new', 2)}) & wait",
    ],
    ids=["itself", "later-descendant", "earlier-child"],
)
def test_a_running_job_is_slowed_until_it_ends(adopt, script):
    job, governor = adopt("2MiB/s", script)
    assert job.finish().seconds > 0.6, job.said
    governor.finish()
    assert MIB < governor.figure("read") + governor.figure("written") < 3 * MIB
    assert not own_cgroups(governor.pid)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_job_is_let_go_and_put_back_in_its_cgroup_when_run_is_ended(adopt, way, disk, number):
    job, governor = adopt("10kB/s", f"read _; {LONG}; echo $?; read _")
    wait_until(lambda: any(map(is_held, family(job.pid))))
    assert way == "nobody" or f"iofair-{governor.pid}" in read_proc(job.pid, "cgroup")
    governor.send_signal(number)
    governor.finish(-number if number == signal.SIGKILL else 0)
    assert read_proc(job.pid, "cgroup") == job.cgroups and not own_cgroups(governor.pid)
    assert job.communicate("\n", 20)[0] == "0\n" and disk.size("new") == 32 * MIB


def test_a_pid_that_cannot_be_governed_is_refused(way, iofair, disk, cleanup):
    def said(*arguments):
        done = run(*iofair, "run", "--disk", disk.folder, "--max", "1MB/s", "--pid", *arguments, check=False)
        assert done.returncode == 2, done
        return done.stderr

    ended, other = cleanup(Job(["true"])), cleanup(Job(["sleep", "60"]))
    wait_until(lambda: state(ended.pid) == "Z")
    assert "no such process" in said(ended.pid)
    # Above the kernel's highest number.
    assert "no such process" in said(2**22 + 1)
    assert "--pid" in said(0) and "--pid" in said("tar")
    assert "cannot be used with" in said(other.pid, "--", "true")
    assert way == "root" or "run iofair as root" in said(other.pid)
    threaded = cleanup(Job(["sh", "-c", "exec " + python("import threading as t\nt.Timer(60, id).start()")]))
    wait_until(lambda: len(os.listdir(f"/proc/{threaded.pid}/task")) == 2)
    (thread,) = set(os.listdir(f"/proc/{threaded.pid}/task")) - {str(threaded.pid)}
    assert f"name its process, {threaded.pid}" in said(thread)


def test_stat_shows_the_job_and_a_higher_cap_takes_effect(start, disk, control, ask):
    job = start(f"--max 10kB/s --control {control}", LONG)
    wait_until(lambda: job_in(ask)["held_by"] == "cap" and job_in(ask)["write_bytes"] > 0)
    assert "job" in ask("stat").split()
    ask("set", "job", "max=1GB/s")
    job.finish()
    assert disk.size("new") == 32 * MIB and not control.exists()


def test_a_lower_cap_takes_effect(start, control, ask):
    job = start(f"--max 1GB/s --control {control}", "read _; cat old >/dev/null", stdin=subprocess.PIPE)
    ask("set", "job", "max=8MiB/s")
    assert job.go().finish().seconds > 0.6, job.said


def test_a_bad_change_changes_nothing(start, control, ask):
    start(f"--max 10kB/s --control {control}", "exec sleep 60")
    caps = caps_in(ask)
    for arguments, words in [
        ("job read-max=1MB/s max=fast", "fast"),
        ("job max=1GB/s colour=red", "colour"),
        ("job max=1GB/s priority=realtime", "iofair serve"),
        ("job max=1GB/s --save", "--save"),
        ("other max=1GB/s", "other"),
    ]:
        done = ask("set", *arguments.split(), check=False)
        assert done.returncode == 2 and words in done.stderr, done
        assert caps_in(ask) == caps
    ask("set", "job", "max=1GB/s")
    assert caps_in(ask) != caps


def test_stat_shows_what_passes_the_cap(start, control, ask):
    start(f"--max 10kB/s --control {control}", "exec strace -o /dev/null dd if=/dev/zero of=new bs=512")
    wait_until(lambda: job_in(ask)["passed_bytes"] > 0)
    assert "passed over its limit" in ask("stat")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_socket_goes_when_run_is_ended(start, control, ask, number):
    job = start(f"--max 1MB/s --control {control}", "exec cat", stdin=subprocess.PIPE)
    ask("stat")
    job.send_signal(number)
    assert job.wait(20) == -number
    wait_until(lambda: not control.exists())


def test_a_control_path_that_is_taken_is_refused_and_kept(start, disk, control, ask):
    assert "old" in start("--max 1MB/s --control old", "touch ran").finish(2).said
    start(f"--max 1MB/s --control {control}", "exec sleep 60")
    caps = caps_in(ask)
    second = start(f"--max 2MB/s --control {control}", "touch ran")
    assert str(control) in second.communicate(timeout=20)[1] and second.returncode != 0
    assert caps_in(ask) == caps
    assert disk.size("old") == 8 * MIB and not (disk.folder / "ran").exists()
