"""A sidecar's summary, before it reaches any store."""

from pathlib import Path

import pytest

from fabricwatch.simulate import Options, simulate
from support.daemon_process import Daemon
from support.fleet import nodes

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("scenario", "steps"), [("healthy_busy_fabric", 40), ("rank_missing", 16)])
def test_eight_gpus_and_eight_nics_take_at_most_a_thousand_series(tmp_path, scenario, steps):
    """On the node that also has the console, with the timeouts of every other rank."""
    layout = {"hosts": 6, "gpus": 8, "tp": 4, "pp": 2, "steps": steps, "nics": False, "switches": False}
    job = simulate(scenario, Options(watchdog=True, timeout=5, **layout))
    host, lines = nodes.by_host(job).popitem()
    texts = {}
    for _, path, text in sorted(
        [*lines, *nodes.every_counter(host, range(int(lines[0][0]), int(lines[-1][0]), 5))]
    ):
        texts.setdefault(tmp_path / "logs" / path.replace("/", "-"), []).append(f"{text}\n")
    (tmp_path / "logs").mkdir()
    with Daemon(tmp_path, "--logs", f"{tmp_path}/logs/*") as sidecar:
        sidecar.wait_until(lambda: "no file matches" in sidecar.blind_spots(), "a first look")
        for path, own in texts.items():
            path.write_text("".join(own))
        total = sum(text.count("\n") for own in texts.values() for text in own)
        sidecar.wait_until(lambda: sidecar.metric("lines_total") >= total, "every line")
        sidecar.let_pass(1)
        names = [sample.name.removeprefix("fabricwatch_") for sample in sidecar.samples()]
        assert sidecar.metric("job_blind", signal="summary") is None
    assert (names.count("rank_pid"), names.count("pause_frames_total")) == (8, 8 * 18)
    assert len(names) <= 1000
