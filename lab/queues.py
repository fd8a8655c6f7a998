"""Clients that keep several requests out, over NBD and over vhost-user-blk, and see every reply."""

import fcntl
import mmap
import os
import select
import socket
import struct
from pathlib import Path
from typing import NamedTuple

import wire

DEPTH, MAX_BYTES = 8, 1 << 20
PATIENCE_SECONDS = 30


class Request(NamedTuple):
    command: int  # as NBD numbers it
    offset: int
    length: int
    data: bytes = b""


class Reply(NamedTuple):
    request: Request
    failed: bool
    data: bytes


class StrayReply(Exception):
    """An answer to a request that was never sent, or that has had its answer."""


def wait(readers: list[socket.socket | int], writers: list[socket.socket]) -> list[socket.socket | int]:
    readable, writable, _ = select.select(readers, writers, [], PATIENCE_SECONDS)
    if not readable and not writable:
        raise TimeoutError("a request got no reply")
    return readable


class Nbd:
    grain = 1

    def __init__(self, path: Path, export: str) -> None:
        self.socket = wire.Client(path, export)
        self.out: dict[int, Request] = {}
        self.unsent, self.cookies = bytearray(), 0

    def send(self, request: Request) -> None:
        self.cookies += 1
        self.out[self.cookies] = request
        self.unsent += wire.request(request.command, request.offset, request.length, self.cookies) + request.data

    def receive(self) -> Reply:
        while not wait([self.socket], [self.socket] if self.unsent else []):
            del self.unsent[: self.socket.send(self.unsent)]
        error, cookie = self.socket.reply()
        if cookie not in self.out:
            raise StrayReply(cookie)
        has_data = self.out[cookie].command == wire.READ and not error
        data = self.socket.take(self.out[cookie].length) if has_data else b""
        return Reply(self.out.pop(cookie), error != 0, data)

    def finish(self) -> None:
        """Ends politely, once nothing is out."""
        self.socket.sendall(wire.request(wire.DISCONNECT, 0, 0))
        if extra := self.socket.recv(16):
            raise StrayReply(extra)

    def close(self) -> None:
        self.socket.close()


# vhost-user messages.
GET_FEATURES, SET_FEATURES, SET_OWNER, SET_MEM_TABLE = 1, 2, 3, 5
SET_VRING_NUM, SET_VRING_ADDR, SET_VRING_BASE, GET_VRING_BASE, SET_VRING_KICK, SET_VRING_CALL = range(8, 14)
GET_PROTOCOL_FEATURES, SET_PROTOCOL_FEATURES, SET_VRING_ENABLE = 15, 16, 18
# Flush, discard, write zeroes, protocol features and virtio 1.
FEATURES = sum(1 << bit for bit in (9, 13, 14, 30, 32))
VIRTIO_TYPES = {wire.READ: 0, wire.WRITE: 1, wire.FLUSH: 4, wire.TRIM: 11, wire.WRITE_ZEROES: 13}
NEXT, DEVICE_WRITES = 1, 2
# The shared memory: three parts of one split queue, then for each request a page of header and status, and its data.
CHAIN, QUEUE_SIZE = 4, 4 * DEPTH
DESCRIPTORS, AVAILABLE, USED, SLOTS, SLOT_BYTES = 0, 4096, 8192, 12288, MAX_BYTES + 8192
# Where the memory is said to lie in this process. The server only subtracts it again.
BASE = 1 << 40


