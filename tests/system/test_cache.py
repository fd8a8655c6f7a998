"""No answered write to a write-back volume is lost, whatever happens to the daemon or the disk."""

import errno
import os
import random
import threading
import time

import nbd
import pytest

import rig
from serving import KIB, MIB, run, sparse_file, volume, wait_until

KILLS = int(os.environ.get("IOFAIR_KILLS", "15"))
# Under this cap, a burst stays dirty for seconds.
SLOW = '[group.v]\nmax = "200kB/s"\n'
BURST = random.Random(0).randbytes(MIB)


def cached(name, path, **keys):
    return volume(name, path, cache="writeback", **keys)


def cache_files(folder):
    return list((folder / "iofair").glob("*.cache"))


def kill(served):
    served.process.kill()
    served.wait()


def stored(image, size=MIB):
    with open(image, "rb") as file:
        return file.read(size)


def error_of(request):
    with pytest.raises(nbd.Error) as failure:
        request()
    return failure.value.errnum


@pytest.fixture(params=["file", "device"])
def image(request, folder, cleanup):
    path = sparse_file(folder / "v.raw", 4 * MIB)
    return path if request.param == "file" else cleanup(rig.loop_device(path))


@pytest.fixture
def crashed(daemon, image):
    """A daemon that was killed while most of BURST was dirty."""
    served = daemon(SLOW + cached("v", image)).start()
    served.connect("v").pwrite(BURST, 0)
    assert served.stat()["groups"]["v"]["dirty_bytes"] > MIB // 2
    kill(served)
    return served


def test_a_kill_under_load_loses_no_answered_write(daemon, image):
    names, size, chance = ["a", "b"], 2 * MIB, random.Random(1)
    served = daemon(
        'cache-size = "2MiB"\n' + "".join(cached(n, image, offset=i * size, size=size) for i, n in enumerate(names))
    )
    models, unanswered = {name: bytearray(size) for name in names}, {}

    def write_until_killed(name, handle, chance):
        while True:
            grain = chance.choice([1, 512, 4096, 4096])
            data = chance.randbytes(chance.randint(1, 32) * grain)
            offset = chance.randrange(size - len(data)) // grain * grain
            try:
                handle.pwrite(data, offset)
                if chance.random() < 0.01:
                    handle.flush()
            except nbd.Error:
                unanswered[name] = (offset, data)
                return
            models[name][offset : offset + len(data)] = data

    for round_number in range(KILLS + 1):
        served.start()
        handles = {name: served.connect(name) for name in names}
        for name, (offset, data) in unanswered.items():
            # As a client does that has reconnected.
            handles[name].pwrite(data, offset)
            models[name][offset : offset + len(data)] = data
            assert handles[name].pread(size, 0) == models[name], f"after kill {round_number}"
        if round_number < KILLS:
            writers = [
                threading.Thread(target=write_until_killed, args=(name, handles[name], random.Random(chance.random())))
                for name in names
            ]
            for writer in writers:
                writer.start()
            time.sleep(chance.uniform(0.02, 0.15))
            kill(served)
            for writer in writers:
                writer.join()
    assert "wrote out" in served.log()


@pytest.mark.parametrize("keys", [{"cache": "writeback"}, {}])
def test_a_restart_writes_the_cache_out_before_serving(crashed, image, folder, keys):
    crashed.write_policy(volume("renamed", image, **keys))
    crashed.start()
    assert stored(image) == BURST
    crashed.stop()
    assert not cache_files(folder)


@pytest.mark.parametrize("way_out", ["delete", "force"])
def test_a_restart_stops_if_the_image_has_changed(crashed, image, folder, way_out):
    # A write that was under way at the kill explains a change within a second of it.
    time.sleep(1.1)
    run("dd", "if=/dev/zero", f"of={image}", "bs=1M", "count=1", "conv=notrunc,fsync")
    (leftover,) = cache_files(folder)
    refusal = crashed.refusal()
    assert "has changed" in refusal and str(leftover) in refusal and stored(image) == bytes(MIB)
    if way_out == "delete":
        leftover.unlink()
    else:
        leftover.rename(leftover.with_suffix(".force"))
    last = crashed.start().connect("v").pread(4 * KIB, MIB - 4 * KIB)
    assert last == (bytes(4 * KIB) if way_out == "delete" else BURST[-4 * KIB :])


@pytest.mark.parametrize("image", ["file"], indirect=True)
@pytest.mark.parametrize("trouble", ["replaced", "version 2", "damaged", "read-only"])
def test_a_cache_that_cannot_be_written_out_is_kept_and_explained(crashed, image, folder, trouble):
    (leftover,) = cache_files(folder)
    if trouble == "replaced":
        sparse_file(folder / "new.raw", 4 * MIB).rename(image)
    elif trouble == "read-only":
        crashed.write_policy(volume("v", image, read_only=True))
    else:
        with leftover.open("r+b") as file:
            file.seek(16 if trouble == "version 2" else 0)
            file.write(b"\2")
    assert trouble in crashed.refusal() and cache_files(folder) == [leftover]


@pytest.mark.parametrize("image", ["file"], indirect=True)
def test_a_cache_from_before_a_reboot_is_dropped(crashed, image, folder):
    (leftover,), before = cache_files(folder), stored(image)
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        boot = file.read().strip()
    leftover.write_bytes(leftover.read_bytes().replace(boot, b"0" * len(boot)))
    assert "are lost" in crashed.start().log() and stored(image) == before and not leftover.exists()


