import pytest

from fabricwatch.config import EcnConfig
from fabricwatch.events import Buffer, Counter, Histogram
from fabricwatch.report.bins import MAX_BINS, Bins
from fabricwatch.report.network import Fabric


def counted(**totals):
    fabric = Fabric(EcnConfig())
    for at, values in enumerate(zip(*totals.values(), strict=True)):
        for name, value in zip(totals, values, strict=True):
            direction = "rx" if name == "pause_frames" else None
            fabric.count(Counter(100.0 + at, "n1", "nics", at, name, value, "mlx5_0", direction=direction))
    return fabric


def test_a_reset_is_no_burst_and_a_missing_counter_is_unknown():
    (port,) = counted(pause_frames=[5000, 5010, 3, 10]).ports.values()
    assert (port.total("pause_frames", "rx"), port.total("pause_frames", "tx")) == (17, None)


def test_the_marking_log_says_when_marks_passed_the_limit():
    fabric = counted(
        ecn_marked_packets=[0, 10, 20, 50_020, 100_020, 100_020], rx_packets=range(0, 6_000_000, 1_000_000)
    )
    assert [(e.start, e.end, e.marks, e.ratio, e.heavy) for e in fabric.episodes()] == [
        (102, 104, 100_000, pytest.approx(0.05), True),
        (100, 102, 20, pytest.approx(1e-5), False),
    ]


def test_a_queue_has_the_switchs_histogram_or_else_one_from_its_samples():
    fabric = Fabric(EcnConfig())
    for port, value in [("p1", 0), ("p1", 65536), ("p1", 200_000), ("p2", 900_000)]:
        fabric.fill(Buffer(1.0, None, "s", 1, "queue_peak_bytes", value, "leaf", port))
    for _ in range(2):
        fabric.histogram(Histogram(1.0, None, "s", 1, "leaf", "p2", None, [1000.0], [3, 1]))
    assert [(q.name, q.counts, q.peak) for q in fabric.queues()] == [
        ("leaf:p2", [6, 2], 900_000),
        ("leaf:p1", [2, 0, 1, 0], 200_000),
    ]


def test_bins_stay_few_and_keep_totals_and_peaks():
    bins = Bins(1)
    for second in range(20_000):
        bins.add("steps", second, 9 if second == 77 else 1)
    cells = bins.rows["steps"].values()
    assert len(cells) <= MAX_BINS
    assert (sum(cell.total for cell in cells), max(cell.peak for cell in cells)) == (20_008, 9)
