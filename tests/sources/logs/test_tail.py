"""Stories of what happens to log files. Time is passed in, so nothing sleeps."""

import errno
import gzip
import os
import resource
import shutil
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from fabricwatch.parsing.lines.framing import MAX_LINE
from fabricwatch.sources.logs.tail import GRACE, POLL_BUDGET, Position, Tailer
from tests.sources.logs.tail_reader import Reader, append, numbered

BANNER = b"NCCL version 2.21.5+cuda12.4\n"


def open_files(folder):
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return sum(link.startswith(str(folder)) for link in links)


@pytest.fixture
def follow(tmp_path):
    readers = []

    def start(*globs, exclude=()):
        readers.append(Reader([str(tmp_path / glob) for glob in globs or ["*.log"]], exclude))
        return readers[-1]

    yield start
    for reader in readers:
        reader.tailer.close()


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "job.log"
    path.write_bytes(numbered(0, 100))
    return path


@pytest.fixture
def reader(follow, log):
    """Has read all of the log."""
    reader = follow()
    assert reader.read() == numbered(0, 100)
    return reader


def test_lines_complete_at_start_are_backlog_and_later_ones_are_not(follow, log, tmp_path):
    append(log, b"half")
    reader = follow()
    (old,) = reader.poll()
    assert (old.source, old.first_line, old.backlog, old.mtime) == (str(log), 1, True, log.stat().st_mtime)
    append(log, b" a line\n")
    (tmp_path / "new.log").write_bytes(BANNER)
    assert [(c.data, c.first_line, c.backlog) for c in reader.poll(3)] == [
        (b"half a line\n", 101, False),
        (BANNER, 1, False),
    ]


def test_a_long_backlog_is_never_mixed_with_what_is_written_meanwhile(follow, log):
    log.write_bytes(b"old line\n" * 150_000)
    reader = follow()
    reader.poll()
    append(log, b"new\n")
    assert [(c.backlog, set(c.data.splitlines())) for c in reader.poll()] == [
        (True, {b"old line"}),
        (False, {b"new"}),
    ]


def test_a_restart_resumes_at_the_unfinished_line_as_backlog(reader, log):
    append(log, b"half")
    reader.poll()
    reader.restart()
    assert reader.tailer.positions()[0].offset == len(numbered(0, 100))
    append(log, b" a line\n")
    assert [(c.data, c.first_line, c.backlog) for c in reader.poll()] == [(b"half a line\n", 101, True)]


def test_a_position_stored_by_an_earlier_version_still_resumes(log):
    stored = (
        b'{"path":"%s","device":1,"inode":2,"offset":1890,"line":101,"head":3859704788,"before":2375021713}'
    )
    append(log, b"next\n")
    tailer = Tailer([str(log)], [msgspec.json.decode(stored % bytes(log), type=Position)], problem=print)
    assert [chunk.data for chunk in tailer.poll(0)] == [b"next\n"]
    tailer.close()


def test_after_rename_rotation_lines_of_both_files_arrive_once(reader, log, tmp_path):
    rotated = log.rename(tmp_path / "job.log.1")
    append(rotated, b"late\n")
    log.write_bytes(b"fresh\n")
    old, new = reader.poll()
    assert (old.data, old.first_line, new.data, new.first_line) == (b"late\n", 101, b"fresh\n", 1)
    assert old.stream != new.stream
    append(rotated, b"later\nunfinished")
    assert reader.read(GRACE - 1) == b"later\n"
    assert [(c.stream, c.data, c.last) for c in reader.poll(GRACE)] == [(old.stream, b"unfinished", True)]
    assert (reader.tailer.files, reader.problems) == (1, [])


@pytest.mark.parametrize("glob", ["*.log", "*"])
@pytest.mark.parametrize("down", [False, True])
def test_a_renamed_file_is_neither_read_twice_nor_cut_short(follow, log, tmp_path, glob, down):
    reader = follow(glob)
    reader.read()
    if down:
        reader.restart()
    append(log, b"late\n")
    log.rename(tmp_path / "job.log.1")
    log.write_bytes(b"fresh\n")
    assert [(c.data, c.backlog) for c in reader.poll()] == [(b"late\n", down), (b"fresh\n", down)]
    assert reader.read(60) == b""


