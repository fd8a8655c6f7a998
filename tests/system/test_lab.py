"""The lab's own parts, which other tests and every measurement rest on."""

import os

import pytest

import rig


def test_the_model_disk_keeps_data_counts_it_and_fails_on_request(cleanup):
    disk = cleanup(rig.model_disk("size_mib=16"))
    file = cleanup(open(disk, "r+b", buffering=0)).fileno()
    os.pwrite(file, b"abcd", 4096)
    os.fsync(file)
    assert os.pread(file, 4, 4096) == b"abcd"
    assert rig.counters(disk) == {"read_bytes": 4, "written_bytes": 4, "flushes": 1}
    rig.set_fault(disk, "read")
    with pytest.raises(OSError, match="Input/output error"):
        os.pread(file, 4, 4096)
