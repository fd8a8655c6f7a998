"""Fixtures for the tests that need root, other people's programs or the guest kernel."""

import contextlib
import itertools
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import systemd_guest
from serving import Daemon


@pytest.fixture(scope="session", autouse=True)
def surroundings():
    if os.geteuid() != 0:
        pytest.exit("the system tests need root: run scripts/test system", 1)
    # A script's background job inherits these as ignored, and would pass that on to the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    # No test may ask one of the machine's own container runtimes.
    os.environ.update(dict.fromkeys(("DOCKER_HOST", "CONTAINER_HOST"), "unix:///nonexistent/runtime.sock"))


@pytest.fixture(scope="session")
def systemd_boot(tmp_path_factory):
    """The future folder of what the guest with systemd has found."""
    with ThreadPoolExecutor() as threads:
        yield threads.submit(systemd_guest.boot, tmp_path_factory.mktemp("guest"))


@pytest.fixture(scope="module", autouse=True)
def boot_early(request):
    """A guest takes one core, so the slowest runs beside those whose tests come just before its own."""
    if request.module.__name__ == "test_fronts" and any(
        "systemd_boot" in it.fixturenames for it in request.session.items
    ):
        request.getfixturevalue("systemd_boot")


@pytest.fixture
def cleanup():
    """Enters context managers, such as `rig.loop_device`, and leaves them in reverse when the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def folder(cleanup, monkeypatch):
    """An empty folder on a real disk, short enough for sockets. iofair keeps its state and caches there too."""
    path = Path(cleanup(tempfile.TemporaryDirectory(prefix="iofair-test-", dir="/var/tmp")))
    monkeypatch.setenv("XDG_STATE_HOME", str(path / "state"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(path))
    return path


@pytest.fixture
def daemon(folder, cleanup):
    """Makes a `Daemon` for a policy, to start or not. One that still runs at the end must stop cleanly."""
    numbers = itertools.count()
    return lambda policy, **options: cleanup(Daemon(folder / f"daemon{next(numbers)}", policy, **options))


@pytest.fixture(params=["io_uring", "threads"])
def serve(request, daemon):
    """Starts a daemon. The test runs twice: with io_uring, and with io_uring blocked."""
    return lambda policy, **options: daemon(policy, driver=request.param, **options).start()
