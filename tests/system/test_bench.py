"""`iofair bench` and `iofair sim` as programs: what they touch, what they leave behind and what they print."""

import html.parser
import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import rig
from serving import run

QUICK = ["--runtime", "300ms", "--repeat", "1"]
SCHEDULERS = "none deadline anticipatory cfq kyber bfq bfq-2018 low-limit fair".split()


def write(folder, name, words):
    (folder / name).write_text(words.replace(" ", "\n"))
    return folder / name


def report(*arguments):
    return json.loads(run(rig.IOFAIR, *arguments, "--json"))


def test_every_scheduler_does_all_the_work_on_a_real_disk(folder):
    jobs = write(
        folder,
        "jobs.fio",
        "[global] size=1m iodepth=4 [read] rw=randread [write] rw=write bs=64k fsync=4 [odd] rw=randrw bs=1000 "
        "number_ios=20 [trim] rw=trim bs=256k",
    )
    runs = report("bench", jobs, "--dir", folder, "--repeat", "2", "--scheduler", ",".join(SCHEDULERS))["runs"]
    assert [(each["scheduler"], each["requests"]) for each in runs] == [(name, 2 * 300) for name in SCHEDULERS]
    assert os.listdir(folder) == ["jobs.fio"]


def test_a_job_file_cannot_touch_a_device_or_a_file_or_run_a_command(folder, cleanup):
    image, precious = folder / "image", folder / "precious"
    for file in (image, precious):
        file.write_bytes(b"x" * (1 << 20))
    device = cleanup(rig.loop_device(image))
    (folder / "command").write_text(f"#!/bin/sh\ntouch {folder}/ran\n")
    (folder / "command").chmod(0o755)
    trace = folder / "trace"
    trace.write_text(f"fio version 2 iolog\n{device} add\n{device} open\n{device} write 0 4096\n")
    jobs = write(
        folder,
        "jobs.fio",
        f"[global] size=1m rw=write exec_prerun={folder}/command [a] filename={device} "
        f"[b] filename={precious} unlink=1 write_bw_log={folder}/log [c] read_iolog={trace}",
    )
    before = sorted(os.listdir(folder))
    ignored = {each["option"] for each in report("bench", jobs, "--dir", folder, *QUICK)["ignored"]}
    assert ignored == {"exec_prerun", "filename", "rw", "unlink", "write_bw_log"}
    assert device.read_bytes() == precious.read_bytes() == b"x" * (1 << 20)
    assert sorted(os.listdir(folder)) == before


def test_free_space_is_checked_first_and_ctrl_c_gives_it_back(folder, cleanup):
    small = cleanup(rig.mounted("tmpfs", "-t", "tmpfs", "-o", "size=100m"))
    refused = run(rig.IOFAIR, "bench", write(folder, "big.fio", "[a] size=1g"), "--dir", small, check=False)
    assert refused.returncode == 1 and "free space" in refused.stderr and "1024 MiB" in refused.stderr

    command = [rig.IOFAIR, "bench", write(folder, "long.fio", "[a] size=8m rate_iops=10"), "--dir", small]
    bench = cleanup(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    assert any("run 1 of" in line for line in bench.stderr)
    assert os.statvfs(small).f_bfree < os.statvfs(small).f_blocks
    bench.send_signal(signal.SIGINT)
    assert bench.wait(60) == 130
    assert list(small.iterdir()) == []


def test_a_saved_profile_is_a_device_for_sim(folder):
    profile = report("bench", "--dir", folder, "--save-profile", folder / "disk.json")
    jobs = write(folder, "jobs.fio", "[a] rw=randread time_based")
    simulated = report("sim", jobs, "--device", folder / "disk.json", "--scheduler", "none", *QUICK)
    assert simulated["simulated"] and profile["version"] == 1
    # On a loaded machine a deep queue can measure slower than a single reader, and no model gives both.
    latency = max(profile["read_latency_seconds"], 1 / profile["read_iops"])
    assert 0.5 < simulated["alone"]["a"]["mean_seconds"] / latency < 2


def test_the_report_names_what_a_scheduler_does_not_honour(folder):
    policy = write(folder, "policy.toml", '[group.a] weight=300 max="1MB/s" [volume.a] path="a.raw" size="1MiB"')
    jobs = write(folder, "jobs.fio", "[global] time_based [a] [b]")
    runs = report("sim", jobs, "--policy", policy, "--scheduler", "none,bfq,fair", *QUICK)["runs"]
    assert [each["not_honoured"] for each in runs] == [["weight", "max"], ["max"], []]
    assert not (folder / "a.raw").exists()


class Page(html.parser.HTMLParser):
    def __init__(self, path: Path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.text += text


def test_names_stay_text_and_the_page_needs_nothing_else(folder):
    name = "\"><script>alert('&')</script><img src=x>\x1b[2J"
    jobs = folder / "<b>.fio"
    jobs.write_text(f"[{name}]\nsize=1m\n[late]\nstartdelay=1h\n")
    printed = run(rig.IOFAIR, "sim", jobs, "--html", folder / "report.html")
    page = Page(folder / "report.html")
    assert "\x1b" not in printed and "simulated" in printed
    assert name[:-4] in page.text and "svg" in page.tags
    assert not page.tags & {"script", "img", "b", "link"} and not page.attributes & {"src", "href"}
    assert "NaN" not in (folder / "report.html").read_text()


def test_the_report_explains_itself_and_the_page_opens_with_its_verdict(folder):
    jobs = write(folder, "my jobs.fio", "[global] direct=1 time_based [hog] bs=1m iodepth=8 [db] rw=randread")
    printed = run(rig.IOFAIR, "sim", jobs, "--runtime", "2", "--html", folder / "report.html")
    assert "hog makes sequential reads of 1MiB, 8 at a time; db makes random reads of 4KiB, one at a" in printed
    assert '"fair" is iofair' in printed
    gain, waits, cost, promises, _, _, command = map(str.strip, printed.split("Verdict (simulated)\n")[1].splitlines())
    assert re.fullmatch(r"With iofair, db got .+, \d+ times as much\. That is \d+% of its promise\.", gain)
    assert cost.startswith("The cost: ") and promises == "With iofair, 2 of 2 promises held. Without it, 1 held."
    assert shlex.split(command) == [str(Path(rig.IOFAIR).resolve()), "bench", str(jobs)]
    opening = Page(folder / "report.html").text.split("The jobs: ")[0]
    assert all(sentence in opening for sentence in (gain, waits, cost, promises, command))


def test_the_verdict_says_when_nobody_needs_control(folder):
    jobs = write(folder, "jobs.fio", "[global] time_based rw=randread [a] [b]")
    assert "No job needed iofair here" in run(rig.IOFAIR, "sim", jobs, "--runtime", "1")


def test_wrong_usage_is_status_2_before_anything_runs(folder):
    (folder / "command").write_text("fio --name=a --rw=read")
    for arguments, advice in [
        (["--scheduler", "none,bfg"], '"bfq"'),
        (["--device", "nmve"], '"nvme"'),
        (["--html", folder / "missing/report.html"], "cannot write"),
        (["rand-seq"], "--workload rand-seq"),
        ([write(folder, "bad.fio", "[a] bs=big")], "bad.fio:2"),
        ([write(folder, "good.fio", "[a]"), "--html", folder / "good.fio"], "named twice"),
        ([folder / "command"], "fio command line"),
    ]:
        done = run(rig.IOFAIR, "sim", *arguments, check=False)
        assert (done.returncode, done.stdout) == (2, "") and advice in done.stderr
