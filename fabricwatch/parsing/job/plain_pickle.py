"""Reads pickles that hold only plain data: dicts, lists, tuples, strings, numbers and None.

The standard unpickler is unsafe even with ``find_class`` overridden. It sizes its memo and its buffers by
numbers in the input, and hashes tuple keys, which takes exponential time when they share parts and
overflows the C stack when they nest deeply. Here time is linear in the input's length, and
each opcode is charged about the memory that it can take.

The result may still share parts or contain itself, so walk it only to a fixed depth.
"""

import struct
from typing import Any

MAX_MEMORY = 128 << 20
MAX_ITEMS = 1_000_000  # gathered by one opcode, which copies them

_U16 = struct.Struct("<H").unpack_from
_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_FLOAT = struct.Struct(">d").unpack_from
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False}
_LENGTH_BYTES = {0x8C: 1, 0x58: 4, 0x8D: 8}  # the three string opcodes
_CONTAINERS = frozenset(b"]})t\x85\x86\x87")
_CODE = frozenset(b"cioRb\x81\x82\x83\x84\x92\x93")
_PERSISTENT = frozenset(b"PQ")


def load(data: bytes) -> object:
    """The value of a pickle of protocol 2 to 5. Raises ValueError for anything but plain data."""
    try:
        return _run(data)
    except struct.error:
        raise ValueError("the pickle is cut short") from None
    except (IndexError, AttributeError):
        raise ValueError("the pickle is damaged") from None


def _run(data: bytes) -> object:  # noqa: C901, RUF100 (a call for each opcode would double the time)
    # One flat loop, with the commonest opcodes first.
    stack: list[Any] = []
    marks: list[int] = []
    memo: list[Any] = []
    push = stack.append
    at, end, room = 0, len(data), MAX_MEMORY
    while (room := room - 10) > 0:  # a slot in the stack, the memo or a list
        # Operands are followed at least by STOP, so only STOP can be the last byte.
        if at + 1 >= end and data[at:] != b".":
            raise ValueError("the pickle is cut short")
        op = data[at]
        at += 1
        if op == 0x68:  # BINGET
            push(memo[data[at]])
            at += 1
        elif op == 0x6A:  # LONG_BINGET
            push(memo[_U32(data, at)[0]])
            at += 4
        elif op == 0x28:  # MARK
            marks.append(len(stack))
            room -= 32
        elif op == 0x4B:  # BININT1
            push(data[at])
            at += 1
        elif op == 0x4D:  # BININT2
            push(_U16(data, at)[0])
            at += 2
            room -= 32
        elif op in _CONTAINERS:
            room -= 184 if op == 0x7D else 88
            if op == 0x5D:  # EMPTY_LIST
                push([])
            elif op == 0x7D:  # EMPTY_DICT
                push({})
            elif op == 0x29:  # EMPTY_TUPLE
                push(())
            else:  # TUPLE, or TUPLE1 to TUPLE3
                push(tuple(_take(stack, marks.pop() if op == 0x74 else len(stack) - (op - 0x84))))
        elif op == 0x65 or op == 0x61:  # APPENDS, APPEND
            items = _take(stack, marks.pop() if op == 0x65 else len(stack) - 1)
            stack[-1].extend(items)
        elif op in _CONSTANTS:
            push(_CONSTANTS[op])
        elif op == 0x4A:  # BININT
            push(_I32(data, at)[0])
            at += 4
            room -= 32
        elif op == 0x75 or op == 0x73:  # SETITEMS, SETITEM
            items = _take(stack, marks.pop() if op == 0x75 else len(stack) - 2)
            keys = items[::2]
            if len(items) % 2 or not {str, int}.issuperset(map(type, keys)):
                raise ValueError("the pickle has a key that is neither a string nor an integer")
            room -= 24 * len(keys)
            stack[-1].update(zip(keys, items[1::2], strict=True))
        elif op == 0x94:  # MEMOIZE
            memo.append(stack[-1])
        elif op == 0x71 or op == 0x72:  # BINPUT, LONG_BINPUT
            # Picklers number the memo in order, so any other index is damage.
            if (data[at] if op == 0x71 else _U32(data, at)[0]) != len(memo):
                raise ValueError("the pickle is damaged")
            memo.append(stack[-1])
            at += 1 if op == 0x71 else 4
        elif op in _LENGTH_BYTES:
            start = at + _LENGTH_BYTES[op]
            at = start + int.from_bytes(data[at:start], "little")
            text = data[start:at]
            if (room := room - 80 - len(text) * (1 if text.isascii() else 8)) > 0:
                push(text.decode(errors="replace"))
        elif op == 0x8A:  # LONG1
            if data[at] > 9:
                raise ValueError("the pickle holds an integer of more than 64 bits")
            start, at = at + 1, at + 1 + data[at]
            push(int.from_bytes(data[start:at], "little", signed=True))
            room -= 48
        elif op == 0x47:  # BINFLOAT
            push(_FLOAT(data, at)[0])
            at += 8
            room -= 32
        elif op == 0x80:  # PROTO
            at += 1
        elif op == 0x95:  # FRAME: only a hint for buffering
            at += 8
        elif op == 0x2E:  # STOP
            return stack.pop()
        elif op in _CODE:
            raise ValueError("the pickle names a class or function")
        elif op in _PERSISTENT:
            raise ValueError("the pickle holds a persistent id")
        else:
            raise ValueError(f"the pickle holds more than plain data (opcode {op:#04x})")
    raise ValueError(f"the pickle expands past the limit of {MAX_MEMORY >> 20} MiB")


def _take(stack: list[Any], start: int) -> list[Any]:
    if not 0 <= start <= len(stack):
        raise IndexError
    if len(stack) - start > MAX_ITEMS:
        raise ValueError(f"the pickle has a list past the limit of {MAX_ITEMS:,} items")
    items = stack[start:]
    del stack[start:]
    return items
