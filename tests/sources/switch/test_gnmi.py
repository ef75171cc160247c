import datetime
import sys
import threading
import time

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import fabricwatch.sources.switch
from fabricwatch.checking import checked
from fabricwatch.config import Switch
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.switch import gnmi, gnmi_stream, gnmi_wire
from support.fake_gnmi import FakeSwitch, response
from support.services import DEADLINE, wait_for
from tests.parsing.switch.switch_text import brief
from tests.sources.switch.polling import until_error, until_seen

pytestmark = pytest.mark.real_service

TABLES = Tables()
QUEUES = "qos/interfaces/interface/output/queues/queue/state"
QUEUE = "qos/interfaces/interface[interface-id=Et1/1]/output/queues/queue[name=3]/state"
MARKS, MARKED = response(QUEUE, {"ecn-marked-pkts": 42}), "leaf Et1/1 3 ecn_marked_packets 42"


def only_marks(path):
    return [MARKS] if path == QUEUES else []


@pytest.fixture
def serve():
    servers = []
    yield lambda *args, **options: servers.append(FakeSwitch(*args, **options)) or servers[-1]
    for server in servers:
        server.stop()


@pytest.fixture
def problems():
    return []


@pytest.fixture
def connect(monkeypatch, problems):
    monkeypatch.setattr(gnmi_stream, "FIRST_WAIT", 0.05)
    channels = []

    def connect(server, **settings):
        usual = {"address": f"127.0.0.1:{server.port}", "interval": 0.1, "plaintext": "tls" not in settings}
        switch = checked(Switch, dict(channel="gnmi", name="leaf", **usual | settings))
        channels.append(gnmi.GnmiChannel(switch, TABLES, lambda why, count=1: problems.extend([why] * count)))
        return channels[-1]

    yield connect
    for channel in channels:
        channel.close()


def certificate(folder, name):
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), False)
    pem = serialization.Encoding.PEM
    key_file, cert_file = folder / f"{name}.key", folder / f"{name}.pem"
    key_file.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    cert_file.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    return key_file, cert_file


def test_mutual_tls_and_a_password_give_samples_with_our_own_clock(serve, connect, tmp_path, monkeypatch):
    (key, cert), (our_key, our_cert) = certificate(tmp_path, "leaf.test"), certificate(tmp_path, "us.test")
    tls = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())], our_cert.read_bytes(), True)
    monkeypatch.setenv("SWITCH_PASSWORD", "s3cret")
    began = time.time()
    channel = connect(
        serve(only_marks, tls=tls, password="s3cret"),
        tls={"ca_file": cert, "cert_file": our_cert, "key_file": our_key, "server_name": "leaf.test"},
        username="reader",
        password={"env": "SWITCH_PASSWORD"},
    )
    assert until_seen(channel, MARKED)[0].time >= began


def test_a_switch_with_an_untrusted_certificate_is_asked_nothing(serve, connect, tmp_path):
    (key, cert), (_, other) = certificate(tmp_path, "leaf.test"), certificate(tmp_path, "other.test")
    server = serve(only_marks, tls=grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())]))
    error = until_error(connect(server, tls={"ca_file": other, "server_name": "leaf.test"}))
    assert "handshake" in error.lower()
    assert server.requests == []


def test_a_wrong_password_is_not_shown_and_a_renewed_one_is_used(serve, connect, tmp_path):
    (secret := tmp_path / "password").write_text("old\r\n")
    channel = connect(serve(only_marks, password="new"), username="reader", password={"file": secret})
    assert until_error(channel) == "switch leaf: the switch refused the credentials"
    secret.write_text("new\r\n")
    assert until_seen(channel, MARKED)


def test_a_switch_that_rejects_everything_is_an_error_without_the_password(serve, connect, monkeypatch):
    monkeypatch.setenv("SWITCH_PASSWORD", "s3cret")
    channel = connect(serve(lambda _: None), username="reader", password={"env": "SWITCH_PASSWORD"})
    assert until_error(channel) == "switch leaf: invalid argument: no such path for ***"


