"""PyTorch's Flight Recorder dumps, as pickle or JSON: how far one rank had come in each of its groups.

A dump is the tail of a ring that all groups share, and is often filtered down to unfinished work. So a
group without entries has an unknown count, not zero. ``pg_status`` cannot fill that gap: it is keyed by a
process-local id, and holds whichever of the collective and Send/Recv counters moved last.
"""

import math
import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from fabricwatch.events import DUMP_CLOCK, Call, GroupStatus, Timing
from fabricwatch.parsing.job import plain_pickle
from fabricwatch.parsing.job.torch_names import element_bytes, operation, recorded_bytes
from fabricwatch.parsing.lines.json_text import TOO_DEEP, decoded_size, lone_document, title_length
from fabricwatch.text import as_utf8

MAX_DUMP_BYTES = 32 << 20  # PyTorch's default of 2,000 entries takes about 1 MiB
MAX_TITLE = 256
MAX_GROUPS = 4096
UNFINISHED_CALLS = 64
FINISHED_CALLS = 16
LONGEST_MS = 1e10

_DEFAULT_GROUP = "0"
_PICKLE_HEADERS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_OWN_KEY = rb"pg_config|pg_status|nccl_comm_state|comm_lib_version"
_PICKLED_KEY = re.compile(rb"%b|entries|profiling_name|seq_id|frames" % _OWN_KEY)
_OPENING = re.compile(rb'\s*\{\s*"(?:%b|entries|version|nccl_version)"\s*:' % _OWN_KEY)
_ENTRIES = re.compile(rb'\s*\{.*?"entries"\s*:\s*\[', re.DOTALL)
_HALLMARK = re.compile(rb'"(?:%b|collective_seq_id|profiling_name|process_group)"\s*:' % _OWN_KEY)
_NO_ENTRIES = re.compile(rb'\s*\{(?:\s*(?:"version"\s*:\s*"[\d.]+"|"entries"\s*:\s*\[\s*\])\s*[,}]){2}\s*$')
_SECOND_OBJECT = re.compile(rb"\}\s*\n\{")

_RANK_TOKEN = re.compile(r"(?<![a-z])(?<!local[_-])(?<!node[_-])rank[_=-]?(\d{1,7})(?!\d)", re.I | re.A)
_TRAILING_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,7}$")
_PEER = re.compile(r"(?:->|<-)(\d{1,7})$")
_EXTENSIONS = re.compile(r"(?:\.[a-z]+|\.bz2|\.lz4)+$", re.I)

# Only in these must every rank pass the same number of elements.
_SAME_SIZE = re.compile(r"_?(?:all_?reduce|broadcast|reduce|(?:all_?gather|reduce_scatter)(?:_base)?)")

_T = TypeVar("_T")
_Name = Annotated[str, Meta(max_length=1024)]
_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Label = Annotated[list[_Name], Meta(min_length=2, max_length=2)]
_Shapes = Annotated[list[Annotated[list[_Count], Meta(max_length=32)]], Meta(max_length=8)]

_Types = Annotated[list[_Name], Meta(max_length=8)]


class _Entry(Struct):
    profiling_name: _Name
    record_id: _Count | None = None
    pg_id: _Count | None = None
    # A name, or a name and a description. _label checks it: msgspec 0.23 crashes on that union.
    process_group: Any = None
    collective_seq_id: _Count | None = None
    p2p_seq_id: _Count = 0
    is_p2p: bool = False
    state: _Name = ""
    retired: bool = False
    time_created_ns: _Count = 0
    # The layout before torch 2.4.
    seq_id: _Count | None = None
    time_created_us: _Count = 0
    # Checked only where used: a pickle can share one huge list among all its entries.
    input_sizes: Any = ()
    input_dtypes: Any = ()
    frames: Any = ()
    # With TORCH_NCCL_ENABLE_TIMING.
    duration_ms: Any = None
    time_discovered_completed_ns: _Count | None = None


class _Config(Struct):
    desc: _Name = ""
    ranks: Any = "[]"


class _Dump(Struct):
    entries: list[Any] = []
    pg_config: dict[_Name, Any] = {}
    pg_status: dict[Any, Any] | None = None


class _Place(NamedTuple):
    """A rank's place in a group."""

    description: str = ""
    group_rank: int | None = None
    nranks: int | None = None


