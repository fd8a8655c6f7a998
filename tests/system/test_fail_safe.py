"""Whatever becomes of the daemon, it leaves no limit behind. Whatever a tenant calls its cgroups, a cap holds."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

import cgrouping
import rig
from cgrouping import Disk, Job, has_ended, read_proc
from serving import MIB, run, wait_until

top, policy, disk = cgrouping.top, cgrouping.policy, cgrouping.disk
CAP, CAPPED = 4_000_000, 'each = { max = "4MB/s" }'
PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 0x4206, 0x4207, 0x40000000


def limits(disk, top):
    return {disk.read_limit(Path(path)) for path, _, _ in os.walk(top)}


def kill_both(served):
    [agent] = served.family.children("agent")
    served.process.send_signal(signal.SIGSTOP)
    os.waitpid(served.process.pid, os.WUNTRACED)
    os.kill(agent, signal.SIGKILL)
    wait_until(lambda: has_ended(agent))
    served.process.kill()
    served.wait()


def end(served, how):
    if how == "stop":
        served.stop()
    else:
        kill_both(served)
        run(rig.IOFAIR, "restore")


@contextlib.contextmanager
def stuck(agent):
    """Stops the governor's thread, and no other."""
    [thread] = [int(it) for it in os.listdir(f"/proc/{agent}/task") if read_proc(it, "comm") == "governor\n"]
    assert all(ctypes.CDLL(None).ptrace(call, thread, None, None) == 0 for call in (PTRACE_SEIZE, PTRACE_INTERRUPT))
    os.waitpid(thread, WAIT_FOR_THREADS)
    try:
        yield
    finally:
        os.kill(agent, signal.SIGKILL)
        os.waitpid(thread, WAIT_FOR_THREADS)


@pytest.fixture
def contest(daemon, top, cleanup):
    """The daemon holds `web-2` back for the sake of `web-1`, and caps `stranger`."""
    device = cleanup(rig.loop_device(cleanup(rig.model_disk("size_mib=256"))))
    disk = Disk(None, device, None)
    groups = {"web-1": "weight = 1000", "web-2": 'priority = "idle"', "stranger": 'max = "4MB/s"'}
    tables = [f'[group.{name}]\ncgroup = "{name}"\ndisk = "{device}"\n{keys}\n' for name, keys in groups.items()]
    served = daemon(f'cgroup-root = "{top}"\n' + "".join(tables)).start()
    script = f"while dd if={device} of=/dev/null bs=256k iflag=direct; do :; done"
    jobs = [cleanup(Job([*rig.inside(top / name), "sh", "-c", script])) for name in ("web-1", "web-2")]
    wait_until(lambda: disk.read_limit(top / "web-2"))
    return served, disk, jobs


@pytest.mark.parametrize("fault", ["killed", "stopped", "stuck"])
def test_a_failed_agents_sharing_is_lifted_and_its_caps_come_back(contest, top, cleanup, fault):
    served, disk, jobs = contest
    [agent] = served.family.children("agent")
    if fault == "stuck":
        cleanup(stuck(agent))
    else:
        os.kill(agent, signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    # So that the next agent has no reason to hold anybody back.
    jobs[0].__exit__()
    wait_until(lambda: disk.read_limit(top / "web-2") is None)
    wait_until(lambda: served.family.children("agent") not in ([], [agent]) and disk.read_limit(top / "stranger"))
    served.stop()
    assert limits(disk, top) == {None}


def test_only_caps_are_set_while_the_supervisor_is_stopped(contest, top):
    served, disk, _ = contest
    agents = served.family.children("agent")
    served.process.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: disk.read_limit(top / "web-2") is None)
        assert disk.read_limit(top / "stranger") == CAP
    finally:
        served.process.send_signal(signal.SIGCONT)
    wait_until(lambda: disk.read_limit(top / "web-2"))
    assert served.family.children("agent") == agents


