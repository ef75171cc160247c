"""Passes on an exporter's values no faster than the device behind it renews them.

gnmic, Telegraf, an OpenTelemetry collector and UFM serve their latest value until the next one arrives. Read
every second, a counter then stands still and leaps. Each repeat would count as a second without pause, which
ends a storm, and each leap as one second's worth. So a repeat is held back until a renewal must have come and gone.
"""

from typing import NamedTuple

from fabricwatch.events import Buffer, Counter, Event

USUAL_PERIOD = 10  # seconds between a relay's renewals, until its own have been seen
LONGEST_PERIOD = 65
OVERDUE = 1.9  # periods after which a repeat is a true one
STEADY = 1.3  # the most by which two periods may differ, as a multiple
MAX_SERIES = 200_000
# A NIC's exporter is usually fresh, and its traffic must not be late: a stall is timed by it.
_OF_NICS = frozenset({"pause_frames", "pause_seconds", "transmit_wait"})

_Kind = tuple[str | None, str]  # a switch or host, and a counter's name: these are renewed together


class _Passed(NamedTuple):
    value: float
    stamp: float | None
    at: float
    changed_at: float | None


class Renewals:
    """Follows one exporter."""

    def __init__(self) -> None:
        self._passed: dict[int, _Passed] = {}  # by the hash of a series' labels, since they can be many
        self._gaps: dict[_Kind, tuple[float, float]] = {}  # the latest two between changes
        self._relayed: set[str | None] = set()  # the hosts whose values have proved to be old

    def fresh(self, events: list[Event], now: float) -> list[Event]:
        """Returns one scrape's events without the repeats. Their times must still be the exporter's own."""
        if len(self._passed) > MAX_SERIES:
            self._passed, self._gaps, self._relayed = {}, {}, set()
        gaps: dict[_Kind, float] = {}
        is_due = [not isinstance(e, Counter | Buffer) or self._is_due(e, now, gaps) for e in events]
        self._gaps |= {kind: (self._gaps.get(kind, (0, 0))[1], gap) for kind, gap in gaps.items()}
        # Marks are divided by packets, so the two must cover the same time.
        packets = {
            _place(e): due
            for e, due in zip(events, is_due, strict=True)
            if isinstance(e, Counter) and e.name == ("tx_packets" if e.switch else "rx_packets")
        }
        return [
            e
            for e, due in zip(events, is_due, strict=True)
            if (
                packets.get(_place(e), due)
                if isinstance(e, Counter) and e.name == "ecn_marked_packets"
                else due
            )
        ]

    def _is_due(self, sample: Counter | Buffer, now: float, gaps: dict[_Kind, float]) -> bool:
        if not (sample.switch or sample.time or sample.name in _OF_NICS):
            return True
        kind = sample.switch or sample.host, sample.name
        lanes = (sample.direction, sample.priority) if isinstance(sample, Counter) else None
        key = hash((sample.name, _place(sample), lanes))
        last, changed_at = self._passed.get(key), None
        if last and now >= last.at:
            changed_at = last.changed_at
            if (sample.value, sample.time) != (last.value, last.stamp):
                if changed_at is not None:
                    gaps[kind] = min(now - changed_at, gaps.get(kind, LONGEST_PERIOD + 1))
                changed_at = now
                # No port is paused for longer than the time that has passed.
                if sample.name == "pause_seconds" and sample.value - last.value > 2 * (now - last.at):
                    self._relayed.add(kind[0])
            elif now - last.at < OVERDUE * self._period(sample, kind):
                return False
        self._passed[key] = _Passed(sample.value, sample.time, now, changed_at)
        return True

    def _period(self, sample: Counter | Buffer, kind: _Kind) -> float:
        shorter, longer = sorted(self._gaps.get(kind, (0, 0)))
        if 0 < longer <= min(STEADY * shorter, LONGEST_PERIOD):
            return longer
        return USUAL_PERIOD if sample.switch or sample.time or kind[0] in self._relayed else 0


def _place(sample: Counter | Buffer) -> tuple[str | None, ...]:
    return sample.switch or sample.host, getattr(sample, "device", None), sample.port, sample.queue
