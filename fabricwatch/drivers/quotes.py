"""Swaps evidence that was put into words for the line itself, where the file is still at hand.

Frequent events keep no text, which would double their cost for the sake of the two that get quoted.
"""

from collections.abc import Mapping

from fabricwatch.drivers.blocks import BLOCK
from fabricwatch.errors import FabricwatchError
from fabricwatch.masking import mask
from fabricwatch.parsing.lines.framing import Framer
from fabricwatch.sources.logs.files import FileReader
from fabricwatch.sources.logs.inflate import Damaged
from fabricwatch.verdict import Evidence, Report

LEAST_QUOTE, MAX_QUOTE = 40, 1000
MAX_INCIDENTS = 20


def requote(report: Report, readers: Mapping[str, FileReader]) -> None:
    wanted: dict[str, list[Evidence]] = {}
    for incident in report.incidents[:MAX_INCIDENTS]:
        for evidence in incident.evidence:
            if evidence.line and evidence.source in readers:
                wanted.setdefault(evidence.source, []).append(evidence)
    for source, items in wanted.items():
        # A file whose newest line is first was turned over, and is cited by its own numbers.
        reader, last = readers[source].reopen(), readers[source].last_line
        numbers = [last + 1 - evidence.line if last else evidence.line for evidence in items]
        lines = _lines(reader, set(numbers)) if reader else {}
        for evidence, number in zip(items, numbers, strict=True):
            line = mask(lines.get(number, "").strip())
            if _says_more(line, evidence.text):
                evidence.text = line


def _says_more(line: str, words: str) -> bool:
    """Says whether a line is better evidence than the words: whole, not JSON, and not what they already quote."""
    is_whole = LEAST_QUOTE < len(line) <= MAX_QUOTE and "\r" not in line and not line.endswith(",")
    is_json = line.startswith("{") or '{"' in line
    return is_whole and not is_json and words not in line and line[-LEAST_QUOTE // 2 :] not in words


def _lines(reader: FileReader, numbers: set[int]) -> dict[int, str]:
    framer, first = Framer(lambda _: None), 1
    found: dict[int, str] = {}
    try:
        while first <= max(numbers):
            data = reader.read(BLOCK)
            text = framer.feed(data, final=not data)
            last = first + text.count("\n")
            if here := [number for number in numbers if first <= number <= last]:
                lines = text.split("\n")
                found |= {n: (found.get(n, "") + lines[n - first])[: 2 * MAX_QUOTE] for n in here}
            first = last
            if not data:
                break
    except (Damaged, FabricwatchError):
        pass  # the words will do
    return found
