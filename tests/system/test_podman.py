"""A capped container under real Podman: the short form of lab/containers, with none of its speeds."""

import json
import subprocess
from pathlib import Path

import rig


def lab_cgroups():
    return set(Path("/sys/fs/cgroup").glob("*/iofair-lab-*"))


def test_a_capped_container_and_its_neighbours_are_slowed_and_never_stalled():
    before = lab_cgroups()
    # The script bounds its own waits, and killing it would leave its container behind.
    command = [rig.HERE / "containers", "--seconds=16", "--skip-no-control", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr
    got = {figure["name"]: figure["measured"] for figure in map(json.loads, done.stdout.splitlines())}
    limits = [
        "writer: lowest limit over its max",
        "capped: lowest limit over its max",
        "floor: lowest limit over its min",
    ]
    assert min(got[name] for name in limits) >= 0.25, done.stdout
    # The run outlasts the 12.6 s that the writer owes if it dirties its whole first pass at once.
    assert got["writer: MB/s"] > 0 and got["disk: MB/s written"] > 0, done.stdout
    assert got["podman rm -f worked"], done.stdout
    assert lab_cgroups() <= before
