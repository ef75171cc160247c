"""``fabricwatch parse`` and ``fabricwatch diagnose``."""

import gc
import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fabricwatch.cli.exits import complain, run_quietly, until_output_closes
from fabricwatch.cli.options import Baseline, ConfigFile, Paths, Timezone, settings
from fabricwatch.errors import FabricwatchError

if TYPE_CHECKING:
    from fabricwatch.config import Config
    from fabricwatch.drivers.analysis import Analysis


class Format(StrEnum):
    text = "text"
    jsonl = "jsonl"


def start(config: "Config", paths: list[Path] | None) -> "Analysis":
    from fabricwatch.drivers.analysis import Analysis

    if not paths and sys.stdin and sys.stdin.isatty():
        complain("reading standard input; name a file or a folder, or end with Ctrl-D")
    analysis = Analysis(config)
    # Events hold no cycles, so frequent collections would find nothing.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)
    return analysis


def _tell(analysis: "Analysis") -> None:
    skipped = [f"skipped {loss.source}: {loss.text}" for loss in analysis.engine.state.unusable]
    for note in (*skipped, *analysis.notes()):
        complain(note)


def parse(
    paths: Paths = None,
    format_: Annotated[
        Format | None,
        typer.Option("--format", help="Text on a terminal and JSON Lines otherwise, by default."),
    ] = None,
    tee: Annotated[
        bool, typer.Option("--tee", help="Pass standard input on unchanged, with alerts on standard error.")
    ] = False,
    timezone: Timezone = None,
    config: ConfigFile = None,
) -> int:
    """Turn logs and counters into events and alerts."""
    if tee:
        from fabricwatch.drivers.tee import tee as forward

        if any(str(path) != "-" for path in paths or ()):
            raise FabricwatchError("--tee passes standard input on, so it takes no path")
        return forward(lambda pipe: run_quietly(partial(_watch, pipe, format_, timezone, config)))
    loaded = settings(config, timezone)
    analysis = start(loaded, paths)
    if format_ == Format.text or (format_ is None and sys.stdout.isatty()):
        from fabricwatch.sinks.terminal import Terminal

        terminal = Terminal(sys.stdout, loaded.zone)
        analysis.read(paths or [], terminal.events)
        terminal.verdict(analysis.report(), analysis.recognised)
        if not analysis.recognised:
            _tell(analysis)
    else:
        from fabricwatch.sinks.jsonl import write_events

        analysis.read(paths or [], partial(write_events, sys.stdout.buffer))
        _tell(analysis)
    return 0


def _watch(pipe: int, format_: Format | None, timezone: str | None, config: Path | None) -> int:
    """The analysis behind --tee."""
    from fabricwatch.events import Alert
    from fabricwatch.sinks.jsonl import write_events
    from fabricwatch.sinks.terminal import Terminal

    loaded = settings(config, timezone)
    analysis, terminal = start(loaded, [Path("-")]), Terminal(sys.stderr, loaded.zone)
    if format_ == Format.jsonl:
        analysis.read(
            [], lambda events: write_events(sys.stderr.buffer, [e for e in events if type(e) is Alert]), pipe
        )
    else:
        analysis.read([], terminal.alerts, pipe)
        if (report := analysis.report()).incidents:
            terminal.verdict(report)
    _tell(analysis)
    return 0


def diagnose(
    paths: Paths = None,
    json: Annotated[bool, typer.Option("--json", help="Print the diagnosis document.")] = False,
    baseline: Baseline = None,
    timezone: Timezone = None,
    config: ConfigFile = None,
) -> int:
    """Name the cause and the culprit. Exits 0 with no incident, 1 with one, 3 if nothing was recognised."""
    loaded = settings(config, timezone, baseline)
    analysis = start(loaded, paths)
    analysis.read(paths or [], lambda events: None)
    report = analysis.report()
    status = 1 if report.incidents else 0 if analysis.recognised else 3
    with until_output_closes(status):
        if json:
            import msgspec

            sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n")
            _tell(analysis)
        else:
            from fabricwatch.sinks.terminal import Terminal

            Terminal(sys.stdout, loaded.zone).verdict(report, analysis.recognised)
    return status
