import json
from itertools import combinations
from pathlib import Path

import pytest

from fabricwatch.accept.tables import as_text, matrices, sweep_tables
from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.errors import FabricwatchError
from support.sweeps import document, times
from tests.accept.clusters import LINE_RATE, failed, judged, states, sweep

SAMPLES = Path(__file__).parents[2] / "sample_logs"
IB, TCP = "Using network IB", "Using network Socket"
CHANNEL = "Channel 00/0 : 1[1] -> 2[0] [send] via NET/IB/0"
RING = "NCCL_ALGO set by environment to Ring"


@pytest.mark.parametrize(
    ("speed", "verdict", "state"),
    [(361, "pass", "pass"), (359, "pass", "warning"), (321, "pass", "warning"), (319, "fail", "fail"), (440, "not_judged", "not_judged")],
)  # fmt: skip
def test_bandwidth_is_judged_as_a_share_of_the_line_rate(tmp_path, speed, verdict, state):
    found = judged(tmp_path, sweep(speed), **LINE_RATE)
    assert (found.verdict, states(found)["line_rate"]) == (verdict, state)


@pytest.mark.parametrize(("least", "verdict"), [(370, "pass"), (371, "fail")])
def test_or_against_a_minimum(tmp_path, least, verdict):
    assert judged(tmp_path, sweep(370), min_bus_bandwidth=least).verdict == verdict


def test_without_a_specification_nothing_passes(tmp_path):
    found = judged(tmp_path, sweep(info=[IB, CHANNEL + "/GDRDMA"]))
    assert (found.verdict, "--line-rate" in found.summary) == ("not_judged", True)


def test_a_training_log_is_not_judged(tmp_path):
    found = judged(tmp_path, (SAMPLES / "healthy/train.log").read_text(), **LINE_RATE)
    assert (found.verdict, found.summary) == ("not_judged", "The input holds no nccl-tests sweep")


@pytest.mark.parametrize(
    ("text", "settings", "verdict"),
    [
        (sweep(375, op="all_reduce"), {}, "not_judged"),
        (sweep(200, op="all_reduce"), {}, "fail"),
        (sweep(375, op="all_reduce", info=[RING]), {}, "pass"),
        (sweep(375, op="all_reduce"), {"ring": True}, "pass"),
        (sweep(375, op="all_reduce", info=[RING.replace("Ring", "Tree")]), {"ring": True}, "not_judged"),
        (sweep(375, "abc", op="all_reduce"), {}, "pass"),
        (sweep(375, "a"), {}, "not_judged"),
        (sweep(100, sizes=[1 << 20]), {}, "not_judged"),
        (sweep(50, op="alltoall"), {}, "not_judged"),
        (sweep(50, op="alltoall", gpus=1), {}, "fail"),
        (sweep(370) + sweep(50, op="alltoall"), {}, "pass"),
        (sweep(370) + sweep(50, "cd", op="alltoall"), {}, "not_judged"),
        (sweep(370) + sweep(370) + sweep(200), {}, "fail"),
        (sweep(370) + sweep(200, op="broadcast"), {"collectives": ["all_gather"]}, "pass"),
        (sweep(370), {"collectives": ["all_reduce"]}, "not_judged"),
    ],
    ids=lambda value: "" if "\n" in str(value) else str(value),
)
def test_only_a_sweep_that_measures_the_network_can_pass(tmp_path, text, settings, verdict):
    assert judged(tmp_path, text, **LINE_RATE, **settings).verdict == verdict


@pytest.mark.parametrize(
    ("text", "settings", "check"),
    [
        (sweep(wrong="3.35544e+07"), {}, "values"),
        (sweep(wrong="4e-01", end="2 FAILED") + sweep(), {}, "values"),
        (sweep(end=None), {}, "finished"),
        (sweep() + "# Collective test starting: alltoall_perf\n", {}, "finished"),
        (sweep(hosts="a", gpus=1) * 16, {}, "ranks"),
        (sweep(), {"nodes": 4}, "ranks"),
        (sweep(), {"gpus_per_node": 8}, "ranks"),
        (sweep(), {"hosts": "a,b,c"}, "coverage"),
        (sweep(info=[TCP]), {}, "transport"),
        (
            sweep(info=["Using network AWS Libfabric", "NET/OFI Selected Provider is tcp;ofi_rxm"]),
            {},
            "transport",
        ),
        (sweep(info=[IB]), {"transport": "efa"}, "transport"),
        (sweep(info=[IB, CHANNEL]), {}, "gpudirect"),
    ],
    ids=lambda value: "" if "\n" in str(value) else str(value),
)
def test_a_fast_sweep_still_fails_any_other_check(tmp_path, text, settings, check):
    found = judged(tmp_path, text, min_bus_bandwidth=300, **settings)
    assert (found.verdict, failed(found)[0]) == ("fail", check)


