import json

import pytest

from fabricwatch import events as e
from fabricwatch.parsing.parser import Tally
from support.logs import T, only, read, record

TIMING = e.Timing(
    T, "gpu-a00", "job.log", 1, 4120, "0xc4", 0, 4, 2, "AllReduce", 7, 4096, 0.0016, "kernel_gpu"
)


@pytest.mark.parametrize(
    "text",
    [
        record(),
        record()[:-2] + ',"event_trace_ts":{"kernel_events":[{"channel_id":0}]}}}',
        json.dumps(json.loads(record()), sort_keys=True),
        json.dumps(json.loads(record()), indent=2),
    ],
)
def test_a_record_however_it_is_printed(text):
    assert only(text) == TIMING


def test_send_and_receive_are_another_kind():
    event = only(record().replace("coll", "p2p").replace('"AllReduce"', '"Send","p2p_peer":2'))
    assert (type(event), event.op, event.peer) == (e.P2pTiming, "Send", 2)


@pytest.mark.parametrize(
    "text",
    [
        record()[:150],
        record(rank=4),
        record(microseconds=-1),
        record(seq=10**30),
        record().replace("0x00c4", "x"),
    ],
)
def test_a_bad_record_is_counted_and_the_next_is_read(text):
    tally = Tally()
    assert [event.line for event in read(text, record(), tally=tally)] == [2]
    assert tally.problems == {"bad_line": 1}


def test_a_uint8_size_that_has_wrapped_is_the_count_of_its_elements():
    assert only(record().replace("4096", str(2**64 - 16))).bytes == 16


def test_a_communicators_name_shows_a_release_that_records_every_call():
    assert only(record().replace('"rank"', '"comm_name":"unknown","rank"')).unsampled
