"""What one collector costs: the real ``fabricwatch run`` against fake switches on loopback.

python benchmarks/collector.py [--seconds 60] [--per-port] [--channels-only] [--snmp]

Each port has 8 queues and 8 priorities with Cumulus's leaves, some of them of no use to us, as on a real
switch; with --snmp, Arista's MIBs over v2c. One queue carries traffic.
Exits 1 if a target is missed or the collector does not keep up.
"""

import argparse
import bisect
import multiprocessing
import os
import re
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from functools import lru_cache
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.services import free_port

PORTS, QUEUES, INTERVAL = 64, 8, 10
TARGET_CORES, TARGET_MIB = 0.5, 300
IF_NAME = 1, 3, 6, 1, 2, 1, 31, 1, 1, 1, 1


def containers(path, port, tick):
    """The prefix, and the leaves of each container below it."""
    qos, interface = f"qos/interfaces/interface[interface-id={port}]", f"interfaces/interface[name={port}]"
    packets = (tick + 1) * 10**8
    if path.endswith("queue/state"):
        return qos, {
            f"output/queues/queue[name={queue}]/state": {
                "name": str(queue),
                "transmit-pkts": packets * (queue == 3),
                "transmit-octets": packets * 4096 * (queue == 3),
                "ecn-marked-pkts": tick * 100 * (queue == 3),
                "no-buffer-uc-dropped-pkts": 0,
                "wred-dropped-pkts": 0,
                "shared-buffer/data/max-occupancy-since-last-sample": (tick % 7 + 1) * 9600 * (queue == 3),
            }
            for queue in range(QUEUES)
        }
    if path.endswith("switch-priority/state"):
        leaves = [
            "counters/in-pause-pkts",
            "counters/out-pause-pkts",
            "in-pause-duration",
            "out-pause-duration",
        ]
        return qos, {f"switch-priority[priority={p}]/state": dict.fromkeys(leaves, 0) for p in range(8)}
    if path.endswith("interface/state/counters"):
        totals = {"unicast-pkts": packets, "octets": packets * 4096, "discards": 0, "errors": 0}
        leaves = {f"{way}-{name}": value for way in ("in", "out") for name, value in totals.items()}
        return interface, {"state/counters": {**leaves, "carrier-transitions": 1}}
    if path.endswith("ethernet/state/counters"):
        leaves = "in-crc-errors", "in-mac-pause-frames", "out-mac-pause-frames"
        return interface, {"ethernet/state/counters": dict.fromkeys(leaves, 0)}
    if path.endswith("oper-status"):
        return interface, {"state": {"oper-status": "UP"}}
    if path.startswith("lldp"):
        state = {"system-name": f"host-{port}", "port-id": "ens1"}
        return f"lldp/{interface}", {"neighbors/neighbor[id=1]/state": state}
    return "", {}


def serve(count, per_port, pipe, samples):
    from support.fake_gnmi import FakeSwitch, response

    @lru_cache(maxsize=32)
    def messages(path, tick):
        found = []
        for port in range(PORTS):
            prefix, below = containers(path, f"swp{port + 1}", tick)
            if per_port and below:
                leaves = {f"{name}/{leaf}": v for name, values in below.items() for leaf, v in values.items()}
                found.append(response(prefix, leaves))
            else:
                found += [response(f"{prefix}/{name}", values) for name, values in below.items()]
        return found

    began, lock = time.monotonic(), threading.Lock()

    def answer(path):
        with lock:
            samples.value += path.endswith("queue/state")
            return messages(path, int((time.monotonic() - began) / INTERVAL))

    switches = [FakeSwitch(answer) for _ in range(count)]
    pipe.send([switch.port for switch in switches])
    pipe.recv()


def mib(tick):
    """One switch's values, in order."""
    from pysnmp.proto.api import v2c

    from fabricwatch.parsing.switch.snmp import Mibs
    from fabricwatch.parsing.tables import Tables

    values = {}
    for row in Mibs(Tables()).rows:
        if (
            not row.symbol.startswith(("ifName", "ifHC", "ifOper", "dot3HC", "arista"))
            or "Watchdog" in row.symbol
        ):
            continue
        for port in range(1, PORTS + 1):
            for lane in range(QUEUES) if "." in row.index else [3]:
                index = row.index.partition("|")[0].format(port=port, queue=lane, priority=lane)
                rises = lane == 3 and row.name in ("rx_bytes", "tx_bytes", "rx_packets", "tx_packets")
                value = v2c.Counter64((tick + 1) * 10**8 * rises)
                if row.name in ("link", "ecn_counter_enabled", "port_name"):
                    value = v2c.OctetString(f"Et{port}") if row.name == "port_name" else v2c.Integer(1)
                values[tuple(map(int, f"{row.oid}.{index}".split(".")))] = value
    return sorted(values.items())


