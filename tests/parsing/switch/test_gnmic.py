from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabricwatch.events import Buffer, Counter
from fabricwatch.parsing.switch.gnmic import GnmiTools
from fabricwatch.parsing.tables import Tables

TABLES = Tables()
STAMP = 1_700_000_000_500_000_000
QUEUE = "/qos/interfaces/interface/output/queues/queue/state/"
TAGS = {"source": "tor3.example:6030", "interface_interface-id": "Ethernet9/2", "queue_name": "4"}
WHERE = {
    "time": 1700000000.5,
    "host": None,
    "source": "s",
    "line": 3,
    "switch": "tor3",
    "port": "Ethernet9/2",
    "queue": "4",
}
MARKED = Counter(name="ecn_marked_packets", value=42, **WHERE)


def parse(document):
    return GnmiTools(TABLES, "s").document(document, 3)


def event(values, tags=TAGS):
    return {"name": "sub", "timestamp": STAMP, "tags": tags, "values": values}


def notification(path, value, prefix=""):
    update = {"Path": path, "values": {"keyless/path": value}}
    return {"source": TAGS["source"], "timestamp": STAMP, "prefix": prefix, "updates": [update]}


def test_a_queues_marks_packets_and_peak_share_their_identity():
    leaves = {
        "ecn-marked-pkts": 42,
        "transmit-pkts": str(2**60 + 1),
        "shared-buffer/data/max-occupancy-since-last-sample": 9,
    }
    assert parse([event({QUEUE + leaf: value}) for leaf, value in leaves.items()]) == [
        MARKED,
        Counter(name="tx_packets", value=2**60 + 1, **WHERE),
        Buffer(name="queue_peak_bytes", value=9, **WHERE),
    ]


@pytest.mark.parametrize(
    "document",
    [
        event({QUEUE + "ecn-marked-pkts": 42}),
        event({f"openconfig:{QUEUE}ecn-marked-pkts": "42"}),
        event({QUEUE.replace("/qos", "/openconfig-qos:qos") + "ecn-marked-pkts": 42}),
        notification(
            "qos/interfaces/interface[interface-id=Ethernet9/2]/output/queues/queue[name=4]/state/ecn-marked-pkts",
            42,
        ),
        [
            notification(
                "output/queues/queue[name=4]/state/ecn-marked-pkts",
                42,
                "openconfig:qos/interfaces/interface[interface-id=Ethernet9/2]",
            )
        ],
        notification(
            "qos/interfaces/interface[interface-id=Ethernet9/2]/output",
            {
                "openconfig-qos:queues": {
                    "queue": [{"name": "4", "state": {"name": "4", "ecn-marked-pkts": "42"}}]
                }
            },
        ),
    ],
)
def test_every_way_of_printing_a_sample_gives_the_same_event(document):
    assert parse(document) == [MARKED]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (
            "interfaces/interface[name=et-0/0/1:2]/ethernet/state/counters/in-mac-pause-frames",
            ("pause_frames", "rx", "link", 500),
        ),
        (
            "interfaces/interface[name=et-0/0/1:2]/ethernet/pfc/priorities/priority[index=3]/state/out-frames",
            ("pause_frames", "tx", "3", 500),
        ),
        (
            "interfaces/interface[name=et-0/0/1:2]/ethernet/pfc/priorities/priority[index=3]/state/pfc-on-total-rx-time",
            ("pause_seconds", "rx", "3", 5e-7),
        ),
        (
            "qos/interfaces/interface[interface-id=et-0/0/1:2]/switch-priority[priority=6]/state/counters/in-pause-pkts",
            ("pause_frames", "rx", "6", 500),
        ),
        (
            "qos/interfaces/interface[interface-id=et-0/0/1:2]/switch-priority[priority=6]/state/out-pause-duration",
            ("pause_seconds", "tx", "6", 5e-4),
        ),
    ],
)
def test_pauses_have_a_direction_a_priority_and_base_units(path, expected):
    (pause,) = parse(notification(path, 500))
    assert (pause.name, pause.direction, pause.priority, pause.value) == expected
    assert (pause.port, pause.queue) == ("et-0/0/1:2", None)


def test_a_message_without_a_stamp_has_no_time():
    assert parse({"tags": TAGS, "values": {QUEUE + "ecn-marked-pkts": 1}})[0].time is None


@pytest.mark.parametrize(
    "document",
    [
        {"sync-response": True},
        {"source": "tor3", "timestamp": STAMP, "deletes": ["qos"]},
        {"name": "sub", "tags": TAGS, "deletes": ["/qos"]},
        event({"/system/state/hostname": "tor3"}),
        event({QUEUE + "ecn-marked-pkts": None}),
    ],
)
def test_other_gnmic_output_gives_nothing(document):
    assert parse(document) == []


@pytest.mark.parametrize(
    "document",
    [
        None,
        3,
        "text",
        [],
        [1],
        {},
        {"kind": "counter", "source": "s"},
        {"tags": ["a"], "values": []},
        {"updates": 3, "timestamp": 1},
    ],
)
def test_other_json_is_not_gnmic(document):
    assert parse(document) is None


@pytest.mark.parametrize(
    ("document", "complaint"),
    [
        (event({QUEUE + "ecn-marked-pkts": "many"}), "not a count"),
        (event({QUEUE + "ecn-marked-pkts": 1}, {"source": "tor3"}), "lacks its interface_interface-id"),
        (event({QUEUE + "ecn-marked-pkts": 1}, TAGS | {"source": ""}), "lacks its source"),
        (event([1]), "should be an object"),
        ([event({}), 7], "should be an object"),
        (notification(7, 1), "should be text"),
        (notification("a/" * 2000, 1), "too long"),
    ],
)
def test_malformed_gnmic_is_an_error(document, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse(document)


def test_endless_nesting_is_an_error():
    value = 1
    for _ in range(2000):
        value = {"a": value}
    with pytest.raises(ValueError, match="too deeply"):
        parse(notification("qos", value))


KEYS = st.sampled_from(
    ["tags", "values", "updates", "Path", "prefix", "timestamp", *TAGS, QUEUE + "transmit-pkts"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a/[]=:\\1"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.sampled_from([event({QUEUE + "transmit-pkts": 1}), notification("qos", 1)]), KEYS, JSON)
def test_a_damaged_message_raises_nothing_but_value_error(message, key, junk):
    with suppress(ValueError):
        parse(message | {key: junk})
