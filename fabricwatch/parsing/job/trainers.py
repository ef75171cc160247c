"""Turns a matched ``[[progress]]`` row into its event."""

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
from fabricwatch.parsing.job.nccl import Origin
from fabricwatch.parsing.job.torch_names import POINT_TO_POINT, operation
from fabricwatch.parsing.tables import ProgressLine, fill

MAX_RANK = 10_000_000

_UNITS = {"B": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30, "TB": 2**40}
_WORK = frozenset({"batch", "sequence_length", "tokens", "throughput"})


def _number(groups: dict[str, str], name: str) -> float | None:
    if name not in groups:
        return None
    try:
        value = float(groups[name].replace(",", ""))
    except ValueError:
        return None
    return value if 0 <= value < 1e15 else None


def _whole(groups: dict[str, str], name: str) -> int | None:
    if (text := groups.get(name)) is None:
        return None
    if len(text) < 15 and text.isdecimal():
        return int(text)
    value = _number(groups, name)
    return None if value is None else int(value)


def _sum(groups: dict[str, str], *names: str) -> float | None:
    values = [value for name in names if (value := _number(groups, name)) is not None]
    return sum(values) if values else None


def _duration(groups: dict[str, str]) -> float | None:
    duration = None
    if "seconds" in groups:
        duration = _number(groups, "seconds")
    if not duration and "ms" in groups and (ms := _number(groups, "ms")):
        duration = ms / 1000
    if not duration and "rate" in groups and (rate := _number(groups, "rate")):
        duration = 1 / rate
    return duration if duration and duration < 1e9 else None


def _call_timing(groups: dict[str, str], at: Origin, rank: int | None) -> list[Event]:
    if not (op := operation(groups.get("op", ""))) or not {"ms", "seconds"} & groups.keys():
        return []
    size = round((_number(groups, "size") or 0) * _UNITS.get(groups.get("unit", "B"), 0))
    rank = min(_whole(groups, "rank") or rank or 0, MAX_RANK)
    peer = 0 if op in POINT_TO_POINT else None
    seconds = _duration(groups) or 0.0
    return [
        CallTiming(
            *at,
            0,
            f"rank{rank}",
            0,
            0,
            0,
            op,
            at.line,
            min(size, 2**53),
            seconds,
            LOGGER_CLOCK,
            rank,
            peer,
            True,
        )
    ]


def progress_events(
    row: ProgressLine, groups: dict[str, str], text: str, at: Origin, rank: int | None
) -> list[Event]:
    if "time_ms" in groups and (time_ms := _number(groups, "time_ms")) and time_ms < 1e13:
        at = at._replace(time=time_ms / 1000)
    step = _whole(groups, "step")
    match row.kind:
        case "step":
            event = Step(*at, row.trainer, step, _whole(groups, "total"), _duration(groups))
            for name in _WORK.intersection(groups):
                setattr(event, name, _number(groups, name))
            return [event]
        case "checkpoint_begin" | "checkpoint_end" | "evaluation_begin" | "evaluation_end":
            pause = Checkpoint if row.kind.startswith("checkpoint") else Evaluation
            return [pause(*at, "begin" if row.kind.endswith("begin") else "end", text, step, rank)]
        case "timing":
            return _call_timing(groups, at, rank)
        case "bar":
            return [Bar(*at, groups.get("title", ""), groups.get("position", text))]
        case "serving":
            requests = _sum(groups, "running", "waiting")
            tokens = _sum(groups, "prompt_rate", "rate")
            return [
                Serving(
                    *at,
                    row.trainer,
                    groups.get("engine", ""),
                    None if requests is None else int(requests),
                    tokens,
                )
            ]
        case "completed" | "cancelled" | "failed":
            workload = f"{row.trainer}-{groups['job']}" if "job" in groups else None
            return [JobEnd(*at, row.kind, text, fill(row.reason, groups) or None, row.time_limit, workload)]
        case "retries" | "total_retries":
            count = _whole(groups, "count")
            return [] if count is None else [AllocatorRetries(*at, count, row.kind == "total_retries")]
    return []
