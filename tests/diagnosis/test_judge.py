"""Each of the judge's rules, and what an incident then says."""

import pytest

from support.logs import OOM
from support.scenes import Job, fired, only, stamp, steps, time_passes, timeout, verdict

PORT_ERROR = "NET/IB : mlx5_0:1 Got async error event: port error"
KILLED = "failed (exitcode: -9) local_rank: 1 (pid: {}) of binary: python"


def named(incident):
    return incident.cause, incident.culprit.ranks, incident.culprit.hosts


def traceback(rank, error):
    label = "" if rank is None else f"[rank{rank}]: "
    frames = ["Traceback (most recent call last):", '  File "/srv/fit.py", line 7, in <module>', "    fit()"]
    return [label + line for line in (*frames, error)]


def xid(host, second):
    return f"{stamp(second)} {host} kernel: NVRM: Xid (PCI:0000:2b:00): 79, GPU has fallen off the bus."


def test_a_ranks_own_error_explains_why_it_is_behind_even_after_its_peers_timeouts(tmp_path):
    lines = [*map(timeout, (0, 1, 2)), *traceback(3, OOM)]
    incident = only(verdict(tmp_path, Job().run(20).hang(3, 21).files, err=lines))
    assert (*named(incident), incident.reason, incident.action) == ("rank_crashed", [3], ["n1"], "gpu_out_of_memory", "fix")  # fmt: skip


def test_a_kill_after_the_timeouts_is_the_shutdown_even_on_the_rank_that_was_behind(tmp_path):
    lines = [*map(timeout, (0, 1, 2)), KILLED.format(103)]
    assert named(only(verdict(tmp_path, Job().run(20).hang(3, 21).files, err=lines))) == (
        "rank_missing",
        [3],
        ["n1"],
    )


@pytest.mark.parametrize(("second", "cause"), [(19, "rank_crashed"), (61, "link_fault")])
def test_the_earlier_of_a_kill_and_a_port_error_wins(tmp_path, second, cause):
    job = Job(4).run(18)
    job.say(2, PORT_ERROR, 29, "WARN")
    assert (
        verdict(tmp_path, job.files, launcher=[f"{stamp(second)} {KILLED.format(107)}"]).incidents[0].cause
        == cause
    )


def test_a_dead_process_explains_the_retries_towards_its_host_though_it_is_reported_later(tmp_path):
    job = Job(4).run(20)
    for rank in (1, 5):
        job.retry_error(rank, 3, 35)
    incident = only(verdict(tmp_path, job.files, launcher=[f"{stamp(50)} {KILLED.format(103)}"]))
    assert named(incident) == ("rank_crashed", [3], ["n1"])


def test_a_message_that_jobs_survive_never_outranks_a_position(tmp_path):
    job = Job().run(20)
    job.say(0, "Cuda failure 2 'out of memory'", 20.9, "WARN")
    assert named(only(verdict(tmp_path, job.hang(3, 21).files, clock=time_passes(100)))) == (
        "rank_missing",
        [3],
        ["n1"],
    )


def test_a_handled_traceback_does_not_outrank_the_error_that_ended_the_job(tmp_path):
    handled = [
        "Traceback (most recent call last):",
        '  File "/srv/net.py", line 3, in push',
        "TypeError: no token",
    ]
    incident = only(
        verdict(tmp_path, log=[*handled, "going on without it", *traceback(1, "KeyError: 'loss'")])
    )
    assert incident.summary == "rank 1 raised an exception (KeyError at /srv/fit.py:7 in <module>): 'loss'"


def test_faults_that_begin_together_in_two_places_are_two_incidents_and_two_pages(tmp_path):
    job = Job(4).run(20)
    job.say(0, PORT_ERROR, 21, "WARN")
    report = verdict(tmp_path, job.files, kernel=[xid("n2", 21)], clock=time_passes(100))
    assert sorted(map(named, report.incidents)) == [("link_fault", [], ["n0"]), ("rank_crashed", [5], ["n2"])]
    assert [incident.action for incident in report.incidents] == ["drain", "drain"]
    assert len(fired(report, "TrainingIncident")) == 2


def test_hardware_that_fails_later_is_a_lead(tmp_path):
    job = Job(4).run(20)
    job.say(0, PORT_ERROR, 21, "WARN")
    incident = only(verdict(tmp_path, job.files, kernel=[xid("n2", 80)], clock=time_passes(100)))
    assert (named(incident), [lead.hosts for lead in incident.leads]) == (
        ("link_fault", [], ["n0"]),
        [["n2"]],
    )


def test_draining_needs_a_proved_host(tmp_path):
    incident = only(
        verdict(tmp_path, log=traceback(2, "RuntimeError: CUDA error: uncorrectable ECC error encountered"))
    )
    assert (incident.owner, incident.culprit.hosts, incident.action) == ("operator", [], "investigate")


