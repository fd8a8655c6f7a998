"""A Podman and a Docker of the lab's own, which share no storage, settings, network or socket with the machine's."""

import contextlib
import http.server
import json
import shutil
import socket
import socketserver
import subprocess
import threading
import time
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import rig

IMAGE = "localhost/busybox"
# Some of the runtimes' paths there have no option, so they get empty folders in a mount namespace.
HIDDEN = "/run /var/lib /var/cache /dev/shm /etc/containers /etc/cni /etc/docker /opt"
PODMAN_SETTINGS = """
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
DOCKER_OFFLINE = "--bridge=none --iptables=false --ip-forward=false --ip-masq=false --log-level=error"


@dataclass
class Runtime:
    cgroup: Path
    socket: Path
    # The words and the environment of its command, and of its API's server.
    client: list[str]
    server: list[str]
    env: dict[str, str]
    patience_seconds: float = 60

    def ask(self, *arguments: str | Path) -> str:
        command = [*self.client, *arguments]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=self.patience_seconds)
        if done.returncode:
            raise RuntimeError(f"{arguments[0]} failed: {done.stderr.strip()}")
        return done.stdout.strip()

    def start(self, script: str, *options: str) -> Path:
        """Runs a shell script in a new container, and returns its cgroup."""
        common = ["--detach", "--pull=never", "--network=none", "--log-driver=none", "--stop-timeout=0"]
        parent = f"--cgroup-parent=/{self.cgroup.parent.name}/{self.cgroup.name}"
        name = self.ask("run", *common, parent, *options, IMAGE, "/bin/sh", "-c", script)
        return next(self.cgroup.glob(f"*{name}"))

    def remove_containers(self) -> None:
        """With no grace, since a shell that is a container's first process ignores SIGTERM."""
        if names := self.ask("ps", "--all", "--quiet").split():
            self.ask("rm", "--force", *names)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        self.socket.unlink(missing_ok=True)
        with rig.running(self.server, self.socket, self.env):
            yield


def busybox_archive(folder: Path) -> Path:
    programs = folder / "image/bin"
    programs.mkdir(parents=True)
    shutil.copy("/bin/busybox", programs)
    for name in ("sh", "dd", "sleep"):
        (programs / name).symlink_to("busybox")
    return Path(shutil.make_archive(str(folder / "image"), "tar", programs.parent))


def remove_twins(top: Path) -> None:
    """On cgroup v1 the runtime makes a cgroup of the same name in every tree."""
    for twin in rig.BLKIO.parent.glob(f"*/{top.name}"):
        if twin.resolve() != top:
            rig.remove_cgroups(twin)


@contextlib.contextmanager
def namespaces(home: Path, cgroup: Path) -> Iterator[list[str]]:
    """Yields the words that run a command with its own mounts and network, and the kernel's settings read-only."""
    # The guest's temporary folders, and so `home`, lie in /run.
    script = f"""cd "$0"
        for folder in {HIDDEN}; do [ ! -d $folder ] || mount --no-mtab -t tmpfs lab $folder; done
        mkdir -p "$0"; mount --no-mtab --no-canonicalize --bind . "$0"
        mount --no-mtab --bind -o ro /proc/sys/kernel /proc/sys/kernel
        [ ! -e policy.json ] || cp policy.json /etc/containers; touch ready; exec sleep infinity"""
    command = ["unshare", "--mount", "--propagation=private", "--net", "sh", "-ec", script, str(home)]
    with contextlib.ExitStack() as stack:
        stack.callback(remove_twins, cgroup.parent)
        holder = stack.enter_context(rig.running(command, home / "ready"))
        stack.callback(rig.wait_until_empty, cgroup)
        yield ["nsenter", f"--target={holder.pid}", "--mount", "--net"]


