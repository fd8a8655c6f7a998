"""The lab's own parts, which other tests and every measurement rest on."""

import json
import os

import pytest

import rig
from serving import run


def test_the_model_disk_keeps_data_counts_it_and_fails_on_request(cleanup):
    disk = cleanup(rig.model_disk("size_mib=16"))
    file = cleanup(open(disk, "r+b", buffering=0)).fileno()
    os.pwrite(file, b"abcd", 4096)
    os.fsync(file)
    assert os.pread(file, 4, 4096) == b"abcd"
    assert rig.counters(disk) == {"read_bytes": 4, "written_bytes": 4, "flushes": 1}
    rig.set_fault(disk, "read")
    with pytest.raises(OSError, match="Input/output error"):
        os.pread(file, 4, 4096)


def test_a_short_soak_finds_no_wrong_byte_or_reply():
    done = run(rig.HERE / "soak", "--seconds", "8", "--iops", "300", "--json", check=False)
    met = {figure["name"]: figure["met"] for figure in map(json.loads, done.stdout.splitlines())}
    untimed = ["wrong data", "wrong replies", "errors", "requests over NBD", "requests over vhost-user-blk"]
    assert all(met.get(name) for name in untimed), done.stdout + done.stderr


@pytest.mark.parametrize("script", ["promises", "caps", "memory", "mixes", "apps"])
def test_a_scorecard_lists_its_scenarios(script):
    assert len(run(rig.HERE / script, "--list").splitlines()) > 5
