"""qcow2 volumes from their creation to their kills. `KILLS=100` kills more often."""

import contextlib
import itertools
import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbd
import pytest

import images
import killing
import mirror
import queues
import rig
import wire
from libnbd_queue import Libnbd
from mirror import Mirror
from serving import KIB, MIB, own_filesystem, run, volume, wait_until

CACHES = ["direct", "writeback"]
CLUSTER = 64 * KIB
KILLS = int(os.environ.get("KILLS", 4))


def noise(path, size):
    path.write_bytes(data := random.Random(size).randbytes(size))
    return data


def info(image):
    return json.loads(images.qemu_img("info", "--output=json", image))


def test_a_missing_image_is_created_as_qemu_would(daemon, folder):
    image, size = folder / "v.qcow2", 3 << 40
    server = daemon(volume("v", image, format="qcow2", size=size))
    server.check()
    assert not image.exists()
    with server.start():
        handle = server.connect("v")
        handle.pwrite(b"last", size - 4)
        assert (handle.get_size(), handle.pread(8, size - 8)) == (size, b"\0\0\0\0last")
    found = info(image)
    assert (found["format"], found["virtual-size"], found["format-specific"]["data"]["compat"]) == (
        "qcow2",
        size,
        "1.1",
    )
    assert image.stat().st_mode & 0o777 == 0o600 and found["actual-size"] < 4 * MIB
    assert images.damage(image) == images.SOUND
    run("qemu-io", "-f", "qcow2", "-c", f"read -P {ord('t')} {size - 1} 1", image)


