"""A sysfs tree with RDMA devices, and an ethtool to go with it."""

import errno
import os
import shutil

MLX5_FILES = (
    "counters/port_rcv_packets",
    "counters/port_xmit_packets",
    "counters/port_rcv_data",
    "counters/port_xmit_data",
    "counters/port_xmit_wait",
    "counters/link_downed",
    "hw_counters/np_ecn_marked_roce_packets",
    "hw_counters/np_cnp_sent",
    "hw_counters/rp_cnp_handled",
)


class FakeSysfs:
    """``root`` stands for /sys. Pass ``ethtool`` to NicReader, and change ``statistics[netdev]``."""

    def __init__(self, root):
        self.root = root
        self.statistics = {}
        (root / "class/infiniband").mkdir(parents=True, exist_ok=True)

    def add(self, device, netdev=None, *, port=1, link_layer="Ethernet", files=MLX5_FILES):
        """An active port whose counter files are all 0."""
        self.write(f"class/infiniband/{device}/fw_ver", "28.1.1000")
        self.write(f"class/infiniband/{device}/board_id", "FAKE_0001")
        self.write(f"class/infiniband/{device}/hca_type", "MT4129")
        contents = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "400 Gb/sec (4X NDR)"}
        contents |= {"link_layer": link_layer, **dict.fromkeys(files, 0)}
        if netdev:
            contents["gid_attrs/ndevs/0"] = netdev
            self.statistics.setdefault(netdev, {})
        for file, value in contents.items():
            self.set(device, file, value, port=port)

    def set(self, device, file, value, *, port=1):
        self.write(f"class/infiniband/{device}/ports/{port}/{file}", value)

    def write(self, relative, value):
        """Replaces the file in one step, so that a reader never sees half a number."""
        path = self.root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := self.root / "draft").write_text(f"{value}\n")
        draft.replace(path)

    def remove(self, device):
        shutil.rmtree(self.root / "class/infiniband" / device)

    def ethtool(self, netdev):
        if netdev not in self.statistics:
            raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))
        return self.statistics[netdev]
