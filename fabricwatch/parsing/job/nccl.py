"""The text of NCCL and RCCL messages, once their prefix is off.

Every layout is accepted whatever the version, and no pattern is anchored at a line's end: messages
grow suffixes.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fabricwatch.events import Channel, Communicator, Event, Setup

DATATYPES = (
    ("int8", 1), ("uint8", 1), ("int32", 4), ("uint32", 4), ("int64", 8), ("uint64", 8),
    ("float16", 2), ("float32", 4), ("float64", 8), ("bfloat16", 2), ("float8e4m3", 1), ("float8e5m2", 1),
)  # fmt: skip


class Origin(NamedTuple):
    """The fields that every event starts with."""

    time: float | None
    host: str | None
    source: str
    line: int


CallFields = tuple[int, str, int | None, int, str, int | None]
Route = tuple[str, int, int, str | None, int | None, bool | None]  # a ``Channel``'s fields after the pid
MAX_ROUTE = 256

_POINTER = r"(?:0x[0-9a-f]{1,16}+|\(nil\))"
BUFFERS = re.compile(rf"{_POINTER} recvbuff {_POINTER}(?: acc {_POINTER})?")
_CALL = re.compile(rf"(\w+): opCount [0-9a-f]* sendbuff {BUFFERS.pattern} count ")
_CALL_TAIL = re.compile(
    r"(\d{1,20}) datatype (\d{1,9}) op \d+ root (-?\d{1,9}) comm (0x[0-9a-f]{1,16}) "
    rf"(?:\[nranks=(\d{{1,7}})\] )?stream {_POINTER}(?: task \d+ globalrank \d+)?",
    re.ASCII,
)
_COMM = re.compile(r"comm (0x[0-9a-f]{1,16}) rank (\d{1,7}) n[rR]anks (\d{1,7})\b", re.ASCII)
_COMM_FIELD = re.compile(
    r" (?:(cudaDev|nvmlDev|nNodes|splitCount|childCount|color) (-?\d{1,20})"
    r"|(busId|commId|parent) ((?:0x)?[0-9a-f]{1,16}))",
    re.ASCII,
)
_COMM_STATE = re.compile(r"- (Init START|(?:Init |Destroy |Abort )?COMPLETE)")
CHANNEL_WORDS = ("Channel ", "Ring ")
_CHANNEL = re.compile(r"(?:Channel|Ring) \d+(?:/\d+)? : ", re.ASCII)
_ROUTE = re.compile(
    r"(\d{1,7})(?:\[\w+\])? -> (\d{1,7})(?:\[\w+\])? "
    r"(?:\[(send|receive)\] )?via (?:NET/([^/]{1,40})/(\d{1,4})(\S*)|(P2P|SHM|direct shared memory))",
    re.ASCII,
)
LEVEL = re.compile(r"NCCL (INFO|WARN|ATTN)\b ?")
LOCATION = re.compile(r"[\w./+-]+:\d+", re.ASCII)  # a warning's place in NCCL's source
VERSION = re.compile(r"[NR]CCL version (?:: )?(\d+\.\d+\.\d+)")
_FACTS = [
    ("version", VERSION),
    ("bootstrap", re.compile(r"Bootstrap ?: Using (?:\[0\])?([^\s<]+)<")),
    ("network", re.compile(r"Using (?:network|internal Network) ((?:AWS )?[\w-]+)")),
    ("provider", re.compile(r"NET/OFI Selected [Pp]rovider is ([\w;]+)")),
    ("gpudirect_disabled", re.compile(r"NET/[^:]{1,40}: GPU Direct RDMA Disabled for HCA \d+ '([^']+)'")),
    ("ring_gpudirect", re.compile(r"Connected all rings, use ring PXN \d GDR (\d)")),
    ("ras", re.compile(r"RAS client listening socket at (\S+)")),
]
_SETTING = re.compile(r"([NR]CCL_[A-Z0-9_]+) set (?:by environment )?to (\S+?)\.?(?:\s|$)")
_ANY_FACT = re.compile("|".join(pattern.pattern for pattern in (_SETTING, *dict(_FACTS).values())))
_DEVICE = re.compile(r"\[(\d+)\] ?([\w.+-]+):\d[\d:-]*/(\w+)")
_OUT_OF_BAND = re.compile(r"OOB ([^\s<]+)<")


def normal_id(text: str) -> str:
    """The log, Inspector and RAS pad a communicator's hash differently."""
    return hex(int(text, 16))


