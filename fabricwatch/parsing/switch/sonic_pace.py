"""Passes on SONiC's values no faster than the switch renews them.

The database holds no times. Read faster than the switch polls its ASIC, a counter stands still and then
leaps, which looks like a burst, and one burst's watermark is seen many times, which looks like a full queue.

By default it renews ports every second, queues every 10 s and watermarks every 60 s. The Redis channel follows
``FLEX_COUNTER_TABLE``, and gNMI assumes the defaults. The watchdog's state is never held back.
"""

from collections.abc import Mapping

from fabricwatch.events import Buffer, Counter, Event

# Seconds, by the switch's name for each group of counters.
DEFAULT_PERIODS: Mapping[str, float] = {
    "PORT": 1, "QUEUE": 10, "QUEUE_WATERMARK": 60, "PG_WATERMARK": 60, "BUFFER_POOL_WATERMARK": 60,
}  # fmt: skip
MAX_OBJECTS = 100_000

_PEAKS = {"queue": "QUEUE", "pg": "PG", "headroom": "PG", "pool": "BUFFER_POOL"}


def _group(event: Counter | Buffer) -> str | None:
    """None for what the PFC watchdog renews, several times a second."""
    if event.name in ("pfc_watchdog_events", "queue_bytes", "pg_bytes", "pool_bytes"):
        return None
    if isinstance(event, Buffer):
        return f"{_PEAKS[event.name.partition('_')[0]]}_WATERMARK"
    return "PORT" if event.queue is None else "QUEUE"


class Pacer:
    def __init__(self) -> None:
        self.periods = dict(DEFAULT_PERIODS)
        self._passed: dict[tuple[str, str | None, str | None], tuple[float, int]] = {}

    def fresh(self, events: list[Event], now: float) -> list[Event]:
        result: list[Event] = []
        objects: dict[tuple[str, str | None, str | None], list[Counter | Buffer]] = {}
        for event in events:
            if isinstance(event, Counter | Buffer) and (group := _group(event)):
                objects.setdefault((group, event.port, event.queue), []).append(event)
            else:
                result.append(event)
        if len(self._passed) > MAX_OBJECTS:
            self._passed.clear()
        for key, samples in objects.items():
            # Marks are polled at other moments than packets, and must be passed on together with them.
            values = hash(tuple(s.value for s in samples if s.name != "ecn_marked_packets"))
            if self._is_due(key, values, now):
                self._passed[key] = now, values
                result += samples
        return result

    def _is_due(self, key: tuple[str, str | None, str | None], values: int, now: float) -> bool:
        if key not in self._passed or now < self._passed[key][0]:
            return True
        then, before = self._passed[key]
        periods = (now - then) / self.periods[key[0]]
        if key[0].endswith("_WATERMARK"):
            return values != before or periods >= 1.25
        return periods >= (0.9 if values != before else 1.9)
