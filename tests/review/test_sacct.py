"""Slurm's accounting, as sacct prints it and as people save it."""

import csv
import io
from datetime import UTC
from zoneinfo import ZoneInfo

import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.review.sacct import is_export, read_export
from fabricwatch.text import decode
from support.scenes import T0
from tests.review.trees import HEADER, row

ROWS = [
    HEADER,
    row("41_3", "CANCELLED by 7", 0, 60, "gpu[08-10],r[1-2]n1"),
    row(42, "NODE_FAIL", 0, 9, failed="n2"),
]


def records(*lines, zone=UTC):
    return read_export("\n".join(lines), "sacct.txt", zone).records


def saved(delimiter, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows(line.split("|") for line in ROWS)
    return text.getvalue()


def test_a_row_gives_its_hosts_gpus_and_times():
    first, second = records(*ROWS)
    assert (first.ids, first.state, first.user, first.gpus) == (("41_3",), "CANCELLED", "vision", 2)
    assert first.hosts == ["gpu08", "gpu09", "gpu10", "r1n1", "r2n1"]
    assert (first.eligible, first.start, first.end, second.failed_host) == (T0 - 30, T0, T0 + 60, "n2")
    assert records(*ROWS, zone=ZoneInfo("Asia/Tokyo"))[0].start == T0 - 9 * 3600


@pytest.mark.parametrize(
    "data",
    [
        "".join(f"{line}|\n" for line in ROWS).encode(),
        "\r\n".join(["", *ROWS, "", HEADER]).encode("utf-16"),
        saved(",").replace("JobID", "sep=,\nJob ID").encode("utf-8-sig"),
        saved(";", quoting=csv.QUOTE_ALL).encode(),
        saved("\t").replace("-28T", "-28 ").encode(),
    ],
    ids=["--parsable", "Windows", "CSV", "semicolons", "tabs"],
)
def test_other_ways_of_saving_it_give_the_same(data):
    assert [record[:12] for record in records(decode(data))] == [record[:12] for record in records(*ROWS)]


def test_steps_and_jobs_that_never_ran_are_left_out():
    never = "43|x|u|CANCELLED by 0|0:0|None assigned|||Unknown|None|2026-03-02T10:00:00"
    steps = row("42.batch", "FAILED", 0, 9), row("42.0", "FAILED", 0, 9)
    assert records(HEADER, never, *steps, row("44_[1-9]", "PENDING", 0, 0)) == []


@pytest.mark.parametrize(
    ("resources", "gpus"), [("gres/gpu:a100=4,gres/gpu=4,gres/gpumem=9", 4), ("gres/gpu:a=2,gres/gpu:b=1", 3)]
)
def test_typed_gpus_are_not_counted_twice(resources, gpus):
    assert records("JobID|State|AllocTRES", f"1|COMPLETED|{resources}")[0].gpus == gpus


def test_a_job_that_still_runs_counts_for_as_long_as_it_has():
    (record,) = records("JobID|State|Start|End|Elapsed", f"1|RUNNING|{T0}|Unknown|1-02:00:05")
    assert record.end == T0 + 26 * 3600 + 5


def test_an_export_with_no_job_says_so():
    assert read_export(HEADER, "sacct.txt", UTC).skipped == ["sacct.txt: it lists no job that ran"]


def test_a_jobs_name_may_hold_the_separator_and_quotes():
    assert records(HEADER, row(1, "COMPLETED", 0, 9, name='"a|b'))[0].name == '"a|b'


def test_a_bad_row_costs_only_itself():
    export = read_export(
        "\n".join([*ROWS, "43|torn", row(44, "FAILED", 0, 9, "n[1-9]!n2")]), "sacct.txt", UTC
    )
    assert len(export.records) == 2
    assert export.skipped == ["sacct.txt:4: the row has other columns than the header (and 1 more row)"]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("JobID      JobName    State\n-----      -------    -----\n1  x  FAILED", "--parsable2"),
        (ROWS[1], "no header"),
        ("JobID|State|Start\n1|FAILED|Ystday 14:03", "SLURM_TIME_FORMAT"),
        ("JobID|State|NodeList\n1|FAILED|n[1-999999999]", "limit"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(text, why):
    with pytest.raises(FabricwatchError, match=why):
        records(text)


@pytest.mark.parametrize(
    ("above", "is_found"),
    [("", True), ("sep=|\r\n", True), ("[ann@login ~]$ sacct -a -P\n", True), ("Training is over\n", False)],
)
def test_an_export_is_found_below_a_separators_name_or_its_command(above, is_found):
    assert is_export(above + "\n".join(ROWS)) == is_found
