import json
import os
import re
import subprocess
import sys

import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.simulate import Options, simulate
from support.services import program
from tests.breakdown.records import record, write
from tests.report.pages import command, drawn_text, section

MARKUP = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>{{7*7}}"
OFFLINE = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


def page(path, *flags):
    output = path.parent / f"{path.name}.html"
    assert command("report", path, "-o", output, *flags).return_value == 0
    return output.read_text()


def sweep(path, slowdown=1.0, wrong=0):
    lines = ["# Collective test starting: all_reduce_perf"]
    lines += [
        f"#  Rank  {r} Group  0 Pid   41{r} on    node0{r} device  0 [0000:1b:00] NVIDIA H100" for r in (0, 1)
    ]
    lines += ["#  size count type redop root time algbw busbw #wrong time algbw busbw #wrong"]
    for size in (1 << power for power in range(10, 30, 2)):
        us = slowdown * (20 + size / 2e4)
        lines.append(
            f"  {size} {size // 4} float sum -1"
            + f" {us:.2f} {size / us / 1e3:.2f} {size / us / 1e3:.2f} {wrong}" * 2
        )
    path.write_text("\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 10", ""]))
    return path


@pytest.fixture(scope="module")
def congested(tmp_path_factory):
    folder = tmp_path_factory.mktemp("congested") / "job"
    recording = simulate("network_congestion", Options(seed=2, hosts=3, gpus=2, coll_lines=False))
    recording.write(folder)
    return folder, recording.label, page(folder)


def test_a_congested_job_has_every_part(congested):
    _, label, html = congested
    port = label["culprit_switch_ports"][0]
    assert "Network congestion" in section(html, "verdict")
    assert port in section(html, "verdict")
    assert "EcnMarkingHigh" in drawn_text(section(html, "timeline"))
    assert "Mean lateness" in drawn_text(section(html, "lateness"))
    assert "Transfer time / baseline" in drawn_text(section(html, "latency"))
    assert port in drawn_text(section(html, "fabric"))
    assert port in section(html, "fabric").partition("Marking log")[2].partition("<details>")[0]
    assert port in drawn_text(section(html, "buffers"))
    assert "ReduceScatter" in section(html, "breakdown")
    assert ">Fail<" in section(html, "acceptance").partition("</h2>")[0]
    assert "Fail" not in html.partition("</nav>")[0].rpartition("<nav>")[2]  # nobody ran a sweep


def test_redaction_reaches_text_paths_and_pictures(congested):
    folder, label, plain = congested
    result = command("report", folder, "-o", folder.parent / "out.html", "--redact", "--format", "json")
    html = (folder.parent / "out.html").read_text()
    names = r"gpu-\d|leaf\d|cluster\.example|\d+\.\d+\.\d+\.\d+"
    assert re.search(names, plain)
    assert re.search(names, drawn_text(plain))
    assert not re.findall(names, html + drawn_text(html) + result.stdout)
    stand_in = re.search(rf"(host-\w+) is {label['culprit_hosts'][0]}\n", result.stderr)[1]
    assert stand_in in re.search(r"<strong>(.*)</strong>", html)[1]
    assert stand_in in drawn_text(section(html, "fabric"))


def test_parts_without_data_are_left_out_and_listed_once(tmp_path):
    (tmp_path / "job.log").write_text("n1:10:10 [0] NCCL INFO NCCL version 2.27.7+cuda12.9\n")
    html = page(tmp_path / "job.log")
    assert re.findall(r'<section id="(\w+)">', html) == ["verdict", "acceptance", "absent", "coverage"]
    assert set(re.findall(r'href="#(\w+)"', html)) == {"acceptance", "coverage"}
    listed = dict(re.findall(r"<dt>(.*?)</dt><dd>(.*?)</dd>", section(html, "absent")))
    assert len(listed) == 6
    assert "Inspector" in listed["Lateness by rank"]
    assert html.count("Switch buffers") == 1
    assert ">Not judged<" in section(html, "acceptance").partition("</h2>")[0]


PIPELINE = {"seed": 3, "hosts": 6, "pp": 2, "coll_lines": False, "nics": False, "switches": False}


@pytest.mark.parametrize(("nccl", "gpus"), [("2.30.3", 1), ("2.28.3", 2)])
def test_no_rank_that_waits_in_a_pipeline_is_shown_as_late(tmp_path, nccl, gpus):
    recording = simulate("compute_straggler", Options(variant="from_start", nccl=nccl, gpus=gpus, **PIPELINE))
    recording.write(tmp_path / "job")
    named = re.findall(r"rank (\d+) · ", drawn_text(section(page(tmp_path / "job"), "lateness")))
    assert list(map(int, named)) == recording.label["culprit_ranks"]


def test_a_pipeline_whose_waiting_looks_like_work_gets_no_heat_map(tmp_path):
    simulate("healthy_finished", Options(nccl="2.28.3", gpus=1, **PIPELINE)).write(tmp_path / "job")
    absent = section(page(tmp_path / "job"), "absent")
    assert ("Lateness by rank" in absent, "Where the time goes" in absent) == (True, False)


def test_a_thousand_ranks_stay_small_and_name_the_late_one(tmp_path):
    (folder := tmp_path / "job").mkdir()
    records = [
        record(rank, n, n, 0.1 if rank == 777 else 0.3 + rank % 7 / 1000, nranks=1024, host=f"n{rank // 8}")
        for rank in range(1024)
        for n in range(10)
    ]
    html = page(write(folder, records))
    assert len(html.encode()) < 1_000_000
    assert "rank 777 · n97" in drawn_text(section(html, "lateness"))


