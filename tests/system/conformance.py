"""What every front end must do alike. Each check gets a running daemon, and a way to open its volumes.

It does without pytest, because the checks for ublk run in the guest.
"""

import contextlib
import errno
import mmap
import os
import random
import shutil
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import nbd

import images
import virtio
from serving import KIB, MIB, volume

SIZE = 8 * MIB
CAP_IOPS = 100
# Each is a format and a cache mode.
VARIANTS = ["raw-direct", "qcow2-direct", "qcow2-writeback"]


class NbdDisk:
    keys = staticmethod(lambda path: {})

    def __init__(self, server, folder, name):
        self.handle = server.connect(name)
        self.size, self.read_only = self.handle.get_size(), bool(self.handle.is_read_only())
        self.flush, self.close = self.handle.flush, self.handle.shutdown

    def read(self, offset, length):
        return self.handle.pread(length, offset)

    def write(self, *pieces):
        buffers = [(nbd.Buffer.from_bytearray(bytearray(data)), offset) for offset, data in pieces]
        for cookie in [self.handle.aio_pwrite(*buffer) for buffer in buffers]:
            while not self.handle.aio_command_completed(cookie):
                self.handle.poll(-1)

    def trim(self, offset, length):
        self.handle.trim(length, offset)

    def zero(self, offset, length):
        self.handle.zero(length, offset, nbd.CMD_FLAG_NO_HOLE)


