"""Values over time in bounded memory: when there are too many bins, they double in width."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

MAX_BINS = 240
MAX_CELLS = 300_000
FEWEST_BINS = 16

Key = TypeVar("Key", bound=Hashable)


@dataclass(slots=True)
class Cell:
    total: float
    weight: float
    peak: float

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else 0.0

    def add(self, total: float, weight: float, peak: float) -> None:
        self.total += total
        self.weight += weight
        if peak > self.peak:
            self.peak = peak


Row = dict[int, Cell]


def fold(into: Row, row: Row, factor: int = 1) -> Row:
    """Adds one row to another, whose bins are ``factor`` times as wide."""
    for index, cell in row.items():
        if known := into.get(index // factor):
            known.add(cell.total, cell.weight, cell.peak)
        else:
            into[index // factor] = Cell(cell.total, cell.weight, cell.peak)
    return into


class Bins(Generic[Key]):
    """Only bins that hold something count, so one stamp from another year costs no detail."""

    def __init__(self, width: float) -> None:
        self.width = width
        self.rows: dict[Key, Row] = {}
        self._used: set[int] = set()
        self._cells = 0

    def add(self, key: Key, time: float, value: float, weight: float = 1) -> None:
        index = int(time // self.width)
        row = self.rows.get(key) or self.rows.setdefault(key, {})
        if cell := row.get(index):
            cell.add(value, weight, value)
            return
        row[index] = Cell(value, weight, value)
        self._used.add(index)
        self._cells += 1
        while len(self._used) > (FEWEST_BINS if self._cells > MAX_CELLS else MAX_BINS):
            self.width *= 2
            self.rows = {name: fold({}, cells, 2) for name, cells in self.rows.items()}
            self._used = {at // 2 for at in self._used}
            self._cells = sum(map(len, self.rows.values()))
