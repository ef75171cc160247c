"""The code in the recipes of docs/contributing.md works as it is written."""

import re

from fabricwatch.causes import CAUSES, Cause
from fabricwatch.diagnosis import stopped
from fabricwatch.diagnosis.evidence import adapters
from fabricwatch.diagnosis.hypothesis import detectors
from support.logs import ROOT
from support.scenes import Job, only, timeout, verdict
from tests.diagnosis.test_positions import status

DETECTOR, ADAPTER = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/contributing.md").read_text())


def test_a_new_cause_is_one_module_and_one_row(tmp_path, monkeypatch, request):
    (tmp_path / "launch_mode.py").write_text(DETECTOR)
    monkeypatch.setattr(stopped, "__path__", [*stopped.__path__, str(tmp_path)])
    monkeypatch.setitem(CAUSES, "launch_mode", Cause("job", "fix", "Unset it."))
    detectors.cache_clear()
    request.addfinalizer(detectors.cache_clear)
    job = Job()
    job.say(2, "NCCL_LAUNCH_MODE set by environment to GROUP", 0)
    incident = only(verdict(tmp_path / "logs", job.files, err=[timeout(0)]))
    assert (incident.cause, incident.culprit.ranks, incident.next_step) == ("launch_mode", [2], "Unset it.")


def test_a_new_source_of_positions_is_one_module_and_one_row(tmp_path, monkeypatch):
    exec(ADAPTER, module := {})
    monkeypatch.setitem(adapters.SOURCES, "ours", adapters.Source(module["adapt"], "our_tool"))
    report = verdict(
        tmp_path, log=[*(status("ours", rank, 8 - (rank == 1)) for rank in range(4)), timeout(0)]
    )
    assert (only(report).culprit.ranks, report.jobs[0].signals) == ([1], ["our_tool"])
