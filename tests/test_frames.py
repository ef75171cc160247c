import json
import subprocess
import sys
from pathlib import Path

import pytest

from fabricwatch import FabricwatchError, load_events

SAMPLE = Path(__file__).parents[1] / "sample_logs" / "network_congestion"


def test_the_frame_holds_what_parse_prints_and_its_recording_loads_too(tmp_path):
    printed = subprocess.run(
        [sys.executable, "-m", "fabricwatch", "parse", SAMPLE], capture_output=True
    ).stdout
    events, frame = [json.loads(line) for line in printed.splitlines()], load_events(SAMPLE)
    durations = [event["duration"] for event in events if event["kind"] == "timing"]
    assert list(frame.columns[:5]) == ["kind", "time", "host", "source", "line"]
    assert list(frame.kind) == [event["kind"] for event in events]
    assert list(frame[frame.kind == "timing"].duration) == durations
    (tmp_path / "events.jsonl").write_bytes(printed)
    assert sorted(load_events(str(tmp_path / "events.jsonl")).query("kind == 'timing'").duration) == sorted(
        durations
    )


def test_a_large_counter_stays_exact_beside_a_missing_one(tmp_path):
    common = {"time": 1.0, "host": "n1", "source": "s", "line": 1}
    events = [
        {"kind": "counter", **common, "name": "rx_bytes", "value": 2**60 + 1},
        {"kind": "step", **common, "trainer": "t"},
    ]
    (tmp_path / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    values = load_events(tmp_path).value
    assert (values[0], list(values.isna())) == (2**60 + 1, [False, True])


def test_empty_input_is_an_empty_frame_and_a_missing_file_an_error(tmp_path):
    (tmp_path / "empty.log").touch()
    assert load_events(tmp_path / "empty.log").shape == (0, 5)
    with pytest.raises(FabricwatchError, match="absent"):
        load_events(tmp_path / "absent")
