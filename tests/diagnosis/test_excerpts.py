"""Short excerpts, as people paste them into bug reports."""

import pytest

from support.logs import info
from support.scenes import only, steps, verdict
from tests.diagnosis.test_judge import traceback

ABORT = "terminate called after throwing an instance of '"
CUDA_ABORT = [f"{ABORT}c10::CUDAError'", "  what():  CUDA error: unknown error"]
NODE_FAILURE = "srun: error: Node failure on n7"
NAN = "step {} | loss: nan"


def warn(message):
    return info(message).replace("NCCL INFO", "include/socket.h:403 NCCL WARN")


def test_a_node_failure_explains_a_gpu_error_of_no_known_host(tmp_path):
    incident = only(verdict(tmp_path, train=[*CUDA_ABORT, NODE_FAILURE]))
    assert (incident.culprit.hosts, incident.action) == (["n7"], "drain")


@pytest.mark.parametrize(
    "earlier",
    [traceback(None, "KeyError: 'loss'"), ["srun: error: n2: task 2: Segmentation fault"]],
    ids=["a mistake in the code", "a crash on another host"],
)
def test_it_explains_nothing_else(tmp_path, earlier):
    assert "n7" not in only(verdict(tmp_path, train=[*earlier, NODE_FAILURE])).culprit.hosts


def test_two_aborts_in_one_line_keep_their_type(tmp_path):
    assert "(CUDAError)" in only(verdict(tmp_path, train=[ABORT + CUDA_ABORT[0], CUDA_ABORT[1]])).summary


def test_a_log_that_ends_with_a_failed_connection_is_not_healthy(tmp_path):
    incident = only(verdict(tmp_path, train=[warn("Connect to 10.0.0.7<56821> failed : Connection refused")]))
    assert (incident.cause, incident.severity, incident.culprit.hosts) == ("transport_error", "warning", [])


def test_an_unknown_warning_with_no_prefix_is_quoted(tmp_path):
    lines = [
        "poll:14 NCCL WARN NET/OFI Something new",
        *traceback(None, "RuntimeError: NCCL error: internal"),
    ]
    assert "NET/OFI Something new" in only(verdict(tmp_path, train=lines)).evidence[0].text


def test_an_error_that_may_be_survived_is_not_called_a_failure(tmp_path):
    line = "RendezvousConnectionError: The connection to the C10d store has failed."
    incident = only(verdict(tmp_path, train=[line]))
    assert (incident.severity, incident.summary.partition(":")[0]) == (
        "warning",
        "the output ends with an error",
    )


def test_a_timeout_on_gloo_gets_no_advice_for_nccl(tmp_path):
    error = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation to complete"
    advice = only(verdict(tmp_path, train=traceback(2, error))).next_step
    assert "Gloo" in advice
    assert "NCCL" not in advice


@pytest.mark.parametrize(
    ("after", "is_said"), [([], True), ([f"step {n} | loss 2.5" for n in (9, 10)], False)]
)
def test_a_loss_that_stays_nan_is_pointed_out(tmp_path, after, is_said):
    report = verdict(tmp_path, train=[*steps(5), *map(NAN.format, (6, 7, 8)), *after])
    assert not report.incidents
    assert any("is NaN" in spot for spot in report.blind_spots) == is_said


def test_an_exception_that_quotes_a_nan_loss_is_still_an_exception(tmp_path):
    assert "loss=nan" in only(verdict(tmp_path, train=traceback(1, "ours.Diverged: loss=nan"))).summary


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("Killed", "SIGKILL"),
        ("Segmentation fault (core dumped)", "SIGSEGV"),
        ("Aborted (core dumped)", "SIGABRT"),
    ],
)
def test_the_shells_word_counts_after_a_progress_bar(tmp_path, word, said):
    bars = [f"epochs:  20%|##   | {n}/15 [1:27:15<5:56:40, 17.41s/it, loss=3.71]" for n in (1, 2, 3)]
    assert said in only(verdict(tmp_path, train=[*bars[:2], bars[2] + word])).summary


def test_a_log_that_ends_with_the_last_of_many_like_errors_is_not_healthy(tmp_path):
    caught = [
        "Traceback (most recent call last):",
        '  File "/usr/lib/python3.8/multiprocessing/queues.py", line 239, in _feed',
        "OSError: [Errno 28] No space left on device",
    ]
    assert only(verdict(tmp_path, train=caught * 20)).reason == "disk_full"


def test_a_chained_message_that_goes_on_in_the_next_line_is_read_whole(tmp_path):
    lines = [
        *traceback(None, "KeyError: 'size'"), "", "The above exception was the direct cause of the following exception:",
        "", *traceback(None, "hydra.errors.InstantiationException: Error in call to target 'a.B':"), "No size was given",
    ]  # fmt: skip
    assert only(verdict(tmp_path, train=lines)).message == "No size was given"


def test_an_error_that_only_announces_another_gives_that_ones_words(tmp_path):
    outer = "RuntimeError: The actor with name W failed to import on the worker. This may be because of:"
    lines = [*traceback(None, outer), "", *traceback(None, "ImportError: a.so: undefined symbol: _ZN3c10")]
    assert "undefined symbol" in only(verdict(tmp_path, train=lines)).summary


def test_the_error_of_the_verdict_is_not_also_a_lead(tmp_path):
    message = "The server socket has failed to listen on any local network address."
    lines = [f"[E socket.cpp:462] [c10d] {message}", *traceback(None, f"RuntimeError: {message}")]
    assert only(verdict(tmp_path, train=lines)).leads == []


@pytest.mark.parametrize(("pid", "reason"), [(77, "exception"), (78, "worker_died")])
def test_a_ray_workers_error_explains_its_death_though_that_is_reported_first(tmp_path, pid, reason):
    death = "(raylet) A worker died or was killed. Worker IP address: 10.0.0.7 Worker port: 1 Worker PID: 77"
    caught = [
        "Traceback (most recent call last):",
        '  File "/srv/pool.py", line 7, in grow',
        "RuntimeError: no pool",
    ]
    gone = traceback(
        None, "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task."
    )
    lines = [death, *(f"(Worker pid={pid}) {line}" for line in caught), *gone]
    assert only(verdict(tmp_path, train=lines)).reason == reason
