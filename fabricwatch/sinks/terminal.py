"""Text for people: what matters as it happens, then the verdict."""

import os
import re
from collections.abc import Iterator, Sequence
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, TextIO

from fabricwatch import events as e
from fabricwatch.diagnosis.evidence.course import OUTCOMES
from fabricwatch.errors import plain
from fabricwatch.masking import mask
from fabricwatch.state.job import CLOSED, GONE
from fabricwatch.verdict import Incident, JobSummary, Lead, Report, Suspects, listed

if TYPE_CHECKING:
    from rich.console import Console

MAX_NOTABLE = 30
MAX_ALERTS_OF_A_KIND = 20
MAX_DETAILED, MAX_INCIDENTS = 5, 50
MAX_LINES = 20  # of a section
_OWNERS = {"job": "the job's owner", "operator": "the cluster's operator"}
_STYLES = {"critical": "bold red", "warning": "yellow", "info": "cyan"}
_FORCING_STYLE = ("FORCE_COLOR", "TTY_COMPATIBLE")


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _console(stream: TextIO) -> "Console | None":
    """Returns a console if the text may be styled. Its import takes a tenth of a command's start-up."""
    if not stream.isatty() and os.environ.keys().isdisjoint(_FORCING_STYLE):
        return None
    from rich.console import Console

    return Console(file=stream, soft_wrap=True, highlight=False)


class Terminal:
    def __init__(self, stream: TextIO, zone: tzinfo | None) -> None:
        self._stream, self._zone = stream, zone
        self._console = _console(stream)
        self._shown: dict[str, int] = {}
        self._alerts: dict[str, int] = {}

    def _print(self, *parts: str | tuple[str, str]) -> None:
        safe = [(plain(part), "") if isinstance(part, str) else (plain(part[0]), part[1]) for part in parts]
        if self._console:
            from rich.text import Text

            with self._console.capture() as capture:
                self._console.print(Text.assemble(*safe))
            self._stream.write(capture.get())
        else:
            self._stream.write("".join(text for text, _ in safe) + "\n")
        self._stream.flush()

    def _when(self, time: float | None) -> str:
        try:
            return datetime.fromtimestamp(time, self._zone).strftime("%Y-%m-%d %H:%M:%S") if time else ""
        except (ValueError, OverflowError, OSError):
            return ""

    def _line(self, time: float | None, tag: str, style: str, text: str) -> None:
        self._print((f"{self._when(time)} ".lstrip(), "dim"), (f"{tag:<9}", style), text)

    def alerts(self, events: Sequence[e.Event]) -> None:
        for alert in events:
            if not isinstance(alert, e.Alert):
                continue
            # A storm raises the same alert on every port at once.
            burst = f"{alert.name} {alert.state} {(alert.time or 0) // 60}"
            if len(self._alerts) > 1000:
                self._alerts.clear()
            count = self._alerts[burst] = self._alerts.get(burst, 0) + 1
            if count == MAX_ALERTS_OF_A_KIND + 1:
                self._line(alert.time, "...", "dim", f"more {alert.name} alerts: --format jsonl lists all")
            elif count <= MAX_ALERTS_OF_A_KIND and alert.state == "resolved":
                self._line(
                    alert.time,
                    "resolved",
                    "green",
                    f"{alert.name}: {' '.join(f'{k}={v}' for k, v in alert.labels.items())}",
                )
            elif count <= MAX_ALERTS_OF_A_KIND:
                self._line(
                    alert.time,
                    alert.severity.upper(),
                    _STYLES[alert.severity],
                    f"{alert.name}: {alert.summary}",
                )

    def events(self, events: Sequence[e.Event]) -> None:
        """Alerts, and the first of each kind of trouble."""
        for event in events:
            if isinstance(event, e.Alert):
                self.alerts([event])
            elif isinstance(event, (e.NcclWarning, e.Fault, e.Timeout, e.JobEnd)):
                kind = re.sub(r"\w*\d\w*", "", event.text)[:80]
                if kind not in self._shown and len(self._shown) < MAX_NOTABLE:
                    self._shown[kind] = 1
                    tag = {"warning": "nccl", "job_end": "end"}.get(
                        tag := str(event.__struct_config__.tag), tag
                    )
                    host = f"{event.host}: " if event.host else ""
                    self._line(event.time or event.observed, tag, "dim", _cut(host + mask(event.text), 200))

    def verdict(self, report: Report, recognised: bool = True) -> None:
        if self._shown or self._alerts:
            self._print("")
        if not recognised:
            self._print(("NOTHING RECOGNISED", "bold yellow"), ": this says nothing about any job's health")
        elif not report.incidents:
            spots = len(report.blind_spots)
            self._print(
                ("No incident", "bold green"),
                f" in what could be seen ({spots} blind spot{'s' * (spots > 1)})" if spots else "",
            )
        names = {job.job_id: job.name for job in report.jobs}
        for number, incident in enumerate(report.incidents[:MAX_INCIDENTS]):
            self._incident(incident, names.get(incident.job_id, incident.job_id), number < MAX_DETAILED)
        if more := report.incidents[MAX_INCIDENTS:]:
            self._print(f"and {len(more):,} more incidents: --json lists all")
        repeated = [
            f"{o.host}: {len(o.job_ids)} jobs ({', '.join(o.causes)})" for o in report.repeat_offenders
        ]
        self._section("Repeat offenders", repeated)
        self._section("Alerts", list(_alert_lines(report.alerts)))
        self._section("Jobs", [_job_line(job, len(report.jobs) > 1) for job in report.jobs])
        late = [str(each) for job in report.jobs for each in job.laggards if each.kind == "late"]
        self._section("Leads (not proved)", [] if report.incidents else late)
        self._section("Read", [", ".join(f"{n:,} {kind}" for kind, n in report.events.items())] * recognised)
        self._section("Blind spots", report.blind_spots)

    def _section(self, title: str, lines: list[str]) -> None:
        if lines:
            self._print((f"{title}:", "bold"))
        for line in lines[:MAX_LINES]:
            self._print(f"  {line}")
        if lines[MAX_LINES:]:
            self._print(f"  and {len(lines) - MAX_LINES} more: --json lists all")

    def _incident(self, incident: Incident, job: str, detailed: bool) -> None:
        heading = f" ({incident.confidence})" + (f", job {job}" if job else "")
        heading += f", since {self._when(incident.started_at)}" if incident.started_at else ""
        heading += f", until {self._when(incident.resolved_at)}" if incident.resolved_at else ""
        self._print((f"{incident.severity.upper()} {incident.cause}", _STYLES[incident.severity]), heading)
        self._field("Culprit", str(incident.culprit) or "none proved")
        self._field("Why", incident.summary if detailed else _cut(incident.summary, 200))
        if detailed:
            self._details(incident)
        self._print("")

    def _field(self, name: str, text: str | None) -> None:
        if text:
            self._print((f"{name}: ", "bold"), text)

    def _details(self, incident: Incident) -> None:
        self._field("Harm", str(incident.harm or ""))
        self._field("Next", incident.next_step)
        self._field("Action", f"{incident.action}, for {_OWNERS[incident.owner]}")
        self._field("Network", incident.network)
        self._section("Leads (not proved)", [_lead_line(lead) for lead in incident.leads])
        stood = [
            f"{Suspects(each.ranks, each.hosts) or 'a process'}: {each.where}" for each in incident.positions
        ]
        self._section("Where the ranks stood", stood)
        self._print(("Evidence:", "bold"))
        for evidence in incident.evidence:
            place = f"{evidence.source}:{evidence.line}" if evidence.line else evidence.source
            self._print("  ", (place, "cyan"), f"  {evidence.note}".rstrip())
            self._print(("    " + _cut(evidence.text, 400), "dim"))
        self._field("Victims", str(incident.victims))
        if incident.job_id:
            self._field(
                "Ranks seen", f"{incident.ranks_seen} of {incident.ranks_expected or 'an unknown number'}"
            )


