"""This node's RDMA ports: their sysfs counters, joined with their netdevs' ethtool statistics.

Reading is not free. On mlx5 each file under ``counters/`` is a firmware command, and on a restricted
function each failure also writes a line to the kernel log. So only the files in the tables are read,
one per quantity, and a file that fails is left alone.

A file whose first read fails waits until its device reappears. One that worked before is retried every 5
minutes after three failures. New devices are found at the next poll, and new files within 10 s. A bond's
members are reported apart. A virtual function's ethtool statistics are skipped if its physical function's
netdev is visible. Under another root than /sys, a netdev is read only if its index and address match those that
this process sees.
"""

import errno
import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from fabricwatch.errors import reason
from fabricwatch.events import Event, Link
from fabricwatch.parsing.counter_names import PAUSE_NAMES, CounterNames, Meaning, raw_value
from fabricwatch.parsing.node.rdma_tool import is_up, link_speed
from fabricwatch.sources.node.ethtool import Ethtool

RESCAN_SECONDS = 10
# A file that used to work may only be out for a firmware reset, so it gets a few tries and then a rest.
TRIES = 3
REST_SECONDS = 300
GID_SLOTS = 16
LINK_REPEAT_SECONDS = 60
RATE_SECONDS = 5
# The kernel holds its one lock for all network configuration while a driver gathers its statistics.
ETHTOOL_SHARE = 0.02  # of the time, at most
LEAST_ETHTOOL_REST, LONGEST_ETHTOOL_REST = 0.5, 10

_NOT_OFFERED = "the driver or firmware offers none that can be read"
_OTHER_NAMESPACE = "this sysfs has no counter files, as a container's own has none: mount the host's /sys and give --sysfs-root"

_Value = TypeVar("_Value")
_Quantity = tuple[str, str | None, str | None]


@dataclass
class _Port:
    device: str
    number: str
    folder: str
    link_layer: str = ""
    files: list[str] = field(default_factory=list)
    netdevs: list[str] = field(default_factory=list)
    is_covered_vf: bool = False
    parent: str | None = None
    lends_functions: bool = False
    has_counters: bool = True  # any file in the folders that hold them
    failures: dict[str, int] = field(default_factory=dict)  # in a row, of the files that have worked
    resting: dict[str, float] = field(default_factory=dict)  # until when
    chosen: dict[_Quantity, str] = field(default_factory=dict)
    netdev: str | None = None  # with a bond, the one above the members
    addresses: dict[str | None, str] = field(default_factory=dict)  # by netdev; None for the port's GUID
    links: list[Link] = field(default_factory=list)  # as last told, without a time
    told_at: float = -math.inf
    speed: float | None = None
    rated_at: float = -math.inf
    failed_reads: int = 0  # in this poll
    statistics: set[str] = field(default_factory=set)  # the canonical names that ethtool last gave
    ethtool_trouble: str | None = None

    def read(self, file: str, now: float, meaning: Callable[[str], _Value | None]) -> _Value | None:
        """None if the file has no value now. Raises FileNotFoundError if it is gone."""
        if now < self.resting.get(file, -math.inf):
            return None
        try:
            # An empty file is one being rewritten, in a tree that a simulator keeps.
            value = meaning(text) if (text := _read(f"{self.folder}/{file}")) else None
        except FileNotFoundError:
            raise
        except (OSError, ValueError):
            self.failed_reads += 1
            if file not in self.failures:
                self.resting[file] = math.inf
            else:
                self.failures[file] += 1
                if self.failures[file] >= TRIES:
                    self.resting[file] = now + REST_SECONDS
            return None
        if value is not None:
            self.failures[file] = 0
        return value

    def may_use(self, raw_name: str, meaning: Meaning) -> bool:
        """A quantity keeps the name it was first read by: another's total would look like a burst."""
        return self.chosen.get(_quantity(meaning), raw_name) == raw_name


