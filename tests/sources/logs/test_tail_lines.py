"""Partial lines, huge lines and NULs, in real files."""

import os
import tracemalloc

import pytest

from fabricwatch.parsing.lines.framing import MAX_LINE
from fabricwatch.sources.logs.follow import NUL_WAIT
from fabricwatch.sources.logs.tail import FILE_BUDGET
from tests.sources.logs.tail_reader import Reader, append, numbered


@pytest.fixture
def log(tmp_path):
    return tmp_path / "job.log"


@pytest.fixture
def reader(log):
    """Has read a log of 100 lines."""
    log.write_bytes(numbered(0, 100))
    reader = Reader([str(log)], ())
    reader.read()
    yield reader
    reader.tailer.close()


def test_nuls_that_are_filled_in_later_are_waited_for(reader, log):
    size = log.stat().st_size
    append(log, b"one\n" + bytes(4) + b"three\n")
    assert (reader.read(), reader.read()) == (b"one\n", b"")
    with log.open("r+b") as file:
        file.seek(size + 4)
        file.write(b"two\n")
    assert (reader.read(NUL_WAIT), reader.problems) == (b"two\nthree\n", [])


def test_a_permanent_hole_is_skipped_and_the_text_after_it_kept(reader, log):
    with log.open("r+b", buffering=0) as writer:
        writer.seek(50 << 20)
        os.truncate(log, 0)
        writer.write(b"after\n")
        assert (reader.read(), reader.read(NUL_WAIT)) == (b"", b"after\n")
        reader.restart()
        writer.write(b"more\n")
    assert (reader.read(), reader.problems) == (b"more\n", ["truncated", "nul_bytes"])


def test_many_nuls_cost_one_wait(reader, log):
    append(log, b"\0a\0b\n" * 1000)
    assert (reader.read(), reader.read(NUL_WAIT)) == (b"", b"ab\n" * 1000)


def test_only_whole_lines_are_given_wherever_writes_are_split(reader, log):
    text = b"one\n\xff\xfe two\r\n\r 10%\r 20%\n\x0b\x85three\n"
    chunks = []
    for byte in text:
        append(log, bytes([byte]))
        chunks += reader.poll()
    assert [c.data for c in chunks] == [
        b"one\n",
        "\ufffd\ufffd two\r".encode(),
        b"\n",
        b"\r",
        b" 10%\r",
        b" 20%\n",
        "\x0b\ufffdthree\n".encode(),
    ]
    assert [c.first_line for c in chunks] == [101, 102, 102, 103, 103, 103, 104]


@pytest.mark.parametrize("over", [0, 1, MAX_LINE, FILE_BUDGET])
def test_a_long_line_is_cut_and_counted_once(reader, log, over):
    append(log, b"a\n" + b"x" * (MAX_LINE + over) + b"\nb\n")
    assert reader.read() == b"a\n" + b"x" * MAX_LINE + b"\nb\n"
    assert reader.problems == ["long_line"] * (over > 0)
    assert reader.tailer.positions()[0].line == 104


def test_a_huge_line_takes_no_memory(reader, log):
    for _ in range(100):
        append(log, b"x" * (1 << 20))
    append(log, b"\nnext\n")
    tracemalloc.start()
    data, peak = reader.read(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    log.unlink()
    assert data == b"x" * MAX_LINE + b"\nnext\n"
    assert peak < 8 << 20


def test_a_progress_bar_is_not_a_long_line(reader, log):
    bar = b" 50%|#####     | 5/10\r" * 10_000
    append(log, bar)
    assert (reader.read(), reader.problems) == (bar, [])
