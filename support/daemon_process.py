"""The real daemon as a child process on loopback, for tests and benchmarks.

with Daemon(tmp_path, "--logs", f"{tmp_path}/*.log", config="[stall]\\nfloor = 1") as daemon:
    daemon.wait_until(lambda: daemon.firing("SilentStall"), "a stall")
"""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from support.planted import command_line
from support.services import DEADLINE, wait_for

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url):
    """The status and body of a GET, never through a proxy."""
    try:
        with _OPENER.open(url, timeout=DEADLINE) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


class Daemon:
    """Keeps its state, log and an empty sysfs under ``folder/daemon``. Later flags win over those.

    ``config`` is TOML. ``env`` is added to the environment. ``planted`` is as in ``support.planted``.
    """

    def __init__(self, folder, *flags, config="", env=None, planted=(), defaults=True):
        self.folder = folder / "daemon"
        self.state = self.folder / "state"
        (self.folder / "sys").mkdir(parents=True, exist_ok=True)
        (self.folder / "config.toml").write_text(config)
        own = ["--listen", "127.0.0.1:0", "--state-dir", self.state, "--sysfs-root", self.folder / "sys"]
        own += ["--config", self.folder / "config.toml"]
        self.flags = [*(own if defaults else []), *flags]
        self.env, self.planted = env or {}, list(planted)
        self.process = self.url = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def launch(self):
        command = command_line("run", *self.flags, planted=self.planted)
        with (self.folder / "stderr").open("wb") as stderr:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stderr=stderr, env=os.environ | self.env
            )
        return self

    def start(self):
        """Returns once it serves. Also after a stop or a kill."""
        return self.launch().wait_until_serving()

    def wait_until_serving(self):
        try:
            found = self.wait_until(lambda: re.search(r"serving .* on (\S+)\n", self.log()), "the daemon")
        except BaseException:
            self.kill()
            raise
        self.url = found[1]
        return self

    def stop(self):
        """SIGTERM. Returns the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(DEADLINE)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def wait_until(self, check, what):
        def checked():
            assert self.process.poll() is None, f"the daemon has exited:\n{self.log()}"
            return check()

        try:
            return wait_for(checked, what)
        except BaseException:
            print(self.log(), file=sys.stderr)
            raise

    def let_pass(self, seconds):
        """Returns once the rules have run over that much more time."""
        name = "last_evaluation_timestamp_seconds"
        until = self.metric(name) + seconds
        self.wait_until(lambda: self.metric(name) >= until, "the rules to run")

    def log(self):
        return (self.folder / "stderr").read_text()

    def get(self, path):
        return fetch(self.url + path)

    def status(self):
        return json.loads(self.get("/api/v1/status")[1])

    def alerts(self, name=None):
        """Firing and resolved."""
        return [alert for alert in self.status()["alerts"] if name in (None, alert["name"])]

    def firing(self, name=None):
        return [alert for alert in self.alerts(name) if alert["state"] == "firing"]

    def blind_spots(self):
        return "\n".join(self.status()["blind_spots"])

    def samples(self, part=""):
        """Those whose line holds that text. Parsing is slow, and tests ask again and again."""
        lines = [line for line in self.get("/metrics")[1].split("\n") if part in line]
        families = text_string_to_metric_families("\n".join(lines))
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the series with these labels, or None without any. The prefix may be left out."""
        names = name, f"fabricwatch_{name}"
        values = [
            s.value for s in self.samples(name) if s.name in names and labels.items() <= s.labels.items()
        ]
        return sum(values) if values else None
