"""Faults in, notifications out, through the real daemon, node_exporter, Prometheus and Alertmanager."""

import contextlib
import json
import subprocess
import sys

import pytest

from support.daemon_process import Daemon, fetch
from support.fake_job import FakeJob
from support.fake_receiver import FakeReceiver
from support.services import free_port, program, wait_for

pytestmark = pytest.mark.real_service

CONFIG = """
prometheus.window = 3
stall = { floor = 3, startup_steps = 3, critical_after = 4 }
run.counter_interval = 0.25
"""
HOSTS = ["node-a", "node-b", "node-c"]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(tmp_path, stack):
    def start(name, ready, *flags):
        address = f"127.0.0.1:{free_port()}"
        log = stack.enter_context((tmp_path / f"{name}.stderr").open("wb"))
        command = [program(name), f"--web.listen-address={address}", *flags]
        stack.callback(stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stderr=log)).kill)
        wait_for(lambda: fetch(f"http://{address}{ready}")[0] == 200, name)
        return address

    return start


@pytest.fixture
def webhook(stack):
    return stack.enter_context(FakeReceiver())


@pytest.fixture
def alertmanager(tmp_path, serve, webhook):
    route = {"receiver": "hook", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"}
    receivers = [{"name": "hook", "webhook_configs": [{"url": webhook.url}]}]
    (tmp_path / "am.yml").write_text(json.dumps({"route": route, "receivers": receivers}))
    flags = "--config.file=am.yml", "--storage.path=am", "--cluster.listen-address="
    return serve("prometheus-alertmanager", "/-/ready", *flags)


class Nic:
    """Counters in node_exporter's textfile folder, which go up whenever ``carry`` is called."""

    def __init__(self, folder):
        self.folder, self.packets, self.marked, self.pauses = folder, 0, 0, 0
        self.marking = self.pausing = self.idle = False
        folder.mkdir()
        self.carry()

    def carry(self):
        if self.idle:
            return
        self.packets += 100_000
        self.marked += 2000 if self.marking else 1
        self.pauses += 7 * self.pausing
        (draft := self.folder / "draft").write_text(
            f'node_infiniband_port_packets_received_total{{device="mlx5_0",port="1"}} {self.packets}\n'
            f'node_infiniband_np_ecn_marked_roce_packets_received_total{{device="mlx5_0",port="1"}} {self.marked}\n'
            f'node_ethtool_received_prio3_pause{{device="eth2"}} {self.pauses}\n'
        )
        draft.replace(self.folder / "nic.prom")


@pytest.fixture
def nic(tmp_path, serve):
    nic = Nic(tmp_path / "textfile")
    flags = (
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={nic.folder}",
    )
    nic.exporter = serve("prometheus-node-exporter", "/metrics", "--web.disable-exporter-metrics", *flags)
    return nic


def cause_the_four_faults(job, nic, webhook, daemon, senders):
    """``senders`` is how many alerts a port's fault gives: its sidecar's, and its exporter's if that is scraped."""
    expected = set()

    def notified(name, count=1):
        def seen():
            nic.carry()
            labels = {json.dumps(alert["labels"], sort_keys=True) for alert in webhook.alerts(name)}
            return len(labels) >= count and [json.loads(text) for text in labels]

        found = daemon.wait_until(seen, name)
        expected.add(name)
        # A straggler may also show as drift, and as an incident once it has lasted.
        others = {"DeviationRising", "TrainingIncident"} if "NodeLatencyVariance" in expected else set()
        assert {alert["labels"]["alertname"] for alert in webhook.alerts()} - others == expected
        return found

    daemon.wait_until(lambda: nic.carry() or job.steps > 50, "healthy steps")
    assert webhook.alerts() == []
    nic.pausing = True
    assert {(a["direction"], a["priority"]) for a in notified("PfcPauseFrames", senders)} == {("rx", "3")}
    nic.marking = True
    assert {a["device"] for a in notified("EcnMarkingHigh", senders)} == {"mlx5_0"}
    job.late = {1: 0.04}
    assert [a["host"] for a in notified("NodeLatencyVariance")] == ["node-b"]
    job.hang(missing=2)
    nic.idle = True
    assert {a["job_id"] for a in notified("SilentStall")} == {job.id}


def test_each_fault_reaches_a_webhook_through_the_shipped_rules(
    tmp_path, stack, serve, webhook, alertmanager, nic
):
    daemons = []
    for host in HOSTS:
        flags = [
            "--logs",
            tmp_path / f"logs/{host}.*",
            *(["--scrape", f"http://{nic.exporter}/metrics"] * (not daemons)),
        ]
        daemons.append(
            stack.enter_context(Daemon(tmp_path / host, *flags, config=f'{CONFIG}run.host = "{host}"'))
        )
    command = [sys.executable, "-m", "fabricwatch", "rules", "--config", daemons[0].folder / "config.toml"]
    (tmp_path / "rules.yml").write_bytes(subprocess.check_output(command))
    targets = {
        "fabricwatch": [daemon.url.removeprefix("http://") for daemon in daemons],
        "node": [nic.exporter],
    }
    settings = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [
            {"job_name": name, "honor_labels": True, "static_configs": [{"targets": addresses}]}
            for name, addresses in targets.items()
        ],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    prometheus = serve("prometheus", "/-/ready", "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb")
    job = stack.enter_context(FakeJob(tmp_path / "logs", hosts=HOSTS, inspector=True))
    # The rules get a window of a healthy job to be wrong about.
    query = f"http://{prometheus}/api/v1/query?query=fabricwatch:lateness_share:host%20offset%203s"
    wait_for(
        lambda: nic.carry() or len(json.loads(fetch(query)[1])["data"]["result"]) == 3, "healthy samples"
    )

    cause_the_four_faults(job, nic, webhook, daemons[0], senders=2)

    check = [program("promtool"), "check", "metrics"]
    result = subprocess.run(
        check, input=daemons[0].get("/metrics")[1], capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_each_fault_reaches_a_webhook_straight_from_the_daemon(tmp_path, stack, webhook, alertmanager, nic):
    flags = "--logs", tmp_path / "logs", "--scrape", f"http://{nic.exporter}/metrics"
    daemon = stack.enter_context(
        Daemon(tmp_path, *flags, "--alertmanager", f"http://{alertmanager}", config=CONFIG)
    )
    job = stack.enter_context(FakeJob(tmp_path / "logs", hosts=HOSTS, inspector=True))

    cause_the_four_faults(job, nic, webhook, daemon, senders=1)

    page = daemon.wait_until(lambda: webhook.alerts("TrainingIncident"), "a page")[0]
    assert (page["labels"]["cause"], page["labels"]["culprit"]) == ("rank_missing", "rank 2 on node-c")
    job.resume()
    daemon.wait_until(lambda: webhook.alerts("TrainingIncident")[-1]["status"] == "resolved", "its end")
