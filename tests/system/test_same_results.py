"""Real tools give the same output, status and files under a cap that binds as without iofair."""

from types import SimpleNamespace

import pytest

import rig
import workloads
from cgrouping import reading_now_and_then

SIZE_MIB = 16


@pytest.fixture(scope="module")
def program():
    with workloads.public_program() as path:
        yield path


@pytest.fixture(scope="module", params=workloads.WORKLOADS)
def plain(request):
    """A tool's image, and what the tool makes of it without iofair."""
    with workloads.image(workloads.WORKLOADS[request.param], SIZE_MIB) as image:
        with image.job() as job:
            outcome = job.run()
            assert outcome.status == 0, outcome.output
            files = job.files()
        yield SimpleNamespace(image=image, outcome=outcome, files=files)


@pytest.mark.parametrize("way", ["root", "nobody", "serve", "outranked"])
def test_a_capped_tool_only_gets_slower(plain, way, program, cleanup, daemon):
    # Half of this is still more than the tool takes by itself.
    seconds = max(2, 2.5 * plain.outcome.seconds)
    cap = f"{plain.outcome.moved_bytes / seconds:.0f}B/s"
    job = cleanup(plain.image.job())
    if way in ("serve", "outranked"):
        top = cleanup(rig.cgroups("job", "first"))
        groups = {"job": f'max = "{cap}"', "first": "weight = 300"}
        text = [f'[group.{name}]\ncgroup = "{name}"\ndisk = "{job.folder}"\n{keys}\n' for name, keys in groups.items()]
        daemon(f'cgroup-root = "{top}"\n{"".join(text)}').start()
        if way == "outranked":
            cleanup(reading_now_and_then(top / "first", job.folder))
        capped = job.run(rig.inside(top / "job"))
    else:
        capped = job.run(workloads.under(program, way, job.folder, "--max", cap))
    assert (capped.status, capped.output) == (plain.outcome.status, plain.outcome.output), capped.said
    assert job.files() == plain.files
    assert capped.seconds > seconds / 2, f"a cap of {cap} did not bind\n{capped.said}"
