"""Measures a job's silence against what is normal for it.

Silence is measured from the latest beat of any signal, against the tightest limit among the signals that were
still beating then. So a signal that has gone quiet for good sets no limit.

A bar that moves and a server's tokens restart the silence too, but are no signal: most jobs have them only now
and then. ``diagnosis.quiet`` adds the explanations that need more than times.
"""

import math
from typing import Literal, NamedTuple

from fabricwatch.config import StallConfig
from fabricwatch.state.progress import RESOLUTION, Progress, a_while

FEW_MOVES = 8  # of a bar, which do not yet show how long its items can take
LONGEST_RAS_GAP = 2.0
UNDATED_MULTIPLE, UNDATED_SPARE = 3, 10

Excuse = Literal["starting", "paused", "finishing", "working", "suspended", "saving", "idle", "graphs"]


class Silence(NamedTuple):
    since: float
    limit: float
    overdue_at: float | None  # when it became a stall
    excuse: Excuse | None = None  # why the limit is not the usual one


def _latest_sign(progress: Progress, config: StallConfig, under_graphs: bool) -> float:
    """Returns the time of the latest progress, counting traffic where it can stand in for the logs.

    NCCL prints nothing under CUDA graphs, and a trainer's output may be buffered. So one silent signal is no
    stall while the NICs carry traffic. If both stop, the logs may still lag behind the counters for a while.
    If RAS's counts stop, and no graph explains that, the traffic is another job's.
    """
    last, together = progress.last, progress.limit(0, config)
    stopped = {name for name, pace in progress.signals.items() if last - pace.last <= together}
    stopped -= {"ras"} if under_graphs else set()
    if stopped <= {"step"} or stopped <= {"collective", "timing"}:
        excusable = math.inf
    else:
        excusable = 0 if "ras" in stopped else config.critical_after
    return max(last, progress.traffic.since) if progress.traffic.since <= last + excusable else last


def _limits(progress: Progress, latest: float, config: StallConfig) -> dict[str, float]:
    """Returns the limit of each signal that was still beating at the latest progress."""
    return {
        name: limit
        for name, pace in progress.signals.items()
        if (limit := _limit_of(progress, name, config)) and latest - pace.last <= limit
    }


def _limit_of(progress: Progress, signal: str, config: StallConfig) -> float | None:
    """Returns one signal's limit. Step lines and RAS have one before they have shown their own gaps."""
    gap = progress.signals[signal].normal
    if not gap and signal == "step":
        gap = (progress.step_seconds or 0) * progress.steps_per_line
    elif not gap and signal == "ras":
        gap = LONGEST_RAS_GAP
    return progress.limit(gap, config) if gap else None


def _working_limit(progress: Progress, latest: float, allowance: float, config: StallConfig) -> float:
    """Returns the limit that a bar or a server sets, if no other progress has clearly followed it. Else 0."""
    activity = progress.activity
    limit = progress.limit(max(activity.gaps, default=0), config)
    if activity.positions and len(activity.gaps) < FEW_MOVES:
        limit = max(limit, 2 * a_while(config))
    # A server's calls go on between two of its reports.
    lead = limit if activity.requests else config.floor
    if not activity.moved_at or latest > activity.moved_at + lead:
        return 0
    return allowance if activity.is_open_ended else limit


def _excuse(progress: Progress, latest: float, allowance: float) -> Excuse | None:
    """Returns why the job may be silent for the whole allowance."""
    paused = progress.pause is not None or (progress.end_is_undated and not progress.steps_since_pause)
    if paused and latest - progress.paused_at < allowance:
        return "paused"
    return "finishing" if progress.is_finishing else None if progress.started else "starting"


def silence_of(
    progress: Progress, now: float, config: StallConfig, blind_until: float = 0, under_graphs: bool = False
) -> Silence | None:
    """Measures the present silence against its limit. Returns None while nothing would show a stall."""
    if not (progress.last or progress.traffic.since or progress.served_at):
        return None
    latest = _latest_sign(progress, config, under_graphs)
    limits, since = (
        _limits(progress, latest, config),
        max(latest, progress.paused_at, progress.activity.moved_at),
    )
    longest = max((gap for pace in progress.signals.values() for gap in pace.longest()), default=0)
    allowance = max(config.allowance, progress.limit(longest, config))
    excuse = _excuse(progress, latest, allowance)
    working = _working_limit(progress, latest, allowance, config)
    # A server's gaps are those between its requests, which set no pace.
    usual = config.floor if progress.is_server else min(limits.values(), default=allowance)
    limit = max(allowance if excuse else usual, working)
    deadlines = []
    # Undated progress that goes on beyond its usual amount may be going on still. Without a pace, none is usual.
    usual_undated = UNDATED_MULTIPLE * progress.usual_undated + (UNDATED_SPARE if limits else 0)
    if progress.last >= latest - limit and progress.undated <= usual_undated:
        deadlines.append(max(since, blind_until) + limit)
    if progress.traffic.until and limits.keys() <= {"step"}:
        quiet = limit if excuse else max(progress.limit(progress.traffic.idle.normal or 0, config), working)
        deadline = max(since, progress.traffic.until, blind_until) + quiet
        # Missing samples are no silence.
        if progress.traffic.watched_until >= deadline - RESOLUTION:
            deadlines.append(deadline)
        limit = min(limit, quiet)
    overdue_at = min((deadline for deadline in deadlines if deadline <= now), default=None)
    is_working = working and progress.activity.moved_at > latest - config.floor
    return Silence(since, limit, overdue_at, "working" if is_working and excuse != "paused" else excuse)


def silence_under_graphs(
    progress: Progress, now: float, config: StallConfig, blind_until: float
) -> Silence | None:
    """Measures a silence in which the counts of calls prove nothing. Any other signal still does."""
    silence = silence_of(progress, now, config, blind_until, under_graphs=True)
    if not silence or not silence.overdue_at or progress.traffic.until or progress.is_server:
        return silence
    others = [name for name in progress.signals if name not in ("collective", "ras")]
    limits = (_limit_of(progress, name, config) or config.allowance for name in others)
    if now >= silence.since + min(limits, default=math.inf):
        return silence
    # A graph is captured within the first few steps. Without RAS, the silence has outlasted start-up's allowance.
    is_early = "ras" in progress.signals and all(
        pace.last - pace.first < a_while(config) for pace in progress.signals.values()
    )
    return silence._replace(overdue_at=None if is_early else silence.overdue_at, excuse="graphs")
