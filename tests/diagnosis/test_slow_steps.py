"""Slowdowns that only a trainer's step lines show, and what began with them."""

import random

import msgspec
import pytest

from fabricwatch.config import Config, LatencyConfig
from fabricwatch.engine import Engine
from fabricwatch.events import Step
from fabricwatch.state.step_times import StepTimes
from support import logs
from support.scenes import T0, Job, event, fired, only, sample, stamp, verdict

MEGATRON = (
    "{stamp} iteration {n}/ 9999 | elapsed time per iteration (ms): {ms:.1f} | global batch size: {work} |"
)
UNDATED = "iter {n}: loss 2.5, time {ms:.1f}ms"
STAMPED = "{stamp} step {n} | loss 2.5"


def log(times, form=MEGATRON, work=lambda n: 512, between=lambda n: ()):
    """One line for each step. ``between`` gives the lines that follow it."""
    lines, now, tokens = [], 0.0, 0
    for n, seconds in enumerate(times, 1):
        now, tokens = now + seconds, tokens + work(n)
        fields = {"stamp": stamp(now), "second": stamp(int(now)), "rate": work(n) / seconds, "tokens": tokens}
        lines.append(form.format(n=n, ms=1000 * seconds, work=work(n), **fields))
        lines += [f"{stamp(now)} {line}" for line in between(n)]
    return lines


def noisy(*stretches, noise=0.01, seed=1):
    rng = random.Random(seed)
    return [seconds * rng.lognormvariate(0, noise) for count, seconds in stretches for _ in range(count)]


@pytest.mark.parametrize("form", [MEGATRON, UNDATED, STAMPED])
def test_a_lasting_rise_is_told_with_its_first_step_and_its_cost(tmp_path, form):
    report = verdict(tmp_path, Job(4).files, {"train.log": log(noisy((64, 2), (95, 4)), form)})
    incident = only(report)
    assert (incident.cause, incident.severity, incident.action) == (
        "unexplained_slowdown",
        "warning",
        "investigate",
    )
    assert incident.summary.startswith("since step 65, ")
    assert not incident.culprit
    assert msgspec.structs.astuple(incident.harm)[:3] == pytest.approx((0.5, 190, 190 * 8 / 3600), rel=0.02)
    assert incident.started_at == (None if form is UNDATED else pytest.approx(T0 + 128, abs=1))
    assert {alert.severity for alert in fired(report, "StepTimeHigh")} == {"warning"}
    assert not fired(report, "TrainingIncident")


def test_spells_that_have_passed_are_one_incident(tmp_path):
    report = verdict(tmp_path, train=log(noisy((60, 1), (50, 2), (60, 1), (80, 2), (60, 1))))
    incident = only(report)
    assert "from step 171 to " in incident.summary
    assert incident.resolved_at
    assert incident.harm.seconds == pytest.approx(130, rel=0.1)
    assert [alert.state for alert in fired(report, "StepTimeHigh")] == ["resolved", "resolved"]


def test_a_slow_creep_is_not_learned_as_usual(tmp_path):
    assert only(verdict(tmp_path, train=log([1 + n / 2000 for n in range(1000)]))).reason == "slow_steps"


@pytest.mark.parametrize(("extra", "reasons"), [(4, ["step_spikes"]), (1.2, [])])
def test_spikes_count_once_they_cost_a_tenth(tmp_path, extra, reasons):
    times = [seconds + extra * (n % 20 == 7) for n, seconds in enumerate(noisy((400, 1)))]
    incidents = verdict(tmp_path, train=log(times)).incidents
    assert [incident.reason for incident in incidents] == reasons
    assert all(incident.harm.step_share == pytest.approx(1 / 6, abs=0.02) for incident in incidents)


def test_slow_steps_that_come_in_bursts_are_spikes(tmp_path):
    times = [seconds * (1.45 if n > 60 and n % 12 < 5 else 1) for n, seconds in enumerate(noisy((200, 1)))]
    incident = only(verdict(tmp_path, train=log(times)))
    assert (incident.reason, incident.harm.step_share) == ("step_spikes", pytest.approx(0.16, abs=0.02))


