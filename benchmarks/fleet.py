"""The fleet's targets, with the real Prometheus and Alertmanager.

python benchmarks/fleet.py page [--runs 3]
python benchmarks/fleet.py parity [--seeds 20] [--first-seed 0]
python benchmarks/fleet.py scale [--nodes 2048] [CASE...]

``page``: eight real sidecars and a watcher with default settings, scraped every 2 s. How long after a job's
last progress is its missing rank named, and when is the pager called?

``parity``: every scenario on random layouts. Are the causes and culprits those of ``diagnose`` on the files?

``scale``: the series of real engines on a simulated job of four nodes, each NIC with every counter, are
copied to every node under its own names and ranks. How long do the verdict and the rules take?

Exits 1 if a target is missed, or a verdict is wrong. The rules are run with two windows, and need two
free cores.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from functools import cache
from itertools import product
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

sys.path.insert(0, str(Path(__file__).parents[1]))

from fabricwatch.checking import checked
from fabricwatch.config import Config
from fabricwatch.fleet.verdict import Fleet
from fabricwatch.promql.rules import render_rules
from fabricwatch.simulate import SCENARIOS, Options, simulate
from support.daemon_process import fetch
from support.fleet import live, nodes, remote_write, stores
from support.fleet.parity import Case, accusations
from support.services import wait_for

NAMED_WITHIN, PAGED_WITHIN, VERDICT_WITHIN, INTERVAL = 20, 70, 15, 5
GPUS, MODELS = 8, 4
RECENT = 65  # seconds of samples before the verdict
WINDOWS = {60: 95, 120: 125}  # prometheus.window, and for how long the rules are run with it
TIMING = ("fabricwatch_collective_", "fabricwatch_rank_communication")
CASES = {
    "healthy": ("healthy_busy_fabric", 150),
    "rank_missing": ("rank_missing", None),
    "compute_straggler": ("compute_straggler", 300),
}
label = cache(remote_write.label)


def time_to_page(seed):
    """Seconds from the last progress until the watcher names the rank, and until the page."""
    with tempfile.TemporaryDirectory() as scratch, live.Cluster(Path(scratch), "", 2, "1s") as cluster:
        cluster.start()
        options = Options(seed=seed, hosts=live.HOSTS, gpus=2, start=time.time() + 1, silence=150)
        recording = simulate("rank_missing", options)
        player = threading.Thread(target=live.play, args=(cluster.lines("job", recording), cluster.pages))
        player.start()
        stopped, ranks = recording.label["last_progress_at"], recording.label["culprit_ranks"]

        def is_named():
            return any(i["culprit"]["ranks"] == ranks for i in cluster.watcher.status()["incidents"])

        wait_for(is_named, "the culprit", 120)
        named = time.time()
        ((_, paged, page),) = wait_for(cluster.pages, "the page", 120)
        player.join()
        assert f"rank {ranks[0]} " in page["summary"], page
        return named - stopped, paged - stopped


def page(runs):
    in_time = True
    for seed in range(runs):
        named, paged = time_to_page(seed)
        print(f"run {seed}: named after {named:.1f} s, paged after {paged:.1f} s", flush=True)
        in_time &= named <= NAMED_WITHIN and paged <= PAGED_WITHIN
    return in_time


def parity(seeds):
    cases, same = list(product(seeds, sorted(SCENARIOS))), 0
    with (
        tempfile.TemporaryDirectory() as scratch,
        stores.prometheus(Path(scratch), *remote_write.PROMETHEUS_FLAGS) as url,
    ):
        fleet = Fleet(url, nodes.CONFIG)
        for number, (seed, scenario) in enumerate(cases):
            case = Case(scenario, seed, (int(time.time()) // 7200 - len(cases) + number - 1) * 7200)
            remote_write.load(url, remote_write.columns(case.scrapes()))
            found, expected = accusations(case.verdict(fleet)), accusations(case.on_files)
            same += found == expected
            if found != expected:
                print(f"{scenario} {seed}: {found}, but from the files {expected}", flush=True)
    print(f"the same verdict in {same} of {len(cases)} jobs")
    return same == len(cases)


class Copies:
    """A job of many nodes. One is the model's culprit, the last has the console, and the rest are alike."""

    def __init__(self, case, count):
        (scenario, steps), start = CASES[case], int(time.time()) - 3000
        options = Options(
            seed=1, hosts=MODELS, gpus=GPUS, steps=steps, start=start, nics=False, switches=False
        )
        recording = simulate(scenario, options)
        last = int(recording._output.progress)
        self.count, self.moment = count, last + 30 if case == "rank_missing" else last - 5
        lines, ticks = nodes.by_host(recording), range(start, self.moment, INTERVAL)
        models = [
            nodes.Node(h, sorted([*own, *nodes.every_counter(h, ticks, last)])) for h, own in lines.items()
        ]
        self._columns = {host: {} for host in lines}
        for key, points in remote_write.columns(nodes.scrapes(models, self.moment)).items():
            self._columns[dict(key)["instance"].partition(":")[0]][key] = points
        faulty, hosts, guilty = recording.label["culprit_hosts"], list(lines), count // 3
        usual = next(host for host in hosts if host not in faulty)
        self._models = [usual] * (count - 1) + [usual if hosts[-1] in faulty else hosts[-1]]
        self._models[guilty] = faulty[0] if faulty else usual
        self.expected = [(case, [guilty * GPUS + rank % GPUS]) for rank in recording.label["culprit_ranks"]]

    def _labels(self, key, node, sizes):
        labels = dict(key, instance=f"node{node}:9478")
        new = {"host": f"node{node}", "bootstrap": f"eth0:10.9.{node >> 8}.{node & 255}"}
        new |= {"out_of_band": new["bootstrap"], "rank_of": self.count * GPUS}
        size = sizes.get(labels.get("comm"))
        if size == GPUS:
            new["comm"] = f"{labels['comm']}{node:04x}"
        elif size == MODELS:
            new |= {"nranks": self.count, "comm_rank": node, "rank": node}
        else:
            new |= {name: node * GPUS + int(labels.get(name, 0)) % GPUS for name in ("rank", "comm_rank")}
            new["nranks"] = self.count * GPUS
        return b"".join(label(name, str(new.get(name, value))) for name, value in labels.items())

    def load(self, url, timing_span, span, shift=0):
        """The last seconds of every series. Returns the numbers of series and samples."""
        encoded, series, samples = {}, 0, 0
        for host, columns in self._columns.items():
            sizes = {each["comm"]: int(each["nranks"]) for each in map(dict, columns) if "nranks" in each}
            encoded[host] = sizes, (own := [])
            for key, points in columns.items():
                name = dict(key)["__name__"]
                since = self.moment - (timing_span if name.startswith(TIMING) else span)
                size = self.count * GPUS if name == "fabricwatch_job_world_size" else None
                if kept := [remote_write.sample(t + shift, size or v) for t, v in points if t > since]:
                    own.append((key, b"".join(kept), len(kept)))
        for node, host in enumerate(self._models):
            sizes, own = encoded[host]
            remote_write.write(url, (self._labels(key, node, sizes) + data for key, data, _ in own))
            series, samples = series + len(own), samples + sum(count for *_, count in own)
        return series, samples


