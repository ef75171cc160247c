"""``fabricwatch report``."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fabricwatch.cli.analyse import start
from fabricwatch.cli.exits import complain
from fabricwatch.cli.options import Baseline, ConfigFile, Paths, Prometheus, Since, Timezone, Until, settings
from fabricwatch.errors import FabricwatchError

if TYPE_CHECKING:
    from fabricwatch.config import Config
    from fabricwatch.report.redact import Redactor


class Format(StrEnum):
    table = "table"
    json = "json"
    metrics = "metrics"


def _tell_key(redactor: "Redactor | None") -> None:
    for name, stand_in in redactor.key.items() if redactor else ():
        complain(f"{stand_in} is {name}")


def _from_fleet(config: "Config", url: str, since: str, until: str | None, output: Path, redact: bool) -> int:
    from fabricwatch.fleet.history import parse_time
    from fabricwatch.fleet.verdict import Fleet
    from fabricwatch.report.postmortem import Postmortem
    from fabricwatch.sinks.atomic import write_atomically

    first = parse_time(since, "--since", config.zone)
    last = None if until is None else parse_time(until, "--until", config.zone)
    postmortem = Postmortem(Fleet(url, config), first, last)
    if not postmortem.report.events:
        complain("Prometheus has no sidecar's metrics in that range, so no page was written")
        return 3
    redactor = postmortem.redactor() if redact else None
    write_atomically(output, postmortem.html(redactor).encode())
    _tell_key(redactor)
    return 0


def report(
    paths: Paths = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.html", readable=False, help="Write the page."),
    ] = None,
    format_: Annotated[
        Format | None, typer.Option("--format", help="Print the breakdown. A table by default, without -o.")
    ] = None,
    prometheus: Prometheus = None,
    since: Since = None,
    until: Until = None,
    baseline: Baseline = None,
    redact: Annotated[
        bool, typer.Option("--redact", help="Replace host names, switch names, addresses and GUIDs.")
    ] = False,
    timezone: Timezone = None,
    config: ConfigFile = None,
) -> int:
    """Show where the time goes, or write one HTML page with the verdict and its pictures.

    It exits 0 whatever the verdict, and 3 if nothing was recognised. The page is one file with no script. It
    draws three jobs: those with an incident, then the largest. Parts with no data are listed with what would
    provide them.

    With --prometheus it needs no logs. Each of the three jobs is drawn from 15 minutes before its incident, for
    at most six hours, beside the fleet's 16 worst ports.

    --redact gives each name one stand-in, and prints the key on standard error. It keeps user names, folders,
    device and port names, and a host that only free text mentions. Read the page before you send it.
    """
    from fabricwatch.archive.file import load_archive
    from fabricwatch.report.reading import Reading
    from fabricwatch.sinks.atomic import check_output, write_atomically
    from fabricwatch.sinks.breakdown import as_json, as_metrics, as_text, hidden

    loaded = settings(config, timezone, baseline, prometheus=prometheus)
    if prometheus is not None:
        if paths or baseline or format_ or not output or since is None:
            raise FabricwatchError(
                "--prometheus needs --since and -o FILE.html, and takes no path, baseline or format"
            )
        check_output(output, [config])
        return _from_fleet(loaded, prometheus, since, until, output, redact)
    if since is not None or until is not None:
        raise FabricwatchError("--since and --until need --prometheus")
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
        if show is as_text:
            sys.stdout.write(reading.sweeps_as_text(redactor))
        sys.stdout.write(show(hidden(reading.breakdown, redactor) if redactor else reading.breakdown))
    _tell_key(redactor)
    return 0
