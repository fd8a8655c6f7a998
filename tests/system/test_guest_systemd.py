"""`run`, groups of units and containers, and iofair's own unit under real systemd. One boot serves every test."""

import json
import re
from pathlib import Path

import pytest

from serving import MIB, run

# Each writer has 6 MiB to write at 2 MiB/s. Half is allowed for bursts, and for a holder that waits for the CPU.
WRITTEN = 6 * MIB
LEAST_SECONDS = 1.5
SESSION = r"/user\.slice/user-\d+\.slice/session-\w+\.scope"

with_a_scope = pytest.mark.parametrize("case", ["root", "delegated"])


@pytest.fixture(scope="module")
def findings(systemd_boot):
    """The folder in which the guest's scripts have left them."""
    return systemd_boot.result()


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


def test_bench_gets_its_cgroups_from_a_login_session(found):
    assert "error" not in found("bench.said") and found("bench.scopes") == ""
    assert [run["requests"] for run in json.loads(found("bench.json"))["runs"]] == [16, 16]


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


def test_a_unit_is_governed_by_its_name_within_a_second_of_each_start(found):
    starts = [line.split() for line in found("cluster.times").splitlines()]
    assert [cgroup for *_, cgroup in starts] == ["/system.slice/system-postgresql.slice/postgresql@15-main.service"] * 2
    assert max(float(limited) - float(began) for began, limited, _ in starts) < 1, found("cluster.said")
    assert json.loads(found("cluster.json"))["groups"]["db/postgresql@15-main"]["name"] == "postgresql@15-main"


def test_a_watched_unit_is_counted_and_gets_no_controller(found):
    assert "io.stat" not in found("watched.files").split()
    assert found("watched.during") == found("watched.before")
    reader = json.loads(found("watched.json"))["groups"]["all/reader"]
    assert reader["read_bytes"] > 0 and round(reader["would_slow_to"]["bytes_per_second"]) == 10_000


def test_three_commands_cure_a_noisy_container_also_when_it_is_made_anew(findings, found):
    assert (findings / "docker.json").exists(), found("docker.steps") + found("docker.journal")
    assert found("docker.commands") == "3" and re.search("containers/web1 .* mode=watch", found("docker.stat"))
    assert "wbps=2000000" in found("docker.first")
    began, limited, limits = found("docker.again").split(maxsplit=2)
    assert float(limited) - float(began) < 1 and "wbps=2000000" in limits
    groups = json.loads(found("docker.json"))["groups"]
    assert re.fullmatch(r".*/system.slice/docker-\w+.scope", groups["containers/web1"]["cgroup"])
    assert (groups["containers/web1"]["mode"], groups["units/dockerd"]["mode"]) == ("enforce", "watch")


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
