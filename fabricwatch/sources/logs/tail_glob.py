"""Finds the files that globs name.

The standard library's glob hides a folder that it cannot read, which would make a blind reader look
healthy, and goes round symlink loops.
"""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from heapq import nlargest
from operator import itemgetter

from fabricwatch.errors import reason

GONE = (FileNotFoundError, NotADirectoryError)

WATCHED_FOLDERS = 32

_WILDCARD = re.compile(r"[*?[]")


def split_glob(pattern: str) -> tuple[str, list[str]]:
    """The absolute path before the first wildcard, and the parts from there on."""
    root, parts = os.sep, os.path.expanduser(pattern).split(os.sep)
    if parts[0]:
        root = os.getcwd()
    parts = [part for part in parts if part not in ("", ".")]
    # A name such as "run[1]" is taken as it stands if it exists.
    while parts and (not _WILDCARD.search(parts[0]) or os.path.lexists(os.path.join(root, parts[0]))):
        root = os.path.join(root, parts.pop(0))
    return root, parts


class Listing:
    """One pass over the globs. ``paths`` may hold things other than regular files."""

    def __init__(self, globs: Sequence[str]) -> None:
        self.errors: dict[str, str] = {}
        self.named: set[str] = set()  # given in full, without a wildcard
        self._visited: set[tuple[int, int, int]] = set()
        self._folders: dict[str, int] = {}  # when each was last changed
        paths: set[str] = set()
        for pattern in globs:
            self._visited.clear()
            try:
                root, parts = split_glob(pattern)
            except OSError as error:  # the working folder is gone
                self.errors[pattern] = reason(error)
                continue
            if parts or os.path.isdir(root):
                paths.update(self._walk(root, parts or ["**"], hidden=not parts))
            else:
                self.named.add(root)
        self.paths = sorted(paths | self.named)
        latest = nlargest(WATCHED_FOLDERS, self._folders.items(), key=itemgetter(1))
        self._folders = dict(latest)

    def is_outdated(self) -> bool:
        """Says whether a name has come or gone in one of the folders that changed last, where the next is likeliest."""
        try:
            return any(os.stat(folder).st_mtime_ns != changed for folder, changed in self._folders.items())
        except OSError:
            return True

    def _walk(self, root: str, parts: list[str], *, hidden: bool) -> Iterator[str]:
        if parts[-1] == "**":
            parts = [*parts, "*"]
        pending = [(root, 0)]
        while pending:
            path, depth = pending.pop()
            if depth == len(parts):
                yield path
                continue
            part = parts[depth]
            if not _WILDCARD.search(part):
                pending.append((os.path.join(path, part), depth + 1))
                continue
            entries = self._entries(path, depth)
            for entry in entries:
                if entry.name.startswith(".") and not (hidden or part.startswith(".")):
                    continue
                if part == "**":
                    if _is_folder(entry):
                        pending.append((entry.path, depth))
                elif fnmatchcase(entry.name, part) and _is_folder(entry) == (depth + 1 < len(parts)):
                    pending.append((entry.path, depth + 1))
            if part == "**" and entries:
                pending.append((path, depth + 1))

    def _entries(self, folder: str, depth: int) -> list[os.DirEntry[str]]:
        try:
            status = os.stat(folder)
            visit = (status.st_dev, status.st_ino, depth)
            if visit in self._visited:
                return []
            self._visited.add(visit)
            self._folders[folder] = status.st_mtime_ns
            with os.scandir(folder) as entries:
                # Real folders come last, so they are walked first and give a file its name.
                return sorted(entries, key=lambda entry: (not entry.is_symlink(), entry.name))
        except GONE:
            pass
        except OSError as error:
            self.errors[folder] = reason(error)
        return []


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def names_by_inode(folder: str) -> dict[int, str]:
    """Where to look for a file that was renamed while it was not open."""
    try:
        with os.scandir(folder) as entries:
            return {entry.inode(): entry.path for entry in entries}
    except OSError:
        return {}
