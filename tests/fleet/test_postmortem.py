"""``report --prometheus``: the page for a past range, from a real Prometheus."""

import re

import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.fleet.client import Prometheus
from fabricwatch.fleet.verdict import Fleet
from fabricwatch.report.postmortem import Postmortem
from support.fleet.nodes import CONFIG, nodes_of, scrapes
from tests.report.pages import command, drawn_text, section

pytestmark = pytest.mark.real_service


def postmortem(past, job, seconds, folder, *flags):
    start = job.label["options"]["start"]
    nodes = nodes_of(job)
    past.load([*scrapes(nodes, start + seconds), *((start + seconds + 1, node.host, {}) for node in nodes)])
    span = "--since", start - 3600, "--until", start + 3600
    result = command("report", "--prometheus", past.url, *span, "-o", folder / "page.html", *flags)
    assert result.return_value == 0
    return (folder / "page.html").read_text(), result.stderr


def test_a_straggler_that_is_long_over_is_named_and_drawn_first(past, tmp_path):
    job = past.job("compute_straggler", variant="from_start", gpus=1, step_seconds=4)
    html, _ = postmortem(past, job, 220, tmp_path)
    (host,) = job.label["culprit_hosts"]
    assert f" on {host}</strong>" in section(html, "verdict")
    assert {"compute_straggler", "Step time"} <= set(drawn_text(section(html, "timeline")).splitlines())
    assert re.search(r"gpu-\d+", drawn_text(section(html, "lateness")))[0] == host
    assert 'id="acceptance"' not in html
    assert "no picture" not in html


def test_a_congested_port_is_drawn_and_can_be_redacted(past, tmp_path):
    job = past.job("network_congestion", hosts=3, gpus=1, nics=True, switches=True, coll_lines=False)
    html, key = postmortem(past, job, 130, tmp_path, "--redact")
    switch, _, port = job.label["culprit_switch_ports"][0].partition(":")
    hidden = re.search(rf"(switch-\w+) is {switch}\n", key)[1]
    assert f"{hidden}:{port}" in drawn_text(section(html, "fabric"))
    assert f"{hidden}:{port}" in drawn_text(section(html, "buffers"))
    assert "EcnMarkingHigh" in drawn_text(section(html, "timeline"))
    assert not re.findall(r"gpu-\d|leaf\d", html + drawn_text(html))


def test_a_range_without_sidecars_gives_no_page(past, tmp_path):
    span = "--since", (start := past.start()), "--until", start + 600
    assert command("report", "--prometheus", past.url, *span, "-o", tmp_path / "page.html").return_value == 3
    assert not (tmp_path / "page.html").exists()


def test_it_needs_a_range_and_a_file(past):
    with pytest.raises(FabricwatchError, match="needs --since and -o"):
        command("report", "--prometheus", past.url)


def test_a_picture_whose_query_fails_is_a_blind_spot(past):
    class Overloaded(Prometheus):
        def over(self, query, *span):
            return super().over("too many samples" if "pause_frames" in query else query, *span)

    fleet, start = Fleet(past.url, CONFIG), past.start()
    fleet.server = Overloaded(past.url, CONFIG.fleet)
    html = Postmortem(fleet, start, start + 600).html(None)
    assert "there is no picture of pause frames: cannot query" in section(html, "coverage")
