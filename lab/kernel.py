"""Block devices and the kernel's own controls, for scenarios on this kernel or, with --guest, on cgroup v2."""

import argparse
import contextlib
import functools
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import fio
import rig
import scorecard

PROFILES = {"ssd": "ssd", "fast": "size_mib=256"}
# In the guest, the devices that the host has provided.
PROVIDED: dict[str, Path] = {}
NO_SCHEDULERS = "for q in /sys/block/vd*/queue; do echo none >$q/scheduler; done"


@contextlib.contextmanager
def disk(profile: str) -> Iterator[Path]:
    """A block device: over the model `ssd`, or over memory."""
    if PROVIDED:
        yield PROVIDED[profile]
        return
    with rig.model_disk(PROFILES[profile]) as file, rig.direct_device(file) as device:
        yield device


@contextlib.contextmanager
def ext4(device: Path) -> Iterator[Path]:
    rig.call("mkfs.ext4", "-qF", "-b4096", "-E", "nodiscard,lazy_journal_init=1", device)
    with rig.mounted(device, "-o", "noinit_itable") as folder:
        folder.chmod(0o777)
        yield folder


def timing(seconds: float, ramp: float) -> fio.Timing:
    """Jobs take seconds to start on the guest's emulated CPU."""
    return fio.Timing(seconds, ramp, 5 if PROVIDED else 1)


@functools.cache
def bare_speed(file: Path, options: str) -> fio.Result:
    return fio.one(f"{options} {fio.on_slice(file, 0, 768)}", 2)


def iocost_model(file: Path) -> str:
    """iocost gets what iofair does not: a cost model measured beforehand. That writes over the model disk."""
    model = "ctrl=user model=linear"
    for side in ("read", "write"):
        model += f" {side[0]}bps={bare_speed(file, f'rw={side} bs=512k iodepth=4').mbps * 1e6:.0f}"
        for name, pattern in (("seqiops", side), ("randiops", f"rand{side}")):
            model += f" {side[0]}{name}={bare_speed(file, f'rw={pattern} bs=4k iodepth=32').iops:.0f}"
    return model


def switches(control: str, weights: dict[Path, int], model: str, qos: str) -> tuple[str, str]:
    """The shell commands that turn `bfq` or `iocost` on and off for /dev/vda. They are for the guest only."""

    def write(file: str) -> str:
        return "; ".join(f"echo {weight} >{cgroup}/{file}" for cgroup, weight in weights.items())

    queue, number, cost = "/sys/block/vda/queue", "$(cat /sys/block/vda/dev)", "/sys/fs/cgroup/io.cost"
    if control == "bfq":
        on = f"echo bfq >{queue}/scheduler; echo 0 >{queue}/iosched/low_latency; {write('io.bfq.weight')}"
        return on, f"echo none >{queue}/scheduler"
    on = f"echo {number} {model} >{cost}.model; echo {number} enable=1 ctrl=user {qos} >{cost}.qos"
    return f"{on}; {write('io.weight')}", f"echo {number} enable=0 >{cost}.qos"


def main(scenarios: scorecard.Scenarios, args: argparse.Namespace, guest_cpus: int = 1) -> None:
    """With --guest, the script calls itself there."""
    if args.provided:
        PROVIDED.update(zip(PROFILES, (Path("/dev/vda"), Path("/dev/vdb")), strict=True))
    if args.provided or not args.guest:
        return scorecard.main(scenarios, args)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(rig.scratch())
        drives = [word for it in PROFILES.values() for word in rig.drive(stack.enter_context(rig.model_disk(it)))]
        command = shlex.join([str(Path(sys.argv[0]).resolve()), "--provided", *sys.argv[1:]])
        script = f"{NO_SCHEDULERS}\nbusybox ip link set lo up\nmount -t tmpfs none /var/tmp\n{command} || touch missed"
        print(rig.guest(folder, script, "-smp", str(guest_cpus), *drives, seconds=3600), end="")
        sys.exit((folder / "missed").exists())


def parser(description: str | None, seconds: float | None = None, ramp: float | None = None) -> argparse.ArgumentParser:
    options = scorecard.parser(description, seconds, ramp)
    options.add_argument("--guest", action="store_true", help="under the guest's kernel, on virtio disks")
    options.add_argument("--provided", action="store_true", help=argparse.SUPPRESS)
    return options
