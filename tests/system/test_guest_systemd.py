"""`run`, `cgroup =` groups and iofair's own unit under real systemd. One boot serves every test."""

import json
import re
import shutil
from pathlib import Path

import pytest

import rig
from serving import MIB, run, sparse_file

# Each writer has 6 MiB to write at 2 MiB/s. Half is allowed for bursts, and for a holder that waits for the CPU.
WRITTEN = 6 * MIB
LEAST_SECONDS = 1.5
SESSION = r"/user\.slice/user-\d+\.slice/session-\w+\.scope"

with_a_scope = pytest.mark.parametrize("case", ["root", "delegated"])


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    """The folder in which the guest's scripts have left them."""
    folder = tmp_path_factory.mktemp("guest")
    drive = f"file={sparse_file(folder / 'vda', 256 * MIB)},format=raw,if=virtio"
    script = f"bash {Path(__file__).with_name('guest_systemd.sh')} 2>&1"
    script += f"\nbash {Path(__file__).with_name('guest_service.sh')} 2>&1 || true"
    shutil.copy("/lib/systemd/system-generators/systemd-fstab-generator", folder)
    print(rig.guest(folder, script, "-drive", drive, seconds=600, systemd=True))
    return folder


@pytest.fixture
def found(findings):
    """Gives a finding by its name."""
    return lambda name: (findings / name).read_text().strip()


def mechanism(said):
    """What the summary ends with, or else all that was said."""
    return said.rpartition("mechanism: ")[2]


def seconds_of_dd(said):
    written, seconds = re.search(r"(\d+) bytes .* copied, (\S+) s", said).groups()
    assert int(written) == WRITTEN
    return float(seconds)


@with_a_scope
def test_a_command_from_a_login_session_runs_in_a_scope_that_is_gone_afterwards(found, case):
    assert re.fullmatch(SESSION, found(f"{case}.caller"))
    assert re.search(r"/iofair-[^/]+\.scope/.", found(f"{case}.cgroup"))
    assert found(f"{case}.scopes") == ""


@with_a_scope
def test_the_kernel_alone_limits_a_command_in_a_scope(found, case):
    assert mechanism(found(f"{case}.said")) == "cgroup v2 limits"
    assert re.search(r"wbps=\d", found(f"{case}.limits"))
    assert "memory" in found(f"{case}.controllers").split()


@pytest.mark.parametrize("case", ["root", "delegated", "served"])
def test_a_writer_that_the_kernel_limits_is_never_traced(found, case):
    assert set(found(f"{case}.tracers").splitlines()) == {"TracerPid:\t0"}


@pytest.mark.parametrize(
    "writer",
    [
        *("root.direct", "root.buffered", "delegated.direct", "delegated.buffered"),
        *("plain.direct", "yama.direct", "service.direct", "served.buffered"),
    ],
)
def test_writes_take_their_time(found, writer):
    assert seconds_of_dd(found(writer)) > LEAST_SECONDS


@with_a_scope
def test_run_in_a_scope_neither_traces_nor_flushes_nor_opens_the_commands_files(found, case):
    calls = [line.split(maxsplit=1) for line in found(f"{case}-traced.calls").splitlines()]
    (dd,) = {pid for pid, call in calls if re.match(r'execve\("[^"]*/dd"', call)}
    assert any(pid == dd and call.startswith("fsync(") for pid, call in calls)
    others = [call for pid, call in calls if pid != dd and not call.startswith("execve(")]
    assert [call for call in others if re.match(r"(ptrace|sync|syncfs|fsync|fdatasync|sync_file_range)\(", call)] == []
    # strace names the file behind each descriptor, so this sees an open through /proc too.
    assert [call for call in others if f"/run/disk/{case}-traced" in call] == []
    assert mechanism(found(f"{case}-traced.said")) == "cgroup v2 limits"


@with_a_scope
@pytest.mark.parametrize("what", ["arguments", "environment", "folder", "input", "descriptor", "status"])
def test_a_command_gets_what_it_would_without_iofair(found, case, what):
    assert found(f"{case}-bare.status") == "42"
    assert found(f"{case}-passed.{what}") == found(f"{case}-bare.{what}") != ""


@pytest.mark.parametrize("case", ["plain", "yama"])
def test_tasks_are_held_for_a_user_without_delegated_io(found, case):
    assert re.fullmatch(SESSION, found("plain.caller"))
    assert mechanism(found(f"{case}.said")) == "holding tasks"
    assert set(found(f"{case}.tracers").splitlines()) != {"TracerPid:\t0"}


def test_a_command_does_not_escape_the_limits_of_its_service(found):
    assert found("service.cgroup") == found("service.caller") == "/system.slice/limited.service"
    assert mechanism(found("service.said")) == "holding tasks"


@pytest.mark.parametrize("case", ["shared", "alone"])
def test_the_kernel_slows_a_running_writer_and_not_the_shell(found, case):
    assert mechanism(found(f"{case}.said")) == "cgroup v2 limits"
    began, ended = map(float, found(f"{case}.times").split())
    assert ended - began > LEAST_SECONDS
    assert not re.search(r"bps=\d", found(f"{case}.shell-limits"))


@pytest.mark.parametrize("case", ["shared", "alone"])
def test_a_running_writer_goes_on_as_before_when_run_is_stopped(found, case):
    assert found(f"{case}.signalled") == "0", found(f"{case}.said")
    assert found(f"{case}.fed") == "0"
    assert re.fullmatch({"shared": SESSION, "alone": "/system.slice/alone.service"}[case], found(f"{case}.before"))
    assert found(f"{case}.after") == found(f"{case}.before")
    assert found(f"{case}.limits") == ""


def test_the_manuals_groups_match_postgresql_and_containers_but_not_conmon(found):
    groups = json.loads(found("examples.check"))["cgroups"]["groups"]
    matches = {name: {path.removeprefix("/sys/fs/cgroup") for path in it["matches"]} for name, it in groups.items()}
    assert str(Path(found("examples.server")).parent) in matches["db"]
    assert matches["docker"] == {"/system.slice/docker-c0.scope"}
    pod = "/machine.slice/machine-libpod_pod_1f.slice"
    assert matches["podman"] == {"/machine.slice/libpod-c1.scope", f"{pod}/libpod-c2.scope"}


def test_the_service_mounts_from_fstab_and_keeps_the_mount_through_a_restart(findings, found):
    assert (findings / "fstab.devices").exists(), found("fstab.journal")
    assert int(found("fstab.modprobe")) > 0
    assert found("fstab.upgrade") == "" and "restarted: serving 1 volume" in found("fstab.journal")
    assert (found("fstab.file"), found("fstab.devices")) == ("kept", "")
    assert found("fstab.journal").index("Unmounted") < found("fstab.journal").rindex("Stopping iofair")


def test_the_manuals_line_for_fstab_makes_no_ordering_cycle(findings, monkeypatch):
    """The guest has passed the early boot by the time that it reads the line, so this plans a whole one."""
    units = findings / "generated"
    assert list(units.glob("*.target.*/mnt.mount"))
    unit = (Path(__file__).parents[2] / "packaging/iofair.service").read_text()
    (units / "iofair.service").write_text(unit.replace("/usr/bin/iofair", "/bin/true"))
    (units / "boot.target").write_text("[Unit]\nWants=iofair.service local-fs.target remote-fs.target\n")
    monkeypatch.setenv("SYSTEMD_UNIT_PATH", f"{units}:/lib/systemd/system")
    verdict = run("systemd-analyze", "verify", "--man=no", "boot.target", check=False)
    assert verdict.returncode == 0 and "cycle" not in verdict.stderr, verdict.stderr
