import struct
from pathlib import Path

import pytest

from fabricwatch.sources.node import ethtool
from fabricwatch.sources.node.ethtool import Ethtool
from support.fake_sysfs import FakeSysfs

SYS = Path("/sys")
WANTED = {"rx_prio3_pause", "rx_prio4_pause", "n" * 32}


class Kernel:
    """Answers with the structs of linux/ethtool.h."""

    def __init__(self, statistics):
        self.statistics = statistics
        self.commands = []

    def __call__(self, netdev, buffer):
        (command,) = struct.unpack_from("=I", buffer)
        self.commands.append(command)
        length = len(self.statistics)
        if command == 0x37:
            struct.pack_into("=QI", buffer, 8, 2 if length else 0, length)
        elif command == 0x1B:
            struct.pack_into("=I" + "32s" * length, buffer, 8, length, *map(str.encode, self.statistics))
        else:
            struct.pack_into(f"=I{length}Q", buffer, 4, length, *self.statistics.values())


def test_only_the_wanted_statistics_are_returned_and_whole():
    kernel = Kernel({"rx_packets": 1, "n" * 32: 2, "rx_prio3_pause": 2**63 + 1})
    assert Ethtool(SYS, WANTED, kernel)("eth7") == {"n" * 32: 2, "rx_prio3_pause": 2**63 + 1}


def test_a_driver_without_statistics_gives_none():
    assert Ethtool(SYS, WANTED, Kernel({}))("eth7") == {}


def test_names_are_listed_again_when_the_list_changes_length_and_not_on_each_read():
    read = Ethtool(SYS, WANTED, kernel := Kernel({"rx_prio3_pause": 5}))
    assert read("eth7") == read("eth7")
    assert kernel.commands.count(ethtool.GSTRINGS) == 1
    kernel.statistics = {"rx0_packets": 999, "rx_prio3_pause": 6}
    assert read("eth7") == {"rx_prio3_pause": 6}


def test_a_change_of_names_that_keeps_the_length_is_noticed_in_time():
    read = Ethtool(SYS, WANTED, kernel := Kernel({"rx_prio3_pause": 5}))
    read("eth7")
    kernel.statistics = {"rx_prio4_pause": 0}
    assert [read("eth7") for _ in range(ethtool.READS_PER_LISTING)][-1] == {"rx_prio4_pause": 0}


def test_a_list_that_changes_during_a_read_is_not_believed():
    kernel = Kernel({"rx_prio3_pause": 5})

    def reconfigured_midway(netdev, buffer):
        kernel(netdev, buffer)
        if kernel.commands[-1] == ethtool.GSTRINGS:
            kernel.statistics = {"rx0_packets": 999, "rx_prio3_pause": 6}

    read = Ethtool(SYS, WANTED, reconfigured_midway)
    with pytest.raises(OSError, match="changed while"):
        read("eth7")
    assert read("eth7") == {"rx_prio3_pause": 6}


def test_under_another_root_only_the_very_same_interface_is_asked(tmp_path):
    mounted, own = FakeSysfs(tmp_path / "host"), FakeSysfs(tmp_path / "own")
    for tree, other_address in ((mounted, "02:00:00:00:00:02"), (own, "02:00:00:00:00:03")):
        for netdev, address in (("same", "02:00:00:00:00:01"), ("namesake", other_address)):
            tree.write(f"class/net/{netdev}/ifindex", len(netdev))
            tree.write(f"class/net/{netdev}/address", address)
    read = Ethtool(mounted.root, WANTED, kernel := Kernel({"rx_prio3_pause": 5}), own.root)
    for netdev in ("namesake", "unlisted"):
        with pytest.raises(OSError, match="No such device"):
            read(netdev)
    assert not kernel.commands
    assert read("same") == {"rx_prio3_pause": 5}