def test_an_error_on_every_rank_accuses_no_host(tmp_path):
    lines = [line for rank in range(4) for line in traceback(rank, "KeyError: 'loss'")]
    incident = only(verdict(tmp_path, Job().files, err=lines))
    assert (named(incident), incident.summary[:16]) == (
        ("rank_crashed", [0, 1, 2, 3], []),
        "every rank (0-3)",
    )


def test_an_error_on_the_ranks_of_one_host_points_at_it(tmp_path):
    lines = [line for rank in (2, 3) for line in traceback(rank, "KeyError: 'loss'")]
    assert [lead.hosts for lead in only(verdict(tmp_path, Job().files, err=lines)).leads] == [["n1"]]


def test_a_page_leaves_out_the_jobs_own_words(tmp_path):
    report = verdict(tmp_path, log=traceback(1, "ValueError: token hunter2 is wrong"))
    assert "hunter2" in only(report).summary
    assert "ValueError" in (page := fired(report, "TrainingIncident")[0].summary)
    assert "hunter2" not in page + only(report).without_message().summary


def test_an_unknown_hang_shows_where_the_ranks_stood_and_who_is_far_behind(tmp_path):
    lines = [timeout(rank, 7 if rank == 1 else 1101, "BROADCAST") for rank in range(4)]
    incident = only(verdict(tmp_path, log=lines))
    assert (incident.cause, [each.ranks for each in incident.positions]) == ("unknown", [[1], [0, 2, 3]])
    (lead,) = incident.leads
    assert (lead.ranks, lead.why) == (
        [1],
        "rank 1 is at collective 7 of the default group, and its peers are past 1,100",
    )


@pytest.mark.parametrize(("had_steps", "reason"), [(False, "timeout_at_start"), (True, "timeout")])
def test_a_timeout_in_the_first_collectives_has_advice_of_its_own(tmp_path, had_steps, reason):
    incident = only(verdict(tmp_path, log=[*steps(3 * had_steps), timeout(0, 2), timeout(1, 2)]))
    assert (incident.reason, "nccl-tests" in incident.next_step) == (reason, not had_steps)


@pytest.mark.parametrize(("network", "tool"), [("Socket", "iperf3"), ("IB", "ib_write_bw")])
def test_the_advice_on_a_network_error_fits_the_network(tmp_path, network, tool):
    job = Job(2, 1)
    for rank in range(2):
        job.say(rank, f"Using network {network}", 0)
    error = "[rank0]: RuntimeError: NCCL error: remote process exited or there was a network error"
    assert tool in only(verdict(tmp_path, job.run(20).files, err=[error])).next_step


def test_a_kernels_log_by_itself_tells_of_a_failed_gpu(tmp_path):
    incident = only(verdict(tmp_path, messages=[xid("n2", 5)]))
    assert (*named(incident), incident.action) == ("rank_crashed", [], ["n2"], "drain")


def test_an_xid_series_that_appears_on_a_known_gpu_is_new(tmp_path):
    def sample(name, value, second):
        labels = 'gpu="1",pci_bus_id="00000000:2B:00.0",Hostname="n1"'
        return f"DCGM_FI_DEV_{name}{{{labels}}} {value} {(1_780_000_000 + second) * 1000}"

    def culprit(folder, first_xid_at):
        lines = [sample(name, 79, at) for at in (5, 21) for name in ("GPU_UTIL", "XID_ERRORS") if "UTIL" in name or at >= first_xid_at]  # fmt: skip
        return only(
            verdict(tmp_path / folder, Job().run(20).files, dcgm=lines, clock=time_passes(100))
        ).culprit.ranks

    assert (culprit("new", 21), culprit("old", 5)) == ([3], [])


def exit_report(second, rank, code=1):
    """What torchrun prints for a rank of ``Job(4)``."""
    return [
        f"{stamp(second)} failed (exitcode: {code}) local_rank: {rank % 2} (pid: {100 + rank}) of binary: python"
    ]


@pytest.mark.parametrize(("exit_at", "culprit"), [(300, [3]), (55, [6])])
def test_an_error_with_no_time_is_dated_by_its_process_exit(tmp_path, exit_at, culprit):
    lines = [*traceback(6, "RuntimeError: CUDA error: unspecified launch failure"), *exit_report(exit_at, 6)]
    assert (
        verdict(tmp_path, Job(4).run(20).hang(3, 21).files, err=lines).incidents[0].culprit.ranks == culprit
    )