def own_metrics(url, name):
    families = text_string_to_metric_families(fetch(f"{url}/metrics")[1])
    return [sample for family in families for sample in family.samples if sample.name == name]


def cpu_of(url):
    return own_metrics(url, "process_cpu_seconds_total")[0].value


def verdict(url, case, copies):
    """The whole command, start-up included. The fastest of three."""
    command = [sys.executable, "-m", "fabricwatch", "diagnose", "--json", "--prometheus", url]
    runs = []
    for _ in range(3):
        before, began = cpu_of(url), time.monotonic()
        with subprocess.Popen([*command, "--until", str(copies.moment)], stdout=subprocess.PIPE) as child:
            report = json.load(child.stdout)
            usage = os.wait4(child.pid, 0)[2]
        took = time.monotonic() - began
        runs.append((took, usage.ru_utime + usage.ru_stime, cpu_of(url) - before, usage.ru_maxrss / 1024))
    found = [(incident["cause"], incident["culprit"]["ranks"]) for incident in report["incidents"]]
    right = found == copies.expected and report["jobs"][0]["ranks_seen"] == copies.count * GPUS
    print(
        "{}: verdict in {:.1f} s; CPU {:.1f} s, and {:.1f} s in Prometheus; {:.0f} MiB; ".format(
            case, *min(runs)
        )
        + f"{'right' if right else 'WRONG'}: {found}",
        flush=True,
    )
    return right and min(runs)[0] <= VERDICT_WITHIN