def call(message: str) -> tuple[str, CallFields, bool] | None:
    """A COLL record's operation and other fields, and whether the message is nothing more."""
    if not (head := _CALL.match(message)) or not (tail := _CALL_TAIL.match(message, head.end())):
        return None
    count, code = int(tail[1]), int(tail[2])
    datatype, width = DATATYPES[code] if code < len(DATATYPES) else (str(code), None)
    nranks = int(tail[5]) if tail[5] else None
    fields = (count, datatype, count * width if width else None, int(tail[3]), tail[4], nranks)
    return head[1], fields, not message[tail.end() :].strip()


def may_set_up(message: str) -> bool:
    """Whether ``set_up`` may find something in this message, or in one that has other digits or addresses."""
    return (
        "omm 0x" in message  # the word's first letter is a hexadecimal digit
        or message.startswith(CHANNEL_WORDS)
        or _lists_devices(message)
        or bool(_ANY_FACT.match(message))
    )


def set_up(message: str, at: Origin, pid: int | None) -> list[Event]:
    """What an INFO message says about communicators, channels and the choices made at start-up."""
    if message.startswith(CHANNEL_WORDS):
        return (
            [Channel(at.time, at.host, at.source, at.line, pid, *found)]
            if (found := channel(message))
            else []
        )
    if "comm 0x" in message:
        return _communicator(message, at, pid)
    facts = _facts(message) if _lists_devices(message) or _ANY_FACT.match(message) else ()
    return [Setup(at.time, at.host, at.source, at.line, pid, name, value) for name, value in facts]


@lru_cache(maxsize=256)  # all ranks say much the same
def _facts(message: str) -> Sequence[tuple[str, str]]:
    if _lists_devices(message):
        # Merged ports are printed as a group, and an index stands for the whole group.
        devices = " ".join(f"{name}/{link}" for _, name, link in _DEVICE.findall(message))
        facts = [("rdma_devices", devices)] if devices else []
        return [*facts, ("out_of_band", address[1])] if (address := _OUT_OF_BAND.search(message)) else facts
    if match := _SETTING.match(message):
        return [(match[1], match[2])]
    return next(([(name, match[1])] for name, pattern in _FACTS if (match := pattern.match(message))), ())


def _lists_devices(message: str) -> bool:
    return message.startswith("NET/IB") and "Using [" in message[:20].replace("{", "")


def channel(message: str) -> Route | None:
    """Returns what a message says about a channel's route."""
    return _route(message[start.end() :][:MAX_ROUTE]) if (start := _CHANNEL.match(message)) else None


@lru_cache(maxsize=1024)  # all channels to one peer have the same
def _route(text: str) -> Route | None:
    if not (match := _ROUTE.match(text)):
        return None
    sender, receiver = int(match[1]), int(match[2])
    if not match[4]:
        return "P2P" if match[7] == "P2P" else "SHM", sender, receiver, None, None, None
    return f"NET/{match[4]}", sender, receiver, match[3], int(match[5]), "/GDRDMA" in match[6]


def _communicator(message: str, at: Origin, pid: int | None) -> list[Event]:
    if not (match := _COMM.search(message)) or not int(match[2]) < int(match[3]):
        return []
    fields = {a or c: b or d for a, b, c, d in _COMM_FIELD.findall(message, match.end())}
    event = Communicator(*at, pid, "layout", match[1], int(match[2]), int(match[3]))
    if state := _COMM_STATE.search(message):
        if state[1] == "Init START":
            event.state = "starting"
        else:
            event.state = (
                "destroyed" if "Destroy" in state[0] else "aborted" if "Abort" in state[0] else "ready"
            )
    elif "nNodes" in fields:
        event.nnodes = int(fields["nNodes"])
    else:
        return []
    if "commId" in fields:
        event.comm_id = normal_id(fields["commId"])
    if gpu := fields.get("nvmlDev") or fields.get("cudaDev"):
        event.gpu = int(gpu)
    event.bus_id = fields.get("busId")
    if "parent" in fields and "color" in fields:
        event.parent = fields["parent"]
        event.split = f"{fields.get('splitCount') or fields.get('childCount', '')}/{fields['color']}"
    return [event]