def test_a_late_signal_that_the_process_itself_tells_of_is_no_earlier_for_that(tmp_path):
    lines = [
        "[n3:106  :0:106] Caught signal 11 (Segmentation fault: address not mapped)",
        *exit_report(50, 6, -11),
    ]
    assert only(verdict(tmp_path, Job(4).run(20).hang(3, 21).files, err=lines)).culprit.ranks == [3]


def test_a_death_that_no_time_orders_is_a_lead_and_no_victim(tmp_path):
    report = verdict(tmp_path, Job(4).run(20).files, err=traceback(6, OOM), kernel=[xid("n0", 21)])
    assert (only(report).culprit.ranks, [lead.ranks for lead in only(report).leads]) == ([1], [[6]])
    assert 6 not in only(report).victims.ranks


@pytest.mark.parametrize(("function", "incidents"), [("save_model", 1), ("shutdown", 0)])
def test_a_lost_connection_after_the_last_step_fails_a_job_only_in_a_save(tmp_path, function, incidents):
    lines = [
        line.replace("<module>", function) for line in traceback(0, "BrokenPipeError: [Errno 32] Broken pipe")
    ]
    assert len(verdict(tmp_path, log=[*steps(20), "Training completed!", *lines]).incidents) == incidents


def test_a_port_error_fails_a_job_only_if_all_its_output_ends_there(tmp_path):
    job = Job()
    job.say(2, PORT_ERROR, 20.5, "WARN")
    assert only(verdict(tmp_path / "cut", job.files, train=steps(20))).cause == "link_fault"
    went_on = verdict(tmp_path / "whole", job.files, train=steps(90))
    assert not went_on.incidents
    assert not fired(went_on, "TrainingIncident")


def test_a_launchers_own_log_joins_the_job_whose_process_it_names(tmp_path):
    table = ["  host      : n3", "  rank      : 6 (local_rank: 0)", "  exitcode  : -11 (pid: 106)"]
    job = Job(4).run(20)
    files = {f"rank_{rank}.log": [*lines, "[rank0]: hello"][: len(lines) + (rank == 0)] for rank, lines in enumerate(job.files.values())}  # fmt: skip
    report = verdict(
        tmp_path, files, agent_3=[*exit_report(21, 6, -11), *table], agent_0=exit_report(900, 0, -6)
    )
    assert report.incidents[0].culprit.hosts == ["n3"]
    assert any(
        {"agent_3", "rank_6.log"} <= {s.rpartition("/")[2] for s in job.sources} for job in report.jobs
    )


def test_a_log_with_every_line_twice_is_one_job(tmp_path):
    files = {
        name: [line for line in lines for _ in (1, 2)]
        for name, lines in Job().run(20).hang(3, 21).files.items()
    }
    report = verdict(tmp_path, files, err=[timeout(0)])
    assert (len(report.jobs), only(report).culprit.ranks) == (1, [3])


@pytest.mark.parametrize(("second", "causes"), [(40, []), (900, ["rank_crashed"])])
def test_completed_excuses_a_kill_at_shutdown_and_not_in_a_later_stage(tmp_path, second, causes):
    log = [*steps(20), f"{stamp(21)} Training completed!", *exit_report(second, 1, -9)]
    assert [incident.cause for incident in verdict(tmp_path, log=log).incidents] == causes


def test_a_summary_says_the_line_of_an_error_that_is_no_exception(tmp_path):
    line = "[rank1]:[E401 07:37:04.815 Group.cpp:12] [PG ID 0] Could not abort: CUDA error: invalid device ordinal"
    incident = only(verdict(tmp_path, log=[line]))
    assert incident.summary.endswith(": Could not abort: CUDA error: invalid device ordinal")
    assert "abort" not in incident.without_message().summary


def test_a_warning_after_the_end_starts_no_job(tmp_path):
    late = "n0:7:7 [0] misc/socket.cc:581 NCCL WARN socket state (9) is not ready"
    assert [job.state for job in verdict(tmp_path, log=[*steps(20), "Training completed!", late]).jobs] == [
        "completed"
    ]


@pytest.mark.parametrize(("count", "incidents"), [(0, 1), (20, 0)])
def test_a_log_that_ends_with_a_lost_peer_has_failed_if_it_had_not_begun(tmp_path, count, incidents):
    lost = "n0:7:9 [0] misc/socket.cc:72 NCCL WARN socketProgress: Connection closed by remote peer n1<46776>"
    assert len(verdict(tmp_path, log=[*steps(count), lost]).incidents) == incidents


def test_a_step_number_that_goes_back_gives_no_step_time(tmp_path):
    log = [
        f"{stamp(second)} step {number} | loss 2.5" for second, number in ((0, 8), (1, 9), (2, 10), (500, 1))
    ]
    assert verdict(tmp_path, log=[*log, f"{stamp(900)} step 0 | loss 2.5"]).jobs[0].step_seconds == 1
