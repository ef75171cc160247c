"""Simulated jobs as their sidecars see them: one engine for each host, on the recording's own clock."""

import json
import math
import re
import tempfile
from collections import deque
from itertools import product
from pathlib import Path

from fabricwatch.alerting.links import RETRANSMISSIONS
from fabricwatch.config import Config, RunConfig
from fabricwatch.daemon.placement import Placer
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.engine import Engine
from fabricwatch.events import Timing
from fabricwatch.metrics.exposition import Exposition
from fabricwatch.metrics.jobs import add_engine
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Parser, Tally
from fabricwatch.parsing.tables import Tables
from fabricwatch.state.ports import LINK_ERRORS

TABLES = Tables()
CONFIG = Config(timezone="UTC")
SCRAPE = 5


def on_files(recording):
    """What ``diagnose`` says of all the files."""
    with tempfile.TemporaryDirectory() as scratch:
        recording.write(Path(scratch, "job"))
        analysis = Analysis(CONFIG)
        analysis.read([Path(scratch, "job")], lambda events: None)
        return analysis.report()


def by_host(recording, folder="job"):
    """Each host's lines, as (time, path, text). The last has the job's console and the switches too."""
    logs = recording._output.logs
    hosts = sorted({path.split("/")[1].split(".")[0] for path in logs if path.startswith("nccl/")})
    lines = {host: [] for host in hosts}
    for path, entries in logs.items():
        for at, _, text in entries:
            host = path.partition("/")[2].split(".")[0]
            if path in ("nics.prom", "kernel.log"):
                named = re.search(r'instance="([^:.]+)|(\S+) kernel: ', text)
                host = named and (named[1] or named[2])
            lines[host if host in lines else hosts[-1]].append((at, f"{folder}/{path}", text))
    return {host: sorted(own, key=lambda line: line[0]) for host, own in lines.items()}


def every_counter(host, times, busy_until=math.inf, nics=8):
    """Lines with each counter that a RoCE NIC can have. All carry traffic, and are paused now and then."""
    plain = ("rx_packets", "rx_bytes", "tx_bytes", "link_downs", "transmit_wait", "ecn_marked_packets", "cnp_sent",
        "cnp_received", *LINK_ERRORS, *RETRANSMISSIONS)  # fmt: skip
    priorities = [*map(str, range(8)), "link"]
    kinds = [
        *({"name": name} for name in plain),
        *({"name": "priority_discards", "priority": priority} for priority in priorities[:8]),
        *(
            {"name": name, "direction": direction, "priority": priority}
            for name, direction, priority in product(
                ("pause_frames", "pause_seconds"), ("rx", "tx"), priorities
            )
        ),
    ]
    steps = {"rx_packets": 10**7, "rx_bytes": 10**10, "tx_bytes": 10**10, "ecn_marked_packets": 100}
    steps |= {"pause_frames rx 3": 40, "pause_seconds rx 3": 0.001}
    for time, nic, kind in product(times, range(nics), kinds):
        count = int(min(time, busy_until) - times[0]) // 5 + 1
        event = {"kind": "counter", "time": time, "host": host, "source": "nics", "line": 0, "port": "1"}
        event |= kind | {"device": f"mlx5_{nic}", "value": count * steps.get(" ".join(kind.values()), 0)}
        yield time, "counters.jsonl", json.dumps(event, separators=(",", ":"))


class Node:
    """A sidecar without its threads. ``ahead`` is the error of its clock."""

    def __init__(self, host, lines, ahead=0):
        config = Config(timezone="UTC", run=RunConfig(host=host))
        self.host, self.ahead, self.engine = host, ahead, Engine(config, TABLES)
        self.unread, self._parsers, self._placer = deque(lines), {}, Placer(config.run)

    def advance(self, second):
        for quarter in (0.75, 0.5, 0.25, 0):
            self._read(second - quarter)
        now = second + self.ahead
        self.engine.feed(list(self._placer.changes(self.engine.watched_jobs(), now)))
        self.engine.tick(now)

    def _read(self, time):
        now, fresh, events = time + self.ahead, {}, []
        while self.unread and self.unread[0][0] <= time:
            _, path, text = self.unread.popleft()
            fresh.setdefault(path, []).append(f"{text}\n")
        for path, texts in fresh.items():
            if path not in self._parsers:
                self._parsers[path] = Parser(TABLES, Calendar(CONFIG.zone, now), path, Tally())
            events += self._parsers[path].feed("".join(texts).encode())
        for event in events:
            event.observed = now
        self.engine.sight.watching_since = self.engine.sight.watching_since or now
        self.engine.feed(sorted(events, key=lambda event: event.time if isinstance(event, Timing) else 0))

    def series(self):
        """Values by sorted label pairs, as Prometheus would store them."""
        out = Exposition()
        add_engine(out, self.engine)
        out.add("build_info", 1, {"host": self.host})
        out.add("last_evaluation_timestamp_seconds", self.engine.state.now)
        samples = [(s.name, s.labels, s.value) for family in out.collect() for s in family.samples]
        return {self._key(name, labels): value for name, labels, value in [*samples, ("up", {}, 1)]}

    def _key(self, name, labels):
        target = {"__name__": name, "instance": f"{self.host}:9478", "job": "fabricwatch"}
        return tuple(sorted((labels | target).items()))

    def failed_scrape(self):
        return {self._key("up", {}): 0}


def nodes_of(recording):
    return [Node(host, lines) for host, lines in by_host(recording).items()]


def scrapes(nodes, until, since=0, every=SCRAPE, start=None):
    """Yields times, hosts and series. Each node is scraped at a moment of its own."""
    start = start or math.floor(min(node.unread[0][0] for node in nodes if node.unread))
    for second in range(start, math.ceil(until) + 1):
        for at, node in enumerate(nodes):
            node.advance(second)
            if second >= since and (second + 2 * at) % every == 0:
                yield second, node.host, node.series()


def findings(report):
    return [(incident.cause, str(incident.culprit)) for incident in report.incidents]
