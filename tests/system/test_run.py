"""`iofair run` on this kernel. Times are only bounded from below, which a loaded machine cannot upset."""

import contextlib
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import time

import pytest

import cgrouping
import rig
from cgrouping import NOBODY, children, command_of, has_ended, is_held, own_cgroups, state
from serving import MIB, run, wait_until

disk, way, iofair, start = cgrouping.disk, cgrouping.way, cgrouping.iofair, cgrouping.start
top, policy = cgrouping.top, cgrouping.policy


@pytest.mark.parametrize(
    "script",
    [
        "dd if=old of=/dev/null bs=256k",
        "dd if=/dev/zero of=new bs=256k count=32 oflag=direct",
        "dd if=old of=new bs=256k count=16 iflag=direct",
        # The orphans hold the pipe, so that the command outlasts them however long they are held.
        "for i in 1 2 3 4 5 6 7 8; do (head -c 1M /dev/zero 3>&1 >$i &); done | cat",
    ],
)
def test_a_cap_covers_every_kind_of_io_and_every_descendant(start, script):
    began = time.monotonic()
    process = start("--max 10MiB/s", script)
    said = process.communicate()[1]
    assert process.returncode == 0, said
    assert time.monotonic() - began > 0.6
    assert "mechanism" in said and not own_cgroups(process.pid)


@cgrouping.every_way
def test_burst_max_slows_a_job_that_its_burst_would_cover(start):
    process = start("--max 1MiB/s --burst 60s --burst-max 8MiB/s", "exec dd if=old of=/dev/null bs=256k iflag=direct")
    began = time.monotonic()
    said = process.communicate()[1]
    assert process.returncode == 0 and time.monotonic() - began > 0.6, said


def test_buffered_data_is_on_the_disk_at_the_end(start, disk):
    before = disk.written_bytes()
    # The shell keeps the file open, since one that is never seen is left to the kernel.
    said = start("--max 16MiB/s", "exec >new; dd if=/dev/zero bs=1M count=8 status=none; sleep 0.2").communicate()[1]
    assert "written 8.39MB" in said and "still dirty 0B" in said
    assert disk.written_bytes() - before >= 8 * MIB == (disk.folder / "new").stat().st_size


def test_one_large_write_reaches_the_disk_no_faster_than_the_cap(start, disk):
    before, began = disk.written_bytes(), time.monotonic()
    process = start("--max 32MiB/s", "exec dd if=/dev/zero of=new bs=48M count=1")
    while process.poll() is None:
        time.sleep(0.02)
        assert disk.written_bytes() - before < (32 * (time.monotonic() - began) + 16) * MIB
    assert disk.written_bytes() - before >= 48 * MIB


def test_scattered_buffered_writes_each_count_as_a_request(start):
    began = time.monotonic()
    job = (
        "--name=a --filename=new --size=64m --io_size=1200k --rw=randwrite --bs=4k --fallocate=none --create_on_open=1"
    )
    assert start("--max 300iops", f"exec fio --thread {job} >/dev/null").wait() == 0
    assert time.monotonic() - began > 0.7


@pytest.mark.parametrize("flag", ["", "iflag=direct"])
def test_reads_from_fuse_are_limited(cleanup, flag):
    dd = f"dd if={cleanup(rig.model_disk('slow=10'))} of=/dev/null bs=128k count=64 {flag}"
    began = time.monotonic()
    # With no cgroups in sight, it sets no limit on this machine's own disks.
    script = f"mount -t tmpfs none /sys/fs/cgroup && exec {rig.IOFAIR} run --max 8MiB/s -- {dd}"
    run("unshare", "--mount", "sh", "-c", script)
    assert time.monotonic() - began > 0.7


def test_a_set_user_id_program_that_cannot_be_held_is_reported(disk, folder):
    folder.chmod(0o755)
    os.chmod(shutil.copy("/bin/sleep", disk.folder), 0o4755)
    command = [*NOBODY, shutil.copy(rig.IOFAIR, folder), "run", "--disk", disk.folder, "--max", "1MB/s", "--"]
    done = run(*command, "sh", "-c", f"sleep 0.3; exec {disk.folder}/sleep 1", check=False)
    assert "sleep runs with other privileges" in done.stderr


def test_cached_reads_are_free(start, disk):
    (disk.folder / "old").read_bytes()
    assert "read 0B, written 0B, held 0s" in start("--max 1kB/s", "cat old >/dev/null").communicate()[1]


