"""A VM's side of vhost-user-blk, written from the specifications. It sends whatever it is told to."""

import mmap
import os
import select
import socket
import struct
from collections.abc import Sequence
from pathlib import Path

GET_FEATURES, SET_FEATURES, SET_MEM_TABLE, SET_LOG, SET_LOG_NOTIFIER = 1, 2, 5, 6, 7
SET_NUM, SET_ADDR, SET_BASE, GET_BASE, SET_KICK, SET_CALL, SET_ERR = range(8, 15)
GET_PROTOCOL, SET_PROTOCOL, SET_ENABLE, SET_BACK_CHANNEL, GET_CONFIG = 15, 16, 18, 21, 24
GET_INFLIGHT, SET_INFLIGHT, ADD_REGION, REMOVE_REGION = 31, 32, 37, 38
F_READ_ONLY, F_FLUSH, F_LOG, F_EVENT_INDEX = 1 << 5, 1 << 9, 1 << 26, 1 << 29
NEXT, WRITABLE, INDIRECT = 1, 2, 4
READ, WRITE, FLUSH, GET_ID, DISCARD, ZERO = 0, 1, 4, 8, 11, 13
OK, IO_ERROR, UNSUPPORTED, UNANSWERED = 0, 1, 2, 0xFF

PATIENCE_SECONDS = 30
PAGE = 4096
# The VM's process sees the guest's address 0 here.
PROCESS = 1 << 40

Segment = tuple[int, int]  # a guest address and a length


