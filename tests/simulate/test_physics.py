"""Symptoms follow from the mechanism, as read back from the files."""

from collections import Counter
from statistics import median, pstdev

import pytest

from fabricwatch.simulate import Options, simulate
from tests.simulate.reading import counter, queued, records, rises, step_times, timings


@pytest.mark.parametrize("seconds", [0.2, 30])
@pytest.mark.parametrize("layout", [{}, {"tp": 1}, {"tp": 2, "pp": 2}])
def test_a_healthy_step_lasts_as_long_as_asked(layout, seconds):
    recording = simulate("healthy_finished", Options(gpus=2, step_seconds=seconds, **layout))
    assert median(step_times(recording)) == pytest.approx(seconds, rel=0.1)


def test_the_late_rank_has_the_shortest_time_and_passes_its_lateness_on():
    recording = simulate("compute_straggler", Options(variant="from_start", gpus=2))
    [culprit] = recording.label["culprit_ranks"]
    tensor = [t for t in timings(recording, "AllReduce").values() if culprit in t]
    assert sum(min(t, key=t.get) == culprit for t in tensor) > 0.95 * len(tensor)

    last = Counter(min(t, key=t.get) for t in timings(recording, "ReduceScatter").values())
    assert {rank for rank, _ in last.most_common(2)} == {culprit, culprit ^ 1}


def transfer_growth(recording):
    """By group of ranks: the late shortest time over the early one."""
    series = {}
    for (_, _), times in sorted(timings(recording, "ReduceScatter").items()):
        series.setdefault(frozenset(times), []).append(min(times.values()))
    return {ranks: median(t[-10:]) / median(t[:20]) for ranks, t in series.items()}


def test_a_straggler_leaves_the_transfer_time_alone():
    growth = transfer_growth(simulate("compute_straggler", Options(gpus=2)))
    assert list(growth.values()) == pytest.approx([1, 1], abs=0.05)


def test_congestion_slows_the_transfer_on_one_rail_only():
    recording = simulate("network_congestion", Options(gpus=2))
    rail = int(recording.label["culprit_devices"][0][-1])
    for ranks, growth in transfer_growth(recording).items():
        assert growth > 2 if min(ranks) == rail else growth < 1.05


def test_only_the_origin_of_a_storm_sends_pause():
    recording = simulate("pfc_storm", Options(gpus=2))
    origin = (*recording.label["culprit_hosts"], *recording.label["culprit_devices"])
    sent, received = (
        {nic for nic, s in counter(recording, "rdma_roce_pfc_pause_duration", way).items() if rises(s)[-1]}
        for way in ('"tx"', '"rx"')
    )
    assert sent == {origin}
    assert len(received - sent) == 3


def test_rotating_lateness_favours_no_replica():
    recording = simulate("workload_imbalance", Options(gpus=1, steps=40))
    last = Counter(min(t, key=t.get) for t in timings(recording, "ReduceScatter").values())
    assert max(last.values()) <= 13


@pytest.mark.parametrize("seed", range(4))
def test_a_hang_spreads_to_groups_without_the_culprit(seed):
    recording = simulate("rank_missing", Options(seed=seed, steps=14, watchdog=True, nics=False, pp=2))
    [culprit] = recording.label["culprit_ranks"]
    timed_out = {
        line.split("[rank")[1].split("]")[0] for line in recording.console().splitlines() if "caught" in line
    }
    assert timed_out == {str(rank) for rank in range(16) if rank != culprit}


def test_the_cpu_queues_ahead_of_a_stuck_gpu():
    def calls(lookahead):
        recording = simulate("transport_error", Options(gpus=2, steps=14, lookahead=lookahead))
        return sum(len(c) for ranks in queued(recording).values() for c in ranks.values()), len(
            records(recording)
        )

    (none_ahead, finished), (two_ahead, also_finished) = calls(0), calls(2)
    assert two_ahead > none_ahead
    assert finished == also_finished


def test_traffic_stops_with_the_job_and_samples_go_on():
    for samples in counter(simulate("unknown", Options(gpus=1)), "rdma_port_rcv_packets").values():
        assert rises(samples)[1] > 0
        assert rises(samples)[-10:] == [0] * 10


def test_drift_widens_step_times_before_the_hang():
    recording = simulate("drift_then_hang", Options(gpus=1, steps=70))
    times = step_times(recording)
    assert pstdev(times[-15:]) > 2 * pstdev(times[2:30])
    assert recording.console().count("cudaMalloc retries") > 10
