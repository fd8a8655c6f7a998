"""Selectors and names, on cgroups that are laid out as each manager lays them, and with models of their servers."""

import contextlib
import http.server
import itertools
import json
import os
import re
import shutil
import ssl
import subprocess
import textwrap
import threading
import time
import tomllib
import urllib.request
from pathlib import Path

import pytest

import cgrouping
import rig
import runtimes
from cgrouping import Job, python
from serving import run, wait_until

disk, top = cgrouping.disk, cgrouping.top
PROJECT = Path(__file__).parents[2]
UID = "0a1b2c3d-1111-2222-3333-44445555666{}"
NASTY = 'a"b\n\x1b[2J\u202e/c'


@pytest.fixture
def runtime(folder, cleanup):
    return cleanup(runtimes.model(folder / "api"))


@pytest.fixture
def policy(top, disk, folder):
    """From each group's keys."""

    def policy(head="", **groups):
        tables = [f'[group.{name}]\ndisk = "{disk.folder}"\n{keys}\n' for name, keys in groups.items()]
        return f'cgroup-root = "{top}"\ncontainer-sockets = ["{folder}/api"]\n{head}\n' + "".join(tables)

    return policy


def made(top, path):
    (top / path).mkdir(parents=True)
    return top / path


def reader(cgroup, disk):
    script = f"while dd if={disk.folder}/old of=/dev/null bs=64k iflag=direct status=none; do sleep 0.1; done"
    return Job([*rig.inside(cgroup), "sh", "-c", script])


def metrics(served):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"http://{served.stat()['metrics'][0]}/metrics").read().decode()


def example(file):
    """The first policy with selectors in a page, or a commented one, with nothing but those."""
    text = (PROJECT / file).read_text()
    text = re.search(r"```toml\n(.*?)```", text, re.DOTALL)[1] if file.endswith(".md") else text
    groups = tomllib.loads(re.sub(r"^# (\[|\S+ = )", r"\1", text, flags=re.MULTILINE))["group"]
    keys = ("unit", "container", "label", "vm")
    groups = {name: [f'{key} = "{it[key]}"' for key in keys if key in it] for name, it in groups.items()}
    return {name: "\n".join(lines) for name, lines in groups.items() if lines}


def test_the_examples_match_what_they_name_and_not_conmon(daemon, policy, top, runtime):
    postgresql = [
        "system.slice/system-postgresql.slice/postgresql@15-main.service",
        "system.slice/postgresql-16.service",
    ]
    layouts = ["system.slice/docker-{}.scope", "docker/{}", "machine.slice/libpod-{}.scope", "libpod_parent/libpod-{}"]
    layouts += ["machine.slice/machine-libpod_pod_1.slice/libpod-{}.scope", f"libpod_parent/{'f' * 64}/libpod-{{}}"]
    containers = [layout.format(runtime.add(number, f"web-{number}")) for number, layout in enumerate(layouts)]
    containers.append(f"system.slice/a.service/libpod-payload-{runtime.add(99, 'web-quadlet')}")
    for path in [*postgresql, *containers, f"machine.slice/libpod-conmon-{0:064x}.scope"]:
        made(top, path)
    for file, expected in {
        "docs/cgroups.md": {"db": postgresql, "containers": containers},
        "docs/start.md": {"db": postgresql, "containers": containers},
        "docs/policy.md": {"web": containers},
        "packaging/iofair.toml": {"postgresql": postgresql, "containers": containers},
    }.items():
        checked = json.loads(run(rig.IOFAIR, "check", "--json", daemon(policy(**example(file))).policy_file))
        for name, paths in expected.items():
            assert {os.path.relpath(it, top) for it in checked["cgroups"]["groups"][name]["matches"]} == set(paths), (
                file
            )


def test_vms_are_matched_by_their_whole_names_and_numbers(daemon, policy, top, disk, cleanup):
    served = daemon(policy(vms='vm = ["db_*", "101"]\neach = { max = "4MB/s" }')).start()
    proxmox, other = made(top, "qemu.slice/101.scope"), made(top, "machine/qemu-2-db2.libvirt-qemu")
    # After a migration it has another number.
    for number in (1, 7):
        scope = made(top, rf"machine.slice/machine-qemu\x2d{number}\x2ddb1.scope")
        qemu = f"exec {python('input()')} -name guest=db_1,debug-threads=on"
        with Job([*rig.inside(made(scope, "libvirt")), "sh", "-c", qemu], stdin=subprocess.PIPE):
            wait_until(lambda: disk.read_limit(scope / "libvirt") == disk.read_limit(proxmox) == 4_000_000)  # noqa: B023
            assert served.stat()["groups"]["vms/db_1"]["cgroup"] == str(scope)
        rig.remove_cgroups(scope)
    assert disk.read_limit(other) is None


