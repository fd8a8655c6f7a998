"""Kills a daemon again and again while a client allocates clusters of a qcow2 overlay."""

import contextlib
import itertools
import os
import random
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import images
import mirror
import queues
import rig
import wire
from mirror import SECTOR, Mirror
from queues import Request

SIZE = 16 << 20
# With the first, tables are added all the time, and the table of refcounts has to move.
GEOMETRIES = [(512, 64), (65536, 16), (4096, 16)]


@dataclass
class Tally:
    answered: int = 0
    unanswered: int = 0
    leaks: int = 0


def until_killed(server: rig.Family, chance: random.Random) -> Iterator[Request]:
    def kill() -> None:
        for pid in family:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    family = [server.pid, *server.children()]
    script = mirror.requests(chance, SIZE, [SECTOR, 4096], 256 << 10, flushes=0.03)
    yield from itertools.islice(script, chance.randrange(20, 300))
    threading.Timer(chance.uniform(0, 0.01), kill).start()
    yield from script


def whole_volume(socket: Path) -> bytes:
    with contextlib.closing(queues.Nbd(socket, "v")) as queue:
        queue.send(Request(wire.READ, 0, SIZE))
        return queue.receive().data


def on_one_image(folder: Path, cache: str, seed: int, times: int, tally: Tally) -> None:
    """Raises an error at the first lost write or damaged table."""

    def expect(holds: bool, fault: str) -> None:
        if not holds:
            raise AssertionError(f"seed {seed}: {fault}")

    chance, (cluster, refcount_bits) = random.Random(seed), GEOMETRIES[seed % len(GEOMETRIES)]
    (folder / "base.raw").write_bytes(base := chance.randbytes(SIZE))
    options = f"cluster_size={cluster},refcount_bits={refcount_bits}"
    image = images.create(folder / "v.qcow2", SIZE, options, base="base.raw")
    policy = f'[volume.v]\npath = "{image}"\nformat = "qcow2"\ncache = "{cache}"\n'
    model, unanswered, leaks = Mirror(base, cluster), list[Request](), 0
    for left in range(times, -1, -1):
        with rig.iofair(policy) as socket:
            found = whole_volume(socket)
            expect(model.explains(found, unanswered), "the next daemon serves wrong data")
            if not left:
                break
            model = Mirror(found, cluster)
            with contextlib.closing(queues.Nbd(socket, "v")) as queue, contextlib.suppress(ConnectionError, EOFError):
                model.play(queue, until_killed(rig.server(socket), chance))
        unanswered = list(queue.out.values())
        expect(bool(unanswered), "the kill met no request")
        tally.answered += len(model.history)
        tally.unanswered += len(unanswered)
        errors, leaks = images.damage(image)
        expect(errors == 0, "qemu-img check finds errors after a kill")
        expect(cache != "direct" or model.explains(images.contents(image), unanswered), "the file has wrong data")
    expect(images.damage(image).errors == 0 and images.contents(image) == found, "the last daemon left a wrong file")
    tally.leaks += leaks


def survive(folder: Path, cache: str, times: int, per_image: int) -> Tally:
    """After a few kills, little of an image is left to allocate."""
    tally = Tally()
    for seed, done in enumerate(range(0, times, per_image)):
        on_one_image(folder, cache, seed, min(per_image, times - done), tally)
    return tally
