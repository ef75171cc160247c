"""Keeps every Alertmanager up to date with the current alerts.

State is repeated, not queued, so a lost request or a restarted Alertmanager heals at the next resend.
Each peer has its own outbox and thread: a slow one delays nobody else.

Alertmanager notifies nobody of an alert that arrives already ended. One that ended before a peer ever
accepted it is therefore held open there for a while, and only then resolved.
"""

import json
import random
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Alert

_PATH = "/api/v2/alerts"
_BATCH = 256
_MAX_ENDED = 10_000
_LONGEST_RETRY_AFTER = 60

Labels = tuple[tuple[str, str], ...]
_Phase = Literal["firing", "held", "resolved"]


class Pace(NamedTuple):
    """Seconds."""

    resend: float = 15
    lifetime: float = 240  # of a firing alert without resends: long enough for a restart of the daemon
    hold: float = 60  # twice Alertmanager's default group_wait
    give_up: float = 3600  # on an ended alert that no request got through
    timeout: float = 5
    first_retry: float = 0.5
    longest_retry: float = 15


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()


def _labels(alert: Alert, extra: Mapping[str, str]) -> Labels:
    """An alert's identity. One value that is not a string would lose the whole batch."""
    merged = {}
    for labels in (extra, alert.labels, {"alertname": alert.name, "severity": alert.severity}):
        for name, value in labels.items():
            if value != "":
                merged[re.sub(r"^(?=\d|$)|\W", "_", name, flags=re.ASCII)] = _text(value)
    return tuple(sorted(merged.items()))


def _but_severity(labels: Labels) -> Labels:
    return tuple(label for label in labels if label[0] != "severity")


def _stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _not_after(seconds: float | None, limit: float) -> float:
    return seconds if seconds is not None and 0 <= seconds < limit else limit


@dataclass(slots=True)
class _Entry:
    alert: Alert
    starts_at: float
    ends_at: float | None = None
    ended: float = 0  # monotonic, like held_until
    held_until: float = float("-inf")
    owed: bool = True  # the peer has never accepted it as open
    sent: _Phase | None = None

    def phase(self, now: float) -> _Phase:
        if self.ends_at is None:
            return "firing"
        return "held" if self.owed or now < self.held_until else "resolved"


class _Item(NamedTuple):
    entry: _Entry
    phase: _Phase
    body: dict[str, object]


class Outbox:
    """What one peer should be told. No I/O: ``now`` is monotonic and ``wall`` is Unix time."""

    def __init__(self, pace: Pace, problem: Callable[[str], None], wall: float) -> None:
        self._pace = pace
        self._problem = problem
        self._began = wall
        self._entries: dict[Labels, _Entry] = {}

    def update(self, current: Mapping[Labels, Alert], now: float, wall: float) -> None:
        for labels, alert in current.items():
            entry = self._entries.get(labels)
            firing = alert.state == "firing"
            if entry is None or (
                entry.ends_at is not None if firing else (alert.fired_at or 0) > (entry.alert.fired_at or 0)
            ):
                # What ended before this process began was its predecessor's to announce.
                owed = firing or _not_after(alert.resolved_at, wall) >= self._began
                entry = self._entries[labels] = _Entry(alert, _not_after(alert.fired_at, wall), owed=owed)
            if entry.ends_at is None:
                entry.alert = alert
                if not firing:
                    entry.ends_at, entry.ended = _not_after(alert.resolved_at, wall), now
        absent = [labels for labels in self._entries if labels not in current]
        successors = {_but_severity(labels) for labels in current} if absent else set()
        for index, labels in enumerate(absent):
            entry = self._entries[labels]
            if entry.ends_at is None:
                entry.ends_at, entry.ended = wall, now
                entry.owed &= _but_severity(labels) not in successors
            if len(absent) - index > _MAX_ENDED or self._expired(entry, now):
                del self._entries[labels]
                if entry.owed:
                    self._problem("alert_dropped")

    def due(self, now: float, wall: float, *, everything: bool) -> list[_Item]:
        """The alerts whose state the peer has not been sent, or all that still matter."""
        items = []
        for labels, entry in self._entries.items():
            phase = entry.phase(now)
            if (everything or phase != entry.sent) and not self._expired(entry, now):
                items.append(_Item(entry, phase, self._body(labels, entry, phase, wall)))
        return items

    def sent(self, items: Sequence[_Item], now: float, *, accepted: bool) -> None:
        for entry, phase, _ in items:
            entry.sent = phase
            if accepted and entry.owed:
                entry.owed = False
                if phase == "held":
                    entry.held_until = now + self._pace.hold

    def _expired(self, entry: _Entry, now: float) -> bool:
        if entry.ends_at is None:
            return False
        # After its lifetime, the peer has resolved the alert by itself.
        limit = self._pace.give_up if entry.owed else self._pace.lifetime
        return now > max(entry.ended, entry.held_until) + limit

    def _body(self, labels: Labels, entry: _Entry, phase: _Phase, wall: float) -> dict[str, object]:
        if phase == "resolved":
            ends_at = _not_after(entry.ends_at, wall)
        else:
            ends_at = wall + (self._pace.hold if phase == "held" else self._pace.lifetime)
        return {
            "labels": dict(labels),
            "annotations": {
                **{name: _text(text) for name, text in entry.alert.annotations.items()},
                "summary": _text(entry.alert.summary),
                "value": f"{entry.alert.value:.10g}",
                "runbook": f"fabricwatch rules --runbook {entry.alert.name}",
            },
            "startsAt": _stamp(min(entry.starts_at, ends_at, wall)),
            "endsAt": _stamp(ends_at),
        }


