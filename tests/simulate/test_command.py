"""The command, and playing against a clock."""

import json
import time
from gzip import decompress

import pytest
import typer
from typer.testing import CliRunner

from fabricwatch.cli.simulate import simulate as command
from fabricwatch.errors import FabricwatchError
from fabricwatch.simulate import SCENARIOS, Options, Recording, simulate
from tests.simulate.reading import stamp

SMALL = ("--hosts", "2", "--gpus", "1")


def run(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Clock:
    def __init__(self, time):
        self.time = time

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds


def test_list_names_every_scenario():
    assert [line.split()[0] for line in run("--list").stdout.splitlines()] == [*SCENARIOS, "week"]


def test_output_is_a_folder_with_its_label_beside_it(tmp_path):
    run("hang_default_logs", *SMALL, "-o", tmp_path / "a.b")
    run("unknown", *SMALL, "-o", tmp_path / "packed", "--gzip")
    assert json.loads((tmp_path / "a.b.json").read_text())["cause"] == "unknown"
    packed = {
        path.removesuffix(".gz"): decompress(data) for path, data in contents(tmp_path / "packed").items()
    }
    assert packed == contents(tmp_path / "a.b")


def test_random_keeps_what_was_given(tmp_path):
    run(
        "rank_missing",
        "--random",
        "--hosts",
        3,
        "--gpus",
        3,
        "--steps",
        15,
        "--step-seconds",
        2,
        "-o",
        tmp_path / "r",
    )
    options = json.loads((tmp_path / "r.json").read_text())["options"]
    assert [options[key] for key in ("hosts", "gpus", "steps", "step_seconds")] == [3, 3, 15, 2]


@pytest.mark.parametrize("existing", ["out/notes.txt", "out.json", "out"])
def test_nothing_of_the_users_is_replaced(tmp_path, existing):
    (tmp_path / existing).parent.mkdir(exist_ok=True)
    (tmp_path / existing).write_text("mine")
    with pytest.raises(FabricwatchError, match="already exists"):
        run(*SMALL, "-o", tmp_path / "out")
    assert contents(tmp_path) == {existing: b"mine"}


def test_a_folder_that_cannot_be_made_is_one_line(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FabricwatchError, match="Not a directory"):
        run(*SMALL, "-o", tmp_path / "file" / "out")


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("nonsense", "unknown scenario"),
        ("--variant nonsense", "has no variant"),
        ("--hosts 0", "at least 1"),
        ("--hosts 0 --random", "at least 1"),
        ("--gpus 17", "from 1 to 16"),
        ("--hosts 1000", "from 2 to 1024"),
        ("--steps 100000", "over the limit"),
        ("--steps -1", "at least 40 steps"),
        ("--step-seconds nan", "from 0.05 to 60"),
        ("pfc_storm --hosts 1", "at least 2 hosts"),
        ("workload_imbalance --variant stage --hosts 3", "equal stages"),
        ("--gzip", "needs --output"),
    ],
)
def test_impossible_requests_are_refused(arguments, problem):
    with pytest.raises(FabricwatchError, match=problem):
        run(*arguments.split())


def test_the_console_follows_a_hang_to_the_watchdog():
    lines = run("rank_missing", *SMALL).stdout.splitlines()
    last_call = max(stamp(line) for line in lines if "opCount" in line)
    assert stamp(next(line for line in lines if "Watchdog caught" in line)) - last_call > 590


def test_the_console_says_when_it_cannot_show_the_fault():
    assert "--output" in run("pfc_storm", *SMALL).stderr


def test_live_has_current_stamps_and_a_short_silence(monkeypatch):
    clock = Clock(time.time())
    began = clock.time
    monkeypatch.setattr(Recording.play_console, "__defaults__", (clock.now, clock.sleep))
    lines = run("rank_missing", *SMALL, "--live").stdout.splitlines()
    assert stamp(lines[0]) >= began - 0.001
    assert clock.time - stamp(lines[-1]) == pytest.approx(20, abs=1)
    assert not any("Watchdog" in line for line in lines)


def test_no_line_is_played_before_its_time():
    recording = simulate("rank_missing", Options(hosts=2, gpus=1, start=1e9, clock_skew=0))
    clock = Clock(1e9)
    for text in recording.play_console(clock.now, clock.sleep):
        assert clock.time == pytest.approx(stamp(text), abs=0.001, rel=0)


def test_played_files_end_up_as_written_ones(tmp_path):
    recording = simulate("rank_missing", Options(hosts=2, gpus=1, start=1e9, dumps="json", timeout=20))
    clock = Clock(1e9)
    recording.play(tmp_path / "played", clock.now, clock.sleep)
    recording.write(tmp_path / "written")
    assert contents(tmp_path / "played") == contents(tmp_path / "written")


def test_a_week_has_a_log_for_each_job_and_their_accounting(tmp_path):
    assert run("week", "-o", tmp_path / "week", "--jobs", 9, "--gpus", 1).exit_code == 0
    names = sorted(name.rpartition("/")[2] for name in contents(tmp_path / "week"))
    assert names == ["sacct.txt", *(f"slurm-{410000 + n}.out" for n in range(9))]
    assert json.loads((tmp_path / "week.json").read_text())["lemons"]


@pytest.mark.parametrize("arguments", [["week"], ["week", "-o", "x", "--live"], ["healthy", "--jobs", 3]])
def test_a_week_takes_only_its_own_flags(arguments):
    with pytest.raises(FabricwatchError, match="simulate week -o DIR"):
        run(*arguments)