def rules(url, folder, copies, lead):
    """Rules run in the present, so the samples are written again, up to a moment that is still to come."""
    start, span = int(time.time() + lead), sum(WINDOWS.values())
    copies.load(url, RECENT + span, RECENT + span, start + span - copies.moment)
    if time.time() > start:
        sys.exit("loading took far longer the second time: run this on a quiet machine")
    time.sleep(start - time.time())
    met = [run_rules(url, folder, window, seconds) for window, seconds in WINDOWS.items()]
    return all(met)


def run_rules(url, folder, window, seconds):
    file, before, end, slowest = f"{window}.yml", cpu_of(url), time.time() + seconds, {}

    def by_group(name):
        found = ((s.labels["rule_group"].partition(";"), s.value) for s in own_metrics(url, name))
        return {group: value for (path, _, group), value in found if path == file}

    (folder / file).write_text(render_rules(checked(Config, {"prometheus": {"window": window}})))
    config = {"global": {"evaluation_interval": f"{INTERVAL}s"}, "rule_files": [file]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    os.kill(stores.PIDS[url], signal.SIGHUP)
    while time.time() < end:
        time.sleep(1)
        for group, took in by_group("prometheus_rule_group_last_duration_seconds").items():
            slowest[group] = max(took, slowest.get(group, 0))
    allowed = by_group("prometheus_rule_group_interval_seconds")
    failed = sum(by_group("prometheus_rule_evaluation_failures_total").values())
    print(
        f"rules with a window of {window} s: {(cpu_of(url) - before) / seconds:.2f} cores, {failed:.0f} failures"
    )
    for group, took in slowest.items():
        print(
            f"  {group}: "
            + (f"at most {took:.2f} s" if took else "never ended")
            + f" of {allowed[group]:.0f}"
        )
    return bool(slowest) and not failed and all(0 < slowest[group] <= allowed[group] for group in slowest)


def scale(count, cases):
    met = True
    for case in cases:
        copies = Copies(case, count)
        with (
            tempfile.TemporaryDirectory() as scratch,
            stores.prometheus(Path(scratch), *remote_write.PROMETHEUS_FLAGS) as url,
        ):
            began = time.monotonic()
            series, samples = copies.load(url, 240, RECENT)
            took, memory = (
                time.monotonic() - began,
                own_metrics(url, "process_resident_memory_bytes")[0].value,
            )
            print(
                f"{case}: {series:,} series, {samples:,} samples; Prometheus took {cpu_of(url):.0f} s of CPU "
                f"and {memory / 2**30:.1f} GiB",
                flush=True,
            )
            met &= verdict(url, case, copies)
            if case == "compute_straggler":
                met &= rules(url, Path(scratch), copies, 1.5 * took + 20)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("page").add_argument("--runs", type=int, default=3)
    same = commands.add_parser("parity")
    same.add_argument("--seeds", type=int, default=20)
    same.add_argument("--first-seed", type=int, default=0)
    large = commands.add_parser("scale")
    large.add_argument("--nodes", type=int, default=2048)
    large.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    args = parser.parse_args()
    if args.command == "parity":
        return int(not parity(range(args.first_seed, args.first_seed + args.seeds)))
    return int(not (page(args.runs) if args.command == "page" else scale(args.nodes, args.cases)))


if __name__ == "__main__":
    sys.exit(main())
