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

# Each is served from 0, since Prometheus sees no increase in a counter that first appears at 1.
REASONS = {
    "alert_dropped": "Alerts that were given up undelivered.",
    "alertmanager_rejected": "Sends that Alertmanager refused.",
    "alertmanager_unavailable": "Sends to Alertmanager that failed.",
    "bad_line": "Lines that could not be read.",
    "bad_message": "Messages from a switch that were oversized, or malformed in whole or in part.",
    "buffer_full": "OTLP messages that were refused because the analysis lagged. Their senders retry.",
    "counter_unreadable": "Failed reads of a sysfs counter, or of a netdev's ethtool statistics.",
    "events_dropped": "Events that did not reach the events file. Up to 8 MiB wait for a full or hung disk.",
    "internal_error": "Batches or requests that met a bug and were dropped. The first ten are logged.",
    "large_document": "Documents over their limit.",
    "long_line": "Lines that were cut at 1 MiB.",
    "lost_file": "Files that went away with bytes unread.",
    "nul_bytes": "Runs of NULs that were not filled in within 2 s, and were skipped.",
    "poll_failed": "Polls of any source that failed.",
    "probe_record_lost": "Timings that the probe overwrote before they were read.",
    "sample_dropped": "Samples past the limits on ports, counters, devices, kinds of collective or the breakdown.",
    "series_dropped": "Scrapes that lacked series, because of a limit or because the main loop was busy for 5 s.",
    "state_damaged": "Saved states that were set aside as state.damaged. The logs are then read again.",
    "state_not_saved": "Saves of the state that failed or were skipped. The last good one stays.",
    "switch_backlog": "gNMI samples that gave way to newer ones because the analysis lagged.",
    "torn_line": "Records that another writer cut.",
    "truncated": "Files that were rewritten, and overruns of the kernel's log. How many lines that cost is unknown.",
    "unreadable": "Files and folders that became unreadable, and dumps that were of no use.",
}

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
