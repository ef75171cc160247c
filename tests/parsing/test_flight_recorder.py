import codecs
import contextlib
import json
import pickle

import pytest

from fabricwatch.events import Call
from fabricwatch.parsing.job import flight_recorder
from fabricwatch.parsing.job.flight_recorder import looks_like_dump, parse_dump
from support.fake_ras import communicator, json_report

START = 1_780_000_000


def entry(seq, op="nccl:all_reduce", done=True, group="0", **fields):
    return {
        "pg_id": int(group),
        "process_group": (group, "default_pg" if group == "0" else "tensor"),
        "collective_seq_id": seq,
        "p2p_seq_id": 0,
        "is_p2p": False,
        "profiling_name": op,
        "input_sizes": [[4, 8]],
        "input_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "time_created_ns": (START + seq) * 10**9,
    } | fields


def dump(*entries, first_record=100, groups=None, **fields):
    groups = groups or {"0": [0, 1, 2, 3], "5": [2, 3]}
    return {
        "version": "2.10",
        "pg_config": {
            name: {"name": name, "desc": "", "ranks": str(ranks)} for name, ranks in groups.items()
        },
        "pg_status": {str(e["pg_id"]): {} for e in entries},
        "entries": [{"record_id": number} | e for number, e in enumerate(entries, first_record)],
    } | fields


def parse(document, source="trace_3"):
    return {event.group: event for event in parse_dump(pickle.dumps(document, 2), source)}


def progress(event):
    return event.enqueued, event.completed, event.unfinished


@pytest.mark.parametrize(
    "encode",
    [
        lambda document: pickle.dumps(document, 2),
        lambda document: pickle.dumps(document, 5),
        lambda document: json.dumps(document, sort_keys=True).encode(),
        lambda document: codecs.BOM_UTF8 + json.dumps(document, indent=2).encode(),
    ],
)
def test_each_group_tells_how_far_the_rank_had_come(encode):
    frames = [
        {"name": "all_gather", "filename": "/lib/torch/distributed/c10d.py", "line": 9},
        {"name": "step", "filename": "/src/train.py", "line": 88},
    ]
    waiting = entry(8, "nccl:all_gather", False, "5", frames=frames)
    data = encode(dump(entry(7, group="5"), waiting, entry(9, done=False, group="5")))

    world, tensor = parse_dump(data, "run/trace_3")

    assert looks_like_dump(data[:4096])
    assert (tensor.origin, tensor.source, tensor.line, tensor.host) == ("dump", "run/trace_3", 0, None)
    assert (tensor.rank, tensor.group, tensor.group_rank, tensor.nranks) == (3, "5", 1, 2)
    assert progress(tensor) == (9, 7, 2)
    assert tensor.calls[:2] == [
        Call(7, "all_reduce", "32 Float", True),
        Call(8, "all_gather", "32 Float", False),
    ]
    assert (
        tensor.text == "group 5 (tensor): queued 9, finished 7, oldest unfinished all_gather at train.py:88"
    )
    assert (world.group_rank, world.nranks, progress(world)) == (3, 4, (None, None, 0))
    assert world.time == tensor.time == START + 9


def test_groups_of_other_ranks_are_left_out():
    assert list(parse(dump(entry(1)), "trace_0")) == ["0"]


@pytest.mark.parametrize(
    "document", [[], {"version": "2.1", "entries": []}, {"pg_config": {}, "pg_status": {}}]
)
def test_an_empty_dump_still_gives_an_event(document):
    (event,) = parse(document).values()
    assert (event.rank, event.group, event.time, progress(event)) == (3, "0", None, (None, None, 0))


