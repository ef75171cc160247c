"""An input against an archive. The JSON of ``Comparison`` is a public format (docs/reference/documents.md)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from fabricwatch.archive.file import Archive, Series, Shape
from fabricwatch.baseline.judge import Result, Verdict, judge, not_comparable
from fabricwatch.baseline.measured import Collector, Measured
from fabricwatch.baseline.pairs import Hosts, Outcomes, Pairwise, better_pairs, locate
from fabricwatch.baseline.sweeps import ONE_RANK, Sweep, same_factor, series_by_hosts
from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.errors import FabricwatchError
from fabricwatch.verdict import listed

Problem = Literal["incomplete", "wrong_values", "one_rank"]
_PROBLEMS = {"incomplete": "incomplete", "wrong_values": "with wrong values", "one_rank": "of one rank"}


class Failure(Struct):
    """A sweep that fails whatever its times are."""

    problem: Problem  # What is wrong with it.
    source: str
    line: int
    hosts: list[str]
    op: str | None


class Comparison(Struct, kw_only=True):
    schema: int = 1
    verdict: Verdict  # The result.
    summary: str
    tolerance: float  # The rise in time that fails.
    results: list[Result]  # One for each series and set of hosts.
    failures: list[Failure]  # Sweeps that fail whatever their times.
    pairwise: Pairwise | None  # For three or more sweeps between pairs.
    notes: list[str]


def _failure(sweep: Sweep) -> Failure | None:
    problem: Problem
    if sweep.is_corrupt:
        problem = "wrong_values"
    elif sweep.nranks == 1:
        problem = "one_rank"
    elif sweep.failure or not sweep.finished:
        problem = "incomplete"
    else:
        return None
    hosts = list(sweep.hosts or sweep.launched_on)
    return Failure(problem, sweep.source, sweep.line, hosts, sweep.identify()[0])


def _pairwise(results: list[Result], failures: list[Failure]) -> Pairwise | None:
    def pairs(verdict: Verdict) -> set[Hosts]:
        return {tuple(r.hosts) for r in results if len(r.hosts) == 2 and r.verdict == verdict}

    slow = pairs("regression")
    incomplete = {tuple(f.hosts) for f in failures if len(f.hosts) == 2 and f.problem == "incomplete"}
    return locate(Outcomes(pairs("pass") - slow - incomplete, slow, incomplete), pairs("not_comparable"))


def _counterpart(known: dict[Shape, Series], now: Series) -> Series | None:
    if now.op and now.shape in known:
        return known[now.shape]
    # Where either side does not name its collective, one candidate alone must fit.
    fitting = [
        old
        for shape, old in known.items()
        if shape._replace(op=now.op) == now.shape
        and None in (old.op, now.op)
        and same_factor(old.bus_factor, now.bus_factor)
    ]
    return fitting[0] if len(fitting) == 1 else None


def _summary(results: list[Result], failures: list[Failure], pairwise: Pairwise | None) -> str:
    slow = sum(result.verdict == "regression" for result in results)
    apart = sum(result.verdict == "not_comparable" for result in results)
    parts = [f"{slow} of {len(results) - apart} compared series slower"] if len(results) > apart else []
    parts += [f"{apart} series not comparable"] if apart else []
    for problem, words in _PROBLEMS.items():
        if count := sum(failure.problem == problem for failure in failures):
            parts.append(f"{count} sweep{'s' * (count > 1)} {words}")
    if pairwise and pairwise.slow_pairs:
        parts.append("slow pairs: " + listed([" and ".join(pair) for pair in pairwise.slow_pairs]))
    if pairwise and pairwise.bad_nodes:
        parts.append(f"bad node{'s' * (len(pairwise.bad_nodes) > 1)}: {listed(pairwise.bad_nodes)}")
    elif pairwise and (pairwise.slow_pairs or pairwise.incomplete_pairs):
        parts.append("no single node is proved bad")
    return "; ".join(parts) or "no row has a size and a time"


def compare(archive: Archive, measured: Measured, tolerance: float) -> Comparison:
    known = {series.shape: series for series in archive.series}
    by_hosts = series_by_hosts(measured.sweeps)
    good_pairs = better_pairs(by_hosts)
    results, notes, unused = [], list(measured.notes), dict.fromkeys(known)
    for hosts, found in (*by_hosts.items(), ((), measured.jobs)):
        for now in found:
            if before := _counterpart(known, now):
                result = judge(before, now, list(hosts), tolerance)
                unused.pop(before.shape, None)
                if None in (before.op, now.op):
                    notes.append("a sweep does not name its collective: it is taken to be the baseline's")
            else:
                nearest = sorted(known, key=lambda shape: (shape.op != now.op, shape.origin != now.origin))
                held = "; ".join(map(str, nearest[:2])) + "; ..." * (len(nearest) > 2)
                result = not_comparable(now, list(hosts), f"the baseline holds {held}")
            # Pairs can still show up one of their own. All being alike is no pass, though.
            if result.verdict == "not_comparable" and now.shape in good_pairs:
                among = judge(good_pairs[now.shape], now, list(hosts), tolerance)
                if among.verdict != "not_comparable":
                    result, among.against = among, "pairs"
                    notes.append(
                        f"{now.shape}: not comparable with the baseline, so judged against other pairs"
                    )
            results.append(result)
    if unused:
        notes.append(f"in the baseline but not measured: {listed([str(shape) for shape in unused])}")
    failures = [failure for sweep in measured.sweeps if (failure := _failure(sweep))]
    pairwise = _pairwise(results, failures)
    notes += pairwise.leads() if pairwise else []
    notes += [f"{f.source}: {ONE_RANK}" for f in failures if f.problem == "one_rank"][:1]
    verdict: Verdict = "pass"
    if any(r.verdict == "regression" for r in results) or any(f.problem == "wrong_values" for f in failures):
        verdict = "regression"
    elif failures:
        verdict = "incomplete"
    elif not results or any(r.verdict != "pass" or r.against != "baseline" for r in results):
        verdict = "not_comparable"
    return Comparison(
        verdict=verdict, summary=_summary(results, failures, pairwise), tolerance=tolerance,
        results=results, failures=failures, pairwise=pairwise, notes=list(dict.fromkeys(notes)),
    )  # fmt: skip


def measure(paths: Sequence[Path], config: Config) -> Measured:
    """Reads files, folders or standard input. Raises FabricwatchError if they hold nothing to measure."""
    analysis, collector = Analysis(config, split=False), Collector()
    analysis.read(paths, collector.feed)
    notes = analysis.skipped
    notes += analysis.notes()[not analysis.recognised :]  # the first would tell what diagnose expects
    try:
        measured = collector.close()
    except FabricwatchError as error:
        raise FabricwatchError("; ".join([str(error), *notes[:3]])) from None
    measured.notes += notes
    if measured.jobs and (causes := {incident.cause for incident in analysis.report().incidents}):
        measured.notes.append(
            f"the job was not healthy ({', '.join(sorted(causes))}): see 'fabricwatch diagnose'"
        )
    return measured
