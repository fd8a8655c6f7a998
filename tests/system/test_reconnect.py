"""The manual's NBD options for QEMU and its tools outlast `kill -9` of the daemon."""

import re
import socket
import subprocess
from pathlib import Path

import pytest

from serving import KIB, MIB, PATIENCE_SECONDS, volume, wait_until
from test_access import certify, tls_table

PROJECT = Path(__file__).parents[2]
MANUAL = "".join(page.read_text() for page in [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))])
OPTIONS = sorted(set(re.findall(r"(?:file=|driver=)nbd[^\s'`]*", MANUAL)))
WRITES, WRITE_BYTES = 20, 4 * KIB


def test_no_qemu_command_has_a_bare_address():
    """An address cannot carry `reconnect-delay`."""
    assert OPTIONS and re.findall(r"(?i)qemu.*[\s'`]nbds?(?:\+unix)?://.*", MANUAL) == []


def certificates(folder):
    certify(folder, "ca", "authority")
    certify(folder, "server", "server", folder, "subjectAltName=IP:127.0.0.1")
    certify(folder, "client", "client", folder)
    return folder


@pytest.mark.parametrize("options", OPTIONS)
def test_writes_under_way_outlast_a_kill(daemon, folder, options):
    name = re.search(r"(?:export=|:///)(\w+)", options)[1]
    policy, port, objects = volume(name, folder / "image", size=MIB), None, []
    if "tls-creds" in options:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        policy += tls_table(certificates(folder / "pki"))
        objects = ["--object", f"tls-creds-x509,id=tls,endpoint=client,dir={folder / 'pki'}"]
    server = daemon(f'{policy}[group.{name}]\nwrite-max = "2iops"\n', port=port).start()
    options = re.sub(r"[\w/]+/nbd\.sock", str(server.socket), options)
    options = re.sub(r"host=[^,]+", f"host=127.0.0.1,port={port}", options)
    writes = [f"write -P {number + 1} {number * WRITE_BYTES} {WRITE_BYTES}" for number in range(WRITES)]
    if options.startswith("file="):
        command = "qemu-system-x86_64 -S -nodefaults -display none -monitor stdio -drive".split()
        writes = [f'qemu-io virtio0 "{write}"' for write in writes]
    else:
        command = ["qemu-io", *objects, "--image-opts"]
    (folder / "input").write_text("\n".join([*writes, "quit", ""]))
    with open(folder / "input") as commands, open(folder / "output", "w") as output:
        qemu = subprocess.Popen([*command, options], stdin=commands, stdout=output, stderr=output)
    try:
        wait_until(lambda: server.stat()["groups"][name]["writes"] > 0)
        server.process.kill()
        server.wait()
        assert (folder / "image").read_bytes()[(WRITES - 1) * WRITE_BYTES] == 0
        server.write_policy(policy)
        server.start()
        assert qemu.wait(PATIENCE_SECONDS) == 0
    finally:
        qemu.kill()
        qemu.wait()
    assert "failed" not in (folder / "output").read_text()
    assert (folder / "image").read_bytes()[::WRITE_BYTES][:WRITES] == bytes(range(1, WRITES + 1))
