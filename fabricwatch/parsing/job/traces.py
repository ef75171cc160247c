"""PyTorch's profiler traces (Kineto) as timings: one for each NCCL kernel.

A trace has no sequence numbers, so ranks are joined by each kernel's position in its group. That holds only if
they recorded the same calls. So a group's id includes a checksum of its calls, and ranks that differ are never
compared.

Since late 2023 a kernel names its operation and size, and since 2024 its group. In older traces they come from
the annotation around the kernel's launch. Events are in no order, so launches are kept until the end.
"""

import math
import re
import zlib
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from fabricwatch.events import PROFILER, TRACE_CLOCK, TRACE_START_CLOCK, Event, Step, Timing, short_host
from fabricwatch.parsing.job.torch_names import POINT_TO_POINT, element_bytes, operation, recorded_bytes
from fabricwatch.parsing.job.trace_stream import About, TraceEvent, TraceStream

MAX_KERNELS = 1_000_000  # of NCCL's; as many annotations and steps are kept
MAX_LAUNCHES = 4_000_000  # of any kernel; 24 bytes each
MAX_MICROSECONDS = 1e17

_KERNELS = ("kernel", "Kernel")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "Runtime")
_ANNOTATIONS = ("user_annotation", "cpu_op", "Operator")
_DEFAULT_NAME = re.compile(r"(?:^|/)([\w.-]{1,253})_(\d{1,9})\.\d+\.pt\.trace\.json")
_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[_=-]?(\d{1,7})(?!\d)", re.IGNORECASE | re.ASCII)

_T = TypeVar("_T")
_Count = Annotated[int, Meta(ge=0, lt=2**53)]
_Rank = Annotated[int, Meta(ge=0, lt=10_000_000)]
_Name = Annotated[str, Meta(max_length=256)]


class _Call(
    Struct,
    frozen=True,
    gc=False,
    rename={
        "name": "Collective name", "elements": "In msg nelems", "group": "Process Group Name",
        "nranks": "Group size", "ranks": "Process Group Ranks", "source": "Src Rank", "target": "Dst Rank",
    },
):  # fmt: skip
    """What a kernel says about its call."""

    name: _Name = ""
    elements: _Count = 0
    dtype: _Name = ""
    group: _Name | None = None
    nranks: _Rank = 0
    ranks: str = ""
    source: int = -1
    target: int = -1


class _Launched(Struct, gc=False):
    correlation: _Count = 0


class _Inputs(Struct, rename={"shapes": "Input Dims", "types": "Input type"}):
    shapes: list[Annotated[list[_Count], Meta(max_length=32)]] = []
    types: list[_Name] = []


class _Group(Struct):
    pg_name: _Name = ""
    ranks: list[int] | str = []


class _Ranks(Struct):
    rank: _Rank | None = None
    world_size: _Rank = 0
    pg_config: list[_Group] = []


class _Kernel(Struct, gc=False):
    start: float
    duration: float
    stream: str
    correlation: int
    call: _Call


class _Place(NamedTuple):
    """This rank's place in a group. ``nranks`` is 0 if the trace does not say who else is in it."""

    name: str
    comm_rank: int
    nranks: int


@lru_cache(maxsize=4096)
def _shared(value: _T) -> _T:
    """Returns one object for all that are equal."""
    return value


def _args(raw: Raw | str, kind: type[_T]) -> _T:
    """Reads the keys that are wanted. If one is not as expected, none is trusted."""
    try:
        return msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, RecursionError):
        return kind()


