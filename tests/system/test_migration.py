"""A guest under real QEMU makes verified writes over vhost-user and NBD, through all that a VM host does to it."""

import itertools
import json
import struct
from pathlib import Path

import images
import movable_guest
import rig
from serving import MIB, run, wait_until

# The volumes, and the guest's names for them.
DISKS = {"vhost": "vda", "nbd": "vdb"}
WRITERS = [(disk, f"file{number}") for disk in DISKS for number in range(3)]
# Of each writer's file: see guest_writer.c.
BLOCKS, STRIDE = 1024, 37
SIZE = 32 * MIB


def contents(last):
    """A writer's file after the write of that number."""
    numbers = sorted(range(last + 1 - BLOCKS, last + 1), key=lambda number: number * STRIDE % BLOCKS)
    return b"".join(struct.pack("<Q", number) * 512 for number in numbers)


def make_overlays(folder):
    """They share a base, which has the writers' files."""
    (folder / "files").mkdir()
    for _, file in WRITERS:
        (folder / "files" / file).write_bytes(contents(BLOCKS - 1))
    run("mkfs.ext4", "-q", "-b", "4096", "-d", folder / "files", folder / "base.raw", f"{SIZE // MIB}M")
    run("qemu-img", "convert", "-O", "qcow2", folder / "base.raw", folder / "base.qcow2")
    for disk in DISKS:
        run("qemu-img", "create", "-f", "qcow2", "-F", "qcow2", "-b", "base.qcow2", folder / f"{disk}.qcow2")


def manage(server, command, *arguments):
    return run(rig.IOFAIR, "volume", command, "--control", server.control, *arguments)


def add_volumes(server, folder, *flags):
    for disk, keys in (("vhost", [f"vhost-user={server.socket.with_name('vhost')}"]), ("nbd", [])):
        manage(server, "add", disk, f"path={folder}/{disk}.qcow2", "format=qcow2", *keys, *flags)


def nbd_node(server, name):
    address = {"type": "unix", "path": str(server.socket)}
    return {"driver": "nbd", "node-name": name, "server": address, "export": "nbd", "reconnect-delay": 600}


def drives(server):
    nbd = ["-blockdev", json.dumps(nbd_node(server, "old")), "-blockdev", "raw,node-name=disk,file=old"]
    vhost = rig.vhost_user_drive(server.socket.with_name("vhost"), "num-queues=2")
    return [*vhost, *nbd, "-device", "virtio-blk-pci,drive=disk"]


def start_writers(vm):
    for disk, device in DISKS.items():
        vm.shell(f"mkdir /{disk} && mount -t ext4 /dev/{device} /{disk}")
    for disk, file in WRITERS:
        vm.shell(f'echo 0 >/{disk}.{file}; /guest_writer /{disk}/{file} /{disk}.{file} & writers="$writers $!"')


def last_writes(vm):
    """Every writer must still be running."""
    return list(map(int, vm.shell(f"kill -0 $writers && cat {' '.join(f'/{d}.{f}' for d, f in WRITERS)}").split()))


def await_writes(vm, count=30):
    before = last_writes(vm)
    wait_until(lambda: all(now >= then + count for now, then in zip(last_writes(vm), before, strict=True)))


def end_writers(vm):
    """Returns their last writes."""
    vm.shell("kill $writers; bad=; for writer in $writers; do wait $writer || bad=yes; done; [ -z $bad ]")
    vm.shell("writers=$$; umount /vhost /nbd")
    return last_writes(vm)


def back_up(vm, server, folder):
    """One snapshot is taken in the midst of writes. Another is of a paused guest, whose whole disk can be compared."""

    def snapshots(name):
        return {disk: manage(server, "snapshot", disk, f"{disk}-{name}", "priority=idle").strip() for disk in DISKS}

    earliest, running, latest = last_writes(vm), snapshots("running"), last_writes(vm)
    await_writes(vm)
    vm.order("stop")
    for disk in DISKS:
        run("qemu-img", "convert", "--force-share", folder / f"{disk}.qcow2", folder / f"{disk}.expected")
    paused = snapshots("paused")
    vm.order("cont")
    await_writes(vm)
    for disk in DISKS:
        run("nbdcopy", running[disk], folder / f"{disk}.running")
        run("e2fsck", "-p", "-E", "journal_only", folder / f"{disk}.running")
        run("e2fsck", "-fn", folder / f"{disk}.running")
        run("qemu-img", "convert", "-f", "raw", paused[disk], folder / f"{disk}.paused")
        run("cmp", folder / f"{disk}.expected", folder / f"{disk}.paused")
        for name in ("running", "paused"):
            manage(server, "remove", f"{disk}-{name}")
    for (disk, file), least, most in zip(WRITERS, earliest, latest, strict=True):
        # A writer notes a write only after it is done.
        assert least <= last_write_in(folder / f"{disk}.running", file) <= most + 1