@pytest.mark.parametrize("down", [False, True])
@pytest.mark.parametrize(
    "content",
    [
        b"short\n",
        numbered(0, 100, "LINE"),
        numbered(0, 200, "LINE"),
        numbered(0, 80) + numbered(0, 80),
        b"L" + numbered(0, 200)[1:],
    ],
    ids=["shorter", "same size", "regrown", "same head", "same end"],
)
def test_a_rewritten_file_is_read_from_its_start_and_counted(reader, log, content, down):
    if down:
        reader.restart()
    log.write_bytes(content)
    *ended, new = reader.poll(1)
    assert (new.data, new.first_line, new.backlog) == (content, 1, down)
    lost = "skipped" if down else "truncated"
    assert [(c.last, c.stream == new.stream, c.lost) for c in ended] == [(True, False, lost)]
    assert reader.problems == ["truncated"]


@pytest.mark.parametrize("name", ["job.log", "other.log"])
def test_a_reused_inode_does_not_pass_for_the_old_file(reader, log, tmp_path, name):
    reader.restart()
    log.rename(tmp_path / name).write_bytes(numbered(0, 200, "LINE"))
    assert reader.read() == numbered(0, 200, "LINE")


@pytest.mark.parametrize("down", [False, True])
def test_a_file_that_moves_to_a_new_inode_is_resumed(reader, log, tmp_path, down):
    if down:
        reader.restart()
    Path(shutil.copy(log, tmp_path / "copy")).replace(log)
    append(log, b"next\n")
    assert [(c.data, c.first_line) for c in reader.poll()] == [(b"next\n", 101)]


def test_a_new_file_with_the_same_content_as_the_rotated_one_is_read(reader, log, tmp_path):
    shutil.copy(log.rename(tmp_path / "job.log.1"), log)
    assert reader.read() == numbered(0, 100)


@pytest.mark.parametrize("glob", ["*.log", "*.log*"])
@pytest.mark.parametrize("down", [False, True])
def test_a_rotated_file_that_is_far_behind_is_finished_before_its_successor(
    follow, log, monkeypatch, glob, down
):
    monkeypatch.setattr("fabricwatch.sources.logs.tail.FILE_BUDGET", 1000)
    reader = follow(glob)
    first = reader.read()
    append(log, numbered(100, 500))
    log.rename(f"{log}.1")
    append(log, numbered(500, 600))
    if down:
        reader.restart()
    assert first + reader.read() == numbered(0, 600)


def test_files_with_one_banner_are_told_apart(follow, tmp_path):
    for rank in range(8):
        (tmp_path / f"{rank}.log").write_bytes(BANNER)
    reader = follow()
    assert len({chunk.stream for chunk in reader.poll()}) == 8
    reader.restart()
    (tmp_path / "0.log").rename(tmp_path / "8.log")  # as if the next job's file had got its inode
    (tmp_path / "9.log").write_bytes(BANNER)
    assert [(Path(c.source).name, c.data) for c in reader.poll() if c.data] == [
        ("8.log", BANNER),
        ("9.log", BANNER),
    ]


def test_among_many_old_files_those_that_are_wanted_or_new_are_read_at_once_and_the_rest_soon(
    reader, tmp_path
):
    paths = [tmp_path / f"{number}.log" for number in range(1500)]
    for number, path in enumerate(paths):
        path.write_bytes(BANNER)
        os.utime(path, (number, number))
    reader.tailer.rescan()
    reader.read()
    reader.tailer.wanted = frozenset([str(paths[0])])
    reader.read(3)
    append(paths[0], b"wanted\n")
    append(paths[1], b"old\n")
    assert reader.read(0) == b"wanted\n"
    assert reader.read(8) == b"old\n"
    (tmp_path / "new.log").write_bytes(b"new\n")
    assert reader.read(2.5) == b"new\n"


def test_new_files_are_found_without_notifications_and_at_once_after_a_rescan(reader, tmp_path):
    (tmp_path / "a.log").write_bytes(b"one\n")
    assert (reader.read(), reader.read(3)) == (b"", b"one\n")
    (tmp_path / "b.log").write_bytes(b"two\n")
    reader.tailer.rescan()
    assert reader.read() == b"two\n"


