"""Silence that something explains raises nothing, and no explanation hides a hang."""

import pytest

from fabricwatch.config import Config
from fabricwatch.engine import Engine
from support.logs import read, tables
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
    timeout,
    verdict,
)


def watch(tmp_path, *parts, until, alive=True, **files):
    """The verdict on four ranks whose processes are seen to live, while time passes."""
    files["proc"] = [process(rank, 1) for rank in range(4) if alive] + files.get("proc", [])
    return verdict(tmp_path, *parts, clock=time_passes(until), **files)


def time_passes(until):
    return [
        sample("link_downed", 0, second, "elsewhere") for second in (*range(0, until, 4 + until // 40), until)
    ]


def process(rank, second, state=None):
    return event("process", second, f"n{rank // 2}", pid=100 + rank, alive=True, state=state)


def times(report, name):
    return [round(alert.fired_at - T0) for alert in fired(report, name)]


def is_calm(report):
    return (report.alerts, report.incidents) == ([], [])


# ---- Servers


def vllm(second, tokens, running, engine=0, cache=1.0):
    return (
        f"{stamp(second)} INFO [loggers.py:123] Engine {engine:03}: Avg prompt throughput: 0.0 tokens/s, "
        f"Avg generation throughput: {tokens:.1f} tokens/s, Running: {running} reqs, Waiting: 0 reqs, "
        f"GPU KV cache usage: {cache * bool(running):.1f}%"
    )


BUSY = [vllm(second, 900, 4) for second in (5, 15, 25)]
SGLANG = "Decode batch. #running-req: 3, #token: 40, gen throughput (token/s): 90.1, #queue-req: 0"
IDLE_SERVERS = {
    "says so once": [*BUSY, vllm(35, 450, 0), vllm(45, 0, 0)],
    "says so for ever": BUSY + [vllm(second, 0, 0) for second in range(35, 900, 10)],
    "never had a request": [f"{stamp(31)} INFO Starting vLLM API server 0 on http://0.0.0.0:8000"],
    "never says so": [f"{stamp(second)} {SGLANG}" for second in range(2, 31)],
    "has only its web server's line": [f"{stamp(1)} INFO:     Application startup complete."],
    "serves from CUDA graphs": [vllm(second, 900, 4) for second in range(5, 900, 10)],
    "gets a long prompt at last": [*BUSY, vllm(35, 0, 0), vllm(880, 0, 1), vllm(890, 5, 1)],
    "reads one prompt for minutes": [*BUSY, vllm(35, 0, 1, cache=1.8), vllm(345, 9, 0), vllm(355, 0, 0)],
    "reports while it reads": BUSY + [vllm(second, 0, 1, cache=second / 10) for second in range(35, 900, 10)],
}


@pytest.mark.parametrize("lines", IDLE_SERVERS.values(), ids=IDLE_SERVERS)
def test_a_server_that_is_idle_or_at_work_is_not_stalled(tmp_path, lines):
    assert is_calm(watch(tmp_path, Job().run(30).files, server=lines, until=900))


STUCK_SERVERS = {
    "reports no tokens": BUSY + [vllm(second, 0, 4) for second in range(35, 120, 10)],
    "stops reporting": BUSY,
    "has another engine that is idle": BUSY + [vllm(second, 0, 0, engine=1) for second in range(35, 120, 10)],
}


@pytest.mark.parametrize("lines", STUCK_SERVERS.values(), ids=STUCK_SERVERS)
def test_a_server_with_requests_and_no_tokens_pages(tmp_path, lines):
    (page,) = times(watch(tmp_path, Job().run(30).files, server=lines, until=120), "TrainingIncident")
    assert 90 <= page <= 96


def test_a_server_that_hangs_in_a_long_prompt_stalls_after_the_allowance(tmp_path):
    report = watch(tmp_path, Job().run(30).files, server=[*BUSY, vllm(35, 0, 1, cache=1.8)], until=800)
    assert times(report, "SilentStall") == [635]


def test_a_prompt_that_no_longer_fills_the_cache_is_a_stall(tmp_path):
    lines = BUSY + [vllm(second, 0, 1, cache=1.8) for second in range(35, 120, 10)]
    (stall,) = times(watch(tmp_path, Job().run(30).files, server=lines, until=120), "SilentStall")
    assert stall <= 50


def test_a_saved_log_with_vllms_own_stamps_shows_a_hang_and_its_last_work(tmp_path):
    lines = [
        f"INFO 03-02 14:{minute:02}:00 " + vllm(0, 900 * (minute < 12), 4).partition(" INFO ")[2]
        for minute in range(10, 20)
    ]
    incident = only(verdict(tmp_path, server=lines))
    assert [evidence.text for evidence in incident.evidence] == [lines[1]]
    assert (incident.harm.hang_seconds, incident.harm.redone_seconds) == (480, 0)


def test_the_time_for_which_a_server_was_idle_before_it_died_is_no_harm(tmp_path):
    death = f"{stamp(500)} torch.OutOfMemoryError: CUDA out of memory."
    assert only(verdict(tmp_path, server=[*IDLE_SERVERS["says so once"], death])).harm is None


def test_a_server_outlives_an_error_that_it_caught(tmp_path):
    caught = f"{stamp(26)} torch.OutOfMemoryError: CUDA out of memory."
    assert is_calm(
        verdict(tmp_path, server=[*BUSY, caught, *(vllm(at, 900, 4) for at in range(35, 200, 10))])
    )


def test_a_saved_log_with_no_times_still_shows_that_the_job_is_a_server(tmp_path):
    lines = [vllm(0, 900, 4).partition("] ")[2]]
    assert is_calm(watch(tmp_path, Job().run(30).run(5, start=200).files, server=lines, until=0))


def test_a_server_that_seems_idle_pages_if_a_rank_is_behind(tmp_path):
    job = Job().run(30).run(1, start=200).hang(1, 201)
    report = watch(tmp_path, job.files, server=IDLE_SERVERS["says so once"], until=300)
    assert (only(report).culprit.ranks, only(report).severity) == ([1], "critical")


def test_a_web_server_in_a_job_that_is_starting_takes_no_allowance_away(tmp_path):
    lines = IDLE_SERVERS["has only its web server's line"]
    assert times(watch(tmp_path, Job().run(2).hang(0, 3).files, train=lines, until=700), "SilentStall") == [
        604
    ]


def test_an_idle_server_inside_a_trainer_excuses_nothing(tmp_path):
    lines = steps(30) + [vllm(second, 0, 0) for second in range(35, 120, 10)]
    report = watch(tmp_path, Job().run(30).files, train=lines, until=120)
    assert times(report, "SilentStall") == [40]
    assert times(report, "TrainingIncident")


def test_a_few_undated_steps_are_no_stall_while_the_job_has_no_pace(tmp_path):
    losses = ["{'loss': 4.87, 'learning_rate': 1e-06, 'epoch': 0.1}"] * 6
    assert is_calm(verdict(tmp_path, train=[step(1, 1), *losses, f"{stamp(700)} Saving checkpoint to /c"]))


# ---- Bars


def bar(second, done, title="Evaluating", total=500):
    return f"{stamp(second)[1:-6]}Z stderr F {title}: {100 * done // total:3}%|#  | {done}/{total} [00:{second % 60:02}<09:00,  2.00s/it]"


@pytest.mark.parametrize("title", ["Evaluating", "Processed prompts", "Rollout 7", "Validation DataLoader 0"])
def test_a_bar_that_moves_is_no_stall_however_long_the_other_ranks_wait(tmp_path, title):
    lines = steps(30) + [bar(31 + 2 * done, done, title) for done in range(400)]
    report = watch(tmp_path, Job().run(30).hang(0, 31).files, train=lines, until=830)
    assert is_calm(report)


def test_a_step_ends_what_a_bar_allowed(tmp_path):
    lines = [*steps(29), bar(29.5, 0), step(30, 30)]
    assert times(watch(tmp_path, Job().files, train=lines, until=60), "SilentStall") == [35]


def test_a_slow_bar_sets_its_own_limit(tmp_path):
    lines = steps(30) + [bar(31 + 100 * done, done) for done in range(4)]
    assert times(watch(tmp_path, Job().run(30).files, train=lines, until=700), "SilentStall") == [331 + 300]


@pytest.mark.parametrize(("title", "limit"), [("Evaluating", 6), ("Validation DataLoader 0", 600)])
def test_a_bar_that_is_redrawn_without_moving_hides_no_hang(tmp_path, title, limit):
    lines = steps(30) + [bar(31 + 2 * drawn, min(drawn, 10), title) for drawn in range(350)]
    report = watch(tmp_path, Job().run(30).files, train=lines, until=730)
    assert times(report, "SilentStall") == [51 + limit]
    assert times(report, "TrainingIncident")


HEARTBEATS = {
    "plain": lambda second: f"{stamp(second)} heartbeat {second}: still alive",
    "a bar of seconds": lambda second: bar(second, second, "Waiting for workers"),
    "two ranks' bars at rest": lambda second: bar(second, 12 + second % 2),
}


@pytest.mark.parametrize("beat", HEARTBEATS.values(), ids=HEARTBEATS)
def test_a_heartbeat_thread_hides_no_hang(tmp_path, beat):
    report = watch(
        tmp_path, Job().run(30).files, train=steps(30) + list(map(beat, range(31, 120))), until=120
    )
    assert times(report, "SilentStall")[0] <= 62
    assert times(report, "TrainingIncident")


def test_a_save_that_is_announced_again_and_again_gets_one_allowance(tmp_path):
    lines = steps(30) + [
        f"{stamp(second)} saving checkpoint at iteration 30" for second in range(31, 700, 30)
    ]
    assert times(watch(tmp_path, Job().run(30).files, train=lines, until=700), "SilentStall") == [631]


def test_evaluations_with_a_bar_do_not_blunt_the_limit(tmp_path):
    lines = []
    for start in range(0, 240, 60):
        lines += steps(20, start=start, first=start + 1) + [bar(start + 21 + n, n) for n in range(39)]
    lines += steps(20, start=240, first=241)
    assert times(verdict(tmp_path, train=lines, clock=time_passes(300)), "SilentStall") == [265]


# ---- RAS and CUDA graphs


def ras(until, count):
    """A report each second. ``count`` gives a rank's collectives at a second."""
    return [
        event(
            "group_status", second, "192.0.2.1", observed=T0 + second, origin="ras", group=Job().id("world"),
            rank=None, group_rank=rank, nranks=4, pid=100 + rank, enqueued=count(rank, second), completed=None,
            counts={"AllReduce": count(rank, second), "Broadcast": 0}, text="",
        )
        for second in range(1, until)
        for rank in range(4)
    ]  # fmt: skip


@pytest.mark.parametrize("captured", [0, 12])
@pytest.mark.parametrize("logs", [False, True])
def test_counts_that_cuda_graphs_freeze_raise_nothing_and_are_a_blind_spot(tmp_path, captured, logs):
    files = Job().run(captured).files if logs else {}
    report = verdict(tmp_path, files, ras=ras(150, lambda rank, second: 500 + 30 * min(second, captured)))
    assert is_calm(report)
    assert any("CUDA graphs" in spot for spot in report.blind_spots)


def test_counts_that_stop_level_after_steady_work_warn_at_once_and_never_page(tmp_path):
    cancelled = [event("job_end", 149, outcome="cancelled", text="SIGTERM")]
    report = verdict(tmp_path, ras=ras(150, lambda rank, second: 2 * min(second, 21)) + cancelled)
    assert [(alert.name, alert.severity) for alert in report.alerts] == [("SilentStall", "warning")]
    assert times(report, "SilentStall")[0] <= 31


def test_frozen_counts_page_if_a_rank_is_behind(tmp_path):
    report = verdict(
        tmp_path, ras=ras(100, lambda rank, second: 2 * min(second, 21) - (rank == 2 and second > 20))
    )
    assert times(report, "SilentStall")[0] <= 31
    assert (only(report).culprit.ranks, only(report).severity) == ([2], "critical")


def test_under_graphs_the_step_lines_decide_however_far_apart_they_are(tmp_path):
    frozen = ras(600, lambda rank, second: 500 + 30 * min(second, 12))
    lines = [step(1, 10), *(step(90 * n + 1, 90 * n + 10) for n in (1, 2, 3))]
    report = verdict(tmp_path, Job().run(12).files, ras=frozen, train=lines)
    assert times(report, "SilentStall") == [280 + 270]
    assert times(report, "TrainingIncident")


def test_under_graphs_the_traffic_decides(tmp_path):
    nics = [
        sample("port_rcv_packets", 10**6 * min(s, 120), s, host) for s in range(200) for host in ("n0", "n1")
    ]
    report = verdict(
        tmp_path, Job().run(25).files, ras=ras(200, lambda rank, second: 30 * min(second, 25)), nics=nics
    )
    assert 120 <= times(report, "SilentStall")[0] <= 130
    assert times(report, "TrainingIncident")


def test_a_live_job_whose_calls_stop_level_in_start_up_does_not_page(tmp_path):
    report = watch(tmp_path, Job().run(3).files, until=800)
    assert [(alert.name, alert.severity) for alert in report.alerts] == [("SilentStall", "warning")]


# ---- Stopped and writing processes


def test_a_suspended_job_accuses_nobody_and_gets_its_whole_limit_when_it_goes_on(tmp_path):
    states = [
        process(rank, second, state) for second, state in ((32, "stopped"), (900, None)) for rank in range(4)
    ]
    report = watch(tmp_path, Job().run(30).hang(1, 31).files, proc=states, until=920)
    assert times(report, "SilentStall") == [905]
    assert not fired(report, "TrainingIncident")


@pytest.mark.parametrize("behind", [1, 2])
def test_one_stopped_rank_is_the_culprit_whoever_is_behind(tmp_path, behind):
    dead = event("group_status", 92, "n0", origin="ras", group="", rank=None, group_rank=None, pid=101, enqueued=None,
        completed=None, text="PEER_DEAD", condition="dead")  # fmt: skip
    job = Job().run(30).hang(behind, 31)
    incident = only(watch(tmp_path, job.files, proc=[process(1, 32, "stopped"), dead], until=100))
    assert (incident.reason, incident.culprit.ranks, incident.severity) == (
        "process_stopped",
        [1],
        "critical",
    )
    assert "is stopped" in incident.summary
    assert "gone" not in incident.summary


@pytest.mark.parametrize(
    ("states", "stall"),
    [
        ([process(1, 34, "writing")], 31.5 + 600),
        ([process(1, 34, "writing"), process(1, 200)], 200 + 60),
        ([process(2, 34, "writing")], 31.5 + 5),
        ([process(1, 20, "writing"), process(1, 31)], 31.5 + 5),
    ],
    ids=["for ever", "and then hangs", "but only waits", "before the silence"],
)
def test_a_rank_that_holds_the_others_up_while_it_writes_gets_a_saves_allowance(tmp_path, states, stall):
    report = watch(tmp_path, Job().run(30).hang(1, 31).files, proc=states, until=700)
    assert [alert.fired_at - T0 for alert in fired(report, "SilentStall")] == [stall]
    assert (only(report).culprit.ranks, only(report).severity) == ([1], "critical")
    assert (only(report).cause == "checkpoint") == (stall > 600)


@pytest.mark.parametrize(("silence", "severity"), [(90, "warning"), (110, "critical")])
def test_a_job_with_long_steps_pages_only_after_five(tmp_path, silence, severity):
    report = watch(tmp_path, Job().files, train=steps(12, 20), until=240 + silence)
    assert only(report).severity == severity


# ---- Start-up


def varied(seconds, op=lambda number: "AllReduce", size=lambda number: 1000 + number):
    job = Job()
    for number in range(int(20 / seconds) + 1):
        for call in range(3):
            for rank in range(4):
                job.call(rank, "dp", 1 + number * seconds, op(call), size(3 * number + call))
    return job.files


STEADY = {
    "sizes that never recur": varied(0.1),
    "a burst every two seconds": varied(2),
    "single elements": varied(0.5, size=lambda number: 1),
    "a broadcast first in each step": varied(0.5, op=lambda call: "AllGather" if call else "Broadcast"),
}


@pytest.mark.parametrize("files", STEADY.values(), ids=STEADY)
def test_steady_calls_of_any_size_end_start_up(tmp_path, files):
    (stall,) = times(verdict(tmp_path, files, clock=time_passes(40)), "SilentStall")
    assert stall <= 21 + 10


def test_broadcasts_alone_and_calls_with_long_breaks_do_not_end_start_up(tmp_path):
    assert is_calm(verdict(tmp_path / "a", varied(0.5, op=lambda call: "Broadcast"), clock=time_passes(200)))
    job = Job()
    for number, second in enumerate([1, 2, 3, 4, 60, 61, 62, 63]):
        for rank in range(4):
            job.call(rank, "dp", second, count=1000 + number)
    assert is_calm(verdict(tmp_path / "b", job.files, clock=time_passes(200)))


# ---- A script's stages


def close(job, second, address="0x5500"):
    for rank in range(4):
        job.say(rank, f"comm {address} rank {rank} nranks 4 cudaDev 0 busId 1b000 - Destroy COMPLETE", second)
    return job


def join(job, second, address, identity):
    for rank in range(4):
        place = f"rank {rank} nranks 4 cudaDev {rank % 2} nvmlDev {rank % 2} busId 1b000"
        job.say(rank, f"ncclCommInitRank comm {address} {place} commId {identity} - Init COMPLETE", second)
    return job


def then(first, second):
    return {name: lines + second.files[name] for name, lines in first.files.items()}


COMPLETE = [f"{stamp(31)} Training complete."]
LAST_STEP = [*steps(29), step(30, 30, total=30)]
STAGES = {
    "the same processes go on": (Job().run(30).run(30, start=40).hang(1, 70).files, LAST_STEP + COMPLETE),
    "and print steps": (Job().run(30).run(30, start=40).hang(1, 70).files, LAST_STEP + COMPLETE + steps(30, start=40)),
    "and hang at once": (Job().run(30).run(1, start=69).hang(1, 70).files, LAST_STEP + COMPLETE),
    "new processes": (then(close(Job().run(30), 32), Job(seed=2, pid=200, start=39).run(30, start=40).hang(1, 70)), COMPLETE),
    "a new communicator": (join(close(Job().run(30), 32), 39, "0x5500", "0x77").run(30, start=40).hang(1, 70).files, COMPLETE),
    "a brief one came and went": (close(join(Job().run(69), 69.6, "0x9900", "0x77"), 69.7, "0x9900").hang(1, 70).files, []),
    "the first stage had no NCCL": (Job(start=39).run(30, start=40).hang(1, 70).files, COMPLETE),
}  # fmt: skip


@pytest.mark.parametrize(("files", "train"), STAGES.values(), ids=STAGES)
def test_a_hang_in_a_later_stage_has_its_culprit_and_its_page(tmp_path, files, train):
    report = verdict(tmp_path, files, train=train, clock=time_passes(450))
    assert only(report).culprit.ranks == [1]
    (page,) = fired(report, "TrainingIncident")
    assert (page.state, page.fired_at - T0) == ("firing", pytest.approx(132, abs=2))


def test_a_last_barrier_after_the_end_is_no_stage(tmp_path):
    report = watch(tmp_path, Job().run(30).run(1, start=60).files, train=COMPLETE, until=200)
    assert is_calm(report)
    assert report.jobs[0].state == "completed"


def test_a_later_stage_has_a_start_up_of_its_own(tmp_path):
    job = join(close(Job().run(30), 32), 60, "0x5500", "0x77").run(1, start=61).run(20, start=300)
    assert is_calm(watch(tmp_path, job.files, train=steps(30) + COMPLETE, until=320))


def test_closed_communicators_are_let_go_and_a_later_hang_keeps_its_culprit(tmp_path):
    job = Job().run(20)
    for number in range(300):
        close(join(job, 20.6, "0x9900", hex(0x7000 + number)), 20.6, "0x9900")
    engine, parsed = Engine(Config(), tables()), []
    for lines in job.hang(1, 21).files.values():
        parsed += read(*lines)
    engine.feed(sorted(parsed, key=lambda each: each.time))
    engine.tick(T0 + 100)
    (known,) = engine.state.jobs.values()
    assert len(known.groups) < 100
    assert only(engine.report()).culprit.ranks == [1]


# ---- The end of a page


CANCELLED = "slurmstepd: error: *** JOB 1 ON n0 CANCELLED AT x ***"


@pytest.mark.parametrize("second", [100, 300])
@pytest.mark.parametrize("how", ["cancelled", "killed"])
def test_the_page_of_a_hang_resolves_within_a_minute_of_the_jobs_end(tmp_path, second, how):
    gone = [event("process", second, f"n{rank // 2}", pid=100 + rank, alive=False) for rank in range(4)]
    end = {"train": [f"{stamp(second)} {CANCELLED}"]} if how == "cancelled" else {"proc": gone}
    report = watch(tmp_path, Job().run(30).hang(1, 31).files, until=second + 70, **end)
    page = fired(report, "TrainingIncident")[0]
    assert max(second, page.fired_at - T0 + 40) <= page.resolved_at - T0 <= second + 60


def test_the_page_of_a_job_that_failed_by_itself_stays(tmp_path):
    lines = [f"{stamp(40)} {timeout(rank)}" for rank in range(4)]
    (page,) = fired(
        verdict(tmp_path, Job().run(30).files, train=lines, clock=time_passes(200)), "TrainingIncident"
    )
    assert page.state == "firing"
