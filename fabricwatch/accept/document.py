"""The result of ``fabricwatch accept``. Its JSON is a public format (docs/reference/documents.md): add to it, never rename."""

from typing import Literal

from msgspec import Struct

from fabricwatch.baseline.pairs import Pairwise

Verdict = Literal["pass", "fail", "not_judged"]
State = Literal["pass", "warning", "fail", "not_judged"]


class Check(Struct):
    name: str  # The check's name.
    state: State  # Its result.
    detail: str  # The reason, in words.


class Row(Struct):
    """One size of a sweep, by the better of its two halves."""

    bytes: int
    seconds: float  # Its time.
    bus_bandwidth: float  # bytes per second
    wrong: int | None  # The wrong elements.


class JudgedSweep(Struct):
    source: str
    line: int
    op: str | None
    hosts: list[str]
    nranks: int
    bytes: int | None  # its largest size
    bus_bandwidth: float | None  # At that size, in bytes a second.
    checks: list[Check]  # Its own checks.
    rows: list[Row]  # One for each size.

    def state_of(self, name: str) -> State | None:
        """Returns None for a check that does not apply to this sweep."""
        return next((check.state for check in self.checks if check.name == name), None)

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.state == "fail"]


class Acceptance(Struct, kw_only=True):
    schema: int = 1
    verdict: Verdict  # The result.
    summary: str
    checks: list[Check]  # Each check, over all sweeps.
    sweeps: list[JudgedSweep]  # Each sweep.
    # For sweeps between pairs. A pair that finished and failed any check is among the slow ones.
    pairwise: Pairwise | None
    notes: list[str]