WITH_WORK = [
    MEGATRON,
    "{stamp} iteration {n}/ 9999 | consumed tokens: {tokens} | elapsed time per iteration (ms): {ms:.1f} |",
    "{stamp} step: {n}  loss: 2.5  memory: 61.20GiB  tps: {rate:,.0f}  mfu: 35%",
    "step {n} | loss 2.5 | dt: {ms:.1f}ms | tok/sec: {rate:.1f}",
    "step {n} | loss 2.5 | time {ms:.1f}ms | {rate:,.0f} tokens/s",
    "step {n} | loss 2.5 | time {ms:.1f}ms | seq_len={work}",
]


@pytest.mark.parametrize("form", WITH_WORK)
def test_more_work_is_no_fault_and_hides_none(tmp_path, form):
    def work(n):
        return 2048 if n <= 60 else 4096

    assert not verdict(tmp_path, train=log(noisy((60, 2), (120, 4)), form, work)).incidents
    incident = only(verdict(tmp_path, train=log(noisy((60, 2), (60, 3), (60, 4.5)), form, work)))
    assert incident.summary.startswith("since step 121, ")


def saves(n):
    """The first save is quick, and shows that this trainer reports their ends."""
    is_end = n == 21 or (n > 100 and n % 100 == 45)
    return ["saving checkpoint"] * (n == 20 or n % 100 == 0) + ["successfully saved checkpoint"] * is_end


HEALTHY = {
    "a slow start": log(noisy((1, 90), (25, 3), (200, 1))),
    "a few quick steps at the start": log(noisy((6, 0.3), (200, 1))),
    "one long pause": log(noisy((50, 1), (1, 900), (100, 1))),
    "a short spell in a long run": log(noisy((1500, 1), (25, 1.8), (500, 1))),
    "a smaller batch, with less done in a second": log(noisy((60, 2), (120, 1.5)), work=lambda n: 512 >> (n > 60)),
    "steps that vary widely": log(noisy((2000, 1), noise=0.4)),
    "gradient accumulation": log([seconds * (1 + (n % 4 == 0)) for n, seconds in enumerate(noisy((400, 1)))]),
    "stamps in whole seconds": log([1.48] * 200 + [1.52] * 200, "{second} step {n} | loss 2.5"),
    "evaluation": log([1 + 9 * (n % 25 == 0) for n in range(400)], between=lambda n: ["Running evaluation"] * (n % 25 == 0)),
    "unannounced evaluation": log([1 + 30 * (n % 100 == 0) for n in range(900)], STAMPED),
    "saves in the background": log([1 + (n >= 100 and n % 100 < 45) for n in range(400)], between=saves),
    "a larger model after a smaller": log(noisy((80, 1)), UNDATED) + log(noisy((80, 3)), UNDATED),
}  # fmt: skip


