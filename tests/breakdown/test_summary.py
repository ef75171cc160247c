import json
from pathlib import Path
from random import Random

import numpy
import pandas
import pytest

from fabricwatch.breakdown.busy import Busy
from fabricwatch.breakdown.fit import fit_line
from fabricwatch.simulate import Options, simulate
from tests.breakdown.records import breakdown_of, record, write

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"


def raw_frame(files):
    """Straight from the JSON, with none of the product's code."""
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    rows = [{**r["header"], **r["metadata"], **r["coll_perf"]} for r in rows]
    frame = pandas.DataFrame(rows).assign(seconds=lambda f: f.coll_exec_time_us / 1e6)
    frame["transfer"] = frame.groupby(["id", "coll", "coll_sn"]).seconds.transform("min")
    n = frame.n_ranks
    factor = numpy.where(frame.coll == "AllReduce", 2 * (n - 1) / n, n - 1)
    return frame.assign(on_bus=frame.coll_msg_size_bytes * factor)


def union(intervals):
    total, reached = 0, -numpy.inf
    for start, end in sorted(intervals):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def test_every_figure_matches_an_independent_calculation(tmp_path):
    simulate("compute_straggler", Options(seed=5, hosts=2, coll_lines=False, nics=False)).write(
        tmp_path / "job"
    )
    frame = raw_frame((tmp_path / "job/inspector").iterdir())
    (job,) = breakdown_of(tmp_path / "job").jobs
    # The simulator overlaps nothing, so a rank's time is the sum.
    by_rank = frame.groupby(["hostname", "pid"]).seconds.sum()
    host, pid = by_rank.idxmax()
    own = frame[(frame.hostname == host) & (frame.pid == pid)]
    assert job.ranks_timed == 8
    assert job.communication.host == host.partition(".")[0]
    assert job.communication.seconds == pytest.approx(by_rank.max(), rel=1e-3)
    span = (own.dump_timestamp_us.max() - own.dump_timestamp_us.min()) / 1e6
    assert job.communication.step_share == pytest.approx(by_rank.max() / span, rel=0.02)
    assert job.communication.waiting_share == pytest.approx(1 - own.transfer.sum() / own.seconds.sum())
    assert not job.communication.estimated
    assert [row.op for row in job.operations] == list(
        own.groupby("coll").seconds.sum().sort_values().index[::-1]
    )
    for row in job.operations:
        mine, every = own[own.coll == row.op], frame[frame.coll == row.op]
        assert (row.calls, row.bytes, row.samples) == (len(mine), mine.coll_msg_size_bytes.sum(), len(every))
        assert row.share == pytest.approx(mine.seconds.sum() / own.seconds.sum())
        assert row.waiting_share == pytest.approx(1 - mine.transfer.sum() / mine.seconds.sum())
        assert (row.mean, row.max) == pytest.approx((every.seconds.mean(), every.seconds.max()))
        assert row.bus_bandwidth == pytest.approx(every.on_bus.sum() / every.seconds.sum())
        exact = numpy.quantile(every.seconds, [0.5, 0.9, 0.99], method="inverted_cdf")
        assert [row.p50, row.p90, row.p99] == pytest.approx(exact, rel=0.011)
        assert row.p999 is None


@pytest.mark.skipif(not CORPUS.is_dir(), reason="needs the real recordings")
def test_real_records_match_an_independent_calculation():
    files = sorted(CORPUS.glob("jobs/inspector/allgather-*"))
    frame, (job,) = raw_frame(files), breakdown_of(*files).jobs
    (row,), (fit,) = job.operations, job.fits
    assert (row.samples, row.mean, row.max) == pytest.approx(
        (len(frame), frame.seconds.mean(), frame.seconds.max())
    )
    assert row.bus_bandwidth == pytest.approx(
        (frame.coll_busbw_gbs * frame.seconds).sum() * 1e9 / frame.seconds.sum(), rel=1e-3
    )
    largest = frame[frame.coll_msg_size_bytes == frame.coll_msg_size_bytes.max()]
    assert fit.bus_bandwidth == pytest.approx(largest.coll_busbw_gbs.median() * 1e9, rel=0.1)
    assert job.communication.estimated