class Vhost:
    """Relies on x86's ordering of stores, as Python has no barriers."""

    grain = 512

    def __init__(self, path: Path) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE_SECONDS)
        self.kick, self.call = os.eventfd(0), os.eventfd(0)
        self.file = os.memfd_create("guest", os.MFD_ALLOW_SEALING)
        os.ftruncate(self.file, SLOTS + DEPTH * SLOT_BYTES)
        fcntl.fcntl(self.file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.memory = mmap.mmap(self.file, 0)
        # Each index is read and written whole.
        self.words = memoryview(self.memory).cast("H")
        self.out: dict[int, Request] = {}
        self.sent = self.answered = 0
        try:
            self.socket.connect(str(path))
            self.negotiate()
        except (OSError, EOFError):
            self.close()
            raise

    def tell(self, message: int, payload: bytes = b"", *files: int) -> None:
        socket.send_fds(self.socket, [struct.pack("<III", message, 1, len(payload)) + payload], files)

    def ask(self, message: int, payload: bytes = b"") -> int:
        self.tell(message, payload)
        return int.from_bytes(wire.take(self.socket, 20)[12:], "little")

    def negotiate(self) -> None:
        self.tell(SET_OWNER)
        self.tell(SET_FEATURES, struct.pack("<Q", self.ask(GET_FEATURES) & FEATURES))
        self.ask(GET_PROTOCOL_FEATURES)
        self.tell(SET_PROTOCOL_FEATURES, bytes(8))
        self.tell(SET_MEM_TABLE, struct.pack("<IIQQQQ", 1, 0, 0, len(self.memory), BASE, 0), self.file)
        self.tell(SET_VRING_NUM, struct.pack("<II", 0, QUEUE_SIZE))
        self.tell(SET_VRING_BASE, bytes(8))
        self.tell(SET_VRING_ADDR, struct.pack("<IIQQQQ", 0, 0, BASE + DESCRIPTORS, BASE + USED, BASE + AVAILABLE, 0))
        self.tell(SET_VRING_CALL, bytes(8), self.call)
        self.tell(SET_VRING_KICK, bytes(8), self.kick)
        self.tell(SET_VRING_ENABLE, struct.pack("<II", 0, 1))
        self.ask(GET_FEATURES)

    def place(self, slot: int) -> tuple[int, int]:
        """The addresses of a request's header and data. Some slots' data suits no O_DIRECT."""
        header = SLOTS + slot * SLOT_BYTES
        return header, header + 4096 + (3 if slot % 4 == 3 else 0)

    def send(self, request: Request) -> None:
        slot = min(set(range(DEPTH)) - self.out.keys())
        header, data = self.place(slot)
        is_range = request.command in (wire.TRIM, wire.WRITE_ZEROES)
        sector = request.offset // 512
        struct.pack_into("<IIQB", self.memory, header, VIRTIO_TYPES[request.command], 0, 0 if is_range else sector, 255)
        payload = struct.pack("<QII", sector, request.length // 512, 0) if is_range else request.data
        self.memory[data : data + len(payload)] = payload
        length, access = (request.length, DEVICE_WRITES) if request.command == wire.READ else (len(payload), 0)
        half = length // 1024 * 512
        parts = [(header, 16, NEXT), (data, half, access | NEXT), (data + half, length - half, access | NEXT)]
        chain = [part for part in parts if part[1]] + [(header + 16, 1, DEVICE_WRITES)]
        for index, part in enumerate(chain, slot * CHAIN):
            struct.pack_into("<QIHH", self.memory, DESCRIPTORS + 16 * index, *part, index + 1)
        self.words[AVAILABLE // 2 + 2 + self.sent % QUEUE_SIZE] = slot * CHAIN
        self.sent += 1
        self.words[AVAILABLE // 2 + 1] = self.sent & 0xFFFF
        self.out[slot] = request
        os.eventfd_write(self.kick, 1)

    def has_reply(self) -> bool:
        return self.words[USED // 2 + 1] != self.answered & 0xFFFF

    def receive(self) -> Reply:
        while not self.has_reply():
            if self.call in wait([self.call, self.socket], []):
                os.eventfd_read(self.call)
            elif not self.has_reply():
                raise EOFError("the server closed the connection")
        head = struct.unpack_from("<I", self.memory, USED + 4 + 8 * (self.answered % QUEUE_SIZE))[0]
        self.answered += 1
        if head % CHAIN or head // CHAIN not in self.out:
            raise StrayReply(head)
        request, (header, data) = self.out.pop(head // CHAIN), self.place(head // CHAIN)
        length = request.length if request.command == wire.READ else 0
        return Reply(request, self.memory[header + 16] != 0, self.memory[data : data + length])

    def finish(self) -> None:
        """Ends politely, once nothing is out."""
        taken = self.ask(GET_VRING_BASE, bytes(8)) >> 32
        if self.has_reply() or taken != self.sent & 0xFFFF:
            raise StrayReply(taken)

    def close(self) -> None:
        self.socket.close()
        self.words.release()
        self.memory.close()
        for file in (self.kick, self.call, self.file):
            os.close(file)
