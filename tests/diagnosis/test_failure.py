"""Hangs, crashes, link and set-up faults: who is named, and who must not be."""

import json
import pickle

import pytest

from support.fake_ras import communicator, json_report, text_report
from support.scenes import Job, event, fired, only, stamp, steps, time_passes, timeout, verdict

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def stalled(tmp_path, job, *parts, **files):
    return only(verdict(tmp_path, job.files, *parts, clock=time_passes(100), **files))


def named(incident):
    return incident.cause, incident.culprit.ranks, incident.culprit.hosts


@pytest.mark.parametrize("splits", [False, True])
def test_the_culprit_is_behind_and_waits_for_nobody(tmp_path, splits):
    incident = stalled(tmp_path, Job(3, splits=splits).run(20).hang(3, 21))
    assert named(incident) == ("rank_missing", [3], ["n1"])
    assert incident.victims.ranks == [0, 1, 2, 4, 5]
    assert (incident.ranks_seen, incident.ranks_expected) == (6, 6)


def test_evidence_is_the_line_itself(tmp_path):
    for evidence in stalled(tmp_path, Job().run(20).hang(3, 21)).evidence:
        with open(evidence.source) as file:
            assert file.read().split("\n")[evidence.line - 1] == evidence.text


def test_several_culprits_are_all_named(tmp_path):
    job = Job(3).run(20)
    for rank in (1, 3, 4, 5):
        job.call(rank, "tp", 21)
    assert stalled(tmp_path, job).culprit.ranks == [0, 2]


def test_a_pipeline_is_followed_through_send_and_recv(tmp_path):
    job = Job(3, 1).run(20)
    job.call(1, "dp", 21, "Recv", root=0)
    job.call(2, "dp", 21, "Recv", root=1)
    assert stalled(tmp_path, job).culprit.ranks == [0]


def test_the_partner_of_an_absent_culprit_is_not_accused(tmp_path):
    job = Job().run(20).hang(3, 21)
    del job.files["nccl/3.log"]
    incident = stalled(tmp_path, job)
    assert named(incident) == ("unknown", [], [])
    assert "rank 2 on n1 is behind, but may be waiting" in incident.summary


def test_a_log_that_was_not_read_from_its_start_is_not_counted(tmp_path):
    job = Job().run(20)
    job.files["nccl/1.log"] = job.files["nccl/1.log"][20:]
    assert named(stalled(tmp_path, job)) == ("unknown", [], [])


def test_a_rank_without_coll_lines_is_not_behind(tmp_path):
    job = Job().run(40)
    job.files["nccl/1.log"] = [line for line in job.files["nccl/1.log"] if "opCount" not in line]
    assert named(stalled(tmp_path, job)) == ("unknown", [], [])


def test_a_torn_line_makes_its_files_counts_useless(tmp_path):
    job = Job().run(20)
    job.files["nccl/1.log"][20] = job.files["nccl/1.log"][20][:110]
    assert named(stalled(tmp_path, job)) == ("unknown", [], [])


def test_logs_cut_at_different_points_are_no_incident_but_a_hint(tmp_path):
    report = verdict(tmp_path, Job().run(20).hang(3, 21).files)
    assert not report.incidents
    assert any("rank 3 on n1 behind" in spot for spot in report.blind_spots)


@pytest.mark.parametrize("odd", [{"op": "Broadcast"}, {"count": 512}])
@pytest.mark.parametrize(("hosts", "culprit", "ranks"), [(4, 0, [0]), (4, 2, [2]), (2, 1, [])])
def test_a_mismatch_blames_a_strict_minority_only(tmp_path, odd, hosts, culprit, ranks):
    job = Job(hosts, 1).run(20)
    for rank in range(hosts):
        job.call(rank, "dp", 21, **(odd if rank == culprit else {}))
        job.call(rank, "dp", 21.1)
    incident = stalled(tmp_path, job)
    assert (incident.cause, incident.culprit.ranks, incident.severity) == (
        "collective_mismatch",
        ranks,
        "critical",
    )


def test_a_disagreement_that_the_job_ran_on_from_is_a_lost_line(tmp_path):
    job = Job(4, 1)
    for rank in range(3):
        job.call(rank, "dp", 0.5, "Broadcast")
    assert named(stalled(tmp_path, job.run(40))) == ("unknown", [], [])


