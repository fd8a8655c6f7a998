"""What is particular to vhost-user-blk: scattered memory, restarts, and VMs that break the rules."""

import contextlib
import json
import os
import random
import signal
import socket
import struct
from pathlib import Path

import pytest

import rig
import virtio
from serving import KIB, MIB, frozen, own_filesystem, run, volume, wait_until
from virtio import INDIRECT, IO_ERROR, NEXT, OK, READ, UNSUPPORTED, WRITABLE, WRITE


@pytest.fixture
def policy(folder):
    """The table of a volume with a socket of the same name."""

    def table(name, path=None, size=16 * MIB, **keys):
        return volume(name, path or folder / f"{name}.raw", size=size, vhost_user=str(folder / name), **keys)

    return table


@pytest.fixture
def attach(folder, cleanup):
    return lambda name, **options: cleanup(contextlib.closing(virtio.Vm(folder / name, **options)))


def send_write(vm, offset, data, queue=0):
    return vm.queues[queue].send(WRITE, offset, [vm.segment(data)])


def read(vm, offset, length, queue=0):
    segments = [vm.segment(b"?" * length)]
    assert vm.queues[queue].run(READ, offset, filled=segments) == OK
    return vm.get(segments)


def hangs_up(client):
    with contextlib.suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


def connections(server, name):
    return server.stat()["volumes"][name]["connections"]


def guest_mappings(server):
    """Each region is mapped twice."""
    return sum(path.read_text().count("lab-guest") for path in server.family.paths("maps")) // 2


