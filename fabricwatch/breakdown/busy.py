"""One rank's time in communication, with overlapping operations counted once.

Inspector stamps a record when it writes it, so an operation ended at its stamp or up to one interval
earlier. The plain union of ``[stamp - duration, stamp]`` would fold all the operations of one pass into the
longest. So those of one pass are laid end to end, and once a rank has shown that it is written in passes,
each may move back by the interval. What still overlaps then has provably overlapped.
"""

import heapq
import math

PASS = 0.001  # records closer than this were written together
MAX_SPANS = 128
MAX_GAPS = 64
PAUSE_STEPS = 3


class Busy:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.passes = 0
        self.start, self.end = math.inf, 0.0
        self._spans: list[tuple[float, float, float]] = []  # start, end and the busy time between them
        self._gaps: list[float] = []  # the longest idle ones
        self._interval, self._batched, self._previous = math.inf, False, -math.inf
        self._total = self._longest = 0.0  # of the open pass

    def add(self, stamp: float, seconds: float) -> None:
        if stamp - self.end > PASS or not self.passes:
            self.close()
            if self.passes:
                self._interval, self._previous = min(self._interval, stamp - self.end), self.end
            self.passes += 1
        else:
            self._batched = True
        if stamp > self.end:
            self.end = stamp
        self._total += seconds
        if seconds > self._longest:
            self._longest = seconds

    def close(self) -> None:
        """Counts the open pass."""
        # All of them ended after the pass before.
        length = min(self._total, self.end - self._previous + self._longest)
        self._total = self._longest = 0.0
        if not length:
            return
        spans, end = self._spans, self.end
        if spans:
            if self._batched:
                end = min(end, max(spans[-1][1] + length, end - self._interval))
            if (gap := end - length - spans[-1][1]) > 0:
                (heapq.heappush if len(self._gaps) < MAX_GAPS else heapq.heappushpop)(self._gaps, gap)
        start = end - length
        while spans and spans[-1][1] > start:
            since, until, busy = spans.pop()
            covered = busy if since >= start else busy * (until - start) / (until - since)
            self.seconds -= covered
            if since < start:
                spans.append((since, start, busy - covered))
        spans.append((start, end, length))
        self.seconds += length
        self.start = min(self.start, start)
        if len(spans) > MAX_SPANS:
            old = spans[: MAX_SPANS // 2]
            spans[: len(old)] = [(old[0][0], old[-1][1], sum(span[2] for span in old))]

    def elapsed(self, step: float | None) -> float:
        """A silence of several steps, such as a save, counts as one."""
        paused = sum(gap - step for gap in self._gaps if gap > PAUSE_STEPS * step) if step else 0
        return max(self.seconds, self.end - self.start - paused)
