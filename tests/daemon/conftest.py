import contextlib
import subprocess
import sys

import pytest

from support.daemon_process import Daemon
from support.fake_job import FakeJob
from support.fake_receiver import FakeReceiver

CONFIG = """
stall = { floor = 1.5, startup_steps = 3, critical_after = 2 }
ecn.keep_firing_for = 0.2
pause.keep_firing_for = 0.2
buffer.for = 0
run.host = "node-a"
run.counter_interval = 0.1
run.evaluation_interval = 0.1
run.save_interval = 0.5
"""


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def logs(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    return folder


@pytest.fixture
def run(tmp_path, logs, stack):
    """Starts the real daemon on ``logs``, with short timers. It must meet no internal error, unless one is planted."""

    def start(*flags, config="", follow=True, bugs=False, **options):
        flags = [*(["--logs", logs / "*.log"] if follow else []), *flags]
        daemon = stack.enter_context(Daemon(tmp_path, *flags, config=CONFIG + config, **options))

        def has_no_traceback():
            assert bugs or "Traceback" not in daemon.log(), daemon.log()

        stack.callback(has_no_traceback)
        return daemon

    return start


@pytest.fixture
def processes(stack):
    """Two idle processes, to stand for ranks."""
    children = []
    for _ in range(2):
        children.append(
            stack.enter_context(subprocess.Popen([sys.executable, "-Sc", "input()"], stdin=subprocess.PIPE))
        )
        stack.callback(children[-1].kill)
    return children


@pytest.fixture
def train(logs, stack):
    """Starts a job, and returns once the daemon has seen it past its start-up."""

    def start(daemon, folder=logs, processes=(), **options):
        job = stack.enter_context(FakeJob(folder, pids=[child.pid for child in processes], **options))
        limit = lambda: daemon.metric("job_stall_limit_seconds", job_id=job.id) or 600  # noqa: E731
        daemon.wait_until(lambda: limit() < 600, "start-up to end")
        return job

    return start


@pytest.fixture
def receiver(stack):
    return stack.enter_context(FakeReceiver())
