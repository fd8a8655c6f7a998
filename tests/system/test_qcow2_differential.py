"""The same seeded requests go to iofair and to qemu-io, on each kind of qcow2 image. `SEEDS=20` runs more."""

import contextlib
import itertools
import os
import random
import shutil
from dataclasses import dataclass

import pytest

import images
import mirror
import queues
import wire
from libnbd_queue import Libnbd
from mirror import Mirror
from serving import KIB, MIB, run, volume

SEEDS = range(int(os.environ.get("SEEDS", 1)))


@dataclass
class Layer:
    """One file of a chain. With no `cluster` it is raw."""

    cluster: int | None = 64 * KIB
    size: int = 6 * MIB
    version: int = 3
    refcount_bits: int = 16
    compressed: bool = False
    preallocation: str = "off"


# The image, and then its bases.
CHAINS = {
    "plain": [Layer(size=6 * MIB + 1536)],
    "v2": [Layer(4 * KIB, version=2)],
    "v2-on-raw": [Layer(version=2), Layer(None)],
    "512-on-shorter-raw": [Layer(512, refcount_bits=64), Layer(None, 3 * MIB + 1000)],
    "2m-on-longer-raw": [Layer(2 * MIB, 11 * MIB, refcount_bits=1), Layer(None, 12 * MIB)],
    "preallocated": [Layer(16 * KIB, refcount_bits=32, preallocation="metadata")],
    "compressed": [Layer(size=3 * MIB, compressed=True)],
    "1k-compressed": [Layer(KIB, 600 * KIB, refcount_bits=4, compressed=True)],
    "on-compressed": [Layer(4 * KIB, 3 * MIB, refcount_bits=2), Layer(256 * KIB, 2 * MIB + 512, compressed=True)],
    "chain": [Layer(32 * KIB, refcount_bits=8), Layer(512, 4 * MIB), Layer(MIB, 7 * MIB, version=2), Layer(None)],
}


def qemu_io(image, script):
    commands = []
    for number, (command, offset, length, data) in enumerate(script):
        source = image.with_name(f"data{number}")
        words = {wire.WRITE: f"write -s {source}", wire.WRITE_ZEROES: "write -z" + " -u" * (number % 2)}
        if data:
            source.write_bytes(data)
        if command not in (wire.READ, wire.FLUSH):
            commands += ["-c", f"{words.get(command, 'discard')} -q {offset} {length}"]
    run("qemu-io", "-f", "qcow2", "--cache=unsafe", *commands, image)


def script_for(layer, chance, count):
    grains, longest = [1, 512, 4 * KIB, layer.cluster], max(min(512 * KIB, 128 * layer.cluster), 2 * layer.cluster)
    return list(itertools.islice(mirror.requests(chance, layer.size, grains, longest), count))


def build(folder, layers, chance):
    """Returns the top of a chain in which QEMU has written, zeroed and trimmed."""
    layer, path = layers[0], folder / f"layer{len(layers)}.{'qcow2' if layers[0].cluster else 'raw'}"
    # It compresses to a half.
    data = chance.randbytes(layer.size // 2).hex().encode() if layer.compressed or not layer.cluster else b""
    if not layer.cluster:
        path.write_bytes(data)
        return path
    options = f"compat=v{layer.version},cluster_size={layer.cluster},refcount_bits={layer.refcount_bits}"
    if layer.compressed:
        (folder / "source").write_bytes(data)
        images.from_raw(folder / "source", path, "-c", "-o", options)
    else:
        base = build(folder, layers[1:], chance).name if layers[1:] else None
        images.create(path, layer.size, options, f"preallocation={layer.preallocation}", base=base)
    qemu_io(path, script_for(layer, chance, 20))
    return path


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("chain", CHAINS)
def test_iofair_and_qemu_io_agree(daemon, folder, chain, seed):
    chance, (top, *bases) = random.Random(f"{chain} {seed}"), CHAINS[chain]
    twin = build(folder, CHAINS[chain], chance)
    untouched = {path: path.read_bytes() for path in folder.glob("layer*") if path != twin}
    ours = {cache: shutil.copy(twin, folder / cache) for cache in ("direct", "writeback")}
    trim_bytes = None if top.version == 2 and bases else top.cluster
    models = {cache: Mirror(images.contents(twin), trim_bytes) for cache in ours}
    policy = "".join(volume(cache, image, format="qcow2", cache=cache) for cache, image in ours.items())
    # The second daemon knows only what the first has left in the files.
    for driver in chance.sample(["io_uring", "threads"], 2):
        script = script_for(top, chance, 100 if top.cluster < MIB else 30)
        qemu_io(twin, script)
        with daemon(policy, driver=driver).start() as server:
            for cache, model in models.items():
                with contextlib.closing(Libnbd(server, cache)) as queue:
                    model.play(queue, [*script, queues.Request(wire.READ, 0, top.size)])
                # This one skips what block status calls zeroes.
                run("qemu-img", "compare", "-f", "raw", "-F", "qcow2", server.uri(cache), twin)
        assert [images.damage(image) for image in ours.values()] == [images.SOUND] * 2
    for image in ours.values():
        run("qemu-img", "compare", "-f", "qcow2", "-F", "qcow2", image, twin)
    assert all(path.read_bytes() == data for path, data in untouched.items())
