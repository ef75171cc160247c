import base64
import json
import subprocess
import threading
import time
import urllib.request
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Alert
from fabricwatch.sinks.alertmanager import AlertmanagerSender, Outbox, Pace
from support.services import DEADLINE, free_port, program, wait_for

# No periodic resend within a test, unless it asks for one.
QUICK = Pace(resend=600, first_retry=0.01, longest_retry=0.05)


def alert(name="SilentStall", severity="warning", fired_at=1000.0, resolved_at=None, **labels):
    return Alert(
        time=fired_at,
        host="gpu-1",
        source="engine",
        line=0,
        name=name,
        severity=severity,
        labels=labels,
        summary="no progress",
        value=12.5,
        fired_at=fired_at,
        resolved_at=resolved_at,
        state="firing" if resolved_at is None else "resolved",
    )


def seconds(stamp):
    assert stamp.endswith("Z")
    return datetime.fromisoformat(stamp).timestamp()


def is_open(sent):
    return seconds(sent["endsAt"]) > time.time()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status = self.server.script.pop(0) if self.server.script else 200
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.path, self.server.headers = self.path, self.headers
        self.server.bodies.append(body)
        if status == "slow":
            self.server.released.wait(2 * DEADLINE)
        elif status == "garbage":
            self.wfile.write(b"not HTTP\r\n\r\n")
        else:
            self.send_response(status)
            self.send_header("Location", self.server.url + "/elsewhere")
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receive():
    """Starts a receiver that answers as scripted, and with 200 after that."""
    servers = []

    def start(*script, port=0):
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        server.script, server.bodies, server.released = list(script), [], threading.Event()
        server.name = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.name}"
        server.request = lambda n: wait_for(lambda: server.bodies[n : n + 1], f"request {n}")[0]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.released.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def send(receive):
    senders = []

    def start(*urls, extra_labels=None, **pace):
        problems = []
        sender = AlertmanagerSender(
            urls, problem=problems.append, extra_labels=extra_labels, pace=QUICK._replace(**pace)
        )
        sender.problems = problems
        senders.append(sender)
        return sender

    yield start
    for sender in senders:
        sender.close(0.2)


def test_an_alert_is_posted_with_valid_labels_annotations_and_both_times(receive, send):
    receiver = receive()
    odd = {"1st-hop": "\udcff", "rank": 3, "empty": "", "severity": "none"}
    firing = alert(host="gpu-1")
    firing.labels.update(odd)
    send(receiver.url, extra_labels={"cluster": "a", "host": "other"}).publish([firing])
    (sent,) = receiver.request(0)
    assert sent["labels"] == {
        "alertname": "SilentStall",
        "severity": "warning",
        "host": "gpu-1",
        "cluster": "a",
        "rank": "3",
        "_1st_hop": "?",
    }
    assert sent["annotations"] == {
        "summary": "no progress",
        "value": "12.5",
        "runbook": "fabricwatch rules --runbook SilentStall",
    }
    assert (seconds(sent["startsAt"]), is_open(sent)) == (1000, True)
    assert receiver.headers["Content-Type"] == "application/json"


@pytest.mark.parametrize("prefix", ["", "/am"])
@pytest.mark.parametrize("ending", ["", "/", "/api/v2/alerts", "/api/v2/alerts/"])
def test_any_spelling_of_the_url_reaches_the_api(receive, send, prefix, ending):
    receiver = receive()
    sender = send(receiver.url + prefix + ending)
    sender.publish([alert()])
    sender.close(60)
    assert receiver.path == prefix + "/api/v2/alerts"


def test_credentials_become_basic_auth_and_appear_in_no_message(receive, send):
    receiver = receive(401)
    sender = send(f"http://me:s%40cret@{receiver.name}")
    sender.publish([alert()])
    assert wait_for(sender.failing, "the refusal") == {receiver.name: "HTTP 401"}
    assert receiver.headers["Authorization"] == "Basic " + base64.b64encode(b"me:s@cret").decode()
    with pytest.raises(FabricwatchError) as raised:
        send(f"http://me:secret/x@{receiver.name}")
    assert "secret" not in str(raised.value)


