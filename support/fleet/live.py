"""Eight real sidecars, a watcher, Prometheus and Alertmanager on loopback, with jobs played to them."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

from fabricwatch.config import load_config
from fabricwatch.promql.rules import render_rules
from fabricwatch.resources import shipped
from support.daemon_process import Daemon, fetch
from support.fleet import stores
from support.fleet.nodes import by_host
from support.services import wait_for

HOSTS = 8


@contextlib.contextmanager
def receiver():
    """Yields its address, and the notifications as (receiver, time, body)."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received.append((self.path.strip("/"), time.time(), body))
            self.send_response(202)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


def example_routing(url, wait):
    """The shipped example, in a hurry, with every receiver's address replaced by ours."""
    config = yaml.safe_load((shipped("alerts") / "alertmanager.yml").read_text())

    def hurry(route):
        route.update(group_wait=wait, group_interval="1s")
        for child in route.get("routes", ()):
            hurry(child)

    hurry(config["route"])
    for entry in config["receivers"]:
        for target in (*entry.get("pagerduty_configs", ()), *entry.get("webhook_configs", ())):
            target["url"] = f"{url}/{entry['name']}"
    return config


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, settings, scrape, group_wait):
        super().__init__()
        self.folder, self._settings, self._scrape, self._wait = folder, settings, scrape, group_wait

    def start(self):
        folder = self.folder
        self.sidecars = []
        for at in range(HOSTS):
            (logs := folder / f"node{at}" / "logs").mkdir(parents=True)
            daemon = Daemon(logs.parent, "--logs", logs, config=f'run.host = "node{at}"\n{self._settings}')
            self.sidecars.append(daemon)
            self.callback(daemon.launch().kill)
        for daemon in self.sidecars:
            daemon.wait_until_serving()
        url, self.notifications = self.enter_context(receiver())
        alertmanager = self.enter_context(stores.alertmanager(folder, example_routing(url, self._wait)))
        self.config = load_config(self.sidecars[0].folder / "config.toml")
        (folder / "rules.yml").write_text(render_rules(self.config))
        self._targets(self.sidecars)
        every = f"{self._scrape}s"
        config = {
            "global": {"scrape_interval": every, "evaluation_interval": every},
            "rule_files": ["rules.yml"],
            "scrape_configs": [{"job_name": "fabricwatch", "file_sd_configs": [{"files": ["targets.json"]}]}],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager[7:]]}]}]},
        }
        self.prometheus = self.enter_context(stores.prometheus(folder, config=config))
        self.watcher = self.enter_context(
            Daemon(folder / "watcher", "--prometheus", self.prometheus, config=self._settings)
        )
        self._targets([*self.sidecars, self.watcher])
        query = f"{self.prometheus}/api/v1/query?query=fabricwatch_fleet_sidecars=={HOSTS}"
        wait_for(lambda: json.loads(fetch(query)[1])["data"]["result"], "the watcher to see every sidecar")
        return self

    def _targets(self, daemons):
        (draft := self.folder / "draft").write_text(json.dumps([{"targets": [d.url[7:] for d in daemons]}]))
        draft.replace(self.folder / "targets.json")

    def pages(self):
        """As (receiver, time, PagerDuty's payload)."""
        return [
            (name, at, body["payload"])
            for name, at, body in self.notifications
            if name.startswith("pager") and body["event_action"] == "trigger"
        ]

    def lines(self, name, recording, in_pods=False):
        """A job's lines as (time, file, text), each in a folder of its own host's sidecar.

        ``in_pods`` makes each host a pod on that node, so that counters and kernel lines bear another name.
        """
        for node, (host, own) in enumerate(by_host(recording).items()):
            folder = self.folder / f"node{node}" / "logs" / name
            for at, path, text in own:
                file = path.replace("/", "-")
                if not in_pods:
                    yield at, folder / file, text
                elif path.endswith(("nics.prom", "kernel.log")):
                    yield at, folder / file, text.replace(host, f"node{node}")
                else:
                    yield at, folder / f"pods/ml_{host}_{'a' * 32}/main" / file, text


def play(lines, until=lambda: False):
    """Appends each line when its time comes."""
    with contextlib.ExitStack() as stack:
        files = {}
        for at, path, text in sorted(lines, key=lambda line: line[0]):
            if (ahead := at - time.time()) > 0.02:
                time.sleep(ahead)
                if until():
                    return
            if path not in files:
                path.parent.mkdir(parents=True, exist_ok=True)
                files[path] = stack.enter_context(path.open("ab", buffering=0))
            files[path].write(f"{text}\n".encode())
