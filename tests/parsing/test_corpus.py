"""Real logs, where they are at hand."""

import csv

import pytest

from fabricwatch import events as e
from tests.logs import ROOT, parser

CORPUS = ROOT.parent / "shared/corpus/jobs"
pytestmark = pytest.mark.skipif(not CORPUS.is_dir(), reason="needs ../shared/corpus")


def events_of(name):
    return parser().feed((CORPUS / name).read_bytes(), final=True)


def test_no_torn_log_has_a_host_too_many():
    with (CORPUS / "expected.tsv").open() as file:
        torn = [row for row in csv.DictReader(file, delimiter="\t") if row["hosts_raw"] != row["hosts"]]
    found = {row["file"]: len({event.host for event in events_of(row["file"])} - {None}) for row in torn}
    assert found == {row["file"]: int(row["hosts"]) for row in torn}


def test_a_threads_traceback_under_srun_has_its_rank():
    faults = [event for event in events_of("failures/watchdog-rank7-oom.log") if isinstance(event, e.Fault)]
    assert (faults[0].details["type"], faults[0].rank) == ("OutOfMemoryError", 7)