def test_loopback_bypasses_the_proxy(receive, send, monkeypatch):
    receiver, proxy = receive(), receive()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    send(receiver.url).publish([alert()])
    assert (len(receiver.request(0)), proxy.bodies) == (1, [])


def test_firing_alerts_are_repeated(receive, send):
    receiver = receive()
    send(receiver.url, resend=0.02).publish([alert()])
    assert receiver.request(3)[0]["labels"] == receiver.request(0)[0]["labels"]


def test_a_rise_in_severity_ends_the_old_labels(receive, send):
    receiver = receive()
    sender = send(receiver.url)
    sender.publish([alert()])
    receiver.request(0)
    sender.publish([alert(severity="critical")])
    assert {sent["labels"]["severity"]: is_open(sent) for sent in receiver.request(1)} == {
        "warning": False,
        "critical": True,
    }


def test_of_two_episodes_with_the_same_labels_the_firing_one_is_sent(receive, send):
    receiver = receive()
    send(receiver.url).publish([alert(fired_at=2000.0), alert(resolved_at=1500.0)])
    assert [(seconds(sent["startsAt"]), is_open(sent)) for sent in receiver.request(0)] == [(2000, True)]


@pytest.mark.parametrize("fault", [429, 500, 503, "slow", "garbage"])
def test_a_passing_fault_is_retried(receive, send, fault):
    receiver = receive(fault, fault)
    sender = send(receiver.url, timeout=0.2)
    sender.publish([alert()])
    assert is_open(receiver.request(2)[0])
    wait_for(lambda: not sender.failing(), "recovery")
    assert sender.problems[:2] == ["alertmanager_unavailable"] * 2


@pytest.mark.parametrize("status", [302, 307, 400, 404, 422])
def test_a_refusal_or_redirect_is_reported_and_not_retried(receive, send, status):
    receiver = receive(status)
    sender = send(receiver.url)
    sender.publish([alert()])
    assert wait_for(sender.failing, "the refusal")[receiver.name].startswith(f"HTTP {status}")
    sender.publish([alert(), alert("PfcStorm")])
    assert [sent["labels"]["alertname"] for sent in receiver.request(1)] == ["PfcStorm"]
    assert sender.problems == ["alertmanager_rejected"]


def test_an_alert_that_came_and_went_during_an_outage_arrives_open(receive, send):
    port = free_port()
    sender = send(f"http://127.0.0.1:{port}")
    sender.publish([alert()])
    assert wait_for(sender.failing, "the failure") == {f"127.0.0.1:{port}": "Connection refused"}
    sender.publish([alert(resolved_at=time.time())])
    sender.publish([])
    assert is_open(receive(port=port).request(0)[0])


def test_a_stuck_peer_holds_up_neither_the_others_nor_closing(receive, send):
    stuck, healthy = receive("slow"), receive()
    sender = send(stuck.url, healthy.url, timeout=600)
    sender.publish([alert()])
    stuck.request(0), healthy.request(0)
    sender.publish([alert(), alert("PfcStorm")])
    healthy.request(1)
    sender.close(0.1)
    assert (len(stuck.bodies), sender.failing()) == (1, {})


def test_closing_tries_once_more_despite_the_back_off_and_resolves_nothing(receive, send):
    receiver = receive(503)
    sender = send(receiver.url, first_retry=600)
    sender.publish([alert()])
    wait_for(sender.failing, "the failure")
    sender.close(60)
    assert [is_open(sent) for body in receiver.bodies for sent in body] == [True, True]


def test_a_storm_goes_out_in_batches(receive, send):
    receiver = receive()
    send(receiver.url).publish([alert(rank=str(rank)) for rank in range(1000)])
    receiver.request(3)
    assert [len(body) for body in receiver.bodies] == [256, 256, 256, 232]


class Timeline:
    """An outbox that began at 1000, whose peer accepts everything."""

    def __init__(self):
        self.problems = []
        self.outbox = Outbox(Pace(), self.problems.append, 1000)

    def at(self, now, *alerts, everything=False, step=0):
        self.outbox.update({(("alertname", each.name),): each for each in alerts}, now, now + step)
        items = self.outbox.due(now, now + step, everything=everything)
        self.outbox.sent(items, now, accepted=True)
        return [(seconds(item.body["startsAt"]), seconds(item.body["endsAt"])) for item in items]


