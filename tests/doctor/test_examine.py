import gzip
import json
import os
import subprocess
import sys

import pytest

from fabricwatch.checking import checked
from fabricwatch.config import Config
from fabricwatch.doctor import node, versions
from fabricwatch.doctor.examine import examine
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.node.sysfs import NicReader
from support.fake_job import NO_PID, FakeJob
from support.fake_ras import FakeRas, communicator, json_report
from support.fake_sysfs import FakeSysfs
from support.services import free_port


@pytest.fixture
def look(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "SYSTEM_LIBRARIES", ())
    monkeypatch.setattr(
        sys,
        "path",
        [path for path in sys.path if not list(versions._named([path], r"nvidia_nccl.*-(.+)\.dist-info"))],
    )

    def look(*logs, version=None, environment=None, **run):
        config = checked(Config, {"run": {"sysfs_root": tmp_path, "host": "node-a"} | run})
        return examine(config, [str(log) for log in logs], version, environment or {})

    return look


def said(checks, name, state):
    return "\n".join(check.text for check in checks if (check.name, check.state) == (name, state))


def test_each_kind_of_port_shows_what_it_has_and_lacks(tmp_path):
    sysfs = FakeSysfs(tmp_path)
    sysfs.add("roce0", "eth0")
    sysfs.statistics["eth0"] = {"rx_prio3_pause": 0}
    sysfs.add("roce1", "eth1")
    del sysfs.statistics["eth1"]
    sysfs.add("ib0", link_layer="InfiniBand", files=["counters/port_xmit_wait", "counters/link_downed"])
    sysfs.set("ib0", "counters/link_downed", 255)
    devices, checks = node.nics(NicReader(tmp_path, "a", Tables().counters, ethtool=sysfs.ethtool))
    assert [(d.device, d.link_layer) for d in devices] == [
        ("ib0", "InfiniBand"),
        ("roce0", "Ethernet"),
        ("roce1", "Ethernet"),
    ]
    assert said(checks, "pause", "ok").endswith("on roce0")
    assert said(checks, "ecn", "ok").endswith("on roce0, roce1")
    assert said(checks, "credits", "ok").endswith("on ib0")
    assert "on roce1: the netdev is not in this network namespace" in said(checks, "rdma", "blind")
    assert "saturated" in said(checks, "rdma", "blind")


def test_the_version_comes_from_the_flag_then_the_logs_then_the_disk(look, tmp_path):
    (tmp_path / "env/lib/python3.12/site-packages/nvidia_nccl_cu12-2.27.7.dist-info").mkdir(parents=True)
    (tmp_path / "libnccl.so.2.21.5").write_text("never loaded")
    (log := tmp_path / "log.gz").write_bytes(gzip.compress(b"\xef\xbb\xbfNCCL version 2.19.3+cuda12.3\r\n"))
    wheel = {"VIRTUAL_ENV": str(tmp_path / "env")}
    assert look().nccl_version is None
    assert look(environment=wheel).nccl_version == "2.27.7"
    both = look(environment=wheel | {"LD_LIBRARY_PATH": f"/absent::{tmp_path}"})
    assert both.nccl_version == "2.21.5"
    assert "also found 2.27.7" in said(both.checks, "nccl", "note")
    assert look(log, environment=wheel).nccl_version == "2.19.3"
    assert look(log, version="v2.30.7-1").nccl_version == look(version="23007").nccl_version == "2.30.7"


@pytest.mark.parametrize("version", ["", "new", "2", "1.3", "2.27; x"])
def test_a_wrong_version_is_a_usage_error(look, version):
    with pytest.raises(FabricwatchError, match="--nccl-version"):
        look(version=version)


def test_logs_show_their_signals_and_whether_their_processes_are_in_view(look, tmp_path):
    FakeJob(tmp_path / "live", pids=[os.getpid(), NO_PID]).begin().step()
    FakeJob(tmp_path / "gone").begin()
    checks = look(logs=(f"{tmp_path}/live/*.log",)).checks
    assert said(checks, "logs", "ok") == "the start of 2 files: set-up lines, COLL lines, step lines"
    assert said(checks, "logs", "blind").startswith("no Inspector records")
    assert "1 of the logs' 2 processes" in said(checks, "pid_namespace", "ok")
    assert said(checks, "net_namespace", "ok")
    assert said(look(tmp_path / "gone").checks, "pid_namespace", "blind")
    for path in (tmp_path / "live").iterdir():
        os.utime(path, (1e9, 1e9))
    assert said(look(tmp_path / "live").checks, "pid_namespace", "blind"), "the pid was taken over"


def test_logs_that_cannot_be_read_are_blind_spots(look, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "cut.gz").write_bytes(gzip.compress(b"text\n" * 100)[:-9])
    blind = said(look(tmp_path / "absent", tmp_path / "pipe", tmp_path / "cut.gz").checks, "logs", "blind")
    assert all(part in blind for part in ("No such file", "not a regular file", "cut short"))


def test_ras_is_asked_only_when_given(look):
    with FakeRas(json_report(communicator([5, 5]))) as server:
        assert node._listens(int(server.address.rpartition(":")[2]), node.Path("/proc"))
        look(environment={"NCCL_RAS_ADDR": server.address})
        assert server.commands == []
        assert "1 communicator" in said(look(ras=server.address).checks, "ras", "ok")
    assert "nothing listens" in said(look(ras=f"127.0.0.1:{free_port()}").checks, "ras", "blind")


def test_a_missing_extra_is_blind_only_if_it_is_configured(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    assert "pip install 'fabricwatch[sonic]'" in said(node.extras({"sonic"}), "extras", "blind")
    assert not said(node.extras(set()), "extras", "blind")


def test_the_command_exits_0_and_prints_no_secret_and_no_control(tmp_path):
    variables = {
        "TORCH_HUB_TOKEN": "s3cret",
        "TORCH_URL": "https://me:s3cret@a/?k=s3cret",
        "NCCL_X": "[red]\x1b[2J\udcff",
    }
    command = [sys.executable, "-m", "fabricwatch", "doctor", tmp_path / "absent", "--sysfs-root", tmp_path]
    text, document = (
        subprocess.run(
            [*command, *flags], env=os.environ | variables, capture_output=True, text=True, check=True
        ).stdout
        for flags in ([], ["--json"])
    )
    assert "NCCL_X=[red]\\x1b[2J" in text
    assert "s3cret" not in text + document
    assert list(json.loads(document)) == [
        "schema",
        "host",
        "nccl_version",
        "devices",
        "checks",
        "environment",
        "settings",
    ]
