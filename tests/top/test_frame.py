import re

import pytest
from prometheus_client import generate_latest
from rich.cells import cell_len

from fabricwatch.events import Alert
from fabricwatch.metrics.exposition import Exposition
from fabricwatch.top.client import Reading
from fabricwatch.top.figures import nic_rates, read_figures
from fabricwatch.top.frame import frame
from fabricwatch.top.watch import Watch
from fabricwatch.verdict import Incident, JobSummary, Laggard, Report, Suspects

JOB = "0x9c41e07b22d5a6f3"


def figures(second, nics=1, now=None):
    """Each NIC takes 100 Gb/s. The last is paused for a quarter of the time, and 2% of its packets are marked."""
    out = Exposition()
    out.add("build_info", 1, {"version": "1.0", "host": "a"})
    out.add("last_evaluation_timestamp_seconds", now or 1000 + second)
    out.add("pause_seconds", second, {"switch_port": "leaf:1", "direction": "rx"})
    for number in range(nics):
        nic, hurt = {"host": "a", "device": f"mlx5_{number}", "port": "1"}, number == nics - 1
        out.add("rdma_received_bytes", 12.5e9 * second, nic)
        for priority in "3", "4":
            out.add("pause_seconds", hurt * second / 4, nic | {"direction": "rx", "priority": priority})
        out.add("ecn_marked_packets", hurt * 2 * second, nic)
        out.add("ecn_observed_packets", 100 * second, nic)
    return read_figures(generate_latest(out).decode())


def crowded(text="text"):
    laggards = [Laggard(rank, text, "behind", text) for rank in range(16)]
    culprit = Suspects(list(range(0, 512, 2)), [f"{text}{n}" for n in range(64)])
    return Report(
        incidents=[Incident("rank_missing", "proved", text, text, [], culprit, job_id=JOB)] * 5,
        jobs=[JobSummary(JOB, "stalled", [], 512, 512, [], [], [], 123456, 2.31, 900.0, laggards)] * 9,
        alerts=[Alert(1, None, "", 0, "PfcPauseFrames", "warning", {}, text, n, 1, None, "firing") for n in range(64)],
        blind_spots=[text] * 30, events={"step": 1},
    )  # fmt: skip


def watched(report, nics=1):
    watch = Watch()
    for second in 0, 2:
        watch.saw(Reading(report, figures(second, nics), second))
    return watch


def test_rates_are_increases_and_what_is_not_counted_is_unknown():
    (rate,) = nic_rates(figures(1), figures(5), 4)
    assert (rate.received, rate.paused, rate.marked) == (12.5e9, 0.25, 0.02)
    assert rate.sent is rate.pausing is rate.pause_frames is None


def test_a_counter_that_went_back_has_no_rate():
    assert nic_rates(figures(9), figures(1), 2)[0].received is None


def test_every_section_fits_80_by_24_with_512_ranks_and_64_nics():
    lines = frame("url", watched(crowded("long " * 50), 64).picture, 2, (80, 24)).plain.split("\n")
    assert len(lines) == 24
    titles = [line.partition(" (")[0] for line in lines[1:] if not line.startswith(" ")]
    assert titles == ["Incidents", "Jobs", "Laggards", "NICs", "Alerts", "Blind spots"]
    at = next(at for at, line in enumerate(lines) if line.startswith("NICs (64)"))
    assert re.search(r"\+6\d more$", lines[at])
    assert lines[at + 1].split() == ["mlx5_63", "100.0", "-", "25%", "-", "-", "2.00%"]
    assert any(re.search(r"512/512 +123,456 +2.31 s +102 s", line) for line in lines)
    assert any("PfcPauseFrames x64" in line for line in lines)


@pytest.mark.parametrize("size", [(80, 24), (200, 60), (30, 8), (1, 1)])
def test_log_text_stays_text_within_any_screen(size):
    text = frame("url", watched(crowded("[bold]\x1b[2J\n\x9b漢" * 30)).picture, 2, size).plain
    assert len(text.split("\n")) <= size[1]
    assert all(line.isprintable() and cell_len(line) <= size[0] for line in text.split("\n"))
    assert "[bold]\\x1b[2J" in text or size[0] < 80


def test_without_a_screen_nothing_is_left_out():
    assert frame("url", watched(crowded(), 64).picture, 2).plain.count("mlx5_") == 64


def test_a_lost_daemon_is_not_shown_as_healthy_and_its_rates_start_again():
    watch = watched(report := Report(events={"step": 1}))
    assert "No incident" in frame("url", watch.picture, 2).plain
    watch.failed("Connection refused", 4)
    text = frame("url", watch.picture, 32).plain
    assert "NO DAEMON: Connection refused\nShown as it was 30 s ago" in text
    assert "No incident" not in text
    watch.saw(Reading(report, figures(500), 44))
    assert "back after 40 s" in frame("url", watch.picture, 44).plain
    assert watch.picture.nics[0].received is None


def test_a_daemon_that_sees_nothing_or_is_stuck_says_so():
    watch = Watch()
    for second in range(0, 14, 2):
        watch.saw(Reading(Report(), figures(0, now=7), second))
    text = frame("url", watch.picture, 12).plain
    assert "rules have not run for 12 s" in text
    assert "Nothing seen yet" in text


def test_the_next_step_is_shown_whole_where_there_is_room():
    advice = "Take that rank's stack with py-spy dump --native, and look for a lock. " * 3
    report = Report(incidents=[Incident("rank_missing", "proved", "why " * 30, advice, [])])
    assert advice.strip() in " ".join(frame("url", watched(report, 8).picture, 2, (80, 24)).plain.split())
