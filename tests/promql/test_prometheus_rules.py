import ast
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

import fabricwatch
from fabricwatch.alerting.pages import PAGE
from fabricwatch.checking import checked
from fabricwatch.cli import app
from fabricwatch.config import Config
from fabricwatch.errors import FabricwatchError
from fabricwatch.promql.rules import render_rules, runbook
from fabricwatch.resources import shipped
from support.services import DEADLINE, program

ALERTS = shipped("alerts")
GROUPS = yaml.safe_load(render_rules(Config()))["groups"]
RULES = [(group, rule) for group in GROUPS for rule in group["rules"] if "alert" in rule]
NAMES = sorted({rule["alert"] for _, rule in RULES})
SUITE = yaml.safe_load((ALERTS / "rules_test.yml").read_text())

each_rule = pytest.mark.parametrize(
    ("group", "rule"), RULES, ids=[f"{group['name']}-{rule['alert']}" for group, rule in RULES]
)


def run(name, *arguments):
    done = subprocess.run([program(name), *arguments], capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cases_for(group, rule):
    """The promtool cases of this rule, and not those of its namesakes in other groups."""
    words = {word for member in group["rules"] for word in re.findall(r"\w+", member["expr"])}
    by_pattern = "node_ethtool_" in words

    def feeds_group(series):
        name = series["series"].partition("{")[0]
        return name in words or (by_pattern and name.startswith("node_ethtool_"))

    return [
        case
        for case in SUITE["tests"]
        if case["alert_rule_test"][0]["alertname"] == rule["alert"]
        and any(map(feeds_group, case["input_series"]))
    ]


def expect_firing(folder, config, case, alert, when, count):
    """Has promtool check how many alerts of one name fire on a case's series."""
    (folder / "rules.yml").write_text(render_rules(config), encoding="utf-8")
    check = {
        "expr": f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)',
        "eval_time": when,
        "exp_samples": [{"labels": "{}", "value": count}],
    }
    test = {"interval": case["interval"], "input_series": case["input_series"], "promql_expr_test": [check]}
    suite = {"rule_files": ["rules.yml"], "evaluation_interval": case["interval"], "tests": [test]}
    (folder / "test.yml").write_text(yaml.safe_dump(suite))
    run("promtool", "test", "rules", folder / "test.yml")


def test_the_shipped_file_is_the_default_rendering():
    """To refresh it: fabricwatch rules > alerts/rules.yml"""
    assert (ALERTS / "rules.yml").read_text() == render_rules(Config())


@each_rule
def test_every_rule_has_a_firing_case_and_a_near_miss(group, rule):
    outcomes = {
        any(check["exp_alerts"] for check in case["alert_rule_test"]) for case in cases_for(group, rule)
    }
    assert outcomes == {True, False}


@each_rule
def test_labels_are_stable_and_the_runbook_command_is_fixed(group, rule):
    assert "{{" not in str(rule["labels"]) + rule["annotations"]["summary"]
    assert rule["annotations"]["runbook"] == f"fabricwatch rules --runbook {rule['alert']}"
    assert (rule["labels"]["severity"] == "critical") == (rule["alert"] == "TrainingIncident")


@pytest.mark.parametrize("name", NAMES)
def test_every_alert_has_a_runbook_with_commands(name):
    page = runbook(name)
    assert page.startswith(f"# {name}\n")
    assert re.findall(r"^## (.*)", page, re.M) == ["Meaning", "Impact", "Diagnosis", "Mitigation"]
    assert all(part in page for part in ("```sh", "Good: ", "Bad: "))
    assert set(re.findall(r"--runbook (\w+)", page)) <= set(NAMES)


def test_every_alert_of_the_engine_has_a_rule_and_a_runbook():
    sources = (path.read_text() for path in Path(fabricwatch.__file__).parent.rglob("*.py"))
    raised = {
        name.value
        for source in sources
        if "Condition(" in source
        for call in ast.walk(ast.parse(source))
        if isinstance(call, ast.Call) and ast.unparse(call.func).lower().endswith("condition")
        for argument in [*call.args[:1], *(word.value for word in call.keywords if word.arg == "name")]
        for name in ast.walk(argument)
        if isinstance(name, ast.Constant)
    }
    assert {"LinkDown", "PfcStorm", "TailLatencyShift"} <= raised | {PAGE} <= set(NAMES)
    assert sorted(path.stem for path in (ALERTS / "runbooks").iterdir()) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_the_command_line_accepts_every_command_in_a_runbook(name):
    for line in re.findall(
        r"(?:^|`)fabricwatch ([^`|\n]+)", runbook(name).replace("fabricwatch itself", ""), re.M
    ):
        command, words = typer.main.get_command(app), shlex.split(line)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        given = command.make_context(command.name, words).params  # raises for a wrong flag or argument
        assert given or not command.params, line


@pytest.mark.parametrize("name", ["Nope", "", "../runbooks/SilentStall", "two\nlines"])
def test_an_unknown_runbook_lists_the_known_ones_in_one_line(name):
    with pytest.raises(FabricwatchError) as raised:
        runbook(name)
    assert all(known in str(raised.value) for known in NAMES)
    assert "\n" not in str(raised.value)


def test_every_range_follows_the_window_and_ports_are_judged_twice_in_it():
    text = render_rules(checked(Config, {"prometheus": {"window": 7}, "link": {"flap_window": 7}}))
    text = text.replace("transmit_wait:alone[1d]", "")  # a port's own past
    assert set(re.findall(r"(?:\[|offset )(\d+[a-z]+)", text)) == {"7s", "700ms"}
    intervals = {group["name"]: group.get("interval") for group in yaml.safe_load(text)["groups"]}
    assert (intervals["fabricwatch-jobs"], intervals["fabricwatch-links"]) == (None, "3500ms")
    assert intervals.pop("fabricwatch-page") == "1s"
    assert set(intervals.values()) == {None, "3500ms"}


