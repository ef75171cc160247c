"""Collective calls as 13-bit signatures, so that nodes can compare them through metrics.

Ranks stop at different counts, so a running hash would not compare: each of the last calls has its own.
A sample holds three. A float would hold four, but some stores keep only twelve digits.
"""

import zlib
from collections.abc import Mapping, Sequence

from fabricwatch.events import Collective

BITS = 13
PER_WORD = 3
WORDS = 5
ORDER_BITS = 39  # of one sample
ORDER_WORDS = 2
_SIZE_BITS = 10
_OPS = ("AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce", "AlltoAll")


def signature(call: Collective) -> int:
    return of(call.op, f"{call.bytes}/{call.root}")


def of(operation: str, arguments: str) -> int:
    """Returns a call's signature. It is never 0, which stands for a call that is not known."""
    op, name = (_OPS.index(operation), "") if operation in _OPS else (len(_OPS), operation)
    size = zlib.crc32(f"{name}/{arguments}".encode(errors="replace"))
    return (op + 1) << _SIZE_BITS | size % (1 << _SIZE_BITS)


def describe(value: int) -> tuple[str, str]:
    """Returns a signature's operation, and a name for its size."""
    op = (value >> _SIZE_BITS) - 1
    return _OPS[op] if 0 <= op < len(_OPS) else "a collective", f"size #{value % (1 << _SIZE_BITS):03x}"


def pack(calls: Sequence[Collective]) -> list[int]:
    """Packs the signatures of the last calls. The latest is in the lowest bits of the first word."""
    latest = [signature(call) for call in reversed(calls[-WORDS * PER_WORD :])]
    return [
        sum(value << BITS * at for at, value in enumerate(latest[start : start + PER_WORD]))
        for start in range(0, len(latest), PER_WORD)
    ]


def unpack(words: Mapping[int, int], calls: int) -> dict[int, int]:
    """Returns signatures by position, for a node whose leading rank has made this many calls."""
    found = {}
    for index, word in words.items():
        for at in range(PER_WORD):
            if value := (word >> BITS * at) % (1 << BITS):
                found[calls - 1 - index * PER_WORD - at] = value
    return found


def pack_order(ages: Sequence[int]) -> dict[int, int]:
    """Packs which of a process's latest calls were of one kind, as one bit for each. Returns samples by word."""
    words: dict[int, int] = {}
    for word, bit in (divmod(age, ORDER_BITS) for age in ages if age < ORDER_WORDS * ORDER_BITS):
        words[word] = words.get(word, 0) | 1 << bit
    return words


def unpack_order(word: int, bits: int) -> tuple[int, ...]:
    return tuple(word * ORDER_BITS + bit for bit in range(ORDER_BITS) if bits >> bit & 1)
