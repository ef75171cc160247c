"""A cluster's week: many jobs, each with its Slurm log, and the accounting of them all."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from fabricwatch.simulate.output import Output
from fabricwatch.simulate.recording import Recording
from fabricwatch.simulate.week.logs import log_of, sacct
from fabricwatch.simulate.week.plan import PROVED, Run, Week, WeekOptions, plan

__all__ = ["WeekOptions", "plan", "record_week"]


def record_week(options: WeekOptions) -> Recording:
    return _WeekRecording(plan(options))


class _WeekRecording(Recording):
    """Makes each file when it is written, since a large week's would not fit in memory."""

    def __init__(self, week: Week) -> None:
        super().__init__(_label(week), Output(), 0)
        self._week = week

    def files(self) -> Iterator[tuple[str, bytes]]:
        logs: dict[int, list[Run]] = {}
        for run in self._week.runs:
            logs.setdefault(run.number, []).append(run)
        for number, runs in logs.items():
            text = "".join(log_of(run, self._week.options) for run in runs)
            yield f"{runs[0].user}/slurm-{number}.out", text.encode()
        yield "sacct.txt", sacct(self._week).encode()


def _label(week: Week) -> dict[str, Any]:
    fates: dict[str, int] = {}
    gpu_hours: dict[str, float] = {}
    for run in week.runs:
        fates[run.fate] = fates.get(run.fate, 0) + 1
        for part, seconds in run.seconds().items():
            gpu_hours[part] = gpu_hours.get(part, 0) + seconds * len(run.hosts) * week.options.gpus / 3600
    return {
        "kind": "week",
        "options": asdict(week.options),
        "lemons": week.lemons,
        "proved_hosts": sorted({run.culprit for run in week.runs if run.fate in PROVED}),
        "crash_loops": sorted({f"slurm-{run.number}" for run in week.runs if run.fate == "loop"}),
        "fates": dict(sorted(fates.items())),
        "gpu_hours": {part: round(hours, 2) for part, hours in gpu_hours.items()},
    }
