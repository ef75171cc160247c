"""How the time to diagnose a tree grows with its jobs.

python benchmarks/many_jobs.py [--jobs 2000]

Each tree is diagnosed as a whole process, once with a tenth of the jobs and once with all. Exits 1 if that takes
more than 12 times the CPU time, or if a verdict is wrong.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.logs import COMMAND, OOM
from support.scenes import Job, stamp, steps, timeout

TARGET = 12


def output(number):
    """One job's files. A third complete, a third hang and a third run out of memory, and they overlap in time."""
    start = 20 * number
    job = Job(seed=number + 1, start=start).run(20, start=start + 1)
    ends = ["Training completed!"], [f"{stamp(start + 621)} {timeout(0)}"], [f"[rank2]: {OOM}"]
    if number % 3 == 1:
        job.hang(3, start + 21)
    return job.files | {"train.log": [*steps(20, start=start + 1), *ends[number % 3]]}


def in_folders(number):
    return {f"run{number}/{name}": lines for name, lines in output(number).items()}


def in_one_folder(number):
    *ranks, trainer = output(number).values()
    calls = sorted((line for lines in ranks for line in lines), key=lambda line: line[:33])
    return {f"slurm-{70000 + number}.out": [*calls, *trainer]}


def cpu_seconds(layout, jobs):
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(jobs):
            for name, lines in layout(number).items():
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).write_text("".join(f"{line}\n" for line in lines))
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        report = json.loads(
            subprocess.run([*COMMAND, "diagnose", "--json", scratch], capture_output=True).stdout
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    culprits = sorted(incident["culprit"]["ranks"] for incident in report["incidents"])
    if len(report["jobs"]) != jobs or culprits != sorted(
        [4 - number % 3] for number in range(jobs) if number % 3
    ):
        sys.exit(f"wrong verdicts: {len(report['jobs'])} jobs of {jobs}, and {len(culprits)} incidents")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    jobs, worst = parser.parse_args().jobs, 0
    for what, layout in (("A folder for each job", in_folders), ("One folder of Slurm logs", in_one_folder)):
        few, many = cpu_seconds(layout, jobs // 10), cpu_seconds(layout, jobs)
        print(
            f"{what}: {jobs // 10} jobs {few:.1f} s, {jobs} jobs {many:.1f} s, {many / few:.1f} times",
            flush=True,
        )
        worst = max(worst, many / few)
    sys.exit(worst > TARGET)


if __name__ == "__main__":
    main()
