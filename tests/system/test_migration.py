"""A guest under real QEMU makes verified writes over vhost-user and NBD, through all that a VM host does to it."""

import itertools
import json
import struct

import movable_guest
import rig
from serving import MIB, run, volume, wait_until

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


def make_images(folder):
    (folder / "files").mkdir()
    for _, file in WRITERS:
        (folder / "files" / file).write_bytes(contents(BLOCKS - 1))
    for disk in DISKS:
        run("mkfs.ext4", "-q", "-b", "4096", "-d", folder / "files", folder / f"{disk}.raw", f"{SIZE // MIB}M")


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
    vm.shell("kill $writers; bad=; for writer in $writers; do wait $writer || bad=yes; done; [ -z $bad ]")
    vm.shell("umount /vhost /nbd")


def test_a_guest_writes_on_while_it_is_grown_migrated_and_saved(daemon, folder, cleanup):
    make_images(folder)
    boot_files, numbers = movable_guest.build(folder), itertools.count()

    def policy(size):
        socket = str(folder / "daemon0/vhost")
        return volume("vhost", folder / "vhost.raw", size=size, vhost_user=socket) + volume(
            "nbd", folder / "nbd.raw", size=size
        )

    def qemu(server, *options):
        return cleanup(movable_guest.Qemu(folder / f"qemu{next(numbers)}", boot_files, *drives(server), *options))

    def move(vm, server, event=lambda: None):
        def meanwhile():
            await_writes(vm)
            event()
            await_writes(vm)

        other = qemu(server, "-incoming", "defer")
        vm.move_to(other, meanwhile)
        vm.quit()
        await_writes(other)
        return other

    def kill():
        server.process.kill()
        server.wait()
        server.start()

    server = daemon(policy(SIZE)).start()
    vm = qemu(server)
    vm.await_boot()
    start_writers(vm)
    await_writes(vm)

    server.reload(policy(2 * SIZE))
    # Only a new NBD connection has the new size.
    vm.order("blockdev-add", **nbd_node(server, "new"))
    vm.order("blockdev-reopen", options=[{"driver": "raw", "node-name": "disk", "file": "new"}])
    vm.order("blockdev-del", node_name="old")
    vm.order("block_resize", node_name="disk", size=2 * SIZE)
    for device in DISKS.values():
        wait_until(lambda device=device: int(vm.shell(f"cat /sys/block/{device}/size")) * 512 == 2 * SIZE)
        vm.shell(f"echo grown | dd of=/dev/{device} bs=4096 seek={2 * SIZE // 4096 - 1} conv=sync,fsync")

    vm = move(vm, server, lambda: server.ask("restart"))
    vm = move(vm, server, kill)

    vm.save(folder / "saved")
    vm.quit()
    vm = qemu(server, "-incoming", "defer")
    vm.restore(folder / "saved")
    await_writes(vm)

    end_writers(vm)
    vm.quit()
    server.stop()
    for disk in DISKS:
        run("e2fsck", "-fn", folder / f"{disk}.raw")
        assert (folder / f"{disk}.raw").read_bytes()[2 * SIZE - 4096 :].startswith(b"grown\n")
