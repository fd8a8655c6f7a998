"""Failing disks, signals and restarts."""

import errno
import os
import random
import time

import nbd
import pytest

import rig
import wire
from serving import KIB, MIB, run, sparse_file, volume, wait_until

FAST_DISK = "size_mib=64 slow=0.1"


def error_of(request, *arguments):
    with pytest.raises(nbd.Error) as failure:
        request(*arguments)
    return failure.value.errnum


@pytest.mark.parametrize("filesystem", ["ext4", "tmpfs"])
def test_a_full_filesystem_is_an_error_until_there_is_room(serve, folder, cleanup, filesystem):
    if filesystem == "ext4":
        run("mkfs.ext4", "-q", sparse_file(folder / "disk", 16 * MIB))
        mount = cleanup(rig.mounted(cleanup(rig.loop_device(folder / "disk"))))
    else:
        mount = cleanup(rig.mounted("tmpfs", "-t", "tmpfs", "-o", "size=16m"))
    handle = serve(volume("v", mount / "v.raw", size=64 * MIB)).connect("v")
    data, written = random.Random(5).randbytes(3 * MIB), 0
    with pytest.raises(nbd.Error) as failure:
        while True:
            handle.pwrite(data, written)
            written += len(data)
    assert failure.value.errnum == errno.ENOSPC and 0 < written < 16 * MIB
    assert error_of(handle.zero, 16 * MIB, 32 * MIB, nbd.CMD_FLAG_NO_HOLE) == errno.ENOSPC
    assert handle.pread(written, 0) == data * (written // len(data))
    handle.trim(64 * MIB, 0)
    handle.flush()
    handle.pwrite(data, 40 * MIB)
    assert handle.pread(len(data), 40 * MIB) == data


def test_disk_errors_reach_the_client_and_pass(serve, cleanup):
    disk = cleanup(rig.model_disk(FAST_DISK))
    served = serve(volume("v", disk))
    handle = served.connect("v")
    handle.pwrite(b"a" * 8 * MIB, 0)
    rig.set_fault(disk, "read")
    for length in (1, 4 * KIB, 8 * MIB):
        assert error_of(handle.pread, length, 0) == errno.EIO
    assert error_of(handle.pwrite, b"part of a sector", 7) == errno.EIO
    rig.set_fault(disk, "write")
    for length in (1, 4 * KIB, 8 * MIB):
        assert error_of(handle.pwrite, b"b" * length, 0) == errno.EIO
        assert error_of(handle.zero, length, 0) == errno.EIO
    rig.set_fault(disk, "none")
    assert handle.pread(8 * MIB, 0) == b"a" * 8 * MIB
    assert "Input/output error" in served.log()


@pytest.mark.parametrize("length", [4 * KIB, 8 * MIB])
def test_a_failed_read_is_never_data_in_a_simple_reply(serve, cleanup, length):
    disk = cleanup(rig.model_disk(FAST_DISK))
    client = cleanup(wire.Client(serve(volume("v", disk)).socket, "v"))
    rig.set_fault(disk, "read")
    client.sendall(wire.request(wire.READ, 0, length, cookie=1))
    assert client.reply() == (errno.EIO, 1)
    client.sendall(wire.request(wire.FLUSH, 0, 0, cookie=2))
    assert client.reply() == (0, 2)


def test_a_failed_flush_is_an_error_and_fails_the_exit(serve, cleanup):
    disk = cleanup(rig.model_disk(FAST_DISK))
    served = serve(volume("v", disk))
    handle = served.connect("v")
    rig.set_fault(disk, "flush")
    assert error_of(handle.pwrite, b"a" * 4 * KIB, 0, nbd.CMD_FLAG_FUA) == errno.EIO
    assert error_of(handle.flush) == errno.EIO
    served.process.terminate()
    assert served.wait() == 1


def test_a_short_transfer_is_completed_or_an_error(serve, cleanup):
    disk = cleanup(rig.model_disk(FAST_DISK))
    handle = serve(volume("v", disk)).connect("v")
    old, new = random.Random(6).randbytes(64 * KIB), random.Random(7).randbytes(64 * KIB)
    handle.pwrite(old, 0)
    rig.set_fault(disk, "short")
    try:
        assert handle.pread(len(old), 0) == old
    except nbd.Error as error:
        assert error.errnum == errno.EIO
    try:
        handle.pwrite(new, 0)
    except nbd.Error as error:
        assert error.errnum in (errno.EIO, errno.ENOSPC)
    else:
        rig.set_fault(disk, "none")
        assert handle.pread(len(new), 0) == new


def test_what_was_cut_off_an_image_is_an_error_not_zeroes(serve, folder):
    handle = serve(volume("v", folder / "v.raw", size=8 * MIB)).connect("v")
    handle.pwrite(b"a" * 8 * MIB, 0)
    os.truncate(folder / "v.raw", MIB)
    assert handle.pread(MIB, 0) == b"a" * MIB
    assert error_of(handle.pread, 8 * KIB, MIB - 4 * KIB) == errno.EIO
    assert error_of(handle.pread, 4 * KIB, 4 * MIB) == errno.EIO
    states = []
    try:
        handle.block_status(MIB, 4 * MIB, lambda _context, _start, extents, _error: states.extend(extents[1::2]))
    except nbd.Error as error:
        assert error.errnum == errno.EIO
    assert not any(state & nbd.STATE_ZERO for state in states)


def test_a_stalled_disk_holds_up_no_other(serve, folder, cleanup):
    disk = cleanup(rig.model_disk(FAST_DISK))
    served = serve(volume("stuck", disk) + volume("v", folder / "v.raw", size=32 * MIB))
    client = cleanup(wire.Client(served.socket, "stuck"))
    rig.set_fault(disk, "stall")
    try:
        client.sendall(wire.request(wire.READ, 0, 32 * MIB) * 4)
        wait_until(lambda: rig.counters(disk)["read_bytes"] > 64 * KIB)
        assert served.connect("v").pread(32 * MIB, 0) == bytes(32 * MIB)
    finally:
        rig.set_fault(disk, "none")
    assert client.reply() == (0, 0)


def test_flush_and_fua_reach_the_disk(serve, cleanup):
    disk = cleanup(rig.model_disk(FAST_DISK))
    served = serve(volume("v", disk))
    writer, other = served.connect("v"), served.connect("v")
    for request in (
        other.flush,
        lambda: writer.pwrite(b"b" * 512, 0, nbd.CMD_FLAG_FUA),
        lambda: writer.zero(512, 0, nbd.CMD_FLAG_FUA),
        served.stop,
    ):
        writer.pwrite(b"a" * 512, 0)
        before = rig.counters(disk)["flushes"]
        request()
        assert rig.counters(disk)["flushes"] > before


def block(number):
    return number.to_bytes(8, "big") * 512


def write_until_the_end(served, end):
    """Keeps 32 writes in flight, calls `end` after 300, and returns the blocks whose writes succeeded."""
    handle, answered = served.connect("v"), []

    def note(number):
        return lambda error: (error.value or answered.append(number), 1)[1]

    with pytest.raises(nbd.Error):
        for number in range(1, 1 << 18):
            handle.aio_pwrite(nbd.Buffer.from_bytearray(bytearray(block(number))), number * 4 * KIB, note(number))
            if number == 300:
                end()
            while handle.aio_in_flight() >= 32:
                handle.poll(-1)
    return answered


def test_sigterm_under_load_keeps_every_answered_write_and_removes_the_sockets(serve, folder):
    served = serve(volume("v", folder / "v.raw", size=1 << 30))
    answered = write_until_the_end(served, served.process.terminate)
    assert served.wait() == 0 and len(answered) > 250
    assert not served.socket.exists() and not served.control.exists()
    with open(folder / "v.raw", "rb") as file:
        assert all(os.pread(file.fileno(), 4 * KIB, number * 4 * KIB) == block(number) for number in answered)


def test_sigterm_answers_what_is_on_the_disk(serve, cleanup):
    disk = cleanup(rig.model_disk(FAST_DISK))
    served = serve(volume("v", disk))
    client = cleanup(wire.Client(served.socket, "v"))
    rig.set_fault(disk, "stall")
    try:
        client.sendall(wire.request(wire.WRITE, 0, 4 * KIB, cookie=9) + block(9))
        wait_until(lambda: rig.counters(disk)["written_bytes"])
        served.process.terminate()
    finally:
        rig.set_fault(disk, "none")
    assert client.reply() == (0, 9) and served.wait() == 0


def test_sigterm_waits_neither_for_a_cap_nor_for_a_stalled_client(serve, folder, cleanup):
    policy = volume("slow", folder / "slow.raw", size=32 * MIB) + volume("v", folder / "v.raw", size=32 * MIB)
    served = serve(policy + '[group.slow]\nmax = "10kB/s"\n')
    for export in ("slow", "v"):
        cleanup(wire.Client(served.socket, export)).sendall(wire.request(wire.READ, 0, 32 * MIB) * 4)
    wait_until(lambda: served.stat()["groups"]["v"]["read_bytes"])
    served.stop()


def test_after_kill_9_a_restart_takes_over_and_has_every_answered_write(serve, folder):
    served = serve(volume("v", folder / "v.raw", size=1 << 30))
    answered = write_until_the_end(served, served.process.kill)
    served.wait()
    assert served.socket.exists() and len(answered) > 250
    handle = served.start().connect("v")
    assert all(handle.pread(4 * KIB, number * 4 * KIB) == block(number) for number in answered)
    assert served.stat()["groups"]["v"]["reads"] == len(answered)


def test_a_restart_waits_for_the_writes_that_a_killed_daemon_left_on_the_disk(daemon, cleanup):
    disk = cleanup(rig.model_disk(FAST_DISK))
    served = daemon(volume("v", disk)).start()
    reads = rig.counters(disk)["read_bytes"]
    rig.set_fault(disk, "stall")
    try:
        cleanup(wire.Client(served.socket, "v")).sendall(wire.request(wire.WRITE, 0, 4 * KIB) + block(9))
        wait_until(lambda: rig.counters(disk)["written_bytes"])
        served.process.kill()
        served.wait()
        served.launch()
        time.sleep(0.5)
        assert not served.listening() and rig.counters(disk)["read_bytes"] == reads
    finally:
        rig.set_fault(disk, "none")
    wait_until(served.listening)
    assert served.connect("v").pread(4 * KIB, 0) == block(9)


def test_a_second_daemon_takes_nothing_from_a_live_one(daemon, folder):
    served = daemon(volume("v", folder / "v.raw", size=MIB)).start()
    assert "locked" in daemon(volume("v", folder / "v.raw")).refusal()
    served.write_policy(volume("w", folder / "w.raw", size=MIB))
    assert str(served.socket.parent) in served.refusal()
    assert not (folder / "w.raw").exists()
    assert served.connect("v").get_size() == MIB and "v" in served.stat()["groups"]


def test_a_bad_reload_or_set_changes_nothing(daemon, folder):
    good = volume("v", folder / "v.raw", size=MIB)
    served = daemon(good).start()
    handle = served.connect("v")
    grown = volume("v", folder / "v.raw", size=2 * MIB) + volume("new", folder / "new.raw", size=MIB)
    daemon(volume("taken", folder / "taken.raw", size=MIB)).start()
    for fault, words in [
        (grown + "[group.v]\nwieght = 3\n", "weight"),
        (volume("v", folder / "taken.raw") + volume("new", folder / "new.raw", size=MIB), "locked"),
    ]:
        done = served.reload(fault, check=False)
        assert done.returncode != 0 and words in done.stderr and "iofair.toml:" in done.stderr
    assert served.ask("set", "v", "max=1iops", "weight=0", check=False).returncode == 2
    assert (folder / "v.raw").stat().st_size == MIB and not (folder / "new.raw").exists()
    for _ in range(200):
        handle.pread(512, 0)
    assert served.stat()["groups"]["v"]["throttled_requests"] == 0