def test_a_container_gains_nothing_by_anothers_name_or_id(daemon, policy, top, disk, runtime):
    vm, db = made(top, "machine/qemu-1-db.libvirt-qemu"), runtime.add(1, "db", {"iofair.max": "1MB/s"})
    served = daemon(policy(all='container = "*"\nvm = "*"\nself-service = true\neach = { max = "4MB/s" }')).start()
    namesake, hog = made(top, f"docker/{db}"), made(top, f"docker/{runtime.add(2, 'hog', {'iofair.max': '2MB/s'})}")
    wait_until(lambda: [disk.read_limit(it) for it in (vm, namesake, hog)] == [4_000_000, 1_000_000, 2_000_000])
    inner = made(hog, db)
    wait_until(lambda: disk.read_limit(inner) == 2_000_000)
    assert served.stat()["groups"]["all/container:db"]["cgroup"] == str(namesake)


def test_a_runtime_that_hangs_is_reported_and_delays_nothing_else(daemon, policy, top, disk, runtime):
    capped = 'each = { max = "4MB/s" }'
    known = made(top, runtime.add(1, "known"))
    served = daemon(policy(web=f'container = "*"\n{capped}', units=f'unit = "*"\n{capped}')).start()
    wait_until(lambda: disk.read_limit(known))
    runtime.delay_seconds = 4
    late, unit = made(top, runtime.add(2, "late")), made(top, "system.slice/a.service")
    wait_until(lambda: disk.read_limit(unit))
    served.ask("set", "web/known", "max=1MB/s")
    assert (disk.read_limit(known), disk.read_limit(late)) == (1_000_000, None)
    wait_until(lambda: "does not answer in time" in served.ask("stat"))
    runtime.delay_seconds = 0
    wait_until(lambda: disk.read_limit(late) and "gives names again" in served.log())


def test_set_reaches_only_a_match_that_exists_and_lasts_through_a_restart(daemon, policy, top, disk, runtime):
    web, other = made(top, runtime.add(1, "web1")), made(top, runtime.add(2, "web2"))
    served = daemon(policy(web='container = "*"\neach = { max = "4MB/s" }', plain='cgroup = "web-*"')).start()
    wait_until(lambda: disk.read_limit(web))
    for typed in ("web/wbe1", "web1"):
        assert 'did you mean "web/web1"?' in served.ask("set", typed, "max=1MB/s", check=False).stderr
    served.ask("set", "web/web1", "max=unlimited")
    served.ask("set", "plain/web-1", "max=1MB/s")
    served.ask("restart")
    wait_until(lambda: [disk.read_limit(it) for it in (web, other, top / "web-1")] == [None, 4_000_000, 1_000_000])
    assert "the reload drops max=1MB/s" in served.ask("reload", check=False).stderr
    wait_until(lambda: [disk.read_limit(it) for it in (web, top / "web-1")] == [4_000_000, None])


def test_a_name_stays_text(daemon, policy, top, disk, runtime, folder, cleanup):
    cgroup = made(top, runtime.add(1, NASTY, {f"iofair.{NASTY}": NASTY, "iofair.max": NASTY}))
    by_path = made(top, f"docker/{runtime.add(2, 'web2')}")
    groups = {"web": 'container = "a*"\nself-service = true', "plain": 'cgroup = "docker/*"'}
    served = daemon(policy('metrics = "127.0.0.1:0"', **groups)).start()
    name = "web/" + NASTY.replace("/", ":")
    wait_until(lambda: name in served.stat()["groups"])
    served.ask("set", name, "weight=7", "--save")
    served.ask("reload")
    assert served.stat()["groups"][name]["weight"] == 7
    page = metrics(served)
    subprocess.run(["promtool", "check", "metrics"], input=page.encode(), check=True)
    assert f'iofair_group_weight{{group="plain/{by_path.name}",name="web2"}} 100' in page
    assert set(re.findall(r"^# TYPE iofair_(\w+)", page, re.MULTILINE)) <= set(
        re.findall(r"`(\w+)`", (PROJECT / "docs/operating.md").read_text())
    )
    cleanup(reader(cgroup, disk))
    alone = ["env", f"DOCKER_HOST=unix://{folder}/api", rig.IOFAIR]
    wait_until(lambda: served.stat()["groups"][name]["read_bytes"])
    first = run(*alone, "init")
    texts = [served.ask("stat"), served.ask("top"), served.log(), served.check(), run(*alone, "top"), first]
    assert [text for text in texts if "\x1b" in text or "\u202e" in text or "[2J" not in text] == []
    assert "(web2)" in texts[0] and "web2" in texts[1]
    (folder / "first.toml").write_text(first)
    matches = json.loads(run(rig.IOFAIR, "check", "--json", folder / "first.toml"))["cgroups"]["groups"]
    assert matches[next(iter(tomllib.loads(first)["group"]))]["matches"] == [str(cgroup)]