@pytest.mark.parametrize(
    ("document", "enqueued"),
    [
        pytest.param(dump(entry(1), entry(2), first_record=0), 0, id="whole"),
        pytest.param(dump(entry(1), first_record=0, pg_status=None), 0, id="whole, no pg_status"),
        pytest.param(dump(), 0, id="nothing ever recorded"),
        pytest.param(dump(entry(1), first_record=1), None, id="wrapped"),
        pytest.param(dump(entry(40), first_record=0), None, id="reset"),
        pytest.param(dump(pg_status={"1": {}}), None, id="all filtered"),
        pytest.param(
            dump(entry(1, done=False), first_record=0, pg_status={"0": {}, "1": {}}), None, id="filtered"
        ),
        pytest.param(dump(entry(1, done=False), first_record=0, pg_status=None), None, id="perhaps filtered"),
    ],
)
def test_zero_needs_the_whole_history(document, enqueued):
    assert parse(document)["5"].enqueued == enqueued


def test_send_and_recv_count_only_as_unfinished():
    event = parse(dump(entry(4), entry(4, "nccl:recv 3<-2", False, is_p2p=True, p2p_seq_id=70)))["0"]
    assert (progress(event), len(event.calls)) == ((4, 4, 1), 1)
    assert event.text.endswith("oldest unfinished recv 3<-2")


@pytest.mark.parametrize(("done", "unfinished"), [(True, 0), (False, 3)])
def test_a_batch_of_sends_ends_with_its_closing_entry(done, unfinished):
    members = [entry(4, f"nccl:{op}", False, is_p2p=True, p2p_seq_id=1) for op in ("send 3->2", "recv 3<-2")]
    event = parse(dump(entry(4), *members, entry(4, "nccl:coalesced", done, p2p_seq_id=1)))["0"]
    assert progress(event) == (4, 4, unfinished)
    assert [call.op for call in event.calls] == ["all_reduce"]


def test_a_batch_of_collectives_is_one_call():
    event = parse(dump(entry(4, done=False), entry(4, done=False), entry(4, "nccl:coalesced")))["0"]
    assert (event.calls, event.unfinished) == ([Call(4, "coalesced", "", True)], 0)


@pytest.mark.parametrize(("backend", "expected"), [("gloo", (4, 4, 0)), ("nccl", (4, 3, 1))])
def test_retirement_means_finished_only_where_there_is_no_state(backend, expected):
    assert progress(parse(dump(entry(4, f"{backend}:all_reduce", False, retired=True)))["0"]) == expected


def test_the_nameless_group_of_gloo_fits_a_lone_group_only():
    config = {"": [0, 1, 2, 3]}
    assert [(e.group, e.nranks) for e in parse(dump(entry(1), groups=config)).values()] == [("0", 4)]
    assert [e.nranks for e in parse(dump(entry(1), entry(1, group="5"), groups=config)).values()] == [
        None
    ] * 2
    assert parse(dump(entry(1), groups={"": [2, 3]}))["0"].nranks is None


def test_a_group_made_again_starts_again():
    assert progress(parse(dump(entry(50), entry(1, pg_id=1)))["0"]) == (1, 1, 0)


def test_calls_are_kept_around_the_point_of_the_stall():
    event = parse(dump(*(entry(seq, done=seq <= 100) for seq in range(1, 201))))["0"]
    assert [call.seq for call in event.calls] == list(range(85, 165))
    assert progress(event) == (200, 100, 100)


@pytest.mark.parametrize(
    ("op", "shapes", "size"),
    [
        ("_all_gather_base", [[2, 1, 16]], "32 Float"),
        ("_reduce_scatter_base", [[32]], "32 Float"),
        ("broadcast", [[]], "1 Float"),
        ("reduce_scatter", [[2], [2]], "2+2 Float"),
        ("reduce_scatter", [[2]] * 64, ""),
        *((op, [[32]], "") for op in ("all_to_all", "gather", "scatter", "allreduce_coalesced", "barrier")),
    ],
)
def test_sizes_are_given_only_where_ranks_must_agree(op, shapes, size):
    assert parse(dump(entry(1, f"nccl:{op}", input_sizes=shapes)))["0"].calls[0].size == size


