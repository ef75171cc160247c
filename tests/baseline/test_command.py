import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from fabricwatch.archive.file import Archive, save_archive
from fabricwatch.baseline.launch import launched
from fabricwatch.baseline.show import as_metrics
from fabricwatch.errors import FabricwatchError
from support.services import DEADLINE, free_port, program, wait_for
from support.sweeps import command, compared, series, table, times

DEPLOY = Path(__file__).parents[2] / "deploy/baseline"
SLOW = times(1, slower=dict.fromkeys(range(20, 29), 1.5))


@pytest.fixture
def archive(tmp_path):
    save_archive(Archive(recorded_at=0, series=[series(times())]), tmp_path / "weekly.json")
    return tmp_path / "weekly.json"


def test_a_regression_exits_1_unless_the_setting_allows_it(tmp_path):
    assert command("record", "-o", tmp_path / "a", input=table(times())).returncode == 0
    done = command("compare", tmp_path / "a", "--json", input=table(SLOW))
    [stretch] = json.loads(done.stdout)["results"][0]["ranges"]
    assert (done.returncode, stretch["first_bytes"], stretch["last_bytes"]) == (1, 1 << 23, 1 << 31)
    lenient = os.environ | {"FABRICWATCH_BASELINE__TOLERANCE": "0.8"}
    assert command("compare", tmp_path / "a", input=table(SLOW), env=lenient).returncode == 0


def test_an_unlike_sweep_exits_3(archive):
    done = command("compare", archive, input=table(times(), gpus=4))
    assert (done.returncode, done.stdout.splitlines()[-1]) == (3, "NOT COMPARABLE: 1 series not comparable")


@pytest.mark.parametrize("itself", [False, True])
def test_empty_input_or_the_output_itself_is_one_line_and_keeps_the_archive(archive, itself):
    before = archive.read_bytes()
    done = command("record", *[archive] * itself, "-o", archive)
    assert (done.returncode, done.stderr.count("\n"), archive.read_bytes()) == (2, 1, before)


def test_a_launched_command_gets_its_words_as_they_are():
    with launched(["echo", "$HOME; *", "./a//b"]) as output:
        assert output.read_text() == "$HOME; * ./a//b\n"
    assert not output.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a command"),
        (["./absent"], "cannot launch"),
        (["sh", "-c", "echo a: Test timeout 5s; exit 4"], "^sh exited with status 4: Test timeout 5s$"),
    ],
)
def test_a_failed_launch_is_an_error(words, message):
    with pytest.raises(FabricwatchError, match=message), launched(words):
        pass


def test_a_failed_check_replaces_last_weeks_result(archive, tmp_path):
    (tmp_path / "b.prom").write_text("a pass")
    done = command("compare", archive, "--textfile", tmp_path / "b.prom", "--launch", "--", "false")
    assert done.returncode == 2
    assert 'verdict{baseline="weekly",verdict="error"} 1' in (tmp_path / "b.prom").read_text()


def test_the_slurm_example_records_and_then_compares(tmp_path):
    (tmp_path / "sweep").write_text(table(times()))
    for name, line in (
        ("srun", "cat sweep"),
        ("fabricwatch", f'exec "{sys.executable}" -m fabricwatch "$@"'),
    ):
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(
        ["bash", DEPLOY / "baseline.sbatch", "b.json", "b.prom"], cwd=tmp_path, env=environment, check=True
    )
    assert 'verdict="pass"} 1' in (tmp_path / "b.prom").read_text()
    assert (tmp_path / "b.prom").stat().st_mode & 0o044 == 0o044


@pytest.mark.real_service
def test_systemd_accepts_the_units():
    done = subprocess.run(
        [program("systemd-analyze"), "verify", *DEPLOY.glob("fabricwatch-*")], capture_output=True, text=True
    )
    assert (done.returncode, "fabricwatch" in done.stderr) == (0, False), done.stderr


@pytest.mark.real_service
def test_node_exporter_serves_the_result(tmp_path):
    files = {pair: table(SLOW if "a" in pair else times(), pair) for pair in ("ab", "ac", "bc")}
    metrics = as_metrics(compared(tmp_path, table(times()), files), "weekly", 1e9)
    subprocess.run([program("promtool"), "check", "metrics"], input=metrics, check=True)
    (tmp_path / "b.prom").write_bytes(metrics)
    address = f"127.0.0.1:{free_port()}"
    flags = [
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={tmp_path}",
    ]
    exporter = subprocess.Popen(
        [program("prometheus-node-exporter"), f"--web.listen-address={address}", *flags]
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        page = wait_for(
            lambda: opener.open(f"http://{address}/metrics", timeout=DEADLINE).read().decode(),
            "node_exporter",
        )
    finally:
        exporter.kill()
        exporter.wait()
    assert 'fabricwatch_baseline_verdict{baseline="weekly",verdict="regression"} 1' in page
    assert 'fabricwatch_baseline_bad_node{baseline="weekly",host="a"} 1' in page
    assert "node_textfile_scrape_error 0" in page
