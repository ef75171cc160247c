"""What ``parsers/`` says about messages: signatures of faults, and trainers' progress lines."""

import re
import signal
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from fabricwatch.causes import Action, Owner
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.counter_names import CounterNames
from fabricwatch.parsing.word_index import Table
from fabricwatch.resources import load_rows

# A shell reports a signal as 128 plus its number.
_SIGNALS = {str(base + member.value): member.name for member in signal.Signals for base in (0, 128)}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")

Role = Literal[
    "setup", "crash", "exception", "gpu", "host_link_down", "link_down", "unreachable", "connect",
    "network", "mismatch", "absent", "stuck", "consequence", "hint", "harmless",
]  # fmt: skip


class _Row(Struct, kw_only=True, forbid_unknown_fields=True):
    # Plain texts, of which the message must hold one, in any case.
    contains: Annotated[list[Annotated[str, Meta(min_length=2)]], Meta(min_length=1)]
    # A Python regular expression that must also be found. It is case-sensitive, and sees the message without
    # its labels. An NCCL warning is followed by its place in the source, as in ``(transport/nvls.cc:244)``.
    pattern: str = ""
    also: list[str] = []  # More patterns, which need not match, for their named groups.

    def position(self, text: str) -> int:
        """Returns where the first of the row's words stands in a text that matched it."""
        lower = text.lower()
        return min((at for word in self.contains if (at := lower.find(word.lower())) >= 0), default=0)


class Signature(_Row, kw_only=True):
    """A message with a known meaning. The diagnosis goes by its fields, never by its name."""

    name: str  # The name of its ``fault`` event.
    role: Role  # What the message says about the job.
    meaning: str = ""  # Words for the verdict.
    next_step: str = ""
    fatal: bool = False  # no job survives it
    startup_only: bool = False  # later on, the same message is a network error
    owner: Owner = "job"  # Who should act.
    reason: str = ""  # The incident's reason, and the name by default.
    action: Action | None = None  # The incident's action, and the cause's by default.
    hardware: bool = False  # nothing that another rank does can cause it
    # A faulty host can cause it as well as the job can, so a review counts it as unexplained.
    maybe_hardware: bool = False
    # It matches errors that have nothing else in common, so a review tells them apart by their words.
    generic: bool = False
    spreads: bool = False  # one GPU's failure reaches its peers as the same error
    secondhand: bool = False  # a rank also prints it when a peer has failed
    exit_status: bool = False  # it says how a process ended, which may have been a shutdown's doing
    delay: Annotated[float, Meta(ge=0)] = 0  # seconds by which the message can follow the fault
    # What a hint is evidence of.
    shows: Literal["first_exit", "mixed_versions", "not_finite", "unusable_device"] | None = None
    settings: list[str] = []  # NCCL's variables to quote beside it
    xids: list[int] = []  # the codes that mean the same when NVML or an exporter reports them


class ProgressLine(_Row, kw_only=True):
    trainer: str  # A name of your choice for the program.
    # What the line tells.
    kind: Literal[
        "step", "checkpoint_begin", "checkpoint_end", "evaluation_begin", "evaluation_end", "bar", "serving",
        "completed", "cancelled", "failed", "retries", "total_retries", "timing", "ignore",
    ]  # fmt: skip
    smoothed: bool = False  # its step time is an average, which hides jitter
    reason: str = ""  # why the job ended, in words
    time_limit: bool = False  # the job ended because its time was up


Row = TypeVar("Row", bound=_Row)


def placeholders(words: str) -> list[str]:
    return _PLACEHOLDER.findall(words)


def fill(words: str, groups: Mapping[str, str]) -> str:
    """Replaces each ``{name}`` in a row's words with what the group of that name matched."""
    if "signal" in groups:
        groups = {**groups, "signal": _SIGNALS.get(groups["signal"].lstrip("-"), groups["signal"])}
    return _PLACEHOLDER.sub(lambda match: groups.get(match[1], match[0]), words)


def _table(section: str, row_type: type[Row], user_folders: Sequence[Path]) -> Table[Row]:
    """Loads a table. The user's patterns are checked at once, and the shipped ones by the tests."""
    rows = load_rows(section, row_type, user_folders)
    for row in rows[: -len(load_rows(section, row_type))] if user_folders else ():
        for pattern in (row.pattern, *row.also):
            try:
                re.compile(pattern, re.ASCII)
            except re.error as error:
                raise FabricwatchError(f"parser_dirs: pattern {pattern!r}: {error}") from None
    return Table(rows)


class Tables:
    def __init__(self, user_folders: Sequence[Path] = ()) -> None:
        self.user_folders = tuple(user_folders)
        if user_folders:
            _ = self.counters  # a mistake in the user's tables is told at once
        self.progress = _table("progress", ProgressLine, user_folders)
        self.signatures = _table("signature", Signature, user_folders)
        self.signature = {row.name: row for row in reversed(self.signatures.rows)}

    @cached_property
    def counters(self) -> CounterNames:
        """Loads the counters' names when they are first needed, since most input is a job's log alone."""
        return CounterNames(self.user_folders)
