"""The command: its outputs, its cores, and input that is bad."""

import gzip
import json
import os
import signal
from functools import partial

import pytest

from fabricwatch.drivers import progress_bar
from fabricwatch.review.attempts import Judge
from fabricwatch.review.cores import KILLED, on_cores
from fabricwatch.review.page import as_html
from fabricwatch.review.reading import review
from fabricwatch.review.tables import as_text
from support.logs import OOM, ROOT, command
from support.planted import limits
from support.scenes import steps
from support.services import program
from support.terminal_process import InTerminal
from tests.report.test_page import MARKUP, OFFLINE
from tests.review.trees import UTC_CONFIG, raised, reviewed, row, started, write

LOGS = {
    f"slurm-{n}.out": [
        *started([f"n{n}", "n0"], 900 * n, n),
        *steps(5, 10, 900 * n),
        *raised(OOM, 900 * n + 51),
    ]
    for n in range(1, 7)
}


def test_an_export_needs_no_logs_beside_it(tmp_path):
    export = write(tmp_path, {}, [row(1, "FAILED", 900, 960)]) / "sacct.txt"
    done = command("review", "--sacct", export, "--json")
    assert [job["state"] for job in json.loads(done.stdout)["jobs"]] == ["failed"]
    assert command("review").returncode == 2


def test_the_json_holds_the_contract_and_the_page_is_written(tmp_path):
    tree = write(tmp_path / "tree", LOGS)
    export = write(tmp_path / "elsewhere", {}, [row(1, "FAILED", 900, 960)]) / "sacct.txt"
    done = command("review", tree, "--sacct", export, "--json", "--workers", 2, "-o", tmp_path / "week.html")
    document = json.loads(done.stdout)
    assert (done.returncode, done.stderr, len(document["jobs"])) == (0, b"", 6)
    assert (
        document["causes"][0].items()
        >= {"cause": "rank_crashed", "reason": "gpu_out_of_memory", "jobs": 6}.items()
    )
    assert document["causes"][0]["gpu_hours"] == pytest.approx(document["gpu_hours"])
    assert document["causes"][0]["users"] == ["vision"]
    assert document["hosts"][0].items() >= {"host": "n0", "jobs": 5, "failures": 0, "suspect": False}.items()
    assert "gpu_out_of_memory" in (tmp_path / "week.html").read_text()


def test_a_tree_with_no_job_exits_3(tmp_path):
    done = command("review", write(tmp_path, {"notes.txt": ["hello"]}))
    assert (done.returncode, done.stdout) == (3, b"")
    assert b"no job was recognised" in done.stderr


def test_a_terminal_shows_a_progress_bar(tmp_path):
    at_once = limits(progress_bar, DELAY=0, INTERVAL=0)
    with InTerminal("review", write(tmp_path, LOGS), planted=[at_once]) as terminal:
        terminal.finish()
        assert "100%" in terminal.output().partition("6 jobs")[0]


def test_any_number_of_cores_gives_the_same(tmp_path):
    assert reviewed(tmp_path, LOGS, run=partial(on_cores, 3)) == reviewed(tmp_path)


def test_damaged_files_cost_only_their_own_jobs_even_if_each_is_named(tmp_path):
    write(tmp_path, LOGS)
    (tmp_path / "slurm-7.out.gz").write_bytes(gzip.compress(b"hello\n" * 999)[:12] + b"\xff" * 99)
    (tmp_path / "slurm-8.zip").write_bytes(b"PK\x03\x04" + b"\0" * 99)
    (tmp_path / "old-sacct.txt").write_text("JobID|State|Start\n1|FAILED|yesterday\n")
    found = review(sorted(tmp_path.iterdir()), [], UTC_CONFIG)
    assert (len(found.jobs), len(found.skipped)) == (6, 3)


class Fragile(Judge):
    """Dies at one file, as a process does that runs out of memory."""

    def judge(self, bundle):
        if bundle[0].name.endswith("slurm-3.out"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().judge(bundle)


def test_a_file_that_kills_its_worker_costs_only_its_own_job(tmp_path):
    found = reviewed(tmp_path, LOGS, run=lambda _, bundles: on_cores(2, Fragile(UTC_CONFIG), bundles))
    assert sorted(job.workload for job in found.jobs) == [f"slurm-{n}" for n in (1, 2, 4, 5, 6)]
    assert found.skipped == [f"{tmp_path}/slurm-3.out: {KILLED}"]


def test_a_logs_words_cannot_move_the_cursor_or_show_a_secret(tmp_path):
    lines = started(["n1"]) + raised(f"ValueError: \x1b[2J hf_{'a1' * 16}", 4)
    text = as_text(reviewed(tmp_path, {"slurm-1.out": lines}), None)
    assert "ValueError" in text
    assert "\x1b" not in text
    assert "a1a1" not in text


@pytest.mark.real_service
def test_the_page_draws_offline_in_a_browser_and_text_stays_text(tmp_path):
    playwright, chromium = pytest.importorskip("playwright.sync_api"), program("chromium")
    logs = {"slurm-1.out": started(["n1"]) + steps(3) + raised(f"ValueError: {MARKUP}", 4)}
    marked = reviewed(tmp_path / "marked", logs, [row(2, "NODE_FAIL", 0, 9, user="<u>", failed="<u>$\\x{$")])
    week = review([ROOT / "sample_logs/week"], [], UTC_CONFIG)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=OFFLINE.split())
        tab, requests, troubles, texts = browser.new_page(), [], [], []
        tab.on("request", lambda request: requests.append(request.url))
        for trouble in ("console", "pageerror", "dialog", "requestfailed"):
            tab.on(trouble, lambda what: troubles.append(what))
        for found, pictures in (week, 4), (marked, 2):
            (tmp_path / "page.html").write_text(as_html(found, UTC_CONFIG.zone))
            tab.goto((tmp_path / "page.html").as_uri())
            assert (
                tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * pictures
            )
            for width in 1280, 400:
                tab.set_viewport_size({"width": width, "height": 800})
                assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
            tab.locator("#causes summary").first.click()
            assert found.causes[0].next_step in tab.inner_text("#causes")
            texts.append(tab.inner_text("main"))
        injected = tab.locator("script, u").count()
        browser.close()
    assert f"{week.goodput:.1%}" in texts[0]
    assert "As a host list: gpu-[1,8]" in texts[0]
    assert MARKUP in texts[1]
    assert (injected, troubles) == (0, [])
    assert {url for url in requests if not url.startswith("data:")} == {(tmp_path / "page.html").as_uri()}
