from itertools import combinations
from pathlib import Path

import pytest

from fabricwatch.archive.file import Archive
from fabricwatch.baseline.compare import compare, measure
from fabricwatch.baseline.measured import Collector
from fabricwatch.baseline.record import record
from fabricwatch.baseline.show import as_text
from fabricwatch.baseline.sweeps import series_of
from fabricwatch.config import Config
from fabricwatch.errors import FabricwatchError
from fabricwatch.quantiles import _bucket
from support.sweeps import SIZES, compared, measured, table, times, timings

ROOT = Path(__file__).parents[2]
CORPUS = ROOT.parent / "shared/corpus/jobs/nccl-tests"
GOOD, SLOW = times(), times(1, slower=dict.fromkeys(range(29), 2))
real = pytest.mark.skipif(not CORPUS.is_dir(), reason="needs the real sweeps in ../shared")


def against(before, now):
    archive, _ = record(measure([before], Config()), 0.15, 0)
    return compare(archive, measure([now], Config()), 0.15)


@real
@pytest.mark.parametrize(
    ("before", "now", "verdict"),
    [
        ("repeat-run1", "repeat-run2", "pass"),
        ("repeat-run2", "repeat-run1", "pass"),
        ("polaris-2node-setup4-libfabric", "polaris-2node-setup1-tcp", "regression"),
        ("polaris-2node-setup4-libfabric", "polaris-2node-setup5-libfabric", "regression"),
        ("polaris-2node-setup4-libfabric", "rccl-2node-16gpu-allreduce", "not_comparable"),
        ("polaris-2node-setup4-libfabric", "sophia-system-error", "incomplete"),
        *(
            (name, name, "pass")
            for name in ("10node-five-sweeps", "2.4.6-old-layout", "superbench-allgather", "efa-mpirun-tags")
        ),
    ],
)
def test_real_sweeps(before, now, verdict):
    assert against(CORPUS / f"{before}.log", CORPUS / f"{now}.log").verdict == verdict


@real
@pytest.mark.parametrize("before", ["pairwise", "pairwise/003-009.log", "repeat-run1.log"])
def test_real_pairs(before):
    comparison = against(CORPUS / before, CORPUS / "pairwise")
    assert comparison.pairwise.slow_pairs == [["cnode2-002", "cnode2-003"], ["cnode2-002", "cnode2-006"]]
    assert comparison.pairwise.bad_nodes == []
    assert [Path(failure.source).stem for failure in comparison.failures] == ["002-008", "003-008", "008-009"]


@pytest.mark.parametrize(
    "now",
    [
        table(GOOD, gpus=4),
        table(GOOD, hosts="abcd", gpus=1),
        table(GOOD, op="all_gather"),
        table(GOOD).replace("float", "half"),
        table(times(sizes=[size * 3 for size in SIZES])),
        table(times(sizes=SIZES[:2])),
        table(GOOD) + table(GOOD, op="broadcast"),
    ],
    ids=["ranks", "nodes", "collective", "type", "sizes", "few sizes", "in part"],
)
def test_unlike_sweeps_are_not_comparable(tmp_path, now):
    assert compared(tmp_path, table(GOOD), now).verdict == "not_comparable"


def test_other_nodes_and_windows_line_ends_compare(tmp_path):
    assert (
        compared(tmp_path, table(GOOD), "\ufeff" + table(times(2), "xy").replace("\n", "\r\n")).verdict
        == "pass"
    )


@pytest.mark.parametrize(
    ("now", "verdict"),
    [
        (table(GOOD, finished=False), "incomplete"),
        (table({}, finished=False) + table(GOOD), "incomplete"),
        (table(GOOD, wrong=1), "regression"),
    ],
    ids=["no summary", "no rows", "wrong values"],
)
def test_good_times_do_not_pass_a_failed_sweep(tmp_path, now, verdict):
    assert compared(tmp_path, table(GOOD), now).verdict == verdict


@pytest.mark.parametrize(
    ("name", "factor", "op"),
    [
        ("x.log", 1.5, "AllReduce"),
        ("reduce_scatter.log", 0.75, "ReduceScatter"),
        ("x.log", 0.75, None),
        ("allreduce.log", 0.75, None),
    ],
)
def test_an_unnamed_collective_is_known_by_its_bandwidth_or_file(tmp_path, name, factor, op):
    archive, _ = record(measured(tmp_path / "in", {name: table(GOOD, op=None, factor=factor)}), 0.15, 0)
    assert archive.series[0].op == op


def test_unnamed_sweeps_with_other_factors_are_not_comparable(tmp_path):
    assert (
        compared(tmp_path, table(GOOD, op=None, factor=0.75), table(GOOD, op=None, factor=1)).verdict
        == "not_comparable"
    )


