"""Structs that are set without msgspec's hook still behave as structs."""

import pickle

import msgspec
import pytest

from fabricwatch.structs import often_set


@often_set
class Count(msgspec.Struct):
    value: int = 0
    history: list[int] = []


def test_a_field_that_was_set_is_stored():
    count = Count()
    count.value, count.history = 3, [1, 2]
    assert Count.__setattr__ is object.__setattr__
    assert msgspec.json.decode(msgspec.json.encode(count), type=Count) == Count(3, [1, 2])
    assert pickle.loads(pickle.dumps(count)) == count


def test_a_misspelt_field_is_still_refused():
    with pytest.raises(AttributeError, match="valeu"):
        Count().valeu = 3


def test_a_frozen_struct_is_refused():
    class Fixed(msgspec.Struct, frozen=True):
        value: int = 0

    with pytest.raises(TypeError, match="Fixed is frozen"):
        often_set(Fixed)
