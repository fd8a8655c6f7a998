"""A killed daemon's answered writes reach their image at the next start, whatever has changed around it."""

import fcntl
import os
import shutil
import threading
import time

import nbd
import pytest

import rig
from cgrouping import NOBODY, has_ended
from serving import KIB, MIB, frozen, own_filesystem, run, sparse_file, volume, wait_until

# Under this cap, a burst stays dirty for seconds.
SLOW = '[group.v]\nmax = "200kB/s"\n'
DATA = b"A" * (512 * KIB)


def cached(path, **keys):
    return SLOW + volume("v", path, cache="writeback", **keys)


def kill_with_dirty_data(served, data=DATA, offset=0):
    served.connect("v").pwrite(data, offset)
    served.process.kill()
    served.wait()


def recovered(served):
    served.start()
    assert "wrote out" in served.log()
    return served.connect("v").pread(4 * KIB, len(DATA) - 4 * KIB) == DATA[: 4 * KIB]


def test_a_cache_is_found_from_another_environment(daemon, folder, monkeypatch):
    served = daemon(cached(folder / "v.raw", size=MIB)).start()
    kill_with_dirty_data(served)
    (folder / "cron").mkdir()
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder / "cron"))
    assert recovered(served)


def test_root_does_not_serve_an_image_whose_owner_left_a_cache(daemon, folder, cleanup):
    home = folder / "home"
    home.mkdir()
    folder.chmod(0o755)
    policy = cached(home / "v.raw", size=MIB)
    (home / "policy.toml").write_text(policy)
    shutil.chown(home, 65534)
    variables = ["env", f"XDG_RUNTIME_DIR={home}", f"XDG_STATE_HOME={home}"]
    command = [*NOBODY, *variables, shutil.copy(rig.IOFAIR, folder / "program"), "serve", home / "policy.toml"]
    process = cleanup(rig.running(command, home / "iofair/nbd.sock"))
    client = nbd.NBD()
    client.connect_uri(f"nbd+unix:///v?socket={home}/iofair/nbd.sock")
    client.pwrite(DATA, 0)
    process.kill()
    process.wait()
    assert "belongs to user 65534" in daemon(policy).refusal()


def test_a_cache_that_fills_the_runtime_folder_is_written_out(daemon, folder, cleanup, monkeypatch):
    runtime = cleanup(rig.mounted("tmpfs", "-t", "tmpfs", "-o", "size=1m"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(runtime))
    served = daemon(cached(folder / "v.raw", size=MIB)).start()
    kill_with_dirty_data(served)
    run("dd", "if=/dev/zero", f"of={runtime}/ballast", check=False)
    assert recovered(served)


@pytest.mark.parametrize("moment", ["before the kill", "at the start"])
def test_growth_is_not_taken_for_somebody_elses_change(daemon, folder, moment):
    served, larger = daemon(cached(folder / "v.raw", size=MIB)).start(), cached(folder / "v.raw", size=2 * MIB)
    served.reload(larger) if moment == "before the kill" else served.write_policy(larger)
    kill_with_dirty_data(served)
    # A write that was under way at the kill explains a change within a second of it.
    time.sleep(1.1)
    assert recovered(served) and (folder / "v.raw").stat().st_size == 2 * MIB


def test_nor_is_zeroing_that_the_device_refused(daemon, cleanup):
    served = daemon(cached(cleanup(rig.loop_device(cleanup(rig.model_disk("size_mib=8 slow=0.01")))))).start()
    served.connect("v").zero(64 * KIB, MIB)
    kill_with_dirty_data(served)
    assert recovered(served)


def test_nor_is_a_mount_from_another_device(daemon, folder, cleanup):
    disk, mount = sparse_file(folder / "disk", 32 * MIB), folder / "mount"
    run("mkfs.ext4", "-q", disk)
    mount.mkdir()
    first, second = (cleanup(rig.loop_device(disk)) for _ in range(2))
    try:
        run("mount", first, mount)
        served = daemon(cached(mount / "v.raw", size=MIB) + volume("other", folder / "other", size=MIB)).start()
        kill_with_dirty_data(served)
        wait_until(lambda: run("umount", mount, check=False).returncode == 0)
        run("mount", second, mount)
        # A lock that is about to go is no sign of a live daemon.
        [leftover] = (folder / "iofair").glob("*.cache")
        holder = cleanup(leftover.open())
        fcntl.flock(holder, fcntl.LOCK_EX)
        threading.Timer(0.3, holder.close).start()
        assert recovered(served) and "not served" not in served.log()
        served.stop()
    finally:
        run("umount", "--lazy", mount)


def test_a_cache_of_no_volume_is_named_once_and_kept(daemon, folder, cleanup):
    served = daemon(cached(folder / "v.raw", size=MIB)).start()
    kill_with_dirty_data(served)
    memory = cleanup(rig.mounted("tmpfs", "-t", "tmpfs"))
    served.write_policy(volume("a", folder / "a", size=MIB) + volume("b", memory / "b", size=MIB))
    assert served.start().log().count("which is not served") == 1
    served.reload(cached(folder / "v.raw"))
    assert (folder / "v.raw").read_bytes()[: len(DATA)] == DATA


@pytest.mark.parametrize("writer", ["iofair", "somebody else"])
def test_a_write_that_lands_long_after_a_kill_excuses_itself_and_no_later_one(daemon, folder, cleanup, writer):
    image = sparse_file(cleanup(own_filesystem(folder, "ext4")) / "v.raw", MIB)
    served = daemon(volume("v", image, cache="writeback")).start()
    children, marks = served.family.children(), run("ipcs", "-m")
    with frozen(image.parent):
        served.connect("v").pwrite(DATA, 0)
        served.process.terminate()
        wait_until(lambda: "does not answer" in served.log())
        served.process.kill()
        served.wait()
        time.sleep(1.1)
    wait_until(lambda: all(map(has_ended, children)))
    if writer == "iofair":
        assert recovered(served)
    else:
        time.sleep(1.5)
        image.write_bytes(b"B" * MIB)
        assert "has changed" in served.refusal() and image.read_bytes() == b"B" * MIB
    assert run("ipcs", "-m") == marks


def test_a_replay_writes_no_sector_of_a_neighbour(daemon, folder, cleanup):
    device = cleanup(rig.loop_device(sparse_file(folder / "disk", 4 * MIB)))
    counters = f"/sys/block/{device.name}/stat"
    served = daemon(cached(device, offset=1024, size=len(DATA))).start()
    kill_with_dirty_data(served, DATA[:-100], 100)
    before = int(run("cat", counters).split()[6])
    assert recovered(served)
    wrote = int(served.log().partition("wrote out ")[2].split()[0])
    assert int(run("cat", counters).split()[6]) - before == -(-wrote // 512)
    served.stop()
    with open(device, "rb") as file:
        assert os.pread(file.fileno(), len(DATA) + 2048, 0) == bytes(1124) + DATA[:-100] + bytes(1024)
