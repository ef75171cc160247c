"""Looks at this node with the daemon's own readers."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from fabricwatch.daemon.liveness import LONGEST_START_UP, started_at
from fabricwatch.doctor.findings import Check, Device
from fabricwatch.doctor.versions import Version
from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Counter, Link
from fabricwatch.parsing.counter_names import PAUSE_NAMES
from fabricwatch.sources.node.nvml import GpuReader
from fabricwatch.sources.node.ras import RasClient
from fabricwatch.sources.node.sysfs import NicReader
from fabricwatch.verdict import listed

RAS_PORT = 28028
HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel gives the first one a fixed number
EXTRAS = {
    "gnmi": ("grpc", "pygnmi"), "otlp": ("grpc", "opentelemetry.proto"), "snmp": ("pysnmp", "cryptography"),
    "sonic": ("redis",), "gpu": ("pynvml",),
}  # fmt: skip


def nics(reader: NicReader) -> tuple[list[Device], list[Check]]:
    events = reader.poll(time.time())
    counters: dict[tuple[str | None, str | None], set[str]] = {}
    for event in events:
        if isinstance(event, Counter):
            counters.setdefault((event.device, event.port), set()).add(event.name)
    devices = [
        Device(
            link.device or "", link.port, link.link_layer, link.netdev, link.up,
            sorted(counters.get((link.device, link.port), ())),
        )
        for link in events
        if isinstance(link, Link)
    ]  # fmt: skip
    checks = []
    for name, what, wanted in (
        ("pause", "pause counters", [{pause} for pause in PAUSE_NAMES]),
        ("ecn", "ECN marks and packet counts", [{"ecn_marked_packets", "rx_packets"}]),
        ("credits", "transmit wait, InfiniBand's analogue of pause,", [{"transmit_wait"}]),
    ):
        able = [
            device.device
            for device in devices
            if any(names <= set(device.counters) for names in wanted)
            if name != "credits" or device.link_layer == "InfiniBand"
        ]
        if able:
            checks.append(Check(name, "ok", f"{what} on {listed(list(dict.fromkeys(able)), 8)}"))
    checks += [Check("rdma", "blind", spot) for spot in reader.blind_spots]
    stuck = [f"{c.device} {c.name}" for c in events if isinstance(c, Counter) and c.value == c.sticks_at]
    if stuck:
        checks.append(Check("rdma", "blind", f"saturated counters show no further errors: {listed(stuck)}"))
    return devices, checks


def _namespace(proc: Path, pid: int | str, kind: str) -> str | None:
    with suppress(OSError):
        return os.readlink(proc / str(pid) / "ns" / kind)
    return None


def namespaces(
    processes: Mapping[tuple[str | None, int], float], host: str, proc: Path = Path("/proc")
) -> Iterator[Check]:
    """``processes`` gives, for each host and pid in the logs, when its log was last written."""
    now, local = time.time(), {pid: at for (name, pid), at in processes.items() if name == host}
    # A process that started after its log's last line has only taken over the pid.
    alive = [
        pid for pid, at in local.items() if (started_at(pid, now, proc) or at + LONGEST_START_UP) < at + 5
    ]
    own = _namespace(proc, "self", "pid")
    where = {None: "unknown", HOST_PID_NAMESPACE: "the host's"}.get(own, "a container's")
    if alive:
        yield Check(
            "pid_namespace", "ok", f"{where}; {len(alive)} of the logs' {len(local)} processes are in view"
        )
    elif local:
        text = "none of the logs' processes is in view: the job has ended, or has another pid namespace"
        yield Check("pid_namespace", "blind", f"{where}; {text}")
    else:
        text = (
            f"the logs name no process on {host}"
            if processes
            else "only a job in the same one can be seen to be alive"
        )
        yield Check("pid_namespace", "note", f"{where}; {text}")
    own = _namespace(proc, "self", "net")
    theirs = {_namespace(proc, pid, "net") for pid in alive} - {None}
    if own and theirs == {own}:
        yield Check("net_namespace", "ok", "the same as the job's")
    elif own and theirs:
        yield Check("net_namespace", "blind", "not the job's, so its RAS port on localhost is out of reach")
    else:
        text = "RAS needs the job's, and pause counters need that of the NICs' netdevs"
        yield Check("net_namespace", "note", f"{own or 'unknown'}; {text}")


def _listens(port: int, proc: Path) -> bool:
    """From the kernel's table, without connecting."""
    for table in ("tcp", "tcp6"):
        with suppress(OSError), (proc / "net" / table).open() as rows:
            if any(f[1].endswith(f":{port:04X}") and f[3] == "0A" for f in map(str.split, rows) if f[3:]):
                return True
    return False


def ras(address: str | None, version: Version | None, proc: Path = Path("/proc")) -> Check:
    if not address:
        if _listens(RAS_PORT, proc):
            return Check(
                "ras", "note", f"something listens on its port: check with --ras localhost:{RAS_PORT}"
            )
        if version and version < (2, 24):
            return Check("ras", "blind", "needs NCCL 2.24 or later")
        return Check("ras", "note", f"not asked: while a job runs, check with --ras localhost:{RAS_PORT}")
    client = RasClient(address)
    try:
        statuses = client.poll(time.time())
    except FabricwatchError as error:
        return Check("ras", "blind", str(error))
    if statuses is None:
        why = "no job runs, its NCCL is before 2.24, RAS is off, or it has another network namespace"
        return Check("ras", "blind", f"nothing listens at {address}: {why}")
    if not statuses:
        return Check(
            "ras",
            "ok",
            f"{address} answers with no counts: before NCCL 2.28.7 it has them only where they differ",
        )
    groups = len({status.group for status in statuses})
    return Check("ras", "ok", f"{address} answers, about {groups} communicator{'s' * (groups > 1)}")


def gpus(host: str, enabled: bool) -> Check:
    try:
        reader = GpuReader(host)
    except FabricwatchError as error:
        return Check("nvml", "blind", str(error))
    try:
        count = len(reader.poll(time.time()))
    finally:
        reader.close()
    hint = "" if enabled else "; set run.nvml = true to use it"
    return Check("nvml", "ok", f"{count} GPU{'s' * (count > 1)} can be read{hint}")


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def extras(needed: set[str]) -> Iterator[Check]:
    missing = [extra for extra, modules in EXTRAS.items() if not all(map(_installed, modules))]
    if present := [extra for extra in EXTRAS if extra not in missing]:
        yield Check("extras", "ok", f"installed: {', '.join(present)}")
    if wanted := [extra for extra in missing if extra in needed]:
        yield Check(
            "extras", "blind", f"the configuration needs: pip install 'fabricwatch[{','.join(wanted)}]'"
        )
    if spare := [extra for extra in missing if extra not in needed]:
        yield Check("extras", "note", f"not installed, and not configured: {', '.join(spare)}")
