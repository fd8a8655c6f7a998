"""Runs fio with a log of each request, and measures all jobs over one window."""

import contextlib
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import rig

PATTERNS = {
    "rand": "rw=randread bs=4k iodepth=1",
    "seq": "rw=read bs=128k iodepth=2",
    "write": "rw=write bs=512k iodepth=4",
    "deep": "rw=randread bs=4k iodepth=32",
}
BUFFERED_WRITER = "rw=write bs=128k ioengine=psync direct=0 size=700m fallocate=none create_on_open=1 invalidate=0"


class Request(NamedTuple):
    end: float  # seconds since the epoch
    seconds: float
    size: int


class Result(NamedTuple):
    """What one job got."""

    mbps: float
    iops: float
    p99_ms: float
    worst_ms: float


@dataclass
class Timing:
    """Results count over `seconds`, starting `ramp` seconds after the last job began."""

    seconds: float
    ramp: float
    margin: float = 1  # how far apart the jobs may begin

    @property
    def runtime(self) -> float:
        return self.ramp + self.seconds + self.margin


Jobs = dict[str, str]  # by name, their space-separated options
Logs = dict[str, list[Request]]


def over_nbd(socket: Path, export: str) -> str:
    return f"ioengine=nbd uri=nbd+unix:///{export}?socket={socket}"


def on_slice(path: Path | str, number: int, mib: int) -> str:
    return f"ioengine=libaio filename={path} offset={number * mib}m size={mib}m"


def job_file(common: str, jobs: Jobs) -> str:
    sections = {"global": f"direct=1 time_based {common}"} | jobs
    return "".join(f"[{name}]\n" + "\n".join(text.split()) + "\n" for name, text in sections.items())


def logging_job_file(run: str, jobs: Jobs, timing: Timing) -> str:
    common = f"runtime={timing.runtime * 1000:.0f}ms norandommap randrepeat=0"
    logged = {name: f"{options} write_lat_log={run}.{name}" for name, options in jobs.items()}
    return job_file(f"{common} log_unix_epoch=1 per_job_logs=0 log_entries=65536", logged)


def read_logs(folder: Path, run: str, jobs: Iterable[str]) -> Logs:
    def read(job: str) -> list[Request]:
        fields = (line.split(",") for line in (folder / f"{run}.{job}_lat.log").read_text().splitlines())
        return [Request(int(f[0]) / 1e3, int(f[1]) / 1e9, int(f[3])) for f in fields]

    return {job: read(job) for job in jobs}


def began(log: list[Request]) -> float:
    return log[0].end - log[0].seconds


def during(log: list[Request], start: float, seconds: float) -> Result:
    inside = [request for request in log if start <= request.end < start + seconds]
    latencies = sorted(request.seconds for request in inside) or [seconds]
    mbps = sum(request.size for request in inside) / seconds / 1e6
    return Result(mbps, len(inside) / seconds, latencies[len(latencies) * 99 // 100] * 1e3, latencies[-1] * 1e3)


def with_stragglers(log: list[Request], start: float, seconds: float) -> Result:
    """Latencies include the requests that were under way at the end, which would hide a stall that outlasts it."""
    end = start + seconds
    clipped = [each._replace(end=start) for each in log if each.end >= start and each.end - each.seconds < end]
    rates, latencies = during(log, start, seconds), during(clipped, start, seconds)
    return Result(rates.mbps, rates.iops, latencies.p99_ms, latencies.worst_ms)


def window_start(logs: Logs, timing: Timing) -> float:
    beginnings = [began(log) for log in logs.values()]
    if (spread := max(beginnings) - min(beginnings)) > timing.margin:
        raise SystemExit(f"the jobs began {spread:.1f} s apart; is the machine busy?")
    return max(beginnings) + timing.ramp


def measure(logs: Logs, timing: Timing) -> dict[str, Result]:
    """fio's own windows, one for each job, flatter bursty service."""
    start = window_start(logs, timing)
    return {job: during(log, start, timing.seconds) for job, log in logs.items()}


def total(results: dict[str, Result]) -> float:
    return sum(result.mbps for result in results.values())


@contextlib.contextmanager
def background(
    jobs: Jobs, timing: Timing, logs: Logs, prefixes: dict[str, list[str]] | None = None
) -> Iterator[dict[str, subprocess.Popen[bytes]]]:
    """Runs fio beside the block, waits for its end, and adds each job's requests to `logs`.

    With `prefixes`, each job has a fio of its own, after those words. fio's own `cgroup` crashes on cgroup v1.
    """
    with rig.scratch() as folder, contextlib.ExitStack() as stack:
        processes = {}
        for name, prefix in (prefixes or {"all": []}).items():
            own = {name: jobs[name]} if prefixes else jobs
            (folder / name).write_text(logging_job_file("run", own, timing))
            command = [*prefix, "fio", "--thread", f"--max-jobs={len(own) + 1}", name]
            processes[name] = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL))
            stack.callback(processes[name].kill)
        yield processes
        for process in processes.values():
            if process.wait(timing.runtime + 120):
                raise SystemExit(f"fio failed with status {process.returncode}")
        logs |= read_logs(folder, "run", jobs)


def logged(jobs: Jobs, timing: Timing, prefixes: dict[str, list[str]] | None = None) -> Logs:
    logs: Logs = {}
    with background(jobs, timing, logs, prefixes):
        return logs


def run(jobs: Jobs, timing: Timing, prefixes: dict[str, list[str]] | None = None) -> dict[str, Result]:
    return measure(logged(jobs, timing, prefixes), timing)


def one(job: str, seconds: float, ramp: float = 0.5) -> Result:
    return run({"only": job}, Timing(seconds, ramp, 0))["only"]
