"""Pass or fail, for the engineer who accepts a cluster."""

from typing import NamedTuple

from fabricwatch.baseline.compare import Comparison
from fabricwatch.verdict import Report, listed


class Check(NamedTuple):
    name: str
    passed: bool | None  # None was not checked
    detail: str


def checks(
    report: Report, comparison: Comparison | str | None, wrong_rows: int, torn_rows: int
) -> list[Check]:
    """A string for ``comparison`` says why it could not be made. A check that was asked for never passes unmade."""
    causes = listed(list(dict.fromkeys(incident.cause for incident in report.incidents)))
    if causes or report.jobs:
        spots = len(report.blind_spots)
        found = [
            Check(
                "Incidents",
                not causes,
                causes or f"In what could be seen: {spots} blind spot{'s' * (spots != 1)}",
            )
        ]
    else:
        found = [Check("Incidents", None, "The input holds no job: give its logs, or an nccl-tests sweep")]
    if report.events.get("benchmark"):
        detail = (
            f"{report.events['benchmark']:,} rows: {wrong_rows:,} with wrong values, {torn_rows:,} cut short"
        )
        found.append(Check("Sweeps are right and whole", not (wrong_rows or torn_rows), detail))
    name = "As fast as the baseline"
    if comparison is None:
        return [*found, Check(name, None, "Give --baseline FILE, made by 'fabricwatch baseline record'")]
    if isinstance(comparison, str):
        return [*found, Check(name, False, f"not comparable, since {comparison}")]
    detail = f"{comparison.summary} (limit {comparison.tolerance:.0%})"
    return [*found, Check(name, comparison.verdict == "pass", detail)]


def passed(found: list[Check]) -> bool | None:
    made = [check.passed for check in found if check.passed is not None]
    return all(made) if made else None
