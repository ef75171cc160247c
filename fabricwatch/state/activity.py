"""Work that is no training step: a progress bar that moves, and an inference server's requests.

Only a change counts. A bar that is drawn again in the same place, and a server that goes on reporting requests
for which it makes no tokens, are what a hang looks like.

vLLM counts a prompt's tokens only once it has read them all, which can take minutes. Meanwhile it reports no
tokens once, and then says nothing. Only its KV cache, which fills, tells that from a hang.
"""

import re

from msgspec import Struct

from fabricwatch.events import Bar, Serving
from fabricwatch.structs import often_set

KEPT_GAPS = 32
KEPT_POSITIONS = 8  # ranks that share a stream draw their bars in turn
MAX_ENGINES = 256
REPORT_EVERY = 10.0  # seconds between two of vLLM's status lines, by default

_NUMBERS = re.compile(r"[\d.]+")
_AT_ZERO = re.compile(r"[0.]+(?![\d.])")


@often_set
class Activity(Struct):
    moved_at: float = 0.0
    gaps: list[float] = []  # before the latest moves
    # A bar has only just appeared or has moved at an unknown time, or a server is reading a prompt.
    is_open_ended: bool = False
    positions: list[str] = []
    requests: dict[str, int] = {}  # at a server, by engine; empty if the job is no server
    caches: dict[str, float] = {}  # how full each engine's KV cache is
    served: Serving | None = None  # the latest status that showed work

    @property
    def has_requests(self) -> bool:
        return any(self.requests.values())

    def draw(self, bar: Bar, time: float, quiet_since: float) -> None:
        """Records a bar. ``quiet_since`` is the time of the job's latest progress of any other kind."""
        position = f"{_NUMBERS.sub('', bar.title)} {bar.position}"
        is_at_zero = bool(_AT_ZERO.match(bar.position))
        # A bar that is back at zero has begun again, and will pass the same places.
        if position in (self.positions[-1:] if is_at_zero else self.positions):
            return
        if is_at_zero:
            self.positions, self.gaps = [], []
        elif before := max(self.moved_at, quiet_since):
            self.gaps = [*self.gaps[1 - KEPT_GAPS :], time - before]
        self.positions = [*self.positions[1 - KEPT_POSITIONS :], position]
        self.moved_at, self.is_open_ended = time, is_at_zero or not (bar.time or bar.observed)

    def end_bar(self) -> None:
        """Records that training has gone on, so that no bar sets a limit any longer."""
        if self.positions:
            self.positions, self.gaps, self.is_open_ended = [], [], False

    def serve(self, status: Serving, time: float) -> None:
        """Records a server's status."""
        had_requests, cache = self.has_requests, status.cache_percent or 0.0
        is_reading = False
        if status.engine in self.requests or len(self.requests) < MAX_ENGINES:
            # Without a time, nothing shows whether the requests were there during a silence.
            requests = (status.requests or 0) if status.time or status.observed else 0
            is_reading = bool(requests and cache) and cache != self.caches.get(status.engine)
            self.requests[status.engine], self.caches[status.engine] = requests, cache
        if status.tokens_per_second or is_reading or not had_requests:
            if status.tokens_per_second or self.has_requests or not self.moved_at:
                self.moved_at, self.served = time, status
            self.gaps = [REPORT_EVERY] * self.has_requests
            self.is_open_ended = is_reading and not status.tokens_per_second
        elif not self.has_requests or status.requests:
            # The report that was awaited has come, and shows no work.
            self.gaps, self.is_open_ended = [], False
