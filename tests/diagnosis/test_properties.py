"""What must hold for every simulated scenario, whatever is added around it.

`PROPERTY_SEEDS=20 pytest tests/diagnosis/test_properties.py` tries more jobs.
"""

import os
import re
import shutil
from dataclasses import replace
from functools import cache
from random import Random

import msgspec
import pytest

from fabricwatch.simulate import SCENARIOS, Options, simulate
from fabricwatch.simulate.output import contained, precise
from support.logs import OOM, analyse

SEEDS = range(100, 100 + int(os.environ.get("PROPERTY_SEEDS", 1)))
LOCATED = ("rank_missing", "collective_mismatch", "rank_crashed", "link_fault", "checkpoint")
STOPPED = (*LOCATED, "transport_error", "unknown")
LATER_LINES = {
    "killed": "failed (exitcode: -9) local_rank: 0 (pid: {pid}) of binary: /usr/bin/python3",
    "segfault": "failed (exitcode: -11) local_rank: 0 (pid: {pid}) of binary: /usr/bin/python3",
    "cuda error": "[rank{rank}]: RuntimeError: CUDA error: unspecified launch failure",
    "out of memory": f"[rank{{rank}}]: {OOM}",
    "exception": "[rank{rank}]: Traceback (most recent call last):\n[rank{rank}]: KeyError: 'loss'",
    "warning": "{host}:{pid}:{pid} [0] include/alloc.h:228 NCCL WARN Cuda failure 2 'out of memory'",
}


@cache
def recording(scenario, seed):
    """A small job, with the timings left out unless they are what it is about."""
    options = Options.random(seed)
    options = replace(options, hosts=min(options.hosts, 4)) if options.pp == 1 else options
    return simulate(scenario, options)


def written(folder, scenario, seed):
    recording(scenario, seed).write(folder / "job")
    (folder / "job.json").unlink()
    return folder / "job"


def findings(*paths):
    return [(i.cause, i.severity, str(i.culprit)) for i in analyse(*paths)[1].incidents]


def bystanders(job):
    """The ranks that have no part in the fault, with their hosts and pids."""
    label, found = job.label, []
    for path, entries in job._output.logs.items():
        inits = re.findall(r"([\w-]+):(\d+):\d+ .* rank (\d+) nranks (\d+) .*Init COMPLETE", "\n".join(e[2] for e in entries[:80]))  # fmt: skip
        if path.startswith("nccl/") and inits:
            host, pid, rank, _ = max(inits, key=lambda init: int(init[3]))
            if int(rank) not in label["culprit_ranks"] and host not in label["culprit_hosts"]:
                found.append({"host": host, "pid": pid, "rank": rank})
    return found


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("scenario", LOCATED)
def test_a_bystanders_later_line_never_changes_the_culprit(tmp_path, scenario, seed):
    job, rng = recording(scenario, seed), Random(seed)
    folder = written(tmp_path, scenario, seed)
    before = [(cause, culprit) for cause, _, culprit in findings(folder)]
    stopped = max(job.label["last_progress_at"] or 0, job.label["fault_at"] or 0)
    for name, line in LATER_LINES.items() if before[0][1] else ():
        time = stopped + 6 * job.label["options"]["step_seconds"] + rng.choice([10, 40, 300])
        text = contained(time, line.format(**rng.choice(bystanders(job))), "stderr")
        (folder / "stderr.log").write_text(f"{text}\n")
        assert [(cause, culprit) for cause, _, culprit in findings(folder)] == before, (name, time - stopped)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("stamped", [False, True])
@pytest.mark.parametrize("scenario", STOPPED)
def test_an_echoed_completed_never_hides_a_failure(tmp_path, scenario, stamped, seed):
    folder = written(tmp_path, scenario, seed)
    before = findings(folder)
    stamp = f"{precise(recording(scenario, seed)._end)}Z " if stamped else ""
    with (folder / "train.log").open("a") as log:
        log.write(f"{stamp}Training completed!\n")
    # Silence alone, which is only a warning, is also how a job that completes ends.
    assert findings(folder) == before or before == [("unknown", "warning", "")]


@pytest.mark.parametrize("seed", SEEDS)
def test_unrelated_jobs_give_together_what_they_give_apart_in_any_order(tmp_path, seed):
    rng = Random(seed)
    scenarios = rng.sample(sorted(SCENARIOS), 5)
    # They all run at once, and their hosts have the same names.
    jobs = [
        simulate(name, replace(Options.random(seed + n), start=1_780_000_000))
        for n, name in enumerate(scenarios)
    ]
    for attempt in range(2):
        folders = [tmp_path / str(attempt) / name for name in rng.sample("abcde", 5)]
        for job, folder in zip(jobs, folders, strict=True):
            job.write(folder)
        together = analyse(*rng.sample(folders, 5))[1]
        apart = [analyse(folder)[1] for folder in folders]
        for part in ("incidents", "jobs", "alerts"):
            expected = [msgspec.json.encode(item) for report in apart for item in getattr(report, part)]
            assert sorted(map(msgspec.json.encode, getattr(together, part))) == sorted(expected)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("scenario", sorted(SCENARIOS))
def test_a_second_copy_of_a_log_changes_nothing(tmp_path, scenario, seed):
    rng, folder = Random(seed), written(tmp_path, scenario, seed)
    before, files = findings(folder), sorted(path for path in folder.rglob("*") if path.is_file())
    (folder / "backup").mkdir()
    for path in rng.sample(files, 3):
        shutil.copy(path, folder / "backup" / path.name)
    # A tracker's copy has lines of its own, and may have been taken earlier.
    lines = rng.choice(sorted((folder / "nccl").iterdir())).read_text().splitlines(keepends=True)
    (folder / "output.log").write_text(
        "".join(["syncing run\n", *lines[: rng.choice([len(lines), len(lines) // 2])]])
    )
    assert findings(folder) == before
