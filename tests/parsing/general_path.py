"""Reads lines with every short path closed, and every reader offered every line."""

import re
from unittest.mock import patch

from fabricwatch.parsing import parser, tool_output
from fabricwatch.parsing.job.calls import Calls
from support.logs import read


def _each_by_itself(self, lines, events):
    for number, line in lines:
        if line:
            self._general(line, None, number, events)


def by_the_general_path(*lines, **options):
    with (
        patch.object(parser.Parser, "_each", _each_by_itself),
        patch.object(parser, "is_wrapped", return_value=False),
        patch.object(parser, "parse_records", return_value=None),
        patch.object(Calls, "remember"),
        patch.object(tool_output, "_TOOL_START", re.compile("")),
        patch.object(tool_output, "_SAMPLE", re.compile("")),
    ):
        return read(*lines, **options)
