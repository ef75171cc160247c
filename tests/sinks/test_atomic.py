import os
import stat

import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.sinks.atomic import replace_file, write_atomically


def test_a_file_keeps_its_mode_and_a_link_its_target(tmp_path):
    (target := tmp_path / "target").write_bytes(b"old")
    target.chmod(0o646)
    (link := tmp_path / "link").symlink_to(target)
    write_atomically(link, b"new")
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"new", 0o646)
    assert sorted(os.listdir(tmp_path)) == ["link", "target"]


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (target := tmp_path / "target").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(FabricwatchError, match="No space left"):
        write_atomically(target, b"new")
    assert (target.read_bytes(), os.listdir(tmp_path)) == (b"old", ["target"])


def test_the_draft_that_a_killed_writer_left_is_replaced(tmp_path):
    (draft := tmp_path / "draft").write_bytes(b"half of something longer")
    replace_file(target := tmp_path / "target", b"new", draft, mode=0o600)
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"new", 0o600)
    assert not draft.exists()
