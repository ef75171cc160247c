"""Saved NIC data through the command line, public captures included."""

import json
import subprocess
from pathlib import Path

import pytest

from fabricwatch.sources.node.saved_sysfs import saved_trees
from support.fake_sysfs import FakeSysfs
from support.planted import command_line
from support.services import DEADLINE

CORPUS = Path(__file__).parents[4] / "shared/corpus/fabric"


def parse(*paths):
    command = command_line("parse", *paths)
    output = subprocess.run(command, capture_output=True, check=True, timeout=DEADLINE).stdout
    return [json.loads(line) for line in output.splitlines()]


def test_a_tree_is_found_under_any_name_and_takes_only_its_devices_files():
    device = {"copy/mlx5_0/fw_ver", "copy/mlx5_0/ports/1/counters/link_downed"}
    assert saved_trees([*device, "copy/job.log", "app/ports/1/log"]) == {"copy": device}


def test_two_copies_of_a_tree_come_in_order_under_the_host_saved_with_them(tmp_path):
    for when, downs in (("before", 1), ("after", 4)):
        tree = FakeSysfs(tmp_path / when / "sys")
        tree.add("mlx5_0", files=[])
        tree.set("mlx5_0", "counters/link_downed", downs)
        tree.write("../hostname", "n7.example")
    counters = [event for event in parse(tmp_path) if event["kind"] == "counter"]
    assert [(c["host"], c["time"], c["value"]) for c in counters] == [("n7", None, 1), ("n7", None, 4)]


@pytest.mark.parametrize(("names", "fires"), [(("before", "after"), True), (("n1", "n2"), False)])
def test_two_ethtool_files_compare_only_if_their_names_say_they_are_of_one_host(tmp_path, names, fires):
    for name, pauses in zip(names, (5, 900), strict=True):
        (tmp_path / f"{name}.txt").write_text(f"NIC statistics:\n     rx_prio3_pause: {pauses}\n")
    assert any(event.get("name") == "PfcPauseFrames" for event in parse(tmp_path)) == fires


@pytest.fixture(scope="module")
def corpus():
    if not CORPUS.is_dir():
        pytest.skip("the public captures are not beside the repository")
    return parse(*(CORPUS / name for name in ("sysfs", "ethtool", "rdma", "perfquery", "prometheus", "ufm")))


def matching(events, source, **fields):
    return [e for e in events if source in e["source"] and fields.items() <= e.items()]


@pytest.mark.parametrize(
    ("source", "fields"),
    [
        ("sysfs/h100", {"device": "mlx5_0", "name": "tx_bytes", "value": 921770677727356}),
        ("sysfs/h100", {"device": "mlx5_0", "name": "transmit_wait", "value": 2489603687}),
        ("sysfs/h100", {"device": "mlx5_1", "name": "link_downs", "value": 255, "sticks_at": 255}),
        ("sysfs/h100", {"device": "mlx5_bond_0", "link_layer": "Ethernet"}),
        ("sysfs/legacy", {"device": "mlx4_0", "port": "1", "name": "transmit_wait", "value": 4294967295}),
        ("sysfs/legacy", {"device": "mlx4_0", "port": "1", "name": "tx_bytes", "value": 4 * 3733440}),
        ("sysfs/efa", {"name": "rx_bytes", "value": 123}),
        ("sysfs/efa", {"name": "tx_bytes", "value": 456}),
        ("ionic-pf", {"kind": "statistic", "name": "rx_packets", "value": 3116274}),
        ("ionic-pf", {"name": "frames_rx_ok", "value": 69867940032}),
        ("ionic-pf", {"name": "pause_frames", "direction": "rx", "priority": "all", "value": 0}),
        ("ionic-vf", {"name": "rx_packets", "value": 3064455}),
        ("ionic-vf", {"name": "frames_rx_ok", "value": 69867940174}),
        ("odd-names", {"device": "eth0", "name": "rx_discards", "value": 12028}),
        ("odd-names", {"name": "duplicate metric", "value": 1}),
        ("odd-names", {"name": "duplicate_metric", "value": 2}),
        ("rdma/link", {"device": "ionic_0", "netdev": "benic8p1", "up": True}),
        ("hca-extended", {"switch": "lid-2052", "name": "transmit_wait", "value": 41864608}),
        ("hca-extended", {"name": "tx_discards", "value": 20046}),
        ("two-ports", {"port": "1", "name": "transmit_wait", "value": 22730501}),
        ("two-ports", {"port": "2", "name": "transmit_wait", "value": 36510964}),
        ("ibnetdiscover", {"switch": "ib-i1l1s01", "port": "10", "remote_host": "o0001"}),
        ("e2e", {"device": "mlx4_0", "port": "1", "name": "transmit_wait", "value": 4294967295}),
        ("h100.prom", {"device": "mlx5_1", "name": "tx_bytes", "value": 921770677727356}),
        ("h100.prom", {"device": "mlx5_1", "kind": "link", "speed": 5e10}),
        ("ufm", {"switch": "0x0c42a103007ab890", "name": "tx_packets", "value": 14190}),
        ("ufm", {"switch": "0x0c42a103007ab890", "name": "transmit_wait", "value": 0}),
    ],
)
def test_public_captures_give_their_known_values(corpus, source, fields):
    assert matching(corpus, source, **fields)


def test_public_captures_give_all_their_ports_and_no_alert(corpus):
    assert [
        len(matching(corpus, "rdma/statistic", name="ecn_marked_packets")),
        len(matching(corpus, "rdma/link")),
        len(matching(corpus, "e2e")),
        len(matching(corpus, "h100.prom")),
        len(matching(corpus, "ufm", name="transmit_wait")),
        len(matching(corpus, "sysfs/h100", link_layer="Ethernet")),
        len(matching(corpus, "sysfs/legacy", device="i40iw0", name="tx_bytes")),
        len(matching(corpus, "", kind="alert")),
    ] == [12, 4, 51, 225, 6, 1, 0, 0]
