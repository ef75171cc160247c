"""``top`` against the real daemon."""

import re
import subprocess
import sys
import termios
import threading

import pytest

from fabricwatch.config import RunConfig
from fabricwatch.errors import FabricwatchError
from fabricwatch.serving.server import Server, text
from fabricwatch.top import client
from fabricwatch.top import screen as live_view
from fabricwatch.top.access import client_for
from support.daemon_process import Daemon
from support.fake_job import FakeJob
from support.fake_sysfs import FakeSysfs
from support.planted import limits
from support.services import DEADLINE, free_port, program
from support.terminal_process import InTerminal

QUICK = limits(live_view, POLL=0.1, REDRAW=0.1)
BUILD = 'fabricwatch_build_info{version="9"} 1'


def top(*arguments):
    command = [sys.executable, "-m", "fabricwatch", "top", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)


def test_the_live_view_shows_a_hang_and_outlives_the_daemon(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    FakeSysfs(tmp_path / "sys").add("mlx5_0")
    flags = "--listen", address, "--logs", f"{tmp_path}/logs/*", "--sysfs-root", tmp_path / "sys"
    daemon = Daemon(tmp_path, *flags, config="[stall]\nfloor = 1\nstartup_steps = 3")
    with InTerminal("top", address, planted=[QUICK]) as terminal:
        mode = termios.tcgetattr(terminal.slave)
        terminal.shows("NO DAEMON: Connection refused")
        with daemon, FakeJob(tmp_path / "logs", 4) as job:
            assert "Laggards" not in terminal.shows("running")
            daemon.wait_until(lambda: (daemon.status()["jobs"][0]["step"] or 0) > 12, "steps")
            job.hang(missing=2)
            terminal.shows("rank_missing: rank 2 on node-a")
            screen = terminal.shows("Blind spots")
            assert re.search(r"Laggards \(1\)\s+rank 2 on node-a never called collective", screen)
            assert re.search(r"stalled +4/4", screen)
            assert "mlx5_0" in screen
            assert len(screen.split("\n")) <= 24
            daemon.stop()
            terminal.shows("Shown as it was")
            daemon.start()
            terminal.shows("The daemon is back")
        terminal.process.terminate()
        assert terminal.finish() == 0
        assert termios.tcgetattr(terminal.slave) == mode
        assert "\x1b[?1049l" in terminal.output()


@pytest.mark.real_service
def test_one_frame_from_a_daemon_with_a_token_and_mutual_tls(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [program("openssl"), *request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    (tmp_path / "token").write_text("s3cret\n")
    address = f"127.0.0.1:{free_port()}"
    open_ = f'[run]\nlisten = "{address}"\ntls = {{ cert_file = "{cert}", key_file = "{key}", ca_file = "{cert}" }}\n'
    (tmp_path / "no-token.toml").write_text(open_)
    with Daemon(
        tmp_path, "--listen", address, config=f'{open_}token = {{ file = "{tmp_path}/token" }}'
    ) as daemon:
        shown = top("--config", daemon.folder / "config.toml")
        refused = top("--config", tmp_path / "no-token.toml")
        with pytest.raises(FabricwatchError, match="not trusted"):
            client.Client(f"https://{address}").read()
    assert (shown.returncode, shown.stderr) == (0, "")
    assert "Nothing seen yet" in shown.stdout
    assert "\x1b" not in shown.stdout
    assert (refused.returncode, refused.stdout) == (2, "")
    assert refused.stderr.endswith("HTTP 401: give its run.token with --config\n")


@pytest.mark.parametrize(
    ("listen", "url"),
    [
        (RunConfig().listen, "http://127.0.0.1:9478"),
        (":1", "http://127.0.0.1:1"),
        ("[::]:1", "http://[::1]:1"),
    ],
)
def test_the_default_url_is_where_the_daemon_listens(listen, url):
    assert client_for(None, RunConfig(listen=listen)).url == url


@pytest.mark.parametrize("url", ["", "ftp://a", "http://a:port", "http://user:s3cret@a", "http://["])
def test_a_wrong_url_is_refused_without_being_quoted(url):
    with pytest.raises(
        FabricwatchError, match=r"^the URL should look like http://HOST:PORT, with no password$"
    ):
        client.Client(url)


@pytest.mark.parametrize(
    ("metrics", "status", "message"),
    [
        (text(200, "<html>"), None, "not those of a fabricwatch daemon"),
        (text(200, "fabricwatch_build_info{"), None, "not those of a fabricwatch daemon"),
        (text(302, ""), None, "HTTP 302"),
        (text(200, "x" * 5000), None, "larger than the limit"),
        (text(200, BUILD), text(200, '{"jobs": 1}'), r"this version reads \(the daemon is 9\)"),
        (None, None, "no complete answer within"),
    ],
)
def test_what_is_no_daemon_gets_a_clear_error(monkeypatch, metrics, status, message):
    monkeypatch.setattr(client, "MAX_BYTES", 4096)
    monkeypatch.setattr(client, "DEADLINE", DEADLINE if metrics else 0.1)
    routes = {"/metrics": lambda _: metrics, "/api/v1/status": lambda _: status}
    with Server("127.0.0.1:0", routes, lambda: None) as server:
        if metrics:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(FabricwatchError, match=message):
            client.Client(server.address).read()
        if metrics:
            server.shutdown()
