"""SilentStall: when a silence is a stall, and when it is not."""

import pytest

from support.scenes import (
    T0,
    Job,
    event,
    fired,
    only,
    sample,
    stamp,
    step,
    steps,
    time_passes,
    timeout,
    verdict,
)


def stalls(tmp_path, *parts, until, **files):
    return fired(verdict(tmp_path, *parts, clock=time_passes(until), **files), "SilentStall")


@pytest.mark.parametrize("seconds", [0.2, 1, 2])
def test_a_stall_fires_within_ten_seconds_for_steps_of_up_to_two(tmp_path, seconds):
    (alert,) = stalls(tmp_path, train=steps(30, seconds), until=100)
    assert 5 <= round(alert.fired_at - T0 - 30 * seconds, 3) <= 10
    assert alert.severity == "warning"


def test_collective_lines_alone_are_enough(tmp_path):
    (alert,) = stalls(tmp_path, Job().run(30).files, until=60)
    assert alert.fired_at == pytest.approx(T0 + 30.5 + 5)


def test_the_limit_grows_with_long_steps(tmp_path):
    (alert,) = stalls(tmp_path, train=steps(15, 40), until=800)
    assert alert.fired_at == T0 + 15 * 40 + 120


def test_the_end_of_a_file_is_no_stall(tmp_path):
    assert not verdict(tmp_path, Job().run(30).files, train=steps(30)).alerts


def test_start_up_may_be_silent_for_ten_minutes_and_no_longer(tmp_path):
    (alert,) = stalls(tmp_path, train=steps(3), until=700)
    assert alert.fired_at == T0 + 3 + 600


def test_a_checkpoint_is_excused_until_its_end_line(tmp_path):
    save = [
        f"{stamp(20.1)} saving checkpoint at iteration 20 to /c",
        f"{stamp(200)} successfully saved checkpoint from iteration 20 to /c",
    ]
    (alert,) = stalls(tmp_path, train=steps(20) + save, until=260)
    assert alert.fired_at == T0 + 205


def test_frequent_checkpoints_do_not_blunt_the_limit(tmp_path):
    lines = []
    for round_ in range(4):
        start, last = 60 * round_, 20 * round_ + 20
        lines += steps(20, start=start, first=last - 19)
        lines += [f"{stamp(start + 20.1)} saving checkpoint at iteration {last} to /c"]
        lines += [f"{stamp(start + 59.9)} successfully saved checkpoint from iteration {last} to /c"]
    (alert,) = stalls(tmp_path, train=lines + steps(5, start=240, first=81), until=300)
    assert alert.fired_at == T0 + 250


@pytest.mark.parametrize(
    "ending",
    [
        "[after training is done] datetime: x",
        "slurmstepd: error: *** JOB 1 ON n0 CANCELLED AT x ***",
        step(21, 21, total=21),
    ],
)
def test_a_job_that_has_ended_is_not_stalled(tmp_path, ending):
    report = verdict(tmp_path, train=[*steps(20), ending], clock=time_passes(900))
    assert not report.alerts
    assert not report.incidents


def test_closing_every_communicator_ends_a_job(tmp_path):
    job = Job().run(20)
    for rank in range(4):
        job.say(rank, f"comm 0x5500 rank {rank} nranks 4 cudaDev 0 busId 1b000 - Abort COMPLETE", 21)
    assert not stalls(tmp_path, job.files, until=100)


def test_one_signal_going_quiet_while_another_goes_on_is_no_stall(tmp_path):
    assert not stalls(tmp_path, Job().run(15).files, train=steps(100), until=100)


def test_a_pause_that_ends_resolves_and_a_second_one_fires_again(tmp_path):
    lines = steps(20) + steps(20, start=40, first=21) + steps(5, start=80, first=41)
    report = verdict(tmp_path, train=lines)
    assert [(a.fired_at - T0, a.state) for a in report.alerts] == [(25, "resolved"), (65, "resolved")]
    assert not report.incidents


