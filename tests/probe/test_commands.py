"""The commands as a user runs them."""

import os
import subprocess
import sys
import time

import pytest

from support.daemon_process import Daemon
from tests.probe import playing as p
from tests.probe.model import FAULTY, Model


def fabricwatch(*arguments, **variables):
    command = [sys.executable, "-m", "fabricwatch", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_one_eval_builds_and_loads_it_and_later_ones_need_no_compiler(build, tmp_path):
    cache = str(tmp_path / "it's a $(cache)")
    exports = fabricwatch("probe", "env", XDG_CACHE_HOME=cache, FABRICWATCH_PROBE_DIR=str(tmp_path)).stdout
    script = f'eval "$1"; echo "0 0 {p.INIT} 1 0 0 1 1 2 0 a b\n" | "$0" "$NCCL_PROFILER_PLUGIN" here'
    assert subprocess.check_output(["sh", "-ec", script, build.player, exports], text=True) == "1 95\n"
    assert len(list(tmp_path.glob("fabricwatch-here.*.probe"))) == 1
    (library,) = (tmp_path / cache / "fabricwatch").iterdir()
    assert fabricwatch("probe", "path", XDG_CACHE_HOME=cache, PATH="", CC="").stdout == f"{library}\n"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PATH": "", "CC": ""}, "needs a C compiler: install gcc or clang, or set CC"),
        ({"CC": "false"}, "false could not build the probe"),
        ({"XDG_CACHE_HOME": os.devnull}, "set XDG_CACHE_HOME to another folder"),
    ],
)
def test_a_failed_build_says_why_and_sets_nothing(tmp_path, variables, message):
    result = fabricwatch("probe", "env", **{"XDG_CACHE_HOME": str(tmp_path)} | variables)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert not list(tmp_path.rglob("*.so"))


def test_the_sidecar_names_a_stuck_gpu_and_counts_no_call_twice_after_a_restart(build, tmp_path):
    with p.Run(build, tmp_path, Model("gpu_stuck", start=time.time() - 15).ranks) as run:
        run.until(run.last + 1)
        (tmp_path / "probe/cut.probe").write_bytes(b"\x89FWPROBE")
        daemon = Daemon(tmp_path, "--probe", tmp_path / "probe", config="[stall]\nfloor = 1")
        for _ in range(2):
            with daemon:
                (incident,) = daemon.wait_until(lambda: daemon.status()["incidents"], "the verdict")
                daemon.wait_until(
                    lambda: "cut.probe: a probe file that is cut" in daemon.blind_spots(), "a poll"
                )
                daemon.let_pass(0.5)
                assert (incident["reason"], incident["culprit"]["ranks"]) == ("gpu_stuck", [FAULTY])
                assert daemon.metric("events_total", kind="timing") == 4 * 20 * 2
                assert daemon.metric("source_up", source="probe") == 1
                assert daemon.stop() == 0