@pytest.mark.parametrize("without", [0, virtio.F_EVENT_INDEX], ids=["event-index", "flags"])
def test_segments_of_any_shape_carry_the_right_bytes(serve, policy, attach, folder, without):
    serve(policy("v"))
    vm, chance = attach("v", queues=3, without=without, mib=128), random.Random(1)

    def scatter(data, count, grain):
        cuts = [0, *sorted(grain * chance.randrange(len(data) // grain) for _ in range(count - 1)), len(data)]
        return [vm.segment(data[a:b], chance.randrange(0, 4096, grain)) for a, b in zip(cuts, cuts[1:], strict=False)]

    for count, grain, length in [(1, 1, 512), (7, 1, 9216), (126, 512, MIB), (1024, 4096, 5 * MIB), (1024, 1, 3 * MIB)]:
        data, offset = chance.randbytes(length), 512 * chance.randrange(1000)
        assert vm.queues[1].run(WRITE, offset, scatter(data, count, grain)) == OK
        filled = scatter(bytes(length), count, grain)
        head = vm.queues[2].send(READ, offset, filled=filled)
        assert vm.queues[2].receive() == (head, OK, length + 1)
        assert vm.get(filled) == data == (folder / "v.raw").read_bytes()[offset : offset + length]
    across_regions = [(64 * MIB - 4096, 8192)]
    assert vm.queues[0].run(READ, offset, filled=across_regions) == OK
    assert vm.get(across_regions) == data[:8192]


def test_more_unaligned_requests_than_any_limit_all_finish(daemon, policy, attach):
    daemon(policy("v", size=256 * MIB)).start()
    vm, data = attach("v", size=2048), random.Random(2).randbytes(MIB)
    large, queue = vm.segment(data, skew=1), vm.queues[0]
    for index in range(1500):
        queue.send(WRITE, index % 100 * 2 * MIB, [(large[0], MIB if index < 100 else 512)])
    assert {queue.receive()[1] for _ in range(1500)} == {OK}
    assert all(read(vm, index * 2 * MIB, MIB) == data for index in range(0, 100, 9))


@pytest.mark.parametrize(("kind", "stored"), [("btrfs", b"o"), ("ext4", b"n")])
def test_a_write_is_copied_first_only_where_there_are_checksums(daemon, policy, attach, folder, cleanup, kind, stored):
    mount = cleanup(own_filesystem(folder, kind))
    # On older kernels, a frozen filesystem blocks the thread that submits to a ring.
    server = daemon(policy("v", mount / "v.raw"), driver="threads").start()
    vm = attach("v")
    address, length = vm.segment(b"o" * 4096)
    with frozen(mount):
        vm.queues[0].send(WRITE, 0, [(address, length)])
        wait_until(lambda: [disk["in_flight"] for disk in server.stat()["disks"].values()] == [1])
        vm.memory[address : address + length] = b"n" * length
    assert vm.queues[0].receive()[1] == OK
    assert read(vm, 0, length) == stored * length


def test_a_read_that_names_one_page_twice_passes_the_checksums(daemon, policy, attach, folder, cleanup):
    mount = cleanup(own_filesystem(folder, "btrfs"))
    daemon(policy("v", mount / "v.raw")).start()
    vm, data = attach("v"), random.Random(3).randbytes(64 * KIB)
    queue, page = vm.queues[0], vm.segment(bytes(4096))
    assert queue.run(WRITE, 0, [vm.segment(data)]) == queue.run(virtio.FLUSH) == OK
    assert queue.run(READ, 0, filled=[page] * 16) == OK
    run("btrfs", "device", "stats", "--check", mount)


def test_libblkio_verifies_its_data(serve, policy, folder):
    serve(policy("a") + policy("b", cache="writeback"))
    options = "--rw verify --bs 65536 --iodepth 16 --seconds 0.7".split()
    assert json.loads(run(rig.vhost_load(), folder / "a", folder / "b", *options))["requests"] > 0


def test_serial_numbers_stay_apart_and_odd_requests_are_refused(daemon, policy, attach):
    names = ["db", "customer-1234-database-a", "customer-1234-database-b"]
    daemon("".join(policy(name, size=64 * MIB) for name in names)).start()
    serials = []
    for vm in map(attach, names):
        serial, queue = [vm.segment(b"?" * 20)], vm.queues[0]
        assert queue.run(virtio.GET_ID, filled=serial) == OK
        serials.append(vm.get(serial))
    assert serials[0] == b"db".ljust(20, b"\0") and serials[1].startswith(b"customer-12-") and serials[1] != serials[2]

    sector = vm.segment(b"x" * 512)
    assert attach("db").queues[0].run(WRITE, 0, [(0, 33 * MIB)]) == IO_ERROR
    assert queue.run(99) == UNSUPPORTED
    assert queue.run(virtio.DISCARD, sent=[vm.segment(struct.pack("<QII", 0, 8, 1))]) == UNSUPPORTED
    assert queue.run(virtio.ZERO, sent=[vm.segment(struct.pack("<QII", 2**64 - 1, 8, 0))]) == IO_ERROR
    assert queue.run(WRITE, 0, [(sector[0], 100)]) == IO_ERROR
    assert queue.run(WRITE, 0, filled=[sector]) == queue.run(READ, 0, sent=[sector]) == IO_ERROR
    for outside in (256 * MIB - 511, 1 << 50, 2**64 - 256):
        assert queue.run(WRITE, 0, [sector, (outside, 512)]) == IO_ERROR
    assert read(vm, 0, 1024) == bytes(1024)


def test_a_driver_that_cannot_flush_has_each_write_flushed(daemon, policy, attach, cleanup):
    disk = cleanup(rig.model_disk("size_mib=16"))
    daemon(policy("v", disk)).start()
    for without, flushes in ((0, 0), (virtio.F_FLUSH, 1)):
        vm, before = attach("v", without=without), rig.counters(disk)["flushes"]
        assert vm.queues[0].run(WRITE, 0, [vm.segment(bytes(512))]) == OK
        assert rig.counters(disk)["flushes"] - before == flushes


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_restart_answers_each_request_once_although_later_ones_overtook_it(daemon, policy, attach, folder, ending):
    server = daemon(policy("v") + '[group.v]\nwrite-max = "1iops"\n').start()
    vm = attach("v", queues=2, size=16)
    heads = [{send_write(vm, (8 * queue + n) * MIB, bytes([n + 1]) * 512, queue) for n in range(8)} for queue in (0, 1)]
    # Reads overtake the writes until the ring no longer shows those.
    for _ in range(40):
        head = vm.queues[0].send(READ, 512, filled=[vm.segment(bytes(512))])
        while (answered := vm.queues[0].receive()[0]) != head:
            heads[0].remove(answered)
    assert heads[0]
    getattr(server.process, ending)()
    server.wait()
    server.write_policy(policy("v"))
    server.start()
    vm.connect()
    for queue, waiting in zip(vm.queues, heads, strict=True):
        assert {queue.receive()[:2] for _ in waiting} == {(head, OK) for head in waiting}
        assert queue.stop() == queue.offered == queue.answered
    assert (folder / "v.raw").read_bytes()[::MIB] == bytes(range(1, 9)) * 2


def test_a_running_guest_never_carries_on_with_another_file(daemon, policy, attach, folder):
    server = daemon(policy("v")).start()
    vm = attach("v")
    server.reload(policy("v", folder / "other.raw"))
    assert hangs_up(vm.socket)
    send_write(vm, 0, b"x" * 512)
    vm.connect()
    virtio.await_event(vm.queues[0].error)
    wait_until(lambda: "another file" in server.log())
    server.reload(policy("v"))
    vm.connect()
    assert vm.queues[0].receive()[1] == OK
    assert [(folder / name).read_bytes()[0] for name in ("v.raw", "other.raw")] == [ord("x"), 0]


def test_requests_wait_while_their_region_is_replaced(daemon, policy, attach):
    daemon(policy("v")).start()
    vm, region = attach("v"), bytes(8) + virtio.region(0, 128 * MIB)
    vm.order(virtio.REMOVE_REGION, region)
    send_write(vm, 0, b"x" * 512)
    vm.ask(virtio.GET_FEATURES)
    vm.order(virtio.ADD_REGION, region, [vm.file])
    assert vm.queues[0].receive()[1] == OK


def test_the_config_is_also_where_cloud_hypervisor_looks(daemon, policy, attach):
    daemon(policy("v")).start()
    vm = attach("v")
    assert len({vm.ask(virtio.GET_CONFIG, struct.pack("III60x", offset, 60, 0))[12:] for offset in (0, 256)}) == 1


def test_one_volumes_vms_cannot_take_all_address_space(daemon, policy, attach):
    server = daemon(policy("greedy") + policy("other")).start()
    vm = attach("greedy")
    os.ftruncate(vm.file, 5 << 40)
    vm.order(virtio.ADD_REGION, bytes(8) + virtio.region(16 << 40, 5 << 40, 0), [vm.file])
    vm.post(virtio.ADD_REGION, bytes(8) + virtio.region(32 << 40, 5 << 40, 0), [vm.file])
    assert hangs_up(vm.socket) and read(attach("other"), 0, 512) == bytes(512)
    wait_until(lambda: "8 TiB" in server.log())


def test_a_queue_stops_only_when_its_requests_are_answered_and_resumes(daemon, policy, attach):
    daemon(policy("v") + '[group.v]\nwrite-max = "100iops"\n').start()
    vm = attach("v")
    queue = vm.queues[0]
    for index in range(20):
        send_write(vm, index * 4096, b"x" * 512)
    assert queue.receive()[1] == OK
    base = queue.stop()
    assert base == queue.answered
    send_write(vm, 0, b"y" * 512)
    vm.ask(virtio.GET_FEATURES)
    assert queue.answered == base
    queue.start(base)
    assert {queue.receive()[1] for _ in range(20)} == {OK}


def test_a_reload_grows_adds_and_removes_sockets(daemon, policy, attach, folder):
    server = daemon(policy("grown") + policy("closed")).start()
    grown, closed = attach("grown"), attach("closed")
    ours, theirs = socket.socketpair()
    ours.settimeout(virtio.PATIENCE_SECONDS)
    grown.order(virtio.SET_BACK_CHANNEL, files=[theirs.fileno()])
    server.reload(policy("grown", size=32 * MIB) + volume("closed", folder / "closed.raw") + policy("new"))
    assert ours.recv(12) == struct.pack("III", 2, 1, 0)
    assert grown.size == 32 * MIB and read(grown, 31 * MIB, 512) == read(attach("new"), 0, 512)
    assert hangs_up(closed.socket) and not (folder / "closed").exists()
    assert (folder / "new").stat().st_mode & 0o777 == 0o600
    server.stop()
    assert not (folder / "new").exists()


def test_a_vm_hears_of_growth_that_came_while_its_device_was_stopped(daemon, policy, attach):
    server = daemon(policy("v")).start()
    vm, change = attach("v"), struct.pack("III", 2, 1, 0)
    assert vm.size == 16 * MIB
    ours, theirs = socket.socketpair()
    ours.settimeout(virtio.PATIENCE_SECONDS)
    vm.order(virtio.SET_BACK_CHANNEL, files=[theirs.fileno()])
    base = vm.queues[0].stop()
    server.reload(policy("v", size=32 * MIB))
    # QEMU drops this one.
    assert ours.recv(12) == change
    vm.queues[0].start(base)
    assert ours.recv(12) == change and vm.size == 32 * MIB


def test_a_broken_chain_stops_its_queue_alone_until_it_is_reset(serve, policy, attach):
    server = serve(policy("v"))
    own_table = struct.pack("<QIHH", 4096, 16, INDIRECT, 0)
    chains = {
        "loops": lambda vm: [(0, 16, NEXT, 1), (0, 16, NEXT, 0)],
        "outside its table": lambda vm: [(0, 16, NEXT, 256)],
        "no status byte": lambda vm: [(0, 16, NEXT, 1), (1 << 50, 1, WRITABLE)],
        "table lies outside": lambda vm: [(2**64 - 16, 32, INDIRECT)],
        "nested": lambda vm: [(vm.put(own_table), 16, INDIRECT)],
    }
    for words, chain in chains.items():
        vm = attach("v", queues=2)
        broken = vm.queues[0]
        for index, descriptor in enumerate(chain(vm)):
            broken.describe(index, *descriptor)
        broken.offer(0)
        virtio.await_event(broken.error)
        assert read(vm, 0, 512, queue=1) == bytes(512)
        wait_until(lambda words=words: words in server.log())
        assert broken.stop() == broken.answered == 0
        broken.offered = vm.words[broken.available // 2 + 1] = 0
        broken.start(0)
        assert read(vm, 0, 512) == bytes(512)


def test_bad_and_half_messages_cost_only_their_own_connection(serve, policy, attach, folder):
    server = serve(policy("v"))
    good, slow = attach("v"), virtio.connect(folder / "v")
    request = struct.pack("III", virtio.GET_FEATURES, 1, 0)
    slow.sendall(request[:5])
    messages = [
        (1000, b"", 0),
        (virtio.SET_FEATURES, b"half", 0),
        (virtio.SET_FEATURES, b"\xff" * 8, 0),
        (virtio.GET_FEATURES, bytes(5000), 0),
        (virtio.SET_NUM, struct.pack("II", 0, 3), 0),
        (virtio.SET_NUM, struct.pack("II", 256, 8), 0),
        (virtio.SET_KICK, struct.pack("Q", 5), 1),
        (virtio.SET_MEM_TABLE, struct.pack("Q", 2**32 - 1), 1),
        (virtio.ADD_REGION, bytes(8) + virtio.region(4096, 4096), 1),
        (virtio.ADD_REGION, bytes(8) + virtio.region(1 << 32, 1 << 32, 0), 1),
        (virtio.REMOVE_REGION, bytes(8) + virtio.region(0, 4096), 0),
        (virtio.SET_INFLIGHT, struct.pack("QQHH4x", 1, 2**63, 1, 8), 1),
    ]
    for code, payload, files in messages:
        vm = attach("v")
        vm.post(code, payload, [vm.file] * files)
        assert hangs_up(vm.socket), code
        assert read(good, 0, 512) == bytes(512)
    slow.sendall(request[5:])
    assert len(slow.recv(100)) == 20
    wait_until(lambda: guest_mappings(server) == 2)


def test_a_vm_that_takes_its_memory_away_or_jams_its_interrupts_harms_nobody(serve, policy, attach):
    server = serve(policy("v"))
    good, jammed, shrinking = attach("v"), attach("v"), attach("v")
    os.eventfd_read(jammed.queues[0].call)
    os.eventfd_write(jammed.queues[0].call, 2**64 - 2)
    send_write(jammed, 0, b"x" * 512)
    wait_until(lambda: jammed.queues[0].answered == 1)
    os.ftruncate(shrinking.file, 0)
    os.eventfd_write(shrinking.queues[0].kick, 1)
    assert hangs_up(shrinking.socket)
    assert read(good, 0, 512) == b"x" * 512
    wait_until(lambda: "cut short" in server.log())


def add_region(vm, data):
    """Returns the file of a new region, at the guest's address 4 GiB."""
    file = os.memfd_create("doomed")
    os.write(file, data)
    vm.order(virtio.ADD_REGION, bytes(8) + virtio.region(1 << 32, len(data), 0), [file])
    return open(file, "wb")


@pytest.mark.parametrize(("cache", "skew"), [("direct", 0), ("direct", 1), ("writeback", 0)])
def test_writes_from_memory_that_has_vanished_store_nothing(serve, policy, attach, folder, cache, skew):
    (folder / "v.raw").write_bytes(b"o" * MIB)
    server = serve(policy("v", size=MIB, cache=cache))
    vm = attach("v")
    with add_region(vm, b"n" * 8192) as region:
        region.truncate(0)
    queue = vm.queues[0]
    base = queue.stop()
    # The first finds the memory gone, and the others come before the connection closes.
    queue.send(WRITE, 0, [((1 << 32) + 1, 4096)])
    for index in range(1, 8):
        queue.send(WRITE, index * 8192, [((1 << 32) + skew, 4096)])
    with contextlib.suppress(ConnectionError):
        queue.start(base)
    assert hangs_up(vm.socket)
    server.stop()
    assert (folder / "v.raw").read_bytes() == b"o" * MIB


def test_a_header_that_has_half_vanished_writes_nowhere(daemon, policy, attach, folder):
    server = daemon(policy("v", cache="writeback")).start()
    vm = attach("v")
    with add_region(vm, struct.pack("<Q", 8).ljust(4096)) as region:
        region.truncate(0)
    parts = [(vm.put(struct.pack("<II", WRITE, 0)), 8), (1 << 32, 8), vm.segment(b"n" * 512)]
    for index, part in enumerate(parts):
        vm.queues[0].describe(index, *part, NEXT, index + 1)
    vm.queues[0].describe(3, vm.put(b"?"), 1, WRITABLE)
    vm.queues[0].offer(0)
    assert hangs_up(vm.socket)
    server.stop()
    assert not any((folder / "v.raw").read_bytes()[:8192])


def test_only_eventfds_and_shared_memory_are_taken(daemon, policy, attach, folder, cleanup):
    server = daemon(policy("v")).start()
    file = cleanup(open(cleanup(rig.model_disk("size_mib=16")), "r+b")).fileno()
    for code, payload, words in [
        (virtio.SET_CALL, bytes(8), "need an eventfd"),
        (virtio.SET_KICK, bytes(8), "need an eventfd"),
        (virtio.SET_ERR, bytes(8), "need an eventfd"),
        (virtio.SET_BACK_CHANNEL, b"", "not a Unix socket"),
        (virtio.ADD_REGION, bytes(8) + virtio.region(1 << 32, 4096, 0), "memory-backend-memfd"),
        (virtio.SET_INFLIGHT, struct.pack("QQHH4x", 4096, 0, 1, 8), "memory-backend-memfd"),
    ]:
        vm, before = attach("v"), server.log().count(words)
        vm.post(code, payload, [file])
        assert hangs_up(vm.socket) and server.log().count(words) == before + 1


@pytest.mark.parametrize("is_read", [True, False], ids=["passed", "left-in-the-socket"])
def test_a_descriptor_that_does_not_close_holds_up_nobody(daemon, policy, attach, cleanup, is_read):
    server = daemon(policy("v")).start()
    good, bad = attach("v"), attach("v")
    deaf = cleanup(socket.create_server(("127.0.0.1", 0)))
    lingering = socket.create_connection(deaf.getsockname())
    lingering.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
    lingering.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            lingering.send(bytes(MIB))
    # The daemon must be the last to have it.
    [worker] = server.family.children("worker")
    os.kill(worker, signal.SIGSTOP)
    wait_until(lambda: all("(stopped)" in it.read_text() for it in Path(f"/proc/{worker}").glob("task/*/status")))
    if not is_read:
        bad.post(1000)
    bad.post(virtio.SET_CALL, bytes(8), [lingering.fileno()])
    lingering.close()
    os.kill(worker, signal.SIGCONT)
    assert hangs_up(bad.socket)
    assert read(good, 0, 512) == read(attach("v"), 0, 512) == bytes(512)


def test_a_vanished_vms_memory_stays_until_the_disk_lets_go_and_its_queued_writes_never_land(
    serve, policy, attach, folder, cleanup
):
    disk = cleanup(rig.model_disk("size_mib=16"))
    server = serve(policy("v", disk) + policy("other") + '[group.v]\nwrite-max = "1iops"\n')
    old, other = virtio.Vm(folder / "v"), attach("other")
    rig.set_fault(disk, "stall")
    try:
        for index in range(100):
            send_write(old, index * 8 * KIB, b"o" * 4096)
        for _ in range(8):
            old.ask(virtio.GET_FEATURES)
        old.close()
        assert read(other, 0, 512) == bytes(512)
        new = attach("v")
        server.ask("set", "v", "write-max=unlimited")
        send_write(new, 0, b"n" * 4096)
        assert (guest_mappings(server), connections(server, "v")) == (6, 2)
    finally:
        rig.set_fault(disk, "none")
    assert new.queues[0].receive()[1] == OK
    wait_until(lambda: (guest_mappings(server), connections(server, "v")) == (4, 1))
    assert read(new, 0, 4096) == b"n" * 4096 and read(new, 99 * 8 * KIB, 4096) == bytes(4096)
    assert old.queues[0].answered == 0


def test_a_removed_region_stays_mapped_for_the_request_that_uses_it(daemon, policy, attach):
    server = daemon(policy("v") + '[group.v]\nwrite-max = "1iops"\n').start()
    vm = attach("v")
    queue, added = vm.queues[0], bytes(8) + virtio.region(1 << 32, 4096, vm.put(b"z" * 4096, 4096))
    vm.order(virtio.ADD_REGION, added, [vm.file])
    for index in range(30):
        queue.send(WRITE, index * 8192, [(1 << 32, 4096)])
    vm.ask(virtio.GET_FEATURES)
    assert queue.receive()[1] == OK
    vm.order(virtio.REMOVE_REGION, added)
    server.ask("set", "v", "write-max=unlimited")
    assert {queue.receive()[1] for _ in range(29)} == {OK}
    assert read(vm, 29 * 8192, 4096) == b"z" * 4096
    assert queue.run(WRITE, 0, [(1 << 32, 4096)]) == IO_ERROR
    wait_until(lambda: guest_mappings(server) == 2)


def test_a_volume_takes_64_vms_and_another_once_one_has_left(daemon, policy, attach, folder):
    server = daemon(policy("v")).start()
    vms = [attach("v", mib=1) for _ in range(64)]
    assert hangs_up(virtio.connect(folder / "v"))
    assert all(read(vm, 0, 512) == bytes(512) for vm in vms)
    vms[0].socket.close()
    wait_until(lambda: connections(server, "v") == 63)
    assert read(attach("v"), 0, 512) == bytes(512)
