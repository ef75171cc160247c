"""What ``ethtool -S`` prints, through the SIOCETHTOOL ioctl. It needs no privileges."""

import ctypes
import errno
import fcntl
import mmap
import os
import socket
import struct
from collections.abc import Callable, Container
from pathlib import Path
from typing import NamedTuple

SIOCETHTOOL = 0x8946
GSTRINGS, GSTATS, GSSET_INFO = 0x1B, 0x1D, 0x37
STATISTICS = 1  # the number of the string set
NAME_BYTES = 32
MAX_STATISTICS = 1 << 16
# Listing thousands of names costs more than reading their values, so it is not done on each read.
READS_PER_LISTING = 30

Ioctl = Callable[[str, mmap.mmap], None]


def _kernel_ioctl(netdev: str, command: mmap.mmap) -> None:
    name = os.fsencode(netdev)
    if len(name) > 15:
        raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))
    address = ctypes.addressof(ctypes.c_char.from_buffer(command))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, SIOCETHTOOL, struct.pack("16sP", name, address).ljust(40, b"\0"))


def _identity(root: Path, netdev: str) -> list[bytes]:
    return [(root / "class/net" / netdev / name).read_bytes().strip() for name in ("ifindex", "address")]


class _Listing(NamedTuple):
    length: int
    positions: dict[str, int]
    good_for: int  # reads


class Ethtool:
    """Called with a netdev of the sysfs at ``root``, gives its ``wanted`` statistics or raises OSError."""

    def __init__(
        self,
        root: Path,
        wanted: Container[str],
        ioctl: Ioctl = _kernel_ioctl,
        own_root: Path = Path("/sys"),
    ) -> None:
        self._root = root
        self._own_root = own_root
        self._wanted = wanted
        self._ioctl = ioctl
        self._listings: dict[str, _Listing] = {}
        # The kernel writes the whole list whatever size was asked for, and the list can grow between two
        # calls. So there is room for far more than is accepted; untouched pages cost no memory.
        self._buffer = mmap.mmap(-1, 4 * MAX_STATISTICS * NAME_BYTES, flags=mmap.MAP_PRIVATE)

    def __call__(self, netdev: str) -> dict[str, int]:
        listing = self._listings.pop(netdev, None)
        if not listing or not listing.good_for or self._length(netdev) != listing.length:
            listing = self._list(netdev)
        if listing.positions:
            self._ask(netdev, "=II", GSTATS, listing.length)
        if len(self._listings) > 1024:
            self._listings.clear()
        self._listings[netdev] = listing._replace(good_for=listing.good_for - 1)
        return {
            name: struct.unpack_from("=Q", self._buffer, 8 + 8 * position)[0]
            for name, position in listing.positions.items()
        }

    def _list(self, netdev: str) -> _Listing:
        self._require_same_interface(netdev)
        if length := self._length(netdev):
            self._ask(netdev, "=III", GSTRINGS, STATISTICS, length)
        positions: dict[str, int] = {}
        for position in range(length):
            start = 12 + position * NAME_BYTES
            name = self._buffer[start : start + NAME_BYTES].partition(b"\0")[0].decode("latin-1")
            if name in self._wanted:
                positions.setdefault(name, position)
        return _Listing(length, positions, READS_PER_LISTING)

    def _require_same_interface(self, netdev: str) -> None:
        """The ioctl goes to this process's namespace, where the name can belong to another interface."""
        try:
            if self._root == self._own_root or (
                _identity(self._root, netdev) == _identity(self._own_root, netdev)
            ):
                return
        except OSError:
            pass
        raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))

    def _length(self, netdev: str) -> int:
        struct.pack_into("=IIQI", self._buffer, 0, GSSET_INFO, 0, 1 << STATISTICS, 0)
        self._ioctl(netdev, self._buffer)
        supported, length = struct.unpack_from("=QI", self._buffer, 8)
        if length > MAX_STATISTICS:
            raise OSError(errno.E2BIG, "too many statistics")
        return int(length) if supported else 0

    def _ask(self, netdev: str, layout: str, *header: int) -> None:
        """Sends a command whose header ends with the list's length, which the kernel overwrites."""
        struct.pack_into(layout, self._buffer, 0, *header)
        self._ioctl(netdev, self._buffer)
        if struct.unpack_from(layout, self._buffer)[-1] != header[-1]:
            raise OSError(errno.EAGAIN, "the statistics changed while they were read")
