"""Containers by name and by label, under real Podman and real Docker."""

import json
import time

import pytest

import cgrouping
import rig
import runtimes
from serving import run, wait_until

disk = cgrouping.disk
IDLE = "sleep 1000"


@pytest.fixture(params=[runtimes.podman, runtimes.docker])
def runtime(request, folder, cleanup):
    return cleanup(request.param(folder / "runtime", cleanup(rig.cgroups("containers")) / "containers"))


def test_containers_are_followed_by_name_and_label_through_their_runtimes_restart(runtime, daemon, disk):
    served = daemon(f"""cgroup-root = "{runtime.cgroup.parent}"
        container-sockets = ["{runtime.socket}"]
        group.web = {{ container = "web*", each = {{ max = "5MB/s" }}, self-service = true, disk = "{disk.folder}" }}
        group.db = {{ label = "tier=db", each = {{ max = "7MB/s" }}, disk = "{disk.folder}" }}
    """).start()

    def failure():
        return served.stat()["name_sources"][str(runtime.socket)]["failure"]

    def start(limit, *options):
        cgroup, began = runtime.start(IDLE, *options), time.monotonic()
        wait_until(lambda: disk.read_limit(cgroup) == limit)
        assert time.monotonic() - began < 1
        return cgroup

    assert "nothing listens" in failure()
    with runtime.serving():
        web = start(5_000_000, "--name=web1")
        start(7_000_000, "--name=web-db", "--label=tier=db")
        start(2_000_000, "--name=web2", "--label=iofair.max=2MB/s", "--label=iofair.weight=heavy")
        assert failure() is None
        groups = served.stat()["groups"]
        assert sorted(groups) == ["db", "db/web-db", "web", "web/web1", "web/web2"]
        assert [name for name, group in groups.items() if "faults" in group] == ["web/web2"]
        served.ask("set", "web/web1", "max=3MB/s", "--save")
        assert disk.read_limit(web) == 3_000_000
        runtime.ask("rm", "--force", "web1", "web-db")
        wait_until(lambda: served.stat()["groups"]["web/web1"].get("ended"))
        found = json.loads(run("env", f"DOCKER_HOST=unix://{runtime.socket}", rig.IOFAIR, "init", "--json"))["found"]
        assert [it["name"] for it in found if it["kind"] == "container"] == ["web2"]
    served.ask("reload")
    with runtime.serving():
        start(3_000_000, "--name=web1")
        start(7_000_000, "--name=other", "--label=tier=db")
    assert 'group "web/web1" is the container "web1"' in served.log()