def _quantity(meaning: Meaning) -> _Quantity:
    return meaning.name, meaning.direction, meaning.priority


def _read(path: str) -> str:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, 256).decode("utf-8", "replace").strip()
    finally:
        os.close(descriptor)


def read_or_empty(path: str) -> str:
    try:
        return _read(path)
    except OSError:
        return ""


def _entries(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


class NicReader:
    """``root`` stands for /sys. ``exclude`` holds device names or shell patterns."""

    def __init__(
        self,
        root: Path,
        host: str,
        names: CounterNames,
        exclude: Sequence[str] = (),
        *,
        ethtool: Callable[[str], Mapping[str, int]] | None = None,
        devices: Path | None = None,
    ) -> None:
        self.ports = self.failed_reads = 0  # of the last poll
        self.blind_spots: list[str] = []
        self._root = root
        self._host = host
        self._names = names
        self._exclude = exclude
        self._ethtool = ethtool or Ethtool(root, names.ethtool)
        self._preference = {name: place for place, name in enumerate(names.ethtool)}
        self._devices = str(devices or root / "class/infiniband")
        self._inodes: dict[str, int] = {}
        self._ports: list[_Port] = []
        self._scanned_at = self._ethtool_at = -math.inf
        self._ethtool_took: deque[float] = deque([0.0], maxlen=3)

    def poll(self, now: float) -> list[Event]:
        absence = self._discover(now)
        events: list[Event] = []
        gaps: dict[tuple[str, str], list[str]] = {}
        # The quickest of a few reads, since any one may have waited for this process's other threads.
        rest, took = min(min(self._ethtool_took) / ETHTOOL_SHARE, LONGEST_ETHTOOL_REST), 0.0
        is_due = not 0 <= now - self._ethtool_at < rest or rest < LEAST_ETHTOOL_REST
        for port in self._ports:
            port.failed_reads = 0
            events += self._links(port, now)
            if is_due:
                began, port.statistics = time.monotonic(), set()
                port.ethtool_trouble = self._read_ethtool(port, now, events, port.statistics)
                took += time.monotonic() - began
            seen = set(port.statistics)
            self._read_files(port, now, events, seen)
            for gap in _gaps(port, seen):
                gaps.setdefault(gap, []).append(port.device)
        if is_due:
            self._ethtool_at = now
            self._ethtool_took.append(took)
        self.ports, self.failed_reads = len(self._ports), sum(port.failed_reads for port in self._ports)
        self.blind_spots = [
            f"no {what} on {', '.join(dict.fromkeys(devices))}: {why}"
            for (what, why), devices in gaps.items()
        ]
        if not self._ports:
            self.blind_spots.append(f"no NIC counters: {absence}")
        return events

    def _discover(self, now: float) -> str:
        """Brings the ports up to date. Returns what to say if there are none."""
        absence = f"no RDMA device in {self._devices}"
        try:
            with os.scandir(self._devices) as entries:
                found = {entry.name: entry.inode() for entry in entries}
        except OSError as error:
            found = {}
            if error.errno != errno.ENOENT:
                absence = f"cannot list {self._devices}: {reason(error)}"
        inodes = {d: inode for d, inode in found.items() if not any(fnmatchcase(d, p) for p in self._exclude)}
        if found and not inodes:
            absence = "every RDMA device is excluded"
        if inodes != self._inodes or not self._ports or not 0 <= now - self._scanned_at < RESCAN_SECONDS:
            # A new inode under an old name is a reloaded driver, whose files deserve a new try.
            kept = {p.folder: p for p in self._ports if inodes.get(p.device) == self._inodes[p.device]}
            self._ports = []
            for device in sorted(inodes):
                for number in _entries(f"{self._devices}/{device}/ports"):
                    folder = f"{self._devices}/{device}/ports/{number}"
                    self._ports.append(port := kept.get(folder) or _Port(device, number, folder))
                    self._scan(port)
            self._join_functions()
            self._inodes, self._scanned_at = inodes, now
        return absence

    def _join_functions(self) -> None:
        """Finds each SR-IOV function's physical port, which counts the link's errors and none of its traffic."""
        by_netdev = {netdev: port.device for port in self._ports for netdev in port.netdevs}
        for port in self._ports:
            physical = f"{self._devices}/{port.device}/device/physfn"
            names = [*_entries(f"{physical}/infiniband"), *map(by_netdev.get, _entries(f"{physical}/net"))]
            port.parent = next(filter(None, names), None)
        for port in self._ports:
            enabled = read_or_empty(f"{self._devices}/{port.device}/device/sriov_numvfs")
            in_view = {other.device for other in self._ports if other.parent == port.device}
            port.lends_functions = enabled.isdecimal() and int(enabled) > len(in_view)

    def _scan(self, port: _Port) -> None:
        folders = {file.partition("/")[0] for file in self._names.sysfs}
        present = {f"{folder}/{name}" for folder in folders for name in _entries(f"{port.folder}/{folder}")}
        port.files = [file for file in self._names.sysfs if file in present]
        port.has_counters = bool(present)
        port.link_layer = read_or_empty(f"{port.folder}/link_layer")
        # A virtual function has no pause counters, or repeats those of its physical port.
        port.is_covered_vf = bool(_entries(f"{self._devices}/{port.device}/device/physfn/net"))
        has_netdev = port.link_layer in ("Ethernet", "") and not port.is_covered_vf
        netdev = self._netdev(port) if has_netdev else None
        port.netdevs = list(dict.fromkeys(self._physical(netdev))) if netdev else []
        port.netdev = port.netdevs[0] if len(port.netdevs) == 1 else netdev
        # A bond gives all its members one address, and LLDP tells them apart by their own.
        net = f"{self._root}/class/net"
        port.addresses = {
            name: read_or_empty(f"{net}/{name}/bonding_slave/perm_hwaddr")
            or read_or_empty(f"{net}/{name}/address")
            for name in port.netdevs
        }
        if port.link_layer == "InfiniBand":
            gid = read_or_empty(f"{port.folder}/gids/0").replace(":", "")
            if re.fullmatch("[0-9a-f]{32}", gid) and int(gid[16:], 16):
                port.addresses[None] = f"0x{gid[16:]}"

    def _links(self, port: _Port, now: float) -> list[Link]:
        """The port, and each member if it is a bond: at first, on any change, and now and then."""
        up = None
        with suppress(FileNotFoundError):
            up = port.read("state", now, is_up)
        rows = [(port.number, port.netdev, up)]
        for member in port.netdevs if len(port.netdevs) > 1 else ():
            state = read_or_empty(f"{self._root}/class/net/{member}/operstate")
            rows.append((member, member, {"up": True, "down": False, "lowerlayerdown": False}.get(state)))
        links = [
            Link(
                None, self._host, "sysfs", 0, port.device, port=number, up=up, netdev=netdev,
                address=port.addresses.get(netdev) or None, link_layer=port.link_layer or None,
                parent=port.parent, lends_functions=port.lends_functions or None,
            )
            for number, netdev, up in rows
        ]  # fmt: skip
        # The rate seldom changes, so it is not read in every poll.
        is_due = not 0 <= now - port.rated_at < RATE_SECONDS or not port.links or port.links[0].up != up
        if is_due:
            port.speed, port.rated_at = link_speed(read_or_empty(f"{port.folder}/rate")), now
        links[0].speed = port.speed if up else None
        if links == port.links and 0 <= now - port.told_at < LINK_REPEAT_SECONDS:
            return []
        port.links, port.told_at = links, now
        return [replace(link, time=now) for link in links]

    def _netdev(self, port: _Port) -> str | None:
        for slot in range(GID_SLOTS):
            if netdev := read_or_empty(f"{port.folder}/gid_attrs/ndevs/{slot}"):
                return netdev
        # A port that is down has no GIDs.
        folder = f"{self._devices}/{port.device}/device/net"
        netdevs = _entries(folder)
        if len(_entries(f"{self._devices}/{port.device}/ports")) > 1 and port.number.isdecimal():
            index = str(int(port.number) - 1)
            netdevs = [name for name in netdevs if read_or_empty(f"{folder}/{name}/dev_port") == index]
        return netdevs[0] if len(netdevs) == 1 else None

    def _physical(self, netdev: str, depth: int = 0) -> list[str]:
        """The interfaces beneath a VLAN or a bond, which are the ones that count pauses."""
        entries = _entries(f"{self._root}/class/net/{netdev}") if depth < 4 else []
        lower = [name.removeprefix("lower_") for name in entries if name.startswith("lower_")]
        return [found for name in lower for found in self._physical(name, depth + 1)] or [netdev]

    def _read_ethtool(self, port: _Port, now: float, events: list[Event], seen: set[str]) -> str | None:
        """Returns why the statistics could not be read, if they could not."""
        trouble = None if port.netdevs else "the netdev is unknown, or in another network namespace"
        for netdev in port.netdevs:
            try:
                statistics = self._ethtool(netdev)
            except OSError as error:
                trouble = f"ethtool statistics cannot be read ({reason(error)})"
                if error.errno == errno.ENODEV:
                    trouble = "the netdev is not in this network namespace"
                # A netdev that is out of reach, or has no statistics, is a blind spot and no loss.
                port.failed_reads += error.errno not in (errno.ENODEV, errno.EOPNOTSUPP)
                continue
            # A bond's members stay apart: the sum of their paused times could exceed the time passed.
            number = port.number if len(port.netdevs) == 1 else netdev
            for name in sorted(statistics.keys() & self._preference, key=self._preference.__getitem__):
                meaning = self._names.ethtool[name]
                if port.may_use(name, meaning) and (raw := raw_value(statistics[name])) is not None:
                    port.chosen[_quantity(meaning)] = name
                    seen.add(meaning.name)
                    events.append(self._event(meaning, raw, port.device, number, now, "ethtool"))
        return trouble

    def _read_files(self, port: _Port, now: float, events: list[Event], seen: set[str]) -> None:
        for file in port.files:
            meaning = self._names.sysfs[file]
            try:
                raw = port.read(file, now, raw_value) if port.may_use(file, meaning) else None
            except FileNotFoundError:
                self._scanned_at = -math.inf
                continue
            if raw is not None:
                port.chosen[_quantity(meaning)] = file
                seen.add(meaning.name)
                events.append(self._event(meaning, raw, port.device, port.number, now, "sysfs"))

    def _event(self, meaning: Meaning, raw: float, device: str, port: str, now: float, source: str) -> Event:
        return meaning.event(raw, {"device": device, "port": port}, time=now, host=self._host, source=source)


def _gaps(port: _Port, seen: set[str]) -> list[tuple[str, str]]:
    """What this port does not show, and why."""
    gaps, absent = [], _NOT_OFFERED if port.has_counters else _OTHER_NAMESPACE
    if port.link_layer not in ("Ethernet", ""):
        what = "pause counters" if "ecn_marked_packets" in seen else "pause or ECN counters"
        kind = "InfiniBand" if port.link_layer == "InfiniBand" else "not Ethernet"
        gaps.append((what, f"the link is {kind}"))
    else:
        if seen.isdisjoint(PAUSE_NAMES) and not port.is_covered_vf:
            gaps.append(
                ("pause counters", port.ethtool_trouble or "PFC is off, or the driver's names are not known")
            )
        if "ecn_marked_packets" not in seen:
            gaps.append(("ECN counters", absent))
    if "rx_packets" not in seen:
        gaps.append(("RDMA packet counts", absent))
    return gaps