def test_a_stale_handle_is_reopened_and_reading_resumes(reader, log, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    append(log, b"next\n")
    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", stale)
        assert (reader.read(), reader.read()) == (b"", b"")
    assert reader.tailer.unreadable == {str(log): "Stale file handle"}
    assert (reader.read(), reader.tailer.unreadable, reader.problems) == (b"next\n", {}, ["unreadable"])


def test_a_cached_size_does_not_hide_new_lines(reader, log, monkeypatch):
    cached, real = log.stat(), os.stat
    monkeypatch.setattr(
        os, "stat", lambda path, **options: cached if path == str(log) else real(path, **options)
    )
    append(log, b"next\n")
    assert reader.read(1) == b"next\n"


def test_a_deleted_file_is_drained_and_closed(reader, log, tmp_path):
    append(log, b"last words\n")
    log.unlink()
    assert (reader.read(), open_files(tmp_path)) == (b"last words\n", 1)
    assert [chunk.last for chunk in reader.poll(GRACE)] == [True]
    assert (open_files(tmp_path), reader.tailer.files, reader.tailer.positions()) == (0, 0, [])


@pytest.mark.parametrize("calls", [["open"], ["open", "scandir"]], ids=["file", "folder"])
def test_what_is_unreadable_is_reported_and_retried_from_its_position(reader, log, monkeypatch, calls):
    def denied(*_):  # file modes do not stop root
        raise PermissionError(errno.EACCES, "Permission denied")

    reader.restart()
    append(log, b"next\n")
    with monkeypatch.context() as patch:
        for call in calls:
            patch.setattr(os, call, denied)
        assert (reader.read(), reader.read(3)) == (b"", b"")
    assert (reader.tailer.unreadable[str(log)], reader.tailer.files) == ("Permission denied", 0)
    assert (reader.read(3), reader.tailer.unreadable) == (b"next\n", {})


def test_fifos_archives_and_our_own_files_are_not_read(follow, log, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    os.mkfifo(tmp_path / "named")
    (tmp_path / "old").write_bytes(gzip.compress(numbered(0, 1000)))
    (tmp_path / "state").mkdir()
    for name in ("events", "state/snapshot"):
        (tmp_path / name).write_bytes(b"ours\n")
    (tmp_path / "alias").symlink_to(tmp_path / "events")
    reader = follow(".", "named", exclude=[tmp_path / "events", tmp_path / "state"])
    assert (reader.read(), reader.tailer.files) == (numbered(0, 100), 1)
    assert reader.tailer.unreadable == {str(tmp_path / "named"): "not a regular file"}


def test_a_file_that_no_glob_names_any_more_is_dropped_at_a_restart(reader, log, tmp_path):
    reader.globs = [str(tmp_path / "*.out")]
    reader.restart()
    append(log, b"next\n")
    assert (reader.read(), reader.tailer.positions()) == (b"", [])


def test_a_symlink_is_followed_through_rotation_of_its_target(follow, log, tmp_path):
    (tmp_path / "link").symlink_to(log)
    reader = follow("link")
    assert [chunk.source for chunk in reader.poll()] == [str(tmp_path / "link")]
    reader.restart()
    append(log.rename(tmp_path / "job.log.20260101"), b"late\n")
    log.write_bytes(b"fresh\n")
    assert reader.read() == b"late\nfresh\n"


def test_a_file_with_several_names_is_read_once(follow, log, tmp_path):
    (tmp_path / "a.log").symlink_to(log)
    assert [chunk.source for chunk in follow("*.log", "job.*").poll()] == [str(log)]


def test_a_name_that_is_not_utf8_can_be_stored(follow, tmp_path):
    (tmp_path / os.fsdecode(b"\xff.log")).write_bytes(BANNER)
    reader = follow()
    assert reader.poll()[0].source.endswith("\\xff.log")
    reader.restart()
    assert reader.read() == b""


def test_more_files_than_descriptors_are_all_followed_through_rotation(follow, tmp_path):
    paths = [tmp_path / f"{n}.log" for n in range(500)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 50, limits[1]))
    try:
        reader = follow()
        for round_ in range(3):
            for path in paths:
                append(path, f"{path.name} {round_}\n".encode())
                if round_ == 2:
                    path.rename(f"{path}.1")
            assert sorted(reader.read().decode().splitlines()) == sorted(f"{p.name} {round_}" for p in paths)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert reader.problems == []


def test_noisy_files_share_the_budget_and_starve_nobody(reader, log, tmp_path):
    for n in range(6):
        (tmp_path / f"{n}.log").write_bytes(b"noise and more noise\n" * 100_000)
    reader.poll(3)
    append(log, b"quiet\n")
    chunks = reader.poll()
    assert b"quiet\n" in [chunk.data for chunk in chunks]
    assert POLL_BUDGET / 2 < sum(len(chunk.data) for chunk in chunks) < POLL_BUDGET + MAX_LINE
    assert reader.tailer.behind


def test_an_idle_poll_costs_one_stat_for_each_file(reader, monkeypatch):
    calls = Counter()

    def counted(name, real):
        return lambda *arguments: calls.update([name]) or real(*arguments)

    with monkeypatch.context() as patch:
        for name in ("stat", "fstat", "lstat", "open", "pread", "scandir"):
            patch.setattr(os, name, counted(name, getattr(os, name)))
        reader.poll()
    assert calls == {"stat": 1}
