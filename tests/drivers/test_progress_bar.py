import gzip
import re
import subprocess

import pytest

from fabricwatch.drivers import progress_bar
from support.fake_job import FakeJob
from support.planted import limits
from support.terminal_process import InTerminal

AT_ONCE = [limits(progress_bar, DELAY=0, INTERVAL=0)]
NEVER = [limits(progress_bar, DELAY=3600)]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Several blocks, with lines that ``parse`` prints all through them."""
    job = FakeJob(tmp_path_factory.mktemp("job"), 1, inspector=True).begin()
    for word in "one", "two", "three", "four":
        job.write(0, "filler\n" * 100 + "".join(job.call_line(0) for _ in range(1000)))
        job.write(0, f"node-a:1:1 [0] x.cc:1 NCCL WARN trouble {word}\n")
        job.step()
    return job.paths[0]


def seen(*arguments, **options):
    with InTerminal(*arguments, **options) as terminal:
        terminal.finish()
        return terminal.output(), terminal.scrollback()


def shares(output):
    return [int(share) for share in re.findall(r"Reading[^\r]*?(\d+)%", output)]


@pytest.mark.parametrize("command", ["parse", "diagnose"])
def test_the_bar_runs_to_the_end_and_leaves_the_screen_as_without_it(log, command):
    output, left = seen(command, log, planted=AT_ONCE)
    quick, expected = seen(command, log, planted=NEVER)
    assert shares(output) == sorted(shares(output))
    assert shares(output)[0] < shares(output)[-1] == 100
    assert "Reading" not in quick
    assert left == expected


def test_a_packed_file_on_stdin_is_measured_in_packed_bytes_and_fits_a_narrow_terminal(log, tmp_path):
    (packed := tmp_path / "log.gz").write_bytes(gzip.compress(log.read_bytes()))
    with packed.open("rb") as stdin:
        output, left = seen(
            "baseline", "record", "-o", tmp_path / "b", planted=AT_ONCE, stdin=stdin, size=(40, 24)
        )
    assert shares(output)[-1] == 100
    assert all(len(re.sub(r"\x1b\[[\d;]*\w", "", bar)) < 40 for bar in re.findall(r"Reading[^\r]*", output))
    assert "Reading" not in left


def test_a_redirected_stderr_gets_no_bar(log, tmp_path):
    with (tmp_path / "stderr").open("wb") as stderr:
        output, _ = seen("diagnose", log, planted=AT_ONCE, stderr=stderr)
    assert "No incident" in output
    assert "Reading" not in output + (tmp_path / "stderr").read_text()


def test_events_for_a_file_keep_the_bar_and_those_for_a_pipe_end_it(log, tmp_path):
    with (tmp_path / "events").open("wb") as stdout:
        assert shares(seen("parse", log, planted=AT_ONCE, stdout=stdout)[0])[-1] == 100
    with InTerminal("parse", log, planted=AT_ONCE, stdout=subprocess.PIPE) as terminal:
        assert terminal.process.communicate()[0] == (tmp_path / "events").read_bytes()
        assert 100 not in shares(terminal.output())
        assert not terminal.scrollback()
