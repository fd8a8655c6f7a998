"""`cgroup =` groups on this kernel, inside a cgroup and on a loop device that each test makes."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

import cgrouping
import rig
from cgrouping import NOBODY, Job, has_ended, reading_now_and_then, state
from serving import MIB, PATIENCE_SECONDS, run, sparse_file, volume, wait_until

disk, top, policy = cgrouping.disk, cgrouping.top, cgrouping.policy
PROJECT = Path(__file__).parents[2]


@contextlib.contextmanager
def started(cgroup, command):
    process = subprocess.Popen([*rig.inside(cgroup), *command.split()], stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def is_ever_held(command, disk):
    with Job(command, cwd=disk.folder) as job:
        while job.poll() is None:
            if cgrouping.is_held(job.pid):
                return True
            time.sleep(0.002)
        assert job.returncode == 0
    return False


def read_old(disk):
    return f"dd if={disk.folder}/old of=/dev/null bs=128k iflag=direct"


def test_caps_follow_the_policy_and_old_limits_come_back(daemon, policy, top, disk):
    disk.set_read_limit(top / "web-1", 3_000_000)
    served = daemon(policy('each = { max = "4MB/s" }')).start()
    assert [disk.read_limit(top / name) for name in ("web-1", "web-2", "stranger")] == [3_000_000, 4_000_000, None]
    served.ask("set", "web", "read-max=1MB/s")
    assert disk.read_limit(top / "web-2") == 1_000_000
    served.reload(policy(""))
    assert disk.read_limit(top / "web-2") is None
    served.reload(policy('max = "2MB/s"'))
    served.stop()
    assert [disk.read_limit(top / name) for name in ("web-1", "web-2")] == [3_000_000, None]


def test_cgroups_come_and_go_and_keep_their_limits(daemon, policy, top, disk):
    served = daemon(policy('each = { max = "4MB/s" }')).start()
    (top / "web-3").mkdir()
    wait_until(lambda: disk.read_limit(top / "web-3") == 4_000_000)
    disk.set_read_limit(top / "web-3", 9_000_000)
    wait_until(lambda: disk.read_limit(top / "web-3") == 4_000_000)
    assert "changed by somebody else" in served.log()
    (top / "web-3").rmdir()
    wait_until(lambda: served.stat()["groups"]["web/web-3"].get("ended"))


@pytest.mark.parametrize("mode", ["enforce", "watch"])
def test_the_buffered_writes_of_a_new_cgroup_wait_for_its_cap(daemon, policy, top, disk, mode):
    daemon(f'mode = "{mode}"\n' + policy('each = { write-max = "2MiB/s" }')).start()
    script = f"mkdir {top}/web-3; echo $$ >{top}/web-3/cgroup.procs; exec {cgrouping.trickle('new', 3)}"
    assert is_ever_held(["sh", "-c", script], disk) == (mode == "enforce")


def test_a_tighter_limit_that_somebody_sets_meanwhile_is_kept(daemon, policy, top, disk):
    served = daemon(policy('each = { max = "4MB/s" }')).start()
    disk.set_read_limit(top / "web-1", 1_000_000)
    disk.set_read_limit(top / "web-2", 9_000_000)
    wait_until(lambda: disk.read_limit(top / "web-2") == 4_000_000)
    served.stop()
    assert [disk.read_limit(top / name) for name in ("web-1", "web-2")] == [1_000_000, None]


def test_a_cap_covers_the_sum_of_the_matches_and_their_children(daemon, policy, top, disk):
    (top / "web-2/inner").mkdir()
    served = daemon(policy('max = "6MiB/s"')).start()
    began = time.monotonic()
    with started(top / "web-1", read_old(disk)) as one, started(top / "web-2/inner", read_old(disk)) as two:
        wait_until(lambda: served.stat()["groups"]["web"]["held_by"] == "cap")
        assert one.wait() == two.wait() == 0
    assert time.monotonic() - began > 2
    wait_until(lambda: served.stat()["groups"]["web"]["read_bytes"] >= 16 * MIB)
    groups = served.stat()["groups"]
    assert 8 * MIB <= groups["web/web-2"]["disks"][disk.device.name]["read_bytes"] < 9 * MIB
    assert groups["web"]["throttled_seconds"] > 0


def test_a_cgroup_in_no_rule_is_shown_by_name(daemon, policy, top, disk):
    served = daemon(policy("")).start()
    run(*rig.inside(top / "stranger"), *read_old(disk).split())
    wait_until(lambda: served.stat()["groups"].get("(other)/stranger", {}).get("read_bytes", 0) >= 8 * MIB)


def test_buffered_writes_are_charged_and_paced_and_a_kill_frees_them(daemon, policy, top, disk):
    served = daemon(policy('write-max = "2MB/s"')).start()
    before, began = disk.written_bytes(), time.monotonic()
    script = disk.folder / "write"
    script.write_text(f"exec >{disk.folder}/new; while printf %65536s; do :; done")
    with started(top / "web-1", f"bash {script}") as writer:
        wait_until(lambda: served.stat()["groups"]["web"]["write_bytes"] > MIB)
        wait_until(lambda: disk.written_bytes() - before > MIB)
        assert disk.written_bytes() - before < 2e6 * (time.monotonic() - began) + 16 * MIB
        if rig.BLKIO.exists():
            tasks = json.loads(served.ask("stat", "--tasks", "--json"))["tasks"]
            assert next(task for task in tasks if task["pid"] == writer.pid)["held_seconds"] > 0
        served.process.kill()
        served.wait()
        wait_until(lambda: state(writer.pid) not in ("t", "T"))


@pytest.fixture
def outranked(daemon, policy, top, disk, cleanup):
    """Starts a writer in a capped cgroup, while one of greater weight uses the disk."""
    first = f'[group.first]\ncgroup = "stranger"\ndisk = "{disk.folder}"\nweight = 300'
    served = daemon(policy(f'write-max = "4MiB/s"\n{first}')).start()
    cleanup(reading_now_and_then(top / "stranger", disk.folder))
    wait_until(lambda: served.stat()["groups"]["first"]["read_bytes"] > 8192)
    return lambda code: cleanup(Job([*rig.inside(top / "web-1"), sys.executable, "-c", code], cwd=disk.folder))


@pytest.mark.parametrize("has_processes", [True, False])
def test_a_group_of_greater_weight_bounds_anothers_dirtying_while_it_rests(
    daemon, policy, top, disk, cleanup, has_processes
):
    if has_processes:
        cleanup(started(top / "stranger", "sleep 1000"))
        wait_until(lambda: (top / "stranger/cgroup.procs").read_text())
    daemon(policy(f'[group.first]\ncgroup = "stranger"\ndisk = "{disk.folder}"\nweight = 300')).start()
    code = """
