"""A scenario for guest_fronts.py, which has ublk: a block device and a client on a socket keep each other out."""

import errno
import os
from pathlib import Path

import nbd

from serving import MIB, run, volume, wait_until

LINK = Path("/dev/iofair/v")


def refusal(server):
    try:
        server.connect("v").shutdown()
    except nbd.Error as error:
        return error.string
    return None


def device_takes_writes():
    try:
        with open(LINK, "r+b", buffering=0) as device:
            return device.write(bytes(4096)) == 4096
    except OSError as error:
        assert error.errno in (errno.EPERM, errno.EROFS, errno.EACCES)
        return False


def an_exclusive_volume_has_its_ublk_device_or_a_client(daemon, folder):
    server = daemon(volume("v", folder / "v", size=MIB, ublk=True, exclusive=True)).start()
    with open(LINK, "r+b"):
        assert refusal(server) and f"is open in process {os.getpid()} " in server.log()
    client = server.connect("v")
    assert not device_takes_writes()
    server.ask("volume", "resize", "v", "2MiB")
    wait_until(lambda: run("blockdev", "--getro", LINK).strip() == "1")
    client.shutdown()
    wait_until(device_takes_writes)