@contextlib.contextmanager
def podman(home: Path, cgroup: Path) -> Iterator[Runtime]:
    """Keeps its files in the new folder `home`, and its containers in `cgroup`, a child from `rig.cgroups`."""
    if not shutil.which("podman"):
        raise SystemExit("no podman: install Debian's packages podman and runc")
    (home / "tmp").mkdir(parents=True)
    (home / "containers.conf").write_text(PODMAN_SETTINGS)
    storage = f'[storage]\ndriver = "overlay"\ngraphroot = "{home}/root"\nrunroot = "{home}/runroot"\n'
    (home / "storage.conf").write_text(storage)
    (home / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    settings = {"CONTAINERS_CONF": "containers.conf", "CONTAINERS_STORAGE_CONF": "storage.conf", "TMPDIR": "tmp"}
    env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(home)}
    env |= {name: str(home / file) for name, file in settings.items()}
    with namespaces(home, cgroup) as inside:
        client = [*inside, "podman", *(f"--{name}={home / name}" for name in ("root", "runroot", "tmpdir"))]
        server = [*client, "system", "service", "--time=0", f"unix://{home}/api"]
        runtime = Runtime(cgroup, home / "api", client, server, env)
        runtime.ask("import", busybox_archive(home), IMAGE)
        try:
            yield runtime
        finally:
            runtime.remove_containers()


def docker_path() -> str:
    """Debian's programs, unpacked and not installed, since their packages would start servers."""
    root = rig.unpacked("docker.io", "containerd")
    return f"{root}/usr/sbin:{root}/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@contextlib.contextmanager
def docker(home: Path, cgroup: Path) -> Iterator[Runtime]:
    """As `podman`. Its commands work only while it is `serving`, and its containers outlast that."""
    home.mkdir(parents=True)
    (home / "daemon.json").write_text(json.dumps({"deprecated-key-path": f"{home}/key.json"}))
    # `container` keeps it from loading an AppArmor profile.
    env = {"PATH": docker_path(), "HOME": str(home), "container": "lab"}
    files = {"config-file": "daemon.json", "data-root": "data", "exec-root": "exec", "pidfile": "pid"}
    with namespaces(home, cgroup) as inside:
        server = [*inside, "dockerd", f"--host=unix://{home}/api", "--live-restore", *DOCKER_OFFLINE.split()]
        server += ["--exec-opt=native.cgroupdriver=cgroupfs", *(f"--{key}={home / it}" for key, it in files.items())]
        runtime = Runtime(cgroup, home / "api", [*inside, "docker", f"--host=unix://{home}/api"], server, env)
        with runtime.serving():
            runtime.ask("import", busybox_archive(home), IMAGE)
        try:
            yield runtime
        finally:
            with runtime.serving():
                runtime.remove_containers()


class ModelRuntime(socketserver.ThreadingUnixStreamServer):
    """Lists containers as Docker does, for crowds, names and faults that a real one would not give."""

    daemon_threads = block_on_close = True

    def __init__(self, path: Path) -> None:
        self.containers: dict[str, dict[str, object]] = {}
        self.delay_seconds = 0.0
        super().__init__(str(path), ListContainers)

    def add(self, number: int, name: str, labels: dict[str, str] | None = None) -> str:
        """Returns its ID."""
        full = f"{number:064x}"
        # A real entry has about a kilobyte of other fields.
        self.containers[full] = {"Id": full, "Names": [f"/{name}"], "Labels": labels, "Mounts": ["x" * 30] * 30}
        return full

    def handle_error(self, request: socket.socket | tuple[bytes, socket.socket], client_address: object) -> None:
        """A client may give up."""


class ListContainers(http.server.BaseHTTPRequestHandler):
    server: ModelRuntime

    def do_GET(self) -> None:
        time.sleep(self.server.delay_seconds)
        filters = urllib.parse.parse_qs(urllib.parse.urlparse(self.path).query).get("filters", ["{}"])
        containers = dict(self.server.containers)
        asked = json.loads(filters[0]).get("id", containers)
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps([containers[full] for full in asked if full in containers]).encode())


@contextlib.contextmanager
def model(path: Path) -> Iterator[ModelRuntime]:
    with ModelRuntime(path) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            path.unlink()
