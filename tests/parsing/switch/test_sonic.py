from itertools import pairwise

import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.switch.sonic_db import At
from fabricwatch.parsing.switch.sonic_pace import Pacer
from tests.parsing.switch.switch_text import brief, read

DUMP = {
    "COUNTERS_PORT_NAME_MAP": {"Ethernet0": "oid:1", "Ethernet4": "oid:gone"},
    "COUNTERS_QUEUE_NAME_MAP": {"Ethernet0:3": "oid:2"},
    "COUNTERS_BUFFER_POOL_NAME_MAP": {"lossless": "oid:3"},
    "COUNTERS:oid:1": {
        "EST_PORT_STAT_PFC_3_RX_PAUSE_DURATION_US": "7",
        "SAI_PORT_STAT_PFC_3_RX_PAUSE_DURATION_US": "2000000",
        "SAI_PORT_STAT_IF_IN_OCTETS": "N/A",
        "SAI_PORT_STAT_IF_OUT_OCTETS": str(2**70),
    },
    "COUNTERS:oid:2": {"SAI_QUEUE_STAT_SHARED_WATERMARK_BYTES": "10", "PFC_WD_STATUS": "stormed"},
    "PERSISTENT_WATERMARKS:oid:2": {"SAI_QUEUE_STAT_SHARED_WATERMARK_BYTES": "90"},
    "USER_WATERMARKS:oid:2": {"SAI_QUEUE_STAT_SHARED_WATERMARK_BYTES": "50"},
    "COUNTERS:oid:3": {"SAI_BUFFER_POOL_STAT_WATERMARK_BYTES": "5"},
    "BUFFER_POOL|lossless": {"size": "100"},
    "PORT_TABLE:Ethernet0": {"oper_status": "down"},
    "LLDP_ENTRY_TABLE:Ethernet0": {"lldp_rem_sys_name": "gpu-1.dc", "lldp_rem_port_id": "ens1"},
}


@pytest.mark.parametrize(
    "dump", [DUMP, {key: {"type": "hash", "ttl": -1, "value": v} for key, v in DUMP.items()}]
)
def test_a_dump_gives_each_quantity_once_under_the_files_name(dump):
    assert brief(read(dump)) == [
        "tor7 Ethernet0 pause_seconds rx 3 2.0",
        "tor7 Ethernet0 3 queue_peak_bytes 10",
        "tor7 Ethernet0 3 stormed=True",
        "tor7 Ethernet0 3 queue_watermark_bytes 50",
        "tor7 lossless pool_peak_bytes 5 capacity=100",
        "tor7 Ethernet0 up=False",
        "tor7 Ethernet0 gpu-1 ens1",
    ]


@pytest.mark.parametrize(
    "fields", [{"IF_IN_ERRORS": "9", "DOT3_STATS_FCS_ERRORS": "7"}, {"IF_IN_ERRORS": "7"}]
)
def test_crc_errors_come_from_the_fields_that_community_sonic_polls(fields):
    counters = {f"SAI_PORT_STAT_{name}": value for name, value in fields.items()}
    dump = {"COUNTERS_PORT_NAME_MAP": {"Ethernet0": "oid:1"}, "COUNTERS:oid:1": counters}
    assert brief(read(dump)) == ["tor7 Ethernet0 crc_errors 7"]


def test_a_dump_without_names_is_a_bad_line():
    assert read({"COUNTERS:oid:1": DUMP["COUNTERS:oid:1"]}, bad=1) == []


def test_a_site_can_name_more_fields(tmp_path):
    (tmp_path / "a.toml").write_text('version = 1\n[[sonic]]\nfield = "SAI_X"\nname = "link_downs"')
    assert brief(read({"Eth1": {"SAI_X": "2"}}, folders=[tmp_path])) == ["tor7 Eth1 link_downs 2"]


