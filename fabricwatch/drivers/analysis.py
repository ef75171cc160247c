"""One pass over saved files or standard input, for every command that reads them."""

import os
import stat
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fabricwatch.config import Config
from fabricwatch.diagnosis.incidents import in_order
from fabricwatch.drivers.assembly import build_engine
from fabricwatch.drivers.grouping import bundles
from fabricwatch.drivers.pipe import Stream, follow
from fabricwatch.drivers.progress_bar import progress_bar
from fabricwatch.drivers.quotes import requote
from fabricwatch.drivers.replay import OF_HOSTS, STDIN, WORTH_SHARING, Replay
from fabricwatch.drivers.timeline import Emit
from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Loss
from fabricwatch.parsing.content import EventReader
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Tally
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.logs.files import HEAD, FileReader, expand
from fabricwatch.sources.logs.unpack import Input
from fabricwatch.sources.node.saved_sysfs import saved_readers
from fabricwatch.verdict import Report


class _Judged(NamedTuple):
    """What is left of a bundle once its engine is gone."""

    report: Report
    skipped: list[Loss]
    zone_warnings: list[str]
    tally: Tally


class Analysis:
    """Unrelated jobs get an engine each. With ``split`` off, ``engine`` sees them all.

    With more than one core, large input is shared between processes, and ``read`` may leave events unemitted.
    """

    def __init__(self, config: Config, split: bool = True, cores: int = 1) -> None:
        self._config, self._tables, self._split, self._cores = (
            config,
            Tables(config.parser_dirs),
            split,
            cores,
        )
        self.engine, self.tally = build_engine(config, self._tables), Tally()
        self._files: list[Input] = []
        self._zone_warnings: list[str] = []
        self._judged: list[_Judged] = []  # empty if there is one bundle, which is in ``engine``

    def read(self, paths: Sequence[Path], emit: Emit | None = None, stdin: int = 0) -> None:
        """Reads files and folders. No path, or ``-``, is standard input. ``emit`` is shown every event."""
        if emit is None:
            self.engine.leave_events_alone()
        emit = emit or (lambda events: None)
        files = [path for path in paths if str(path) != "-"]
        try:
            streamed = not files and not stat.S_ISREG(os.fstat(stdin).st_mode)
        except OSError:
            raise FabricwatchError("standard input is closed: name a file or a folder") from None
        if streamed:
            stream = Stream(self._config, self._tables, self.engine, self.tally, emit, time.time())
            follow(stream, stdin, self._config.zone, lambda piped: self._replay([], piped, emit))
        else:
            self._replay(files, FileReader(STDIN, 0) if len(files) < len(paths) or not paths else None, emit)

    def _replay(self, paths: Sequence[Path], piped: FileReader | None, emit: Emit) -> None:
        config, given = self._config, Input(piped, STDIN, True) if piped else None
        self._files = saved_readers(expand(paths), self._tables, config.zone, given)
        found = bundles(
            self._files, config.zone, lambda file: is_telemetry(file, config, self._tables), self._cores
        )
        found = found if self._split else [[file for bundle in found for file in bundle]]
        with progress_bar([file.reader for bundle in found for file in bundle]) as advance:
            if len(found) == 1:
                replay = Replay(config, self._tables, self.engine, self.tally, found[0])
                replay.run(emit, advance, self._cores)
                self._zone_warnings = replay.blind_spots()
                return
            self._judged = self._judge_all(found, emit, advance)
        for judged in self._judged:
            self.tally.add(judged.tally)
            self._zone_warnings += judged.zone_warnings

    def _judge(self, bundle: list[Input], emit: Emit, advance: Callable[[], None], cores: int = 1) -> _Judged:
        engine, tally = self.engine.fresh(), Tally()
        replay = Replay(self._config, self._tables, engine, tally, bundle)
        replay.run(emit, advance, cores)
        return _Judged(
            engine.report(among_others=True), [*engine.state.unusable], replay.blind_spots(), tally
        )

    def _judge_all(self, found: list[list[Input]], emit: Emit, advance: Callable[[], None]) -> list[_Judged]:
        """Gives each core whole bundles. If one is most of the work, the cores share its files as well."""
        sizes = [sum(file.reader.size() or 0 for file in bundle) for bundle in found]
        if self._cores == 1 or sum(sizes) < WORTH_SHARING:
            return [self._judge(bundle, emit, advance) for bundle in found]
        from fabricwatch.drivers.workers import workers

        judged, largest_first = {}, sorted(range(len(found)), key=lambda at: -sizes[at])
        own = largest_first.pop(0) if 2 * max(sizes) > sum(sizes) else None
        with workers(lambda at: self._judge(found[at], emit, lambda: None), self._cores) as pool:
            given = [(at, pool.start(at)) for at in largest_first]
            if own is not None:
                judged[own] = self._judge(found[own], emit, advance, self._cores)
            for at, started in given:
                judged[at] = started.result()
                for file in found[at]:
                    file.reader.offset = file.reader.size() or 0  # for the progress bar
                advance()
        return [judged[at] for at in range(len(found))]

    @property
    def recognised(self) -> bool:
        kinds = {*self.engine.state.seen, *(kind for judged in self._judged for kind in judged.report.events)}
        return bool(kinds - {"loss"})

    @property
    def file_names(self) -> set[str]:
        return {file.name for file in self._files}

    @property
    def skipped(self) -> list[str]:
        """The files that could not be used, and why."""
        losses = (*self.engine.state.unusable, *(loss for judged in self._judged for loss in judged.skipped))
        return [f"skipped {loss.source}: {loss.text}" for loss in losses]

    def notes(self) -> list[str]:
        """Says what went wrong with the input itself."""
        tally, notes = self.tally, []
        if not self.recognised:
            notes.append(
                f"nothing recognised in {tally.lines:,} line{'s' * (tally.lines != 1)}, so nothing is known "
                "about any job: expected NCCL output (NCCL_DEBUG=INFO), a trainer's log, Inspector records or counters"
            )
        if bad := tally.problems.get("bad_line"):
            notes.append(f"skipped {bad:,} bad line{'s' * (bad > 1)}, the first at {tally.first_bad}")
        if count := tally.problems.get("long_line"):
            notes.append(f"cut {count:,} line{'s' * (count > 1)} at the limit of 1 MiB")
        if count := tally.problems.get("large_document"):
            notes.append(f"skipped {count:,} JSON document{'s' * (count > 1)} over the limit of 32 MiB")
        return notes + self._zone_warnings

    def report(self) -> Report:
        report = _joined([judged.report for judged in self._judged]) if self._judged else self.engine.report()
        report.blind_spots[:0] = self.notes()
        requote(report, {file.name: file.reader for file in self._files})
        return report


