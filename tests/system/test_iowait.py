"""A daemon that waits for its clients is not waiting for the disk."""

import ctypes
import os

import nbd

import rig
from serving import volume, wait_until

IO_URING_SETUP, IO_URING_ENTER = 425, 426
FEATURE_NO_IOWAIT, ENTER_NO_IOWAIT = 1 << 17, 1 << 7


def kernel_can_tell():
    parameters = (ctypes.c_uint32 * 30)()
    os.close(ctypes.CDLL(None).syscall(IO_URING_SETUP, 1, parameters))
    return bool(parameters[5] & FEATURE_NO_IOWAIT)


def sleeps(server):
    """Whether each thread that sleeps on a ring counts as iowait. The kernel's own figure is for the whole machine."""
    calls = [file.read_text().split() for file in server.family.paths("task/*/syscall")]
    return [not int(call[4], 16) & ENTER_NO_IOWAIT for call in calls if call[0] == str(IO_URING_ENTER)]


def test_only_a_wait_for_the_disk_counts_as_iowait(daemon, cleanup):
    disk = cleanup(rig.model_disk("size_mib=16"))
    server = daemon(volume("v", disk)).start()
    handle, idle = server.connect("v"), [not kernel_can_tell()]
    wait_until(lambda: sleeps(server) == idle)
    rig.set_fault(disk, "stall")
    try:
        handle.aio_pread(nbd.Buffer(4096), 0)
        wait_until(lambda: sleeps(server) == [True])
    finally:
        rig.set_fault(disk, "none")
    wait_until(lambda: sleeps(server) == idle)
