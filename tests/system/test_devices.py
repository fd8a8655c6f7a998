"""Finding disks, and keeping volumes and other programs off each other's bytes."""

import os
import signal
import subprocess

import pytest

import rig
from serving import MIB, run, sparse_file, volume


@pytest.fixture
def disk(folder, cleanup):
    """A loop device over the file `disk`, with partitions of 16 MiB at 1 and 17 MiB."""
    device = cleanup(rig.loop_device(sparse_file(folder / "disk", 64 * MIB), "--partscan"))
    for number, start_mib in [(1, 1), (2, 17)]:
        run("addpart", device, number, start_mib * 2048, 16 * 2048)
    return device


def qemu_opens(path):
    done = run("qemu-io", "-f", "raw", "-c", "length", path, check=False)
    assert done.returncode == 0 or "lock" in done.stderr, done.stderr
    return done.returncode == 0


def qemu_holds(cleanup, folder, path, *options):
    """Has QEMU keep an image open until the test ends."""
    command = ["qemu-nbd", "-f", "raw", *options, "--socket", f"{folder}/qemu", "--pid-file", f"{folder}/pid", path]
    cleanup(rig.running([str(word) for word in command], folder / "pid"))


def test_partitions_share_their_disks_scheduler(disk, daemon, folder):
    (folder / "link").symlink_to(f"{disk}p2")
    served = daemon(volume("a", f"{disk}p1") + volume("b", folder / "link")).start()
    handle = served.connect("b")
    handle.pwrite(b"second", 3)
    handle.flush()
    assert handle.get_size() == 16 * MIB
    assert list(served.stat()["disks"]) == [disk.name]
    assert (folder / "disk").read_bytes()[17 * MIB + 3 :].startswith(b"second")
    assert f"{disk.name}p2 > {disk.name}" in served.check()


@pytest.mark.parametrize("filesystem", ["ext4", "btrfs"])
def test_a_file_leads_to_its_disk_through_an_overlay(filesystem, daemon, folder, cleanup):
    device = cleanup(rig.loop_device(sparse_file(folder / "disk", 128 * MIB)))
    run(f"mkfs.{filesystem}", "-q", device)
    base = cleanup(rig.mounted(device))
    for name in ("lower", "upper", "work"):
        (base / name).mkdir()
    sparse_file(base / "lower/old", MIB)
    layers = f"lowerdir={base}/lower,upperdir={base}/upper,workdir={base}/work"
    merged = cleanup(rig.mounted("overlay", "-t", "overlay", "-o", layers))
    policy = volume("plain", base / "v", size=MIB) + volume("new", merged / "new", size=MIB)
    served = daemon(policy + volume("old", merged / "old")).start()
    assert list(served.stat()["disks"]) == [device.name]

    handle = served.connect("old")
    served.reload(policy + volume("old", merged / "old"))
    handle.pwrite(b"copied up, and still connected", 0)
    assert "overlaps" in daemon(volume("a", merged / "new") + volume("b", base / "upper/new")).refusal()
    assert not qemu_opens(base / "upper/new")
    assert "is mounted" in daemon(volume("v", device)).refusal()


def test_overlaps_show_through_partitions_and_loop_devices(disk, daemon, folder, cleanup):
    first, backing = volume("first", f"{disk}p1"), folder / "disk"
    shifted = cleanup(rig.loop_device(backing, "--offset", str(16 * MIB)))
    for path, keys in [(disk, {}), (backing, {}), (backing, {"offset": 17 * MIB - 512}), (shifted, {})]:
        assert "overlaps" in daemon(first + volume("other", path, **keys)).refusal()
    daemon(first + volume("a", backing, size=MIB) + volume("b", shifted, offset=MIB)).start()


def test_what_is_mounted_is_refused_under_every_name(disk, daemon, folder, cleanup):
    run("mkfs.ext4", "-q", f"{disk}p1")
    mount = cleanup(rig.mounted(f"{disk}p1"))
    for path in (f"{disk}p1", disk, folder / "disk"):
        assert f"mounted at {mount}" in daemon(volume("v", path)).refusal()
    assert "mounted" in daemon(volume("v", f"{disk}p1", read_only=True)).refusal()
    daemon(volume("v", f"{disk}p2")).start()


