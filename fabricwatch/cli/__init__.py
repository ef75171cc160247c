"""The command line. Commands import what they need when they run, so that --help stays quick."""

import gc
import os
import sys
from typing import Annotated

import typer

from fabricwatch.cli.accept import accept
from fabricwatch.cli.analyse import diagnose, parse
from fabricwatch.cli.baseline import baseline
from fabricwatch.cli.doctor import doctor
from fabricwatch.cli.exits import complain, run_quietly, until_output_closes
from fabricwatch.cli.node_check import node_check
from fabricwatch.cli.probe import probe
from fabricwatch.cli.report import report
from fabricwatch.cli.review import review
from fabricwatch.cli.serve import rules, run
from fabricwatch.cli.simulate import simulate
from fabricwatch.cli.top import top
from fabricwatch.version import __version__

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (parse, diagnose, report, review, run, top, node_check, doctor, accept, rules, simulate):
    app.command()(until_output_closes()(command))
app.add_typer(baseline)
app.add_typer(probe)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fabricwatch {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Finds the rank, NIC or switch port behind a hung or slow GPU job, from NCCL logs and fabric counters."""


def _dispatch() -> int:
    try:
        return int(app(sys.argv[1:] or ["--help"], prog_name="fabricwatch", standalone_mode=False) or 0)
    except typer.Abort:
        return 130
    except Exception as error:
        # Typer has changed where its usage errors live, but not what they offer.
        if not hasattr(error, "format_message"):
            raise
        # Its validator puts the name of an exception before the reason.
        complain(f"{error.format_message().replace(': Value error, ', ': ')} (see --help)")
        return 2


def main() -> None:
    # Imports make many objects and little garbage.
    gc.set_threshold(20_000)
    status = run_quietly(_dispatch)
    gc.freeze()  # the process is about to end, so a last collection would only cost time
    # Output that could not be written must not fail a second time at exit.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(status)
