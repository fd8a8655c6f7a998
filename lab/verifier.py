"""A client that never rests, knows what its volume should hold, and times its longest wait."""

import contextlib
import random
import struct
import threading
import time
from collections.abc import Callable
from typing import Self

import queues
import wire
from queues import Request

SECTOR, SLOT_BYTES, SLOTS = 512, 64 << 10, 64
VOLUME_BYTES = SLOTS * SLOT_BYTES


def sector(serial: int) -> bytes:
    return struct.pack("Q", serial) * (SECTOR // 8)


class Verifier(threading.Thread):
    """Runs for the length of a `with` block, on a blank volume. A disconnect is a fault unless it `reconnects`."""

    def __init__(self, connect: Callable[[], queues.Queue], reconnects: bool = False) -> None:
        super().__init__(daemon=True)
        self.connect, self.reconnects, self.chance = connect, reconnects, random.Random(1)
        self.lengths = [self.chance.choice([SECTOR, 4096, 4096, 12288, SLOT_BYTES]) for _ in range(SLOTS)]
        # The last answered write, and later ones that got no answer.
        self.possible = [{sector(0)} for _ in range(SLOTS)]
        self.faults: list[str] = []
        self.serial = self.answers = self.connections = 0
        self.longest_gap, self.waiting_since, self.stopping = 0.0, 0.0, False

    def __enter__(self) -> Self:
        self.start()
        self.await_progress()
        self.longest_gap = 0
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping = True
        self.join()

    def await_progress(self) -> None:
        """Until it has read every slot, if it has just connected, and written some."""
        goal = self.answers + SLOTS + 4 * queues.DEPTH
        while self.answers < goal and self.is_alive():
            time.sleep(0.005)

    def run(self) -> None:
        give_up = time.monotonic() + queues.PATIENCE_SECONDS
        while True:
            answers = self.answers
            try:
                with contextlib.closing(self.connect()) as queue:
                    self.connections += 1
                    return self.converse(queue)
            except Exception as error:
                give_up = time.monotonic() + queues.PATIENCE_SECONDS if self.answers > answers else give_up
                if (
                    not (self.reconnects and isinstance(error, ConnectionError | EOFError))
                    or time.monotonic() > give_up
                ):
                    return self.faults.append(repr(error))
                time.sleep(0.01)

    def converse(self, queue: queues.Queue) -> None:
        self.read_all(queue)
        while not self.stopping:
            slot, command = self.chance.randrange(SLOTS), self.chance.choice([wire.READ, wire.WRITE])
            self.send(queue, wire.FLUSH if self.chance.random() < 0.002 else command, slot)
        self.read_all(queue)
        queue.finish()

    def read_all(self, queue: queues.Queue) -> None:
        for slot in range(SLOTS):
            self.send(queue, wire.READ, slot)
        while queue.out:
            self.receive(queue)

    def send(self, queue: queues.Queue, command: int, slot: int) -> None:
        offset, length, data = slot * SLOT_BYTES, self.lengths[slot], b""
        while len(queue.out) == queues.DEPTH or any(out.length and out.offset == offset for out in queue.out.values()):
            self.receive(queue)
        if command == wire.WRITE:
            self.serial += 1
            self.possible[slot].add(sector(self.serial))
            data = sector(self.serial) * (length // SECTOR)
        queue.send(Request(command, 0, 0) if command == wire.FLUSH else Request(command, offset, length, data))

    def receive(self, queue: queues.Queue) -> None:
        # A wait that a disconnect cut short goes on.
        self.waiting_since = self.waiting_since or time.monotonic()
        request, failed, data = queue.receive()
        self.longest_gap = max(self.longest_gap, time.monotonic() - self.waiting_since)
        self.waiting_since = 0
        self.answers += 1
        slot = request.offset // SLOT_BYTES
        if failed:
            self.faults.append(f"{request[:3]} failed")
        elif request.command == wire.WRITE:
            self.possible[slot] = {request.data[:SECTOR]}
        elif not {data[at : at + SECTOR] for at in range(0, request.length, SECTOR)} <= self.possible[slot]:
            self.faults.append(f"{request[:3]} gave wrong data")
