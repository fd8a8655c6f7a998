"""The daemon's processes: one's death, one disk's silence or one volume's failure stays its own."""

import contextlib
import os
import signal
import threading
from pathlib import Path

import nbd
import pytest

import queues
import rig
from cgrouping import has_ended
from serving import MIB, frozen, own_filesystem, run, sparse_file, volume, wait_until
from verifier import VOLUME_BYTES, Verifier

CAP_SYS_PTRACE, CAP_SYS_ADMIN = 19, 21


@pytest.fixture
def governed(cleanup):
    """A group for a cgroup, and what reads that cgroup's limits."""
    job = cleanup(rig.cgroups("job")) / "job"
    files = [*job.glob("blkio.throttle.read_bps_device"), *job.glob("io.max")]
    return f'[group.job]\ncgroup = "{job}"\nread-max = "9MB/s"\n', files[0].read_text


def client(server, name, reconnects=False):
    return Verifier(lambda: queues.Nbd(server.socket, name), reconnects)


def worker(server, name):
    [pid] = server.family.children(server.stat()["volumes"][name]["disk"])
    return pid


def states(server):
    return {name: volume["state"] for name, volume in server.stat()["volumes"].items()}


def test_a_killed_worker_or_agent_comes_back_and_no_answered_write_is_lost(serve, folder, cleanup, governed):
    policy, limits = governed
    policy += volume("near", cleanup(rig.model_disk("slow=0.2 size_mib=8")), cache="writeback")
    server = serve(policy + volume("far", folder / "far", size=VOLUME_BYTES))
    with client(server, "near", reconnects=True) as near, client(server, "far") as far:
        for _ in range(3):
            os.kill(worker(server, "near"), signal.SIGKILL)
            near.await_progress()
        wait_until(limits)
        [agent] = server.family.children("agent")
        os.kill(agent, signal.SIGKILL)
        wait_until(lambda: server.family.children("agent") not in ([], [agent]) and limits())
    assert near.faults == far.faults == [] and near.connections > 3
    assert server.stat()["groups"]["near"]["writes"] > 0
    server.stop()
    assert limits() == ""


def test_killing_the_supervisor_ends_them_all_and_lifts_the_limits(daemon, folder, governed):
    policy, limits = governed
    server = daemon(policy + volume("v", folder / "v", size=MIB)).start()
    wait_until(limits)
    children = server.family.children()
    os.kill(worker(server, "v"), signal.SIGSTOP)
    server.process.kill()
    server.wait()
    wait_until(lambda: all(map(has_ended, children)))
    assert len(children) == 2 and limits() == ""


def test_each_has_only_its_own_privileges(daemon, folder, governed):
    def has(pid, capability):
        status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        return any(int(status[field], 16) >> capability & 1 for field in ("CapPrm", "CapBnd"))

    def files(pid):
        return [os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists()]

    server = daemon(governed[0] + volume("v", folder / "v", size=MIB)).start()
    [agent], serving = server.family.children("agent"), worker(server, "v")
    assert not has(serving, CAP_SYS_PTRACE) and not has(serving, CAP_SYS_ADMIN) and not has(agent, CAP_SYS_ADMIN)
    assert str(folder / "v") in files(serving)
    assert str(folder / "v") not in files(server.process.pid)


