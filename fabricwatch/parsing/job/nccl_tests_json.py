"""The file that nccl-tests writes with ``-J``, as the events of its text table.

Its ``env`` is the whole environment of the process, secrets included. It is never decoded, and the text
of a damaged file is neither quoted nor left for the parsers of messages.
"""

import re
from typing import Annotated

import msgspec

from fabricwatch.events import Benchmark, Event, Fault, JobEnd, Loss, Setup, short_host
from fabricwatch.parsing.job.nccl_tests import OPERATIONS

DAMAGED = "nccl-tests JSON is cut short or damaged"

_MARK = re.compile(r'"(?:env|args)"\s*:\s*\[')
_PROGRAM = re.compile(r"(\w+?)_perf(?:_mpi)?")
_Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]
_Measure = Annotated[float, msgspec.Meta(ge=0, le=1e15)] | str | None  # NaN is written as a string


class _Device(msgspec.Struct):
    rank: _Count
    hostname: str
    pid: int | None = None


class _Config(msgspec.Struct):
    devices: list[_Device] = []


class _Half(msgspec.Struct):
    time: _Measure = None
    cpu_time: _Measure = None
    bus_bw: _Measure = None
    nwrong: _Measure = None

    def results(self) -> tuple[float | None, int | None]:
        time = self.cpu_time if self.time is None else self.time
        return (
            time / 1e6 if isinstance(time, float) else None,
            round(self.bus_bw * 1e9) if isinstance(self.bus_bw, float) else None,
        )


class _Row(msgspec.Struct):
    size: _Count
    count: _Count
    type: str
    out_of_place: _Half | None = None
    in_place: _Half | None = None


class _OutOfBounds(msgspec.Struct):
    count: _Measure = None


class _Run(msgspec.Struct):
    args: list[str] = []
    config: _Config = msgspec.field(default_factory=_Config)
    results: list[_Row] = []
    out_of_bounds: _OutOfBounds | None = None
    average_bus_bandwidth: dict[str, object] | None = None
    average_bus_bandwidith: dict[str, object] | None = None  # as spelt before 2.17.9


_decode = msgspec.json.Decoder(_Run).decode


def parse_sweep(text: str, source: str, line: int) -> list[Event] | None:
    """None for any other document."""
    if ('"nccl_version"' not in text and '"out_of_place"' not in text) or not _MARK.search(text):
        return None
    try:
        run = _decode(text)
    except (msgspec.DecodeError, RecursionError):
        return [Loss(None, None, source, line, "unreadable", DAMAGED)]
    program = _PROGRAM.fullmatch(run.args[0].rpartition("/")[2][:64]) if run.args else None
    op = OPERATIONS.get(program[1]) if program else None
    devices = sorted(run.config.devices, key=lambda device: device.rank)
    events: list[Event] = [
        Setup(None, short_host(device.hostname.strip()), source, line, device.pid, "rank", str(device.rank))
        for device in devices
    ]
    for row in run.results:
        event = Benchmark(None, None, source, line, row.size, row.count, row.type.strip(), op)
        event.nranks = len(devices) or None
        halves = [half for half in (row.out_of_place, row.in_place) if half]
        if halves:
            event.duration, event.bus_bandwidth = halves[0].results()
        if halves[1:]:
            event.in_place_duration, event.in_place_bus_bandwidth = halves[1].results()
        if wrong := [int(half.nwrong) for half in halves if isinstance(half.nwrong, float)]:
            event.wrong = sum(wrong)
        events.append(event)
    if run.out_of_bounds and isinstance(count := run.out_of_bounds.count, float) and count:
        text = f"# Out of bounds values : {count:.0f} FAILED"
        events.append(Fault(None, None, source, line, "wrong_values", text))
    if run.average_bus_bandwidth is not None or run.average_bus_bandwidith is not None:
        events.append(JobEnd(None, None, source, line, "completed", "# Avg bus bandwidth"))
    return events
