"""Saved output of NIC and switch tools, tried on whatever no other parser has claimed."""

from functools import cached_property
from typing import Protocol

from fabricwatch.events import Event
from fabricwatch.parsing.lines.stamps import Stamps
from fabricwatch.parsing.tables import Tables


class Formats(Protocol):
    """Both methods return None for what is not theirs, and raise ValueError for what is damaged."""

    def line(self, text: str, number: int) -> list[Event] | None: ...

    def document(self, document: object, number: int) -> list[Event] | None: ...

    def close(self) -> list[Event]: ...


class FabricFormats:
    def __init__(self, tables: Tables, source: str, stamps: Stamps) -> None:
        self._tables, self._source, self._stamps = tables, source, stamps

    @cached_property
    def _formats(self) -> list[Formats]:
        # Many runs never meet such a line.
        from fabricwatch.parsing.node.nic_tools import NicTools
        from fabricwatch.parsing.switch.gnmic import GnmiTools
        from fabricwatch.parsing.switch.sonic_tools import SonicTools
        from fabricwatch.parsing.switch.tools import SwitchTools

        of = self._tables, self._source
        return [GnmiTools(*of), SonicTools(*of, self._stamps), NicTools(*of), SwitchTools(*of)]

    def line(self, text: str, number: int) -> list[Event] | None:
        return next((found for f in self._formats if (found := f.line(text, number)) is not None), None)

    def document(self, document: object, number: int) -> list[Event] | None:
        return next(
            (found for f in self._formats if (found := f.document(document, number)) is not None), None
        )

    def close(self) -> list[Event]:
        return [event for f in self._formats for event in f.close()] if "_formats" in vars(self) else []
