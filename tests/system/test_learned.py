"""What was learned of a disk outlasts the daemon, and is never used for another disk."""

import random

import rig
from serving import KIB, MIB, frozen, own_filesystem, sparse_file, volume, wait_until


def learned_iops(served):
    [disk] = served.stat()["disks"].values()
    return disk["learned_read"]["iops"]


def teach(served):
    handle = served.connect("v")

    def has_learned():
        for _ in range(50):
            handle.pread(4 * KIB, random.randrange(1024) * 4 * KIB)
        return learned_iops(served)

    wait_until(has_learned)


def test_the_next_start_knows_the_disk_unless_its_file_is_damaged(daemon, folder):
    served = daemon(volume("v", folder / "v.raw", size=4 * MIB)).start()
    served.stop()
    assert not (folder / "state/iofair/learned").exists()
    teach(served.start())
    served.stop()
    assert learned_iops(served.start()) and "starts from what was learned" in served.log()
    served.stop()

    [file] = (folder / "state/iofair/learned").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert learned_iops(served.start()) is None and "is ignored: it is damaged" in served.log()
    teach(served)
    served.stop()
    assert learned_iops(served.start())


def test_knowledge_follows_the_disk_and_not_its_name(daemon, folder):
    first, second = (sparse_file(folder / name, 4 * MIB) for name in ("first", "second"))
    with rig.loop_device(first) as device, daemon(volume("v", device)).start() as served:
        teach(served)
    # The kernel gives the lowest free name, so these are the first one's and another.
    with rig.loop_device(second) as stranger, rig.loop_device(first) as renamed:
        with daemon(volume("v", stranger)).start() as served:
            assert learned_iops(served) is None
            served.reload(volume("v", renamed))
            assert learned_iops(served)


def test_a_frozen_state_folder_does_not_hold_up_a_stop(daemon, folder, cleanup, monkeypatch):
    state = cleanup(own_filesystem(folder, "ext4"))
    monkeypatch.setenv("XDG_STATE_HOME", str(state))
    served = daemon(volume("v", cleanup(rig.loop_device(sparse_file(folder / "v.raw", 4 * MIB))))).start()
    teach(served)
    with frozen(state):
        served.stop()
    assert "is not saved" in served.log()
