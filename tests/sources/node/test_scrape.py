import base64
import gzip
import os
import subprocess
import threading
from contextlib import suppress

import pytest

from fabricwatch.config import Exporter, RunConfig
from fabricwatch.daemon.channels import counter_workers
from fabricwatch.daemon.workers import Shared
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.counter_names import CounterNames
from fabricwatch.sources.node import scrape
from fabricwatch.sources.node.scrape import Scraper
from fabricwatch.sources.node.sysfs import NicReader
from support.fake_sysfs import FakeSysfs
from support.logs import tables
from support.scripted_server import ScriptedServer, answer
from support.services import free_port, program, wait_for

NAMES = CounterNames()
SAMPLE = b'rdma_np_cnp_sent_total{device="mlx5_0",port="1"} 123\n'
GZIP = "Content-Encoding: gzip\r\n"


@pytest.fixture(autouse=True)
def _no_proxy_settings(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def server():
    with ScriptedServer(answer(SAMPLE)) as server:
        yield server


def scraper_of(server, **options):
    return Scraper(f"http://{server.target}", NAMES, "n1", **options)


def test_samples_get_the_local_host_and_the_time_unless_they_have_their_own(server):
    server.answer = answer(
        SAMPLE + b'rdma_np_cnp_sent_total{instance="n2:9879",device="mlx5_0"} 4 1700000000000\n'
    )
    events = scraper_of(server).poll(50.0)
    assert [(e.host, e.time, e.source) for e in events] == [
        ("n1", 50.0, server.target),
        ("n2", 1.7e9, server.target),
    ]
    assert server.requests[0].startswith("GET /metrics ")


def test_bad_lines_are_counted_and_cost_nothing_else(server):
    server.answer = answer(
        b'up 1\n# a remark\n\nrdma_np_cnp_sent_total{device\n\xff\xfe\nup{a="\xff"} 1\n' + SAMPLE
    )
    scraper = scraper_of(server)
    assert [len(scraper.poll(now)) for now in (0, 1)] == [1, 1]
    assert scraper.bad_lines == 4


def test_gzip_is_unpacked(server):
    server.answer = answer(gzip.compress(SAMPLE), headers=GZIP)
    assert scraper_of(server).poll(0)[0].value == 123


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (answer(b"", "503 Busy"), "HTTP 503"),
        (answer(b"", "302 Found", "Location: /other\r\n"), "HTTP 302: redirects are not followed"),
        (answer(b"<html>Exporter</html>"), "the response is not Prometheus text"),
        (answer(SAMPLE)[:-2], "the response was cut short"),
        (
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nff\r\n" + SAMPLE,
            "the response was cut short",
        ),
        (answer(gzip.compress(SAMPLE)[:-9], headers=GZIP), "the response was cut short"),
        (answer(SAMPLE, headers=GZIP), "the response is not valid gzip"),
        (answer(SAMPLE * 100), "the response is larger than the limit of 1,000 bytes"),
        (
            answer(gzip.compress(SAMPLE * 100), headers=GZIP),
            "the response is larger than the limit of 1,000 bytes",
        ),
        (b"SSH-2.0\r\n", "not a valid HTTP exchange"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_scrape_is_one_line_without_secrets_and_the_next_can_succeed(server, response, cause):
    scraper = Scraper(f"http://me:secret@{server.target}/metrics?token=secret", NAMES, "n1", max_bytes=1000)
    server.answer = response
    with pytest.raises(FabricwatchError) as caught:
        scraper.poll(0)
    assert str(caught.value) == f"cannot scrape {server.target}: {cause}"
    assert len(server.requests) == 1
    server.answer = answer(SAMPLE)
    assert scraper.poll(1)


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nServer: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_a_server_that_drips_is_given_up_on_and_its_connection_closed(server, start):
    server.answer, server.drips = start, True
    with pytest.raises(FabricwatchError, match=r"no complete answer within 0\.2 s"):
        scraper_of(server, deadline=0.2).poll(0)
    wait_for(lambda: all(t.name != "http-request" for t in threading.enumerate()), "the request to end")


def test_a_closed_port_is_an_error():
    with pytest.raises(FabricwatchError, match="Connection refused"):
        Scraper(f"http://127.0.0.1:{free_port()}/metrics", NAMES, "n1").poll(0)


def test_credentials_become_basic_auth(server):
    scraper = Scraper(f"http://me:p%40ss@{server.target}/metrics", NAMES, "n1")
    scraper.poll(0)
    assert f"Authorization: Basic {base64.b64encode(b'me:p@ss').decode()}" in server.requests[0]
    assert scraper.target == server.target


def test_loopback_is_never_sent_to_a_proxy(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    assert scraper_of(server).poll(0)


def test_another_hosts_samples_are_its_own_and_come_through_the_proxy(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{server.target}")
    assert Scraper("http://n7.invalid:9100/metrics", NAMES, "n1").poll(0)[0].host == "n7"
    assert server.requests[0].startswith("GET http://n7.invalid:9100/metrics ")


@pytest.mark.parametrize(
    ("url", "target"), [("https://n7.invalid/x", "n7.invalid:443"), ("http://[::1]:9100", "[::1]:9100")]
)
def test_the_target_is_host_and_port(url, target):
    assert Scraper(url, NAMES, "n1").target == target


@pytest.mark.parametrize("url", ["n7:9100", "ftp://n7/", "http://me:secret@n7:port/", "http://[::1"])
def test_a_wrong_url_is_refused_without_being_repeated(url):
    with pytest.raises(FabricwatchError, match=r"^a scrape URL should look like http://HOST:PORT/metrics$"):
        Scraper(url, NAMES, "n1")


@pytest.mark.real_service
def test_the_real_node_exporter_agrees_with_our_own_reading_of_sysfs(tmp_path):
    tree = FakeSysfs(tmp_path / "sys")
    tree.add("mlx5_0")
    files = ["port_rcv_data", "port_xmit_data", "port_rcv_packets", "port_xmit_packets", "port_xmit_wait"]
    for number, file in enumerate(files, 1):
        tree.set("mlx5_0", f"counters/{file}", 123_456_789 * number)
    (tmp_path / "pause.prom").write_text(
        'rdma_roce_pfc_pause_duration_total{device="mlx5_0",port="1",direction="rx",priority="3"} 2500000\n'
    )
    address = f"127.0.0.1:{free_port()}"
    command = [
        program("prometheus-node-exporter"),
        f"--web.listen-address={address}",
        f"--path.sysfs={tree.root}",
        "--collector.disable-defaults",
        "--collector.infiniband",
        "--collector.textfile",
        f"--collector.textfile.directory={tmp_path}",
    ]
    scraper = Scraper(f"http://{address}/metrics", NAMES, "n1")

    def scrape():
        with suppress(FabricwatchError):
            return scraper.poll(7.0)

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as exporter:
        try:
            scraped = wait_for(scrape, "node_exporter")
        finally:
            exporter.kill()

    def moving(events):
        counters = [e for e in events if getattr(e, "value", 0)]
        return {(e.name, e.time, e.host, e.device, e.port, e.value, e.sticks_at) for e in counters}

    own = moving(NicReader(tree.root, "n1", NAMES).poll(7.0))
    assert len(own) == len(files)
    assert moving(scraped) == own | {("pause_seconds", 7.0, "n1", "mlx5_0", "1", 2.5, None)}
    assert scraper.bad_lines == 0


def test_an_exporter_that_sweeps_a_fabric_gets_time_to_answer_and_then_a_rest(server, monkeypatch):
    monkeypatch.setattr(scrape, "DEADLINE_SECONDS", 0.05)
    # The rest of the answer takes a quarter of a second or more to come.
    server.answer, server.drips = answer(SAMPLE + b"#" + b"x" * 25)[:-25], True
    scraper = scraper_of(server)
    with pytest.raises(FabricwatchError):
        scraper.poll(0)
    assert [len(scraper.poll(now)) for now in (1, 2)] == [1, 1]
    run = RunConfig(scrape=[url := f"http://{server.target}"], exporters=[Exporter(url=url, interval=300)])
    *_, worker, own_pace = counter_workers(run, "n1", tables(), Shared(None, None, None, None))
    assert [worker.pause(took) for took in (0.25, 10)] == [0.75, 40]
    assert own_pace.pause(10) == 290
