"""``diagnose --get``: the verdict for a script."""

import subprocess
import sys
from pathlib import Path

from fabricwatch.acting import answers, unlisted
from fabricwatch.verdict import Incident, Report, Suspects

SAMPLES = Path(__file__).parents[1] / "sample_logs"


def incident(cause, *hosts, confidence="proved", **more):
    return Incident(cause, confidence, "", "", [], Suspects(hosts=list(hosts)), **more)


def test_only_proved_hardware_is_drained_and_an_error_that_needs_a_fix_excludes_nobody():
    report = Report(
        incidents=[
            incident("link_fault", "gpu01", "gpu02"),
            incident("link_fault", "gpu03", confidence="likely"),
            incident("rank_missing", "gpu07"),
            incident("misconfiguration", "gpu08"),
            incident("compute_straggler", "gpu09", severity="warning", resolved_at=5.0),
        ]
    )
    found = answers(report, recognised=True)
    assert (found["action"], found["drain"], found["exclude"]) == ("drain", "gpu[01-02]", "gpu[01-03,07]")


def test_a_name_from_a_log_cannot_become_another_word_of_a_command():
    names = ["$(reboot)", "10.0.0.7", "ALL", "a State=DOWN", "n[1-99]"]
    report = Report(incidents=[incident("link_fault", "gpu01", *names)])
    assert (answers(report, recognised=True)["drain"], unlisted(report)) == ("gpu01", names)


def test_blind_is_not_healthy():
    assert [answers(Report(), seen)["action"] for seen in (True, False)] == ["none", "unknown"]


def test_each_answer_has_its_line_and_the_exit_status_stays():
    flags = ["--get", "cause", "--get", "drain", "--get", "action"]
    command = [sys.executable, "-m", "fabricwatch", "diagnose", *flags, SAMPLES / "hang.log"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "rank_missing\n\ninvestigate\n")