def test_an_alert_lives_from_each_send_and_its_end_is_repeated_for_a_while():
    timeline, ended = Timeline(), alert(resolved_at=1020)
    assert timeline.at(1001, alert()) == [(1000, 1241)]
    assert timeline.at(1002, alert()) == []
    assert timeline.at(1015, alert(), everything=True) == [(1000, 1255)]
    assert timeline.at(1021, ended) == [(1000, 1020)]
    assert timeline.at(1030, ended, everything=True) == [(1000, 1020)]
    assert timeline.at(1300, ended, everything=True) == timeline.at(1301, ended) == []


def test_each_episode_that_was_never_seen_firing_is_held_open_once():
    timeline, brief = Timeline(), alert(resolved_at=1000.5)
    assert timeline.at(1001, brief) == [(1000, 1061)]
    assert timeline.at(1060, brief) == []
    assert timeline.at(1061, brief) == [(1000, 1000.5)]
    assert timeline.at(1071, alert(fired_at=1070, resolved_at=1070)) == [(1070, 1131)]


def test_what_ended_before_a_restart_does_not_fire_again():
    assert Timeline().at(1001, alert(fired_at=900, resolved_at=950)) == [(900, 950)]


def test_times_are_never_reversed_when_the_clock_steps_back():
    timeline = Timeline()
    timeline.at(9000, alert(fired_at=9000))
    assert timeline.at(9001, alert(fired_at=9000), everything=True, step=-3600) == [(5401, 5641)]
    assert timeline.at(9002, alert(fired_at=9000, resolved_at=5402), step=-3600) == [(5402, 5402)]


def test_undelivered_alerts_are_bounded_in_number_and_age_and_counted():
    timeline = Timeline()
    timeline.outbox.update({(("rank", str(rank)),): alert() for rank in range(10_005)}, 1000, 1000)
    timeline.outbox.update({}, 1001, 1001)
    assert timeline.problems == ["alert_dropped"] * 5
    assert (timeline.at(5000), len(timeline.problems)) == ([], 10_005)


@pytest.mark.real_service
def test_the_real_alertmanager_notifies_of_firing_brief_escalated_and_resolved_alerts(
    receive, send, tmp_path
):
    webhook, url = receive(), f"http://127.0.0.1:{free_port()}"
    route = {"receiver": "hook", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"}
    receivers = [{"name": "hook", "webhook_configs": [{"url": webhook.url}]}]
    (tmp_path / "am.yml").write_text(json.dumps({"route": route, "receivers": receivers}))
    command = [
        program("prometheus-alertmanager"),
        "--config.file=am.yml",
        "--storage.path=am",
        "--cluster.listen-address=",
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def notified(*wanted):
        def seen():
            alerts = [each for body in webhook.bodies for each in body["alerts"]]
            return {
                (each["labels"]["alertname"], each["labels"]["severity"], each["status"]) for each in alerts
            }

        wait_for(lambda: seen() >= set(wanted), f"notifications of {wanted}")

    sender = send(url, hold=3)
    now = time.time()
    sender.publish([alert(fired_at=now), alert("PfcStorm", fired_at=now, resolved_at=now)])
    with subprocess.Popen(
        [*command, "--web.listen-address=" + url.removeprefix("http://")],
        cwd=tmp_path,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            notified(("SilentStall", "warning", "firing"), ("PfcStorm", "warning", "firing"))
            critical = alert(severity="critical", fired_at=now)
            sender.publish([critical])
            notified(
                ("SilentStall", "warning", "resolved"),
                ("SilentStall", "critical", "firing"),
                ("PfcStorm", "warning", "resolved"),
            )
            sender.close(60)
            with opener.open(url + "/api/v2/alerts") as reply:
                assert [each["labels"]["severity"] for each in json.load(reply)] == ["critical"]
            restarted = send(url)
            restarted.publish([alert(severity="critical", fired_at=now, resolved_at=now + 0.5)])
            notified(("SilentStall", "critical", "resolved"))
            assert sender.failing() == restarted.failing() == {}
        finally:
            process.kill()
