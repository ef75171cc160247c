import itertools
import json
import time

import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.sources.node.ras import RasClient
from support.fake_ras import FakeRas, communicator, json_report, text_report

REPORT = json_report(communicator([9, 9, 8]))


def failure(server, **limits):
    with server, pytest.raises(FabricwatchError) as caught:
        RasClient(server.address, **limits).poll(0.0)
    message = str(caught.value)
    assert message.startswith(f"ras://{server.address}: ")
    assert "\n" not in message
    return message


def test_json_is_preferred_and_each_report_has_its_own_number():
    with FakeRas(REPORT) as server:
        client = RasClient(server.address)
        first = client.poll(100.0)
        server.report = json_report(communicator([12, 12, 12]))
        second = client.poll(105.0)

    assert server.commands == ["SET FORMAT json", "STATUS"] * 2
    assert [e.enqueued for e in first + second] == [9, 9, 8, 12, 12, 12]
    assert {(e.source, e.time, e.line) for e in first} == {(f"ras://{server.address}", 100.0, 1)}
    assert {(e.time, e.line) for e in second} == {(105.0, 2)}


def test_an_old_server_is_asked_for_verbose_text():
    with FakeRas(text_report([9, 9, 8, 9])) as server:
        events = RasClient(server.address).poll(100.0)

    assert server.commands == ["SET FORMAT json", "VERBOSE STATUS"]
    assert [(e.group_rank, e.enqueued, e.time, e.line) for e in events] == [(None, 9, 100, 1), (2, 8, 100, 1)]


def test_a_job_with_nothing_to_report_differs_from_no_job():
    with FakeRas(text_report([9, 9])) as server:
        client = RasClient(server.address)
        assert client.poll(0.0) == []
    assert client.poll(1.0) is None


def test_a_report_may_come_in_pieces():
    data = json.dumps(REPORT).encode()
    with FakeRas(lambda: (data[at : at + 7] for at in range(0, len(data), 7))) as server:
        assert len(RasClient(server.address).poll(0.0)) == 3


def test_a_frozen_process_is_passed_over():
    with FakeRas(REPORT, frozen=1) as server:
        assert len(RasClient(server.address, deadline=8).poll(0.0)) == 3


def test_a_silent_server_times_out():
    assert "timed out" in failure(FakeRas(REPORT, frozen=99), deadline=0.5)


def test_a_trickle_does_not_extend_the_deadline():
    def trickle():
        while True:
            time.sleep(0.01)
            yield b" "

    assert "timed out" in failure(FakeRas(trickle), deadline=0.5)


def test_an_endless_report_stops_at_the_limit():
    server = FakeRas(lambda: itertools.repeat(b" " * 4096))
    assert "longer than 50000 bytes" in failure(server, max_bytes=50_000)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "not a RAS server"),
        (b"\xff" * 5000, "not a RAS server"),
        (b"", "closed without an answer"),
    ],
    ids=["http", "no newline", "closed"],
)
def test_another_service_is_sent_nothing_more(answer, cause):
    server = FakeRas(REPORT, answer=answer)
    assert cause in failure(server)
    assert server.commands == ["SET FORMAT json"]


@pytest.mark.parametrize(
    ("report", "cause"),
    [
        (b"", "cut short"),
        (b'"\xff\xfe"', "not JSON"),
        (json.dumps(REPORT).encode()[:200], "cut short"),
        (b"[" * 200_000, "not JSON"),
        ({"status": "fine"}, "not a RAS report"),
        (REPORT | {"communicators": [3]}, "malformed"),
        (text_report([9, 8])[:300], "cut short"),
        ("hello\n", "not a RAS report"),
    ],
    ids=range(8),
)
def test_a_bad_report_is_an_error(report, cause):
    assert cause in failure(FakeRas(report))


@pytest.mark.parametrize(
    ("address", "target"),
    [("[::1]:7", "ras://[::1]:7"), (":7", "ras://localhost:7"), ("n1:7", "ras://n1:7")],
)
def test_target(address, target):
    assert RasClient(address).target == target


def test_an_address_needs_a_port():
    with pytest.raises(FabricwatchError, match="should be HOST:PORT"):
        RasClient("n1")