import os, time
file = os.open("new", os.O_WRONLY | os.O_CREAT)
for _ in range(96):
    os.write(file, bytes(1 << 20))
    time.sleep(0.002)
"""
    assert is_ever_held([*rig.inside(top / "web-1"), sys.executable, "-c", code], disk) == has_processes


@pytest.mark.parametrize("call_bytes", [8 << 10, 256 << 10])
def test_an_outranked_writer_goes_on_in_small_steps_once_it_is_caught(outranked, disk, call_bytes):
    # It gathers speed only after its first hold, so that it is caught with little debt.
    writer = outranked(f"""
import os, time
file, was_held = os.open("new", os.O_WRONLY | os.O_CREAT), False
while True:
    began = time.monotonic()
    os.write(file, bytes({call_bytes}))
    was_held |= time.monotonic() - began > 0.04
    time.sleep(0 if was_held else {call_bytes} / 16e6)
""")
    wait_until(lambda: disk.written_bytes() > 16 * MIB)
    began, before = time.monotonic(), disk.size("new")
    while disk.size("new") < before + 24 * MIB:
        assert disk.size("new") - before < (4 * (time.monotonic() - began) + 3) * MIB
        assert writer.poll() is None and time.monotonic() - began < PATIENCE_SECONDS
        time.sleep(0.01)


@pytest.mark.parametrize("disk", ["ext4", "xfs", "btrfs"], indirect=True)
def test_sending_part_of_a_truncated_file_does_not_flush_the_rest(outranked, disk):
    began, before = time.monotonic(), disk.written_bytes()
    writer = outranked("""
import os, time
# It is being written out already, and has no debt, when the large write comes.
os.write(first := os.open("new", os.O_WRONLY | os.O_CREAT), bytes(2 << 20))
os.write(first, bytes(4096))
time.sleep(0.8)
file = os.open("old", os.O_WRONLY | os.O_TRUNC)
os.write(file, bytes(48 << 20))
while True:
    os.write(file, bytes(4096))
