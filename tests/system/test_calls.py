"""A hold cuts no blocking call short and makes none fail. `calls.c` makes the calls and checks each."""

import re
import shutil
import time
from pathlib import Path

import pytest

import workloads
from cgrouping import NOBODY, ext4_disk
from serving import run

SEED, ROUNDS = 1, 1000
SOURCE = Path(__file__).with_name("calls.c")
KINDS = re.findall(r'^ +\{"([\w-]+)", call_', SOURCE.read_text(), re.MULTILINE)
# One for each way in which the kernel ends a call that a signal has woken.
SAMPLE = "pipe-write tcp-send sendfile recv-waitall epoll_wait io_getevents io_uring_enter read-zero".split()


@pytest.fixture(scope="module")
def programs():
    with workloads.public_program() as iofair:
        run("cc", "-O2", "-Wall", "-Wextra", "-pthread", SOURCE, "-o", iofair.with_name("calls"))
        yield iofair, iofair.with_name("calls")


@pytest.fixture
def check(programs, folder, cleanup):
    """Makes the calls as nobody: without iofair, and then under a cap that their file writes exceed."""
    iofair, calls = programs
    disk = cleanup(ext4_disk(folder))

    def attempt(name, kind, variant, *prefix):
        (disk.folder / name).mkdir()
        shutil.chown(disk.folder / name, 65534)
        # `timeout` ends the whole process group, so a hang leaves nothing behind.
        start = ["timeout", "-sKILL", workloads.PATIENCE_SECONDS, *NOBODY, "env", "-C", disk.folder / name]
        done = run(*start, *prefix, calls, kind, variant, SEED, ROUNDS, check=False)
        assert done.returncode == 0, f"{name}: {done.stderr}"
        return done

    def check(kind, variant):
        began = time.monotonic()
        written = int(attempt("plain", kind, variant).stdout)
        # A slow machine needs a lower cap to be held at all.
        cap = written / max(1.6, 2 * (time.monotonic() - began))
        said = attempt("capped", kind, variant, iofair, "run", "--max", f"{cap:.0f}B/s", "--").stderr
        assert float(re.search(r", held ([\d.]+)", said)[1]) > 0, said

    return check


def test_every_kind_is_tried(programs):
    assert run(programs[1]).split() == KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_between_held_writes_is_whole(check, kind):
    check(kind, "alone")


@pytest.mark.parametrize("variant", ["children", "sibling"])
@pytest.mark.parametrize("kind", SAMPLE)
def test_a_child_that_exits_interrupts_nothing(check, kind, variant):
    check(kind, variant)


@pytest.mark.parametrize("kind", ["pipe-write", "unix-sendmsg", "tcp-send"])
def test_a_stream_stays_intact_under_a_handler_that_restarts_calls(check, kind):
    check(kind, "handler")
