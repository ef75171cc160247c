"""The probe's file, whose layout is in ``probe/file.h``, as events.

The file may have been copied while it changed. Whatever spans several words has a check word, so a torn record is
left out and counted. Counters are one word each.
"""

import struct
from collections.abc import Iterable, Iterator
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

from fabricwatch import events as e

MAGIC, VERSION = b"\x89FWPROBE", 1
COMMUNICATORS, LINES, LINKS, CALLS, RECORDS = 256, 4096, 4096, 8192, 8192
OPERATIONS = (
    "Unknown", "AllReduce", "AllGather", "ReduceScatter", "Send", "Recv", "Broadcast", "Reduce", "AlltoAll", "Gather",
    "Scatter",
)  # fmt: skip
SKIPPED = ("communicators", "calls", "network_work", "timings", "forwarded_work")
CLOCK = "kernel_gpu"  # Inspector's name for the same stamps
AROUND = 8  # calls on each side of the one that is running, whose signatures are given
MAX_RANKS = 1 << 22
MAX_NS = 10**19  # in the year 2286

_HEADER = struct.Struct("<8s4Q24x2Q48xQ56x5Q24x256s")
_ENTRY, _LINE, _LINK = struct.Struct("<8Q"), struct.Struct("<4Q"), struct.Struct("<10Q")
_CALL = struct.Struct("<4Q32x")
_COMMUNICATORS_AT = _HEADER.size
_LINE_KEYS_AT = _COMMUNICATORS_AT + COMMUNICATORS * _ENTRY.size
_LINK_KEYS_AT = _LINE_KEYS_AT + 8 * LINES
_LINES_AT = _LINK_KEYS_AT + 8 * LINKS
_LINKS_AT = _LINES_AT + LINES * _LINE.size
CALLS_AT = _LINKS_AT + LINKS * _LINK.size
RECORDS_AT = CALLS_AT + CALLS * _CALL.size
HEADER_SIZE, RECORD_SIZE, SIZE = _HEADER.size, _ENTRY.size, RECORDS_AT + RECORDS * _ENTRY.size

_LOW, _PEER, _NUMBER, _WORD = (1 << 32) - 1, MAX_RANKS - 1, (1 << 31) - 1, (1 << 64) - 1
_MIXER = 0x9E3779B97F4A7C15


class Header(NamedTuple):
    host: str
    pid: int
    inode: int
    exited_at: float  # 0 unless it left through exit()
    active_at: float  # when it last queued a call
    finished: int  # the serial number of its latest record
    skipped: dict[str, int]


class Member(NamedTuple):
    """The process's place in one communicator."""

    comm_id: str
    rank: int
    nranks: int
    nnodes: int
    closed_at: float
    lacks_work: bool


def _seconds(ns: int) -> float:
    return ns / 1e9 if ns < MAX_NS else 0.0


def _check_of(words: Iterable[int]) -> int:
    check = 1
    for word in words:
        check = (check ^ word) * _MIXER
    return check & _WORD


def header_of(data: bytes, size: int) -> Header:
    """Reads the start of a file of that size. Raises ValueError unless it is a whole file of this version."""
    if not data.startswith(MAGIC):
        raise ValueError("not a probe file")
    if len(data) >= HEADER_SIZE and (version := _HEADER.unpack_from(data)[1]) != VERSION:
        raise ValueError(f"a probe file of version {version}, which is damaged or from a newer fabricwatch")
    if size != SIZE or len(data) < HEADER_SIZE:
        what = f"cut short, at {size:,} of" if size < SIZE else "damaged: it is longer than"
        raise ValueError(f"a probe file that is {what} its {SIZE:,} bytes")
    _, _, pid, inode, exited, _, active, finished, *skipped, name = _HEADER.unpack_from(data)
    host = name.partition(b"\0")[0].decode(errors="replace")
    if not 0 < pid <= _NUMBER or not host.isprintable() or not _seconds(active):
        raise ValueError("a probe file whose header is damaged")
    counts = {name: count for name, count in zip(SKIPPED, skipped, strict=True) if count}
    return Header(e.short_host(host), pid, inode, _seconds(exited), _seconds(active), finished, counts)


def _used(keys: bytes) -> list[tuple[int, int]]:
    """Returns the index and key of each entry of a table that has been used."""
    words = struct.unpack(f"<{len(keys) // 8}Q", keys)
    return list(zip(compress(range(len(words)), words), filter(None, words), strict=True))


def _operation(what: int) -> str:
    return OPERATIONS[what >> 32 if what >> 32 < len(OPERATIONS) else 0]


