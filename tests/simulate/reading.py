"""Small readers of a recording's files. They know the formats and nothing of the simulator."""

import json
import re
from collections import defaultdict
from datetime import datetime
from itertools import pairwise

COLL = re.compile(r"NCCL INFO (\w+): opCount \w+ .* count (\d+) .* root (\d+) comm (\w+) ")
INIT = re.compile(r"comm (\w+) rank (\d+) nranks (\d+) .* commId (\w+) - Init COMPLETE")
SAMPLE = re.compile(r'(\w+)\{instance="(.+?):\d+",device="(\w+)"(.*)\} (\d+) (\d+)')
ZONED = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|\+0000)")


def texts(recording, prefix=""):
    return {path: data.decode("latin-1") for path, data in recording.files() if path.startswith(prefix)}


def everything(recording):
    return "".join(texts(recording).values())


def nccl_logs(recording):
    """Global rank -> (host, pid, text)."""
    logs = {}
    for path, text in texts(recording, "nccl/").items():
        host, pid, _ = path.removeprefix("nccl/").split(".")
        logs[int(re.search(r" rank (\d+) nranks", text)[1])] = (host, int(pid), text)
    return logs


def queued(recording):
    """Communicator id -> global rank -> its collectives, as (name, count)."""
    comms = defaultdict(dict)
    for rank, (_, _, text) in nccl_logs(recording).items():
        calls = COLL.findall(text)
        for pointer, _, _, comm in INIT.findall(text):
            comms[comm][rank] = [
                (n, int(c)) for n, c, _, p in calls if p == pointer and n not in ("Send", "Recv")
            ]
    return comms


def records(recording):
    return [
        json.loads(line) for text in texts(recording, "inspector/").values() for line in text.splitlines()
    ]


def timings(recording, operation):
    """(communicator id, sequence number) -> global rank -> microseconds."""
    ranks = {(host, pid): rank for rank, (host, pid, _) in nccl_logs(recording).items()}
    times = defaultdict(dict)
    for record in records(recording):
        perf, meta = record.get("coll_perf", {}), record["metadata"]
        if perf.get("coll") == operation:
            rank = ranks[meta["hostname"].split(".")[0], meta["pid"]]
            times[record["header"]["id"], perf["coll_sn"]][rank] = perf["coll_exec_time_us"]
    return times


def counter(recording, name, label=""):
    """(host, device) -> [(seconds, value)]."""
    series = defaultdict(list)
    for line in texts(recording, "nics.prom").get("nics.prom", "").splitlines():
        if line.startswith(name) and label in line:
            _, host, device, _, value, at = SAMPLE.fullmatch(line).groups()
            series[host, device].append((int(at) / 1000, int(value)))
    return series


def rises(samples):
    return [b[1] - a[1] for a, b in pairwise(samples)]


def step_times(recording):
    return [float(ms) / 1000 for ms in re.findall(r"\(ms\): ([\d.]+)", texts(recording)["train.log"])]


def stamp(line):
    return datetime.fromisoformat(ZONED.search(line)[0]).timestamp()
