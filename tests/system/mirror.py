"""Seeded requests of every kind, and a copy of what a volume should hold after them."""

import random
from collections.abc import Iterable, Iterator

import queues
import wire
from queues import Request

SECTOR = 512
COMMANDS = [wire.WRITE] * 10 + [wire.READ] * 4 + [wire.WRITE_ZEROES] * 3 + [wire.TRIM] * 3


def requests(
    chance: random.Random, size: int, grains: list[int], longest: int, flushes: float = 0.01
) -> Iterator[Request]:
    """Without end. Each is whole units of one of `grains`, and many lie next to the one before."""
    end = 0
    while True:
        grain = chance.choice(grains)
        length = max(grain, chance.randrange(longest >> chance.choice([0, 3, 6, 6])) // grain * grain)
        last = size - length
        offset = min(chance.choice([0, last] + [end] * 8 + [chance.randint(0, last)] * 30), last) // grain * grain
        command, end = chance.choice(COMMANDS), offset + length
        yield Request(command, offset, length, chance.randbytes(length) if command == wire.WRITE else b"")
        if chance.random() < flushes:
            yield Request(wire.FLUSH, 0, 0)


def overlap(one: Request, other: Request) -> bool:
    return max(one.offset, other.offset) < min(one.offset + one.length, other.offset + other.length)


class Mirror:
    """A trim clears the whole units of `trim_bytes` in it, or with `None` nothing."""

    def __init__(self, data: bytes, trim_bytes: int | None) -> None:
        self.data, self.trim_bytes = bytearray(data), trim_bytes
        # Each answered request, with all that were out when it was awaited.
        self.history: list[tuple[Request, list[Request]]] = []

    def effect(self, request: Request) -> tuple[int, bytes]:
        """Where it changes the volume, and to what."""
        if request.command == wire.TRIM and self.trim_bytes:
            start, end = request.offset + -request.offset % self.trim_bytes, request.offset + request.length
            # The volume's end makes the last unit whole.
            end -= 0 if end == len(self.data) else end % self.trim_bytes
            return start, bytes(max(0, end - start))
        return request.offset, bytes(request.length) if request.command == wire.WRITE_ZEROES else request.data

    def apply(self, request: Request) -> None:
        offset, data = self.effect(request)
        self.data[offset : offset + len(data)] = data

    def play(self, queue: queues.Queue, script: Iterable[Request]) -> None:
        """Those that are out together share clusters but no bytes, so any order gives one result."""
        for request in script:
            while len(queue.out) == queues.DEPTH or any(overlap(request, out) for out in queue.out.values()):
                self.receive(queue)
            queue.send(request)
        while queue.out:
            self.receive(queue)

    def receive(self, queue: queues.Queue) -> None:
        out = list(queue.out.values())
        request, failed, data = queue.receive()
        if failed or (request.command == wire.READ and not self.data.startswith(data, request.offset)):
            raise AssertionError(f"{request[:3]} {'failed' if failed else 'gave wrong data'}")
        self.apply(request)
        self.history.append((request, out))

    def explains(self, found: bytes, unanswered: Iterable[Request]) -> bool:
        """Whether `found` is its data, but for sectors that an unanswered request may have reached."""
        expected = self.data.copy()
        for offset, data in map(self.effect, unanswered):
            for start in range(offset - offset % SECTOR, offset + len(data), SECTOR):
                at = max(start, offset)
                if found.startswith(piece := data[at - offset : start + SECTOR - offset], at):
                    expected[at : at + len(piece)] = piece
        return found == expected
