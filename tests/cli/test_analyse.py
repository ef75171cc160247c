"""The real command, as a user runs it."""

import contextlib
import json
import os
import pty
import resource
import shlex
import subprocess
import time
import zlib
from subprocess import PIPE

import pytest

from support.logs import COMMAND, OOM, T, coll, command, environment, job
from support.services import DEADLINE


def shell(script, **options):
    script = script.replace("fabricwatch", shlex.join(COMMAND))
    return subprocess.run(
        ["bash", "-c", script], capture_output=True, env=environment(), timeout=DEADLINE, **options
    )


@pytest.mark.parametrize(("text", "status"), [(job(late=None), 0), (job(), 1), ("hello\n", 3)], ids="013")
def test_diagnose_exits_by_its_verdict(text, status):
    done = command("diagnose", "--json", data=text.encode())
    assert (done.returncode, bool(json.loads(done.stdout)["incidents"])) == (status, status == 1)


def test_each_of_several_jobs_is_listed_with_its_file_and_its_end(tmp_path):
    for number, name in enumerate(("small.log", "large.log"), 1):
        head = f"n{number}:7:7 [0] NCCL INFO comm 0x55d0 rank 0 nranks 1 cudaDev 0 busId 1b000"
        (tmp_path / name).write_text(
            f"{head} commId 0xa{number} - Init COMPLETE\n{head} - Destroy COMPLETE\n"
        )
    text = command("diagnose", tmp_path).stdout.decode()
    assert f"(n1); exited; every rank closed its communicator; in {tmp_path}/small.log\n" in text
    assert f"(n2); exited; every rank closed its communicator; in {tmp_path}/large.log\n" in text


def test_parse_says_when_it_recognised_nothing():
    done = command("parse", data=b"hello\nworld")
    assert (done.returncode, done.stdout) == (0, b"")
    assert b"nothing recognised in 2 lines" in done.stderr


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("fabricwatch parse $'no\\nfile'", "cannot read no\\nfile: No such file"),
        ("fabricwatch diagnose --timezone Mars", "--timezone: unknown time zone"),
        ("fabricwatch parse --format xml", "'--format': 'xml' is not one of"),
        ("fabricwatch parse <&-", "standard input is closed"),
        ("fabricwatch parse --tee <&-", "standard input is closed"),
        ("echo 'step 1' | fabricwatch parse >/dev/full", "No space left"),
    ],
)
def test_an_error_is_one_line_and_exit_2(script, cause):
    done = shell(script, input=b"")
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1)
    assert cause in done.stderr.decode()


def test_a_closed_output_ends_it_quietly():
    done = shell(f"yes '{coll()}' | fabricwatch parse | head -1; exit ${{PIPESTATUS[1]}}")
    assert (done.returncode, done.stderr, json.loads(done.stdout)["kind"]) == (0, b"", "collective")
    assert shell("fabricwatch diagnose >&- 2>&-", input=job().encode()).returncode == 1


@pytest.mark.parametrize("start", [None, 0, T], ids=["unstamped", "stamped", "old"])
def test_a_stall_is_told_while_the_input_is_silent(start):
    env = environment(FABRICWATCH_STALL__FLOOR="0.5", FABRICWATCH_STALL__STARTUP_STEPS="3")
    with subprocess.Popen([*COMMAND, "parse"], stdin=PIPE, stdout=PIPE, env=env, bufsize=0) as process:
        killer = subprocess.Popen(["sleep", str(DEADLINE)], stdout=process.stdin)  # holds the input open
        events = map(json.loads, process.stdout)
        for step in range(1, 9):
            stamp = "" if start is None else f"[{start + step * 0.15 if start else time.time():.3f}] "
            process.stdin.write(f"{stamp}step {step} | loss 2.0\n".encode())
            next(event for event in events if event["kind"] == "step")  # a slow machine has stalls between
            time.sleep(0.15)
        process.stdin.close()
        alert = next(event for event in events if event.get("state") == "firing")
        still_open = killer.poll() is None
        killer.kill()
        killer.wait()
    assert (alert["name"], still_open) == ("SilentStall", True)


@pytest.mark.parametrize("arguments", [["parse"], ["parse", "--format", "jsonl"], ["diagnose", "--json"]])
def test_control_characters_from_a_log_never_reach_the_terminal(arguments, tmp_path):
    path = tmp_path / "a\x1b]0;b\x07.log"
    path.write_text(f"[rank1]: {OOM} \x1b]0;title\x07 \x9b2J \x08\x7f [bold]x[/bold]\n")
    ours, theirs = pty.openpty()
    shown = ""
    with subprocess.Popen(
        [*COMMAND, *arguments, path], stdout=theirs, stderr=theirs, env=environment(TERM="dumb")
    ):
        os.close(theirs)
        with contextlib.suppress(OSError):  # a terminal ends with an error once its last writer has gone
            while data := os.read(ours, 1 << 16):
                shown += data.decode(errors="replace")
    os.close(ours)
    assert "[bold]x" in shown
    assert not set(shown) & set("\x1b\x07\x9b\x08\x7f")


def test_thousands_of_files_need_few_descriptors(tmp_path):
    for rank in range(2000):
        (tmp_path / f"{rank}.log").write_text(f"[{T}] {coll(f'gpu-{rank // 8}', 100 + rank)}\n" * 2)
    done = command("parse", tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)))
    assert (done.returncode, done.stdout.count(b'"collective"')) == (0, 4000)


def huge_line():
    yield from [b"x" * 1_000_000] * 200


def endless_gzip():
    packer = zlib.compressobj(9, zlib.DEFLATED, 31)
    yield packer.compress(b"x" * (4 << 20)) + packer.flush(zlib.Z_FULL_FLUSH)
    yield from [packer.compress(b"x" * (4 << 20)) + packer.flush(zlib.Z_FULL_FLUSH)] * 5000


@pytest.mark.parametrize(
    ("blocks", "limit"), [(huge_line, b"limit of 1 MiB"), (endless_gzip, b"limit of 600 times")]
)
def test_huge_input_is_skipped_in_little_memory(blocks, limit):
    def confine():
        resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))

    with subprocess.Popen(
        [*COMMAND, "parse"], stdin=PIPE, stderr=PIPE, env=environment(), preexec_fn=confine
    ) as process:
        process.stdin.writelines(blocks())
        assert limit in process.communicate()[1]
    assert process.returncode == 0


def test_a_plain_diagnosis_imports_no_large_library(tmp_path):
    (log := tmp_path / "job.log").write_text(job())
    done = shell(f"PYTHONPROFILEIMPORTTIME=1 fabricwatch diagnose {log}")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert (done.returncode, "msgspec" in imported) == (1, True)
    assert imported.isdisjoint({"pydantic", "rich", "numpy", "urllib3"})