def test_a_served_device_cannot_be_claimed_until_a_reload_frees_it(disk, daemon):
    served = daemon(volume("v", f"{disk}p1")).start()
    for path in (disk, f"{disk}p1"):
        with pytest.raises(OSError, match="busy"):
            os.open(path, os.O_RDONLY | os.O_EXCL)
    daemon(volume("v", f"{disk}p2")).start()
    served.reload(volume("renamed", f"{disk}p1", size=MIB))
    served.reload("")
    with open(os.open(f"{disk}p1", os.O_RDONLY | os.O_EXCL)):
        for read_only in (False, True):
            assert "in use" in served.reload(volume("v", f"{disk}p1", read_only=read_only), check=False).stderr


def test_a_device_is_served_only_as_it_is(daemon, folder, cleanup):
    device = cleanup(rig.loop_device(sparse_file(folder / "disk", MIB), "--sector-size", "4096", "--read-only"))
    assert "4096-byte sectors" in daemon(volume("v", device, offset=512)).refusal()
    assert "cannot grow" in daemon(volume("v", device, size=2 * MIB)).refusal()
    assert "read-only = true" in daemon(volume("v", device)).refusal()
    for _ in range(2):
        assert daemon(volume("v", device, read_only=True)).start().connect("v").pread(1, 1) == b"\0"


def test_qemu_is_kept_off_as_the_policy_changes(daemon, folder):
    image = folder / "v.raw"
    served = daemon(volume("v", image, size=MIB)).start()
    assert not qemu_opens(image)
    assert run("qemu-img", "convert", "-f", "raw", image, folder / "copy", check=False).returncode != 0
    served.reload(volume("v", image, read_only=True))
    assert not qemu_opens(image)
    run("qemu-img", "convert", "-f", "raw", image, folder / "copy")
    served.reload(volume("w", image, size=2 * MIB))
    assert not qemu_opens(image)
    served.reload("")
    assert qemu_opens(image)


def test_qemu_is_kept_off_the_other_names_of_a_device(disk, daemon, folder):
    served = daemon(volume("v", disk)).start()
    assert not any(qemu_opens(path) for path in (disk, f"{disk}p1", folder / "disk"))
    served.stop()
    assert qemu_opens(folder / "disk")


def test_an_image_that_qemu_writes_is_refused(disk, daemon, folder, cleanup):
    qemu_holds(cleanup, folder, folder / "disk")
    for path, read_only in [(folder / "disk", False), (folder / "disk", True), (disk, False)]:
        assert "locked" in daemon(volume("v", path, read_only=read_only)).refusal()


def test_an_image_that_qemu_reads_can_be_read(daemon, folder, cleanup):
    qemu_holds(cleanup, folder, sparse_file(folder / "v.raw", MIB), "--read-only")
    assert daemon(volume("v", folder / "v.raw", read_only=True)).start().connect("v").get_size() == MIB


def test_an_unmounted_data_disk_never_becomes_a_blank_volume(disk, daemon, cleanup):
    run("mkfs.ext4", "-q", f"{disk}p1")
    mount = cleanup(rig.mounted("tmpfs", "-t", "tmpfs"))
    served = daemon(volume("v", mount / "v.raw", size=MIB))
    run("mount", f"{disk}p1", mount)
    try:
        served.start().stop()
    finally:
        run("umount", mount)
    refusal = served.refusal()
    assert "served it before" in refusal and not list(mount.iterdir())
    subprocess.run(refusal[refusal.index("install ") :].splitlines()[0], shell=True, check=True)
    assert served.start().connect("v").get_size() == MIB


def test_a_hung_mount_that_the_policy_does_not_name_delays_nothing(daemon, folder, cleanup):
    mount = cleanup(rig.scratch())
    server = cleanup(
        rig.running([rig.compiled("slowdisk", "fuse3"), mount, "size_mib=32", "slow=0.01"], mount / "disk")
    )
    device = cleanup(rig.loop_device(mount / "disk"))
    run("mkfs.ext4", "-q", "-E", "nodiscard", device)
    cleanup(rig.mounted(device, "-o", "ro"))
    server.send_signal(signal.SIGSTOP)
    try:
        served = daemon(volume("v", folder / "v.raw", size=MIB)).start()
        served.ask("reload")
        assert served.connect("v").pread(4, 0) == bytes(4)
    finally:
        server.send_signal(signal.SIGCONT)
