"""Tenants that share a new model disk: straight on it, or each on a volume of a new daemon."""

import contextlib
import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import fio
import rig
import wire
from fio import PATTERNS

# Each is TARGET-NEIGHBOURS. The first six are those of Paolo Valente's article (LWN, 2018).
WORKLOADS = "rand-seq rand-write seq-seq seq-write rand-rand seq-rand rand-deep deep-deep".split()
WEIGHTS = {"target": 300, "n1": 100, "n2": 100, "n3": 100, "n4": 100}
# Each capped writer's MB/s.
CAPS = {"fast": 4, "slow": 2}
SLICE_MIB = 768


class Tenant(NamedTuple):
    load: str  # fio's options; with none, fio leaves it out
    keys: str = ""  # its group's lines in the policy
    cache: str = "direct"


Tenants = dict[str, Tenant]


class Served(NamedTuple):
    disk: Path
    socket: Path
    jobs: fio.Jobs


def patterns(workload: str) -> dict[str, str]:
    target, others = workload.split("-")
    return {name: target if name == "target" else others for name in WEIGHTS}


def of_workload(workload: str) -> Tenants:
    return {name: Tenant(PATTERNS[it], f"weight = {WEIGHTS[name]}") for name, it in patterns(workload).items()}


def share(name: str) -> float:
    return WEIGHTS[name] / sum(WEIGHTS.values())


def neighbours(load: str, cache: str = "direct") -> Tenants:
    return dict.fromkeys(list(WEIGHTS)[1:], Tenant(load, cache=cache))


def capped_writers(load: str, watermark: int = 0, cache: str = "direct") -> Tenants:
    return {name: Tenant(load, f'max = "{cap}MB/s"\nwatermark = "{watermark}%"', cache) for name, cap in CAPS.items()}


def policy(path: Path, tenants: Tenants, mib: int) -> str:
    groups = "".join(f"[group.{name}]\n{tenant.keys}\n" for name, tenant in tenants.items())
    return groups + rig.slices(path, tenants, mib, lambda name: f'cache = "{tenants[name].cache}"')


@contextlib.contextmanager
def served_on(path: Path, tenants: Tenants, mib: int) -> Iterator[Served]:
    with rig.iofair(policy(path, tenants, mib)) as socket:
        yield Served(path, socket, {n: f"{it.load} {fio.over_nbd(socket, n)}" for n, it in tenants.items() if it.load})


@contextlib.contextmanager
def served(disk: str, tenants: Tenants) -> Iterator[Served]:
    with rig.model_disk(disk) as path, served_on(path, tenants, min(SLICE_MIB, 4096 // len(tenants))) as it:
        yield it


@contextlib.contextmanager
def bare(disk: str, tenants: Tenants) -> Iterator[Served]:
    """As `served`, with no daemon and so no socket."""
    with rig.model_disk(disk) as path:
        jobs = {name: f"{tenants[name].load} {fio.on_slice(path, n, SLICE_MIB)}" for n, name in enumerate(tenants)}
        yield Served(path, Path(), jobs)


def run(disk: str, tenants: Tenants, timing: fio.Timing, controlled: bool = True) -> dict[str, fio.Result]:
    with (served if controlled else bare)(disk, tenants) as it:
        return fio.run(it.jobs, timing)


@functools.cache
def alone(disk: str, pattern: str) -> float:
    """A pattern's MB/s with a bare model disk to itself."""
    return fio.total(run(disk, {"only": Tenant(PATTERNS[pattern])}, fio.Timing(4, 0.5, 0), controlled=False))


def commits(socket: Path, seconds: float, interval: float = 0) -> list[fio.Request]:
    """Appends 4 KiB to the target and flushes it, again and again. fio would time the two apart."""
    log, end = list[fio.Request](), time.time() + seconds
    with wire.Client(socket, "target") as client:
        while (sent := time.time()) < end:
            client.commit(len(log) * 4096)
            log.append(fio.Request(time.time(), time.time() - sent, 4096))
            if (rest := sent + interval - time.time()) > 0:
                time.sleep(rest)
    return log
