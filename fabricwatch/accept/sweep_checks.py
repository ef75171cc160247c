"""One sweep against the specification."""

from collections import Counter
from collections.abc import Iterator

from fabricwatch import events as e
from fabricwatch.accept.bandwidth import against_specification
from fabricwatch.accept.document import Check, JudgedSweep, Row, State
from fabricwatch.accept.specification import Specification
from fabricwatch.baseline.sweeps import ONE_RANK, Sweep, better_time
from fabricwatch.baseline.transport import Transport
from fabricwatch.config import AcceptanceConfig
from fabricwatch.verdict import listed

_NEEDS_INFO = "run the sweep with NCCL_DEBUG=INFO"


def _row(row: e.Benchmark) -> Row | None:
    if not (seconds := better_time(row)) or row.bytes <= 0:
        return None
    return Row(row.bytes, seconds, max(row.bus_bandwidth or 0, row.in_place_bus_bandwidth or 0), row.wrong)


def _finished(sweep: Sweep, rows: list[Row]) -> tuple[State, str]:
    if sweep.failure:
        return "fail", f"its launch failed: {sweep.failure}"
    if not sweep.finished or not rows:
        return "fail", f"it stopped after {len(rows):,} rows" if rows else "it gave no result"
    if torn := sum(row.duration is None for row in sweep.rows):
        return "warning", f"{torn:,} of its rows are cut short"
    return "pass", "it ran to its end"


def _values(sweep: Sweep) -> tuple[State, str]:
    if sweep.is_corrupt:
        return (
            "fail",
            f"{sweep.wrong:,} wrong values" if sweep.wrong else "its closing line reports wrong values",
        )
    if all(row.wrong is None for row in sweep.rows):
        return "not_judged", "it did not count wrong values: run nccl-tests 2.13 or later with -c 1"
    return "pass", "no wrong value"


def _ranks(sweep: Sweep, settings: AcceptanceConfig) -> tuple[State, str]:
    per_host, nnodes = Counter(sweep.ranks.values()), len(sweep.hosts)
    if sweep.nranks == 1:
        return "fail", ONE_RANK
    if not nnodes:
        return "not_judged", "its output lists no ranks"
    if sweep.launched_on and sweep.hosts != sweep.launched_on:
        return "fail", f"it ran on {listed(list(sweep.hosts))}, which is not where it was sent"
    said = f"{sweep.nranks:,} ranks on {nnodes:,} node{'s' * (nnodes > 1)}"
    if settings.nodes not in (None, nnodes):
        return "fail", f"{said}, and not on {settings.nodes:,}"
    if odd := [f"{host} has {n}" for host, n in per_host.items() if settings.gpus_per_node not in (None, n)]:
        return "fail", f"{said}: {listed(odd)}, and not {settings.gpus_per_node}"
    if nnodes == 1 and settings.nodes is None:
        return "warning", f"{said}, so the network was not used"
    return "pass", said


def _transport(transport: Transport, wanted: str | None) -> tuple[State, str]:
    if not transport.networks:
        return "not_judged", f"its output does not name the network: {_NEEDS_INFO}"
    if transport.is_tcp:
        is_wanted = (wanted or "").lower() in ("tcp", "socket", "sockets")
        return "pass" if is_wanted else "fail", f"it ran over TCP: {transport}"
    # A plugin adds to the name, as in IBext_v8.
    words = " ".join(transport.networks | transport.details).lower()
    if wanted and f" {wanted.lower()}" not in f" {words}":
        return "fail", f"it ran over {transport}, and not {wanted}"
    return "pass", f"it ran over {transport}"


def _gpudirect(sweep: Sweep) -> tuple[State, str]:
    known = sweep.transport.gpudirect
    if off := [host for host in sweep.hosts if known.get(host) is False]:
        return "fail", f"it is off on {listed(off)}"
    if not known:
        return "not_judged", f"its output does not show it: {_NEEDS_INFO}"
    if unseen := [host for host in sweep.hosts if host not in known]:
        return "not_judged", f"nothing shows it on {listed(unseen)}: {_NEEDS_INFO}"
    return "pass", "every node uses it"


def _checks(sweep: Sweep, rows: list[Row], settings: AcceptanceConfig) -> Iterator[Check]:
    yield Check("finished", *_finished(sweep, rows))
    if rows or sweep.is_corrupt:
        yield Check("values", *_values(sweep))
    if rows or sweep.ranks:
        yield Check("ranks", *_ranks(sweep, settings))
    if len(sweep.hosts) > 1 and (rows or sweep.transport.networks):
        yield Check("transport", *_transport(sweep.transport, settings.transport))
        if settings.gpudirect or (settings.gpudirect is None and not sweep.transport.is_tcp):
            yield Check("gpudirect", *_gpudirect(sweep))


def judge_sweep(sweep: Sweep, spec: Specification) -> JudgedSweep:
    rows = list(filter(None, map(_row, sweep.rows)))
    size = max((row.bytes for row in rows), default=None)
    # A sweep can go through its sizes several times.
    largest = sorted(row.bus_bandwidth for row in rows if row.bytes == size)
    judged = JudgedSweep(
        sweep.source, sweep.line, sweep.identify()[0], list(sweep.launched_on or sweep.hosts), sweep.nranks,
        size, largest[(len(largest) - 1) // 2] if largest else None, list(_checks(sweep, rows, spec.settings)), rows,
    )  # fmt: skip
    judged.checks += against_specification(judged, len(sweep.hosts), sweep.transport, spec)
    return judged
