"""Puts the page together."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fabricwatch.accept.document import Acceptance
from fabricwatch.accept.judge import TITLES
from fabricwatch.accept.tables import matrices, sweep_tables
from fabricwatch.archive.expected import Expected
from fabricwatch.baseline.compare import Comparison
from fabricwatch.breakdown import tables as words
from fabricwatch.breakdown.document import Breakdown
from fabricwatch.breakdown.tables import Table
from fabricwatch.config import Config
from fabricwatch.events import Alert
from fabricwatch.report import canvas, latency, ports, ranks
from fabricwatch.report.history import History
from fabricwatch.report.templates import render
from fabricwatch.report.timeline import timeline
from fabricwatch.state.job import Job
from fabricwatch.verdict import SEVERITIES, Report, listed

MAX_PICTURED_JOBS = 3
MAX_TABLED_JOBS = 10


class Block(NamedTuple):
    heading: str = ""
    text: str = ""
    picture: canvas.Picture | None = None
    table: Table | None = None


class Section(NamedTuple):
    id: str
    title: str
    blocks: list[Block]
    without: str  # what would provide it


def fill_page(
    report: Report,
    sections: list[Section],
    drawing: canvas.Canvas,
    footer: str,
    acceptance: Acceptance | None = None,
) -> str:
    """Writes the page. Sections with nothing to show are listed together, with what would provide them."""
    sections = [section._replace(blocks=list(filter(any, section.blocks))) for section in sections]
    return render(
        "report/page.html", drawing.hide,
        report=report, sections=[section for section in sections if section.blocks],
        absent=[section for section in sections if not section.blocks], acceptance=acceptance, titles=TITLES,
        sweep_tables=[*matrices(acceptance), *sweep_tables(acceptance)] if acceptance else [],
        jobs=_job_table(report), when=drawing.when, redacted=drawing.hide is not str, cost=footer,
    )  # fmt: skip


@dataclass
class Page:
    config: Config
    report: Report
    breakdown: Breakdown
    history: History
    acceptance: Acceptance
    comparison: Comparison | str | None = None
    expected: Expected | None = None
    hide: Callable[[str], str] | None = None

    def __post_init__(self) -> None:
        self._canvas = canvas.Canvas(self.config.zone, self.hide or str)
        troubled = {incident.job_id for incident in self.report.incidents}
        jobs = self.history.ledger.state.jobs.values()
        self._jobs = sorted(
            jobs, key=lambda job: (job.id not in troubled, -len(job.processes), -job.first_seen)
        )

    def html(self) -> str:
        with canvas.style():
            sections = self._sections()
        return fill_page(
            self.report, sections, self._canvas, words.own_cost(self.breakdown.cost), self.acceptance
        )

    def _each_job(self, draw: Callable[[Job], Iterable[canvas.Picture | None]]) -> list[Block]:
        return [
            Block(f"Job {job.id}" * (len(self._jobs) > 1 and not number), picture=picture)
            for job in self._jobs[:MAX_PICTURED_JOBS]
            for number, picture in enumerate(filter(None, draw(job)))
        ]

    def _sections(self) -> list[Section]:
        history, report, drawing = self.history, self.report, self._canvas
        timelines = self._each_job(lambda job: [timeline(history, report, job, drawing)])
        timelines = timelines or [Block(picture=timeline(history, report, None, drawing))]
        late = self._each_job(
            lambda job: [ranks.behind(report, job, drawing), ranks.lateness(history, report, job, drawing)]
        )
        fabric = [
            Block(picture=ports.heat_maps(history.fabric, self.config.ecn.ratio, drawing)),
            Block(table=ports.port_table(history.fabric, self.config.ecn.ratio)),
            Block(table=ports.marking_log(history.fabric, drawing)),
        ]
        return [
            Section(
                "timeline", "Timeline", [*timelines, Block(table=self._alert_table())],
                "No steps, alerts or checkpoints with a time. Give the trainer's log, with time stamps.",
            ),
            Section(
                "lateness", "Lateness by rank", late,
                "No ranks can be compared. Give every rank's probe file, Inspector records or profiler trace. A pipeline with no "
                "tensor parallelism also needs the times of its Sends and Recvs, which Inspector has from NCCL 2.30.",
            ),
            Section(
                "latency", "Latency against baseline", self._latency(),
                "No latency with a baseline. Give probe files or Inspector records of about 20 steps, "
                "or an nccl-tests sweep and --baseline FILE.",
            ),
            Section(
                "fabric", "Pauses and ECN marks", fabric,
                "No pause or ECN counters. Give two or more samples from the NICs or switches: Prometheus text, "
                "gnmic's JSON, or the file of 'fabricwatch run --events'.",
            ),
            Section(
                "buffers", "Switch buffers", [Block(picture=ports.histograms(history.fabric.queues(), drawing))],
                "No queue depths. Give the switches' telemetry: gnmic's JSON, OTLP, a SONiC dump, "
                "or the file of 'fabricwatch run --events'.",
            ),
            Section("breakdown", "Where the time goes", self._breakdown(), words.NO_TIMING),
        ]  # fmt: skip

    def _latency(self) -> list[Block]:
        limit, drawing, comparison = self.config.latency.baseline_multiple, self._canvas, self.comparison
        blocks = self._each_job(
            lambda job: [latency.over_time(self.history, job, self.expected, limit, drawing)]
        )
        if not isinstance(comparison, Comparison):
            return blocks + self._each_job(lambda job: [latency.over_sizes(self.history, job, drawing)])
        results = sorted(
            comparison.results, key=lambda result: (result.verdict == "pass", -(result.ratio or 0))
        )
        rows = [
            [
                str(r.shape),
                listed(r.hosts),
                r.verdict.replace("_", " "),
                r.reason,
                f"{r.ratio - 1:+.1%}" if r.ratio else "-",
            ]
            for r in results
        ]
        rows += [
            [f.op or "Sweep", listed(f.hosts), f.problem.replace("_", " "), f"{f.source}:{f.line}", "-"]
            for f in comparison.failures
        ]
        table = Table(
            "", ["Series", "Hosts", "Result", "Why", "Time"], rows, "; ".join(comparison.notes), words=4
        )
        return [*blocks, Block(picture=latency.against_archive(results, drawing)), Block(table=table)]

    def _breakdown(self) -> list[Block]:
        blocks, order = [], {job.id: at for at, job in enumerate(self._jobs)}
        jobs = [job for job in self.breakdown.jobs if words.tables(job)]
        for job in sorted(jobs, key=lambda job: order[job.job_id])[:MAX_TABLED_JOBS]:
            blocks.append(Block(f"Job {job.job_id}" * (len(self._jobs) > 1), " ".join(words.sentences(job))))
            blocks += [Block(table=table) for table in words.tables(job)]
        if jobs[MAX_TABLED_JOBS:]:
            blocks.append(
                Block(text=f"And {len(jobs) - MAX_TABLED_JOBS:,} more jobs: --format json has all.")
            )
        return blocks

    def _alert_table(self) -> Table | None:
        when, by_name = self._canvas.when, dict[str, list[Alert]]()
        for alert in self.report.alerts:
            by_name.setdefault(alert.name, []).append(alert)
        rows = []
        for name, alike in by_name.items():
            worst = max(alike, key=lambda alert: (SEVERITIES.index(alert.severity), alert.value))
            firing = sum(alert.state == "firing" for alert in alike)
            first = when(alike[0].fired_at, "%H:%M:%S") or "-"
            rows.append([name, worst.severity, first, worst.summary, f"{len(alike):,}", f"{firing:,}"])
        return (
            Table("Alerts", ["Alert", "Severity", "First", "The worst", "Fired", "Open"], rows, words=4)
            if rows
            else None
        )


def _job_table(report: Report) -> Table:
    rows = [
        [
            job.job_id, "no end seen" if job.state == "running" else job.state,
            listed(job.hosts, 3) or "-", listed(job.versions) or "-", listed(job.networks) or "-",
            f"{job.ranks_seen:,} of {words.count(job.ranks_expected)}" if job.ranks_expected else str(job.ranks_seen),
            words.count(job.step), words.seconds(job.step_seconds),
        ]
        for job in report.jobs
    ]  # fmt: skip
    note = (
        f"Pictures show {MAX_PICTURED_JOBS} of {len(rows):,} jobs: those with an incident, then the largest."
    )
    head = ["Job", "State", "Hosts", "NCCL", "Network", "Ranks seen", "Last step", "Step time"]
    return Table("", head, rows, note * (len(rows) > MAX_PICTURED_JOBS), words=5)
