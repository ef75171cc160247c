"""One pass over the input, for the breakdown and the page."""

from collections.abc import Sequence
from pathlib import Path

from fabricwatch.archive.expected import Expected
from fabricwatch.archive.file import Archive
from fabricwatch.baseline.compare import Comparison, compare
from fabricwatch.baseline.measured import Collector
from fabricwatch.breakdown.ledger import Ledger
from fabricwatch.breakdown.summary import summarise
from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Event
from fabricwatch.report.history import History
from fabricwatch.report.redact import Redactor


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
        state, collector = analysis.engine.state, Collector()
        self._config, self._archive, self._history = config, archive, History(state, config)
        ledger = self._history.ledger if pictures else Ledger(state)

        def take(events: Sequence[Event]) -> None:
            (self._history if pictures else ledger).add(events)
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

    def redactor(self) -> Redactor:
        names = dict(self._history.names)
        # A wiring file can name what no event does.
        for incident in self._report.incidents:
            for suspects in (incident.culprit, incident.victims):
                names |= dict.fromkeys(suspects.hosts, "host")
                names |= {port.rpartition(":")[0]: "switch" for port in suspects.switch_ports}
        incidents = self._report.incidents
        return Redactor(
            names, [i.summary for i in incidents] + [e.text for i in incidents for e in i.evidence]
        )

    def html(self, redactor: Redactor | None) -> str:
        from fabricwatch.report.render import Page  # matplotlib takes half a second to import

        expected = Expected(self._archive) if self._archive else None
        return Page(
            self._config, self._report, self.breakdown, self._history, self._comparison, expected, redactor
        ).html()
