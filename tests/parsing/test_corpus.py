"""Real logs, where they are at hand."""

import csv
from collections import Counter
from operator import attrgetter

import pytest

from fabricwatch import events as e
from support.logs import ROOT, analyse, parser

CORPUS = ROOT.parent / "shared/corpus/jobs"
pytestmark = pytest.mark.skipif(not CORPUS.is_dir(), reason="needs ../shared/corpus")


def events_of(name):
    return parser().feed((CORPUS / name).read_bytes(), final=True)


def test_no_torn_log_has_a_host_too_many():
    with (CORPUS / "expected.tsv").open() as file:
        torn = [row for row in csv.DictReader(file, delimiter="\t") if row["hosts_raw"] != row["hosts"]]
    found = {row["file"]: len({event.host for event in events_of(row["file"])} - {None}) for row in torn}
    assert found == {row["file"]: int(row["hosts"]) for row in torn}


def test_a_threads_traceback_under_srun_has_its_rank():
    faults = [event for event in events_of("failures/watchdog-rank7-oom.log") if isinstance(event, e.Fault)]
    assert (faults[0].details["type"], faults[0].rank) == ("OutOfMemoryError", 7)


@pytest.mark.parametrize("name", ["kineto-1-rank-with-groups", "kineto-dlrm-8-ranks"])
def test_profiler_traces_give_the_expected_figures(name):
    with (CORPUS.parent / "profiler/expected.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["set"] == name]
    events, report = analyse(CORPUS.parent / "profiler" / name)
    timings, calls = [event for event in events if isinstance(event, e.Timing)], {}
    for timing in timings:
        calls.setdefault((timing.comm_id, timing.seq), []).append(timing)
    shortest = Counter(min(call, key=attrgetter("duration")).rank for call in calls.values() if call[1:])
    (job,) = report.jobs
    for row in rows:
        own = [timing.duration for timing in timings if timing.rank == int(row["rank"])]
        assert (job.ranks_expected, len(own)) == (int(row["world_size"]), int(row["nccl_kernels"]))
        assert sum(own) * 1e6 == pytest.approx(float(row["nccl_total_us"]), abs=0.05)
        assert shortest[int(row["rank"])] == int(row["times_shortest"] or 0)
        assert [str(lead.rank) for lead in job.laggards] == row["last_most_often"].split()
    assert (job.ranks_seen, report.incidents) == (len(rows), [])


def test_only_the_training_log_whose_steps_grow_has_a_slowdown():
    incidents = {path.name: analyse(path)[1].incidents for path in (CORPUS / "training").iterdir()}
    found = {name: [incident.summary for incident in own] for name, own in incidents.items() if own}
    assert found == {
        "neox-70m-3072-steps.log": ["since step 602, steps take 0.758 s, 1.27 times the usual 0.596 s"]
    }
