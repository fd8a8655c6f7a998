"""A governed program keeps its results and its errors, and nobody else's trouble stalls it.

`test_same_results.py` does the same for real tools, and `test_calls.py` for blocking calls such as a write to a pipe.
"""

import errno
import fcntl
import os
import signal
import struct
import subprocess

import pytest

import cgrouping
import rig
from cgrouping import Job, command_of, every_way, family, has_ended, helper_of, is_held, own_cgroups, trickle
from serving import KIB, MIB, run, wait_until

disk, top, policy = cgrouping.disk, cgrouping.top, cgrouping.policy
way, iofair, start = cgrouping.way, cgrouping.iofair, cgrouping.start

FIBMAP = 1


def place_on_disk(path):
    with path.open() as file:
        return struct.unpack("i", fcntl.ioctl(file, FIBMAP, bytes(4)))[0] * 4096


@every_way
@pytest.mark.parametrize("disk", ["no-journal"], indirect=True)
def test_a_failed_write_back_is_reported_to_the_next_fsync(start, disk):
    files = [disk.folder / name for name in "ab"]
    for file in files:
        file.write_bytes(bytes(8 * MIB))
        file.chmod(0o666)
    before = disk.synced_bytes()
    sound, lost = sorted(files, key=place_on_disk)
    # The disk now ends where one file begins, so that only this file's write-back fails.
    os.truncate(disk.image, place_on_disk(lost))
    run("losetup", "--set-capacity", disk.device)
    start("--max 2MiB/s", f"{trickle(lost.name, 0.5)}; {trickle(sound.name, 8)}")
    # Data is sent in the order in which it was written, so by now the failure has happened.
    wait_until(lambda: disk.written_bytes() - before > 256 * KIB)
    with lost.open() as file, pytest.raises(OSError) as failure:
        os.fsync(file)
    assert failure.value.errno == errno.EIO


@every_way
def test_a_debuggers_program_runs_to_its_end_and_what_passes_is_reported(start, disk):
    script = f"exec gdb -nx -batch -ex run --args {trickle('new', 3)}"
    job = start("--max 500kB/s", script, stdout=subprocess.PIPE).finish()
    assert "exited normally" in job.output and disk.size("new") == 3 * MIB
    if job.served:
        wait_until(lambda: job.served.stat()["groups"]["web"]["passed_bytes"] > 0)
        assert "passed over its limit" in job.served.ask("stat")
    else:
        assert 0 < job.figure("passed") < 4 * MIB
    assert "a debugger or tracer has it" in (job.served.log() if job.served else job.said)


@pytest.mark.parametrize("way", ["root"])
@pytest.mark.parametrize("disk", ["btrfs"], indirect=True)
def test_a_long_ioctl_is_not_interrupted(start, disk):
    (disk.folder / "new").write_bytes(bytes(24 * MIB))
    disk.synced_bytes()
    # A scrub keeps its records in /var/lib.
    script = "exec unshare --mount sh -c 'mount -t tmpfs none /var/lib && exec btrfs scrub start -B .'"
    assert "no errors found" in start("--max 20MB/s", script, stdout=subprocess.PIPE).finish().output


@every_way
def test_a_command_may_contain_its_own_fuse_server(start, disk):
    data = os.urandom(4 * MIB)
    (disk.folder / "data").write_bytes(data)
    script = """mkdir back front; bindfs -f back front & until mountpoint -q front; do sleep 0.01; done
    dd if=data of=front/copy bs=64k conv=fsync && cmp data front/copy; status=$?; umount front; wait; exit $status"""
    job = start("--max 4MiB/s", f"exec unshare --map-root-user --mount sh -c '{script}'").finish()
    assert (disk.folder / "back/copy").read_bytes() == data
    assert job.seconds > 0.6, job.said


def test_a_writer_that_ends_as_it_is_caught_is_not_taken_for_a_refusal(start):
    script = "for i in $(seq 80); do head -c 512k /dev/zero >$i; done"
    job = start("--max 40MB/s", script, stdout=subprocess.DEVNULL).finish()
    assert job.seconds > 0.6, job.said
    assert "warning" not in job.said and "passed" not in job.said


