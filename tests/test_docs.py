"""The manual agrees with the product: its links lead somewhere, its commands run, and its lists are current."""

import os
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
import typer
import yaml

from fabricwatch.checking import checked
from fabricwatch.cli import app
from fabricwatch.config import Config
from fabricwatch.metrics.families import FAMILIES
from fabricwatch.parsing.tables import Role, Tables
from support.daemon_process import fetch
from support.logs import ROOT
from support.services import free_port, wait_for

README, DOCS = ROOT / "README.md", ROOT / "docs"
MANUAL = [README, *sorted(DOCS.rglob("*.md"))]
PAGES = [*MANUAL, ROOT / "parsers/README.md", *sorted(ROOT.glob("alerts/runbooks/*.md"))]
HANG = ROOT / "sample_logs/hang.log"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / target).resolve() if target else page, anchor) for target, anchor in found]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


@each_page
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(*link)] == []


def test_pages_that_other_files_name_exist():
    folders = ("alerts", "benchmarks", "deploy", "fabricwatch", "parsers", "probe")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    texts = (path.read_text(errors="ignore") for path in files if path.suffix != ".pyc")
    named = {found for text in texts for found in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", text)}
    assert named
    assert [(path, anchor) for path, anchor in named if not leads_somewhere(ROOT / path, anchor)] == []


def test_every_page_is_in_a_table_of_contents():
    listed = {path for page in (README, DOCS / "reference/README.md") for path, _ in links(page)}
    assert set(MANUAL) - listed == {README}


def test_the_generated_reference_is_current():
    done = subprocess.run([sys.executable, DOCS / "generate.py", "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_labels_that_a_sidecar_serves_are_those_that_the_reference_lists():
    scrapes = "".join(path.read_text() for path in ROOT.glob("tests/golden/scrape-*.txt"))
    series = re.findall(
        r"(?m)^fabricwatch_(?!breakdown_)(\w+?)(?:_total|_sum|_count|_bucket)?\{(.*)\}", scrapes
    )
    assert series
    for name, labels in series:
        listed = set(FAMILIES[name].labels.split())
        assert "..." in listed or set(re.findall(r'(\w+)="', labels)) <= listed, name


def test_every_alert_and_every_role_is_described():
    runbooks = {path for path, _ in links(DOCS / "reference/alerts.md") if path.parent.name == "runbooks"}
    assert runbooks == set(ROOT.glob("alerts/runbooks/*.md"))
    rows = re.findall(r"(?m)^\| `(\w+)` \|", (DOCS / "reference/parser-tables.md").read_text())
    assert set(Role.__args__) <= set(rows)


def test_the_example_settings_and_tables_load(tmp_path):
    for page in ("reference/settings.md", "guides/see-more.md"):
        (example,) = blocks(DOCS / page, "toml")
        assert checked(Config, tomllib.loads(example)).run != Config().run
    (example,) = blocks(DOCS / "reference/parser-tables.md", "toml")
    (tmp_path / "site.toml").write_text(example)
    assert Tables([tmp_path]).signatures.match("shard is unreadable")[0].name == "dataset_gone"


def test_the_python_example_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (example,) = blocks(DOCS / "reference/python.md", "python")
    exec(example, {})
    assert capsys.readouterr().out.startswith("rank_missing investigate ['gpu-16']\n")


def shell_lines(page):
    return "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()


def test_every_command_has_flags_that_exist_and_every_make_target_exists():
    lines = "\n".join(line for page in MANUAL for line in shell_lines(page))
    commands = re.findall(r"(?m)(?:^|\| |\$\(|=\w+ )fabricwatch ([^|>#)\n]+)", lines)
    assert len(commands) > 20
    for line in commands:
        command, words = typer.main.get_command(app), shlex.split(line.replace("$(", ""))
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("fabricwatch", words)  # raises for an unknown flag or a missing argument
    named = re.findall(r"(?m)(?:^|`)make ([a-z -]+)", lines + "".join(map(prose, MANUAL)))
    assert set(" ".join(named).split()) <= set(
        re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text())
    )


@pytest.fixture
def shell(tmp_path):
    """Starts a line in bash, beside the samples. srun is a stand-in that prints the log of a hang."""
    (tmp_path / "sample_logs").symlink_to(ROOT / "sample_logs")
    (tmp_path / "bin").mkdir()
    for name, body in {"fabricwatch": f'{sys.executable} -m fabricwatch "$@"', "srun": f"cat {HANG}"}.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\nexec {body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    usual = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "TZ": "UTC", "XDG_STATE_HOME": str(tmp_path)}

    def start(line, **variables):
        return subprocess.Popen(
            ["bash", "-c", line], cwd=tmp_path, env=os.environ | usual | variables, text=True,
            stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        )  # fmt: skip

    return start


SESSIONS = [block.split("\n", 1) for page in MANUAL for block in blocks(page, "console")]


@pytest.mark.parametrize(("command", "shown"), SESSIONS, ids=[command for command, _ in SESSIONS])
def test_a_command_prints_what_the_manual_shows(shell, command, shown):
    """Three dots stand for any text."""
    output, errors = shell(command.removeprefix("$ ")).communicate()
    pattern = ".*".join(re.escape(part.strip("\n")) for part in shown.split("..."))
    assert re.fullmatch(pattern, output.strip("\n"), re.DOTALL), output + errors


def test_the_other_commands_of_the_readme_and_of_getting_started_work(shell, tmp_path):
    """The make targets need a virtual environment, so the programs behind them have tests of their own."""
    lines = [line for page in (README, DOCS / "getting-started.md") for line in shell_lines(page)]
    sidecar, pipe, verdict, rules, report, doctor = (line for line in lines if "fabricwatch" in line)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/job.log").write_bytes(HANG.read_bytes())

    address = f"127.0.0.1:{free_port()}"
    with shell(f"exec {sidecar}", FABRICWATCH_RUN__LISTEN=address) as daemon:
        try:
            wait_for(lambda: "rank_missing" in str(fetch(f"http://{address}/api/v1/status")), "the verdict")
        finally:
            daemon.terminate()

    assert "SilentStall" in shell(pipe).communicate()[1]
    assert (tmp_path / "train.log").read_bytes() == HANG.read_bytes()
    assert "Culprit: rank 0 on gpu-32" in shell(verdict).communicate()[0]
    shell(f"{rules} && {report}").communicate()
    assert yaml.safe_load((tmp_path / "fabricwatch.rules.yml").read_text())["groups"]
    assert "leaf2:Ethernet2/1" in (tmp_path / "report.html").read_text()
    assert "export NCCL_DEBUG=INFO" in shell(doctor, NCCL_DEBUG="").communicate()[0]
