"""Every byte is right, at any alignment, on every kind of storage."""

import errno
import random

import nbd
import pytest

import rig
from serving import KIB, MIB, run, sparse_file, volume

# The volume lies between two margins, which it must never touch.
MARGIN, SIZE = MIB, 4 * MIB
TOTAL = SIZE + 2 * MARGIN
STORAGE = ["file", "device-512", "device-4096", "ext4-4096", "btrfs", "overlay", "tmpfs", "ramfs", "fuse"]


@pytest.fixture(params=STORAGE)
def image(request, folder, cleanup):
    """A file or device whose first TOTAL bytes are 0xEE."""
    kind, _, sector = request.param.partition("-")
    if kind in ("device", "ext4", "btrfs"):
        path = cleanup(rig.loop_device(sparse_file(folder / "disk", 128 * MIB), "--sector-size", sector or "512"))
        if kind != "device":
            run(f"mkfs.{kind}", "-q", path)
            path = cleanup(rig.mounted(path)) / "image"
    elif kind == "overlay":
        layers = cleanup(rig.mounted("tmpfs", "-t", "tmpfs"))
        for name in ("lower", "upper", "work"):
            (layers / name).mkdir()
        options = f"lowerdir={layers}/lower,upperdir={layers}/upper,workdir={layers}/work"
        path = cleanup(rig.mounted("overlay", "-t", "overlay", "-o", options)) / "image"
    elif kind == "fuse":
        path = cleanup(rig.model_disk("size_mib=8 slow=0.01"))
    else:
        path = (folder if kind == "file" else cleanup(rig.mounted(kind, "-t", kind))) / "image"
    with open(path, "r+b" if path.exists() else "wb") as file:
        file.write(b"\xee" * TOTAL)
    return path


def stored(image):
    with open(image, "rb") as file:
        return file.read(TOTAL)


def check_holes(handle, model, offset, length):
    def check(_context, start, extents, _error):
        found.extend((start, extents))

    found = []
    handle.block_status(length, offset, check)
    start, extents = found
    assert start == offset and extents
    for size, flags in zip(extents[::2], extents[1::2], strict=True):
        assert size > 0 and start + size <= SIZE
        assert not flags & nbd.STATE_ZERO or model.count(0, start, start + size) == size, "data reported as zeroes"
        start += size