def serve_snmp(count, _, pipe, samples):
    """Answers are encoded once for all switches, or the agents would cost more than the collector."""
    from pyasn1.codec.ber import encoder
    from pysnmp.proto.api import v2c

    from fabricwatch.sources.switch import snmp_wire as wire

    table = lru_cache(maxsize=1)(mib)

    @lru_cache(maxsize=512)
    def bindings(after, repetitions, tick):
        at, pdu = bisect.bisect_right(table(tick), after, key=lambda entry: entry[0]), v2c.ResponsePDU()
        v2c.apiPDU.set_varbinds(pdu, table(tick)[at : at + repetitions] or [(after, v2c.EndOfMibView())])
        return encoder.encode(pdu["variable-bindings"])

    agents, began = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(count)], time.monotonic()
    for agent in agents:
        agent.bind(("127.0.0.1", 0))
    pipe.send([agent.getsockname()[1] for agent in agents])
    while True:
        for agent in select.select(agents, [], [])[0]:
            asked, peer = agent.recvfrom(65535)
            version, community, pdu = wire._fields(wire._fields(asked)[0][1])
            number, _, repetitions, names = wire._fields(pdu[1])
            after = wire._oid(wire._fields(wire._fields(names[1])[0][1])[0][1])
            samples.value += after == IF_NAME
            found = bindings(
                after, int.from_bytes(repetitions[1]), int((time.monotonic() - began) / INTERVAL)
            )
            pdu = wire._field(0xA2, wire._field(*number), wire._integer(0) * 2, found)
            agent.sendto(wire._field(0x30, wire._field(*version), wire._field(*community), pdu), peer)


def drain(settings):
    """The channels without the engine."""
    from fabricwatch.config import load_config
    from fabricwatch.parsing.tables import Tables
    from fabricwatch.sources.switch.gnmi import GnmiChannel

    tables = Tables()
    channels = [GnmiChannel(switch, tables, print) for switch in load_config(settings).run.switches]
    while True:
        for channel in channels:
            channel.poll(time.time())
        time.sleep(1)


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def measure(options, folder, ports, samples):
    listen = f"127.0.0.1:{free_port()}"
    (folder / "community").write_text("public")
    channel = 'channel = "gnmi"\nplatform = "cumulus"\nplaintext = true'
    if options.snmp:
        channel = f'channel = "snmp"\ncommunity.file = "{folder}/community"'
    (settings := folder / "fabricwatch.toml").write_text(
        f'[run]\nlisten = "{listen}"\nstate_dir = "{folder}/state"\nsysfs_root = "{folder}"\n'
        + "".join(
            f'[[run.switches]]\n{channel}\nname = "leaf{number}"\n'
            f'address = "127.0.0.1:{port}"\ninterval = {INTERVAL}\n'
            for number, port in enumerate(ports)
        )
    )
    command = [__file__, "--drain"] if options.channels_only else ["-m", "fabricwatch", "run", "--config"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    collector, metrics = subprocess.Popen([sys.executable, *command, settings]), ""
    try:
        time.sleep(2.5 * INTERVAL)
        began, cpu, sent = time.monotonic(), cpu_seconds(collector.pid), samples.value
        while (left := began + options.seconds - time.monotonic()) > 0:
            time.sleep(min(left, 30))
            if not options.channels_only:
                with direct.open(f"http://{listen}/metrics", timeout=300) as reply:
                    metrics = reply.read().decode()
        took = time.monotonic() - began
        cores, mib = (cpu_seconds(collector.pid) - cpu) / took, peak_mib(collector.pid)
        share = (samples.value - sent) / (len(ports) * took / INTERVAL)
    finally:
        collector.kill()
        collector.wait()
    print(f"{len(ports)} switches x {PORTS} ports x {QUEUES} queues, every {INTERVAL} s")
    print(f"CPU          {cores:6.2f} cores  {cores / TARGET_CORES:.2f} of the target of {TARGET_CORES}")
    print(f"peak memory  {mib:6.0f} MiB    {mib / TARGET_MIB:.2f} of the target of {TARGET_MIB}")
    print(f"samples sent {share:6.0%} of those due")
    healthy = True
    if not options.channels_only:
        up = len(re.findall(r'(?m)^fabricwatch_source_up\{source="(?:gnmi|snmp)".*\} 1', metrics))
        problems = re.findall(r"(?m)^fabricwatch_problems_total(\{.*\} [1-9].*)", metrics)
        print(f"one scrape   {len(metrics) / 2**20:6.1f} MiB, taken every 30 s")
        print(f"switches up  {up:6}; problems: {', '.join(problems) or 'none'}")
        healthy = up == len(ports) and not problems
    return healthy and share > 0.9 and cores <= TARGET_CORES and mib <= TARGET_MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--switches", type=int, default=32)
    parser.add_argument("--seconds", type=int, default=60, help="measured, after 25 s of warming up")
    parser.add_argument("--per-port", action="store_true", help="a message for each port, not for each queue")
    way = parser.add_mutually_exclusive_group()
    way.add_argument("--channels-only", action="store_true", help="leave out the engine")
    way.add_argument("--snmp", action="store_true", help="poll over SNMP v2c in place of gNMI")
    parser.add_argument("--drain", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.drain:
        drain(options.drain)
    (ours, theirs), samples = multiprocessing.Pipe(), multiprocessing.Value("q")
    server = multiprocessing.Process(
        target=serve_snmp if options.snmp else serve,
        args=(options.switches, options.per_port, theirs, samples),
    )
    server.start()
    try:
        with tempfile.TemporaryDirectory() as folder:
            return 0 if measure(options, Path(folder), ours.recv(), samples) else 1
    finally:
        server.kill()


if __name__ == "__main__":
    sys.exit(main())