""")
    wait_until(lambda: disk.written_bytes() - before > 8 * MIB)
    time.sleep(0.5)
    assert writer.poll() is None
    assert disk.written_bytes() - before < (4.2 * (time.monotonic() - began) + 12) * MIB


def test_a_containers_writes_to_its_overlay_are_charged_and_paced(daemon, policy, top, disk):
    served = daemon(policy('write-max = "8MiB/s"')).start()
    for name in ("up", "work", "root"):
        (disk.folder / name).mkdir()
    layers = f"lowerdir=/usr,upperdir={disk.folder}/up,workdir={disk.folder}/work"
    # As in a container, the mount and its paths exist only in the writer's namespace.
    script = f"mount -t overlay -o {layers} overlay {disk.folder}/root && cd {disk.folder}/root && "
    script += "exec >new && while printf %65536s; do :; done"
    before, began = disk.written_bytes(), time.monotonic()
    writer = subprocess.Popen([*rig.inside(top / "web-1"), "unshare", "--mount", "bash", "-c", script])
    try:
        wait_until(lambda: disk.written_bytes() - before > 8 * MIB)
        assert disk.written_bytes() - before < (8 * (time.monotonic() - began) + 16) * MIB
        wait_until(lambda: served.stat()["groups"]["web"]["write_bytes"] > 8 * MIB)
    finally:
        writer.kill()
        writer.wait()


@pytest.mark.parametrize("restorer", ["restore", "serve"])
@pytest.mark.parametrize("victims", ["supervisor", "all"])
def test_what_a_killed_daemon_left_is_undone(daemon, policy, top, disk, restorer, victims):
    served = daemon(policy('max = "4MB/s"')).start()
    if victims == "all":
        [agent] = served.family.children("agent")
        served.process.send_signal(signal.SIGSTOP)
        os.waitpid(served.process.pid, os.WUNTRACED)
        os.kill(agent, signal.SIGKILL)
        wait_until(lambda: has_ended(agent))
        assert disk.read_limit(top / "web-1")
    served.process.kill()
    served.wait()
    if restorer == "restore":
        run(rig.IOFAIR, "restore")
    else:
        daemon("").start()
    assert disk.read_limit(top / "web-1") is None


def test_a_killed_process_does_not_wait_for_its_limit(daemon, policy, top, disk):
    daemon(policy('max = "10kB/s"')).start()
    with started(top / "web-1", f"dd if={disk.folder}/old of=/dev/null bs=8M iflag=direct") as reader:
        wait_until(lambda: state(reader.pid) == "D")
        time.sleep(0.2)
        reader.kill()
        reader.wait(20)


def test_a_disk_that_vanishes_is_no_crash(daemon, top, folder):
    with rig.loop_device(sparse_file(folder / "passing", 16 * MIB)) as device:
        served = daemon(f'cgroup-root = "{top}"\n[group.web]\ncgroup = "*"\ndisk = "{device}"\nmax = "1MB/s"').start()
    wait_until(lambda: not served.stat()["disks"])


def test_check_shows_the_matches(daemon, policy, top, disk):
    file = daemon(policy('each = { max = "4MB/s" }')).policy_file
    assert ["match", f"{top}/web-2"] in [line.split() for line in run(rig.IOFAIR, "check", file).splitlines()]
    shown = json.loads(run(rig.IOFAIR, "check", "--json", file))["cgroups"]["groups"]["web"]
    assert shown["disks"] == [disk.device.name] and len(shown["matches"]) == 2
    assert disk.read_limit(top / "web-1") is None


def test_check_refuses_what_cannot_be_enforced(daemon, policy, top, disk, folder):
    def said(text, *user, status=2):
        done = run(*user, program, "check", daemon(text).policy_file, check=False)
        assert done.returncode == status, done
        return done.stderr

    folder.chmod(0o755)
    program, image = shutil.copy(rig.IOFAIR, folder), volume("v", disk.folder / "old")
    assert "run iofair as root" in said(policy(""), *NOBODY)
    assert "no block device" in said(policy("").replace(str(disk.folder), "/dev/shm"))
    assert "I/O controller" in said(policy("").replace(str(top), str(folder)))
    assert "separate groups" in said(policy('max = "1MB/s"') + image + 'group = "web"')
    assert "also holds volume" in said(policy('max = "1MB/s"') + image, status=0)
    assert "matches yet" in said(policy("").replace("web-*", "db"), status=0)


@pytest.fixture
def uncounted_disk(disk):
    """A loop device keeps the setting when it is detached, so it is put back."""
    switch = Path(f"/sys/block/{disk.device.name}/queue/iostats")
    switch.write_text("0")
    yield disk
    switch.write_text("1")


def test_a_disk_without_statistics_takes_only_plain_caps(daemon, policy, top, uncounted_disk):
    disk, fix = uncounted_disk, f"/sys/block/{uncounted_disk.device.name}/queue/iostats"
    for keys in ("weight = 300", "each.min = '1MB/s'", "latency = '9ms'", "priority = 'idle'"):
        assert fix in daemon(policy(keys)).refusal()
    unnamed = daemon(f'cgroup-root = "{top}"\ngroup.web = {{ cgroup = "web-*", weight = 300 }}')
    assert fix in run("sh", "-c", '"$0" check "$1" 2>&1', rig.IOFAIR, unnamed.policy_file)
    job = run(rig.IOFAIR, "run", "--disk", disk.folder, "--priority", "idle", "true", check=False)
    assert job.returncode == 2 and fix in job.stderr

    served = daemon(policy('max = "8MiB/s"')).start()
    assert fix in served.ask("set", "web", "watermark=50%", check=False).stderr
    began = time.monotonic()
    run(*rig.inside(top / "web-1"), *read_old(disk).split())
    assert time.monotonic() - began > 0.6


def test_check_names_a_filesystem_on_which_nothing_holds(daemon, top, disk, cleanup):
    fuse = cleanup(rig.mounted(disk.folder, "-t", "fuse.bindfs"))
    shown = run(rig.IOFAIR, "check", "--json", daemon(f'cgroup-root = "{top}"\ngroup.web.cgroup = "*"').policy_file)
    named = [warning for warning in json.loads(shown)["warnings"] if "no setting holds" in warning]
    assert any(f'"{fuse}"' in warning for warning in named) and str(disk.folder) not in str(named)


def test_stat_and_the_metrics_show_who_is_stalled(daemon, policy, top, disk):
    served = daemon("metrics = '127.0.0.1:0'\n" + policy('each = { max = "1MB/s" }')).start()
    writes = f"dd if=/dev/zero of={disk.folder}/new bs=64k count=2000"
    with started(top / "web-1", read_old(disk)), started(top / "web-2", writes):
        for name in ("web/web-1", "web/web-2", "web"):
            wait_until(lambda name=name: served.stat()["groups"][name]["stalled"] > 0.5)
        assert re.search(r"^web/web-1 .* [1-9]\d+%, \S+s ", served.ask("stat"), re.MULTILINE)
        assert re.search(r"^  web-1 .* [1-9]\d+% ", served.ask("top"), re.MULTILINE)
    stat = served.stat()
    assert 0.3 < stat["groups"]["web"]["stalled_seconds"] <= stat["uptime_seconds"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = direct.open(f"http://{stat['metrics'][0]}/metrics").read().decode()
    assert float(re.search(r'^iofair_group_stalled_seconds_total{group="web",.* (.*)', page, re.MULTILINE)[1]) > 0.3


def test_the_daemon_counts_a_buffered_write_once(daemon, policy, top, disk):
    served = daemon(policy("")).start()
    script = cgrouping.trickle(disk.folder / "new", 12, first="import atexit; atexit.register(lambda: os.fsync(file))")
    run(*rig.inside(top / "web-1"), "sh", "-c", script)
    time.sleep(0.5)
    assert 11 * MIB < served.stat()["groups"]["web"]["write_bytes"] < 14 * MIB


def test_a_group_with_no_members_has_no_verdict(daemon, policy):
    served = daemon(policy('min = "1MB/s"\nmax = "9MB/s"\nlatency = "1s"').replace("web-*", "absent")).start()
    group = served.stat()["groups"]["web"]
    assert [group[key] for key in ("share_kept", "floor_scale", "latency_met")] == [None] * 3
    assert " yes " not in served.ask("stat") + served.ask("top")


def test_top_shows_who_is_stalled_with_no_daemon(top, disk):
    def stalled(cgroup):
        groups = json.loads(run(rig.IOFAIR, "top", "--json"))["groups"]
        return groups.get(str(cgroup.relative_to(top.parent)), {}).get("stalled")

    run(*rig.inside(top / "web-2"), *read_old(disk).split())
    disk.set_read_limit(top / "web-1", 300_000)
    with started(top / "web-1", read_old(disk)):
        wait_until(lambda: (stalled(top / "web-1") or 0) > 0.5 and (stalled(top) or 0) > 0.5)
        assert not stalled(top / "web-2")