class _Reply(NamedTuple):
    status: int  # 0 when there was no answer
    failure: str | None
    retry_after: float = 0


class _Api:
    """One Alertmanager's endpoint for alerts."""

    def __init__(self, url: str) -> None:
        # A sidecar with no Alertmanager is spared the library's memory.
        from fabricwatch.serving.client import Endpoint

        try:
            self._endpoint = Endpoint(url, use_proxy=True)
        except ValueError:  # its message may quote a password
            raise FabricwatchError("an Alertmanager address should be an http:// or https:// URL") from None
        self.name = self._endpoint.name
        self._path = self._endpoint.url.path.rstrip("/").removesuffix(_PATH) + _PATH

    def post(self, items: Sequence[_Item], timeout: float) -> _Reply:
        body, headers = (
            json.dumps([item.body for item in items]).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            reply = self._endpoint.request(
                "POST", self._path, body=body, headers=headers, deadline=timeout, max_bytes=0, read_body_of=()
            )
        except FabricwatchError as error:
            return _Reply(0, str(error))
        if 200 <= reply.status < 300:
            return _Reply(reply.status, None)
        wait = reply.headers.get("Retry-After", "")
        retry_after = min(float(wait), _LONGEST_RETRY_AFTER) if wait.isdecimal() else 0
        return _Reply(reply.status, reply.status_in_words(), retry_after)


class _Peer:
    def __init__(self, endpoint: _Api, pace: Pace, problem: Callable[[str], None]) -> None:
        self.endpoint = endpoint
        self.failure: str | None = None
        self._pace = pace
        self._problem = problem
        self._outbox = Outbox(pace, problem, time.time())
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"alertmanager {endpoint.name}", daemon=True)
        self.thread.start()

    def update(self, current: Mapping[Labels, Alert]) -> None:
        with self._changed:
            self._outbox.update(current, time.monotonic(), time.time())
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._closing.set()
            self._changed.notify()

    def _run(self) -> None:
        resend_at = time.monotonic() + self._pace.resend
        delay = self._pace.first_retry
        while True:
            with self._changed:
                now, closing = time.monotonic(), self._closing.is_set()
                everything = closing or now >= resend_at
                items = self._outbox.due(now, time.time(), everything=everything)
                if not items and not everything:
                    self._changed.wait(min(resend_at - now, 1))
                    continue
            if everything:
                resend_at = now + self._pace.resend
            # With nothing to say, an empty request finds out whether a failing peer is back.
            retry_after = self._send(items) if items or (self.failure and not closing) else None
            if closing:
                return
            if retry_after is None:
                delay = self._pace.first_retry
            else:
                self._closing.wait(max(retry_after, random.uniform(delay / 2, delay)))
                delay = min(delay * 2, self._pace.longest_retry)
                resend_at = now  # it may have restarted and forgotten everything

    def _send(self, items: Sequence[_Item]) -> float | None:
        """None, or the least time to wait if trying again may help."""
        failure = None
        for start in range(0, len(items) or 1, _BATCH):
            batch = items[start : start + _BATCH]
            reply = self.endpoint.post(batch, self._pace.timeout)
            if reply.status in (0, 429) or reply.status >= 500:
                self.failure = reply.failure
                self._problem("alertmanager_unavailable")
                return reply.retry_after
            if reply.failure:
                failure = reply.failure
                self._problem("alertmanager_rejected")
            with self._changed:
                # With a 400, Alertmanager keeps the valid alerts of the batch.
                self._outbox.sent(batch, time.monotonic(), accepted=not reply.failure or reply.status == 400)
        self.failure = failure
        return None


class AlertmanagerSender:
    """``problem`` is called from the worker threads, and from within ``publish``."""

    def __init__(
        self,
        urls: Sequence[str],
        *,
        problem: Callable[[str], None],
        extra_labels: Mapping[str, str] | None = None,
        pace: Pace | None = None,
    ) -> None:
        self._extra = dict(extra_labels or {})
        endpoints = [_Api(url) for url in dict.fromkeys(urls)]
        self._peers = [_Peer(endpoint, pace or Pace(), problem) for endpoint in endpoints]

    def publish(self, alerts: Sequence[Alert]) -> None:
        """Takes every firing alert and the recently resolved ones. Never waits for the network.

        An alert that starts or ends is sent at once. A new summary or value goes with the next resend.
        """
        # Of those with the same labels, a firing one wins, and otherwise the latest.
        ordered = sorted(alerts, key=lambda alert: (alert.state == "firing", alert.fired_at or 0))
        current = {_labels(alert, self._extra): alert for alert in ordered}
        for peer in self._peers:
            peer.update(current)

    def failing(self) -> dict[str, str]:
        """``host:port`` and the reason, for each peer whose last request failed."""
        return {peer.endpoint.name: failure for peer in self._peers if (failure := peer.failure)}

    def close(self, timeout: float) -> None:
        """One last attempt. Open alerts stay open: a restart is not a recovery."""
        deadline = time.monotonic() + timeout
        for peer in self._peers:
            peer.stop()
        for peer in self._peers:
            peer.thread.join(max(deadline - time.monotonic(), 0))
