"""The review on a real Dask scheduler and workers, on loopback."""

import json
import os
import signal
import subprocess
import sys
import tarfile
from contextlib import ExitStack

import msgspec
import pytest

from fabricwatch.review.reading import review
from support.logs import COMMAND, OOM, command, environment
from support.scenes import steps
from support.services import DEADLINE, free_port, wait_for
from tests.review.trees import UTC_CONFIG, raised, started, write

distributed = pytest.importorskip("distributed")
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def launch(stack, *words, **options):
    process = stack.enter_context(subprocess.Popen(list(map(str, words)), **{"env": environment()} | options))
    stack.callback(process.kill)
    return process


@pytest.mark.real_service
def test_a_cluster_that_loses_a_worker_gives_what_one_process_gives(tmp_path, monkeypatch):
    logs = {
        f"slurm-{n}.out": [*started([f"n{n % 3}"], 900 * n, n), *steps(n, 10, 900 * n)] for n in range(1, 13)
    }
    tree = write(tmp_path / "tree", logs)
    with tarfile.open(tree / "older.tar", "w") as archive:
        archive.add(
            write(tmp_path, {"packed": started(["n9"], 0, 99) + raised(OOM, 9)}) / "packed", "slurm-99.out"
        )
    monkeypatch.chdir(tmp_path)
    address = f"tcp://127.0.0.1:{(port := free_port())}"
    with ExitStack() as stack:
        dask = sys.executable, "-m", "dask"
        launch(stack, *dask, "scheduler", "--port", port, *LOOPBACK)
        flags = "--no-nanny", "--nthreads", 2, "--local-directory", tmp_path / "dask"
        # They work in another folder, and only the settings say which zone the stamps are in.
        options = {"cwd": tree, "env": environment(TZ="Asia/Tokyo")}
        doomed, _ = (
            launch(stack, *dask, "worker", address, "--name", name, *flags, *LOOPBACK, **options)
            for name in "ab"
        )
        client = stack.enter_context(distributed.Client(address, timeout=DEADLINE, set_as_default=False))
        client.wait_for_workers(2, DEADLINE)
        (its,) = (at for at, worker in client.scheduler_info()["workers"].items() if worker["name"] == "a")
        # A stopped worker keeps the tasks that it is given, so it surely dies with some.
        os.kill(doomed.pid, signal.SIGSTOP)
        words = "review", "tree", "--dask", address, "--json"
        running = launch(stack, *COMMAND, *words, "--timezone", "UTC", stdout=subprocess.PIPE)
        wait_for(lambda: client.processing([its])[its], "tasks on the stopped worker")
        doomed.kill()
        document = json.loads(running.communicate(timeout=DEADLINE)[0])
        refused = command(*words)
    assert len(document["jobs"]) == 13
    assert document == msgspec.to_builtins(review([tree.relative_to(tmp_path)], [], UTC_CONFIG))
    assert (refused.returncode, refused.stderr.count(b"\n")) == (2, 1)
    assert b"give --timezone" in refused.stderr
