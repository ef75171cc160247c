"""Public captures and fixtures of gNMI, Telegraf and SONiC, where a copy lies beside the repository."""

import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from fabricwatch.events import AnyEvent
from tests.parsing.switch.switch_text import brief

CORPUS = Path(__file__).parents[4] / "shared/corpus/fabric"
JUNOS = ["xe-0/0/0:0 0 queue_peak_bytes 416", "xe-0/0/0:0 6 queue_peak_bytes 624"]
EXPECTED = {
    "gnmi/gnmic-subscribe-arista.json": ("10.20.30.67", ["Management1 rx_packets 21151398"]),
    "gnmi/ifcounters.protojson": ("ifcounters", ["Ethernet35 rx_bytes 0", "Ethernet35 crc_errors 0"]),
    "gnmi/junos-qmon.protojson": ("junos-qmon", JUNOS),
    "telegraf/ifcounters.lp": ("127.0.0.1", ["Ethernet35 rx_bytes 0"]),
    "telegraf/junos-qmon.lp": ("127.0.0.1", JUNOS),
    "sonic-db/utilities-counters_db.json": ("utilities-counters_db", [
        "Ethernet0 pause_frames rx 3 203", "Ethernet0 pause_frames tx 3 213", "Ethernet0 1 ecn_marked_packets 39",
        "Ethernet0 1 tx_packets 60", "Ethernet0 1 queue_watermark_bytes 2056704"]),
    "sonic-db/snmpagent-counters_db.json": ("snmpagent-counters_db", ["Ethernet0 pause_frames rx 3 4"]),
    "sonic-gnmi/port.json": ("port", ["unknown pause_frames rx 7 2"]),
    "sonic-gnmi/queues.json": ("queues", ["Ethernet68 1 queue_peak_bytes 64", "Ethernet68 1 queue_watermark_bytes 192"]),
    "sonic-gnmi/wildcard-pfc7-alias.json": ("wildcard-pfc7-alias", [
        "Ethernet1/1 pause_frames rx 7 1", "Ethernet68/1 pause_frames rx 7 2"]),
    "sonic-gnmi/pg-watermarks.json": ("pg-watermarks", ["Ethernet16 5 pg_peak_bytes 0", "Ethernet16 5 headroom_peak_bytes 0"]),
    "sonic-show/pfc-counters.txt": ("pfc-counters", ["Ethernet0 pause_frames rx 0 1200", "Ethernet8 pause_frames tx 3 813"]),
    "sonic-show/queue-watermark-unicast.txt": ("queue-watermark-unicast", [
        "Ethernet0 0 queue_watermark_bytes 2057328", "Ethernet8 9 queue_watermark_bytes 7696"]),
    "sonic-show/pg-watermark-headroom-multiasic.txt": ("pg-watermark-headroom-multiasic", [
        "Ethernet4 3 headroom_watermark_bytes 203", "Ethernet-BP256 0 headroom_watermark_bytes 100"]),
    "sonic-show/pfcwd-stats.txt": ("pfcwd-stats", [
        "Ethernet0 3 stormed=True", "Ethernet0 3 pfc_watchdog_events 1", "Ethernet4 3 stormed=False",
        "Ethernet8 4 stormed=True", "Ethernet8 4 pfc_watchdog_events 3"]),
    "sonic-show/queue-wredcounters.txt": ("queue-wredcounters", ["Ethernet0 1 ecn_marked_packets 39"]),
}  # fmt: skip


@pytest.mark.skipif(not CORPUS.is_dir(), reason="the corpus is not here")
def test_every_file_gives_its_published_values():
    command = [sys.executable, "-m", "fabricwatch", "parse", *(CORPUS / name for name in EXPECTED)]
    done = subprocess.run(command, capture_output=True, check=True)
    assert done.stderr == b""
    events = msgspec.json.Decoder(AnyEvent).decode_lines(done.stdout)
    for name, (switch, samples) in EXPECTED.items():
        found = set(brief(event for event in events if event.source.endswith(name)))
        assert {f"{switch} {sample}" for sample in samples} - found == set(), name
