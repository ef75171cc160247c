"""An error is read as one thing, whatever stands before its lines and whoever else is writing."""

import pytest

from fabricwatch.events import Fault, JobEnd, Step, Timeout
from support.logs import OOM, WATCHDOG, info, only, parser, read, tables

HEADER = "Traceback (most recent call last):"
ENTRY = ['  File "/srv/fit.py", line 90, in <module>', "    main()"]
INNER = ['  File "/srv/data.py", line 12, in load', "    return shards[name]"]
LIBRARY = ['  File "/opt/venv/lib/python3.12/site-packages/torch/nn.py", line 5, in call', "    return f()"]
CHAIN = ["", "During handling of the above exception, another exception occurred:", ""]
NCCL = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:230, unhandled cuda error"
FRAME = "/srv/data.py:12 in load"


def trace(exception="KeyError: 'val'", frames=(*ENTRY, *INNER, *LIBRARY), prefix=""):
    return [prefix + line for line in (HEADER, *frames, exception)]


def faults(*lines):
    return [event for event in read(*lines) if isinstance(event, Fault)]


def said(*lines, fields=("type", "uncaught", "replaces")):
    return [tuple((fault.details or {}).get(name) for name in fields) for fault in faults(*lines)]


@pytest.mark.parametrize(
    ("prefix", "rank", "host", "pid"),
    [
        ("", None, None, None),
        ("12: ", None, None, None),
        ("[rank3]: ", 3, None, None),
        ("[rank1]:", 1, None, None),
        ("[default1]:[rank9]: ", 9, None, None),
        ("[1,4]<stderr>:", None, None, None),
        ("192.0.2.7: ", None, "192.0.2.7", None),
        ("gpu-a07: ", None, "gpu-a07", None),
        ("(Worker pid=512) ", None, None, 512),
        ("[2026-03-02T14:07:11.000000+0000] [rank5]: ", 5, None, None),
        ("2026-03-02 14:07:11,250 ", None, None, None),
        ("fit/0 [default2]:[rank2]: ", 2, None, None),
        ("(Worker_TP1 pid=77) ERROR 03-02 14:07:11 [executor.py:588] ", 1, None, 77),
        ("(VllmWorker rank=2 pid=78) ERROR 03-02 14:07:11 [executor.py:588] ", 2, None, 78),
        ("[2026-03-02 14:07:11 TP2] ", 2, None, None),
        ("[2026-03-02 14:07:11 DP1 TP2] ", None, None, None),
    ],
)
def test_a_traceback_is_one_fault_under_any_prefix(prefix, rank, host, pid):
    fault = only(*trace(prefix=prefix))
    assert (fault.name, fault.line, fault.rank, fault.host, fault.pid) == ("exception", 8, rank, host, pid)
    expected = {
        "type": "KeyError",
        "message": "'val'",
        "frame": FRAME,
        "traceback": "true",
        "uncaught": "true",
    }
    assert fault.details == expected


@pytest.mark.parametrize("label", ["[rank{}]: ", "[2026-03-02 14:07:1{second} TP{}] ", "{}: [rank{}]: "])
def test_interleaved_ranks_keep_their_own_frames(label):
    first, second = trace(), trace("ValueError: bad", [*ENTRY, *LIBRARY, *LIBRARY])
    lines = [
        label.format(rank, rank, second=number) + line
        for number, pair in enumerate(zip(first, second, strict=True))
        for rank, line in enumerate(pair)
    ]
    found = [(f.rank, f.details["type"], f.details["frame"]) for f in faults(*lines)]
    assert found == [(0, "KeyError", FRAME), (1, "ValueError", "/srv/fit.py:90 in <module>")]


def test_interleaved_ranks_without_labels_each_give_a_fault():
    lines = [line for line in trace() for _ in range(3)]
    assert said(*lines) == [("KeyError", "true", None)] * 3


@pytest.mark.parametrize(
    ("line", "name"),
    [("socket.timeout: no answer", "timeout"), ("data.BadShard: 7 rows", "BadShard"), ("Boom", "Boom")],
)
def test_any_class_ends_a_traceback_and_other_writers_do_not(line, name):
    lines = trace(line)
    assert said(*lines[:-1], "INFO: still here", "Epoch: 3", "wandb: syncing", line) == [(name, "true", None)]
    assert not read(line)


