"""A sidecar's scrape, the routes and the samples' verdicts are what they were.

`make golden` rewrites the files in `golden/`, so that a deliberate change shows as a diff.
"""

import json
import os
import re
from pathlib import Path

import msgspec
import pytest

from fabricwatch.config import Config
from fabricwatch.daemon.endpoints import Endpoints
from fabricwatch.review.reading import review
from fabricwatch.review.tables import as_text
from fabricwatch.simulate import Options, simulate
from support.daemon_process import Daemon
from support.fleet import nodes
from support.logs import ROOT, analyse

GOLDEN = Path(__file__).parent / "golden"
SAMPLES = sorted(
    path.name for path in (ROOT / "sample_logs").iterdir() if path.suffix != ".json" and path.name != "week"
)
LAYOUT = {"hosts": 2, "gpus": 2, "tp": 1, "watchdog": True, "timeout": 20}


def check(name, text):
    if os.environ.get("REWRITE_GOLDEN"):
        (GOLDEN / name).write_text(text)
    assert text == (GOLDEN / name).read_text(), "if the change is meant, run make golden"


def rounded(value):
    """The last digits of a float depend on the machine's maths library."""
    if isinstance(value, dict):
        return {key: rounded(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [rounded(inner) for inner in value]
    return round(value, 4) if isinstance(value, float) else value


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_samples_verdict(sample, monkeypatch):
    monkeypatch.chdir(ROOT)
    _, report = analyse(Path("sample_logs", sample))
    document = rounded(json.loads(msgspec.json.encode(report)))
    check(f"verdict-{Path(sample).stem}.json", json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def test_the_sample_weeks_review():
    config = Config(timezone="UTC")
    check("review-week.txt", as_text(review([ROOT / "sample_logs/week"], [], config), config.zone))


@pytest.mark.parametrize("scenario", ["network_congestion", "rank_missing", "link_fault"])
def test_a_sidecars_scrape(scenario):
    recording = simulate(scenario, Options(**LAYOUT))
    node = nodes.nodes_of(recording)[-1]
    end = recording.label["last_progress_at"] + 40 if scenario != "network_congestion" else recording._end - 5
    for second in range(int(node.unread[0][0]), int(end)):
        node.advance(second)
    lines = []
    for key, value in node.series().items():
        labels = ",".join(
            f'{name}="{text}"' for name, text in key if name not in ("__name__", "instance", "job")
        )
        lines.append(f"{dict(key)['__name__']}{{{labels}}} {rounded(float(value))}\n")
    check(f"scrape-{scenario}.txt", "".join(sorted(lines)))


def test_the_routes_and_the_daemons_own_series(tmp_path):
    with Daemon(tmp_path, "--logs", f"{tmp_path}/*.log") as daemon:
        daemon.wait_until(lambda: "no file matches" in daemon.blind_spots(), "a first look")
        routes = [f"GET {path} {daemon.get(path)[0]}\n" for path in sorted(Endpoints(None).routes)]
        types = re.findall(r"(?m)^# TYPE fabricwatch_.*\n", daemon.get("/metrics")[1])
        own = [s for s in daemon.samples() if s.name.startswith("fabricwatch_")]
    series = {f"{s.name}{{{','.join(sorted(s.labels))}}}\n" for s in own}
    check("daemon.txt", "".join([*routes, *sorted(types), *sorted(series)]))
