"""The page for a past range of time, from the fleet's series and with no log at hand."""

from collections.abc import Callable
from typing import TypeVar

from fabricwatch.breakdown.tables import Table, count, percent, seconds, size
from fabricwatch.errors import FabricwatchError
from fabricwatch.fleet import history
from fabricwatch.fleet.curves import Curve, Curves
from fabricwatch.fleet.verdict import Fleet
from fabricwatch.report import canvas
from fabricwatch.report.curves import Panel, heat_map, lines, overview
from fabricwatch.report.redact import Redactor, redactor_for
from fabricwatch.report.render import MAX_PICTURED_JOBS, Block, Section, fill_page
from fabricwatch.verdict import listed

LEAD_IN, LEAD_OUT = 900, 120  # seconds shown before and after an incident
LONGEST_CLOSE_UP = 6 * 3600
_GAUGES = {
    "job_step_seconds": ("Step time", seconds, 0),
    "job_silence_seconds": ("Time since the last progress", seconds, 5),
    "collective_transfer_ratio": ("Transfer time / baseline", "{:.1f}".format, 1.5),
}
_Answer = TypeVar("_Answer")


class Postmortem:
    """Asks for everything at once. Raises FabricwatchError unless the verdict's answers are whole."""

    def __init__(self, fleet: Fleet, since: float, until: float | None) -> None:
        self._fleet, self._config = fleet, fleet.config
        start, end = history.bounds(fleet, since, until)
        self.report = report = history.diagnose(fleet, start, end)
        self._whole = Curves(fleet.server, fleet.config, start, end)
        self._alerts = self._ask("the alerts", self._whole.alerts) or []
        by_size = sorted(report.jobs, key=lambda job: -job.ranks_seen)
        ids = dict.fromkeys(
            [*(i.job_id for i in report.incidents if i.job_id), *(job.job_id for job in by_size)]
        )
        self._jobs = {job_id: self._close_up(job_id) for job_id in list(ids)[:MAX_PICTURED_JOBS]}
        self._gauges = {job_id: self._gauges_of(job_id, span) for job_id, span in self._jobs.items()}
        self._lateness = {
            job_id: self._ask("lateness", span.lateness, job_id) or [] for job_id, span in self._jobs.items()
        }
        self._fabric = fabric = self._close_up(report.incidents[0].job_id if report.incidents else "")
        self._pauses = self._ask("pause frames", fabric.pauses) or []
        self._marks = self._ask("ECN marks", fabric.marks) or []
        self._queues = self._ask("switch queues", fabric.queues) or []

    def _ask(self, what: str, question: Callable[..., _Answer], *arguments: str) -> _Answer | None:
        """A picture whose query is too heavy for the server must not cost the verdict."""
        try:
            return question(*arguments)
        except FabricwatchError as error:
            self.report.blind_spots.append(f"there is no picture of {what}: {error}")
            return None

    def _close_up(self, job_id: str) -> Curves:
        """Returns the time around a job's first incident, or else the end of the range."""
        whole = self._whole
        start, end = whole.end - LONGEST_CLOSE_UP, whole.end
        if incident := next((i for i in self.report.incidents if i.job_id == job_id and i.started_at), None):
            start = max((incident.started_at or 0) - LEAD_IN, whole.start)
            end = min((incident.resolved_at or whole.end) + LEAD_OUT, start + LONGEST_CLOSE_UP)
        return Curves(self._fleet.server, self._config, max(start, whole.start), min(end, whole.end))

    def _gauges_of(self, job_id: str, span: Curves) -> list[Panel]:
        panels = []
        for family, (title, show, least) in _GAUGES.items():
            curve: Curve | None = self._ask(title.lower(), span.of_job, job_id, family)
            panels.append(Panel(title, [curve] if curve else [], show, least))
        return panels

    def redactor(self) -> Redactor:
        late = (curve for curves in self._lateness.values() for curve in curves)
        drawn = [curve.labels for curve in (*late, *self._pauses, *self._marks, *self._queues)]
        hosts = [*self._whole.hosts(), *(host for job in self.report.jobs for host in job.hosts)]
        names: dict[str | None, str] = dict.fromkeys(
            [*hosts, *(labels.get("host") for labels in drawn)], "host"
        )
        names |= {labels.get("switch_port", "").rpartition(":")[0]: "switch" for labels in drawn}
        return redactor_for(self.report, names)

    def html(self, redactor: Redactor | None) -> str:
        drawing, whole = canvas.Canvas(self._config.zone, redactor or str), self._whole
        with canvas.style():
            sections = self._sections(drawing)
        period = f"{drawing.when(whole.start)} to {drawing.when(whole.end, '%Y-%m-%d %H:%M:%S %Z')}"
        return fill_page(
            self.report, sections, drawing, f"From the sidecars' series in Prometheus, {period}."
        )

    def _offenders(self) -> Table | None:
        rows = [[o.host, listed(o.causes), count(len(o.job_ids))] for o in self.report.repeat_offenders]
        return Table("Repeat offenders", ["Host", "Causes", "Jobs"], rows, words=2) if rows else None

    def _sections(self, drawing: canvas.Canvas) -> list[Section]:
        report, limit, step = self.report, self._config.ecn.ratio, self._fabric.step
        names = {job.job_id: job.name for job in report.jobs}
        timeline = [Block(picture=overview(report.incidents, self._alerts, self._whole, drawing))]
        timeline.append(Block(table=self._offenders()))
        late = []
        for job_id, span in self._jobs.items():
            heading = f"Job {names.get(job_id, job_id)}"
            began = [i.started_at for i in report.incidents if i.job_id == job_id and i.started_at]
            if picture := lines(self._gauges[job_id], began, span.step, drawing):
                timeline.append(Block(heading, picture=picture))
            panel = Panel(
                "The share of time that others wait for a node", self._lateness[job_id], percent, 0.25
            )
            caption = "The latest nodes, each against the median of its replicas. This accuses nobody."
            if picture := heat_map(panel, span.step, caption, drawing):
                late.append(Block(heading, picture=picture))
        caption = "The fleet's worst ports, around the first incident if there is one."
        pauses, marks, queues = (
            Block(picture=heat_map(panel, step, caption, drawing))
            for panel in (
                Panel("Pause frames a second", self._pauses, count, 10),
                Panel(f"Packets with an ECN mark, above {percent(limit)}", self._marks, percent, 2 * limit),
                Panel("Peak depth of a queue", self._queues, size, 1 << 20),
            )
        )
        return [
            Section("timeline", "Timeline", timeline, "No incident, alert or running job."),
            Section(
                "lateness", "Lateness by node", late,
                "No collective timing. Give the sidecars Inspector's records, or the probe's.",
            ),
            Section(
                "fabric", "Pauses and ECN marks", [pauses, marks],
                "No port reported pause frames, or marks above the limit. A port without such counters reports none.",
            ),
            Section(
                "buffers", "Switch buffers", [queues], "No queue depths. Give a sidecar the switches' telemetry."
            ),
        ]  # fmt: skip
