"""Inspector records written by hand, and their breakdown."""

import json

from fabricwatch.breakdown.ledger import Ledger
from fabricwatch.breakdown.summary import summarise
from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis

T0 = 1_780_000_000


def record(rank, seq, end, seconds, op="AllReduce", size=1 << 20, comm="0xa1", nranks=2, host=None):
    return {
        "header": {"id": comm, "rank": rank, "n_ranks": nranks, "nnodes": nranks},
        "metadata": {"hostname": host or f"n{rank}", "pid": 100 + rank, "dump_timestamp_us": round((T0 + end) * 1e6)},
        "coll_perf": {"coll": op, "coll_sn": seq, "coll_msg_size_bytes": size, "coll_exec_time_us": round(seconds * 1e6)},
    }  # fmt: skip


def write(folder, records):
    files = {}
    for one in sorted(records, key=lambda one: one["metadata"]["dump_timestamp_us"]):
        files.setdefault(one["metadata"]["hostname"], []).append(json.dumps(one) + "\n")
    for host, lines in files.items():
        (folder / f"{host}.log").write_text("".join(lines))
    return folder


def breakdown_of(*paths, **options):
    analysis = Analysis(Config(timezone="UTC"))
    ledger = Ledger(analysis.engine.state, **options)
    analysis.read(paths, ledger.add)
    return summarise(ledger)
