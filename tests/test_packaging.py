"""The wheel works far from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

from fabricwatch.probe.build import library

ROOT = Path(__file__).parents[1]


def test_a_wheel_built_from_the_source_archive_holds_its_data_and_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    for source in (*ROOT.glob("parsers/**/*.*"), *ROOT.glob("alerts/**/*.*"), *ROOT.glob("probe/*")):
        assert (
            tmp_path / "site/fabricwatch/_data" / source.relative_to(ROOT)
        ).read_bytes() == source.read_bytes()

    def fabricwatch(*arguments):
        # Without the site module, the editable install of the checkout is out of reach.
        path = os.pathsep.join([str(tmp_path / "site"), *site.getsitepackages()])
        command = [sys.executable, "-S", "-m", "fabricwatch", *arguments]
        return subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": path}, capture_output=True, text=True)

    assert "Culprit: rank 7" in fabricwatch("diagnose", ROOT / "sample_logs/rank_missing").stdout
    assert "## Diagnosis" in fabricwatch("rules", "--runbook", "SilentStall").stdout
    fabricwatch("report", ROOT / "sample_logs/rank_missing", "-o", "page.html")
    assert "rank 7" in (tmp_path / "page.html").read_text()
    # The container image puts the built probe beside its source, and has no compiler.
    built = shutil.move(library(), tmp_path / "site/fabricwatch/_data/probe")
    assert fabricwatch("probe", "path").stdout == f"{built}\n"
