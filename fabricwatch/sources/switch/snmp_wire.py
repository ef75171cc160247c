"""SNMP v2c's GETBULK and its response, in BER (RFC 3416). No I/O.

pysnmp spends over 100 µs on each value, which for 32 switches is more than a collector's whole budget.
gufo-snmp 0.13 is fast enough, but hides a response's error status, so a tooBig or a genErr reads as the
end of a column and its counters are lost in silence. It also refuses a response of over 4 KiB, and does
not hear an agent that answers from another address.
"""

from collections.abc import Sequence
from typing import NamedTuple

MAX_OID = 640  # bytes: 128 parts of 32 bits

_INTEGER, _OCTETS, _NULL, _OID, _SEQUENCE = 0x02, 0x04, 0x05, 0x06, 0x30
_COUNTER32, _GAUGE32, _COUNTER64, _END_OF_VIEW = 0x41, 0x42, 0x46, 0x82
_RESPONSE, _GET_BULK = 0xA2, 0xA5
_VERSION = 1  # v2c

Oid = tuple[int, ...]


class Binding(NamedTuple):
    oid: Oid  # empty at the end of the agent's view
    data: int | bytes | None  # None for a type that no table reads
    wraps: bool  # a Counter32


class Answer(NamedTuple):
    status: int
    bindings: list[Binding]


def _field(tag: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    if len(body) < 0x80:
        return bytes([tag, len(body)]) + body
    size = len(body).to_bytes((len(body).bit_length() + 7) // 8)
    return bytes([tag, 0x80 | len(size)]) + size + body


def _integer(value: int) -> bytes:
    return _field(_INTEGER, value.to_bytes(value.bit_length() // 8 + 1))


def _part(number: int) -> bytes:
    shifts = range((max(number.bit_length(), 1) - 1) // 7 * 7, -1, -7)
    return bytes(number >> shift & 0x7F | (0x80 if shift else 0) for shift in shifts)


def request(community: bytes, request_id: int, after: Sequence[int], repetitions: int) -> bytes:
    name = _field(_OID, *map(_part, (40 * after[0] + after[1], *after[2:])))
    bindings = _field(_SEQUENCE, _field(_SEQUENCE, name, _field(_NULL)))
    pdu = _field(_GET_BULK, _integer(request_id), _integer(0), _integer(repetitions), bindings)
    return _field(_SEQUENCE, _integer(_VERSION), _field(_OCTETS, community), pdu)


def _fields(data: bytes) -> list[tuple[int, bytes]]:
    fields, at = [], 0
    while at + 2 <= len(data):
        tag, size, at = data[at], data[at + 1], at + 2
        if size == 0x80:
            raise ValueError("SNMP has no indefinite lengths")
        if size > 0x80:
            size, at = int.from_bytes(data[at : at + size - 0x80]), at + size - 0x80
        fields.append((tag, data[at : at + size]))
        at += size
    if at != len(data):
        raise ValueError("a field is cut short")
    return fields


def _exactly(data: bytes, *tags: int) -> list[bytes]:
    fields = _fields(data)
    if tuple(tag for tag, _ in fields) != tags:
        raise ValueError("not an SNMP response")
    return [body for _, body in fields]


def _oid(data: bytes) -> Oid:
    if not 0 < len(data) <= MAX_OID or data[-1] & 0x80:
        raise ValueError("not an OID")
    parts, number = [], 0
    for byte in data:
        if byte & 0x80:
            number = (number | byte & 0x7F) << 7
        else:
            parts.append(number | byte)
            number = 0
    root = min(parts[0] // 40, 2)
    return root, parts[0] - 40 * root, *parts[1:]


def _binding(outer: int, data: bytes) -> Binding:
    (name_tag, name), (tag, value) = _fields(data)
    if outer != _SEQUENCE or name_tag != _OID:
        raise ValueError("not a variable binding")
    if tag == _END_OF_VIEW:
        return Binding((), None, False)
    if value and tag in (_COUNTER64, _COUNTER32, _GAUGE32, _INTEGER):
        # Some agents leave out the zero that keeps a large count from reading as negative.
        return Binding(_oid(name), int.from_bytes(value, signed=tag == _INTEGER), tag == _COUNTER32)
    return Binding(_oid(name), value if tag == _OCTETS else None, False)


def answer(datagram: bytes, community: bytes, request_id: int) -> Answer | None:
    """None for the response to another request. Raises ValueError for anything that is no response."""
    (message,) = _exactly(datagram, _SEQUENCE)
    version, named, pdu = _exactly(message, _INTEGER, _OCTETS, _RESPONSE)
    number, status, _, bindings = _exactly(pdu, _INTEGER, _INTEGER, _INTEGER, _SEQUENCE)
    if int.from_bytes(version) != _VERSION or named != community or len(status) > 4:
        raise ValueError("not a response of this agent")
    if int.from_bytes(number) != request_id:
        return None
    return Answer(int.from_bytes(status), [_binding(*field) for field in _fields(bindings)])
