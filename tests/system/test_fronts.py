"""The three front ends under one suite, and under real drivers in the guest. One boot serves every test."""

import contextlib
import itertools
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import conformance
import guest_fronts
import rig
from serving import MIB, Daemon, run, volume

FRONTS = {"nbd": conformance.NbdDisk, "vhost-user": conformance.VhostUserDisk}


@contextlib.contextmanager
def workplace():
    """Yields a folder on a real disk, and a disk that fails every flush."""
    with (
        tempfile.TemporaryDirectory(prefix="iofair-test-", dir="/var/tmp") as folder,
        rig.model_disk("size_mib=16") as unflushable,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("XDG_STATE_HOME", f"{folder}/state")
        patch.setenv("XDG_RUNTIME_DIR", folder)
        rig.set_fault(unflushable, "flush")
        yield Path(folder), unflushable


@pytest.fixture(scope="class", params=itertools.product(FRONTS, conformance.VARIANTS), ids="-".join)
def subject(request):
    with workplace() as (folder, unflushable), rig.mounted("small", "-t", "tmpfs", "-o", "size=1m") as small:
        front, variant = request.param
        subject = conformance.Subject(
            FRONTS[front], variant, lambda policy: Daemon(folder / "daemon", policy), folder, small, unflushable
        )
        yield subject
        subject.close()


class TestConformance:
    """A class, so that the daemon ends with its checks. Left until the guest is done, it would meet its watchdog."""

    @pytest.mark.parametrize("check", conformance.CHECKS)
    def test_conformance(self, subject, check):
        check(subject)


@pytest.fixture(scope="module")
def guest_results():
    with workplace() as (folder, unflushable), ThreadPoolExecutor() as threads:

        def policy(size=guest_fronts.SIZE):
            return volume("vm", folder / "vm.raw", size=size, vhost_user=str(folder / "vm"))

        def guest_has(step):
            while not (folder / step).exists():
                with contextlib.suppress(TimeoutError):
                    pytest.fail(guest.result(0.05))

        with Daemon(folder / "daemon", policy()).start() as server:
            server.watchdog.cancel()
            drives = ["-drive", f"file={unflushable},format=raw,if=none,id=bad,cache=none,werror=report"]
            drives += ["-device", "virtio-blk-pci,drive=bad", *rig.vhost_user_drive(folder / "vm", "num-queues=2")]
            script = f"PYTHONPATH={rig.HERE} /usr/bin/python3 {guest_fronts.__file__} 2>&1"
            guest = threads.submit(rig.guest, folder, script, *drives, seconds=400)
            guest_has("mounted")
            guest_fronts.restart_under_load(server, policy(), "vm", (folder / "capped").touch)
            guest_has("unmounted")
            server.reload(policy(2 * guest_fronts.SIZE))
            guest_has("grown")
            server.stop()
            server.write_policy(policy(3 * guest_fronts.SIZE))
            server.start().watchdog.cancel()
            print(guest.result())
        assert guest_fronts.is_trimmed(folder / "vm.raw")
        return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("check", conformance.CHECKS)
@pytest.mark.parametrize("variant", conformance.VARIANTS)
def test_conformance_of_ublk(guest_results, variant, check):
    failure = guest_results[f"{variant} {check.__name__}"]
    assert not failure, failure


@pytest.mark.parametrize("scenario", guest_fronts.SCENARIOS)
def test_in_the_guest(guest_results, scenario):
    assert not guest_results[scenario.__name__], guest_results[scenario.__name__]


def test_without_ublk_the_daemon_says_what_is_missing(daemon, folder):
    server = daemon(volume("v", folder / "v", size=MIB, ublk=True))
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /dev && mknod /dev/null c 1 3 && exec "$@"', "sh"]
    for command, status in (("check", 0), ("serve", 1)):
        done = run(*hidden, rig.IOFAIR, command, server.policy_file, check=False)
        assert done.returncode == status and "modprobe ublk_drv" in done.stderr, done
    assert not (folder / "v").exists()
