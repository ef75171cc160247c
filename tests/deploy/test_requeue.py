"""The requeueing batch script, with stand-ins that keep Slurm's rules."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fabricwatch.simulate import Options, simulate

SCRIPT = Path(__file__).parents[2] / "deploy/slurm/requeue.sbatch"
# The exclusion list changes only while the job is pending, and requeuing signals the script.
SCONTROL = """
case $1 in
    show) eval "printf '%s\\n' $(sed -E 's/\\[([0-9]+)-([0-9]+)\\]/{\\1..\\2}/g; s/,/ /g' <<<"$3")"; exit ;;
    requeuehold) echo HELD >state; kill -TERM $PPID ;;
    update) [[ $(<state) == HELD && ! -e refuse ]] || exit 1; echo "${3#ExcNodeList=}" >excluded ;;
    release) echo PENDING >state ;;
esac
echo "$*" >>calls
"""


class Slurm:
    def __init__(self, folder):
        self.folder, self.attempts = folder, 0
        self.variables = {"SLURM_JOB_ID": "42", "SLURM_JOB_NODELIST": "gpu-[00-99]"}
        (folder / "bin").mkdir()
        for name in ("calls", "excluded"):
            (folder / name).touch()
        self.install("scontrol", SCONTROL)
        self.install("squeue", 'echo "$(<state) $(<excluded)"')
        self.install("srun", 'while [[ $1 == --* ]]; do shift; done; exec "$@"')
        self.install("fabricwatch", f'exec {sys.executable} -m fabricwatch "$@"')

    def install(self, name, script):
        (self.folder / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def answer(self, action="requeue", severity="critical", exclude="", step=""):
        """Replaces fabricwatch, which is slow to start, with its answers."""
        self.install(
            "fabricwatch", "printf '%s\\n' " + shlex.join([action, severity, "why", exclude, "", str(step)])
        )

    def read(self, name):
        return (self.folder / name).read_text().strip()

    def attempt(self, *command):
        """Runs the job once. Returns whether it is in the queue again."""
        (self.folder / "state").write_text("RUNNING")
        environment = self.variables | {
            "PATH": f"{self.folder}/bin:/usr/bin:/bin",
            "PYTHONPATH": str(SCRIPT.parents[2]),
            "SLURM_RESTART_COUNT": str(self.attempts),
        }
        self.attempts += 1
        self.done = subprocess.run(
            [SCRIPT, *(command or ["false"])],
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
        )
        return self.read("state") == "PENDING"

    def play(self, scenario, variant):
        job = simulate(scenario, Options(variant=variant, hosts=3, gpus=2, nics=False, switches=False, inspector=False))  # fmt: skip
        job.write(self.folder / "made")
        return job.label, self.attempt("sh", "-c", 'cp -r made/. "$ATTEMPT_DIR"; exit 7')


@pytest.fixture
def slurm(tmp_path):
    return Slurm(tmp_path)


def test_a_broken_host_is_added_to_those_that_the_job_already_avoids(slurm):
    (slurm.folder / "excluded").write_text("old[1-2]")
    label, requeued = slurm.play("rank_crashed", "ecc")
    (host,) = label["culprit_hosts"]
    assert (requeued, slurm.read("excluded")) == (True, f"old[1-2],{host}")
    assert f"operator to drain {host}" in slurm.done.stderr
    assert "rank_crashed" in slurm.read("attempts-42/0.diagnosis.txt")


def test_an_error_that_needs_a_fix_stops_the_job_with_its_own_status(slurm):
    _, requeued = slurm.play("rank_crashed", "oom")
    assert (requeued, slurm.done.returncode, slurm.read("calls")) == (False, 7, "")
    assert "fail again unchanged" in slurm.done.stderr


def test_a_job_that_succeeds_gets_its_words_and_its_output_as_they_are(slurm):
    assert not slurm.attempt("echo", "$HOME; *", "a  b")
    assert (slurm.done.returncode, slurm.done.stdout, slurm.done.stderr) == (0, "$HOME; * a  b\n", "")


def test_a_warning_that_needs_a_fix_does_not_stop_the_job(slurm):
    slurm.answer("fix", "warning")
    assert slurm.attempt()


def test_a_crash_loop_is_given_up_and_progress_starts_the_count_again(slurm):
    results = []
    for step in (100, 100, 90, 200, 200, 200, 200):
        slurm.answer(step=step)
        results.append(slurm.attempt())
    assert results == [True] * 6 + [False]
    assert "a crash loop: 3 attempts" in slurm.done.stderr


def test_without_step_lines_a_long_attempt_is_progress_up_to_the_limit_of_failures(slurm):
    slurm.answer()
    slurm.variables |= {"REQUEUE_PROGRESS_SECONDS": "0", "REQUEUE_MAX_FAILURES": "5"}
    assert [slurm.attempt() for _ in range(5)] == [True] * 4 + [False]


def test_a_job_with_no_diagnosis_is_tried_again_but_not_for_ever(slurm):
    slurm.install("fabricwatch", "exit 127")
    assert [slurm.attempt() for _ in range(3)] == [True, True, False]


def test_only_hosts_of_the_job_are_excluded(slurm):
    slurm.answer(exclude="gpu-[07-08],login1")
    assert (slurm.attempt(), slurm.read("excluded")) == (True, "gpu-07,gpu-08")


def test_the_job_is_released_even_if_its_hosts_cannot_be_excluded(slurm):
    slurm.answer(exclude="gpu-07")
    (slurm.folder / "refuse").touch()
    assert slurm.attempt()
    assert "could not exclude gpu-07" in slurm.done.stderr


def test_a_job_that_was_cancelled_stays_so(slurm):
    slurm.answer()
    assert not slurm.attempt("sh", "-c", "echo CANCELLED >state; exit 143")
    assert slurm.read("calls") == ""


def test_a_task_of_an_array_requeues_only_itself(slurm):
    slurm.answer()
    slurm.variables |= {"SLURM_ARRAY_JOB_ID": "42", "SLURM_ARRAY_TASK_ID": "7"}
    assert slurm.attempt()
    assert slurm.read("calls").splitlines() == ["requeuehold 42_7", "release 42_7"]
