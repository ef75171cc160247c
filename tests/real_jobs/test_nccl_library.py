"""The real NCCL library's own log lines, with each kind of timestamp and destination."""

import json
import os
import socket
import subprocess
import time

import pytest

from tests.real_jobs.tools import HERE, fabricwatch, real_python

STAMPS = {
    "default": None,
    "milliseconds": "[%F %T.%3f] ",
    "iso": "[%FT%T.%6f%z]_",
    "epoch": "[%s.%6f] ",
    "none": "",
}


def write_log(log, stamp, destination):
    """Writes the log and returns the pid of the process that wrote it."""
    environment = os.environ | {"NCCL_DEBUG": "INFO", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    if STAMPS[stamp] is not None:
        environment |= {"NCCL_DEBUG_TIMESTAMP_FORMAT": STAMPS[stamp], "NCCL_DEBUG_TIMESTAMP_LEVELS": "ALL"}
    if destination == "file":
        environment["NCCL_DEBUG_FILE"] = str(log)
    with open(log if destination == "stdout" else os.devnull, "wb") as output:
        child = subprocess.Popen([real_python(), HERE / "nccl_lines.py"], env=environment, stdout=output)
    try:
        assert child.wait(120) == 0
    finally:
        child.kill()
    return child.pid


@pytest.mark.parametrize("destination", ["stdout", "file"])
@pytest.mark.parametrize("stamp", STAMPS)
def test_real_lines_give_their_host_pid_and_time(tmp_path, monkeypatch, stamp, destination):
    # Far from UTC, so that a stamp read in the wrong zone cannot pass.
    monkeypatch.setenv("TZ", "XXX-5:30")
    log = tmp_path / "nccl.log"
    before = int(time.time())
    pid = write_log(log, stamp, destination)
    after = time.time()

    result = fabricwatch("parse", "--format", "jsonl", log)

    assert result.returncode == 0, result.stderr
    events = [json.loads(line) for line in result.stdout.splitlines()]
    process = (socket.gethostname().partition(".")[0], pid)
    (warning,) = [e for e in events if e["kind"] == "warning" and "comm argument is NULL" in e["text"]]
    assert (warning["host"], warning["pid"]) == process
    if stamp == "none":
        assert warning["time"] is None
    else:
        assert before <= warning["time"] <= after
    (bootstrap,) = [e for e in events if e["kind"] == "setup" and e["name"] == "bootstrap"]
    assert (bootstrap["host"], bootstrap["pid"]) == process
    assert "lo" in bootstrap["value"]