@pytest.mark.parametrize(
    ("before", "frames", "uncaught"),
    [
        ("", INNER, None),
        ("Exception ignored in: <function Loader.__del__ at 0x7f>", ENTRY, None),
        ("Exception in thread Thread-2:", ENTRY, None),
        ("--- Logging error ---", ENTRY, None),
        ("", ['  File "/opt/lib/python3.12/site-packages/x/__init__.py", line 3, in <module>'], None),
        ("Process SpawnProcess-2:", INNER, "true"),
        ("Error executing job with overrides: ['lr=3']", INNER, "true"),
        ("-- Process 1 terminated with the following error:", INNER, "true"),
        ("", ['  File "<frozen runpy>", line 198, in _run_module_as_main', *INNER], "true"),
    ],
)
def test_whether_the_process_died_of_it(before, frames, uncaught):
    assert said(before, *trace(frames=frames))[-1] == ("KeyError", uncaught, None)


def test_what_was_announced_holds_for_one_traceback():
    lines = ["Exception in thread Thread-2:", *trace(frames=INNER), *trace(), *trace(frames=INNER)]
    assert [row[1] for row in said(*lines)] == [None, "true", None]


def test_each_link_of_a_chain_replaces_the_one_before():
    lines = [*trace(frames=INNER), *CHAIN, *trace("ValueError: no such split")]
    assert said(*lines) == [("KeyError", None, None), ("ValueError", "true", "4")]


@pytest.mark.parametrize(
    ("outer", "header"),
    [
        ("RuntimeError: Caught KeyError in DataLoader worker process 0.", ["Original " + HEADER]),
        ("ray.exceptions.RayTaskError(KeyError): ray::Actor.fit() (pid=70, ip=192.0.2.9, repr=<A>)", []),
    ],
)
def test_an_error_passed_on_from_another_process_is_the_inner_one(outer, header):
    last = faults(*trace(outer, ENTRY), *header, *INNER, "KeyError: 'val'")[-1]
    assert [last.details[name] for name in ("type", "frame", "uncaught")] == ["KeyError", FRAME, "true"]
    assert (last.host, last.pid) == ((None, None) if header else ("192.0.2.9", 70))


def test_nccls_last_error_explains_its_exception():
    lines = [*trace(NCCL), "ncclUnhandledCudaError: Call to CUDA function failed.", "Last error:"]
    first, last = faults(*(f"[rank2]: {line}" for line in [*lines, "Failed to CUDA calloc async 608 bytes"]))
    assert (last.rank, last.details["uncaught"], last.details["frame"]) == (2, "true", FRAME)
    assert last.details["replaces"] == str(first.line)
    assert last.name != first.name
    assert last.details["message"] == "Failed to CUDA calloc async 608 bytes"


def test_a_heading_gives_way_to_the_line_after_it():
    lines = [
        *trace("RuntimeError: Error(s) in loading state_dict:"),
        "\tsize mismatch for head",
        "\tand more",
    ]
    assert said(*lines, fields=("message", "replaces"))[1:] == [("size mismatch for head", "8")]


def test_a_later_line_of_another_writer_inherits_nothing():
    lines = [*trace(), "srun: error: gpu-a01: task 3: Killed"]
    assert [row[1:] for row in said(*lines)] == [("true", None), (None, None)]


def test_a_message_is_cut_and_a_known_one_has_its_type():
    ((name, message),) = said(*trace(OOM + " x" * 400), fields=("type", "message"))
    assert (name, len(message)) == ("OutOfMemoryError", 300)


def test_source_lines_match_no_row_but_other_ranks_steps_do():
    frames = [
        ENTRY[0],
        '    fail("CUDA error: x")',
        INNER[0],
        "    save('saving checkpoint')",
        "step 7 | loss 2.5",
    ]
    assert [type(event) for event in read(*trace(frames=frames))] == [Step, Fault]


def test_launchers_wrappers_and_interrupts_are_no_faults():
    assert not read(*trace("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "))
    assert isinstance(only(*trace("KeyboardInterrupt")), JobEnd)


def test_harmless_words_do_not_excuse_a_death():
    assert said(*trace("OSError: upload failed, retrying did not help")) == [("OSError", "true", None)]


def test_richs_box():
    box = [
        "╭──── Traceback (most recent call last) ────╮",
        "│ /srv/fit.py:90 in <module>   │",
        "│ ❱ 90 │ main() │",
    ]
    assert (
        only(*box, "│ /srv/data.py:12 in load │", "╰────╯", "KeyError: 'val'").details
        == only(*trace()).details
    )


def test_an_abort_is_uncaught_unless_it_is_the_watchdogs():
    terminate = "terminate called after throwing an instance of 'std::length_error'"
    fault = only(terminate, "  what():  vector too long")
    assert fault.details == {"type": "length_error", "message": "vector too long", "uncaught": "true"}
    assert isinstance(only(terminate, f"  what():  [Rank 1] {WATCHDOG}"), Timeout)


def test_unlabelled_lines_continue_a_ranks_cpp_message():
    first = "[rank6]:[E302 14:07:11.1 ProcessGroupNCCL.cpp:9] watchdog thread terminated with exception: NCCL error"
    last = faults(first, "ncclInternalError: Internal check failed.", "Last error:", "Something new")[-1]
    assert (last.rank, last.details["message"], last.details["replaces"]) == (6, "Something new", "1")


