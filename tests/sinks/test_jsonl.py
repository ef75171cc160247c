import json
import os
from collections import Counter

import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Step
from fabricwatch.sinks import jsonl
from support.logs import coll, read
from support.services import wait_for


def steps(*numbers):
    return [Step(1.0, "gpu-1", "train.log", number, "megatron", number) for number in numbers]


def start(path):
    lost = Counter()
    return jsonl.EventFile(path, lambda reason, count: lost.update({reason: count})), lost


def test_events_follow_a_torn_line_on_a_line_of_their_own_and_survive_rotation(tmp_path):
    (path := tmp_path / "events").write_text('{"kind":"st')
    file, lost = start(path)
    file.write(steps(1, 2))
    file.write([])
    wait_for(lambda: path.read_text().count("\n") == 3, "the first batch")
    old = path.rename(tmp_path / "events.1")
    file.write(steps(3))
    file.close(60)
    lines = old.read_text().splitlines()[1:] + path.read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3]
    assert not lost


def test_a_path_that_cannot_be_written_is_refused_at_once(tmp_path):
    with pytest.raises(FabricwatchError, match="No such file"):
        start(tmp_path / "absent/events")


def test_every_event_that_a_full_disk_costs_is_counted(tmp_path):
    (path := tmp_path / "events").symlink_to("/dev/full")
    file, lost = start(path)
    file.write(steps(1, 2, 3))
    file.close(60)
    assert lost == {"events_dropped": 3}
    assert "No space left" in file.trouble


def test_a_blocked_file_takes_bounded_memory_and_blocks_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_QUEUED", 1)
    file, lost = start(path := tmp_path / "events")
    path.unlink()
    os.mkfifo(path)
    for number in range(100):
        file.write(steps(number, number))
    assert lost == {"events_dropped": 198}
    assert "does not keep up" in file.trouble
    file.close(0.01)
    assert path.read_text().count("\n") == 2


def test_a_replay_is_told_whose_calls_were_lost(tmp_path, monkeypatch):
    file, lost = start(path := tmp_path / "events")
    with monkeypatch.context() as full:
        full.setattr(jsonl, "MAX_QUEUED", 0)
        file.write(read(coll()))
    file.write(steps(1))
    file.close(60)
    written = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(event["kind"], event["source"]) for event in written] == [
        ("loss", "job.log"),
        ("step", "train.log"),
    ]
    assert lost == {"events_dropped": 1}
    assert "has a gap" in file.trouble