def test_the_share_is_the_busiest_ranks(tmp_path):
    records = [record(rank, n, n, (0.4, 0.1)[rank]) for rank in (0, 1) for n in range(100)]
    busiest = breakdown_of(write(tmp_path, records)).jobs[0].communication
    assert (busiest.rank, busiest.step_share, busiest.waiting_share) == pytest.approx((0, 40 / 99.4, 0.75))


def test_overlapping_operations_count_once():
    random, busy, intervals, end = Random(1), Busy(), [], 0
    for _ in range(5000):
        end += random.uniform(0.002, 0.3)
        intervals.append((end - random.expovariate(10), end))
        busy.add(end, end - intervals[-1][0])
    busy.close()
    assert busy.seconds == pytest.approx(union(intervals))
    assert busy.seconds < 0.9 * sum(end - start for start, end in intervals)


def test_overlap_between_communicators_counts_once(tmp_path):
    records = [record(0, n, n + 0.5, 0.4) for n in range(50)]
    records += [record(0, n, n + 0.6, 0.3, "AllGather", comm="0xb2") for n in range(50)]
    (job,) = breakdown_of(write(tmp_path, records)).jobs
    assert job.communication.seconds == pytest.approx(50 * 0.5, rel=1e-4)
    assert [row.share for row in job.operations] == pytest.approx([4 / 7, 3 / 7])


