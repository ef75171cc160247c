import contextlib
import pickle
import random
import tracemalloc
from pathlib import PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabricwatch.parsing.job import plain_pickle

SHARED = ["x" * 300, -70000, 2**62, 0.5]
SAMPLE = {"a": [SHARED, SHARED, (), (1, 2, 3, 4)], 7: {"b": None}, "many": [str(n) for n in range(300)] * 2}

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=15,
)


@given(PLAIN, st.integers(2, 5))
def test_plain_data_comes_back(value, protocol):
    assert plain_pickle.load(pickle.dumps([value, SAMPLE], protocol)) == [value, SAMPLE]


@pytest.mark.parametrize("protocol", [2, 5])
def test_every_prefix_is_cut_short(protocol):
    data = pickle.dumps({"a": [SHARED, SHARED], "b": (True, 300)}, protocol)
    for length in range(len(data)):
        with pytest.raises(ValueError, match="cut short"):
            plain_pickle.load(data[:length])


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_class_is_refused(protocol):
    with pytest.raises(ValueError, match="names a class"):
        plain_pickle.load(pickle.dumps([PurePosixPath("a")], protocol))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        pytest.param(b"K\x01Q", "persistent id", id="persistent id"),
        pytest.param(b"Nr\xff\xff\xff\x7f", "damaged", id="huge memo index"),
        pytest.param(b"h\x05", "damaged", id="unknown memo index"),
        pytest.param(b"\x8d" + b"\xff" * 7 + b"\x7f", "cut short", id="huge string"),
        pytest.param(b"\x96" + b"\xff" * 7 + b"\x7f", "more than plain data", id="huge bytearray"),
        pytest.param(b"\x8a\x20" + b"\x01" * 32, "64 bits", id="huge integer"),
        pytest.param(b"})" + b"\x85" * 100_000 + b"Ns", "key", id="deep tuple as key"),
        pytest.param(b"N\x87", "damaged", id="short stack"),
        pytest.param(b"NNa", "damaged", id="append to None"),
    ],
)
def test_what_would_exhaust_the_standard_unpickler_is_refused(body, cause):
    with pytest.raises(ValueError, match=cause):
        plain_pickle.load(b"\x80\x04" + body + b".")


@pytest.mark.parametrize(
    "unit",
    [b"N", b"N(", b"}", b"]", b"\x94", b"N\x85", b"M\xff\xff", b"}K\x01Ns", b"\x8c\x02ab", b"\x8c\xff\xf0\x9f\x98\x80" + b"a" * 251],
    ids=range(10),
)  # fmt: skip
def test_no_opcode_takes_more_memory_than_the_limit(monkeypatch, unit):
    monkeypatch.setattr(plain_pickle, "MAX_MEMORY", 1 << 20)
    data = b"\x80\x04N" + unit * (200_000 if len(unit) < 9 else 2000) + b"."
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="expands past the limit of 1 MiB"):
            plain_pickle.load(data)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * 2**20
    finally:
        tracemalloc.stop()


def test_a_list_is_not_copied_past_the_limit(monkeypatch):
    monkeypatch.setattr(plain_pickle, "MAX_ITEMS", 10)
    with pytest.raises(ValueError, match="limit of 10 items"):
        plain_pickle.load(pickle.dumps([None] * 11))


def test_damage_is_at_worst_a_value_error():
    chance = random.Random(1)
    for _ in range(3000):
        data = bytearray(pickle.dumps({"a": [(1, 2.0), {"b": None}, {}], "c": "a"}, chance.randint(2, 5)))
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice([chance.randrange(256), chance.choice(data)])
        with contextlib.suppress(ValueError):
            plain_pickle.load(bytes(data))