@pytest.mark.parametrize("ending", ["stop", "remove", "direct"])
def test_a_volume_leaves_the_cache_whole(serve, folder, ending):
    image, group = sparse_file(folder / "v.raw", 4 * MIB), '[group.v]\nmax = "1MB/s"\n'
    served = serve(group + cached("v", image))
    handle = served.connect("v")
    handle.pwrite(BURST, 0)
    if ending == "stop":
        served.stop()
    elif ending == "remove":
        served.reload(group)
    else:
        served.reload(group + volume("v", image))
        handle.pwrite(b"newer", MIB - 5)
        assert handle.pread(MIB, 0) == BURST[:-5] + b"newer"
        wait_until(lambda: not cache_files(folder))
    assert stored(image)[:-5] == BURST[:-5] and not cache_files(folder)
    assert stored(image)[-5:] == (b"newer" if ending == "direct" else BURST[-5:])


def test_a_failed_write_out_fails_flushes_until_the_disk_has_the_data(serve, folder, cleanup):
    disk = cleanup(rig.model_disk("size_mib=8 slow=0.01"))
    served = serve(cached("v", disk) + cached("other", folder / "other.raw", size=MIB))
    handle, other = served.connect("v"), served.connect("other")
    rig.set_fault(disk, "write")
    handle.pwrite(BURST, 0)
    assert [error_of(handle.flush) for _ in range(2)] == [errno.EIO] * 2
    assert handle.pread(MIB, 0) == BURST
    other.pwrite(BURST, 0)
    other.flush()
    assert served.stat()["volumes"]["v"]["failed_bytes"] == MIB
    assert "flushes fail" in served.ask("stat") and "flushes fail" in served.log()
    rig.set_fault(disk, "none")
    handle.flush()
    assert stored(disk) == BURST and served.stat()["volumes"]["v"]["failed_bytes"] == 0


def test_data_that_a_full_disk_refuses_outlasts_a_stop(daemon, cleanup):
    small = cleanup(rig.mounted("tmpfs", "-t", "tmpfs", "-o", "size=1200k"))
    (small / "ballast").write_bytes(bytes(MIB))
    served = daemon('cache-size = "2MiB"\n' + cached("v", small / "v.raw", size=8 * MIB)).start()
    handle = served.connect("v")
    handle.pwrite(BURST, 0)
    assert error_of(handle.flush) == errno.ENOSPC
    # It cannot fit, and nothing will make room: it must fail rather than wait.
    assert error_of(lambda: handle.pwrite(bytes(4 * MIB), 2 * MIB)) == errno.ENOSPC
    served.process.terminate()
    assert served.wait() == 1 and "answered writes stay" in served.log()
    run("mount", "-o", "remount,size=16m", small)
    assert served.start().connect("v").pread(MIB, 0) == BURST


def test_a_stuck_cache_is_never_written_over_a_replaced_image(daemon, cleanup):
    small = cleanup(rig.mounted("tmpfs", "-t", "tmpfs", "-o", "size=200k"))
    policy = cached("v", small / "v.raw", size=MIB)
    served = daemon(policy).start()
    served.connect("v").pwrite(BURST, 0)
    sparse_file(small / "restored.raw", MIB).rename(small / "v.raw")
    assert "was replaced" in served.reload(policy, check=False).stderr
    run("mount", "-o", "remount,size=16m", small)
    served.stop()
    assert stored(small / "v.raw") == bytes(MIB) and "was replaced" in served.refusal()


def test_a_volume_waits_for_a_stuck_cache_and_the_rest_carry_on(daemon, folder, cleanup):
    small = cleanup(rig.mounted("tmpfs", "-t", "tmpfs", "-o", "size=200k"))
    other = volume("other", folder / "other.raw", size=MIB)
    served = daemon(cached("v", small / "v.raw", size=MIB) + other).start()
    served.connect("v").pwrite(BURST, 0)
    renamed = volume("renamed", small / "v.raw") + other
    assert "is not served" in served.reload(renamed, check=False).stderr
    served.ask("set", "other", "weight=200")
    assert [it["state"] for it in served.stat()["volumes"].values()] == ["serving", "failed"]
    assert '"renamed" is not served' in served.log()
    run("mount", "-o", "remount,size=16m", small)
    served.reload(renamed)
    assert served.connect("renamed").pread(MIB, 0) == BURST


def test_a_full_runtime_folder_only_makes_the_cache_smaller(daemon, folder, cleanup, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(cleanup(rig.mounted("tmpfs", "-t", "tmpfs", "-o", "size=600k"))))
    served = daemon(cached("v", folder / "v.raw", size=4 * MIB)).start()
    served.connect("v").pwrite(4 * BURST, 0)
    served.stop()
    assert stored(folder / "v.raw", 4 * MIB) == 4 * BURST and "cannot grow" in served.log()


def test_a_stop_waits_for_a_slow_disk_for_as_long_as_it_works(daemon, folder, cleanup):
    disk, data = cleanup(rig.model_disk("size_mib=32 link_mbps=2")), 28 * BURST
    served = daemon(cached("v", disk)).start()
    served.connect("v").pwrite(data, 0)
    served.stop()
    assert "wrote out" in served.log() and "failed" not in served.log() and not cache_files(folder)
    assert rig.counters(disk)["written_bytes"] >= len(data)
