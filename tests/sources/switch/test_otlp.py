import datetime
import sys
import threading
import time

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as messages
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, MetricExportResult
from opentelemetry.sdk.resources import Resource

from fabricwatch.checking import checked
from fabricwatch.config import Otlp
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.switch import otlp
from support.services import DEADLINE, wait_for

TABLES = Tables()
METHOD = f"/{otlp.SERVICE}/Export"
DIRECT = (("grpc.enable_http_proxy", 0),)


@pytest.fixture
def problems():
    return []


@pytest.fixture
def listen(problems):
    receivers = []

    def start(address="127.0.0.1:0", **tls):
        receivers.append(
            otlp.OtlpReceiver(checked(Otlp, {"listen": address, "tls": tls}), TABLES, problems.append)
        )
        return receivers[-1]

    yield start
    for receiver in receivers:
        receiver.close()


@pytest.fixture
def certificate(tmp_path):
    key = ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=localhost"), datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    (tmp_path / "cert").write_bytes(signed.public_bytes(pem))
    (tmp_path / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return {"cert_file": tmp_path / "cert", "key_file": tmp_path / "key"}


def sdk_export(target, marked=42, **options):
    """One export by the real SDK, over a connection of its own."""
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], Resource({"net.host.name": "leaf1"}), shutdown_on_exit=False)
    meter, queue = provider.get_meter("switch"), {"interface": "swp1", "tc": 3}
    meter.create_gauge("nvswitch_interface_tc_tx_ecn_marked_tc").set(marked, queue)
    bounds = [959, 2495, 4031]
    meter.create_histogram(
        "nvswitch_histogram_interface_egress_buffer", explicit_bucket_boundaries_advisory=bounds
    ).record(3000, queue)
    exporter = OTLPMetricExporter(
        target, insecure="credentials" not in options, channel_options=DIRECT, **options
    )
    try:
        return exporter.export(reader.get_metrics_data()) == MetricExportResult.SUCCESS
    finally:
        exporter.shutdown()


def request(*ports, switch="leaf1"):
    message = messages.ExportMetricsServiceRequest()
    group = message.resource_metrics.add()
    group.resource.attributes.add(key="net.host.name").value.string_value = switch
    gauge = group.scope_metrics.add().metrics.add(name="nvswitch_interface_if_in_discards").gauge
    for port in ports:
        gauge.data_points.add(as_int=0).attributes.add(key="interface").value.string_value = port
    return message.SerializeToString()


def send(receiver, data, credentials=None, **options):
    target = receiver.target.replace("127.0.0.1", "localhost")
    with (
        grpc.secure_channel(target, credentials, DIRECT)
        if credentials
        else grpc.insecure_channel(receiver.target, DIRECT) as channel
    ):
        try:
            return messages.ExportMetricsServiceResponse.FromString(
                channel.unary_unary(METHOD)(data, timeout=DEADLINE, **options)
            )
        except grpc.RpcError as error:
            return error.code()


def test_the_sdk_delivers_counters_and_histograms_with_gzip(listen, problems):
    receiver = listen()
    assert sdk_export(receiver.target, compression=grpc.Compression.Gzip)
    marked, histogram, peak = receiver.poll(time.time())
    assert (marked.name, marked.switch, marked.port, marked.queue, marked.value) == (
        "ecn_marked_packets",
        "leaf1",
        "swp1",
        "3",
        42,
    )
    assert (histogram.counts, peak.value) == ([0, 0, 1, 0], 2495)
    assert receiver.poll(time.time()) == problems == []


def test_silence_is_an_error_until_the_switch_returns(listen):
    receiver = listen()
    assert sdk_export(receiver.target)
    receiver.poll(heard := receiver.last_heard()["leaf1"])
    with pytest.raises(FabricwatchError, match="no switch has sent"):
        receiver.poll(heard + otlp.SILENT_AFTER + 1)
    assert sdk_export(receiver.target, marked=43)
    assert receiver.poll(time.time())[0].value == 43
    assert receiver.last_heard()["leaf1"] > heard


