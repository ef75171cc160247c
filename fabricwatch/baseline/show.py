"""A comparison as text for people, and as a file for node_exporter."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from fabricwatch.baseline.compare import Comparison
from fabricwatch.baseline.judge import Result, Verdict, size_text
from fabricwatch.errors import plain
from fabricwatch.verdict import listed

MAX_ROWS = 40
MAX_TABLES = 5
MAX_LISTED = 50
_WORDS = {
    "pass": "PASS",
    "regression": "FAIL",
    "incomplete": "INCOMPLETE",
    "not_comparable": "NOT COMPARABLE",
}


def _rate(bandwidth: float | None) -> str:
    return (
        "-"
        if bandwidth is None
        else f"{bandwidth / 1e9:.2f}"
        if bandwidth >= 1e8
        else f"{bandwidth / 1e9:.2g}"
    )


def _table(result: Result) -> Iterator[str]:
    row = "  {:>10} {:>12} {:>12} {:>8} {:>10} {:>10}  {}".format
    yield row("size", "time us", "baseline", "change", "bus GB/s", "baseline", "").rstrip()
    stride = -(-len(result.sizes) // MAX_ROWS)
    for size in result.sizes[::-stride][::-1]:
        yield row(
            size_text(size.bytes), f"{size.seconds * 1e6:,.1f}", f"{size.baseline_seconds * 1e6:,.1f}",
            f"{size.ratio - 1:+.1%}", _rate(size.bus_bandwidth), _rate(size.baseline_bus_bandwidth),
            "" if size.state == "ok" else size.state,
        ).rstrip()  # fmt: skip
    if stride > 1:
        yield f"  (one size in {stride}; --json has them all)"


def _lines(comparison: Comparison) -> Iterator[str]:
    order = ("regression", "not_comparable", "pass")
    results = sorted(comparison.results, key=lambda result: order.index(result.verdict))
    for index, result in enumerate(results[:MAX_LISTED]):
        hosts = f" on {listed(result.hosts)}" if result.hosts else ""
        yield f"{_WORDS[result.verdict]} {result.shape}{hosts}"
        if not result.sizes:
            yield f"  {result.reason}"
            continue
        yield f"  {result.reason}" + ", against other pairs" * (result.against == "pairs")
        if index < MAX_TABLES and (len(results) <= MAX_TABLES or result.verdict == "regression"):
            yield from _table(result)
        elif (largest := result.sizes[-1]).bus_bandwidth:
            rates = f"{_rate(largest.bus_bandwidth)} GB/s against {_rate(largest.baseline_bus_bandwidth)}"
            yield f"  bus bandwidth at {size_text(largest.bytes)}: {rates}"
    if results[MAX_LISTED:]:
        yield f"and {len(results) - MAX_LISTED} more series; --json has them all"
    for failure in comparison.failures:
        hosts = f" on {listed(failure.hosts)}" if failure.hosts else ""
        word = failure.problem.replace("_", " ").upper()
        yield f"{word} {failure.op or 'sweep'}{hosts} ({failure.source}:{failure.line})"
    yield from (f"note: {note}" for note in comparison.notes)
    yield ""
    yield f"{_WORDS[comparison.verdict]}: {comparison.summary}"


def as_text(comparison: Comparison) -> str:
    return "".join(plain(line) + "\n" for line in _lines(comparison))


def as_metrics(comparison: Comparison | None, baseline: str, now: float) -> bytes:
    """None is a check that could not be made. ``baseline`` keeps two checks' files from clashing."""
    registry = CollectorRegistry()

    def gauge(name: str, text: str, values: dict[tuple[str, ...], float], *labels: str) -> None:
        if values:
            family = Gauge(f"fabricwatch_baseline_{name}", text, ("baseline", *labels), registry=registry)
            for key, value in values.items():
                family.labels(*map(plain, (baseline, *key))).set(value)

    verdict = comparison.verdict if comparison else "error"
    states: dict[tuple[str, ...], float] = {
        (name,): float(name == verdict) for name in (*get_args(Verdict), "error")
    }
    gauge("verdict", "1 for the verdict of the latest comparison.", states, "verdict")
    gauge("last_run_timestamp_seconds", "When the latest comparison ended.", {(): now})
    if comparison:
        ratios: dict[tuple[str, ...], float] = {}
        rates: dict[tuple[str, ...], float] = {}
        for result in comparison.results:
            key = result.op or "unknown", str(result.nranks), str(result.nnodes)
            if result.ratio:
                ratios[key] = max(result.ratio, ratios.get(key, 0))
            if result.sizes and (rate := result.sizes[-1].bus_bandwidth):
                rates[key] = min(rate, rates.get(key, rate))
        shape = "op", "nranks", "nnodes"
        gauge("time_ratio", "Geometric mean of time over the baseline's, on the worst nodes.", ratios, *shape)
        gauge("bus_bandwidth_bytes_per_second", "At the largest size, on the worst nodes.", rates, *shape)
        if pairwise := comparison.pairwise:
            gauge("slow_pairs", "Pairs of nodes that are slow.", {(): len(pairwise.slow_pairs)})
            gauge("bad_node", "1 for a node proved bad.", {(host,): 1 for host in pairwise.bad_nodes}, "host")
    return generate_latest(registry)