def test_the_layout_of_torch_2_2():
    old = {"profiling_name": "nccl:all_reduce", "input_sizes": [[6]], "time_created_us": START * 10**6}
    events = parse(
        [
            old | {"pg_id": 0, "seq_id": 11, "state": "completed"},
            old | {"pg_id": 2, "seq_id": 5, "state": "started"},
        ]
    )
    assert {name: progress(e) for name, e in events.items()} == {"0": (11, 11, 0), "2@rank3": (5, 4, 1)}
    assert (events["0"].time, events["0"].calls[0].size) == (START, "6")


@pytest.mark.parametrize(
    "source",
    [
        "job7/nccl_trace_rank_12",
        "_dump_12",
        "trace.12",
        "trace012.pkl.gz",
        "rank_12_step_400.json",
        "rank12-local_rank_4.pickle",
        "job7/12/dump.json",
        "rank-12/dump_1780000000.pkl",
    ],
)
def test_the_rank_comes_from_the_path(source):
    assert parse([], source)["0"].rank == 12


@pytest.mark.parametrize("source", ["dump.pkl", "job7/dump.json", "dump.bz2", "-"])
def test_a_path_without_a_rank_is_refused(source):
    with pytest.raises(ValueError, match="does not hold its rank"):
        parse([], source)


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (pickle.dumps({"version": "2.4", "entries": []}), True),
        (pickle.dumps({"model": [0.5] * 9}), False),
        (b'{"nccl_comm_state": {"' + b"a" * 4000, True),
        (b'{"version": "2.4", "entries": []}\n', True),
        (b'{"host": "n1", "entries": [{"profiling_name": "', True),
        (b"", False),
        (b"\x80\x06", False),
        (json.dumps(json_report(communicator([1]))).encode(), False),
        (b'{"header": {"rank": 0}, "coll_perf": {}}', False),
        (b'{"version": "1", "entries": [{"url": "x"}]}', False),
        (b'{"kind": "fault", "text": "\\"pg_config\\": {}"}', False),
        (b'{"version": 1, "process_group": "a"}\n{"version": 1}\n', False),
    ],
    ids=range(12),
)
def test_recognition(head, expected):
    assert looks_like_dump(head) is expected


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pickle.dumps(dump(entry(1)))[:-20], "cut short"),
        (json.dumps(dump(entry(1))).encode()[:-20], "cut short"),
        (pickle.dumps(ValueError()), "names a class"),
        (pickle.dumps({"weights": [1.0]}), "not a Flight Recorder dump"),
        (pickle.dumps([entry(1)] * 2), "repeats a record"),
        (pickle.dumps(dump(groups={str(n): [0] for n in range(5000)})), "more than 4096 groups"),
        (b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".", "not a Flight Recorder dump"),
        (b"[" * 100_000, "limit of 100 levels"),
        (b"hello", "neither a pickle nor valid JSON"),
    ],
    ids=range(9),
)
def test_a_bad_dump_is_refused_in_one_line(data, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        parse_dump(data, "trace_3")
    assert "\n" not in str(caught.value)


def test_the_size_limit(monkeypatch):
    monkeypatch.setattr(flight_recorder, "MAX_DUMP_BYTES", 10)
    with pytest.raises(ValueError, match="larger than"):
        parse(dump())


def test_a_wrong_value_anywhere_is_at_worst_a_value_error():
    loop, doubled = [], []
    loop.append(loop)
    for _ in range(100):
        doubled = [doubled, doubled]
    wrong = [
        None,
        True,
        -1,
        2**64,
        0.5,
        "",
        "[x",
        "a" * 5000,
        [],
        [None],
        [[-1]],
        {},
        {1: 2},
        (1, 2),
        loop,
        doubled,
    ]
    frame = {"filename": "a.py", "line": 1}
    document = dump(entry(1, done=False, frames=[frame], seq_id=1, time_created_us=1))
    for part in (document, document["entries"][0], frame, document["pg_config"], document["pg_config"]["0"]):
        for key, old in list(part.items()):
            for part[key] in wrong:
                with contextlib.suppress(ValueError):
                    parse(document)
            part[key] = old
