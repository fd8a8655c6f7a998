"""The shipped dashboard and alert rules, in a real Prometheus that scrapes a daemon with every kind of trouble."""

import contextlib
import json
import re
import socket
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import nbd

import cgrouping
import rig
import runtimes
import test_names
import wire
from cgrouping import Job
from serving import KIB, MIB, PATIENCE_SECONDS, run, volume, wait_until
from test_names import UID, made

disk, top, cluster = cgrouping.disk, cgrouping.top, test_names.cluster
MONITORING = Path(__file__).parents[2] / "packaging/monitoring"
DASHBOARD, RULES = json.loads((MONITORING / "dashboard.json").read_text()), (MONITORING / "alerts.yml").read_text()
OWNERS = {"unit": "backup", "container": "web1", "vm": "101", "pod": "shop/cart"}
# In place of each span of minutes. alerts.test.yml tries the rules with their own.
SPAN = "2s"


class Prometheus(Job):
    def __init__(self, folder, target):
        rules = re.sub(r"for: \d+m", "for: 200ms", re.sub(r"\[\d+m\]", f"[{SPAN}]", RULES))
        (folder / "rules.yml").write_text(rules)
        settings = {
            "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [{"job_name": "iofair", "static_configs": [{"targets": [target]}]}],
        }
        (folder / "prometheus.yml").write_text(json.dumps(settings))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=series", "--log.level=warn"]
        super().__init__(["prometheus", *flags, f"--web.listen-address={self.address}"], cwd=folder, stderr=None)

    def get(self, path, **fields):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return json.load(direct.open(f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(fields)}"))["data"]

    def is_ready(self):
        assert self.poll() is None
        with contextlib.suppress(urllib.error.URLError):
            return self.get("labels") is not None

    def series(self, query):
        """The labels of those that are above zero, with each of Grafana's variables at All."""
        query = re.sub(r"\$(instance|disk|group)\b", ".*", query.replace("$__rate_interval", SPAN))
        return [it["metric"] for it in self.get("query", query=query)["result"] if float(it["value"][1]) > 0]


def shown(prometheus):
    """The lines that a person sees: for each variable, each query of each panel, and each alert."""
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            yield variable["name"], prometheus.get(f"label/{label}/values", **{"match[]": metric})
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            if panel["type"] == "table":
                columns = panel["transformations"][0]["options"]["include"]["names"]
                line = " | ".join(f"{{{column}}}" for column in columns)
            else:
                line = target["legendFormat"].replace("{{", "{").replace("}}", "}")
            lines = [line.format_map(labels) for labels in prometheus.series(target["expr"])]
            yield f"{panel['title']} {target['refId']}", lines
    firing = [alert for alert in prometheus.get("alerts")["alerts"] if alert["state"] == "firing"]
    for name in re.findall(r"alert: (\w+)", RULES):
        words = [alert["annotations"] for alert in firing if alert["labels"]["alertname"] == name]
        yield name, [f"{it['summary']}: {it['description']}" for it in words]


def test_the_rules_wait_and_keep_quiet_where_they_should():
    run("promtool", "test", "rules", MONITORING / "alerts.test.yml")


def test_every_query_has_data_and_every_alert_fires(daemon, folder, cleanup, top, disk, cluster):
    container = cleanup(runtimes.model(folder / "api")).add(1, OWNERS["container"])
    test_names.tell(cluster, UID.format(1), "cart")
    paths = ["system.slice/backup.service", f"docker/{container}", "qemu.slice/101.scope"]
    cgroups = [made(top, path) for path in (*paths, f"kubepods/pod{UID.format(1)}")]
    failing, hanging = (cleanup(rig.model_disk("size_mib=16 slow=0.1")) for _ in range(2))
    # The container is matched by its path, so only a label has its name.
    served = daemon(
        f'metrics = "127.0.0.1:0"\ncgroup-root = "{top}"\ncontainer-sockets = ["{folder}/api"]\n'
        f'[group.all]\nunit = "*"\nvm = "*"\npod = "*/*"\ncgroup = "docker/*"\ndisk = "{disk.folder}"\n'
        'each = { latency = "1us" }\n'
        '[group.db]\nmax = ["9GB/s", "50iops"]\nmin = ["1kB/s", "1iops"]\n'
        + volume("db", folder / "db.raw", size=MIB)
        + volume("failing", failing, cache="writeback")
        + volume("hanging", hanging)
        + volume("missing", folder / "missing.raw"),
        prefix=cluster.prefix,
    )
    served.start()
    prometheus = cleanup(Prometheus(folder, served.stat()["metrics"][0]))

    for cgroup in cgroups:
        # To iofair, a limit that is not its own is a slow disk.
        disk.set_read_limit(cgroup, 300_000)
        script = f"while dd if={disk.folder}/old of=/dev/null bs=64k iflag=direct status=none; do :; done"
        cleanup(Job([*rig.inside(cgroup), "sh", "-c", script]))
    (folder / "db.raw").unlink()
    capped, refused = served.connect("db"), served.connect("failing")
    stuck = cleanup(wire.Client(served.socket, "hanging"))
    for model, fault in ((failing, "write"), (hanging, "stall")):
        rig.set_fault(model, fault)
        cleanup(contextlib.ExitStack()).callback(rig.set_fault, model, "none")
    stuck.sendall(wire.request(wire.READ, 0, 4 * KIB))

    expected = {
        "Units, containers, VMs and pods A": [f"| {kind} | {name} |" for kind, name in OWNERS.items()],
        "Throughput, with floors and caps A": [f"{name} on " for name in (*OWNERS.values(), "db")],
        "Stalls: time spent waiting for I/O A": OWNERS.values(),
        "Broken promises (1 is broken) A": [f"latency of {name} on" for name in OWNERS.values()],
        "Failed volumes A": ["| missing | ", "missing.raw", "| db | its image has been deleted"],
        "IofairStalled": [f"{name} waits" for name in OWNERS.values()],
        "IofairPromiseBroken": [f"{name} on {disk.device.name}: its latency" for name in OWNERS.values()],
        "IofairVolumeFailed": ["Volume missing has failed", "missing.raw"],
    }
    wait_until(prometheus.is_ready)
    seen, deadline = {}, time.monotonic() + PATIENCE_SECONDS / 2
    while True:
        for _ in range(10):
            capped.pwrite(bytes(4 * KIB), 0)
        with contextlib.suppress(nbd.Error):
            refused.pwrite(bytes(4 * KIB), 0)
            refused.flush()
        for place, lines in shown(prometheus):
            seen.setdefault(place, set()).update(lines)
        lacking = [place for place, lines in seen.items() if not lines]
        lacking += [(place, text) for place in expected for text in expected[place] if text not in str(seen[place])]
        if not lacking:
            break
        assert time.monotonic() < deadline, lacking
    assert not re.search("<no value>|error expanding", str(seen))
    print(*seen.items(), sep="\n")
