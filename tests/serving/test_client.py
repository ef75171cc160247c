"""The guards that every HTTP request has. tests/sources/node/test_scrape.py has more broken responses."""

import base64
import os
import socket
import subprocess
import sys
import threading

import pytest

from fabricwatch.serving.client import Endpoint, RequestFailed, TooLarge, TooSlow
from support.scripted_server import ScriptedServer, answer
from support.services import DEADLINE, wait_for


@pytest.fixture
def server(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with ScriptedServer(answer(b"hello")) as server:
        yield server


@pytest.fixture
def look_ups(server, monkeypatch):
    """Every name leads to loopback. The list holds those that were asked for."""
    names, real = [], socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda name, *rest: names.append(name) or real("127.0.0.1", *rest)
    )
    return names


def get(endpoint, deadline=DEADLINE, **options):
    return endpoint.request("GET", "/x", deadline=deadline, max_bytes=5, **options)


def no_request_is_left():
    return all(thread.name != "http-request" for thread in threading.enumerate())


def test_a_body_may_be_as_large_as_the_limit_and_no_larger(server):
    endpoint = Endpoint(f"http://{server.target}")
    assert get(endpoint).body == b"hello"
    server.answer = answer(b"hello!")
    with pytest.raises(TooLarge):
        get(endpoint)


def test_an_unwanted_body_is_not_waited_for(server):
    server.answer, server.drips = b"HTTP/1.1 503 Busy\r\nRetry-After: 7\r\n\r\n", True
    reply = get(Endpoint(f"http://{server.target}"))
    assert (reply.status, reply.headers["retry-after"], reply.body) == (503, "7", b"")


def test_a_redirect_is_not_followed(server):
    server.answer = answer(b"", "307 Moved", f"Location: http://{server.target}/other\r\n")
    assert get(Endpoint(f"http://{server.target}")).status == 307
    assert len(server.requests) == 1


def test_a_hung_look_up_holds_one_thread_and_sends_nothing_late(server, monkeypatch):
    released, real = threading.Event(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *asked: released.wait(DEADLINE) and real(*asked))
    endpoint = Endpoint(f"http://{server.target}")
    with pytest.raises(TooSlow):
        get(endpoint, 0.05)
    with pytest.raises(RequestFailed, match="still stuck"):
        get(endpoint, 0.05)
    released.set()
    assert get(endpoint).body == b"hello"
    assert sum(map(bool, server.requests)) == 1


@pytest.mark.parametrize(("use_proxy", "no_proxy"), [(False, ""), (True, "n7.invalid")])
def test_a_proxy_is_used_only_where_it_is_wanted(server, look_ups, monkeypatch, use_proxy, no_proxy):
    monkeypatch.setenv("http_proxy", f"http://{server.target}")
    monkeypatch.setenv("no_proxy", no_proxy)
    get(Endpoint(f"http://n7.invalid:{server.server_address[1]}", use_proxy=use_proxy))
    assert look_ups == ["n7.invalid"]
    assert server.requests[0].startswith("GET /x ")


def test_a_tunnel_gets_only_the_proxys_credentials_and_ends_at_the_deadline(server, look_ups, monkeypatch):
    monkeypatch.setenv("https_proxy", f"me:p%40ss@{server.target}")
    server.answer, server.drips = b"HTTP/1.1 200 OK\r\nServer: ", True
    with pytest.raises(TooSlow):
        get(Endpoint("https://you:secret@n7.invalid", use_proxy=True), 0.5)
    wait_for(no_request_is_left, "the request to end")
    (request,) = wait_for(lambda: server.requests, "the request")
    assert request.startswith("CONNECT n7.invalid:443 ")
    assert f"Proxy-Authorization: Basic {base64.b64encode(b'me:p@ss').decode()}" in request
    assert request.count("Authorization") == 1


@pytest.mark.parametrize("proxy", ["socks5://me:secret@127.0.0.1", "http://me:secret@127.0.0.1:port"])
def test_a_wrong_proxy_is_named_without_being_quoted(look_ups, monkeypatch, proxy):
    monkeypatch.setenv("http_proxy", proxy)
    with pytest.raises(RequestFailed, match=r"^http_proxy should look like http://HOST:PORT$"):
        get(Endpoint("http://n7.invalid", use_proxy=True))
    assert look_ups == []


def test_a_malformed_header_puts_no_url_in_the_log(server):
    server.answer = answer(b"", headers="not a header\r\n")
    script = (
        "import logging, sys; from fabricwatch.serving.client import Endpoint; logging.basicConfig();"
        "Endpoint(sys.argv[1]).request('GET', '/', deadline=30, max_bytes=100)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, f"http://{server.target}?token=secret"], capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("host", "local"),
    [
        ("127.0.0.2", True),
        ("[::1]", True),
        ("0.0.0.0", True),
        ("a.localhost.", True),
        ("notlocalhost", False),
    ],
)
def test_this_host_is_known_by_its_name(host, local):
    assert Endpoint(f"http://{host}").is_local == local


def test_neither_the_help_nor_a_sidecar_that_asks_nobody_loads_the_library():
    script = (
        "import sys, fabricwatch.daemon.service; from fabricwatch.cli import app;"
        "app(['--help'], standalone_mode=False); sys.exit('urllib3' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
