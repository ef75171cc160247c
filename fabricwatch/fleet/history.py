"""A past range of time: the verdict at the moments when something was wrong, and who comes up again."""

import re
from collections.abc import Iterator
from datetime import datetime, tzinfo
from itertools import pairwise
from typing import NamedTuple

from fabricwatch.alerting.pages import page_labels
from fabricwatch.errors import FabricwatchError
from fabricwatch.fleet import timing
from fabricwatch.fleet.verdict import NO_SIDECARS, Fleet
from fabricwatch.verdict import SEVERITIES, Incident, Offender, Report

MAX_POINTS = 5000
MAX_PROBES = 100
MAX_EPISODES = 200
NEARLY_ALL = 0.97  # of a range, since its ends seldom fall on a sample
MAX_SPAN = 90 * 86400
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class Episode(NamedTuple):
    job_id: str
    times: list[float]


def parse_time(text: str, flag: str, zone: tzinfo | None) -> float:
    """Reads a time as Unix seconds, or for a time ago, such as ``6h``, that many negative seconds."""
    text = text.strip()
    if match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhdw])", text):
        return -float(match[1]) * _UNITS[match[2]]
    if re.fullmatch(r"[1-9][0-9]{8,9}(\.[0-9]+)?", text):
        return float(text)
    try:
        moment = datetime.fromisoformat(text)
        if (seconds := moment.replace(tzinfo=moment.tzinfo or zone).timestamp()) > 0:
            return seconds
    except (ValueError, OverflowError, OSError):
        pass
    raise FabricwatchError(
        f"{flag}: should be a time such as 2026-03-05T14:30, Unix seconds, or an age such as 6h"
    )


def bounds(fleet: Fleet, since: float | None, until: float | None) -> tuple[float, float]:
    """Returns a range's start and end by the server's clock, from times as ``parse_time`` gives them."""
    now = fleet.server.now()
    end = now if until is None else min(now, until if until > 0 else now + until)
    start = end if since is None else since if since > 0 else now + since
    if start > end:
        raise FabricwatchError("--since is later than --until, or than Prometheus's present")
    if end - start > MAX_SPAN:
        raise FabricwatchError(f"--since: the range is over the limit of {MAX_SPAN // 86400} days")
    return start, end


def diagnose(fleet: Fleet, since: float | None, until: float | None) -> Report:
    """Returns the verdict over a range, whose times are as ``parse_time`` gives them."""
    start, end = bounds(fleet, since, until)
    report = fleet.judge(end).report
    if start < end:
        _add_past(report, fleet, start, end)
    report.repeat_offenders = offenders(report.incidents)
    return report


def _episodes(fleet: Fleet, start: float, end: float) -> list[Episode]:
    """Finds the spells in which something was wrong with a job, the latest first."""
    step = max(fleet.config.fleet.interval, (end - start) / MAX_POINTS)
    query = "count by (job_id) (fabricwatch_incident or fabricwatch_fleet_incident)"
    lines = fleet.server.over(query, start, end, step)
    told = {line.labels.get("job_id", ""): [time for time, _ in line.points] for line in lines}
    episodes = list(_runs(told, step))
    # No sidecar sees a straggler alone, and there may have been no watcher.
    step = max(fleet.config.prometheus.window / 2, (end - start) / MAX_PROBES)
    suspected: dict[str, list[float]] = {}
    for back in reversed(range(int((end - start) / step) + 1)):
        time = end - back * step
        for job_id in timing.suspected(fleet.server, fleet.config, time, 0):
            suspected.setdefault(job_id, []).append(time)
    return sorted([*episodes, *_runs(suspected, step)], key=lambda episode: -episode.times[-1])


def _runs(times_by_job: dict[str, list[float]], step: float) -> Iterator[Episode]:
    for job_id, times in times_by_job.items():
        starts = [at for at, time in enumerate(times) if not at or time - times[at - 1] > 1.5 * step]
        for first, after in pairwise([*starts, len(times)]):
            yield Episode(job_id, times[first:after])


def _weight(incidents: list[Incident]) -> tuple[bool, bool, int]:
    first = incidents[0]
    return bool(first.culprit), first.cause != "unknown", SEVERITIES.index(first.severity)


def _judge(fleet: Fleet, episode: Episode, report: Report) -> tuple[list[Incident], set[str]]:
    """Returns its incidents, and every id of its job. Adds the job to the report."""
    job_id, times = episode
    found: list[Incident] = []
    ids: set[str] = set()
    # Near its end most evidence is in, but some nodes may have gone on or gone away.
    places = max(0, len(times) - 2), len(times) // 2, 3 * len(times) // 4, len(times) // 4
    for time in dict.fromkeys(times[place] for place in places):
        past = fleet.judge(time, job_id)
        ids |= past.names.keys()
        own = [i for i in past.report.incidents if i.job_id == past.names.get(job_id, job_id)]
        if own and (not found or _weight(own) > _weight(found)):
            found = own
        known = {job.job_id for job in report.jobs}
        report.jobs += [job for job in past.report.jobs if job.job_id not in known]
        report.events = report.events or past.report.events
        if found and found[0].culprit:
            break
    return found, ids


def _add_past(report: Report, fleet: Fleet, start: float, end: float) -> None:
    episodes = _episodes(fleet, start, end)
    told = {str(page_labels(incident, incident.job_id)) for incident in report.incidents}
    for _ in range(MAX_EPISODES):
        if not episodes:
            break
        episode = episodes.pop(0)
        found, ids = _judge(fleet, episode, report)
        first, last = episode.times[0], episode.times[-1]
        # The same episode, as the job's other nodes name it.
        ids.discard(episode.job_id)
        episodes = [e for e in episodes if e.job_id not in ids or e.times[-1] < first]
        for incident in found:
            # A pause that ends by itself is no incident.
            passing = incident.severity != "critical" and incident.cause in ("unknown", "rank_missing")
            if (key := str(page_labels(incident, incident.job_id))) not in told and not passing:
                told.add(key)
                incident.resolved_at = last
                report.incidents.append(incident)
    report.incidents.sort(key=lambda incident: -SEVERITIES.index(incident.severity))
    if episodes:
        report.blind_spots.insert(
            0,
            f"{len(episodes)} earlier episodes were not judged, past the limit of {MAX_EPISODES}: use --until",
        )
    _add_gaps(report, fleet, start, end)


def _add_gaps(report: Report, fleet: Fleet, start: float, end: float) -> None:
    step = max(fleet.config.fleet.interval, (end - start) / 100)
    lines = fleet.server.over("count(fabricwatch_last_evaluation_timestamp_seconds)", start, end, step)
    share = sum(len(line.points) for line in lines) / (int((end - start) / step) + 1)
    if share:
        report.blind_spots = [spot for spot in report.blind_spots if spot != NO_SIDECARS]
        report.events = report.events or {"sidecars": max(int(float(value)) for _, value in lines[0].points)}
    if 0 < share < NEARLY_ALL:
        report.blind_spots.insert(0, f"Prometheus has no sidecar's metrics for {1 - share:.0%} of the range")


def offenders(incidents: list[Incident]) -> list[Offender]:
    """Returns the hosts named in more than one job, the most often first."""
    by_host: dict[str, list[Incident]] = {}
    for incident in incidents:
        for host in incident.culprit.hosts if incident.job_id else ():
            by_host.setdefault(host, []).append(incident)
    found = [
        Offender(host, sorted({i.job_id for i in named}), sorted({i.cause for i in named}))
        for host, named in sorted(by_host.items())
    ]
    return sorted((each for each in found if len(each.job_ids) > 1), key=lambda each: -len(each.job_ids))
