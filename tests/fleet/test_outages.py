"""A Prometheus that is down, slow or answers in part never makes a fleet look healthy."""

import itertools
import json
import socket
import subprocess
import sys
import threading

import pytest

from fabricwatch.checking import checked
from fabricwatch.config import Config
from fabricwatch.errors import FabricwatchError
from fabricwatch.fleet.verdict import Fleet
from support.daemon_process import Daemon
from support.fleet.nodes import nodes_of, scrapes
from support.services import DEADLINE
from tests.fleet.command import diagnose
from tests.fleet.front import Front

pytestmark = pytest.mark.real_service


def with_field(**more):
    return lambda status, body: (status, json.dumps(json.loads(body) | more).encode())


SPOILT = {
    "answered in part (a store timed out)": with_field(warnings=["a store timed out"]),
    "answered in part (a store is missing)": with_field(isPartial=True),
    "cut short": lambda status, body: (status, body[:20], len(body)),
    "not the query API's JSON": lambda status, body: (status, b"<html>Sign in</html>"),
    "HTTP 503: too many queries": lambda *_: (503, b'{"status": "error", "error": "too many queries"}'),
}


@pytest.fixture(scope="module")
def hang(past):
    """The time at which a job stopped, with what was scraped around it."""
    job = past.job("rank_missing", hosts=2)
    past.load(scrapes(nodes_of(job), (stopped := job.label["last_progress_at"]) + 90))
    return stopped


@pytest.mark.parametrize("problem", SPOILT)
def test_any_one_spoilt_answer_is_an_error(past, hang, problem):
    with Front(past.url) as front:
        fleet = Fleet(front.url, Config())
        assert fleet.judge(hang + 20).report.incidents
        for spoilt in range(len(front.authorizations)):
            count = itertools.count()
            front.change = lambda *answer, count=count, spoilt=spoilt: (
                SPOILT[problem](*answer) if next(count) == spoilt else answer
            )
            with pytest.raises(FabricwatchError) as raised:
                fleet.judge(hang + 20)
            assert problem in str(raised.value)


def test_a_slow_prometheus_is_given_up_on(past):
    with Front(past.url) as front:
        released = threading.Event()
        front.change = lambda *answer: released.wait(DEADLINE) and answer
        with pytest.raises(FabricwatchError, match=r"no complete answer within 0.2 s \(fleet.timeout\)"):
            Fleet(front.url, checked(Config, {"fleet": {"timeout": 0.2}})).judge()
        released.set()


def test_a_prometheus_that_is_down_is_one_line_and_exit_2():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        status, output, errors = diagnose(f"http://{address}")
    assert (status, output) == (2, "")
    assert errors.lower() == f"fabricwatch: cannot query prometheus at {address}: connection refused\n"


def test_a_prometheus_that_has_stopped_scraping_shows_no_job(past, hang):
    verdict = past.fleet.judge(hang + 200)
    assert (verdict.sidecars, verdict.report.jobs, verdict.report.events) == (0, [], {})
    assert any("has had no sample for over 90 s" in spot for spot in verdict.report.blind_spots)


def test_the_watcher_keeps_its_page_through_an_outage_and_says_that_it_is_blind(past, hang, tmp_path):
    with Front(past.url) as front:
        front.present, whole = hang + 75, front.change
        with Daemon(tmp_path, "--prometheus", front.url, config="fleet.interval = 0.5") as watcher:
            watcher.wait_until(lambda: watcher.firing("SilentStall"), "a verdict")
            front.present += 5
            (page,) = watcher.wait_until(lambda: watcher.firing("TrainingIncident"), "the page")
            assert watcher.metric("fleet_incident", severity="critical", cause="rank_missing") == 1
            command = [sys.executable, "-m", "fabricwatch", "top", "--once", watcher.url]
            assert "rank_missing" in subprocess.run(command, capture_output=True, text=True).stdout

            front.change = SPOILT["HTTP 503: too many queries"]
            watcher.wait_until(lambda: watcher.metric("fleet_up") == 0, "it to be blind")
            assert "too many queries" in watcher.blind_spots()
            assert watcher.get("/healthz")[0] == 200

            front.present, front.change = hang + 9000, whole
            watcher.wait_until(lambda: "no sidecar's metrics" in watcher.blind_spots(), "an empty answer")
            assert watcher.metric("fleet_up") == 0
            assert [alert["fired_at"] for alert in watcher.firing("TrainingIncident")] == [page["fired_at"]]