def test_a_switch_that_dies_is_an_error_until_it_returns(serve, connect):
    channel = connect(server := serve(only_marks))
    until_seen(channel, MARKED)
    server.stop()
    assert "\n" not in until_error(channel, "switch leaf: unavailable")
    serve(only_marks, port=server.port)
    until_seen(channel, MARKED)
    assert set(brief(channel.poll(time.time()))) <= {MARKED}


def test_a_switch_that_hangs_up_on_a_client_that_stops_sending_keeps_streaming(serve, connect):
    channel = connect(server := serve(only_marks, needs_open_side=True))
    for _ in range(5):
        until_seen(channel, MARKED)
    assert len(server.requests) == 2


def test_closing_ends_the_threads(serve, connect):
    channel = connect(server := serve(only_marks), platform="arista")
    until_seen(channel, MARKED)
    channel.close()
    assert wait_for(
        lambda: all(t.name != f"gnmi 127.0.0.1:{server.port}" for t in threading.enumerate()), "the end"
    )


def test_a_silent_switch_is_an_error_and_is_subscribed_to_again(serve, connect):
    channel = connect(server := serve(lambda _: []), deadline=0.3)
    assert until_error(channel) == "switch leaf: no values within the deadline of 0.3 s"
    wait_for(lambda: until_error(channel) and len(server.requests) > 1, "a second subscription")
    server.answer = only_marks
    assert until_seen(channel, MARKED)


def test_rejected_paths_and_encodings_do_not_cost_the_others(serve, connect):
    def answer(path):
        return None if path.startswith(("lldp", "LANZ")) else only_marks(path)

    channel = connect(serve(answer, encodings=["JSON"]), platform="arista")
    until_seen(channel, MARKED)
    wait_for(lambda: len(channel.blind_spots) == 2, "the paths that are missing")
    assert channel.blind_spots[1] == "switch leaf does not give /LANZ"
    assert until_seen(channel, MARKED)


def test_arista_gives_pfc_and_lanz(serve, connect):
    answers = {
        "interfaces/interface/ethernet/pfc/priorities": [
            response("interfaces/interface[name=Et2]/ethernet/pfc/priorities", {"priority[index=3]/state/in-frames": 7})
        ],
        "LANZ": [
            response("LANZ/congestion", {"congestionRecord": {"intfName": "Et2", "trafficClass": 3, "queueSize": 9}}),
            response("LANZ/config", {"configRecord": {"segmentSize": 100, "maxQueueSize": 10}}),
        ],
    }  # fmt: skip
    channel = connect(server := serve(lambda path: answers.get(path, [])), platform="arista")
    until_seen(channel, "leaf Et2 pause_frames rx 3 7", "leaf Et2 3 queue_peak_bytes 900 capacity=1000")
    assert sorted(request.subscription[0].path.origin for request in server.requests) == ["", "eos_native"]


def test_cumulus_gives_pause_time_from_a_json_subtree(serve, connect):
    subtree = {"switch-priority": [{"priority": 3, "state": {"out-pause-duration": "500000"}}]}
    message = response("qos/interfaces", {"interface[interface-id=swp1]": subtree})
    channel = connect(serve(lambda path: [message] if "switch-priority" in path else []), platform="cumulus")
    assert until_seen(channel, "leaf swp1 pause_seconds tx 3 0.5")


def test_sonics_neighbours_take_the_alias_that_its_counters_have(serve, connect):
    values = {
        "COUNTERS/Ethernet*/Queues": {"Ethernet2/1:3": {"SAI_QUEUE_STAT_PACKETS": "9"}},
        "PORT_TABLE": {"Ethernet4": {"alias": "Ethernet2/1", "oper_status": "up"}},
        "LLDP_ENTRY_TABLE": {"Ethernet4": {"lldp_rem_sys_name": "gpu-1", "lldp_rem_port_id": "ens1"}},
    }
    server = serve(lambda path: [response("", {path: values.get(path, {})})])
    wanted = {"leaf Ethernet2/1 3 tx_packets 9", "leaf Ethernet2/1 up=True", "leaf Ethernet2/1 gpu-1 ens1"}
    assert set(brief(until_seen(connect(server, platform="sonic"), *wanted))) == wanted
    assert {request.prefix.target for request in server.requests} == {"COUNTERS_DB", "APPL_DB"}