def test_a_pause_row_without_a_direction_is_refused(tmp_path):
    (tmp_path / "a.toml").write_text('version = 1\n[[sonic]]\nfield = "SAI_X"\nname = "pause_frames"')
    with pytest.raises(FabricwatchError, match="needs a direction"):
        read({"Eth1": {"SAI_X": "2"}}, folders=[tmp_path])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_saved_session_is_read_table_by_table(newline):
    session = """\
admin@leaf9:~$ show pfc counters
Last cached time was 2025-01-01T00:00:00
  Port Tx    PFC0    PFC1
---------  ------  ------
Ethernet0     N/A   1,200

admin@leaf9:~$ show queue counters
     Port    TxQ    Counter/pkts    Counter/bytes    Drop/pkts    Drop/bytes
---------  -----  --------------  ---------------  -----------  ------------
Ethernet0    UC3               5              N/A            1            64
Ethernet0   VOQ3               9                9            9             9
Ingress shared pool occupancy per PG: (Namespace asic1)
     Port    PG3
---------  -----
Ethernet4     88
Shared pool maximum occupancy:
    Pool    Bytes
--------  -------
lossless       70
      QUEUE    STATUS    STORM DETECTED/RESTORED    TX OK/DROP
-----------  --------  -------------------------  ------------
Ethernet8:4   stormed                        3/2           1/1
the end
Ethernet0     1     2     3
"""
    assert brief(read(session.replace("\n", newline))) == [
        "leaf9 Ethernet0 pause_frames tx 1 1200",
        "leaf9 Ethernet0 3 tx_packets 5",
        "leaf9 Ethernet0 3 queue_drops 1",
        "leaf9 Ethernet4 3 pg_watermark_bytes 88",
        "leaf9 lossless pool_watermark_bytes 70",
        "leaf9 Ethernet8 4 pfc_watchdog_events 3",
        "leaf9 Ethernet8 4 stormed=True",
    ]


def test_a_row_that_was_cut_short_is_a_bad_line():
    assert read("Port Rx  PFC0  PFC1  PFC2", "Ethernet0  1  2", bad=1) == []


@pytest.mark.parametrize(
    "stamp", ["Jan  2 03:04:05.123456", "2025 Jan  2 03:04:05.123456", "2025-01-02T03:04:05+00:00"]
)
def test_the_watchdogs_syslog_lines_start_and_end_a_storm(stamp):
    start = f"{stamp} leaf2.dc NOTICE swss#orchagent: :- act: PFC Watchdog "
    place = " on port Ethernet8, queue index 3, queue id 0x15 and port id 0x10."
    events = read(f"{start}detected PFC storm{place}", f"{start}storm restored{place}")
    assert brief(events) == ["leaf2 Ethernet8 3 stormed=True", "leaf2 Ethernet8 3 stormed=False"]
    assert events[0].time == 1735787045


def passed(name, value_at, every, seconds):
    pacer = Pacer()
    return [
        (event.time, event.value)
        for now in range(0, seconds, every)
        for event in pacer.fresh([At(now, "s", 0, "tor").sample(name, value_at(now), "Ethernet0", "3")], now)
    ]


@pytest.mark.parametrize("every", [1, 3, 5, 10])
@pytest.mark.parametrize("phase", [0, 4, 9])
def test_steady_traffic_shows_no_zero_and_no_spike_however_often_it_is_read(every, phase):
    samples = passed("tx_packets", lambda now: (now + phase) // 10 * 1000, every, 300)
    rates = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(samples)]
    assert len(rates) >= 28
    assert 80 < min(rates) <= max(rates) < 120


def test_an_idle_queue_is_still_reported():
    assert passed("tx_packets", lambda _: 5, 10, 50) == [(0, 5), (20, 5), (40, 5)]


def test_one_bursts_watermark_is_seen_once():
    samples = passed("queue_peak_bytes", lambda now: 9000 if 60 <= now < 120 else 0, 10, 130)
    assert samples == [(0, 0), (60, 9000), (120, 0)]


def test_the_watchdog_is_never_held_back():
    assert len(passed("pfc_watchdog_events", lambda now: now, 1, 5)) == 5
