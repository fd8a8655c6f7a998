"""What goes wrong around a qcow2 image never changes the guest's disk, and never makes the image worse."""

import os

import nbd
import pytest

import images
import rig
from serving import KIB, MIB, volume
from test_qcow2_refusals import field, peek


@pytest.mark.parametrize("width", [1, 4, 16, 64])
@pytest.mark.parametrize("change", ["zero", "write", "grow"])
def test_refcounts_that_call_the_tables_free_are_not_believed(daemon, folder, width, change):
    (folder / "base.raw").write_bytes(b"b" * MIB)
    image = images.create(folder / "v.qcow2", MIB, f"refcount_bits={width}", base="base.raw")
    with open(image, "r+b") as file:
        os.pwrite(file.fileno(), bytes(512), peek(image, field(image, "refcount_offset")))
    before = image.read_bytes()
    if change == "grow":
        assert "has no refcount" in daemon(volume("v", image, format="qcow2", size=2 * MIB)).refusal()
    else:
        with daemon(volume("v", image, format="qcow2")).start() as server:
            handle = server.connect("v")
            with pytest.raises(nbd.Error, match="Input/output error"):
                handle.zero(64 * KIB, 0) if change == "zero" else handle.pwrite(b"x", 0)
            assert handle.pread(1, 0) == b"b" and "has no refcount" in server.log()
    assert image.read_bytes() == before


def test_a_base_that_is_replaced_does_not_change_a_served_disk(daemon, folder):
    (folder / "base.raw").write_bytes(b"old!" * KIB)
    image = images.create(folder / "v.qcow2", MIB, base="base.raw")
    server = daemon(volume("v", image, format="qcow2")).start()
    handle = server.connect("v")
    (folder / "new.raw").write_bytes(b"new!" * KIB)
    (folder / "new.raw").rename(folder / "base.raw")
    server.reload(volume("v", image, format="qcow2", size=2 * MIB))
    assert "keeps the backing file" in server.log()
    server.ask("restart")
    assert handle.pread(4, 0) == server.connect("v").pread(4, 0) == b"old!"
    assert server.connect("v").get_size() == 2 * MIB


def test_growth_that_runs_out_of_room_shows_nothing_of_a_longer_base(daemon, folder, cleanup):
    small = cleanup(rig.mounted("small", "-t", "tmpfs", "-o", "size=8m"))
    (small / "base.raw").write_bytes(b"b" * 3 * MIB)
    (small / "ballast").write_bytes(bytes(4 * MIB))
    image = images.create(small / "v.qcow2", MIB, "compat=v2", base="base.raw")
    policy = volume("v", image, format="qcow2", size=3 * MIB)
    assert "cannot grow" in daemon(policy).refusal()
    assert images.damage(image).errors == 0 and images.contents(image) == b"b" * MIB
    (small / "ballast").unlink()
    with daemon(policy).start() as server:
        assert server.connect("v").pread(3 * MIB, 0) == b"b" * MIB + bytes(2 * MIB)
