"""A live gNMI subscription to one switch. Threads fill a bounded buffer, which ``poll`` drains."""

import os
import threading
from typing import Annotated, Literal, Protocol

from msgspec import Meta, Struct

from fabricwatch.config import Switch
from fabricwatch.errors import FabricwatchError, missing_extra
from fabricwatch.events import Event
from fabricwatch.parsing.switch.gnmi_values import GnmiValues
from fabricwatch.parsing.switch.sonic_db import At
from fabricwatch.parsing.switch.sonic_pace import Pacer
from fabricwatch.parsing.tables import Tables
from fabricwatch.resources import load_rows
from fabricwatch.sources.switch.address import name_of

MAX_BUFFERED = 100_000  # events
MAX_LAG = 5  # seconds that events may wait, on top of one interval

# Shared by all channels. The GIL is not fair: dozens of streams that wait for it starve the main loop on a
# busy machine, and those that wait here do not.
_decoding = threading.Lock()


class Problem(Protocol):
    def __call__(self, reason: str, count: int = 1) -> None: ...


class SubscriptionRow(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """What a live gNMI channel asks for."""

    platforms: tuple[Literal["openconfig", "arista", "cumulus", "sonic"], ...]  # The switches that are asked.
    # The paths.
    paths: Annotated[tuple[Annotated[str, Meta(pattern=r"^/\w", max_length=2048)], ...], Meta(min_length=1)]
    target: str = ""  # gNMI's target.
    origin: str = ""  # gNMI's origin.
    on_change: bool = False  # Ask for changes, in place of samples.


class GnmiChannel:
    def __init__(self, switch: Switch, tables: Tables, problem: Problem) -> None:
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or gRPC logs each lost connection itself
        try:
            from fabricwatch.sources.switch import gnmi_stream, gnmi_wire
        except ImportError:
            raise missing_extra("gNMI", "gnmi") from None
        self.target = name_of(switch)
        self._problem, self._lock = problem, threading.Lock()
        self._buffer: list[Event] = []
        self._decoder = gnmi_wire.Decoder(GnmiValues(tables, live=True, problem=problem), problem)
        self._interval = switch.interval
        self._pacer = Pacer() if switch.platform == "sonic" else None
        self._source, self._started = f"gnmi:{self.target}", False
        try:
            gnmi_stream.credentials(switch)
        except FabricwatchError as error:
            raise FabricwatchError(f"switch {self.target}: {error}") from None
        # Switches limit their subscriptions, so paths share one wherever the protocol lets them.
        groups: dict[tuple[str, str, bool], list[str]] = {}
        shipped = load_rows("subscription", SubscriptionRow)
        for row in shipped + load_rows("subscription", SubscriptionRow, tables.user_folders):
            if switch.platform in row.platforms:
                groups.setdefault((row.target, row.origin, row.on_change), []).extend(row.paths)
        self._streams = [
            gnmi_stream.Stream(switch, gnmi_wire.Ask(tuple(dict.fromkeys(paths)), *key), self._take, problem)
            for key, paths in groups.items()
        ]

    @property
    def blind_spots(self) -> list[str]:
        """What the switch will not give, though it answers."""
        if self._streams[0].error:
            return []
        failed = [(stream.ask.paths if stream.error else stream.rejected) for stream in self._streams]
        return [f"switch {self.target} does not give {path}" for paths in failed for path in paths]

    def poll(self, now: float) -> list[Event]:
        if not self._started:
            self._started = True
            for stream in self._streams:
                stream.start()
        for stream in self._streams:
            stream.watch()
        with self._lock:
            events, self._buffer = self._buffer, []
        # The first shipped stream has the counters. The others, such as LANZ, are often not enabled.
        if not events and (error := self._streams[0].error):
            raise FabricwatchError(f"switch {self.target}: {error}")
        return events

    def close(self) -> None:
        for stream in self._streams:
            stream.close()

    def _take(self, message: bytes, arrived: float) -> bool:
        # The switch's stamp is not used: Arista's is the time of the last change, and clocks differ.
        with _decoding, self._lock:
            events = self._decoder.decode(message, At(arrived, self._source, 0, self.target))
            if events is None:
                return False
            # Counters are totals, so when the engine lags the newest are enough.
            if self._buffer and arrived - (self._buffer[0].time or 0) > self._interval + MAX_LAG:
                self._keep([e for e in self._buffer if arrived - (e.time or 0) < self._interval])
            self._buffer += self._pacer.fresh(events, arrived) if self._pacer else events
            if len(self._buffer) > MAX_BUFFERED:
                self._keep(self._buffer[-(MAX_BUFFERED * 3 // 4) :])
        return True

    def _keep(self, events: list[Event]) -> None:
        self._problem("switch_backlog", len(self._buffer) - len(events))
        self._buffer = events
