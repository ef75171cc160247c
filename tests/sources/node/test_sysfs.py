import time

import pytest

from fabricwatch.config import Config
from fabricwatch.engine import Engine
from fabricwatch.events import Counter, Link
from fabricwatch.parsing.counter_names import CounterNames
from fabricwatch.sources.node.sysfs import LINK_REPEAT_SECONDS, RESCAN_SECONDS, REST_SECONDS, TRIES, NicReader
from support.fake_sysfs import FakeSysfs
from support.logs import T, tables

NAMES = CounterNames()
WAIT = "counters/port_xmit_wait"


@pytest.fixture
def tree(tmp_path):
    tree = FakeSysfs(tmp_path)
    tree.add("mlx5_0", "eth7")
    tree.statistics["eth7"] = {"rx_prio3_pause": 4}
    return tree


@pytest.fixture
def reader(tree):
    return NicReader(tree.root, "n1", NAMES, ethtool=tree.ethtool)


def counters(events):
    return [event for event in events if isinstance(event, Counter)]


def links(events):
    return [(e.port, e.up, e.netdev, e.address, e.link_layer) for e in events if isinstance(e, Link)]


def values(events, name, by="device"):
    return [(getattr(event, by), event.value) for event in counters(events) if event.name == name]


def test_sysfs_and_ethtool_counters_arrive_under_one_port_and_time(tree, reader):
    tree.set("mlx5_0", "counters/port_rcv_data", 2**55 + 1)
    tree.set("mlx5_0", "counters/port_rcv_packets", 1000)
    tree.set("mlx5_0", "hw_counters/np_ecn_marked_roce_packets", 7)
    tree.statistics["eth7"] |= {"tx_prio3_pause_duration": 2500, "rx_packets": 5, "rx_pause_ctrl_phy": 4}
    events = reader.poll(50.0)
    assert {(e.time, e.host, e.device, e.port) for e in events} == {(50.0, "n1", "mlx5_0", "1")}
    assert [(e.name, e.direction, e.priority, e.value) for e in counters(events) if e.value] == [
        ("pause_frames", "rx", "3", 4),
        ("pause_seconds", "tx", "3", 0.0025),
        ("ecn_marked_packets", None, None, 7),
        ("rx_packets", None, None, 1000),
        ("rx_bytes", None, None, 2**57 + 4),
    ]
    assert (reader.ports, reader.blind_spots) == (1, [])


def test_devices_are_followed_as_they_come_and_go(tree, reader):
    reader.poll(0)
    tree.add("rocep1s0", "eth8")
    assert {event.device for event in reader.poll(1)} == {"mlx5_0", "rocep1s0"}
    tree.remove("mlx5_0")
    assert {event.device for event in reader.poll(2)} == {"rocep1s0"}
    tree.remove("rocep1s0")
    assert (reader.poll(3), reader.ports) == ([], 0)


def test_a_counter_that_appears_later_is_found(tree, reader):
    reader.poll(0)
    tree.set("mlx5_0", "counters/symbol_error", 2)
    assert values(reader.poll(RESCAN_SECONDS), "symbol_errors") == [("mlx5_0", 2)]


def test_a_node_without_rdma_says_so(tmp_path):
    reader = NicReader(tmp_path, "n1", NAMES)
    assert reader.poll(0) == []
    assert reader.blind_spots == [f"no NIC counters: no RDMA device in {tmp_path}/class/infiniband"]


def test_excluded_devices_are_not_read(tree):
    tree.add("irdma0")
    assert {event.device for event in NicReader(tree.root, "n1", NAMES, ["mlx5_*"]).poll(0)} == {"irdma0"}


def test_a_file_that_never_worked_is_absent_and_left_alone_until_the_device_returns(tree, reader):
    tree.set("mlx5_0", WAIT, "N/A (no PMA)")
    assert values(reader.poll(0), "transmit_wait") == []
    tree.set("mlx5_0", WAIT, 3)
    assert values(reader.poll(1e6), "transmit_wait") == []
    tree.remove("mlx5_0")
    reader.poll(1e6 + 1)
    tree.add("mlx5_0")
    assert values(reader.poll(1e6 + 2), "transmit_wait") == [("mlx5_0", 0)]