@pytest.mark.parametrize(
    ("info", "settings"),
    [
        (
            [IB + "ext_v8", CHANNEL + "/GDRDMA"],
            {"transport": "ib", "gpudirect": True, "nodes": 2, "gpus_per_node": 2},
        ),
        ([IB, CHANNEL], {"gpudirect": False}),
        ([TCP], {"transport": "TCP"}),
    ],
)
def test_what_the_specification_asks_for_passes(tmp_path, info, settings):
    assert judged(tmp_path, sweep(info=info), **LINE_RATE, **settings).verdict == "pass"


@pytest.mark.parametrize("asked", [{"transport": "IB"}, {"gpudirect": True}])
def test_what_is_asked_for_and_cannot_be_seen_is_no_pass(tmp_path, asked):
    found = judged(tmp_path, sweep(), **LINE_RATE, **asked)
    assert (found.verdict, "NCCL_DEBUG=INFO" in found.summary) == ("not_judged", True)


def test_the_transport_is_found_in_nccls_own_files(tmp_path):
    files = {"sweep.log": sweep(), "a.100.log": f"a:100:100 [0] NCCL INFO {TCP}\n"}
    assert failed(judged(tmp_path, files, **LINE_RATE)) == ["transport"]


def test_wrong_values_in_the_json_file_fail(tmp_path):
    whole = json.loads(document(times())) | {"out_of_bounds": {"count": 2, "okay": "false"}}
    assert "values" in failed(judged(tmp_path, {"out.json": json.dumps(whole)}, min_bus_bandwidth=1))


@pytest.mark.parametrize(
    ("counter", "after", "state"),
    [("rx_crc_errors_phy", 7, "pass"), ("rx_crc_errors_phy", 8, "fail"), ("rx_discards_phy", 8, "warning")],
)
def test_only_error_counters_that_grew_count(tmp_path, counter, after, state):
    readings = {
        f"a-{when}.txt": f"root@a$ ethtool -S eth2\nNIC statistics:\n     {counter}: {value}\n     rx_packets: {packets}\n"
        for when, value, packets in (("before", 7, 10), ("after", after, 900))
    }
    found = judged(tmp_path, {"sweep.log": sweep(), **readings}, **LINE_RATE)
    assert (states(found)["counters"], "input" in states(found)) == (state, False)


def test_a_file_that_gave_nothing_is_told_and_one_that_is_damaged_stops_a_pass(tmp_path):
    found = judged(tmp_path, {"ab.log": sweep(), "cd.log": "srun: no such node\n"}, **LINE_RATE)
    assert (found.verdict, states(found)["input"]) == ("pass", "warning")
    (tmp_path / "ef.log.gz").write_bytes(b"\x1f\x8b\x08" + bytes(40))
    assert judged(tmp_path, {}, **LINE_RATE).verdict == "not_judged"


def test_slow_and_unfinished_pairs_fail_without_a_specification_and_their_common_nodes_are_noted(tmp_path):
    odd = {"ab": {"speed": 25}, "ac": {"speed": 25}, **{pair: {"end": None} for pair in ("bd", "cd", "de")}}
    pairs = map("".join, combinations("abcde", 2))
    found = judged(tmp_path, {f"{pair}.log": sweep(hosts=pair, **odd.get(pair, {})) for pair in pairs})
    assert (failed(found), found.pairwise.bad_nodes) == (["finished", "alike"], [])
    assert [note.partition(",")[0] for note in found.notes] == [
        "a is in each of the 2 slow pairs",
        "d is in each of the 3 unfinished pairs",
    ]
    (matrix,) = matrices(found)
    assert matrix.rows[1] == ["2  b", "!25.0", "", "370", "stop", "370"]


def test_a_large_matrix_keeps_the_bad_node(tmp_path):
    hosts = [f"n{number:02}" for number in range(40)]
    pairs = zip(hosts, hosts[1:] + hosts[:1], strict=True)
    files = {f"{a}.log": sweep(100 if "n33" in (a, b) else 370, (a, b), 1) for a, b in pairs}
    found = judged(tmp_path, files, **LINE_RATE)
    (matrix,) = matrices(found)
    assert (len(matrix.rows), {"n32", "n33", "n34"} <= {row[0][3:] for row in matrix.rows}) == (16, True)
    assert as_text(found).endswith("Proved bad: n33.\n")


def test_five_sweeps_in_one_log_are_one_job_with_a_table_each(tmp_path):
    ops = ["all_reduce", "all_gather", "reduce_scatter", "alltoall", "sendrecv"]
    text = "".join(sweep(op=op).replace("Pid 1", f"Pid {at + 1}") for at, op in enumerate(ops))
    titles = [table.title.partition(",")[0] for table in sweep_tables(judged(tmp_path, text))]
    assert titles == ["AllReduce", "AllGather", "ReduceScatter", "AlltoAll", "SendRecv"]
    (analysis := Analysis(Config())).read([tmp_path], lambda events: None)
    assert [job.ranks_seen for job in analysis.report().jobs] == [4]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [({"nics": 8}, "both"), ({"collectives": ["reduce_all"]}, "unknown collective"), ({"hosts": "a,ALL"}, "not a node")],
)  # fmt: skip
def test_a_wrong_specification_is_refused(tmp_path, settings, problem):
    with pytest.raises(FabricwatchError, match=problem):
        judged(tmp_path, sweep(), **settings)
