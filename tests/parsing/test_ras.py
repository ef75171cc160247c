import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.events import GroupStatus
from fabricwatch.parsing.job.ras import RasText, parse_ras_json
from support.fake_ras import HASH, communicator, json_report, text_report

GROUP = hex(HASH)

BROKEN_JOB = """\
Communicators... (5.01s)
    0         2         2       7-8        16        32   RUNNING  INCOMPLETE,ERROR,MISMATCH
Errors
INCOMPLETE
  Missing communicator data from 1 job process
  Process 51 on node 192.0.2.2 managing GPUs 0,1
DEAD
  2 job processes are considered dead (unreachable via the RAS network)
  Process 52 on node 2001:db8::2 managing GPU 2
  [could not find information on 1 process]
#0-0 (00000000000000aa) INCOMPLETE
  Missing communicator data from 3 ranks
  Rank 8 -- GPU 0 managed by process 51 on node 192.0.2.2
  Rank 10 -- GPU 2 (NVML 6) managed by process 52 on node 2001:db8::2
  Rank 11 -- [process information not found]
#0-1 (00000000000000aa) ERROR
  Initialization error on 1 rank
  Rank 1 reported NCCL operation in progress -- GPU 1 managed by process 41 on node 192.0.2.1
  Asynchronous errors on 3 ranks
  2 ranks reported Remote process error
  Rank 2 -- GPU 2 managed by process 42 on node 192.0.2.1
  Rank 3 -- GPU 3 managed by process 43 on node 192.0.2.1
  Rank 4 reported System error -- GPU 4 managed by process 44 on node 192.0.2.1
Warnings
TIMEOUT
  Encountered 2 communication timeouts while gathering communicator data
#0-0 (00000000000000aa) MISMATCH
  Communicator ranks have different status
  2 ranks have status NOCOMM
  Rank 5 -- GPU 5 managed by process 45 on node 192.0.2.1
  Rank 7 has status ABORT -- GPU 7 managed by process 47 on node 192.0.2.1
"""


def from_json(document):
    return parse_ras_json(document, "ras.json", 4, 50.0)


def from_text(text):
    parser = RasText("ras.txt")
    results = [parser.parse(line, number) for number, line in enumerate(text.splitlines(), 1) if line]
    assert None not in results
    return [event for events in results for event in events if isinstance(event, GroupStatus)]


def test_json_gives_each_rank_its_counts():
    first, second = from_json(json_report(communicator([{"AllGather": 3, "AllReduce": 4}, 4])))

    assert (first.origin, first.group, first.rank, first.completed) == ("ras", GROUP, None, None)
    assert (first.host, first.pid, first.group_rank, first.nranks) == ("192.0.2.1", 7000, 0, 2)
    assert (first.enqueued, first.counts["AllGather"], second.enqueued) == (7, 3, 4)
    assert first.text.endswith("has launched 3 AllGather, 4 AllReduce")
    assert {(e.source, e.line, e.time) for e in (first, second)} == {("ras.json", 4, 50.0)}


def test_json_conditions():
    events = from_json(json_report(communicator([5, 5, "dead", "unresponsive", "left"], errors={0: 7, 1: 6})))
    assert [(e.group_rank, e.enqueued, e.condition) for e in events] == [
        (0, 5, None),
        (1, 5, "error"),
        (2, None, "dead"),
        (3, None, "unresponsive"),
    ]


def test_only_a_namesake_gets_its_secondary_hash():
    report = json_report(communicator([1]), communicator([2], secondary_hash="0x3:0x4"), communicator([3], 9))
    assert [e.group for e in from_json(report)] == [GROUP, f"{GROUP}:0x3:0x4", "0x9"]


@pytest.mark.parametrize("document", [None, [], {}, {"kind": "step"}, {"nccl_version": "2", "entries": []}])
def test_other_json_is_not_a_report(document):
    assert from_json(document) is None


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@given(VALUES)
def test_a_wrong_value_anywhere_is_at_worst_a_value_error(value):
    report = json_report(communicator([1, "dead"]))
    comm = report["communicators"][0]
    rank = comm["ranks"][0]
    for part in (report, comm, rank, rank["status"], rank["collective_counts"], comm["missing_ranks"][0]):
        for key, old in list(part.items()):
            part[key] = value
            with contextlib.suppress(ValueError):
                from_json(report)
            part[key] = old


