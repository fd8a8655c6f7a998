"""The tables of docs/measurements.md: which scenarios each one runs, and which of their figures it shows."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, Protocol

from tenants import WORKLOADS


class Cell(Protocol):
    """Gives the median and range of a figure of `SCRIPT SCENARIO`."""

    def __call__(self, scenario: str, name: str, scale: float = 1, decimals: int | None = None) -> str: ...


class Table(NamedTuple):
    minutes: int
    write: Callable[[Cell], str]
    # What a round runs, and the options that shorten it for a trial.
    commands: dict[str, str]
    rounds: int = 3


SHORT = "--seconds 1 --ramp 1"
CONTROLS = {"none": "None", "bfq": "BFQ", "iocost": "iocost", "qemu": "QEMU caps", "iofair": "iofair"}
CAPS = {
    "10 IOPS, 512 bytes, depth 1": "10iops/{}/512/1",
    "3,000 IOPS, 512 bytes, depth 128": "3000iops/{}/512/128",
    "10 MB/s, 1 MiB, depth 1": "10MB/{}/1m/1",
    "100 MB/s, 4 KiB, depth 128": "100MB/{}/4k/128",
}
SPEEDS = {
    "NBD reads": "nbd/read",
    "NBD 1 MiB reads, depth 8": "nbd/read-1m",
    "vhost-user reads": "vhost/read",
    "vhost-user reads, depth 1": "vhost/read-sync",
    "qcow2 reads": "qcow2/read",
    "qcow2 overwrites": "qcow2/overwrite",
    "qcow2 allocating writes": "qcow2/allocate-4k",
    "qcow2 compressed, 128 KiB reads": "qcow2/compressed",
}
PATTERNS = {
    "`rand`": "rand",
    "`deep`": "deep",
    "`seq`": "seq",
    "`write`": "write",
    "Small sequential reads": "small-seq",
    "Mixed reads and writes": "mixed",
    "Commits": "commit",
}
TOOLS = {"tar": "tar-create", "rsync": "rsync"}
SIMULATED = ["rand-seq", "rand-write"]


def grid(head: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {head} |", "|---" * (head.count("|") + 1) + "|", *lines])


def percent(cell: Cell, scenario: str, name: str) -> str:
    return cell(scenario, name, 100, 0)


def first_run(cell: Cell) -> str:
    def row(way: str, run: str, control: str) -> list[str]:
        of = partial(cell, f"agreement first-run/real/{way}")
        cells = [of(f"{run}: target's MB/s"), of(f"{run}: target's kept", 100, 0), of(f"{run}: target's p99, ms")]
        cells += [of(f"{run}: total*", 100, 0), of(f"{run}: promises kept", 1, 0)]
        return [way.title() if run == "none" else "", control, *cells]

    head = "On | Control | Reader, MB/s | Reader, % of promise | Its p99, ms | Total, % | Promises kept, of 5"
    rows = [row(way, *run) for way in ("volumes", "cgroups") for run in (("none", "None"), ("fair", "iofair"))]
    plain, cgroups = (cell(f"agreement first-run/real/{way}", "seconds", 1, 0) for way in ("volumes", "cgroups"))
    return f"{grid(head, rows)}\n\nThe command takes {plain} s, and {cgroups} s with `--cgroups`."


def postgres(place: str, minutes: int, window: str, controls: str = "none iofair") -> Table:
    def write(cell: Cell) -> str:
        def row(job: str, control: str) -> list[str]:
            db, p99, cost = (f"{job}, {control}: {it}" for it in ("database's part", "p99 over*", "job's part"))
            label = job.title() if control == "none" else ""
            return [label, CONTROLS[control], of(db, 100, 0), of(p99, 1, 1), of(cost, 100, 0)]

        of = partial(cell, f"apps {place}")
        rows = [row(job, control) for job in ("backup", "restore", "unpack") for control in controls.split()]
        alone = f"Alone: {of('transactions*')} transactions a second, p99 {of('p99 alone, ms')} ms."
        return f"{grid('Job | Control | Database, % | Its p99, times | Job, %', rows)}\n\n{alone}"

    return Table(minutes, write, {f"apps {place} {window}": SHORT})


def share(cell: Cell, scenario: str, prefix: str = "") -> str:
    return f"{percent(cell, scenario, f'{prefix}kept')}<br>{cell(scenario, f'{prefix}total MB/s')}"


def peers(cell: Cell) -> str:
    rows = [[it, *(share(cell, "compare ssd", f"{it}, {control}: ") for control in CONTROLS)] for it in WORKLOADS]
    counts = ["Kept, of 8", *(cell("compare ssd", f"{control}: workloads kept", 1, 0) for control in CONTROLS)]
    return grid(" | ".join(["Workload", *CONTROLS.values()]), [*rows, counts])


def disks(cell: Cell) -> str:
    rows = [[it, *(share(cell, f"promises weights/{d}/{it}") for d in ("ssd", "cloud", "hdd"))] for it in WORKLOADS]
    return grid("Workload | `ssd` | `cloud` | `hdd`", rows)


def caps(cell: Cell) -> str:
    rows = [[it, *(cell(f"caps {CAPS[it].format(side)}", "*", 100, 1) for side in ("read", "write"))] for it in CAPS]
    return grid("Cap and requests | Reads, % of cap | Writes", rows)


def promises(cell: Cell) -> str:
    def row(label: str, scenario: str, name: str, scale: float = 1) -> list[str]:
        both = map(scenario.format, ["seq", "write"])
        return [label, *(f"{cell(it, name, scale)}<br>{cell(it, 'total MB/s')}" for it in both)]

    rows = [
        row("Volume, floor: % in its worst second", "promises floor/{}", "*worst second", 100),
        row("Volume, 12 ms for reads: p99", "promises latency/read/{}", "p99 ms"),
        row("Volume, 25 ms for commits: p99", "promises latency/commit/{}", "p99 ms"),
        row("Cgroup, floor: %", "cgroups floor/{}", "*with iofair", 100),
        row("Cgroup, 25 ms for commits: p99", "neighbours latency/{}-4", "p99 of commits, ms"),
    ]
    return grid("Promise | Beside readers | Beside writers", rows)


def speed(cell: Cell) -> str:
    names = ["QEMU: IOPS", "iofair: IOPS", "over QEMU", "QEMU: us of CPU", "iofair: us of CPU"]
    rows = [[load, *(cell(f"speed {scenario}", name) for name in names)] for load, scenario in SPEEDS.items()]
    return grid("Load | QEMU, IOPS | iofair, IOPS | Ratio | QEMU, CPU µs | iofair, CPU µs", rows)


def failures(cell: Cell) -> str:
    cases = {
        "`iofair restart`": ("restarts", "*"),
        "A disk's process is killed: that disk": ("kills/worker", "its own disk"),
        "The same: another disk": ("kills/worker", "the other disk"),
        "The cgroup agent is killed": ("kills/agent", "*"),
        "A disk hangs: another disk": ("hung", "the other disk"),
    }
    rows = [
        [case, cell(f"survival {it}", f"{whose}: longest gap, ms"), cell(f"survival {it}", f"{whose}: errors*", 1, 0)]
        for case, (it, whose) in cases.items()
    ]
    return grid("Event | Longest gap, ms | Errors and wrong data", rows)


def scale(cell: Cell) -> str:
    names = ["IOPS", "us of CPU", "seconds to start", "seconds to reload", "peak MiB"]
    rows = [[f"{count:,}", *(cell(f"scale busy/{count}", name) for name in names)] for count in (4, 100, 1000)]
    idle, governing = partial(cell, "memory idle"), partial(cell, "cgroups overhead/200")
    return (
        f"{grid('Busy volumes | IOPS | CPU µs a request | Start, s | Reload, s | Peak MiB', rows)}\n\n"
        f"Idle with four volumes, it takes {idle('MiB at the start')} MiB and {idle('% of a core', 1, 1)}% of a core. "
        f"Governing 200 cgroups takes {governing('idle*')}%, or {governing('four busy*')}% while four are busy."
    )


def run(cell: Cell) -> str:
    def row(name: str, tool: str) -> list[str]:
        capped, cost = partial(cell, f"tools cap/{tool}/root"), partial(cell, f"tools cost/{tool}/root")
        return [name, capped("the disk's rate*", 100, 0), cost("a cap that*", 1, 1), cost("idle priority*", 100, 0)]

    head = "Tool | Disk's rate, % of cap | Time added by an unreached cap, % | Alone at idle priority, % of speed"
    cpu = cell("tools cpu/buffered/0/root", "% of a core", 1, 1)
    return f"{grid(head, (row(*it) for it in TOOLS.items()))}\n\nHolding a buffered writer takes {cpu}% of a core."


def cache(cell: Cell) -> str:
    rows = [
        ["A burst of 128 MiB: times as fast as direct", cell("cache burst", "times*")],
        ["Sustained writing: % of the disk's speed", percent(cell, "cache sustained", "part*")],
        ["Caps of 4 and 2 MB/s: their total", cell("cache caps", "MB/s")],
        ["A reader beside four writers: % of its promise", percent(cell, "cache reader/ssd", "the target's kept")],
    ]
    return grid("Case | Result", rows)


def against_fio(cell: Cell) -> str:
    names = ["bench over fio", "bench over fio with its calls"]
    rows = [[label, *(percent(cell, f"agreement fio/real/{it}", n) for n in names)] for label, it in PATTERNS.items()]
    return grid("Pattern | `bench`, % of fio | % of fio with the same calls", rows)


def sim(cell: Cell) -> str:
    names = [f"{run}: {figure}" for run in ("none", "fair") for figure in ("target", "total")]
    rows = [[it, *(percent(cell, f"agreement sim/ssd/{it}", name) for name in names)] for it in SIMULATED]
    return grid("Workload | No control: first tenant | Total | iofair: first tenant | Total", rows)


def each(template: str, words: Iterable[str]) -> str:
    return " ".join(map(template.format, words))


TABLES = {
    "first-run": Table(11, first_run, {"agreement first-run/real": ""}, rounds=5),
    "postgres-guest": postgres("guest", 26, "--seconds 15 --ramp 8", "none bfq iocost iofair"),
    "postgres-real": postgres("real", 8, "--seconds 10 --ramp 3"),
    "postgres-cgroups": postgres("cgroups", 9, "--seconds 10 --ramp 3"),
    "postgres-volumes": postgres("volumes", 10, "--seconds 10 --ramp 3"),
    "peers": Table(25, peers, {"compare ssd --seconds 5": "--seconds 0.5 --ramp 0"}),
    "disks": Table(16, disks, {"promises weights --seconds 5": SHORT}),
    "caps": Table(3, caps, {f"caps {' '.join(each(it, ['read', 'write']) for it in CAPS.values())}": "--seconds 2"}),
    "promises": Table(
        9,
        promises,
        {
            "promises floor/seq floor/write latency --seconds 8": SHORT,
            "cgroups floor --seconds 8 --ramp 3": SHORT,
            "neighbours latency/seq-4 latency/write-4 --seconds 8 --ramp 3": SHORT,
        },
    ),
    "speed": Table(4, speed, {f"speed {' '.join(SPEEDS.values())}": "--seconds 0.3 --mib 64"}),
    "fio": Table(2, against_fio, {"agreement fio/real": "--seconds 0.3"}, rounds=7),
    "failures": Table(2, failures, {"survival restarts kills hung --times 30": "--times 3"}),
    "scale": Table(4, scale, {"scale busy": SHORT, "memory idle": "--seconds 1", "cgroups overhead/200": ""}),
    "run": Table(5, run, {f"tools {each('c*/{}/root', TOOLS.values())} cpu/buffered/0/root --pairs 3": "--pairs 1"}),
    "cache": Table(3, cache, {"cache burst sustained caps reader/ssd --seconds 6": SHORT}),
    "sim": Table(2, sim, {f"agreement {each('sim/ssd/{}', SIMULATED)} --seconds 0.5": "--seconds 0.1"}),
}
