"""Alerts from counters."""

import pytest

from support.scenes import T0, Job, event, fired, sample, time_passes, verdict


def counter(name, values, every=1, host="n0", **fields):
    place = {} if "switch" in fields else {"device": "mlx5_0"}
    return [
        event("counter", at * every, host, name=name, value=v, **{"port": "1", **place, **fields})
        for at, v in enumerate(values)
    ]


def merged(*series):
    return [line for lines in zip(*series, strict=True) for line in lines]


def alerts(tmp_path, *series, name=None):
    report = verdict(tmp_path, counters=merged(*series))
    return fired(report, name) if name else report.alerts


def pauses(values, **fields):
    return counter("pause_frames", values, direction="rx", priority="3", **fields)


def test_one_pause_frame_fires_with_its_direction_priority_and_share(tmp_path):
    paused = counter("pause_seconds", [0, 0, 0.01], direction="rx", priority="3")
    (alert,) = alerts(tmp_path, pauses([500, 500, 501]), paused)
    assert (alert.name, alert.value, alert.fired_at) == ("PfcPauseFrames", 1, T0 + 2)
    assert alert.labels == {"host": "n0", "device": "mlx5_0", "port": "1", "direction": "rx", "priority": "3"}
    assert "1.00% of the time" in alert.summary


@pytest.mark.parametrize(
    "values", [[900] * 3, [100, 3, 3], [100, 0, 100, 100], [100, 0, 0, 100], [2**60 + 1] * 3]
)
def test_a_first_sample_a_reset_or_a_failed_read_is_no_increase(tmp_path, values):
    assert not alerts(tmp_path, pauses(values))


def test_increases_are_exact_across_a_wrap_and_above_what_a_float_holds(tmp_path):
    wrapping, huge = pauses([2**32 - 2, 3], wraps_at=2**32), pauses([2**60, 2**60 + 1], host="n1")
    assert sorted(alert.value for alert in alerts(tmp_path, wrapping, huge)) == [1, 5]


def test_a_saturated_counter_is_a_blind_spot_and_no_rate(tmp_path):
    report = verdict(tmp_path, counters=counter("symbol_errors", [65535] * 3, sticks_at=65535))
    assert not report.alerts
    assert any("saturated" in spot and "symbol_errors" in spot for spot in report.blind_spots)


def test_an_alert_resolves_and_fires_again(tmp_path):
    first, second = alerts(tmp_path, pauses([0] + [1] * 60 + [2]))
    assert (first.state, first.resolved_at, second.state) == ("resolved", T0 + 32, "firing")


def test_missing_samples_resolve_nothing(tmp_path):
    (alert,) = verdict(tmp_path, counters=pauses([0, 5]), clock=time_passes(200)).alerts
    assert alert.state == "firing"


@pytest.mark.parametrize(
    ("marked", "received", "ratio"),
    [
        ([0, 1001], [0, 10**6], 0.001001),
        ([0, 1000], [0, 10**6], None),
        ([0, 50], [0, 100], None),
        ([0, 10, 20, 30], [0, 4000, 8000, 12000], 0.0025),
        ([0, 900, 1800], [10**9, 10, 10**6], None),
    ],
    ids=["above", "at the limit", "too few packets", "enough over several intervals", "denominator reset"],
)
def test_ecn_marking_is_judged_against_the_packets_of_the_same_interval(tmp_path, marked, received, ratio):
    found = alerts(tmp_path, counter("ecn_marked_packets", marked), counter("rx_packets", received))
    assert [alert.value for alert in found] == ([pytest.approx(ratio)] if ratio else [])


