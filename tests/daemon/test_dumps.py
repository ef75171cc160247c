"""The real daemon on folders that hold Flight Recorder dumps and checkpoints beside the logs."""

import os
from random import Random

import pytest

from fabricwatch.simulate import Options, simulate
from support.logs import analyse


def recording(form, seed=0):
    """A hang whose culprit only the dumps show, as its logs and its dumps."""
    options = Options(hosts=2, gpus=2, dumps=form, coll_lines=False, inspector=False, seed=seed)
    files = dict(simulate("rank_missing", options).files())
    dumps = {path: data for path, data in files.items() if "flight-recorder" in path}
    return {path: data for path, data in files.items() if path not in dumps}, dumps


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def statuses(daemon):
    return daemon.metric("events_total", kind="group_status") or 0


def dump_events(folder):
    return sum(getattr(event, "origin", "") == "dump" for event in analyse(folder)[0])


@pytest.mark.parametrize("form", ["pickle", "json"])
def test_dumps_that_were_there_give_the_verdict_of_diagnose(run, logs, form):
    texts, dumps = recording(form)
    write(logs, texts | dumps)
    (expected,) = analyse(logs)[1].incidents
    daemon = run("--logs", logs, follow=False)
    found = lambda: [(i["cause"], i["culprit"]["ranks"]) for i in daemon.status()["incidents"]]  # noqa: E731
    daemon.wait_until(lambda: found() == [("rank_missing", expected.culprit.ranks)], "the verdict")
    assert any("flight-recorder" in item["source"] for item in daemon.status()["incidents"][0]["evidence"])
    assert daemon.metric("problems_total") == 0


@pytest.mark.parametrize("form", ["pickle", "json"])
def test_a_dump_is_read_when_complete_again_when_rewritten_and_not_again_after_a_restart(run, logs, form):
    name, data = min(recording(form)[1].items())
    path = logs / os.path.basename(name)
    daemon = run("--logs", logs, follow=False)
    path.write_bytes(data[: len(data) // 2])
    daemon.wait_until(lambda: "cut short" in daemon.blind_spots(), "the half dump")
    with path.open("ab") as file:
        file.write(data[len(data) // 2 :])
    groups = dump_events(logs)
    daemon.wait_until(lambda: statuses(daemon) == groups > 0, "the whole dump")
    assert "cut short" not in daemon.blind_spots()

    path.write_bytes(data)
    daemon.wait_until(lambda: statuses(daemon) == 2 * groups, "the rewritten dump")
    assert daemon.stop() == 0
    daemon.start().let_pass(1.5)
    assert statuses(daemon) == 2 * groups

    assert daemon.stop() == 0
    path.write_bytes(recording(form, seed=1)[1][name])
    daemon.start().wait_until(lambda: statuses(daemon) == 3 * groups, "the dump written meanwhile")


def test_a_checkpoint_is_not_read_and_is_named_while_there_is_no_log(run, logs):
    (logs / "weights").write_bytes(Random(1).randbytes(3 << 20))
    daemon = run("--logs", logs, follow=False)
    daemon.wait_until(lambda: "weights is not followed: it is binary data" in daemon.blind_spots(), "it")
    (logs / "job.log").write_text("step 1 | loss 2.5\n")
    daemon.wait_until(lambda: daemon.metric("events_total", kind="step"), "the log")
    assert "weights" not in daemon.blind_spots()
    assert daemon.metric("problems_total") == 0
