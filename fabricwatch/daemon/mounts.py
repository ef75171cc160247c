"""Sorts globs by file system, so that each can have a thread and a hung one holds up no other."""

import os
import re
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fabricwatch.sources.logs.follow import Position
from fabricwatch.text import printable

PATIENCE = 2


class Mount(NamedTuple):
    globs: list[str]
    positions: list[Position]


def device_of(path: Path) -> int | None:
    """That of the nearest folder that exists. Never returns if the mount hangs."""
    for candidate in (path, *path.parents):
        try:
            return os.stat(candidate).st_dev
        except (OSError, ValueError):
            continue
    return None


def _root(glob: str) -> tuple[Path, bool]:
    """The part before any wildcard, and whether the glob reaches into subfolders. Touches no file."""
    parts = Path(os.path.expanduser(glob)).absolute().parts
    fixed = next((at for at, part in enumerate(parts) if re.search(r"[*?[]", part)), len(parts))
    return Path(*parts[:fixed]), len(parts) - fixed != 1 or parts[-1] == "**"


def _devices(roots: set[Path]) -> dict[Path, int | None]:
    """Those that do not answer in time are left out."""
    found: dict[Path, int | None] = {}

    def probe(root: Path) -> None:
        found[root] = device_of(root)

    probes = [threading.Thread(target=probe, args=(root,), name="probe", daemon=True) for root in roots]
    deadline = time.monotonic() + PATIENCE
    for thread in probes:
        thread.start()
    for thread in probes:
        thread.join(max(0, deadline - time.monotonic()))
    return dict(found)


def by_mount(globs: Sequence[str], positions: Sequence[Position]) -> list[Mount]:
    roots = {glob: _root(glob) for glob in globs}
    deep = sorted(root for root, descends in roots.values() if descends)
    # A glob that reaches into another's folder may name the same files, so the two stay together.
    outer = {root: next((d for d in deep if root.is_relative_to(d)), root) for root, _ in roots.values()}
    devices = _devices(set(outer.values())) if len(set(outer.values())) > 1 else {}
    mounts: dict[int | None, Mount] = {}
    for glob, (root, _) in roots.items():
        mounts.setdefault(devices.get(outer[root]), Mount([], [])).globs.append(glob)
    owners = {Path(printable(str(root))): mounts[devices.get(top)] for root, top in outer.items()}
    # A position that no glob leads to may still be known by its content, under another spelling.
    fallback = next(iter(mounts.values()), Mount([], []))
    for position in positions:
        path = Path(position.path)
        next((owners[at] for at in (path, *path.parents) if at in owners), fallback).positions.append(
            position
        )
    return list(mounts.values())
