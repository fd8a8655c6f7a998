"""`iofair volume snapshot`: by copying before a write on ext4, and by a reflink on XFS and btrfs."""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import nbd
import pytest

import images
import mirror
import rig
from libnbd_queue import Libnbd
from mirror import Mirror
from serving import KIB, MIB, own_filesystem, run, volume, wait_until

SIZE, CLUSTER = 8 * MIB, 64 * KIB
OLD, NEW = (random.Random(seed).randbytes(SIZE) for seed in range(2))
FORMATS, CACHES = ["raw", "qcow2"], ["direct", "writeback"]


@pytest.fixture(params=["ext4", "xfs"])
def home(request, folder, cleanup):
    return cleanup(own_filesystem(folder, request.param))


def filled(home, kind, data=OLD):
    """An image that holds `data`. As qcow2 it has that in a base."""
    (home / "v.raw").write_bytes(data)
    os.truncate(home / "v.raw", SIZE)
    return home / "v.raw" if kind == "raw" else images.create(home / "v.qcow2", SIZE, base="v.raw")


def snapshot(server, name, *keys):
    server.ask("volume", "snapshot", "v", name, *keys)


def backup(server, name):
    """What nbdcopy makes of it, which skips what block status calls zeroes."""
    run("nbdcopy", server.uri(name), copy := server.socket.with_name("backup"))
    return copy.read_bytes()


def is_unreadable(server, name):
    return run("nbdcopy", server.uri(name), "null:", check=False).returncode != 0


def overwrite(handle, data=NEW):
    for offset in range(0, SIZE, 256 * KIB):
        handle.pwrite(data[offset : offset + 256 * KIB], offset)
    handle.flush()


def is_a_moment(found, replay, history, first, last):
    """Whether it has all that was answered by some moment between the two, and nothing that was sent after that."""
    for number, (request, out) in enumerate(history[: last + 1]):
        if number >= first and replay.explains(found, out):
            return True
        replay.apply(request)
    return False