def test_records_written_together_did_not_run_together(tmp_path):
    records = [record(0, n, n // 5 + n % 5 * 1e-5, 0.1) for n in range(500)]
    assert breakdown_of(write(tmp_path, records)).jobs[0].communication.step_share == pytest.approx(
        0.5, rel=0.02
    )


def test_a_sampled_record_stands_for_the_calls_before_it(tmp_path):
    (job,) = breakdown_of(write(tmp_path, [record(0, 10 * n, n, 0.03) for n in range(101)])).jobs
    assert job.communication.estimated
    assert job.communication.step_share == pytest.approx(0.3, rel=0.01)
    assert job.communication.waiting_share is None
    assert (job.operations[0].calls, job.operations[0].samples) == (1001, 101)


def test_a_pause_is_no_part_of_the_step():
    busy = Busy()
    for n in range(100):
        busy.add(n + 600 * (n >= 50), 0.25)
    busy.close()
    assert busy.seconds / busy.elapsed(1.0) == pytest.approx(0.25, rel=0.01)


@pytest.mark.parametrize(("calls", "present"), [(7, 0), (8, 1), (39, 1), (40, 2), (400, 3), (4000, 4)])
def test_a_percentile_needs_four_samples_above_it(tmp_path, calls, present):
    records = [record(0, n, n / 100, 0.001 + n * 1e-6) for n in range(calls)]
    (row,) = breakdown_of(write(tmp_path, records)).jobs[0].operations
    assert [p is not None for p in (row.p50, row.p90, row.p99, row.p999)] == [n < present for n in range(4)]


def test_the_fit_takes_transfer_time_and_not_waiting(tmp_path):
    sizes = [1 << power for power in range(12, 30, 2)] * 3
    records = [
        record(rank, n, n, 50e-6 + size / 20e9 + 0.2 * (n % 2 == rank), size=size)
        for rank in (0, 1)
        for n, size in enumerate(sizes)
    ]
    (fit,) = breakdown_of(write(tmp_path, records)).jobs[0].fits
    assert (fit.overhead, fit.bandwidth, fit.bus_bandwidth) == pytest.approx((50e-6, 20e9, 20e9), rel=0.02)
    assert fit.overhead_share == pytest.approx(50e-6 / (50e-6 + numpy.mean(sizes) / 20e9), rel=0.03)


def test_the_fit_is_numpys():
    random = Random(2)
    sizes = numpy.array([4.0**power for power in range(2, 15)])
    times = numpy.array([(30e-6 + size / 1e10) * random.uniform(0.9, 1.1) for size in sizes])
    slope, overhead = numpy.polyfit(sizes, times, 1, w=1 / times)
    assert fit_line(list(zip(sizes, times, strict=True))) == pytest.approx((overhead, 1 / slope))


@pytest.mark.parametrize("powers", [[10, 20, 30], range(3, 10), range(26, 33), [20] * 6])
def test_sizes_that_cannot_identify_the_fit_give_none(powers):
    assert fit_line([(2**power, 30e-6 + 2**power / 1e10) for power in powers]) is None


def test_jobs_are_kept_apart(tmp_path):
    records = [record(r, n, n, 0.1) for r in (0, 1) for n in range(20)]
    records += [record(r, n, n, 0.5, comm="0xb2", host=f"m{r}") for r in (0, 1) for n in range(20)]
    jobs = breakdown_of(write(tmp_path, records)).jobs
    assert {job.job_id: job.operations[0].max for job in jobs} == {"0xa1": 0.1, "0xb2": 0.5}


def test_calls_whose_other_ranks_never_come_are_settled_early(tmp_path):
    records = [record(rank, n, n, (0.4, 0.1)[rank], nranks=64) for rank in (0, 1) for n in range(500)]
    (job,) = breakdown_of(write(tmp_path, records), max_held=20).jobs
    assert job.communication.waiting_share == pytest.approx(0.75)


@pytest.mark.parametrize(("variant", "origin"), [("one", "log"), ("dumps", "dump")])
def test_a_hang_shows_what_is_outstanding(tmp_path, variant, origin):
    simulate("rank_missing", Options(seed=1, hosts=2, variant=variant, nics=False)).write(tmp_path / "job")
    (job,) = breakdown_of(tmp_path / "job").jobs
    assert {row.origin for row in job.outstanding} == {origin}
    assert all(row.operations > 0 and row.bytes > 0 for row in job.outstanding)


def test_outstanding_operations_are_those_that_a_rank_has_not_queued(tmp_path):
    init = "n{0}:10{0}:10{0} [0] NCCL INFO comm 0x5{0} rank {0} nranks 2 cudaDev 0 busId 1000 commId 0xa1 - Init COMPLETE\n"
    call = "n{0}:10{0}:10{0} [0] NCCL INFO AllReduce: opCount 0 sendbuff 0x1 recvbuff 0x1 count {1} datatype 7 op 0 root 0 comm 0x5{0} [nranks=2] stream 0x2\n"
    timeout = "[rank0]:[E ProcessGroupNCCL.cpp:563] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3, OpType=ALLREDUCE, NumelIn=30, NumelOut=30, Timeout(ms)=600000) ran for 600010 milliseconds before timing out.\n"
    log = init.format(0) + init.format(1) + "".join(call.format(r, 10 * n) for n in (1, 2) for r in (0, 1))
    log += call.format(0, 30) + call.format(0, 40)
    (tmp_path / "job.log").write_text(log)
    assert breakdown_of(tmp_path).jobs[0].outstanding == []  # it may just be running
    (tmp_path / "job.log").write_text(log + timeout)
    (row,) = breakdown_of(tmp_path).jobs[0].outstanding
    assert (row.operations, row.bytes) == (2, 4 * 70)


def test_a_pipelines_bubble_is_its_waiting_in_handovers(tmp_path):
    def handover(rank, number, end, seconds):
        line = record(rank, number, end, seconds, op="Recv" if rank else "Send")
        perf = {key.replace("coll", "p2p"): value for key, value in line.pop("coll_perf").items()}
        return line | {"p2p_perf": perf | {"p2p_peer": 1 - rank}}

    # In each step of a second, the later stage waits 0.3 s for its first microbatch.
    waits = [(rank, n, n / 2, 0.01 + 0.3 * rank * (n % 2)) for rank in (0, 1) for n in range(1, 101)]
    (job,) = breakdown_of(write(tmp_path, [handover(*wait) for wait in waits])).jobs
    assert (job.bubble.least, job.bubble.most) == pytest.approx((0, 0.3), abs=0.01)
