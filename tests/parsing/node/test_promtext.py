from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from fabricwatch.events import Counter
from fabricwatch.parsing.counter_names import CounterNames
from fabricwatch.parsing.node.promtext import PromText

NAMES = CounterNames()
PORT = 'device="mlx5_2",port="1"'


def parse(line, host="here"):
    return PromText(NAMES, "nics.prom", host).parse(line, 9)


def test_a_recorded_pause_has_its_owner_time_and_base_unit():
    line = f'rdma_roce_pfc_pause_duration_total{{instance="n4.example:9879",{PORT},direction="tx",priority="4"}} 1500 1700000000250\n'
    assert parse(line) == [
        Counter(
            time=1700000000.25,
            host="n4",
            source="nics.prom",
            line=9,
            name="pause_seconds",
            value=0.0015,
            device="mlx5_2",
            port="1",
            direction="tx",
            priority="4",
        )
    ]


@pytest.mark.parametrize(
    ("metric", "name", "value"),
    [
        ("rdma_port_rcv_data_total", "rx_bytes", 400),
        ("node_infiniband_port_data_received_bytes_total", "rx_bytes", 100),
        ("rdma_np_ecn_marked_roce_packets_total", "ecn_marked_packets", 100),
        ("rdma_rxecnmrkd_total", "ecn_marked_packets", 100),
        ("node_infiniband_np_ecn_marked_roce_packets_received_total", "ecn_marked_packets", 100),
        ("node_infiniband_port_packets_received_total", "rx_packets", 100),
    ],
)
def test_exporters_agree_on_names_and_units(metric, name, value):
    (event,) = parse(f"{metric}{{{PORT}}} 1e+02")
    assert (event.name, event.value, event.time, event.host) == (name, value, None, "here")
    assert type(event.value) is int


@pytest.mark.parametrize(
    ("statistic", "expected"),
    [
        ("received_prio3_pause", ("pause_frames", "rx", "3")),
        ("transmitted_global_pause_duration", ("pause_seconds", "tx", "link")),
        ("pfc_pri5_received_duration_us", ("pause_seconds", "rx", "5")),
        ("transmitted_priority_0_xoff_nic", ("pause_frames", "tx", "0")),
        ("frames_received_pripause", ("pause_frames", "rx", "all")),
    ],
)
def test_node_exporters_ethtool_statistics_belong_to_the_netdev(statistic, expected):
    (event,) = parse(f'node_ethtool_{statistic}{{device="eth7"}} 3')
    assert (event.name, event.direction, event.priority, event.device, event.port) == (
        *expected,
        "eth7",
        None,
    )


@pytest.mark.parametrize(
    ("labels", "host"),
    [
        ('instance="10.1.2.3:9100"', "10.1.2.3"),
        ('instance="[fd00::5]:9100"', "fd00::5"),
        ('instance="10.1.2.3:9100",hostname="n1.example"', "n1"),
        ('instance="localhost:9100"', "here"),
        ('instance=""', "here"),
    ],
)
def test_the_host_comes_from_the_labels_if_they_name_one(labels, host):
    assert parse(f"rdma_np_cnp_sent_total{{{labels},{PORT},}} 1")[0].host == host


@pytest.mark.parametrize("stamp", ["1700000000000", "1700000000", "1700000000.0", "1.7e9"])
def test_stamps_are_read_in_both_prometheus_and_openmetrics_units(stamp):
    assert parse(f"rdma_np_cnp_sent_total{{{PORT}}} 1 {stamp}")[0].time == 1.7e9


def test_a_width_is_claimed_only_while_the_value_fits_it():
    assert parse(f"rdma_link_downed_total{{{PORT}}} 255")[0].sticks_at == 255
    assert parse(f"rdma_link_downed_total{{{PORT}}} 256")[0].sticks_at is None
    assert parse(f"rdma_local_ack_timeout_err_total{{{PORT}}} 5")[0].wraps_at == 2**32
    assert parse(f"rdma_local_ack_timeout_err_total{{{PORT}}} {2**32}")[0].wraps_at is None


def test_a_quantity_with_two_names_arrives_under_one():
    parser = PromText(NAMES, "s")
    scrape = [f"rdma_link_downed_total{{{PORT}}} 1", f"rdma_phy_link_down_events_total{{{PORT}}} 40"]
    assert [event.value for line in scrape * 2 for event in parser.parse(line, 1)] == [1, 1]


@pytest.mark.parametrize(
    "line",
    [
        "# HELP go_goroutines Number of goroutines.",
        "# TYPE go_goroutines gauge",
        'node_network_receive_packets_total{device="eth7"} 5',
        'node_ethtool_received_packets_total{device="eth7"} 5',
        f'rdma_netdev_prio_ecn_marked_total{{{PORT},priority="3"}} 5',
        f"rdma_np_cnp_sent_total{{{PORT}}} NaN",
        'request_seconds_bucket{le="+Inf"} 3 # {trace="a"} 0.5',
    ],
)
def test_other_prometheus_text_gives_nothing(line):
    assert parse(line) == []


@pytest.mark.parametrize(
    "line",
    [
        "",
        "step 100",
        "world_size 8",
        "n1:12:12 [0] NCCL INFO Using network IB",
        "# nThread 1 nGpus 1 minBytes 8",
        "#",
        '{"kind":"counter"}',
        "Config{lr=3} 4",
        "a{" + 'b="c",' * 50_000,
    ],
    ids=lambda line: line[:20],
)
def test_log_lines_are_not_prometheus_text(line):
    assert parse(line) is None


def test_a_bare_sample_is_recognised_after_a_header():
    parser = PromText(NAMES, "s")
    assert [parser.parse(line, 1) for line in ("# TYPE up gauge", "up 1", "# EOF")] == [[], [], []]


@pytest.mark.parametrize(
    "line",
    [
        'rdma_np_cnp_sent_total{device="mlx',
        f"rdma_np_cnp_sent_total{{{PORT}}}",
        f"rdma_np_cnp_sent_total{{{PORT}}} -1",
        f"rdma_np_cnp_sent_total{{{PORT}}} +Inf",
        f"rdma_np_cnp_sent_total{{{PORT}}} 1 1e999",
        "rdma_np_cnp_sent_total 1",
        f'rdma_roce_pfc_pause_frames_total{{{PORT},direction="up",priority="3"}} 1',
        f'rdma_roce_pfc_pause_frames_total{{{PORT},direction="rx",priority="9"}} 1',
        f'rdma_roce_pfc_pause_frames_total{{{PORT},direction="rx"}} 1',
    ],
)
def test_a_malformed_known_metric_is_an_error_that_names_it(line):
    with pytest.raises(ValueError, match=r"^rdma_\w+_total: "):
        parse(line)


@given(st.text('a"\\\n,{}= #é', min_size=1), st.integers(0, 2**53))
def test_what_the_official_client_writes_is_read_back(device, value):
    registry = CollectorRegistry()
    Gauge("rdma_np_cnp_sent_total", "x", ["device"], registry=registry).labels(device).set(value)
    (event,) = parse(generate_latest(registry).decode().split("\n")[2])
    assert (event.device, event.value) == (device, value)


@given(st.integers(0, 70), st.integers(0, 5), st.text('"\\{},= 1e.-é', max_size=4))
def test_a_damaged_line_raises_nothing_but_value_error(at, length, junk):
    line = f"rdma_np_cnp_sent_total{{{PORT}}} 12 1700000000000"
    with suppress(ValueError):
        parse(line[:at] + junk + line[at + length :])
