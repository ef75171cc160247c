"""The systemd unit and the Dockerfile."""

import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest

from support.daemon_process import Daemon
from support.services import DEADLINE, program

ROOT = Path(__file__).parents[2]
UNIT = ROOT / "deploy/systemd/fabricwatch.service"
SETTINGS = dict(re.findall(r"^(\w+)=(.*)$", UNIT.read_text(), re.MULTILINE))


def analyze(*arguments):
    done = subprocess.run(
        [program("systemd-analyze"), *arguments, UNIT], capture_output=True, text=True, timeout=DEADLINE
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.real_service
def test_systemd_accepts_every_line_of_the_unit_and_finds_it_confined():
    status, said = analyze("verify")
    assert status == 0, said
    assert UNIT.name not in said  # an unknown setting is only a warning
    status, said = analyze("security", "--offline=true", "--threshold=30")
    assert status == 0, said


def test_the_unit_hides_nothing_that_the_daemon_reads():
    assert not SETTINGS.keys() & {
        "PrivateNetwork",
        "PrivateUsers",
        "PrivateTmp",
        "DynamicUser",
        "ProtectProc",
        "ProcSubset",
        "PrivateDevices",
        "ProtectKernelLogs",
        "ProtectClock",
    }
    assert SETTINGS["ProtectHome"] == "read-only"
    assert (SETTINGS["DeviceAllow"], "CAP_SYSLOG" in SETTINGS["AmbientCapabilities"]) == ("/dev/kmsg r", True)
    assert "AF_INET" in SETTINGS["RestrictAddressFamilies"].split()


def test_the_units_command_serves(tmp_path):
    (settings := tmp_path / "etc/fabricwatch/fabricwatch.toml").parent.mkdir(parents=True)
    settings.write_text(f'run = {{ listen = "127.0.0.1:0", sysfs_root = "{tmp_path}" }}')
    flags = shlex.split(SETTINGS["ExecStart"].partition("fabricwatch run")[2].replace(" /", f" {tmp_path}/"))
    with Daemon(tmp_path, *flags, defaults=False) as daemon:
        assert daemon.get("/healthz")[0] == 200
        daemon.wait_until(
            lambda: f"cannot read the kernel log {tmp_path}/dev/kmsg" in daemon.blind_spots(), "it"
        )
        assert daemon.stop() == 0
    assert any((tmp_path / "var/lib" / SETTINGS["StateDirectory"]).iterdir())


def test_the_image_gets_all_that_the_wheel_needs_and_is_not_root():
    dockerfile, project = (
        (ROOT / "deploy/Dockerfile").read_text(),
        tomllib.loads((ROOT / "pyproject.toml").read_text()),
    )
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", project["project"]["readme"], *wheel["packages"], *wheel["force-include"]}
    copied = {
        name for line in re.findall(r"^COPY ([^-].*) \S+$", dockerfile, re.MULTILINE) for name in line.split()
    }
    assert copied == needed == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert re.search(r"^USER [1-9]\d*:", dockerfile, re.MULTILINE)
