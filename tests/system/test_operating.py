"""What an operator sets up: the package, monitoring, a socket for QEMU's group, and top in a terminal."""

import json
import os
import re
import subprocess
import urllib.request
from pathlib import Path

import rig
from serving import MIB, run, volume, wait_until

PROJECT = Path(__file__).parents[2]
PACKAGING = PROJECT / "packaging"


def test_the_package_installs_serves_and_purges(folder, daemon, monkeypatch):
    package = run(PACKAGING / "build-deb", folder).strip()
    root = folder / "root"
    for part in ("updates", "info"):
        (root / "var/lib/dpkg" / part).mkdir(parents=True)
    (root / "var/lib/dpkg/status").touch()
    dpkg = ["dpkg", f"--root={root}", f"--log={folder}/log", "--force-script-chrootless", "--force-depends"]
    run(*dpkg, "--path-include=*", "--install", package)

    program = root / "usr/bin/iofair"
    assert json.loads(run(program, "check", "--json", root / "etc/iofair/iofair.toml"))["mode"] == "watch"
    monkeypatch.setattr(rig, "IOFAIR", str(program))
    with daemon(volume("v", folder / "v.raw", size=MIB)).start() as serving:
        assert serving.connect("v").get_size() == MIB
    assert "--save" in run("man", "-l", root / "usr/share/man/man1/iofair-set.1.gz")
    manual = " ".join(run("man", "--nh", "-l", root / "usr/share/man/man5/iofair.toml.5.gz").split())
    keys = re.findall(r"^\| `([^`]+)`", (PROJECT / "docs/policy.md").read_text(), re.MULTILINE)
    assert len(keys) > 30 and [key for key in keys if key not in manual] == []
    assert "|" not in manual and "](" not in manual
    complete = "COMP_WORDS=(iofair rel) COMP_CWORD=1; _iofair iofair rel iofair; echo $COMPREPLY"
    assert run("bash", "-c", f". {root}/usr/share/bash-completion/completions/iofair; {complete}") == "reload\n"
    assert (root / "lib/udev/rules.d/60-iofair.rules").is_file()
    unit = folder / "iofair.service"
    unit.write_text((root / "lib/systemd/system/iofair.service").read_text().replace("/usr/bin/iofair", str(program)))
    verdict = run("systemd-analyze", "verify", "--man=no", unit, check=False)
    assert verdict.returncode == 0 and "iofair" not in verdict.stderr, verdict.stderr

    kept = [root / "var/lib/iofair/db.raw", root / "run/iofair/db.cache"]
    state = ["etc/iofair/volumes/db.toml", "var/lib/iofair/served-images", "var/lib/iofair/learned/sda"]
    for file in [*kept, *(root / it for it in state)]:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    run(*dpkg, "--purge", "iofair")
    left = {path for path in root.rglob("*") if "iofair" in str(path.relative_to(root))}
    assert left == {*kept, *(file.parent for file in kept)}


def test_cargo_install_from_git_finds_one_program():
    """Cargo reads every manifest in the tree, in the workspace or not, and gives up at a second program."""
    found = run("find", PROJECT, "-name", "target", "-prune", "-o", "-name", "Cargo.toml", "-print").splitlines()
    with_programs = [
        manifest.parent
        for manifest in map(Path, found)
        if "[[bin]]" in manifest.read_text().splitlines()
        or any((manifest.parent / "src" / name).exists() for name in ("main.rs", "bin"))
    ]
    assert with_programs == [PROJECT]


def test_promtool_accepts_the_metrics_and_the_manual_has_them(folder, daemon):
    name = 'a"b\n\\\x1b[2Jé'
    promises = "max = ['9GB/s', '1000000iops']\nmin = ['1kB/s', '1iops']\nlatency = '9s'\n"
    policy = f"metrics = '127.0.0.1:0'\n[group.{json.dumps(name)}]\n{promises}"
    serving = daemon(policy + volume("v", folder / "v.raw", size=MIB, group=name)).start()
    serving.connect("v").pwrite(bytes(4096), 0)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = direct.open(f"http://{serving.stat()['metrics'][0]}/metrics").read()
    subprocess.run(["promtool", "check", "metrics"], input=page, check=True)

    served = set(re.findall(r"^# TYPE iofair_(\w+)", page.decode(), re.MULTILINE))
    assert served <= set(re.findall(r"`(\w+)`", (PROJECT / "docs/operating.md").read_text()))


