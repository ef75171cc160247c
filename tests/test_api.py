"""The verdict and the review from Python."""

import json
import subprocess
import sys

import msgspec
import pytest

import fabricwatch
from support.logs import ROOT, command, environment

HANG = ROOT / "sample_logs/hang.log"


def test_diagnose_returns_the_commands_document_as_objects():
    report = fabricwatch.diagnose([HANG], timezone="UTC")
    assert (report.incidents[0].cause, report.incidents[0].action) == ("rank_missing", "investigate")
    assert json.loads(msgspec.json.encode(report)) == json.loads(command("diagnose", "--json", HANG).stdout)


@pytest.mark.parametrize("paths", [str(HANG), HANG, HANG.parent.glob("hang.l*")], ids=["str", "Path", "glob"])
def test_one_path_is_as_good_as_a_list(paths):
    assert fabricwatch.diagnose(paths) == fabricwatch.diagnose([HANG])


@pytest.mark.parametrize("function", [fabricwatch.diagnose, fabricwatch.load_jobs])
@pytest.mark.parametrize(("paths", "why"), [([], "no file"), ("/no/such/log", "cannot read")])
def test_input_that_is_not_there_is_an_error(function, paths, why):
    with pytest.raises(fabricwatch.FabricwatchError, match=why):
        function(paths)


def test_load_jobs_gives_a_row_for_each_job(tmp_path):
    (tmp_path / "sacct").write_text("JobID|State|User\n7|COMPLETED|vision\n")
    jobs = fabricwatch.load_jobs(HANG, sacct=tmp_path / "sacct")
    assert jobs["state"].tolist() == ["failed", "completed"]
    assert jobs["hang_seconds"].tolist() == pytest.approx([600, 0], abs=1)
    assert jobs["gpus"].isna().tolist() == [False, True]
    assert any("no log for 1 job" in spot for spot in jobs.attrs["blind_spots"])


def test_importing_the_package_loads_no_library():
    program = "import sys; known = set(sys.modules); import fabricwatch; print(*set(sys.modules) - known)"
    loaded = subprocess.check_output([sys.executable, "-c", program], env=environment(), text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"fabricwatch"}
