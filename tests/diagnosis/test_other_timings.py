"""Traces, dumps and DeepSpeed's logger feed the same rules and breakdown as Inspector."""

import json

import pytest

from fabricwatch.breakdown.ledger import Ledger
from fabricwatch.breakdown.summary import summarise
from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from support.logs import analyse, command
from support.scenes import T0, Job, fired, only, stamp, steps, time_passes, timeout, verdict
from tests.parsing.traces import calls, job_traces


def slow_rank(rank, step):
    return 0.3 * (rank == 2)


def dumps(count, late=lambda rank, step: 0, missing=None, **options):
    """Each step has a broadcast, and then an AllReduce. Ranks' rings begin at different calls."""
    entries = {rank: [] for rank in range(4)}

    def entry(seq, op, start, seconds):
        return {
            "process_group": ["0", "default_pg"], "collective_seq_id": seq, "profiling_name": f"nccl:{op}",
            "input_sizes": [[1024, 512]], "input_dtypes": ["Float"], "time_created_ns": round((T0 + start) * 1e9),
        } | ({"state": "completed", "duration_ms": 1000 * seconds} if seconds else {"state": "scheduled"})  # fmt: skip

    for step, (start, end, arrivals) in enumerate(calls(count, late, **options)):
        for rank, arrival in enumerate(arrivals):
            entries[rank] += [entry(2 * step + 1, "broadcast", start, 0.001)]
            entries[rank] += [entry(2 * step + 2, "all_reduce", arrival, end - arrival)]
    for rank in set(range(4)) - {missing} if missing is not None else ():
        entries[rank].append(entry(2 * count + 1, "broadcast", end, None))
    groups = {"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1, 2, 3]"}}
    return {
        f"traces/rank_{rank}.json": [
            json.dumps({"version": "2.10", "pg_config": groups, "entries": own[rank:]})
        ]
        for rank, own in entries.items()
    }


def breakdown(folder):
    analysis = Analysis(Config(timezone="UTC"), split=False)
    ledger = Ledger(analysis.engine.state)
    analysis.read([folder], ledger.add)
    return summarise(ledger).jobs


@pytest.mark.parametrize("files", [job_traces, dumps])
def test_many_steps_prove_a_straggler_and_the_logs_give_its_host(tmp_path, files):
    report = verdict(tmp_path, files(50, slow_rank), Job(2).files)
    incident = only(report)
    assert (incident.cause, str(incident.culprit), len(report.jobs)) == (
        "compute_straggler",
        "rank 2 on n1",
        1,
    )
    assert incident.harm.step_share == pytest.approx(0.3 / 1.15, abs=0.05)
    assert [alert.labels["host"] for alert in fired(report, "NodeLatencyVariance")] == ["n1"]


@pytest.mark.parametrize("files", [job_traces, dumps])
def test_slower_transfers_are_seen(tmp_path, files):
    report = verdict(tmp_path, files(70, transfer=lambda step: 0.05 if step < 35 else 0.4))
    assert (only(report).cause, bool(only(report).culprit)) == ("network_congestion", False)
    assert fired(report, "CollectiveLatencyHigh")


@pytest.mark.parametrize("files", [job_traces, dumps])
def test_a_few_steps_give_a_breakdown_and_a_lead_and_accuse_nobody(tmp_path, files):
    report = verdict(tmp_path, files(7, slow_rank))
    assert not report.incidents
    (job,) = breakdown(tmp_path)
    assert [lead.rank for lead in job.leads] == [lead.rank for lead in report.jobs[0].laggards] == [2]
    assert (job.ranks_timed, job.operations[0].op, job.communication.estimated) == (4, "AllReduce", False)
    assert job.communication.waiting_share > 0.7


def test_lateness_that_rotates_is_no_lead(tmp_path):
    assert not verdict(tmp_path, job_traces(9)).jobs[0].laggards


def test_the_end_of_a_trace_is_no_stall(tmp_path):
    report = verdict(tmp_path, job_traces(30), counters=time_passes(900))
    assert (report.incidents, report.alerts) == ([], [])


def test_two_jobs_traces_stay_apart(tmp_path):
    runs = [{f"{run}/{name}": lines for name, lines in job_traces(7, late).items()} for run, late in (("a", slow_rank), ("b", lambda *_: 0))]  # fmt: skip
    report = verdict(tmp_path, *runs)
    assert sorted((job.ranks_seen, len(job.laggards)) for job in report.jobs) == [(4, 0), (4, 1)]


def test_durations_in_dumps_leave_a_hangs_verdict_as_it_is(tmp_path):
    log = [*steps(30, 0.85), *(timeout(rank, 61, "BROADCAST") for rank in (0, 1, 3))]
    report = verdict(tmp_path, dumps(30, missing=2), Job(2).files, {"job.log": log})
    assert (only(report).cause, str(only(report).culprit), len(report.jobs)) == (
        "rank_missing",
        "rank 2 on n1",
        1,
    )


def logged(second, op, milliseconds):
    return (
        f"{stamp(second)} [INFO] [logging.py:75:log_dist] [Rank 0] rank=0 | comm op: {op} | time (ms): "
        f"{milliseconds:.2f} | msg size: 14.0 MB | algbw (Gbps): 92986.1 | busbw (Gbps): 92986.1"
    )


def test_deepspeeds_logger_gives_a_breakdown_and_slow_calls_and_names_nobody(tmp_path):
    lines = [logged(n, "all_reduce | [Caller Func: step]", 50 if n < 40 else 400) for n in range(80)]
    report = verdict(tmp_path, job=lines)
    assert fired(report, "CollectiveLatencyHigh")
    assert (only(report).reason, bool(only(report).culprit)) == ("slow_transfers", False)
    assert " of 0" not in only(report).summary + fired(report, "CollectiveLatencyHigh")[0].summary
    ((operation,),) = (job.operations for job in breakdown(tmp_path))
    assert (operation.op, operation.calls, operation.bytes) == ("AllReduce", 80, 80 * 14 << 20)
    assert operation.seconds == pytest.approx(18)


def test_deepspeeds_calls_are_progress_within_a_long_step(tmp_path):
    lines = [*steps(12), *(logged(13 + n, "all_gather", 2) for n in range(100))]
    assert not fired(verdict(tmp_path, job=lines), "SilentStall")


def test_a_traces_events_read_back_give_the_same_verdict(tmp_path):
    report = verdict(tmp_path / "job", job_traces(50, slow_rank))
    (tmp_path / "events.jsonl").write_bytes(command("parse", tmp_path / "job").stdout)
    assert only(analyse(tmp_path / "events.jsonl")[1]).culprit == only(report).culprit
