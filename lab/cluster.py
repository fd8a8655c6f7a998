"""A Kubernetes control plane on loopback, with RBAC, for the guest to join as a node."""

import contextlib
import json
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import rig

PATIENCE_SECONDS = 90
# The first address of the services' range, at which pods and the kubelet find the API server.
SERVICE = "10.0.2.1"


@dataclass
class ControlPlane:
    config: Path
    port: int

    def kubectl(self, *arguments: str, text: str = "") -> str:
        """Tries again until the controllers have made what it needs."""
        command = ["kubectl", f"--kubeconfig={self.config}", f"--cache-dir={self.config}.cache", *arguments]
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (done := subprocess.run(command, input=text, capture_output=True, text=True)).returncode:
            if time.monotonic() > deadline:
                raise SystemExit(f"kubectl {arguments[0]} failed: {done.stderr}")
            time.sleep(0.5)
        return done.stdout

    def apply(self, manifest: str) -> None:
        self.kubectl("apply", "--validate=strict", "--filename=-", text=manifest)

    def network(self) -> list[str]:
        """QEMU's options for a network on which the guest reaches the API server and nothing else."""
        forward = f"guestfwd=tcp:{SERVICE}:443-cmd:busybox nc 127.0.0.1 {self.port}"
        return ["-netdev", f"user,id=net,restrict=on,{forward}", "-device", "virtio-net-pci,netdev=net,romfile="]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def write_config(file: Path, server: str, token: str) -> None:
    cluster = {"server": f"https://{server}", "certificate-authority": str(file.with_name("cert"))}
    parts = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": "lab", "user": "lab"}}
    config = {f"{kind}s": [{"name": "lab", kind: part}] for kind, part in parts.items()}
    file.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "lab", **config}))


@contextlib.contextmanager
def control_plane(folder: Path) -> Iterator[ControlPlane]:
    """It leaves the node's kubeconfig in `folder`, as `node.config`."""
    port, token = free_port(), secrets.token_hex()
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    names = f"-subj /CN=api -addext subjectAltName=IP:127.0.0.1,IP:{SERVICE}"
    request = f"openssl req -config /dev/null -x509 -nodes -newkey rsa:2048 {names} -keyout key -out cert"
    subprocess.run(request.split(), cwd=folder, check=True, capture_output=True)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    plane = ControlPlane(folder / "admin.config", port)
    write_config(plane.config, f"127.0.0.1:{port}", token)
    write_config(folder / "node.config", SERVICE, token)
    client = f"--kubeconfig={plane.config} --secure-port=0 --leader-elect=false"
    commands = [
        f"etcd --data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peers}",
        f"""kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port} --cert-dir=.
            --tls-cert-file=cert --tls-private-key-file=key --token-auth-file=tokens --authorization-mode=RBAC
            --service-account-issuer=lab --service-account-key-file=key --service-account-signing-key-file=key
            --service-cluster-ip-range=10.0.2.0/28 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --allow-privileged""",
        f"""kube-controller-manager {client} --root-ca-file=cert --service-account-private-key-file=key
            --node-monitor-grace-period=10m --flex-volume-plugin-dir=plugins""",
        f"kube-scheduler {client}",
    ]
    with contextlib.ExitStack() as stack:
        for number, command in enumerate(commands):
            shell = ["sh", "-c", f'cd {folder}; exec "$@" 2>"$1.log"', "sh", *command.split()]
            stack.enter_context(rig.running(shell, folder))
            if number == 1:
                plane.kubectl("get", "--raw=/readyz")
        yield plane
