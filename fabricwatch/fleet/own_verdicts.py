"""The verdicts that sidecars reach alone. They count where they rest on what no summary holds, such as RAS."""

from collections.abc import Iterator
from typing import cast, get_args

from fabricwatch.causes import CAUSES, Action
from fabricwatch.diagnosis.evidence.roster import number
from fabricwatch.events import Severity
from fabricwatch.fleet.client import Row
from fabricwatch.fleet.overview import JobView, Part
from fabricwatch.verdict import SEVERITIES, Confidence, Evidence, Incident, Suspects


def _rows(view: JobView, slow: bool) -> Iterator[tuple[Part, Row]]:
    """Yields the verdicts of one kind, but for those in a newer sidecar's terms."""
    for part in view.parts.values():
        for row in part.verdicts:
            if (
                (row.get("state") == "slow") == slow
                and row.get("cause") in CAUSES
                and row.get("severity") in SEVERITIES
            ):
                yield part, row


def _is_final(row: Row) -> bool:
    return CAUSES[row.labels["cause"]].is_final


def _is_more_than_silence(part: Part, row: Row) -> bool:
    """Says whether a sidecar's verdict rests on more than its own stall.

    One node's silence proves nothing, since another node may know the reason for it.
    """
    return "stall" not in part.events or _is_final(row)


def has_any(view: JobView) -> bool:
    return any(_rows(view, slow=False))


def shows_a_failure(view: JobView) -> bool:
    return any(_is_more_than_silence(part, row) for part, row in _rows(view, slow=False))


def better_than(found: Incident | None, view: JobView) -> Incident | None:
    """Returns a sidecar's verdict on a failure, if it has seen more and says more than the fleet's."""
    verdicts = [
        _incident(part, row)
        for part, row in _rows(view, slow=False)
        if (row.get("view") == "job" and (found or _is_more_than_silence(part, row)))
        or (part.blind & {"summary", "evidence"} and _is_final(row))
    ]
    useful = [own for own in verdicts if not found or own.culprit or found.cause == "unknown" != own.cause]
    return max(useful, key=lambda own: (bool(own.culprit), SEVERITIES.index(own.severity)), default=None)


def slowdowns(view: JobView) -> list[Incident]:
    """Returns those of a sidecar that sees the whole job, and uneven work, which does not show in totals."""
    rows = _rows(view, slow=True)
    return [
        _incident(p, row)
        for p, row in rows
        if row.get("view") == "job" or row.get("cause") == "workload_imbalance"
    ]


def _incident(part: Part, row: Row) -> Incident:
    cause, confidence = row.labels["cause"], row.get("confidence")

    def named(kind: str) -> list[str]:
        return sorted(
            {r.get("name") or "" for r in part.culprits if r.get("cause") == cause and r.get("kind") == kind}
        )

    ranks = sorted(rank for rank in map(number, named("rank")) if rank is not None)
    culprit = Suspects(ranks, named("host"), named("device"), named("switch_port"))
    return Incident(
        cause, cast(Confidence, confidence if confidence in get_args(Confidence) else "unproven"),
        f"the sidecar of {part.sidecar.host} finds {cause}" + (f", by {culprit}" if culprit else ""),
        row.get("next_step") or CAUSES[cause].next_step,
        [Evidence(part.sidecar.source, 0, "its own verdict", "its /api/v1/status has the evidence")], culprit,
        severity=cast(Severity, row.get("severity")), owner="operator" if row.get("owner") == "operator" else "job",
        started_at=part.sidecar.time(row.value), reason=row.get("reason") or "", is_slowdown=row.get("state") == "slow",
        action=cast(Action, action) if (action := row.get("action")) in get_args(Action) else None,
    )  # fmt: skip
