"""Logs whose order or clock is not what it seems: the newest line first, and the end of daylight saving."""

import gzip
import json
from datetime import UTC, datetime
from random import Random
from zoneinfo import ZoneInfo

import pytest

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.parsing.lines.order import is_newest_first
from fabricwatch.parsing.lines.stamps import Calendar
from support.logs import ROOT, T, analyse, coll, command, info, verdict

LOG = ROOT / "sample_logs/hang.log"
REVERSED = "\n".join(reversed(LOG.read_text().splitlines()))


@pytest.mark.parametrize(
    "save",
    [str.encode, lambda text: gzip.compress(f"{text}\n".replace("\n", "\r\n").encode("utf-16"))],
    ids=["plain", "packed"],
)
def test_a_reversed_log_gives_the_same_verdict_and_cites_its_own_lines(save, tmp_path):
    (tmp_path / "job.log").write_bytes(save(REVERSED))
    (events, report), (expected_events, expected) = analyse(tmp_path), analyse(LOG)
    assert verdict(report) == verdict(expected) != []
    assert [(type(event), event.time) for event in events] == [(type(x), x.time) for x in expected_events]
    evidence = report.incidents[0].evidence
    assert [item.text for item in evidence] == [item.text for item in expected.incidents[0].evidence]
    assert all(item.text in REVERSED.split("\n")[item.line - 1] for item in evidence)


def test_a_reversed_log_is_read_from_a_pipe():
    (incident,) = json.loads(command("diagnose", "--json", data=REVERSED.encode()).stdout)["incidents"]
    assert incident["culprit"]["ranks"] == analyse(LOG)[1].incidents[0].culprit.ranks


def stamped(seconds, text="loading", zone=UTC):
    return f"[{datetime.fromtimestamp(seconds, zone):%Y-%m-%d %H:%M:%S.%f}] {text}"


TRACEBACK = ["Traceback (most recent call last):", '  File "a.py", line 1', "ValueError: no"]
FORWARD = {
    "stamps": [stamped(T + n) for n in range(20)],
    "steps": [f"step {n} | loss 2 | eta 00:00:{59 - n}" for n in range(20)],
    "skewed hosts": [stamped(T + n + 40 * host) for n in range(200) for host in (0, 1, 2)],
    "a crash": TRACEBACK,
    "a few seconds": [stamped(T + n / 10) for n in range(30)],
    "a last line in another zone": [*(stamped(T + n) for n in range(40)), stamped(T - 8 * 3600)],
    "start-up": [
        info(text, pid=pid) for pid in (7, 8) for text in ("NET/IB : Using [0]mlx5_0", "c - Init COMPLETE")
    ],
}
NOT_REVERSED = FORWARD | {
    "files joined newest first": [stamped(T - 99 * file + n) for file in range(15) for n in range(3)],
    "a few ranks' last words": [stamped(T - n) for n in range(5)],
    "interleaved tracebacks": [*TRACEBACK[:2], TRACEBACK[0], TRACEBACK[2], *TRACEBACK[1:]],
    "shuffled": Random(1).sample(FORWARD["stamps"], 20),
    "a restart from a checkpoint": [f"step {n}" for n in (500, 501, 502, 400, 401)],
}


@pytest.mark.parametrize("name", NOT_REVERSED)
def test_disorder_is_not_taken_for_reversal(name):
    assert not is_newest_first("\n".join(NOT_REVERSED[name]), Calendar(UTC, T))


@pytest.mark.parametrize("name", FORWARD)
def test_reversal_shows_in_each_kind_of_evidence(name):
    assert is_newest_first("\n".join(reversed(FORWARD[name])), Calendar(UTC, T))


ZONE = ZoneInfo("America/New_York")
CHANGE = datetime(2025, 11, 2, 6, tzinfo=UTC).timestamp()  # 02:00 becomes 01:00
LINES = {
    "steps": lambda time, n: stamped(time, f"step {n} | loss 2.5", ZONE),
    "calls": lambda time, n: stamped(time, coll(), ZONE),
    "glog": lambda time, n: (
        f"I{datetime.fromtimestamp(time, ZONE):%m%d %H:%M:%S}.000000 1 a.py:1] step {n} | loss 2"
    ),
}


@pytest.mark.parametrize("kind", LINES)
@pytest.mark.parametrize("start", [-5400, -1800, 1800], ids=["before", "first pass", "second pass"])
def test_the_end_of_daylight_saving_is_no_stall(kind, start, tmp_path):
    times = [CHANGE + seconds for seconds in range(start, 5400, 20)]
    (tmp_path / "job.log").write_text("".join(LINES[kind](time, n) + "\n" for n, time in enumerate(times, 1)))
    (tmp_path / "dated.txt").write_text(stamped(times[0]))
    analysis, events = Analysis(Config(timezone=ZONE.key)), []
    analysis.read([tmp_path], events.extend)
    report = analysis.report()
    assert (report.incidents, report.alerts) == ([], [])
    found = [event.time for event in events if isinstance(event, (e.Step, e.Collective))]
    # A log that begins within the first pass cannot be told from one that begins within the second.
    certain = times.index(CHANGE) if start == -1800 else 0
    assert found[certain:] == times[certain:]
