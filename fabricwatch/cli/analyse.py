"""``fabricwatch parse`` and ``fabricwatch diagnose``."""

import gc
import os
import re
import sys
from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from fabricwatch.cli.exits import complain, run_quietly, until_output_closes
from fabricwatch.cli.options import Baseline, ConfigFile, Paths, Prometheus, Since, Timezone, Until, settings
from fabricwatch.errors import FabricwatchError

if TYPE_CHECKING:
    from fabricwatch.config import Config
    from fabricwatch.drivers.analysis import Analysis
    from fabricwatch.drivers.timeline import Emit
    from fabricwatch.events import Event
    from fabricwatch.verdict import Report

MAX_CORES = 8  # a login node has hundreds, and other people need them


class Format(StrEnum):
    text = "text"
    jsonl = "jsonl"


class Answer(StrEnum):
    action = "action"
    severity = "severity"
    cause = "cause"
    reason = "reason"
    drain = "drain"
    exclude = "exclude"
    step = "step"


def start(config: "Config", paths: list[Path] | None, split: bool = True, cores: int = 1) -> "Analysis":
    # Neither imports nor events leave cycles, so frequent collections would find nothing.
    gc.set_threshold(100_000, 50, 100)
    from fabricwatch.drivers.analysis import Analysis

    if not paths and sys.stdin and sys.stdin.isatty():
        complain("reading standard input; name a file or a folder, or end with Ctrl-D")
    analysis = Analysis(config, split, cores)
    gc.freeze()
    return analysis


def _cores() -> int:
    """Counts the cores that this process may use. Only Linux says, and only there is a fork safe."""
    return min(len(os.sched_getaffinity(0)), MAX_CORES) if sys.platform == "linux" else 1


def _tell(analysis: "Analysis") -> None:
    for note in (*analysis.skipped, *analysis.notes()):
        complain(note)


def _escaped(json: bytes) -> bytes:
    """JSON allows DEL and the C1 controls as they are, and some terminals obey them."""
    return re.sub(rb"\x7f|\xc2[\x80-\x9f]", lambda match: b"\\u%04x" % match[0][-1], json)


def print_json(document: object) -> None:
    import msgspec

    sys.stdout.buffer.write(_escaped(msgspec.json.format(msgspec.json.encode(document), indent=1)) + b"\n")


def _json_lines(stream: TextIO) -> "Emit":
    from fabricwatch.sinks.jsonl import encode, write_events

    def show(events: "Sequence[Event]") -> None:
        stream.buffer.write(_escaped(encode(events)))
        stream.buffer.flush()

    return show if stream.isatty() else partial(write_events, stream.buffer)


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
    """Turn logs and counters into events and alerts.

    It exits 0 once the input is read, even if nothing was recognised. Files are merged by time, so their order
    does not matter. Bad lines are counted, skipped, and told at the end.

    On a live pipe, time spent waiting is added to the log's own clock, so a silent pipe raises SilentStall. The
    end of the input is no stall. Ctrl-C ends the input, and prints the verdict so far.
    """
    if tee:
        from fabricwatch.drivers.tee import tee as forward

        return forward(
            lambda pipe: run_quietly(partial(_watch, pipe, paths or [], format_, timezone, config))
        )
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
        analysis.read(paths or [], _json_lines(sys.stdout))
        _tell(analysis)
    return 0


def _watch(
    pipe: int, paths: list[Path], format_: Format | None, timezone: str | None, config: Path | None
) -> int:
    """The analysis behind --tee. Errors are raised here, where they cannot break the job's pipe."""
    from fabricwatch.events import Alert
    from fabricwatch.sinks.terminal import Terminal

    if any(str(path) != "-" for path in paths):
        raise FabricwatchError("--tee passes standard input on, so it takes no path")
    loaded = settings(config, timezone)
    analysis, terminal = start(loaded, [Path("-")]), Terminal(sys.stderr, loaded.zone)
    if format_ == Format.jsonl:
        write = _json_lines(sys.stderr)
        analysis.read([], lambda events: write([event for event in events if type(event) is Alert]), pipe)
    else:
        analysis.read([], terminal.alerts, pipe)
        if (report := analysis.report()).incidents:
            terminal.verdict(report)
    _tell(analysis)
    return 0


def _ask_fleet(config: "Config", url: str, since: str | None, until: str | None) -> "Report":
    from fabricwatch.fleet import history
    from fabricwatch.fleet.verdict import Fleet

    first, last = (
        None if text is None else history.parse_time(text, flag, config.zone)
        for flag, text in (("--since", since), ("--until", until))
    )
    gc.set_threshold(100_000, 50, 100)
    return history.diagnose(Fleet(url, config), first, last)


def _print_answers(names: list[Answer], report: "Report", recognised: bool) -> None:
    from fabricwatch.acting import answers, unlisted
    from fabricwatch.verdict import listed

    found = answers(report, recognised)
    print(*(found[name] for name in names), sep="\n")
    if {Answer.drain, Answer.exclude} & set(names) and (others := unlisted(report)):
        complain(f"culprits that are no node names, and so are not listed: {listed(others)}")


def diagnose(
    paths: Paths = None,
    json: Annotated[bool, typer.Option("--json", help="Print the diagnosis document.")] = False,
    get: Annotated[
        list[Answer] | None, typer.Option(help="Print only this, on one line, for a script. May be repeated.")
    ] = None,
    prometheus: Prometheus = None,
    since: Since = None,
    until: Until = None,
    baseline: Baseline = None,
    timezone: Timezone = None,
    config: ConfigFile = None,
) -> int:
    """Name the cause and the culprit. Exits 0 with no incident, 1 with one, 3 if nothing was recognised.

    With 16 MiB or more of saved input it uses up to 8 cores, and gives the same verdict as on one.

    For --get, action, severity, cause and reason are those of the first incident. The action is none without an
    incident, and unknown if nothing was recognised. drain lists the hosts with a proved hardware fault. exclude
    lists every culprit, unless its action is fix or its warning is over. Both are Slurm host lists of plain
    node names: an address, the word ALL and other odd names are left out, and told on standard error. step is
    the last step reached.

    --since and --until also take Unix seconds, or an age such as 90m or 7d. A range is at most 90 days. It is
    searched at up to 5,000 moments, so a shorter incident can be missed, and the latest 200 episodes are judged
    again.
    """
    if get and json:
        raise FabricwatchError("--get and --json cannot both be printed: give one")
    loaded, analysis = settings(config, timezone, baseline, prometheus=prometheus), None
    if prometheus is not None:
        if paths or baseline:
            raise FabricwatchError("--prometheus takes no path or baseline: the sidecars have those")
        report = _ask_fleet(loaded, prometheus, since, until)
    elif since is not None or until is not None:
        raise FabricwatchError("--since and --until need --prometheus")
    else:
        analysis = start(loaded, paths, cores=_cores())
        analysis.read(paths or [])
        report = analysis.report()
    recognised = analysis.recognised if analysis else bool(report.events)
    status = 1 if report.incidents else 0 if recognised else 3
    with until_output_closes(status):
        if json:
            print_json(report)
        elif get:
            _print_answers(get, report, recognised)
        else:
            from fabricwatch.sinks.terminal import Terminal

            Terminal(sys.stdout, loaded.zone).verdict(report, recognised)
        if analysis and (json or get):
            _tell(analysis)
    return status
