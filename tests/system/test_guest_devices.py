"""Device-mapper, the kernel's NBD client and `advise`, under the guest kernel. One boot serves every test."""

import json
import re
from pathlib import Path

import pytest

import rig
from serving import MIB, sparse_file


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The folder in which guest_devices.sh left its findings."""
    folder = tmp_path_factory.mktemp("guest")
    drive = f"file={sparse_file(folder / 'disk', 256 * MIB)},format=raw,if=virtio,discard=unmap"
    rig.guest(folder, f"bash {Path(__file__).with_name('guest_devices.sh')} 2>&1", "-drive", drive, seconds=300)
    return folder


def test_a_mapped_device_leads_to_its_disk(results):
    assert "(upper) > dm-1 (two) > vda" in (results / "apart").read_text()
    assert list(json.loads((results / "counters").read_text())["disks"]) == ["vda"]


@pytest.mark.parametrize(
    ("case", "words"),
    [("same-sectors", "overlaps"), ("under-a-map", "is built on vda"), ("beside-a-mount", "is mounted at")],
)
def test_mapped_devices_are_refused_when_they_collide(results, case, words):
    assert words in (results / case).read_text()


def test_ext4_on_the_kernels_client_keeps_its_data(results):
    written, read_back = (results / "sums").read_text().splitlines()
    assert written == read_back
    assert json.loads((results / "counters").read_text())["groups"]["one"]["write_bytes"] > 8 * MIB


def test_errors_of_a_block_device_reach_the_client(results):
    assert (results / "errors").read_text().count("Input/output error") == 2


def test_following_the_advice_makes_the_kernels_controls_work(results):
    assert re.search(r"cgroup weights +no ", (results / "advice-before").read_text())
    after = json.loads((results / "advice-after").read_text())
    works = {control["name"]: control["works"] for control in after["controls"]}
    assert works["cgroup weights"] == works["cgroup caps"] == works["cgroup caps on buffered writes"] == "yes"
    assert [(device["name"], device["scheduler"]) for device in after["devices"]] == [("dm-0", None), ("vda", "none")]
    assert not any(command.startswith("echo") for item in after["recommendations"] for command in item["commands"])