class _Work(Struct):
    entry: _Entry
    seq: int
    op: str
    p2p: bool
    done: bool


def looks_like_dump(head: bytes) -> bool:
    """Whether a file that starts with these bytes (4 KiB is enough) is for ``parse_dump``."""
    if head.startswith(_PICKLE_HEADERS):
        return bool(_PICKLED_KEY.search(head))  # checkpoints are pickles too
    if b"{" not in head:
        return False  # as most logs are, and the search for a title is slow
    head = as_utf8(head)
    title = title_length(head)
    if title > MAX_TITLE or b" NCCL " in head[:title]:
        return False  # a log, whose lines would be lost
    head = head[title:]
    if not (_OPENING.match(head) or _ENTRIES.match(head)) or _SECOND_OBJECT.search(head):
        return False
    return bool(_HALLMARK.search(head) or _NO_ENTRIES.match(head))


def parse_dump(data: bytes, source: str, with_timings: bool = False) -> list[Timing | GroupStatus]:
    """Returns a status for each group of the rank that the path ``source`` names, and never none.

    ``with_timings`` puts a timing before them for each call that has a duration.

    Raises ValueError, with a one-line cause, for anything but a whole dump within the limits.
    """
    dump = _decode(data)
    entries = _each(dump.entries, _Entry)
    rank = _rank(source)
    groups = _by_group(entries, rank)
    if max(len(groups), len(dump.pg_config)) > MAX_GROUPS:
        raise ValueError(f"the dump has more than {MAX_GROUPS} groups")
    places = _places(dump.pg_config, rank, groups)
    newest = max((e.time_created_ns or e.time_created_us * 1000 for e in entries), default=0)
    whole = _is_whole_history(dump, entries, groups)
    timings = [
        timing
        for name, group in (groups.items() if with_timings else ())
        for timing in _timings(name, group, places.get(name, _Place()), rank, source)
    ]
    return [*sorted(timings, key=lambda timing: timing.time or 0)] + [
        _status(name, groups.get(name, []), places.get(name, _Place()), whole, rank, source, newest)
        for name in [*(places | groups)] or [_DEFAULT_GROUP]
    ]


def _decode(data: bytes) -> _Dump:
    if len(data) > MAX_DUMP_BYTES:
        raise ValueError(f"the dump is larger than the limit of {MAX_DUMP_BYTES >> 20} MiB")
    document = plain_pickle.load(data) if data.startswith(_PICKLE_HEADERS) else _json(lone_document(data))
    if isinstance(document, list):  # torch 2.2 writes the bare entries
        document = {"entries": document}
    if not isinstance(document, dict) or not ("entries" in document or "pg_config" in document):
        raise ValueError("not a Flight Recorder dump")
    return _typed(document, _Dump)


def _json(data: bytes) -> object:
    if decoded_size(data) > plain_pickle.MAX_MEMORY:
        raise ValueError(f"the dump expands past the limit of {plain_pickle.MAX_MEMORY >> 20} MiB")
    try:
        return msgspec.json.decode(data)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        cut = "truncated" in str(error)
        raise ValueError("the dump is cut short" if cut else "neither a pickle nor valid JSON") from None


def _typed(value: object, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"not a Flight Recorder dump: {error}") from None


def _each(values: Collection[object], kind: type[_T]) -> list[_T]:
    # Two bytes of pickle repeat a record of any size.
    if len(set(map(id, values))) < len(values):
        raise ValueError("not a Flight Recorder dump: it repeats a record")
    return [_typed(value, kind) for value in values]


def _rank(source: str) -> int:
    path = PurePosixPath(source)
    folder = path.parent.name
    found = (
        _RANK_TOKEN.findall(path.name)
        or _TRAILING_NUMBER.findall(_EXTENSIONS.sub("", path.name))
        or _RANK_TOKEN.findall(folder)
        or re.findall(r"^[0-9]{1,7}$", folder)
    )
    if not found:
        raise ValueError("a dump does not hold its rank: end the file's name with it, as in trace_rank_3")
    return int(found[-1])


