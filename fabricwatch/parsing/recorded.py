"""Events read back from ``parse``. They may have been edited, so they are held to what a parser could give."""

import re

import msgspec

from fabricwatch import events as e
from fabricwatch.parsing.job.messages import MAX_MESSAGE

VERSION = 1  # of an event that states none
MAX_RANKS = 10_000_000
MAX_TIME = 1e10
MAX_NUMBER = 1e30


class _Versioned(msgspec.Struct):
    schema: int = VERSION


_decode = msgspec.json.Decoder(e.AnyEvent).decode
_decode_version = msgspec.json.Decoder(_Versioned).decode
_HEX = re.compile(r"(?:0x)?[0-9a-f]{1,16}")
_SIGNED = ("root", "peer", "gpu", "pid", "temperature")
_LIMITS = {"time": MAX_TIME, "observed": MAX_TIME, "duration": 1e15, "waited": MAX_TIME} | dict.fromkeys(
    ("rank", "comm_rank", "group_rank", "nranks", "nnodes"), MAX_RANKS
)


def parse_event(text: str) -> list[e.Event]:
    """Raises ValueError if a field is missing or out of range."""
    try:
        if '"schema"' in text and (schema := _decode_version(text).schema) > VERSION:
            raise ValueError(f"recorded event of version {schema}, from a newer fabricwatch")
        event: e.Event = _decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(f"recorded event: {error}") from None
    if isinstance(event, (e.Alert, e.SlowCollective)):
        return []  # what the engine concluded is concluded again
    for name, value in zip(event.__struct_fields__, msgspec.structs.astuple(event), strict=True):
        if type(value) is int or type(value) is float:
            limit = _LIMITS.get(name, MAX_NUMBER)
            if not (-limit if name in _SIGNED else 0) <= value <= limit:
                raise ValueError(f"recorded event: {name} is out of range")
    members = event.communicators if isinstance(event, e.Probe) else ()
    if not all(0 <= member.comm_rank < member.nranks <= MAX_RANKS for member in members):
        raise ValueError("recorded event: a communicator's comm_rank or nranks is out of range")
    if isinstance(event, (e.Communicator, e.Timing)) and event.comm_rank >= max(event.nranks, 1):
        raise ValueError("recorded event: comm_rank is not below nranks")
    if isinstance(event, e.Communicator) and event.bus_id is not None and not _HEX.fullmatch(event.bus_id):
        raise ValueError("recorded event: bus_id is not hexadecimal")
    if isinstance(event, e.Setup) and len(event.value) > MAX_MESSAGE:
        raise ValueError(f"recorded event: value is longer than the limit of {MAX_MESSAGE:,} characters")
    return [event]
