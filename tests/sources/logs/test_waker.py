import errno
import threading
from contextlib import closing, contextmanager

import pytest

from fabricwatch.sources.logs import waker
from fabricwatch.sources.logs.waker import Waker
from support.services import DEADLINE


@contextmanager
def watching(*globs, wake=None):
    woken = threading.Semaphore(0)
    with closing(Waker([str(glob) for glob in globs], wake or woken.release)) as started:
        assert started.watching.wait(DEADLINE)
        yield woken


@pytest.mark.parametrize(
    ("glob", "name"), [("*.log", "a.log"), ("a.log", "a.log"), (".", "a.log"), ("**/*.log", "sub/a.log")]
)
def test_a_new_file_wakes_even_if_another_root_is_missing(tmp_path, glob, name):
    (tmp_path / "sub").mkdir()
    with watching(tmp_path / "missing/*.log", tmp_path / glob) as woken:
        (tmp_path / name).touch()
        assert woken.acquire(timeout=DEADLINE)


def test_a_rename_wakes_but_writes_and_files_further_down_do_not(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "a.log").touch()
    with watching(tmp_path / "*.log", tmp_path) as woken:
        (tmp_path / "a.log").write_text("line\n")
        (tmp_path / "a.log").read_text()
        (tmp_path / "sub/b.log").touch()
        (tmp_path / "a.log").rename(tmp_path / "a.log.1")
        assert woken.acquire(timeout=DEADLINE)
    assert not woken.acquire(blocking=False)


def test_a_failing_callback_does_not_end_the_watch(tmp_path):
    calls = threading.Semaphore(0)

    def wake():
        calls.release()
        raise RuntimeError

    with watching(tmp_path, wake=wake):
        for name in "ab":
            (tmp_path / name).touch()
            assert calls.acquire(timeout=DEADLINE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("step", ["start", "schedule"])
def test_an_inotify_limit_is_silent(tmp_path, monkeypatch, capsys, step):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "inotify watch limit reached")

    monkeypatch.setattr(waker.Observer, step, full)
    with watching(tmp_path):
        pass
    assert capsys.readouterr().err == ""