@pytest.mark.parametrize("lines", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_job_has_no_slowdown(tmp_path, lines):
    assert not verdict(tmp_path, train=lines).incidents


def test_every_ranks_copy_of_the_lines_counts_once(tmp_path):
    lines = log(noisy((60, 1), (60, 2)))
    files = {
        f"rank{rank}.log": [f"[rank{rank}]: {line}" for line in lines for _ in "ab"] for rank in range(12)
    }
    assert only(verdict(tmp_path, files)).harm.seconds == pytest.approx(60, rel=0.03)


def test_collective_timing_that_explains_the_steps_replaces_them(tmp_path):
    report = verdict(
        tmp_path, Job(4).timed(90, lambda rank, number: 0.8 * (rank == 5 and number >= 40)).files
    )
    assert only(report).cause == "compute_straggler"
    assert not fired(report, "StepTimeHigh")


def test_absurd_times_break_nothing(tmp_path):
    lines = [f"step {n} | loss 2.5 | time 0.25s" for n in range(200)]
    lines += [
        f"step {n * 10**12} | loss 2.5 | time {999_999_999 if n % 5 == 0 or n > 60 else 0.25}s"
        for n in range(1, 99)
    ]
    assert verdict(tmp_path, train=lines).incidents[0].cause == "unexplained_slowdown"


def live(times, buffered=1):
    """Feeds lines that have no time of their own as they arrive. Returns the open incidents after each step."""
    engine, now, held, found = Engine(Config(), logs.tables()), T0, [], []
    for n, seconds in enumerate(times, 1):
        now += seconds
        held.append(Step(None, None, "train.log", n, "generic", n))
        if len(held) == buffered:
            engine.feed([msgspec.structs.replace(line, observed=now) for line in held])
            held = []
        engine.tick(now)
        found.append(
            [i.cause for i in engine.report().incidents if i.harm and i.reason.startswith(("slow", "step"))]
        )
    return found


def test_live_the_arrival_of_lines_shows_a_rise_until_it_is_over():
    found = live(noisy((80, 2), (60, 4), (70, 2)))
    assert (found[79], found[139], found[-1]) == ([], ["unexplained_slowdown"], [])


def test_output_that_comes_in_bursts_is_no_slowdown():
    assert not any(live(noisy((400, 1)), buffered=4))


def test_what_is_remembered_does_not_grow_with_the_log():
    times, sizes = StepTimes(), []
    for n in range(1, 30_001):
        step = Step(None, None, "log", n, "generic", n, n // 3000, 1 + n // 60 % 2)
        times.add([(step, 0)], 0, False, LatencyConfig())
        if n % 3000 == 2999:
            sizes.append(len(msgspec.json.encode(times)))
    assert sizes[-1] < 1.05 * sizes[-3]


def throttled(since, until=999, reason="thermal", host="n1"):
    return [
        event("gpu", second, host, index=1, throttled=[reason] * (since <= second < until))
        for second in range(0, 360, 5)
    ]


def slower_link(since, device="mlx5_1"):
    return [
        event("link", second, "n1", device=device, port="1", up=True, speed=25e9 if second >= since else 50e9)
        for second in range(0, 360, 5)
    ]


def counting(metric, since):
    return [
        sample(metric, 200 * max(0, second - since), second, "n1", "mlx5_1") for second in range(0, 360, 5)
    ]


def slowed_at_120(tmp_path, *parts, telemetry=()):
    return only(
        verdict(tmp_path, Job(2).files, {"train.log": log(noisy((60, 2), (60, 4)))}, *parts, node=telemetry)
    )


PROOFS = {
    "gpu_throttled": (throttled(120), "compute_straggler", "rank 3 on n1"),
    "link_speed": (slower_link(120), "link_fault", "mlx5_1 on n1"),
    "link_errors": (counting("phy_rx_crc_errors", 120), "link_fault", "mlx5_1 on n1"),
}


@pytest.mark.parametrize("reason", PROOFS)
def test_a_fault_that_came_and_lasts_with_the_slow_steps_is_the_culprit(tmp_path, reason):
    telemetry, cause, culprit = PROOFS[reason]
    incident = slowed_at_120(tmp_path, telemetry=telemetry)
    assert (incident.cause, incident.reason, str(incident.culprit)) == (cause, reason, culprit)
    assert (incident.confidence, incident.severity, incident.owner) == ("proved", "critical", "operator")


LEADS = {
    "a power cap": (throttled(120, reason="power_cap"), ["n1"]),
    "throttling that passed": (throttled(120, 150), ["n1"]),
    "throttling on two hosts": (sorted(throttled(120, host="n0") + throttled(120)), ["n0", "n1"]),
    "packets sent again": (counting("packet_seq_err", 120), ["n1"]),
    "throttling from the start": (throttled(0), []),
    "throttling that came later": (throttled(250), []),
    "another job's host": (throttled(120, host="n7"), []),
    "a NIC that the job does not use": (slower_link(120, "mlx5_9"), []),
    "errors from the start": (counting("phy_rx_crc_errors", 0), []),
}


@pytest.mark.parametrize(("telemetry", "hosts"), LEADS.values(), ids=LEADS)
def test_less_than_that_is_a_lead_or_nothing(tmp_path, telemetry, hosts):
    incident = slowed_at_120(tmp_path, telemetry=telemetry)
    assert (incident.cause, bool(incident.culprit)) == ("unexplained_slowdown", False)
    assert sorted(host for lead in incident.leads for host in lead.hosts) == hosts


def test_another_jobs_start_is_a_lead(tmp_path):
    other = {f"other/{name}": lines for name, lines in Job(2, seed=2, pid=900, start=115).files.items()}
    incident = slowed_at_120(tmp_path, other, telemetry=throttled(999))
    assert ["another job started" in lead.why for lead in incident.leads] == [True]
