"""Plays a hanging job live through a sidecar, a real Prometheus and a real Alertmanager, and shows the page.

Everything listens on loopback, keeps its files in a temporary folder, and is stopped at the end. The rules and
the routing are the shipped ones, with this program in place of the pager and the chat.
"""

import argparse
import contextlib
import json
import os
import queue
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from fabricwatch.resources import shipped

FABRICWATCH = [sys.executable, "-m", "fabricwatch"]
# A hang with no error is a warning for a minute by default, which is long to watch.
SETTINGS = "stall.critical_after = 10\n"
PATIENCE = 180  # seconds
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def say(text: str) -> None:
    print(textwrap.fill(text, 100, subsequent_indent="  "), flush=True)


def installed(*names: str) -> str:
    return next(filter(None, map(shutil.which, names)), "") or sys.exit(
        f"{names[0]} is not installed. On Debian or Ubuntu: apt-get install prometheus prometheus-alertmanager"
    )


def free_address() -> str:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


def get(address: str, route: str) -> str:
    """Returns a server's answer, or nothing while it has none."""
    with contextlib.suppress(OSError), _DIRECT.open(f"http://{address}{route}", timeout=5) as answer:
        return str(answer.read().decode())
    return ""


@contextlib.contextmanager
def pager(pages: "queue.Queue[tuple[str, str]]") -> Iterator[str]:
    """Takes Alertmanager's notifications, and queues each page with whom it is for. Yields its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if body.get("event_action") == "trigger":
                labels = body["payload"]["custom_details"]["firing"]
                pages.put(
                    (
                        "the job's owner" if "owner = job" in labels else "the operator",
                        body["payload"]["summary"],
                    )
                )
            self.send_response(202)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Programs(contextlib.ExitStack):
    """Runs programs in one folder, and ends them on the way out."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        # The user's own settings could point the sidecar at real servers.
        self._environment = {k: v for k, v in os.environ.items() if not k.upper().startswith("FABRICWATCH_")}

    def start(self, output: str, *command: str) -> "subprocess.Popen[bytes]":
        with (self._folder / output).open("wb") as log:
            process = subprocess.Popen(
                command,
                cwd=self._folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.enter_context(process)
        self.callback(process.kill)
        self._running[output] = process
        return process

    def wait_for(self, what: str, happened: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not happened():
            for log, process in self._running.items():
                if process.poll():
                    sys.exit(
                        f"A program failed. The end of {log}:\n{(self._folder / log).read_text()[-2000:]}"
                    )
            if time.monotonic() > deadline:
                sys.exit(f"Gave up waiting for {what}.")
            time.sleep(0.5)


def start_servers(programs: Programs, folder: Path, receiver: str) -> tuple[str, str, str]:
    """Returns the addresses of the sidecar, Prometheus and Alertmanager, once they are ready."""
    servers = installed("prometheus"), installed("alertmanager", "prometheus-alertmanager")
    sidecar, prometheus, alertmanager = free_address(), free_address(), free_address()
    (folder / "settings.toml").write_text(SETTINGS)
    (folder / "no-sys").mkdir()
    programs.start("rules.yml", *FABRICWATCH, "rules", "--config=settings.toml").wait()
    routing = (shipped("alerts") / "alertmanager.yml").read_text()
    (folder / "alertmanager.yml").write_text(re.sub(r"https?://[^/\s]+", f"http://{receiver}", routing))
    scraping = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [{"job_name": "fabricwatch", "static_configs": [{"targets": [sidecar]}]}],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
    }
    (folder / "prometheus.yml").write_text(json.dumps(scraping))
    programs.start(
        "sidecar.log", *FABRICWATCH, "run", f"--listen={sidecar}", "--config=settings.toml", "--state-dir=state",
        "--sysfs-root=no-sys", "--logs=job/train.log", "--logs=job/nccl/*", "--logs=job/nics.prom",
    )  # fmt: skip
    programs.start(
        "prometheus.log", servers[0], f"--web.listen-address={prometheus}", "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
    )  # fmt: skip
    programs.start(
        "alertmanager.log", servers[1], f"--web.listen-address={alertmanager}", "--config.file=alertmanager.yml",
        "--storage.path=alertmanager", "--cluster.listen-address=",
    )  # fmt: skip
    ready = (sidecar, "/healthz"), (prometheus, "/-/ready"), (alertmanager, "/-/ready")
    programs.wait_for("the servers", lambda: all(get(*server) for server in ready))
    return sidecar, prometheus, alertmanager


def demonstrate(folder: Path, stay: bool) -> None:
    pages: queue.Queue[tuple[str, str]] = queue.Queue()
    with pager(pages) as receiver, Programs(folder) as programs:
        sidecar, prometheus, alertmanager = start_servers(programs, folder, receiver)
        say(f"Sidecar       http://{sidecar}/metrics, or: fabricwatch top {sidecar}")
        say(f"Prometheus    http://{prometheus}")
        say(f"Alertmanager  http://{alertmanager}")
        programs.start(
            "job.log", *FABRICWATCH, "simulate", "rank_missing", "--live", "--step-seconds=0.5", "-o", "job"
        )
        print()
        say("A simulated job of 16 ranks is training, and one rank will stop. The page takes under a minute.")
        programs.wait_for("the stall", lambda: "SilentStall" in get(sidecar, "/api/v1/status"))
        say("The sidecar sees the silence. That is only a warning, since a pause can end by itself.")
        programs.wait_for("the rule", lambda: "TrainingIncident" in get(alertmanager, "/api/v2/alerts"))
        say(
            "The silence has lasted, and Prometheus's rule has fired. Alertmanager waits 10 s to group alerts."
        )
        programs.wait_for("the page", pages.qsize)
        while not pages.empty():
            print()
            say("PAGE for {}: {}".format(*pages.get()))
        label = json.loads((folder / "job.json").read_text())
        print()
        say(f"The simulator had stopped rank {label['culprit_ranks'][0]} on {label['culprit_hosts'][0]}.")
        if stay:
            say("The servers stay up until Ctrl-C.")
            signal.pause()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stay", action="store_true", help="keep the servers up afterwards, until Ctrl-C")
    stay = parser.parse_args().stay
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="fabricwatch-") as folder:
        demonstrate(Path(folder), stay)
    say("Everything is stopped.")


if __name__ == "__main__":
    main()
