"""A small Linux guest that real QEMU can migrate. It runs from its initrd, since a shared folder would forbid that."""

import contextlib
import itertools
import json
import math
import re
import socket
import subprocess
from pathlib import Path

import rig
import virtio
from serving import MIB, PATIENCE_SECONDS, run, wait_until

# It runs each line that comes from the serial port.
INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /dev /sys
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod $module 2>/dev/null; done
stty -echo
echo '<started 0>'
while read -r tag command; do eval "$command"; echo "<$tag $?>"; done
"""
MEMORY = "160M"
# The end of its memory, where the initrd was, is not blank. So this much does not fit in a socket.
HELD_BYTES = 12 * MIB
KERNEL_OPTIONS = "console=ttyS0 quiet loglevel=4 panic=-1 mitigations=off apparmor=0 tsc=reliable rdinit=/obey"


def build(folder):
    """Returns the kernel, and an initrd that has /guest_writer."""
    image, root = Path(subprocess.check_output([rig.HERE / "guest", "--image"], text=True).strip()), folder / "root"
    root.mkdir()
    (root / "obey").write_text(INIT)
    (root / "obey").chmod(0o755)
    run(
        "cc",
        "-O2",
        "-Wall",
        "-Werror",
        "-static",
        Path(__file__).with_name("guest_writer.c"),
        "-o",
        root / "guest_writer",
    )
    added = subprocess.check_output(["cpio", "--quiet", "-o", "-H", "newc"], input=b"obey\nguest_writer\n", cwd=root)
    (folder / "initrd").write_bytes((image / "initrd").read_bytes() + added)
    return image / "vmlinuz", folder / "initrd"


class Qemu:
    """One process. With `-incoming defer` among its options, it waits for a guest from another."""

    def __init__(self, folder, boot_files, *options):
        folder.mkdir()
        self.folder, self.tags, (kernel, initrd) = folder, itertools.count(), boot_files
        self.monitor, theirs = socket.socketpair()
        self.monitor.settimeout(PATIENCE_SECONDS)
        machine = f"-accel tcg -m {MEMORY} -nodefaults -display none -no-reboot -serial stdio"
        machine += f" -object memory-backend-memfd,id=ram,size={MEMORY},share=on -machine q35,memory-backend=ram"
        machine += f" -chardev socket,id=monitor,fd={theirs.fileno()} -mon monitor,mode=control"
        command = ["qemu-system-x86_64", *machine.split(), "-kernel", kernel, "-initrd", initrd]
        with theirs, open(folder / "console", "w") as console:
            self.process = subprocess.Popen(
                [*command, "-append", KERNEL_OPTIONS, *options],
                stdin=subprocess.PIPE,
                stdout=console,
                stderr=console,
                pass_fds=[theirs.fileno()],
            )
        self.stream = self.monitor.makefile("rw")

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.push(self)
            self.stream.readline()
            self.order("qmp_capabilities")
            stack.pop_all()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        self.monitor.close()
        print(f"{self.folder.name}: {self.console()[-300:]}")

    def order(self, command, **arguments):
        arguments = {name.replace("_", "-"): value for name, value in arguments.items()}
        print(json.dumps({"execute": command, "arguments": arguments}), file=self.stream, flush=True)
        while "event" in (answer := json.loads(self.stream.readline() or '{"error": "QEMU has ended"}')):
            pass
        assert "return" in answer, (command, answer)
        return answer["return"]

    def console(self):
        return (self.folder / "console").read_text(errors="replace")

    def await_answer(self, tag, skip=0):
        def find():
            assert self.process.poll() is None, "QEMU has ended"
            return re.match(rf"(?s)(.*)<{tag} (\d+)>", self.console()[skip:])

        wait_until(find)
        output, status = find().groups()
        assert status == "0", output
        return output

    def await_boot(self):
        self.await_answer("started")

    def shell(self, command):
        """Returns what the guest prints. The command must succeed."""
        tag, skip = next(self.tags), len(self.console())
        self.process.stdin.write(f"{tag} {command}\n".encode())
        self.process.stdin.flush()
        return self.await_answer(tag, skip)

    def await_migration(self):
        wait_until(lambda: self.order("query-migrate")["status"] in ("completed", "failed"))
        assert (state := self.order("query-migrate"))["status"] == "completed", state

    def await_arrival(self):
        wait_until(lambda: self.order("query-status")["status"] != "inmigrate")

    def move_to(self, other, meanwhile):
        """Holds the stream for `meanwhile` when most memory has been sent, which only a dirty log has sent again."""
        other.order("migrate-incoming", uri=f"unix:{other.folder}/incoming")
        with (
            socket.create_server(f"{self.folder}/outgoing", family=socket.AF_UNIX) as listener,
            virtio.connect(other.folder / "incoming") as sink,
        ):
            listener.settimeout(PATIENCE_SECONDS)
            # With no pause allowed, the guest runs until all of its memory has been sent once.
            self.order("migrate-set-parameters", downtime_limit=0, max_bandwidth=1 << 40)
            self.order("migrate", uri=f"unix:{self.folder}/outgoing")
            with listener.accept()[0] as source:
                source.settimeout(PATIENCE_SECONDS)
                while self.order("query-migrate").get("ram", {}).get("remaining", math.inf) > HELD_BYTES:
                    sink.sendall(source.recv(MIB))
                meanwhile()
                assert self.order("query-status")["running"]
                while data := source.recv(MIB):
                    sink.sendall(data)
        self.await_migration()
        other.await_arrival()

    def send_to_file(self, file):
        self.order("migrate-set-parameters", max_bandwidth=1 << 40)
        self.order("migrate", uri=f"exec:cat >{file}")
        self.await_migration()

    def restore(self, file):
        self.order("migrate-incoming", uri=f"exec:cat {file}")
        self.await_arrival()
        self.order("cont")

    def quit(self):
        self.process.terminate()
        self.process.wait(PATIENCE_SECONDS)
