import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabricwatch.errors import FabricwatchError
from fabricwatch.hostlists import expand, fold


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (["gpu001", "gpu002", "gpu003", "gpu007", "login1"], "gpu[001-003,007],login1"),
        (["r1n01", "r1n02", "r2n01", "r2n02"], "r1n[01-02],r2n[01-02]"),
        (["gpu1-ib", "gpu2-ib"], "gpu1-ib,gpu2-ib"),
        (["n9", "n10"], "n[9-10]"),
    ],
)
def test_a_list_is_written_and_read_as_slurm_does(names, text):
    assert (fold(reversed(names)), expand(text)) == (text, names)


@given(st.sets(st.from_regex(r"[ab]\d{0,2}(-?c\d{0,3})?", fullmatch=True).filter(str.isascii), min_size=1))
def test_folding_loses_and_adds_no_name(names):
    assert sorted(expand(fold(names))) == sorted(names)


@pytest.mark.parametrize(
    "name",
    ["ALL", "all", "-x", "a b", "a,b", "n[1-9]", "$(id)", "a;b", "a\n", "a=b", "10.0.0.7", "fe80::1", ""],
)
def test_what_a_command_would_misread_is_left_out(name):
    assert fold([name, "good"]) == "good"


@pytest.mark.parametrize("text", ["", "None assigned", "a[1-3]!a2", "@all", "a*", "a[3-1]", "a[1", "a[1-]"])
def test_anything_else_is_no_host_list(text):
    with pytest.raises(FabricwatchError, match="not a host list"):
        expand(text)


@pytest.mark.parametrize("text", ["a[1-999999999]", "a[1-1000]b[1-1000]"])
def test_a_huge_list_is_refused_before_it_is_made(text):
    with pytest.raises(FabricwatchError, match="limit"):
        expand(text)
