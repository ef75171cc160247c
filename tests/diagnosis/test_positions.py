"""The wait graph, whatever the source of the positions."""

import json

import pytest

from fabricwatch.metrics.call_signatures import pack_order, unpack_order
from support.fake_ras import communicator, json_report
from support.scenes import Job, event, only, time_passes, verdict


def stalled(tmp_path, job):
    return only(verdict(tmp_path, job.files, clock=time_passes(100)))


def pipeline_hang(start=0):
    """Rank 1 stops. Rank 0 waits for it, and has queued a Send behind that. Rank 2 waits for that Send."""
    job = Job(2, start=start).run(20, start=start + 1)
    job.call(0, "tp", start + 21)
    job.call(0, "dp", start + 21.1, "Send", root=1)
    job.call(2, "dp", start + 21.1, "Recv", root=0)
    job.call(3, "tp", start + 21.2)
    return job


def test_a_send_queued_behind_a_stuck_call_has_not_been_made(tmp_path):
    assert stalled(tmp_path, pipeline_hang()).culprit.ranks == [1]


def test_a_send_queued_before_a_stuck_call_has_been_made(tmp_path):
    job = Job(2).run(20)
    job.call(0, "dp", 21, "Send", root=1)
    job.call(0, "tp", 21.1)
    job.call(2, "dp", 21.1, "Recv", root=0)
    job.call(3, "tp", 21.2)
    assert stalled(tmp_path, job).culprit.ranks == [1, 2]


def test_the_order_of_calls_survives_packing():
    ages = (0, 3, 38, 39, 77)
    assert sum((unpack_order(*word) for word in sorted(pack_order((*ages, 500)).items())), ()) == ages


def test_one_rank_ahead_does_not_prove_that_the_majority_is_missing(tmp_path):
    job = Job(4, 1).run(20)
    job.call(0, "dp", 21)
    incident = stalled(tmp_path, job)
    assert (incident.cause, incident.culprit.ranks, incident.leads[0].ranks) == ("unknown", [], [0])


def test_a_rank_whose_last_call_its_peers_went_past_is_not_waiting_for_an_absent_host(tmp_path):
    job = Job(2, 3).run(20)
    for rank in range(3):
        for call in range(1 if rank == 1 else 3):
            job.call(rank, "tp", 21 + call / 10)
    job.files = {name: lines for name, lines in job.files.items() if name[5] in "012"}
    incident = stalled(tmp_path, job)
    assert (incident.culprit.ranks, incident.confidence) == ([1], "likely")


def reports(*ranks):
    report = json.dumps(json_report(communicator([9] * 4)) | {"timestamp": "2026-05-28 20:30:00"})
    document = json.loads(report)
    for rank, counts in ranks:
        document["communicators"][0]["ranks"][rank]["collective_counts"] |= counts
    text = json.dumps(document, indent=2)
    return {"first": [text], "second": [text.replace(":30:", ":31:")]}


def test_a_rank_that_alone_launched_another_operation_is_a_mismatch_though_it_is_ahead(tmp_path):
    incident = only(verdict(tmp_path, reports((2, {"Reduce": 1}))))
    assert (incident.cause, incident.culprit.ranks) == ("collective_mismatch", [2])


def test_a_rank_that_does_not_answer_two_reports_has_stopped_the_job(tmp_path):
    text = json.dumps(json_report(communicator([9, "unresponsive", 9])), indent=2)
    incident = only(verdict(tmp_path, first=[text], second=[text.replace(":30:", ":31:")]))
    assert (incident.reason, incident.culprit.ranks) == ("rank_unresponsive", [1])


def status(origin, rank, enqueued, **more):
    fields = {"group": "", "group_rank": None, "enqueued": enqueued, "completed": None, "text": "here"} | more
    return event("group_status", origin=origin, rank=rank, pid=100 + rank, **fields)


@pytest.mark.parametrize(("dumps", "culprits"), [(1, []), (2, [[2]])])
def test_stacks_name_the_rank_outside_the_collective_once_they_repeat(tmp_path, dumps, culprits):
    stacks = [status("stack", rank, None, unfinished=int(rank != 2)) for rank in range(4)]
    assert [i.culprit.ranks for i in verdict(tmp_path, stacks=stacks * dumps).incidents] == culprits
