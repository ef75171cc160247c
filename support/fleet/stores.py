"""Real Prometheus, Alertmanager and VictoriaMetrics on loopback."""

import contextlib
import json
import subprocess

from support.daemon_process import fetch
from support.services import free_port, program, wait_for

PIDS = {}  # by URL, for a benchmark to read what a server costs


@contextlib.contextmanager
def _running(folder, command, port, ready):
    url = f"http://127.0.0.1:{port}"
    with (folder / f"{port}.log").open("wb") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=folder)
    try:
        wait_for(lambda: process.poll() is not None or fetch(url + ready)[0] == 200, command[0])
        assert process.poll() is None, (folder / f"{port}.log").read_text()
        PIDS[url] = process.pid
        yield url
    finally:
        process.kill()
        process.wait()


def prometheus(folder, *flags, config=None):
    (folder / "prometheus.yml").write_text(json.dumps(config or {}))
    port = free_port()
    own = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    return _running(folder, [program("prometheus"), *own, *flags], port, "/-/ready")


def alertmanager(folder, config):
    (folder / "alertmanager.yml").write_text(json.dumps(config))
    port = free_port()
    own = ["--config.file=alertmanager.yml", "--storage.path=am", "--cluster.listen-address="]
    command = [program("prometheus-alertmanager"), *own, f"--web.listen-address=127.0.0.1:{port}"]
    return _running(folder, command, port, "/-/ready")


def victoria_metrics(folder, *flags):
    port = free_port()
    command = [
        program("victoria-metrics"),
        "-storageDataPath=vm",
        f"-httpListenAddr=127.0.0.1:{port}",
        *flags,
    ]
    return _running(folder, command, port, "/health")
