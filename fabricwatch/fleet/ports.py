"""The fabric as the sidecars' summaries show it: the ports in trouble, and the wiring around them."""

from collections.abc import Iterable
from typing import cast, get_args

from fabricwatch import events as e
from fabricwatch.diagnosis.evidence.ports import Fabric, Kind, Sign
from fabricwatch.fleet.client import Prometheus, Row, any_of, selector
from fabricwatch.fleet.overview import Overview
from fabricwatch.state.ports import port_name
from fabricwatch.state.topology import Topology
from fabricwatch.verdict import Evidence


def _labels(row: Row) -> dict[str, str]:
    names = ("switch_port", "queue") if "switch_port" in row.labels else ("host", "device", "port")
    return {name: row.labels[name] for name in names if name in row.labels}


class ReportedFabric(Fabric):
    def __init__(self, overview: Overview, wiring: Topology) -> None:
        super().__init__(Topology())
        for fact in wiring.neighbours.values():
            self.topology.add(fact)
        self._time, self.reported = overview.time, list[Sign]()
        self._server: Prometheus | None = None
        self._wired: set[str] = set()
        rows = [(sidecar, row, (str(_labels(row)), row.get("sign"))) for sidecar, row in overview.signs]
        levels = {key: row.value for _, row, key in rows if row.name == "port_sign_level"}
        for sidecar, row, key in sorted(rows, key=lambda found: found[2][0]):
            if row.name == "port_sign_timestamp_seconds" and (kind := row.get("sign")) in get_args(Kind):
                labels, level, since = _labels(row), levels.get(key, 0), sidecar.time(row.value)
                proof = Evidence(sidecar.source, 0, f"{port_name(labels)}: {kind} {level:.4g}")
                until = since if kind == "down" and not level else max(since, sidecar.scraped)
                self.reported.append(Sign(cast(Kind, kind), labels, since, until, level, proof))

    def signs(self, *kinds: Kind) -> Iterable[Sign]:
        return [sign for sign in self.reported if sign.kind in kinds]

    def switch_port_of(self, host: str, device: str) -> str | None:
        if self._server and host not in self._wired:
            self.add_wiring(self._server, {host})
        return super().switch_port_of(host, device)

    def add_wiring(self, server: Prometheus, hosts: set[str]) -> None:
        """Fetches the links of these hosts and of the ports in trouble. A whole cluster's would slow every look-up."""
        hosts = hosts | {sign.labels["host"] for sign in self.reported if "host" in sign.labels}
        ports = {sign.labels["switch_port"] for sign in self.reported if "switch_port" in sign.labels}
        self._server, self._wired = server, self._wired | hosts
        if not hosts and not ports:
            return
        links = server.instant("fabricwatch_link_info", self._time)
        hosts |= {row.get("host") or "" for row in links if row.get("switch_port") in ports}
        switches = set()
        for row in links:
            switch, _, port = (row.get("switch_port") or "").partition(":")
            # One link of each switch shows that its name is no host's.
            if row.get("host") in hosts or switch not in switches:
                switches.add(switch)
                remote = row.get("device") or row.get("interface")
                self.topology.add(e.Neighbour(None, None, "", 0, switch, port, row.get("host"), remote))
                self.topology.add(e.Link(None, row.get("host"), "", 0, row.get("device")))
        for row in server.instant(selector(["nic_info"], any_of("host", hosts)), self._time):
            link = e.Link(None, row.get("host"), "", 0, row.get("device"))
            link.netdev, link.address = row.get("netdev"), row.get("address")
            self.topology.add(link)
