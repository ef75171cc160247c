"""The pipe's row of the fault table. Stalled and killed analyses are in tests/drivers/test_tee.py."""

import subprocess
from functools import partial

from fabricwatch.parsing.parser import Parser
from support.planted import command_line
from support.services import DEADLINE
from tests.daemon import faults

LINES = 500_000  # far more than the pipes hold


def test_a_parser_that_raises_costs_the_job_nothing():
    with subprocess.Popen(["seq", str(LINES)], stdout=subprocess.PIPE) as writer:
        command = command_line("parse", "--tee", planted=[partial(faults.bug, Parser, "feed", faults.raises)])
        piped = subprocess.run(
            command, stdin=writer.stdout, capture_output=True, check=False, timeout=DEADLINE
        )
    assert (writer.returncode, piped.returncode) == (0, 0)
    assert piped.stdout == b"".join(b"%d\n" % (number + 1) for number in range(LINES))
    assert b"ZeroDivisionError" in piped.stderr
