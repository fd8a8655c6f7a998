"""Clients that keep several requests out, over NBD, vhost-user-blk or a block device, and see every reply."""

import mmap
import os
import select
import socket
import struct
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

import virtio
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

    def __init__(self, address: Path | int, export: str) -> None:
        self.socket = wire.Client(address, export)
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


VIRTIO_KINDS = {
    wire.READ: virtio.READ,
    wire.WRITE: virtio.WRITE,
    wire.FLUSH: virtio.FLUSH,
    wire.TRIM: virtio.DISCARD,
    wire.WRITE_ZEROES: virtio.ZERO,
}


class Vhost:
    grain = 512

    def __init__(self, path: Path) -> None:
        self.vm = virtio.Vm(path, size=DEPTH, without=virtio.F_EVENT_INDEX, mib=16)
        self.queue, self.first_free = self.vm.queues[0], self.vm.top
        self.out: dict[int, Request] = {}
        self.filled: dict[int, list[virtio.Segment]] = {}

    def send(self, request: Request) -> None:
        head = self.queue.free[-1]
        # Each head has memory of its own. Some of it is too crooked for O_DIRECT.
        self.vm.top, skew = self.first_free + head * (MAX_BYTES + 8 * 4096), 3 if head % 4 == 3 else 0
        cut = request.length // 1024 * 512
        sent, filled, offset = [request.data[:cut], request.data[cut:]], [], request.offset
        if request.command == wire.READ:
            filled = [b"?" * cut, b"?" * (request.length - cut)]
        elif request.command in (wire.TRIM, wire.WRITE_ZEROES):
            sent, offset = [struct.pack("<QII", offset // 512, request.length // 512, 0)], 0
        from_us, to_us = ([self.vm.segment(part, skew) for part in parts if part] for parts in (sent, filled))
        self.out[head], self.filled[head] = request, to_us
        self.queue.send(VIRTIO_KINDS[request.command], offset, from_us, to_us)

    def has_reply(self) -> bool:
        return self.queue.answered != self.queue.seen

    def receive(self) -> Reply:
        while not self.has_reply():
            if self.queue.call in wait([self.queue.call, self.vm.socket], []):
                os.eventfd_read(self.queue.call)
            elif not self.has_reply():
                raise EOFError("the server closed the connection")
        try:
            head, status, _ = self.queue.receive()
        except KeyError as error:
            raise StrayReply(error) from None
        return Reply(self.out.pop(head), status != virtio.OK, self.vm.get(self.filled.pop(head)))

    def finish(self) -> None:
        """Ends politely, once nothing is out."""
        if (taken := self.queue.stop()) != self.queue.offered or self.has_reply():
            raise StrayReply(taken)

    def close(self) -> None:
        self.vm.close()


class Device:
    grain = 512

    def __init__(self, path: Path) -> None:
        self.file, self.threads = os.open(path, os.O_RDWR | os.O_DIRECT), futures.ThreadPoolExecutor(DEPTH)
        self.out: dict[futures.Future[bytes], Request] = {}

    def carry_out(self, request: Request) -> bytes:
        if request.command == wire.FLUSH:
            os.fsync(self.file)
            return b""
        with mmap.mmap(-1, request.length) as aligned:
            aligned.write(request.data)
            {wire.READ: os.preadv, wire.WRITE: os.pwritev}[request.command](self.file, [aligned], request.offset)
            return aligned[:]

    def send(self, request: Request) -> None:
        self.out[self.threads.submit(self.carry_out, request)] = request

    def receive(self) -> Reply:
        done = next(futures.as_completed(self.out, PATIENCE_SECONDS))
        failed = done.exception() is not None
        return Reply(self.out.pop(done), failed, b"" if failed else done.result())

    def finish(self) -> None:
        self.threads.shutdown()

    def close(self) -> None:
        os.close(self.file)


Queue = Nbd | Vhost | Device
