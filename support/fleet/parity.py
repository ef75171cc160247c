"""One simulated job, judged from its files and from its sidecars' series."""

from dataclasses import replace

from fabricwatch.fleet import history
from fabricwatch.simulate import Options, simulate
from fabricwatch.simulate.scenarios import rough, slowdowns, steps
from support.fleet import nodes

SLOWDOWNS = (*slowdowns.SCENARIOS, *steps.SCENARIOS, *rough.SCENARIOS)


class Case:
    """A slowdown shows after ten scrapes, so its steps are no shorter than one. Dumps are left out."""

    def __init__(self, scenario, seed, start):
        options = replace(Options.random(seed), start=start, timeout=60)
        if scenario in SLOWDOWNS:
            options = replace(options, step_seconds=max(options.step_seconds, nodes.SCRAPE))
        self.start, self.recording = start, simulate(scenario, options)
        self.recording._output.blobs.clear()
        self.on_files = nodes.on_files(self.recording)
        self.end = max(self.recording._end, self.recording._output.end)
        first = next(iter(self.on_files.incidents), None)
        self.is_slow = bool(
            first and (scenario in SLOWDOWNS or first.severity != "critical") and not self._stopped
        )
        # Live, an error is given a few seconds to be outlived, and a job that is slow is still running.
        self.end += -2 * options.step_seconds if self.is_slow else 20 if first else 0

    @property
    def _stopped(self):
        return "SilentStall" in self.recording.label["alerts_fire"]

    def scrapes(self):
        return nodes.scrapes(nodes.nodes_of(self.recording), self.end, 0 if self.is_slow else self.end - 30)

    def verdict(self, fleet):
        if self.is_slow:
            return history.diagnose(fleet, self.start, self.end)
        return fleet.judge(self.end).report


def accusations(report):
    """Uneven work accuses nobody, and may pass as healthy."""
    return [found for found in nodes.findings(report) if found[0] != "workload_imbalance"]
