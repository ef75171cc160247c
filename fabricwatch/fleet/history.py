"""A past range of time: the verdict at the moments when something was wrong, and who comes up again."""

import re
from datetime import datetime, tzinfo

from fabricwatch.engine import page_labels
from fabricwatch.errors import FabricwatchError
from fabricwatch.fleet.verdict import NO_SIDECARS, Fleet
from fabricwatch.report import SEVERITIES, Incident, Offender, Report

MAX_POINTS = 5000
MAX_EPISODES = 200
MAX_SPAN = 90 * 86400
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_time(text: str, flag: str, zone: tzinfo | None) -> float:
    """Unix seconds, or for a time ago, such as ``6h``, that many negative seconds."""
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


def diagnose(fleet: Fleet, since: float | None, until: float | None) -> Report:
    """Times are as ``parse_time`` gives them."""
    now = fleet.server.now()
    end = now if until is None else min(now, until if until > 0 else now + until)
    start = end if since is None else since if since > 0 else now + since
    if start > end:
        raise FabricwatchError("--since is later than --until, or than Prometheus's present")
    if end - start > MAX_SPAN:
        raise FabricwatchError(f"--since: the range is over the limit of {MAX_SPAN // 86400} days")
    report = fleet.judge(end).report
    if start < end:
        _add_past(report, fleet, start, end)
    report.repeat_offenders = offenders(report.incidents)
    return report


def _episodes(fleet: Fleet, start: float, end: float) -> list[tuple[str, list[float]]]:
    step = max(fleet.config.fleet.interval, (end - start) / MAX_POINTS)
    query = "count by (job_id) (fabricwatch_incident or fabricwatch_fleet_incident)"
    episodes: list[tuple[str, list[float]]] = []
    for line in fleet.server.over(query, start, end, step):
        times: list[float] = []
        for time, _ in line.points:
            if not times or time - times[-1] > 1.5 * step:
                episodes.append((line.labels.get("job_id", ""), times := []))
            times.append(time)
    return sorted(episodes, key=lambda episode: -episode[1][-1])


def _weight(incident: Incident) -> tuple[bool, bool, int]:
    return bool(incident.culprit), incident.cause != "unknown", SEVERITIES.index(incident.severity)


def _add_past(report: Report, fleet: Fleet, start: float, end: float) -> None:
    episodes = _episodes(fleet, start, end)
    jobs = {job.job_id for job in report.jobs}
    told = {str(page_labels(incident, incident.job_id)) for incident in report.incidents}
    for job_id, times in episodes[:MAX_EPISODES]:
        found: list[Incident] = []
        # At its last moment most evidence is in, but some nodes may have gone on or gone away.
        for time in dict.fromkeys((times[max(0, len(times) - 2)], times[len(times) // 2])):
            past = fleet.judge(time, job_id).report
            own = [incident for incident in past.incidents if incident.job_id == job_id]
            if own and (not found or _weight(own[0]) > _weight(found[0])):
                found = own
            report.jobs += [job for job in past.jobs if job.job_id not in jobs]
            jobs |= {job.job_id for job in past.jobs}
            report.events = report.events or past.events
            if found and found[0].culprit:
                break
        for incident in found:
            # A pause that ends by itself is no incident.
            passing = incident.severity != "critical" and incident.cause in ("unknown", "rank_missing")
            if (key := str(page_labels(incident, job_id))) not in told and not passing:
                told.add(key)
                incident.resolved_at = times[-1]
                report.incidents.append(incident)
    report.incidents.sort(key=lambda incident: -SEVERITIES.index(incident.severity))
    if episodes[MAX_EPISODES:]:
        report.blind_spots.insert(0, f"only the last {MAX_EPISODES} of {len(episodes)} episodes were judged")
    _add_gaps(report, fleet, start, end)


def _add_gaps(report: Report, fleet: Fleet, start: float, end: float) -> None:
    step = max(fleet.config.fleet.interval, (end - start) / 100)
    lines = fleet.server.over("count(fabricwatch_last_evaluation_timestamp_seconds)", start, end, step)
    share = sum(len(line.points) for line in lines) / (int((end - start) / step) + 1)
    if share:
        report.blind_spots = [spot for spot in report.blind_spots if spot != NO_SIDECARS]
        report.events = report.events or {"sidecars": max(int(float(value)) for _, value in lines[0].points)}
    if 0 < share < 0.97:
        report.blind_spots.insert(0, f"Prometheus has no sidecar's metrics for {1 - share:.0%} of the range")


def offenders(incidents: list[Incident]) -> list[Offender]:
    """The hosts named in more than one job, the most often first."""
    by_host: dict[str, list[Incident]] = {}
    for incident in incidents:
        for host in incident.culprit.hosts if incident.job_id else ():
            by_host.setdefault(host, []).append(incident)
    found = [
        Offender(host, sorted({i.job_id for i in named}), sorted({i.cause for i in named}))
        for host, named in sorted(by_host.items())
    ]
    return sorted((each for each in found if len(each.job_ids) > 1), key=lambda each: -len(each.job_ids))