def last_write_in(image, file):
    """The file must have every write up to that one."""
    run("debugfs", "-R", f"dump {file} {image}.{file}", image)
    data = Path(f"{image}.{file}").read_bytes()
    last = max(memoryview(data).cast("Q")[::512])
    assert data == contents(last)
    return last


def grow(vm, server):
    for disk in DISKS:
        manage(server, "resize", disk, f"{2 * SIZE}B")
    # Only a new NBD connection has the new size.
    vm.order("blockdev-add", **nbd_node(server, "new"))
    vm.order("blockdev-reopen", options=[{"driver": "raw", "node-name": "disk", "file": "new"}])
    vm.order("blockdev-del", node_name="old")
    vm.order("block_resize", node_name="disk", size=2 * SIZE)
    for device in DISKS.values():
        wait_until(lambda device=device: int(vm.shell(f"cat /sys/block/{device}/size")) * 512 == 2 * SIZE)
        vm.shell(f"echo grown | dd of=/dev/{device} bs=4096 seek={2 * SIZE // 4096 - 1} conv=sync,fsync")


def test_a_guest_writes_on_while_it_is_backed_up_grown_migrated_and_saved(daemon, folder, cleanup):
    make_overlays(folder)
    boot_files, numbers = movable_guest.build(folder), itertools.count()

    def start(server):
        # It runs for the whole test, and each of the test's waits has an end.
        server.start().watchdog.cancel()
        return server

    def qemu(server, *options):
        return cleanup(movable_guest.Qemu(folder / f"qemu{next(numbers)}", boot_files, *drives(server), *options))

    def move(vm, server, event=lambda: None):
        def meanwhile():
            await_writes(vm)
            event()
            await_writes(vm)

        other = qemu(server, "-incoming", "defer")
        vm.move_to(other, meanwhile)
        await_writes(other)
        vm.quit()
        return other

    def kill():
        old.process.kill()
        old.wait()
        # A kill may leak clusters, and nothing after it may.
        for image in (folder / f"{disk}.qcow2" for disk in DISKS):
            assert images.damage(image).errors == 0
            images.qemu_img("check", "-r", "leaks", image)
        start(old)

    old, new = (start(daemon('include = "volumes"\n')) for _ in range(2))
    add_volumes(old, folder)
    vm = qemu(old)
    vm.await_boot()
    start_writers(vm)
    await_writes(vm)
    back_up(vm, old, folder)
    grow(vm, old)

    # A destination that fails at the last moment leaves the guest where it was.
    vm.send_to_file("/dev/null")
    vm.order("cont")
    await_writes(vm)

    for event in (lambda: old.ask("restart"), kill):
        for disk in DISKS:
            manage(old, "migrate", disk)
        vm = move(vm, old, event)

    for disk in DISKS:
        manage(old, "migrate", disk, "--outgoing")
    add_volumes(new, folder, "--incoming")
    vm = move(vm, new)
    for disk in DISKS:
        manage(old, "remove", disk)

    # As `virsh save` does it.
    vm.order("stop")
    vm.send_to_file(folder / "saved")
    vm.quit()
    vm = qemu(new, "-incoming", "defer")
    vm.restore(folder / "saved")
    await_writes(vm)

    last = end_writers(vm)
    vm.quit()
    new.stop()
    for disk in DISKS:
        run("qemu-img", "check", folder / f"{disk}.qcow2")
        run("qemu-img", "convert", folder / f"{disk}.qcow2", folder / f"{disk}.final")
        run("e2fsck", "-fn", folder / f"{disk}.final")
        assert (folder / f"{disk}.final").read_bytes()[2 * SIZE - 4096 :].startswith(b"grown\n")
    assert [last_write_in(folder / f"{disk}.final", file) for disk, file in WRITERS] == last
