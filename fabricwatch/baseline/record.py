"""What goes into an archive, and what the user should know about it.

A sweep's sample is a row's time, the better of out-of-place and in-place. Sweeps that computed wrong values or
had one rank are left out, and so are pairs that are slower than the other pairs. Of a job, the first tenth of
each size's calls (3 to 1,000) is left out, and any collective that a reporting rank did not record. Inspector
before NCCL 2.30 samples, so few of its collectives qualify.
"""

from fabricwatch.archive.file import Archive
from fabricwatch.baseline.judge import judge
from fabricwatch.baseline.measured import Measured
from fabricwatch.baseline.pairs import better_pairs
from fabricwatch.baseline.sweeps import ONE_RANK, series_by_hosts, series_of
from fabricwatch.errors import FabricwatchError

MIN_SIZES = 5


def record(measured: Measured, tolerance: float, now: float) -> tuple[Archive, list[str]]:
    """The archive, and warnings."""
    warnings, sweeps = list(measured.notes), []
    for sweep in measured.sweeps:
        if sweep.is_corrupt or sweep.nranks == 1:
            why = "it computed wrong values" if sweep.is_corrupt else ONE_RANK
            warnings.insert(0, f"{sweep.source}:{sweep.line}: left out, since {why}")
            continue
        if not sweep.finished:
            warnings.append(f"{sweep.source}:{sweep.line}: the sweep did not finish")
        sweeps.append(sweep)
    by_hosts = series_by_hosts(sweeps)
    good = better_pairs(by_hosts)
    slow = {
        hosts
        for hosts, found in by_hosts.items()
        for series in found
        if series.shape in good and judge(good[series.shape], series, [], tolerance).verdict == "regression"
    }
    if slow and len(slow) < len(by_hosts):
        warnings += [f"{' and '.join(hosts)}: left out, as slower than other pairs" for hosts in sorted(slow)]
        sweeps = [sweep for sweep in sweeps if sweep.hosts not in slow]
    archived = series_of(sweeps) + measured.jobs
    if not archived:
        raise FabricwatchError(
            f"nothing to record: {warnings[0] if warnings else 'no row has a size and a time'}"
        )
    for series in archived:
        if (count := len(series.points)) < MIN_SIZES:
            warnings.append(
                f"{series.shape}: only {count} size{'s' * (count > 1)}; "
                f"it takes at least {MIN_SIZES} to cover both latency and bandwidth"
            )
        if series.op is None:
            warnings.append(
                f"{series.shape}: no job can be compared with it; name the file after its collective, "
                "such as all_gather.log"
            )
    return Archive(recorded_at=round(now, 3), series=archived), warnings
