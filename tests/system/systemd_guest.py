"""The one boot with systemd, whose findings test_guest_systemd.py reads."""

import shlex
import shutil
from pathlib import Path

import rig
import runtimes
from serving import MIB, run, sparse_file

HERE = Path(__file__).parent


def boot(folder):
    drive = f"file={sparse_file(folder / 'vda', 256 * MIB)},format=raw,if=virtio"
    shutil.copy("/lib/systemd/system-generators/systemd-fstab-generator", folder)
    run("dpkg-deb", "--raw-extract", run(HERE.parents[1] / "packaging/build-deb", folder).strip(), folder / "package")
    runtimes.busybox_archive(folder)
    docker = shlex.join([runtimes.docker_path(), *runtimes.DOCKER_OFFLINE.split()])
    script = f"bash {HERE}/guest_systemd.sh 2>&1\n"
    script += f"bash {HERE}/guest_docker.sh {docker} 2>&1 || true\n"
    script += f"bash {HERE}/guest_service.sh 2>&1 || true"
    print(rig.guest(folder, script, "-drive", drive, seconds=900, systemd=True))
    return folder
