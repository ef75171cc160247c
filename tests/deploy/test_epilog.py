"""The epilog, with a scontrol that prints what Slurm's does."""

import json
import os
import pwd
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fabricwatch.sources.logs.tail_glob import Listing
from support.fake_job import FakeJob
from support.logs import ROOT, WATCHDOG, command
from support.services import DEADLINE, program, wait_for

pytestmark = pytest.mark.real_service

EPILOG = Path(__file__).parents[2] / "deploy/slurm/epilog.sh"
# Any user can run this one, wherever Python is installed.
STAND_IN = 'shift 2; echo "uid $(id -u) groups $(id -G)"; cat -- "$@"'


def record(out, err=None, job=42, more=""):
    return (
        f"JobId={job} {more}JobName=my run\n   UserId=ada(1000) GroupId=ada(1000) MCS_label=N/A\n"
        "   JobState=COMPLETING Reason=None Dependency=(null)\n   NodeList=node-[a-b]\n   BatchHost=node-a\n"
        f"   WorkDir=/nowhere\n   StdErr={err or out}\n   StdIn=/dev/null\n   StdOut={out}\n   Power=\n   \n\n"
    )


class Node:
    def __init__(self, root):
        self.bin, self.home = root / "bin", root / "home"
        for folder in (root, self.bin, self.home):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
        self.install("scontrol", f'[ "$2" = hostnames ] && printf "node-a\\nnode-b\\n" || cat {self.bin}/job')
        self.install("fabricwatch", STAND_IN)

    def install(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def output(self, name="slurm-42.out", text="the job's output\n"):
        (path := self.home / name).write_text(text)
        return path

    def end(self, job, **variables):
        """Runs the epilog, which must succeed in silence whatever happens. Returns the files that it made."""
        (self.bin / "job").write_bytes(os.fsencode(job))
        (self.bin / "job").chmod(0o644)
        before = set(self.home.iterdir())
        environment = {
            "SLURM_JOB_ID": "42", "SLURM_JOB_UID": str(os.getuid()), "SLURMD_NODENAME": "node-a",
            "FABRICWATCH_EPILOG_PATH": f"{self.bin}:/usr/bin:/bin", "FABRICWATCH_EPILOG_SECONDS": str(DEADLINE),
        }  # fmt: skip
        done = subprocess.run([EPILOG], env=environment | variables, capture_output=True, timeout=DEADLINE)
        assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
        return {path.name: path.read_text() for path in set(self.home.iterdir()) - before}


@pytest.fixture
def node():
    root = Path(tempfile.mkdtemp())  # other users cannot enter tmp_path
    yield Node(root)
    shutil.rmtree(root)


def test_a_hung_job_gets_its_diagnosis_and_other_jobs_get_nothing(node, tmp_path):
    node.install("fabricwatch", f'exec {sys.executable} -m fabricwatch "$@"')
    job = FakeJob(tmp_path, 4, hosts=["node-a", "node-a", "node-b", "node-b"]).begin()
    job.step()
    job.time_out(missing=3)
    out = node.output("it's a\nrun \udcff.out", "".join(path.read_text() for path in job.paths[:2]))
    err = node.output("run.err", "".join(path.read_text() for path in job.paths[2:]))
    made = node.end(record(out, err))
    assert "rank 3" in made[f"{out.name}.diagnosis.txt"]
    assert stat.S_IMODE(Path(f"{out}.diagnosis.txt").stat().st_mode) == 0o600
    assert node.end(record(node.output())) == {}


@pytest.mark.parametrize("how", ["in the job's folder", "under the unit's settings", "before submission"])
def test_following_doctor_gives_the_epilog_its_culprit(node, tmp_path, how):
    node.install("fabricwatch", f'exec env PYTHONPATH={ROOT} {sys.executable} -m fabricwatch "$@"')
    (followed := tmp_path / "followed logs").mkdir()
    logs = [f"{followed}/**/nccl.node-a.*.log"] if "unit" in how else []
    (settings := tmp_path / "settings.toml").write_text(
        f'[run]\nhost = "node-a"\nsysfs_root = "{tmp_path}"\nlogs = {json.dumps(logs, indent=1)}'
    )
    advice = json.loads(command("doctor", "--json", "--config", settings, "--nccl-version", "2.27.7").stdout)
    script = [line for setting in advice["settings"] for line in setting["lines"]] + [
        'echo "$NCCL_DEBUG_FILE"'
    ]
    variables = {} if how == "before submission" else {"SLURM_JOB_ID": "42"}
    pattern = subprocess.check_output(["/bin/sh", "-ec", "\n".join(script)], env=variables, text=True).strip()

    def write(job, pattern):
        for rank in job.ranks:
            job.paths[rank] = node.home / pattern.replace("%h", job.hosts[rank]).replace(
                "%p", str(job.pids[rank])
            )
        job.begin().step()
        return job

    job = write(FakeJob(tmp_path, hosts=["node-a", "node-a", "node-b", "node-b"]), pattern)
    job.hang(missing=3)
    write(FakeJob(tmp_path, number=2), "nccl.%h.%p.job41.log").time_out(missing=1)
    out = node.output(
        text="".join(f"[rank{r}]:[E ProcessGroupNCCL.cpp:616] [Rank {r}] {WATCHDOG}\n" for r in range(3))
    )
    made = node.end(
        record(out).replace("/nowhere", str(node.home)), FABRICWATCH_EPILOG_SETTINGS=str(settings)
    )
    assert re.findall("Culprit: (.*)", made["slurm-42.out.diagnosis.txt"]) == ["rank 3 on node-b"]
    assert sorted(Listing(logs).paths) == sorted(map(str, job.paths[:2] if logs else []))


@pytest.mark.parametrize(
    "name",
    [
        "a b  c.out ",
        "-rf",
        "$(false)`false`;'\"\\.out",
        "*",
        "[a]?",
        "two\nlines",
        "é\udcff",
        "100%j",
        "StdOut=x",
    ],
    ids=ascii,
)
def test_odd_names_stay_names(node, name):
    node.output("another", "not this one")
    made = node.end(record(node.output(name)))
    assert list(made) == [f"{name}.diagnosis.txt"]
    assert made[f"{name}.diagnosis.txt"].endswith("the job's output\n")


def test_a_name_with_no_room_for_the_suffix_gives_way_to_the_job_id(node):
    assert list(node.end(record(node.output("x" * 250)))) == ["slurm-42.diagnosis.txt"]


def test_patterns_are_filled_in_and_an_array_task_is_told_from_its_siblings(node):
    node.output("my run-node-a-0042-42_7-%.out")
    sibling = record(node.output("sibling"), job=421, more="ArrayJobId=42 ArrayTaskId=6 ")
    own = record(node.home / "%x-%N-%4j-%A_%a-%%.out", more="ArrayJobId=42 ArrayTaskId=7 ")
    assert list(node.end(sibling + own + sibling)) == ["my run-node-a-0042-42_7-%.out.diagnosis.txt"]


@pytest.mark.parametrize("known", [{}, {"SLURM_JOB_NODELIST": "node-[a-b]"}])
def test_one_node_of_the_job_does_the_work(node, known):
    job = record(node.output())
    assert node.end(job, SLURMD_NODENAME="node-b", **known) == {}
    assert list(node.end(job, **known)) == ["slurm-42.out.diagnosis.txt"]


def test_nothing_to_read_leaves_nothing(node):
    os.mkfifo(pipe := node.home / "pipe")
    for job in (
        "",
        "JobId=42 JobName=bash\n   BatchHost=node-a\n",
        *map(record, (pipe, "/dev/null", node.home, "gone")),
    ):
        assert node.end(job) == {}
    assert node.end(record(node.output()), SLURM_JOB_UID="") == {}


@pytest.mark.parametrize("name", ["scontrol", "fabricwatch"])
def test_a_missing_program_is_no_failure(node, name):
    node.install(name, "exit 127")
    assert node.end(record(node.output())) == {}


def test_a_controller_that_hangs_is_given_up_on(node):
    node.install("scontrol", "trap '' TERM; sleep 1000")
    assert node.end(record(node.output()), FABRICWATCH_EPILOG_SECONDS="1") == {}


@pytest.mark.parametrize(
    ("script", "seconds", "note"),
    [
        ("sleep 1000", 1, "No diagnosis within 1 s. Run: fabricwatch diagnose '/"),
        ("echo why >&2; exit 2", DEADLINE, "No diagnosis. why"),
    ],
)
def test_a_diagnosis_that_fails_says_so(node, script, seconds, note):
    node.install("fabricwatch", script)
    job = record(node.output())
    # The epilog gives itself three more seconds, so on a loaded machine it may be ended before it writes.
    made = wait_for(lambda: node.end(job, FABRICWATCH_EPILOG_SECONDS=str(seconds)), "a note")
    assert made["slurm-42.out.diagnosis.txt"].startswith(note)


def test_a_link_in_the_way_is_replaced_and_not_followed(node):
    kept = node.output("kept", "untouched")
    (link := node.home / "slurm-42.out.diagnosis.txt").symlink_to(kept)
    node.end(record(node.output()))
    assert (kept.read_text(), link.is_symlink()) == ("untouched", False)


if os.getuid() == 0:  # not a skip, which would fail a CI that is not root

    def test_root_reads_and_writes_only_what_the_owner_could(node):
        program("setpriv")
        nobody, out = pwd.getpwnam("nobody"), node.output()
        owner = {"SLURM_JOB_UID": str(nobody.pw_uid)}
        out.chmod(0o644)
        assert node.end(record(out), **owner) == {}  # the folder is root's

        os.chown(node.home, nobody.pw_uid, nobody.pw_gid)
        node.output("private", "root's own").chmod(0o600)
        (link := node.home / "link.out").symlink_to("private")
        assert node.end(record(link), **owner) == {}

        made = node.end(record(out, link), **owner)
        assert made == {
            "slurm-42.out.diagnosis.txt": f"uid {nobody.pw_uid} groups {nobody.pw_gid}\nthe job's output\n"
        }
        assert Path(f"{out}.diagnosis.txt").stat().st_uid == nobody.pw_uid
