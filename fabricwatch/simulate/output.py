"""The lines of a recording, each with the true time at which it is written, and their stamps."""

import time
from collections import defaultdict
from functools import lru_cache

from fabricwatch.simulate.cluster import Host

TRAIN_LOG = "train.log"
KERNEL_LOG = "kernel.log"

# True time, the writer's clock error, and one or more lines without the last newline.
Entry = tuple[float, float, str]


@lru_cache(maxsize=4096)
def _second(layout: str, second: int) -> str:
    return time.strftime(layout, time.gmtime(second))


def whole(clock: float, layout: str) -> str:
    return _second(layout, int(clock))


def precise(clock: float, layout: str = "%Y-%m-%dT%H:%M:%S") -> str:
    return f"{_second(layout, int(clock))}.{int(clock % 1 * 1e6):06}"


def contained(clock: float, text: str, stream: str = "stdout") -> str:
    """As a container runtime logs it. That dates, with a zone, lines whose own stamps name none."""
    prefix = f"{precise(clock)}000Z {stream} F "
    return prefix + text.replace("\n", "\n" + prefix)


class Output:
    def __init__(self) -> None:
        self.logs: defaultdict[str, list[Entry]] = defaultdict(list)
        self.blobs: dict[str, tuple[float, bytes]] = {}
        self.progress: float | None = None  # the latest stamp on a line that shows progress

    def add(self, path: str, at: float, host: Host | None, text: str) -> None:
        self.logs[path].append((at, host.skew if host else 0.0, text))

    def progressed(self, clock: float) -> None:
        self.progress = max(clock, self.progress or clock)

    @property
    def end(self) -> float:
        return max(max(entries)[0] for entries in self.logs.values())