@pytest.mark.parametrize("hang", ["stalled", "frozen", "stopped"])
def test_a_hung_disk_is_named_and_holds_up_no_other(daemon, folder, cleanup, hang):
    if hang == "frozen":
        bad = sparse_file(cleanup(own_filesystem(folder, "ext4")) / "bad", MIB)
    else:
        bad = cleanup(rig.model_disk("size_mib=8"))
    policy = volume("good", folder / "good", size=VOLUME_BYTES) + volume("bad", bad)
    server = daemon(policy).start()
    handle, disk, pid = server.connect("bad"), server.stat()["volumes"]["bad"]["disk"], worker(server, "bad")
    with client(server, "good") as good, contextlib.ExitStack() as hung:
        if hang == "frozen":
            hung.enter_context(frozen(bad.parent))
        elif hang == "stalled":
            rig.set_fault(bad, "stall")
            hung.callback(rig.set_fault, bad, "none")
        else:
            os.kill(pid, signal.SIGSTOP)
            hung.callback(os.kill, pid, signal.SIGCONT)
        write = handle.aio_pwrite(b"x" * 4096, 0)
        wait_until(lambda: states(server) == {"good": "serving", "bad": "failed"})
        assert server.stat()["disks"][disk]["hung"] and f"disk {disk} does not answer" in server.ask("stat")
        assert disk in server.ask("set", "bad", "weight=200", check=False).stderr
        reloaded = server.reload(
            policy + "[group.bad]\nweight = 300\n" + volume("new", folder / "new", size=MIB), False
        )
        assert reloaded.returncode == 1 and disk in reloaded.stderr
        assert server.connect("new").get_size() == MIB
        assert disk in server.ask("restart", check=False).stderr
    while not handle.aio_command_completed(write):
        handle.poll(-1)
    wait_until(lambda: set(states(server).values()) == {"serving"})
    assert handle.pread(4096, 0) == b"x" * 4096
    assert good.faults == [] and server.stat()["groups"]["bad"]["weight"] == 300
    assert disk in server.log()


def test_sigterm_gives_up_on_a_hung_disk_and_the_next_daemon_serves_the_rest(daemon, folder, cleanup):
    bad = cleanup(rig.model_disk("size_mib=8"))
    server = daemon(volume("good", folder / "good", size=MIB, cache="writeback") + volume("bad", bad)).start()
    server.connect("good").pwrite(b"kept", 0)
    handle = server.connect("bad")
    rig.set_fault(bad, "stall")
    try:
        handle.aio_pwrite(b"x" * 4096, 0)
        server.process.terminate()
        assert server.wait() == 1 and "has not answered" in server.log()
        assert (folder / "good").read_bytes()[:4] == b"kept"
        assert server.start().connect("good").pread(4, 0) == b"kept"
        assert states(server)["bad"] != "serving"
    finally:
        rig.set_fault(bad, "none")
    wait_until(lambda: server.ask("reload", check=False).returncode == 0)
    assert set(states(server).values()) == {"serving"}


def test_a_missing_image_fails_alone_until_a_reload_finds_it(daemon, folder):
    server = daemon(volume("here", folder / "here", size=MIB) + volume("gone", folder / "gone")).start()
    assert states(server) == {"here": "serving", "gone": "failed"}
    for said in (server.log(), server.ask("stat"), server.stat()["volumes"]["gone"]["failure"]):
        assert "gone does not exist" in said
    with pytest.raises(nbd.Error):
        server.connect("gone")
    assert run(rig.IOFAIR, "check", server.policy_file, check=False).returncode == 2
    assert server.ask("reload", check=False).returncode == 1
    sparse_file(folder / "gone", MIB)
    server.ask("reload")
    assert server.connect("gone").get_size() == MIB


def test_an_empty_image_or_a_socket_with_no_folder_fails_alone(daemon, folder):
    policy = volume("here", folder / "here", size=MIB) + volume("empty", sparse_file(folder / "empty", 0))
    policy += volume("vm", folder / "vm", size=MIB, vhost_user=str(folder / "later/socket"))
    server = daemon(policy).start()
    assert states(server) == {"here": "serving", "empty": "failed", "vm": "failed"}
    assert run(rig.IOFAIR, "check", server.policy_file, check=False).returncode == 2
    # A volume that is served is not lost to a wrong socket, and the sockets made for that policy go again.
    (folder / "later").mkdir()
    wrong = policy.replace("[volume.here]", f'[volume.here]\nvhost-user = "{folder}/never/socket"')
    assert "does not exist" in server.reload(wrong, check=False).stderr
    assert states(server)["here"] == "serving" and not any((folder / "later").iterdir())
    sparse_file(folder / "empty", MIB)
    server.reload(policy)
    assert set(states(server).values()) == {"serving"} and (folder / "later/socket").is_socket()


