"""`run` and `cgroup =` groups on cgroup v2, for every disk, under the guest kernel. One boot serves every test."""

import json
from pathlib import Path

import pytest

import rig
from serving import MIB, sparse_file


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The folder in which guest_cgroups.sh left its findings."""
    folder = tmp_path_factory.mktemp("guest")
    drives = [f"file={sparse_file(folder / name, 1024 * MIB)},format=raw,if=virtio" for name in ("vda", "vdb")]
    script = f"bash {Path(__file__).with_name('guest_cgroups.sh')} 2>&1"
    rig.guest(folder, script, "-drive", drives[0], "-drive", drives[1], seconds=300)
    return folder


@pytest.mark.parametrize("case", ["direct", "buffered", "governed"])
def test_a_second_of_writes_takes_a_second(results, case):
    began, ended = map(float, (results / f"{case}.times").read_text().split())
    assert ended - began > 0.8
    assert case == "governed" or "cgroup v2" in (results / f"{case}.said").read_text()


@pytest.mark.parametrize("moment", ["after-run", "after-bench", "after-serve"])
def test_every_setting_is_as_it_was(results, moment):
    assert (results / moment).read_text() == (results / "before").read_text()


def test_bench_caps_its_processes(results):
    assert 0 < json.loads((results / "bench").read_text())["runs"][0]["bytes_per_second"] < 1.5e6


def test_a_new_cgroup_is_limited_on_every_disk_but_zram(results):
    assert (results / "limits").read_text().count("rbps=4194304 wbps=4194304") == 2


def test_only_an_agent_that_was_stopped_is_replaced_and_caps_come_back_under_any_name(results):
    assert (results / "log").read_text().count("stopped or stuck") == 1
    assert "rbps=4194304" in (results / "revived").read_text()


def test_writeback_is_charged_to_the_writer_which_is_not_killed_for_memory(results):
    assert json.loads((results / "stat").read_text())["groups"]["heavy"]["write_bytes"] > MIB
    assert "oom_kill 0" in (results / "memory").read_text()


def test_a_cgroup_that_cannot_have_the_controller_is_refused(results):
    assert "has processes of its own" in (results / "refusal").read_text()


def test_check_names_the_filesystems_that_escape_and_takes_zram_by_name(results):
    shown = json.loads((results / "check").read_text())
    everything, writeback = [warning for warning in shown["warnings"] if "no setting holds" in warning]
    assert f'holds on 9p at "/", "{results}", whose' in everything
    assert 'buffered writes to ext4 at "/run/journalled", which' in writeback
    assert shown["cgroups"]["groups"]["b"]["disks"] == ["zram0"]


@pytest.mark.parametrize("source", ["pressure", "threads"])
def test_top_shows_a_throttled_reader_as_stalled(results, source):
    groups = json.loads((results / f"top-{source}").read_text())["groups"]
    assert groups["apps/web-1"]["stalled"] > 0.3 and groups["apps"]["stalled"] > 0.3


def test_the_daemon_shows_a_capped_writer_as_stalled(results):
    assert json.loads((results / "stat").read_text())["groups"]["heavy"]["stalled_seconds"] > 0
