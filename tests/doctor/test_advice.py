import subprocess

import pytest

from fabricwatch import events as e
from fabricwatch.doctor.advice import INSPECTOR, Situation, advise
from fabricwatch.doctor.findings import Findings
from fabricwatch.doctor.logs import Logs
from fabricwatch.doctor.show import lines

INTERVAL = "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS"


@pytest.fixture(autouse=True)
def jobs_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pasted(version, environment=None, logs=None, inspector=None, torch=None):
    """What a real shell has changed after the printed advice."""
    environment = environment or {}
    settings = advise(Situation(version, torch, environment, logs or Logs(), inspector))
    assert all(setting.buys and setting.cost for setting in settings)
    findings = Findings(host="a", nccl_version=None, devices=[], checks=[], environment={}, settings=settings)
    text = "\n".join(line.plain for line in lines(findings))
    script = text[text.index("\n# ") :] + "\n/usr/bin/env -0"
    result = subprocess.run(
        ["/bin/sh", "-ec", script], env=environment, capture_output=True, text=True, check=True
    )
    after = dict(entry.split("=", 1) for entry in result.stdout.split("\0") if entry)
    return {
        k: v for k, v in after.items() if environment.get(k) != v and k not in ("PWD", "SHLVL", "_", "OLDPWD")
    }


@pytest.mark.parametrize(
    ("version", "subsystems", "stamps", "inspector"),
    [
        ((2, 12, 12), "INIT,COLL", False, False),
        ((2, 21, 5), "INIT,ENV,COLL", False, False),
        ((2, 25, 1), "INIT,BOOTSTRAP,ENV,COLL", False, False),
        ((2, 26), "INIT,BOOTSTRAP,ENV,COLL", True, False),
        ((2, 28, 9), "INIT,BOOTSTRAP,ENV,COLL", True, True),
        ((2, 30, 7), "INIT,BOOTSTRAP,ENV,COLL,DESTROY", True, True),
        (None, "INIT,BOOTSTRAP,ENV,COLL,DESTROY", True, True),
    ],
)
def test_each_version_is_told_only_what_it_has(version, subsystems, stamps, inspector):
    added = pasted(version)
    assert added["NCCL_DEBUG"] == "INFO"
    assert added["NCCL_DEBUG_SUBSYS"] == subsystems
    assert ("NCCL_DEBUG_TIMESTAMP_LEVELS" in added, INTERVAL in added) == (stamps, inspector)
    assert "NCCL_PROFILER_PLUGIN" not in added


@pytest.mark.parametrize(
    ("version", "plugin", "advised"),
    [((2, 26, 2), "", set()), ((2, 27, 5), "", {"probe"}), (None, "", {"probe", "inspector"}), (None, "/x/libfabricwatch-probe.so", set())],
)  # fmt: skip
def test_the_probe_is_recommended_where_it_loads(version, plugin, advised):
    settings = {s.name: s for s in advise(Situation(version, None, {"NCCL_PROFILER_PLUGIN": plugin}, Logs()))}
    assert settings.keys() & {"probe", "inspector"} == advised
    assert not advised or settings["probe"].lines == ['eval "$(fabricwatch probe env)"']


def test_advice_that_was_followed_is_not_given_again():
    plugin = f"/opt/it's $(here)/{INSPECTOR}"
    added = pasted((2, 30, 7), inspector=plugin)
    assert added["NCCL_PROFILER_PLUGIN"] == plugin
    assert advise(Situation((2, 30, 7), None, added, Logs(), plugin)) == []


@pytest.mark.parametrize(
    ("before", "after"),
    [("net,graph", "NET,GRAPH,INIT,COLL"), ("^COLL,NET", "^NET"), ("^COLL", "INIT,ENV,COLL"), ("ALL", None), ("^NET", None), ("NET,$(x)", "NET,INIT,COLL")],
)  # fmt: skip
def test_subsystems_that_were_chosen_are_kept(before, after):
    assert pasted((2, 21, 5), {"NCCL_DEBUG_SUBSYS": before}).get("NCCL_DEBUG_SUBSYS") == after


def test_settings_that_blind_are_corrected():
    environment = {"NCCL_RAS_ENABLE": "0", "NCCL_DEBUG_FILE": "/x/all.log", INTERVAL: "500000"}
    added = pasted((2, 28, 9), environment | {"NCCL_INSPECTOR_PROM_DUMP": "1"}, Logs(losses={"folded"}))
    assert added.items() >= {
        "NCCL_RAS_ENABLE": "1", "NCCL_DEBUG_FILE": "nccl.%h.%p.log", INTERVAL: "1000000",
        "NCCL_INSPECTOR_PROM_DUMP": "0", "RAY_DEDUP_LOGS": "0",
    }.items()  # fmt: skip
    assert INTERVAL not in pasted((2, 30, 7), environment)
    assert "NCCL_RAS_ENABLE" not in pasted((2, 23, 4), environment)


def test_what_the_logs_show_at_work_is_left_out():
    logs = Logs(kinds={e.Communicator, e.Collective, e.Timing}, stamped=True)
    assert pasted((2, 28, 9), logs=logs, torch=(2, 1)).keys() == {"NCCL_DEBUG_FILE", "PYTHONUNBUFFERED"}


@pytest.mark.parametrize(
    ("torch", "environment", "rewritten"),
    [
        ((2, 14), {}, False),
        ((2, 14), {"TORCH_DIST_USE_NCCL2": "1"}, True),
        ((2, 15, 0), {}, True),
        ((2, 15, 0), {"TORCH_DIST_USE_NCCL2": "0"}, False),
    ],
)
def test_pytorchs_rewritten_backend_dumps_only_where_it_timed_out(torch, environment, rewritten):
    (setting,) = (
        s for s in advise(Situation(None, torch, environment, Logs())) if s.name == "flight_recorder"
    )
    assert ("export TORCH_FR_DUMP_ON_TIMEOUT=1" in setting.lines) == rewritten
    assert ("leaves none" in setting.buys) == rewritten


def test_inspector_gets_a_folder_that_no_rank_has_to_make(tmp_path):
    assert (
        pasted((2, 30, 7), {"SLURM_JOB_ID": "42"})["NCCL_INSPECTOR_DUMP_DIR"]
        == f"{tmp_path}/nccl-inspector.job42"
    )
    assert "NCCL_INSPECTOR_DUMP_DIR" not in pasted((2, 30, 7), {"NCCL_INSPECTOR_DUMP_DIR": "my own/times"})
    assert (tmp_path / "nccl-inspector.job42").is_dir()
    assert (tmp_path / "my own/times").is_dir()
