"""Says "look again" when a file appears. Polling finds it anyway, so every failure here is ignored."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from watchdog import events
from watchdog.observers import Observer

from fabricwatch.sources.logs.tail_glob import split_glob

# Without a filter, each write and each of the tailer's own opens would be queued.
_APPEARED: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
]

logging.getLogger("watchdog").addHandler(logging.NullHandler())


class _Handler(events.FileSystemEventHandler):
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def dispatch(self, event: events.FileSystemEvent) -> None:
        with suppress(Exception):  # an exception would end the observer
            self._wake()


def _roots(globs: Sequence[str]) -> dict[str, bool]:
    """The folders to watch, and for each whether its subfolders are watched too."""
    roots: dict[str, bool] = {}
    for pattern in globs:
        root, parts = split_glob(pattern)
        if not parts and not os.path.isdir(root):
            root = os.path.dirname(root)
        root = os.path.realpath(root)
        roots[root] = roots.get(root, False) or "**" in parts
    return roots


class Waker:
    """Calls ``wake`` from a thread of its own."""

    def __init__(self, globs: Sequence[str], wake: Callable[[], None]) -> None:
        self._closed = threading.Event()
        self.watching = threading.Event()  # set once every root has been tried
        # Setting up watches walks the tree, which is slow on a large one and endless on a hung mount.
        self._thread = threading.Thread(
            target=self._run, args=(tuple(globs), wake), name="waker", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1)

    def _run(self, globs: Sequence[str], wake: Callable[[], None]) -> None:
        with suppress(Exception):
            observer = Observer()
            observer.start()
            try:
                for root, recursive in _roots(globs).items():
                    with suppress(OSError):
                        observer.schedule(_Handler(wake), root, recursive=recursive, event_filter=_APPEARED)
                self.watching.set()
                self._closed.wait()
            finally:
                observer.stop()
                observer.join()
        self.watching.set()
