import json
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Buffer, Counter, Histogram, Link, Neighbour
from fabricwatch.parsing.switch.tools import SwitchTools
from fabricwatch.parsing.tables import Tables
from support.planted import command_line

CORPUS = Path(__file__).parents[4] / "shared/corpus/fabric/snmp"
TABLES = Tables()
NOW = 1_700_000_000


def parse(path):
    command = command_line("parse", path)
    return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


def walk(text, source="leaf9.walk", tables=TABLES):
    tools = SwitchTools(tables, source)
    events = [e for number, line in enumerate(text.splitlines(), 1) for e in tools.line(line, number) or ()]
    return events + tools.close()


def counts(events):
    return [
        (e.name, e.port, e.queue, e.direction, e.priority, e.value) for e in events if isinstance(e, Counter)
    ]


def point(port="swp1", second=0, **fields):
    keys = {
        "interface": port,
        **{key: fields.pop(key) for key in ("tc", "pg", "sp", "system_name", "port_id") if key in fields},
    }
    attributes = [
        {"key": k, "value": {"intValue" if type(v) is int else "stringValue": str(v)}}
        for k, v in keys.items()
    ]
    return {"attributes": attributes, "timeUnixNano": f"{NOW + second}000000000", **fields}


def export(name, *points, kind="gauge", **data):
    resource = {"attributes": [{"key": "net.host.name", "value": {"stringValue": "leaf1.example.org"}}]}
    metric = {"name": f"nvswitch_{name}", kind: {"dataPoints": list(points), **data}}
    return {"resourceMetrics": [{"resource": resource, "scopeMetrics": [{"metrics": [metric]}]}]}


def histogram(bins, second=0, bounds=(959, 2495, 4031), **data):
    sample = point(
        tc=3,
        second=second,
        bucketCounts=list(map(str, bins)),
        explicitBounds=list(bounds),
        startTimeUnixNano="5",
    )
    return export("histogram_interface_egress_buffer", sample, kind="histogram", **data)


def read(document, source="leaf9.json"):
    return SwitchTools(TABLES, source).document(document, 1)


def test_otlp_gauges_are_counters_in_base_units():
    (event,) = read(export("interface_sp_rx_pause_duration", point(sp="3", asDouble=1_500_000)))
    assert (event.switch, event.time, event.host) == ("leaf1", NOW, None)
    assert counts([event]) == [("pause_seconds", "swp1", None, "rx", "3", 1.5)]
    (event,) = read(export("interface_tc_tx_frames", point(tc=0, asInt=str(2**60 + 1)), kind="sum"))
    assert (event.queue, event.value) == ("0", 2**60 + 1)


@pytest.mark.parametrize("fields", [{}, {"asDouble": "NaN"}, {"asDouble": 0, "flags": 1}])
def test_an_otlp_point_without_a_value_is_not_zero(fields):
    assert read(export("interface_if_in_discards", point(**fields))) == []


def test_occupancy_of_unknown_unit_is_left_out():
    assert read(export("interface_shared_buffer_port_tc_watermark", point(tc=3, asDouble=9))) == []


def test_otlp_gives_links_and_neighbours():
    states = [point(f"swp{state}", asDouble=state) for state in (1, 2, 4)]
    assert [(e.port, e.up) for e in read(export("interface_oper_state", *states))] == [
        ("swp1", True),
        ("swp2", False),
    ]
    (event,) = read(
        export("lldp_neighbor_info", point(system_name="gpu-07.example.org", port_id="eth3", asDouble=1))
    )
    assert (event.port, event.remote_host, event.remote_port) == ("swp1", "gpu-07", "eth3")


@pytest.mark.parametrize(("bins", "peak"), [([9, 0, 0, 0], 0), ([9, 0, 4, 0], 2495), ([0, 0, 0, 1], 4031)])
def test_a_histogram_gives_the_lower_bound_of_its_highest_bin(bins, peak):
    shape, buffer = read(histogram(bins))
    assert (type(shape), shape.queue, shape.counts) == (Histogram, "3", bins)
    assert (buffer.name, buffer.queue, buffer.value) == ("queue_peak_bytes", "3", peak)


def test_an_ingress_histogram_is_not_taken_for_a_queue():
    sample = point(pg=3, bucketCounts=["1", "1"], explicitBounds=[863])
    (event,) = read(export("histogram_interface_ingress_buffer", sample, kind="histogram"))
    assert (type(event), event.name, event.value) == (Buffer, "pg_peak_bytes", 863)


