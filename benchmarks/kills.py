"""Kills the real daemon at seeded random moments while a healthy job writes and rotates its logs.

python benchmarks/kills.py [N] [--seed 0]

Exits 1 if a line was skipped, a call was counted twice, a snapshot was damaged or any alert was sent.
Each call's size is its number, so every snapshot shows whether a rank's count matches its latest line.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from fabricwatch.alerting import pages
from support.daemon_process import Daemon
from support.fake_job import FakeJob
from support.fake_receiver import FakeReceiver
from support.planted import limits

RANKS, CALLS_PER_STEP = 8, 25  # at ten steps a second, 2,000 lines a second
LONGEST_LIFE = 0.6
# Saves and verdicts come far more often than usual, so that kills land among them.
EAGER = {
    "config": "run = { evaluation_interval = 0.05, save_interval = 0.05 }",
    "planted": [limits(pages, SETTLE=0)],
}


class NumberedJob(FakeJob):
    def call_line(self, rank):
        line = super().call_line(rank)
        return line.replace(" count 4096 ", f" count {self.calls[rank]} ")

    def step(self):
        super().step(CALLS_PER_STEP)


def snapshot(daemon):
    path = daemon.state / "state.json"
    return json.loads(path.read_bytes()) if path.exists() else {"positions": [], "state": {"jobs": {}}}


def counts(saved):
    """For each rank, the calls counted and the number of the latest one."""
    groups = [group for job in saved["state"]["jobs"].values() for group in job["groups"].values()]
    members = [member for group in groups for member in group["members"].values()]
    return [(member["calls"], member["last"]["count"] if member["last"] else 0) for member in members]


def rotate(job, rank, saved, number):
    """Only a file that is known: one that comes and goes while the daemon is down cannot be found."""
    path = job.paths[rank]
    if not path.exists() or path.stat().st_ino not in {position["inode"] for position in saved["positions"]}:
        return False
    path.rename(f"{path}.{number}")
    return True


def main():
    options = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    options.add_argument("kills", nargs="?", type=int, default=200)
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    chance, failures, rotations = random.Random(arguments.seed), [], 0
    with tempfile.TemporaryDirectory() as scratch, FakeReceiver() as receiver:
        folder = Path(scratch)
        flags = "--logs", folder / "logs/*.log", "--alertmanager", receiver.url
        with NumberedJob(folder / "logs", RANKS) as job, Daemon(folder, *flags, **EAGER) as daemon:
            for number in range(arguments.kills):
                # On a busy machine, a life of fixed length could always end before the first save.
                if chance.random() < 0.7:
                    before = counts(snapshot(daemon))
                    daemon.wait_until(lambda before=before: counts(snapshot(daemon)) != before, "a save")
                time.sleep(chance.uniform(0, LONGEST_LIFE))
                daemon.kill()
                saved = snapshot(daemon)
                if any(calls != latest for calls, latest in counts(saved)):
                    failures.append(f"kill {number}: calls counted and latest call are {counts(saved)}")
                if "Traceback" in daemon.log() or (daemon.state / "state.damaged").exists():
                    failures.append(f"kill {number}: {daemon.log()}")
                if chance.random() < 0.2:
                    rotations += rotate(job, chance.randrange(RANKS), saved, number)
                daemon.start()
            job.finish()
            daemon.wait_until(lambda: daemon.status()["jobs"] and not daemon.metric("job_ranks"), "the end")
            status = daemon.stop()
            counted = [calls for calls, _ in counts(snapshot(daemon))]
        if counted != job.calls or status:
            failures.append(f"counted {counted} of {job.calls}; exit {status}")
        failures += sorted({f"false alert {alert['labels']}" for alert in receiver.alerts()})
    print(
        f"{arguments.kills} kills, {rotations} rotations: {sum(counted):,} of {sum(job.calls):,} calls counted"
    )
    print("\n".join(failures[:10]) or "no line skipped, no call counted twice, no alert")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