def test_a_socket_or_policy_on_a_frozen_filesystem_holds_up_nothing_else(daemon, folder, cleanup):
    mount = cleanup(own_filesystem(folder, "ext4"))
    tables = [
        volume(name, folder / name, size=MIB, vhost_user=str(place / "socket"))
        for name, place in [("cold", mount), ("warm", folder)]
    ]
    server = daemon("".join(tables))
    (mount / "policy").write_text(text := server.policy_file.read_text())
    server.policy_file = mount / "policy"
    server.start()
    with frozen(mount):
        assert "nothing was changed" in server.ask("set", "warm", "weight=200", "--save", check=False).stderr
        server.ask("set", "warm", "weight=300")
        server.stop()
        assert not (folder / "socket").exists() and not server.socket.exists()
        assert states(server.start()) == {"cold": "failed", "warm": "serving"}
    wait_until(lambda: states(server)["cold"] == "serving")
    assert (mount / "socket").is_socket() and server.policy_file.read_text() == text


@contextlib.contextmanager
def silent_mount():
    """Yields a model disk's file on a mount that answers nothing, and what ends that."""
    with rig.scratch() as mount:
        with rig.running([rig.compiled("slowdisk", "fuse3"), mount, "size_mib=8"], mount / "disk") as server:
            server.send_signal(signal.SIGSTOP)
            try:
                yield mount / "disk", lambda: server.send_signal(signal.SIGCONT)
            finally:
                server.send_signal(signal.SIGCONT)


def test_a_daemon_waits_for_its_only_mount(daemon, cleanup):
    disk, wake = cleanup(silent_mount())
    threading.Timer(1.5, wake).start()
    assert daemon(volume("v", disk)).start().connect("v").pread(4, 0) == bytes(4)


def test_a_groups_disk_may_be_relative_and_holds_up_nothing_if_it_is_silent(daemon, folder, cleanup, governed):
    (disk, wake), (policy, limits) = cleanup(silent_mount()), governed
    server = daemon(policy + 'disk = "images"\n' + volume("v", folder / "v", size=MIB))
    link = server.policy_file.with_name("images")
    link.symlink_to(disk)
    with contextlib.chdir(link.parent):
        server.policy_file = Path(server.policy_file.name)
        assert states(server.start()) == {"v": "serving"} and "is not governed" in server.log()
    assert "does not answer" in server.ask("set", "v", "weight=200", check=False).stderr and not limits()
    link.unlink()
    link.symlink_to(cleanup(own_filesystem(folder, "ext4")))
    wake()
    wait_until(limits)


def test_a_deleted_image_is_reported_and_can_be_copied_out(daemon, folder):
    server = daemon(volume("v", folder / "v", size=MIB)).start()
    server.connect("v").pwrite(b"kept", 0)
    (folder / "v").unlink()
    wait_until(lambda: server.stat()["volumes"]["v"]["deleted"])
    assert "has been deleted" in server.log() and "has been deleted" in server.ask("stat")
    server.ask("reload")
    server.ask("restart")
    assert server.connect("v").pread(4, 0) == b"kept" and server.stat()["volumes"]["v"]["deleted"]


@pytest.mark.parametrize(("kind", "name"), [("qcow2", "qcow2"), ("vmdk", "VMDK"), ("vdi", "VDI"), ("vpc", "VHD")])
def test_an_image_of_another_format_is_served_raw_with_a_warning(daemon, folder, kind, name):
    run("qemu-img", "create", "-f", kind, folder / "v", "64M")
    server = daemon(volume("v", folder / "v")).start()
    assert f"looks like a {name} image" in server.log()
    assert f"looks like a {name} image" in run(rig.IOFAIR, "check", server.policy_file, check=False).stderr
    assert server.connect("v").get_size() == (folder / "v").stat().st_size
