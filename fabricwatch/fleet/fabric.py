"""Ports in trouble, the kernels' errors and the wiring around them, out of the sidecars' summaries."""

from fabricwatch import events as e
from fabricwatch.fleet.client import Prometheus, Row, any_of, selector
from fabricwatch.fleet.overview import Overview, Sidecar
from fabricwatch.fleet.rebuild import fault_of
from fabricwatch.state.job import Noted
from fabricwatch.state.ports import Marking, Meter, Port
from fabricwatch.state.recorder import State


def _labels(row: Row) -> dict[str, str]:
    names = ("switch_port", "queue") if "switch_port" in row.labels else ("host", "device", "port")
    return {name: row.labels[name] for name in names if name in row.labels}


def add_signs(state: State, overview: Overview) -> None:
    levels = {
        (str(_labels(row)), row.get("sign")): row.value
        for _, row in overview.signs
        if row.name == "port_sign_level"
    }
    for sidecar, row in sorted(overview.signs, key=lambda found: found[1].value):
        if row.name == "kernel_fault_timestamp_seconds":
            time, state.order = sidecar.time(row.value), state.order + 1
            fault = fault_of(row, time, f"sidecar {sidecar.host}, kernel", row.get("host") or sidecar.host)
            state.host_faults[f"{fault.host}|{fault.text}"] = Noted(fault, state.order, time)
        elif row.name == "port_sign_timestamp_seconds":
            key = str(labels := _labels(row))
            state.ports.ports.setdefault(key, Port(labels, state.now))
            _add_sign(state, key, sidecar, row, levels.get((key, row.get("sign")), 0))


def _add_sign(state: State, key: str, sidecar: Sidecar, row: Row, level: float) -> None:
    ports, now, since, sign = state.ports, state.now, sidecar.time(row.value), row.get("sign") or ""
    port = ports.ports[key]
    switch, _, name = port.labels.get("switch_port", "").partition(":")
    at, device = (now, port.labels.get("host"), f"sidecar {sidecar.host}", 0), port.labels.get("device")

    def meter(counter: str, value: float) -> Meter:
        sample = e.Counter(*at, counter, round(value, 4), device, switch or None, name or None)
        return port.meters.setdefault(
            counter + sign * sign.startswith("storm"), Meter(sample, now, samples=2)
        )

    if sign.startswith("storm"):
        paused = meter("pause_seconds", level)
        paused.last.direction = "tx" if sign == "storm_tx" else "rx"
        paused.increase, paused.interval = level, 1
        paused.storm_since, paused.storm_seconds = since, max(sidecar.scraped - since, 0.001)
        ports.storming.add(key)
    elif sign == "watchdog":
        port.stormed = e.Link(*at, device, switch or None, name or None, stormed=True)
        ports.storming.add(key)
    elif sign == "down":
        downs, port.drops = meter("link_downs", 1), [since]
        downs.rose, downs.rose_at = downs.last, since
        if level:
            port.down, port.down_at = e.Link(*at, device, switch or None, name or None, up=False), since
    else:
        if sign == "marks":
            port.marking = Marking(heavy=level, heavy_at=meter("ecn_marked_packets", level).seen)
        elif sign == "queue":
            port.full, port.full_at = e.Buffer(*at, "queue_peak_bytes", level, switch, name), now
        elif sign == "wait":
            port.waited_at = meter("transmit_wait", level).seen
        port.hot_since, port.hot_at = since, now
        ports.hot.add(key)


def add_wiring(state: State, server: Prometheus, hosts: set[str]) -> None:
    """Around these hosts and the ports in trouble: a whole cluster's would make every look-up slow."""
    labels = [port.labels for port in state.ports.ports.values()]
    hosts = hosts | {each["host"] for each in labels if "host" in each}
    ports = {each["switch_port"] for each in labels if "switch_port" in each}
    if not hosts and not ports:
        return
    links = server.instant("fabricwatch_link_info", state.now)
    hosts |= {row.get("host") or "" for row in links if row.get("switch_port") in ports}
    switches = set()
    for row in links:
        switch, _, port = (row.get("switch_port") or "").partition(":")
        # One link of each switch shows that its name is no host's.
        if row.get("host") in hosts or switch not in switches:
            switches.add(switch)
            remote = row.get("device") or row.get("interface")
            state.topology.add(e.Neighbour(None, None, "", 0, switch, port, row.get("host"), remote))
            if device := row.get("device"):
                state.topology.add(e.Link(None, row.get("host"), "", 0, device))
    for row in server.instant(selector(["nic_info"], any_of("host", hosts)), state.now):
        link = e.Link(None, row.get("host"), "", 0, row.get("device"))
        link.netdev, link.address = row.get("netdev"), row.get("address")
        state.topology.add(link)