def test_a_second_daemon_is_refused_the_same_cgroups_and_given_others(daemon, policy, top, disk):
    first = daemon(policy(CAPPED)).start()
    first.ask("restart")
    assert f'another iofair daemon governs the cgroup "{top}/web-1"' in daemon(policy('max = "1MB/s"')).refusal()
    second = daemon(policy('max = "1MB/s"').replace("web-*", "stranger")).start()
    assert "another iofair daemon" in second.reload(policy(""), check=False).stderr
    assert [disk.read_limit(top / name) for name in ("web-1", "stranger")] == [CAP, 1_000_000]
    first.stop()
    second.reload(policy('max = "1MB/s"'))
    second.stop()
    assert limits(disk, top) == {None}


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_renamed_cgroups_get_their_own_limits_back(daemon, policy, top, disk, how):
    (top / "web-1/inner").mkdir()
    if not rig.BLKIO.exists():
        # On v2 the kernel refuses.
        with pytest.raises(PermissionError):
            (top / "web-1").rename(top / "web-9")
        return
    disk.set_read_limit(top / "web-1/inner", 9_000_000)
    served = daemon(policy(CAPPED)).start()
    (top / "web-2").rename(top / "free")
    (top / "stranger").rename(top / "web-2")
    wait_until(lambda: [disk.read_limit(top / name) for name in ("free", "web-2")] == [None, CAP])
    (top / "web-1").rename(top / "web-9")
    moved = top.rename(f"{top}-moved")
    try:
        end(served, how)
    finally:
        moved.rename(top)
    assert disk.read_limit(top / "web-9/inner") == 9_000_000 and limits(disk, top) == {None, 9_000_000}


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_caps_are_set_and_undone_while_run_is_full(daemon, policy, top, disk, folder, cleanup, monkeypatch, how):
    script = "mount -t tmpfs -o size=64k none /run && mount -t tmpfs none /dev/shm && echo && exec sleep 1000"
    place = cleanup(Job(["unshare", "--mount", "sh", "-c", script], stdout=subprocess.PIPE))
    assert place.stdout.readline()
    inside = ["nsenter", f"--mount=/proc/{place.pid}/ns/mnt"]
    (folder / "iofair").write_text(f'#!/bin/sh\nexec {" ".join(inside)} {os.path.abspath(rig.IOFAIR)} "$@"\n')
    (folder / "iofair").chmod(0o755)
    monkeypatch.setattr(rig, "IOFAIR", str(folder / "iofair"))
    served = daemon(policy(CAPPED)).start()
    run(*inside, "dd", "if=/dev/zero", "of=/run/fill", "bs=4k", "count=16", check=False)
    names = [top / f"web-{number}" for number in range(3, 60)]
    for name in names:
        name.mkdir()
    wait_until(lambda: all(map(disk.read_limit, names)))
    end(served, how)
    assert limits(disk, top) == {None}


@contextlib.contextmanager
def chain(cgroup, names):
    """Makes each cgroup inside the one before, and yields a short path to the last."""
    folder, made = os.open(cgroup, os.O_RDONLY), []

    def move(name):
        nonlocal folder
        folder, earlier = os.open(name, os.O_RDONLY, dir_fd=folder), folder
        os.close(earlier)

    try:
        for name in names:
            os.mkdir(name, dir_fd=folder)
            move(name)
            made.append(name)
        yield Path(f"/proc/{os.getpid()}/fd/{folder}")
    finally:
        for name in reversed(made):
            move("..")
            os.rmdir(name, dir_fd=folder)
        os.close(folder)


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_cap_holds_and_is_undone_under_any_name_and_depth(daemon, policy, top, disk, cleanup, how):
    # The kernel itself refuses a newline.
    odd = [b"caf\xe9", b"[*?\\ \t\r\x1b", b"x" * 4000]
    old = cleanup(chain(top / "web-1", [*odd, *[b"deep"] * 1000, b"end"]))
    served = daemon(policy(CAPPED).replace('"web-*"', '"**/end*"')).start()
    ends = [old, cleanup(chain(top / "web-2", [*odd, b"end"]))]
    ends += [cleanup(chain(top, [b"end" + bytes([byte])])) for byte in (0xFD, 0xFE, 0xFF)]
    wait_until(lambda: all(disk.limit_file(it).exists() and disk.read_limit(it) == CAP for it in ends))
    wait_until(lambda: sum(name.startswith("web/") for name in served.stat()["groups"]) == len(ends))
    end(served, how)
    assert not any(disk.limit_file(it).exists() and disk.read_limit(it) for it in ends)


def test_more_cgroups_than_open_files_are_all_capped(daemon, policy, top, disk):
    names = [top / f"web-{number}" for number in range(3, 400)]
    for name in names:
        name.mkdir()
    served = daemon("").start()
    # The agent inherits it.
    resource.prlimit(served.process.pid, resource.RLIMIT_NOFILE, (128, 128))
    served.reload(policy(CAPPED))
    wait_until(lambda: all(map(disk.read_limit, names)))
    served.stop()
    assert limits(disk, top) == {None}


@pytest.mark.parametrize(
    "work",
    ["dd if=old of=/dev/null bs=64k count=4 iflag=direct", "dd if=/dev/zero of=new$i bs=64k count=4"],
    ids=["direct", "buffered"],
)
def test_brief_child_cgroups_are_capped_and_counted(daemon, policy, top, disk, cleanup, work):
    served = daemon(policy('each = { max = "2MiB/s" }')).start()
    child = f"{top}/web-1/job$i"
    job = f"""mkdir {child} && sh -c "echo 0 >{child}/cgroup.procs && exec {work} status=none" && rmdir {child}"""
    script = f"for i in $(seq 24); do {job} || exit; done"
    job = cleanup(Job([*rig.inside(top / "web-1"), "sh", "-c", script], cwd=disk.folder)).finish()
    assert job.seconds > 1.5

    def counted_bytes():
        group = served.stat()["groups"]["web/web-1"]
        return group["read_bytes"] + group["write_bytes"]

    wait_until(lambda: counted_bytes() > 4 * MIB)
