"""A worker for each configured source of counters. Those that need an extra are imported on demand."""

import time
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from fabricwatch.config import RunConfig, Switch
from fabricwatch.daemon.kernel import KernelWorker
from fabricwatch.daemon.workers import Poller, Shared
from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Event
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.node.sysfs import NicReader

DRAIN_INTERVAL = 1  # for channels that are pushed to, and keep what arrives until they are polled
GPU_INTERVAL = 5
QUICK = 1  # seconds; an exporter that takes longer rests for a multiple of its time
REST, LONGEST_REST = 4, 60
STAGGER = 0.5  # the most seconds between two switches' starts
SENDER_SILENT_AFTER = 180  # three of OpenTelemetry's default export intervals

_CHANNELS = {"gnmi": "GnmiChannel", "sonic": "SonicChannel", "snmp": "SnmpChannel"}


def _source(module: str, name: str) -> Any:
    return getattr(import_module(f"fabricwatch.sources.{module}"), name)


class _NicWorker(Poller):
    def __init__(self, run: RunConfig, host: str, tables: Tables, shared: Shared) -> None:
        if run.sysfs_root != Path("/sys") and not run.sysfs_root.is_dir():
            raise FabricwatchError(f"--sysfs-root: {run.sysfs_root} is not a folder")
        self._nics = NicReader(run.sysfs_root, host, tables.counters, run.exclude_devices)
        self._had_ports = False
        super().__init__("sysfs", "", self._read_nics, run.counter_interval, shared)

    def _read_nics(self, now: float) -> list[Event]:
        events = self._nics.poll(now)
        self._shared.problems.problem("counter_unreadable", self._nics.failed_reads)
        return events

    def caught_up(self, began: float) -> None:
        super().caught_up(began)
        self._had_ports |= bool(self._nics.ports)

    def blind_spots(self) -> Iterator[str]:
        yield from super().blind_spots()
        yield from self._nics.blind_spots

    def health(self) -> Iterator[tuple[str, str, bool]]:
        if self._had_ports or self._nics.ports or self.trouble:
            yield self.kind, self.target, bool(self._nics.ports) and not self.trouble


class _GnmiWorker(Poller):
    """The channel reconnects by itself, so it is drained at one pace whatever its health."""

    def __init__(self, switch: Switch, channel: Any, shared: Shared) -> None:
        super().__init__(
            "gnmi", switch.name or channel.target, channel.poll, DRAIN_INTERVAL, shared,
            close=channel.close, deadline=switch.deadline,
        )  # fmt: skip
        self._channel = channel

    def blind_spots(self) -> Iterator[str]:
        yield from super().blind_spots()
        yield from self._channel.blind_spots


class _OtlpWorker(Poller):
    """Senders come and go by themselves, so each has a health series of its own."""

    def __init__(self, receiver: Any, address: str, shared: Shared) -> None:
        super().__init__("otlp", address, receiver.poll, DRAIN_INTERVAL, shared, close=receiver.close)
        self._last_heard: Callable[[], Mapping[str, float]] = receiver.last_heard

    def _senders(self) -> dict[str, bool]:
        return {name: time.time() - at < SENDER_SILENT_AFTER for name, at in self._last_heard().items()}

    def blind_spots(self) -> Iterator[str]:
        yield from super().blind_spots()
        senders = self._senders()
        if not senders:
            yield f"nothing has been sent to the OTLP receiver at {self.target} yet"
        yield from (f"OTLP sender {name} has gone silent" for name, up in senders.items() if not up)

    def health(self) -> Iterator[tuple[str, str, bool]]:
        yield from super().health()
        yield from (("otlp_sender", name, up) for name, up in self._senders().items())


class _ScrapeWorker(Poller):
    def __init__(
        self, url: str, interval: float, deadline: float | None, host: str, tables: Tables, shared: Shared
    ) -> None:
        from fabricwatch.sources.node.scrape import LONG_DEADLINE, Scraper

        self._scraper = Scraper(url, tables.counters, host, deadline=deadline)
        super().__init__(
            "scrape", self._scraper.target, self._scrape, interval, shared, deadline=deadline or LONG_DEADLINE
        )

    def _scrape(self, now: float) -> list[Event]:
        before = self._scraper.bad_lines
        try:
            return self._scraper.poll(now)
        finally:
            self._shared.problems.problem("bad_line", self._scraper.bad_lines - before)

    def pause(self, took: float) -> float:
        # An exporter may sweep the whole fabric for each request, so a slow one is left in peace most of the time.
        return max(super().pause(took), min(REST * took, LONGEST_REST) if took > QUICK else 0)


def _switch(switch: Switch, tables: Tables, shared: Shared) -> Poller:
    channel = _source(f"switch.{switch.channel}", _CHANNELS[switch.channel])(
        switch, tables, shared.problems.problem
    )
    if switch.channel == "gnmi":
        return _GnmiWorker(switch, channel, shared)
    return Poller(
        switch.channel, switch.name or channel.target, channel.poll, switch.interval, shared,
        close=channel.close, deadline=switch.deadline, back_off=True,
    )  # fmt: skip


def counter_workers(run: RunConfig, host: str, tables: Tables, shared: Shared) -> Iterator[Poller]:
    yield _NicWorker(run, host, tables, shared)
    for url in dict.fromkeys(run.scrape):
        yield _ScrapeWorker(url, run.counter_interval, None, host, tables, shared)
    for exporter in run.exporters:
        yield _ScrapeWorker(exporter.url, exporter.interval, exporter.deadline, host, tables, shared)
    if run.kernel_log:
        yield KernelWorker(run.kernel_log, host, tables, shared)
    for number, switch in enumerate(run.switches):
        worker = _switch(switch, tables, shared)
        # Switches that start together go on sampling together, and their threads then fight for the GIL.
        worker.delay = number * min(switch.interval / len(run.switches), STAGGER)
        yield worker
    if run.otlp:
        receiver = _source("switch.otlp", "OtlpReceiver")(run.otlp, tables, shared.problems.problem)
        yield _OtlpWorker(receiver, run.otlp.listen, shared)
    if run.nvml:
        gpus = _source("node.nvml", "GpuReader")(host)
        yield Poller("nvml", "", gpus.poll, GPU_INTERVAL, shared, close=gpus.close, back_off=True)