def test_a_pause_that_keeps_coming_back_becomes_normal(tmp_path):
    lines = [line for n in range(8) for line in steps(20, start=35 * n, first=20 * n + 1)]
    assert len(verdict(tmp_path, train=lines).alerts) == 3


def test_a_stall_with_nothing_to_show_that_the_job_is_there_never_pages(tmp_path):
    report = verdict(tmp_path, train=steps(20), clock=time_passes(300))
    assert (only(report).cause, only(report).severity) == ("unknown", "warning")
    assert any("still there" in spot for spot in report.blind_spots)


@pytest.mark.parametrize(("until", "severity"), [(70, "warning"), (100, "critical")])
def test_a_rank_that_is_behind_is_named_at_once_and_pages_after_a_minute(tmp_path, until, severity):
    report = verdict(tmp_path, Job().run(20).hang(1, 21).files, clock=time_passes(until))
    assert (only(report).culprit.ranks, only(report).severity) == ([1], severity)
    assert bool(fired(report, "TrainingIncident")) == (severity == "critical")


def test_busy_gpus_show_that_a_stalled_job_is_still_there(tmp_path):
    gpus = [
        event("gpu", second, f"n{h}", index=g, utilisation=1.0)
        for second in range(0, 100, 5)
        for h in (0, 1)
        for g in (0, 1)
    ]
    incident = only(verdict(tmp_path, Job().run(20).files, gpus=gpus))
    assert incident.severity == "critical"
    assert "100% busy with no progress" in incident.summary


def test_a_timeout_is_a_critical_stall_even_with_no_times(tmp_path):
    (alert,) = fired(verdict(tmp_path, log=[timeout(0)]), "SilentStall")
    assert (alert.severity, alert.fired_at) == ("critical", None)


def traffic(stops, until, device="mlx5_0"):
    return [
        sample("port_rcv_packets", 10**6 * min(s, stops), s, host, device)
        for s in range(until)
        for host in ("n0", "n1")
    ]


def test_rdma_traffic_shows_a_stall_when_the_logs_are_silent(tmp_path):
    (alert,) = fired(verdict(tmp_path, Job().files, nics=traffic(60, 100)), "SilentStall")
    assert 60 <= alert.fired_at - T0 <= 70


def test_counters_that_stop_coming_are_no_stall(tmp_path):
    assert not stalls(tmp_path, Job().files, nics=traffic(99, 60), until=200)


def test_traffic_that_goes_on_excuses_step_lines_stuck_in_a_buffer(tmp_path):
    assert not fired(verdict(tmp_path, Job().files, train=steps(30), nics=traffic(999, 100)), "SilentStall")


def test_traffic_that_goes_on_excuses_collective_lines_lost_to_cuda_graphs(tmp_path):
    assert not fired(verdict(tmp_path, Job().run(30).files, nics=traffic(999, 100)), "SilentStall")


def test_traffic_on_a_nic_that_the_job_does_not_use_hides_no_stall(tmp_path):
    nics = {"own": traffic(30, 100), "storage": traffic(999, 100, "mlx5_9")}
    (alert,) = fired(verdict(tmp_path, Job().files, nics, train=steps(30)), "SilentStall")
    assert alert.fired_at - T0 <= 40


@pytest.mark.parametrize(("until", "severity"), [(200, "warning"), (700, "critical")])
def test_traffic_hides_no_stall_of_both_trainer_and_nccl_but_may_be_a_save(tmp_path, until, severity):
    report = verdict(tmp_path, Job().run(30).hang(1, 31).files, train=steps(30), nics=traffic(999, until))
    assert fired(report, "SilentStall")[0].fired_at - T0 <= 100
    assert (only(report).culprit.ranks, only(report).severity) == ([1], severity)


def test_another_jobs_later_log_does_not_stall_this_one(tmp_path):
    later = {
        f"b/{name}": lines
        for name, lines in Job(seed=2, pid=200, start=5000).run(20, start=5001).files.items()
    }
    assert not verdict(tmp_path, Job().run(20).files, later).alerts