def test_only_the_socket_group_can_connect(folder, daemon):
    folder.chmod(0o711)
    serving = daemon("socket-group = 4242\n" + volume("v", folder / "v.raw", size=MIB)).start()
    serving.socket.parent.chmod(0o711)

    def connects(group):
        identity = ["setpriv", "--reuid=65534", f"--regid={group}", "--clear-groups"]
        return run(*identity, "nbdinfo", "--size", serving.uri("v"), check=False).returncode == 0

    assert (connects(4242), connects(4243)) == (True, False)
    folder.chmod(0o700)
    serving.reload("socket-group = 4243\n" + volume("v", folder / "v.raw", size=MIB))
    assert f'may not enter "{folder}"' in serving.log()
    folder.chmod(0o711)
    assert (connects(4242), connects(4243)) == (False, True)


def test_top_in_a_terminal_changes_a_weight_and_outlives_the_daemon(folder, daemon):
    serving = daemon(volume("db", folder / "a.raw", size=MIB) + volume("web", folder / "b.raw", size=MIB)).start()
    tmux = ["tmux", "-u", "-f", os.devnull, "-S", folder / "tmux"]
    top = f"{rig.IOFAIR} top --control {serving.control}; echo status $?; stty -a; sleep 99"

    def press_and_see(keys, text):
        run(*tmux, "send-keys", *keys)
        wait_until(lambda: text in run(*tmux, "capture-pane", "-p"))

    run(*tmux, "new-session", "-d", "-x", 80, "-y", 24, top)
    try:
        press_and_see([], "db: weight=100")
        press_and_see(["Down", "w", "0", "Enter"], "1 to 10000")
        press_and_see(["w", "250", "Enter"], "weight 250")
        assert serving.stat()["groups"]["web"]["weight"] == 250
        serving.stop()
        press_and_see([], "no daemon")
        press_and_see(["t"], "COMMAND")
        press_and_see(["q"], " icanon")
        press_and_see([], "status 0")
    finally:
        run(*tmux, "kill-server")


def test_stat_lists_a_process_with_its_bytes(folder, daemon):
    serving = daemon(volume("v", folder / "v.raw", size=MIB)).start()
    serving.connect("v").pwrite(b"x" * MIB, 0)
    tasks = json.loads(serving.ask("stat", "--tasks", "--json"))["tasks"]
    [worker] = serving.family.children("worker")
    assert [task["write_bytes"] // MIB for task in tasks if task["pid"] == worker] == [1]
    assert f"{worker}  iofair" in serving.ask("stat", "--tasks")


def test_a_reload_names_the_unsaved_changes_that_it_drops(daemon, folder):
    served = daemon(volume("v", folder / "v.raw", size=MIB)).start()
    served.ask("set", "v", "max=5MB/s", "weight=7")
    served.ask("set", "v", "weight=8", "--save")
    said = run(rig.IOFAIR, "reload", "--control", served.control, check=False).stderr
    assert "drops max=5MB/s" in said and "weight" not in said


def test_a_share_that_gives_way_to_a_floor_is_reported_as_not_kept(daemon, cleanup):
    disk = cleanup(rig.model_disk("slow=20 size_mib=256"))
    served = daemon('[group.db]\nmin = "1GB/s"\n' + rig.slices(disk, ["db", "batch"], 128)).start()
    load = "fio --thread --ioengine=nbd --rw=read --bs=128k --iodepth=8 --time_based --runtime=60".split()
    jobs = [word for name in ("db", "batch") for word in (f"--name={name}", f"--uri={served.uri(name)}")]
    fio = cleanup(subprocess.Popen(load + jobs, stdout=subprocess.DEVNULL))
    words = "its share gives way to another group's floor"
    try:
        wait_until(lambda: re.search(f'group "batch" on .*: {words}', served.log()))
        wait_until(lambda: f'! group "batch": {words}' in served.ask("stat"))
        wait_until(lambda: served.stat()["groups"]["batch"]["share_gave_way_to"] == "floor")
    finally:
        fio.kill()
