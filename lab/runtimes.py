"""A Podman of the lab's own, which shares no storage, settings, network or runtime files with the machine's."""

import contextlib
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import rig

PATIENCE_SECONDS = 60
IMAGE = "localhost/busybox"
# Some of Podman's and runc's paths there have no option, so they get empty folders in a mount namespace.
HIDDEN = "/run /var/lib /var/cache /dev/shm /etc/containers /etc/cni"
SETTINGS = """
[containers]
# Podman's own are higher than a machine may allow.
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
# Debian's crun refuses a machine that has both versions of cgroups.
runtime = "runc"
"""


@dataclass
class Podman:
    home: Path
    cgroup: Path
    # The process that holds its namespaces.
    holder: int

    def ask(self, *arguments: str | Path) -> str:
        settings = {"CONTAINERS_CONF": "containers.conf", "CONTAINERS_STORAGE_CONF": "storage.conf", "TMPDIR": "tmp"}
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(self.home)}
        env |= {name: str(self.home / file) for name, file in settings.items()}
        command = ["nsenter", f"--target={self.holder}", "--mount", "--net", "podman"]
        command += [f"--{name}={self.home / name}" for name in ("root", "runroot", "tmpdir")]
        done = subprocess.run([*command, *arguments], env=env, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        if done.returncode:
            raise RuntimeError(f"podman {arguments[0]} failed: {done.stderr.strip()}")
        return done.stdout.strip()

    def start(self, script: str) -> tuple[rig.Family, Path]:
        """Runs a shell script in a new container. Returns its processes and its cgroup."""
        options = ["--detach", "--pull=never", "--network=none", "--log-driver=none", f"--pidfile={self.home}/pid"]
        parent = f"--cgroup-parent=/{self.cgroup.parent.name}/{self.cgroup.name}"
        name = self.ask("run", *options, parent, IMAGE, "/bin/sh", "-c", script)
        return rig.Family(int((self.home / "pid").read_text())), self.cgroup / f"libpod-{name}"

    def remove_containers(self) -> None:
        """With no grace, since a shell that is a container's first process ignores SIGTERM."""
        self.ask("rm", "--force", "--time=0", "--all")


def busybox_archive(folder: Path) -> Path:
    programs = folder / "image/bin"
    programs.mkdir(parents=True)
    shutil.copy("/bin/busybox", programs)
    for name in ("sh", "dd"):
        (programs / name).symlink_to("busybox")
    return Path(shutil.make_archive(str(folder / "image"), "tar", programs.parent))


def remove_twins(top: Path) -> None:
    """On cgroup v1 the runtime makes a cgroup of the same name in every tree."""
    for twin in rig.BLKIO.parent.glob(f"*/{top.name}"):
        if twin.resolve() != top:
            rig.remove_cgroups(twin)


@contextlib.contextmanager
def private(home: Path, cgroup: Path) -> Iterator[Podman]:
    """Keeps its files in the new folder `home`, and its containers in `cgroup`, a child from `rig.cgroups`."""
    if not shutil.which("podman"):
        raise SystemExit("no podman: install Debian's packages podman and runc")
    (home / "tmp").mkdir(parents=True)
    (home / "containers.conf").write_text(SETTINGS)
    storage = f'[storage]\ndriver = "overlay"\ngraphroot = "{home}/root"\nrunroot = "{home}/runroot"\n'
    (home / "storage.conf").write_text(storage)
    (home / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    # The guest's temporary folders, and so `home`, lie in /run.
    script = f"""cd "$0"
        for folder in {HIDDEN}; do mount --no-mtab -t tmpfs lab $folder; done
        mkdir -p "$0"; mount --no-mtab --no-canonicalize --bind . "$0"
        cp policy.json /etc/containers; touch ready; exec sleep infinity"""
    command = ["unshare", "--mount", "--propagation=private", "--net", "sh", "-ec", script, str(home)]
    with contextlib.ExitStack() as stack:
        stack.callback(remove_twins, cgroup.parent)
        podman = Podman(home, cgroup, stack.enter_context(rig.running(command, home / "ready")).pid)
        podman.ask("import", busybox_archive(home), IMAGE)
        stack.callback(rig.wait_until_empty, cgroup)
        stack.callback(podman.remove_containers)
        yield podman
