"""The pipe's row of the fault table. Stalled and killed analyses are in tests/drivers/test_tee.py."""

import subprocess
import sys

BROKEN_PARSER = """
from fabricwatch.parsing.parser import Parser
Parser.feed = lambda *_, **__: 1 / 0
from fabricwatch.cli import main
main()
"""
LINES = 500_000  # far more than the pipes hold


def test_a_parser_that_raises_costs_the_job_nothing():
    with subprocess.Popen(["seq", str(LINES)], stdout=subprocess.PIPE) as writer:
        command = [sys.executable, "-c", BROKEN_PARSER, "parse", "--tee"]
        piped = subprocess.run(command, stdin=writer.stdout, capture_output=True, check=False, timeout=120)
    assert (writer.returncode, piped.returncode) == (0, 0)
    assert piped.stdout == b"".join(b"%d\n" % (number + 1) for number in range(LINES))
    assert b"ZeroDivisionError" in piped.stderr