class VhostUserDisk:
    keys = staticmethod(lambda path: {"vhost_user": f"{path}.socket"})

    def __init__(self, server, folder, name):
        self.vm = virtio.Vm(folder / f"{name}.socket")
        self.queue, self.close = self.vm.queues[0], self.vm.close
        self.size, self.read_only = self.vm.size, bool(self.vm.features & virtio.F_READ_ONLY)

    def finish(self, heads):
        if {self.queue.receive()[1] for _ in heads} != {virtio.OK}:
            raise OSError(errno.EIO, "the request failed")

    def read(self, offset, length):
        filled = [self.vm.segment(b"?" * length)]
        self.finish([self.queue.send(virtio.READ, offset, filled=filled)])
        return self.vm.get(filled)

    def write(self, *pieces):
        self.finish([self.queue.send(virtio.WRITE, offset, [self.vm.segment(data)]) for offset, data in pieces])

    def flush(self):
        self.finish([self.queue.send(virtio.FLUSH)])

    def trim(self, offset, length, kind=virtio.DISCARD):
        self.finish(
            [self.queue.send(kind, sent=[self.vm.segment(struct.pack("<QII", offset // 512, length // 512, 0))])]
        )

    def zero(self, offset, length):
        self.trim(offset, length, virtio.ZERO)


class UblkDisk:
    keys = staticmethod(lambda path: {"ublk": True})

    def __init__(self, server, folder, name):
        self.path = f"/dev/iofair/{name}"
        self.file = os.open(self.path, os.O_RDWR | os.O_DIRECT)
        self.size = os.lseek(self.file, 0, os.SEEK_END)
        self.read_only = subprocess.check_output(["blockdev", "--getro", self.path]) == b"1\n"

    def read(self, offset, length):
        buffer = mmap.mmap(-1, length)
        if os.preadv(self.file, [buffer], offset) != length:
            raise OSError(errno.EINVAL, "a short read")
        return buffer[:]

    def write(self, *pieces):
        def one(offset, data):
            buffer = mmap.mmap(-1, len(data))
            buffer.write(data)
            assert os.pwrite(self.file, buffer, offset) == len(data)

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(one, *zip(*pieces, strict=True)))

    def flush(self):
        os.fsync(self.file)

    def trim(self, offset, length, *options):
        command = ["blkdiscard", "--force", f"--offset={offset}", f"--length={length}", *options, self.path]
        if subprocess.run(command, capture_output=True).returncode:
            raise OSError(errno.EIO, "blkdiscard failed")

    def zero(self, offset, length):
        self.trim(offset, length, "--zeroout")

    def close(self):
        os.close(self.file)


class Subject:
    """A daemon with a volume for each check. `small` is a tmpfs of 1 MiB."""

    def __init__(self, front, variant, daemon, folder, small, unflushable):
        self.front, self.folder, self.small = front, folder, small
        self.format, self.cache = variant.split("-")
        (source := folder / "source").write_bytes(b"r" * SIZE)
        self.original = (source if self.format == "raw" else images.from_raw(source, folder / "qcow2")).read_bytes()
        (folder / "fixed").write_bytes(self.original)
        shutil.copy(folder / "fixed", folder / "cut")
        with open(unflushable, "r+b") as disk:
            disk.write(self.original)
        volumes = {name: {"size": SIZE} for name in ("data", "cleared", "edge", "capped", "full")}
        volumes |= {"cut": {}, "unflushable": {}, "fixed": {"read_only": True}}
        volumes |= {"cached": {"size": SIZE, "cache": "writeback"}} if variant == "raw-direct" else {}
        self.blank = [name for name in ("data", "cached") if name in volumes]
        paths, common = (
            {"full": small / "full", "unflushable": unflushable},
            {"format": self.format, "cache": self.cache},
        )
        tables = (
            volume(name, paths.get(name, folder / name), **common | keys, **front.keys(folder / name))
            for name, keys in volumes.items()
        )
        self.server = daemon("".join(tables) + f'[group.capped]\nwrite-max = "{CAP_IOPS}iops"\n').start()

    def open(self, name):
        return contextlib.closing(self.front(self.server, self.folder, name))

    def stored(self, name):
        image = self.folder / name
        return image.read_bytes() if self.format == "raw" else images.contents(image)

    def write_through(self, disk, *pieces):
        """The writes have reached the file when it returns."""
        disk.write(*pieces)
        if self.cache == "writeback":
            disk.flush()

    def close(self):
        self.server.process.terminate()
        assert self.server.wait() == 1 and '["unflushable"]' in self.server.log(), self.server.log()


def fails(action, *arguments):
    try:
        action(*arguments)
    except (OSError, nbd.Error):
        return True
    return False


def concurrent_requests_agree_with_a_byte_array(subject):
    chance = random.Random(1)
    for name in subject.blank:
        model = bytearray(SIZE)
        with subject.open(name) as disk:
            assert (disk.size, disk.read_only) == (SIZE, False)
            for longest in (1, 9, 300, 1500):
                # Neighbours share pages but no bytes, so any order gives one result.
                offset, pieces = 512 * chance.randrange(4000), []
                for _ in range(8):
                    pieces.append((offset, chance.randbytes(512 * chance.randint(1, longest))))
                    model[offset : offset + len(pieces[-1][1])] = pieces[-1][1]
                    offset += len(pieces[-1][1])
                disk.write(*pieces)
                assert disk.read(pieces[0][0], offset - pieces[0][0]) == model[pieces[0][0] : offset]
            disk.flush()
            assert subject.stored(name) == model


def zeroing_is_exact_and_a_trim_frees_space(subject):
    image = subject.folder / "cleared"
    with subject.open("cleared") as disk:
        subject.write_through(disk, (0, b"x" * 2 * MIB))
        disk.zero(512, 9 * KIB)
        assert disk.read(0, 10 * KIB) == b"x" * 512 + bytes(9 * KIB) + b"x" * 512
        before = image.stat().st_blocks
        disk.trim(MIB // 2, MIB)
        assert (before - image.stat().st_blocks) * 512 > MIB // 2
        assert disk.read(MIB // 2 - 512, 512) == disk.read(3 * MIB // 2, 512) == b"x" * 512


def the_volumes_end_is_a_wall(subject):
    with subject.open("edge") as disk:
        disk.write((SIZE - 512, b"e" * 512))
        assert fails(disk.write, (SIZE, b"x" * 512)) and fails(disk.read, SIZE - 512, 1024)
        assert fails(disk.zero, SIZE + 512, 512)
        assert disk.read(SIZE - 512, 512) == b"e" * 512
        disk.flush()
    assert subject.stored("edge") == bytes(SIZE - 512) + b"e" * 512


def a_read_only_volume_stays_as_it_is(subject):
    with subject.open("fixed") as disk:
        assert disk.read_only and disk.read(512, 512) == b"r" * 512
        assert fails(disk.write, (0, b"x" * 512)) and fails(disk.trim, 0, 4096) and fails(disk.zero, 0, 4096)
    assert (subject.folder / "fixed").read_bytes() == subject.original


def a_failed_read_is_an_error_and_service_goes_on(subject):
    with subject.open("cut") as disk:
        # Tables that already point past the end when they are first read are damaged, and fail as a whole.
        disk.read(4096, 4096)
        os.truncate(subject.folder / "cut", MIB)
        assert fails(disk.read, 2 * MIB, 4096)
        assert disk.read(0, 4096) == b"r" * 4096


def a_full_disk_is_an_error_and_service_goes_on(subject):
    with subject.open("full") as disk:
        disk.write((0, b"a" * 4096))
        assert fails(subject.write_through, disk, (MIB, b"b" * 2 * MIB))
        assert disk.read(0, 4096) == b"a" * 4096
        subprocess.run(["mount", "-o", "remount,size=4m", subject.small], check=True)
        subject.write_through(disk, (MIB, b"c" * 2 * MIB))
        assert disk.read(MIB, 2 * MIB) == b"c" * 2 * MIB


def a_flush_reaches_the_disk_and_its_failure_the_client(subject):
    with subject.open("unflushable") as disk:
        disk.write((0, b"x" * 4096))
        assert fails(disk.flush)


def a_cap_holds_and_each_request_counts_once(subject):
    with subject.open("capped") as disk:
        began = time.monotonic()
        subject.write_through(disk, *((index * 64 * KIB, b"c" * 4096) for index in range(CAP_IOPS // 2)))
        assert time.monotonic() - began > 0.4
    group = subject.server.stat()["groups"]["capped"]
    assert (group["writes"], group["write_bytes"]) == (CAP_IOPS // 2, CAP_IOPS // 2 * 4096)


CHECKS = [
    concurrent_requests_agree_with_a_byte_array,
    zeroing_is_exact_and_a_trim_frees_space,
    the_volumes_end_is_a_wall,
    a_read_only_volume_stays_as_it_is,
    a_failed_read_is_an_error_and_service_goes_on,
    a_full_disk_is_an_error_and_service_goes_on,
    a_flush_reaches_the_disk_and_its_failure_the_client,
    a_cap_holds_and_each_request_counts_once,
]