class Pods(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked = (self.path, self.headers["Authorization"])
        self.send_response_only(200)
        self.end_headers()
        # Each watch begins with what has happened so far.
        for number in itertools.count():
            while number == len(self.server.events):
                time.sleep(0.01)
            if self.server.events[number] is None:
                return
            with contextlib.suppress(OSError):
                self.wfile.write(json.dumps(self.server.events[number]).encode() + b"\n")


@pytest.fixture
def cluster(folder):
    """A model of the API server, with the words that run a command as a pod of its node."""
    account = folder / "account"
    account.mkdir()
    (account / "token").write_text("secret\n")
    subject = "-subj /CN=api -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    request = f"openssl req -config /dev/null -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 {subject}"
    run(*request.split(), "-keyout", folder / "key", "-out", account / "ca.crt")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(account / "ca.crt", folder / "key")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Pods) as server:
        server.socket, server.events = tls.wrap_socket(server.socket, server_side=True), []
        place = "/var/run/secrets/kubernetes.io"
        script = f'mount -t tmpfs pod /run; mkdir -p {place}; cp -r {account} {place}/serviceaccount; exec "$@"'
        env = ["KUBERNETES_SERVICE_HOST=127.0.0.1", f"KUBERNETES_SERVICE_PORT={server.server_port}", "NODE_NAME=n1"]
        server.prefix = ["env", *env, shutil.which("unshare"), "--mount", "sh", "-ec", script, "sh"]
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.events.append(None)
        server.shutdown()


def tell(cluster, uid, name, priority=0, **annotations):
    metadata = {"uid": uid, "namespace": "shop", "name": name, "annotations": annotations}
    cluster.events.append({"type": "MODIFIED", "object": {"metadata": metadata, "spec": {"priority": priority}}})


def test_the_daemonsets_policy_caps_an_annotated_pod_and_never_a_critical_one(daemon, top, disk, cluster, cleanup):
    manifest = (PROJECT / "packaging/kubernetes/iofair.yaml").read_text()
    text = textwrap.dedent(re.search(r"iofair.toml: \|\n(.*?)^---", manifest, re.DOTALL | re.MULTILINE)[1])
    text = re.sub("(?m)^(listen|metrics) .*", "", text).replace("\nweight", f'\ndisk = "{disk.folder}"\nweight')
    text += f'[group.etcd]\npod = "*/etcd"\nmax = "1MB/s"\nmin = "1MB/s"\ndisk = "{disk.folder}"\n'
    slice_of = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{}.slice"
    cart, dns = made(top, slice_of.format(UID.format(1).replace("-", "_"))), made(top, f"kubepods/pod{UID.format(2)}")
    etcd, kubelet = made(top, f"kubepods/burstable/pod{'e' * 32}"), made(top, "system.slice/kubelet.service")
    tell(cluster, UID.format(1), "cart", **{"iofair/max": "3MB/s"})
    tell(cluster, UID.format(2), "dns", 2_000_000_000, **{"iofair/max": "3MB/s"})
    tell(cluster, UID.format(3), "etcd", **{"kubernetes.io/config.mirror": "e" * 32})
    served = daemon(f'cgroup-root = "{top}"\n{text}', prefix=cluster.prefix).start()
    assert "cannot get names" not in served.log()
    wait_until(lambda: "etcd/shop/etcd" in served.stat()["groups"])
    assert "fieldSelector=spec.nodeName%3Dn1" in cluster.asked[0] and cluster.asked[1] == "Bearer secret"
    assert disk.read_limit(cart) is None
    served.ask("set", "mode=enforce")
    assert disk.read_limit(cart) == 3_000_000
    tell(cluster, UID.format(1), "cart", **{"iofair/max": "2MB/s"})
    wait_until(lambda: disk.read_limit(cart) == 2_000_000)
    for cgroup in (etcd, dns, kubelet):
        cleanup(reader(cgroup, disk))
    deadline = time.monotonic() + 1.5
    while time.monotonic() < deadline:
        assert [disk.read_limit(it) for it in (etcd, dns, kubelet)] == [None] * 3
        time.sleep(0.02)
    groups = served.stat()["groups"].values()
    assert {it["name"] for it in groups if it.get("spared") and it["read_bytes"]} == {
        "shop/etcd",
        "shop/dns",
        "kubelet",
    }
