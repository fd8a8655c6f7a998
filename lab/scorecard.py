"""Runs named scenarios, side by side where they allow it, and prints each figure beside its target."""

import argparse
import fnmatch
import json
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass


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


@dataclass
class Scenario:
    name: str
    run: Callable[[], Iterable[Figure]]
    # It needs the real disk or a whole core, so nothing runs beside it.
    alone: bool = False


def show(scenario: str, figures: Iterable[Figure], as_json: bool) -> bool:
    """Returns whether every target was met."""
    figures = list(figures)
    lines = [
        json.dumps({"scenario": scenario, **asdict(f), "met": f.met}) if as_json else f"{scenario:35}{f}"
        for f in figures
    ]
    print("".join(f"{line}\n" for line in lines), end="", flush=True)
    return all(figure.met for figure in figures)


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("names", nargs="*", help="scenarios, by their beginning or a glob; default: all")
    options.add_argument("--list", action="store_true", help="name the scenarios and run none")
    options.add_argument("--jobs", type=int, default=4, help="how many run side by side")
    options.add_argument("--json", action="store_true", help="one JSON object a line")
    return options


def main(scenarios: list[Scenario], args: argparse.Namespace) -> None:
    """Exits with status 1 if a target was missed or a scenario failed."""

    def attempt(scenario: Scenario) -> bool:
        try:
            return show(scenario.name, scenario.run(), args.json)
        except (Exception, SystemExit) as error:
            print(f"{scenario.name:35}FAILED: {error!r}", file=sys.stderr)
            return False

    def named(name: str) -> list[Scenario]:
        found = [scenario for scenario in scenarios if fnmatch.fnmatch(scenario.name, f"{name}*")]
        return found or sys.exit(f"no scenario matches {name}: see --list")

    chosen = {scenario.name: scenario for name in args.names or [""] for scenario in named(name)}
    if args.list:
        return print("\n".join(chosen))
    # A thread that times requests must not wait long for one that reads logs.
    sys.setswitchinterval(0.0002)
    with ThreadPoolExecutor(args.jobs) as pool:
        passed = list(pool.map(attempt, [scenario for scenario in chosen.values() if not scenario.alone]))
    passed += [attempt(scenario) for scenario in chosen.values() if scenario.alone]
    if not args.json:
        print(f"{sum(passed)} of {len(passed)} scenarios met every target")
    sys.exit(not all(passed))
