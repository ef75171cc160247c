"""Copies of /sys/class/infiniband among saved files. Each is read as a whole, as the live one is."""

import errno
import os
import re
from collections.abc import Iterable, Mapping
from datetime import tzinfo
from itertools import chain
from pathlib import Path

import msgspec

from fabricwatch.events import Event, short_host
from fabricwatch.parsing import snapshots
from fabricwatch.parsing.counter_names import CounterNames
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.logs.files import FileReader, SkippedFile
from fabricwatch.sources.logs.unpack import Input, unpack
from fabricwatch.text import printable

_PORT_FILE = re.compile(r"(?:(.*)/)?([^/]+)/ports/\d+/(?:phys_state|(?:hw_)?counters/[^/]+)")


def saved_trees(files: Iterable[str]) -> dict[str, set[str]]:
    """The folders that hold RDMA devices, each with those of the files that are its devices'."""
    names = list(files)
    matches = (_PORT_FILE.fullmatch(name) for name in names if "/ports/" in name)
    devices = {os.path.join(match[1] or "", match[2]): match[1] or "." for match in matches if match}
    trees: dict[str, set[str]] = {}
    for name in names if devices else ():
        folder = name
        while (folder := folder.rpartition("/")[0]) and folder not in devices:
            pass
        if folder:
            trees.setdefault(devices[folder], set()).add(name)
    return trees


def _no_ethtool(_: str) -> Mapping[str, int]:
    raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))


def tree_events(devices: str, names: CounterNames) -> list[Event]:
    """They have no time. They have a host if its name was saved beside the copy of /sys."""
    from fabricwatch.sources.node.sysfs import NicReader, read_or_empty

    folder = Path(devices)
    root = folder.parent.parent if folder.parts[-2:] == ("class", "infiniband") else folder
    beside = root.parent if root.name == "sys" else root
    saved = read_or_empty(f"{beside}/hostname") or read_or_empty(f"{beside}/etc/hostname")
    host = short_host(saved) if re.fullmatch(r"[\w.-]+", saved) else None
    events = NicReader(root, "", names, ethtool=_no_ethtool, devices=folder).poll(0)
    source = printable(devices if host else snapshots.series(devices))
    for event in events:
        event.time, event.host, event.source = None, host, source
    return events


class _TreeReader(FileReader):
    """A tree's events as if ``parse`` had saved them."""

    def __init__(self, devices: str, names: CounterNames) -> None:
        super().__init__(devices)
        self._names = names
        self._data = msgspec.json.Encoder().encode_lines(tree_events(devices, names))

    def reopen(self) -> FileReader:
        return _TreeReader(self.path, self._names)

    def _raw(self, size: int) -> bytes:
        data, self._data = self._data[:size], self._data[size:]
        return data


def saved_readers(
    files: Mapping[str, bool], tables: Tables, zone: tzinfo | None = None, stdin: Input | None = None
) -> list[Input]:
    """Gives an input for each tree, each other file and each file inside one, "before" first."""
    trees = saved_trees(path for path, named in files.items() if not named)
    taken = set().union(*trees.values())
    given = (
        Input(FileReader(path), printable(path), named) for path, named in files.items() if path not in taken
    )
    inputs = _without_packed_trees(unpack(chain(given, [stdin] if stdin else []), zone))
    inputs += [Input(_TreeReader(devices, tables.counters), printable(devices), False) for devices in trees]
    return sorted(
        inputs, key=lambda file: (file.reader is (stdin and stdin.reader), snapshots.order(file.name))
    )


def _without_packed_trees(inputs: list[Input]) -> list[Input]:
    """A tree is read by its paths, which the members of an archive do not have."""
    trees = saved_trees(file.name for file in inputs if not file.named)
    taken = set().union(*trees.values())
    why = "a copy of /sys/class/infiniband inside an archive: unpack it first"
    skipped = [Input(SkippedFile(devices, why), devices, False) for devices in trees]
    return [file for file in inputs if file.name not in taken] + skipped
