import math
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from prometheus_client import PROCESS_COLLECTOR
from prometheus_client.parser import text_string_to_metric_families

from fabricwatch.metrics.exposition import MAX_LABEL, Exposition
from fabricwatch.metrics.families import FAMILIES
from support.services import program

PARTS = {"summary": ["_sum", "_count"], "histogram": ["_bucket", "_count"]}


def every_family():
    out = Exposition()
    for family, (kind, *_) in FAMILIES.items():
        for part in PARTS.get(kind, [""]):
            out.add(family, 1, {"port": "x", "host": None, "le": "+Inf" * (part == "_bucket")}, part)
    out.include(PROCESS_COLLECTOR.collect())
    return out


@settings(deadline=None, max_examples=30, derandomize=True)
@given(st.text(st.characters(), max_size=20), st.floats() | st.integers(0, 2**64) | st.booleans())
@example('a"b\\n\n%s{}\udcff', math.inf)
def test_any_label_and_value_can_be_written_and_read_back(label, value):
    out = Exposition()
    out.add("link_up", value, {"port": label})
    ((sample,),) = (family.samples for family in text_string_to_metric_families(out.text().decode()))
    assert sample.labels.get("port", "") == label.encode(errors="replace").decode()
    assert float(sample.value) == pytest.approx(float(value), nan_ok=True)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"host": "a", "port": "1"}, {"port": "1", "queue": None, "device": "", "host": "a"}),
        ({"host": "a" * MAX_LABEL + "b"}, {"host": "a" * MAX_LABEL + "c"}),
        ({"host": "\udcfe"}, {"host": "\udcff"}),
    ],
)
def test_of_series_that_would_be_written_alike_the_first_wins(first, second):
    out = Exposition()
    out.add("link_up", 1, first)
    out.add("link_up", 0, second)
    assert len(out) == 1
    assert out.text().endswith(b"} 1.0\n")


@pytest.mark.real_service
def test_promtool_accepts_every_family():
    command = [program("promtool"), "check", "metrics"]
    checked = subprocess.run(command, input=every_family().text(), capture_output=True, check=False)
    assert (checked.returncode, checked.stderr) == (0, b"")
