"""py-spy's dumps say where each process stands. The layouts are those of py-spy 0.4."""

import json

import pytest

from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Parser, Tally
from support.logs import OOM, T, only, read, tables

MAIN = [("main", "train.py", 88), ("<module>", "train.py", 120)]
ALL_REDUCE = [
    ("all_reduce", "torch/distributed/distributed_c10d.py", 3252),
    ("_exception_logger.<locals>.wrapper", "torch/distributed/c10d_logger.py", 83),
]
SLEEP = [("clock_nanosleep", "libc.so.6", 0), ("wait", "threading.py", 331), ("load", "data.py", 12)]
SYNC = [("0x7fa35eca3f16", "libcuda.so.1", 0), ("cudaStreamSynchronize", "libcudart.so.12", 0)]
BACKWARD = [("_engine_run_backward", "torch/autograd/graph.py", 825)]
WAITING = "train.py:88 in main, waiting in all_reduce"


def as_text(threads, pid=4120, command="python train.py"):
    lines = [f"Process {pid}: {command}", "Python v3.11.7 (/usr/bin/python3.11)", ""]
    for number, (name, frames) in enumerate(threads.items()):
        lines.append(f'Thread {pid + 1 + number} (idle): "{name}"')
        lines += [f"    {function} ({path}{f':{line}' * bool(line)})" for function, path, line in frames]
    return lines


def as_json(threads, pid=4120):
    def frame(function, path, line):
        return {"name": function, "filename": f"/srv/{path}", "short_filename": path, "line": line}

    document = [
        {"pid": pid, "thread_name": name, "owns_gil": False, "frames": [frame(*each) for each in frames]}
        for name, frames in threads.items()
    ]
    return json.dumps(document, indent=2).split("\n")


@pytest.mark.parametrize("form", [as_text, as_json])
@pytest.mark.parametrize(
    ("threads", "text"),
    [
        ({"MainThread": ALL_REDUCE + MAIN, "Thread-1": SLEEP}, WAITING),
        ({"Thread-1": SLEEP, "MainThread": [("c10d::Work::wait", "libtorch_cpu.so", 0), *ALL_REDUCE, *MAIN]}, WAITING),
        ({"MainThread": SYNC + MAIN}, "train.py:88 in main, waiting in cudaStreamSynchronize"),
        ({"MainThread": BACKWARD + MAIN, "Dummy-1": ALL_REDUCE, "a": SLEEP, "b": SLEEP}, WAITING),
        ({"MainThread": SLEEP + MAIN, "Thread-1": ALL_REDUCE}, "data.py:12 in load"),
        ({"MainThread": [("get_rank", "torch/distributed/distributed_c10d.py", 9), *MAIN]}, "train.py:88 in main"),
    ],
)  # fmt: skip
def test_where_a_process_stands(form, threads, text):
    status = only(*form(threads))
    assert (status.origin, status.pid, status.group, status.enqueued) == ("stack", 4120, "", None)
    assert (status.text, status.unfinished) == (text, int("waiting" in text))


def test_dumps_of_several_hosts_may_interleave():
    dumps = as_text({"MainThread": ALL_REDUCE + MAIN}), as_text({"MainThread": SLEEP[1:] + MAIN})
    lines = [f"10.0.0.{host}: {line}" for pair in zip(*dumps, strict=True) for host, line in enumerate(pair)]
    assert [(status.host, status.unfinished) for status in read(*lines)] == [("10.0.0.0", 1), ("10.0.0.1", 0)]


@pytest.mark.parametrize(
    ("command", "source", "rank"),
    [
        ("python train.py --rank=5", "stacks.txt", 5),
        ("python train.py --local_rank=5 --node_rank 1", "rank3/stacks.txt", None),
        ("VLLM::Worker_TP2", "stacks.txt", 2),
        ("python train.py", "job/stack_rank_7.txt", 7),
    ],
)
def test_the_rank_is_in_the_command_or_the_files_name(command, source, rank):
    data = "\n".join(as_text({"MainThread": MAIN}, command=command)).encode()
    (status,) = Parser(tables(), Calendar(None, T), source, Tally()).feed(data, final=True)
    assert status.rank == rank


@pytest.mark.parametrize(
    "path", ["torch/distributed/elastic/agent/server/api.py", "torch/utils/data/_utils/worker.py"]
)
def test_launchers_and_loaders_are_no_ranks(path):
    lines = as_text({"MainThread": [("run", path, 5), *MAIN]}) + as_text({"MainThread": MAIN}, pid=7)
    assert only(*lines).pid == 7


def test_local_variables_are_not_read_and_the_next_line_is():
    lines = [*as_text({"MainThread": MAIN[:1]}), "        Locals:", f"            last: {OOM} (a.py:1)", OOM]
    assert [(type(event).__name__, event.line) for event in read(*lines)] == [
        ("GroupStatus", 1),
        ("Fault", 8),
    ]


def test_damaged_json_is_a_bad_line():
    tally = Tally()
    assert not read('[{"pid": "x", "owns_gil": false, "frames": []}]', tally=tally)
    assert "py-spy dump" in tally.first_bad