def _is_time(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < MAX_MICROSECONDS


class Trace:
    """One file. Raises ValueError, with a one-line cause, if it cannot be used."""

    def __init__(self, source: str) -> None:
        self._source, self._stream = source, TraceStream()
        self._kernels: list[_Kernel] = []
        self._annotations: dict[int, list[tuple[float, float, _Call]]] = {}  # by thread
        self._steps: list[tuple[float, float, int]] = []
        self._launches = array("d")  # correlation, thread and time
        self._pid = self._annotated = 0

    def feed(self, data: bytes) -> None:
        self._take(self._stream.feed(data))

    def _take(self, events: Iterable[TraceEvent]) -> None:
        for event in events:
            if type(name := event.name) is not str:
                continue
            if name.startswith(("nccl", "ProfilerStep#")):
                if _is_time(event.ts) and _is_time(event.dur):
                    self._rare(event, name)
            elif "Launch" in name and event.cat in _LAUNCHES and len(self._launches) < 3 * MAX_LAUNCHES:
                with suppress(TypeError, OverflowError):
                    self._launches += array(
                        "d", (_args(event.args, _Launched).correlation, event.tid, event.ts)
                    )
        if len(self._kernels) > MAX_KERNELS:
            raise ValueError(f"the trace has more than the limit of {MAX_KERNELS:,} NCCL kernels")

    def _rare(self, event: TraceEvent, name: str) -> None:
        if event.cat in _KERNELS and name.startswith("nccl"):
            call = _args(event.args, _Call)
            # A kernel's own name is a last resort: several operations run as SendRecv.
            call = call if call.name else msgspec.structs.replace(call, name=f"?{name[:128]}")
            correlation = _args(event.args, _Launched).correlation
            self._kernels.append(
                _Kernel(event.ts, event.dur, _shared(str(event.tid)), correlation, _shared(call))
            )
        elif event.cat in _ANNOTATIONS and type(event.tid) is int and self._annotated < MAX_KERNELS:
            self._annotated += 1
            self._pid = event.pid if type(event.pid) is int and 0 <= event.pid < 2**32 else self._pid
            if name.startswith("nccl:"):
                found = event.ts, event.ts + event.dur, _shared(_annotated_call(name, event.args))
                self._annotations.setdefault(event.tid, []).append(found)
            elif (number := name.partition("#")[2]).isdecimal() and len(number) < 16:
                self._steps.append((event.ts, event.dur, int(number)))

    def close(self) -> list[Event]:
        """Returns the steps and the timings, in the order of their times."""
        about = self._stream.close()
        self._take(about.events)
        if not self._kernels:
            raise ValueError(
                "a profiler trace with no NCCL kernel: record CUDA activity, in a job of several GPUs"
            )
        self._kernels.sort(key=attrgetter("start"))
        self._name_by_annotations()
        base, host = about.base_ns / 1e9 if _is_time(about.base_ns / 1e3) else 0, self._host(about)
        events: list[Event] = list(self._timings(_args(about.ranks, _Ranks), base, host))
        # A timing comes first, since only that says whose file this is.
        first = min(event.time or 0 for event in events)
        events += [
            Step(
                max(first, base + start / 1e6), host, self._source, 0, PROFILER, number, None, duration / 1e6
            )
            for start, duration, number in self._steps
        ]
        events.sort(key=attrgetter("time"))
        return events

    def _host(self, about: About) -> str | None:
        named = _DEFAULT_NAME.search(self._source)
        # People choose the name's first part freely, so it is a host only beside the right pid.
        host = about.host_name or (named[1] if named and int(named[2]) == self._pid else "")
        return short_host(host[:255]) or None

    def _name_by_annotations(self) -> None:
        """Gives each kernel that does not name its call the one in which it was launched."""
        unnamed = {kernel.correlation: kernel for kernel in self._kernels if kernel.call.name[0] == "?"}
        for spans in self._annotations.values():
            spans.sort(key=lambda span: span[0])
        launches = self._launches
        for at in range(0, len(launches) if unnamed else 0, 3):
            if launches[at] and (kernel := unnamed.get(int(launches[at]))):
                spans, time = self._annotations.get(int(launches[at + 1]), []), launches[at + 2]
                place = bisect_right(spans, time, key=lambda span: span[0])
                if place and time <= spans[place - 1][1]:
                    kernel.call = spans[place - 1][2]
        self._launches, self._annotations = array("d"), {}

    def _timings(self, ranks: _Ranks, base: float, host: str | None) -> Iterator[Timing]:
        in_name = _RANK_IN_NAME.findall(self._source)
        rank = ranks.rank if ranks.rank is not None else int(in_name[-1]) if in_name else 0
        is_one_stream = len({kernel.stream for kernel in self._kernels}) == 1
        places = {
            key: _place(*key, rank, ranks, is_one_stream)
            for key in {(kernel.call, kernel.stream) for kernel in self._kernels}
        }
        checksums: dict[_Place, int] = {}
        for kernel in self._kernels:
            place, op = places[kernel.call, kernel.stream], _operation(kernel.call)
            checksums[place] = zlib.crc32(
                b"" if op in POINT_TO_POINT else op.encode(), checksums.get(place, 0)
            )
        ids = {place: f"{place.name}-{checksum:08x}" for place, checksum in checksums.items()}
        numbers: Counter[tuple[str, bool]] = Counter()
        self._kernels.reverse()
        clock = TRACE_START_CLOCK
        while self._kernels:
            call = (kernel := self._kernels.pop()).call
            place, op = places[call, kernel.stream], _operation(call)
            size = recorded_bytes(op, call.elements * (element_bytes(call.dtype) or 0), place.nranks)
            peer, counter = max(call.source, call.target), (ids[place], op in POINT_TO_POINT)
            yield Timing(
                base + (kernel.start + kernel.duration) / 1e6, host, self._source, 0, self._pid, ids[place],
                place.comm_rank, place.nranks, 0, op, numbers[counter], _shared(size), kernel.duration / 1e6,
                clock, rank, (peer if peer >= 0 else place.comm_rank) if op in POINT_TO_POINT else None, True,
            )  # fmt: skip
            numbers[counter] += 1
            clock = TRACE_CLOCK


def _operation(call: _Call) -> str:
    # PyTorch batches Sends and Recvs under the name "coalesced".
    return operation(call.name) or "SendRecv"


def _annotated_call(name: str, args: Raw) -> _Call:
    inputs = _args(args, _Inputs)
    elements = math.prod(inputs.shapes[0]) if inputs.shapes else 0
    return _Call(name[:128], elements if elements < 2**53 else 0, inputs.types[0] if inputs.types else "")


def _listed(ranks: Any) -> list[int]:
    """Reads a group's ranks. Those of a large group may be shortened, which is no valid JSON."""
    return _args(ranks, list[int]) if isinstance(ranks, str) else ranks


def _place(call: _Call, stream: str, rank: int, ranks: _Ranks, is_one_stream: bool) -> _Place:
    config = next((group for group in ranks.pg_config if group.pg_name == call.group), None)
    members = _listed(config.ranks if config else []) or _listed(call.ranks)
    if rank in members and call.nranks in (0, len(members)):
        return _Place(f"pg{call.group or ''}.{members[0]}", members.index(rank), len(members))
    # Each group has a stream of its own, so a job with one stream has only the group of all ranks.
    is_everyone = call.nranks == ranks.world_size if call.nranks else is_one_stream
    if is_everyone and rank < ranks.world_size and (call.group is not None or is_one_stream):
        return _Place(f"pg{call.group or ''}.0", rank, ranks.world_size)
    return _Place(f"rank{rank}.{call.group or stream}", 0, 0)