def _by_group(entries: list[_Entry], rank: int) -> dict[str, list[_Work]]:
    groups: dict[str, list[_Work]] = {}
    for entry in entries:
        seq = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id
        if seq is None:
            raise ValueError("not a Flight Recorder dump: an entry has no sequence number")
        backend, _, op = entry.profiling_name.rpartition(":")
        # NCCL retires work that timed out, too. Gloo sets no state, so retirement is all it tells.
        done = entry.state == "completed" or (entry.retired and backend != "nccl")
        group = groups.setdefault(_group_name(entry, rank), [])
        if group and entry.pg_id != group[-1].entry.pg_id and seq < group[-1].seq:
            group.clear()  # destroyed and made again under the same name
        group.append(_Work(entry, seq, op, entry.is_p2p or op.startswith(("send", "recv")), done))
    for group in groups.values():
        _settle_batches(group)
    return groups


def _label(entry: _Entry) -> list[str]:
    """The group's name and description."""
    label = "" if entry.process_group is None else entry.process_group
    return _typed([label, ""] if isinstance(label, str) else label, _Label)


def _group_name(entry: _Entry, rank: int) -> str:
    if name := _label(entry)[0]:
        return name
    # Past the default group, one local id means different groups on different ranks: keep them apart.
    return f"{entry.pg_id}@rank{rank}" if entry.pg_id else _DEFAULT_GROUP


def _settle_batches(group: list[_Work]) -> None:
    """The members of a coalesced batch stay "scheduled" for ever. The entry that closes it has the state."""
    closing = None
    for work in reversed(group):
        if work.op == "coalesced":
            closing = work
        elif closing and (work.seq, work.entry.p2p_seq_id) == (closing.seq, closing.entry.p2p_seq_id):
            work.done = work.done or closing.done
            closing.p2p = closing.p2p or work.p2p
        else:
            closing = None


def _places(pg_config: dict[str, Any], rank: int, groups: dict[str, list[_Work]]) -> dict[str, _Place]:
    places = {}
    seen: dict[int, tuple[int | None, int]] = {}  # groups may share one long list of ranks
    for name, config in zip(pg_config, _each(pg_config.values(), _Config), strict=True):
        if id(config.ranks) not in seen:
            ranks = _ranks(config.ranks)
            seen[id(config.ranks)] = (ranks.index(rank) if rank in ranks else None, len(ranks))
        group_rank, nranks = seen[id(config.ranks)]
        if not name:
            # Gloo files every group under "", the last over the others, so it fits a lone group only.
            name = next(iter(groups), _DEFAULT_GROUP)
            if len(groups) > 1 or name in pg_config or (name == _DEFAULT_GROUP and group_rank != rank):
                continue
        if group_rank is not None or not nranks or name in groups:
            places[name] = _Place(config.desc, group_rank, nranks or None)
    return places


def _ranks(value: object) -> list[int]:
    if not isinstance(value, str):
        return _typed(value, list[int])
    try:
        return msgspec.json.decode(value or "[]", type=list[int])
    except msgspec.DecodeError:
        raise ValueError("not a Flight Recorder dump: a group's ranks are not a list of numbers") from None


def _is_whole_history(dump: _Dump, entries: list[_Entry], groups: dict[str, list[_Work]]) -> bool:
    """Whether the dump holds all that the rank ever queued: not wrapped, filtered, reset or switched off."""
    if any(entry.record_id != index for index, entry in enumerate(entries)):
        return False
    if any(group[0].seq > 1 for group in groups.values()):
        return False
    if dump.pg_status is None:
        # The filter drops completed entries, so one of them shows that it was off.
        return any(entry.state == "completed" for entry in entries)
    # A group enters pg_status with its first entry, and pg_config is filled only while recording.
    recorded = {str(entry.pg_id) for entry in entries}
    return bool(entries or dump.pg_config) and recorded.issuperset(map(str, dump.pg_status))


