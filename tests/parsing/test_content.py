"""What a file is, told by its content, wherever its bytes are cut."""

import io
import json
import pickle
import struct
import zipfile
from datetime import UTC
from random import Random

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabricwatch.parsing.content import EventReader
from fabricwatch.parsing.forms import HEAD, TEXT, form_of
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Tally
from support.logs import T, coll, job, pieces, tables

DUMP = {"version": "2.4", "entries": [{"profiling_name": "nccl:all_reduce", "collective_seq_id": 7}]}
WEIGHTS = numpy.random.default_rng(1).normal(0, 0.02, HEAD).astype("float32")


def reader():
    return EventReader(tables(), Calendar(UTC, T), "trace_3", Tally())


def read(chunks):
    events = reader()
    return [event for chunk in (*chunks, b"") for event in events.feed(chunk, final=not chunk)]


def safetensors():
    header = json.dumps({f"layer.{n}": {"dtype": "F32", "shape": [4]} for n in range(999)}).encode()
    return struct.pack("<Q", len(header)) + header + WEIGHTS.tobytes()


def torch_zip():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
        archive.writestr("model/data/0", WEIGHTS.tobytes())
    return data.getvalue()


BINARIES = {
    "safetensors": (safetensors(), "a safetensors checkpoint"),
    "torch": (torch_zip(), "a PyTorch checkpoint"),
    "pickle": (pickle.dumps({"model": WEIGHTS}), "a pickle that is no Flight Recorder dump"),
    "float32": (WEIGHTS.tobytes(), "binary data"),
    "bfloat16": ((WEIGHTS.view("uint32") >> 16).astype("uint16").tobytes(), "binary data"),
    "tokens": (numpy.random.default_rng(1).integers(0, 50_000, HEAD).tobytes(), "binary data"),
}


@pytest.mark.parametrize("name", BINARIES)
def test_a_binary_file_is_named_and_given_up_after_its_head(name):
    (data, what), events = BINARIES[name], reader()
    assert [loss.text for loss in events.feed(data[:HEAD])] == [what]
    assert events.done


@pytest.mark.parametrize(
    "data",
    [
        bytes(HEAD),
        Random(1).randbytes(3000) + job().encode(),
        job().encode("utf-16-le"),
        "\x1b[32m训练 50%|█████     |\x1b[0m\r".encode() * HEAD,
        "étape 3 terminée, arrêt prévu\n".encode("latin-1") * HEAD,
    ],
    ids=["hole", "junk", "utf-16", "bars", "latin-1"],
)
def test_an_odd_log_is_text(data):
    assert form_of(data) is TEXT


FILES = [
    job().encode(),
    pickle.dumps(DUMP),
    json.dumps(DUMP).encode(),
    f"Saved today\n\n{json.dumps(DUMP, indent=1)}\n".encode("utf-16"),
    BINARIES["safetensors"][0],
]


@settings(max_examples=40)
@given(
    st.sampled_from(range(len(FILES))), st.lists(st.integers(0, 1 << 15), max_size=40) | st.just(range(300))
)
def test_chunk_boundaries_change_nothing(which, cuts):
    assert read(pieces(FILES[which], cuts)) == read([FILES[which]]) != []


def test_the_first_line_of_a_live_log_is_not_held_back():
    assert len(reader().feed(f"{coll()}\n".encode())) == 1


def test_the_middle_of_a_log_is_never_taken_for_a_dump():
    events = reader()
    events.resume(50)
    assert [event.line for event in events.feed(f"{json.dumps(DUMP)}\n{coll()}\n".encode())] == [51]
