import json
import subprocess
import sys
from pathlib import Path

import pytest

from fabricwatch.node_check import Finding, Health, check
from fabricwatch.top.client import Reading
from fabricwatch.top.figures import read_figures
from fabricwatch.verdict import Incident, Report, Suspects
from support.daemon_process import Daemon
from support.fake_sysfs import FakeSysfs
from support.logs import tables
from support.services import free_port

DEPLOY = Path(__file__).parents[1] / "deploy/node-check"
NIC = 'link_up{host="node-a",device="mlx5_0",port="1"} 1'


def checked(*incidents, series=(NIC,), now=1000):
    own = ['build_info{version="1",host="node-a"} 1', "last_evaluation_timestamp_seconds 1000"]
    figures = read_figures("".join(f"fabricwatch_{line}\n" for line in (*own, *series)))
    return check(Reading(Report(incidents=list(incidents)), figures, 0), tables().signature, now)


def incident(cause, host="node-a", confidence="proved", **more):
    return Incident(cause, confidence, "", "", [], Suspects(hosts=[host], devices=["mlx5_0"]), **more)


def node_check(*words):
    command = [sys.executable, "-m", "fabricwatch", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout


def test_a_proved_fault_of_this_node_fails_even_while_a_source_is_down():
    found = checked(incident("pfc_storm"), series=['source_up{source="logs"} 0'])
    assert str(found) == "FAULT: pfc_storm on mlx5_0"


@pytest.mark.parametrize(
    "other",
    [
        incident("link_fault", host="node-b"),
        incident("link_fault", confidence="likely"),
        incident("pfc_storm", resolved_at=900.0),
        incident("rank_crashed", action="fix"),
        incident("rank_missing"),
        incident("compute_straggler"),
    ],
    ids=lambda found: found.cause,
)
def test_no_other_incident_fails_it(other):
    assert checked(other).health == Health.OK


@pytest.mark.parametrize(
    ("series", "now", "health"),
    [
        ([], 1000, Health.UNKNOWN),
        ([NIC.replace("node-a", "node-b")], 1000, Health.UNKNOWN),
        ([NIC], 1100, Health.UNKNOWN),
        ([NIC, 'source_up{source="sysfs"} 0'], 1000, Health.UNKNOWN),
        ([NIC, 'source_up{source="gnmi",target="leaf1"} 0', 'source_up{source="sysfs"} 1'], 1000, Health.OK),
        ([NIC, 'kernel_fault_timestamp_seconds{host="node-a",signature="gpu_xid"} 9'], 1000, Health.UNKNOWN),
    ],
)
def test_it_is_unknown_when_blind_stuck_or_in_doubt(series, now, health):
    assert checked(series=series, now=now).health == health


def test_the_line_is_safe_inside_the_quotes_that_nhc_evaluates():
    assert str(Finding(Health.FAULT, "a'; $(id) `b`\n\"")) == "FAULT: a_ _(id) _b___"


def test_a_sidecar_that_is_not_there_is_unknown():
    status, line = node_check("node-check", f"127.0.0.1:{free_port()}")
    assert (status, line.partition(": ")[0], line.count("\n")) == (3, "UNKNOWN", 1)


def test_a_port_that_goes_down_under_a_real_sidecar_fails_the_plugins_command(tmp_path):
    (rule,) = json.loads((DEPLOY / "node-problem-detector.json").read_text())["rules"]
    sysfs = FakeSysfs(tmp_path / "daemon/sys")
    sysfs.add("mlx5_0")
    sysfs.set("mlx5_0", "counters/port_rcv_packets", 10**9)
    with Daemon(tmp_path, config="run.counter_interval = 0.1") as daemon:
        daemon.wait_until(lambda: daemon.metric("link_up"), "the port")
        assert node_check(*rule["args"], daemon.url) == (0, "OK: no proved fault, with 1 NIC port in view\n")
        sysfs.set("mlx5_0", "state", "1: DOWN")
        daemon.wait_until(lambda: daemon.firing("LinkDown"), "the alert")
        assert node_check(*rule["args"], daemon.url) == (1, "FAULT: port_down on mlx5_0\n")


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo 'FAULT: port_down on mlx5_0'; exit 1", "die 1 fabricwatch: port_down on mlx5_0\n1\n"),
        ("echo OK: fine", "0\n"),
        ("echo UNKNOWN: blind; exit 3", "log fabricwatch: UNKNOWN: blind\n0\n"),
        ("echo Traceback; echo ImportError >&2; exit 1", "log fabricwatch: ImportError\n0\n"),
    ],
)
def test_nhc_drains_only_for_a_fault(tmp_path, script, said):
    (command := tmp_path / "fabricwatch").write_text(f"#!/bin/sh\n{script}\n")
    command.chmod(0o755)
    nhc = 'die() { echo die "$@"; }; log() { echo log "$@"; }; . "$0"; check_fabricwatch; echo $?'
    environment = {"FABRICWATCH_COMMAND": str(command), "PATH": "/usr/bin:/bin"}
    done = subprocess.run(
        ["bash", "-c", nhc, DEPLOY / "fabricwatch.nhc"], env=environment, capture_output=True
    )
    assert done.stdout.decode() == said