@pytest.mark.parametrize(
    "message",
    [
        b"\x0a\xff\xff",
        response(QUEUE, {"transmit-pkts": "many"}),
        response(QUEUE, {"transmit-pkts": b"{torn"}),
        response(QUEUE, {"transmit-pkts": b"[" * 5000}),
        response(QUEUES, {"transmit-pkts": 1}),
        response(QUEUE, {"transmit-pkts": 1, "note": "x" * 20_000}),
    ],
    ids=["not protobuf", "not a count", "not JSON", "nested", "no keys", "oversized"],
)
def test_a_bad_message_is_counted_and_the_stream_goes_on(serve, connect, problems, monkeypatch, message):
    monkeypatch.setattr(gnmi_wire, "MAX_MESSAGE", 10_000)
    server = serve(lambda path: [message, MARKS] if path == QUEUES else [])
    assert set(brief(until_seen(connect(server), MARKED))) == {MARKED}
    assert (set(problems), len(server.requests)) == ({"bad_message"}, 1)


def test_a_message_past_the_transports_limit_is_counted_and_the_channel_recovers(serve, connect, problems):
    huge = [bytes(2 * gnmi_wire.MAX_MESSAGE + 1)]
    server = serve(lambda path: [huge.pop()] if huge else only_marks(path))
    until_seen(connect(server), MARKED)
    assert problems == ["bad_message"]


def test_samples_that_wait_too_long_give_way_to_newer_ones(serve, connect, problems, monkeypatch):
    monkeypatch.setattr(gnmi, "MAX_LAG", 0.2)
    until_seen(channel := connect(serve(only_marks)), MARKED)
    wait_for(lambda: problems.count("switch_backlog") >= 2, "samples to expire")
    times = [event.time for event in channel.poll(time.time())]
    assert times[-1] - times[0] <= 0.31


def test_samples_that_nobody_collects_are_dropped_and_counted(serve, connect, problems, monkeypatch):
    monkeypatch.setattr(gnmi, "MAX_BUFFERED", 20)
    many = [response(QUEUE.replace("Et1/1", f"Et{n}"), {"ecn-marked-pkts": 1}) for n in range(21)]
    go = threading.Event()
    channel = connect(serve(lambda path: many if path == QUEUES and go.wait(DEADLINE) else []), interval=600)
    channel.poll(time.time())
    go.set()
    wait_for(lambda: problems, "the buffer to fill")
    assert [event.port for event in channel.poll(time.time())] == [f"Et{n}" for n in range(6, 21)]
    assert problems == ["switch_backlog"] * 6


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"address": "leaf"}, "should be HOST:PORT"),
        ({"username": "u"}, "both username and password"),
        ({"username": "u", "password": {"env": "NO_SUCH_VARIABLE"}}, "NO_SUCH_VARIABLE is not set"),
        ({"username": "u", "password": {"file": __file__}}, "printable ASCII"),
        ({"tls": {"ca_file": "no-such.pem"}}, "cannot read no-such.pem"),
        ({"tls": {"ca_file": __file__}}, "holds no PEM certificate"),
        ({"tls": {"cert_file": __file__}}, "both tls.cert_file and tls.key_file"),
        ({"tls": {"cert_file": __file__, "key_file": __file__}}, "no unencrypted PEM pair"),
        ({"tls": {"ca_file": __file__}, "plaintext": True}, "not both"),
    ],
)
def test_wrong_settings_are_refused_before_any_connection(serve, connect, settings, complaint):
    with pytest.raises(FabricwatchError, match=complaint):
        connect(serve(only_marks), **settings)


def test_a_missing_extra_names_its_install_command(serve, connect, monkeypatch):
    server = serve(only_marks)
    monkeypatch.delattr(fabricwatch.sources.switch, "gnmi_wire")
    monkeypatch.setitem(sys.modules, "fabricwatch.sources.switch.gnmi_wire", None)
    with pytest.raises(FabricwatchError, match=r"fabricwatch\[gnmi\]"):
        connect(server)
