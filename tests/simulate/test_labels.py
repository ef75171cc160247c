"""A label says what the files prove, no more and no less."""

import json
import pickle
import re
from collections import Counter
from dataclasses import replace

import pytest

from fabricwatch.simulate import SCENARIOS, Options, simulate
from tests.simulate.reading import counter, everything, nccl_logs, queued, records, rises, stamp, texts

VARIANTS = [(name, variant) for name, scenario in SCENARIOS.items() for variant in scenario.variants]


def check_counter_alerts(recording):
    label = recording.label
    paused = any(
        rise > 0
        for way in ('"rx"', '"tx"')
        for samples in counter(recording, "rdma_roce_pfc_pause_frames", way).values()
        for rise in rises(samples)
    )
    packets = counter(recording, "rdma_port_rcv_packets")
    marked = any(
        total > 10_000 and marks / total > 0.001
        for nic, samples in counter(recording, "rdma_np_ecn").items()
        for marks, total in zip(rises(samples), rises(packets[nic]), strict=True)
    )
    peaks = re.findall(r'last-sample":(\d+)', texts(recording, "switches").get("switches.json", ""))
    full = any(int(peak) > 4 << 20 for peak in peaks)
    for alert, holds in {
        "PfcPauseFrames": paused,
        "EcnMarkingHigh": marked,
        "SwitchBufferHigh": full,
    }.items():
        assert alert not in label["alerts_quiet" if holds else "alerts_fire"]


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
def test_every_variant_agrees_with_its_label(name, variant):
    recording = simulate(name, Options(variant=variant, gpus=1))
    label, logs = recording.label, nccl_logs(recording)
    assert json.loads(json.dumps(label)) == label
    assert (label["fault_at"] is None) == ("none" in label["cause"])
    assert set(logs) == set(range(4)) - set(label["absent_ranks"])
    assert {logs[rank][0] for rank in label["culprit_ranks"]} <= set(label["culprit_hosts"])
    check_counter_alerts(recording)


@pytest.mark.parametrize("name", SCENARIOS)
def test_random_jobs_suit_every_scenario(name):
    first = 3 * list(SCENARIOS).index(name)
    for seed in range(first, first + 3):
        recording = simulate(name, Options.random(seed, gpus=2))
        assert not set(recording.label["alerts_fire"]) & set(recording.label["alerts_quiet"])
        check_counter_alerts(recording)


@pytest.mark.parametrize("seed", range(12))
def test_missing_ranks_are_those_behind_that_wait_for_nobody(seed):
    variant = "several" if seed % 2 else "one"
    options = replace(Options.random(seed, gpus=2), variant=variant, pp=1, splits=False, coll_lines=True)
    recording = simulate("rank_missing", replace(options, nics=False, switches=False))
    behind, ahead = set(), set()
    for ranks in queued(recording).values():
        counts = [len(calls) for calls in ranks.values()]
        behind |= {rank for rank, calls in ranks.items() if len(calls) < max(counts)}
        ahead |= {rank for rank, calls in ranks.items() if len(calls) > min(counts)}
    assert sorted(behind - ahead) == recording.label["culprit_ranks"] != []


def test_a_missing_rank_without_counts_is_unknown():
    label = simulate("rank_missing", Options(gpus=1, coll_lines=False, watchdog=True)).label
    assert (label["cause"], label["culprit_ranks"], label["culprit_hosts"]) == ("unknown", [], [])


@pytest.mark.parametrize(("form", "load"), [("json", json.loads), ("pickle", pickle.loads)])
def test_dumps_name_the_missing_rank(form, load):
    recording = simulate("rank_missing", Options(variant="dumps", dumps=form, gpus=1))
    dumps = {int(p.rsplit("_")[-1]): load(data) for p, data in recording.files() if p.startswith("flight")}
    stuck = {rank for rank, dump in dumps.items() if dump["entries"][-1]["state"] != "completed"}
    assert sorted(set(dumps) - stuck) == recording.label["culprit_ranks"]
    assert "opCount" not in everything(recording)


@pytest.mark.parametrize("variant", ["operation", "size"])
def test_a_mismatch_blames_only_a_strict_minority(variant):
    recording = simulate("collective_mismatch", Options(variant=variant, gpus=2))
    odd = []
    for ranks in queued(recording).values():
        for calls in zip(*ranks.values(), strict=False):
            usual = Counter(calls).most_common(1)[0][0]
            odd += [rank for rank, call in zip(ranks, calls, strict=True) if call != usual]
    assert odd == recording.label["culprit_ranks"]
    assert not simulate("collective_mismatch", Options(variant=variant, hosts=2, gpus=1)).label[
        "culprit_ranks"
    ]


def common_gids(recording):
    pairs = re.findall(r"WARN.*localGid (\S+) remoteGids(\S+)", everything(recording))
    return set.intersection(*map(set, pairs))


def test_a_link_fault_has_one_common_endpoint_and_a_lone_pair_two():
    recording = simulate("link_fault", Options(variant="retries", gpus=2))
    [gid] = common_gids(recording)
    [host], [device] = recording.label["culprit_hosts"], recording.label["culprit_devices"]
    assert re.search(f" {host}:.*localGid {gid} .* hca {device}", everything(recording))
    assert len(common_gids(simulate("transport_error", Options(gpus=2)))) == 2


def test_an_xid_is_on_the_bus_that_the_culprit_announced():
    recording = simulate("rank_crashed", Options(variant="xid"))
    host, _, text = nccl_logs(recording)[recording.label["culprit_ranks"][0]]
    bus = re.search(f"{host} kernel: NVRM: Xid \\(PCI:0000:(..)", texts(recording)["kernel.log"])[1]
    assert f"busId {bus}000" in text


def test_congestion_is_located_only_by_the_counters_that_exist():
    def located(**sources):
        label = simulate("network_congestion", Options(hosts=2, gpus=1, **sources)).label
        return [bool(label[f"culprit_{key}"]) for key in ("hosts", "devices", "switch_ports")]

    assert located() == [True, True, True]
    assert located(switches=False) == [True, True, False]
    assert located(nics=False) == [True, False, True]
    assert located(nics=False, switches=False) == [False, False, False]


@pytest.mark.parametrize("sources", [{}, {"inspector": False}, {"inspector": False, "coll_lines": False}])
def test_stalled_at_is_the_last_stamp_on_progress(sources):
    recording = simulate("rank_missing", Options(gpus=1, clock_skew=1, **sources))
    times = [
        stamp(line) for line in everything(recording).splitlines() if "opCount" in line or "iteration" in line
    ]
    times += [record["metadata"]["dump_timestamp_us"] / 1e6 for record in records(recording)]
    assert 0 <= max(times) - recording.label["stalled_at"] < 0.002


def test_no_stall_deadline_is_claimed_for_long_steps():
    label = simulate("rank_missing", Options(gpus=1, step_seconds=20)).label
    assert label["stalled_at"] is None
    assert label["last_progress_at"]
    assert "SilentStall" in label["alerts_fire"]


def test_pressure_on_an_idle_nic_marks_nothing():
    """In this job the harmless pressure falls within a save."""
    check_counter_alerts(simulate("healthy", Options.random(113)))


def test_a_healthy_job_looks_alarming():
    recording = simulate("healthy", Options(gpus=1))
    for text in ("NCCL WARN", "Abort COMPLETE", "successfully saved"):
        assert text in everything(recording)
    assert any(min(rises(samples)) < 0 for samples in counter(recording, "rdma_port_rcv_packets").values())
