"""Since when a port has shown each sign of trouble."""

from itertools import accumulate

import pytest

from fabricwatch.config import Config
from fabricwatch.diagnosis.evidence.ports import HINDRANCES, CountedFabric
from fabricwatch.drivers.analysis import Analysis
from support.scenes import T0, sample


def signs(tmp_path, lines):
    (tmp_path / "nics.prom").write_text("\n".join(lines) + "\n")
    analysis = Analysis(Config())
    analysis.read([tmp_path], lambda events: None)
    state = analysis.engine.state
    return [(s.kind, s.since - T0) for s in CountedFabric(state.ports, state.topology).signs(*HINDRANCES)]


def counted(metric, increases):
    return [sample(metric, total, 5 * at) for at, total in enumerate(accumulate(increases))]


@pytest.mark.parametrize(
    ("thousands", "since"),
    [
        ([0, 0, 20, 20, 20, 25, 15, 20], 10),
        ([0, 20, 20, 20, 20, 90, 90, 90], 25),  # new trouble on top of the old
        ([0, 20, 20, 20, 90, 20, 20, 20], 5),
        ([0, 20, 20, 1, 1, 1, 20, 20], 30),
    ],
)
def test_marks_date_from_when_they_began_or_jumped(tmp_path, thousands, since):
    marks = counted("np_ecn_marked_roce_packets", [1000 * n for n in thousands])
    pairs = zip(marks, counted("port_rcv_packets", [10**6] * 8), strict=True)
    assert signs(tmp_path, [line for pair in pairs for line in pair]) == [("marks", since)]


@pytest.mark.parametrize(
    ("increases", "expected"),
    [([0, 0, 900, 900, 900], [("errors", 10)]), ([0, 1, 0, 2, 1], []), ([0, 0, 900, 0, 0], [])],
)
def test_only_losses_that_are_frequent_and_go_on_are_a_sign(tmp_path, increases, expected):
    assert signs(tmp_path, counted("phy_rx_crc_errors", increases)) == expected


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([("ACTIVE", 400), ("ACTIVE", 200), ("ACTIVE", 200)], [("slower", 5)]),
        ([("ACTIVE", 400), ("DOWN", 10), ("DOWN", 10)], []),
        ([("ACTIVE", 400), ("ACTIVE", 200), ("ACTIVE", 400)], []),
    ],
)
def test_a_link_that_runs_below_its_earlier_speed_is_a_sign(tmp_path, samples, expected):
    port = 'instance="n0:9879",device="mlx5_0",port="1"'
    lines = [
        f'rdma_port_info{{{port},state="{state}",link_speed="{speed} Gb/sec"}} 1 {(T0 + 5 * at) * 1000}'
        for at, (state, speed) in enumerate(samples)
    ]
    assert signs(tmp_path, lines) == expected
