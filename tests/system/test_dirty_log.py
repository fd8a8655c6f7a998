"""What a migration needs of vhost-user-blk: a log of the pages that change, and queues that stop promptly."""

import contextlib
import os
import struct

import pytest

import rig
import virtio
from serving import MIB, volume, wait_until
from test_vhost_user import hangs_up, read, send_write
from virtio import IO_ERROR, OK, PAGE, READ

GUEST_MIB = 8
PAGES = GUEST_MIB * MIB // PAGE
CONTENTS = b"d" * MIB
# One request passes, and the next one waits for longer than any test.
TIGHT = "1kB/s"
LARGE = 64 * 1024


@pytest.fixture
def policy(folder):
    (folder / "v.raw").write_bytes(CONTENTS)
    return lambda path=folder / "v.raw", **keys: volume("v", path, size=16 * MIB, vhost_user=str(folder / "v"), **keys)


@pytest.fixture
def attach(folder, cleanup):
    return lambda mib=GUEST_MIB, **options: cleanup(contextlib.closing(virtio.Vm(folder / "v", mib=mib, **options)))


@pytest.fixture
def new_log(cleanup):
    def send(vm, length=None):
        log = cleanup(contextlib.closing(virtio.DirtyLog(length or len(vm.memory) // PAGE // 8)))
        log.send(vm)
        return log

    return send


def pages(*segments):
    return {page for start, length in segments for page in range(start // PAGE, (start + length - 1) // PAGE + 1)}


def settle(vm):
    """The server has then looked at all that was sent before."""
    for _ in range(2):
        vm.ask(virtio.GET_FEATURES)


def send_held_reads(server, vm, count):
    """Returns the memory of those that the cap holds."""
    server.ask("set", "v", f"read-max={TIGHT}")
    vm.queues[0].send(READ, 0, filled=[vm.segment(bytes(LARGE))])
    segments = [vm.segment(bytes(LARGE)) for _ in range(count)]
    for segment in segments:
        vm.queues[0].send(READ, 0, filled=[segment])
    settle(vm)
    return segments


@pytest.mark.parametrize(("cache", "without"), [("direct", 0), ("writeback", virtio.F_EVENT_INDEX)])
def test_the_marked_pages_are_those_that_changed(serve, policy, attach, new_log, cache, without):
    serve(policy(cache=cache))
    # The used ring takes three pages.
    vm = attach(size=1024, without=without)
    queue, log, notifier = vm.queues[0], new_log(vm), os.eventfd(0)
    vm.order(virtio.SET_LOG_NOTIFIER, files=[notifier])
    for _ in range(600):
        assert queue.run(READ) == OK
    assert not log.take()
    vm.switch_logging(True)
    queue.enable(False)
    across_regions = (GUEST_MIB * MIB // 2 - PAGE, 2 * PAGE)
    for kind, offset, sent, filled in [
        (virtio.WRITE, 0, [vm.segment(b"w" * 3 * PAGE)], []),
        (READ, 0, [], [vm.segment(bytes(3 * PAGE)), across_regions]),
        (READ, 512, [], [vm.segment(bytes(PAGE), skew=1), vm.segment(bytes(512), skew=PAGE - 1)]),
        (virtio.GET_ID, 0, [], [vm.segment(b"?" * 20, skew=PAGE - 10)]),
        (READ, 32 * MIB, [], [vm.segment(bytes(PAGE))]),
        (virtio.FLUSH, 0, [], []),
    ]:
        # Each status byte has a page to itself.
        vm.allocate(0)
        queue.send(kind, offset, sent, filled)
    before = vm.memory[:]
    queue.enable(True)
    wait_until(lambda: queue.answered == queue.offered)
    queue.stop()
    changed = {n for n in range(PAGES) if before[n * PAGE : (n + 1) * PAGE] != vm.memory[n * PAGE : (n + 1) * PAGE]}
    assert log.take() == changed and pages(across_regions, (queue.used, 2 * PAGE)) < changed
    virtio.await_event(notifier)
    os.close(notifier)

    vm.switch_logging(False)
    queue.start(queue.answered)
    assert sorted(queue.receive()[1] for _ in range(6)) == [OK] * 5 + [IO_ERROR]
    assert read(vm, 0, 512) == b"w" * 512 and not log.take()


@pytest.mark.parametrize("restarts", [False, True], ids=["alone", "with-a-restart"])
def test_requests_from_before_the_migration_are_marked_in_the_newest_log(daemon, policy, attach, new_log, restarts):
    server = daemon(policy()).start()
    vm = attach()
    held, old = send_held_reads(server, vm, 4), new_log(vm)
    vm.switch_logging(True)
    log = new_log(vm)
    old.take()
    if restarts:
        server.ask("restart")
    server.ask("set", "v", "read-max=unlimited")
    statuses = [(address, 1) for address in vm.queues[0].statuses.values()]
    assert {vm.queues[0].receive()[1] for _ in range(5)} == {OK}
    settle(vm)
    marked = log.take()
    assert pages(*held[1:], *statuses[2:], (vm.queues[0].used, 4)) <= marked <= pages((0, vm.top))
    assert not old.take()


@pytest.mark.parametrize("event", ["kill", "pause", "pause-and-restart"])
def test_a_start_in_mid_migration_marks_all_memory(daemon, policy, attach, new_log, event):
    server = daemon(policy()).start()
    # More than is marked in one turn.
    vm = attach(mib=1024)
    new_log(vm)
    vm.switch_logging(True)
    if event == "kill":
        server.process.kill()
        server.wait()
        server.start()
        vm.connect()
    else:
        vm.queues[0].start(vm.queues[0].stop())
    if event == "pause-and-restart":
        server.ask("restart")
    log = new_log(vm)
    vm.queues[0].stop()
    assert log.bits[:] == b"\xff" * len(log.bits)
    assert not new_log(vm).take()


def test_a_bad_log_costs_only_its_own_connection(daemon, policy, attach, new_log, cleanup):
    server = daemon(policy()).start()
    good, length = attach(), PAGES // 8
    on_a_disk = cleanup(open(cleanup(rig.model_disk("size_mib=16")), "r+b")).fileno()
    for numbers, file in [
        ((length - 1, 0), "memory"),
        ((0, 0), "memory"),
        ((2**64 - 1, 1), "memory"),
        ((length, 2**63), "memory"),
        ((length,), "memory"),
        ((length, 0), on_a_disk),
        ((length, 0), None),
    ]:
        vm = attach()
        files = {"memory": [vm.file], None: []}.get(file, [file])
        vm.post(virtio.SET_LOG, struct.pack(f"{len(numbers)}Q", *numbers), files)
        assert hangs_up(vm.socket), numbers
    assert "dirty log is too small" in server.log()

    vm = attach()
    log = new_log(vm)
    vm.switch_logging(True)
    vm.order(virtio.ADD_REGION, bytes(8) + virtio.region(1 << 40, PAGE, vm.allocate(PAGE)), [vm.file])
    for logged_at in (GUEST_MIB * MIB - 1, 2**64 - 1):
        vm.queues[0].send_addresses(logged_at)
        assert vm.queues[0].run(READ, 0, filled=[(1 << 40, PAGE)]) == OK
    os.ftruncate(log.file, 0)
    send_write(vm, MIB, bytes(512))
    assert hangs_up(vm.socket) and "cut short" in server.log()
    assert read(good, 0, 512) == CONTENTS[:512]


@pytest.mark.parametrize("then", ["nothing", "kill"])
def test_a_queue_stops_under_a_tight_cap_and_another_vm_answers_the_rest(daemon, policy, attach, then):
    server = daemon(policy()).start()
    source, destination = attach(), attach()
    destination.queues[0].stop()
    held = send_held_reads(server, source, 100)
    if then == "kill":
        server.process.kill()
        server.wait()
        server.write_policy(policy() + f'[group.v]\nread-max = "{TIGHT}"\n')
        server.start()
        source.connect()
    source.queues[0].enable(False)
    base = source.queues[0].stop()
    assert base == source.queues[0].answered < 100
    server.ask("set", "v", "read-max=unlimited")
    # The destination has the memory, and a record of requests in flight that is blank.
    destination.memory[:], queue = source.memory[:], destination.queues[0]
    queue.statuses = source.queues[0].statuses
    os.close(destination.inflight[1][0])
    destination.inflight = None
    destination.connect()
    assert {queue.receive()[1] for _ in range(101)} == {OK} and queue.stop() == queue.answered == 101
    assert destination.get(held) == CONTENTS[:LARGE] * 100
    assert source.queues[0].answered == base


@pytest.mark.parametrize("then", ["nothing", "restart"])
def test_requests_that_were_overtaken_are_answered_before_their_queue_stops(daemon, policy, attach, folder, then):
    server = daemon(policy()).start()
    vm = attach()
    queue = vm.queues[0]
    send_held_reads(server, vm, 3)
    overtaker = send_write(vm, MIB, b"x" * 512)
    while queue.receive()[0] != overtaker:
        pass
    for _ in range(5):
        queue.send(READ, 0, filled=[vm.segment(bytes(LARGE))])
    settle(vm)
    vm.post(virtio.GET_BASE, bytes(8))
    if then == "restart":
        server.ask("restart")
    server.ask("set", "v", "read-max=unlimited")
    base = struct.unpack("5I", vm.socket.recv(20))[4]
    assert base == queue.answered == 5
    queue.start(base)
    assert {queue.receive()[1] for _ in list(queue.statuses)} == {OK} and queue.stop() == queue.answered == 10
