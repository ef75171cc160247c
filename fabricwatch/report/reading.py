"""One pass over the input, for the breakdown and the page."""

from collections.abc import Sequence
from pathlib import Path

from fabricwatch.accept.judge import judge
from fabricwatch.accept.specification import specification
from fabricwatch.accept.tables import in_text, sweep_tables
from fabricwatch.archive.expected import Expected
from fabricwatch.archive.file import Archive
from fabricwatch.baseline.compare import Comparison, compare
from fabricwatch.baseline.measured import Collector
from fabricwatch.baseline.sweeps import Sweeps
from fabricwatch.breakdown.ledger import Ledger
from fabricwatch.breakdown.summary import summarise
from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Event
from fabricwatch.report.history import History
from fabricwatch.report.redact import Redactor, redactor_for


class Reading:
    def __init__(
        self,
        analysis: Analysis,
        config: Config,
        paths: Sequence[Path],
        archive: Archive | None,
        pictures: bool,
    ) -> None:
        """Without ``pictures`` only the breakdown is of use, and the read is quicker."""
        state, collector, sweeps = analysis.engine.state, Collector(), Sweeps()
        spec = specification(config.acceptance, config.baseline.tolerance)
        self._config, self._archive, self._history = config, archive, History(state, config)
        ledger = self._history.ledger if pictures else Ledger(state)

        def take(events: Sequence[Event]) -> None:
            (self._history if pictures else ledger).add(events)
            sweeps.feed(events)
            if archive:
                collector.feed(events)

        analysis.read(paths, take)
        self._report, self.breakdown = analysis.report(), summarise(ledger)
        self.notes = analysis.skipped + analysis.notes()
        if ledger.dropped:
            self.notes.append(f"the breakdown leaves out {ledger.dropped:,} timing records, over its limits")
            self._report.blind_spots.append(self.notes[-1])
        self._comparison: Comparison | str | None = None
        if archive:
            try:
                self._comparison = compare(archive, collector.close(), config.baseline.tolerance)
            except FabricwatchError as error:
                self._comparison = str(error)
        self._acceptance = judge(analysis, self._report, sweeps, spec, self._comparison)

    def redactor(self) -> Redactor:
        launched = {host: "host" for sweep in self._acceptance.sweeps for host in sweep.hosts}
        return redactor_for(self._report, launched | self._history.names)

    def sweeps_as_text(self, redactor: Redactor | None) -> str:
        text = in_text(sweep_tables(self._acceptance), "accept --json")
        return (redactor or str)(text + "\n" * bool(text))

    def html(self, redactor: Redactor | None) -> str:
        from fabricwatch.report.render import Page  # matplotlib takes half a second to import

        expected = Expected(self._archive) if self._archive else None
        return Page(
            self._config,
            self._report,
            self.breakdown,
            self._history,
            self._acceptance,
            self._comparison,
            expected,
            redactor,
        ).html()
