"""The tables of nccl-tests and rccl-tests.

A row is printed in three pieces (its sizes, then each half of the results), and NCCL's own lines can
land between them. So a row stays open until it has its numbers, or the next one starts.
"""

import re

from fabricwatch.events import Benchmark, Event, JobEnd, Setup, SweepNote, short_host
from fabricwatch.parsing.job.nccl import Origin
from fabricwatch.parsing.job.trainers import Host, Maker, Rank, Time
from fabricwatch.parsing.lines.hosts import HostNames

ROW = re.compile(
    r"\s*(\d{1,15})\s+(\d{1,15})\s+(u?int(?:8|32|64)|half|float|double|bfloat16|(?:f|fp|bf)8\w{0,6}|char|int)\b"
    r"(?:\s+(?:sum|prod|max|min|avg|mulsum|none)\b)?",
    re.ASCII,
)
# A whole row in today's layout, all of whose numbers are in range whatever their digits.
PLAIN_ROW = re.compile(
    ROW.pattern + r" +-?\d{1,7}(?:(?: +\d{1,9}(?:\.\d{1,9})?){3} +(?:\d{1,9}|N/A)){2} *", re.ASCII
)
_NUMBER = re.compile(r"-?\d{1,15}(?:\.\d{1,9})?(?:e[+-]?\d\d?)?|N/A", re.ASCII)
_NUMBERS = re.compile(rf"(?:\s*+(?:{_NUMBER.pattern})(?!\S))*+", re.ASCII)
_RANK = re.compile(r"#\s+Rank\s+(\d{1,7})\s+(?:Group\s+\d+\s+)?Pid\s+(\d{1,9}) on\s+(\S+) device", re.ASCII)
_STARTING = re.compile(r"# Collective test starting: (\w+?)(?:_perf)?\b")
# What ``fabricwatch accept`` writes around the output of a sweep that it launches.
LAUNCHED, LAUNCH_FAILED = "# fabricwatch launched a sweep on ", "# fabricwatch saw the launch fail: "
OPERATIONS = {
    "all_reduce": "AllReduce", "all_gather": "AllGather", "reduce_scatter": "ReduceScatter",
    "broadcast": "Broadcast", "reduce": "Reduce", "alltoall": "AlltoAll", "alltoallv": "AlltoAllv",
    "gather": "Gather", "scatter": "Scatter", "sendrecv": "SendRecv", "hypercube": "Hypercube",
}  # fmt: skip


def _is_result(word: str) -> bool:
    return word != "N/A" and 0 <= float(word) <= 1e15


def _result(microseconds: str, bus_bandwidth: str) -> tuple[float, int]:
    """Returns seconds and bytes per second."""
    return round(float(microseconds) * 1e6) / 1e12, round(float(bus_bandwidth) * 1e9)


def _is_count(word: str) -> bool:
    """Says whether a last column counts wrong values, which from a million on have an exponent.

    Before 2.13 the column holds the largest error, such as 2e-07, and only the closing line judges it.
    """
    return word.isdigit() or (word != "N/A" and float(word) >= 1e6)


class NcclTests:
    def __init__(self, hosts: HostNames) -> None:
        self._hosts = hosts
        self._op: str | None = None
        self._nranks: int | None = None
        self._halves = 2
        self._width = 4
        self._row: Benchmark | None = None
        self._numbers: list[str] = []

    @property
    def has_open_row(self) -> bool:
        return self._row is not None

    def parse(self, text: str, at: Origin) -> list[Event] | None:
        if text.startswith("#"):
            return self._comment(text, at)
        if match := ROW.match(text):
            events = self.close()
            self._row = Benchmark(*at, int(match[1]), int(match[2]), match[3], self._op, self._nranks)
            return events + self._extend(text[match.end() :])
        if self._row and text.startswith(" ") and _NUMBER.fullmatch((text.split() or [""])[0]):
            return self._extend(text)
        return None

    def row_maker(self) -> Maker | None:
        """Returns what reads lines that match ``PLAIN_ROW``, if the latest heading has their columns."""
        return self._plain_row if self._halves == 2 and self._width == 4 else None

    def _plain_row(self, text: str, time: Time, host: Host, source: str, line: int, rank: Rank) -> Event:
        words = text.split()
        row = Benchmark(
            time, host, source, line, int(words[0]), int(words[1]), words[2], self._op, self._nranks
        )
        row.duration, row.bus_bandwidth = _result(words[-8], words[-6])
        row.in_place_duration, row.in_place_bus_bandwidth = _result(words[-4], words[-2])
        for wrong in words[-5], words[-1]:
            if wrong != "N/A":
                row.wrong = (row.wrong or 0) + int(wrong)
        return row

    def _comment(self, text: str, at: Origin) -> list[Event] | None:
        if match := _RANK.match(text):
            self._nranks = int(match[1]) + 1
            host = self._hosts.add(short_host(match[3]), int(match[2]))
            return [Setup(*at._replace(host=host), int(match[2]), "rank", match[1])]
        if match := _STARTING.match(text):
            self._op = OPERATIONS.get(match[1], match[1])
            return [*self.close(), SweepNote(*at, self._op)]
        if text.startswith(LAUNCHED):
            self._op = None
            return [*self.close(), SweepNote(*at, hosts=text.removeprefix(LAUNCHED).split())]
        if text.startswith(LAUNCH_FAILED):
            return [*self.close(), SweepNote(*at, failure=text.removeprefix(LAUNCH_FAILED))]
        if " algbw " in text:
            self._halves, self._width = min(text.count("algbw"), 2), 8 if "i_min" in text else 4
            return self.close()
        if text.startswith("# Avg bus bandwidth"):
            self._op = None
            return [*self.close(), JobEnd(*at, "completed", text)]
        return None

    def _extend(self, text: str) -> list[Event]:
        if numbers := _NUMBERS.match(text):
            self._numbers += numbers[0].split()
        return self.close() if len(self._results()) >= self._halves * self._width else []

    def _results(self) -> list[str]:
        """The numbers after the root, a column that older layouts lack or leave blank."""
        numbers = self._numbers
        has_root = len(numbers) % 4 == 1 or (bool(numbers) and numbers[0] == "-1")
        return numbers[1:] if has_root else numbers

    def close(self) -> list[Event]:
        """The open row, with whatever it has."""
        row, numbers = self._row, self._results()
        self._row, self._numbers = None, []
        if row is None:
            return []
        halves = [numbers[at : at + 4] for at in (0, self._width)]
        halves = [half for half in halves if len(half) == 4 and all(map(_is_result, half[:3]))]
        results = [_result(half[0], half[2]) for half in halves]
        if results:
            row.duration, row.bus_bandwidth = results[0]
        if results[1:]:
            row.in_place_duration, row.in_place_bus_bandwidth = results[1]
        if wrong := [int(min(float(half[3]), 1e15)) for half in halves if _is_count(half[3])]:
            row.wrong = sum(wrong)
        return [row]
