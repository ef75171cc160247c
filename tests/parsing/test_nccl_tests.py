import pytest

from fabricwatch import events as e
from support.logs import info, only, read

SIZES = "   134217728      33554432     float"
FIRST, SECOND = "  3000.00   44.74   80.00       0", "  2990.00   44.89   81.00       2"
EXTRA = "  1.0  2.0  3.0  4.0"


def results(row):
    return row.bytes, row.duration, row.bus_bandwidth, row.in_place_duration, row.in_place_bus_bandwidth


WHOLE = (134217728, 0.003, 80e9, 0.00299, 81e9)


@pytest.mark.parametrize(
    "columns", ["", "     sum", "       0", "     sum       3", "     sum      -1", "    none      -1"]
)
def test_leading_columns(columns):
    row = only(SIZES + columns + FIRST + SECOND)
    assert (results(row), row.wrong) == (WHOLE, 2)


@pytest.mark.parametrize(
    "lines",
    [
        [SIZES + "  sum  3.0e+03  44.74  80.00  2e-07  2990  44.89  81.00  N/A"],
        [SIZES + "  sum  -1" + FIRST + SECOND + "  2026-03-02 14:07:11"],
        ["# size count" + " time algbw busbw #wrong i_min i_max i_p99 i_cv%" * 2, SIZES + "  sum  -1" + FIRST + EXTRA + SECOND + EXTRA],
        ["[1,0]<stdout>:" + SIZES + "  sum  -1" + FIRST + SECOND],
        [SIZES + "  sum  -1" + info("Launch mode Parallel"), info("Connected"), FIRST + info("x"), SECOND],
        [SIZES + "  none   0" + info("x"), FIRST + SECOND],
    ],
)  # fmt: skip
def test_layouts_and_split_rows(lines):
    assert results(only(*lines)) == WHOLE


def test_a_table_with_one_half():
    row = only("# size count type redop root time algbw busbw #wrong", SIZES + "  sum  -1" + FIRST)
    assert results(row) == (*WHOLE[:3], None, None)


def test_a_row_that_was_cut_short_has_no_results():
    assert results(only(SIZES + "  sum  -1")) == (134217728, None, None, None, None)


def test_the_heading_names_the_operation_and_the_ranks():
    start, first, second, row, end = read(
        "# Collective test starting: all_reduce_perf",
        "#  Rank  0 Group  0 Pid   4120 on    gpu-a01 device  0 [0000:1b:00] NVIDIA H100",
        "#   Rank  1 Pid   3977 on gpu-a02.example.org device  0 [0x1b] NVIDIA H100",
        SIZES + "  sum  -1" + FIRST + SECOND,
        "# Avg bus bandwidth    : 44.814",
    )
    assert [(s.host, s.pid, s.value) for s in (first, second)] == [
        ("gpu-a01", 4120, "0"),
        ("gpu-a02", 3977, "1"),
    ]
    assert start.op == "AllReduce"
    assert (row.op, row.nranks, type(end), end.outcome) == ("AllReduce", 2, e.JobEnd, "completed")


@pytest.mark.parametrize(
    ("column", "wrong"), [("999999", 999_999), ("1e+06", 10**6), ("3.35544e+07", 33_554_400), ("4e-07", None), ("0e+00", None)]
)  # fmt: skip
def test_a_million_wrong_values_are_counted_and_an_old_error_column_is_not(column, wrong):
    assert only(f"{SIZES}  sum  -1  3000  44.74  80.00  {column}  2990  44.89  81.00  N/A").wrong == wrong
