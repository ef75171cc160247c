"""Saved telemetry in a source: Prometheus text, and the output of NIC and switch tools.

Most sources are a job's logs and hold none. So the readers are imported, and see lines, only once a line
looks like the start of something of theirs.
"""

import re
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from ahocorasick_rs import AhoCorasick

from fabricwatch.events import Event
from fabricwatch.parsing.lines.stamps import Stamps
from fabricwatch.parsing.tables import Tables

if TYPE_CHECKING:
    from fabricwatch.parsing.node.promtext import PromText

ATTENTION = 1000  # lines after one of a tool's that the readers see, whatever they look like

# A comment, a metric's name, or a bare sample. The group is a name that may be known with other digits.
_SAMPLE = re.compile(
    r"# (?:HELP|TYPE|EOF)|(?=[\w:]*_)([\w:]*\d)?[\w:]*(?:[{ \t]|$)|[\w:]+(?:\s*\{|\s+[-+\d.e]+(?:\s+\d+)?\s*$)",
    re.ASCII,
)
# Every line that a tool's reader claims or takes note of while it is in the middle of nothing.
TOOL_WORDS = (
    "NIC statistics:", "ethtool", "rdma ", "perfquery", '[{"if', ",source=", "PFC Watchdog ", "show ",
    "sonic-db-dump", "guid", "GUID", "Guid",
)  # fmt: skip
_TOOL_START = re.compile(
    r"""
      (?:\S+:\ )?link\ | \#\ Port | (?:SW|CA)\  | \d+,                      # rdma, perfquery, ibnetdiscover, UFM
    | \s*(?:Port|Pool|QUEUE|Egress|Ingress|Shared\ pool)\                  # SONiC's tables
    | \s*+(?:[\d.]++\||[\w:-]*+\.\S++\ =\ )                               # SNMP walks
    | [#=\ ]*(?:[\d.]{10,20}|\d{4}-[\d:.,TZ+\ -]{14,34}|[\w:\ ]{12,30}\ UTC[\d\ ]*)[=\s]*$   # a date alone
    """,
    re.VERBOSE | re.ASCII,
)
_find_tool_words = AhoCorasick(TOOL_WORDS).find_matches_as_indexes


def may_be_a_tools(text: str) -> bool:
    return bool(_TOOL_START.match(text) or _find_tool_words(text))


def starts_like_telemetry(text: str) -> bool:
    return bool(_TOOL_START.match(text) or _SAMPLE.match(text))


def may_be_telemetry(text: str) -> bool:
    """Whether a reader may take an interest in this line, or in one that has other digits."""
    return may_be_a_tools(text) or bool((sample := _SAMPLE.match(text)) and sample[1])


class Formats(Protocol):
    """Both methods return None for what is not theirs, and raise ValueError for what is damaged."""

    def line(self, text: str, number: int) -> list[Event] | None: ...

    def document(self, document: object, number: int) -> list[Event] | None: ...

    def close(self) -> list[Event]: ...


class FabricFormats:
    def __init__(self, tables: Tables, source: str, stamps: Stamps) -> None:
        self._tables, self._source, self._stamps = tables, source, stamps
        self.until = 0  # the last line that the readers see whatever it looks like
        self.is_prometheus = False

    @cached_property
    def _samples(self) -> "PromText":
        from fabricwatch.parsing.node.promtext import PromText

        return PromText(self._tables.counters, self._source)

    @cached_property
    def _formats(self) -> list[Formats]:
        from fabricwatch.parsing.node.nic_tools import NicTools
        from fabricwatch.parsing.switch.gnmic import GnmiTools
        from fabricwatch.parsing.switch.sonic_tools import SonicTools
        from fabricwatch.parsing.switch.tools import SwitchTools

        of = self._tables, self._source
        return [GnmiTools(*of), SonicTools(*of, self._stamps), NicTools(*of), SwitchTools(*of)]

    def sample(self, text: str, number: int) -> list[Event] | None:
        """Reads a line of Prometheus text."""
        if not self.is_prometheus and not _SAMPLE.match(text):
            return None
        found = self._samples.parse(text, number)
        self.is_prometheus |= found is not None
        return found

    def line(self, text: str, number: int) -> list[Event] | None:
        """Reads a line of a tool's output."""
        if number > self.until and not may_be_a_tools(text):
            return None
        for each in self._formats:
            if (found := each.line(text, number)) is not None:
                self.until = number + ATTENTION
                return found
        return None

    def document(self, document: object, number: int) -> list[Event] | None:
        return next(
            (found for f in self._formats if (found := f.document(document, number)) is not None), None
        )

    def close(self) -> list[Event]:
        return [event for f in self._formats for event in f.close()] if "_formats" in vars(self) else []
