"""Events as a pandas frame."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fabricwatch.errors import FabricwatchError

if TYPE_CHECKING:
    import pandas

_COMMON = ("kind", "time", "host", "source", "line")


def load_events(*paths: str | os.PathLike[str]) -> "pandas.DataFrame":
    """The events and alerts that ``fabricwatch parse`` gives for these files or folders, one to a row.

    The columns are ``kind``, ``time`` (Unix seconds), ``host``, ``source``, ``line`` and the fields of the
    kinds found. Whole numbers stay exact, in nullable columns. Every event is held in memory.
    Settings come from ``FABRICWATCH_*`` variables. Raises FabricwatchError for input that cannot be read.
    """
    import msgspec
    import pandas

    from fabricwatch.config import load_config
    from fabricwatch.drivers.analysis import Analysis
    from fabricwatch.events import Event

    if not paths:
        raise FabricwatchError("load_events needs a file or a folder")
    columns: dict[str, list[Any]] = {name: [] for name in _COMMON}
    kinds = columns["kind"]

    def take(events: Sequence[Event]) -> None:
        for event in events:
            row = len(kinds)
            # Not to_builtins for the whole event: it leaves out a default, and False is not unknown.
            for name, value in msgspec.structs.asdict(event).items():
                if value is not None:
                    column = columns.setdefault(name, [])
                    column += [None] * (row - len(column))
                    column.append(msgspec.to_builtins(value) if isinstance(value, list) else value)
            kinds.append(event.__struct_config__.tag)

    Analysis(load_config()).read([Path(path) for path in paths], take)
    series = {}
    for name, column in columns.items():
        column += [None] * (len(kinds) - len(column))
        series[name] = pandas.Series(column, dtype=_dtype(name, column))
    return pandas.DataFrame(series)


def _dtype(name: str, column: list[Any]) -> Any:
    types = set(map(type, column)) - {type(None)}
    if name == "time":
        return "float64"
    if types == {bool}:
        return "boolean"
    if types and types <= {int, float}:
        largest = max((abs(value) for value in column if type(value) is int), default=0)
        if float in types:
            return "float64" if largest <= 2**53 else object
        return "Int64" if largest < 2**63 else object
    return None if types == {str} else object
