"""Judges bundles on this machine's cores, and outlives a worker that is killed."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import suppress

from fabricwatch.drivers.workers import workers
from fabricwatch.review.attempts import Judge, Judged, unread
from fabricwatch.review.reading import Bundle

KILLED = "the process that read it was killed, perhaps for lack of memory"
IN_FLIGHT = 4  # bundles for each worker


def size_of(bundle: Bundle) -> int:
    return sum(file.reader.size() or 0 for file in bundle)


def on_cores(count: int, judge: Judge, found: Sequence[Bundle]) -> Iterator[tuple[int, Judged]]:
    """The bundles that were under way when a worker died are read again, each by itself, to find its killer."""
    waiting = deque(sorted(range(len(found)), key=lambda at: -size_of(found[at])))
    while waiting:
        under_way: set[int] = set()
        yield from _until_one_dies(min(count, len(waiting)), judge, found, waiting, under_way)
        for at in sorted(under_way):
            killers: set[int] = set()
            yield from _until_one_dies(1, judge, found, deque([at]), killers)
            if killers:
                yield at, unread([file.name for file in found[at]], KILLED)


def _until_one_dies(
    count: int, judge: Judge, found: Sequence[Bundle], waiting: deque[int], under_way: set[int]
) -> Iterator[tuple[int, Judged]]:
    """Moves bundles from ``waiting`` to ``under_way``, where those that give no result stay."""
    started: dict[Future[Judged], int] = {}
    with workers(lambda at: judge.judge(found[at]), count) as pool, suppress(BrokenExecutor):
        while waiting or started:
            while waiting and len(started) < IN_FLIGHT * count:
                under_way.add(at := waiting.popleft())
                started[pool.start(at)] = at
            for future in wait(started, return_when=FIRST_COMPLETED).done:
                result, at = future.result(), started.pop(future)
                under_way.remove(at)
                yield at, result