def test_faulthandler_gives_the_crashed_threads_frame():
    other = ["Thread 0x01 (most recent call first):", '  File "/srv/log.py", line 3 in flush', ""]
    crashed = ["Current thread 0x02 (most recent call first):", LIBRARY[0].replace(", in", " in")]
    frames = [line.replace(", in", " in") for line in (INNER[0], ENTRY[0])]
    lines = ["Fatal Python error: Segmentation fault", "", *other, *crashed, *frames]
    found = said(*lines, fields=("frame", "uncaught", "replaces"))
    assert found == [(None, "true", None), (FRAME, "true", "1")]
    assert not read("Fatal Python error: Aborted", *lines[1:])


@pytest.mark.parametrize(
    "line",
    [
        f'sample completion: "If it\'s {OOM}, use less"',
        f"{{'prompt': 'Why?', 'answer': 'It said {OOM}'}}",
        f'{{"id": 3, "text": "{HEADER}\\n  File \\"a.py\\", line 1\\n{OOM}"}}',
        f"Generated: ['{OOM}']",
    ],
)
def test_a_quoted_message_is_no_fault(line):
    assert not read(line)


@pytest.mark.parametrize(
    "line",
    [f'{{"level": "error", "message": "{OOM}"}}', f"job 'a' failed: {OOM}", f"gave up: Failure('{OOM}')"],
)
def test_quotation_marks_near_a_real_error_do_not_hide_it(line):
    assert only(line).name == "gpu_out_of_memory"


def test_a_logged_exception_is_a_fault_that_the_process_may_survive():
    fault = only("2026-03-02 14:07:11 ERROR [rank 4] upload: PermissionError: no access")
    assert (fault.rank, fault.details) == (4, {"type": "PermissionError", "message": "no access"})


def test_the_rank_and_host_that_a_message_names():
    fault = only("RuntimeError: Rank 2, node gpu-a04.example.org, device 2: bad value")
    assert (fault.rank, fault.host) == (2, "gpu-a04")


def test_tasks_that_each_die_once_are_ranks():
    lines = [*trace(prefix="0: "), *trace(prefix="3: ")]
    assert [(f.rank, f.line, f.details.get("replaces")) for f in faults(*lines)] == [
        (None, 8, None), (0, 8, "8"), (3, 16, None),
    ]  # fmt: skip


@pytest.mark.parametrize(
    "before",
    [
        trace(prefix="0: "),
        ["0: Setting OMP_NUM_THREADS environment variable for each process to be 1"],
        ["3: [rank24]: ready"],
        [f"{task}: {info('Using network IB', f'gpu-a0{task}', pid)}" for task in (0, 3) for pid in (7, 8)],
    ],
)
def test_tasks_with_several_processes_are_not_ranks(before):
    assert {fault.rank for fault in faults(*before, *trace(prefix="0: "), *trace(prefix="3: "))} == {None}


def test_no_fault_waits_for_a_later_line():
    assert len(parser().feed("".join(f"{line}\n" for line in trace(NCCL)).encode())) == 1


def test_running_out_of_memory_is_not_fatal_where_it_is_only_logged():
    fault = only("2026-03-02 14:07:11,400 - loader - INFO - CUDA out of memory. Tried to allocate 4.00 GiB.")
    row = tables().signature[fault.name]
    assert (row.reason, row.fatal) == ("gpu_out_of_memory", False)


LOGGED = "2026-03-02 14:07:11 ERROR [rank 2] the manifest lists no shards"
EXIT = "[2026-03-02 14:07:12] [ERROR] [launch.py:321] ['python', 'fit.py'] exits with return code = {}"


def test_a_logged_error_counts_once_its_process_exits():
    assert not read(LOGGED)
    fault, end = read(*[LOGGED] * 4, EXIT.format(1))
    assert (fault.name, fault.line, fault.rank, end.outcome) == ("logged_error", 4, 2, "failed")
    assert fault.details["message"].endswith("the manifest lists no shards")


@pytest.mark.parametrize(
    "lines",
    [
        [LOGGED, "step 7 | loss 2.5", EXIT.format(1)],
        [LOGGED, *trace(), EXIT.format(1)],
        [*trace(), LOGGED, EXIT.format(1)],
        [LOGGED, *["waiting"] * 300, EXIT.format(1)],
        [LOGGED, EXIT.format(-15)],
        [EXIT.format(1), EXIT.format(1)],
    ],
)
def test_it_does_not_if_the_job_went_on_or_something_else_explains_the_exit(lines):
    assert "logged_error" not in [fault.name for fault in faults(*lines)]
