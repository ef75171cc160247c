"""What ``parsers/`` says about messages: signatures of faults, and trainers' progress lines."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.counter_names import CounterNames
from fabricwatch.resources import load_rows

Role = Literal[
    "setup", "crash", "exception", "gpu", "host_link_down", "link_down", "unreachable", "connect",
    "network", "mismatch", "absent", "stuck", "consequence", "hint", "harmless",
]  # fmt: skip


class _Row(Struct, kw_only=True, forbid_unknown_fields=True):
    contains: Annotated[list[Annotated[str, Meta(min_length=2)]], Meta(min_length=1)]
    pattern: str = ""
    also: list[str] = []  # patterns that need not match, for more named groups


class Signature(_Row, kw_only=True):
    name: str
    role: Role
    meaning: str = ""
    next_step: str = ""
    fatal: bool = False  # no job survives it
    startup_only: bool = False  # later on, the same message is a network error
    owner: Literal["job", "operator"] = "job"


class ProgressLine(_Row, kw_only=True):
    trainer: str
    kind: Literal[
        "step", "checkpoint_begin", "checkpoint_end", "evaluation_begin", "evaluation_end",
        "completed", "cancelled", "failed", "retries", "total_retries", "ignore",
    ]  # fmt: skip


Row = TypeVar("Row", bound=_Row)


class Table(Generic[Row]):
    """The first row that matches wins. Plain substrings are tried first, since most lines match none."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self._words = [(word.lower(), index) for index, row in enumerate(rows) for word in row.contains]
        try:
            self._patterns = [[re.compile(p, re.ASCII) for p in (row.pattern, *row.also)] for row in rows]
        except re.error as error:
            raise FabricwatchError(f"parser_dirs: pattern {error.pattern!r}: {error}") from None

    def match(self, text: str) -> tuple[Row, dict[str, str]] | None:
        lower = text.lower()
        for index in [index for word, index in self._words if word in lower]:
            pattern, *extras = self._patterns[index]
            if match := pattern.search(text):
                matches = [*filter(None, (extra.search(text) for extra in extras)), match]
                return self.rows[index], {k: v for m in matches for k, v in m.groupdict().items() if v}
        return None


class Tables:
    def __init__(self, user_folders: Sequence[Path] = ()) -> None:
        self.user_folders = tuple(user_folders)
        self.counters = CounterNames(user_folders)
        self.progress = Table(load_rows("progress", ProgressLine, user_folders))
        self.signatures = Table(load_rows("signature", Signature, user_folders))
        self.signature = {row.name: row for row in reversed(self.signatures.rows)}