@pytest.mark.parametrize(
    ("odd", "usual", "expected"),
    [
        ({"op": "BROADCAST"}, {}, ("collective_mismatch", [2])),
        ({"numel": 9}, {}, ("collective_mismatch", [2])),
        ({"op": "ALLTOALL_BASE", "numel": 9}, {"op": "ALLTOALL_BASE"}, ("unknown", [])),
        ({"op": "SEND"}, {"op": "RECV"}, ("unknown", [])),
    ],
)
def test_watchdog_lines_show_a_mismatch_where_ranks_must_agree(tmp_path, odd, usual, expected):
    lines = [timeout(rank, **(odd if rank == 2 else usual)) for rank in range(4)]
    assert named(only(verdict(tmp_path, log=lines)))[:2] == expected


def test_a_rank_whose_output_is_absent_is_not_thereby_missing(tmp_path):
    assert named(only(verdict(tmp_path, Job().files, err=[timeout(rank) for rank in (0, 1, 2)]))) == (
        "unknown",
        [],
        [],
    )


def test_a_save_that_never_ends_while_all_others_time_out(tmp_path):
    lines = [*steps(12), "Saving checkpoint to /c", *(timeout(rank) for rank in (1, 2, 3))]
    assert named(only(verdict(tmp_path, Job().files, train=lines))) == ("checkpoint", [0], ["n0"])


@pytest.mark.parametrize(
    "error", [OOM, "RuntimeError: CUDA error: uncorrectable ECC error encountered", "KeyError: 'labels'"]
)
def test_the_rank_that_failed_first_outranks_those_that_timed_out(tmp_path, error):
    lines = [
        f"[rank2]: {error}",
        timeout(0),
        timeout(1),
        "[rank1]: RuntimeError: CUDA error: unspecified launch failure",
    ]
    assert named(only(verdict(tmp_path, Job().files, err=lines))) == ("rank_crashed", [2], ["n1"])


def test_torchruns_table_ties_a_killed_pid_to_its_rank(tmp_path):
    lines = [
        "[rank0]: RuntimeError: Connection reset by peer",
        "E0407 03:11:53.918000 9 api.py:869] failed (exitcode: -9) local_rank: 1 (pid: 4242) of binary: python",
        "Root Cause (first observed failure):", "[0]:", "  host      : n7.example", "  rank      : 5 (local_rank: 1)",
        "  exitcode  : -9 (pid: 4242)",
    ]  # fmt: skip
    assert named(only(verdict(tmp_path, log=lines))) == ("rank_crashed", [5], ["n7"])


def test_an_error_that_the_job_outlives_is_no_incident(tmp_path):
    report = verdict(tmp_path, train=[*steps(15), f"[rank2]: {OOM}", *steps(15, start=15, first=16)])
    assert (report.incidents, report.alerts) == ([], [])


def test_a_caught_exception_and_a_short_pause_do_not_page(tmp_path):
    lines = [*steps(15), "[rank2]: OSError: busy, will retry", *steps(15, start=35, first=16)]
    report = verdict(tmp_path, train=lines, clock=time_passes(50))
    assert [alert.severity for alert in report.alerts] == ["warning"]


@pytest.mark.parametrize(
    "end", ["Training completed", "slurmstepd: error: *** JOB 1 ON n0 CANCELLED AT x ***"]
)
def test_errors_after_the_end_are_teardown_noise(tmp_path, end):
    assert not verdict(
        tmp_path,
        log=[
            *steps(15),
            end,
            "[rank1]: RuntimeError: NCCL error: remote process exited or there was a network error",
        ],
    ).incidents


@pytest.mark.parametrize(
    ("second", "host", "pci", "ranks"),
    [(21, "n1", "2b", [3]), (21, "n1", "9b", []), (21, "n9", "2b", []), (-9000, "n1", "2b", [])],
)
def test_an_xid_counts_only_on_a_ranks_own_gpu_at_the_right_time(tmp_path, second, host, pci, ranks):
    line = f"{stamp(second)} {host} kernel: NVRM: Xid (PCI:0000:{pci}:00): 79, GPU has fallen off the bus."
    assert stalled(tmp_path, Job().run(20), kernel=[line]).culprit.ranks == ranks


@pytest.mark.parametrize(("before", "ranks"), [(0, [3]), (79, [])])
def test_an_exporters_xid_counts_when_it_is_new(tmp_path, before, ranks):
    gpus = [
        event("gpu", second, "n1", index=1, bus_id="2b000", xid=xid)
        for second, xid in ((5, before), (21, 79))
    ]
    assert stalled(tmp_path, Job().run(20), gpus=gpus).culprit.ranks == ranks


