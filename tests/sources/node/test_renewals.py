"""An exporter that serves its latest value until the next one arrives, scraped every second."""

import pytest

from fabricwatch.checking import checked
from fabricwatch.config import Config
from fabricwatch.engine import Engine
from fabricwatch.sources.node.scrape import Scraper
from support.logs import T, tables
from support.scripted_server import ScriptedServer, answer

SWITCH = 'nvswitch_interface_sp_rx_pause{}{{net_host_name="leaf1",interface="swp1",sp="3"}}'
OF_A_SWITCH = SWITCH.format(""), SWITCH.format("_duration")
NIC = 'rdma_roce_pfc_pause_{}_total{{device="mlx5_0",port="1",direction="rx",priority="3"}}'
OF_A_NIC = NIC.format("frames"), NIC.format("duration")


def watch(series, period, stamped, paused_until, seconds):
    """Returns the alerts' changes by name and state, for a port that is paused 95% of the time from second 20."""
    engine, changes = Engine(checked(Config, {"pause": {"keep_firing_for": 0}}), tables()), {}
    with ScriptedServer(b"") as server:
        scraper = Scraper(f"http://{server.target}", tables().counters, "n1")
        for second in range(seconds):
            renewed = second - second % period
            paused, stamp = max(0, min(renewed, paused_until) - 20), f" {int(T + renewed)}000" * stamped
            body = f"{series[0]} {paused * 1000}{stamp}\n{series[1]} {paused * 950_000}{stamp}\n"
            server.answer = answer(body.encode())
            events = scraper.poll(T + second)
            for event in events:
                event.observed = T + second
            engine.feed(events)
            for alert in engine.tick(T + second):
                changes.setdefault((alert.name, alert.state), []).append(alert)
    return changes


@pytest.mark.parametrize("series", [OF_A_SWITCH, OF_A_NIC])
@pytest.mark.parametrize("stamped", [False, True])
def test_a_storm_shows_through_values_that_are_renewed_every_ten_seconds(series, stamped):
    changes = watch(series, 10, stamped, paused_until=60, seconds=85)
    (fired,), (resolved,) = changes["PfcStorm", "firing"], changes["PfcStorm", "resolved"]
    assert fired.time <= T + 40
    assert T + 60 < resolved.time < T + 85
    (frames,) = changes["PfcPauseFrames", "resolved"]
    assert "10,000 pause frames on priority 3 in 10 s, paused 95.00%" in frames.summary


def test_a_longer_period_is_learned():
    changes = watch(OF_A_SWITCH, 30, False, paused_until=999, seconds=185)
    assert changes["PfcStorm", "firing"][-1].time > changes["PfcStorm", "resolved"][-1].time
    assert changes["PfcStorm", "firing"][-1].time <= T + 120


@pytest.mark.parametrize("series", [OF_A_SWITCH, OF_A_NIC])
def test_fresh_values_are_not_held_back(series):
    changes = watch(series, 1, False, paused_until=26, seconds=30)
    assert changes["PfcStorm", "firing"][0].time <= T + 23
    assert changes["PfcStorm", "resolved"][0].time <= T + 28