def test_an_old_burst_in_a_cumulative_histogram_is_no_peak():
    tools = SwitchTools(TABLES, "-")
    series = [([5, 0, 0, 7], 0), ([9, 1, 0, 7], 1), ([9, 1, 0, 7], 1), ([2, 0, 0, 0], 2)]
    first, second, again, reset = (tools.document(histogram(*s, aggregationTemporality=2), 1) for s in series)
    assert first == again == reset == []
    assert (second[0].counts, second[1].value) == ([4, 1, 0, 0], 959)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"resourceMetrics": 5}, "array"),
        (histogram([1, 2]), "one more count"),
        (histogram([1, 2, 3, -4]), "not a count"),
        (histogram([1, 2, 3], bounds=(5, 4)), "rise"),
        (export("interface_sp_rx_pause", point(asDouble=1)), "lacks its sp"),
        (export("interface_sp_rx_pause", point(sp="9", asDouble=1)), "0 to 7"),
        (export("interface_if_in_discards", point("x" * 300, asDouble=1)), "longer"),
        (
            export("interface_if_in_discards", point(asDouble=1), kind="sum", aggregationTemporality=1),
            "delta",
        ),
        ({"pfc-stats": []}, "should be an object"),
        ({"pfc-stats": {"3": {"rx-pause-frames": "many"}}}, "rx-pause-frames"),
    ],
)
def test_a_malformed_document_names_its_fault(document, cause):
    with pytest.raises(ValueError, match=cause):
        read(document)


QOS = {
    "egress-queue-stats": {"3": {"tx-frames": 9000, "ecn-marked-frames": "n/a"}},
    "pfc-stats": {"3": {"tx-pause-duration": 30}},
}


@pytest.mark.parametrize(
    ("document", "source"),
    [
        (QOS, "dump/leaf9_swp2s1.json.gz"),
        ({"swp2s1": {"counters": {"qos": QOS}}}, "leaf9.json"),
        ({"interface": {"swp2s1": {"qos": {"counters": QOS}}}}, "leaf9.example.org.json"),
    ],
)
def test_nvue_takes_names_from_the_document_or_the_file(document, source):
    events = read(document, source)
    assert {event.switch for event in events} == {"leaf9"}
    assert counts(events) == [
        ("tx_packets", "swp2s1", "3", None, None, 9000),
        ("pause_seconds", "swp2s1", None, "tx", "3", 3e-5),
    ]


def test_unnamed_nvue_documents_are_never_compared():
    tools = SwitchTools(TABLES, "leaf9.json")
    assert tools.document(QOS, 1)[0].port != tools.document(QOS, 2)[0].port


def test_other_json_and_lines_are_not_claimed():
    tools = SwitchTools(TABLES, "job.log")
    assert tools.document({"loss": {"train": 1}}, 1) is None
    assert [tools.line(text, 1) for text in ("cfg.lr = 0.1", "model.kind = Dense: 4", "12|3|4", "AB CD")] == [
        None
    ] * 4


