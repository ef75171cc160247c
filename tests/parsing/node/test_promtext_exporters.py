"""Prometheus text beyond NIC counters: links, GPUs, InfiniBand fabrics and relayed switches."""

import pytest

from fabricwatch.events import Gpu, Link, Neighbour
from fabricwatch.parsing.counter_names import CounterNames
from fabricwatch.parsing.node.gpu import throttle_reasons
from fabricwatch.parsing.node.promtext import PromText

NAMES = CounterNames()
GPU = '{gpu="2",pci_bus_id="00000000:3B:00.0",device="nvidia2",Hostname="n1.example"}'
QUEUE = "qos_interfaces_interface_output_queues_queue_state"


def parse(*lines):
    parser = PromText(NAMES, "s", "here", certain=True)
    return [event for line in lines for event in parser.parse(line, 1)]


def test_exporters_give_link_state():
    assert parse(
        'rdma_port_info{device="mlx5_0",port="1",netdev="eth2",link_layer="Ethernet",state="ACTIVE"} 1',
        'node_infiniband_state_id{device="mlx5_1",port="1"} 1',
        'node_infiniband_state_id{device="mlx5_2",port="1"} 0',
        'nvswitch_interface_oper_state{net_host_name="leaf1",interface="swp1"} 2',
    ) == [
        Link(None, "here", "s", 1, "mlx5_0", port="1", up=True, netdev="eth2", link_layer="Ethernet"),
        Link(None, "here", "s", 1, "mlx5_1", port="1", up=False),
        Link(None, "here", "s", 1, "mlx5_2", port="1"),
        Link(None, None, "s", 1, switch="leaf1", port="swp1", up=False),
    ]


@pytest.mark.parametrize(
    ("metric", "value", "fact"),
    [
        ("GPU_UTIL", 97, {"utilisation": 0.97}),
        ("GPU_TEMP", 88, {"temperature": 88}),
        ("FB_USED", 3, {"memory_used": 3 << 20}),
        ("XID_ERRORS", 79, {"xid": 79}),
        ("CLOCKS_EVENT_REASONS", 0x48, {"throttled": ["thermal"]}),
        ("CLOCK_THROTTLE_REASONS", 1, {"throttled": []}),
    ],
)
def test_each_dcgm_sample_is_one_fact(metric, value, fact):
    assert parse(f"DCGM_FI_DEV_{metric}{GPU} {value}") == [Gpu(None, "n1", "s", 1, 2, "3b000", **fact)]


def test_a_gpus_memory_is_the_sum_of_its_parts():
    events = parse(*(f"DCGM_FI_DEV_FB_{part}{GPU} 2" for part in ("FREE", "USED", "RESERVED")))
    assert [event.memory_total for event in events] == [None, 6 << 20]


@pytest.mark.parametrize("metric", ["GPU_UTIL", "GPU_TEMP", "FB_USED", "CLOCKS_EVENT_REASONS"])
def test_dcgms_marker_for_no_value_is_unknown(metric):
    assert parse(f"DCGM_FI_DEV_{metric}{GPU} {0x7FFFFFF2}") == []


def test_a_hardware_slowdown_is_named_by_its_cause_if_it_has_one():
    assert [throttle_reasons(bits) for bits in (0x8, 0x88, 0x24)] == [
        ["hardware"],
        ["power_brake"],
        ["thermal", "power_cap"],
    ]


def test_infiniband_exporters_guids_become_names_where_those_are_unique():
    *counters, neighbour = parse(
        'infiniband_hca_info{guid="0xb1",hca="n7 HCA-1",lid="4"} 1',
        'infiniband_hca_port_link_downed_total{guid="0xb1",port="1"} 2',
        *(f'infiniband_switch_info{{guid="0xa{n}",switch="leaf",lid="{n}"}} 1' for n in (1, 2)),
        *(f'infiniband_switch_port_transmit_wait_total{{guid="0xa{n}",port="9"}} 5e9' for n in (1, 2)),
        'infiniband_switch_uplink_info{guid="0xa1",port="9",switch="leaf",uplink="n7 HCA-1",uplink_guid="0xb1"} 1',
    )
    assert [(c.host, c.switch, c.port, c.name, c.sticks_at) for c in counters] == [
        ("n7", None, "1", "link_downs", None),
        (None, "leaf", "9", "transmit_wait", None),
        (None, "0x00000000000000a2", "9", "transmit_wait", None),
    ]
    assert neighbour == Neighbour(None, None, "s", 1, "leaf", "9", "n7", "0x00000000000000b1")


@pytest.mark.parametrize(
    ("labels", "switch"),
    [
        ('port_guid="0xa1",port_num="9"', "0x00000000000000a1"),
        ('device_name="leaf",hostname="",node_desc="",port_id="00000000000000a1_9"', "leaf"),
    ],
)
def test_ufms_ports_are_found_by_either_set_of_labels(labels, switch):
    (event,) = parse(f"PortXmitWaitExtended{{{labels}}}  3 1700000000000")
    assert (event.switch, event.port, event.name, event.time) == (switch, "9", "transmit_wait", 1.7e9)


@pytest.mark.parametrize(
    "sample",
    [
        f'gnmic_sub1_{QUEUE}_ecn_marked_pkts{{source="leaf1:6030",interface_interface_id="Et1/1",queue_name="3"}}',
        f'{QUEUE}_ecn_marked_pkts{{source="leaf1",interface_interface_id="Et1/1",queue_name="3"}}',
        'q_ecn_marked_pkts{host="relay",source="leaf1",interface_id="Et1/1",name="3"}',
        'q_state_ecn_marked_pkts{source="leaf1",interface_id="Et1/1",name="3",'
        'path="openconfig:/qos/interfaces/interface/output/queues/queue"}',
        'nvswitch_interface_tc_tx_ecn_marked_tc{net_host_name="leaf1",interface="Et1/1",tc="3"}',
    ],
)
def test_gnmic_telegraf_and_the_collector_agree_on_a_queue(sample):
    (e,) = parse(f"{sample} 42")
    assert (e.host, e.switch, e.port, e.queue, e.name, e.value) == (
        None,
        "leaf1",
        "Et1/1",
        "3",
        "ecn_marked_packets",
        42,
    )


@pytest.mark.parametrize(
    "sample",
    [
        'if_in_discards{source="leaf1",name="Et1",index="0"}',
        'if_in_discards{source="leaf1",name="Et1",path="/elsewhere"}',
        'app_in_discards{source="queue"}',
        'link_down_counter{service="web"}',
        'node_infiniband_physical_state_id{device="mlx5_0",port="1"}',
    ],
)
def test_a_name_that_only_looks_right_gives_nothing(sample):
    assert parse(f"{sample} 1") == []


def test_gnmics_text_values_give_neighbours_and_link_state():
    port, lldp = (
        'source="leaf1:6030",interface_name="Et1"',
        "g_lldp_interfaces_interface_neighbors_neighbor_state",
    )
    assert parse(
        f'{lldp}_system_name{{{port},system_name="n7.example"}} 1',
        f'{lldp}_port_id{{{port},port_id="eth2"}} 1',
        f'g_interfaces_interface_state_oper_status{{{port},oper_status="DOWN"}} 1',
    ) == [
        Neighbour(None, None, "s", 1, "leaf1", "Et1", "n7"),
        Neighbour(None, None, "s", 1, "leaf1", "Et1", None, "eth2"),
        Link(None, None, "s", 1, switch="leaf1", port="Et1", up=False),
    ]
