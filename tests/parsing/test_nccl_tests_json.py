import json

import msgspec
import pytest

from fabricwatch import events as e
from fabricwatch.baseline.record import record
from fabricwatch.parsing.job.nccl_tests_json import DAMAGED, parse_sweep
from support.sweeps import compared, document, measured, table, times


@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": 2}])
def test_json_is_the_same_sweep_as_its_table(tmp_path, layout):
    comparison = compared(tmp_path, table(times()), document(times(), **layout))
    assert (comparison.verdict, comparison.results[0].hosts) == ("pass", ["a", "b"])
    assert comparison.results[0].ratio == pytest.approx(1, abs=0.001)


def test_the_environment_reaches_no_event_and_no_archive(tmp_path):
    text = document(times())
    stored = record(measured(tmp_path / "in", text), 0.15, 0)
    assert "hunter2" in text
    assert b"hunter2" not in msgspec.json.encode([stored, parse_sweep(text, "s", 1)])


def test_a_file_cut_short_is_incomplete_and_is_not_quoted(tmp_path):
    comparison = compared(tmp_path, table(times()), document(times())[:600] + '"')
    assert comparison.verdict == "incomplete"
    assert DAMAGED in comparison.notes[0]
    assert b"hunter2" not in msgspec.json.encode(comparison)


def test_missing_halves_nan_and_the_old_spelling_are_read():
    whole = json.loads(document({8: 1e-5, 16: 1e-5}).replace("bandwidth", "bandwidith"))
    whole["results"][0]["out_of_place"] = None
    whole["results"][1] |= {
        "out_of_place": {"time": "nan", "nwrong": None},
        "in_place": {"cpu_time": 7, "nwrong": 2},
    }
    *_, first, second, end = parse_sweep(json.dumps(whole), "s", 1)
    assert (first.duration, first.in_place_duration) == (pytest.approx(1e-5), None)
    assert (second.duration, second.in_place_duration, second.wrong) == (None, 7e-6, 2)
    assert isinstance(end, e.JobEnd)


def test_a_ras_report_is_left_to_its_own_parser():
    assert parse_sweep('{"nccl_version":"2.28.9","communicators":[]}', "s", 1) is None