@pytest.mark.parametrize("cache", ["direct", "writeback"])
def test_random_requests_match_a_model(serve, image, cache):
    served = serve(volume("v", image, offset=MARGIN, size=SIZE, cache=cache))
    handles, model, chance = [served.connect("v") for _ in range(2)], bytearray(b"\xee" * SIZE), random.Random(3)
    for _ in range(400):
        unit = chance.choice([1, 1, 512, 4096])
        length = max(1, chance.randrange(chance.choice([600, 10 * KIB, 200 * KIB, 3 * MIB])) // unit) * unit
        offset = chance.choice([0, SIZE - length] + 8 * [chance.randrange(SIZE - length) // unit * unit])
        handle, span = chance.choice(handles), slice(offset, offset + length)
        match chance.choice(["read", "read", "write", "write", "zero", "trim", "status", "cache"]):
            case "read":
                assert handle.pread(length, offset) == model[span], (offset, length)
            case "write":
                model[span] = chance.randbytes(length)
                handle.pwrite(model[span], offset, chance.choice([0] * 9 + [nbd.CMD_FLAG_FUA]))
            case "zero":
                flags = chance.choice([0, nbd.CMD_FLAG_NO_HOLE]) | chance.choice([0, nbd.CMD_FLAG_FAST_ZERO])
                try:
                    handle.zero(length, offset, flags)
                    model[span] = bytes(length)
                except nbd.Error as error:
                    assert flags & nbd.CMD_FLAG_FAST_ZERO and error.errnum == errno.ENOTSUP
            case "trim":
                handle.trim(length, offset)
                model[span] = handle.pread(length, offset)
            case "status":
                check_holes(handle, model, offset, length)
            case "cache":
                handle.cache(length, offset)
    served.stop()
    assert stored(image) == b"\xee" * MARGIN + model + b"\xee" * MARGIN


@pytest.mark.parametrize("cache", ["direct", "writeback"])
def test_concurrent_writes_within_one_sector_all_land(serve, image, cache):
    served = serve(volume("v", image, offset=MARGIN, size=SIZE, cache=cache))
    handles, chance = [served.connect("v") for _ in range(4)], random.Random(4)
    data = bytearray(chance.randbytes(64 * KIB))
    cuts = sorted({0, len(data), *(chance.randrange(len(data)) for _ in range(600))})
    pieces, pending = list(zip(cuts, cuts[1:], strict=False)), []
    chance.shuffle(pieces)
    for start, end in pieces:
        handle = chance.choice(handles)
        if chance.random() < 0.2:
            data[start:end] = bytes(end - start)
            pending.append((handle, handle.aio_zero(end - start, start)))
        else:
            pending.append((handle, handle.aio_pwrite(nbd.Buffer.from_bytearray(data[start:end]), start)))
    for handle, cookie in pending:
        while not handle.aio_command_completed(cookie):
            handle.poll(-1)
    assert handles[0].pread(len(data), 0) == data


def test_a_filesystem_without_o_direct_is_announced(serve, cleanup):
    served = serve(volume("v", cleanup(rig.mounted("ramfs", "-t", "ramfs")) / "v.raw", size=MIB))
    assert "page cache" in served.log() and "O_DIRECT" in served.log()


def test_a_file_that_ends_within_a_sector_is_served_whole(serve, folder):
    (folder / "v.raw").write_bytes(b"a" * 5000)
    handle = serve(volume("v", folder / "v.raw")).connect("v")
    handle.pwrite(b"end", 4997)
    assert handle.get_size() == 5000
    assert handle.pread(5000, 0) == (folder / "v.raw").read_bytes() == b"a" * 4997 + b"end"


def test_offsets_past_4_gib_and_the_largest_trim(serve, folder):
    handle = serve(volume("v", folder / "v.raw", size=12 << 30)).connect("v")
    start, length = 5 << 30, (4 << 30) - 512
    for edge in (start, start + length):
        handle.pwrite(b"ab", edge - 1)
    handle.trim(length, start)
    handle.zero(length, start)
    assert (handle.pread(2, start - 1), handle.pread(2, start + length - 1)) == (b"a\0", b"\0b")
    assert (folder / "v.raw").stat().st_blocks * 512 < MIB


@pytest.mark.parametrize("kind", ["file", "device"])
@pytest.mark.parametrize("request_name", ["trim", "zero"])
def test_a_huge_trim_or_zeroing_clears_just_its_bytes_and_frees_them(serve, folder, cleanup, kind, request_name):
    file = sparse_file(folder / "v.raw", 4 << 30)
    start, end = MIB + 512, (3 << 30) + 1024
    # Data at both ends, and wherever the request may be cut.
    marks = [start - 4 * KIB, *range(32 * MIB - 4 * KIB, end - MIB, 32 * MIB), end - 4 * KIB]
    with open(file, "r+b") as raw:
        for mark in marks:
            raw.seek(mark)
            raw.write(b"\xee" * 8 * KIB)
    served = serve(volume("v", file if kind == "file" else cleanup(rig.loop_device(file))))
    handle = served.connect("v")
    getattr(handle, request_name)(end - start, start, nbd.CMD_FLAG_FUA)
    kept, cleared = b"\xee" * 4 * KIB, bytes(4 * KIB)
    found = [handle.pread(8 * KIB, mark) for mark in marks]
    assert found == [kept + cleared, *[2 * cleared] * (len(marks) - 2), cleared + kept]
    assert file.stat().st_blocks * 512 < 64 * KIB
    group = served.stat()["groups"]["v"]
    assert (group["trims"] + group["zeroes"], group["write_bytes"]) == (1, 0)
