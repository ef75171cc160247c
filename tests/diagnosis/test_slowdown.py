"""Slow jobs: one rank, the workload, or the network and where in it."""

import json
import random
import subprocess
import sys

import pytest

from fabricwatch.errors import FabricwatchError
from support.scenes import T0, Job, event, fired, only, stamp, step, steps, time_passes, verdict


def slow_rank(culprit, by=0.3, since=0):
    return lambda rank, number: by * (rank == culprit and number >= since)


def slow_rail(since=25, until=999):
    return lambda name, number: 0.5 if name == "dp1" and since <= number < until else 0.05


@pytest.mark.parametrize("since", [0, 25])
def test_the_straggler_is_named_and_not_the_partner_that_it_makes_late(tmp_path, since):
    report = verdict(tmp_path, Job(4).timed(45, slow_rank(5, since=since)).files)
    incident = only(report)
    assert (incident.cause, incident.culprit.ranks, incident.culprit.hosts) == (
        "compute_straggler",
        [5],
        ["n2"],
    )
    assert [alert.labels["host"] for alert in fired(report, "NodeLatencyVariance")] == ["n2"]
    assert not fired(report, "CollectiveLatencyHigh")
    assert incident.harm.step_share == pytest.approx(0.3 / 1.2, abs=0.04)
    assert incident.harm.gpu_hours == pytest.approx(incident.harm.seconds * 8 / 3600, abs=1e-3)
    assert "transfer times are at their baseline" in incident.network


def test_a_call_within_each_node_at_start_up_does_not_hide_a_straggler(tmp_path):
    job = Job(3)
    job.groups["all"] = job.groups["world"]
    for rank in range(job.size):
        job._record(rank, job.group(rank, "tp"), 0, 0.001, 0.1)
    # From here on it is plain data parallelism over all ranks. The other names keep their places, and so their ids.
    job.groups = {name: ranks if name == "all" else [] for name, ranks in job.groups.items()}
    assert only(verdict(tmp_path, job.timed(30, slow_rank(4)).files)).culprit.ranks == [4]


def test_a_slow_host_is_named_with_all_its_ranks(tmp_path):
    job = Job(4).timed(40, lambda rank, _: 0.3 * (rank in (2, 3)))
    assert only(verdict(tmp_path, job.files)).culprit.ranks == [2, 3]


@pytest.mark.parametrize(
    ("by", "count", "severity"), [(0.6, 30, "warning"), (0.6, 70, "critical"), (0.15, 90, "warning")]
)
def test_a_slowdown_pages_once_it_has_cost_a_quarter_of_the_step_for_a_minute(tmp_path, by, count, severity):
    assert only(verdict(tmp_path, Job(3).timed(count, slow_rank(0, by)).files)).severity == severity


def test_a_straggler_that_recovers_resolves(tmp_path):
    report = verdict(tmp_path, Job(3).timed(70, lambda rank, n: 0.3 * (rank == 0 and n < 30)).files)
    assert only(report).resolved_at
    assert [alert.state for alert in fired(report, "NodeLatencyVariance")] == ["resolved"]


def test_a_throttled_gpu_is_part_of_the_verdict(tmp_path):
    gpus = [event("gpu", second, "n2", index=1, throttled=["thermal"]) for second in range(0, 40, 5)]
    assert (
        "thermally throttled"
        in only(verdict(tmp_path, Job(4).timed(40, slow_rank(5)).files, gpus=gpus)).summary
    )


@pytest.mark.parametrize("hosts", [2, 6])
def test_lateness_that_rotates_accuses_nobody_and_never_pages(tmp_path, hosts):
    noise = random.Random(hosts)
    report = verdict(tmp_path, Job(hosts, 1).timed(400, lambda *_: noise.uniform(0, 2)).files)
    assert {(i.cause, bool(i.culprit), i.severity) for i in report.incidents} == {
        ("workload_imbalance", False, "warning")
    }
    assert not fired(report, "NodeLatencyVariance")
    assert not fired(report, "CollectiveLatencyHigh")


def test_one_long_pause_of_one_rank_is_no_straggler(tmp_path):
    assert not verdict(
        tmp_path, Job(3).timed(60, lambda rank, n: 28 * (rank == 0 and n == 30)).files
    ).incidents