def test_a_read_error_costs_only_that_counter(tree, reader):
    (tree.root / "class/infiniband/mlx5_0/ports/1/counters/symbol_error").mkdir()
    events = reader.poll(0)
    assert (values(events, "symbol_errors"), values(events, "transmit_wait")) == ([], [("mlx5_0", 0)])


@pytest.mark.parametrize(("failures", "back_at"), [(TRIES - 1, TRIES), (TRIES, TRIES + REST_SECONDS)])
def test_a_file_that_stops_working_gets_a_few_tries_and_then_a_rest(tree, reader, failures, back_at):
    reader.poll(0)
    tree.set("mlx5_0", WAIT, "broken")
    for now in range(1, failures + 1):
        assert values(reader.poll(now), "transmit_wait") == []
    tree.set("mlx5_0", WAIT, 3)
    times = range(failures + 1, 1000)
    assert next(now for now in times if values(reader.poll(now), "transmit_wait")) == back_at


@pytest.mark.parametrize("content", ["", 2**64 - 1])
def test_a_missing_value_is_absent_for_that_poll_only(tree, reader, content):
    tree.set("mlx5_0", WAIT, content)
    assert values(reader.poll(0), "transmit_wait") == []
    tree.set("mlx5_0", WAIT, 3)
    assert values(reader.poll(1), "transmit_wait") == [("mlx5_0", 3)]


def test_a_quantity_with_several_names_is_read_once_and_never_changes_its_name(tree, reader):
    tree.add("bnxt_re0", files=["hw_counters/rx_pkts"])
    tree.set("bnxt_re0", "hw_counters/rx_roce_only_pkts", 8)
    tree.statistics["eth7"]["link_down_events_phy"] = 300
    events = reader.poll(0)
    assert values(events, "rx_packets") == [("bnxt_re0", 8), ("mlx5_0", 0)]
    assert values(events, "link_downs") == [("mlx5_0", 300)]
    del tree.statistics["eth7"]
    assert values(reader.poll(1), "link_downs") == []


def test_pauses_are_read_beneath_a_vlan_from_each_member_of_a_bond(tree, reader):
    tree.set("mlx5_0", "gid_attrs/ndevs/0", "bond0.5")
    for upper, lower in (("bond0.5", "bond0"), ("bond0", "eth7"), ("bond0", "eth8")):
        tree.write(f"class/net/{upper}/lower_{lower}", "")
    tree.statistics["eth8"] = {"rx_prio3_pause": 9}
    assert values(reader.poll(0), "pause_frames", by="port") == [("eth7", 4), ("eth8", 9)]


def test_ports_without_gids_find_their_netdevs_through_the_pci_device(tree, reader):
    tree.remove("mlx5_0")
    for port, netdev in ((1, "eth9"), (2, "eth8")):
        tree.add("mlx4_0", port=port)
        tree.write(f"class/infiniband/mlx4_0/device/net/{netdev}/dev_port", port - 1)
        tree.statistics[netdev] = {"rx_global_pause": port * 10}
    assert values(reader.poll(0), "pause_frames", by="port") == [("1", 10), ("2", 20)]


def test_a_virtual_function_does_not_repeat_its_physical_ports_pauses(tree, reader):
    tree.add("mlx5_9", "eth7v0")
    tree.statistics["eth7v0"] = tree.statistics["eth7"]
    tree.write("class/infiniband/mlx5_9/device/physfn/net/eth7/ifindex", 2)
    assert values(reader.poll(0), "pause_frames") == [("mlx5_0", 4)]
    assert reader.blind_spots == []


def test_blind_spots_say_what_is_missing_where_and_why(tree, reader):
    tree.add("mlx5_1", "eth8")
    for device in ("mlx5_2", "mlx5_3"):
        tree.add(device, link_layer="InfiniBand", files=["counters/port_rcv_packets"])
    tree.add("mlx5_4", files=["counters/link_downed"])
    del tree.statistics["eth7"]
    reader.poll(0)
    assert reader.blind_spots == [
        "no pause counters on mlx5_0: the netdev is not in this network namespace",
        "no pause counters on mlx5_1: PFC is off, or the driver's names are not known",
        "no pause or ECN counters on mlx5_2, mlx5_3: the link is InfiniBand",
        "no pause counters on mlx5_4: the netdev is unknown, or in another network namespace",
        "no ECN counters on mlx5_4: the driver or firmware offers none that can be read",
        "no RDMA packet counts on mlx5_4: the driver or firmware offers none that can be read",
    ]