def is_telemetry(file: Input, config: Config, tables: Tables) -> bool:
    """Says whether a file begins with counters or the like, in any of the forms that are read."""
    events = []
    with suppress(FabricwatchError):
        head = reader.peek(2 * HEAD) if (reader := file.reader.reopen()) else b""
        calendar = Calendar(config.zone, time.time())
        events = EventReader(tables, calendar, file.name, Tally()).feed(head, final=True)
    return any(isinstance(event, OF_HOSTS) for event in events)


def _joined(reports: list[Report]) -> Report:
    """Joins the diagnoses of unrelated jobs, the earliest job first."""
    reports = sorted(reports, key=lambda report: min((job.started_at or 0 for job in report.jobs), default=0))
    events: Counter[str] = Counter()
    for report in reports:
        events.update(report.events)
    # A bundle in which nothing was recognised has no blind spots but for its skipped files.
    spots = [s for r in reports for s in r.blind_spots if r.jobs or r.alerts or s.startswith("skipped ")]
    return Report(
        incidents=in_order(incident for report in reports for incident in report.incidents),
        alerts=sorted(
            (alert for report in reports for alert in report.alerts), key=lambda alert: alert.fired_at or 0
        ),
        blind_spots=list(dict.fromkeys(spots)),
        jobs=[job for report in reports for job in report.jobs],
        events=dict(sorted(events.items())),
    )