def test_recording_warns_below_five_sizes_and_leaves_out_wrong_values(tmp_path):
    files = {
        "4.log": table(times(sizes=SIZES[:4])),
        "5.log": table(times(sizes=SIZES[:5]), gpus=4),
        "w.log": table(GOOD, wrong=1),
    }
    archive, warnings = record(measured(tmp_path / "in", files), 0.15, 0)
    assert [len(series.points) for series in archive.series] == [4, 5]
    assert ["wrong values" in warnings[0], "only 4 sizes" in warnings[1], len(warnings)] == [True, True, 2]


def pairs(nodes, slow=(), stopped=()):
    names = ["".join(pair) for pair in combinations(nodes, 2)]
    return {
        name: table(
            {} if name in stopped else SLOW if name in slow else GOOD, name, finished=name not in stopped
        )
        for name in names
    }


@pytest.mark.parametrize(
    ("nodes", "slow", "stopped", "bad"),
    [
        ("abcd", ["ab", "ac", "ad"], [], ["a"]),
        ("abc", ["ab", "ac"], [], ["a"]),
        ("abcde", ["ab", "ac", "ad", "ae", "bc", "bd", "be"], [], ["a", "b"]),
        ("abcd", ["ab"], [], []),
        ("abcd", ["ab", "ac"], [], []),
        ("abc", ["ab", "ac", "bc"], [], []),
        ("abcd", [], ["ab", "ac", "ad"], ["a"]),
        ("abc", [], ["ab", "ac"], []),
    ],
)
def test_a_node_is_bad_only_if_it_fails_with_every_good_partner(tmp_path, nodes, slow, stopped, bad):
    found = compared(tmp_path, table(GOOD), pairs(nodes, slow, stopped)).pairwise
    assert (found.slow_pairs, found.incomplete_pairs, found.bad_nodes) == (
        list(map(list, slow)),
        list(map(list, stopped)),
        bad,
    )


def test_a_bad_node_does_not_spoil_an_archive_of_pairs(tmp_path):
    files = pairs("abcd", ["ab", "ac", "ad"])
    assert compared(tmp_path, files, files).pairwise.bad_nodes == ["a"]


def test_pairs_that_only_match_each_other_do_not_pass(tmp_path):
    assert compared(tmp_path, table(GOOD, gpus=4), pairs("abc")).verdict == "not_comparable"


def test_a_host_name_cannot_drive_the_terminal(tmp_path):
    assert "\a" not in as_text(compared(tmp_path, table(GOOD), table(GOOD, ["a\a", "b"])))


def job(*events):
    collector = Collector()
    for batch in events:
        collector.feed(list(batch))
    return collector.close()


def test_a_jobs_time_is_the_minimum_over_ranks_after_the_warm_up():
    transfers = [0.5] * 10 + [0.001] * 90
    [series] = job(timings(transfers, "AllGather"), timings(transfers, "AllGather")).jobs
    [point] = series.points
    assert (point.bytes, point.median, point.times.count) == (4 << 20, 0.001, 90)
    assert max(point.times.buckets) <= _bucket(0.001)


def test_a_collective_that_lacks_a_ranks_record_is_left_out():
    found = job(t for t in timings([0.001] * 100) if t.comm_rank or t.seq % 2)
    assert max(found.jobs[0].points[0].times.buckets) <= _bucket(0.001)
    assert found.notes == ["collectives left out because not every rank recorded them: 50"]


def test_some_ranks_give_a_warning_and_one_gives_nothing():
    assert "may include waiting" in job(timings([0.001] * 50, ranks=[0, 1])).notes[0]
    with pytest.raises(FabricwatchError, match="several ranks"):
        job(timings([0.001] * 50, ranks=[0]))


@pytest.mark.parametrize(
    ("transfers", "verdict"),
    [([0.0011] * 50, "pass"), ([0.0012] * 50, "regression"), ([0.001] * 8, "not_comparable")],
)
def test_a_job_is_judged_by_transfer_and_not_by_waiting(transfers, verdict):
    archive, _ = record(job(timings([0.001] * 50)), 0.15, 0)
    assert compare(archive, job(timings(transfers, seed=1)), 0.15).verdict == verdict


def test_recording_a_sick_job_warns():
    _, warnings = record(measure([ROOT / "sample_logs/compute_straggler"], Config()), 0.15, 0)
    assert any("not healthy" in warning for warning in warnings)


def test_tasks_without_mpi_are_neither_recorded_nor_passed(tmp_path):
    alone = table(GOOD, hosts="a", gpus=1) * 16
    with pytest.raises(FabricwatchError, match=r"nothing to record: .* one rank.*--mpi"):
        compared(tmp_path, alone, alone)
    # An earlier release did record them.
    archive = Archive(recorded_at=0, series=series_of((found := measured(tmp_path / "again", alone)).sweeps))
    assert compare(archive, found, 0.15).summary.endswith("16 sweeps of one rank")
    assert compare(archive, found, 0.15).verdict == "incomplete"


def test_millions_of_wrong_values_are_a_regression(tmp_path):
    assert compared(tmp_path, table(GOOD), table(GOOD, wrong="3.35544e+07")).verdict == "regression"