@pytest.mark.parametrize(
    ("pairs", "cause", "hosts", "devices"),
    [
        ([(1, 3), (3, 5)], "link_fault", ["n1"], ["mlx5_1"]),
        ([(1, 3), (4, 2)], "link_fault", ["n1"], []),
        ([(1, 3), (3, 1)], "transport_error", [], []),
        ([(1, 3), (4, 6)], "transport_error", [], []),
    ],
    ids=["one NIC", "one host", "a lone pair", "nothing in common"],
)
def test_retry_errors_name_only_an_endpoint_common_to_all(tmp_path, pairs, cause, hosts, devices):
    job = Job(4).run(20).hang(0, 21)
    for rank, peer in pairs:
        job.retry_error(rank, peer, 50)
    incident = stalled(tmp_path, job)
    assert (*named(incident), incident.culprit.devices) == (cause, [], hosts, devices)


@pytest.mark.parametrize(
    ("device", "second", "hosts"), [("mlx5_0", 21, ["n1"]), ("mlx5_7", 21, []), ("mlx5_0", 2, [])]
)
def test_a_port_error_counts_if_the_port_is_used_and_the_job_then_stops(tmp_path, device, second, hosts):
    job = Job().run(20)
    job.files["events.log"] = [
        f"{stamp(second)} n1:102:9 [0] net_ib.cc:1 NCCL WARN NET/IB : {device}:1 Got async error event: port error"
    ]
    assert stalled(tmp_path, job).culprit.hosts == hosts


def test_a_link_that_the_switch_saw_go_down_is_traced_to_its_nic(tmp_path):
    telemetry = [
        event("link", 0, "n1", device="mlx5_1", port="1", netdev="ens1"),
        event("neighbour", 0, switch="leaf2", port="swp3", remote_host="n1", remote_port="ens1"),
        *(event("link", second, switch="leaf2", port="swp3", up=second < 21) for second in (1, 21)),
    ]
    incident = stalled(tmp_path, Job().run(20), telemetry=telemetry)
    assert (incident.cause, str(incident.culprit)) == ("link_fault", "mlx5_1 on n1, leaf2:swp3")


@pytest.mark.parametrize(
    ("network", "reasons"), [("IB", ["gpudirect_off"]), ("Socket", []), ("FastSocket", [])]
)
@pytest.mark.parametrize(
    "said",
    ["Channel 00/0 : 1[0] -> 0[0] [receive] via NET/{}/0", "Connected all rings, use ring PXN 0 GDR 0"],
)
def test_only_an_rdma_network_can_lack_gpudirect(tmp_path, network, reasons, said):
    lines = [
        f"{host}:7:7 [0] NCCL INFO {words}"
        for host in ("n1", "n2")
        for words in (f"Using network {network}", said.format(network))
    ]
    assert [incident.reason for incident in verdict(tmp_path, {"job.log": lines}).incidents] == reasons


def dump(queued, finished):
    entries = [
        {"record_id": seq - 1, "process_group": ("0", "default_pg"), "collective_seq_id": seq, "is_p2p": False,
         "profiling_name": "nccl:all_reduce", "input_sizes": [[8]], "input_dtypes": ["Float"],
         "state": "completed" if seq <= finished else "scheduled", "retired": seq <= finished}
        for seq in range(1, queued + 1)
    ]  # fmt: skip
    return pickle.dumps(
        {"version": "2.10", "pg_config": {"0": {"name": "0", "ranks": "[0, 1, 2, 3]"}}, "entries": entries}, 2
    )


def dumped(tmp_path, *dumps):
    for rank, data in enumerate(dumps):
        (tmp_path / f"trace_rank_{rank}").write_bytes(data)
    return verdict(tmp_path)


@pytest.mark.parametrize(
    "odd",
    [dump(4, 4), dump(0, 0), dump(5, 3)],
    ids=["never called", "empty", "stuck on what its peers finished"],
)
def test_dumps_name_the_rank_that_holds_the_others_up(tmp_path, odd):
    assert named(only(dumped(tmp_path, dump(5, 4), dump(5, 4), odd, dump(5, 4)))) == ("rank_missing", [2], [])


def test_a_dump_of_open_calls_only_gives_no_count_for_a_rank_that_has_none(tmp_path):
    def only_open(data):
        whole = pickle.loads(data)
        return pickle.dumps(
            whole | {"entries": [each for each in whole["entries"] if not each["retired"]]}, 2
        )

    incident = only(dumped(tmp_path, *map(only_open, [dump(5, 4), dump(5, 4), dump(4, 4), dump(5, 4)])))
    assert incident.summary == "rank 2 has no call open in group 0, while its peers wait in collective 5"
    assert incident.evidence[0].note == "rank 2"


