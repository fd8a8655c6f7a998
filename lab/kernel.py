"""Block devices and jobs in cgroups, for scenarios that run on this kernel or, with --guest, on cgroup v2."""

import argparse
import contextlib
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import rig
import scorecard

PROFILES = {"ssd": "ssd", "fast": "size_mib=256"}
# In the guest, the devices that the host has provided.
PROVIDED: dict[str, Path] = {}
BUFFERED_WRITER = "rw=write bs=128k ioengine=psync direct=0 size=700m fallocate=none create_on_open=1 invalidate=0"


def shell(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def device_bytes(device: Path) -> tuple[int, int]:
    """Read and written."""
    fields = Path(f"/sys/block/{device.name}/stat").read_text().split()
    return int(fields[2]) * 512, int(fields[6]) * 512


def moved_bytes(device: Path) -> int:
    return sum(device_bytes(device))


@contextlib.contextmanager
def disk(profile: str) -> Iterator[Path]:
    """A block device: over the model `ssd`, or over memory."""
    if PROVIDED:
        yield PROVIDED[profile]
        return
    with rig.model_disk(PROFILES[profile]) as file, rig.loop_device(file, "--direct-io=on") as device:
        yield device


@contextlib.contextmanager
def ext4(device: Path, *size: str) -> Iterator[Path]:
    shell("mkfs.ext4", "-qF", "-b4096", "-E", "nodiscard,lazy_journal_init=1", device, *size)
    with rig.mounted(device, "-o", "noinit_itable") as folder:
        folder.chmod(0o777)
        yield folder


def uncached_file(path: Path, mib: int) -> Path:
    shell("dd", "if=/dev/zero", f"of={path}", "bs=1M", f"count={mib}", "oflag=direct", "conv=fsync", "status=none")
    return path


def timing(seconds: float, ramp: float) -> rig.Timing:
    """Jobs take seconds to start on the guest's emulated CPU."""
    return rig.Timing(seconds, ramp, 5 if PROVIDED else 1)


@contextlib.contextmanager
def background_fio(
    prefixes: dict[str, list[str]], jobs: dict[str, str], timing: rig.Timing, logs: dict[str, list[rig.Request]]
) -> Iterator[None]:
    """As `rig.background_fio`, with a fio for each job, after its prefix. fio's own `cgroup` crashes on cgroup v1."""
    with rig.scratch() as folder, contextlib.ExitStack() as stack:
        processes = []
        for name, options in jobs.items():
            (folder / name).write_text(rig.job_file("run", {name: options}, timing))
            command = [*prefixes[name], "fio", "--thread", "--max-jobs=2", name]
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)))
            stack.callback(processes[-1].kill)
        yield
        for process in processes:
            if process.wait(timing.runtime + 120):
                raise SystemExit(f"fio failed with status {process.returncode}")
        logs |= {name: rig.read_log(folder, "run", name) for name in jobs}


def fio_in(top: Path, jobs: dict[str, str], timing: rig.Timing) -> dict[str, rig.Result]:
    """Runs each job in the cgroup of its name."""
    logs: dict[str, list[rig.Request]] = {}
    with background_fio({name: rig.inside(top / name) for name in jobs}, jobs, timing, logs):
        pass
    return rig.measure(logs, timing)


def run_in_guest(arguments: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(rig.scratch())
        files = [stack.enter_context(rig.model_disk(profile)) for profile in PROFILES.values()]
        drives = [f"file={file},cache=none,aio=native,file.locking=off,format=raw,if=virtio" for file in files]
        script = "for q in /sys/block/vd*/queue; do echo none >$q/scheduler; done\n"
        script += shlex.join([str(Path(sys.argv[0]).resolve()), "--provided", *arguments]) + " || touch missed"
        options = [word for drive in drives for word in ("-drive", drive)]
        print(rig.guest(folder, script, *options, seconds=1800), end="")
        sys.exit((folder / "missed").exists())


def parser(description: str | None) -> argparse.ArgumentParser:
    options = scorecard.parser(description)
    options.set_defaults(jobs=1)
    options.add_argument("--guest", action="store_true", help="under the guest's kernel, on virtio disks")
    options.add_argument("--provided", action="store_true", help=argparse.SUPPRESS)
    return options


def main(scenarios: list[scorecard.Scenario], args: argparse.Namespace) -> None:
    rig.clean_up_on_sigterm()
    if args.guest:
        return run_in_guest([word for word in sys.argv[1:] if word != "--guest"])
    if args.provided:
        PROVIDED.update(zip(PROFILES, (Path("/dev/vda"), Path("/dev/vdb")), strict=True))
    scorecard.main(scenarios, args)
