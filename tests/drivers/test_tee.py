"""``parse --tee`` passes every byte on, whatever becomes of the analysis."""

import contextlib
import json
import os
import re
import resource
import signal
import subprocess
from pathlib import Path
from random import Random
from subprocess import DEVNULL, PIPE

import pytest

from fabricwatch.drivers import tee
from support.logs import analyse, command, environment, job
from support.planted import command_line, limits
from support.services import DEADLINE, wait_for

DATA = Random(1).randbytes(100_000) + b"\r\n\x1b[0m\0\n" + job().encode() + b"no newline"
IMPATIENT = [limits(tee, PATIENCE=0.5)]


@contextlib.contextmanager
def running(output, planted=(), **options):
    """The process, once it passes bytes on, and its analysis's pid."""
    arguments = command_line("parse", "--tee", planted=planted)
    with output.open("wb") as file:
        process = subprocess.Popen(arguments, stdin=PIPE, stdout=file, env=environment(), **options)
    with process:
        process.stdin.write(b"\n")
        process.stdin.flush()
        wait_for(lambda: output.stat().st_size or process.poll() is not None, "the first byte")
        yield process, int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())


def test_bytes_pass_unchanged_and_alerts_go_to_standard_error():
    done = command("parse", "--tee", "--format", "jsonl", data=DATA)
    assert (done.returncode, done.stdout) == (0, DATA)
    assert "TrainingIncident" in [
        json.loads(line)["name"] for line in done.stderr.splitlines() if line[:1] == b"{"
    ]


@pytest.mark.parametrize("wrong", [["--config", "absent.toml"], ["a-path"]])
def test_a_wrong_setting_is_told_and_the_bytes_still_pass(wrong):
    done = command("parse", "--tee", *wrong, data=DATA * 30)
    assert (done.returncode, done.stderr.count(b"\n"), done.stdout == DATA * 30) == (2, 1, True)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_stopped_or_killed_analysis_holds_nothing_up(number, tmp_path):
    with running(tmp_path / "out", IMPATIENT, stderr=PIPE) as (process, analysis):
        os.kill(analysis, number)
        told = process.communicate(DATA * 400, timeout=DEADLINE)[1]
    assert (process.returncode, (tmp_path / "out").read_bytes() == b"\n" + DATA * 400) == (0, True)
    assert b"the analysis was" in told


def test_a_stalled_standard_error_holds_nothing_up(tmp_path):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, bytes(1 << 20))
    os.set_blocking(writer, True)
    with running(tmp_path / "out", IMPATIENT, stderr=writer) as (process, _):
        process.communicate(DATA, timeout=DEADLINE)
    os.close(reader)
    os.close(writer)
    assert (process.returncode, (tmp_path / "out").read_bytes()) == (0, b"\n" + DATA)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1, signal.SIGTERM])
def test_signals_meant_for_the_job_do_not_break_its_pipe(number, tmp_path):
    with running(tmp_path / "out", stderr=PIPE) as (process, _):
        process.send_signal(number)
        process.communicate(DATA * 3, timeout=DEADLINE)
    assert (tmp_path / "out").read_bytes() == b"\n" + DATA * 3


def test_the_input_is_drained_after_the_output_has_closed():
    arguments = command_line("parse", "--tee")
    with subprocess.Popen(arguments, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment()) as process:
        process.stdout.close()
        assert process.stdin.write(bytes(8 << 20)) == 8 << 20
    assert process.returncode == 0


def fill_the_disk(process, output):
    """Returns what makes room again."""
    limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (output.stat().st_size + 100, limits[1]))
    return lambda: resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)


def test_writing_resumes_when_a_full_disk_has_room_again(tmp_path):
    with running(output := tmp_path / "out", stderr=PIPE) as (process, _):
        make_room = fill_the_disk(process, output)
        process.stdin.write(DATA)
        process.stdin.flush()
        while b"cannot write the output" not in process.stderr.readline():
            assert process.poll() is None
        make_room()
        wait_for(lambda: output.stat().st_size > len(DATA), "what had waited, with no more input")
        process.communicate(b"the rest", timeout=DEADLINE)
    assert (process.returncode, output.read_bytes()) == (0, b"\n" + DATA + b"the rest")


def test_what_a_full_disk_costs_is_told_and_the_gap_accuses_no_rank(tmp_path):
    filler = (b"x" * 1023 + b"\n") * (40 << 10)
    with running(output := tmp_path / "out", stderr=PIPE) as (process, _):
        make_room = fill_the_disk(process, output)
        process.stdin.write(filler)
        process.stdin.flush()
        make_room()
        told = process.communicate(job().encode(), timeout=DEADLINE)[1]
    before, note, after = re.split(rb'\n(\{"kind":"loss".*)\n', output.read_bytes())
    lost = int(re.search(rb"([\d,]+) bytes of the input were lost", told)[1].replace(b",", b""))
    assert (process.returncode, len(before + after) + lost) == (2, 1 + len(filler) + len(job().encode()))
    assert after.endswith(job().encode())
    output.write_bytes(note + b"\n" + job().encode())
    assert any("torn" in spot for spot in analyse(output)[1].blind_spots)
