"""Other people's NBD clients, moving real data."""

import errno
import json
import random
import socket

import nbd
import pytest

from serving import KIB, MIB, run, sparse_file, volume

SIZE = 48 * MIB


@pytest.fixture(params=["unix", "tcp"])
def served(request, serve, folder):
    """A daemon with one blank volume, `v`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1] if request.param == "tcp" else None
    return serve(volume("v", folder / "v.raw", size=SIZE), port=port)


@pytest.fixture
def source(folder):
    """A file with three runs of noise between holes."""
    noise = random.Random(1)
    with open(sparse_file(folder / "source.raw", SIZE), "r+b") as file:
        for offset, length in [(0, 5 * MIB), (17 * MIB + 512, 3000), (SIZE - MIB, MIB)]:
            file.seek(offset)
            file.write(noise.randbytes(length))
    return folder / "source.raw"


def test_nbdinfo_lists_every_volume_and_feature(serve, folder):
    sparse_file(folder / "base.raw", MIB)
    served = serve(volume("v", folder / "v.raw", size=SIZE) + volume("base", folder / "base.raw", read_only=True))
    found = json.loads(run("nbdinfo", "--list", "--json", served.uri("")))
    exports = {export["export-name"]: export for export in found["exports"]}
    assert (found["protocol"], found["structured"]) == ("newstyle-fixed", True)
    assert {name: (e["export-size"], e["is_read_only"]) for name, e in exports.items()} == {
        "v": (SIZE, False),
        "base": (MIB, True),
    }
    for feature in ("cache", "fast_zero", "flush", "fua", "multi_conn", "trim", "zero"):
        assert exports["v"][f"can_{feature}"], feature
    assert exports["v"]["contexts"] == ["base:allocation"]
    assert run("nbdinfo", served.uri("unknown"), check=False).returncode != 0
    assert [disk["driver"] for disk in served.stat()["disks"].values()] == [served.driver]
    assert ("io_uring" in served.log()) or served.driver == "io_uring", "a fallback must be announced"


def test_nbdcopy_copies_in_and_out_and_keeps_holes(served, source, folder):
    served.connect("v").pwrite(b"old data" * KIB, 30 * MIB)
    run("nbdcopy", "--connections=4", "--flush", source, served.uri("v"))
    run("nbdcopy", "--connections=4", served.uri("v"), folder / "copy.raw")
    run("cmp", source, folder / "copy.raw")
    run("cmp", source, folder / "v.raw")
    assert (folder / "v.raw").stat().st_blocks * 512 < SIZE / 4


def test_qemu_img_converts_compares_and_maps(served, source, folder):
    uri = served.uri("v")
    run("qemu-img", "convert", "-n", "-W", "-f", "raw", "-O", "raw", source, uri)
    run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", uri, folder / "copy.qcow2")
    run("qemu-img", "compare", "-f", "raw", "-F", "raw", source, uri)
    run("qemu-img", "compare", "-f", "raw", "-F", "qcow2", source, folder / "copy.qcow2")
    zeroes = [part for part in json.loads(run("qemu-img", "map", "-f", "raw", "--output=json", uri)) if part["zero"]]
    data = source.read_bytes()
    assert sum(extent["length"] for extent in zeroes) > SIZE / 2
    assert all(data.count(0, e["start"], e["start"] + e["length"]) == e["length"] for e in zeroes)


def test_qemu_io_reads_back_what_it_wrote(served):
    commands = [
        "write -P 1 0 40M",
        "write -f -P 2 511 4099",
        "write -z 1M 64k",
        "write -z -u 2M 1M",
        "discard 8M 1M",
        "aio_write -P 3 41M 1M",
        "aio_flush",
        "read -P 1 0 511",
        "read -P 2 511 4099",
        "read -P 1 4610 1000",
        "read -P 0 1M 64k",
        "read -P 0 2M 1M",
        "read -P 1 9M 31M",
        "read -P 3 41M 1M",
    ]
    output = run("qemu-io", "-f", "raw", "-d", "unmap", *(f"-c{command}" for command in commands), served.uri("v"))
    assert "failed" not in output and output.count("read ") == 7


def test_fio_verifies_four_writers(served):
    options = "ioengine=nbd rw=randwrite bsrange=512-256k iodepth=16 verify=crc32c verify_state_save=0 fsync=64"
    options += f" numjobs=4 size=8m offset_increment=8m group_reporting uri={served.uri('v')} name=writers"
    report = run("fio", "--output-format=json", *(f"--{option}" for option in options.split()))
    job = json.loads(report[report.index("{") :])["jobs"][0]
    assert job["error"] == 0 and job["read"]["io_bytes"] == job["write"]["io_bytes"] > 16 * MIB
    assert served.stat()["groups"]["v"]["write_bytes"] == job["write"]["io_bytes"]


@pytest.mark.parametrize("flags", [0, nbd.HANDSHAKE_FLAG_NO_ZEROES, nbd.HANDSHAKE_FLAG_FIXED_NEWSTYLE])
def test_older_handshakes_and_simple_replies(daemon, folder, flags):
    served = daemon(volume("v", folder / "v.raw", size=SIZE)).start()
    handle = nbd.NBD()
    handle.set_handshake_flags(flags)
    handle.set_request_structured_replies(False)
    handle.connect_uri(served.uri("v"))
    data = random.Random(2).randbytes(32 * MIB)
    handle.pwrite(data, 1)
    assert handle.get_size() == SIZE and handle.pread(len(data), 1) == data


def test_a_read_only_volume_refuses_every_change(serve, source):
    before = source.read_bytes()
    handle = serve(volume("v", source, read_only=True)).connect("v")
    for change in (lambda: handle.pwrite(b"x" * KIB, 0), lambda: handle.trim(MIB, 0), lambda: handle.zero(MIB, 0)):
        with pytest.raises(nbd.Error) as refusal:
            change()
        assert refusal.value.errnum == errno.EPERM
    assert handle.pread(MIB, 0) == before[:MIB] and source.read_bytes() == before


def test_64_connections_see_each_others_writes(served):
    handles = [served.connect("v") for _ in range(64)]
    for number, handle in enumerate(handles):
        handle.pwrite(bytes([number]), number)
    assert all(handle.pread(64, 0) == bytes(range(64)) for handle in handles)
