"""Tests and benchmarks share only the support package. pyproject.toml has the rule within the product."""

import re

import pytest

from support.logs import ROOT


def imported_packages(path):
    return re.findall(r"(?m)^ *(?:from|import) (\w+)", path.read_text())


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("tests", {"benchmarks"}),
        ("benchmarks", {"tests"}),
        ("support", {"tests", "benchmarks"}),
        ("fabricwatch", {"tests", "benchmarks", "support"}),
    ],
)
def test_imports_keep_to_the_layout(folder, forbidden):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    assert [str(path) for path in paths if forbidden.intersection(imported_packages(path))] == []
