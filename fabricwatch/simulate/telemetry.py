"""NIC counters as rdma_exporter serves them, and switch telemetry as gnmic prints it.

Traffic is what the job's finished calls moved. Marks are a share of that traffic, and pauses a share
of the time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from random import Random

from fabricwatch.simulate.cluster import DOMAIN, UPLINKS, Rank
from fabricwatch.simulate.job import NEVER, Call
from fabricwatch.simulate.options import Options
from fabricwatch.simulate.output import Output

NICS, SWITCHES = "nics.prom", "switches.json"
_PACKET = 4096
_BUSY_PACKETS = 100_000
_PAUSE_MICROS = 80
_QUEUE = "/qos/interfaces/interface/output/queues/queue/state/"
_NEIGHBOUR = "/lldp/interfaces/interface/neighbors/neighbor/state/"


@dataclass(frozen=True, slots=True)
class Pressure:
    """What one NIC, and the switch queue that feeds it, go through for a while."""

    rank: int
    start: float
    end: float
    marked: float = 0.0  # share of packets
    pause_rx: float = 0.0  # shares of time
    pause_tx: float = 0.0
    queue_bytes: int = 0
    # Shares of packets that only the NIC counts.
    marked_upstream: float = 0.0
    damaged: float = 0.0
    resent: float = 0.0
    gaps: float = 0.0


@dataclass(slots=True)
class Fabric:
    pressures: list[Pressure] = field(default_factory=list)
    resets: dict[int, float] = field(default_factory=dict)  # rank: when its NIC's counters restart
    downs: dict[int, float] = field(default_factory=dict)  # rank: when its link goes down
    halved: dict[int, float] = field(default_factory=dict)  # rank: when its link falls to half its speed
    uplinks: dict[tuple[str, str], Pressure] = field(default_factory=dict)  # by switch and port
    peak_marked: float = 0.0  # the highest share of marked packets between two written samples


@dataclass(slots=True)
class _Interval:
    end: float
    packets: int = 0
    marked: int = 0
    pause_rx: int = 0  # microseconds
    pause_tx: int = 0
    queue_bytes: int = 0
    marked_upstream: int = 0
    losses: tuple[float, float, float] = (0, 0, 0)  # damaged, sent again, after a gap


def write(
    output: Output,
    options: Options,
    fabric: Fabric,
    rank: Rank,
    calls: Sequence[Call],
    span: tuple[float, float],
    rng: Random,
) -> None:
    pressures = [p for p in fabric.pressures if p.rank == rank.index]
    intervals = _intervals(options.scrape_seconds, span, calls, pressures, rng)
    if options.nics:
        _nic(output, fabric, rank, intervals, rng)
    if options.nics and options.rough:
        _link_health(output, fabric, rank, intervals, rng)
    if options.switches:
        _switch(output, (rank.switch, rank.port), (f"{rank.host.name}.{DOMAIN}", rank.netdev), intervals)


def write_uplinks(
    output: Output, options: Options, fabric: Fabric, span: tuple[float, float], rng: Random
) -> None:
    """Writes the ports from each of the two leaves to the spines, which are not watched themselves."""
    for leaf, spine in product((1, 2), range(len(UPLINKS))):
        port = f"leaf{leaf}", UPLINKS[spine]
        pressures = [fabric.uplinks[port]] if port in fabric.uplinks else []
        intervals = _intervals(options.scrape_seconds, span, (), pressures, rng)
        for interval in intervals[1:]:
            interval.packets = options.scrape_seconds * rng.randint(10**6, 2 * 10**6)
            interval.marked = int(
                interval.packets * sum(p.marked for p in pressures if p.start < interval.end)
            )
        _switch(output, port, (f"spine{spine + 1}", f"Ethernet{leaf}/1"), intervals)


def _intervals(
    period: int, span: tuple[float, float], calls: Sequence[Call], pressures: Sequence[Pressure], rng: Random
) -> list[_Interval]:
    start, end = span
    intervals = [_Interval(start + i * period) for i in range(int((end - start) / period) + 1)]
    for call in calls:
        if call.comm.nodes > 1 and call.name != "Send" and call.finished <= intervals[-1].end < NEVER:
            interval = intervals[math.ceil((call.finished - start) / period)]
            packets = math.ceil(call.wire_size / _PACKET)
            active = [p for p in pressures if p.start <= call.finished <= p.end]
            share = 1e-4 + sum(p.marked for p in active)
            interval.packets += packets
            interval.marked += int(packets * share * rng.uniform(0.8, 1.2))
            for p in active:
                interval.marked_upstream += int(packets * p.marked_upstream)
                damaged, resent, gaps = interval.losses
                interval.losses = (
                    damaged + packets * p.damaged,
                    resent + packets * p.resent,
                    gaps + packets * p.gaps,
                )
    for interval in intervals[1:]:
        interval.queue_bytes = rng.randint(40_000, 400_000) if interval.packets else 0
        for p in pressures:
            overlap = min(p.end, interval.end) - max(p.start, interval.end - period)
            if overlap > 0:
                jitter = rng.uniform(0.95, 1.05)
                interval.pause_rx += math.ceil(overlap * p.pause_rx * jitter * 1e6)
                interval.pause_tx += math.ceil(overlap * p.pause_tx * jitter * 1e6)
                interval.queue_bytes = max(interval.queue_bytes, int(p.queue_bytes * jitter))
    return intervals


def _nic(output: Output, fabric: Fabric, rank: Rank, intervals: Sequence[_Interval], rng: Random) -> None:
    port = f'instance="{rank.host.name}:9879",device="{rank.device}",port="1"'
    rx, tx = (f'{port},netdev="{rank.netdev}",direction="{way}",priority="3"' for way in ("rx", "tx"))
    # The counters have run since boot, so none starts at zero.
    packets, marked = rng.randint(10**9, 10**11), rng.randint(10**4, 10**7)
    paused_rx, paused_tx, downed = rng.randint(10**4, 10**8), rng.randint(10**4, 10**8), rng.randint(0, 2)
    reset, down = fabric.resets.get(rank.index, NEVER), fabric.downs.get(rank.index, NEVER)
    for interval in intervals:
        if interval.end >= reset:
            packets = marked = paused_rx = paused_tx = downed = 0
            reset = NEVER
        elif interval.packets > _BUSY_PACKETS:
            fabric.peak_marked = max(fabric.peak_marked, interval.marked / interval.packets)
        packets += interval.packets
        marked += interval.marked + interval.marked_upstream
        paused_rx += interval.pause_rx
        paused_tx += interval.pause_tx
        is_down = interval.end >= down
        at = int((interval.end + rank.host.skew) * 1000)
        state = "DOWN" if is_down else "ACTIVE"
        text = (
            f'rdma_port_info{{{port},netdev="{rank.netdev}",link_layer="Ethernet",state="{state}"}} 1 {at}\n'
            f"rdma_np_ecn_marked_roce_packets_total{{{port}}} {marked} {at}\n"
            f"rdma_port_rcv_packets_total{{{port}}} {packets} {at}\n"
            f"rdma_port_rcv_data_total{{{port}}} {packets * _PACKET // 4} {at}\n"
            f"rdma_link_downed_total{{{port}}} {downed + is_down} {at}\n"
            f"rdma_roce_pfc_pause_frames_total{{{rx}}} {-(-paused_rx // _PAUSE_MICROS)} {at}\n"
            f"rdma_roce_pfc_pause_duration_total{{{rx}}} {paused_rx} {at}\n"
            f"rdma_roce_pfc_pause_frames_total{{{tx}}} {-(-paused_tx // _PAUSE_MICROS)} {at}\n"
            f"rdma_roce_pfc_pause_duration_total{{{tx}}} {paused_tx} {at}"
        )
        output.add(NICS, interval.end, rank.host, text)


def _link_health(
    output: Output, fabric: Fabric, rank: Rank, intervals: Sequence[_Interval], rng: Random
) -> None:
    """Writes a NIC's speed and its counters of lost packets. Every link loses one now and then."""
    port = f'instance="{rank.host.name}:9879",device="{rank.device}",port="1"'
    totals = dict.fromkeys(("phy_rx_crc_errors", "packet_seq_err", "out_of_sequence"), 0)
    for interval in intervals:
        at = int((interval.end + rank.host.skew) * 1000)
        speed = 200 if interval.end >= fabric.halved.get(rank.index, NEVER) else 400
        lines = [f'rdma_port_info{{{port},link_speed="{speed} Gb/sec"}} 1 {at}']
        for name, lost in zip(totals, interval.losses, strict=True):
            totals[name] += round(lost) + (rng.random() < 0.01)
            lines.append(f"rdma_{name}_total{{{port}}} {totals[name]} {at}")
        output.add(NICS, interval.end, rank.host, "\n".join(lines))