def test_a_containers_own_sysfs_is_not_blamed_on_the_driver(tree, reader):
    tree.add("mlx5_1", "eth7", files=[])
    reader.poll(0)
    assert len(reader.blind_spots) == 2
    assert all("mount the host's /sys" in spot for spot in reader.blind_spots)


def test_a_driver_that_is_slow_to_give_its_statistics_is_asked_less_often(tree):
    def slow(netdev):
        time.sleep(0.06)
        return tree.ethtool(netdev)

    reader = NicReader(tree.root, "n1", NAMES, ethtool=slow)
    polls = [reader.poll(second) for second in (0, 1, 2, 3, 4, 13)]
    assert [bool(values(events, "pause_frames")) for events in polls] == [
        True,
        True,
        True,
        False,
        False,
        True,
    ]
    assert all(values(events, "rx_packets") for events in polls)
    assert reader.blind_spots == []


def test_a_fake_tree_does_not_borrow_a_real_interface_of_the_same_name(tree):
    tree.set("mlx5_0", "gid_attrs/ndevs/0", "lo")
    (reader := NicReader(tree.root, "n1", NAMES)).poll(0)
    assert reader.blind_spots == ["no pause counters on mlx5_0: the netdev is not in this network namespace"]


def test_a_link_is_told_at_first_on_a_change_and_once_a_minute(tree, reader):
    tree.write("class/net/eth7/address", "02:00:00:00:00:07")
    assert links(reader.poll(0)) == [("1", True, "eth7", "02:00:00:00:00:07", "Ethernet")]
    assert links(reader.poll(1)) == []
    tree.set("mlx5_0", "state", "1: DOWN")
    assert [link[1] for link in links(reader.poll(2))] == [False]
    assert [now for now in range(3, 100) if links(reader.poll(now))] == [2 + LINK_REPEAT_SECONDS]


def test_a_state_that_cannot_be_read_is_unknown_and_not_down(tree, reader):
    (state := tree.root / "class/infiniband/mlx5_0/ports/1/state").unlink()
    state.mkdir()
    assert [link[1] for link in links(reader.poll(0))] == [None]


def test_an_infiniband_ports_address_is_its_guid(tree, reader):
    tree.remove("mlx5_0")
    tree.add("mlx5_1", link_layer="InfiniBand")
    tree.set("mlx5_1", "gids/0", "fe80:0000:0000:0000:0002:c903:00ab:cdef")
    assert links(reader.poll(0)) == [("1", True, None, "0x0002c90300abcdef", "InfiniBand")]


def test_each_member_of_a_bond_has_its_own_state_and_address(tree, reader):
    tree.set("mlx5_0", "gid_attrs/ndevs/0", "bond0")
    for member, state in (("eth7", "up"), ("eth8", "down")):
        tree.write(f"class/net/bond0/lower_{member}", "")
        tree.write(f"class/net/{member}/operstate", state)
        tree.write(f"class/net/{member}/address", "shared")
        tree.write(f"class/net/{member}/bonding_slave/perm_hwaddr", f"own-{member}")
    assert [link[:4] for link in links(reader.poll(0))] == [
        ("1", True, "bond0", None),
        ("eth7", True, "eth7", "own-eth7"),
        ("eth8", False, "eth8", "own-eth8"),
    ]


@pytest.mark.parametrize(("function", "alerts"), [("busy", True), ("idle", False), ("in a pod", True)])
def test_errors_of_a_physical_port_count_while_a_virtual_function_may_use_it(tree, reader, function, alerts):
    tree.write("class/infiniband/mlx5_0/device/sriov_numvfs", 1)
    if function != "in a pod":
        tree.add("mlx5_9", "eth7v0")
        tree.write("class/infiniband/mlx5_9/device/physfn/net/eth7/ifindex", 2)
    engine = Engine(Config(), tables())
    for second in range(3):
        tree.statistics["eth7"] = {"rx_crc_errors_phy": 500 * second, "link_down_events_phy": second}
        if function == "busy":
            tree.set("mlx5_9", "counters/port_rcv_packets", 10**6 * second)
        engine.feed(reader.poll(T + second))
        engine.tick(T + second)
    raised = {(alert.name, alert.labels["device"]) for alert in engine.report().alerts}
    assert raised == ({("LinkErrors", "mlx5_0"), ("LinkFlapping", "mlx5_0")} if alerts else set())