def test_a_port_is_held_by_one_receiver_and_freed_on_close(listen):
    first = listen()
    with pytest.raises(FabricwatchError, match="already in use"):
        listen(first.target)
    assert sdk_export(first.target)
    first.close()
    assert sdk_export(listen(first.target).target)


def test_with_a_ca_only_senders_with_a_certificate_are_heard(listen, certificate):
    cert, key = (path.read_bytes() for path in certificate.values())
    anonymous = grpc.ssl_channel_credentials(cert)
    assert send(listen(**certificate), request("swp1"), anonymous) == messages.ExportMetricsServiceResponse()
    receiver = listen(**certificate, ca_file=certificate["cert_file"])
    assert (
        send(receiver, request("swp1"))
        == send(receiver, request("swp1"), anonymous)
        == grpc.StatusCode.UNAVAILABLE
    )
    assert receiver.last_heard() == {}
    assert sdk_export(
        receiver.target.replace("127.0.0.1", "localhost"),
        credentials=grpc.ssl_channel_credentials(cert, key, cert),
    )


def test_wrong_tls_settings_are_named(listen, certificate, tmp_path):
    cert, key = certificate.values()
    for tls, cause in (
        ({"ca_file": cert}, "needs both"),
        ({"cert_file": cert, "key_file": tmp_path / "none"}, "cannot read"),
        ({"cert_file": key, "key_file": cert}, "PEM certificate"),
        ({**certificate, "ca_file": key}, "holds no"),
    ):
        with pytest.raises(FabricwatchError, match=cause):
            listen(**tls)


@pytest.mark.parametrize(
    ("size", "compression"), [(9, None), (9 << 20, None), (9 << 20, grpc.Compression.Gzip)]
)
def test_a_malformed_or_oversized_message_is_counted_and_dropped(listen, problems, size, compression):
    receiver = listen()
    data = b"\xff" * size if size < 100 else request("swp1") * (size // len(request("swp1")))
    assert isinstance(send(receiver, data, compression=compression), grpc.StatusCode)
    wait_for(lambda: receiver.poll(time.time()) or problems, "the count")
    send(receiver, request("swp2"))
    assert [event.port for event in receiver.poll(time.time())] == ["swp2"]
    assert problems == ["bad_message"]


def test_one_bad_point_does_not_hide_the_others(listen, problems):
    receiver = listen()
    assert send(receiver, request("", "swp2", switch="")).partial_success.rejected_data_points == 1
    assert [(e.switch, e.port, e.value) for e in receiver.poll(time.time())] == [("127.0.0.1", "swp2", 0)]
    assert problems == ["bad_message"]


def test_the_buffer_and_the_list_of_senders_are_bounded(listen, problems, monkeypatch):
    monkeypatch.setattr(otlp, "MAX_BUFFERED", 3)
    monkeypatch.setattr(otlp, "MAX_SENDERS", 2)
    receiver = listen()
    answers = [send(receiver, request("swp1", switch=name)) for name in "abcd"]
    assert answers[3] == grpc.StatusCode.UNAVAILABLE
    assert (len(receiver.poll(time.time())), list(receiver.last_heard()), problems) == (
        3,
        ["b", "c"],
        ["buffer_full"],
    )


def test_a_stalled_sender_delays_no_other_and_is_cut_off(listen):
    receiver, done = listen(), threading.Event()
    with grpc.insecure_channel(receiver.target, DIRECT) as channel:
        stalled = channel.stream_unary(METHOD).future(iter(done.wait, True))
        try:
            assert sdk_export(receiver.target)
            wait_for(
                lambda: not receiver.poll(time.time() + otlp.MESSAGE_DEADLINE + 1) and stalled.done(),
                "the cut",
            )
            assert stalled.code() == grpc.StatusCode.CANCELLED
        finally:
            done.set()


def test_a_missing_extra_names_its_install_command(listen, monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(FabricwatchError, match=r"fabricwatch\[otlp\]"):
        listen()