@pytest.mark.parametrize(
    ("name", "values", "capacity", "fires"),
    [
        ("queue_peak_bytes", [5 << 20] * 3, None, True),
        ("queue_peak_bytes", [5 << 20, 0, 5 << 20, 0], None, False),
        ("queue_peak_bytes", [5 << 20] * 3, 64 << 20, False),
        ("queue_peak_bytes", [900] * 3, 1000, True),
        ("queue_watermark_bytes", [5 << 20] * 3, None, False),
    ],
)
def test_a_buffer_must_stay_high(tmp_path, name, values, capacity, fires):
    place = {"switch": "leaf1", "port": "Ethernet1", "queue": "3", "capacity": capacity}
    found = alerts(
        tmp_path, [event("buffer", 5 * at, name=name, value=v, **place) for at, v in enumerate(values)]
    )
    assert [a.labels for a in found] == [{"switch_port": "leaf1:Ethernet1", "queue": "3"}] * fires


def link(states):
    return [event("link", at, "n0", device="mlx5_0", port="1", up=up) for at, up in enumerate(states)]


@pytest.mark.parametrize(
    ("name", "trouble"),
    [
        ("LinkDown", link([True, True, False])),
        ("LinkFlapping", counter("link_downs", [4, 5, 6])),
        ("LinkErrors", counter("symbol_errors", [0, 0, 9])),
        ("LinkErrors", counter("fec_uncorrected", [0, 0, 1])),
        ("RdmaRetransmissions", counter("ack_timeouts", [0, 0, 2])),
        ("RdmaRetransmissions", counter("retransmits", [0, 0, 5000])),
    ],
)
@pytest.mark.parametrize("packets", [10**6, 0])
def test_a_link_in_trouble_alarms_only_if_it_is_in_use(tmp_path, name, trouble, packets):
    found = alerts(tmp_path, counter("rx_packets", [0, packets, 2 * packets]), trouble)
    assert [alert.name for alert in found] == [name] * bool(packets)


@pytest.mark.parametrize(
    "quiet",
    [
        link([False] * 3),
        counter("fec_corrected", [0, 99, 999]),
        counter("retransmits", [0, 1, 2]),
        counter("link_downs", [4, 4, 5]),
    ],
)
def test_the_ordinary_life_of_a_link_is_quiet(tmp_path, quiet):
    assert not alerts(tmp_path, counter("rx_packets", [0, 10**7, 2 * 10**7]), quiet)


def test_a_port_that_a_job_chose_is_in_use_before_it_carries_anything(tmp_path):
    report = verdict(
        tmp_path, Job().files, counters=merged(counter("rx_packets", [0] * 3), link([True, True, False]))
    )
    assert fired(report, "LinkDown")


@pytest.mark.parametrize(("queue", "fires"), [("3", True), ("0", False)])
def test_drops_alarm_on_a_lossless_queue_only(tmp_path, queue, fires):
    drops = counter("queue_drops", [0, 7], host=None, switch="leaf1", queue=queue)
    assert (
        bool(alerts(tmp_path, pauses([5, 5], host=None, switch="leaf1"), drops, name="LosslessDrops"))
        == fires
    )


def waits(rates, host):
    return counter("transmit_wait", [int(sum(rates[:at])) for at in range(len(rates) + 1)], host=host)


@pytest.mark.parametrize(("peers", "fires"), [(2e6, True), (4e7, False)])
def test_transmit_wait_is_judged_against_peers(tmp_path, peers, fires):
    found = alerts(tmp_path, waits([5e7] * 4, "slow"), *(waits([peers] * 4, f"n{n}") for n in range(4)))
    assert [(alert.name, alert.labels["host"]) for alert in found] == [("TransmitWaitHigh", "slow")] * fires


def test_a_lone_ports_transmit_wait_is_judged_against_its_past(tmp_path):
    (alert,) = alerts(tmp_path, waits([2e6] * 12 + [5e7] * 3, "n0"))
    assert alert.fired_at >= T0 + 13


def test_exporter_text_reaches_the_rules(tmp_path):
    lines = [
        sample("roce_pfc_pause_frames", v, s, direction="tx", priority="3") for s, v in enumerate([1, 9])
    ]
    assert [(a.name, a.value) for a in alerts(tmp_path, lines)] == [("PfcPauseFrames", 8)]