class ProbeFile:
    """Decodes one file. It remembers the parts that seldom change, since a sidecar comes back every second."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.members: dict[int, Member] = {}  # by the probe's id for the communicator
        self.damaged = 0  # communicators
        self._index = b""
        self._lines: list[tuple[int, int]] = []
        self._links: list[tuple[int, int]] = []

    def read_index(self, data: bytes) -> None:
        """Takes in the file's communicators and the keys of its tables."""
        if (index := data[_COMMUNICATORS_AT:_LINES_AT]) == self._index:
            return
        self._index, self.members, self.damaged = index, {}, 0
        for words in _ENTRY.iter_unpack(data[_COMMUNICATORS_AT:_LINE_KEYS_AT]):
            context, name, rank, nranks, nnodes, check, closed, lacks_work = words
            if context and check == _check_of(words[:5]) and rank < nranks <= MAX_RANKS >= nnodes:
                member = Member(hex(name), rank, nranks, nnodes, _seconds(closed), bool(lacks_work))
                self.members[context & _LOW] = member
            else:
                self.damaged += any(words)
        self._lines = _used(data[_LINE_KEYS_AT:_LINK_KEYS_AT])
        self._links = _used(data[_LINK_KEYS_AT:_LINES_AT])

    def timings(self, header: Header, records: bytes, first: int) -> list[e.Timing]:
        """Returns the whole records among these, from that serial number on."""
        found: list[e.Timing] = []
        source, host, pid, members = self.source, header.host, header.pid, self.members
        for words in _ENTRY.iter_unpack(records):
            serial, key, seq, what, size, duration, time, check = words
            if serial < first or check != _check_of(words[:7]) or not (member := members.get(key >> 32)):
                continue
            comm_id, rank, nranks, nnodes, _, _ = member
            is_transfer = key & _LOW
            timing = (e.P2pTiming if is_transfer else e.Timing)(
                time / 1e9, host, source, serial, pid, comm_id, rank, nranks, nnodes, _operation(what), seq, size,
                duration / 1e9, CLOCK, None, key & _PEER if is_transfer else None,
            )  # fmt: skip
            found.append(timing)
        return found

    def sample(self, header: Header, data: bytes, last_finish: float) -> e.Probe:
        """Returns where the process stands. Signatures are included if the data goes on as far as they do."""
        # What is left of a communicator says nothing once the process has gone on without it.
        comms = {
            key: e.ProbedCommunicator(*member[:4], closed=bool(member.closed_at))
            for key, member in self.members.items()
            if not 0 < member.closed_at < header.active_at
        }
        collectives = {}
        for index, key in self._lines:
            if comm := comms.get(key >> 32):
                counts = _counts(*_LINE.unpack_from(data, _LINES_AT + index * _LINE.size))
                if not key & _LOW:
                    comm.collectives, collectives[index] = counts, comm
                else:
                    (comm.sends if key >> 30 & 1 else comm.receives)[key & _PEER] = counts
        if len(data) >= RECORDS_AT:
            for comm, call in _signatures(data, collectives):
                comm.calls.append(call)
        moved = max(header.active_at, last_finish, self._add_connections(comms, data))
        skipped = header.skipped | ({"communicators": self.damaged} if self.damaged else {})
        return e.Probe(
            moved, header.host, self.source, header.finished, header.pid, header.inode, moved, list(comms.values()),
            "gone" if header.exited_at else None, skipped,
        )  # fmt: skip

    def _add_connections(self, comms: dict[int, e.ProbedCommunicator], data: bytes) -> float:
        """Returns when a chunk last left or arrived."""
        latest, unpack = 0, _LINK.unpack_from
        counted = {key: comm for key, comm in comms.items() if not self.members[key].lacks_work}
        for index, key in self._links:
            posted, ready, passed, done, size, passed_at, _, gpu, credit, wire = unpack(
                data, _LINKS_AT + index * _LINK.size
            )
            if passed_at > latest:
                latest = passed_at
            if posted and (comm := counted.get(key >> 32)):
                connection = e.Connection(
                    key & _PEER, bool(key >> 30 & 1), key >> 22 & 0xFF, bool(key >> 31 & 1), posted, ready, passed,
                    done, size, gpu / 1e9, credit / 1e9, wire / 1e9,
                )  # fmt: skip
                comm.connections.append(connection)
        return _seconds(latest)


def _counts(queued: int, started: int, finished: int, running: int) -> e.CallCounts:
    """Makes the counts agree with each other. Those of a running job were read at different moments."""
    is_running = 0 < running <= _LOW and started > 0
    return e.CallCounts(max(queued, started), started, min(finished, started - 1) if is_running else started)


def _signatures(
    data: bytes, lines: dict[int, e.ProbedCommunicator]
) -> Iterator[tuple[e.ProbedCommunicator, e.Call]]:
    """Yields the collectives around the one that is running, and the last that were queued."""
    wanted = {}
    for index, comm in lines.items():
        queued, finished = comm.collectives.queued, comm.collectives.finished
        near = range(finished - AROUND + 1, finished + AROUND + 1)
        for number in {*near, *range(queued - AROUND + 1, queued + 1)}:
            if 0 < number <= queued:
                wanted[index << 32 | number & _NUMBER] = comm, number
    calls = _CALL.iter_unpack(memoryview(data)[CALLS_AT:RECORDS_AT])
    for state, what, size, check in sorted(call for call in calls if call[0] >> 16 in wanted):
        if check == _check_of((state >> 16, what, size)):
            comm, number = wanted[state >> 16]
            words = f"{size} bytes" + (f" with root {what & _LOW}" if what & _LOW else "")
            yield comm, e.Call(number, _operation(what), words, number <= comm.collectives.finished)


def identity(head: bytes) -> tuple[str, list[str]]:
    """Returns a file's process, as host:pid, and the ids of its communicators. Raises ValueError."""
    header, file = header_of(head, SIZE if len(head) >= CALLS_AT else len(head)), ProbeFile("")
    file.read_index(head)
    return f"{header.host}:{header.pid}", [member.comm_id for member in file.members.values()]


def parse_probe_file(data: bytes, source: str) -> list[e.Event]:
    """Returns a saved file's timings, then its positions. Raises ValueError if it cannot be used."""
    header, file = header_of(data, len(data)), ProbeFile(source)
    file.read_index(data)
    timings = sorted(file.timings(header, data[RECORDS_AT:], 1), key=attrgetter("time", "line"))
    sample = file.sample(header, data, timings[-1].time or 0 if timings else 0)
    if (lost := min(header.finished, RECORDS) - len(timings)) > 0:
        sample.skipped["records"] = lost
    if sample.is_in_a_call:
        # The call was still running when the process gave up, which shows for how long it waited.
        closed = (member.closed_at for member in file.members.values())
        sample.time = max(sample.moved_at, header.exited_at, *closed)
    return [*timings, sample]
