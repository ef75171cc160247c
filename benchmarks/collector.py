"""What one collector costs: the real ``fabricwatch run`` against fake gNMI switches on loopback.

python benchmarks/collector.py [--seconds 60] [--per-port] [--channels-only]

Each port has 8 queues and 8 priorities with Cumulus's leaves, some of them of no use to us, as on a real
switch. One queue carries traffic. Exits 1 if a target is missed or the collector does not keep up.
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from functools import lru_cache
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.services import free_port

PORTS, QUEUES, INTERVAL = 64, 8, 10
TARGET_CORES, TARGET_MIB = 0.5, 300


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
    from tests.fake_gnmi import FakeSwitch, response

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


def drain(settings):
    """The channels without the engine."""
    from fabricwatch.config import load_config
    from fabricwatch.parsing.tables import Tables
    from fabricwatch.sources.gnmi import GnmiChannel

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
    (settings := folder / "fabricwatch.toml").write_text(
        f'[run]\nlisten = "{listen}"\nstate_dir = "{folder}/state"\nsysfs_root = "{folder}"\n'
        + "".join(
            f'[[run.switches]]\nchannel = "gnmi"\nplatform = "cumulus"\nname = "leaf{number}"\n'
            f'address = "127.0.0.1:{port}"\nplaintext = true\ninterval = {INTERVAL}\n'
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
        up = len(re.findall(r'(?m)^fabricwatch_source_up\{source="gnmi".*\} 1', metrics))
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
    parser.add_argument("--channels-only", action="store_true", help="leave out the engine")
    parser.add_argument("--drain", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.drain:
        drain(options.drain)
    (ours, theirs), samples = multiprocessing.Pipe(), multiprocessing.Value("q")
    server = multiprocessing.Process(target=serve, args=(options.switches, options.per_port, theirs, samples))
    server.start()
    try:
        with tempfile.TemporaryDirectory() as folder:
            return 0 if measure(options, Path(folder), ours.recv(), samples) else 1
    finally:
        server.kill()


if __name__ == "__main__":
    sys.exit(main())
