"""The package's life under systemd, for scripts/test-upgrade. Its name keeps it out of the other tests."""

import os
import shutil

import guest_upgrade
import movable_guest
import rig
from serving import MIB, sparse_file


def test_the_package_upgrades_under_load_and_purges(folder):
    for name in ("old", "new"):
        shutil.copy(os.environ[f"{name.upper()}_PACKAGE"], folder / f"{name}.deb")
    # A boot under two layers of emulation is too slow, so the VM boots here and gets its disks there.
    kernel, initrd = movable_guest.build(folder)
    shutil.copy(kernel, folder / "vmlinuz")
    with movable_guest.Qemu(folder / "booting", (kernel, initrd), *guest_upgrade.PORTS) as vm:
        vm.await_boot()
        vm.send_to_file(folder / "vm.saved")
    drive = f"file={sparse_file(folder / 'vda', 256 * MIB)},format=raw,if=virtio"
    script = f"PYTHONPATH={rig.HERE} /usr/bin/python3 -u {guest_upgrade.__file__} 2>&1"
    print(rig.guest(folder, script, "-drive", drive, "-smp", "2", systemd=True))