def _lead_line(lead: Lead) -> str:
    return lead.why if str(lead) in lead.why else f"{lead}: {lead.why}"


def _alert_lines(alerts: list[e.Alert]) -> Iterator[str]:
    by_name: dict[str, list[e.Alert]] = {}
    for alert in alerts:
        by_name.setdefault(alert.name, []).append(alert)
    for name, alike in by_name.items():
        firing = [alert for alert in alike if alert.state == "firing"]
        counts = [f"{len(firing)} firing"] * bool(firing) + [f"{len(alike) - len(firing)} resolved"] * (
            firing != alike
        )
        worst = max(firing or alike, key=lambda alert: alert.value)
        yield f"{name} ({', '.join(counts)})" + ("" if name == "TrainingIncident" else f": {worst.summary}")


def _ending(job: JobSummary) -> str:
    if not job.end_reason or job.end_reason == OUTCOMES.get(job.state):
        return ""
    return job.end_reason if job.end_reason in (CLOSED, GONE) else f"ended by {job.end_reason}"


def _files(sources: list[str]) -> str:
    return f"in {sources[0]}" + (f" and {len(sources) - 1:,} more" if sources[1:] else "")


def _job_line(job: JobSummary, is_among_several: bool) -> str:
    ranks = f"{job.ranks_seen} of {job.ranks_expected}" if job.ranks_expected else str(job.ranks_seen)
    parts = [
        f"{ranks} rank{'s' * (ranks != '1')}" if job.ranks_seen else "",
        f"{len(job.hosts)} host{'s' * (len(job.hosts) > 1)} ({listed(job.hosts)})" if job.hosts else "",
        f"NCCL {listed(job.versions)}" if job.versions else "",
        f"network {listed(job.networks)}" if job.networks else "",
        f"step {job.step:,}" if job.step is not None else "",
        f"{job.step_seconds:.3g} s a step" if job.step_seconds else "",
        "no end seen" if job.state == "running" else job.state,
        _ending(job),
        # An id that the scheduler did not give tells nobody which job this is.
        _files(job.sources) if is_among_several and job.sources and not job.workload else "",
    ]
    return f"{job.name}: {'; '.join(filter(None, parts))}"
