"""The lab's own parts, which other tests and every measurement rest on."""

import json
import os
from importlib.machinery import SourceFileLoader
from types import ModuleType

import pytest

import chart
import rig
import tables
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


@pytest.mark.parametrize("script", ["mixes", "qcow2", "managers"])
def test_a_script_with_no_table_lists_its_scenarios(script):
    assert run(rig.HERE / script, "--list").split()


@pytest.fixture
def figures():
    SourceFileLoader("figures", str(rig.HERE / "figures")).exec_module(module := ModuleType("figures"))
    return module


@pytest.mark.parametrize("name", tables.TABLES)
def test_a_table_shows_the_scenarios_that_it_runs(name):
    table, shown, measured = tables.TABLES[name], set(), set()
    table.write(lambda scenario, *_: shown.add(scenario) or "")
    for script, *words in map(str.split, table.commands):
        measured |= {f"{script} {scenario}" for scenario in run(rig.HERE / script, *words, "--list").split()}
    assert shown == measured and table.rounds >= 3


def test_the_manual_has_every_table_and_the_chart_is_drawn_from_it(figures):
    sections = figures.sections(figures.PROJECT / "docs/measurements.md")
    assert set(sections) == set(tables.TABLES)
    assert not any("trial" in text for text in sections.values())
    assert (figures.PROJECT / "docs/chart.svg").read_text() == chart.draw(sections)


SCRIPT = """#!/usr/bin/env python3
import scorecard
from scorecard import Figure
args = scorecard.parser("").parse_args()
speed = [30, 10, 14][args.turn]
steady = [Figure("met", speed, 5), Figure("once", speed, 12), Figure("mostly", speed, 20), Figure("unseen", speed, 12)]
scorecard.main({"steady": lambda: steady, "shaky": lambda: [Figure("it", 8 / args.turn)], "broken": None}, args)
"""


def test_a_table_gives_medians_and_hides_no_miss_or_failure(figures, folder, monkeypatch):
    def write(cell):
        steady = [cell(f"{script} steady", name) for name in ("met", "once", "mostly")]
        return " | ".join([*steady, cell(f"{script} shaky", "it"), cell(f"{script} broken", "it")])

    (script := folder / "script").write_text(SCRIPT)
    script.chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", str(rig.HERE))
    monkeypatch.setattr(figures, "await_quiet", lambda: None)
    monkeypatch.setattr(figures, "others_seconds", lambda: 0)
    runs = figures.Runs(tables.Table(1, write, {}), is_trial=False)
    for turn in range(3):
        runs.run(str(script), "", turn)
    assert runs.text("Here").replace(f"{script} ", "").splitlines() == [
        "14.0 (10.0–30.0) | 14.0† (10.0–30.0) | **14.0** (10.0–30.0) | 6.00 (4.00–8.00, 2 of 3 runs) | failed",
        "",
        "Here, 3 runs. **Failed** in 1: `shaky`. **Failed** in 3: `broken`. **Missed** in 1: `steady`, unseen.",
    ]


def test_figures_refuses_a_busy_machine(figures, cleanup, monkeypatch):
    monkeypatch.setattr(figures, "QUIET_PATIENCE_SECONDS", 1)
    cleanup(rig.running(["yes"], rig.HERE))
    with pytest.raises(SystemExit, match="the machine is busy"):
        figures.await_quiet()
