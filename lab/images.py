"""Makes qcow2 images, and has QEMU's tools judge them."""

import json
import os
import struct
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import rig

LOCK_PATIENCE_SECONDS = 20


class Damage(NamedTuple):
    errors: int
    leaks: int


SOUND = Damage(0, 0)


def qemu_img(*words: object, statuses: tuple[int, ...] = (0,)) -> str:
    """It waits for an image's lock, which a killed daemon has until its last writes have landed."""
    deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
    while True:
        done = subprocess.run(["qemu-img", *map(str, words)], capture_output=True, text=True)
        if done.returncode in statuses:
            return done.stdout
        if '" lock' not in done.stderr or time.monotonic() > deadline:
            raise RuntimeError(f"{' '.join(done.args)}: {done.stdout}{done.stderr}")
        time.sleep(0.02)


def create(image: Path, size: int, *options: str, base: Path | str | None = None) -> Path:
    """The base's suffix is its format. It is named as given, and need not exist."""
    backing = ["-u", "-b", base, "-F", "qcow2" if Path(base).suffix == ".qcow2" else "raw"] if base else []
    qemu_img("create", "-f", "qcow2", *(f"-o{option}" for option in options), *backing, image, size)
    return image


def with_empty_tables(image: Path, cluster: int, count: int) -> Path:
    """A blank image that has all of its `count` L2 tables. QEMU takes minutes to make that many small ones."""
    create(image, count * cluster * cluster // 8, f"cluster_size={cluster}")
    first_table = -(-image.stat().st_size // cluster)
    # New refcounts follow the tables. They have room to count themselves, and count the old ones as used.
    first_block = first_table + count
    blocks = 2 * first_block // (cluster // 2) + 1
    top, top_clusters = first_block + blocks, -(-blocks * 8 // cluster)
    with open(image, "r+b") as file:
        [l1_offset] = struct.unpack(">Q", os.pread(file.fileno(), 8, 40))
        parts = {
            48: struct.pack(">QI", top * cluster, top_clusters),
            l1_offset: b"".join(struct.pack(">Q", 1 << 63 | at * cluster) for at in range(first_table, first_block)),
            first_block * cluster: b"\0\1" * (top + top_clusters),
            top * cluster: b"".join(struct.pack(">Q", at * cluster) for at in range(first_block, top)),
        }
        for offset, data in parts.items():
            os.pwrite(file.fileno(), data, offset)
        file.truncate((top + top_clusters) * cluster)
        os.fsync(file)
    return image


def from_raw(source: Path, image: Path, *flags: str) -> Path:
    qemu_img("convert", "-f", "raw", "-O", "qcow2", *flags, source, image)
    return image


def converted(source: Path) -> Path:
    """A qcow2 copy beside a raw file, with neither in the page cache."""
    return from_raw(source, source.with_suffix(".qcow2"), "-t", "none", "-T", "none")


def volume(name: str, image: Path) -> str:
    return f'[volume.{name}]\npath = "{image}"\nformat = "{image.suffix[1:]}"\n'


def contents(image: Path | str, kind: str = "qcow2") -> bytes:
    """What QEMU reads from a file, even one that is being served, or from an NBD address."""
    with rig.scratch() as folder:
        qemu_img("convert", "--force-share", "-f", kind, "-O", "raw", image, folder / "copy")
        return (folder / "copy").read_bytes()


def damage(image: Path) -> Damage:
    found = json.loads(qemu_img("check", "-f", "qcow2", "--output=json", image, statuses=(0, 2, 3)))
    return Damage(found["check-errors"] + found.get("corruptions", 0), found.get("leaks", 0))