@pytest.mark.parametrize(
    ("slowdown", "wrong", "least", "result"),
    [(1.02, 0, 10, "Pass"), (1.4, 0, 10, "Fail"), (1, 3, 10, "Fail"), (1, 0, None, "Not judged")],
)
def test_acceptance_takes_a_specification_and_follows_the_baseline(tmp_path, slowdown, wrong, least, result):
    command("baseline", "record", sweep(tmp_path / "old.log"), "-o", tmp_path / "base.json")
    (spec := tmp_path / "spec.toml").write_text(f"acceptance.min_bus_bandwidth = {least}" if least else "")
    html = page(
        sweep(tmp_path / "new.log", slowdown, wrong), "--baseline", tmp_path / "base.json", "--config", spec
    )
    assert f">{result}<" in section(html, "acceptance").partition("</h2>")[0]
    assert ("Acceptance failed" in section(html, "verdict")) == (result == "Fail")


def test_each_sweep_of_a_log_prints_its_table(tmp_path):
    (path := tmp_path / "both.log").write_text(sweep(path).read_text() * 2)
    assert command("report", path).stdout.count("AllReduce, 2 ranks on node00, node01 (") == 2


def test_a_comparison_that_cannot_be_made_is_no_pass(tmp_path):
    command("baseline", "record", sweep(tmp_path / "old.log"), "-o", tmp_path / "base.json")
    (tmp_path / "job.log").write_text("n1:10:10 [0] NCCL INFO NCCL version 2.27.7+cuda12.9\n")
    html = page(tmp_path / "job.log", "--baseline", tmp_path / "base.json")
    assert ">Fail<" in section(html, "acceptance").partition("</h2>")[0]


def test_the_breakdown_prints_without_the_heavy_libraries(congested):
    script = "import sys; from fabricwatch.cli import app; app(sys.argv[1:], standalone_mode=False); sys.exit(bool({'pandas', 'matplotlib'} & set(sys.modules)))"
    done = subprocess.run(
        [sys.executable, "-c", script, "report", congested[0], "--format", "json"], capture_output=True
    )
    document = json.loads(done.stdout)
    assert (done.returncode, document["schema"]) == (0, 1)
    assert document["cost"]["cpu_seconds"] > 0
    assert "p99.9" in command("report", congested[0]).stdout


def test_empty_input_says_so_and_leaves_the_old_page(tmp_path):
    (tmp_path / "empty.log").touch()
    (output := tmp_path / "old.html").write_text("old")
    result = command("report", tmp_path / "empty.log", "-o", output)
    assert (result.return_value, output.read_text()) == (3, "old")
    assert "nothing recognised" in result.stderr


def test_a_failed_write_leaves_the_old_page(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "job.log").write_text("n1:10:10 [0] NCCL INFO NCCL version 2.27.7+cuda12.9\n")
    (output := tmp_path / "old.html").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(FabricwatchError, match="No space left"):
        command("report", tmp_path / "job.log", "-o", output)
    assert output.read_text() == "old"


def test_an_input_is_never_overwritten_and_a_damaged_baseline_is_named(tmp_path):
    log = sweep(tmp_path / "sweep.log")
    with pytest.raises(FabricwatchError, match="also an input"):
        command("report", log, "-o", log)
    (tmp_path / "base.json").write_text('{"format": "fabricwatch-baseline", "vers')
    with pytest.raises(FabricwatchError, match="damaged"):
        command("report", log, "-o", tmp_path / "out.html", "--baseline", tmp_path / "base.json")


@pytest.mark.real_service
def test_chromium_shows_the_page_offline_and_markup_as_text(congested, tmp_path):
    playwright, chromium = pytest.importorskip("playwright.sync_api"), program("chromium")
    (folder := tmp_path / "marked").mkdir()
    (folder / "<b>job.log").write_text(
        "n1:10:10 [0] NCCL INFO comm 0x5 rank 0 nranks 2 cudaDev 0 busId 1000 commId 0xa1 - Init COMPLETE\n"
        f"[rank0]: torch.OutOfMemoryError: CUDA out of memory. {MARKUP}\n"
    )
    sample = {
        "kind": "buffer",
        "time": 1.0,
        "host": None,
        "source": "s",
        "line": 1,
        "name": "queue_bytes",
        "value": 5,
    }
    (folder / "events.jsonl").write_text(json.dumps(sample | {"switch": "<i>$\\x{$", "port": "]]>&"}) + "\n")
    page(folder)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=OFFLINE.split())
        tab, requests, troubles = browser.new_page(), [], []
        tab.on("request", lambda request: requests.append(request.url))
        for trouble in ("console", "pageerror", "dialog", "requestfailed"):
            tab.on(trouble, lambda what: troubles.append(what))
        urls = [(congested[0].parent / "job.html").as_uri(), (tmp_path / "marked.html").as_uri()]
        for url, pictures in zip(urls, (5, 2), strict=True):
            tab.goto(url)
            assert (
                tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * pictures
            )
            assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
        verdict, injected = tab.inner_text("#verdict"), tab.locator("script, b, i").count()
        browser.close()
    assert MARKUP in verdict
    assert "<b>job.log" in verdict
    assert (injected, troubles) == (0, [])
    assert [url for url in requests if not url.startswith("data:")] == urls
