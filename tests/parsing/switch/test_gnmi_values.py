import base64
import json

import pytest

from tests.parsing.switch.switch_text import brief, read

PORT = "interfaces/interface[name=Et1/1]/"
LANZ_CONFIG = "eos_native:LANZ/config/configRecord", {"segmentSize": 200, "maxQueueSize": 5000}
LANZ_RECORD = (
    "eos_native:LANZ/congestion/congestionRecord",
    {"intfName": "Et2", "trafficClass": 3, "queueSize": 90},
)


def update(path, value, source="tor:6030"):
    return {"source": source, "timestamp": 10**18, "updates": [{"Path": path, "values": {"v": value}}]}


def flat(path, record):
    values = {f"{path}/{name}": value for name, value in record.items()}
    return {"timestamp": 10**18, "tags": {"source": "tor"}, "values": values}


def test_lldp_names_the_host_without_its_domain():
    state = {"system-name": "gpu-07.dc.example", "port-id": "ens3", "chassis-id": "x"}
    path = "lldp/interfaces/interface[name=Et1/1]/neighbors/neighbor[id=1]/state"
    assert brief(read(update(path, state), update(path, {"system-name": ""}))) == [
        "tor Et1/1 gpu-07",
        "tor Et1/1 ens3",
    ]


@pytest.mark.parametrize(
    ("status", "expected"),
    [("UP", ["tor Et1/1 up=True"]), ("oc-if:LOWER_LAYER_DOWN", ["tor Et1/1 up=False"]), ("UNKNOWN", [])],
)
def test_a_links_state_is_up_down_or_unknown(status, expected):
    assert brief(read(update(PORT + "state/oper-status", status))) == expected


def test_going_down_and_returning_is_one_link_down():
    before, after = read(*(update(PORT + "state/counters/carrier-transitions", n) for n in (1, 3)))
    assert (after.name, after.value - before.value) == ("link_downs", 1)


def test_two_leaves_for_one_quantity_do_not_take_turns():
    leaves = [
        update(PORT + "ethernet/state/counters/in-crc-errors", 4),
        update(PORT + "state/counters/in-fcs-errors", 9),
    ]
    assert brief(read(*leaves, *leaves)) == ["tor Et1/1 crc_errors 4"] * 2


@pytest.mark.parametrize(("name", "queue"), [("UC3", "3"), ("Et1:3", "3"), ("MC3", "MC3"), ("GOLD", "GOLD")])
def test_a_unicast_queue_is_its_bare_number(name, queue):
    path = f"qos/interfaces/interface[interface-id=Et1]/output/queues/queue[name={name}]/state/dropped-pkts"
    assert brief(read(update(path, 2))) == [f"tor Et1 {queue} queue_drops 2"]


@pytest.mark.parametrize("form", [update, flat])
@pytest.mark.parametrize("order", [(LANZ_CONFIG, LANZ_RECORD), (LANZ_RECORD, LANZ_CONFIG)])
def test_lanz_segments_become_bytes_whichever_record_comes_first(form, order):
    assert brief(read(*(form(*r) for r in order))) == ["tor Et2 3 queue_peak_bytes 18000 capacity=1000000"]


def test_lanz_gives_nothing_without_that_switchs_segment_size():
    assert read(update(*LANZ_CONFIG, source="other"), update(*LANZ_RECORD)) == []


def test_a_queue_is_stormed_only_while_recoveries_lag():
    state = PORT + "ethernet/pfc/watchdog/tx-queues/tx-queue[index=3][queue-type=UNICAST]/state/"
    samples = [(0, 0), (1, 1), (2, 1), (2, 2)]
    events = read(
        *(
            update(state + leaf, n)
            for s in samples
            for leaf, n in zip(("stuck-count", "recovery-count"), s, strict=True)
        )
    )
    assert [event.stormed for event in events[1::2]] == [False, False, True, False]
    assert brief(events[-2:]) == ["tor Et1/1 3 pfc_watchdog_events 2", "tor Et1/1 3 stormed=False"]


def test_a_pool_is_named_by_its_port_field():
    path = "qos/shared-buffer/pools/pool[id=13]/state/data/max-occupancy-since-last-sample"
    assert brief(read(update(path, 77))) == ["tor 13 pool_peak_bytes 77"]


def test_junos_keys_on_nameless_elements_are_read():
    path = (
        "junos/system/linecard/qmon-sw/[name=et-0/0/1:2]/egress/[queue-number=4]/peak-buffer-occupancy-bytes"
    )
    assert brief(read(update(path, 5))) == ["tor et-0/0/1:2 4 queue_peak_bytes 5"]


@pytest.mark.parametrize(
    "message",
    [
        update("COUNTERS/Ethernet*/Queues", {"Ethernet6/1:3": {"SAI_QUEUE_STAT_PACKETS": "9"}}),
        update("COUNTERS_DB:COUNTERS/Ethernet6/1/Queues", {"Ethernet6/1:3": {"SAI_QUEUE_STAT_PACKETS": "9"}}),
        flat("/COUNTERS/Ethernet*/Queues/Ethernet6/1:3", {"SAI_QUEUE_STAT_PACKETS": "9"}),
        {"update": {"timestamp": "1", "prefix": {"target": "COUNTERS_DB"}, "update": [{
            "path": {"elem": [{"name": "COUNTERS"}, {"name": "Ethernet*"}]},
            "val": {"jsonIetfVal": base64.b64encode(b'{"Ethernet6/1:3":{"SAI_QUEUE_STAT_PACKETS":"9"}}').decode()},
        }]}},
    ],
)  # fmt: skip
def test_sonics_values_are_read_in_every_wrapping(message):
    assert brief(read(message, source="tor.json")) == ["tor Ethernet6/1 3 tx_packets 9"]


@pytest.mark.parametrize(
    "text",
    [
        "q,source=tor.dc,interface_id=Et1,name=3 ecn_marked_pkts=42u,other=1.5 1700000000000000000",
        'q,interface_id=Et1,name=3,path=openconfig:/qos/interfaces,source=tor note="a, b=\\"c",queue/state/ecn_marked_pkts=42i 1700000000000',
        "q,/qos/interfaces/interface/output/queues/queue/name=3,interface_id=Et1,name=x,source=tor ecn_marked_pkts=42 1700000000",
        json.dumps({"name": "q", "tags": {"source": "tor", "interface_id": "Et1", "name": "3"}, "fields": {"ecn_marked_pkts": 42}, "timestamp": 1700000000}),
        json.dumps({"metrics": [{"tags": {"source": "tor", "interface_id": "Et1", "name": "3"}, "fields": {"ecn_marked_pkts": 42}, "timestamp": 1700000000000}]}),
    ],
)  # fmt: skip
def test_telegrafs_forms_give_the_same_sample(text):
    events = read(text)
    assert (brief(events), events[0].time) == (["tor Et1 3 ecn_marked_packets 42"], 1_700_000_000)


def test_telegraf_gives_neighbours_and_not_subinterfaces_or_other_inputs():
    assert brief(read(
        'lldp,id=1,name=Et1,source=tor system_name="gpu-1.dc" 1700000000',
        "if,index=0,name=Et1,source=tor in_octets=5u 1700000000",
        "if,name=Et1,path=/interfaces/interface/subinterfaces,source=tor in_octets=5u 1700000000",
        "disk,name=sda,source=host bytes=5i 1700000000",
    )) == ["tor Et1 gpu-1"]  # fmt: skip


def test_a_torn_telegraf_line_is_a_bad_line():
    assert read('q,path=/lldp,source=tor system_name="gp', bad=1) == []
