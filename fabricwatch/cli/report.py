"""``fabricwatch report``."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fabricwatch.cli.analyse import start
from fabricwatch.cli.exits import complain
from fabricwatch.cli.options import Baseline, ConfigFile, Paths, Timezone, settings


class Format(StrEnum):
    table = "table"
    json = "json"
    metrics = "metrics"


def report(
    paths: Paths = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.html", readable=False, help="Write the page."),
    ] = None,
    format_: Annotated[
        Format | None, typer.Option("--format", help="Print the breakdown. A table by default, without -o.")
    ] = None,
    baseline: Baseline = None,
    redact: Annotated[
        bool, typer.Option("--redact", help="Replace host names, switch names, addresses and GUIDs.")
    ] = False,
    timezone: Timezone = None,
    config: ConfigFile = None,
) -> int:
    """Show where the time goes, or write one HTML page with the verdict and its pictures."""
    from fabricwatch.archive.file import load_archive
    from fabricwatch.report.reading import Reading
    from fabricwatch.sinks.atomic import check_output, write_atomically
    from fabricwatch.sinks.breakdown import as_json, as_metrics, as_text, hidden

    loaded = settings(config, timezone, baseline)
    baseline = loaded.baseline.archive
    if output:
        check_output(output, [*(paths or []), baseline, config])
    archive = load_archive(baseline) if baseline and output else None
    analysis = start(loaded, paths, split=False)
    reading = Reading(analysis, loaded, paths or [], archive, pictures=bool(output or redact))
    for note in reading.notes:
        complain(note)
    if not analysis.recognised:
        return 3
    redactor = reading.redactor() if redact else None
    if output:
        write_atomically(output, reading.html(redactor).encode())
    if format_ or not output:
        show = {Format.json: as_json, Format.metrics: as_metrics}.get(format_ or Format.table, as_text)
        sys.stdout.write(show(hidden(reading.breakdown, redactor) if redactor else reading.breakdown))
    for name, stand_in in redactor.key.items() if redactor else ():
        complain(f"{stand_in} is {name}")
    return 0
