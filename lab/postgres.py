"""A pgbench database for the lab: makes it, serves it, and times its transactions."""

import contextlib
import math
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import fio
import rig

# Small buffers, so that the disk matters, and no work that comes at moments of its own.
SETTINGS = "shared_buffers=8MB listen_addresses= autovacuum=off max_wal_size=64MB log_min_messages=panic"
START_SECONDS = 60


def program(name: str) -> str:
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    if not found:
        raise SystemExit(f"no {name}: install Debian's package postgresql")
    return str(found[-1])


def client(name: str, sockets: Path, *options: str) -> list[str]:
    return [program(name), "--host", str(sockets), "--username", "lab", *options]


@contextlib.contextmanager
def server(data: Path, prefix: list[str]) -> Iterator[Path]:
    """Yields the folder of its socket. `prefix` are words that go before its command."""
    with rig.scratch() as sockets:
        shutil.chown(sockets, "nobody")
        options = ["-D", str(data), "-k", str(sockets), *(f"--{setting}" for setting in SETTINGS.split())]
        command = [*prefix, *rig.NOBODY, "env", "--chdir=/", program("postgres"), *options]
        with rig.running(command, sockets / ".s.PGSQL.5432"):
            deadline = time.monotonic() + START_SECONDS
            while subprocess.run(client("pg_isready", sockets, "--quiet"), timeout=START_SECONDS).returncode:
                if time.monotonic() > deadline:
                    raise SystemExit("PostgreSQL did not start")
                time.sleep(0.1)
            yield sockets


def create(data: Path) -> None:
    """A database of 150 MB, in a new folder."""
    data.mkdir()
    shutil.chown(data, "nobody")
    initdb = [*rig.NOBODY, program("initdb"), "--pgdata", str(data), "--username", "lab", "--auth=trust", "--no-sync"]
    subprocess.run(initdb, cwd="/", check=True, capture_output=True, env=os.environ | {"LC_ALL": "C"}, timeout=300)
    with server(data, []) as sockets:
        fill = client("pgbench", sockets, "--initialize", "--scale=10", "postgres")
        subprocess.run(fill, check=True, capture_output=True, timeout=300)


@contextlib.contextmanager
def background_bench(sockets: Path, seconds: float, log: list[fio.Request]) -> Iterator[None]:
    """Runs pgbench beside the block, waits for its end, and adds its transactions to `log`."""
    command = client(
        "pgbench", sockets, "--no-vacuum", "--log", f"--time={math.ceil(seconds)}", "--client=4", "postgres"
    )
    with rig.scratch() as folder, subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            yield
            if process.wait(seconds + 120):
                raise SystemExit(f"pgbench failed with status {process.returncode}")
        finally:
            process.kill()
        lines = (line.split() for file in folder.iterdir() for line in file.read_text().splitlines())
        log += [fio.Request(int(f[4]) + int(f[5]) / 1e6, int(f[2]) / 1e6, 0) for f in lines]
