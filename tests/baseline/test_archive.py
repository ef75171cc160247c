import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from fabricwatch.archive.expected import Expected, load_expected
from fabricwatch.archive.file import load_archive, save_archive
from fabricwatch.errors import FabricwatchError

SAMPLE = Path(__file__).parents[1] / "data/baseline-v1.json"
TEXT = SAMPLE.read_text()


def test_version_one_is_still_read_and_written(tmp_path):
    (tmp_path / "edited").write_text("\ufeff" + TEXT.replace("\n", "\r\n"))
    save_archive(load_archive(tmp_path / "edited"), tmp_path / "copy")
    assert (tmp_path / "copy").read_text().strip() == "".join(TEXT.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a baseline"),
        ('{"version": 1}', "not a baseline"),
        (TEXT[:200], "damaged"),
        (TEXT.replace('"count": 1,', '"count": 2,'), "damaged"),
        (TEXT.replace('"median": 0.0016', '"median": 0'), "damaged"),
        (TEXT.replace("1048576", "9048576"), "damaged"),
        ('{"format": "fabricwatch-baseline", "x": ' + "[" * 100_000, "damaged"),
        ('{"format": "fabricwatch-baseline", "version": 2, "series": 7}', "newer"),
    ],
    ids=["empty", "foreign", "cut", "count", "zero", "order", "nested", "newer"],
)
def test_a_bad_archive_is_refused_in_words(tmp_path, text, message):
    (tmp_path / "a").write_text(text)
    with pytest.raises(FabricwatchError, match=message):
        load_expected(tmp_path / "a")


def test_a_failed_write_leaves_the_old_archive_and_no_draft(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(FabricwatchError, match="No space left"):
        save_archive(load_archive(SAMPLE), tmp_path / "a")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_a_write_keeps_links_and_modes_and_replaces_no_pipe(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    os.mkfifo(tmp_path / "pipe")
    save_archive(load_archive(SAMPLE), tmp_path / "link")
    assert load_archive(tmp_path / "real") == load_archive(SAMPLE)
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    with pytest.raises(FabricwatchError, match="not a regular file"):
        save_archive(load_archive(SAMPLE), tmp_path / "pipe")


@pytest.mark.parametrize("whole", [1 << 20, 3 << 20, 1 << 22])
@pytest.mark.parametrize("nnodes", [0, 2])
def test_a_sweep_is_looked_up_by_a_ranks_share_and_interpolated(whole, nnodes):
    assert load_expected(SAMPLE).lookup("AllGather", 16, nnodes, whole // 16) == (
        pytest.approx(20e-6 + whole / 1e11, rel=1e-4),
        None,
    )


@pytest.mark.parametrize(
    "query",
    [
        ("AllGather", 16, 2, (1 << 16) - 1), ("AllGather", 16, 2, (1 << 18) + 1), ("AllGather", 16, 4, 1 << 16),
        ("AllGather", 8, 2, 1 << 17), ("Reduce", 16, 2, 1 << 20), ("AllReduce", 16, 2, 3 << 26),
    ],
)  # fmt: skip
def test_nothing_is_extrapolated(query):
    assert load_expected(SAMPLE).lookup(*query) is None


def test_a_job_gives_a_tail_and_wins_over_a_sweep():
    archive = load_archive(SAMPLE)
    job = archive.series[1]
    archive.series.append(replace(job, origin="sweep", points=[replace(job.points[0], median=1.0)]))
    assert Expected(archive).lookup("AllReduce", 16, 2, (1 << 27) + 64) == (
        0.0016,
        pytest.approx(0.004, rel=0.01),
    )


def test_the_daemons_import_stays_light():
    check = "import sys, fabricwatch.archive.expected; print({'pandas', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"
