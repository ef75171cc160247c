"""The one alert state machine. Rules say what is true now; this decides what fires and what resolves."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct, structs

from fabricwatch.events import Alert, Severity
from fabricwatch.verdict import SEVERITIES

MAX_RESOLVED = 2000
SOURCE = "fabricwatch"


class Condition(NamedTuple):
    name: str
    labels: dict[str, str]
    summary: str
    value: float
    severity: Severity = "warning"
    since: float | None = None  # when the limit passed, if that was before now
    keep_firing_for: float = 0
    annotations: Mapping[str, str] = {}


def alert_key(name: str, labels: dict[str, str]) -> str:
    return f"{name} {sorted(labels.items())}"


class Firing(Struct):
    alert: Alert
    true_at: float
    keep_firing_for: float


class Alerts(Struct):
    firing: dict[str, Firing] = {}
    resolved: list[Alert] = []

    def update(self, conditions: Iterable[Condition], now: float) -> list[Alert]:
        """Returns the alerts that fired, rose in severity or resolved. ``now`` is 0 if unknown."""
        changes, time, true = [], now or None, set()
        for condition in conditions:
            key = alert_key(condition.name, condition.labels)
            if key in true:
                continue
            true.add(key)
            before = self.firing[key].alert if key in self.firing else None
            alert = Alert(
                time, condition.labels.get("host"), SOURCE, 0, condition.name, condition.severity,
                condition.labels, condition.summary, condition.value, condition.since or time, None, "firing",
                dict(condition.annotations),
            )  # fmt: skip
            if before:
                alert.fired_at = before.fired_at or time
                alert.severity = max(alert.severity, before.severity, key=SEVERITIES.index)
            if not before or alert.severity != before.severity:
                changes.append(alert)
            self.firing[key] = Firing(alert, now, condition.keep_firing_for)
        for key, firing in list(self.firing.items()):
            if key not in true and now >= firing.true_at + firing.keep_firing_for:
                del self.firing[key]
                ended = structs.replace(firing.alert, time=time, resolved_at=time, state="resolved")
                self.resolved.append(ended)
                changes.append(ended)
        del self.resolved[:-MAX_RESOLVED]
        return changes

    def shift(self, delta: float) -> None:
        for firing in self.firing.values():
            firing.true_at += delta

    def listed(self) -> list[Alert]:
        alerts = [*self.resolved, *(firing.alert for firing in self.firing.values())]
        return sorted(alerts, key=lambda alert: (alert.fired_at or 0, alert.name))