def _status(
    name: str, group: list[_Work], place: _Place, whole: bool, rank: int, source: str, newest_ns: int
) -> GroupStatus:
    # The entries of a batch share a number; the closing one stands for them all.
    collectives = sorted({work.seq: work for work in group if not work.p2p}.items())
    waiting = [work for _, work in collectives if not work.done]
    finished = [work for _, work in collectives if work.done]
    unfinished = [work for work in group if not work.done]
    enqueued = collectives[-1][0] if collectives else 0 if whole else None
    completed = max(waiting[0].seq - 1, 0) if waiting else enqueued
    kept = sorted(finished[-FINISHED_CALLS:] + waiting[:UNFINISHED_CALLS], key=lambda work: work.seq)

    description = place.description or (_label(group[0].entry)[1] if group else "")
    text = f"group {name} ({description}): " if description not in ("", "undefined") else f"group {name}: "
    text += "no collectives in the dump" if enqueued is None else f"queued {enqueued}, finished {completed}"
    if unfinished:
        text += f", oldest unfinished {unfinished[0].op}{_call_site(unfinished[0].entry.frames)}"
    return GroupStatus(
        time=newest_ns / 1e9 or None,
        host=None,
        source=source,
        line=0,
        origin="dump",
        rank=rank,
        group=name,
        group_rank=place.group_rank,
        nranks=place.nranks,
        enqueued=enqueued,
        completed=completed,
        unfinished=len(unfinished),
        calls=[Call(work.seq, work.op, _size(work), work.done) for work in kept],
        text=" ".join(text.split()),
    )


def _timings(name: str, group: list[_Work], place: _Place, rank: int, source: str) -> Iterator[Timing]:
    nranks = 0 if place.group_rank is None else place.nranks or 0
    comm = f"pg{name[:64]}" if nranks else f"rank{rank}.{name[:64]}"
    for before, work in zip([*group[:1], *group], group, strict=False):
        entry, milliseconds = work.entry, work.entry.duration_ms
        if (
            not isinstance(milliseconds, int | float)
            or not 0 < milliseconds < LONGEST_MS
            or not entry.time_created_ns
        ):
            continue
        # The entry that closes a batch has its time, and its members have its operation.
        if not (op := operation(work.op) or ("SendRecv" if work.p2p else operation(before.op))):
            continue
        ended = entry.time_discovered_completed_ns or entry.time_created_ns + milliseconds * 1e6
        peer = int(found[1]) if (found := _PEER.search(work.op)) else place.group_rank or 0
        yield Timing(
            ended / 1e9, None, source, 0, 0, comm, place.group_rank or 0 if nranks else 0, nranks, 0, op,
            entry.p2p_seq_id if work.p2p else work.seq, recorded_bytes(op, _input_bytes(entry), nranks),
            milliseconds / 1000, DUMP_CLOCK, rank, peer if work.p2p else None, True,
        )  # fmt: skip


def _input_bytes(entry: _Entry) -> int:
    """Returns 0 if they are not known."""
    try:
        shapes, types = msgspec.convert((entry.input_sizes, entry.input_dtypes), tuple[_Shapes, _Types])
    except msgspec.ValidationError:
        return 0
    size = sum(
        math.prod(shape) * (element_bytes(name) or 0) for shape, name in zip(shapes, types, strict=False)
    )
    return size if size < 2**53 else 0


def _size(work: _Work) -> str:
    """Such as ``8192 Float``. Ranks may shape the same elements differently."""
    if not _SAME_SIZE.fullmatch(work.op):
        return ""
    shapes, dtypes = work.entry.input_sizes, work.entry.input_dtypes
    if any(isinstance(value, list | tuple) and len(value) > 8 for value in (shapes, dtypes)):
        return ""  # a list of tensors, one for each rank
    counts = [str(math.prod(shape)) for shape in _typed(shapes, _Shapes)]
    names = [name[:32] for name in _typed(dtypes, list[_Name])]
    return " ".join(filter(None, ["+".join(counts), "+".join(dict.fromkeys(names))]))


def _call_site(frames: object) -> str:
    """The innermost Python frame outside PyTorch."""
    if not isinstance(frames, list | tuple):
        raise ValueError("not a Flight Recorder dump: an entry's frames are not a list")
    for frame in frames[:256]:
        if not isinstance(frame, dict):
            raise ValueError("not a Flight Recorder dump: a frame is not a dict")
        path, line = frame.get("filename", ""), frame.get("line", 0)
        if not isinstance(path, str) or not isinstance(line, int):
            raise ValueError("not a Flight Recorder dump: a frame has no file and line")
        path = path[-256:]
        if path.endswith(".py") and "/torch/" not in f"/{path}":
            return f" at {path.rpartition('/')[2]}:{line}"
    return ""