def _switch(
    output: Output, place: tuple[str, str], remote: tuple[str, str], intervals: Sequence[_Interval]
) -> None:
    switch, port = place

    def events(name: str, at: float, tags: str, root: str, values: dict[str, object]) -> None:
        source = f'"source":"{switch}:9339"'
        head = f'{{"name":"{name}","timestamp":{int(at * 1000)}000000,"tags":{{{source},{tags}}}'
        body = ",".join(f'{head},"values":{{"{root}{leaf}":{value}}}}}' for leaf, value in values.items())
        output.add(SWITCHES, at, None, f"[{body}]")

    neighbour: dict[str, object] = {
        "system-name": f'"{remote[0]}"',
        "port-id": f'"{remote[1]}"',
    }
    events("lldp", intervals[0].end, f'"interface_name":"{port}","neighbor_id":"1"', _NEIGHBOUR, neighbour)
    packets = marked = 0
    for interval in intervals:
        packets += interval.packets
        marked += interval.marked
        values: dict[str, object] = {
            "ecn-marked-pkts": marked,
            "transmit-pkts": packets,
            "shared-buffer/data/max-occupancy-since-last-sample": interval.queue_bytes,
        }
        events("queues", interval.end, f'"interface_interface-id":"{port}","queue_name":"3"', _QUEUE, values)