def test_dumps_of_a_finished_job_are_no_incident(tmp_path):
    assert not dumped(tmp_path, *[dump(5, 5)] * 4).incidents


@pytest.mark.parametrize(
    "bad", [dump(5, 4)[:200], pickle.dumps({"entries": [range(3)]}, 2)], ids=["cut short", "names a class"]
)
def test_a_bad_dump_is_reported_and_the_other_ranks_are_still_judged(tmp_path, bad):
    report = dumped(tmp_path, bad, dump(5, 4), dump(4, 4), dump(5, 4))
    assert only(report).culprit.ranks == [2]
    assert any(spot.startswith("skipped") and "trace_rank_0" in spot for spot in report.blind_spots)


def ras(counts, text):
    report = text_report(counts) if text else json_report(communicator(counts))
    return [report if isinstance(report, str) else json.dumps(report, indent=2)]


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize(("second", "ranks"), [([9, 9, 8, 9], [[2]]), ([15, 15, 14, 15], []), (None, [])])
def test_saved_ras_reports_prove_a_hang_only_with_the_same_counts_twice(tmp_path, text, second, ranks):
    later = {"second": [ras(second, text)[0].replace(":30:", ":31:")]} if second else {}
    report = verdict(tmp_path, later, first=ras([9, 9, 8, 9], text))
    assert [incident.culprit.ranks for incident in report.incidents] == ranks


def test_a_process_that_ras_calls_dead_has_crashed(tmp_path):
    assert named(only(verdict(tmp_path, report=ras([9, "dead", 9], False))))[:2] == ("rank_crashed", [1])


@pytest.mark.parametrize(
    ("networks", "hosts"), [(("IB", "Socket", "IB"), [["n1"]]), (("Socket",) * 3, []), (("IB",) * 3, [])]
)
def test_sockets_are_a_fault_only_where_rdma_exists(tmp_path, networks, hosts):
    job = Job(3, 1)
    for rank, network in enumerate(networks):
        job.say(rank, f"Using network {network}", 0)
    report = verdict(tmp_path, job.run(20).files)
    assert [incident.culprit.hosts for incident in report.incidents] == hosts
    assert not fired(report, "TrainingIncident")


@pytest.mark.parametrize(("versions", "hosts"), [((19, 20, 19), ["n1"]), ((19, 20), [])])
def test_mixed_versions_blame_the_minority(tmp_path, versions, hosts):
    job = Job(len(versions), 1)
    for rank, minor in enumerate(versions):
        job.say(rank, f"NCCL version 2.{minor}.3+cuda12.4", 0)
    incident = only(verdict(tmp_path, job.files))
    assert (incident.cause, incident.culprit.hosts) == ("misconfiguration", hosts)


@pytest.mark.parametrize(("ran", "cause"), [(0, "misconfiguration"), (20, "transport_error")])
def test_a_queue_pair_failure_is_a_wrong_gid_only_at_start_up(tmp_path, ran, cause):
    job = Job().run(ran)
    job.say(2, "Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_0:1", ran + 1, "WARN")
    assert only(verdict(tmp_path, job.files)).cause == cause


def test_a_communicator_that_never_forms_names_the_process_that_never_started_it(tmp_path):
    job = Job(3, 1)
    for rank, lines in enumerate(job.files.values()):
        lines[2:] = [lines[2].replace("Init COMPLETE", "Init START")] * (rank != 1)
    log = [line for lines in job.files.values() for line in lines]
    assert named(only(verdict(tmp_path, log=log, clock=time_passes(700)))) == ("rank_missing", [1], ["n1"])


def test_a_log_that_was_copied_earlier_than_its_peers_accuses_nobody(tmp_path):
    job = Job().run(60)
    for rank in (2, 3):
        job.files[f"nccl/{rank}.log"] = job.files[f"nccl/{rank}.log"][:-40]
    report = verdict(tmp_path, job.files, clock=time_passes(200))
    assert (only(report).cause, only(report).severity, only(report).culprit.ranks) == (
        "unknown",
        "warning",
        [],
    )
    assert any("ends while its peers go on" in spot for spot in report.blind_spots)


def test_long_steps_with_no_step_lines_do_not_outlive_a_crash(tmp_path):
    job = Job().run(15, seconds=40).hang(3, 601)
    lines = [f"{stamp(582)} {OOM}", f"{stamp(590)} failed (exitcode: 1) local_rank: 1 (pid: 103)"]
    assert only(verdict(tmp_path, job.files, err=lines)).cause == "rank_crashed"
