import json
from datetime import UTC

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabricwatch.events import Counter, Link, Neighbour, Statistic
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Parser, Tally
from fabricwatch.parsing.snapshots import order, series
from fabricwatch.parsing.tables import Tables

TABLES = Tables()
LEAF, ADAPTER = "0x00000000000000a1", "0x00000000000000b2"
CABLE = f"SW    12  9 {LEAF} 4x NDR - CA    40  1 {ADAPTER} ( 'MF0;leaf2:MQM9700/U1' - 'n7 mlx5_3' )\n"


def parse(text, source="saved.txt", tally=None):
    return Parser(TABLES, Calendar(UTC, 1.7e9), source, tally or Tally()).feed(text.encode(), final=True)


def counters(text, *fields, **options):
    found = (event for event in parse(text, **options) if isinstance(event, Counter))
    return [tuple(getattr(event, field) for field in fields) for event in found]


def ethtool(**statistics):
    return "NIC statistics:\n" + "".join(f"     {name}: {value}\n" for name, value in statistics.items())


def perfquery(kind="Port extended", **fields):
    lines = (f"{name + ':':.<33}{value}\n" for name, value in fields.items())
    return f"# {kind} counters: Lid 12 port 9 (CapMask: 0x5A00)\n" + "".join(lines)


@pytest.mark.parametrize(
    ("statistic", "meaning"),
    [
        ("tx_prio5_pause_duration", ("pause_seconds", "tx", "5", 2.0)),
        ("rx_prio3_discards", ("priority_discards", None, "3", 2_000_000)),
        ("rx_pcs_symbol_err_phy", ("fec_uncorrected", None, None, 2_000_000)),
        ("rx_pfc_ena_frames_pri3", ("pause_frames", "rx", "3", 2_000_000)),
        ("rx_fec_corrected_blocks", ("fec_corrected", None, None, 2_000_000)),
        ("link_down_events", ("link_downs", None, None, 2_000_000)),
        ("tx_priority_3_xoff.nic", ("pause_frames", "tx", "3", 2_000_000)),
        ("rx_pripause_2_1us_count", ("pause_seconds", "rx", "2", 2.0)),
    ],
)
def test_each_vendors_ethtool_names_are_understood(statistic, meaning):
    assert counters(ethtool(**{statistic: 2_000_000}), "name", "direction", "priority", "value") == [meaning]


def test_other_statistics_keep_their_own_names():
    text = ethtool(**{"[0]: rx_ucast_packets": 7, "rx_prio3_buf_discard": 1, "rx_prio3_discards": 3})
    assert [(type(event), event.name, event.line) for event in parse(text.replace("\n", "\r\n"))] == [
        (Statistic, "[0]: rx_ucast_packets", 2),
        (Statistic, "rx_prio3_buf_discard", 3),
        (Counter, "priority_discards", 4),
    ]


@pytest.mark.parametrize(
    ("command", "host"),
    [
        ("# ethtool -S eth2", None),
        ("root@n7.example:~# ethtool -S eth2", "n7"),
        ("[me@n7 tmp]$ sudo ethtool -S eth2 | tee x", "n7"),
        ("me@login:~$ ssh n7 ethtool -S eth2", "n7"),
        ("me@login:~$ srun ethtool -S eth2", None),
    ],
)
def test_a_saved_command_names_the_host_and_netdev(command, host):
    assert counters(f"{command}\n{ethtool(rx_prio3_pause=1)}", "host", "device") == [(host, "eth2")]


def test_interleaved_pdsh_output_is_kept_apart():
    lines = zip(*(ethtool(rx_prio3_pause=n).splitlines(True) for n in (1, 2)), strict=True)
    text = "$ pdsh -w n[1-2] ethtool -S eth2\n" + "".join(f"n1: {a}n2: {b}" for a, b in lines)
    assert counters(text, "host", "device", "value") == [("n1", "eth2", 1), ("n2", "eth2", 2)]


def test_unnamed_outputs_are_one_interfaces_only_if_no_count_falls():
    readings = [(500, 1), (90, 70), (600, 2), (95, 70)]
    text = "".join(ethtool(rx_packets=packets, rx_prio3_pause=pauses) for packets, pauses in readings)
    assert counters(text, "device") == [("unnamed-1",), ("unnamed-2",)] * 2


@pytest.mark.parametrize(
    "date", ["1700000000", "# 2023-11-14T23:13:20+01:00", "Tue Nov 14 22:13:20 UTC 2023"]
)
def test_a_date_holds_for_the_next_reading_only(date):
    text = f"$ ethtool -S eth2\n{date}\n{ethtool(rx_prio3_pause=1)}{ethtool(rx_prio3_pause=2)}"
    assert counters(text, "device", "time") == [("eth2", 1.7e9), ("eth2", None)]


