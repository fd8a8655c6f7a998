"""A filesystem on a loop device of its own, fixtures that cap a script on it, and ways to look at processes."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import rig
from serving import MIB, PATIENCE_SECONDS, run, sparse_file, wait_until

NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
EXT4 = "mkfs.ext4 -q -b4096 -E nodiscard,lazy_journal_init=1"
# The size in MiB, the command that makes it, and the options of its mount.
FILESYSTEMS = {
    "ext4": (256, EXT4, "noinit_itable"),
    "no-journal": (128, f"{EXT4} -O ^has_journal", "noinit_itable"),
    "xfs": (320, "mkfs.xfs -q", "defaults"),
    "btrfs": (256, "mkfs.btrfs -q", "defaults"),
}
SCALES = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "us": 1e-6, "ms": 1e-3, "s": 1}


class Disk:
    """`folder` holds `old`, 8 MiB that are not cached."""

    def __init__(self, image, device, folder):
        self.image, self.device, self.folder = image, device, folder
        self.number = Path(f"/sys/block/{device.name}/dev").read_text().strip()

    def written_bytes(self):
        return int(Path(f"/sys/block/{self.device.name}/stat").read_text().split()[6]) * 512

    def synced_bytes(self):
        """What has been written once nothing is dirty."""
        run("sync", "--file-system", self.folder)
        return self.written_bytes()

    def size(self, name):
        return (self.folder / name).stat().st_size if (self.folder / name).exists() else 0

    def limit_file(self, cgroup):
        return cgroup / ("blkio.throttle.read_bps_device" if rig.BLKIO.exists() else "io.max")

    def set_read_limit(self, cgroup, limit):
        self.limit_file(cgroup).write_text(f"{self.number} {'' if rig.BLKIO.exists() else 'rbps='}{limit}")

    def read_limit(self, cgroup):
        rows = [line.split() for line in self.limit_file(cgroup).read_text().splitlines()]
        values = [row[1].removeprefix("rbps=") for row in rows if row[0] == self.number]
        return int(values[0]) if values and values[0] != "max" else None


@contextlib.contextmanager
def formatted_disk(folder, filesystem):
    mib, mkfs, options = FILESYSTEMS[filesystem]
    image = sparse_file(folder / "disk", mib * MIB)
    with rig.loop_device(image) as device:
        run(*mkfs.split(), device)
        with rig.mounted(device, "-o", options) as mount:
            mount.chmod(0o777)
            run("dd", "if=/dev/zero", f"of={mount}/old", "bs=1M", "count=8", "oflag=direct", "conv=fsync")
            yield Disk(image, device, mount)


def ext4_disk(folder):
    return formatted_disk(folder, "ext4")


def state(pid):
    """As `ps` shows it, or None once it has gone."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def parent(pid):
    return int(read_proc(pid, "stat").rpartition(") ")[2].split()[1])


def is_held(pid):
    return state(pid) == "t"


def has_ended(pid):
    return state(pid) in (None, "Z")


def read_proc(pid, name):
    """Empty once it has gone."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/{name}").read_text()
    return ""


def children(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        lists = [read_proc(pid, f"task/{task}/children") for task in os.listdir(f"/proc/{pid}/task")]
        return [int(child) for child in " ".join(lists).split()]
    return []


def family(pid):
    return [pid, *(member for child in children(pid) for member in family(child))]


def runs(pid, subcommand):
    return read_proc(pid, "cmdline").split("\0")[1:2] == [subcommand]


def helper_of(pid, subcommand):
    """Waits for the child that runs `iofair SUBCOMMAND`."""
    wait_until(lambda: any(runs(child, subcommand) for child in children(pid)))
    return next(child for child in children(pid) if runs(child, subcommand))


def command_of(front):
    """Waits for the command of an `iofair run`, which is the child of its pacer."""
    pacer = helper_of(front, "keep")
    wait_until(lambda: children(pacer))
    return children(pacer)[0]


def own_cgroups(pid):
    """The cgroups that `iofair run` made under this number."""
    # Unlike a glob, a walk does not fail when somebody else's cgroup goes meanwhile.
    return [path for path, _, _ in os.walk("/sys/fs/cgroup") if re.match(rf"iofair-{pid}\b", Path(path).name)]


def python(code):
    """A shell command that runs the code."""
    return shlex.join([sys.executable, "-c", code])


def trickle(name, mib, first=""):
    """A shell command that writes at 6 MB/s or less. A burst could end between two of iofair's looks."""
    return python(f"""{first}
import os, time
file = os.open("{name}", os.O_WRONLY | os.O_CREAT)
for _ in range({round(mib * 32)}):
    os.write(file, bytes(32768))
    time.sleep(0.005)
""")


