"""Runs the manual's examples that are marked `<!-- tested -->`, in a copy of the examples folder."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import rig
from serving import PATIENCE_SECONDS

PROJECT = Path(__file__).parents[2]
NOBODY = 65534
SERVE = "iofair serve examples/iofair.toml &\n"
# What a person does by taking a moment before the next command.
PAUSE = "until [ -S examples/nbd.sock ]; do kill -0 $!; sleep 0.05; done\n"


def examples(page):
    return "".join(re.findall(r"<!-- tested -->\n```sh\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "page", [page for page in sorted(PROJECT.glob("docs/*.md")) if examples(page)], ids=lambda page: page.name
)
def test_the_examples_run_without_privileges(page, folder):
    (folder / "examples").mkdir()
    for policy in PROJECT.glob("examples/*.toml"):
        shutil.copy(policy, folder / "examples")
    shutil.copy(rig.IOFAIR, folder / "iofair")
    for path in [folder, *folder.rglob("*")]:
        os.chown(path, NOBODY, NOBODY)
    # `bash -e` would overlook a failure before `&&`.
    script = examples(page).replace(" &&\n", "\n")
    # A page that starts no daemon takes it that the example's is running.
    script = (script if SERVE in script else SERVE + script).replace(SERVE, SERVE + PAUSE)
    done = subprocess.run(
        ["bash", "-euxc", f"trap 'kill $! && wait $!' EXIT\n{script}"],
        cwd=folder,
        env={"PATH": f"{folder}:/usr/bin", "HOME": str(folder), "TMPDIR": str(folder)},
        user=NOBODY,
        group=NOBODY,
        extra_groups=[],
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "iofair: stopping" in done.stderr
