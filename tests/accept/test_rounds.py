"""Planning rounds of pairs, and running them through a command."""

import json
import os
import signal
import subprocess
import sys
from itertools import combinations

import pytest

from fabricwatch.accept.launching import Launcher
from fabricwatch.accept.rounds import planned
from fabricwatch.errors import FabricwatchError
from support.services import DEADLINE, wait_for
from tests.accept.clusters import LINE_RATE, failed, judged, sweep

HOSTS = [f"n{number}" for number in range(1, 8)]
ACCEPT = [sys.executable, "-m", "fabricwatch", "accept"]


@pytest.mark.parametrize("count", [2, 3, 4, 7, 16])
def test_every_pair_meets_once_and_no_node_twice_in_a_round(count):
    hosts = [f"n{number:02}" for number in range(count)]
    rounds = list(planned(hosts, None))
    assert len(rounds) == count - 1 + count % 2
    assert sorted(tuple(sorted(pair)) for pairs in rounds for pair in pairs) == list(combinations(hosts, 2))
    assert all(len({host for pair in pairs for host in pair}) == 2 * len(pairs) for pairs in rounds)


def cluster(folder, special=""):
    """Returns a command that prints a pair's sweep. ``special`` holds the arms of a shell's case."""
    for name, speed in (("good", 370), ("slow", 150)):
        (folder / name).write_text(sweep(speed, ("FIRST", "SECOND")))
    show = f'show() {{ sed "s/FIRST/$a/; s/SECOND/$b/" {folder}/$1; }}; a=$1 b=$2'
    return ["sh", "-c", f"{show}; case $a,$b in {special} *) show good;; esac", "sh", "{first}", "{second}"]


def launched(folder, command, hosts=HOSTS, rounds=1, timeout=DEADLINE):
    launcher = Launcher(command, folder / "logs", 3, timeout, lambda message: None)
    return launcher.test(hosts, rounds, lambda: judged(folder / "logs", {}, **LINE_RATE))


def test_a_sound_cluster_passes_and_the_node_that_sat_out_is_tested_too(tmp_path):
    found = launched(tmp_path, cluster(tmp_path))
    assert (found.verdict, len(found.sweeps)) == ("pass", 4)
    assert sorted({host for sweep in found.sweeps for host in sweep.hosts}) == HOSTS


@pytest.mark.parametrize(
    ("special", "bad"),
    [
        ("*n3*) show slow;;", ["n3"]),
        ("*n3*) exit 1;;", ["n3"]),
        ("*n3*) show good; exit 1;;", ["n3"]),
        ("*n1*|*n6*) show slow;;", ["n1", "n6"]),
        ("n1,n6) show slow;;", []),
    ],
)
def test_retests_find_the_bad_node_and_clear_its_partner(tmp_path, special, bad):
    found = launched(tmp_path, cluster(tmp_path, special), HOSTS[:6])
    assert (found.verdict, found.pairwise.bad_nodes) == ("fail", bad)


def test_where_every_pair_is_slow_no_node_is_blamed_or_retested(tmp_path):
    found = launched(tmp_path, cluster(tmp_path, "*) show slow;;"), HOSTS[:6])
    assert (found.verdict, found.pairwise.bad_nodes, len(found.sweeps)) == ("fail", [], 3)


def test_a_command_that_runs_elsewhere_fails(tmp_path):
    assert failed(launched(tmp_path, cluster(tmp_path, "*) a=x; show good;;"), HOSTS[:2])) == ["ranks"]


def test_a_sweep_that_hangs_is_stopped(tmp_path):
    found = launched(tmp_path, cluster(tmp_path, "*) sleep 600;;"), HOSTS[:2], timeout=0.1)
    assert found.checks[0].detail == "its launch failed: it was stopped after 0.1 s"


@pytest.mark.parametrize(
    ("command", "problem"), [(["true"], "needs a command with"), (["./absent", "{hosts}"], "cannot launch")]
)
def test_a_command_that_cannot_work_is_refused(tmp_path, command, problem):
    with pytest.raises(FabricwatchError, match=problem):
        launched(tmp_path, command)


def test_an_earlier_test_is_neither_overwritten_nor_counted(tmp_path):
    launched(tmp_path, cluster(tmp_path), HOSTS[:2])
    with pytest.raises(FabricwatchError, match="earlier test"):
        launched(tmp_path, cluster(tmp_path), HOSTS[:2])


def test_the_folder_gives_the_same_result_later(tmp_path):
    flags = ["--json", "--hosts", "n[1-6]", "--min-bus-bandwidth", "300"]
    launch = ["--logs", tmp_path / "logs", "--launch", "--", *cluster(tmp_path, "*n3*) exit 1;;")]
    first, again = (
        subprocess.run([*ACCEPT, *flags, *words], capture_output=True)
        for words in (launch, [tmp_path / "logs"])
    )
    assert (first.returncode, json.loads(first.stdout)["pairwise"]["bad_nodes"]) == (1, ["n3"])
    assert (again.returncode, again.stdout) == (1, first.stdout)


def test_a_sweep_that_is_interrupted_as_it_starts_is_stopped(tmp_path, monkeypatch):
    started, popen = [], subprocess.Popen

    def interrupted(*words, **options):
        started.append(popen(*words, **options))
        signal.raise_signal(signal.SIGINT)
        return started[0]

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    launcher = Launcher(["sh", "-c", "exec sleep 20", "{hosts}"], tmp_path, 1, 60, print)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        launcher.test(["a", "b"], None, list)
    signal.signal(signal.SIGINT, usual)
    assert started[0].poll() == -signal.SIGTERM


def test_a_sweep_ignores_a_hang_up_if_the_command_does(tmp_path):
    command = ["sh", "-c", f"kill -HUP $$; touch {tmp_path}/survived", "{hosts}"]
    arguments = ["--hosts", "a,b", "--logs", tmp_path / "logs", "--launch", "--", *command]
    subprocess.run(["nohup", *ACCEPT, *arguments], capture_output=True, check=False, timeout=DEADLINE)
    assert (tmp_path / "survived").exists()


def test_no_sweep_outlives_the_command(tmp_path):
    command = ["sh", "-c", f"echo $$ >{tmp_path}/pid; exec sleep 600", "{hosts}"]
    with subprocess.Popen([*ACCEPT, "--hosts", "a,b", "--logs", tmp_path / "logs", "--launch", "--", *command]) as accept:  # fmt: skip
        pid = int(wait_for((tmp_path / "pid").read_text, "the sweep"))
        accept.send_signal(signal.SIGTERM)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
