"""A filesystem on a loop device of its own, and ways to look at cgroups and processes."""

import contextlib
from pathlib import Path

import rig
from serving import MIB, run, sparse_file

NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


class Disk:
    """`folder` holds `old`, 8 MiB that are not cached."""

    def __init__(self, device, folder):
        self.device, self.folder = device, folder
        self.number = Path(f"/sys/block/{device.name}/dev").read_text().strip()

    def written_bytes(self):
        return int(Path(f"/sys/block/{self.device.name}/stat").read_text().split()[6]) * 512

    def limit_file(self, cgroup):
        return cgroup / ("blkio.throttle.read_bps_device" if rig.BLKIO.exists() else "io.max")

    def set_read_limit(self, cgroup, limit):
        self.limit_file(cgroup).write_text(f"{self.number} {'' if rig.BLKIO.exists() else 'rbps='}{limit}")

    def read_limit(self, cgroup):
        rows = [line.split() for line in self.limit_file(cgroup).read_text().splitlines()]
        values = [row[1].removeprefix("rbps=") for row in rows if row[0] == self.number]
        return int(values[0]) if values and values[0] != "max" else None


@contextlib.contextmanager
def ext4_disk(folder):
    with rig.loop_device(sparse_file(folder / "disk", 256 * MIB)) as device:
        run("mkfs.ext4", "-q", "-b4096", "-E", "nodiscard,lazy_journal_init=1", device)
        with rig.mounted(device, "-o", "noinit_itable") as mount:
            mount.chmod(0o777)
            run("dd", "if=/dev/zero", f"of={mount}/old", "bs=1M", "count=8", "oflag=direct", "conv=fsync")
            yield Disk(device, mount)


def state(pid):
    """As `ps` shows it, or None once it has gone."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def own_cgroups(pid):
    """The cgroups that `iofair run` made under this number."""
    return list(Path("/sys/fs/cgroup").glob(f"**/iofair-{pid}*"))
