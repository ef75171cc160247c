import contextlib
import itertools
import json
import re
import subprocess
import time
from pathlib import Path
from urllib.parse import urlencode

import pytest

from fabricwatch.metrics.families import FAMILIES
from support.daemon_process import Daemon, fetch
from support.fake_job import FakeJob
from support.services import free_port, program, wait_for

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana/fabricwatch.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
VARIABLES = [variable for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
CONFIG = """
stall = { floor = 1.5, startup_steps = 3 }
latency = { baseline_steps = 3, persist_steps = 3 }
run.host = "node-a"
"""
QUICK_WATCHER = {"FABRICWATCH_FLEET__INTERVAL": "0.5"}
NIC = {"kind": "counter", "host": "node-a", "device": "mlx5_0", "port": "1"}
SWITCH = {"kind": "counter", "host": None, "switch": "leaf1", "port": "Ethernet1"}
SAMPLES = [
    *((NIC | {"name": name}, 10**7) for name in ("rx_packets", "rx_bytes", "tx_bytes")),
    *(
        (port | {"name": name, "direction": "rx", "priority": "3"}, step)
        for port in (NIC, SWITCH)
        for name, step in (("pause_frames", 1), ("pause_seconds", 0.001))
    ),
    *((NIC | {"name": name}, 1) for name in ("ecn_marked_packets", "crc_errors", "retransmits")),
    (SWITCH | {"kind": "buffer", "name": "queue_peak_bytes", "queue": "3"}, 1),
]


def test_every_metric_that_the_dashboard_names_exists():
    known = {f"fabricwatch_{name}{'_total' * (kind == 'counter')}" for name, (kind, *_) in FAMILIES.items()}
    assert set(re.findall(r"fabricwatch_\w+", json.dumps(DASHBOARD))) <= known


def test_no_two_panels_overlap():
    places = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    cells = [(p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"])]
    assert len(cells) == len(set(cells))


@pytest.mark.real_service
def test_every_query_finds_data_in_a_real_prometheus(tmp_path):
    address, counters, rounds = (
        f"127.0.0.1:{free_port()}",
        tmp_path / "logs/counters.jsonl",
        itertools.count(1),
    )
    waiting, labels = {target["expr"] for target in TARGETS}, set()

    def query(expression):
        for name, value in {"__rate_interval": "5s"}.items() | {
            (v["name"], v["allValue"]) for v in VARIABLES
        }:
            expression = expression.replace(f"${name}", value)
        status, body = fetch(f"http://{address}/api/v1/query?{urlencode({'query': expression})}")
        assert status == 200, body
        return json.loads(body)["data"]["result"]

    def answered():
        count, head = next(rounds), {"time": time.time(), "source": "counters", "line": 0}
        with counters.open("a") as file:
            for sample, step in SAMPLES:
                print(json.dumps(sample | head | {"value": count * step}, separators=(",", ":")), file=file)
        for expression in list(waiting):
            if result := query(expression):
                waiting.remove(expression)
                labels.update(*(series["metric"] for series in result))
        return all("incident" in expression for expression in waiting)

    with contextlib.ExitStack() as stack:
        job = FakeJob(tmp_path / "logs", hosts=["node-a", "node-b", "node-c"], inspector=True)
        daemons = [stack.enter_context(Daemon(tmp_path, "--logs", tmp_path / "logs", config=CONFIG))]
        flags = "--prometheus", f"http://{address}", "--listen", "127.0.0.1:0"
        watcher = Daemon(tmp_path / "watcher", *flags, defaults=False, env=QUICK_WATCHER)
        daemons.append(stack.enter_context(watcher))
        targets = [{"targets": [daemon.url.removeprefix("http://") for daemon in daemons]}]
        scrape = {"job_name": "fabricwatch", "scrape_interval": "500ms", "static_configs": targets}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
        command = [program("prometheus"), f"--web.listen-address={address}"]
        command += ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
        stack.callback(
            stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)).kill
        )
        stack.callback(lambda: print("without data:", *waiting, sep="\n"))
        stack.enter_context(job)
        wait_for(lambda: fetch(f"http://{address}/-/ready")[0] == 200, "Prometheus")
        wait_for(answered, "data on a healthy job")
        for variable in VARIABLES:
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            assert query(f'{metric}{{{label}!=""}}')
        job.time_out(missing=2)
        wait_for(lambda: answered() and not waiting, "the incident")
    assert set(re.findall(r"{{(\w+)}}", json.dumps(TARGETS))) <= labels
