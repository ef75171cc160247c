"""Text through the whole parser, for the tests of switch formats."""

import json
from datetime import UTC

from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Parser, Tally
from fabricwatch.parsing.tables import Tables


def read(*parts, source="saved/tor7.txt.gz", bad=0, folders=()):
    text = "\n".join(part if isinstance(part, str) else json.dumps(part, indent=1) for part in parts)
    tally = Tally()
    events = Parser(Tables(folders), Calendar(UTC, 1_750_000_000), source, tally).feed(text.encode(), True)
    assert tally.problems.get("bad_line", 0) == bad, tally.first_bad
    return events


def brief(events):
    """Each event as the words that tell it apart, such as ``tor7 Ethernet0 3 tx_packets 9``."""
    fields = "switch port queue name direction priority value capacity up stormed remote_host remote_port"
    flags = ("capacity", "up", "stormed")
    return [
        " ".join(
            f"{field}={value}" if field in flags else str(value)
            for field in fields.split()
            if (value := getattr(event, field, None)) is not None
        )
        for event in events
    ]
