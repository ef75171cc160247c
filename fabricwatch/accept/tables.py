"""An acceptance as tables, for the terminal and the page alike."""

from collections.abc import Iterator, Sequence

from fabricwatch.accept.document import Acceptance, JudgedSweep
from fabricwatch.accept.judge import TITLES, outcomes
from fabricwatch.baseline.judge import size_text
from fabricwatch.breakdown.tables import ABSENT, Table, count, rate, seconds
from fabricwatch.errors import plain
from fabricwatch.sinks.breakdown import table_lines
from fabricwatch.verdict import listed

WORDS = {"pass": "pass", "warning": "warning", "fail": "FAIL", "not_judged": "not judged"}
MAX_NODES = 16  # of a matrix
MAX_DETAILED = 8  # sweeps that each get a table of their sizes
MAX_SIZES = 40
MAX_LISTED = 50
_MARKS = "! failed a check; ~ has a warning; stop did not finish; - was not run."


def _has_warning(sweep: JudgedSweep) -> bool:
    return any(check.state == "warning" for check in sweep.checks)


def _worst_first(sweep: JudgedSweep) -> tuple[bool, bool, float]:
    return not sweep.failures, not _has_warning(sweep), sweep.bus_bandwidth or 0


def _cell(sweeps: Sequence[JudgedSweep]) -> str:
    if not sweeps:
        return ABSENT
    worst = min(sweeps, key=_worst_first)
    if worst.state_of("finished") == "fail":
        return "stop"
    mark = "!" if worst.failures else "~" * _has_warning(worst)
    return mark + f"{(speed := (worst.bus_bandwidth or 0) / 1e9):.{0 if speed >= 100 else 1}f}"


def matrices(acceptance: Acceptance) -> Iterator[Table]:
    """Yields each collective's bus bandwidth between pairs of nodes. A large cluster shows its worst nodes."""
    pairs = [sweep for sweep in acceptance.sweeps if len(sweep.hosts) == 2]
    if len({tuple(sweep.hosts) for sweep in pairs}) < 2:
        return
    cleared = outcomes(pairs).cleared
    hosts = list(dict.fromkeys(host for sweep in sorted(pairs, key=_worst_first) for host in sweep.hosts))
    shown = sorted(sorted(hosts, key=lambda host: host in cleared)[:MAX_NODES])
    note = _MARKS + f" These are the worst {MAX_NODES} of {len(hosts):,} nodes." * (len(hosts) > MAX_NODES)
    for op in sorted({sweep.op for sweep in pairs if sweep.op}) or [""]:
        cells: dict[frozenset[str], list[JudgedSweep]] = {}
        # A launch that failed at once has named no collective, and counts for each.
        for sweep in pairs:
            if sweep.op == op or (not sweep.op and not (op and sweep.rows)):
                cells.setdefault(frozenset(sweep.hosts), []).append(sweep)
        rows = [
            [f"{at:<2} {host}", *("" if host == other else _cell(cells.get(frozenset((host, other)), [])) for other in shown)]
            for at, host in enumerate(shown, 1)
        ]  # fmt: skip
        title = f"{op or 'Sweeps'} between pairs, in GB/s of bus bandwidth"
        yield Table(title, ["Node", *map(str, range(1, len(shown) + 1))], rows, note, shown=MAX_NODES)


def _sizes(sweep: JudgedSweep) -> Table:
    stride = -(-len(sweep.rows) // MAX_SIZES)
    rows = [
        [size_text(row.bytes), seconds(row.seconds), rate(row.bus_bandwidth), count(row.wrong)]
        for row in sweep.rows[::-stride][::-1]
    ]
    where = f" on {listed(sweep.hosts, 2)}" if sweep.hosts else ""
    title = (
        f"{sweep.op or 'A sweep'}, {count(sweep.nranks or None)} ranks{where} ({sweep.source}:{sweep.line})"
    )
    note = f"One size in {stride} is shown." * (stride > 1)
    return Table(title, ["Size", "Time", "Bus bw", "Wrong"], rows, note, words=0, shown=MAX_SIZES)


def _overview(sweeps: Sequence[JudgedSweep]) -> Table:
    rows = [
        [
            sweep.op or ABSENT, listed(sweep.hosts, 2) or ABSENT, f"{sweep.source}:{sweep.line}",
            next((c.detail for state in ("fail", "warning") for c in sweep.checks if c.state == state), ""),
            rate(sweep.bus_bandwidth),
        ]
        for sweep in sorted(sweeps, key=_worst_first)
    ]  # fmt: skip
    head = ["Collective", "Nodes", "Where", "Problem", "Bus bw"]
    troubled = sum(bool(sweep.failures) or _has_warning(sweep) for sweep in sweeps)
    return Table("Sweeps, the worst first", head, rows, words=4, shown=min(troubled + 3, MAX_LISTED))


def sweep_tables(acceptance: Acceptance) -> list[Table]:
    """Returns a table for each of a few sweeps, or one with a row for each of many."""
    if len(acceptance.sweeps) > MAX_DETAILED:
        return [_overview(acceptance.sweeps)]
    return [_sizes(sweep) for sweep in acceptance.sweeps if sweep.rows]


def in_text(tables: Sequence[Table], json_flag: str) -> str:
    lines = [line for table in tables for line in table_lines(table, json_flag, table.shown)]
    return "".join(plain(line).rstrip() + "\n" for line in lines[1:])


def as_text(acceptance: Acceptance) -> str:
    """Writes the details first, so that the verdict is what stays on the screen."""
    rows = [[TITLES[check.name], WORDS[check.state], check.detail] for check in acceptance.checks]
    checks = Table("Checks", ["Check", "Result", "Why"], rows, words=3, shown=len(rows))
    lines = ["", *(f"note: {note}" for note in acceptance.notes)]
    lines.append(f"Acceptance {WORDS[acceptance.verdict].upper()}. {acceptance.summary}.")
    tables = in_text([*sweep_tables(acceptance), *matrices(acceptance), checks], "--json")
    return tables + "".join(plain(line) + "\n" for line in lines)
