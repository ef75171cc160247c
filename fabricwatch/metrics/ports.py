"""The fabric's and the GPUs' share of the metrics."""

from collections.abc import Iterable
from itertools import accumulate

from fabricwatch.alerting.links import RETRANSMISSIONS, Surroundings
from fabricwatch.diagnosis.evidence.ports import HINDRANCES, Sign, signs_of
from fabricwatch.engine import Engine
from fabricwatch.metrics.exposition import Exposition
from fabricwatch.state.ports import LINK_ERRORS, OCCUPANCY_BINS, Meter, Port
from fabricwatch.state.state import State

FRESH = 300  # a vanished NIC has no value, which is not the same as its last one
MISSED_SAMPLES, LEAST_FRESH = 5, 30  # a frozen counter would read as a rate of 0, so it goes sooner
MAX_HISTOGRAMS = 4096
HOT_FOR, DOWN_FOR = 60, 3600  # seconds for which a sign that has passed is still served

_PLAIN = {
    "pause_frames": "pause_frames", "pause_seconds": "pause_seconds", "transmit_wait": "transmit_wait_ticks",
    "pfc_watchdog_events": "pfc_watchdog_events",
}  # fmt: skip
_OF_NICS = {
    "rx_bytes": "rdma_received_bytes",
    "tx_bytes": "rdma_transmitted_bytes",
    "rx_packets": "rdma_received_packets",
}
_NOTIFICATIONS = ("cnp_sent", "cnp_received", "fecn", "becn")


def add_fabric(out: Exposition, engine: Engine) -> bool:
    """Adds the ports, the wiring and the GPUs. Returns false if series had to be left out."""
    state = engine.state
    around, histograms = Surroundings(state.ports, state.jobs.values()), 0
    for port in state.ports.ports.values():
        if state.now - port.seen >= FRESH:
            continue
        for meter in port.meters.values():
            if _is_fresh(meter, state.now):
                _add_meter(out, port, meter, around)
        _add_port(out, port, around, engine)
        for sign in _current_signs(port, state.now):
            out.add("port_sign_timestamp_seconds", sign.since, port.labels | {"sign": sign.kind})
            out.add("port_sign_level", sign.level, port.labels | {"sign": sign.kind})
        # Most of a switch's queues never hold anything.
        if any(port.occupancy[1:]) and (histograms := histograms + 1) <= MAX_HISTOGRAMS:
            _add_occupancy(out, port)
    _add_wiring(out, state)
    _add_gpus(out, state)
    return histograms <= MAX_HISTOGRAMS


def _add_wiring(out: Exposition, state: State) -> None:
    for switch_port in state.topology.neighbours:
        if nic := state.topology.nic_at(switch_port):
            labels = {"switch_port": switch_port, "host": nic.host, "device": nic.device}
            # Only the host's own sidecar may know which device that interface is.
            unresolved = None if nic.device else state.topology.neighbours[switch_port].remote_port
            out.add("link_info", 1, labels | {"interface": unresolved})
    for host, nics in state.topology.nics.items():
        for device, link in nics.items():
            if link.netdev or link.address:
                labels = {"host": host, "device": device, "netdev": link.netdev, "address": link.address}
                out.add("nic_info", 1, labels)


def _add_gpus(out: Exposition, state: State) -> None:
    for host, gpus in state.topology.gpus.items():
        for index, gpu in gpus.items():
            if state.now - (gpu.observed or gpu.time or 0) < FRESH:
                if gpu.utilisation is not None:
                    out.add("gpu_utilisation_ratio", gpu.utilisation, {"host": host, "gpu": index})
                for reason in gpu.throttled or ():
                    out.add("gpu_throttled", 1, {"host": host, "gpu": index, "reason": reason})


def _is_fresh(meter: Meter, now: float) -> bool:
    return now - meter.seen < min(FRESH, max(LEAST_FRESH, MISSED_SAMPLES * (meter.interval or FRESH)))


def _add_meter(out: Exposition, port: Port, meter: Meter, around: Surroundings) -> None:
    sample, name = meter.last, meter.last.name
    if meter.saturated:
        out.add("saturated", 1, port.labels | {"counter": name})
    elif family := _PLAIN.get(name) or (None if sample.switch else _OF_NICS.get(name)):
        out.add(
            family, meter.total, {**port.labels, "direction": sample.direction, "priority": sample.priority}
        )
    elif name in _NOTIFICATIONS:
        out.add("congestion_notifications", meter.total, port.labels | {"counter": name})
    elif name in ("queue_drops", "priority_discards"):
        if (port.link, sample.priority or sample.queue) in around.lossless:
            out.add("lossless_drops", meter.total, {**port.labels, "priority": sample.priority})
    elif (name in LINK_ERRORS or name in RETRANSMISSIONS) and around.in_use(port):
        out.add(
            "link_errors" if name in LINK_ERRORS else "rdma_retransmissions",
            meter.total,
            port.labels | {"counter": name},
        )


def _add_port(out: Exposition, port: Port, around: Surroundings, engine: Engine) -> None:
    if (port.up or port.down or "link_downs" in port.meters) and around.in_use(port):
        out.add("link_downs", port.downs, port.labels)
        if port.up or port.down:
            out.add("link_up", not port.down, port.labels)
    if port.stormed:
        out.add("pfc_watchdog_stormed", 1, port.labels)
    marks = port.meters.get("ecn_marked_packets")
    if port.marking and marks and _is_fresh(marks, engine.state.now):
        out.add("ecn_marked_packets", port.marking.marked, port.labels)
        out.add("ecn_observed_packets", port.marking.packets, port.labels)
    if port.buffer:
        out.add("switch_queue_peak_bytes", port.buffer.value, port.labels)
        if capacity := port.buffer.capacity or engine.config.buffer.capacity_bytes:
            out.add("switch_queue_capacity_bytes", capacity, port.labels)


def _current_signs(port: Port, now: float) -> Iterable[Sign]:
    """Returns the latest sign of each kind, for the fleet verdict to read back."""
    signs = (
        sign
        for sign in signs_of(port)
        if now - sign.until <= (HOT_FOR if sign.kind in HINDRANCES else DOWN_FOR)
    )
    return {sign.kind: sign for sign in signs}.values()


def _add_occupancy(out: Exposition, port: Port) -> None:
    below = list(accumulate(port.occupancy))
    for at in range(0, OCCUPANCY_BINS - 1, 2):
        out.add(
            "switch_queue_occupancy_bytes", below[at], port.labels | {"le": str(float(4096 << at))}, "_bucket"
        )
    out.add("switch_queue_occupancy_bytes", below[-1], port.labels | {"le": "+Inf"}, "_bucket")
    out.add("switch_queue_occupancy_bytes", below[-1], port.labels, "_count")
