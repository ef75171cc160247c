"""Numbers and names as the review writes them."""

import re

ABSENT = "-"
PART_NAMES = {
    "productive": "Productive",
    "startup": "Start-up",
    "saves": "Saving checkpoints",
    "evaluation": "Evaluation",
    "slowdown": "Slowdowns",
    "hang": "Hung or dying",
    "redone": "Work redone",
    "unexplained": "Unexplained",
}
OWNER_NAMES = {"job": "jobs' owners", "operator": "operator"}

_PARTICULAR = re.compile(r"\S*/\S+|\w*\d\w*")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def hours(value: float | None) -> str:
    if value is None:
        return ABSENT
    return f"{value:,.0f}" if value >= 100 or not value else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def share(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.1%}"


def without_particulars(text: str) -> str:
    """Masks the numbers and paths that differ each time that one error is printed."""
    return _PARTICULAR.sub("#", text)