class Queue:
    """A split virtqueue. Each request has one descriptor of it, which names an indirect table."""

    def __init__(self, vm: "Vm", index: int, size: int) -> None:
        self.vm, self.index, self.size = vm, index, size
        self.table, self.available, self.used = (vm.allocate(n) for n in (16 * size, 6 + 2 * size, 6 + 8 * size))
        self.kick, self.call, self.error = (os.eventfd(0) for _ in range(3))
        self.offered = self.seen = 0
        self.free = list(reversed(range(size)))
        self.statuses: dict[int, int] = {}

    def start(self, base: int) -> None:
        self.vm.order(SET_NUM, struct.pack("II", self.index, self.size))
        self.vm.order(SET_BASE, struct.pack("II", self.index, base))
        self.send_addresses(self.used)
        for code, file in ((SET_ERR, self.error), (SET_KICK, self.kick), (SET_CALL, self.call)):
            self.vm.order(code, struct.pack("Q", self.index), [file])
        self.enable(True)

    def send_addresses(self, logged_at: int) -> None:
        rings = (PROCESS + address for address in (self.table, self.used, self.available))
        self.vm.order(SET_ADDR, struct.pack("II4Q", self.index, bool(self.vm.features & F_LOG), *rings, logged_at))

    def enable(self, is_on: bool) -> None:
        self.vm.order(SET_ENABLE, struct.pack("II", self.index, is_on))

    def stop(self) -> int:
        return int(struct.unpack("II", self.vm.ask(GET_BASE, struct.pack("II", self.index, 0)))[1])

    def word(self, address: int) -> int:
        return self.vm.words[address // 2]

    @property
    def answered(self) -> int:
        return self.word(self.used + 2)

    def offer(self, head: int) -> None:
        """Kicks only if the server has asked for it."""
        self.vm.words[self.available // 2 + 2 + self.offered % self.size] = head
        before, self.offered = self.offered, (self.offered + 1) % 65536
        self.vm.words[self.available // 2 + 1] = self.offered
        os.getppid()  # A system call stands in for a memory barrier.
        by_index = self.vm.features & F_EVENT_INDEX
        if self.word(self.used + 4 + 8 * self.size) == before if by_index else not self.word(self.used):
            os.eventfd_write(self.kick, 1)

    def send(self, kind: int, offset: int = 0, sent: Sequence[Segment] = (), filled: Sequence[Segment] = ()) -> int:
        """Returns the request's head."""
        vm, head = self.vm, self.free.pop()
        self.statuses[head] = vm.put(bytes([UNANSWERED]))
        parts = [(*segment, NEXT) for segment in [(vm.put(struct.pack("<IIQ", kind, 0, offset // 512)), 16), *sent]]
        parts += [(*segment, NEXT | WRITABLE) for segment in filled] + [(self.statuses[head], 1, WRITABLE)]
        table = b"".join(struct.pack("<QIHH", *part, index + 1) for index, part in enumerate(parts))
        self.describe(head, vm.put(table), len(table), INDIRECT)
        self.offer(head)
        return head

    def describe(self, index: int, address: int, length: int, flags: int, following: int = 0) -> None:
        struct.pack_into("<QIHH", self.vm.memory, self.table + 16 * index, address, length, flags, following)

    def receive(self) -> tuple[int, int, int]:
        """The next answer's head, status and length. It looks again only after an interrupt."""
        self.vm.words[self.available // 2 + 2 + self.size] = self.seen
        os.getppid()
        while self.answered == self.seen:
            await_event(self.call)
        head, length = struct.unpack_from("<II", self.vm.memory, self.used + 4 + 8 * (self.seen % self.size))
        self.seen = (self.seen + 1) % 65536
        self.free.append(head)
        return head, self.vm.memory[self.statuses.pop(head)], length

    def run(self, kind: int, offset: int = 0, sent: Sequence[Segment] = (), filled: Sequence[Segment] = ()) -> int:
        """Returns the status."""
        self.send(kind, offset, sent, filled)
        return self.receive()[1]


class DirtyLog:
    """A bit for each page of a guest's memory."""

    def __init__(self, length: int) -> None:
        self.file = os.memfd_create("lab-log")
        os.ftruncate(self.file, length)
        self.bits = mmap.mmap(self.file, 0)

    def send(self, vm: "Vm") -> None:
        vm.ask(SET_LOG, struct.pack("QQ", len(self.bits), 0), [self.file])

    def take(self) -> set[int]:
        """The numbers of the marked pages, which it clears. The server must be at rest."""
        marked = {8 * at + bit for at, byte in enumerate(self.bits[:]) if byte for bit in range(8) if byte >> bit & 1}
        self.bits[:] = bytes(len(self.bits))
        return marked

    def close(self) -> None:
        os.close(self.file)


class Vm:
    """Its memory is one file, shared as two adjacent regions. It outlives connections, as QEMU's does."""

    def __init__(self, path: Path, queues: int = 1, size: int = 256, without: int = 0, mib: int = 256) -> None:
        self.path, self.without, self.features = path, without | F_LOG, 0
        self.file = os.memfd_create("lab-guest")
        os.ftruncate(self.file, mib << 20)
        self.memory, self.top = mmap.mmap(self.file, 0), 0
        # A word of a ring must be read and written in one piece.
        self.words = memoryview(self.memory).cast("H")
        self.queues = [Queue(self, index, size) for index in range(queues)]
        self.inflight: tuple[bytes, list[int]] | None = None
        self.connect()

    def connect(self) -> None:
        self.socket = connect(self.path)
        self.features = struct.unpack("Q", self.ask(GET_FEATURES))[0] & ~self.without
        self.order(SET_PROTOCOL, self.ask(GET_PROTOCOL))
        self.order(SET_FEATURES, struct.pack("Q", self.features))
        if not self.inflight:
            self.post(GET_INFLIGHT, struct.pack("QQHH4x", 0, 0, len(self.queues), self.queues[0].size))
            reply, files, _, _ = socket.recv_fds(self.socket, 12 + 24, 1)
            self.inflight = reply[12:], files
        self.order(SET_INFLIGHT, *self.inflight)
        half = len(self.memory) // 2
        self.order(SET_MEM_TABLE, struct.pack("Q", 2) + region(0, half) + region(half, half), [self.file] * 2)
        for queue in self.queues:
            queue.start(queue.answered)

    def switch_logging(self, is_on: bool) -> None:
        """It stays so for later connections."""
        self.without = self.without & ~F_LOG if is_on else self.without | F_LOG
        self.features = self.features | F_LOG if is_on else self.features & ~F_LOG
        self.order(SET_FEATURES, struct.pack("Q", self.features))
        for queue in self.queues:
            queue.send_addresses(queue.used)

    def close(self) -> None:
        self.socket.close()
        notifiers = [file for queue in self.queues for file in (queue.kick, queue.call, queue.error)]
        for file in [self.file, *notifiers, *(self.inflight[1] if self.inflight else [])]:
            os.close(file)

    def post(self, code: int, payload: bytes = b"", files: Sequence[int] = (), flags: int = 1) -> None:
        socket.send_fds(self.socket, [struct.pack("III", code, flags, len(payload)) + payload], files)

    def ask(self, code: int, payload: bytes = b"", files: Sequence[int] = (), flags: int = 1) -> bytes:
        self.post(code, payload, files, flags)
        if not (header := self.socket.recv(12)):
            raise ConnectionResetError("the server has hung up")
        return self.socket.recv(struct.unpack("III", header)[2])

    def order(self, code: int, payload: bytes = b"", files: Sequence[int] = ()) -> None:
        if self.ask(code, payload, files, flags=9) != bytes(8):
            raise OSError(f"message {code} was refused")

    @property
    def size(self) -> int:
        return int(struct.unpack_from("<Q", self.ask(GET_CONFIG, struct.pack("III8x", 0, 8, 0)), 12)[0]) * 512

    def allocate(self, length: int, alignment: int = 4096, skew: int = 0) -> int:
        address = self.top + -self.top % alignment + skew
        self.top = address + length
        return address

    def put(self, data: bytes, alignment: int = 16, skew: int = 0) -> int:
        address = self.allocate(len(data), alignment, skew)
        self.memory[address : address + len(data)] = data
        return address

    def segment(self, data: bytes, skew: int = 0) -> Segment:
        return self.put(data, 4096, skew), len(data)

    def get(self, segments: Sequence[Segment]) -> bytes:
        return b"".join(self.memory[address : address + length] for address, length in segments)


def connect(path: Path) -> socket.socket:
    client = socket.socket(socket.AF_UNIX)
    client.connect(str(path))
    client.settimeout(PATIENCE_SECONDS)
    return client


def region(address: int, length: int, offset: int | None = None) -> bytes:
    return struct.pack("4Q", address, length, PROCESS + address, address if offset is None else offset)


def await_event(file: int) -> None:
    poll = select.poll()
    poll.register(file, select.POLLIN)
    if not poll.poll(PATIENCE_SECONDS * 1000):
        raise TimeoutError("no notification came")
    os.eventfd_read(file)