def test_a_saved_session_and_a_walk_pass_through_the_command(tmp_path):
    session = (
        f"cumulus@spine2:mgmt:~$ nv show interface swp7 counters qos -o json\n{json.dumps(QOS, indent=2)}\n"
    )
    text = (
        session + json.dumps(histogram([1, 1, 0, 0]), indent=2) + "\nIF-MIB::ifHCInOctets.1 = Counter64: 8\n"
    )
    (tmp_path / "leaf9.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    found = {(e["switch"], e["port"], e.get("name")) for e in parse(tmp_path / "leaf9.txt") if "switch" in e}
    assert found >= {
        ("spine2", "swp7", "tx_packets"),
        ("leaf1", "swp1", "queue_peak_bytes"),
        ("leaf9", "ifIndex.1", "rx_bytes"),
    }


@pytest.mark.parametrize(
    "text",
    [
        '.1.3.6.1.2.1.2.2.1.8.5 = INTEGER: 2\n.1.3.6.1.2.1.31.1.1.1.1.5 = STRING: "Et5/1"\n.1.3.6.1.4.1.30065.3.11.1.1.1.3.5.3 = Counter64: 7',
        "iso.3.6.1.2.1.2.2.1.8.5 = INTEGER: 2\niso.3.6.1.2.1.31.1.1.1.1.5 = Hex-STRING: 45 74 35 \n2F 31 00 \nSNMPv2-SMI::enterprises.30065.3.11.1.1.1.3.5.3 = Counter64: 7",
        "IF-MIB::ifOperStatus.5 = INTEGER: down(2)\nIF-MIB::ifName.5 = STRING: Et5/1\nARISTA-PFC-MIB::aristaPfcPriorityRequests.5.3 = Counter64: 7 Requests",
        "1.3.6.1.2.1.2.2.1.8.5|2|2\n1.3.6.1.2.1.31.1.1.1.1.5|4x|4574352f31\n1.3.6.1.4.1.30065.3.11.1.1.1.3.5.3|70|7",
    ],
)
def test_every_spelling_of_a_walk_gives_the_same(text):
    link, pause = walk(text)
    assert (type(link), link.switch, link.port, link.up) == (Link, "leaf9", "Et5/1", False)
    assert counts([pause]) == [("pause_frames", "Et5/1", None, "tx", "3", 7)]


def test_the_wider_and_finer_counter_wins_and_a_narrow_one_wraps():
    events = walk("""ifInOctets.1 = Counter32: 5
ifInOctets.2 = Counter32: 6
ifHCInOctets.1 = Counter64: 4294967301
ifHCInOctets.2 = No Such Instance currently exists at this OID
ieee8021PfcRequests.1 = Counter32: 3
cpfcIfPriorityRequests.1.3 = Counter64: 4""")
    assert [(e.value, e.wraps_at) for e in events] == [(2**32 + 5, None), (6, 2**32), (4, None)]


def test_vendors_queues_get_their_bare_numbers():
    text = """ifName.1 = STRING: p
.1.3.6.1.4.1.30065.3.13.1.9.1.3.1.2 = INTEGER: 2
.1.3.6.1.4.1.30065.3.13.1.9.1.3.1.3 = INTEGER: 1
.1.3.6.1.4.1.30065.3.13.1.9.1.4.1.2 = Counter64: 0
.1.3.6.1.4.1.30065.3.13.1.9.1.4.1.3 = Counter64: 11
aristaEgressQueuePkts.1.3.multicast = Counter64: 99
aristaEgressQueuePkts.1.3.unicast = Counter64: 12
.1.3.6.1.4.1.9.9.580.1.5.5.1.4.1.2.5.5 = Counter64: 13
.1.3.6.1.4.1.33049.15.1.2.1.4.1.3 = Counter64: 1400
.1.3.6.1.4.1.40310.2.2.3.1.11.1 = Counter64: 15
"""
    assert counts(walk(text)) == [
        ("ecn_marked_packets", "p", "3", None, None, 11),
        ("tx_packets", "p", "3", None, None, 12),
        ("queue_drops", "p", "4", None, None, 13),
        ("pause_seconds", "p", None, "rx", "3", 1.4),
        ("pause_frames", "p", None, "tx", "3", 15),
    ]
    assert "queue_drops" not in [e.name for e in walk(text + "sysDescr.0 = STRING: Cisco NX-OS")]


def test_lldp_port_numbers_are_not_taken_for_ifindex():
    (event,) = walk("""ifName.1 = STRING: Management1
ifName.7001 = STRING: Ethernet7/1
lldpLocPortId.1 = STRING: "Ethernet7/1"
lldpRemPortIdSubtype.0.1.4 = INTEGER: macAddress(3)
lldpRemPortId.0.1.4 = STRING: "ABCDEF"
lldpRemSysName.0.1.4 = STRING: gpu-07.example.org""")
    assert (type(event), event.port, event.remote_host, event.remote_port) == (
        Neighbour,
        "Ethernet7/1",
        "gpu-07",
        "41:42:43:44:45:46",
    )


def test_repeated_walks_are_a_series_and_keep_each_switch_to_its_own_names():
    events = walk("""sysName.0 = STRING: a
ifName.1 = STRING: swp1
ifHCInOctets.1 = Counter64: 1
ifHCInOctets.1 = Counter64: 2
ifHCInOctets.1 = Counter64: 3
sysName.0 = STRING: b""")
    assert [(e.switch, e.port, e.value) for e in events] == [
        ("a", "swp1", 1),
        ("a", "swp1", 2),
        ("b", "ifIndex.1", 3),
    ]


@given(
    st.sampled_from(
        [
            "ifName.1 = ",
            "lldpRemPortId.0.1.1 = Hex-STRING: ",
            "ifInOctets.1 = Counter32: ",
            "1.3.6.1.2.1.2.2.1.8.1|",
        ]
    ),
    st.text(),
)
def test_a_damaged_walk_raises_nothing_but_value_error(start, rest):
    try:
        events = walk(start + rest)
    except ValueError:
        events = []
    assert len(events) <= 1


def test_a_user_adds_a_column_and_is_told_of_a_wrong_one(tmp_path):
    row = 'version = 1\n[[snmp]]\noid = "1.3.6.1.4.1.99.1"\nname = "queue_bytes"\nscale = 208\nindex = "%s"\n'
    for name, index in (("good", "{port}.{queue}"), ("bad", "{queue}")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.toml").write_text(row % index)
    line = "1.3.6.1.4.1.99.1.4.3|66|10"
    assert [(e.queue, e.value) for e in walk(line, tables=Tables([tmp_path / "good"]))] == [("3", 2080)]
    with pytest.raises(FabricwatchError, match="index needs"):
        walk(line, tables=Tables([tmp_path / "bad"]))


@pytest.mark.skipif(not CORPUS.is_dir(), reason="needs ../shared")
def test_the_recorded_arista_walk_gives_its_known_values():
    events = parse(CORPUS / "arista-7150s.snmprec")
    pauses = [(e["direction"], e["value"]) for e in events if e.get("priority") == "all"]
    assert pauses == [("tx", 0)] * 53 + [("rx", 0)] * 53
    port = {e.get("name", e["kind"]): e for e in events if e["port"] == "Ethernet47"}
    assert (port["rx_bytes"]["switch"], port["rx_bytes"]["value"]) == ("DUMSYS-87", 1901515835)
    assert (port["link"]["up"], port["neighbour"]["remote_port"]) == (True, "Ethernet23")