def test_slow_transfers_are_the_network_and_no_rank(tmp_path):
    report = verdict(tmp_path, Job(4).timed(120, transfer=slow_rail()).files)
    assert (only(report).cause, bool(only(report).culprit)) == ("network_congestion", False)
    # Still firing after 95 slow steps: the baseline has not learned from the fault.
    assert [(a.state, round(a.value)) for a in fired(report, "CollectiveLatencyHigh")] == [("firing", 10)]
    assert not fired(report, "NodeLatencyVariance")


def test_a_brief_rise_in_transfer_time_is_quiet(tmp_path):
    assert not verdict(tmp_path, Job(2).timed(60, transfer=slow_rail(30, 34)).files).alerts


def test_waiting_for_a_rank_out_of_view_is_not_blamed_on_the_network(tmp_path):
    files = Job(3, 1).timed(60, slow_rank(2, since=25)).files
    del files["inspector/2.log"], files["nccl/2.log"]
    incident = only(verdict(tmp_path, files))
    assert (incident.cause, bool(incident.culprit)) == ("unknown", False)


def marking(host, device, ratio, since, until):
    lines = []
    for second in range(int(until)):
        totals = {
            "rx_packets": 10**6 * second,
            "ecn_marked_packets": int(10**6 * ratio * max(0, second - since)),
        }
        lines += [
            event("counter", second, host, name=n, value=v, device=device, port="1")
            for n, v in totals.items()
        ]
    return lines


def wiring(tmp_path, text="Host;Device;Switch;Port\r\nn2.example;mlx5_1;leaf4;Ethernet7/1\r\n"):
    (tmp_path / ".wiring.csv").write_text(text, encoding="utf-8-sig")
    return {"wiring": tmp_path / ".wiring.csv"}


