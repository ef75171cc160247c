"""The verdict on a whole input. Anything can fail it, but only a specification can pass it.

A cluster passes when no check fails, every node has reached the specified bandwidth in some sweep, and every
check that the specification asks for could be made. An archive proves no more than that nothing has changed.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fabricwatch.accept.bandwidth import compare_with_each_other
from fabricwatch.accept.counters import error_counters
from fabricwatch.accept.document import Acceptance, Check, JudgedSweep, State, Verdict
from fabricwatch.accept.specification import Specification
from fabricwatch.accept.sweep_checks import judge_sweep
from fabricwatch.baseline.compare import Comparison
from fabricwatch.baseline.pairs import Outcomes, Pairwise, locate
from fabricwatch.baseline.sweeps import Sweeps
from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.events import short_host
from fabricwatch.hostlists import fold
from fabricwatch.verdict import Report, listed

TITLES = {
    "finished": "Completion", "values": "Correct values", "ranks": "Ranks and nodes", "transport": "Transport",
    "gpudirect": "GPUDirect RDMA", "line_rate": "Share of line rate", "bus_bandwidth": "Bus bandwidth",
    "alike": "Speed against other nodes", "coverage": "Nodes tested", "counters": "Error counters",
    "input": "Input files", "incidents": "Incidents", "baseline": "Speed against the baseline",
}  # fmt: skip
NO_SWEEP = "the input holds no nccl-tests sweep"
NO_FIGURE = "there is nothing to judge against: give --nics and --line-rate, or --min-bus-bandwidth"
_WORST_FIRST: tuple[State, ...] = ("fail", "warning", "not_judged", "pass")
_OF_SPEED = ("line_rate", "bus_bandwidth")


def _summed_up(name: str, sweeps: Sequence[JudgedSweep]) -> Check | None:
    """Returns one check for all sweeps, in the words of the worst."""
    found = [(sweep, check) for sweep in sweeps for check in sweep.checks if check.name == name]
    if name in _OF_SPEED:
        # It is enough that some of a node's sweeps can be judged, and the coverage sees to that.
        found = [entry for entry in found if entry[1].state != "not_judged"] or found
    if not found:
        return None
    worst, check = min(
        found, key=lambda entry: (_WORST_FIRST.index(entry[1].state), entry[0].bus_bandwidth or 0)
    )
    if len(sweeps) == 1:
        return check
    alike = [own.detail for _, own in found if own.state == check.state]
    count = f"{len(alike):,} of {len(sweeps):,} sweeps"
    if check.state in ("pass", "not_judged") and len(set(alike)) == 1:
        return Check(name, check.state, f"{count}: {check.detail}")
    which = " on ".join(filter(None, (worst.op or "one", listed(worst.hosts, 2))))
    return Check(name, check.state, f"{count}{', such as' if alike[1:] else ','} {which}: {check.detail}")


def _coverage(sweeps: Sequence[JudgedSweep], spec: Specification) -> Iterator[Check]:
    seen = {host for sweep in sweeps for host in sweep.hosts}
    if absent := [host for host in spec.hosts if short_host(host) not in seen]:
        yield Check("coverage", "fail", f"no sweep ran on {listed(absent)}")
        return
    judged = [s for s in sweeps if any(s.state_of(name) not in (None, "not_judged") for name in _OF_SPEED)]
    if judged and (unjudged := sorted(seen - {host for sweep in judged for host in sweep.hosts})):
        yield Check("coverage", "not_judged", f"no sweep's bandwidth could be judged on {listed(unjudged)}")
    elif spec.hosts:
        yield Check("coverage", "pass", f"each of the {len(spec.hosts):,} ran a sweep")


def _incidents(report: Report, spec: Specification) -> Check:
    found = [
        i for i in report.incidents if i.reason != "gpudirect_off" or spec.settings.gpudirect is not False
    ]
    if not found:
        return Check("incidents", "pass" if report.jobs else "not_judged", "none in what could be seen")
    more = f", and {len(found) - 1:,} more" if found[1:] else ""
    return Check("incidents", "fail", f"{found[0].cause}: {found[0].summary}{more}")


def _baseline(comparison: Comparison | str) -> Check:
    if isinstance(comparison, str):
        return Check("baseline", "fail", f"not comparable, since {comparison}")
    state: State = "pass" if comparison.verdict == "pass" else "fail"
    return Check("baseline", state, f"{comparison.summary} (limit {comparison.tolerance:.0%})")


def outcomes(sweeps: Sequence[JudgedSweep]) -> Outcomes:
    """Sorts the pairs of nodes by how their sweeps went."""
    pairs = [sweep for sweep in sweeps if len(sweep.hosts) == 2]
    failed = [(tuple(sweep.hosts), check.name) for sweep in pairs for check in sweep.failures]
    incomplete = {hosts for hosts, name in failed if name == "finished"}
    slow = {hosts for hosts, name in failed if name != "finished"}
    return Outcomes({tuple(sweep.hosts) for sweep in pairs} - slow - incomplete, slow, incomplete)


def _why_no_pass(checks: dict[str, Check], has_sweeps: bool, spec: Specification) -> str | None:
    if not has_sweeps:
        return NO_SWEEP
    if not (spec.line_rate or spec.least_bandwidth):
        return NO_FIGURE
    settings = spec.settings
    asked = {
        "line_rate": spec.line_rate, "bus_bandwidth": spec.least_bandwidth, "coverage": "coverage" in checks,
        "ranks": settings.nodes or settings.gpus_per_node, "transport": settings.transport,
        "gpudirect": settings.gpudirect, "input": "input" in checks,
    }  # fmt: skip
    for name in filter(asked.get, asked):
        if name not in checks or checks[name].state == "not_judged":
            return f"{TITLES[name]}: {checks[name].detail if name in checks else 'no sweep shows it'}"
    return None


def _conclusion(
    checks: dict[str, Check], why_no_pass: str | None, pairwise: Pairwise | None
) -> tuple[Verdict, str]:
    def titles(state: State) -> str:
        return ", ".join(TITLES[name] for name, check in checks.items() if check.state == state)

    if failed := titles("fail"):
        bad = pairwise.bad_nodes if pairwise else []
        return "fail", f"Checks that failed: {failed}" + f". Proved bad: {fold(bad) or listed(bad)}" * bool(
            bad
        )
    if why_no_pass:
        return "not_judged", why_no_pass[0].upper() + why_no_pass[1:]
    caveats = {"Warnings": titles("warning"), "Not judged": titles("not_judged")}
    return "pass", "The specification is met" + "".join(f". {k}: {v}" for k, v in caveats.items() if v)


def _input(analysis: Analysis, sweeps: Sweeps) -> Iterator[Check]:
    """Yields a check if a file was of no use, since it may have been the sweep that failed."""
    if skipped := analysis.skipped:
        yield Check("input", "not_judged", listed(skipped, 2))
    # An export names its own sources, and then a file's name says nothing.
    elif sweeps.sources <= (names := analysis.file_names) and (silent := sorted(names - sweeps.sources)):
        yield Check("input", "warning", f"no sweep or reading came from {listed(silent)}")


def judge(
    analysis: Analysis, report: Report, sweeps: Sweeps, spec: Specification,
    comparison: Comparison | str | None = None,
) -> Acceptance:  # fmt: skip
    """Judges an input that has been read. ``comparison`` is with an archive, or says why there is none."""
    judged = [judge_sweep(sweep, spec) for sweep in sweeps.close()]
    compare_with_each_other(judged, spec.tolerance)
    found = [check for name in TITLES if (check := _summed_up(name, judged))]
    if judged:
        found += [
            *_coverage(judged, spec),
            error_counters(analysis.engine.state.ports),
            *_input(analysis, sweeps),
        ]
    found.append(_incidents(report, spec))
    found += [] if comparison is None else [_baseline(comparison)]
    checks, pairwise = {check.name: check for check in found}, locate(outcomes(judged))
    verdict, summary = _conclusion(checks, _why_no_pass(checks, bool(judged), spec), pairwise)
    notes = pairwise.leads() if pairwise else []
    return Acceptance(
        verdict=verdict, summary=summary, checks=found, sweeps=judged, pairwise=pairwise, notes=notes
    )


def judge_files(paths: Sequence[Path], config: Config, spec: Specification) -> Acceptance:
    """Reads files, folders or standard input, and judges them."""
    analysis, sweeps = Analysis(config, split=False), Sweeps()
    analysis.read(paths, sweeps.feed)
    found = judge(analysis, analysis.report(), sweeps, spec)
    # The first note about unrecognised input tells what diagnose expects.
    found.notes += analysis.notes()[not analysis.recognised :] + analysis.skipped * (not found.sweeps)
    return found
