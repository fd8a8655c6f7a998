"""`iofair run` on this kernel. Times are only bounded from below, which a loaded machine cannot upset."""

import os
import pty
import shutil
import signal
import subprocess
import time

import pytest

import rig
from cgrouping import NOBODY, children, ext4_disk, own_cgroups, state
from serving import MIB, run, wait_until


@pytest.fixture
def disk(folder, cleanup):
    return cleanup(ext4_disk(folder))


@pytest.fixture(params=["root", "nobody"])
def start(request, disk, folder):
    """Starts a shell command under `iofair run`, in the disk's folder. The test runs as both users."""
    folder.chmod(0o755)
    program = [rig.IOFAIR] if request.param == "root" else [*NOBODY, shutil.copy(rig.IOFAIR, folder)]

    def start(flags, script, **options):
        command = [*program, "run", "--disk", ".", *flags.split(), "--", "sh", "-c", script]
        return subprocess.Popen(command, cwd=disk.folder, text=True, **({"stderr": subprocess.PIPE} | options))

    return start


@pytest.mark.parametrize(
    "script",
    [
        "dd if=old of=/dev/null bs=256k",
        "dd if=/dev/zero of=new bs=256k count=32 oflag=direct",
        "dd if=old of=new bs=256k count=16 iflag=direct",
        "for i in 1 2 3 4 5 6 7 8; do (head -c 1M /dev/zero >$i &); done; sleep 0.1",
    ],
)
def test_a_cap_covers_every_kind_of_io_and_every_descendant(start, script):
    began = time.monotonic()
    process = start("--max 10MiB/s", script)
    said = process.communicate()[1]
    assert process.returncode == 0, said
    assert time.monotonic() - began > 0.6
    assert "mechanism" in said and not own_cgroups(process.pid)


def test_buffered_data_is_on_the_disk_at_the_end(start, disk):
    before = disk.written_bytes()
    said = start("--max 16MiB/s", "dd if=/dev/zero of=new bs=1M count=8 status=none").communicate()[1]
    assert "written 8.39MB" in said and "still dirty 0B" in said
    assert disk.written_bytes() - before >= 8 * MIB == (disk.folder / "new").stat().st_size


def test_cached_reads_are_free(start, disk):
    (disk.folder / "old").read_bytes()
    assert "read 0B, written 0B, held 0s" in start("--max 1kB/s", "cat old >/dev/null").communicate()[1]


def test_streams_and_status_pass_through(start):
    process = start("--quiet --max 1MB/s", "cat; echo oops >&2; exit 7", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.communicate("text") == ("text", "oops\n")
    assert process.returncode == 7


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


def test_a_held_command_goes_on_when_iofair_is_killed(start):
    process = start("--max 10kB/s", "exec dd if=/dev/zero of=new bs=64k count=1600")
    wait_until(lambda: children(process.pid) and state(children(process.pid)[0]) in ("t", "T"))
    command = children(process.pid)[0]
    process.kill()
    process.wait()
    wait_until(lambda: state(command) not in ("t", "T"))
    run(rig.IOFAIR, "restore")
    wait_until(lambda: state(command) in (None, "Z"))
    assert not own_cgroups(process.pid)


def test_the_limits_of_the_callers_cgroup_stay(disk, cleanup):
    home = cleanup(rig.cgroups("home")) / "home"
    disk.set_read_limit(home, 8 * MIB)
    began = time.monotonic()
    dd = ["dd", f"if={disk.folder}/old", "of=/dev/null", "bs=256k", "iflag=direct"]
    run(*rig.inside(home), rig.IOFAIR, "run", "--disk", disk.folder, "--max", "1GB/s", "--", *dd)
    assert time.monotonic() - began > 0.7
    assert disk.read_limit(home) == 8 * MIB


def test_another_disk_is_not_limited(disk, folder):
    dd = ["dd", "if=/dev/zero", f"of={folder}/elsewhere", "bs=64k", "count=256", "oflag=direct"]
    done = run(rig.IOFAIR, "run", "--disk", disk.folder, "--max", "100kB/s", "--", *dd, check=False)
    assert done.returncode == 0 and "written 16.8MB" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--max 0 -- true", 2, "unlimited"),
        ("--watermark 90% -- true", 2, "without a cap"),
        ("--priority realtime -- true", 2, "iofair serve"),
        ("--max 1M --disk /dev/shm -- true", 2, "no block device"),
        ("--max 1M -- no-such-program", 127, "no-such-program"),
    ],
)
def test_what_cannot_be_done_is_refused(disk, arguments, status, words):
    done = run(rig.IOFAIR, "run", "--disk", disk.folder, *arguments.split(), check=False)
    assert done.returncode == status and words in done.stderr
