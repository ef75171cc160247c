"""Tokens and TLS, towards Prometheus and on the daemon's own endpoint."""

import ssl
import subprocess
import urllib.error
import urllib.request

import pytest

from fabricwatch.checking import checked
from fabricwatch.config import FleetConfig, RunConfig
from fabricwatch.errors import FabricwatchError
from fabricwatch.fleet.client import Prometheus
from fabricwatch.serving.access import WITHHELD, Access, servable
from fabricwatch.verdict import Evidence, Incident, Report
from support.daemon_process import Daemon
from support.services import DEADLINE, program
from tests.fleet.front import Front

pytestmark = pytest.mark.real_service


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -out cert -keyout key"
    names = "-addext", "subjectAltName=IP:127.0.0.1,DNS:metrics.example"
    subprocess.run(
        [program("openssl"), *request.split(), *names], cwd=folder, check=True, capture_output=True
    )
    return {
        "cert_file": str(folder / "cert"),
        "key_file": str(folder / "key"),
        "ca_file": str(folder / "cert"),
    }


def test_prometheus_is_asked_with_the_current_token_over_mutual_tls(past, tls, tmp_path):
    (token := tmp_path / "token").write_text("first\n")
    with Front(past.url, Access(checked(RunConfig, {"tls": tls})).tls) as front:
        named = tls | {"server_name": "metrics.example"}
        server = Prometheus(front.url, checked(FleetConfig, {"tls": named, "token": {"file": token}}))
        assert server.now() > 0
        token.write_text("second")
        assert server.now() > 0
        assert front.authorizations == ["Bearer first", "Bearer second"]
        for wrong in ({}, {"ca_file": tls["ca_file"]}, tls | {"server_name": "other.example"}):
            with pytest.raises(FabricwatchError, match="cannot query Prometheus at 127"):
                Prometheus(front.url, checked(FleetConfig, {"tls": wrong, "token": {"file": token}})).now()
        assert len(front.authorizations) == 2


def test_a_refusal_names_the_setting_and_never_the_secret(past, tmp_path):
    (token := tmp_path / "token").write_text("s3cret")
    with Front(past.url) as front:
        for status, body, said in [
            (401, b"no", "HTTP 401: check fleet.token"),
            (403, b'{"status": "error", "error": "bad token s3cret"}', "bad token ***"),
            (302, b"", "redirects are not followed"),
        ]:
            front.change = lambda *_, answer=(status, body): answer
            with pytest.raises(FabricwatchError) as raised:
                Prometheus(front.url, checked(FleetConfig, {"token": {"file": token}})).now()
            assert str(raised.value).endswith(said)
        with pytest.raises(FabricwatchError) as raised:
            Prometheus(front.url.replace("//", "//me:s3cret@"), FleetConfig()).now()
        assert "s3cret" not in str(raised.value)
        assert front.authorizations[-1] == "Basic bWU6czNjcmV0"


def test_the_watchers_endpoint_takes_a_token_and_tls(past, tls, tmp_path):
    (tmp_path / "token").write_text("s3cret")
    config = f"""[run]
    token.file = "{tmp_path}/token"
    tls = {{ cert_file = "{tls["cert_file"]}", key_file = "{tls["key_file"]}" }}"""
    trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=tls["ca_file"]))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)

    def status(path, token):
        request = urllib.request.Request(watcher.url + path, headers={"Authorization": f"Bearer {token}"})
        try:
            with opener.open(request, timeout=DEADLINE) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code

    with Daemon(tmp_path, "--prometheus", past.url, config=config) as watcher:
        paths = "/metrics", "/api/v1/status", "/healthz"
        assert [status(path, "s3cret") for path in paths] == [200, 200, 200]
        assert [status(path, "s3cre") for path in paths] == [401, 401, 200]


@pytest.mark.parametrize(
    ("run", "served"),
    [
        ({}, True), ({"listen": "[::1]:9478"}, True), ({"listen": "localhost:9478"}, True),
        ({"listen": ":9478"}, False), ({"listen": "0.0.0.0:9478"}, False), ({"listen": "gpu-01:9478"}, False),
        ({"listen": ":9478", "serve_evidence": True}, True),
    ],
)  # fmt: skip
def test_log_text_goes_beyond_loopback_only_when_asked(run, served):
    incident = Incident("unknown", "unproven", "it hangs", "look", [Evidence("job.log", 7, "private")])
    report = servable(
        Report(incidents=[incident], blind_spots=["skipped a.log: private"]), checked(RunConfig, run)
    )
    assert ("private" in repr(report)) == served
    assert report.incidents[0].evidence == [Evidence("job.log", 7, "private" if served else WITHHELD)]


@pytest.mark.parametrize(
    ("tls", "problem"),
    [({"key_file": "k"}, "needs cert_file"), ({"cert_file": "/nonexistent"}, "cannot use /nonexistent")],
)
def test_a_wrong_tls_setting_is_named(tls, problem):
    with pytest.raises(FabricwatchError, match=f"run.tls: .*{problem}"):
        Access(checked(RunConfig, {"tls": tls}))
    with pytest.raises(FabricwatchError, match=f"fleet.tls: .*{problem}"):
        Prometheus("https://127.0.0.1:1", checked(FleetConfig, {"tls": tls}))
    with pytest.raises(FabricwatchError, match="needs an https"):
        Prometheus("http://127.0.0.1:1", checked(FleetConfig, {"tls": tls}))
