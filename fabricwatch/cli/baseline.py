"""``fabricwatch baseline record`` and ``fabricwatch baseline compare``."""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fabricwatch.cli.analyse import print_json
from fabricwatch.cli.exits import complain, until_output_closes
from fabricwatch.cli.options import ConfigFile, settings
from fabricwatch.errors import FabricwatchError

if TYPE_CHECKING:
    from fabricwatch.baseline.measured import Measured
    from fabricwatch.config import Config

STATUS = {"pass": 0, "regression": 1, "incomplete": 1, "not_comparable": 3}
MAX_WARNINGS = 20

baseline = typer.Typer(
    name="baseline",
    rich_markup_mode=None,
    help="Archive a healthy cluster's latencies, and compare with them.",
)

# Strings, since Path would tidy the words of a command.
Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PATH... | -]",
        help="nccl-tests output (text or JSON) or a job's Inspector records. Standard input by default.",
    ),
]
Launch = Annotated[
    bool,
    typer.Option("--launch", help="Run the command after -- in place of reading paths. No shell is used."),
]


def paths_of(inputs: list[str]) -> list[Path]:
    if "" in inputs:
        raise FabricwatchError("a path is empty")
    if not inputs and sys.stdin and sys.stdin.isatty():
        complain("reading standard input; name a file or a folder, or end with Ctrl-D")
    return [Path(name) for name in inputs]


def _measure(inputs: list[str], launch: bool, config: "Config") -> "Measured":
    from fabricwatch.baseline.compare import measure
    from fabricwatch.baseline.launch import launched

    if launch:
        with launched(inputs) as output:
            measured = measure([output], config)
        for sweep in measured.sweeps:
            sweep.source = output.name
        return measured
    return measure(paths_of(inputs), config)


def _check_output(output: Path, inputs: list[str]) -> None:
    from fabricwatch.sinks.atomic import check_writable

    check_writable(output)
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise FabricwatchError(f"{output} is also an input: write to another file")


@baseline.command()
def record(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", readable=False, help="The archive to write.")
    ],
    inputs: Inputs = None,
    launch: Launch = False,
    config: ConfigFile = None,
) -> int:
    """Archive sweeps, or a healthy job's timings.

    Give three or more runs of a sweep, so that the archive knows its noise. It holds no host names, paths or
    environment. nccl-tests before 2.16.7 does not name the collective, so put it in the file's name, as in
    all_gather.log.
    """
    from fabricwatch.archive.file import save_archive
    from fabricwatch.baseline.record import record as make_archive

    loaded = settings(config)
    _check_output(output, inputs or [])
    measured = _measure(inputs or [], launch, loaded)
    archive, warnings = make_archive(measured, loaded.baseline.tolerance, time.time())
    save_archive(archive, output)
    for warning in warnings[:MAX_WARNINGS]:
        complain(f"warning: {warning}")
    if warnings[MAX_WARNINGS:]:
        complain(f"and {len(warnings) - MAX_WARNINGS} more warnings")
    sizes = sum(len(series.points) for series in archive.series)
    complain(f"recorded {sizes:,} size{'s' * (sizes > 1)} in {len(archive.series)} series to {output}")
    return 0


@baseline.command()
def compare(
    archive: Annotated[Path, typer.Argument(metavar="FILE", readable=False, help="The archive.")],
    inputs: Inputs = None,
    json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
    textfile: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Also write the result for node_exporter."),
    ] = None,
    launch: Launch = False,
    config: ConfigFile = None,
) -> int:
    """Compare with an archive. Exits 0 on a pass, 1 if slower or incomplete, 3 if not comparable.

    Each set of hosts is judged apart, by the median of its runs. A series is not comparable if it shares under
    half of the archive's sizes, or under three. One that is archived and not in the input only gets a note.
    """
    from fabricwatch.archive.file import load_archive
    from fabricwatch.baseline.compare import compare as make_comparison
    from fabricwatch.baseline.show import as_metrics, as_text
    from fabricwatch.sinks.atomic import write_atomically

    if textfile:
        _check_output(textfile, [str(archive), *(inputs or [])])
    try:
        loaded, before = settings(config), load_archive(archive)
        comparison = make_comparison(
            before, _measure(inputs or [], launch, loaded), loaded.baseline.tolerance
        )
    except FabricwatchError:
        # Last week's pass must not stand for this week.
        if textfile:
            with contextlib.suppress(FabricwatchError):
                write_atomically(textfile, as_metrics(None, archive.stem, time.time()))
        raise
    if textfile:
        write_atomically(textfile, as_metrics(comparison, archive.stem, time.time()))
    with until_output_closes(STATUS[comparison.verdict]):
        if json:
            print_json(comparison)
        else:
            sys.stdout.write(as_text(comparison))
    return STATUS[comparison.verdict]