@pytest.mark.parametrize(
    ("options", "cache"),
    [("cluster_size=512", "direct"), ("cluster_size=512,compat=v2", "writeback"), ("cluster_size=64k", "writeback")],
)
def test_growth_keeps_the_data_and_the_clients(daemon, folder, options, cache):
    def policy(size):
        return volume("v", image, format="qcow2", size=size, cache=cache)

    image, size = images.create(folder / "v.qcow2", MIB + 512, options, base="base.raw"), MIB + 512
    model = bytearray(noise(folder / "base.raw", size))
    server = daemon(policy(size)).start()
    first = server.connect("v")
    # With small clusters, the top table has to move each time.
    for larger in (5 * MIB, 20 * MIB):
        server.reload(policy(larger))
        model += bytes(larger - len(model))
        for handle, offset in ((first, larger // MIB), (server.connect("v"), larger - 3)):
            handle.pwrite(b"new", offset)
            model[offset : offset + 3] = b"new"
    server.stop()
    server.write_policy(policy(24 * MIB))
    with server.start():
        assert server.connect("v").pread(24 * MIB, 0) == model + bytes(4 * MIB)
    assert images.damage(image) == images.SOUND and images.contents(image) == model + bytes(4 * MIB)


@pytest.mark.parametrize("options", ["compat=v2", "compat=v3"])
def test_growth_does_not_uncover_the_rest_of_a_longer_base(daemon, folder, options):
    data = noise(folder / "base.raw", 2 * MIB)
    image = images.create(folder / "v.qcow2", MIB + 512, options, base="base.raw")
    with daemon(volume("v", image, format="qcow2", size=3 * MIB)).start() as server:
        assert server.connect("v").pread(3 * MIB, 0) == data[: MIB + 512].ljust(3 * MIB, b"\0")
    assert images.contents(image) == data[: MIB + 512].ljust(3 * MIB, b"\0")


def data_clusters(server):
    """The numbers of those that block status does not call zeroes."""
    extents = json.loads(run("nbdinfo", "--map", "--json", server.uri("v")))
    spans = [(it["offset"], it["offset"] + it["length"]) for it in extents if not it["type"] & nbd.STATE_ZERO]
    return sorted({at // CLUSTER for start, end in spans for at in range(start, end, 512)})


@pytest.mark.parametrize("cache", CACHES)
def test_block_status_sees_through_the_chain(daemon, folder, cache):
    def change(image, **clusters):
        words = {"written": "write", "compressed": "write -c", "zeroed": "write -z"}
        commands = [f"-c{words[how]} {at * CLUSTER} {CLUSTER}" for how, some in clusters.items() for at in some]
        run("qemu-io", "-f", "qcow2", *commands, image)

    change(images.create(folder / "base.qcow2", 8 * MIB), written=[1, 2, 3, 4], compressed=[6], zeroed=[8])
    image = images.create(folder / "v.qcow2", 2 << 30, base="base.qcow2")
    change(image, written=[10, 11, 20_000], compressed=[12], zeroed=[2])
    server = daemon(volume("v", image, format="qcow2", cache=cache)).start()
    assert data_clusters(server) == [1, 3, 4, 6, 10, 11, 12, 20_000]
    handle = server.connect("v")
    handle.trim(CLUSTER, 3 * CLUSTER)
    handle.trim(CLUSTER, 10 * CLUSTER)
    handle.zero(CLUSTER, 6 * CLUSTER)
    handle.pwrite(b"x", 30_000 * CLUSTER)
    assert 30_000 in data_clusters(server)
    handle.flush()
    assert data_clusters(server) == [1, 4, 11, 12, 20_000, 30_000]


def test_a_base_on_another_disk_is_counted_and_capped_there(daemon, folder, cleanup):
    base, cap = cleanup(rig.model_disk("size_mib=8 slow=0.01")), 2_000_000
    with open(base, "r+b") as file:
        file.write(data := random.Random(1).randbytes(MIB))
    image = images.create(folder / "v.qcow2", 8 * MIB, base=base)
    policy = f'backing-folders = ["{base.parent}"]\n[group.v]\nread-max = "{cap}B/s"\n'
    server = daemon(policy + volume("v", image, format="qcow2")).start()
    handle, before, began = server.connect("v"), rig.counters(base), time.monotonic()
    assert b"".join(handle.pread(CLUSTER, at) for at in range(0, MIB, CLUSTER)) == data
    assert time.monotonic() - began > 0.7 * MIB / cap
    handle.pwrite(b"x" * 4096, 0)
    assert handle.pread(CLUSTER, 0) == b"x" * 4096 + data[4096:CLUSTER]
    state, after = server.stat(), rig.counters(base)
    [other] = set(state["disks"]) - {state["volumes"]["v"]["disk"]}
    there = state["groups"]["v"]["disks"][other]
    assert MIB < there["disk_read_bytes"] == after["read_bytes"] - before["read_bytes"] and there["throttled_requests"]
    assert there["disk_write_bytes"] == 0 and after["written_bytes"] == before["written_bytes"]


@pytest.fixture(params=["device-512", "device-4096", "ext4-4096", "btrfs", "ramfs", "fuse"])
def place(request, folder, cleanup):
    """A file or device to hold an image. One of a fixed length has old data in it."""
    kind, _, sector = request.param.partition("-")
    if kind in ("device", "ext4"):
        (folder / "disk").write_bytes(b"\xee" * 16 * MIB)
        device = cleanup(rig.loop_device(folder / "disk", "--sector-size", sector))
        if kind == "device":
            return device
        run("mkfs.ext4", "-q", "-b", "4096", device)
        return cleanup(rig.mounted(device)) / "image"
    if kind == "fuse":
        with open(cleanup(rig.model_disk("size_mib=16 slow=0.01")), "r+b") as file:
            file.write(b"\xee" * 16 * MIB)
        return Path(file.name)
    return cleanup(own_filesystem(folder, kind) if kind == "btrfs" else rig.mounted(kind, "-t", kind)) / "image"


@pytest.mark.parametrize("cluster", [512, CLUSTER])
def test_an_image_is_right_on_any_storage(daemon, folder, place, cluster):
    model = Mirror(noise(folder / "base.raw", MIB).ljust(2 * MIB, b"\0"), cluster)
    made = images.create(folder / "made", 2 * MIB, f"cluster_size={cluster}", base=folder / "base.raw").read_bytes()
    with open(place, "r+b" if place.exists() else "wb") as file:
        file.write(made + bytes(-len(made) % cluster))
    script = itertools.islice(mirror.requests(random.Random(1), 2 * MIB, [1, 512, cluster], 128 * KIB), 150)
    with daemon(f'backing-folders = ["{folder}"]\n' + volume("v", place, format="qcow2")).start() as server:
        with contextlib.closing(Libnbd(server, "v")) as queue:
            model.play(queue, [*script, queues.Request(wire.READ, 0, 2 * MIB)])
    assert images.damage(place) == images.SOUND and images.contents(place) == model.data


def test_an_image_that_ends_within_a_cluster_grows(daemon, folder):
    data = noise(folder / "source", CLUSTER + 1024)
    image = images.from_raw(folder / "source", folder / "v.qcow2")
    os.truncate(image, image.stat().st_size // CLUSTER * CLUSTER - CLUSTER + 1024)
    assert images.contents(image) == data
    with daemon(volume("v", image, format="qcow2", size=MIB)).start() as server:
        assert server.connect("v").pread(MIB, 0) == data.ljust(MIB, b"\0")
    assert images.damage(image) == images.SOUND and images.contents(image) == data.ljust(MIB, b"\0")


def test_a_base_is_locked_against_writers_only(daemon, folder):
    base = images.create(folder / "base.qcow2", MIB)
    image, sibling = (images.create(folder / name, MIB, base=base.name) for name in ("v.qcow2", "sibling.qcow2"))
    daemon(volume("v", image, format="qcow2")).start()
    run("qemu-io", "-f", "qcow2", "-c", "write 0 512", sibling)
    for locked in (base, image):
        assert "lock" in run("qemu-io", "-f", "qcow2", "-c", "write 0 512", locked, check=False).stderr


def test_a_full_disk_fails_an_allocation_and_damages_nothing(daemon, folder, cleanup):
    small = cleanup(rig.mounted("small", "-t", "tmpfs", "-o", "size=2m"))
    (small / "ballast").write_bytes(bytes(MIB))
    image, data = images.create(small / "v.qcow2", 8 * MIB, "cluster_size=4k"), b""
    with daemon(volume("v", image, format="qcow2")).start() as server:
        handle = server.connect("v")
        with pytest.raises(nbd.Error, match="No space left"):
            while True:
                handle.pwrite(block := os.urandom(12 * KIB), len(data))
                data += block
        (small / "ballast").unlink()
        handle.pwrite(block, len(data))
        handle.flush()
    assert images.damage(image).errors == 0 and images.contents(image) == (data + block).ljust(8 * MIB, b"\0")


@pytest.mark.parametrize("fault", ["read", "write", "flush"])
def test_service_goes_on_after_the_disk_has_failed_an_allocation(daemon, folder, cleanup, fault):
    disk, data = cleanup(rig.model_disk("size_mib=16 slow=0.01")), noise(folder / "source", MIB)
    os.truncate(folder / "source", 4 * MIB)
    with open(disk, "r+b") as file:
        file.write(images.from_raw(folder / "source", folder / "made", "-o", "cluster_size=4k").read_bytes())
    server = daemon(volume("v", disk, format="qcow2")).start()
    handle = server.connect("v")
    rig.set_fault(disk, fault)
    with pytest.raises(nbd.Error):
        handle.pwrite(b"lost", 3 * MIB)
        handle.flush()
    rig.set_fault(disk, "none")
    handle.pwrite(b"kept", 3 * MIB)
    expected = data.ljust(3 * MIB, b"\0") + b"kept".ljust(MIB, b"\0")
    assert handle.pread(4 * MIB, 0) == expected
    server.process.terminate()
    server.wait()
    assert images.damage(disk).errors == 0 and images.contents(disk) == expected


@pytest.mark.parametrize("cache", CACHES)
def test_clients_that_hang_up_under_allocating_writes_damage_nothing(daemon, folder, cache):
    base, chance = noise(folder / "base.raw", 4 * MIB), random.Random(1)
    image = images.create(folder / "v.qcow2", len(base), "cluster_size=4k", base="base.raw")
    model, script = Mirror(base, 4 * KIB), mirror.requests(chance, len(base), [512], 256 * KIB)
    with daemon(volume("v", image, format="qcow2", cache=cache)).start() as server:
        for _ in range(12):
            with contextlib.closing(queues.Nbd(server.socket, "v")) as queue:
                for request in script:
                    if len(queue.out) == queues.DEPTH:
                        break
                    if not any(mirror.overlap(request, out) for out in queue.out.values()):
                        queue.send(request)
                model.receive(queue)
            wait_until(lambda: not server.stat()["volumes"]["v"]["connections"])
            found = server.connect("v").pread(len(base), 0)
            assert model.explains(found, queue.out.values())
            model = Mirror(found, 4 * KIB)
    assert images.damage(image).errors == 0 and images.contents(image) == model.data


def test_a_silent_base_holds_up_only_its_own_reads(daemon, folder, cleanup):
    base = cleanup(rig.model_disk("size_mib=8 slow=0.01"))
    policy = f'backing-folders = ["{base.parent}"]\n' + volume("plain", folder / "plain", size=MIB)
    server = daemon(policy + volume("v", images.create(folder / "v", 8 * MIB, base=base), format="qcow2")).start()
    handle, plain = server.connect("v"), server.connect("plain")
    server.ask("restart")
    rig.set_fault(base, "stall")
    cleanup(contextlib.ExitStack()).callback(rig.set_fault, base, "none")
    waiting = [handle.aio_pread(nbd.Buffer(512), 0), handle.aio_pwrite(b"x", MIB)]
    for client in (plain, handle):
        client.pwrite(b"y" * CLUSTER, 2 * CLUSTER, nbd.CMD_FLAG_FUA)
        assert client.pread(1, 2 * CLUSTER) == b"y"
    assert not any(map(handle.aio_command_completed, waiting))
    rig.set_fault(base, "none")
    for cookie in waiting:
        while not handle.aio_command_completed(cookie):
            handle.poll(-1)


@pytest.mark.parametrize("cache", CACHES)
def test_a_kill_loses_no_answered_write_and_damages_no_table(folder, cache):
    assert killing.survive(folder, cache, KILLS, per_image=2).unanswered


@pytest.mark.parametrize("cache", CACHES)
def test_a_restart_under_allocating_writes_loses_and_leaks_nothing(daemon, folder, cache):
    def load(name, queue):
        script = mirror.requests(random.Random(name), len(base), [512, 4096], 64 * KIB)
        with contextlib.closing(queue):
            models[name].play(queue, itertools.takewhile(lambda _: not done.is_set(), script))

    def await_progress():
        goals = [len(model.history) + 30 for model in models.values()]
        for work, model, goal in zip(loads, models.values(), goals, strict=True):
            wait_until(lambda: work.done() or len(model.history) > goal)  # noqa: B023

    base, clusters, done = noise(folder / "base.raw", 24 * MIB), {"nbd": 512, "vm": CLUSTER}, threading.Event()
    for name, cluster in clusters.items():
        images.create(folder / name, len(base), f"cluster_size={cluster}", base="base.raw")
    models = {name: Mirror(base, cluster) for name, cluster in clusters.items()}
    policy = volume("nbd", folder / "nbd", format="qcow2", cache=cache)
    policy += volume("vm", folder / "vm", format="qcow2", cache=cache, vhost_user=str(folder / "socket"))
    with daemon(policy).start() as server, ThreadPoolExecutor() as threads:
        clients = {"nbd": Libnbd(server, "nbd"), "vm": queues.Vhost(folder / "socket")}
        loads = [threads.submit(load, *client) for client in clients.items()]
        try:
            for _ in range(3):
                await_progress()
                server.ask("restart")
            await_progress()
        finally:
            done.set()
        for work in loads:
            work.result()
    for name, model in models.items():
        assert images.damage(folder / name) == images.SOUND and images.contents(folder / name) == model.data


@pytest.mark.parametrize("command", [wire.READ, wire.WRITE])
def test_a_request_that_waits_for_a_table_is_not_overtaken_without_end(daemon, folder, command):
    image, tables = images.with_empty_tables(folder / "v.qcow2", 4 * KIB, 400), range(0, 800 * MIB, 2 * MIB)
    server = daemon(volume("v", image, format="qcow2")).start()
    with contextlib.closing(queues.Nbd(server.socket, "v")) as queue:
        for offset in tables:
            queue.send(queues.Request(command, offset, 512, b"x" * 512 if command == wire.WRITE else b""))
            if len(queue.out) == 16:
                assert not queue.receive().failed
                assert queue.cookies - min(queue.out) < 200