class Job(subprocess.Popen):
    """A process that ends with the test, and takes its descendants along."""

    served = None

    def __init__(self, command, **options):
        self.began = time.monotonic()
        super().__init__(command, text=True, **({"stderr": subprocess.PIPE} | options))

    def go(self):
        """Answers a `read` in its script. Its time counts from here."""
        self.began = time.monotonic()
        print(file=self.stdin, flush=True)
        return self

    def finish(self, status=0):
        self.output, self.said = self.communicate(timeout=PATIENCE_SECONDS / 2)
        self.seconds = time.monotonic() - self.began
        assert self.returncode == status, self.said
        return self

    def figure(self, name):
        """A figure of the summary, in bytes or seconds."""
        found = re.search(rf"\b{name} ([\d.]+)(\w+)\b.*; mechanism: ", self.said)
        assert found, self.said
        return float(found[1]) * SCALES[found[2]]

    def __exit__(self, *_):
        members = family(self.pid) if self.poll() is None else []
        for pid in members:
            # The pacer is left to remove its cgroup.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT if runs(pid, "keep") else signal.SIGKILL)
        wait_until(lambda: all(map(has_ended, members)))
        super().__exit__(None, None, None)


def reading_now_and_then(cgroup, folder):
    """A job that keeps a cgroup active on the disk under a folder, and never lacks its share."""
    device = run("findmnt", "--noheadings", "--output=SOURCE", "--target", folder).strip()
    read = f"dd if={device} of=/dev/null bs=4k count=1 iflag=direct status=none"
    return Job([*rig.inside(cgroup), "sh", "-c", f"while {read}; do sleep 0.1; done"])


# A test module takes these fixtures by assigning them to names of its own.
@pytest.fixture
def disk(request, folder, cleanup):
    return cleanup(formatted_disk(folder, getattr(request, "param", "ext4")))


@pytest.fixture
def top(cleanup):
    return cleanup(rig.cgroups("web-1", "web-2", "stranger"))


@pytest.fixture
def policy(top, disk):
    return lambda keys: f'cgroup-root = "{top}"\n[group.web]\ncgroup = "web-*"\ndisk = "{disk.folder}"\n{keys}\n'


@pytest.fixture(params=["root", "nobody"])
def way(request):
    """Who runs `iofair run`. A test may also ask for "serve": the daemon, and a script in its cgroup `web-1`."""
    return request.param


@pytest.fixture
def iofair(way, folder):
    """The words that run iofair as that user."""
    folder.chmod(0o755)
    return [*NOBODY, shutil.copy(rig.IOFAIR, folder)] if way == "nobody" else [os.path.abspath(rig.IOFAIR)]


@pytest.fixture
def start(request, way, iofair, disk, daemon, cleanup):
    """Starts a shell script in the disk's folder, under the flags of `iofair run` or the keys of the same names."""

    def start(flags, script, **options):
        served, prefix = None, [*iofair, "run", "--disk", ".", *flags.split(), "--"]
        if way == "serve":
            keys = re.sub(r"--(\S+) (\S+) ?", r'\1 = "\2"\n', flags)
            served = daemon(request.getfixturevalue("policy")(keys)).start()
            prefix = rig.inside(request.getfixturevalue("top") / "web-1")
        job = cleanup(Job([*prefix, "sh", "-c", script], cwd=disk.folder, **options))
        job.served = served
        return job

    return start


every_way = pytest.mark.parametrize("way", ["root", "nobody", "serve"])