@pytest.mark.parametrize(
    ("way", "stopped"),
    [(way, part) for way in ("root", "nobody") for part in ("front", "keep")]
    + [("serve", "daemon"), ("serve", "agent"), ("serve", "hold")],
)
def test_a_held_task_dies_of_a_signal_while_iofair_is_stopped(start, stopped):
    job = start("--max 10kB/s", "exec dd if=/dev/zero of=new bs=512")
    task, pid = (job.pid, job.served.process.pid) if job.served else (command_of(job.pid), job.pid)
    wait_until(lambda: is_held(task))
    for helper in {"front": [], "daemon": [], "hold": ["agent", "hold"]}.get(stopped, [stopped]):
        pid = helper_of(pid, helper)
    os.kill(pid, signal.SIGSTOP)
    try:
        os.kill(task, signal.SIGTERM)
        wait_until(lambda: has_ended(task))
    finally:
        os.kill(pid, signal.SIGCONT)
    job.finish(-signal.SIGTERM)


def test_a_held_command_goes_on_and_keeps_its_status_when_the_pacer_is_killed(start, disk):
    job = start("--max 10kB/s", "dd if=/dev/zero of=new bs=512 count=65536 && cat old >/dev/null && exit 7")
    wait_until(lambda: any(map(is_held, family(job.pid))))
    os.kill(helper_of(job.pid, "keep"), signal.SIGKILL)
    assert "no longer limited" in job.finish(7).said
    assert disk.size("new") == 32 * MIB and not own_cgroups(job.pid)


def test_a_tenants_hung_mount_stalls_neither_the_others_nor_the_daemon(daemon, policy, top, disk, cleanup):
    mount = cleanup(rig.scratch())
    server = cleanup(rig.running([rig.compiled("slowdisk", "fuse3"), mount, "size_mib=16"], mount / "disk"))
    served = daemon(policy('each = { max = "2MiB/s" }')).start()
    # After a write, the kernel has to ask the server for the file's attributes. The tenant itself never does.
    hang = f"""
import os, signal
os.write(hung := os.open("{mount}/disk", os.O_WRONLY), bytes(4096))
os.kill({server.pid}, signal.SIGSTOP)
"""
    for cgroup, script in ("web-1", trickle("own", 64, hang)), ("web-2", trickle("new", 64)):
        cleanup(Job([*rig.inside(top / cgroup), "sh", "-c", f"exec {script}"], cwd=disk.folder))
    try:
        wait_until(lambda: disk.size("own") > MIB)
        goal = disk.size("new") + 2 * MIB
        wait_until(lambda: disk.size("new") > goal)
        assert served.stat()["groups"]["web/web-2"]["write_bytes"] > MIB
        served.process.terminate()
        assert served.process.wait(20) == 0
        served.wait()
    finally:
        server.send_signal(signal.SIGCONT)


# It writes, and then does what its argument says while its hold is beginning.
LAST_ACT = """
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>
static char block[1 << 15], *words[20001];
static void *rest(void *nothing) { return pause(), nothing; }
int main(int count, char **arguments) {
    int file = open("new", O_WRONLY | O_CREAT | O_APPEND, 0666);
    if (count > 1) pthread_create(&(pthread_t){0}, NULL, rest, NULL);
    for (int i = 0; i < 20000; i++) words[i] = "word";
    for (int i = 0; i < 8 + getpid() % 8; i++, usleep(2000))
        if (write(file, block, sizeof block) < 0) return 1;
    return count > 1 ? execv(arguments[1], words) : 0;
}
"""


@pytest.mark.parametrize(("flag", "argument"), [("-pthread", "/bin/true"), ("-fsanitize=address", "")])
def test_a_program_can_exec_or_trace_itself_as_a_hold_begins(start, disk, flag, argument):
    (disk.folder / "act.c").write_text(LAST_ACT)
    run("cc", flag, disk.folder / "act.c", "-o", disk.folder / "act")
    job = start("--write-max 5MB/s", f"for i in $(seq 20); do ./act {argument} || exit; done").finish()
    assert job.figure("held") > 0


def test_a_command_inherits_ignored_signals_and_closed_streams(disk):
    def seen(*prefix):
        command = "sh -c 'grep ^Sig[IB] /proc/self/status; test -e /proc/$$/fd/0; echo $?'"
        return run("sh", "-c", f"trap '' PIPE; exec {' '.join(prefix)} {command} <&-")

    assert seen(rig.IOFAIR, f"run --quiet --disk {disk.folder} --max 1MB/s --") == seen()
