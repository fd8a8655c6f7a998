"""Runs named scenarios, one at a time, and prints each figure beside its target."""

import argparse
import fnmatch
import json
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import TypeVar

Item = TypeVar("Item")
SIGNALS = (signal.SIGINT, signal.SIGTERM)
turn = 0


@dataclass
class Figure:
    """A measurement and its bounds. One with no bounds is only for information."""

    name: str
    measured: float
    least: float | None = None
    most: float | None = None

    @property
    def met(self) -> bool:
        return (self.least is None or self.measured >= self.least) and (self.most is None or self.measured <= self.most)

    def __str__(self) -> str:
        bounds = [f"{sign} {bound:.4g}" for sign, bound in ((">=", self.least), ("<=", self.most)) if bound is not None]
        verdict = ("ok" if self.met else "MISSED") if bounds else ""
        return f"{self.name:44}{self.measured:11.3f}  {', '.join(bounds):20}{verdict}".rstrip()


Scenarios = dict[str, Callable[[], Iterable[Figure]]]


def from_json(line: str) -> tuple[str, Figure]:
    """A line of `--json`, as its scenario and its figure."""
    row = json.loads(line)
    return row["scenario"], Figure(row["name"], row["measured"], row["least"], row["most"])


def in_turn(peers: Iterable[Item]) -> list[Item]:
    """Another of them goes first in each round."""
    order = list(peers)
    return order[turn % len(order) :] + order[: turn % len(order)]


def parser(description: str | None, seconds: float | None = None, ramp: float | None = None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("names", nargs="*", help="scenarios, by name, folder or glob; default: all")
    options.add_argument("--list", action="store_true", help="name the scenarios and run none")
    options.add_argument("--json", action="store_true", help="one JSON object a line")
    options.add_argument("--rounds", type=int, default=1, help="run each this often, and print the medians")
    options.add_argument("--turn", type=int, default=0, help="which of the peers goes first")
    for name, default, meaning in (("seconds", seconds, "that count"), ("ramp", ramp, "before those")):
        if default is not None:
            options.add_argument(f"--{name}", type=float, default=default, help=f"seconds {meaning}: %(default)s")
    return options


def medians(run: Callable[[], Iterable[Figure]], args: argparse.Namespace) -> list[Figure]:
    global turn
    samples: dict[str, list[Figure]] = {}
    for number in range(args.rounds):
        turn = args.turn + number
        for figure in run():
            samples.setdefault(figure.name, []).append(figure)
    return [sorted(runs, key=lambda figure: figure.measured)[len(runs) // 2] for runs in samples.values()]


def stop(*_: object) -> None:
    """Mounts, loop devices and cgroups must go after a `timeout` too, and a second signal must not prevent that."""
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def main(scenarios: Mapping[str, Callable[[], Iterable[Figure]]], args: argparse.Namespace) -> None:
    """Exits with status 1 if a target was missed or a scenario failed."""

    def attempt(name: str) -> bool:
        try:
            figures = medians(scenarios[name], args)
        except (Exception, SystemExit) as error:
            print(f"{name:35}FAILED: {error!r}", file=sys.stderr)
            return False
        for it in figures:
            as_json = json.dumps({"scenario": name, **asdict(it), "met": it.met})
            print(as_json if args.json else f"{name:35}{it}", flush=True)
        return all(figure.met for figure in figures)

    def named(name: str) -> list[str]:
        found = fnmatch.filter(scenarios, name) + fnmatch.filter(scenarios, f"{name}/*")
        return found or sys.exit(f"no scenario matches {name}: see --list")

    chosen = dict.fromkeys(found for name in args.names or ["*"] for found in named(name))
    if args.list:
        return print("\n".join(chosen))
    for number in SIGNALS:
        signal.signal(number, stop)
    # A thread that times requests must not wait long for another.
    sys.setswitchinterval(0.0002)
    passed = [attempt(name) for name in chosen]
    if not args.json:
        print(f"{sum(passed)} of {len(passed)} scenarios met every target")
    sys.exit(not all(passed))