@pytest.mark.parametrize("change", [{"hash": "xyz"}, {"ranks": {}}, {"size": -1}])
def test_a_malformed_report_is_refused(change):
    with pytest.raises(ValueError, match="malformed RAS report"):
        from_json(json_report(communicator([1]) | change))


@pytest.mark.parametrize(
    ("peer", "words", "pid"),
    [
        ({"host": "192.0.2.9", "pid": 77}, "Process 77 on node 192.0.2.9 managing GPU 1", 77),
        ({"addr": "192.0.2.9<4711>"}, "192.0.2.9<4711>", None),
    ],
)
def test_monitor_mode_reports_deaths_only(peer, words, pid):
    notice = {"group": "LIFECYCLE", "event": "PEER_DEAD", "peer": peer}
    events = from_json(notice) + from_text(f"[2026-05-11 09:30:00] PEER_DEAD: {words} ")

    assert [(e.group, e.host, e.pid, e.condition) for e in events] == [("", "192.0.2.9", pid, "dead")] * 2
    assert from_json(notice | {"event": "PEER_NEW"}) == []
    assert from_text(f"[2026-05-11 09:30:00] PEER_NEW: {words} ") == []


def test_text_gives_the_majority_and_each_listed_rank():
    report = text_report([9, 9, 8, 9, 0, 9, 8, 9])
    events = from_text(report)

    assert [(e.group_rank, e.host, e.pid, e.enqueued) for e in events] == [
        (None, None, None, 9),
        (None, None, None, 8),
        (2, "192.0.2.1", 7002, 8),
        (6, "192.0.2.1", 7006, 8),
        (4, "192.0.2.1", 7004, 0),
    ]
    for event in events:
        assert (event.group, event.nranks, event.counts) == (GROUP, 8, {"AllReduce": event.enqueued})
        assert event.text == report.splitlines()[event.line - 1].strip()


def test_text_with_one_total():
    assert from_text(text_report([3, 3, 2], op="collective"))[-1].counts == {"collective": 2}


def test_text_of_a_job_in_step_gives_nothing():
    assert from_text(text_report([3, 3, 3])) == []


def test_text_conditions():
    assert [(e.group, e.group_rank, e.pid, e.condition, e.enqueued) for e in from_text(BROKEN_JOB)] == [
        ("", None, 51, "unresponsive", None),
        ("", None, 52, "dead", None),
        ("0xaa", 8, 51, "unresponsive", None),
        ("0xaa", 10, 52, "dead", None),
        ("0xaa", 11, None, "unresponsive", None),
        ("0xaa:0-1", 2, 42, "error", None),
        ("0xaa:0-1", 3, 43, "error", None),
        ("0xaa:0-1", 4, 44, "error", None),
    ]


def test_one_report_does_not_colour_the_next():
    (*_, late) = from_text(BROKEN_JOB + text_report([3, 3, 2], 0xAA))
    assert (late.group, late.nranks, late.condition) == ("0xaa", 3, None)


def test_an_excerpt_is_enough():
    report = text_report([3, 3, 2])
    (_, late) = from_text(report[report.index("#0-0") :])
    assert (late.group, late.group_rank, late.nranks, late.enqueued) == (GROUP, 2, None, 2)


def test_foreign_lines_may_interleave():
    parser, events = RasText("job.log"), []
    for number, line in enumerate(text_report([3, 3, 2]).splitlines()):
        events += parser.parse(line, 2 * number) or []
        assert parser.parse("Rank 2 loaded its shard", 2 * number + 1) is None
    assert [e.enqueued for e in events] == [3, 2]


@pytest.mark.parametrize(
    "line", ["", "Errors", "======", "DEAD", "  4 ranks have launched up to operation 2"]
)
def test_common_words_count_only_inside_a_report(line):
    parser = RasText("job.log")
    assert parser.parse(line, 1) is None
    parser.parse("#0-0 (00000000000000aa) MISMATCH", 2)
    assert parser.parse(line, 5000) is None


def test_a_healthy_text_report_is_recognised_and_shows_no_incident(tmp_path):
    (tmp_path / "ras.txt").write_text(text_report([9, 9]))
    (analysis := Analysis(Config())).read([tmp_path], lambda events: None)
    assert (analysis.recognised, analysis.report().incidents) == (True, [])