def test_congestion_is_traced_from_the_rank_to_the_switch_queue(tmp_path):
    job = Job(4).timed(50, transfer=slow_rail())
    place = {"name": "queue_peak_bytes", "switch": "leaf4", "port": "Ethernet7/1", "queue": "3"}
    queues = [event("buffer", second, value=9 << 20, **place) for second in range(25, 55, 5)]
    incident = only(verdict(tmp_path, job.files, queues=queues, settings=wiring(tmp_path)))
    assert "rank 5 → n2 → mlx5_1 → leaf4:Ethernet7/1, queue 3" in incident.summary
    assert (incident.culprit.hosts, incident.culprit.switch_ports) == (["n2"], ["leaf4:Ethernet7/1"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a,b\n", "header row"), ("host,device,switch,port\nn0,,leaf,1\n", ":2: the device is missing")],
)
def test_a_wrong_wiring_file_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(FabricwatchError, match=cause):
        verdict(tmp_path, settings=wiring(tmp_path, text))


@pytest.mark.parametrize(("ratio", "hosts"), [(0.1, ["n2"]), (0.005, [])])
def test_only_heavy_marking_points_at_a_nic(tmp_path, ratio, hosts):
    job = Job(4).timed(50, transfer=slow_rail())
    assert (
        only(verdict(tmp_path, job.files, nics=marking("n2", "mlx5_1", ratio, 23, job.end))).culprit.hosts
        == hosts
    )


@pytest.mark.parametrize(
    ("device", "since"),
    [("mlx5_0", 23), ("mlx5_1", 0), ("mlx5_1", 50)],
    ids=["another rail", "earlier", "later"],
)
def test_marks_off_the_path_or_from_another_time_accuse_nobody(tmp_path, device, since):
    job = Job(4).timed(70, transfer=slow_rail())
    incident = only(verdict(tmp_path, job.files, nics=marking("n2", device, 0.1, since, job.end)))
    assert (incident.cause, bool(incident.culprit)) == ("network_congestion", False)


def test_marks_on_several_hosts_without_switch_data_are_leads_to_an_uplink(tmp_path):
    job = Job(4).timed(50, transfer=slow_rail())
    marks = {host: marking(host, "mlx5_1", 0.1, 23, job.end) for host in ("n1", "n3")}
    incident = only(verdict(tmp_path, job.files, marks))
    assert (bool(incident.culprit), incident.leads[0].hosts) == (False, ["n1", "n3"])
    assert "uplink" in incident.next_step


def test_without_link_errors_the_nic_that_both_resends_and_sees_gaps_is_the_lossy_one(tmp_path):
    job = Job(4).timed(50, transfer=slow_rail())
    losses = [
        ("n1", "retransmits"),
        ("n2", "retransmits"),
        ("n2", "out_of_sequence"),
        ("n3", "out_of_sequence"),
    ]
    lines = [
        event("counter", second, host, name=name, value=100 * max(0, second - 23), device="mlx5_1", port="1")
        for second in range(int(job.end))
        for host, name in losses
    ]
    incident = only(verdict(tmp_path, job.files, nics=lines))
    assert (incident.cause, incident.culprit.hosts, incident.action) == ("link_fault", ["n2"], "investigate")


def test_marks_that_harm_no_job_stay_a_warning(tmp_path):
    job = Job(4).timed(50)
    report = verdict(tmp_path, job.files, nics=marking("n2", "mlx5_1", 0.1, 23, job.end))
    assert ([alert.name for alert in report.alerts], report.incidents) == (["EcnMarkingHigh"], [])


@pytest.mark.parametrize(("since", "hosts"), [(30, [["n1"]]), (0, [])])
def test_without_timings_slow_steps_count_only_beside_marks_that_came_with_them(tmp_path, since, hosts):
    train = steps(30) + steps(20, 2, start=30, first=31)
    report = verdict(tmp_path, Job().files, train=train, nics=marking("n1", "mlx5_0", 0.1, since, 70))
    assert [incident.culprit.hosts for incident in report.incidents] == hosts


def test_a_job_that_starts_as_this_one_slows_is_evidence(tmp_path):
    other = {f"other/{name}": lines for name, lines in Job(seed=2, pid=900, start=75).files.items()}
    incident = only(verdict(tmp_path, Job(4).timed(110, transfer=slow_rail(85)).files, other))
    assert "started as this one slowed" in incident.evidence[-1].note
    assert "gang scheduling" in incident.next_step


def test_slowness_that_falls_within_saves_is_contention_and_accuses_nobody(tmp_path):
    job = Job(4).timed(70, transfer=slow_rail(25, 45))
    job.files["train.log"].insert(45, f"{stamp(51)} successfully saved checkpoint from iteration 25 to /c")
    job.files["train.log"].insert(25, f"{stamp(23.6)} saving checkpoint at iteration 25 to /c")
    incident = only(verdict(tmp_path, job.files, nics=marking("n2", "mlx5_1", 0.1, 23, 51)))
    assert (incident.cause, bool(incident.culprit)) == ("checkpoint_contention", False)


def paused(host, direction, since, until):
    place = {
        "name": "pause_seconds",
        "device": "mlx5_0",
        "port": "1",
        "direction": direction,
        "priority": "3",
    }
    return [
        event("counter", second, host, value=0.9 * max(0, second - since), **place) for second in range(until)
    ]


def test_a_storm_is_one_incident_at_the_nic_that_sends_pause(tmp_path):
    ports = {host: paused(host, "tx" if host == "n2" else "rx", 25, 80) for host in ("n0", "n1", "n2", "n3")}
    report = verdict(tmp_path, Job(4).timed(60, transfer=slow_rail()).files, ports)
    incident = only(report)
    assert (incident.cause, incident.culprit.hosts, incident.culprit.devices) == (
        "pfc_storm",
        ["n2"],
        ["mlx5_0"],
    )
    assert incident.victims.hosts == ["n0", "n1", "n3"]
    assert incident.harm.seconds > 0
    assert len(fired(report, "TrainingIncident")) == 1


def test_a_storm_explains_a_stall(tmp_path):
    incident = only(verdict(tmp_path, Job().run(25).hang(0, 26).files, nic=paused("n1", "tx", 25, 120)))
    assert (incident.cause, incident.culprit.hosts, incident.culprit.ranks) == ("pfc_storm", ["n1"], [])


def test_a_storms_victim_alone_accuses_nobody_and_does_not_page(tmp_path):
    incident = only(verdict(tmp_path, nic=paused("n1", "rx", 5, 60)))
    assert (incident.cause, bool(incident.culprit), incident.severity) == ("pfc_storm", False, "warning")


def test_a_switchs_watchdog_names_the_nic_behind_its_port(tmp_path):
    stormed = [event("link", 3, switch="leaf4", port="Ethernet7/1", queue="3", stormed=True)]
    report = verdict(tmp_path, switch=stormed, clock=time_passes(10), settings=wiring(tmp_path))
    assert (only(report).culprit.hosts, only(report).culprit.devices) == (["n2"], ["mlx5_1"])
    assert fired(report, "PfcStorm")


def archive(tmp_path, job):
    verdict(tmp_path / "good", job.files)
    command = [
        sys.executable,
        "-m",
        "fabricwatch",
        "baseline",
        "record",
        tmp_path / "good",
        "-o",
        tmp_path / "b.json",
    ]
    subprocess.run(command, check=True, capture_output=True)
    return {"baseline": {"archive": tmp_path / "b.json"}}


def test_an_archive_shows_a_network_that_is_slow_from_the_first_step(tmp_path):
    files = Job(2).timed(30, transfer=lambda name, _: 0.5 if name.startswith("dp") else 0.05).files
    assert not verdict(tmp_path / "bad", files).incidents
    assert (
        only(verdict(tmp_path / "bad", settings=archive(tmp_path, Job(2).timed(30)))).cause
        == "network_congestion"
    )


@pytest.mark.parametrize(("share", "fires"), [(0.01, True), (0, False)])
def test_a_heavier_tail_fires_though_the_median_is_the_same(tmp_path, share, fires):
    noise = random.Random(1)

    def transfer(name, number):
        return 0.001 * noise.uniform(0.9, 1.1) * (1.4 if number > 45 and noise.random() < share else 1)

    report = verdict(tmp_path, Job(2, 1).timed(70, transfer=transfer, repeat=200).files)
    assert [alert.name for alert in report.alerts] == ["TailLatencyShift"] * fires


def test_rising_jitter_is_flagged_before_anything_stops(tmp_path):
    noise, lines, now = random.Random(2), [], 0
    for number in range(1, 100):
        seconds = 1 + abs(noise.gauss(0, 0.005 + 0.01 * max(0, number - 60)))
        lines.append(step(number, now := now + seconds, seconds))
    assert [(a.name, a.severity) for a in verdict(tmp_path, train=lines).alerts] == [
        ("DeviationRising", "info")
    ]


@pytest.mark.parametrize(("delay", "named"), [(0.4, [[3]]), (0.05, [])])
def test_groups_within_the_replicas_hide_only_a_delay_that_experts_could_cause(tmp_path, delay, named):
    def record(rank, comm, own, size, op, number, end, seconds):
        header = {"id": comm, "rank": own, "n_ranks": size, "nnodes": 2}
        metadata = {"hostname": f"n{rank // 2}", "pid": 100 + rank, "dump_timestamp_us": round(end * 1e6)}
        call = {
            "coll": op,
            "coll_sn": number,
            "coll_msg_size_bytes": 1 << 20,
            "coll_exec_time_us": round(seconds * 1e6),
        }
        return json.dumps({"header": header, "metadata": metadata, "coll_perf": call}, separators=",:")

    files, now = {f"rank{rank}": [] for rank in range(4)}, T0
    for number in range(120):
        late = delay * (number >= 60)
        now += 0.6 + late
        # Rank 1 waits for rank 3 in their own group, and so reaches the others as late as rank 3 does.
        for rank, lines in enumerate(files.values()):
            gather, reduce = 0.01 + late * (rank == 1), 0.03 + late * (rank % 2 == 0)
            lines.append(
                record(rank, f"0xa{rank % 2}", rank // 2, 2, "AllGather", number, now - 0.03, gather)
            )
            lines.append(record(rank, "0xb0", rank, 4, "AllReduce", number, now, reduce))
    assert [incident.culprit.ranks for incident in verdict(tmp_path, files).incidents] == named


def test_slightly_longer_transfers_do_not_explain_longer_steps_without_a_place(tmp_path):
    job = Job().timed(
        80,
        late=lambda rank, number: 0.15 * (number >= 40),
        transfer=lambda name, number: 0.035 if name.startswith("dp") and number >= 40 else 0.015,
    )
    records = {name: lines for name, lines in job.files.items() if name != "train.log"}
    assert not verdict(tmp_path, records).incidents
