"""Turns a matched ``[[progress]]`` row into its event.

Lines of one shape match in the same places. So all that depends on the row and on those places is worked out
once, into a maker, which is then given each line.
"""

from collections.abc import Callable

from fabricwatch.events import (
    LOGGER_CLOCK,
    AllocatorRetries,
    Bar,
    CallTiming,
    Checkpoint,
    Evaluation,
    Event,
    JobEnd,
    Serving,
    Step,
)
from fabricwatch.parsing.job.torch_names import POINT_TO_POINT, operation
from fabricwatch.parsing.tables import ProgressLine, fill
from fabricwatch.parsing.word_index import Spans

MAX_RANK = 10_000_000

_UNITS = {"B": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30, "TB": 2**40}
_WORK = ("batch", "sequence_length", "tokens", "throughput")
_DURATIONS = ("seconds", "ms", "rate")
_NOTHING = slice(0)

Time = float | None
Host = str | None
Rank = int | None
# From a line's text, its time, host, source and number, and its writer's rank.
Maker = Callable[[str, Time, Host, str, int, Rank], Event | None]
Groups = dict[str, slice]  # where each named group stands in the text


def _number(text: str) -> float | None:
    try:
        value = float(text.replace(",", "") if "," in text else text)
    except ValueError:
        return None
    return value if 0.0 <= value < 1e15 else None


def _whole(text: str) -> int | None:
    if len(text) < 15 and text.isdecimal():
        return int(text)
    value = _number(text) if text else None
    return None if value is None else int(value)


def _sum(text: str, places: list[slice]) -> float | None:
    total = None
    for place in places:
        if (value := _number(text[place])) is not None:
            total = (total or 0) + value
    return total


def _duration(groups: Groups) -> Callable[[str], float | None]:
    """Returns what reads a duration from the first of its three forms that a line gives."""
    seconds, ms, rate = map(groups.get, _DURATIONS)

    def read(text: str) -> float | None:
        duration = _number(text[seconds]) if seconds else None
        if not duration and ms and (value := _number(text[ms])):
            duration = value / 1000
        if not duration and rate and (value := _number(text[rate])):
            duration = 1 / value
        return duration if duration and duration < 1e9 else None

    if not (first := seconds or ms):
        return read
    scale = 1.0 if seconds else 1000.0

    def read_plain(text: str) -> float | None:
        """Reads the first form directly if it is a plain number, as it nearly always is."""
        try:
            duration = float(text[first]) / scale
        except ValueError:
            return read(text)
        return duration if 0.0 < duration < 1e9 else read(text)

    return read_plain


def _step(row: ProgressLine, groups: Groups) -> Maker:
    trainer, step, total, duration = row.trainer, groups.get("step"), groups.get("total"), _duration(groups)
    is_timed = not groups.keys().isdisjoint(_DURATIONS)
    work = [(name, groups[name]) for name in _WORK if name in groups]

    def make(text: str, time: Time, host: Host, source: str, line: int, rank: Rank) -> Event:
        count, planned = _whole(text[step]) if step else None, _whole(text[total]) if total else None
        event = Step(time, host, source, line, trainer, count, planned, duration(text) if is_timed else None)
        for name, place in work:
            setattr(event, name, _number(text[place]))
        return event

    return make


def _pause(row: ProgressLine, groups: Groups) -> Maker:
    pause, step = (
        Checkpoint if row.kind.startswith("checkpoint") else Evaluation,
        groups.get("step", _NOTHING),
    )

    def make(text: str, time: Time, host: Host, source: str, line: int, rank: Rank) -> Event:
        return pause(
            time, host, source, line, "begin" if row.kind.endswith("begin") else "end", text, _whole(text[step]), rank
        )  # fmt: skip

    return make


def _call_timing(row: ProgressLine, groups: Groups) -> Maker:
    name, own_rank = groups.get("op", _NOTHING), groups.get("rank", _NOTHING)
    size, unit, duration = groups.get("size"), groups.get("unit"), _duration(groups)
    is_timed = "ms" in groups or "seconds" in groups

    def make(text: str, time: Time, host: Host, source: str, line: int, rank: Rank) -> Event | None:
        if not (is_timed and (op := operation(text[name]))):
            return None
        total = round((_number(text[size]) or 0) * (_UNITS.get(text[unit], 0) if unit else 1)) if size else 0
        rank = _whole(text[own_rank]) or rank or 0
        rank = rank if rank < MAX_RANK else MAX_RANK
        return CallTiming(
            time, host, source, line, 0, f"rank{rank}", 0, 0, 0, op, line, total if total < 2**53 else 2**53,
            duration(text) or 0.0, LOGGER_CLOCK, rank, 0 if op in POINT_TO_POINT else None, True,
        )  # fmt: skip

    return make


def _bar(row: ProgressLine, groups: Groups) -> Maker:
    title, position = groups.get("title", _NOTHING), groups.get("position", slice(None))
    return lambda text, time, host, source, line, _: Bar(
        time, host, source, line, text[title], text[position]
    )


def _serving(row: ProgressLine, groups: Groups) -> Maker:
    engine, cache = groups.get("engine", _NOTHING), groups.get("cache")
    queues = [groups[name] for name in ("running", "waiting") if name in groups]
    rates = [groups[name] for name in ("prompt_rate", "rate") if name in groups]

    def make(text: str, time: Time, host: Host, source: str, line: int, rank: Rank) -> Event:
        requests = None if (waiting := _sum(text, queues)) is None else int(waiting)
        rate, percent = _sum(text, rates), _number(text[cache]) if cache else None
        return Serving(time, host, source, line, row.trainer, text[engine], requests, rate, percent)

    return make


def _end(row: ProgressLine, groups: Groups) -> Maker:
    def make(text: str, time: Time, host: Host, source: str, line: int, rank: Rank) -> Event:
        assert row.kind in ("completed", "cancelled", "failed")
        said = {name: text[place] for name, place in groups.items()}
        workload = f"{row.trainer}-{said['job']}" if "job" in said else None
        reason = fill(row.reason, said) or None
        return JobEnd(time, host, source, line, row.kind, text, reason, row.time_limit, workload)

    return make


def _retries(row: ProgressLine, groups: Groups) -> Maker:
    def make(text: str, time: Time, host: Host, source: str, line: int, rank: Rank) -> Event | None:
        if (count := _whole(text[groups.get("count", _NOTHING)])) is None:
            return None
        return AllocatorRetries(time, host, source, line, count, row.kind == "total_retries")

    return make


_BY_KIND: dict[str, Callable[[ProgressLine, Groups], Maker]] = {
    "step": _step, "timing": _call_timing, "bar": _bar, "serving": _serving,
    "checkpoint_begin": _pause, "checkpoint_end": _pause, "evaluation_begin": _pause, "evaluation_end": _pause,
    "completed": _end, "cancelled": _end, "failed": _end, "retries": _retries, "total_retries": _retries,
    "ignore": lambda row, groups: lambda *line: None,
}  # fmt: skip


def maker(row: ProgressLine, spans: Spans) -> Maker:
    """Returns what makes the event of any line that matches the row in these places."""
    groups = {name: slice(start, end) for name, start, end in spans}
    make = _BY_KIND[row.kind](row, groups)
    if not (own_time := groups.get("time_ms")):
        return make

    def with_own_time(text: str, time: Time, host: Host, source: str, line: int, rank: Rank) -> Event | None:
        ms = _number(text[own_time])
        return make(text, ms / 1000 if ms and ms < 1e13 else time, host, source, line, rank)

    return with_own_time
