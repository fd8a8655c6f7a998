"""An image is untrusted. What is wrong with it, or not supported, is named, and its files stay as they are."""

import os
import re
import struct

import nbd
import pytest

import images
import rig
from serving import KIB, MIB, run, volume

SIZE, CLUSTER = 4 * MIB, 64 * KIB
# The header's fields: their places and widths.
FIELDS = {
    "magic": (0, "I"),
    "version": (4, "I"),
    "name_offset": (8, "Q"),
    "name_length": (16, "I"),
    "cluster_bits": (20, "I"),
    "size": (24, "Q"),
    "encryption": (32, "I"),
    "l1_entries": (36, "I"),
    "l1_offset": (40, "Q"),
    "refcount_offset": (48, "Q"),
    "refcount_clusters": (56, "I"),
    "incompatible": (72, "Q"),
    "refcount_order": (96, "I"),
    "header_length": (100, "I"),
}
BACKING_FORMAT_EXTENSION = bytes.fromhex("e2792aca")
OFFSET_MASK, COPIED = (1 << 56) - 512, 1 << 63


def peek(image, offset, width="Q"):
    return struct.unpack_from(f">{width}", image.read_bytes(), offset)[0]


def poke(image, offset, width, value):
    with open(image, "r+b") as file:
        os.pwrite(file.fileno(), struct.pack(f">{width}", value), offset)


def field(image, name):
    return peek(image, *FIELDS[name])


def written(image):
    run("qemu-io", "-f", "qcow2", "--cache=unsafe", "-c", f"write -P 7 0 {2 * CLUSTER}", images.create(image, SIZE))
    return image


def with_fields(length=None, **values):
    """A value may be the name of the field to copy."""

    def make(image):
        images.create(image, SIZE)
        for name, value in values.items():
            poke(image, *FIELDS[name], field(image, value) if isinstance(value, str) else value)
        if length:
            os.truncate(image, length)

    return make


def with_options(options):
    return lambda image: images.create(image, SIZE, options.format(folder=image.parent))


def with_base(name, prepare=lambda base: None):
    def make(image):
        prepare(image.parent / name)
        images.create(image, SIZE, base=name.format(outside=image.parent.with_name("outside.raw")))

    return make


def with_no_base_format(image):
    with_base("base.raw", lambda base: base.write_bytes(bytes(SIZE)))(image)
    image.write_bytes(image.read_bytes().replace(BACKING_FORMAT_EXTENSION, b"none"))


def with_a_vmdk_base(image):
    images.qemu_img("create", "-f", "vmdk", image.with_name("base"), SIZE)
    images.qemu_img("create", "-f", "qcow2", "-b", "base", "-F", "vmdk", image)


def with_an_internal_snapshot(image):
    images.qemu_img("snapshot", "-c", "before", written(image))


def with_a_bitmap(image):
    images.qemu_img("bitmap", "--add", written(image), "changes")


OUT_OF_RANGE = "table|header|past|beyond|outside"
REFUSED = {
    "aes": (with_fields(encryption=1), "encrypt"),
    "luks": (with_fields(encryption=2), "encrypt"),
    "data-file": (with_options("data_file={folder}/data"), "data file"),
    "zstd": (with_options("compression_type=zstd"), "zstd"),
    "extended-l2": (with_options("extended_l2=on"), "extended.l2|subcluster"),
    "dirty": (with_fields(incompatible=1), "not closed cleanly"),
    "corrupt": (with_fields(incompatible=2), "corrupt"),
    "unknown-feature": (with_fields(incompatible=1 << 40), "feature"),
    "internal-snapshot": (with_an_internal_snapshot, "snapshot"),
    "bitmap": (with_a_bitmap, "bitmap"),
    "raw": (with_fields(magic=0), "not.* qcow2"),
    "version-1": (with_fields(version=1), "version"),
    "version-4": (with_fields(version=4), "version"),
    "cut-header": (with_fields(length=50), "header|not.* qcow2"),
    "long-header": (with_fields(header_length=1 << 31), "header"),
    "tiny-clusters": (with_fields(cluster_bits=8), "cluster"),
    "huge-clusters": (with_fields(cluster_bits=22), "cluster"),
    "wide-refcounts": (with_fields(refcount_order=7), "refcount"),
    "huge-size": (with_fields(size=1 << 63), "size|table|large"),
    "short-l1": (with_fields(size=1 << 30), "table"),
    "huge-l1": (with_fields(l1_entries=1 << 27, length=2 << 30), "table"),
    "huge-refcount-table": (with_fields(refcount_clusters=1 << 14, length=2 << 30), "table"),
    "l1-past-the-end": (with_fields(l1_offset=1 << 40), OUT_OF_RANGE),
    "l1-that-wraps": (with_fields(l1_offset=(1 << 64) - CLUSTER), OUT_OF_RANGE),
    "l1-unaligned": (with_fields(l1_offset=3 * CLUSTER - 8), "table"),
    "l1-on-the-header": (with_fields(l1_offset=0), "table|overlap"),
    "l1-on-the-refcounts": (with_fields(l1_offset="refcount_offset"), "table|overlap"),
    "refcounts-past-the-end": (with_fields(refcount_offset=1 << 40), OUT_OF_RANGE),
    "long-base-name": (with_fields(name_offset=512, name_length=1 << 30), "header"),
    "base-with-no-format": (with_no_base_format, "format"),
    "vmdk-base": (with_a_vmdk_base, "vmdk"),
    "missing-base": (with_base("gone.raw"), "gone.raw"),
    "base-is-a-pipe": (with_base("pipe.raw", os.mkfifo), "pipe.raw"),
    "base-is-a-folder": (with_base("folder.raw", os.mkdir), "folder.raw"),
    "bad-base": (with_base("base.qcow2", with_fields(encryption=1)), "encrypt"),
    "base-outside": (with_base("{outside}"), "backing-folders"),
    "base-above": (with_base("../outside.raw"), "backing-folders"),
    "link-to-outside": (with_base("link.raw", lambda link: link.symlink_to("../outside.raw")), "backing-folders"),
    "bases-base-outside": (with_base("base.qcow2", with_base("../outside.raw")), "backing-folders"),
    "own-base": (with_base("v.qcow2"), "loop|itself"),
    "loop": (with_base("base.qcow2", with_base("v.qcow2")), "loop|itself"),
}


