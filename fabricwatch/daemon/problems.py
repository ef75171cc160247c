"""Counts the daemon's losses, and keeps its own log short."""

import logging
import threading
import time
from collections.abc import Iterable, Sequence

from fabricwatch.errors import plain
from fabricwatch.events import Alert
from fabricwatch.parsing.parser import Tally

MAX_TRACEBACKS = 10
MAX_AT_ONCE = 20  # lines of one kind in one tick
REPEAT_AFTER = 600

# Prometheus sees no increase in a counter that first appears at 1.
REASONS = (
    "alert_dropped", "alertmanager_rejected", "alertmanager_unavailable", "bad_line", "bad_message",
    "buffer_full", "counter_unreadable", "events_dropped", "internal_error", "large_document", "long_line",
    "lost_file", "nul_bytes", "poll_failed", "probe_record_lost", "sample_dropped", "series_dropped",
    "state_damaged", "state_not_saved", "switch_backlog", "torn_line", "truncated", "unreadable",
)  # fmt: skip

log = logging.getLogger("fabricwatch")


class Problems(Tally):
    """Any thread may count."""

    def __init__(self) -> None:
        super().__init__()
        self.problems = dict.fromkeys(REASONS, 0)
        self._lock = threading.Lock()
        self._told: dict[str, float] = {}

    def problem(self, reason: str, count: int = 1) -> None:
        with self._lock:
            self.problems[reason] = self.problems.get(reason, 0) + count

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self.problems)

    def bug(self) -> None:
        """Call it while handling the exception."""
        self.problem("internal_error")
        if self.problems["internal_error"] <= MAX_TRACEBACKS:
            log.exception("internal error; please report it")

    def tell(self, troubles: Iterable[str]) -> None:
        """Logs each trouble once, and again only if it returns after a long absence."""
        now, current = time.monotonic(), dict.fromkeys(troubles)
        _log_some([trouble for trouble in current if trouble not in self._told])
        recent = [(trouble, at) for trouble, at in self._told.items() if now - at < REPEAT_AFTER]
        self._told = dict(recent[-1000:]) | dict.fromkeys(current, now)


def log_alerts(alerts: Sequence[Alert]) -> None:
    ordered = sorted(alerts, key=lambda alert: alert.severity != "critical")
    _log_some([f"{a.severity if a.state == 'firing' else a.state} {a.name}: {a.summary}" for a in ordered])


def _log_some(lines: Sequence[str]) -> None:
    for line in lines[:MAX_AT_ONCE]:
        log.warning("%s", plain(line))
    if len(lines) > MAX_AT_ONCE:
        log.warning("and %d more: see /api/v1/status", len(lines) - MAX_AT_ONCE)