def test_text_after_the_statistics_is_not_taken_for_more():
    assert len(parse(ethtool(rx_prio3_pause=1) + "settings\n    layers: 12\n")) == 1


@pytest.mark.parametrize(
    ("early", "late"),
    [("n1-before.txt", "n1-after.txt"), ("pre/x", "post/x"), ("x.20240305T1000", "x.20240305T1005")],
)
def test_files_named_for_their_time_are_one_series_in_order(early, late):
    assert counters(ethtool(rx_prio3_pause=1), "source", source=early) == [(series(late),)]
    assert order(early) < order(late)


def test_files_named_for_different_things_are_not_compared():
    assert len({series(name) for name in ("n1.txt", "n2.txt", "n1-before", "n2-after", "presto")}) == 5


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([{"ifname": "efa_0", "port": 1, "retrans_pkts": 4, "other": 1}], indent=4),
        "link efa_0/1 retrans_pkts 4 other 1 ",
        'n1: [{"ifname":"efa_0","port":1,"retrans_pkts":4}]',
    ],
)
def test_rdma_statistic_is_read_as_json_and_as_text(text):
    assert counters(text, "name", "device", "port", "value") == [("retransmits", "efa_0", "1", 4)]


def test_rdma_link_gives_state_and_netdev():
    entry = {"ifname": "mlx5_1", "port": 1, "state": "DOWN", "physical_state": "DISABLED", "netdev": "eth3"}
    expected = [Link(None, None, "saved.txt", 1, "mlx5_1", port="1", up=False, netdev="eth3")]
    assert parse(json.dumps([entry])) == expected
    assert parse("link mlx5_1/1 state DOWN physical_state DISABLED netdev eth3") == expected


def test_perfquery_counts_words_and_sticks_only_without_x():
    assert counters(perfquery(PortXmitData=10), "switch", "port", "value", "sticks_at") == [
        ("lid-12", "9", 40, None)
    ]
    assert counters(perfquery("Port", LinkDownedCounter=255), "sticks_at") == [(255,)]


def test_narrow_and_extended_totals_are_never_compared():
    assert counters(perfquery("Port", PortXmitWait=5) + perfquery(PortXmitWait=9**12), "value") == [(5,)]


def test_perfquery_gives_fecn_and_becn():
    text = perfquery("PortRcvConCtrl", PortPktRcvFECN=3, PortPktRcvBECN=4)
    assert counters(text, "name", "value") == [("fecn", 3), ("becn", 4)]


def test_ibnetdiscover_gives_neighbours_and_names_the_lids_that_follow():
    neighbour, counter = parse(CABLE + perfquery(PortXmitWait=1))
    assert neighbour == Neighbour(None, None, "saved.txt", 1, "leaf2", "9", "n7", "mlx5_3")
    assert counter.switch == "leaf2"


UFM = (
    "timestamp,source_id,tag,Node_GUID,port_guid,Port_Number,node_description,PortXmitWaitExtended,Link_Down_IB\n"
    f"1700000000500000,{LEAF},,{LEAF},{LEAF},9,Quantum Mellanox Technologies,77,\n"
    f"1700000000500000,{ADAPTER},,{ADAPTER},{ADAPTER},1,n7 mlx5_3,N/A,2\n"
)


def test_ufms_csv_tells_switches_from_adapters_and_leaves_gaps_unknown():
    assert counters(UFM, "time", "switch", "host", "device", "port", "name", "value") == [
        (1700000000.5, LEAF, None, None, "9", "transmit_wait", 77),
        (1700000000.5, None, "n7", "mlx5_3", "1", "link_downs", 2),
    ]


def test_a_row_cut_short_is_counted_as_bad():
    assert len(parse(UFM[:-20], tally=(tally := Tally()))) == 1
    assert "shorter than its header" in tally.first_bad


@pytest.mark.parametrize(
    "text", ["timestamp,loss\n1,0x2", '[{"ifname":"eth0","mtu":1500}]', "link up/1 is fine", "1700000000"]
)
def test_other_text_is_left_alone(text):
    assert (parse(text, tally=(tally := Tally())), tally.recognised) == ([], 0)


@given(st.integers(0, 700), st.integers(0, 9), st.text(',:."\n -9x\0é', max_size=4))
def test_damage_never_gives_a_negative_count_or_a_crash(at, length, junk):
    text = CABLE + perfquery(PortXmitWait=1) + UFM + ethtool(rx_prio3_pause=1) + "link efa_0/1 rx_drops 4"
    assert all(value >= 0 for (value,) in counters(text[:at] + junk + text[at + length :], "value"))
