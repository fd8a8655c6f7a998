"""Runs `iofair serve` for a test, and talks to it."""

import contextlib
import errno
import json
import socket
import subprocess
import threading
import time

import nbd
import seccomp

import rig

KIB, MIB = 1 << 10, 1 << 20
# A hung daemon is killed after this long, so that its clients fail and the run goes on.
PATIENCE_SECONDS = 90


def volume(name, path, **keys):
    """A volume's table. Numbers are bytes."""
    values = {key: f"{value}B" if type(value) is int else value for key, value in keys.items()}
    lines = [f"{key.replace('_', '-')} = {json.dumps(value)}\n" for key, value in values.items()]
    return f'[volume.{name}]\npath = "{path}"\n' + "".join(lines)


def run(*command, check=True):
    """Runs a program. Returns its output, or with `check=False` everything about it."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert not check or done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout if check else done


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS / 3
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def sparse_file(path, size):
    with open(path, "wb") as file:
        file.truncate(size)
    return path


@contextlib.contextmanager
def own_filesystem(folder, kind):
    """Yields a new filesystem on a loop device."""
    with rig.loop_device(sparse_file(folder / kind, (300 if kind == "xfs" else 128) * MIB)) as device:
        run(f"mkfs.{kind}", "-q", device)
        with rig.mounted(device) as mount:
            yield mount


@contextlib.contextmanager
def frozen(mount):
    """Writes to the filesystem wait, before they have looked at their data."""
    run("fsfreeze", "--freeze", mount)
    try:
        yield
    finally:
        run("fsfreeze", "--unfreeze", mount)


def block_io_uring():
    """What Docker's default seccomp profile does."""
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    for call in ("io_uring_setup", "io_uring_enter", "io_uring_register"):
        rules.add_rule(seccomp.ERRNO(errno.EPERM), call)
    rules.load()


class Daemon:
    """A policy file and its sockets, in a folder of their own."""

    def __init__(self, folder, policy, driver="io_uring", port=None, prefix=(), flags=()):
        folder.mkdir()
        self.socket, self.control = folder / "nbd", folder / "control"
        self.policy_file, self.log_file = folder / "iofair.toml", folder / "log"
        self.driver, self.port, self.process = driver, port, None
        self.prefix, self.flags = prefix, flags
        self.write_policy(policy)

    def write_policy(self, policy):
        listen = [str(self.socket)] + ([f"127.0.0.1:{self.port}"] if self.port is not None else [])
        self.policy_file.write_text(f'listen = {json.dumps(listen)}\ncontrol = "{self.control}"\n{policy}')

    def start(self):
        self.launch()
        wait_until(self.listening)
        return self

    def launch(self):
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(
                [*self.prefix, rig.IOFAIR, "serve", *self.flags, self.policy_file],
                stdout=log,
                stderr=log,
                preexec_fn=block_io_uring if self.driver == "threads" else None,
            )
        self.watchdog = threading.Timer(PATIENCE_SECONDS, self.process.kill)
        self.watchdog.daemon = True
        self.watchdog.start()

    @property
    def family(self):
        return rig.Family(self.process.pid)

    def listening(self):
        assert self.process.poll() is None, self.log()
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def wait(self):
        """Waits for the end, and returns the exit status."""
        status, self.process = self.process.wait(), None
        self.watchdog.cancel()
        return status

    def stop(self):
        self.process.terminate()
        assert self.wait() == 0, self.log()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.stop()

    def log(self):
        return self.log_file.read_text()

    def refusal(self):
        """Why it does not start."""
        done = run(rig.IOFAIR, "serve", self.policy_file, check=False)
        assert done.returncode in (1, 2), done
        return done.stderr

    def check(self):
        return run(rig.IOFAIR, "check", self.policy_file)

    def ask(self, command, *arguments, check=True):
        return run(rig.IOFAIR, command, *arguments, "--control", self.control, check=check)

    def stat(self):
        return json.loads(self.ask("stat", "--json"))

    def reload(self, policy, check=True):
        self.write_policy(policy)
        return self.ask("reload", check=check)

    def uri(self, export):
        return f"nbd://127.0.0.1:{self.port}/{export}" if self.port else f"nbd+unix:///{export}?socket={self.socket}"

    def connect(self, export):
        """A libnbd handle that sends whatever it is told to."""
        handle = nbd.NBD()
        handle.set_strict_mode(0)
        handle.add_meta_context("base:allocation")
        handle.connect_uri(self.uri(export))
        return handle