@each_rule
def test_only_the_page_runs_a_query_for_each_alert(group, rule):
    """There can be one alert for each port of a cluster."""
    assert ("query" in str(rule["annotations"])) == (rule["alert"] == "TrainingIncident")


@pytest.mark.real_service
def test_promtool_passes_the_shipped_cases():
    run("promtool", "check", "rules", "--lint-fatal", ALERTS / "rules.yml")
    run("promtool", "test", "rules", ALERTS / "rules_test.yml")


@pytest.mark.real_service
@pytest.mark.parametrize(
    ("settings", "case_name", "count"),
    [
        ({"ecn": {"ratio": 0.002}}, "EcnMarkingHigh fires: 0.11%", 0),
        ({"ecn": {"ratio": 0.002}}, "EcnMarkingHigh fires: node_exporter", 0),
        ({"ecn": {"ratio": 0.002}}, "EcnMarkingHigh fires: rdma_exporter", 0),
        ({"ecn": {"ratio": 1e-5}}, "EcnMarkingHigh stays quiet: 0.09%", 1),
        ({"ecn": {"min_packets": 9000}}, "EcnMarkingHigh stays quiet: 0.09%", 1),
        ({"pause": {"keep_firing_for": 300}}, "PfcPauseFrames fires: one frame", 2),
        ({"latency": {"node_departure": 0.13}}, "NodeLatencyVariance stays quiet: 14%", 1),
        ({"latency": {"min_wait_share": 0.018}}, "NodeLatencyVariance stays quiet: the wait", 1),
        ({"latency": {"baseline_multiple": 1.4}}, "CollectiveLatencyHigh stays quiet: one node is at", 1),
        ({"link": {"flaps": 3}}, "LinkFlapping fires", 0),
        ({"link": {"flap_window": 700.5}}, "LinkFlapping stays quiet", 1),
        ({"link": {"retransmit_ratio": 8e-5}}, "RdmaRetransmissions stays quiet", 2),
        ({"link": {"wait_multiple": 8}}, "TransmitWaitHigh stays quiet: nine times", 1),
        ({"pause": {"storm_share": 0.4}}, "PfcStorm stays quiet", 1),
        ({"buffer": {"share": 0.78}}, "SwitchBufferHigh stays quiet", 1),
        ({"buffer": {"bytes": 4_000_000}}, "SwitchBufferHigh stays quiet", 1),
        ({"buffer": {"capacity_bytes": 5_000_000}}, "SwitchBufferHigh stays quiet", 1),
        ({"buffer": {"for": 0}}, "SwitchBufferHigh stays quiet", 1),
        ({"prometheus": {"down_for": 30.5}}, "FabricwatchDown stays quiet", 1),
        ({"prometheus": {"job": "node"}}, "FabricwatchDown stays quiet", 1),
        ({"prometheus": {"blind_for": 60}}, "FabricwatchBlind stays quiet", 1),
    ],
)
def test_a_changed_setting_changes_what_fires(tmp_path, settings, case_name, count):
    (case,) = (case for case in SUITE["tests"] if case["name"].startswith(case_name))
    check = case["alert_rule_test"][-1]
    assert count != len(check["exp_alerts"])
    expect_firing(tmp_path, checked(Config, settings), case, check["alertname"], check["eval_time"], count)


@pytest.mark.real_service
def test_a_short_window_names_a_late_node_within_seconds(tmp_path):
    (case,) = (case for case in SUITE["tests"] if "on the culprit" in case["name"])
    config = checked(Config, {"prometheus": {"window": 4}})
    expect_firing(tmp_path, config, {**case, "interval": "1s"}, "NodeLatencyVariance", "12s", 1)


@pytest.mark.real_service
def test_any_job_pattern_survives_yaml_and_promql(tmp_path):
    config = checked(
        Config, {"prometheus": {"job": 'gpu\\.\\d+|"q": #<window>|\n\x85\u2028é🙂', "down_for": 0.0001}}
    )
    case = {"interval": "1s", "input_series": [{"series": 'up{job="gpu.7"}', "values": "0 0 0"}]}
    expect_firing(tmp_path, config, case, "FabricwatchDown", "2s", 1)


@pytest.mark.real_service
def test_amtool_accepts_the_example():
    run("amtool", "check-config", ALERTS / "alertmanager.yml")


@pytest.mark.real_service
@pytest.mark.parametrize("name", NAMES)
def test_only_a_training_incident_reaches_the_pager(name):
    """The daemon's own alerts can be critical too, so severity must not decide."""
    example = f"--config.file={ALERTS / 'alertmanager.yml'}"
    receivers = run("amtool", "config", "routes", "test", example, f"alertname={name}", "severity=critical")
    assert ("pager" in receivers) == (name == "TrainingIncident")


@pytest.mark.parametrize(("group", "rule"), RULES, ids=[rule["alert"] for _, rule in RULES])
def test_every_alert_has_one_route_to_those_who_can_act(group, rule):
    routes = yaml.safe_load((ALERTS / "alertmanager.yml").read_text())["route"]["routes"]
    (receiver,) = (
        r["receiver"] for r in routes if re.fullmatch(r["matchers"][0].split('"')[1], rule["alert"])
    )
    by_group = {"jobs": "chat", "latency": "chat", "baseline": "operator", "sidecar": "operator"}
    usual = by_group.get(group["name"].removeprefix("fabricwatch-"), "network")
    exceptions = {"TrainingIncident": "pager-operator", "DeviationRising": "record-only"}
    assert receiver == exceptions.get(rule["alert"], usual)
