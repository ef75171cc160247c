"""Each NCCL release has its own lines, and the output is the same everywhere."""

import json
import os
import re
import subprocess
import sys
from gzip import decompress
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fabricwatch.simulate import Options, samples, simulate
from tests.simulate.reading import ZONED, everything, nccl_logs, records, texts

ROOT = Path(__file__).parents[2]


def small(name="healthy_finished", **options):
    return simulate(name, Options(**{"hosts": 2, "gpus": 2, "steps": 20} | options))


@pytest.mark.parametrize(
    ("version", "pattern"),
    [
        ("2.20.5", r"INFO comm \w+ rank 0 nranks 2 .* commId \w+ - Init START"),
        ("2.21.5", r"ncclCommSplit .* parent \w+ color \d+ key 0 commId \w+ - Init START"),
        ("2.23.4", r"ncclCommSplit .* parent \w+ color \d+ key 0- Init START"),
        ("2.27.7", r"ncclCommSplit .* splitCount \d+ color \d+ key 0 - Init COMPLETE"),
        ("2.30.3", r"\[Rank 0\] ncclCommSplit .* childCount \d+ color \d+ key 0- Init START"),
    ],
)
def test_split_lines(version, pattern):
    assert re.search(pattern, everything(small(nccl=version, splits=True)))


@pytest.mark.parametrize(
    ("version", "pattern"),
    [
        ("2.18.5", r"NET/IB : Got .* with error 12, opcode 0, .* remoteGid \S+\n"),
        ("2.21.5", r"NET/IB : Got .* with status=12 opcode=0 .* remoteGids\S+\n"),
        ("2.26.2", r"NET/IB: Got .* with status=12 .* hca mlx5_\d\n"),
        ("2.28.9", r"status=IBV_WC_RETRY_EXC_ERR\(12\) .* req_type=Send .* hca mlx5_\d\n"),
        ("2.30.7", r"\(ncclIbTest\) NCCL WARN .* vendor_err=129  localGid"),
    ],
)
def test_completion_errors(version, pattern):
    assert re.search(pattern, everything(small("transport_error", nccl=version)))


@pytest.mark.parametrize(("version", "stamped"), [("2.25.1", False), ("2.26.2", True)])
def test_info_lines_have_stamps_from_2_26(version, stamped):
    assert {text.startswith("[") for _, _, text in nccl_logs(small(nccl=version)).values()} == {stamped}


def test_inspector_is_absent_then_sampled_then_complete():
    def kept(version):
        found = records(small(hosts=4, pp=2, nccl=version, inspector_interval=1))
        tensor = [r for r in found if r["header"]["nnodes"] == 1]
        return len(tensor), any("p2p_perf" in r for r in found)

    assert kept("2.27.7") == (0, False)
    assert kept("2.30.3") == (8 * 20 * 4, True)
    count, p2p = kept("2.29.3")
    assert 0 < count < 8 * 20 * 2
    assert not p2p


def test_inspector_has_the_habits_of_the_real_plugin():
    options = Options(hosts=2, gpus=1, buckets=4, byte_barrier=True, graphs=True)
    recording = simulate("healthy_rough", options)
    found = [r for r in records(recording) if r["header"]["rank"] == 0]
    log = "".join(texts(recording, "nccl/").values())
    for one in {r["header"]["id"] for r in found}:
        assert len(one) == 16
        assert re.search(f"commId {one}[0-9a-f]+ ", log)
    numbers = [r["coll_perf"]["coll_sn"] for r in found if r["coll_perf"]["coll"] == "ReduceScatter"]
    assert (numbers[:3], len(set(numbers[-20:]))) == ([0, 4, 8], 1)
    assert log.count("ReduceScatter: opCount") == 2 * numbers[-1]
    assert max(r["coll_perf"]["coll_msg_size_bytes"] for r in found) == 2**64 - 1


def test_counters_are_valid_prometheus_text_and_json():
    files = texts(small(hosts=2, gpus=1))
    assert "rdma_port_info" in {family.name for family in text_string_to_metric_families(files["nics.prom"])}
    assert {event["name"] for line in files["switches.json"].splitlines() for event in json.loads(line)} == {
        "lldp",
        "queues",
    }


def test_stamps_name_their_zone_unless_the_label_does():
    recording = small("rank_crashed", watchdog=True, nics=False)
    assert recording.label["timezone"] is None
    assert all(ZONED.match(line) for line in recording.console().splitlines())
    assert not re.search(r"\[\d{4}-\d\d-\d\d \d|E\d{3,4} ", recording.console())
    assert small(zoneless=True).label["timezone"] == "UTC"


def test_a_seed_gives_the_same_bytes_in_any_zone_and_process():
    code = (
        "from fabricwatch.simulate import *\n"
        "r = simulate('link_fault', Options(gpus=1, zoneless=True, dumps='pickle', noisy_fabric=True))\n"
        "import hashlib; print(hashlib.sha1(repr([r.label, *r.files()]).encode()).hexdigest())"
    )
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"TZ": zone, "PYTHONHASHSEED": salt}
        )
        for zone, salt in (("UTC0", "1"), ("JST-9", "2"))
    }
    assert len(digests) == 1
    assert everything(small(seed=1)) != everything(small(seed=2))


def test_the_committed_samples_are_current(tmp_path):
    """After a change: rm -r sample_logs && python -m fabricwatch.simulate.samples sample_logs"""

    def contents(folder):
        files = [path for path in folder.rglob("*") if path.is_file()]
        assert sum(path.stat().st_size for path in files) < 1_500_000
        return {
            p.relative_to(folder): hash(decompress(p.read_bytes()) if p.suffix == ".gz" else p.read_bytes())
            for p in files
        }

    assert samples.main([str(tmp_path)]) == 0
    assert contents(tmp_path) == contents(ROOT / "sample_logs")
    assert samples.main([str(tmp_path)]) == 2