def test_streams_and_status_pass_through(start):
    process = start("--quiet --max 1MB/s", "cat; echo oops >&2; exit 7", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.communicate("text") == ("text", "oops\n")
    assert process.returncode == 7


def test_a_pipe_ends_when_the_command_closes_it(start):
    process = start("--max 1MB/s", "exec sleep 60 >&-", stdout=subprocess.PIPE)
    assert process.stdout.read() == "" and process.poll() is None
    process.terminate()
    process.wait()


def test_the_command_has_the_terminal(start):
    outer, inner = pty.openpty()
    assert start("--max 1MB/s", "test -t 0", stdin=inner).wait() == 0
    os.close(outer)
    os.close(inner)


@pytest.mark.parametrize("flag", ["", "oflag=direct"])
def test_a_signal_ends_a_throttled_command_and_shows_in_the_status(start, disk, flag):
    process = start("--max 10kB/s", f"exec dd if=/dev/zero of=new bs=1M count=100 {flag}")
    wait_until((disk.folder / "new").exists)
    time.sleep(0.1)
    process.terminate()
    assert process.wait(20) == -signal.SIGTERM
    assert not own_cgroups(process.pid)


COUNT_SIGNALS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN, signal.SIGRTMAX])
print("ready", flush=True)
signal.sigwait([signal.SIGRTMAX])
print(len(list(iter(lambda: signal.sigtimedwait([signal.SIGRTMIN], 0), None))))
"""


def test_a_signal_arrives_once_whether_sent_to_iofair_or_to_its_group(disk):
    command = [rig.IOFAIR, "run", "--disk", disk.folder, "--max", "1MB/s", "--", sys.executable, "-c", COUNT_SIGNALS]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0)
    process.stdout.readline()
    wait_until(lambda: len(children(process.pid)) == 2)
    # Real-time signals are queued, and the lower ones are taken first.
    os.killpg(process.pid, signal.SIGRTMIN)
    process.send_signal(signal.SIGRTMIN)
    process.send_signal(signal.SIGRTMAX)
    assert process.communicate()[0] == "2\n"


def test_iofair_goes_on_when_only_its_stopped_command_is_continued(start):
    process = start("--max 1MB/s", "kill -TSTP $$; exit 3", process_group=0)
    wait_until(lambda: state(process.pid) == "T")
    os.kill(command_of(process.pid), signal.SIGCONT)
    assert process.wait(20) == 3


class Terminal:
    """An interactive shell with job control."""

    def __init__(self, folder):
        self.outer, inner = pty.openpty()
        command, streams = (
            ["setsid", "--ctty", "bash", "--norc", "-i"],
            dict.fromkeys(("stdin", "stdout", "stderr"), inner),
        )
        self.process, self.seen = subprocess.Popen(command, cwd=folder, **streams), b""
        os.close(inner)

    def type(self, text, answer):
        os.write(self.outer, text.encode())
        while answer.encode() not in self.seen:
            assert select.select([self.outer], [], [], 20)[0], self.seen
            self.seen += os.read(self.outer, 4096)
        self.seen = self.seen.partition(answer.encode())[2]

    def close(self):
        os.close(self.outer)
        self.process.wait(20)


def test_job_control_works_as_without_iofair(disk, cleanup):
    terminal = cleanup(contextlib.closing(Terminal(disk.folder)))
    run_ = f"{os.path.abspath(rig.IOFAIR)} run -q --disk . --max 100kB/s --"
    dd = "sh -c 'echo $((6*7)); exec dd if=/dev/zero of=new bs=64k'"
    # `timeout` makes a process group of its own.
    for command in (dd, f"timeout 60 {dd}"):
        terminal.type(f"{run_} {command}\n", "42")
        if command == dd:
            terminal.type("\x1a", "Stopped")
            terminal.type("fg\n", "of=new")
            wait_until(lambda: state(children(terminal.process.pid)[0]) != "T")
        terminal.type("\x03", "^C")
        wait_until(lambda: not children(terminal.process.pid))
        terminal.type("echo status=$?\n", "status=130")
    terminal.type(f"{run_} bash --norc -i\necho $((6*7))\n", "42")
    terminal.type("suspend\n", "Stopped")
    terminal.type("fg\nexit 5\necho status=$?\n", "status=5")


def test_a_held_command_goes_on_when_iofair_is_killed(start):
    process = start("--max 10kB/s", "exec dd if=/dev/zero of=new bs=64k count=1600")
    command = command_of(process.pid)
    wait_until(lambda: is_held(command))
    process.kill()
    process.wait()
    wait_until(lambda: state(command) not in ("t", "T"))
    run(rig.IOFAIR, "restore")
    wait_until(lambda: has_ended(command))
    assert not own_cgroups(process.pid)


def test_the_limits_of_the_callers_cgroup_stay(disk, cleanup):
    home = cleanup(rig.cgroups("home")) / "home"
    disk.set_read_limit(home, 8 * MIB)
    began = time.monotonic()
    dd = ["dd", f"if={disk.folder}/old", "of=/dev/null", "bs=256k", "iflag=direct"]
    run(*rig.inside(home), rig.IOFAIR, "run", "--disk", disk.folder, "--max", "1GB/s", "--", *dd)
    assert time.monotonic() - began > 0.7
    assert disk.read_limit(home) == 8 * MIB


def test_a_limit_that_the_callers_cgroup_loses_goes_for_the_command_too(disk, cleanup):
    home = cleanup(rig.cgroups("home")) / "home"
    disk.set_read_limit(home, 20_000)
    dd = ["dd", f"if={disk.folder}/old", "of=/dev/null", "bs=4k", "iflag=direct"]
    process = subprocess.Popen(
        [*rig.inside(home), rig.IOFAIR, "run", "--disk", disk.folder, "--max", "1GB/s", "--", *dd]
    )
    command_of(process.pid)
    disk.set_read_limit(home, 100 * MIB)
    assert process.wait(30) == 0


def test_another_disk_is_not_limited(disk, folder):
    dd = ["dd", "if=/dev/zero", f"of={folder}/elsewhere", "bs=64k", "count=256", "oflag=direct"]
    done = run(rig.IOFAIR, "run", "--disk", disk.folder, "--max", "100kB/s", "--", *dd, check=False)
    assert done.returncode == 0 and "written 16.8MB" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--max 0 -- true", 2, "unlimited"),
        ("--watermark 90% -- true", 2, "without a cap"),
        ("--max 2M --burst 1s --burst-max 1M -- true", 2, "--burst-max (1MiB/s) is not above max (2MiB/s)"),
        ("--priority realtime -- true", 2, "iofair serve"),
        ("--max 1M --disk /dev/shm -- true", 2, "no block device"),
        ("--max 1M -- no-such-program", 127, "no-such-program"),
    ],
)
def test_what_cannot_be_done_is_refused(disk, arguments, status, words):
    done = run(rig.IOFAIR, "run", "--disk", disk.folder, *arguments.split(), check=False)
    assert done.returncode == status and words in done.stderr