@pytest.fixture
def image(folder):
    (folder / "outside.raw").write_bytes(b"o" * SIZE)
    (folder / "images").mkdir()
    return folder / "images/v.qcow2"


def fingerprints(folder):
    def fingerprint(path):
        with open(path, "rb") as file:
            return path.stat().st_size, path.stat().st_mtime_ns, file.read(SIZE)

    return {path: fingerprint(path) for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("case", REFUSED)
def test_it_is_refused_by_name_and_left_alone(daemon, image, case):
    make, words = REFUSED[case]
    make(image)
    before, server = fingerprints(image.parent), daemon(volume("v", image, format="qcow2"))
    checked = run(rig.IOFAIR, "check", server.policy_file, check=False)
    assert checked.returncode in (1, 2), checked
    for message in (checked.stderr, server.refusal()):
        assert 'volume "v"' in message and re.search(words, message, re.IGNORECASE), message
    assert fingerprints(image.parent) == before


@pytest.mark.parametrize("make", [with_an_internal_snapshot, with_a_bitmap])
def test_what_only_a_writer_would_spoil_can_be_read(daemon, image, make):
    make(image)
    before, overlay = image.read_bytes(), images.create(image.with_name("w.qcow2"), SIZE, base=image.name)
    policy = volume("v", image, format="qcow2", read_only=True) + volume("w", overlay, format="qcow2")
    with daemon(policy).start() as server:
        server.connect("w").pwrite(b"\7", 0)
        assert [server.connect(name).pread(SIZE, 0) for name in "vw"] == [images.contents(image)] * 2
    assert image.read_bytes() == before


def test_a_base_may_lie_in_a_backing_folder_but_not_in_one_with_a_like_name(daemon, image, folder):
    for name in ("bases", "bases2"):
        (folder / name).mkdir()
        (folder / name / "base.raw").write_bytes(b"b" * SIZE)
    (folder / "link").symlink_to("bases")
    policy = f'backing-folders = ["{folder}/link"]\n' + volume("v", image, format="qcow2")
    images.create(image, SIZE, base="../bases2/base.raw")
    assert "backing-folders" in daemon(policy).refusal()
    images.create(image, SIZE, base="../bases/base.raw")
    assert daemon(policy).start().connect("v").pread(4, 0) == b"bbbb"


def test_a_base_cannot_also_be_a_writable_volume(daemon, image):
    base = written(image.with_name("base.qcow2"))
    overlay = volume("v", images.create(image, SIZE, base=base.name), format="qcow2")
    server = daemon(overlay).start()
    for name in ("a", "z"):
        refused = server.reload(overlay + volume(name, base, format="qcow2"), check=False)
        assert refused.returncode and "base.qcow2" in refused.stderr
        assert run("nbdinfo", "--can", "write", server.uri(name), check=False).returncode
    server.reload(overlay + volume("a", base, format="qcow2", read_only=True))
    assert [server.connect(name).pread(1, 0) for name in "va"] == [b"\7"] * 2


def test_an_image_is_never_shrunk(daemon, image):
    before, server = written(image).read_bytes(), daemon(volume("v", image, format="qcow2", size=MIB))
    assert "size" in server.refusal() and image.read_bytes() == before


@pytest.mark.parametrize("target", ["l1_offset", "refcount_offset", "the l2 table", "far away", "no cluster"])
def test_an_entry_that_points_astray_fails_its_cluster_and_harms_no_table(daemon, image, target):
    l2 = peek(written(image), field(image, "l1_offset")) & OFFSET_MASK
    places = {"the l2 table": l2, "far away": 1 << 42, "no cluster": l2 + CLUSTER + 512}
    poke(image, l2, "Q", COPIED | (places.get(target) or field(image, target)))
    before = fingerprints(image.parent)[image][::2]
    with daemon(volume("v", image, format="qcow2")).start() as server:
        handle = server.connect("v")
        with pytest.raises(nbd.Error, match="Input/output error"):
            handle.pwrite(b"x" * 4096, 0)
        assert server.stat()["groups"]["v"]["errors"] and 'volume "v": its qcow2 image' in server.log()
    assert fingerprints(image.parent)[image][::2] == before


@pytest.mark.parametrize("entry", [0, 1])
def test_uncounted_clusters_cost_no_other_volume_its_clients(daemon, image, entry):
    run("qemu-io", "-f", "qcow2", "-c", f"write 0 {MIB}", images.create(image, SIZE, "cluster_size=512"))
    poke(image, field(image, "refcount_offset") + 8 * entry, "Q", 0)
    server = daemon(volume("v", image, format="qcow2") + volume("other", image.with_name("other"), size=MIB)).start()
    other = server.connect("other")
    run("qemu-io", "-f", "raw", "-c", f"write {2 * MIB} {MIB}", server.uri("v"), check=False)
    assert other.pread(1, 0) == b"\0" and "overflow" not in server.log()