@pytest.mark.parametrize(
    ("home", "kind", "cache"),
    [*itertools.product(["ext4", "xfs"], FORMATS, CACHES), ("btrfs", "qcow2", "direct")],
    indirect=["home"],
)
def test_each_snapshot_stays_at_its_moment_under_load_and_through_a_restart(daemon, home, kind, cache):
    def load():
        # How little of a raw volume a trim clears is up to its filesystem.
        script = mirror.requests(random.Random(1), SIZE, [512, 4096, CLUSTER] if kind == "qcow2" else [4096], 256 * KIB)
        with contextlib.closing(Libnbd(server, "v")) as queue:
            model.play(queue, itertools.takewhile(lambda _: not done.is_set(), script))

    def await_progress():
        goal = len(model.history) + 30
        wait_until(lambda: work.done() or len(model.history) > goal)

    start, trim_bytes = OLD[: SIZE // 2].ljust(SIZE, b"\0"), CLUSTER if kind == "qcow2" else 4096
    image, model, done = filled(home, kind, OLD[: SIZE // 2]), Mirror(start, trim_bytes), threading.Event()
    files, moments, copies = sorted(os.listdir(home)), {}, {}
    with daemon(volume("v", image, format=kind, cache=cache)).start() as server, ThreadPoolExecutor() as threads:
        work = threads.submit(load)
        try:
            for name in ("first", "second"):
                await_progress()
                before = len(model.history)
                snapshot(server, name)
                moments[name], copies[name] = (before, len(model.history)), backup(server, name)
            reader = server.connect("first")
            server.ask("restart")
            await_progress()
            assert reader.pread(SIZE, 0) == copies["first"]
            server.ask("volume", "remove", "first")
            await_progress()
        finally:
            done.set()
        work.result()
        assert images.contents(server.uri("second"), "raw") == copies["second"] and is_unreadable(server, "first")
    for name, copy in copies.items():
        assert is_a_moment(copy, Mirror(start, trim_bytes), model.history, *moments[name]), name
    assert images.contents(image, kind) == model.data and sorted(os.listdir(home)) == files
    assert kind == "raw" or images.damage(image) == images.SOUND


def test_a_snapshot_is_read_only_keeps_its_size_and_gives_its_room_back(daemon, home):
    def free_bytes():
        return os.statvfs(home).f_bfree * os.statvfs(home).f_frsize

    image = filled(home, "raw")
    server = daemon(volume("v", image)).start()
    free = free_bytes()
    snapshot(server, "s")
    server.reload(volume("v", image, size=2 * SIZE))
    overwrite(server.connect("v"))
    reader = server.connect("s")
    for change in (lambda: reader.pwrite(b"x", 0), lambda: reader.trim(MIB, 0), lambda: reader.zero(MIB, 0)):
        with pytest.raises(nbd.Error):
            change()
    assert reader.is_read_only() and backup(server, "s") == OLD and free_bytes() < free - SIZE // 2
    server.ask("volume", "remove", "s")
    wait_until(lambda: free_bytes() > free - SIZE // 2)


@pytest.mark.parametrize(("kind", "cache"), [("raw", "direct"), ("qcow2", "writeback")])
def test_a_backup_under_a_tiny_cap_pays_for_itself_and_holds_no_write(daemon, home, cleanup, kind, cache):
    image = filled(home, kind, NEW)
    server = daemon('[group.backup]\nmax = "1kB/s"\n' + volume("v", image, format=kind, cache=cache)).start()
    overwrite(handle := server.connect("v"), OLD)
    snapshot(server, "s", "group=backup")
    copier = cleanup(subprocess.Popen(["nbdcopy", server.uri("s"), server.socket.with_name("copy")]))
    cleanup(contextlib.ExitStack()).callback(copier.kill)
    wait_until(lambda: server.stat()["groups"]["backup"]["held_by"] == "cap")
    # A write that waited for one of the backup's reads would outlast the daemon's watchdog.
    overwrite(handle)
    assert copier.poll() is None
    server.ask("set", "backup", "max=unlimited")
    assert copier.wait() == 0 and server.socket.with_name("copy").read_bytes() == OLD
    groups = server.stat()["groups"]
    assert (groups["backup"]["read_bytes"], groups["backup"]["write_bytes"], groups["v"]["reads"]) == (SIZE, 0, 0)


@pytest.mark.parametrize(("offset", "size"), [(MIB, 2 * MIB), (MIB + 512, MIB + 1024), (0, None)])
def test_a_snapshot_has_just_its_volumes_bytes(daemon, home, offset, size):
    (image := home / "v.raw").write_bytes(whole := OLD[: 4 * MIB + 1000])
    data = whole[offset:][:size]
    server = daemon(volume("v", image, offset=offset, **({"size": size} if size else {}))).start()
    snapshot(server, "s")
    server.connect("v").pwrite(NEW[: len(data)], 0)
    assert server.connect("s").pread(len(data), 0) == data and backup(server, "s") == data


def test_a_snapshot_reads_a_compressed_base_on_another_disk(daemon, folder, home):
    (folder / "source").write_bytes(data := OLD[:MIB].hex().encode().ljust(SIZE, b"\0"))
    image = images.create(home / "v.qcow2", SIZE, base=images.from_raw(folder / "source", folder / "base.qcow2", "-c"))
    server = daemon(f'backing-folders = ["{folder}"]\n' + volume("v", image, format="qcow2")).start()
    snapshot(server, "s")
    server.connect("v").trim(MIB, 0)
    server.ask("restart")
    assert backup(server, "s") == data


def test_a_block_device_has_snapshots_too(daemon, folder, cleanup):
    server = daemon(volume("v", cleanup(rig.loop_device(filled(folder, "raw"), "--sector-size", "4096")))).start()
    snapshot(server, "s")
    overwrite(server.connect("v"))
    assert backup(server, "s") == OLD


def leave_free(home, size):
    (home / "spare").write_bytes(bytes(size))
    with open(home / "ballast", "wb") as file:
        length, step = 0, 256 * MIB
        while step >= 64 * KIB:
            try:
                os.posix_fallocate(file.fileno(), length, step)
                length += step
            except OSError:
                step //= 2
    (home / "spare").unlink()
    run("sync", "-f", home)


@pytest.mark.parametrize(("kind", "cache"), [("raw", "writeback"), ("qcow2", "direct")])
def test_without_room_the_snapshot_fails_and_the_volume_goes_on(daemon, home, kind, cache):
    image = filled(home, kind, NEW)
    with daemon(volume("v", image, format=kind, cache=cache)).start() as server:
        overwrite(handle := server.connect("v"), OLD)
        leave_free(home, SIZE // 2)
        snapshot(server, "s")
        reader = server.connect("s")
        overwrite(handle)
        with pytest.raises(nbd.Error):
            reader.pread(4096, SIZE - 4096)
        state = server.stat()["volumes"]
        assert is_unreadable(server, "s") and state["s"]["failure"] and state["v"]["state"] == "serving"
        assert '"s"' in server.log()
    assert images.contents(image, kind) == NEW


def test_a_snapshot_gives_up_the_room_that_a_thin_volume_needs(daemon, home):
    image = filled(home, "raw", OLD[: SIZE // 2])
    with daemon(volume("v", image)).start() as server:
        leave_free(home, 3 * SIZE // 4)
        snapshot(server, "s")
        overwrite(server.connect("v"))
        assert is_unreadable(server, "s")
    assert image.read_bytes() == NEW


@pytest.mark.parametrize("victim", ["worker", "daemon"])
def test_after_a_kill_the_snapshot_fails_and_the_volume_goes_on(daemon, home, victim):
    image = filled(home, "qcow2")
    files, server = sorted(os.listdir(home)), daemon(volume("v", image, format="qcow2")).start()
    snapshot(server, "s")
    reader = server.connect("s")
    overwrite(server.connect("v"))
    if victim == "worker":
        [worker] = server.family.children("worker")
        os.kill(worker, signal.SIGKILL)
    else:
        server.process.kill()
        server.wait()
        server.start()
    with pytest.raises(nbd.Error):
        wait_until(lambda: reader.pread(4096, 0) != OLD[:4096])
    wait_until(lambda: not is_unreadable(server, "v"))
    # One that was taken anew would pass for the old one.
    assert is_unreadable(server, "s") and sorted(os.listdir(home)) == files
    snapshot(server, "later")
    overwrite(server.connect("v"), OLD)
    assert backup(server, "later") == NEW
